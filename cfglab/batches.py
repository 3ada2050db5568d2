"""The training batch of each step, which depends on the seed and the step and on nothing else.

The paper (Appendix A.3) joins fresh strings into one stream, and cuts its rows anywhere. There are
two other ways to fill a row, here with `<` for BOS, `>` for EOS and `.` for padding:

    random     2 1 > < 1 3 3 2 > < 2 2      from anywhere in the stream
    aligned    < 1 3 3 2 > . . . . . .      one string in each row
    packed     < 1 3 3 2 > < 2 2 1 > <      from a BOS on, as many strings as fit

A target is the next token, the parser's distribution of it, or a token that was masked.

get_batch is the paper's way in its plainest form. train.py calls `batches`, which has all of these.
There each row of the batch has its own random generator. So a process can make just its own rows,
and they are the same however many processes there are. The sampler and the parser are quicker on
many strings at once, so the rows of several steps, a chunk, are made together.

    inputs, targets = get_batch(grammar.load("cfg3f"), 8, 512, np.random.default_rng(0))
    batch = next(batches(grammar.load("cfg3f"), TrainConfig(batch_size=8)))

For a trainer of your own there is GrammarDataset, at the end of this file.

    loader = DataLoader(GrammarDataset(grammar.load("cfg3f"), context=512), batch_size=8)
"""

import itertools
import os
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from cfglab import parse, prefetch
from cfglab.cli import InputError, progress
from cfglab.config import Stream, TrainConfig
from cfglab.grammar import Grammar
from cfglab.strings import context_needed, mean_string_length, sample_strings

IGNORE = -100  # the target of padding, which torch's cross_entropy skips
_MASKED_SHARE = 0.15


