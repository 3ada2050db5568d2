"""In cfglab's own notation, statements lose their terminators, and give up their weights."""

import itertools
import re
from collections import defaultdict

from cfglab.grammars.scanner import RULE_NUMBER, Style, drop_ending
from cfglab.grammars.syntax import NUMBER, Source, Statement, Token


def alternatives(statements: list[Statement], style: Style, source: Source) -> list[Statement]:
    """A statement for each part between the bars that no bracket encloses."""
    _drop_terminators(statements, style, source)
    numbered = _are_numbered(statements)
    found = []
    for statement in statements:
        weight = None if numbered else statement.weight
        found.append(Statement(statement.head, [], weight))
        depth = 0
        for token in statement.tokens:
            depth += (token.kind == "open") - (token.kind == "close")
            if token.kind == "bar" and depth == 0:
                found.append(Statement(statement.head, [], weight))
            else:
                found[-1].tokens.append(token)

    by_symbol = defaultdict(list)
    for alternative in found:
        by_symbol[alternative.head.text].append(alternative)
    for own in by_symbol.values():
        if not (style.ebnf and end_in_classes([alternative.tokens for alternative in own])):
            for alternative in own:
                if alternative.tokens and alternative.tokens[-1].kind == "weight":
                    alternative.weight = alternative.tokens.pop().text[1:-1].strip()
    if all(alternative.weight is None for alternative in found):
        _take_trailing_weights(list(by_symbol.values()), style, source)
    return found


def _are_numbered(statements: list[Statement]) -> bool:
    """Whether the rules begin 1. 2. 3. or (1) (2) (3), which are no weights."""
    labels = [statement.weight or "" for statement in statements]
    if not all(re.fullmatch(RULE_NUMBER, label) for label in labels):
        return False
    numbers = [float(label.strip("()[].")) for label in labels]
    return all(b == a + 1 for a, b in itertools.pairwise(numbers))


def _drop_terminators(statements: list[Statement], style: Style, source: Source) -> None:
    """A ; or a full stop ends a rule if it ends the others too. Otherwise it is a terminal."""
    several = len(statements) > 1
    share_a_line = len({statement.head.line for statement in statements}) < len(statements)
    sides = [s.tokens for s in statements if s.tokens and s.tokens[-1].text not in style.names]
    for mark in ";.":
        ending = [tokens for tokens in sides if tokens[-1].text.endswith(mark)]
        every = len(ending) == len(statements)
        if mark == ";":
            sure = style.operators or share_a_line or (every and (several or style.angles))
            likely = every or (style.angles and 2 * len(ending) > len(statements))
        else:
            sure = every and style.operators and (several or not style.has_root)
            likely = every and several
        if ending and (sure or likely):
            if not sure:
                source.warn(ending[0][-1].line, f"read a final {mark} as the end of a rule")
            for tokens in ending:
                drop_ending(tokens, mark)
            return
        if every and not style.operators:
            source.warn(ending[0][-1].line, f"read the final {mark} as part of the rule")


def end_in_classes(sides: list[list[Token]]) -> bool:
    """Whether [12] is a class of digits. Weights follow symbols, in two alternatives or more."""
    finals = [s[-1].text for s in sides if s and re.fullmatch(rf"\[\s*{NUMBER}\s*\]", s[-1].text)]
    if any("." in text for text in finals):
        return False
    if len(sides) > 1 and all(len(side) == 1 for side in sides):
        return True  # bit ::= [0] | [1]
    padded = any(re.match(r"\[0\d", text) for text in finals)
    like_classes = all(re.fullmatch(r"\[(?:0|[-+]?\d\d+|[-+]\d|\d,\d)\]", text) for text in finals)
    return like_classes and (padded or len(finals) < max(len(sides), 2))


def _take_trailing_weights(by_symbol: list[list[Statement]], style: Style, source: Source) -> None:
    """`owls 0.7`, `owls ; 0.7` and `owls (0.7)` have weights, where every rule ends that way."""
    every = [alternative for own in by_symbol for alternative in own]
    if all(len(alternative.tokens) <= 1 for alternative in every):
        return  # C -> 0.25 | 0.75
    found = [[_trailing_number(a.tokens, style) for a in own] for own in by_symbol]
    every_rule = all(number for numbers in found for number, _ in numbers)
    whole = all(size == 1 and number.isdigit() for numbers in found for number, size in numbers)
    if whole:  # they may be terminals
        before = [alternative.tokens[:-1] for alternative in every]
        if not all(before) or any(token.text.isdigit() for tokens in before for token in tokens):
            return  # S -> 0 S 1 | 0 1
        has_zero = any(alternative.tokens[-1].text == "0" for alternative in every)
        if not style.operators and (has_zero or every[0].head is every[-1].head):  # S -> a 1 | b 2
            doubt = "read the number after each rule as a terminal; a weight is written [2]"
            source.warn(every[0].head.line, doubt)
            return

    for own, numbers in zip(by_symbol, found, strict=True):
        if not all(number for number, _ in numbers):
            continue
        sums_to_one = abs(sum(float(number.replace(",", ".")) for number, _ in numbers) - 1) < 0.011
        several = len(own) > 1 and all(len(a.tokens) > 1 for a in own)
        if every_rule or (sums_to_one and several and "." in numbers[0][0]):
            if not style.operators and (whole or not sums_to_one):
                source.warn(own[0].head.line, "read the number after each rule as its weight")
            for alternative, (number, size) in zip(own, numbers, strict=True):
                alternative.weight = number
                del alternative.tokens[-size:]


def _trailing_number(tokens: list[Token], style: Style) -> tuple[str, int]:
    """The number that ends the tokens, or "", and how many of them it takes with its marks."""
    if tokens and re.search(r"\d\)?$|^\)$", tokens[-1].text):
        for tail in (tokens[-3:], tokens[-2:], tokens[-1:]):
            text = "".join(" " * token.spaced + token.text for token in tail)
            match = re.fullmatch(rf"(?: ?[;:,@] ?| )({NUMBER})| \( ?({NUMBER}) ?\)", text)
            if match and all(token.text not in style.names for token in tail):
                return match[1] or match[2], len(tail)
    return "", 0
