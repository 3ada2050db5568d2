import random
from collections import Counter

import numpy as np
import pytest

import brackets


def ids_of(text):
    return np.array([[brackets.CHARACTERS.index(c) for c in text]], np.uint8)


def text_of(ids):
    return "".join(brackets.CHARACTERS[i] for i in ids)


def free_derivation(n, rng):
    """The grammar as it is written, with nothing to make it end at n."""
    out, r_b, r_c = [], rng.uniform(0.4, 0.8), rng.uniform(0.4, 0.8)

    def s():
        scale = min(1, 3 - 3 * len(out) / n)
        goes_on, nests = rng.random() < r_c * scale, rng.random() < r_b * scale
        left, right = rng.choice(["[]", "{}"])
        out.append(left)
        if nests:
            s()
        out.append(right)
        if goes_on:
            s()

    s()
    return "".join(out)


@pytest.mark.parametrize("length, keep_types", [(6, True), (12, False)])
def test_the_sampler_matches_rejection(length, keep_types):
    rng = random.Random(0)
    naive = [x for _ in range(300_000) if len(x := free_derivation(length, rng)) == length]
    ours = map(text_of, brackets.sample(len(naive), length, np.random.default_rng(0)))
    table = {} if keep_types else str.maketrans("{}", "[]")
    a, b = (Counter(x.translate(table) for x in xs) for xs in (naive, ours))
    kinds = len(a | b)
    assert kinds == (5 * 2**3 if keep_types else 132)  # Catalan's numbers
    chi_square = sum((a[x] - b[x]) ** 2 / (a[x] + b[x]) for x in a | b)
    assert chi_square < kinds + 3.5 * (2 * kinds) ** 0.5


def test_labels_match_a_plain_stack():
    corpus = brackets.label(brackets.sample(2100, 30, np.random.default_rng(0)))
    relevant = brackets.relevant(corpus.ids, 5)
    for row in [*range(50), *range(2050, 2100)]:
        stack, depths = [], []
        for i, c in enumerate(text := text_of(corpus.ids[row])):
            expected = (0, 0)
            if c in "[{":
                stack.append(i)
            else:
                start = stack.pop()
                assert text[start] + c in ("[]", "{}")
                expected = (i - start + 1, max(depths[start:]))
            depths.append(len(stack))
            assert (corpus.distance[row, i], corpus.depth[row, i]) == expected
            assert relevant[row, i].tolist() == [i - k in stack for k in range(5)]
        assert not stack


def test_the_papers_worked_examples():
    assert brackets.depths(ids_of("{[{}[[]")).tolist() == [[1, 2, 3, 2, 3, 4, 3]]
    assert brackets.relevant(ids_of("{[{}]["), 6)[0, -1].tolist() == [1, 0, 0, 0, 0, 1]


def test_the_splits():
    corpus = brackets.label(brackets.sample(3000, 100, np.random.default_rng(0)))

    def chosen(split, measure, seed=0):
        return set(
            np.flatnonzero(brackets.in_sample(corpus, split, measure, np.random.default_rng(seed)))
        )

    closing = corpus.distance > 0  # another implementation has 76% and 81% under the thresholds
    assert (corpus.distance[closing] < 11).mean() == pytest.approx(0.76, abs=0.01)
    assert (corpus.depth[closing] < 13).mean() == pytest.approx(0.81, abs=0.02)
    assert chosen("regular", "distance") == set(range(2, 101, 4))
    assert chosen("regular", "depth") == set(range(1, 101, 2))
    assert (max(chosen("extrapolation", "distance")), max(chosen("extrapolation", "depth"))) == (
        10,
        12,
    )
    assert len(half := chosen("random", "distance")) == 25 and half < set(range(2, 101, 2))
    assert half != chosen("random", "distance", seed=1)
