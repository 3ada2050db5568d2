"""Probabilities under any grammar, recursive or not: Stolcke's Earley parser, for a whole batch.

All strings advance a token at a time. An item says that a rule which began at `origin` has come as
far as `state`, and its weight is the probability of the tokens in between, over that of the same
tokens in their context; so nothing shrinks with the length. Loops of left corners and of unary
rules are summed once, ahead of time. parse.py is the door to this.

    parser = earley.Parser(g, rows=100)
    parser.read(first_tokens)
    parser.next  # (100, terminals + 1)
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

import branching
from cli import progress
from grammar import Grammar

_MAX_ITEMS = 10_000_000


class _Links(NamedTuple):
    """A sparse matrix. Row r's entries are those from first[r] up to first[r + 1]."""

    first: np.ndarray
    target: np.ndarray
    weight: np.ndarray

    def follow(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _ranges(self.first[rows], self.first[rows + 1])


class _Automaton(NamedTuple):
    """The rules as a tree of prefixes, in which no symbol derives the empty string."""

    lhs: np.ndarray  # by state. Nonterminals count from 0 here, and a's rules begin in state a
    final: np.ndarray  # by state: the probability that the rule ends there
    arcs: _Links  # state -> next state
    symbol: np.ndarray  # by arc: what it reads
    openings: _Links  # symbol -> the states that a rule is in after beginning with it
    chains: _Links  # nonterminal -> those that lead to it by unary rules, itself included
    corners: np.ndarray  # [a, b]: how often, on average, b stands at the left edge of a
    first_token: np.ndarray  # [a, t]: the probability that a's rule begins with terminal t
    begins: np.ndarray  # [t, symbol]: whether the symbol can begin with terminal t
    empty: np.ndarray  # by symbol: the probability of the empty string
    log_total: float  # of the probability that a derivation ends


class Parser:
    """`next` is each row's next-token distribution, and `log_prefix` its prefix's probability."""

    def __init__(self, g: Grammar, rows: int, dtype: type = float, spans: bool = False) -> None:
        self._g, self._a, self._rows, self._column = g, _compile(g), rows, 0
        self.log_prefix = np.full(rows, self._a.log_total)
        self.spans: list[np.ndarray] | None = [] if spans else None  # (row, symbol, start, end)
        # Items that wait for a symbol, sorted by (column, row, symbol): key, state, origin, weight.
        self._waiting = _Growing(int, int, int, dtype)
        self._predicted, self._offsets = _Growing(dtype), np.zeros(0, int)  # [column, row, a]
        wanted: np.ndarray = np.zeros((rows, len(g.symbols)), dtype)
        wanted[:, g.start] = 1 - (empty := self._a.empty[g.start])
        self._ahead: tuple[np.ndarray, ...] = (*np.zeros((3, 0), int), np.zeros(0, dtype))
        self._predict(wanted, np.full(rows, empty))

    def read(self, tokens: np.ndarray) -> None:
        """Take a token for each of the first len(tokens) rows. The other rows are dropped."""
        a, g, n = self._a, self._g, len(tokens)
        known = (tokens >= 0) & (tokens < g.eos)
        chance = self.next[np.arange(n), tokens * known] * known
        live = np.flatnonzero(chance)
        self.log_prefix[:n] += np.log(chance, where=chance > 0, out=np.full_like(chance, -np.inf))

        row, arc, origin, weight = self._ahead  # keep the items that this token can serve
        useful = np.zeros((self._rows, len(g.symbols)), bool)
        useful[live] = a.begins[tokens[live]]
        key = row * len(g.symbols) + a.symbol[arc]
        kept = np.flatnonzero(useful.ravel()[key])
        kept = kept[key[kept].argsort(kind="stable")]
        key = key[kept] + self._column * useful.size
        self._waiting.add(key, a.arcs.target[arc[kept]], origin[kept], weight[kept])

        done = (live, tokens[live], np.full(len(live), self._column), 1 / chance[live])
        self._column += 1
        (row, state, origin, weight), whole = self._complete(done, n)
        item, arc = a.arcs.follow(state)
        self._ahead = (row[item], arc, origin[item], weight[item] * a.arcs.weight[arc])
        forward = self._prediction(origin, row, a.lhs[state])[item] * self._ahead[3]
        wanted = np.zeros(n * len(g.symbols), weight.dtype)
        np.add.at(wanted, row[item] * len(g.symbols) + a.symbol[arc], forward)
        self._predict(wanted.reshape(n, len(g.symbols)), whole * (1 - a.empty[g.start]))

    def _predict(self, wanted: np.ndarray, end: np.ndarray) -> None:
        """From the symbols that items wait for, to all that begin here, and to the next token."""
        predicted = wanted[:, self._g.start :] @ self._a.corners
        self._offsets = np.append(self._offsets, self._predicted.size)
        self._predicted.add(predicted.ravel())
        tokens = wanted[:, : self._g.start] + predicted @ self._a.first_token
        self.next: np.ndarray = np.column_stack([tokens, end])

    def _prediction(self, column: np.ndarray, row: np.ndarray, a: np.ndarray) -> np.ndarray:
        return self._predicted.arrays[0][self._offsets[column] + row * len(self._a.corners) + a]

    def _complete(
        self, done: tuple[np.ndarray, ...], n: int
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Move items over the symbols that end here, as (row, symbol, start, weight), until no
        more end. Returns the items, and the weight of the start symbol over each whole prefix."""
        a, g, shape = self._a, self._g, (n, len(self._a.lhs), self._column)
        keys, states, origins, weights = (x[: self._waiting.size] for x in self._waiting.arrays)
        items, whole = list[list[np.ndarray]](), np.zeros(n, weights.dtype)
        pending = [*np.zeros((3, 0), int), weights[:0]]  # finished rules: row, lhs, origin, weight
        while True:
            row, symbol, start, weight = done
            if self.spans is not None:
                self.spans.append(np.stack([row, symbol, start, 0 * row + self._column], 1))
            key = (start * self._rows + row) * len(g.symbols) + symbol
            i, k = _ranges(keys.searchsorted(key), keys.searchsorted(key, "right"))
            moved = [row[i], states[k], origins[k], weight[i] * weights[k]]
            i, k = a.openings.follow(symbol)  # rules that begin with the symbol, if predicted
            opened = [row[i], a.openings.target[k], start[i], weight[i] * a.openings.weight[k]]
            opened = _where(self._prediction(opened[2], opened[0], a.lhs[opened[1]]) > 0, opened)
            if not items:  # the token itself; `chains` covers the unary rules over nonterminals
                moved, opened = _join([moved, opened]), _where(slice(0), opened)
            items += [moved, opened]
            row, state, origin, weight = _where(a.final[moved[1]] > 0, moved)
            finished = [row, a.lhs[state], origin, weight * a.final[state]]
            pending = _merge(_join([pending, finished]), (n, len(a.corners), self._column))
            if not len(pending[0]):
                return _merge(_join(items), shape), whole
            # A symbol's weight is whole once all that began later has been dealt with.
            latest = np.zeros(n, int)
            np.maximum.at(latest, pending[0], pending[2])
            ready = pending[2] == latest[pending[0]]
            (row, lhs, start, weight), pending = _where(ready, pending), _where(~ready, pending)
            i, k = a.chains.follow(lhs)
            above = [row[i], a.chains.target[k], 0 * i, weight[i] * a.chains.weight[k]]
            row, lhs, _, weight = _merge(above, (n, len(a.corners), 1))
            done = (row, lhs + g.start, latest[row], weight)
            done = tuple(_where(self._prediction(done[2], row, lhs) > 0, done))
            root = (done[1] == g.start) & (done[2] == 0)
            whole[done[0][root]] = done[3][root]


class Parsed(NamedTuple):
    log_probs: np.ndarray  # by string
    tables: np.ndarray  # by position: the next-token distribution
    spans: np.ndarray  # (symbol, start, end), for those that the tokens before them allow


def parse(
    g: Grammar, tokens: np.ndarray, edges: np.ndarray, wide: bool = False, spans: bool = False
) -> Parsed:
    """Parse strings that begin at `edges`, with a gap after each. `wide` floats underflow later."""
    order = np.argsort(-np.diff(edges), kind="stable")  # the rows that end first stand last
    starts, lengths = edges[order], np.diff(edges)[order] - 1
    parser = Parser(g, len(order), np.longdouble if wide else float, spans)
    tables, log_probs = np.zeros((len(tokens), g.eos + 1)), np.zeros(len(order))
    for column in progress(range(lengths[0] + 1), desc="parsing", delay=10):
        rows, going = len(parser.next), int((lengths > column).sum())
        with np.errstate(under="ignore", divide="ignore"):
            tables[starts[:rows] + column] = parser.next
            ending = np.log(parser.next[going:, g.eos])
        log_probs[order[going:rows]] = parser.log_prefix[going:rows] + ending
        if going:
            parser.read(tokens[starts[:going] + column])
    found = [np.column_stack([s[:, 1], s[:, 2:] + starts[s[:, :1]]]) for s in parser.spans or ()]
    here = np.arange(len(tokens) * spans)
    found += [np.stack([0 * here + a, here, here], 1) for a in np.flatnonzero(_compile(g).empty)]
    return Parsed(log_probs, tables, np.concatenate([np.zeros((0, 3), int), *found]))


class _Growing:
    """Arrays of one length, with room to append."""

    def __init__(self, *dtypes: type) -> None:
        self.size = 0
        self.arrays: list[np.ndarray] = [np.zeros(0, dtype) for dtype in dtypes]

    def add(self, *parts: np.ndarray) -> None:
        start, self.size = self.size, self.size + len(parts[0])
        if self.size > _MAX_ITEMS:
            raise MemoryError
        if self.size > len(self.arrays[0]):
            self.arrays = [
                np.concatenate([x[:start], np.empty(self.size, x.dtype)]) for x in self.arrays
            ]
        for array, part in zip(self.arrays, parts, strict=True):
            array[start : self.size] = part


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All (i, k) with starts[i] <= k < stops[i]."""
    counts = stops - starts
    if (total := counts.sum()) > _MAX_ITEMS:
        raise MemoryError
    i = np.arange(len(counts)).repeat(counts)
    return i, np.arange(total) + (stops - counts.cumsum())[i]


def _where(chosen: np.ndarray | slice, columns: Sequence[np.ndarray]) -> list[np.ndarray]:
    index = chosen if isinstance(chosen, slice) else chosen.nonzero()[0]
    return [column[index] for column in columns]


def _join(tables: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(parts) for parts in zip(*tables, strict=True)]


def _merge(table: list[np.ndarray], shape: tuple[int, int, int]) -> list[np.ndarray]:
    """Add up the weights, in the last column, of the entries whose other three columns agree."""
    key, size = (table[0] * shape[1] + table[1]) * shape[2] + table[2], math.prod(shape)
    if size < 20 * len(key) + 2000:  # a slot for every possible key is quicker than sorting
        keys, slot = None, key
    else:
        keys, slot = np.unique(key, return_inverse=True)
    sums = np.zeros(size if keys is None else len(keys), table[3].dtype)
    np.add.at(sums, slot, table[3])
    filled = (sums > 0).nonzero()[0]
    return [*np.unravel_index(filled if keys is None else keys[filled], shape), sums[filled]]


@lru_cache(maxsize=4)
@np.errstate(under="ignore")
def _compile(g: Grammar) -> _Automaton:
    T, N = g.start, len(g.nonterminals)
    total = branching.partition(g.rules, T, T + N, 1.0)
    assert total is not None  # at z = 1 it is a probability
    rules = branching.tilted(g.rules, total)  # the same derivations, given that they end
    empty = branching.partition(rules, T, T + N, 0.0)
    assert empty is not None
    solid = np.zeros(T + N, bool)  # whether a symbol can derive a token; rounding must not decide
    solid[:T] = True
    while more := [a for a, rhs, _ in rules if not solid[a] and solid[[*rhs]].any()]:
        solid[more] = True
    empty = np.where(solid, empty.clip(max=1), total > 0)

    # Each rule is a path from its lhs's state. An arc may then jump over symbols that are empty.
    lhs, step = list(range(N)), defaultdict[int, dict[int, int]](dict)
    final = defaultdict[int, float](float)
    mass = defaultdict(float, dict.fromkeys(lhs, 1.0))  # of the rules that pass through a state
    for a, rhs, prob in rules:
        state = a - T
        for b in rhs:
            if (state := step[state].setdefault(b, len(lhs))) == len(lhs):
                lhs.append(a - T)
            mass[state] += prob
        final[state] += prob
    arcs: list[dict[tuple[int, int], float]] = [defaultdict(float) for _ in lhs]
    for state in reversed(range(len(lhs))):
        scale = mass[state] * (1 - empty[T + state] if state < N and solid[T + state] else 1)
        final[state] /= mass[state]
        for b, after in step[state].items():
            chance = mass[after] / scale
            if solid[b]:
                arcs[state][b, after] += chance * (1 - empty[b])
            if empty[b]:
                final[state] += chance * empty[b] * final[after]
                for later, w in arcs[after].items():
                    arcs[state][later] += chance * empty[b] * w
    entries = [(s, b, after, w) for s, found in enumerate(arcs) for (b, after), w in found.items()]
    source, symbol, target = (np.array([e[k] for e in entries], int) for k in range(3))
    weight, opens = np.array([e[3] for e in entries]), source < N
    ends = np.array([final[state] for state in range(len(lhs))])

    left, unary = np.zeros((2, N, T + N))
    np.add.at(left, (source[opens], symbol[opens]), weight[opens])
    np.add.at(unary, (source[opens], symbol[opens]), (weight * ends[target])[opens])
    corners, chains = _closure(left[:, T:]), _closure(unary[:, T:]).T
    below, above = chains.nonzero()
    return _Automaton(
        lhs=np.array(lhs),
        final=ends,
        arcs=_links(source, target, weight, len(lhs)),
        symbol=symbol,
        openings=_links(symbol[opens], target[opens], weight[opens], T + N),
        chains=_links(below, above, chains[below, above], N),
        corners=corners,
        first_token=left[:, :T].copy(),
        begins=np.hstack([np.eye(T, dtype=bool), (corners @ left[:, :T]).T > 0]),
        empty=empty,
        log_total=float(np.log(total[T])),
    )


def _closure(matrix: np.ndarray) -> np.ndarray:
    """1 + M + M^2 + ..., as (1 + M)(1 + M^2)(1 + M^4)... No subtraction, so a zero stays a zero."""
    total = np.eye(len(matrix))
    for _ in range(60):
        if ((more := total + total @ matrix) == total).all():
            break
        total, matrix = more, matrix @ matrix
    return total


def _links(source: np.ndarray, target: np.ndarray, weight: np.ndarray, rows: int) -> _Links:
    order = source.argsort(kind="stable")
    return _Links(source[order].searchsorted(np.arange(rows + 1)), target[order], weight[order])
