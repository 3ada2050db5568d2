"""The two passes of parse.py, with sparse matrices and for a whole batch of strings at once.

A chart is one symbol's matrix of inside probabilities, whose entry (i, j) weighs the tokens from
position i to position j. Nearly all entries are zero, so only the others are kept. The strings of a
batch lie end to end and share their charts, so a rule costs a few calls of numpy for them all.

    "A -> B C [0.5] | D [0.5]" is weighted_sum([(0.5, product(b, c, PLAIN)), (0.5, d)], PLAIN)
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from cfglab.grammar import Grammar, InputError

MAX_SPANS = 10_000_000  # in one product; about 0.7 GiB while they are merged
_MAX_TABLE = 50_000_000  # positions times symbols, for one string
_BATCH_TOKENS = 25_000  # few enough for the charts to stay in the CPU's cache
_GAP = np.array([-1])  # it matches no terminal, so no span reaches over it into the next string


class Numbers(NamedTuple):
    """A semiring: how weights are added and multiplied."""

    plus: np.ufunc
    times: np.ufunc
    zero: float
    of: Callable  # turns a probability into a weight
    log: Callable  # turns a weight into a log probability


PLAIN = Numbers(plus=np.add, times=np.multiply, zero=0.0, of=float, log=np.log)
# Logs are slower, and take over only if plain probabilities underflow.
LOGS = Numbers(plus=np.logaddexp, times=np.add, zero=-np.inf, of=np.log, log=np.asarray)
# If every rule weighs 1, a span's weight is its number of parses.
COUNTS = PLAIN._replace(of=lambda _: 1.0)


class Batch(NamedTuple):
    """Strings end to end, with a gap after each, and the numbers in which to parse them.

    The strings `a b` and `c` have  tokens = [a, b, -1, c, -1]  and  edges = [0, 3, 5].
    """

    tokens: np.ndarray
    edges: np.ndarray  # where each string begins, and at last len(tokens)
    numbers: Numbers

    def by_string(self, table: np.ndarray) -> list[np.ndarray]:
        """Cut a table with a row for each position into a table for each string."""
        return [table[i:j] for i, j in itertools.pairwise(self.edges.tolist())]


@dataclass(frozen=True)
class Chart:
    """A sparse matrix: spans from `start` to `end`, sorted by start, each with a weight."""

    start: np.ndarray
    end: np.ndarray
    weight: np.ndarray
    size: int  # positions in the batch

    @cached_property
    def rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By position: whether spans start there, how many, and the index past the last of them.

        start = [0, 0, 2] gives counts = [2, 0, 1] and past = [2, anything, 3].
        """
        counts = np.bincount(self.start, minlength=self.size)
        past = np.empty(self.size, int)
        past[self.start] = np.arange(1, len(self.start) + 1)  # of repeated indices, the last wins
        return counts > 0, counts, past


# The two passes

_Inside = dict[tuple[int, ...], Chart]  # by a sequence of symbols, so the key of a alone is (a,)


def _inside(g: Grammar, batch: Batch) -> _Inside:
    """parse.inside_probabilities, as a chart for each symbol: inside[a,].

    The beginnings of rules, such as inside[b, c] for a -> b c d, are kept too. Rules that begin
    alike share them, and the second pass needs them.
    """
    numbers = batch.numbers
    size = len(batch.tokens)

    def certain(start: np.ndarray, width: int) -> Chart:
        """Spans of one width, each with probability 1."""
        return Chart(start, start + width, np.full(len(start), numbers.of(1)), size)

    inside: _Inside = {(): certain(np.arange(size), width=0)}  # for an empty right-hand side
    for token in range(len(g.terminals)):
        positions = (batch.tokens == token).nonzero()[0]
        inside[token,] = certain(positions, width=1)

    for a in g.bottom_up or ():
        for _, rhs, _ in g.rules_of[a]:
            for k in range(1, len(rhs)):
                beginning = rhs[: k + 1]
                if beginning not in inside:
                    inside[beginning] = product(inside[rhs[:k]], inside[rhs[k],], numbers)
        inside[a,] = weighted_sum([(prob, inside[rhs]) for _, rhs, prob in g.rules_of[a]], numbers)
    return inside