def get_batch(
    g: Grammar, batch_size: int, context: int, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Rows from anywhere in a stream of fresh strings, and their next tokens: each (B, T)."""
    rows = []
    for _ in range(batch_size):
        start = rng.integers(round(8 * (g.finite.mean_length + 2)))  # anywhere in some string
        stream: list[int] = []
        while len(stream) <= start + context:
            (x,) = g.sample(1, rng)
            stream += [g.bos, *x.tolist(), g.eos]
        rows.append(stream[start : start + context + 1])
    ids = torch.tensor(rows)
    return ids[:, :-1], ids[:, 1:]


class Batch(NamedTuple):
    inputs: Tensor  # (B, T) ids
    targets: Tensor  # (B, T) ids, or (B, T, vocabulary) probabilities that are all zero on padding
    tokens: int  # how many of these targets count
    # How many do in an average batch, over all processes. The summed loss is divided by this: with
    # the batch's own count, short strings would weigh more, and the model would prefer them.
    usual_tokens: float


class _Rows(NamedTuple):
    """Rows of input, as slices of one stream of tokens."""

    strings: list[np.ndarray]  # what the stream was joined from, for the parser
    stream: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


class _Corpus(NamedTuple):
    """A finite training set."""

    stream: np.ndarray
    starts: np.ndarray  # of each string, after its BOS
    ends: np.ndarray  # the place of its EOS


_Step = tuple[np.ndarray, np.ndarray, float]  # a batch's inputs, targets and usual_tokens


def batches(
    g: Grammar,
    config: TrainConfig,
    first: int = 0,
    *,
    rank: int = 0,
    processes: int = 1,
    mistake_rate: float = 0.0,
) -> Generator[Batch, None, None]:
    """The batches of steps first, first + 1, and so on: the rows of one of several processes.

    `mistake_rate` is for informed targets: the chance that t_random draws a token anew.
    """
    share = config.batch_size // processes
    own_rows = range(rank * share, (rank + 1) * share)
    corpus = _corpus(g, config) if config.train_tokens else None
    make_chunk = partial(_chunk, g, config, corpus, own_rows, mistake_rate)
    # A corpus is too large to send to workers, and leaves them nothing to sample or to parse.
    workers = 0 if config.train_tokens else config.workers or 0

    first_chunk, steps_done = divmod(first, _steps_per_chunk(g, config))
    with closing(prefetch.ahead(make_chunk, first_chunk, workers)) as chunks:
        steps = itertools.chain.from_iterable(chunks)
        for inputs, targets, usual_tokens in itertools.islice(steps, steps_done, None):
            tokens = _count_targets(targets)
            yield Batch(torch.from_numpy(inputs), torch.from_numpy(targets), tokens, usual_tokens)


def _chunk(
    g: Grammar,
    config: TrainConfig,
    corpus: _Corpus | None,
    own_rows: range,
    mistake_rate: float,
    index: int,
) -> list[_Step]:
    """The given rows of each step in chunk number `index`."""
    steps = _steps_per_chunk(g, config)
    draw = _WINDOWS[config.windows]
    rngs = [np.random.default_rng([config.seed, Stream.ROWS, index, row]) for row in own_rows]
    rows = _concatenate([draw(g, config, corpus, steps, rng) for rng in rngs])
    targets = _targets(g, config, rows)
    usual_tokens = config.batch_size * _mean_targets_per_row(g, config)

    # Aligned strings come sorted by length. A step takes the n-th string of every generator, so
    # its strings are about as long as each other, and little of the batch is padding.
    order = np.random.default_rng([config.seed, Stream.STEP_ORDER, index]).permutation(steps)
    chunk = []
    for n in order:
        chosen = n + steps * np.arange(len(own_rows))
        step_inputs, step_targets = _cut(rows, targets, chosen)
        if config.objective == "masked":
            pairs = [_mask(g, ids, rng) for ids, rng in zip(step_inputs, rngs, strict=True)]
            step_inputs, step_targets = np.stack(pairs, axis=1)
        if config.targets == "informed":
            for row, rng in enumerate(rngs):
                step_inputs[row], step_targets[row] = _perturb_row(
                    g, step_inputs[row], step_targets[row], config.gamma, mistake_rate, rng
                )
        chunk.append((step_inputs, step_targets, usual_tokens))
    return chunk


def _random_rows(
    g: Grammar, config: TrainConfig, corpus: _Corpus | None, n: int, rng: np.random.Generator
) -> _Rows:
    """n windows from anywhere in the stream."""
    T = config.context
    lengths = np.full(n, T)
    if corpus is not None:
        starts = rng.integers(len(corpus.stream) - T, size=n)
        windows = corpus.stream[starts[:, None] + np.arange(T + 1)]  # each with its last target
        return _Rows([], windows.ravel(), (T + 1) * np.arange(n), lengths)
    # The windows follow each other, from a start far enough in to be anywhere in a string.
    offset = rng.integers(round(8 * (mean_string_length(g, config) + 2)))
    starts = offset + T * np.arange(n)
    strings = _sample_tokens(g, config, starts[-1] + T + 1, rng)
    return _Rows(strings, _join(g, strings), starts, lengths)


def _aligned_rows(
    g: Grammar, config: TrainConfig, corpus: _Corpus | None, n: int, rng: np.random.Generator
) -> _Rows:
    """n rows of one string each, the shortest first."""
    strings = [x[: config.context] for x in _strings(g, config, corpus, n, rng)]
    strings.sort(key=len)
    sizes = np.array([len(x) + 2 for x in strings])  # with BOS and EOS
    starts = sizes.cumsum() - sizes
    lengths = np.minimum(sizes - 1, config.context)  # EOS is a target, but not an input
    return _Rows(strings, _join(g, strings), starts, lengths)


def _packed_rows(
    g: Grammar, config: TrainConfig, corpus: _Corpus | None, n: int, rng: np.random.Generator
) -> _Rows:
    """n rows that each begin with a BOS. The last string of a row is cut short."""
    T = config.context
    draws = (_strings(g, config, corpus, n, rng) for _ in itertools.count())
    fresh = itertools.chain.from_iterable(draws)
    strings, row_sizes = [], []
    for _ in range(n):
        size = 0
        while size <= T:  # a row needs T inputs and one more target
            strings.append(next(fresh)[: T - size])
            size += len(strings[-1]) + 2
        row_sizes.append(size)
    starts = np.cumsum(row_sizes) - row_sizes
    return _Rows(strings, _join(g, strings), starts, np.full(n, T))


_WINDOWS = {"random": _random_rows, "aligned": _aligned_rows, "packed": _packed_rows}


def _targets(g: Grammar, config: TrainConfig, rows: _Rows) -> np.ndarray:
    """What follows each place of the stream: a token, or a distribution over the vocabulary."""
    if config.targets == "sampled":
        return rows.stream[1:].astype(np.int64)
    after_eos = np.zeros((1, g.eos + 1))
    tables = [part for table in parse.next_token(g, rows.strings) for part in (table, after_eos)]
    truth = np.zeros((len(rows.stream), g.vocab_size), np.float32)
    truth[:, : g.eos + 1] = np.concatenate(tables)
    truth[rows.stream == g.eos, g.bos] = 1  # BOS always follows EOS
    return truth


def _cut(rows: _Rows, targets: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and the targets of the chosen rows, padded to the longest of them."""
    columns = np.arange(rows.lengths[chosen].max())
    padding = columns >= rows.lengths[chosen, None]  # (B, T)
    places = np.where(padding, 0, rows.starts[chosen, None] + columns)
    cut_targets = targets.take(places, axis=0)
    cut_targets[padding] = IGNORE if targets.ndim == 1 else 0
    return rows.stream[places].astype(np.int64), cut_targets


def _count_targets(targets: np.ndarray) -> int:
    if targets.ndim == 3:
        return round(targets.sum(dtype=float))  # each distribution sums to 1, and padding to 0
    return int((targets != IGNORE).sum())


def masked(g: Grammar, ids: np.ndarray, rng: np.random.Generator) -> Batch:
    """A masked LM's batch, from (B, T) ids."""
    inputs, targets = _mask(g, ids.astype(np.int64), rng)
    tokens = max(_count_targets(targets), 1)
    return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), tokens, usual_tokens=tokens)


