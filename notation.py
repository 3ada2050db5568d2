"""Grammar files to plain rules and back. The notation is told from the content:

    NP -> Det N [0.7] | 'it' [0.3]      NLTK's, which is also the one that is written
    0.5 S --> NP VP                     unquoted arrows: a symbol without a rule is a terminal
    <a> ::= "x" <b> | ""                BNF
    0.8 <tab> NP <tab> Det N            a course's .gr
    {"all": [[{"id": 22, ...            the JSON of the paper's authors

docs/grammars.md has the details, and treebank.py reads bracketed trees.
"""

import codecs
import io
import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, TextIO

_log = logging.getLogger("cfglab")


class InputError(ValueError):
    """A fault that the user can mend. Scripts show it as one line, without a traceback."""


class Symbol(NamedTuple):
    name: str
    terminal: bool


class PlainRule(NamedTuple):
    lhs: str
    rhs: tuple[Symbol, ...]
    weight: float


class _Written(NamedTuple):
    """A rule as its line has it. A symbol that is not marked as a terminal may yet be one."""

    line: int
    lhs: str
    rhs: list[Symbol]
    weight: float | None


_MAX_BYTES, _MAX_RULES, _MAX_NONTERMINALS, _MAX_TERMINALS = 50_000_000, 100_000, 2_000, 20_000
_ARROW = r"(?:\|?--?>|[→↦⟶]|::=)"
_NUMBER = r"[-+]?(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf))"
_WEIGHT = rf"\[\s*(?P<weight>{_NUMBER})\s*\]"
_MARKS = rf"""(?P<comment>\#.*) | (?P<arrow>{_ARROW}) | (?P<bar>\|) | {_WEIGHT}
    | (?P<escaped>[TN]"(?:[^"\\]|\\.)+")
    | (?P<quoted>'[^']*'|"[^"]*"|[‘’][^‘’]*[‘’]|[“”„][^“”]*[“”])"""
_TOKENS = {
    "arrows": rf"""{_MARKS} | (?P<stray>['"]) | (?P<bare>\S(?:(?!{_ARROW})[^\s|\[\#])*)""",
    "bnf": rf"""(?P<note>(?<=;)\s*//.*) | {_MARKS}
        | <(?P<name>[^<>|]+)> | (?P<stray>['"]) | (?P<word>[^\s|<;]+|\S)""",
}
_HEADER = re.compile(r"^\s*(\*x\*|#|%).*$", re.MULTILINE)
_Token = tuple[str, str]  # its kind, and its text


def open_text(file: str | Path | int) -> TextIO:
    """A path or a file descriptor as a stream of text: UTF-8, UTF-16, UTF-32 or Windows-1252."""
    raw = open(file, "rb")  # noqa: SIM115 (closing the text closes this too)
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="cfglab-windows")


def _as_windows_1252(error: Any) -> tuple[str, int]:
    """Read a byte that is not UTF-8. The five that Windows leaves undefined are Latin-1's."""
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("cfglab-windows", _as_windows_1252)


def read_text(path: Path) -> str:
    """The whole text of a grammar file or a treebank."""
    with open_text(path) as file:
        text = file.read(_MAX_BYTES + 1)
    if len(text) > _MAX_BYTES:
        raise InputError(f"{path}: a grammar file may hold {_MAX_BYTES // 10**6} MB at most")
    if re.search("[\0-\x08\x0e-\x19]", text):
        raise InputError(f"{path}: this is a binary file, and not text")
    return text.rstrip("\x1a")  # the end-of-file mark of DOS


def is_treebank(text: str) -> bool:
    return bool(re.match(r"\s*\(\s*(\w[^\s()]*\s*)?\(", _HEADER.sub("", text[:10_000])))