def _prefix(g: Grammar, batch: Batch, inside: _Inside) -> np.ndarray:
    """parse.prefix_probabilities: (symbols, positions)."""
    numbers = batch.numbers
    prefix = np.full((len(g.symbols), len(batch.tokens)), numbers.zero)
    prefix[g.start, batch.edges[:-1]] = numbers.of(1)

    for a in reversed(g.bottom_up or ()):
        for beginning, prob in _beginnings(g, a).items():
            *before, b = beginning
            if before:  # b starts where the symbols before it end
                chart = inside[tuple(before)]
                weight = numbers.times(prefix[a].take(chart.start), chart.weight)
                numbers.times(weight, numbers.of(prob), out=weight)
                numbers.plus.at(prefix[b], chart.end, weight)
            else:  # b starts where a starts
                weight = numbers.times(prefix[a], numbers.of(prob))
                numbers.plus(prefix[b], weight, out=prefix[b])
    return prefix


def _beginnings(g: Grammar, a: int) -> dict[tuple[int, ...], float]:
    """For each way in which a's right-hand side can begin, the probability that it does."""
    beginnings: dict[tuple[int, ...], float] = defaultdict(float)
    for _, rhs, prob in g.rules_of[a]:
        for k in range(len(rhs)):
            beginnings[rhs[: k + 1]] += prob
    return beginnings


# What parse.py asks of a batch. Each function gives an answer for each string.


def log_probs(g: Grammar, batch: Batch) -> np.ndarray:
    return batch.numbers.log(_string_weights(g, batch))


@np.errstate(over="ignore")
def parse_counts(g: Grammar, batch: Batch) -> np.ndarray:
    """As floats, which round a huge count."""
    return _string_weights(g, batch._replace(numbers=COUNTS))


def _string_weights(g: Grammar, batch: Batch) -> np.ndarray:
    """Each string's inside[start, 0, len]."""
    whole = _whole_strings(g, batch, _inside(g, batch))
    ends = batch.edges[1:] - 1  # a string ends at its gap
    return whole[ends]


def next_token_tables(g: Grammar, batch: Batch) -> list[np.ndarray]:
    inside = _inside(g, batch)
    prefix = _prefix(g, batch, inside)
    joint = prefix[: g.eos + 1]  # the terminals' rows, and one more, which is overwritten
    joint[g.eos] = _whole_strings(g, batch, inside)  # the string ends here
    table = _given_prefix(joint, batch.numbers, outcomes=g.eos + 1)
    return batch.by_string(table.T)


def symbol_end_tables(g: Grammar, batch: Batch) -> list[np.ndarray]:
    numbers = batch.numbers
    inside = _inside(g, batch)
    prefix = _prefix(g, batch, inside)
    joint = np.full_like(prefix, numbers.zero)
    for a in range(len(g.symbols)):  # a ends at j if it starts at some i, and derives x[i:j]
        chart = inside[a,]
        weight = numbers.times(prefix[a].take(chart.start), chart.weight)
        numbers.plus.at(joint[a], chart.end, weight)
    table = _given_prefix(joint, numbers, outcomes=len(g.terminals))
    return [rows[1:] for rows in batch.by_string(table.T)]  # nothing ends at position 0


def symbols_above_tables(g: Grammar, batch: Batch) -> list[np.ndarray]:
    """parse.plain_symbols_above, without its matrices `unfinished`, which are far less sparse.

    unfinished[a] is a product of steps, each from a level to the next. So prefix[a] @ unfinished[a]
    can be multiplied from the left: take the vector prefix[a] down the steps, to the terminals.
    """
    numbers = batch.numbers
    inside = _inside(g, batch)
    prefix = _prefix(g, batch, inside)
    levels = g.require_levels()[1:]  # the root needs no steps
    steps = [
        _step_down(g, parents, children, inside, prefix, numbers)
        for parents, children in itertools.pairwise(levels)
    ]

    joint = prefix  # the terminals' rows are right as they are, and the others are overwritten
    for n, symbols in enumerate(levels[:-1]):
        for place, a in enumerate(symbols):
            only_a = np.full((len(symbols), len(batch.tokens)), numbers.zero)
            only_a[place] = prefix[a]
            vector = only_a.ravel()
            for step in steps[n:]:
                vector = _vector_times(vector, step, numbers)
            joint[a] = vector

    joint[g.eos] = _whole_strings(g, batch, inside)  # EOS borrows the root's row
    table = _given_prefix(joint, numbers, outcomes=g.eos + 1)
    table[g.start] = table[: g.eos].sum(axis=0)  # the root is above every terminal
    return batch.by_string(table.T)


