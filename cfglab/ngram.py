"""An n-gram model of a grammar's strings: the baseline that any language model must beat.

Order n predicts the next token w from the last n - 1, its context c. It trusts its counts as far
as they go, and leaves the rest to order n - 1, down to an even guess (Pitman-Yor smoothing):

    q_n(w | c) = (max(count(c, w) - d, 0) + (a + d * kinds(c)) * q_{n-1}(w | c)) / (count(c) + a)

kinds(c) is the number of different tokens seen after c. The counts come from one set of strings.
A second set chooses each order's discount d and strength a, and the highest order.

    model = fit(g.sample(10_000, rng), g.sample(500, rng), g.eos)
    tables = model.next_token(strings)
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_HIGHEST_ORDER = 32
_DISCOUNTS = (0.0, 0.5, 0.8, 0.95)
_STRENGTHS = (0.1, 0.5, 2.0, 8.0, 32.0, 128.0, 1024.0, 1e6)  # the last all but ignores the counts
_LEAST_GAIN = 1e-5  # nats per token, for which a higher order is kept


class Smoothing(NamedTuple):
    discount: float  # d
    strength: float  # a

    def mix(
        self, count: np.ndarray, total: np.ndarray, kinds: np.ndarray, lower: np.ndarray
    ) -> np.ndarray:
        """The formula above. `total` is count(c), and `lower` is q_{n-1}."""
        own = np.maximum(count - self.discount, 0)
        left_to_lower = self.strength + self.discount * kinds
        return (own + left_to_lower * lower) / (total + self.strength)


@dataclass(frozen=True)
class NGram:
    eos: int
    orders: list[tuple["_Counts", Smoothing]]  # from order 1 up

    def next_token(self, xs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """As parse.next_token: for each string, a table whose row i is q(next token | x[:i])."""
        text = _Text(xs, self.eos)
        q = np.full((len(text.tokens), self.eos + 1), 1 / (self.eos + 1))
        for counts, smoothing in self.orders:
            rows = counts.rows(text.contexts)  # (positions that have a context, outcomes)
            total = rows.sum(axis=1, keepdims=True)
            kinds = np.count_nonzero(rows, axis=1, keepdims=True)
            q[text.positions] = smoothing.mix(rows, total, kinds, q[text.positions])
            text.lengthen_contexts(counts)
        return [q[i:j] for i, j in itertools.pairwise(text.edges)]


def fit(counted: Sequence[np.ndarray], tuning: Sequence[np.ndarray], eos: int) -> NGram:
    """Add one order after another, each with the smoothing that best predicts `tuning`."""
    corpus = _Text(counted, eos)
    held_out = _Text(tuning, eos)
    options = [Smoothing(d, a) for d in _DISCOUNTS for a in _STRENGTHS]
    q = np.full(len(held_out.tokens), 1 / (eos + 1))  # of each token that came

    orders: list[tuple[_Counts, Smoothing]] = []
    losses = []
    while len(orders) < _HIGHEST_ORDER and len(corpus.positions) and len(held_out.positions):
        grams, places, times = np.unique(corpus.grams(), return_inverse=True, return_counts=True)
        counts = _Counts(grams, times, outcomes=eos + 1)
        seen = counts.about(held_out.grams())
        candidates = [option.mix(*seen, q[held_out.positions]) for option in options]
        best = np.argmax([np.log(candidate).sum() for candidate in candidates])
        q[held_out.positions] = candidates[best]
        orders.append((counts, options[best]))
        losses.append(-np.log(q).mean())
        corpus.lengthen_contexts(counts, places)
        held_out.lengthen_contexts(counts)

    is_as_good_as_any = np.array(losses) <= min(losses) + _LEAST_GAIN
    return NGram(eos, orders[: np.argmax(is_as_good_as_any) + 1])


# The counting. Contexts are numbered, so that an n-gram is one integer: context * outcomes + token.


@dataclass(frozen=True)
class _Counts:
    """The n-grams of one order. They are sorted, so those of one context are neighbours."""

    grams: np.ndarray
    times: np.ndarray  # how often each was seen
    outcomes: int  # the terminals and EOS

    def places(self, grams: np.ndarray) -> np.ndarray:
        """Where these n-grams are in self.grams; -1 for one that was never seen."""
        places = self.grams.searchsorted(grams).clip(max=len(self.grams) - 1)
        return np.where(self.grams[places] == grams, places, -1)

    def about(self, grams: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """count(c, w), count(c) and kinds(c), for each of these n-grams."""
        places = self.places(grams)
        first, stop = self._ranges(grams // self.outcomes)
        before = np.append(0, self.times.cumsum())
        count = np.where(places >= 0, self.times[places], 0)
        return count, before[stop] - before[first], stop - first

    def rows(self, contexts: np.ndarray) -> np.ndarray:
        """count(c, w) for each of these contexts and every token: (contexts, outcomes)."""
        first, stop = self._ranges(contexts)
        kinds = stop - first
        # All the ranges, end to end. For 5:7 and 0:3, `row` is 0 0 1 1 1 and `places` 5 6 0 1 2.
        row = np.arange(len(contexts)).repeat(kinds)
        places = np.arange(len(row)) + (stop - kinds.cumsum())[row]
        table = np.zeros((len(contexts), self.outcomes))
        table[row, self.grams[places] % self.outcomes] = self.times[places]
        return table

    def _ranges(self, contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A context's n-grams are self.grams[first:stop]."""
        first = self.grams.searchsorted(contexts * self.outcomes)
        stop = self.grams.searchsorted((contexts + 1) * self.outcomes)
        return first, stop


class _Text:
    """Strings end to end, each with its EOS, and the contexts of their tokens at one order."""

    def __init__(self, xs: Sequence[np.ndarray], eos: int) -> None:
        end = np.array([eos])
        self.tokens = np.concatenate([part for x in xs for part in (x, end)])
        self.edges = np.cumsum([0, *(len(x) + 1 for x in xs)])
        self.eos = eos
        self.order = 1
        self.positions = np.arange(len(self.tokens))  # the tokens that have a context of this order
        self.contexts = np.zeros_like(self.positions)  # at order 1, all have the empty one

    def grams(self) -> np.ndarray:
        return self.contexts * (self.eos + 1) + self.tokens[self.positions]

    def lengthen_contexts(self, counts: _Counts, places: np.ndarray | None = None) -> None:
        """Go up one order: each n-gram becomes the next token's context, numbered by its place.

        A context that was seen only once says next to nothing, and is dropped.
        """
        if places is None:
            places = counts.places(self.grams())
        is_repeated = (places >= 0) & (counts.times[places] > 1)
        goes_on = is_repeated & (self.tokens[self.positions] != self.eos)
        self.positions = self.positions[goes_on] + 1
        self.contexts = places[goes_on]
        self.order += 1
        if self.order == 2:  # a string's first token has BOS as its context, under a new number
            starts = self.edges[:-1]
            self.positions = np.append(self.positions, starts)
            self.contexts = np.append(self.contexts, np.full_like(starts, len(counts.grams)))
