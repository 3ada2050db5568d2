"""A grammar as a branching process: how large its derivations grow, and whether they end.

Symbols are numbered as in grammar.py: `terminals` of them, then the start symbol, then the rest.
The partition function Z[a] adds up all finished derivations from a, each weighed by z for each of
its tokens. At z = 1 it is the chance that a ends, and at z = 0 that it derives the empty string.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from grammar import Rule, _flat, mean_counts


@np.errstate(all="ignore")
def partition(rules: Sequence[Rule], terminals: int, symbols: int, z: float) -> np.ndarray | None:
    """The least solution of Z[a] = the sum over a's rules of p Z[b] Z[c] ...; None if infinite."""
    lhs, prob, owner, child = _flat(rules)
    total = np.where(np.arange(symbols) < terminals, z, 0.0)

    def weights() -> tuple[np.ndarray, np.ndarray]:  # each rule's term, and each symbol's sum
        terms = prob * np.exp(np.bincount(owner, np.log(total[child]), len(rules)))
        return terms, np.bincount(lhs, terms, symbols)[terminals:]

    while np.count_nonzero(grown := weights()[1]) > np.count_nonzero(total[terminals:]):
        total[terminals:] = grown
    inner = child >= terminals

    def slopes(terms: np.ndarray) -> np.ndarray:  # [a, b]: a's terms, once for each b in them
        found = np.zeros((symbols - terminals,) * 2)
        np.add.at(
            found, (lhs[owner[inner]] - terminals, child[inner] - terminals), terms[owner[inner]]
        )
        return found

    unknown = total[terminals:] > 0
    if z == 1:  # Newton's method is at its worst where a grammar only just ends, so settle those
        certain = _surely_end(slopes(prob), unknown)
        total[terminals:][certain], unknown = 1, unknown & ~certain
    for _ in range(200):  # Newton's method, on the relative change, since Z spans many magnitudes
        (terms, sums), old = weights(), total[terminals:][unknown]
        if abs(gap := sums[unknown] / old - 1).max(initial=0) < 1e-14:
            break
        change = np.array([np.nan])
        with suppress(np.linalg.LinAlgError):
            jacobian = slopes(terms)[unknown][:, unknown] / old[:, None]
            change = np.linalg.solve(np.eye(len(old)) - jacobian, gap)
        if not (change > -1e-6).all() or not np.isfinite(change).all():  # Z may only rise
            return None if z > 1 else total  # up to z = 1 it is finite, and this is rounding
        total[terminals:][unknown] *= 1 + change
    return total


def _surely_end(children: np.ndarray, can_end: np.ndarray) -> np.ndarray:
    """The symbols that lead to no dead end, and to no recursion that grows on average."""
    reach = (children > 0) | np.eye(len(children), dtype=bool)
    while ((further := reach.astype(np.float32) @ reach > 0) != reach).any():
        reach = further
    bad = ~can_end
    for group in np.unique(reach & reach.T, axis=0):
        bad[group] |= abs(np.linalg.eigvals(children[group][:, group])).max() > 1 + 1e-9
    return reach[:, bad].sum(1) == 0


def tilted(rules: Sequence[Rule], total: np.ndarray) -> tuple[Rule, ...]:
    """The rules under which a derivation is as likely as its share of Z[start]. All of them end."""
    z = total.tolist()
    weighed = [Rule(a, rhs, p * math.prod(z[b] for b in rhs)) for a, rhs, p in rules]
    sums = np.bincount([r.lhs for r in weighed], [r.prob for r in weighed]).tolist()
    return tuple(Rule(a, rhs, weight / sums[a]) for a, rhs, weight in weighed if weight > 0)


def with_mean_length(
    rules: Sequence[Rule], terminals: int, symbols: int, wanted: float
) -> tuple[Rule, ...] | None:
    """The tilted rules whose mean length is nearest the wanted one, by bisection on log z."""
    low, high, found = -8.0, 8.0, None
    for _ in range(45):
        middle, mean = (low + high) / 2, math.inf
        if (total := partition(rules, terminals, symbols, math.exp(middle))) is not None:
            mean = 0.0  # if Z has underflowed
            if total[terminals]:
                found = tilted(rules, total)
                mean = mean_counts(found, terminals, symbols)[:terminals].sum()
        if abs(mean / wanted - 1) < 1e-4:
            break
        low, high = (middle, high) if mean < wanted else (low, middle)
    return found