def rules_of(text: str, source: str = "<text>") -> list[PlainRule]:
    """The rules of a text, with the start symbol's first. Errors begin with `source`."""
    lines = re.split(r"\r\n?|\n", re.sub("[\xa0\u202f]", " ", text.replace("\ufeff", "")))
    first = next((line.strip() for line in lines if line.strip()[:1] not in ("", "#", "%")), "")
    start = next(
        (m[1] for line in lines if (m := re.match(r"\s*%\s*start\s+<?([^\s<>]+)", line))), None
    )
    if len(lines) > 3 * _MAX_RULES or text.count("|") > 2 * _MAX_RULES:
        raise InputError(f"{source}: a grammar may have {_MAX_RULES:,} rules at most")
    if first.startswith("{") and not re.search(_ARROW, first):
        return _from_json(text, source)
    if re.match(rf"{_NUMBER}\s+\S", first) and not re.match(
        rf"({_NUMBER}\s+)*\S+?\s*{_ARROW}", first
    ):
        written = list(_columns(lines, source))
        start = start or next((rule.lhs for rule in written if rule.lhs == "ROOT"), None)
        return _resolve(written, start, False, source)
    kind = "bnf" if re.match(r"<[^<>]+>\s*(::=|$)", first) else "arrows"
    written = [r for rule in _statements(lines, kind, source) for r in _alternatives(*rule, source)]
    marked = kind == "bnf" or any(symbol.terminal for rule in written for symbol in rule.rhs)
    return _resolve(written, start, marked, source)


def _statements(lines: list[str], kind: str, source: str) -> list[tuple[int, list[_Token]]]:
    """The tokens of each rule, which may run over several lines, and the line where it begins."""
    found: list[tuple[int, list[_Token]]] = []
    pattern, goes_on = re.compile(_TOKENS[kind], re.VERBOSE), False
    for number, line in enumerate(lines, 1):
        if re.match(r"\s*(%\s*start\s|\{['\"].*\}\s*$)", line):  # the authors' ends with a dict
            continue
        tokens = [(m.lastgroup or "", m[m.lastgroup or 0]) for m in pattern.finditer(line)]
        if not (tokens := [token for token in tokens if token[0] not in ("comment", "note")]):
            continue
        more = kind == "bnf" and not (tokens[0][0] == "name" and "arrow" in dict(tokens[:2]))
        if found and (goes_on or more or tokens[0][0] == "bar"):
            found[-1][1].extend(tokens)
        else:
            found.append((number, tokens))
        if goes_on := tokens[-1][0] != "quoted" and tokens[-1][1].endswith("\\"):
            last = found[-1][1].pop()
            found[-1][1].extend([(last[0], last[1][:-1])] if last[1][:-1] else [])
    return found


def _alternatives(line: int, tokens: list[_Token], source: str) -> list[_Written]:
    where, kinds = f"{source}:{line}", [kind for kind, _ in tokens]
    arrow = kinds.index("arrow") if "arrow" in kinds else 0
    numbers = [text for _, text in tokens[: max(arrow - 1, 0)]]
    head = _symbol(tokens[arrow - 1], where) if arrow else None
    if (
        not head
        or kinds[arrow - 1] == "quoted"
        or not all(re.fullmatch(_NUMBER, n) for n in numbers)
    ):
        raise InputError(f"{where}: expected a rule, such as S -> NP VP")
    leading = _weight(numbers[0], where) if numbers else None
    found, closed = [_Written(line, head.name, [], leading)], False
    for kind, text in tokens[arrow + 1 : -1 if tokens[-1] == ("word", ";") else None]:
        if kind == "bar":
            found.append(_Written(line, head.name, [], leading))
            closed = False
        elif closed:
            raise InputError(f"{where}: did not expect {text} after a weight")
        elif kind == "weight":
            found[-1], closed = found[-1]._replace(weight=_weight(text, where)), True
        elif kind in ("bare", "word") and re.fullmatch(r"\[.*\d.*\]", text):
            _weight(text, where)  # it was meant as one, and is refused
        elif text != "ε":
            found[-1].rhs.append(_symbol((kind, text), where))
    return found


