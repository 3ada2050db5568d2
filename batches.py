"""The training batch of each step, which depends on the seed and the step and on nothing else.

The paper (Appendix A.3) joins fresh strings as BOS x EOS BOS x EOS ... and cuts random windows from
that stream. The options: a row for each string, the parser's distribution as the target, a
finite training set, and masked tokens.
"""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import parse
from cli import progress
from config import TrainConfig
from grammar import Grammar

IGNORE = -100  # the target of padding, which torch's cross_entropy skips
_CHUNK_TOKENS = 100_000  # a chunk of steps is made at once: sampling and parsing like large batches


class Batch(NamedTuple):
    inputs: Tensor  # (B, T) ids
    targets: Tensor  # (B, T) ids, or (B, T, vocabulary) probabilities that are all zero on padding
    tokens: int  # how many targets count
    # What the summed loss is divided by. If batches are grouped by length, it must not be their own
    # count: short strings would weigh more, and the model would learn to prefer them.
    divisor: float


def batches(g: Grammar, config: TrainConfig, first: int = 0) -> Generator[Batch, None, None]:
    """The batches of steps first, first + 1, and so on. A thread works one chunk ahead."""
    corpus = _corpus(g, config) if config.train_tokens else None
    size = max(1, _CHUNK_TOKENS // (config.batch_size * config.context))  # steps in a chunk

    def chunk(index: int) -> list[Batch]:
        rng = np.random.default_rng([config.seed, 0, index])
        make = _random_windows if config.windows == "random" else _aligned
        return make(g, config, corpus, size, rng)

    index, skip = divmod(first, size)
    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(chunk, index)
        while True:
            ready, ahead = ahead.result(), pool.submit(chunk, index := index + 1)
            yield from ready[skip:]
            skip = 0


def _random_windows(
    g: Grammar, config: TrainConfig, corpus: np.ndarray | None, steps: int, rng: np.random.Generator
) -> list[Batch]:
    rows, T = steps * config.batch_size, config.context
    if corpus is None:
        # Windows follow each other, from a start far enough in to be anywhere in a string.
        starts = rng.integers(round(8 * (g.mean_length + 2))) + T * np.arange(rows)
        xs = _sample_tokens(g, starts[-1] + T + 1, rng)
        stream = _join(g, xs)
    else:
        stream, starts = corpus, rng.integers(len(corpus) - T, size=rows)
    places = (starts[:, None] + np.arange(T)).reshape(steps, config.batch_size, T)
    if config.objective == "masked":
        return [masked(g, stream[p], rng) for p in places]
    targets = _truth(g, xs) if config.targets == "exact" else stream[1:]
    return [Batch(_tensor(stream[p]), _tensor(targets[p]), p.size, p.size) for p in places]


def masked(g: Grammar, ids: np.ndarray, rng: np.random.Generator) -> Batch:
    """15% of the terminals are targets. Of those, 80% become MASK, 10% any terminal, 10% stay."""
    chosen, fate = (rng.random(ids.shape) < 0.15) & (ids < g.eos), rng.random(ids.shape)
    noise = np.where(fate < 0.8, g.mask, rng.integers(g.eos, size=ids.shape))
    inputs, n = np.where(chosen & (fate < 0.9), noise, ids), max(int(chosen.sum()), 1)
    return Batch(_tensor(inputs), _tensor(ids).where(torch.from_numpy(chosen), IGNORE), n, n)


def _aligned(
    g: Grammar, config: TrainConfig, corpus: np.ndarray | None, steps: int, rng: np.random.Generator
) -> list[Batch]:
    rows = steps * config.batch_size
    if corpus is None:
        xs = g.sample(rows, rng)
    else:
        begins, ends = np.flatnonzero(corpus == g.bos) + 1, np.flatnonzero(corpus == g.eos)
        xs = [corpus[begins[i] : ends[i]] for i in rng.integers(len(ends), size=rows)]
    xs = [x[: config.context] for x in xs]  # the rest would be parsed and never seen
    xs.sort(key=len)  # strings of like length share a batch, so little of it is padding
    stream, sizes = _join(g, xs), np.array([len(x) + 2 for x in xs])
    targets = _truth(g, xs) if config.targets == "exact" else stream[1:]
    made, divisor = [], float((sizes - 1).clip(max=config.context).sum() / steps)
    for chosen in rng.permutation(np.arange(rows).reshape(steps, -1)):
        columns = np.arange(min(sizes[chosen].max() - 1, config.context))
        real = columns < sizes[chosen, None] - 1  # (B, T)
        places = ((sizes.cumsum() - sizes)[chosen, None] + columns) * real
        wanted = _tensor(targets[places])
        wanted[torch.from_numpy(~real)] = 0 if config.targets == "exact" else IGNORE
        made.append(Batch(_tensor(stream[places]), wanted, int(real.sum()), divisor))
    return made


def _sample_tokens(g: Grammar, tokens: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Strings that fill a stream of at least this many tokens."""
    xs: list[np.ndarray] = []
    while tokens > 0:
        more = g.sample(int(tokens / (g.mean_length + 2)) + 1, rng)
        xs, tokens = xs + more, tokens - sum(len(x) + 2 for x in more)
    return xs


def _join(g: Grammar, xs: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([part for x in xs for part in ([g.bos], x, [g.eos])])


def _truth(g: Grammar, xs: list[np.ndarray]) -> np.ndarray:
    """The distribution of the token after each place of _join(g, xs): (places, vocabulary)."""
    blank = np.zeros((1, g.eos + 1))
    tables = np.concatenate([part for table in parse.next_token(g, xs) for part in (table, blank)])
    truth = np.zeros((len(tables), g.vocab_size), np.float32)
    truth[:, : g.eos + 1] = tables
    truth[np.cumsum([len(x) + 2 for x in xs]) - 1, g.bos] = 1  # BOS follows EOS
    return truth


def _corpus(g: Grammar, config: TrainConfig) -> np.ndarray:
    """The finite training set, as one stream in the smallest integer type."""
    rng, left, parts = np.random.default_rng([config.seed, 3]), config.train_tokens or 0, []
    with progress(total=left, desc="training set", unit_scale=True) as bar:
        while left > 0:
            part = _join(g, _sample_tokens(g, min(left, 1_000_000), rng))
            ends = np.flatnonzero(part == g.eos) + 1
            part = part[: ends[np.searchsorted(ends[:-1], left)]]  # whole strings
            parts.append(part.astype(np.min_scalar_type(g.vocab_size)))
            left -= len(part)
            bar.update(len(part))
    return np.concatenate(parts)


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array if array.dtype == np.float32 else array.astype(np.int64))
