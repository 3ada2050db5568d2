"""How large a recursive grammar's derivations are on average.

Symbols that are recursive through one another form a group. Counts flow from group to group in one
direction, and in circles inside a group, where they add up to a geometric series.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cfglab.grammar import InputError, Rule


def mean_counts(rules: Sequence[Rule], terminals: int, symbols: int) -> np.ndarray:
    """How often each symbol occurs in a derivation, on average; inf if there is no bound.

    `terminals` and `symbols` say how many there are. The start symbol occurs once, and each b in
    a rule a -> ... b ... with probability p adds

        counts[b] += counts[a] * p

    So counts flow down from the start. Inside a group of symbols that are recursive through one
    another they also flow in circles, which gives a geometric series.
    """
    rules_of = by_lhs(rules, symbols)
    counts = [0.0] * symbols
    start = terminals  # the start symbol is numbered right after them
    counts[start] = 1.0
    for group in reversed(recursive_groups(rules_of, terminals)):
        place = {symbol: i for i, symbol in enumerate(group)}
        rules_of_group = [rule for symbol in group for rule in rules_of[symbol]]
        flows = [(a, b, p) for a, rhs, p in rules_of_group for b in rhs]  # from a to b
        # The entries of a matrix that takes the counts one step on: (row b, column a, p).
        within_group = [(place[b], place[a], p) for a, b, p in flows if b in place]
        if within_group:
            from_above = np.array([counts[a] for a in group])
            totals = geometric_series(np.array(within_group), from_above)
            if totals is None:
                return np.full(symbols, np.inf)
            for symbol, total in zip(group, totals.tolist(), strict=True):
                counts[symbol] = total
        for a, b, p in flows:
            if b not in place:
                counts[b] += counts[a] * p
    return np.array(counts)


def by_lhs(rules: Sequence[Rule], symbols: int) -> list[list[Rule]]:
    rules_of: list[list[Rule]] = [[] for _ in range(symbols)]
    for rule in rules:
        rules_of[rule.lhs].append(rule)
    return rules_of


def recursive_groups(rules_of: list[list[Rule]], terminals: int) -> list[list[int]]:
    """The nonterminals in groups whose members lead to one another, each after those that it uses.

    These are the strongly connected components, by Kosaraju's two depth-first searches.
    """
    uses = [[b for rule in rules for b in rule.rhs if b >= terminals] for rules in rules_of]
    used_by = defaultdict(list)
    for a, used in enumerate(uses):
        for b in used:
            used_by[b].append(a)

    finished = []  # in the order in which the first search leaves them
    unvisited = set(range(terminals, len(uses)))
    stack = [(symbol, False) for symbol in sorted(unvisited)]
    while stack:
        symbol, leaving = stack.pop()
        if leaving:
            finished.append(symbol)
        elif symbol in unvisited:
            unvisited.remove(symbol)
            stack.append((symbol, True))
            stack += [(a, False) for a in used_by[symbol] if a in unvisited]

    groups = []
    ungrouped = set(finished)
    for first in reversed(finished):
        if first in ungrouped:
            ungrouped.remove(first)
            group = [first]
            for member in group:  # this also visits the members that it adds
                new = ungrouped.intersection(uses[member])
                ungrouped.difference_update(new)
                group += new
            groups.append(sorted(group))
    return groups


_SMALL_GROUP = 300  # up to this size, inverting a matrix is quicker than adding up its powers
_MAX_INVERTED = 2_000
_MAX_STEPS = 3_000
_UNBOUNDED = 1e9  # a series that multiplies a count by this much is taken to diverge


def geometric_series(entries: np.ndarray, v: np.ndarray) -> np.ndarray | None:
    """v + M v + M² v + ..., or None if it diverges. Neither v nor M has a negative entry.

    Each row of `entries` is (i, j, x), and adds x to M[i, j].
    """
    size = len(v)
    rows, columns = entries[:, :2].T.astype(int)
    values = entries[:, 2]
    if size > _SMALL_GROUP:
        # Add up the terms one by one. Those of M might alternate and never settle, so use
        # H = (I + M) / 2, which averages each term with the next. The sum stays the same:
        #     (I + H + H² + ...) v / 2  =  (I - H)⁻¹ v / 2  =  (I - M)⁻¹ v
        term = v / 2
        total = term
        for _ in range(_MAX_STEPS):
            if term.sum() <= 1e-17 * total.sum():  # too small to change a float
                return total
            m_times_term = np.bincount(rows, weights=values * term[columns], minlength=size)
            following = (term + m_times_term) / 2
            never_shrinks = (following >= term).all()
            is_bounded = total.sum() < _UNBOUNDED**2 * v.sum()
            if never_shrinks or not is_bounded:
                return None
            # Once each term is a fixed multiple of the last, the rest has a closed form.
            ratio = following.sum() / term.sum()
            if abs(following - ratio * term).sum() < 1e-14 * term.sum():
                converges = ratio < 1 - 1 / _UNBOUNDED
                return total + following / (1 - ratio) if converges else None
            term = following
            total = total + term
        if size > _MAX_INVERTED:
            raise InputError(
                f"{size:,} symbols are recursive through one another, along cycles too long to "
                f"follow; the limit for such a group is {_MAX_INVERTED:,}"
            )

    # If I + M + M² + ... converges, it is the inverse of I - M, whose rows then sum to 1 or more.
    # If it diverges, some row of the inverse has a negative sum. So 0.5 tells the two apart.
    matrix = np.eye(size)
    np.subtract.at(matrix, (rows, columns), values)
    try:
        inverse = np.linalg.inv(matrix)
    except np.linalg.LinAlgError:
        return None
    largest_factor = inverse.diagonal().max()  # by which the cycles multiply a symbol's own count
    converges = inverse.sum(axis=1).min() > 0.5 and largest_factor < _UNBOUNDED
    return inverse @ v if converges else None
