"""Rules by name, as every reader gives them, and how they become a Grammar."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from cfglab.grammar import Grammar, InputError, Rule

_log = logging.getLogger("cfglab")

MAX_RULES = 400_000
_MAX_NONTERMINALS = 100_000
_MAX_TERMINALS = 250_000
CUT_SHARE = 0.25  # a grammar's cut is this share of its mean length, up to _LONGEST_CUT
_LONGEST_CUT = 50


class Symbol(NamedTuple):
    name: str
    terminal: bool


class PlainRule(NamedTuple):
    lhs: str
    rhs: tuple[Symbol, ...]
    weight: float


def from_rules(plain: list[PlainRule], name: str) -> Grammar:
    """Number the symbols, and normalise the weights. The first rule's symbol is the start."""
    weights = _tidied(plain, name)  # weights[lhs][rhs]
    used = {symbol for sides in weights.values() for rhs in sides for symbol in rhs}
    terminals = sorted((symbol.name for symbol in used if symbol.terminal), key=_natural)
    nonterminals = list(weights)
    symbols = [Symbol(word, terminal=True) for word in terminals]
    symbols += [Symbol(lhs, terminal=False) for lhs in nonterminals]
    number = {symbol: i for i, symbol in enumerate(symbols)}

    rules = []
    for lhs, sides in enumerate(weights.values(), start=len(terminals)):
        total = sum(sides.values())
        for rhs, weight in sides.items():
            prob = weight / total
            if prob > 0:
                rules.append(Rule(lhs, tuple(number[symbol] for symbol in rhs), prob))
    g = Grammar(name, tuple(terminals), tuple(nonterminals), tuple(rules))
    try:
        mean_length = g.mean_length
    except InputError as error:  # too many symbols are recursive through one another
        raise InputError(f"{name}: {error}") from None
    cut = min(_LONGEST_CUT, CUT_SHARE * mean_length)
    return replace(g, cut=round(cut))


def _natural(word: str) -> tuple[str, str]:
    """A sort key under which 2 comes before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), word), word


def _tidied(plain: list[PlainRule], name: str) -> dict[str, dict[tuple[Symbol, ...], float]]:
    """Each usable symbol's weights, with repeated rules added up. A hopeless grammar is refused."""
    weights: dict[str, dict[tuple[Symbol, ...], float]] = {rule.lhs: {} for rule in plain}
    for lhs, rhs, weight in plain:
        if weight > 0:
            weights[lhs][rhs] = weights[lhs].get(rhs, 0.0) + weight
    terminals = {symbol for rule in plain for symbol in rule.rhs if symbol.terminal}
    for count, most, what in [
        (len(plain), MAX_RULES, "rules"),
        (len(weights), _MAX_NONTERMINALS, "nonterminals"),
        (len(terminals), _MAX_TERMINALS, "terminals"),
    ]:
        if count > most:
            raise InputError(f"{name}: it has {count:,} {what}, and the limit is {most:,}")

    start = plain[0].lhs
    used = [PlainRule(lhs, rhs, w) for lhs, sides in weights.items() for rhs, w in sides.items()]
    reached = reachable(used) if weights[start] else {start}
    without_rules = sorted(lhs for lhs in reached if not weights.get(lhs))
    if without_rules:
        raise InputError(f"{name}: {without_rules[0]} has no rule with a weight above 0")
    endless = reached - productive(used)
    if endless:
        fault = f"{name}: no derivation from {listed(_users_own(endless))} ever ends"
        if start in endless:
            raise InputError(f"{fault}; add a rule that leads to terminals alone")
        _log.warning(f"warning: {fault}")
    unused = _users_own(weights.keys() - reached)
    if unused:
        _log.warning(f"warning: {name}: the start symbol {start} never leads to {listed(unused)}")
    return {lhs: sides for lhs, sides in weights.items() if lhs in reached}


def _users_own(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not re.search(r"<aux\d+>$", name))


def productive(rules: list[PlainRule]) -> set[str]:
    """The nonterminals that derive some string."""
    missing = [0] * len(rules)  # how many of a rule's symbols are not yet known to derive one
    used_in = defaultdict(list)
    for number, rule in enumerate(rules):
        for symbol in rule.rhs:
            if not symbol.terminal:
                missing[number] += 1
                used_in[symbol.name].append(number)
    found: set[str] = set()
    pending = [rule.lhs for rule, count in zip(rules, missing, strict=True) if count == 0]
    while pending:
        name = pending.pop()
        found.add(name)
        for number in used_in.pop(name, []):
            missing[number] -= 1
            if missing[number] == 0:
                pending.append(rules[number].lhs)
    return found


def reachable(rules: list[PlainRule]) -> set[str]:
    """The nonterminals to which the first rule's symbol leads."""
    uses: dict[str, list[str]] = defaultdict(list)
    for lhs, rhs, _ in rules:
        uses[lhs] += [symbol.name for symbol in rhs if not symbol.terminal]
    found: set[str] = set()
    pending = [rules[0].lhs]
    while pending:
        name = pending.pop()
        found.add(name)
        pending += uses.pop(name, [])
    return found


def start_first(rules: list[PlainRule], start: str, name: str) -> list[PlainRule]:
    if all(rule.lhs != start for rule in rules):
        raise InputError(f"{name}: the start symbol {start} has no rule")
    return sorted(rules, key=lambda rule: rule.lhs != start)


def root_first(rules: list[PlainRule]) -> list[PlainRule]:
    """`root` is the start, as in GBNF, unless it is only a part of what the first rule gives."""
    from_root = sorted(rules, key=lambda rule: rule.lhs != "root")
    is_a_part = "root" in reachable(rules) and rules[0].lhs not in reachable(from_root)
    return rules if is_a_part else from_root


def listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "")