def _symbol(token: _Token, where: str) -> Symbol:
    kind, text = token
    if kind in ("bare", "name", "word"):
        return Symbol(text, kind == "word")
    if kind == "quoted":
        return Symbol(text[1:-1], True)
    try:
        if kind == "escaped":
            return Symbol(json.loads(text[1:]).encode().decode(), text[0] == "T")
    except ValueError:
        pass
    raise InputError(f"{where}: did not expect {text} here")


def _weight(text: str, where: str) -> float:
    weight = float(text.replace(",", ".")) if re.fullmatch(_NUMBER, text) else math.nan
    if not 0 <= weight < 1e300:
        raise InputError(f"{where}: a weight is a number, 0 or more, not {text}")
    return weight


def _columns(lines: list[str], source: str) -> Iterator[_Written]:
    """The rules of a .gr file. A # begins a comment, unless it begins a right-hand side."""
    rows = {}
    for number, line in enumerate(lines, 1):
        if line.strip()[:1] not in ("", "#", "%"):
            if not (m := re.fullmatch(r"(\S+)\s+(\S+)\s*(.*)", line.strip())):
                raise InputError(
                    f"{source}:{number}: expected a weight, a symbol and what it gives"
                )
            rows[number] = m[1], m[2], re.split(r"\s#", m[3])[0].strip().split("\t")
    spaced = any(" " in rest[0].strip() for _, _, rest in rows.values())  # or tabs part symbols too
    if odd := [
        n for n, (_, _, rest) in rows.items() if spaced and rest[1:] and not rest[-1].isdigit()
    ]:
        _log.warning(f"warning: {source}:{odd[0]}: a fourth column is not part of the rule")
    for number, (weight, lhs, rest) in rows.items():
        rhs = [Symbol(w, False) for w in " ".join(rest[:1] if spaced else rest).split() if w != "ε"]
        yield _Written(number, lhs, rhs, _weight(weight, f"{source}:{number}"))


def _from_json(text: str, source: str) -> list[PlainRule]:
    """Each level lists its symbols, whose `children` are places in the next level's list."""
    try:
        levels = json.loads(text)["all"]
        rules = []
        for upper, lower in zip(levels, levels[1:], strict=False):
            below = {i: Symbol(str(b["id"]), lower is levels[-1]) for i, b in enumerate(lower)}
            for a in upper:
                rules += [
                    PlainRule(str(a["id"]), tuple(below[i] for i in rhs), 1.0)
                    for rhs in a["children"]
                ]
        return [rules[0], *rules[1:]]  # an IndexError if there are none
    except json.JSONDecodeError as error:
        raise InputError(f"{source}:{error.lineno}: this is not valid JSON") from None
    except (LookupError, TypeError, RecursionError):
        raise InputError(
            f'{source}: expected "all": levels of symbols with "id" and "children"'
        ) from None


def _resolve(
    written: list[_Written], start: str | None, marked: bool, source: str
) -> list[PlainRule]:
    """Check the rules. Unless terminals are `marked`, they are the symbols that have no rule."""
    if not written:
        raise InputError(f"{source}: there are no rules in it")
    weighted = {rule.lhs: rule.weight is not None for rule in reversed(written)}
    rules, sums = [], defaultdict[str, float](float)
    for line, lhs, rhs, weight in written:
        if weighted[lhs] != (weight is not None):
            raise InputError(f"{source}:{line}: give a weight to all of {lhs}'s rules, or to none")
        for name, terminal in rhs:
            if marked and not terminal and name not in weighted:
                raise InputError(
                    f"{source}:{line}: {name} is used but has no rule; quote it if it is a word"
                )
        symbols = tuple(Symbol(n, t or n not in weighted) for n, t in rhs if n)
        rules.append(PlainRule(lhs, symbols, 1.0 if weight is None else weight))
        sums[lhs] += rules[-1].weight
    if start is not None and start not in weighted:
        raise InputError(f"{source}: the start symbol {start} has no rule")
    if far := [a for a, total in sums.items() if weighted[a] and total and abs(total - 1) > 0.05]:
        _log.warning(f"{source}: normalised the weights of {_listed(far)}, which did not sum to 1")
    return sorted(rules, key=lambda rule: rule.lhs != start)


