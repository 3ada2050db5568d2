"""Exact answers about strings: membership, probability and the true next-token distribution.

This is the paper's dynamic programme (sections 4 and 5.3), with probabilities in place of yes and
no. One pass goes up the grammar, and finds which symbols derive which spans of a string. A second
goes down, and finds which symbols can follow each prefix. The file opens with both in plain form.
The scripts run the same two with sparse matrices, which take many strings and are far faster.

    python grammar.py --data cfg3f --samples 3 | python parse.py --data cfg3f

This file needs only grammar.py. Recursive grammars, trees and most flags need cfglab too.
"""

import argparse
import itertools
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

try:
    from cfglab.grammar import PAPER_GRAMMARS, Grammar, InputError, load
except ModuleNotFoundError:  # the two files have been copied out
    from grammar import PAPER_GRAMMARS, Grammar, InputError, load

if TYPE_CHECKING:
    from cfglab import trees

_String = np.ndarray | Sequence[int]  # token ids
Strings = Sequence[_String]

_MAX_SPANS = 10_000_000  # in one product; about 0.7 GiB while they are merged
_MAX_TABLE = 50_000_000  # positions times symbols, for one string
_BATCH_TOKENS = 25_000  # few enough for the charts to stay in the CPU's cache


# The dynamic programme, for one string and a grammar without recursion.
# Positions lie between the tokens, so a string of n tokens has the positions 0 to n.


def inside_probabilities(g: Grammar, x: _String) -> np.ndarray:
    """inside[a, i, j] = P(the symbol a derives x[i:j]). The paper's DP(i, j, a) is inside > 0.

    A rule a -> b c with probability p adds, for each position k where b may end and c begin,

        inside[a, i, j] += p * inside[b, i, k] * inside[c, k, j]

    The sum over k is a product of matrices, and a longer rule is a longer product.
    """
    x = checked_strings(g, [x])[0]  # as an array of ids
    positions = len(x) + 1
    inside = np.zeros((len(g.symbols), positions, positions))
    for i, token in enumerate(x):
        if 0 <= token < len(g.terminals):  # nothing derives an unknown token
            inside[token, i, i + 1] = 1

    for a in _bottom_up(g):
        for rule in g.rules_of[a]:
            # so_far[i, k] = P(the rule's symbols so far derive x[i:k]). With none yet, k must be i.
            so_far = np.eye(positions)
            for b in rule.rhs:
                so_far = so_far @ inside[b]
            inside[a] += rule.prob * so_far
    return inside


def prefix_probabilities(g: Grammar, inside: np.ndarray) -> np.ndarray:
    """prefix[a, j] = P(a string begins with x[:j], and the symbol a starts at position j).

    The paper's DP_2(j, a) is prefix > 0. Dividing by P(a string begins with x[:j]) gives its
    DP'_2(j, a), the probability that a follows this prefix.

    In a rule a -> b c with probability p, b starts where a starts, and c starts where b ends:

        prefix[b, i] += p * prefix[a, i]
        prefix[c, j] += p * prefix[a, i] * inside[b, i, j]      for each i
    """
    positions = inside.shape[1]
    prefix = np.zeros((len(g.symbols), positions))
    prefix[g.start, 0] = 1

    for a in reversed(_bottom_up(g)):
        for rule in g.rules_of[a]:
            # so_far[j] = P(a string begins with x[:j], and this rule's next symbol starts at j)
            so_far = rule.prob * prefix[a]
            for b in rule.rhs:
                prefix[b] += so_far
                so_far = so_far @ inside[b]
    return prefix


def plain_next_token(g: Grammar, x: _String) -> np.ndarray:
    """A (len + 1, terminals + 1) table whose row j is P(next token | x[:j]).

    A string that begins with x[:j] either goes on with a terminal or ends. The last column is
    for the end.
    """
    inside = inside_probabilities(g, x)
    prefix = prefix_probabilities(g, inside)
    goes_on = prefix[: len(g.terminals)].T  # (positions, terminals)
    ends = inside[g.start, 0]  # (positions,): x[:j] is a whole string
    joint = np.column_stack([goes_on, ends])
    total = joint.sum(axis=1, keepdims=True)  # P(a string begins with x[:j])
    return joint / np.where(total > 0, total, 1)  # an impossible prefix keeps its row of zeros


