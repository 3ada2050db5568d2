"""A grammar as text in NLTK's notation, which cfglab reads back as the very same grammar."""

import json
import re
import unicodedata
from decimal import Decimal

from cfglab.grammar import Grammar

# A nonterminal with one of these in its name would be read as something else, if it stood bare.
_MISREAD = re.compile(
    r"""[\s|\[\#] | [-–—−]> | [→↦⟶] | ::=                      # what ends a symbol
      | ^(?: [%;<{('"‘’“”„…] | [TN]" | /[/*] | -- | \.\. )     # what begins another token
      | \\$ | ^[εϵ]?$
    """,
    re.VERBOSE,
)


def to_text(g: Grammar) -> str:
    """A line for each nonterminal."""
    names = [_spelt(name, terminal=a < g.start) for a, name in enumerate(g.symbols)]
    lines = []
    for lhs in range(g.start, len(names)):
        sides = []
        for _, rhs, prob in g.rules_of[lhs]:
            digits = format(Decimal(repr(prob)), "f")  # NLTK reads no exponents
            sides.append(" ".join([*(names[child] for child in rhs), f"[{digits}]"]))
        lines.append(f"{names[lhs]} -> {' | '.join(sides)}\n")
    return "".join(lines)


def _spelt(name: str, terminal: bool) -> str:
    """A name that neither quotes nor bare spelling would keep is a JSON string after T or N."""
    is_text = name.isprintable() and unicodedata.is_normalized("NFC", name)
    if is_text and terminal:
        for quote in "'\"":
            if quote not in name:
                return quote + name + quote
    elif is_text and not _MISREAD.search(name):
        return name
    return ("T" if terminal else "N") + json.dumps(name, ensure_ascii=not is_text)