def _mask(g: Grammar, ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """15% of the terminals are targets. Of those, 80% become MASK, 10% any terminal, 10% stay."""
    is_target = (rng.random(ids.shape) < _MASKED_SHARE) & (ids < g.eos)
    roll = rng.random(ids.shape)
    any_terminal = rng.integers(g.eos, size=ids.shape)
    replacement = np.select([roll < 0.8, roll < 0.9], [g.mask, any_terminal], default=ids)
    inputs = np.where(is_target, replacement, ids)
    targets = np.where(is_target, ids, IGNORE)
    return inputs, targets


def _perturb_row(
    g: Grammar,
    ids: np.ndarray,
    truth: np.ndarray,
    gamma: float,
    rate: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Apply t_random to a row's (T,) ids, and turn its (T, vocabulary) truth to informed targets.

    If the clean prefix gives a terminal the chance p, then in a perturbed string it has

        (1 - rate) * p + rate * (the mean of p over the terminals)

    The model sees neither the clean prefix nor which strings are perturbed. So its best prediction
    is the mean of these targets given what it does see, and that is the exact distribution.
    """
    string_number = (ids == g.bos).cumsum()
    is_chosen = rng.random(len(ids) + 1) < gamma  # by string number
    in_perturbed_string = is_chosen[string_number]  # (T,)
    is_terminal = ids < g.eos
    is_drawn_anew = (rng.random(len(ids)) < rate) & in_perturbed_string & is_terminal
    inputs = np.where(is_drawn_anew, rng.integers(g.eos, size=len(ids)), ids)

    p = truth[in_perturbed_string, : g.eos]
    targets = truth.copy()
    targets[in_perturbed_string, : g.eos] = (1 - rate) * p + rate * p.mean(axis=1, keepdims=True)
    return inputs, targets


def _mean_targets_per_row(g: Grammar, config: TrainConfig) -> float:
    """Roughly; it only sets the gradient's scale."""
    length = mean_string_length(g, config)
    if config.objective == "masked":
        return _MASKED_SHARE * config.context * length / (length + 2)
    if config.windows == "aligned":
        return min(length + 1, config.context)
    return config.context


def _steps_per_chunk(g: Grammar, config: TrainConfig) -> int:
    """Enough for each generator to draw many strings, but few enough for the targets to fit."""
    tokens_per_step = config.batch_size * config.context
    wanted = 2**15 // config.context
    numbers_per_target = 1 if config.targets == "sampled" else g.vocab_size
    most = 2**24 // (tokens_per_step * numbers_per_target)
    return max(1, min(wanted, most))


# Strings and streams


def _strings(
    g: Grammar, config: TrainConfig, corpus: _Corpus | None, n: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """n fresh strings, or n from the finite training set."""
    if corpus is None:
        return sample_strings(g, config, n, rng)
    chosen = rng.integers(len(corpus.starts), size=n)
    return [corpus.stream[corpus.starts[i] : corpus.ends[i]] for i in chosen]


def _sample_tokens(
    g: Grammar, config: TrainConfig, tokens: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Strings that fill a stream of at least this many tokens."""
    strings: list[np.ndarray] = []
    while tokens > 0:
        n = int(tokens / (mean_string_length(g, config) + 2)) + 1
        more = sample_strings(g, config, n, rng)
        strings += more
        tokens -= sum(len(x) + 2 for x in more)
    return strings


def _join(g: Grammar, strings: list[np.ndarray]) -> np.ndarray:
    """BOS x EOS BOS x EOS ..."""
    bos, eos = np.array([g.bos]), np.array([g.eos])
    return np.concatenate([part for x in strings for part in (bos, x, eos)])


def _concatenate(parts: list[_Rows]) -> _Rows:
    """The rows of all the parts, over one stream, so that the parser is called once."""
    offsets = np.cumsum([0] + [len(part.stream) for part in parts[:-1]])
    return _Rows(
        strings=[x for part in parts for x in part.strings],
        stream=np.concatenate([part.stream for part in parts]),
        starts=np.concatenate([p.starts + at for p, at in zip(parts, offsets, strict=True)]),
        lengths=np.concatenate([part.lengths for part in parts]),
    )


def _corpus(g: Grammar, config: TrainConfig) -> _Corpus:
    """The finite training set: one stream of whole strings, in the smallest integer type."""
    rng = np.random.default_rng([config.seed, Stream.CORPUS])
    missing = config.train_tokens or 0
    parts = []
    with progress(total=missing, desc="training set", unit_scale=True) as bar:
        while missing > 0:
            part = _join(g, _sample_tokens(g, config, min(missing, 1_000_000), rng))
            ends = np.flatnonzero(part == g.eos) + 1
            last_string = np.searchsorted(ends[:-1], missing)
            part = part[: ends[last_string]]
            parts.append(part.astype(np.min_scalar_type(g.vocab_size)))
            missing -= len(part)
            bar.update(len(part))
    stream = np.concatenate(parts)
    return _Corpus(stream, np.flatnonzero(stream == g.bos) + 1, np.flatnonzero(stream == g.eos))


# Data for any trainer


class GrammarDataset(IterableDataset):
    """Endless rows of fresh strings, for a DataLoader or for transformers' Trainer.

    A row is a dict of tensors, each with `context` places. With `<` for BOS and `>` for EOS:

        input_ids    <  1  3  >  <  2
        labels       .  1  3  >  .  2    not shifted, as transformers' models shift them; . is -100
        next_token   p  p  p  0  p  p    with `exact`: (context, vocabulary), lined up as logits are
        ancestors    .  s  s  .  .  s    with `tree`: (context, levels), of the token in that place
        boundaries   .  b  b  .  .  b    with `tree`: the same shape, 0 or 1

    So next_token[i] is the distribution of input_ids[i + 1]. Nothing is learned after an EOS.
    `context` is by default 512, or more if the strings need it.
    Each worker, each rank and each new iteration has strings of its own. They depend on `seed`,
    which by default is drawn from torch's generator, and in workers on torch's seed too.
    """

    def __init__(
        self,
        g: Grammar,
        context: int | None = None,
        *,
        seed: int | None = None,
        windows: Literal["packed", "random"] = "packed",
        exact: bool = False,
        tree: bool = False,
    ) -> None:
        if not isinstance(g, Grammar):
            raise InputError("GrammarDataset takes a grammar, such as grammar.load('cfg3f')")
        if seed is None:  # so that a training set and an evaluation set never share their rows
            seed = int(torch.randint(2**62, (), device="cpu"))
        if context is None:  # a row must hold a whole string, or none would be seen to end
            context = max(512, context_needed(g, TrainConfig()) + 1)  # with its EOS
        if context < 2 or seed < 0:
            raise InputError(f"context is 2 or more and seed 0 or more, not {context} and {seed}")
        if windows not in ("packed", "random"):
            raise InputError(f"windows is packed or random, not {windows!r}")
        if tree:
            g.require_levels()
        self.g = g.finite  # which is what is sampled, and so what the parser must be asked about
        self.context = context
        self.seed = seed
        self.windows = windows
        self.exact = exact
        self.tree = tree
        self._iterations = 0
        self._rank = int(os.environ.get("RANK", 0))

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        # A worker counts in a copy of this object, which is then lost. But the DataLoader gives
        # each worker a seed of its own, and new ones for each iteration.
        worker = get_worker_info()
        worker_seed = 0 if worker is None else worker.seed
        key = [self.seed, Stream.DATASET, self._own_rank(), self._iterations, worker_seed]
        self._iterations += 1
        return self._rows(np.random.default_rng(key))

    def _rows(self, rng: np.random.Generator) -> Iterator[dict[str, Tensor]]:
        parts: list[dict[str, np.ndarray]] = []
        size = 0
        for part in self._labelled_strings(rng):
            parts.append(part)
            size += len(part["input_ids"])
            while size >= self.context:
                stream = {key: np.concatenate([p[key] for p in parts]) for key in part}
                yield {key: torch.tensor(stream[key][: self.context]) for key in stream}
                if self.windows == "random":  # the next row goes on where this one stops
                    parts = [{key: stream[key][self.context :] for key in stream}]
                    size -= self.context
                else:
                    parts = []
                    size = 0

    def _labelled_strings(self, rng: np.random.Generator) -> Iterator[dict[str, np.ndarray]]:
        """A row's arrays for one string after another, each from its BOS to its EOS."""
        g = self.g
        n = 1 + int(2**13 / (g.mean_length + 2))  # strings to sample and to parse at once
        around = ((1, 1), (0, 0))  # for np.pad: a place for BOS, and one for EOS
        while True:
            trees = g.sample_derivations(n, rng) if self.tree else []
            strings = [tree.tokens for tree in trees] if self.tree else g.sample(n, rng)
            tables = parse.next_token(g, strings) if self.exact else []
            for i, x in enumerate(strings):
                ids = _join(g, [x]).astype(np.int64)
                part = {"input_ids": ids, "labels": np.where(ids == g.bos, IGNORE, ids)}
                if self.exact:
                    part["next_token"] = np.zeros((len(ids), g.vocab_size), np.float32)
                    part["next_token"][:-1, : g.eos + 1] = tables[i]
                if self.tree:
                    for name in ("ancestors", "boundaries"):
                        by_token = getattr(trees[i], name).T.astype(np.int64)  # (length, levels)
                        part[name] = np.pad(by_token, around, constant_values=IGNORE)
                yield part

    def _own_rank(self) -> int:
        return dist.get_rank() if dist.is_available() and dist.is_initialized() else self._rank

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker is in no process group, so it takes its rank along."""
        return vars(self) | {"_rank": self._own_rank()}
