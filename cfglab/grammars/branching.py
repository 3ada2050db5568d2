"""A grammar as a branching process: whether its derivations end, and how to make them shorter.

Symbols are numbered as in grammar.py: `terminals` of them, then the start symbol, then the rest.
The partition function Z[a] adds up all finished derivations from a, each weighed by z for each of
its tokens. So Z is z for a terminal, and for a nonterminal it is the least solution of

    Z[a] = the sum, over the rules a -> b c ..., of prob * Z[b] * Z[c] * ...

At z = 1 it is the chance that a ends, and at z = 0 the chance that it derives the empty string.
For S -> S S [0.6] | 'a' [0.4] at z = 1, Z = 0.6 Z² + 0.4, whose least solution is 2/3.

    python grammar.py --data english --mean_length 30
"""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from cfglab.grammar import Grammar, InputError, Rule
from cfglab.grammars.recursion import by_lhs, geometric_series, mean_counts, recursive_groups
from cfglab.grammars.rules import CUT_SHARE

_log = logging.getLogger("cfglab")

_LOG_Z_RANGE = (-8.0, 8.0)
_BISECTIONS = 45
_NEWTON_STEPS = 200


def tilted(rules: Sequence[Rule], total: np.ndarray) -> tuple[Rule, ...]:
    """New probabilities, under which a derivation is as likely as its share of Z[start].

    `total` is Z. The rule a -> b c ... gets prob * Z[b] * Z[c] * ... / Z[a]. Z counts only the
    derivations that end, so under the new rules they all do.
    """
    Z = total.tolist()
    terms = [Rule(lhs, rhs, prob * math.prod(Z[b] for b in rhs)) for lhs, rhs, prob in rules]
    sums: dict[int, float] = defaultdict(float)  # Z again, but free of the solver's error
    for lhs, _, term in terms:
        sums[lhs] += term
    return tuple(Rule(lhs, rhs, term / sums[lhs]) for lhs, rhs, term in terms if term > 0)


def with_mean_length(g: Grammar, length: float) -> Grammar:
    """The same language, re-weighted to this mean length.

    Each string's probability is multiplied by z^len(string), and all are normalised again.
    A z below 1 favours short strings.
    """
    reweighted = _nearest(g, length)
    if reweighted is None:
        raise InputError(f"no weights give {g.name} a mean length of {length:g}")
    return reweighted


def made_finite(g: Grammar) -> Grammar:
    """The same language with a finite mean length, for a grammar whose own is infinite."""
    for length in (20, 100, 500):  # a mean of 20 is out of reach if every string is longer
        if reweighted := _nearest(g, length):
            _log.warning(f"{g.name}'s mean length is infinite; re-weighted it to {length}")
            return reweighted

    # No such mean could be reached, as when every string is shorter than 20. Then it may be
    # enough to drop the derivations that never end.
    chance_to_end = partition(g.rules, g.start, len(g.symbols), z=1.0)
    if chance_to_end is not None:
        ending = with_rules(g, tilted(g.rules, chance_to_end))
        if np.isfinite(ending.mean_counts).all():
            return ending
    raise InputError(f"{g.name}'s mean length is infinite; choose one with --mean_length")


def with_rules(g: Grammar, rules: Sequence[Rule]) -> Grammar:
    """The grammar with other rules. A nonterminal that is left without a rule is dropped."""
    terminals = list(range(g.start))
    nonterminals = sorted({rule.lhs for rule in rules})
    number = {old: new for new, old in enumerate(terminals + nonterminals)}
    renumbered = [
        Rule(number[lhs], tuple(number[child] for child in rhs), prob) for lhs, rhs, prob in rules
    ]
    names = [g.symbols[old] for old in nonterminals]
    return replace(g, nonterminals=tuple(names), rules=tuple(renumbered))


def _nearest(g: Grammar, wanted: float) -> Grammar | None:
    """The tilted grammar whose mean length is within 1% of the wanted one, by bisecting log z."""
    terminals = g.start
    symbols = len(g.symbols)
    low, high = _LOG_Z_RANGE
    found = g.rules
    for _ in tqdm(range(_BISECTIONS), desc="re-weighting", delay=2, leave=False, mininterval=1):
        middle = (low + high) / 2
        total = partition(g.rules, terminals, symbols, z=math.exp(middle))
        if total is None:
            mean = math.inf
        elif total[terminals] == 0:  # the start symbol's Z has underflowed
            mean = 0.0
        else:
            found = tilted(g.rules, total)
            mean = mean_counts(found, terminals, symbols)[:terminals].sum()
        if abs(mean / wanted - 1) < 1e-4:
            break
        if mean < wanted:
            low = middle
        else:
            high = middle
    reweighted = with_rules(g, found)
    is_close = abs(reweighted.mean_length / wanted - 1) < 0.01
    return replace(reweighted, cut=min(g.cut, round(CUT_SHARE * wanted))) if is_close else None


