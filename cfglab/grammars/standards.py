"""The three notations that have a standard, each read by its own table of tokens.

They are llama.cpp's GBNF, W3C's EBNF (XML 1.0, section 6) and ISO's (14977). None has weights.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from cfglab.grammar import InputError
from cfglab.grammars import characters, endings, operators, scanner, syntax
from cfglab.grammars.rules import PlainRule
from cfglab.grammars.syntax import Source, Statement, Token

_PRODUCTION_NUMBER = r"(?<!\S)\[[A-Z]*\d[\w.]*\](?=[ \t]*[\w.-]+\s*::=)"  # [4a], [NS2], [3.1]
_TOKENS = {
    "gbnf": {
        "gap": r"\s+|#.*",
        "define": "::=",
        "name": r"[\w-]+",
        "quoted": r'"(?:[^"\\]|\\.)*"|' + syntax.ESCAPED_STRING,
        "class": r"\[(?:[^\]\\\n]|\\.)+\]",
        "any": r"\.",
        "postfix": syntax.POSTFIX,
        "bar": r"\|",
        "open": r"\(",
        "close": r"\)",
        "model_token": r"!?<[^<>\n]+>",
    },
    "w3c": {
        "gap": r"\s+|/\*[\s\S]*?\*/",
        "note": f"{syntax.CONSTRAINT}|{_PRODUCTION_NUMBER}",
        "define": "::=",
        "name": r"\w[\w.-]*",
        "quoted": syntax.RAW_STRING,
        "code": syntax.CODE_POINT,
        "link": r"\[https?://[^\]\s]*\]",
        "class": r"\[[^\]\n]+\]",
        "postfix": r"[*+?]",
        "bar": r"\|",
        "open": r"\(",
        "close": r"\)",
        "exception": "-",
    },
    "iso": {
        "gap": r"\s+",
        "comment": r"\(\*",  # these nest
        "define": "=",
        "name": r"[^\W\d]\w*(?:(?:\s+|-)\w+)*",
        "quoted": syntax.RAW_STRING,
        "comma": ",",
        "open": r"\([/:]|[({]|\[(?!\w-\w)",
        "close": r"[/:]\)|[)}\]]",
        "bar": r"[|!]|/(?![/*])",
        "end": "[;.]",
        "exception": "-",
        "times": r"""\d+\s*\*(?=\s*(?:[^\W\d]|['"‘’“(\[{]))""",
        "special": r"""(?<![\w)\]}'"])\?[^?]*\?""",
    },
}
_ISO_BRACKETS = {"(/": "[", "/)": "]", "(:": "{", ":)": "}"}


class Reading(NamedTuple):
    standard: str
    statements: list[Statement]
    escapes: bool  # of the three, only GBNF has them; cfglab allows them where the quotes pair up
    doubt: Token | None = None  # a token that cfglab's own EBNF might as well read otherwise


def scan(source: Source, standard: str) -> Reading:
    """The statements of a file by one standard. A name before the defining sign begins one."""
    pattern = re.compile(syntax.token_pattern(_TOKENS[standard]))
    statements: list[Statement] = []
    tokens = preamble = list[Token]()
    position = 0
    line = 1
    while position < len(source.text):
        match = pattern.match(source.text, position)
        if match is None or match.lastgroup is None:
            cause = f"did not expect {source.text[position]} in {standard.upper()}'s notation"
            raise source.unreadable(line, cause)
        token = Token(match.lastgroup, match[0], line)
        end = _after_comment(source, position) if token.kind == "comment" else match.end()
        if token.kind == "define":
            if not tokens or tokens[-1].kind != "name":
                raise source.unreadable(line, f"expected a name before {token.text}")
            statements.append(Statement(tokens.pop(), []))
            tokens = statements[-1].tokens
        elif token.kind not in ("gap", "comment", "note"):
            tokens.append(token)
        line += source.text.count("\n", position, end)
        position = end
    if preamble or not statements:
        raise source.unreadable(preamble[0].line if preamble else 1, "expected a rule")
    if standard == "iso":
        _finish_iso(statements, source)
    return Reading(standard, statements, escapes=standard == "gbnf")


def _after_comment(source: Source, begin: int) -> int:
    depth = 0
    for mark in re.compile(r"""(["'])(?:\(\*|\*\))\1|\(\*|\*\)""").finditer(source.text, begin):
        depth += {"(*": 1, "*)": -1}.get(mark[0], 0)  # a mark in quotes counts for nothing
        if depth == 0:
            return mark.end()
    raise source.unreadable(source.line_at(begin), "(* is never closed")


def _finish_iso(statements: list[Statement], source: Source) -> None:
    """Drop the terminators, and give each name and bracket one spelling. Gaps mean nothing."""
    for statement in statements:
        statement.head = statement.head._replace(text=" ".join(statement.head.text.split()))
    names = {statement.head.text for statement in statements}
    by_letters = {name.replace(" ", ""): name for name in sorted(names)}
    for statement in statements:
        tokens = statement.tokens
        if [token for token in tokens if token.kind == "end"] != tokens[-1:] or not tokens:
            raise source.unreadable(statement.head.line, "a rule of ISO's ends in one ; or .")
        tokens.pop()
        for i, token in enumerate(tokens):
            text = _ISO_BRACKETS.get(token.text, token.text)
            if token.kind == "name":
                words = text.split()
                text = " ".join(words)
                if text not in names and not names.issuperset(words):  # Wirth's `a b` is not `ab`
                    text = by_letters.get("".join(words), text)
            tokens[i] = token._replace(text=text)
        statement.tokens = _with_counts_behind(tokens)


def _with_counts_behind(tokens: list[Token]) -> list[Token]:
    """ISO's 3 * a, as a{3}."""
    moved = []
    waiting = {}  # the count whose operand is being read, at each depth of brackets
    depth = 0
    for token in tokens:
        depth += (token.kind == "open") - (token.kind == "close")
        if token.kind == "times":
            waiting[depth] = Token("postfix", f"{{{token.text[:-1]}}}", token.line)
        else:
            moved.append(token)
            if depth in waiting:
                moved.append(waiting.pop(depth))
    return moved


def rules_of(reading: Reading, source: Source) -> list[PlainRule]:
    is_gbnf = reading.standard == "gbnf"
    last = {statement.head.text: statement for statement in reading.statements}
    statements = []
    for statement in reading.statements:
        if is_gbnf and statement is not last[statement.head.text]:
            doubt = "as in llama.cpp, a later rule for {} replaces this one"
            source.warn(statement.head.line, doubt, statement.head.text)
        else:
            tokens = [_meaning(token, reading, source) for token in statement.tokens]
            statements.append(Statement(statement.head, tokens))
    spelling = characters.Spelling(reading.escapes, code_points=not is_gbnf)
    return operators.expand(statements, source, spelling)


def _meaning(token: Token, reading: Reading, source: Source) -> Token:
    if token.kind == "class" and re.fullmatch(r"\[\d+\.\d+\]", token.text):
        source.warn(token.line, "read {} as a class: this notation has no weights", token.text)
    if token.kind != "quoted":
        return token
    word = characters.unescape(token.text[1:-1]) if reading.escapes else token.text[1:-1]
    if word != token.text[1:-1] and reading.standard != "gbnf":
        doubt = f"read an escape in {{}}; after `# notation: {reading.standard}` there are none"
        source.warn(token.line, doubt, token.text)
    return Token("terminal", word, token.line)


# Telling a standard from cfglab's own EBNF, which has the syntax of all three, and weights too.

_LAST_BACKSLASH = re.compile(r"(?<!\\)(?:\\\\)*\\.$")  # as in '\' and [^"\], which no escape allows


def recognise(source: Source) -> Reading | None:
    """The reading by a standard, if the file has its marks, and none of cfglab's own notation."""
    scanned = {}
    for standard in ("w3c", "gbnf", "iso"):
        with suppress(InputError):
            scanned[standard] = scan(source, standard)
    has_root = re.search(r"(?<!\S)root\s*::=", source.text)
    if not has_root or re.search(rf"[\s(|]{syntax.CODE_POINT}\b", source.text):  # a comment there
        scanned.pop("gbnf", None)
    if not scanned:
        return None
    reading = next(iter(scanned.values()))
    names = [statement.head.text for statement in reading.statements]
    tokens = [token for statement in reading.statements for token in statement.tokens]
    kinds = {token.kind for token in tokens}
    is_raw = not reading.escapes and any(_LAST_BACKSLASH.search(token.text) for token in tokens)
    reading = reading._replace(escapes=not is_raw)
    if reading.standard == "iso":  # Wirth's EBNF has no commas, and there `a b` is two names
        used = {token.text for token in tokens if token.kind == "name"}
        return reading if "comma" in kinds or used.issubset(names) else None

    has_codes = any(t.kind != "quoted" and re.search(syntax.CODE_POINT, t.text) for t in tokens)
    has_notes = re.search(_TOKENS["w3c"]["note"], source.text) is not None
    is_marked = reading.standard == "w3c" and (is_raw or has_codes or has_notes)
    if not is_marked and "gbnf" in scanned:
        reading = scanned["gbnf"]
        is_marked = True
    elif "quoted" not in kinds and any(re.fullmatch(r"\[\S{2,}\]", t.text) for t in tokens):
        is_marked = True  # if the file has bare terminals too, this reading will fail
    rivals = _rivals(reading, is_marked)
    if len(set(names)) < len(names) or any(is_sure for _, is_sure in rivals):
        return None
    if rivals:
        return reading._replace(doubt=rivals[0][0])
    return reading if is_marked else None


def _rivals(reading: Reading, is_marked: bool) -> list[tuple[Token, bool]]:
    """The tokens that cfglab's own EBNF reads otherwise, and whether that is surely their sense."""
    statements = reading.statements
    names = frozenset(statement.head.text for statement in statements)
    tokens = [token for statement in statements for token in statement.tokens]
    used = {token.text for token in tokens if token.kind == "name"}
    rivals = []
    for token in (token for token in tokens if token.kind == "class"):
        inside = token.text[1:-1]
        if scanner.opens_an_option(token.text, names, reading.standard == "gbnf"):
            # [sign] surely is one, but [ab] may be a class, if the rule ab has another use.
            may_be_a_class = inside in used and (len(inside) == 1 or _is_like_a_class(token))
            rivals.append((token, not (is_marked and may_be_a_class)))
        elif re.fullmatch(syntax.WEIGHT, token.text) and re.search("[./%]", inside):
            rivals.append((token, True))
        elif reading.standard == "w3c" and reading.escapes and re.search(r"\\[^\w\\]", inside):
            rivals.append((token, not is_marked))  # [\/] is one character, or two
    for statement in statements:
        for sides in syntax.choices(statement.tokens):  # [70] is surely a weight, but not [12]
            finals = [s[-1] for s in sides if s and re.fullmatch(syntax.WEIGHT, s[-1].text)]
            if len(finals) == len(sides) > 1 and not endings.end_in_classes(sides):
                rivals += [(token, not _is_like_a_class(token)) for token in finals]
    final_dots = [s.tokens[-1] for s in statements if s.tokens and s.tokens[-1].kind == "any"]
    if len(final_dots) == len(statements) > 1:  # in many rules, that is no coincidence
        rivals.append((final_dots[0], len(statements) > 3))
    return rivals


def _is_like_a_class(token: Token) -> bool:
    """People list a class's characters once, in order: [12], [abc] and [eE], not [70] or [sign]."""
    inside = token.text[1:-1]
    letters = re.findall(r"\w", inside.lower())
    return 1 < len(inside) == len(set(inside)) and letters == sorted(letters)
