"""Sparse charts, and the two things that parse.py does with them: multiply and add.

A chart is a matrix whose entry (i, j) weighs the span of tokens from i to j. Nearly all entries
are zero, so only the others are kept. The weights may be probabilities, their logs, or counts.

    "A -> B C [0.5] | D [0.5]" is weighted_sum([(0.5, product(b, c, PLAIN)), (0.5, d)], PLAIN)
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

MAX_SPANS = 10_000_000  # in one product; about 0.7 GiB while they are merged


class Numbers(NamedTuple):
    """A semiring. Plain probabilities are faster; logs take over if those underflow."""

    plus: np.ufunc
    times: np.ufunc
    zero: float
    of: Callable  # from a probability
    log: Callable  # to its log


PLAIN = Numbers(np.add, np.multiply, 0.0, float, np.log)
LOGS = Numbers(np.logaddexp, np.add, -np.inf, np.log, np.asarray)
COUNTS = Numbers(np.add, np.multiply, 0.0, lambda _: 1.0, np.log)


@dataclass(frozen=True)
class Chart:
    """A sparse matrix: spans from `start` to `end`, sorted by start, each with a weight."""

    start: np.ndarray
    end: np.ndarray
    weight: np.ndarray
    size: int  # positions in the batch

    @cached_property
    def rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By position: whether spans start there, how many, and the index past the last of them."""
        counts, past = np.bincount(self.start, minlength=self.size), np.empty(self.size, int)
        past[self.start] = np.arange(1, len(self.start) + 1)  # of repeated indices, the last wins
        return counts > 0, counts, past


def product(a: Chart, b: Chart, numbers: Numbers) -> Chart:
    """Join each span (i, j) of a to each span (j, k) of b."""
    occupied, counts, past = b.rows
    left = occupied.take(a.end).nonzero()[0]
    middle = a.end[left]
    counts, right = counts[middle], past[middle] - 1
    if (total := counts.sum()) > MAX_SPANS:
        raise MemoryError
    if total > len(left):  # a span with three partners is listed thrice, beside each in turn
        left, right = left.repeat(counts), (right + 1 - counts.cumsum()).repeat(counts)
        right += np.arange(total)
    return Chart(
        a.start[left], b.end[right], numbers.times(a.weight[left], b.weight[right]), a.size
    )


def weighted_sum(terms: list[tuple[float, Chart]], numbers: Numbers) -> Chart:
    """Add charts, each times a probability, merging the entries for the same span."""
    spans = np.concatenate([chart.start << 32 | chart.end for _, chart in terms])
    weight = np.concatenate([numbers.times(chart.weight, numbers.of(p)) for p, chart in terms])
    order = spans.argsort(kind="stable")
    spans, weight = spans[order], weight[order]
    repeats = (spans[1:] == spans[:-1]).nonzero()[0] + 1
    if len(repeats):  # they are few, so add each to the entry that stays for its span
        extra = weight[repeats]
        spans, weight = np.delete(spans, repeats), np.delete(weight, repeats)
        numbers.plus.at(weight, repeats - np.arange(1, len(repeats) + 1), extra)
    return Chart(spans >> 32, spans & 2**32 - 1, weight, terms[0][1].size)