def partition(rules: Sequence[Rule], terminals: int, symbols: int, z: float) -> np.ndarray | None:
    """Z for every symbol, or None if it is infinite. It is found group by group, from below."""
    rules_of = by_lhs(rules, symbols)
    total = [float(z)] * terminals + [0.0] * (symbols - terminals)
    for group in recursive_groups(rules_of, terminals):
        # The group's own equations. Its symbols are numbered from 0, and each Z that is known from
        # a lower group is multiplied into its rule's probability.
        place = {symbol: i for i, symbol in enumerate(group)}
        equations = []
        others_end = z == 1  # whether all that the group uses from below surely ends
        has_probabilities = True  # and not other weights, such as those of limits.py
        for symbol in group:
            has_probabilities &= math.isclose(sum(rule.prob for rule in rules_of[symbol]), 1)
            for _, rhs, prob in rules_of[symbol]:
                known = [total[b] for b in rhs if b not in place]
                unknown = tuple(place[b] for b in rhs if b in place)
                equations.append(Rule(place[symbol], unknown, prob * math.prod(known)))
                others_end = others_end and min(known, default=1) == 1

        if has_probabilities and others_end and _surely_ends(equations, len(group)):
            solution = [1.0] * len(group)
        elif any(equation.rhs for equation in equations):  # the group is recursive
            solution = _least_solution(equations, len(group), may_diverge=z > 1).tolist()
        else:  # one symbol, all of whose children are known
            solution = [sum(equation.prob for equation in equations)]
        if not math.isfinite(sum(solution)):
            return None
        for symbol, value in zip(group, solution, strict=True):
            total[symbol] = value
    return np.array(total)


def _surely_ends(equations: list[Rule], size: int) -> bool:
    """Whether some rule leaves the group, and its recursion does not grow on average.

    Then Z is exactly 1. Newton's method would come near that only slowly where the growth is
    exactly 1, as in S -> S S [0.5] | 'a' [0.5].
    """
    if all(equation.rhs for equation in equations):
        return False
    shrink = 1 - 1e-8  # so that the series converges at a growth of exactly 1
    children = [(lhs, b, prob * shrink) for lhs, rhs, prob in equations for b in rhs]
    return not children or geometric_series(np.array(children), np.ones(size)) is not None


@np.errstate(all="ignore")
def _least_solution(equations: list[Rule], size: int, may_diverge: bool) -> np.ndarray:
    """Solve Z = f(Z) by Newton's method, which rises towards the least solution. It may be inf."""
    lhs = np.array([equation.lhs for equation in equations])
    weight = np.array([equation.prob for equation in equations])
    # For each symbol on a right-hand side: that symbol, and the number of its equation.
    child = np.array([b for equation in equations for b in equation.rhs])
    owner = np.arange(len(equations)).repeat([len(equation.rhs) for equation in equations])

    def terms_at(total: np.ndarray) -> np.ndarray:
        """Each equation's weight * Z[b] * Z[c] * ..."""
        log_products = np.bincount(owner, weights=np.log(total[child]), minlength=len(equations))
        return weight * np.exp(log_products)

    # Begin with Z = f(f(... f(0))), taking f until every symbol that can end has a Z above 0.
    total: np.ndarray = np.zeros(size)
    while True:
        grown = np.bincount(lhs, weights=terms_at(total), minlength=size)
        if np.count_nonzero(grown) <= np.count_nonzero(total):
            break
        total = grown

    # Z spans many magnitudes, so each step solves for its relative change. That is
    # (I - J)^-1 @ gap = gap + J @ gap + J² @ gap + ..., where J[a, b] = df[a]/dZ[b] * Z[b] / Z[a].
    for _ in range(_NEWTON_STEPS):
        shares = np.where(total[lhs] > 0, terms_at(total) / total[lhs], 0)
        growth = np.bincount(lhs, weights=shares, minlength=size)  # f(Z) / Z
        gap = (growth - 1).clip(min=0)
        if gap.max() < 1e-14:
            break
        jacobian = np.column_stack([lhs[owner], child, shares[owner]])
        change = geometric_series(jacobian, gap)
        if change is None:  # Z is infinite; or, if z <= 1 rules that out, rounding allows no better
            return np.full(size, np.inf) if may_diverge else total
        total = total * (1 + change)
    return total