def plain_symbols_above(g: Grammar, x: _String) -> np.ndarray:
    """A (len + 1, symbols) table whose row j is P(the symbol a is above the next token | x[:j]).

    Such an a starts at some i <= j, and is unfinished at j: what it derives begins with x[i:j], and
    goes on. In a rule a -> b c with probability p, either b is unfinished, or b has ended and c is:

        unfinished[a] += p * (unfinished[b] + inside[b] @ unfinished[c])

    The sum over i is then prefix[a] @ unfinished[a].
    """
    g.require_levels()
    inside = inside_probabilities(g, x)
    prefix = prefix_probabilities(g, inside)
    positions = inside.shape[1]
    unfinished = np.zeros_like(inside)
    unfinished[: len(g.terminals)] = np.eye(positions)  # a terminal is unfinished until it is read

    for a in _bottom_up(g):
        for rule in g.rules_of[a]:
            so_far = np.eye(positions)
            for b in rule.rhs:
                unfinished[a] += rule.prob * so_far @ unfinished[b]
                so_far = so_far @ inside[b]

    joint = np.einsum("ai,aij->ja", prefix, unfinished)  # (positions, symbols)
    total = joint[:, g.start] + inside[g.start, 0]  # the string goes on, or it ends
    return joint / np.where(total > 0, total, 1)[:, None]


def _bottom_up(g: Grammar) -> list[int]:
    """The nonterminals, each after all the symbols of its rules."""
    if g.bottom_up is None:
        raise InputError(f"{g.name} is recursive; use parse.log_prob or parse.next_token")
    return g.bottom_up


# The same two passes, with sparse matrices and for a whole batch of strings at once.
# A chart is one symbol's matrix inside[a]. Nearly all its entries are zero, so only the others are
# kept. The strings of a batch lie end to end and share their charts, so a rule costs a few calls of
# numpy for them all. The rules  A -> B C [0.5] | D [0.5]  are
#
#     _weighted_sum([(0.5, _product(b, c, PLAIN)), (0.5, d)], PLAIN)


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
_COUNTS = PLAIN._replace(of=lambda _: 1.0)


class Batch(NamedTuple):
    """Strings end to end, with a gap after each, and the numbers in which to parse them.

    The strings `a b` and `c` have  tokens = [a, b, -1, c, -1]  and  edges = [0, 3, 5].
    """

    tokens: np.ndarray
    edges: np.ndarray  # where each string begins, and at last len(tokens)
    numbers: Numbers

    @property
    def ends(self) -> np.ndarray:
        """Where each string ends, which is at its gap."""
        return self.edges[1:] - 1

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


_Inside = dict[tuple[int, ...], Chart]  # by a sequence of symbols, so the key of a alone is (a,)


