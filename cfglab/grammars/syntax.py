"""What the readers share: a file with its faults and doubts, tokens, and a few patterns."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cfglab.grammar import InputError

MAX_NESTING = 500  # of brackets
NUMBER = r"[-+]?(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf))"
WEIGHT = rf"\[\s*(?:{NUMBER}|[\d.]+\s*(?:/\s*\d+|%))\s*\]"  # also [1/3] and [5%], to refuse them
POSTFIX = r"[*+?]|\{\s*(?:\d+|\d*\s*,\s*\d+|\d+\s*,)\s*\}"
CODE_POINT = r"\#x[0-9A-Fa-f]+"
CONSTRAINT = r"\[\s*(?:(?i:wfc|vc|nsc):|[A-Za-z]{2,}:\s+\w\w)[^\]]*\]"  # W3C's [WFC: a note]
RAW_STRING = r"""'[^'\n]*'|"[^"\n]*"|[‘’][^‘’\n]*[‘’]|[“”„][^“”\n]*[“”]"""
ESCAPED_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|(?!['"])""" + f"(?:{RAW_STRING})"
EMPTY = {"ε", "ϵ", "ɛ", "𝜀", "λ", "Λ", "eps", "epsilon", "Epsilon", "EPSILON", r"\epsilon"}
EMPTY |= {r"\varepsilon", "<empty>", "<epsilon>", "<ε>", "%empty"}
_READ = "NLTK's rules, unquoted arrows, BNF, EBNF, GBNF, .gr, the authors' JSON and treebanks"


@dataclass
class Source:
    """A file's text. Its warnings are kept until a reading has succeeded."""

    name: str
    text: str
    warnings: dict[str, str] = field(default_factory=dict)

    def line_at(self, position: int) -> int:
        return self.text.count("\n", 0, position) + 1

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.name}:{line}: {cause}")

    def unreadable(self, line: int, cause: str) -> InputError:
        """A fault of syntax, which may as well mean that the file is in some other notation."""
        return self.error(line, f"{cause} (cfglab reads {_READ})")

    def warn(self, line: int, doubt: str, example: str = "") -> None:
        """Say which of two readings was taken, once for each doubt. {} stands for the example."""
        message = f"warning: {self.name}:{line}: {doubt.replace('{}', example)}"
        self.warnings.setdefault(doubt, message)

    def weight(self, line: int, text: str) -> float:
        weight = float(text.replace(",", ".")) if re.fullmatch(NUMBER, text) else math.nan
        if not 0 <= weight < 1e300:
            raise self.unreadable(line, f"a weight is a number, 0 or more, not {text}")
        return weight


class Token(NamedTuple):
    kind: str
    text: str
    line: int
    spaced: bool = True  # whether white space stands before it


@dataclass
class Statement:
    """A left-hand side, and the tokens after its arrow."""

    head: Token
    tokens: list[Token]
    weight: str | None = None


def token_pattern(kinds: dict[str, str]) -> str:
    """A named group for each kind of token. The first that matches is taken."""
    return "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in kinds.items())


def choices(tokens: list[Token]) -> Iterator[list[list[Token]]]:
    """The alternatives in each pair of brackets, and last those outside, with brackets emptied."""
    unclosed: list[list[list[Token]]] = [[[]]]
    for token in tokens:
        if token.kind == "close" and len(unclosed) > 1:
            yield unclosed.pop()
        if token.kind == "bar":
            unclosed[-1].append([])
        elif token.kind == "open":
            unclosed.append([[]])
        else:
            unclosed[-1][-1].append(token)
    yield unclosed[0]
