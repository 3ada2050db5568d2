"""What the text in quotes stands for, and which characters a class holds."""

import re
import unicodedata
from typing import NamedTuple

from cfglab.grammars.syntax import CODE_POINT, Source, Token

_MAX_RANGE = 50_000
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)"
_CONTROLS = {"n": "\n", "t": "\t", "r": "\r", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}
_PRINTABLE_ASCII = range(32, 127)
_SURROGATES = range(0xD800, 0xE000)


class Spelling(NamedTuple):
    """How a notation writes the characters of a class."""

    escapes: bool  # \n is one character
    code_points: bool  # so is #x0A
    dash: str = "-"  # a pattern for what stands between the ends of a range


def unescape(text: str) -> str:
    word = re.sub(_ESCAPE, _unescaped, text)
    word = word.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins pairs
    return unicodedata.normalize("NFC", word)


def _unescaped(escape: re.Match[str]) -> str:
    """The character that an escape stands for. One that is not known keeps its backslash."""
    code = escape[0][1:]
    if len(code) > 1:
        return chr(int(code[1:], 16))
    return code if code in "\\\"'[]/" else _CONTROLS.get(code, escape[0])


def members(token: Token, spelling: Spelling, source: Source) -> list[str]:
    """The characters of [a-z_], [^"], "a".."z", #x61 or GBNF's dot."""
    negated = token.kind == "any" or bool(re.match(r"\[\^[^\]]", token.text))
    if token.kind == "range":
        ranges = [(token.text[1], token.text[-2])]
    elif token.kind == "code":
        ranges = [(token.text, "")]
    else:
        one = "|".join([_ESCAPE] * spelling.escapes + [CODE_POINT] * spelling.code_points + ["."])
        inside = token.text[2:-1] if negated else token.text[1:-1]
        ranges = re.findall(f"({one})(?:(?:{spelling.dash})({one}))?", inside)

    codes: dict[int, None] = {}  # a set that keeps its order
    for first, last in ranges:
        low, high = (_code(end, token.line, source) for end in (first, last or first))
        if negated and low <= high:  # only printable ASCII matters
            high = min(high, low + max(_PRINTABLE_ASCII))
        if not 0 <= high - low < _MAX_RANGE:
            cause = f"a range must rise, by less than {_MAX_RANGE:,}: {first!r} to {last!r}"
            raise source.error(token.line, cause)
        codes |= dict.fromkeys(range(low, high + 1))
    if negated:
        source.warn(token.line, "a negated class, or GBNF's dot, ranges over printable ASCII")
        codes = {code: None for code in _PRINTABLE_ASCII if code not in codes}
    found = [chr(code) for code in codes if code <= 0x10FFFF and code not in _SURROGATES]
    if not found:
        raise source.error(token.line, f"{token.text!r} holds no printable ASCII character")
    return found


def _code(item: str, line: int, source: Source) -> int:
    if item.startswith("#x"):
        return int(item[2:], 16)
    character = re.sub(_ESCAPE, _unescaped, item)
    if len(character) > 1 and character[1].isalnum():
        raise source.error(line, f"{item} is not read; list its characters, as in [0-9a-f]")
    return ord(character[-1])