def _inside(g: Grammar, batch: Batch) -> _Inside:
    """inside_probabilities, as a chart for each symbol a: inside[a,], with a tuple as its key.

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

    for a in _bottom_up(g):
        for _, rhs, _ in g.rules_of[a]:
            for k in range(1, len(rhs)):
                beginning = rhs[: k + 1]
                if beginning not in inside:
                    inside[beginning] = _product(inside[rhs[:k]], inside[rhs[k],], numbers)
        terms = [(prob, inside[rhs]) for _, rhs, prob in g.rules_of[a]]
        inside[a,] = _weighted_sum(terms, numbers)
    return inside


def _prefix(g: Grammar, batch: Batch, inside: _Inside) -> np.ndarray:
    """prefix_probabilities: (symbols, positions)."""
    numbers = batch.numbers
    prefix = np.full((len(g.symbols), len(batch.tokens)), numbers.zero)
    prefix[g.start, batch.edges[:-1]] = numbers.of(1)

    for a in reversed(_bottom_up(g)):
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


def _product(a: Chart, b: Chart, numbers: Numbers) -> Chart:
    """Join each span (i, k) of a to each span (k, j) of b. A span may then be listed twice."""
    occupied, counts, past = b.rows
    left = occupied.take(a.end).nonzero()[0]  # the spans of a that have a partner in b
    middle = a.end[left]
    partners = counts[middle]
    right = past[middle] - 1  # the last partner of each
    pairs = partners.sum()
    if pairs > _MAX_SPANS:
        raise MemoryError  # _in_batches then tries a smaller batch
    if pairs > len(left):
        # left = [4, 7], partners = [3, 1] and right = [12, 20] become
        # left = [4, 4, 4, 7] and right = [10, 11, 12, 20]
        left = left.repeat(partners)
        right = (right + 1 - partners.cumsum()).repeat(partners)
        right += np.arange(pairs)
    weight = numbers.times(a.weight[left], b.weight[right])
    return Chart(a.start[left], b.end[right], weight, a.size)


def _weighted_sum(terms: list[tuple[float, Chart]], numbers: Numbers) -> Chart:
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


# What the two passes tell. Each function takes a list of strings, and has a helper for one batch.
# A recursive grammar has no order from the bottom up, so Earley's parser reads its strings instead.


def accepts(g: Grammar, xs: Strings) -> np.ndarray:
    """Whether each string is in the language."""
    return log_prob(g, xs) > -np.inf


def log_prob(g: Grammar, xs: Strings) -> np.ndarray:
    """The natural log of each string's probability, over all its parses; -inf if it has none."""
    return np.fromiter(_in_batches(_log_probs, g, xs), dtype=float)


def _log_probs(g: Grammar, batch: Batch) -> np.ndarray:
    if g.bottom_up is None:
        from cfglab import earley

        return earley.log_probs(g, batch)
    whole = _whole_strings(g, batch, _inside(g, batch))
    return batch.numbers.log(whole[batch.ends])


def next_token(g: Grammar, xs: Strings) -> list[np.ndarray]:
    """For each string, a (len + 1, terminals + 1) table whose row i is P(next token | x[:i]).

    The last column is "the string ends here". Rows after an impossible token are zero.
    """
    return list(_in_batches(_next_token_tables, g, xs))


def _next_token_tables(g: Grammar, batch: Batch) -> list[np.ndarray]:
    if g.bottom_up is None:
        from cfglab import earley

        return earley.next_token_tables(g, batch)
    inside = _inside(g, batch)
    prefix = _prefix(g, batch, inside)
    joint = prefix[: g.eos + 1]  # the terminals' rows, and the root's, which EOS takes over
    joint[g.eos] = _whole_strings(g, batch, inside)  # the string ends here
    table = _given_prefix(joint, batch.numbers, outcomes=g.eos + 1)
    return batch.by_string(table.T)


def _whole_strings(g: Grammar, batch: Batch, inside: _Inside) -> np.ndarray:
    """By position, the weight of the string that ends there: inside[start, 0, j]."""
    root = inside[g.start,]
    from_edge = np.isin(root.start, batch.edges, kind="table")
    whole = np.full(root.size, batch.numbers.zero)
    whole[root.end[from_edge]] = root.weight[from_edge]
    return whole


def _given_prefix(joint: np.ndarray, numbers: Numbers, outcomes: int) -> np.ndarray:
    """Divide each column by its prefix's probability: the sum of its first `outcomes` rows."""
    if numbers == LOGS:  # as in a softmax, subtract the largest so that exp does not underflow
        largest = joint.max(axis=0)
        joint = np.exp(joint - np.where(largest > -np.inf, largest, 0))
    total = joint[:outcomes].sum(axis=0)
    return joint / np.where(total > 0, total, 1)


