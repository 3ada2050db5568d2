"""The corpus of Sennhauser and Berwick's section 3: balanced brackets, all of one length n.

    S -> S1 S | S1        S1 -> [ S ] | { S } | [ ] | { }

After l characters, S goes on with probability r_c s(l), and S1 nests with probability r_b s(l).
Here s(l) = min(1, 3 - 3 l / n), and each sentence draws its r_b and r_c from U(0.4, 0.8).
Few derivations end at exactly n, so the sampler conditions every choice on the length.

    corpus = brackets.label(brackets.sample(1000, 100, np.random.default_rng(0)))
"""

from typing import NamedTuple

import numpy as np

from cli import progress

CHARACTERS = "[{]}"  # so an id's type is id % 2, and it closes if id >= 2
LENGTH = 100
MEASURES = ("distance", "depth")
SPLITS = ("regular", "random", "extrapolation")


class Corpus(NamedTuple):
    """Each is (sentences, length). The labels are a closing bracket's, and 0 at an opening one."""

    ids: np.ndarray
    distance: np.ndarray  # the characters of its clause, both brackets included
    depth: np.ndarray  # embedded depth: the most brackets that are open at once during its clause

    def take(self, rows: slice | np.ndarray) -> "Corpus":
        return Corpus(*(part[rows] for part in self))


def sample(count: int, length: int, rng: np.random.Generator) -> np.ndarray:
    """(count, length) ids, distributed exactly as the derivations that have this length."""
    pairs = length // 2
    # A sentence's probability is a polynomial of degree `pairs` in r_b and in r_c. Gauss's
    # quadrature integrates those exactly, so its few points can stand for the uniform draws.
    points, weights = np.polynomial.legendre.leggauss(pairs // 2 + 1)
    r_b, r_c = (r.ravel() for r in np.meshgrid(0.6 + 0.2 * points, 0.6 + 0.2 * points))
    inside = np.zeros((len(r_b), length + 2, pairs + 1))  # P(an S that starts at l has k pairs)
    for at in reversed(range(length)):
        table = _splits(inside, at, length, r_b, r_c)
        inside[:, at, : table.shape[1]] = table.sum(2)
    chances = np.outer(weights, weights).ravel() * inside[:, 0, pairs]
    point = np.repeat(np.arange(len(r_b)), rng.multinomial(count, chances / chances.sum()))

    ids = np.zeros((length, count), np.uint8)
    size = np.zeros((length + 1, count), np.uint8)  # the pairs of the S that starts here, if any
    size[0] = pairs
    for at in progress(range(length), desc="sampling"):
        rows = np.flatnonzero(size[at])
        k, table = size[at, rows], _splits(inside, at, length, r_b, r_c)
        nested = _draw(np.concatenate(table), point[rows] * table.shape[1] + k, rng)
        nested = np.minimum(nested, k - 1)  # against rounding
        kind, close = rng.integers(2, size=len(rows)), at + 2 * nested + 1
        ids[at, rows], ids[close, rows] = kind, kind + 2
        size[at + 1, rows], size[close + 1, rows] = nested, k - 1 - nested
    return np.ascontiguousarray(ids.T)[rng.permutation(count)]


def _splits(
    inside: np.ndarray, at: int, length: int, r_b: np.ndarray, r_c: np.ndarray
) -> np.ndarray:
    """P(an S that starts here has k pairs, and its first pair holds m of them): (points, k, m)."""
    s, pairs = min(1, 3 - 3 * at / length), (length - at + 1) // 2  # no more can fit
    p_b, p_c = s * r_b[:, None, None], s * r_c[:, None, None]
    k, m = np.ogrid[: pairs + 1, :pairs]
    rest = k - 1 - m
    first = np.where(m == 0, 1 - p_b, p_b * inside[:, at + 1, m])
    after = p_c * inside[:, at + 2 * m + 2, rest.clip(min=0)]  # no S has 0 pairs
    return first * np.where(rest == 0, 1 - p_c, after)


def _draw(weights: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A column from each of these rows. Row r's running sum is scaled to lie from r to r + 1."""
    sums = weights.cumsum(1)
    ladder = np.arange(len(sums))[:, None] + sums / sums[:, -1:].clip(min=1e-300)
    return ladder.ravel().searchsorted(rows + rng.random(len(rows)), "right") - rows * sums.shape[1]


def depths(ids: np.ndarray) -> np.ndarray:
    """How many brackets are open after each character."""
    return np.where(ids < 2, 1, -1).cumsum(-1)


def label(ids: np.ndarray) -> Corpus:
    """Find each closing bracket's clause, with a stack for each sentence."""
    corpus, length = Corpus(ids, np.zeros_like(ids), np.zeros_like(ids)), ids.shape[1]
    for start in progress(range(0, len(ids), 2000), desc="labelling"):
        part = corpus.take(slice(start, start + 2000))
        opened, deepest = np.zeros((2, len(part.ids) * (length + 2)), ids.dtype)
        bottom = np.arange(len(part.ids)) * (length + 2)  # the stacks lie end to end
        for i, (opens, depth) in enumerate(zip(part.ids.T < 2, depths(part.ids).T, strict=True)):
            top = bottom + depth  # the entry just pushed, or the one below that just popped
            part.distance[:, i] = np.where(opens, 0, i + 1 - opened[top + 1])
            part.depth[:, i] = inner = np.where(opens, 0, deepest[top + 1])
            opened[top[opens]] = i
            deepest[top] = np.where(opens, depth, np.maximum(deepest[top], inner))
    return corpus


def in_sample(corpus: Corpus, split: str, measure: str, rng: np.random.Generator) -> np.ndarray:
    """Section 4.6: for each distance or depth from 0 on, whether its brackets are trained on."""
    values, by_distance = np.arange(corpus.ids.shape[1] + 1), measure == "distance"
    if split == "regular":
        return values % 4 == 2 if by_distance else values % 2 == 1
    if split == "extrapolation":
        return (values > 0) & (values < (11 if by_distance else 13))
    if split == "random":
        present = np.zeros(len(values), bool)
        present[getattr(corpus, measure)] = True
        choices = values[present & (values > 0)]
        return np.isin(values, rng.permutation(choices)[: len(choices) // 2])
    return values > 0


def relevant(ids: np.ndarray, reach: int) -> np.ndarray:
    """[..., i, k] says if character i - k is a bracket that is still open after character i."""
    depth, found = depths(ids), np.zeros((*ids.shape, reach), bool)
    still_open = ids < 2
    for k in range(reach):  # still_open is indexed by i - k
        found[..., k:, k] = still_open
        still_open = still_open[..., :-1] & (depth[..., k + 1 :] >= depth[..., : -k - 1])
    return found