class _Step(NamedTuple):
    """A sparse matrix, whose entries are in no order."""

    row: np.ndarray
    column: np.ndarray
    weight: np.ndarray
    width: int


def _step_down(
    g: Grammar,
    parents: list[int],
    children: list[int],
    inside: _Inside,
    prefix: np.ndarray,
    numbers: Numbers,
) -> _Step:
    """step[(a, i), (b, j)] = P(a's first children derive x[i:j], and its next child is b).

    (a, i) is numbered (a's place among the parents) * positions + i, and (b, j) likewise. All
    terminals share one place, since only their sum is wanted.
    """
    positions = prefix.shape[1]
    place_of = {b: 0 if b < g.start else place for place, b in enumerate(children)}

    rows, columns, weights = [], [], []
    for place, a in enumerate(parents):
        # following[the first children][the place of the next] is a probability.
        following: dict[tuple[int, ...], dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for (*before, b), prob in _beginnings(g, a).items():
            following[tuple(before)][place_of[b]] += prob

        can_start = prefix[a] > numbers.zero
        for first_children, next_places in following.items():
            chart = inside[first_children]
            kept = can_start.take(chart.start).nonzero()[0]  # the other rows would multiply zeros
            row = place * positions + chart.start[kept]
            end = chart.end[kept]
            weight = chart.weight[kept]
            for next_place, prob in next_places.items():
                rows.append(row)
                columns.append(next_place * positions + end)
                weights.append(numbers.times(weight, numbers.of(prob)))
    width = (1 + max(place_of.values())) * positions
    return _Step(np.concatenate(rows), np.concatenate(columns), np.concatenate(weights), width)


def _vector_times(vector: np.ndarray, step: _Step, numbers: Numbers) -> np.ndarray:
    """vector @ step."""
    terms = vector[step.row]
    numbers.times(terms, step.weight, out=terms)
    result = np.full(step.width, numbers.zero)
    numbers.plus.at(result, step.column, terms)
    return result


def spans_and_tails(g: Grammar, batch: Batch) -> Iterator[tuple[dict, dict]]:
    """What trees.py builds on. Only earley.py skips spans, so here the tails are empty."""
    inside = _inside(g, batch)
    spans = []
    for a in range(len(g.symbols)):
        chart = inside[a,]
        spans.append(np.column_stack([np.full_like(chart.start, a), chart.start, chart.end]))
    return ((ends, {}) for ends in spans_by_string(np.concatenate(spans), batch.edges))


def spans_by_string(spans: np.ndarray, edges: np.ndarray) -> Iterator[dict]:
    """From a batch's rows of (symbol, start, end) to each string's {(symbol, start): ends}."""
    by_start = spans[:, 1].argsort(kind="stable")
    spans = spans[by_start]
    first_spans = spans[:, 1].searchsorted(edges[1:-1])  # of each string after the first
    for part, edge in zip(np.split(spans, first_spans), edges[:-1], strict=True):
        part = part - [0, edge, edge]  # positions count from the string's own beginning
        ends = defaultdict(list)
        for symbol, start, end in part.tolist():
            ends[symbol, start].append(end)
        yield ends


def _whole_strings(g: Grammar, batch: Batch, inside: _Inside) -> np.ndarray:
    """By position, the weight of the string that ends there: inside[start, 0, j]."""
    root = inside[g.start,]
    from_edge = np.isin(root.start, batch.edges, kind="table")
    whole = np.full(root.size, batch.numbers.zero)
    whole[root.end[from_edge]] = root.weight[from_edge]
    return whole


def _given_prefix(joint: np.ndarray, numbers: Numbers, outcomes: int) -> np.ndarray:
    """Divide each column by its prefix's probability: the sum of its first `outcomes` rows."""
    if numbers is LOGS:  # as in a softmax, subtract the largest so that exp does not underflow
        largest = joint.max(axis=0)
        joint = np.exp(joint - np.where(largest > -np.inf, largest, 0))
    total = joint[:outcomes].sum(axis=0)
    return joint / np.where(total > 0, total, 1)


# Sparse matrices


def product(a: Chart, b: Chart, numbers: Numbers) -> Chart:
    """Join each span (i, k) of a to each span (k, j) of b. A span may then be listed twice."""
    occupied, counts, past = b.rows
    left = occupied.take(a.end).nonzero()[0]  # the spans of a that have a partner in b
    middle = a.end[left]
    partners = counts[middle]
    right = past[middle] - 1  # the last partner of each
    pairs = partners.sum()
    if pairs > MAX_SPANS:
        raise MemoryError  # in_batches then tries a smaller batch
    if pairs > len(left):
        # left = [4, 7], partners = [3, 1] and right = [12, 20] become
        # left = [4, 4, 4, 7] and right = [10, 11, 12, 20]
        left = left.repeat(partners)
        right = (right + 1 - partners.cumsum()).repeat(partners)
        right += np.arange(pairs)
    weight = numbers.times(a.weight[left], b.weight[right])
    return Chart(a.start[left], b.end[right], weight, a.size)


def weighted_sum(terms: list[tuple[float, Chart]], numbers: Numbers) -> Chart:
    """Add charts, each times a probability, merging the entries for the same span."""
    # A span is packed into one integer, its start above its end, so that one sort orders both.
    spans = np.concatenate([chart.start << 32 | chart.end for _, chart in terms])
    weight = np.concatenate([numbers.times(chart.weight, numbers.of(p)) for p, chart in terms])
    order = spans.argsort(kind="stable")
    spans = spans[order]
    weight = weight[order]

    repeats = (spans[1:] == spans[:-1]).nonzero()[0] + 1
    if len(repeats):  # they are few, so delete them, and add each to the entry that stays
        extra = weight[repeats]
        spans = np.delete(spans, repeats)
        weight = np.delete(weight, repeats)
        # spans = [a, a, b, b, b] has repeats = [1, 3, 4], and in [a, b] they stay at [0, 1, 1].
        stays = repeats - np.arange(1, len(repeats) + 1)
        numbers.plus.at(weight, stays, extra)
    size = terms[0][1].size
    return Chart(spans >> 32, spans & 0xFFFFFFFF, weight, size)


# Batches

_Answer = TypeVar("_Answer")


def max_length(g: Grammar) -> int:
    """The longest string that a batch may hold."""
    tokens = 10_000 if g.bottom_up is None else 100_000
    return min(tokens, _MAX_TABLE // len(g.symbols))


def in_batches(
    answer: Callable[[Grammar, Batch], Iterable[_Answer]], g: Grammar, xs: list[np.ndarray]
) -> Iterator[_Answer]:
    """Call answer(g, batch) on batches of the strings, so memory does not grow with their number.

    A batch in which a probability underflows is parsed again in logs. One that takes too much
    memory or time is cut smaller, until a single string is to blame.
    """
    lengths = np.fromiter(map(len, xs), dtype=int)
    longest = lengths.max(initial=0)
    if longest > max_length(g):
        raise InputError(
            f"a string has {longest:,} tokens; the limit under {g.name} is {max_length(g):,}"
        )
    edges = np.concatenate([[0], np.cumsum(lengths + 1)])
    budget = _tokens_per_batch(g)
    numbers = PLAIN
    first = 0
    while first < len(xs):
        fitting = int(np.searchsorted(edges, edges[first] + budget, side="right")) - 1
        stop = max(fitting, first + 1)  # xs[first:stop] is what fits, but at least one string
        pieces = [_GAP] * (2 * (stop - first))
        pieces[::2] = xs[first:stop]  # string, gap, string, gap, ...
        tokens = np.concatenate(pieces)
        batch = Batch(tokens, edges[first : stop + 1] - edges[first], numbers)
        try:
            with np.errstate(under="raise" if numbers is PLAIN else "ignore", divide="ignore"):
                answers = answer(g, batch)
        except FloatingPointError:
            numbers = LOGS
        except (MemoryError, TimeoutError) as error:
            if stop == first + 1:
                cost = "time" if isinstance(error, TimeoutError) else "memory"
                raise InputError(
                    f"a string of {lengths[first]:,} tokens has too many partial parses under "
                    f"{g.name}, and would take too much {cost}; use shorter strings, or rules "
                    "that are less ambiguous"
                ) from None
            budget = len(tokens) // 4
        else:
            yield from answers
            first = stop


def _tokens_per_batch(g: Grammar) -> int:
    fit_in_tables = MAX_SPANS // len(g.symbols)
    if g.bottom_up is None:  # Earley's parser may keep an item for each rule and token
        return min(fit_in_tables, MAX_SPANS // len(g.rules) + 1)
    return min(fit_in_tables, _BATCH_TOKENS)