def first_error(x: _String, table: np.ndarray) -> int | None:
    """The index of the first token that cannot be right, given the string's next-token table.

    It is len(x) if the string stops too early, and None if the string is valid.
    """
    x = _as_ids(x, "the string")
    if len(table) != len(x) + 1:
        raise InputError(f"a table of {len(table)} rows is not that of {len(x)} tokens")
    eos = table.shape[1] - 1
    for i, token in enumerate(x):
        if not 0 <= token < eos or table[i, token] == 0:
            return i
    return None if table[-1, eos] > 0 else len(x)


def symbol_ends(g: Grammar, xs: Strings) -> list[np.ndarray]:
    """For each string, a (len, symbols) table of where symbols end, judged without looking ahead.

    table[i, a] = P(token i is the last one under an ancestor a | x[: i + 1])
    """
    g.require_levels()
    return list(_in_batches(_symbol_end_tables, g, xs))


def _symbol_end_tables(g: Grammar, batch: Batch) -> list[np.ndarray]:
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


def symbols_above(g: Grammar, xs: Strings) -> list[np.ndarray]:
    """For each string, a (len + 1, symbols) table: the exact belief about the tree, by prefix.

    table[i, a] = P(a is the next token or one of its ancestors | x[:i])

    No symbol is above EOS. So in each row, a level's symbols add up to P(the string goes on), and
    a string that must end has a last row of zeros. Rows after an impossible token are zero too.
    """
    g.require_levels()
    return list(_in_batches(_symbols_above_tables, g, xs))