def tidied(plain: list[PlainRule], name: str) -> dict[str, dict[tuple[Symbol, ...], float]]:
    """Each usable symbol's weights, with repeated rules added up. A hopeless grammar is refused."""
    weights: dict[str, dict[tuple[Symbol, ...], float]] = {rule.lhs: {} for rule in plain}
    for lhs, rhs, weight in plain:
        if weight > 0:
            weights[lhs][rhs] = weights[lhs].get(rhs, 0.0) + weight
    for count, most, what in [
        (len(plain), _MAX_RULES, "rules"),
        (len(weights), _MAX_NONTERMINALS, "nonterminals"),
        (len({s for rule in plain for s in rule.rhs if s.terminal}), _MAX_TERMINALS, "terminals"),
    ]:
        if count > most:
            raise InputError(f"{name}: it has {count:,} {what}, and the limit is {most:,}")
    start = plain[0].lhs
    used = [PlainRule(lhs, rhs, w) for lhs, sides in weights.items() for rhs, w in sides.items()]
    reached = reachable(used) if weights[start] else {start}
    if idle := sorted(lhs for lhs in reached if not weights.get(lhs)):
        raise InputError(f"{name}: {idle[0]} has no rule with a weight above 0")
    if endless := sorted(reached - productive(used)):
        fault = f"{name}: no derivation from {_listed(endless)} ever ends"
        if start in endless:
            raise InputError(f"{fault}; add a rule that leads to terminals alone")
        _log.warning(f"warning: {fault}")
    if unused := sorted(weights.keys() - reached):
        _log.warning(f"warning: {name}: the start symbol {start} never leads to {_listed(unused)}")
    return {lhs: sides for lhs, sides in weights.items() if lhs in reached}


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "")


def productive(rules: list[PlainRule]) -> set[str]:
    """The nonterminals that derive some string."""
    found: set[str] = set()
    while new := {a for a, rhs, _ in rules if all(t or b in found for b, t in rhs)} - found:
        found |= new
    return found


def reachable(rules: list[PlainRule]) -> set[str]:
    """The nonterminals to which the first rule's symbol leads."""
    found = {rules[0].lhs}
    while new := {b for a, rhs, _ in rules if a in found for b, t in rhs if not t} - found:
        found |= new
    return found


def write(rules: list[PlainRule]) -> str:
    """The rules as text, a line for each symbol."""
    lines: dict[str, list[str]] = {}
    for lhs, rhs, weight in rules:
        digits = format(Decimal(repr(weight)), "f")  # NLTK reads no exponents
        lines.setdefault(lhs, []).append(" ".join([*map(_spelt, rhs), f"[{digits}]"]))
    return "".join(f"{_spelt(Symbol(a, False))} -> {' | '.join(o)}\n" for a, o in lines.items())


def _spelt(symbol: Symbol) -> str:
    """A name that neither quotes nor bare spelling would keep is a JSON string after T or N."""
    name, terminal = symbol
    plain = (f'"{name}"' if "'" in name else f"'{name}'") if terminal else name
    token = re.match(_TOKENS["arrows"], plain, re.VERBOSE)
    misread = not terminal and re.search(r"^[%{<(\[‘’“”„]|\\$|^ε$", name)
    if (
        token
        and token["quoted" if terminal else "bare"] == plain
        and name.isprintable()
        and not misread
    ):
        return plain
    return "NT"[terminal] + json.dumps(name, ensure_ascii=not name.isprintable())
