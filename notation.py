"""Grammar files to plain rules and back, in NLTK's notation:

    NP -> Det N [0.7] | 'it' [0.3]      # a comment

A quoted symbol is a terminal. In a file without quotes, a terminal is a symbol that has no rule.
The first rule's symbol is the start, unless a `%start` line names another. See docs/grammars.md.
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

from config import InputError


class Symbol(NamedTuple):
    name: str
    terminal: bool


class PlainRule(NamedTuple):
    lhs: str
    rhs: tuple[Symbol, ...]
    weight: float


_TOKEN = re.compile(
    r"""(?P<comment>\#.*) | (?P<arrow>->) | (?P<bar>\|) | \[(?P<weight>[^\]]*)\]
    | (?P<quoted>'[^']*'|"[^"]*") | (?P<bare>[^\s|\['"](?:(?!->)[^\s|\[\#])*) | (?P<stray>\S)""",
    re.VERBOSE,
)


def read(path: Path) -> list[PlainRule]:
    """The rules of a file, with the start symbol's first."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text") from None
    return rules_of(text, str(path))


def rules_of(text: str, source: str = "<text>") -> list[PlainRule]:
    """The rules of a text, with the start symbol's first. Errors begin with `source`."""
    written, start = [], None
    for number, line in enumerate(text.split("\n"), 1):
        where = f"{source}:{number}"
        tokens = [(m.lastgroup, m[m.lastgroup or 0]) for m in _TOKEN.finditer(line)]
        tokens = [token for token in tokens if token[0] != "comment"]
        if len(tokens) == 2 and tokens[0] == ("bare", "%start"):
            start = tokens[1][1]
        elif [kind for kind, _ in tokens[:2]] == ["bare", "arrow"]:
            written += [(where, tokens[0][1], *a) for a in _alternatives(tokens[2:], where)]
        elif tokens:
            raise InputError(f"{where}: expected a rule, such as S -> NP VP")
    if not written:
        raise InputError(f"{source}: there are no rules in it")

    weighted = {lhs: weight is not None for _, lhs, _, weight in reversed(written)}
    quotes = any(symbol.terminal for _, _, rhs, _ in written for symbol in rhs)
    rules = []
    for where, lhs, rhs, weight in written:
        if weighted[lhs] != (weight is not None):
            raise InputError(f"{where}: give a weight to all of {lhs}'s rules, or to none")
        for name, terminal in rhs:
            if quotes and not terminal and name not in weighted:
                raise InputError(
                    f"{where}: {name} is used but has no rule; quote it if it is a word"
                )
        symbols = tuple(Symbol(n, t or n not in weighted) for n, t in rhs if n)
        rules.append(PlainRule(lhs, symbols, 1.0 if weight is None else weight))
    if start is not None and start not in weighted:
        raise InputError(f"{source}: the start symbol {start} has no rule")
    return sorted(rules, key=lambda rule: rule.lhs != start)


def _alternatives(
    tokens: list[tuple[str | None, str]], where: str
) -> list[tuple[list[Symbol], float | None]]:
    found: list[tuple[list[Symbol], float | None]] = [([], None)]
    for kind, text in tokens:
        rhs, weight = found[-1]
        if kind == "bar":
            found.append(([], None))
        elif kind in ("arrow", "stray") or weight is not None:
            raise InputError(f"{where}: did not expect {text} here")
        elif kind == "weight":
            found[-1] = (rhs, _weight(text, where))
        elif text != "ε":
            rhs.append(Symbol(text[1:-1], True) if kind == "quoted" else Symbol(text, False))
    return found


def _weight(text: str, where: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise InputError(f"{where}: a weight is a number, 0 or more, not [{text}]")
    return weight


def write(rules: list[PlainRule]) -> str:
    """The rules as text, a line for each symbol."""
    lines: dict[str, list[str]] = {}
    for lhs, rhs, weight in rules:
        words = [(f'"{n}"' if "'" in n else f"'{n}'") if terminal else n for n, terminal in rhs]
        lines.setdefault(lhs, []).append(" ".join([*words, f"[{weight!r}]"]))
    return "".join(f"{lhs} -> {' | '.join(options)}\n" for lhs, options in lines.items())