def _symbols_above_tables(g: Grammar, batch: Batch) -> list[np.ndarray]:
    """plain_symbols_above, without its matrices `unfinished`, which are far less sparse.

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


# Trees. The first pass says which symbols derive which spans, and trees.py joins those into parses.


def best_parse(g: Grammar, xs: Strings, *, auxiliary: bool = False) -> list["trees.Tree | None"]:
    """Each string's most probable tree, or None. Ties go to the rules that come first.

    The symbols that stand for a grammar file's operators are left out, unless `auxiliary`.
    """
    return [forest.best(auxiliary) for forest in _in_batches(_forests, g, xs)]


def count_parses(g: Grammar, xs: Strings, exact: bool = True) -> list[int | float]:
    """How many trees each string has, or inf. Unless `exact`, a huge count may be rounded."""
    xs = checked_strings(g, xs)
    if g.bottom_up is None:
        return [forest.count() for forest in _in_batches(_forests, g, xs)]
    rounded = list(_in_batches(_rounded_counts, g, xs))
    if not exact:
        return rounded
    limit = 2**53  # a float holds every integer below this; larger counts are made again, as ints
    huge = [x for x, count in zip(xs, rounded, strict=True) if count >= limit]
    forests = _in_batches(_forests, g, huge)  # in the order in which they are needed below
    return [int(count) if count < limit else next(forests).count() for count in rounded]


@np.errstate(over="ignore")
def _rounded_counts(g: Grammar, batch: Batch) -> np.ndarray:
    batch = batch._replace(numbers=_COUNTS)
    whole = _whole_strings(g, batch, _inside(g, batch))
    return whole[batch.ends]


def _forests(g: Grammar, batch: Batch) -> Iterator["trees.Forest"]:
    from cfglab import trees

    if g.bottom_up is None:
        from cfglab import earley

        return earley.forests(g, batch)
    inside = _inside(g, batch)
    spans = []
    for a in range(len(g.symbols)):
        chart = inside[a,]
        spans.append(np.column_stack([np.full_like(chart.start, a), chart.start, chart.end]))
    return trees.forests(g, np.concatenate(spans), batch.edges)


# From a list of strings to batches.

_Answer = TypeVar("_Answer")


def _in_batches(
    answer: Callable[[Grammar, Batch], Iterable[_Answer]], g: Grammar, xs: Strings
) -> Iterator[_Answer]:
    """Call answer(g, batch) on batches of the strings, so memory does not grow with their number.

    A batch in which a probability underflows is parsed again in logs. One that takes too much
    memory or time is cut smaller, until a single string is to blame.
    """
    xs = checked_strings(g, xs)
    lengths = np.fromiter(map(len, xs), dtype=int)
    longest = lengths.max(initial=0)
    limit = 10_000 if g.bottom_up is None else 100_000
    limit = min(limit, _MAX_TABLE // len(g.symbols))
    if longest > limit:
        raise InputError(f"a string has {longest:,} tokens; the limit under {g.name} is {limit:,}")

    edges = np.concatenate([[0], np.cumsum(lengths + 1)])
    budget = _tokens_per_batch(g)
    numbers = PLAIN
    gap = np.array([-1])  # it matches no terminal, so no span reaches over it into the next string
    first = 0
    while first < len(xs):
        fitting = int(np.searchsorted(edges, edges[first] + budget, side="right")) - 1
        stop = max(fitting, first + 1)  # xs[first:stop] is what fits, but at least one string
        pieces = [gap] * (2 * (stop - first))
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
    fit_in_tables = _MAX_SPANS // len(g.symbols)
    if g.bottom_up is None:  # Earley's parser may keep an item for each rule and token
        return min(fit_in_tables, _MAX_SPANS // len(g.rules) + 1)
    return min(fit_in_tables, _BATCH_TOKENS)


def checked_strings(g: Grammar, xs: Strings) -> list[np.ndarray]:
    """The strings as arrays of token ids. Text, floats and a lone string are refused.

    Any integer will do as an id. One that is no terminal, such as the -1 of `g.encode` or a model's
    BOS, raises no error: its string is just not in the language.
    """
    if isinstance(xs, str | bytes):
        raise InputError(f"{g.name}'s strings are token ids, not text; use [g.encode(text)]")
    try:
        numbered = enumerate(xs)
    except TypeError:
        raise InputError(f"expected a list of strings, not {type(xs).__name__}") from None
    int_type = np.dtype(int)
    strings = []
    for i, x in numbered:
        # The usual case, and what g.sample gives, needs no conversion.
        if type(x) is np.ndarray and x.dtype is int_type and x.ndim == 1:
            strings.append(x)
        else:
            strings.append(_as_ids(x, f"string {i}"))
    return strings


def _as_ids(x: Any, name: str) -> np.ndarray:
    """One string as an array of ints. An error calls it by `name`."""
    if isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.kind in "iu":
        return x.astype(int)
    if hasattr(x, "tolist"):  # another array, or a tensor on any device
        x = x.tolist()
    if isinstance(x, int):
        raise InputError(f"{name} is a single id; if you have one string, put it in a list: [x]")
    if isinstance(x, bytes) or not isinstance(x, Sequence):
        raise InputError(f"{name} is of type {type(x).__name__}, not a list of token ids")
    kinds = {str} if isinstance(x, str) else set(map(type, x))
    for kind in kinds:
        if issubclass(kind, str):
            raise InputError(f"{name} is text; g.encode(text) gives its token ids")
        if kind is bool or not hasattr(kind, "__index__"):
            raise InputError(f"{name} holds a {kind.__name__}, but token ids are integers")
    try:
        return np.fromiter(map(operator.index, x), dtype=int, count=len(x))
    except (TypeError, OverflowError):
        raise InputError(f"{name} holds something that is not a token id") from None


def main() -> None:
    if find_spec("cfglab") is not None:
        from cfglab.commands import parse as command

        command.run(sys.modules[__name__])  # this very module, so an edited copy runs as edited
    else:  # the two files have been copied out
        parser = argparse.ArgumentParser(description="Judge the strings on the lines of stdin.")
        parser.add_argument("--data", choices=PAPER_GRAMMARS, default="cfg3f")
        g = load(parser.parse_args().data)
        lines = sys.stdin.read().rstrip().splitlines()
        for logp in log_prob(g, [g.encode(line) for line in lines]):
            print(f"valid    ln P = {logp:.6f}" if logp > -np.inf else "invalid")


if __name__ == "__main__":
    main()
