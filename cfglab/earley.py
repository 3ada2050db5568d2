"""Probabilities under any grammar, recursive or not: Stolcke's Earley parser, for a whole batch.

The parser reads from left to right, and keeps a set of items. An item says that a rule which began
at the position `origin` has come as far as `state`. Each token takes Earley's three steps:

    predict    find the rules that may begin here, and so the next token's distribution
    scan       move the items that wait for this token over it
    complete   where a rule is finished, move the items that waited for its left-hand side

An item's weight is the probability that its rule derives the tokens since its origin, divided by
their probability given the tokens before them, so weights do not shrink as a string grows.
The strings of a batch are its rows, and advance together. parse.py calls this for recursive rules.

    parser = earley.Parser(g, rows=100)
    parser.read(first_tokens)
    parser.next  # (100, terminals + 1)
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from cfglab import parse, trees
from cfglab.grammar import Grammar, InputError
from cfglab.grammars import branching

_MAX_ITEMS = 10_000_000  # in any one table
_MAX_WORK = 1_000_000_000  # items moved, in one batch: up to a minute
_ROUND_WORK = 2_500  # a round of completion takes as long as moving this many items
_MAX_DENSE = 1_000  # nonterminals, up to which a matrix over all pairs of them is kept
_MAX_TERMS = 20_000  # of a series that is summed term by term


class _Items(NamedTuple):
    """A table with an entry for each item."""

    row: np.ndarray
    state: np.ndarray
    origin: np.ndarray
    weight: np.ndarray


class _Waiting(NamedTuple):
    """Items that wait for a symbol, with the state and weight that they have once it is found."""

    row: np.ndarray
    symbol: np.ndarray
    state: np.ndarray
    origin: np.ndarray
    weight: np.ndarray


class _Entries(NamedTuple):
    """The entries of a sparse matrix."""

    row: np.ndarray
    column: np.ndarray
    weight: np.ndarray


class Parser:
    """`next` is each row's next-token distribution, and `log_prefix` its prefix's log probability.

    With `spans`, it lists every (row, symbol, start, end) that it finds, and right recursion has
    quadratically many. With `tails` too, it skips those, and lists how to bring them back; see
    _skip_tails. Inside the parser, symbols have the numbers that _Rules gives them.
    """

    def __init__(
        self, g: Grammar, rows: int, dtype: type = float, spans: bool = False, tails: bool = False
    ) -> None:
        self._g = g
        self._rules = _compile(g)
        self._position = 0
        self._work = 0
        self.log_prefix = np.full(rows, self._rules.log_total)
        self.spans: list[np.ndarray] | None = [] if spans else None
        self._span_count = 0
        self._tails: list[np.ndarray] | None = [] if tails else None
        self._takes_shortcuts = tails or not spans

        # A call is a nonterminal that is looked for at one position of one row. These three tables
        # have an entry for each call, and _call() finds it.
        self._predicted = _Growing(dtype)  # the probability of the call, given the tokens before
        self._resumed = _Growing(bool)  # whether a rule that waits for it has more to come after
        self._first_caller = _Growing(int)  # its callers are the waiting items from this one on
        self._first_caller.add(np.zeros(1, int))
        self._first_call = _Growing(int)  # by position: where its calls begin in those tables
        # A caller is an item that waits for a call. These three have an entry for each caller.
        self._caller_state = _Growing(int)
        self._caller_origin = _Growing(int)
        self._caller_weight = _Growing(dtype)

        none = np.zeros(0, int)
        self._waiting = _Waiting(none, none, none, none, np.zeros(0, dtype))
        wanted: np.ndarray = np.zeros((rows, self._rules.symbols), dtype)
        wanted[:, self._rules.root] = 1
        self._predict(wanted)

    def read(self, tokens: np.ndarray) -> None:
        """Take a token for each of the first len(tokens) rows. The other rows are dropped."""
        rows = len(tokens)
        known = (tokens >= 0) & (tokens < self._g.eos)
        chance = self.next[np.arange(rows), np.where(known, tokens, 0)] * known
        with np.errstate(divide="ignore"):
            self.log_prefix[:rows] += np.log(chance)
        live = chance.nonzero()[0]  # the rows whose token is possible

        # Items that wait for a nonterminal are stored until it ends.
        waiting = self._served_by(live, tokens[live])
        for_token = waiting.symbol >= self._rules.nonterminals
        self._remember(_select(waiting, ~for_token), rows)

        # Scan: those that wait for the token itself move over it.
        row, _, state, origin, weight = _select(waiting, for_token)
        scanned = _Items(row, state, origin, weight / chance[row])
        self._position += 1
        if self.spans is not None:
            self._note_spans(live, tokens[live], np.full_like(live, self._position - 1))

        items = self._complete(scanned, rows)
        wanted = self._look_ahead(items, rows)
        self._predict(wanted)

    def _look_ahead(self, items: _Items, rows: int) -> np.ndarray:
        """Set the items to wait. Returns (rows, symbols): P(one of them needs the symbol next)."""
        rules = self._rules
        i, arc = rules.arcs.follow(items.state)
        row = items.row[i]
        symbol = rules.arc_symbol[arc]
        weight = items.weight[i] * rules.arcs.weight[arc]
        self._waiting = _Waiting(row, symbol, rules.arcs.column[arc], items.origin[i], weight)
        self._work += len(arc)

        # Stolcke's forward probability: that of the rule's call, times the item's own weight.
        call = self._call(items.origin, items.row, rules.lhs[items.state])
        forward = self._predicted.array[call][i] * weight
        wanted = np.zeros(rows * rules.symbols, weight.dtype)
        np.add.at(wanted, row * rules.symbols + symbol, forward)
        return wanted.reshape(rows, rules.symbols)

    def _predict(self, wanted: np.ndarray) -> None:
        """From the symbols that items wait for, to all that begin here, and to the next token."""
        rules = self._rules
        self._predicted_here = rules.left_corners.times(wanted[:, : rules.nonterminals])
        opening = rules.first_tokens.times(self._predicted_here)
        self.next: np.ndarray = wanted[:, rules.nonterminals :] + opening

    def _served_by(self, live: np.ndarray, tokens: np.ndarray) -> _Waiting:
        """The items that the token can advance: those whose awaited symbol can begin with it.

        Rules that begin at this position become items only here, once the token is known.
        """
        rules = self._rules
        predicted = self._predicted_here > 0  # (rows, nonterminals)

        # The nonterminals with a rule that begins with the token; then all that can begin with it.
        i, k = rules.opened_by_token.follow(tokens)
        opened = np.zeros(predicted.shape)
        opened[live[i], rules.opened_by_token.column[k]] = 1
        served = np.zeros((len(predicted), rules.symbols), bool)
        served[:, : rules.nonterminals] = predicted & (rules.left_parents.times(opened) > 0)
        served[live, rules.nonterminals + tokens] = True
        old = _select(self._waiting, served[self._waiting.row, self._waiting.symbol])

        # The rules that begin with one of those symbols, if their left-hand side is predicted.
        row, symbol = served.nonzero()
        i, k = rules.openings.follow(symbol)
        state = rules.openings.column[k]
        origin = np.full(len(i), self._position)
        new = _Waiting(row[i], symbol[i], state, origin, rules.openings.weight[k])
        return _join([old, _select(new, predicted[new.row, rules.lhs[state]])])

    def _complete(self, moved: _Items, rows: int) -> _Items:
        """Finish the rules that end here, and move their callers, until no more rules end.

        Returns all the items that have moved. A symbol's weight is final only when everything that
        began after it is finished, so each round takes the latest origin of each row.
        """
        rules = self._rules
        items = []
        # The finished rules, of which there are none yet. Their `state` is their left-hand side.
        pending = _select(moved, slice(0))
        latest = np.full(rows, self._position)
        while True:
            items.append(moved)
            self._work += _ROUND_WORK + len(moved.row)
            # A rule that began with the last round's symbol is unary: `unary_parents` has done it.
            ends = (rules.final[moved.state] > 0) & (moved.origin < latest[moved.row])
            row, state, origin, weight = _select(moved, ends)
            finished = _Items(row, rules.lhs[state], origin, weight * rules.final[state])
            pending = _join([pending, finished])
            if not len(pending.row):
                return _merge(_join(items), (rows, len(rules.lhs), self._position))
            pending = _merge(pending, (rows, rules.nonterminals, self._position))

            latest = np.zeros(rows, int)
            np.maximum.at(latest, pending.row, pending.origin)
            is_ready = pending.origin == latest[pending.row]
            row, lhs, _, weight = _select(pending, is_ready)
            pending = _select(pending, ~is_ready)

            row, symbol, weight = rules.unary_parents.times_sparse(_Entries(row, lhs, weight), rows)
            call = self._call(latest[row], row, symbol)
            if self.spans is not None:
                called = self._predicted.array[call] > 0  # some unary parents were not looked for
                self._note_spans(row[called], symbol[called] + self._g.start, latest[row[called]])
            i, state, origin, own_weight = self._callers(call)
            moved = _Items(row[i], state, origin, weight[i] * own_weight)

    def _skip_tails(self, waiting: _Waiting) -> _Waiting:
        """Leo's shortcut, with weights. It makes right recursion linear.

        In S -> a S, the S is a tail: when it ends, so does its caller, and that one's caller, in a
        chain as long as the string. So if an item waits for a tail, and the callers of its own rule
        all do too, they wait in its place. They have had the same done to them, so they are
        already the top of the chain.

            S(0) <- S(1) <- S(2) <- S(3)    becomes    S(0) <- S(1), S(0) <- S(2), S(0) <- S(3)
        """
        rules = self._rules
        tails = (~rules.has_more[waiting.state]).nonzero()[0]
        lhs = rules.lhs[waiting.state[tails]]
        own_call = self._call(waiting.origin[tails], waiting.row[tails], lhs)
        in_chain = ~self._resumed.array[own_call]  # all the callers of its rule wait for a tail too
        if not in_chain.any():
            return waiting

        # Each rule's left-hand side ends with its tail, and so do those above it by unary rules.
        ending = _Entries(tails[in_chain], lhs[in_chain], waiting.weight[tails[in_chain]])
        ending = rules.unary_parents.times_sparse(ending, len(waiting.row))
        item = ending.row
        call = self._call(waiting.origin[item], waiting.row[item], ending.column)
        # An item is skipped unless a caller of one of those symbols has more to read.
        skipped = np.zeros(len(waiting.row), bool)
        skipped[item] = True
        skipped[item[self._resumed.array[call]]] = False
        call = call[skipped[item]]
        item, lhs, weight = _select(ending, skipped[item])
        row = waiting.row[item]
        symbol = waiting.symbol[item]
        if self._tails is not None:
            here = np.full_like(row, self._position)
            self._tails.append(np.column_stack([row, symbol, here, lhs, waiting.origin[item]]))

        i, state, origin, own_weight = self._callers(call)
        self._work += len(i)
        tops = _Waiting(row[i], symbol[i], state, origin, weight[i] * own_weight)
        shape = (len(self.next), rules.nonterminals, len(rules.lhs), self._position)
        return _join([_select(waiting, ~skipped), _merge(tops, shape)])

    def _remember(self, waiting: _Waiting, rows: int) -> None:
        """Store this position's calls, and the items that wait for each."""
        rules = self._rules
        if self._takes_shortcuts:
            waiting = self._skip_tails(waiting)
        calls = rows * rules.nonterminals
        call = waiting.row * rules.nonterminals + waiting.symbol
        resumed = np.zeros(calls, bool)
        resumed[call[rules.has_more[waiting.state]]] = True

        self._first_call.add(np.array([self._predicted.size]))
        self._predicted.add(self._predicted_here[:rows].ravel())
        self._resumed.add(resumed)
        callers_per_call = np.bincount(call, minlength=calls)
        self._first_caller.add(self._caller_state.size + callers_per_call.cumsum())
        order = call.argsort(kind="stable")
        self._caller_state.add(waiting.state[order])
        self._caller_origin.add(waiting.origin[order])
        self._caller_weight.add(waiting.weight[order])

    def _call(self, position: np.ndarray, row: np.ndarray, symbol: np.ndarray) -> np.ndarray:
        """The index of a call, in the tables that have an entry for each."""
        return self._first_call.array[position] + row * self._rules.nonterminals + symbol

    def _callers(self, call: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each item that waits for some call[i]: that i, and its state, origin and weight."""
        first = self._first_caller.array
        i, k = _ranges(first[call], first[call + 1])
        state = self._caller_state.array[k]
        origin = self._caller_origin.array[k]
        return i, state, origin, self._caller_weight.array[k]

    def _note_spans(self, row: np.ndarray, symbol: np.ndarray, start: np.ndarray) -> None:
        assert self.spans is not None
        self._span_count += len(row)
        if self._span_count > _MAX_ITEMS:
            raise MemoryError
        self.spans.append(np.column_stack([row, symbol, start, np.full_like(row, self._position)]))


# Whole strings


def log_probs(g: Grammar, batch: parse.Batch) -> np.ndarray:
    return _read_batch(g, batch).log_probs


def next_token_tables(g: Grammar, batch: parse.Batch) -> list[np.ndarray]:
    return batch.by_string(_read_batch(g, batch, tables=True).tables)


def forests(g: Grammar, batch: parse.Batch) -> Iterator[trees.Forest]:
    found = _read_batch(g, batch, spans=True, tails=True)
    tails = _tails_by_string(g, found.tails, len(batch.ends))
    return trees.forests(g, found.spans, batch.edges, tails)


def _tails_by_string(g: Grammar, tails: np.ndarray, strings: int) -> Iterator[trees.Tails]:
    """For each string, {(symbol, start): each (lhs, origin) that ends whenever it does}."""
    tails = tails[tails[:, 0].argsort(kind="stable")]
    for part in np.split(tails, tails[:, 0].searchsorted(np.arange(1, strings))):
        above = defaultdict(list)
        for _, symbol, start, lhs, origin in part.tolist():
            above[g.start + symbol, start].append((g.start + lhs, origin))
        yield above


class _Found(NamedTuple):
    log_probs: np.ndarray
    tables: np.ndarray
    spans: np.ndarray  # (symbol, start, end), by position in the batch
    tails: np.ndarray  # (string, symbol, start, lhs, origin), by position in the string


def _read_batch(
    g: Grammar, batch: parse.Batch, tables: bool = False, spans: bool = False, tails: bool = False
) -> _Found:
    """Read all strings to their ends. Where parse.py would take logs, this takes wider floats."""
    lengths = np.diff(batch.edges) - 1
    string = np.argsort(-lengths, kind="stable")  # by row: the rows that end first stand last
    starts = batch.edges[string]
    lengths = lengths[string]
    dtype = np.longdouble if batch.numbers == parse.LOGS else float
    parser = Parser(g, len(string), dtype, spans=spans, tails=tails)

    log_probs = np.zeros(len(string))
    table = np.zeros((len(batch.tokens) if tables else 0, g.eos + 1))
    history = [(0, 0)]  # by position: the tokens read, and the work done
    tokens_read = 0
    total = int(lengths.sum())
    for position in tqdm(
        range(lengths[0] + 1), desc="parsing", delay=10, leave=False, mininterval=1
    ):
        rows = len(parser.next)
        going = int((lengths > position).sum())  # the rows after these end at this position
        with np.errstate(under="ignore", divide="ignore"):
            if tables:
                table[starts[:rows] + position] = parser.next
            ending = np.log(parser.next[going:, g.eos])
        log_probs[string[going:rows]] = parser.log_prefix[going:rows] + ending
        if going:
            parser.read(batch.tokens[starts[:going] + position])
            tokens_read += going
            history.append((tokens_read, parser._work))
            _check_work(history, total)

    row, symbol, start, end = _stacked(parser.spans, columns=4).T
    span_rows = [np.column_stack([symbol, starts[row] + start, starts[row] + end])]
    if spans:  # the parser never sees an empty span, since its rules jump over them
        everywhere = np.arange(len(batch.tokens))
        for a in parser._rules.nullable:
            span_rows.append(np.column_stack([np.full_like(everywhere, a), everywhere, everywhere]))
    tail_rows = _stacked(parser._tails, columns=5)
    tail_rows[:, 0] = string[tail_rows[:, 0]]
    return _Found(log_probs, table, np.concatenate(span_rows), tail_rows)


def _stacked(tables: list[np.ndarray] | None, columns: int) -> np.ndarray:
    """The rows of all the tables, of which there may be none."""
    no_rows = np.zeros((0, columns), int)
    return np.concatenate([no_rows, *(tables or ())])


def _check_work(history: list[tuple[int, int]], total_tokens: int) -> None:
    """Give up early if the rest of the tokens, at the pace of the last tenth, would take too long.

    This counts items and not seconds, so that every machine refuses the same strings.
    """
    tokens, work = history[-1]
    if work < _MAX_WORK / 20:  # too soon to tell
        return
    tokens_before, work_before = history[(len(history) - 1) * 9 // 10]
    pace = (work - work_before) / (tokens - tokens_before)
    if work + pace * (total_tokens - tokens) > _MAX_WORK:
        raise TimeoutError("the strings have too many partial parses")


# The rules, prepared once for each grammar


class _Rules(NamedTuple):
    """Each nonterminal's rules as a tree of states, so that rules which begin alike share items.

        A -> b c | b d e        (A) --b--> ( ) --c--> (final)
                                            '---d--> ( ) --e--> (final)

    Here the nonterminals count from 0, and a's rules begin in state a. The last is the root, which
    has the one rule `root -> start EOS`. Then come the terminals, and EOS.
    """

    nonterminals: int
    symbols: int
    root: int
    lhs: np.ndarray  # by state
    final: np.ndarray  # by state: the probability that the rule reads no more tokens
    has_more: np.ndarray  # by state: whether some rule has symbols left
    arcs: "_Sparse"  # [state, next state]
    arc_symbol: np.ndarray  # by arc: what it reads
    openings: "_Sparse"  # [symbol, the state of a rule that has begun with it]
    first_tokens: "_Sparse"  # [a, t]: the probability that a's rule begins with the terminal t
    opened_by_token: "_Sparse"  # the same, as [t, a]
    left_corners: "_Closure"  # [a, b]: how often b stands at the left edge of a. Stolcke's R_L
    left_parents: "_Closure"  # the same, as [b, a]
    unary_parents: "_Closure"  # [b, a]: how often a leads to b by unary rules. Stolcke's R_U
    nullable: list[int]  # the symbols that can be empty, in the grammar's own numbers
    log_total: float  # of the probability that a derivation ends


_Rule = tuple[int, tuple[int, ...], float]


@lru_cache(maxsize=4)
@np.errstate(under="ignore")
def _compile(g: Grammar) -> _Rules:
    total = branching.partition(g.rules, g.start, len(g.symbols), z=1.0)  # P(a derivation ends)
    assert total is not None
    ending_rules = branching.tilted(g.rules, total)  # the same derivations, given that they end
    empty = branching.partition(ending_rules, g.start, len(g.symbols), z=0.0)  # P(the empty string)
    assert empty is not None

    root = len(g.nonterminals)
    n = root + 1  # the nonterminals, with the root
    number = [*range(n, n + len(g.terminals)), *range(root)]  # from the grammar's numbers to ours
    eos = n + len(g.terminals)
    rules = [(number[a], tuple(number[b] for b in rhs), prob) for a, rhs, prob in ending_rules]
    rules.append((root, (number[g.start], eos), 1.0))
    with_tokens = _with_tokens(rules, n)
    p_empty = {eos: 0.0}
    for b, prob in zip(number, empty.tolist(), strict=True):
        p_empty[b] = min(prob, 1.0) if b in with_tokens else float(prob > 0)

    lhs, final, children = _prefix_trees(rules, n)
    arcs = _arcs_over_empty_symbols(children, final, p_empty, with_tokens)
    source, symbol, target = np.array(list(arcs)).T
    weight = np.array(list(arcs.values()))
    p_final = np.array(final)
    has_more = np.array([bool(found) for found in children])

    opens = source < n  # the arcs that read a rule's first symbol
    with_token = opens & (symbol >= n)
    with_nonterminal = opens & (symbol < n)
    first_tokens = _select(_Entries(source, symbol - n, weight), with_token)
    left = _select(_Entries(source, symbol, weight), with_nonterminal)
    unary = _select(_Entries(source, symbol, weight * p_final[target]), with_nonterminal)
    not_unary = with_token | (with_nonterminal & has_more[target])
    openings = _select(_Entries(symbol, target, weight), not_unary)
    return _Rules(
        nonterminals=n,
        symbols=eos + 1,
        root=root,
        lhs=np.array(lhs),
        final=p_final,
        has_more=has_more,
        arcs=_Sparse(_Entries(source, target, weight), (len(lhs), len(lhs))),
        arc_symbol=symbol,  # the arcs are sorted by source already, so _Sparse keeps their order
        openings=_Sparse(openings, (eos + 1, len(lhs))),
        first_tokens=_Sparse(first_tokens, (n, g.eos + 1)),
        opened_by_token=_Sparse(_transposed(first_tokens), (g.eos + 1, n)),
        left_corners=_Closure(left, n),
        left_parents=_Closure(_transposed(left), n),
        unary_parents=_Closure(_transposed(unary), n),
        nullable=empty.nonzero()[0].tolist(),
        log_total=float(np.log(total[g.start])),
    )


_Children = list[dict[int, tuple[int, float]]]  # by state: {symbol: (next state, probability)}


def _prefix_trees(
    rules: list[_Rule], nonterminals: int
) -> tuple[list[int], list[float], _Children]:
    """By state: its left-hand side, the probability that a rule stops there, and its children."""
    lhs = list(range(nonterminals))
    step: dict[tuple[int, int], int] = {}  # (state, symbol): the next state
    passing: dict[int, float] = defaultdict(float)  # the probability of the rules through a state
    stopping: dict[int, float] = defaultdict(float)
    for a, rhs, prob in rules:
        state = a
        passing[state] += prob
        for b in rhs:
            if (state, b) not in step:
                step[state, b] = len(lhs)
                lhs.append(a)
            state = step[state, b]
            passing[state] += prob
        stopping[state] += prob

    final = [0.0] * len(lhs)
    for state, prob in stopping.items():
        final[state] = prob / passing[state]
    children: _Children = [{} for _ in lhs]
    for (state, b), after in step.items():
        children[state][b] = (after, passing[after] / passing[state])
    return lhs, final, children


def _arcs_over_empty_symbols(
    children: _Children, final: list[float], p_empty: dict[int, float], with_tokens: set[int]
) -> dict[tuple[int, int, int], float]:
    """{(state, symbol, next state): weight}, where each arc reads at least one token.

    If b can be empty, a state before b takes on the arcs of the state after it, times the
    probability of that. It takes on its `final` in the same way, which is changed in place.
    """
    arcs: list[dict[tuple[int, int], float]] = [{} for _ in children]
    for state in reversed(range(len(children))):  # children before their parents
        for b, (after, prob) in children[state].items():
            if b in with_tokens:
                arcs[state][b, after] = prob
            if p_empty[b]:
                jump = prob * p_empty[b]
                final[state] += jump * final[after]
                for later, weight in arcs[after].items():
                    arcs[state][later] = jump * weight
    return {
        (state, b, after): weight
        for state, leaving in enumerate(arcs)
        for (b, after), weight in leaving.items()
    }


def _with_tokens(rules: list[_Rule], nonterminals: int) -> set[int]:
    """The symbols that can derive a token. The test P(empty) < 1 could go wrong by rounding."""
    users = defaultdict(list)
    for a, rhs, _ in rules:
        for b in rhs:
            users[b].append(a)
    todo = [b for b in users if b >= nonterminals]
    found = set(todo)
    while todo:
        for a in users[todo.pop()]:
            if a not in found:
                found.add(a)
                todo.append(a)
    return found


# Sparse matrices and tables


class _Sparse:
    """A sparse matrix. Row r's entries are those from first[r] up to first[r + 1]."""

    def __init__(self, entries: _Entries, shape: tuple[int, int]) -> None:
        order = entries.row.argsort(kind="stable")
        self.first = entries.row[order].searchsorted(np.arange(shape[0] + 1))
        self.column = entries.column[order]
        self.weight = entries.weight[order]
        self.width = shape[1]

    def follow(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All (i, k) such that entry k lies in rows[i]."""
        return _ranges(self.first[rows], self.first[rows + 1])

    def times_sparse(self, x: _Entries) -> _Entries:
        """x @ self, with the terms of each entry not yet added up."""
        i, k = self.follow(x.column)
        return _Entries(x.row[i], self.column[k], x.weight[i] * self.weight[k])

    def times(self, x: np.ndarray) -> np.ndarray:
        """x @ self."""
        return _dense(self.times_sparse(_entries(x)), (len(x), self.width))


class _Closure:
    """The matrix 1 + M + M^2 + ..., which follows M any number of times, and so sums its loops.

    It is summed once if it is small. A large one may be far denser than M, so then the series is
    summed anew for each vector. Neither way subtracts entries, so what is impossible stays at zero.
    """

    def __init__(self, m: _Entries, size: int) -> None:
        self._size = size
        self._summed = None
        if size <= _MAX_DENSE:
            self._summed = _sum_of_powers(_dense(m, (size, size)))
            self._matrix = _Sparse(_entries(self._summed), (size, size))
        else:
            # A rule such as A -> A b would need the most terms, but its series is 1 / (1 - p).
            loops = _select(m, m.row == m.column)
            self._looped = 1 / (1 - np.bincount(loops.row, loops.weight, minlength=size))
            self._matrix = _Sparse(_select(m, (m.row != m.column) & (m.weight > 0)), (size, size))

    def times(self, x: np.ndarray) -> np.ndarray:
        """x @ self."""
        if self._summed is not None:
            return x @ self._summed
        return _dense(self.times_sparse(_entries(x), len(x)), x.shape)

    def times_sparse(self, x: _Entries, rows: int) -> _Entries:
        """x @ self."""
        shape = (rows, self._size)
        if self._summed is not None:
            return _merge(self._matrix.times_sparse(x), shape)
        total = _select(x, slice(0))
        for _ in range(_MAX_TERMS):  # total = x + total @ M, until the floats stop changing
            row, column, weight = _merge(_join([x, self._matrix.times_sparse(total)]), shape)
            weight = weight * self._looped[column]
            if np.array_equal(weight, total.weight):
                return total
            total = _Entries(row, column, weight)
        raise InputError(
            "the grammar has a loop of left-recursive rules that is almost never left; "
            "give those rules less weight"
        )


def _sum_of_powers(m: np.ndarray) -> np.ndarray:
    """1 + M + M^2 + ..., as (1 + M)(1 + M^2)(1 + M^4)..."""
    total = np.eye(len(m))
    for _ in range(60):
        more = total + total @ m
        if (more == total).all():
            break
        total = more
        m = m @ m
    return total


def _entries(matrix: np.ndarray) -> _Entries:
    row, column = (matrix > 0).nonzero()
    return _Entries(row, column, matrix[row, column])


def _dense(entries: _Entries, shape: tuple[int, ...]) -> np.ndarray:
    matrix = np.zeros(math.prod(shape), entries.weight.dtype)
    np.add.at(matrix, entries.row * shape[1] + entries.column, entries.weight)
    return matrix.reshape(shape)


def _transposed(entries: _Entries) -> _Entries:
    return _Entries(entries.column, entries.row, entries.weight)


class _Growing:
    """An array with room to append."""

    def __init__(self, dtype: type) -> None:
        self.size = 0
        self.array: np.ndarray = np.zeros(0, dtype)

    def add(self, values: np.ndarray) -> None:
        start = self.size
        self.size += len(values)
        if self.size > _MAX_ITEMS:
            raise MemoryError
        if self.size > len(self.array):
            larger = np.empty(2 * self.size, self.array.dtype)
            larger[:start] = self.array[:start]
            self.array = larger
        self.array[start : self.size] = values


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All (i, k) with starts[i] <= k < stops[i].

    starts = [5, 0] and stops = [8, 1] give i = [0, 0, 0, 1] and k = [5, 6, 7, 0].
    """
    counts = stops - starts
    total = counts.sum()
    if total > _MAX_ITEMS:
        raise MemoryError
    i = np.arange(len(counts)).repeat(counts)
    return i, np.arange(total) + (stops - counts.cumsum())[i]


_Table = TypeVar("_Table", _Items, _Waiting, _Entries)  # arrays of one length, weights last


def _select(table: _Table, chosen: np.ndarray | slice) -> _Table:
    index: Any = chosen if isinstance(chosen, slice) else chosen.nonzero()[0]
    return type(table)(*[column[index] for column in table])


def _join(tables: Sequence[_Table]) -> _Table:
    return type(tables[0])(*map(np.concatenate, zip(*tables, strict=True)))


def _merge(table: _Table, shape: tuple[int, ...]) -> _Table:
    """Add up the weights of the entries whose other columns agree. `shape` bounds those columns."""
    key = table[0]  # the other columns as one number, like a flat index into an array of `shape`
    for column, bound in zip(table[1:-1], shape[1:], strict=True):
        key = key * bound + column
    slots = math.prod(shape)
    keys: np.ndarray
    if slots < 20 * len(key) + 2000:  # a slot for every possible key is quicker than sorting
        sums = np.zeros(slots, table.weight.dtype)
        np.add.at(sums, key, table.weight)
        keys = (sums > 0).nonzero()[0]
        sums = sums[keys]
    else:
        keys, slot = np.unique(key, return_inverse=True)
        sums = np.zeros(len(keys), table.weight.dtype)
        np.add.at(sums, slot, table.weight)
    columns: list[np.ndarray] = [*np.unravel_index(keys, shape), sums]
    return type(table)(*columns)
