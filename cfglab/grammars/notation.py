r"""Grammar files to plain rules and back. The notation is recognised from the content:

    NP -> Det N [0.7] | 'it' [0.3]      NLTK's, which is also the one that is written
    0.5 S --> NP VP                     unquoted arrows: a symbol without a rule is a terminal
    <list> ::= <item> ("," <item>)*     BNF and EBNF
    root ::= "\"" [a-z]+ "\""           llama.cpp's GBNF
    0.8 <tab> NP <tab> Det N            a course's .gr
    {"all": [[{"id": 22, ...            the JSON of the paper's authors

The first four share one reader, whose steps are the numbered sections of this file:

    the text        S -> 'a' S? 0.7 | 'b' 0.3 ; a note
    1. style        arrows, no angle brackets, and the one name S
    2. tokens       S:  'a'  S  ?  0.7  |  'b'  0.3
    3. alternatives 'a' S ? with the weight 0.7, and 'b' with 0.3
    4. rules        S -> 'a' S<aux1> | 'b'   and   S<aux1> -> S | ε
    5. the guard    looks at bare terminals, of which this text has none

It reads a file rightly or refuses it, and warns where it has had to choose between two readings.
docs/grammars.md has the details, and treebank.py reads bracketed trees.
"""

import codecs
import io
import itertools
import json
import logging
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tqdm import tqdm

from cfglab.grammar import InputError
from cfglab.grammars.rules import MAX_RULES, PlainRule, Symbol, listed

_log = logging.getLogger("cfglab")

_MAX_CHARACTERS = 50_000_000
_MAX_CLASS = 50_000  # characters in one class
_MAX_REPEATS = 10_000  # the n of x{m,n}


def rules_of(text: str, source: str = "<text>") -> list[PlainRule]:
    """The rules of a text, with the start symbol's first. Errors begin with `source`."""
    text = re.sub(r"\r\n?", "\n", text.replace("\ufeff", ""))
    text = re.sub("[\xa0\u202f]", " ", text)  # non-breaking spaces
    text = unicodedata.normalize("NFC", text)  # é is one token, however it was typed
    if text.count("\n") > 3 * MAX_RULES or text.count("|") > 2 * MAX_RULES:
        raise InputError(f"{source}: a grammar may have {MAX_RULES:,} rules at most")

    comments = _comment_pattern(text, source)
    first_line = text[skip(comments, text, 0) :].partition("\n")[0]
    if not first_line:
        raise InputError(f"{source}: there are no rules in it")
    if first_line.startswith("{") and not re.search(_ARROW, first_line):
        return _read_json(text, source)
    if re.match(rf"{_NUMBER}\s+\S", first_line) and not _ARROW_HEAD.match(first_line):
        return _read_columns(text, source)
    try:
        return _read_arrows(text, _style_of(text, comments, source))
    except InputError as error:
        raise InputError(f"{error}{_name_the_notation(text)}") from None
    except RecursionError:
        raise InputError(f"{source}: its brackets are nested too deeply") from None


def _read_arrows(text: str, style: "_Style") -> list[PlainRule]:
    """Rules of the form `symbol arrow alternatives`, in any of their styles."""
    statements = _tokenize(text, style)
    style = replace(style, names=frozenset(statement.head.text for statement in statements))

    # "\"" and "\" are each right in some notation. The wrong reading leaves a quote over.
    if "\\" in text and _has_stray_quote(statements, style):
        other_style = replace(style, escapes=not style.escapes)
        other_statements = _tokenize(text, other_style)
        if not _has_stray_quote(other_statements, other_style):
            style, statements = other_style, other_statements
    alternatives = _alternatives(statements, style)

    # ( ) * + ? are operators where the terminals are quoted. Elsewhere they are terminals.
    if not _quotes_its_terminals(alternatives, style):
        style = replace(style, operators=False)
        alternatives = _alternatives(_tokenize(text, style), style)

    if style.angles or not style.operators:
        _check_bare_terminals(alternatives, style)
    rules = _Parser(style).parse(alternatives)
    gbnf_start = "root" if style.gbnf and style.operators else None
    return _start_first(rules, _declared_start(text) or gbnf_start, style.source)


# 1. The style of a file, which its first rule and its left-hand sides show.

_ARROW = r"(?:\|?--?>|[–—−]>|[→↦⟶]|::=)"
_NUMBER = r"[-+]?(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf))"
_BLANK = r"[^\S\n]"  # white space within a line
_QUOTES = "'\"‘’“”„"
_ANGLED = r"<[^<>|\n]+>"
_BARE = rf"\S(?:(?!{_ARROW})[^\s|\[\#])*"
_SPELT_OUT = r'[TN]"(?:[^"\\\n]|\\.)+"'  # a JSON string after T or N; see write()
_BLOCK_COMMENT = r"/\*[\s\S]*?\*/ | \(\*[\s\S]*?\*\)"
_NLTK_HEADER = r"Grammar\ with\ \d+\ productions\ \(start\ state\ =\ (.+)\)"
_BLANKS = re.compile(f"{_BLANK}*")
_REST_OF_LINE = re.compile(".*")
_MARK = r"(?:;|//|%|--(?![\w<>(]))"  # each may begin a comment, or else be a terminal
_SURE_MARK = r"(?:#|/\*|\(\*)"  # each always begins one
_RULE_NUMBER = r"(?:\d+[.)]|\(\d+\)|\[\d+\])"


def _head(name: str, arrow: str) -> re.Pattern[str]:
    """How a rule begins. Of any numbers before its name, the first is a weight."""
    numbers = rf"(?:(?P<weight>{_NUMBER}|{_RULE_NUMBER}){_BLANK}+(?:{_NUMBER}{_BLANK}+)*)?"
    return re.compile(rf"{numbers}(?P<name>{_SPELT_OUT}|{_ANGLED}|{name})\s*(?P<arrow>{arrow})")


_ARROW_HEAD = _head(rf"(?![|#{_QUOTES}]){_BARE}", _ARROW)  # NP -> and PRP$ ->
_BNF_HEAD = _head(rf"(?![#<{{{_QUOTES}])[^\s|\"(\[]+?", _ARROW)  # <list> ::= and root ::=
_EQUALS_HEAD = _head(r"\w[\w -]*?", r":?:=|==?>|⇒|=")  # signed number =


@dataclass(frozen=True)
class _Style:
    source: str  # the file's name, for messages
    head: re.Pattern[str]  # one of the three above
    comments: re.Pattern[str]  # what may stand between two rules
    names: frozenset[str]  # the left-hand sides, as they are written
    angles: bool  # nonterminals stand in angle brackets
    iso: bool  # rules are written `name = ...`, as in ISO's EBNF
    escapes: bool  # in quotes, a backslash begins an escape
    operators: bool = True  # ( ) [ ] { } * + ? are EBNF's operators, and not terminals
    warned: set[str] = field(default_factory=set)

    @property
    def arrows(self) -> bool:
        return self.head is _ARROW_HEAD

    @property
    def ebnf(self) -> bool:
        """Whether the file has more of EBNF than its operators: free line breaks, #x20, [12]."""
        return self.operators and not self.arrows

    @property
    def gbnf(self) -> bool:
        return self.head is _BNF_HEAD and "root" in self.names

    def at(self, line: int) -> str:
        return f"{self.source}:{line}"

    def warn(self, line: int, doubt: str, example: str = "") -> None:
        """Say which of two readings was taken, once for each doubt. {} stands for the example."""
        if doubt not in self.warned:
            self.warned.add(doubt)
            _log.warning(f"warning: {self.at(line)}: {doubt.replace('{}', example)}")


def _style_of(text: str, comments: re.Pattern[str], source: str) -> _Style:
    begin = skip(comments, text, 0)
    if first := _ARROW_HEAD.match(text, begin):
        is_bnf = first["arrow"] == "::=" and _BNF_HEAD.match(text, begin)
        head = _BNF_HEAD if is_bnf else _ARROW_HEAD
    elif first := _EQUALS_HEAD.match(text, begin):
        head = _EQUALS_HEAD
    else:
        line = text.count("\n", 0, begin) + 1
        raise InputError(f"{source}:{line}: expected a rule, such as S -> NP VP")
    every_head = re.finditer(rf"(?m)(?:^|;){_BLANK}*{head.pattern}", text)
    names = frozenset(match["name"] for match in every_head)
    angles = bool(re.fullmatch(_ANGLED, first["name"]))
    iso = first["arrow"] == "=" and not angles

    if head is _ARROW_HEAD:  # NLTK reads no escapes, though it prints them
        escapes = bool(re.search(_NLTK_HEADER, text[:begin]))
    else:  # in BNF, "\times" is LaTeX and holds no tab
        escapes = not (angles and re.search(r'"\\[bfnrt][a-z]{2}', text))
    return _Style(source, head, comments, names, angles=angles, iso=iso, escapes=escapes)


def _comment_pattern(text: str, source: str) -> re.Pattern[str]:
    """What may stand between two rules: white space, comments, and what other programs print."""
    names = _names_like_comments(text)
    if names:
        _log.warning(
            f"warning: {source}: read {listed(names)} as a nonterminal's name; "
            "to comment out a rule, put # before it"
        )
    no_rule = "".join(rf"(?!{re.escape(name)}{_BLANK}*{_ARROW})" for name in names)
    return re.compile(
        rf"""(?: \s+
               | \#(?!x[0-9A-F]+\b).*                # but #x20 is a character in W3C's EBNF
               | {no_rule} (?: {_MARK}.* | {_BLOCK_COMMENT} )
               | {_NLTK_HEADER}
               | (?<=\n){_BLANK}*\{{['"]\w+['"]:.*\}}\s*\Z  # the authors' printout ends with a dict
             )*""",
        re.VERBOSE,
    )


def _names_like_comments(text: str) -> list[str]:
    """`//x -> a` is commented out, unless a rule uses //x, or it is the start and x is no name."""
    marked = re.findall(rf"(?m)^{_BLANK}*(({_MARK}|/\*)\S*?){_BLANK}*{_ARROW}", text)
    if not marked:
        return []
    rules = re.findall(rf"(?m)^{_BLANK}*(\S.*?){_BLANK}*{_ARROW}(.*)", text)
    heads = {head for head, _ in rules}
    used = {word for _, rest in rules for word in rest.split()}
    first, mark = marked[0]
    if rules[0][0] == first and first.removeprefix(mark) not in heads:
        used.add(first)
    return sorted({name for name, _ in marked} & used)


def skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    """The position after whatever the pattern matches there."""
    match = pattern.match(text, position)
    return match.end() if match else position


def _declared_start(text: str) -> str | None:
    if match := re.search(rf"(?m)^{_BLANK}*%{_BLANK}*start{_BLANK}+<?([^\s<>]+)", text):
        return match[1]
    match = re.search(rf"(?m)^{_BLANK}*{_NLTK_HEADER}", text)
    return match[1] if match else None


# 2. The tokenizer: text to statements, each a left-hand side and the tokens after its arrow.


class _Token(NamedTuple):
    kind: str  # the name of a group in _token_pattern
    text: str
    line: int
    spaced: bool  # whether white space stands before it


class _Statement(NamedTuple):
    head: _Token
    weight: str | None
    tokens: list[_Token]


def _word_pattern(style: _Style) -> str:
    """A symbol without quotes. The style decides which characters end it."""
    if style.operators:
        return rf"[;,] | \d+,\d+ | \S (?: (?!{_ARROW}|//|/\*) [^\s|<\#()\[\]{{}}*+?,;\"“] )*"
    return r"[^\s|<;]+ | <[-=<>]+(?![^\s|]) | \S" if style.angles else _BARE


def _token_pattern(style: _Style) -> re.Pattern[str]:
    """A group for each kind of token that the style has. The first that matches is taken."""
    if style.escapes:
        quoted = r""" '(?:[^'\\\n]|\\.)*' | "(?:[^"\\\n]|\\.)*" """
    else:
        quoted = r""" '[^'\n]*' | "[^"\n]*" """
    operators = style.operators
    kinds = [  # the kind, whether this style has it, and its pattern
        ("newline", True, r"\n | \Z"),
        ("code", style.ebnf, r"\#x[0-9A-F]+\b"),
        ("comment", True, rf"\#.* | {_BLOCK_COMMENT}"),
        ("note", operators, r"//.* | \[\s*(?:WFC|VC):.*?\]"),  # a comment beyond doubt
        ("mark", True, rf"(?!%\S|--\S) {_MARK}"),  # it begins a comment, or else a word
        ("arrow", True, _ARROW),
        ("bar", True, r"\|"),
        ("weight", True, rf"\[\s* (?: {_NUMBER} | [\d.]+ \s* (?:/\s*\d+|%) ) \s*\]"),
        ("spelt", True, _SPELT_OUT),
        ("range", operators, r""" (?:'.'|".") (?: \ * (?:\.\.\.?|…) \ * | - ) (?:'.'|".") """),
        ("quoted", True, quoted + r"| [‘’][^‘’\n]*[‘’] | [“”„][^“”\n]*[“”]"),
        ("stray", True, r""" ['"] """),
        ("angled", style.angles, _ANGLED),
        ("class", operators, r"\[ (?:[^\]\\\n]|\\.)+ \]"),
        ("any", operators and style.gbnf, r"\."),
        ("postfix", operators, r"[*+?] | \{\s* (?: \d+ | \d*\s*,\s*\d+ | \d+\s*, ) \s*\}"),
        ("open", operators, r"[(\[{]"),
        ("close", operators, r"[)\]}]"),
        ("comma", operators and style.head is _EQUALS_HEAD, ","),  # ISO's concatenation
        ("word", True, _word_pattern(style)),
    ]
    groups = "|".join(f"(?P<{kind}>{pattern})" for kind, present, pattern in kinds if present)
    return re.compile(f"{_BLANK}*(?:{groups})", re.VERBOSE)


def _tokenize(text: str, style: _Style) -> list[_Statement]:
    """The statements of a text, without its comments."""
    scanner = _Scanner(text, style)
    statements: list[_Statement] = []
    with tqdm(total=len(text), desc="reading rules", delay=2, leave=False, mininterval=1) as bar:
        while scanner.skip_comments():
            statement = scanner.head()
            tokens = scanner.rest_of_line()
            if statement is not None:
                statements.append(statement)
            elif tokens and not _continues(statements[-1].tokens, tokens[0], style):
                raise InputError(f"{style.at(tokens[0].line)}: expected a rule, such as S -> NP VP")
            elif tokens:
                _drop_ending(statements[-1].tokens, "\\")
            statements[-1].tokens.extend(tokens)
            bar.update(scanner.position - bar.n)
    return statements


def _continues(before: list[_Token], first: _Token, style: _Style) -> bool:
    """Whether a line that has no left-hand side may carry on the rule before it."""
    if style.angles or style.ebnf or first.kind == "bar":
        return True
    return bool(before) and before[-1].text.endswith(("|", "\\"))


def _drop_ending(tokens: list[_Token], ending: str) -> None:
    """Remove a closing mark, which stands alone or at the end of a word."""
    if tokens and tokens[-1].text.endswith(ending):
        last = tokens.pop()
        if last.text != ending:
            tokens.append(last._replace(text=last.text.removesuffix(ending)))


class _Scanner:
    """A position in a text, which moves on as tokens are taken."""

    def __init__(self, text: str, style: _Style) -> None:
        self.text = text
        self.style = style
        self.position = 0
        self.line = 1
        self.token = _token_pattern(style)
        self.word = re.compile(_word_pattern(style), re.VERBOSE)
        # A left-hand side may hold what would otherwise end a word, as NP+VP and `odd digit` do.
        self.odd_names = {name for name in style.names if not re.fullmatch(r"\w[\w-]*", name)}
        with_spaces = sorted((name for name in self.odd_names if " " in name), reverse=True)
        self.name = re.compile("|".join([*(rf"{re.escape(n)}\b" for n in with_spaces), _BARE]))

    @cached_property
    def comment_marks(self) -> set[str]:
        """The marks that begin a line or follow a terminator, where they can be no terminal."""
        return set(re.findall(rf"(?m)(?:^ *(?!% *start)|; *(?!;| ))({_MARK})", self.text))

    @cached_property
    def vocabulary(self) -> set[str]:
        """The words that stand where no comment can have begun, and so are symbols."""
        return set(_words(re.sub(rf"(?:{_MARK}|{_SURE_MARK}).*", "", self.text)))

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def skip_comments(self) -> bool:
        """Move to the next line that holds something, and say whether there is one."""
        self.move_to(skip(self.style.comments, self.text, self.position))
        return self.position < len(self.text)

    def head(self) -> _Statement | None:
        """A new statement, if a left-hand side and its arrow stand here."""
        match = self.style.head.match(self.text, self.position)
        if match is None:
            return None
        kind = "spelt" if re.fullmatch(_SPELT_OUT, match["name"]) else "head"
        head = _Token(kind, match["name"], self.line, spaced=True)
        self.move_to(match.end())
        return _Statement(head, match["weight"], [])

    def rest_of_line(self) -> list[_Token]:
        """The tokens up to the end of the line, or up to a ; that another rule follows."""
        tokens: list[_Token] = []
        while True:
            kind, start, end = self.peek()
            token = _Token(kind, self.text[start:end], self.line, spaced=start > self.position)
            self.move_to(end)
            if kind == "newline":
                return tokens
            if kind == "comment":
                self.check_comment(token)
            elif kind != "note":
                tokens.append(token)
            if kind == "word" and token.text.endswith(";") and self.rule_follows(end):
                return tokens

    def peek(self) -> tuple[str, int, int]:
        """The next token's kind, start and end. Only the rest of the file settles three cases."""
        match = self.token.match(self.text, self.position)
        assert match and match.lastgroup  # "word" takes any character
        kind = match.lastgroup
        start, end = match.span(kind)
        if self.odd_names and kind not in ("spelt", "angled"):  # NP+VP, or NP and + and VP?
            name = self.name.match(self.text, start)
            if name and name[0] in self.odd_names:
                return "word", start, name.end()
        if kind == "class" and self.opens_an_option(match[kind], start):
            return "open", start, start + 1
        if kind == "mark":  # a comment, or a terminal?
            line_end = skip(_REST_OF_LINE, self.text, end)
            if not self.rule_follows(end) and self.is_comment(match[kind], self.text[end:line_end]):
                return "note", start, line_end
            return "word", start, skip(self.word, self.text, start)
        return kind, start, end

    def rule_follows(self, position: int) -> bool:
        """Whether a new rule begins on the same line, after a ; that ends at `position`."""
        after_blanks = skip(_BLANKS, self.text, position)
        head = self.style.head.match(self.text, after_blanks)
        return self.text[position - 1] == ";" and head is not None

    def opens_an_option(self, brackets: str, start: int) -> bool:
        """["-"], [<sign>], [ sign ] and [sign] are optional parts; [a-z] and ["'] are classes."""
        first_symbol = r""" "[^"\]\n]+" | '[^'\]\n]+' | "\]" | [“‘]\w | <\w[^<>\n]*> """
        if re.compile(rf"[\[({{\s]+ (?:{first_symbol})", re.VERBOSE).match(self.text, start):
            return True
        name = re.match(r"[\[({\s]+([\w-]+)", brackets)
        if name and name[1] in self.style.names:
            return len(name[1]) > 1 or not self.style.gbnf
        return bool(re.fullmatch(r"\[ +[^\W\d]\w.* \]", brackets))

    def is_comment(self, mark: str, rest: str) -> bool:
        """Whether the `rest` of the line after a mark such as ; is prose, and not more symbols."""
        weight = rf"{_NUMBER}(?: +\.)?\s*(?:$|\||{_SURE_MARK}|{_MARK})"
        if re.match(rf"\s*(?:{_SURE_MARK}|//|{weight})", rest):
            return False  # a comment with a mark of its own, or a weight
        words = _words(re.sub(r"""<.*?>|".*?"|'.*?'""", "", rest))
        unknown = [word for word in words if word not in self.style.names]
        if self.style.operators:
            return bool(unknown)

        # Where terminals are bare, `x ; y` may be three symbols, so more is asked of a comment.
        if "|" in rest or "<" in rest or f" {mark} " in rest:
            return False
        if mark in self.comment_marks:
            return 2 * len(unknown) > len(words)

        # Prose has words that the rules lack, and it ends in one: `; a noun`, but `; print x`.
        known = [word for word in words if word in self.vocabulary]
        new = [word for word in words if word not in known and not _LIKE_A_SYMBOL.fullmatch(word)]
        if not new or (mark != "//" and len(new) + (words[-1] in new) <= len(known)):
            return False
        self.style.warn(self.line, "read `{}` as a comment", mark + rest)
        return True

    def check_comment(self, comment: _Token) -> None:
        """# and /* always begin a comment. One that says nothing may have been meant as symbols."""
        if self.style.operators or not self.vocabulary.issuperset(_words(comment.text)):
            return
        doubt = "read `{}` as a comment; if it holds terminals, quote every terminal"
        self.style.warn(comment.line, doubt, " ".join(comment.text.split()))


_LIKE_A_SYMBOL = re.compile("[a-zA-Z]{1,2}|end|else|done")


def _words(text: str) -> list[str]:
    return re.findall(r"\b[^\W\d]\w*(?:-\w+)*", text)


def _is_bare(token: _Token, style: _Style) -> bool:
    """Whether the token is a word that has no rule, and so can only be a terminal."""
    return token.kind == "word" and token.text not in style.names


def _has_stray_quote(statements: list[_Statement], style: _Style) -> bool:
    return any(
        token.kind == "stray" or (_is_bare(token, style) and re.search("['\"]", token.text))
        for statement in statements
        for token in statement.tokens
    )


# 3. Alternatives: statements lose their terminators, are cut at each |, and give up their weights.


@dataclass
class _Alternative:
    head: _Token
    tokens: list[_Token]
    weight: str | None


def _alternatives(statements: list[_Statement], style: _Style) -> list[_Alternative]:
    _drop_terminators(statements, style)
    if _are_numbered(statements):
        statements = [statement._replace(weight=None) for statement in statements]
    by_symbol = defaultdict(list)
    alternatives = []
    for head, weight, tokens in statements:
        for part in _cut_at_bars(tokens):
            alternatives.append(_Alternative(head, part, weight))
            by_symbol[head.text].append(alternatives[-1])
    for own in by_symbol.values():
        _take_bracketed_weights(own, style)
    if all(alternative.weight is None for alternative in alternatives):
        _take_trailing_weights(list(by_symbol.values()), style)
    return alternatives


def _are_numbered(statements: list[_Statement]) -> bool:
    """Whether the rules begin 1. 2. 3. or (1) (2) (3), which are no weights."""
    labels = [statement.weight or "" for statement in statements]
    if not all(re.fullmatch(_RULE_NUMBER, label) for label in labels):
        return False
    numbers = [float(label.strip("()[].")) for label in labels]
    return all(b == a + 1 for a, b in itertools.pairwise(numbers))


def _drop_terminators(statements: list[_Statement], style: _Style) -> None:
    """A ; or a full stop ends a rule if it ends the others too. Otherwise it is a terminal."""
    several = len(statements) > 1
    share_a_line = len({statement.head.line for statement in statements}) < len(statements)
    for mark in ";.":
        ending = [
            tokens
            for _, _, tokens in statements
            if tokens and tokens[-1].text.endswith(mark) and tokens[-1].text not in style.names
        ]
        every = len(ending) == len(statements)
        most = 2 * len(ending) > len(statements)
        if mark == ";":
            sure = style.operators or share_a_line or (every and (several or style.angles))
            likely = every or (most and style.angles)
        else:
            sure = every and style.operators and (several or not style.gbnf)
            likely = every and several
        if ending and (sure or likely):
            if not sure:
                style.warn(ending[0][-1].line, f"read a final {mark} as the end of a rule")
            for tokens in ending:
                _drop_ending(tokens, mark)
            return
        if every and not style.operators:
            style.warn(ending[0][-1].line, f"read the final {mark} as part of the rule")


def _cut_at_bars(tokens: list[_Token]) -> list[list[_Token]]:
    """The parts between those bars that no bracket encloses."""
    parts: list[list[_Token]] = [[]]
    depth = 0
    for token in tokens:
        if token.kind == "open":
            depth += 1
        elif token.kind == "close":
            depth -= 1
        if token.kind == "bar" and depth == 0:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _take_bracketed_weights(own: list[_Alternative], style: _Style) -> None:
    """Move each final [0.7] of one symbol's alternatives to the alternative's weight."""
    finals = [a.tokens[-1].text for a in own if a.tokens and a.tokens[-1].kind == "weight"]
    if style.ebnf and _are_classes(finals, own):
        return
    for alternative in own:
        if alternative.tokens and alternative.tokens[-1].kind == "weight":
            alternative.weight = alternative.tokens.pop().text[1:-1].strip()


def _are_classes(finals: list[str], own: list[_Alternative]) -> bool:
    """Whether [12] is a class of digits. Weights follow symbols, in two alternatives or more."""
    if any("." in text for text in finals):
        return False
    if all(len(alternative.tokens) == 1 for alternative in own) and len(own) > 1:
        return True  # bit ::= [0] | [1]
    padded = any(re.match(r"\[0\d", text) for text in finals)
    like_classes = all(re.fullmatch(r"\[(?:0|[-+]?\d\d+|[-+]\d|\d,\d)\]", text) for text in finals)
    return like_classes and (padded or len(finals) < max(len(own), 2))


def _take_trailing_weights(by_symbol: list[list[_Alternative]], style: _Style) -> None:
    """`owls 0.7`, `owls ; 0.7` and `owls (0.7)` have weights, where every rule ends that way."""
    alternatives = [alternative for own in by_symbol for alternative in own]
    if all(len(alternative.tokens) <= 1 for alternative in alternatives):
        return  # C -> 0.25 | 0.75
    found = [[_trailing_number(a.tokens, style) for a in own] for own in by_symbol]
    every_rule = all(number for numbers in found for number, _ in numbers)
    whole = all(size == 1 and number.isdigit() for numbers in found for number, size in numbers)
    if whole and not _end_in_counts(alternatives, style):
        return

    for own, numbers in zip(by_symbol, found, strict=True):
        if not all(number for number, _ in numbers):
            continue
        total = sum(float(number.replace(",", ".")) for number, _ in numbers)
        sums_to_one = abs(total - 1) < 0.011
        if not every_rule:  # then one symbol's numbers must be plain probabilities
            several = len(own) > 1 and all(len(a.tokens) > 1 for a in own)
            if not (sums_to_one and several and "." in numbers[0][0]):
                continue
        if not style.operators and (whole or not sums_to_one):
            style.warn(own[0].head.line, "read the number after each rule as its weight")
        for alternative, (number, size) in zip(own, numbers, strict=True):
            alternative.weight = number
            del alternative.tokens[-size:]


def _end_in_counts(alternatives: list[_Alternative], style: _Style) -> bool:
    """Whether the whole numbers that end all the rules are weights. They may be terminals."""
    before = [alternative.tokens[:-1] for alternative in alternatives]
    if not all(before) or any(token.text.isdigit() for tokens in before for token in tokens):
        return False  # S -> 0 S 1 | 0 1
    if style.operators:
        return True
    has_zero = any(alternative.tokens[-1].text == "0" for alternative in alternatives)
    one_statement = alternatives[0].head is alternatives[-1].head
    if has_zero or one_statement:  # S -> a 1 | b 2
        doubt = "read the number after each rule as a terminal; a weight is written [2]"
        style.warn(alternatives[0].head.line, doubt)
        return False
    return True


def _trailing_number(tokens: list[_Token], style: _Style) -> tuple[str, int]:
    """The number that ends the tokens, or "", and how many of them it takes with its marks."""
    if not tokens or not re.search(r"\d\)?$|^\)$", tokens[-1].text):
        return "", 0
    for size in (3, 2, 1):
        tail = tokens[-size:]
        if len(tail) < size or any(token.text in style.names for token in tail):
            continue
        text = "".join(" " * token.spaced + token.text for token in tail)
        match = re.fullmatch(rf"(?: ?[;:,@] ?| )({_NUMBER})| \( ?({_NUMBER}) ?\)", text)
        if match:
            return match[1] or match[2], size
    return "", 0


def _quotes_its_terminals(alternatives: list[_Alternative], style: _Style) -> bool:
    """Whether EBNF's operators can be told from the terminals."""
    tokens = [token for alternative in alternatives for token in alternative.tokens]
    bare = any(_is_bare(token, style) and token.text not in _EMPTY for token in tokens)
    if not any(_is_quoted(token, style) for token in tokens):
        has_class = any(re.match(r"\[(\^|0\d|.*\w-\w)", token.text) for token in tokens)
        return style.iso or (not bare and (has_class or style.gbnf))
    if not style.angles:
        return True

    # BNF may mix quoted terminals with bare ones, as in `<e> ::= <e> + <e> | ( <e> ) | " "`.
    longer = [alternative.tokens for alternative in alternatives if len(alternative.tokens) > 1]
    if any(_is_bare(t, style) and t.text not in _EMPTY for tokens in longer for t in tokens):
        return False
    if bare and not any(_is_quoted(token, style) for tokens in longer for token in tokens):
        return False
    return not _is_arithmetic(longer)


_ARITHMETIC = re.compile(
    r"""  \(n+\)(?![*+?{])            # ( <e> ), which is not repeated
        | (?<=[n)])[*+](?=n)          # <e> + <e>
        | \(\|\) | \[\|\] | \{\|\}    # one alternative ends in a bracket, and the next closes it
    """,
    re.VERBOSE,
)


def _is_arithmetic(alternatives: list[list[_Token]]) -> bool:
    """Whether there are operators, and all stand as the terminals of `<e> + ( <e> )` do."""
    outline = "|".join("".join(map(_outline, tokens)) for tokens in alternatives)  # n+(n)|q
    rest, count = _ARITHMETIC.subn("n", outline)
    return count > 0 and not re.search("[^nq|]", rest)


def _is_quoted(token: _Token, style: _Style) -> bool:
    """Whether the token is a quoted terminal. In BNF, even a file that quotes none writes ""."""
    if token.kind == "quoted":
        return len(token.text) > 2 or not style.angles
    return token.kind == "range" or (token.kind == "spelt" and token.text[0] == "T")


def _outline(token: _Token) -> str:
    """An operator as itself, a nonterminal as n, and a terminal as q."""
    if token.kind in ("open", "close", "bar", "postfix"):
        return token.text[0]
    return "n" if token.kind == "angled" else "q"


# 4. The parser: alternatives to plain rules. An operator becomes an auxiliary nonterminal X:
#
#       (a | b)   X -> a | b          a?  [a]   X -> a | ε          a+   X -> X a | a
#       [a-c]     X -> a | b | c      a*  {a}   X -> X a | ε

_EMPTY = {"ε", "ϵ", "ɛ", "𝜀", "λ", "Λ", "eps", "epsilon", "Epsilon", "EPSILON", r"\epsilon"}
_EMPTY |= {r"\varepsilon", "<empty>", "<epsilon>", "<ε>", "%empty"}
_CLOSER = {"(": ")", "[": "]", "{": "}"}
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)"
_CONTROLS = {"n": "\n", "t": "\t", "r": "\r", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}
_PRINTABLE_ASCII = [chr(code) for code in range(32, 127)]
_Symbols = tuple[Symbol, ...]


class _Written(NamedTuple):
    """A rule with its line, and with a weight only if the file gives one."""

    line: int
    lhs: str
    rhs: _Symbols
    weight: float | None


class _Parser:
    """Recursive descent over the tokens of each alternative."""

    def __init__(self, style: _Style) -> None:
        self.style = style
        self.defined: set[str] = set()
        self.lhs = ""  # of the rule that is being read
        self.line = 0
        self.auxiliary_rules: list[_Written] = []
        self.auxiliaries = 0
        self.classes: dict[str, _Symbols] = {}  # a class that is written twice is one symbol
        self.words: set[str] = set()  # the bare terminals that stand beside other symbols

    def parse(self, alternatives: list[_Alternative]) -> list[PlainRule]:
        self.defined = {self.name(alternative.head) for alternative in alternatives}
        if not self.style.operators:
            self.words = {t.text for a in alternatives if len(a.tokens) > 1 for t in a.tokens}
        written = []
        for alternative in alternatives:
            self.lhs = self.name(alternative.head)
            self.line = alternative.head.line
            rhs, weight = self.alternative(alternative)
            written.append(_Written(self.line, self.lhs, rhs, weight))
        return _with_weights(written + self.auxiliary_rules, self.style.source)

    def alternative(self, alternative: _Alternative) -> tuple[_Symbols, float | None]:
        """A sequence of operands, each with any number of postfix operators; and its weight."""
        tokens = [token for token in alternative.tokens if token.kind != "comma"]
        weight = None
        if alternative.weight is not None:
            weight = _weight(alternative.weight, self.style.at(self.line))
        if len(tokens) == 1 and self.means_empty(tokens[0]):
            return (), weight
        if len(tokens) == 1 and tokens[0].kind == "postfix" and self.style.angles:
            return (Symbol(tokens[0].text, terminal=True),), weight  # <mark> ::= "!" | ?

        rhs: list[Symbol] = []
        i = 0
        while i < len(tokens):
            self.line = tokens[i].line
            if tokens[i].kind == "open":
                operand, i = self.group(tokens, i)
            else:
                operand = self.operand(tokens[i], tokens[i + 1 : i + 2])
                i += 1
            while i < len(tokens) and tokens[i].kind == "postfix":
                self.check_postfix(tokens, i)
                operand = self.repeat(operand, *_counts(tokens[i].text))
                i += 1
            rhs += operand
        return tuple(rhs), weight

    def group(self, tokens: list[_Token], opening: int) -> tuple[_Symbols, int]:
        """What stands between a bracket and its partner, and the position after the partner."""
        bracket = tokens[opening].text
        depth = 0
        for closing in range(opening, len(tokens)):
            depth += (tokens[closing].kind == "open") - (tokens[closing].kind == "close")
            if depth == 0:
                break
        if depth != 0 or tokens[closing].text != _CLOSER[bracket]:
            raise self.error(f"{bracket} is never closed; quote it if it is a terminal")

        parts = _cut_at_bars(tokens[opening + 1 : closing])
        inner = [_Alternative(tokens[opening], part, None) for part in parts]
        _take_bracketed_weights(inner, self.style)
        sides = [self.alternative(alternative) for alternative in inner]
        operand = sides[0][0] if len(sides) == 1 else self.choice(sides)
        after = closing + 1
        if bracket == "[":
            return self.repeat(operand, 0, 1), after
        if bracket == "{":
            return self.repeat(operand, 0, None), after
        repeated = after < len(tokens) and tokens[after].kind == "postfix"
        if self.style.arrows and len(sides) == 1 and not repeated:
            raise self.error("these ( ) group nothing; quote them, or write ( )? for an option")
        return operand, after

    def check_postfix(self, tokens: list[_Token], i: int) -> None:
        before, operator = tokens[i - 1], tokens[i]
        if before.text == "}" and operator.text == "+":
            raise self.error("{ }+ has two readings; write ( )+ or ( )*")
        infix = operator.spaced and before.kind != "close" and i + 1 < len(tokens)
        if infix and not self.style.gbnf:
            raise self.error(
                f"{operator.text} stands between two symbols; quote it if it is a terminal, "
                "or write it directly after what it repeats"
            )

    def operand(self, token: _Token, following: list[_Token]) -> _Symbols:
        """What one token stands for: as a rule, one symbol."""
        kind, text = token.kind, token.text
        if text in ("ε", "ϵ") and text not in self.style.names:
            return ()
        if kind == "word" and text not in self.style.names:
            if self.style.angles or not self.style.operators:
                return (Symbol(text, terminal=True),)
            if not re.search(r"\w", text):
                raise self.error(f"did not expect {text} here; quote it if it is a terminal")
        if kind == "quoted":
            word = self.unescape(text[1:-1])
            return (Symbol(word, terminal=True),) if word else ()
        if kind == "spelt" and text[0] == "T":
            return (Symbol(self.name(token), terminal=True),)
        if kind in ("word", "angled", "spelt"):
            if self.style.arrows and following and _is_features(following[0]):
                raise self.error(f"did not expect {following[0].text} directly after {text}")
            name = self.name(token)
            if name not in self.defined:
                raise self.error(f"{name} is used but has no rule; quote it if it is a word")
            return (Symbol(name, terminal=False),)
        digits = kind == "weight" and self.style.ebnf
        if kind in ("class", "range", "code", "any") or (digits and not re.search("[./%]", text)):
            return self.character_class(token)
        if kind == "weight" and following:
            raise self.error(f"did not expect {following[0].text} after a weight")
        raise self.error(f"did not expect {text} here")

    def name(self, token: _Token) -> str:
        if token.kind == "spelt":
            try:
                return json.loads(token.text[1:]).encode().decode()
            except ValueError:
                raise InputError(
                    f"{self.style.at(token.line)}: did not expect {token.text} here"
                ) from None
        if not self.style.arrows and re.fullmatch(_ANGLED, token.text):
            return token.text[1:-1]
        return token.text

    def means_empty(self, token: _Token) -> bool:
        """A lone λ or `epsilon` does, unless it has a rule or is a terminal in `λ x . e`."""
        if token.text not in _EMPTY or token.text in self.style.names or token.text in self.words:
            return False
        if not self.style.operators and token.text not in "εϵ":
            self.warn(f"read {token.text} as the empty string")
        return True

    def repeat(self, operand: _Symbols, least: int, most: int | None) -> _Symbols:
        """From `least` to `most` copies. Without a `most`, each further copy has the chance 1/2."""
        if max(least, most or 0) > _MAX_REPEATS or (most is not None and most < least):
            raise self.error(f"a count {{m,n}} needs m <= n <= {_MAX_REPEATS:,}")
        if len(operand) > 1 and max(least, most or 0) > 1:
            operand = self.choice([(operand, None)])
        if most is None:
            loop = self.new_auxiliary()
            first = operand if least else ()
            self.define(loop, [((loop, *operand), None), (first, None)])
            return operand * (least - 1) + (loop,)
        optional: _Symbols = ()  # up to `room` copies, with each number of them as likely
        for room in range(1, most - least + 1):
            optional = self.choice([(operand + optional, room / (room + 1)), ((), 1 / (room + 1))])
        return operand * least + optional

    def character_class(self, token: _Token) -> _Symbols:
        if token.text not in self.classes:
            characters = self.characters(token)
            if not characters:
                raise self.error(f"{token.text} holds no printable ASCII character")
            sides = [((Symbol(character, terminal=True),), None) for character in characters]
            self.classes[token.text] = self.choice(sides)
        return self.classes[token.text]

    def characters(self, token: _Token) -> list[str]:
        text = token.text
        if token.kind == "range":
            return self.span(text[1], text[-2])
        if token.kind == "code":
            return [self.character(text)]
        negated = token.kind == "any" or (text.startswith("[^") and text != "[^]")
        inside = text[2:-1] if negated else text[1:-1]
        one = rf"({_ESCAPE}|#x[0-9A-Fa-f]+|.)"
        items = re.findall(rf"{one}(?:(?:-|\.\.){one})?", inside)
        found = [
            character
            for low, high in items
            for character in self.span(self.character(low), self.character(high or low))
        ]
        if negated:
            self.warn("a negated class ranges over printable ASCII")
            return [character for character in _PRINTABLE_ASCII if character not in found]
        if not any(high for _, high in items) and not self.style.gbnf:
            if self.style.arrows and re.search(r"\d", text):
                _weight(text, self.style.at(self.line))  # it was meant as one, and is refused
            is_word = inside.isalpha() and len(inside) > 2 and found != sorted(found)
            if len(found) == 1 or "|" in inside or is_word:
                doubt = "read {} as a class of characters, and not as an optional part"
                self.style.warn(self.line, doubt, text)
        return list(dict.fromkeys(found))

    def character(self, spelling: str) -> str:
        """One item of a class: a character, an escape, or #x20."""
        if spelling.startswith("#x"):
            return chr(min(int(spelling[2:], 16), 0x10FFFF))
        character = re.sub(_ESCAPE, _unescaped, spelling)
        if len(character) > 1 and character[1].isalnum():
            raise self.error(f"{spelling} is not read; list its characters, as in [0-9a-f]")
        return character[-1]

    def span(self, low: str, high: str) -> list[str]:
        if not 0 <= ord(high) - ord(low) < _MAX_CLASS:
            raise self.error(f"a range must rise, by less than {_MAX_CLASS:,}: {low!r} to {high!r}")
        surrogates = range(0xD800, 0xE000)
        return [chr(code) for code in range(ord(low), ord(high) + 1) if code not in surrogates]

    def unescape(self, quoted: str) -> str:
        if "\\" not in quoted:
            return quoted
        word = re.sub(_ESCAPE, _unescaped, quoted)
        if not self.style.escapes:
            is_latex = self.style.arrows and re.search(r"\\[a-z]{2}", quoted)
            if word != quoted and not is_latex:
                self.warn(r'a backslash in quotes is read as it stands; T"\n" is a newline')
            return quoted
        word = word.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins pairs
        return unicodedata.normalize("NFC", word)

    def choice(self, sides: Sequence[tuple[_Symbols, float | None]]) -> _Symbols:
        symbol = self.new_auxiliary()
        self.define(symbol, sides)
        return (symbol,)

    def new_auxiliary(self) -> Symbol:
        self.auxiliaries += 1
        name = f"{self.lhs}<aux{self.auxiliaries}>"
        return self.new_auxiliary() if name in self.defined else Symbol(name, terminal=False)

    def define(self, symbol: Symbol, sides: Sequence[tuple[_Symbols, float | None]]) -> None:
        self.auxiliary_rules += [_Written(self.line, symbol.name, *side) for side in sides]
        if len(self.auxiliary_rules) > MAX_RULES:
            raise self.error(f"the operators make more than {MAX_RULES:,} rules")

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.style.at(self.line)}: {cause}")

    def warn(self, doubt: str) -> None:
        self.style.warn(self.line, doubt)


def _is_features(token: _Token) -> bool:
    """As the brackets of NP[+WH] are."""
    return token.text[0] == "[" and token.kind != "weight" and not token.spaced


def _counts(operator: str) -> tuple[int, int | None]:
    """The least and the most copies that a postfix operator allows."""
    if operator in "?*+":
        return {"?": (0, 1), "*": (0, None), "+": (1, None)}[operator]
    least, comma, most = (part.strip()[:9] for part in operator[1:-1].partition(","))
    if not comma:
        return int(least), int(least)
    return int(least or 0), int(most) if most else None


def _unescaped(escape: re.Match[str]) -> str:
    """The character that an escape stands for. One that is not known keeps its backslash."""
    code = escape[0][1:]
    if len(code) > 1:
        return chr(int(code[1:], 16))
    return code if code in "\\\"'[]/" else _CONTROLS.get(code, escape[0])


def _weight(text: str, where: str) -> float:
    weight = float(text.replace(",", ".")) if re.fullmatch(_NUMBER, text) else math.nan
    if not 0 <= weight < 1e300:
        raise InputError(f"{where}: a weight is a number, 0 or more, not {text}")
    return weight


def _with_weights(written: list[_Written], source: str) -> list[PlainRule]:
    """A symbol's rules all have weights, or else each gets the weight 1."""
    weighted: dict[str, bool] = {}
    sums: dict[str, float] = defaultdict(float)
    rules = []
    for line, lhs, rhs, weight in written:
        if weighted.setdefault(lhs, weight is not None) != (weight is not None):
            raise InputError(f"{source}:{line}: give a weight to all of {lhs}'s rules, or to none")
        rules.append(PlainRule(lhs, rhs, 1.0 if weight is None else weight))
        sums[lhs] += rules[-1].weight
    far = [lhs for lhs, total in sums.items() if weighted[lhs] and total and abs(total - 1) > 0.05]
    if far:
        _log.warning(f"{source}: normalised the weights of {listed(far)}, which did not sum to 1")
    return rules


def _start_first(rules: list[PlainRule], start: str | None, source: str) -> list[PlainRule]:
    if start is not None and all(rule.lhs != start for rule in rules):
        raise InputError(f"{source}: the start symbol {start} has no rule")
    return sorted(rules, key=lambda rule: rule.lhs != start)


# 5. The guard. Syntax that the steps above do not know ends up as bare terminals, so each of those
# is looked at: what cannot be a word is refused, and what may be one gets a warning.

_NEVER_A_WORD = re.compile(
    r"""^GE_[A-Z_]+:         # PonyGE's macros
      | ^\[.*(?:\w-\w|\w=)   # a class, or features
    """,
    re.VERBOSE,
)
_LOOKS_LIKE_SYNTAX = re.compile(
    rf"""[{_QUOTES}`«»]                                  # a quote
       | .; | ;. | // | /\* | \*/ | \(\* | \*\) | ^--    # a comment mark
       | [^\W\d].*\d\.\d | \d%$                          # a weight
       | [\w)\]}}][*+?]$ | ^[(\[{{]\w+[)\]}}]?$          # an operator
       | [^\W\d],$                                       # a separator
       | [∣│｜¦]                                         # a bar, copied from a PDF
       | ^\w(?:-|\.\.)\w$ | ^(?:\.\.\.?|…)$              # a range
       | ^(?:empty|\\?lambda|nil|null|∅|∈)$              # the empty string
    """,
    re.VERBOSE,
)


class _Habits(NamedTuple):
    """How the rest of a file is written, which decides what an odd word is likely to be."""

    quotes: bool  # some terminal is quoted
    spaces: bool  # some alternative has two symbols
    letters: bool  # some alternative has two characters at most, as `S -> Sab | c` has
    lower_case: bool  # some terminal is in small letters, so one in capitals may lack its rule


def _check_bare_terminals(alternatives: list[_Alternative], style: _Style) -> None:
    tokens = [token for alternative in alternatives for token in alternative.tokens]
    texts = [" ".join(token.text for token in alternative.tokens) for alternative in alternatives]
    habits = _Habits(
        quotes=any(_is_quoted(t, style) or re.search('".+"', t.text) for t in tokens),
        spaces=any(len(alternative.tokens) > 1 for alternative in alternatives),
        letters=any(len(text) <= 2 or text in _EMPTY for text in texts),
        lower_case=any(_is_bare(token, style) and token.text.islower() for token in tokens),
    )
    doubtful: dict[str, int] = {}  # each word, and its first line
    for i, alternative in enumerate(alternatives):
        if texts[i] in ("..", "...", "…") and _stands_in_a_list(alternatives, i):
            raise InputError(
                f"{style.at(alternative.tokens[0].line)}: {texts[i]} stands for alternatives "
                "that are not there; list them, or quote it"
            )
        for token in alternative.tokens:
            if not _is_bare(token, style) or token.text in _EMPTY:
                continue
            fault = _fault(token, alternative, style, habits)
            if fault:
                raise InputError(f"{style.at(token.line)}: {token.text} {fault}")
            if _is_doubtful(token, alternative, style, habits):
                doubtful.setdefault(token.text, token.line)
    if doubtful:
        doubt = (
            "read as terminals, though they look like nonterminals or syntax: {}; "
            "quote every terminal to be sure"
        )
        style.warn(min(doubtful.values()), doubt, listed([*doubtful]))


def _stands_in_a_list(alternatives: list[_Alternative], i: int) -> bool:
    """Whether an alternative has words or digits on both sides, as in 1 | ... | 9."""
    neighbours = alternatives[max(i - 1, 0) : i] + alternatives[i + 1 : i + 2]
    return len(neighbours) == 2 and all(
        a.head is alternatives[i].head and any(re.search(r"\w", t.text) for t in a.tokens)
        for a in neighbours
    )


def _fault(token: _Token, rule: _Alternative, style: _Style, habits: _Habits) -> str:
    """Why a word is no terminal, if it is none."""
    word = token.text
    if _NEVER_A_WORD.search(word) or (habits.quotes and _ends_like_an_operator(token, rule)):
        return "looks like syntax; operators and classes are read only if every terminal is quoted"
    if re.fullmatch(r"\[.*\d.*\]", word):
        _weight(word, style.at(token.line))  # it was meant as one, and is refused
    rest = None if style.angles else _between_names(word, style.names)
    if rest is None or (_is_proper_noun(word) and not habits.letters):
        return ""
    # aSb, (E) and E+T are several symbols. NNS, S1 and So may be the words that they seem.
    plain = word.isalnum() and word[0].isalpha() and (word.isupper() or word.istitle())
    single_symbols = all(len(part) <= 1 or not re.search(r"\w", part) for part in rest)
    if not habits.spaces or (single_symbols and not plain):
        return (
            "holds a nonterminal's name; put spaces between symbols, "
            "or quote every terminal if you mean operators such as A? and A*"
        )
    return ""


def _is_doubtful(token: _Token, rule: _Alternative, style: _Style, habits: _Habits) -> bool:
    word = token.text
    if style.angles:  # the angle brackets may have been forgotten
        holds_a_name = f"<{word}>" in style.names and f"<{word}>" != rule.head.text
    elif _is_proper_noun(word) and habits.spaces:
        holds_a_name = False
    else:
        holds_a_name = _between_names(word, style.names) is not None
    if holds_a_name or _LOOKS_LIKE_SYNTAX.search(word):
        return True
    if len(rule.tokens) == 1:
        return False
    if habits.quotes or word == ";" or _ends_like_an_operator(token, rule):
        return True
    like_a_weight = re.search(r"\.\d|\d[,/]\d", word)
    like_an_option = style.angles and word in ("[", "{")
    on_a_later_line = token.line > rule.tokens[0].line and rule.tokens[-1].kind == "word"
    like_prose = style.angles and on_a_later_line and word.isalpha()  # a remark below the rule
    like_a_name = not style.angles and habits.lower_case and word.isupper() and word != "I"
    return bool(like_a_weight or like_an_option or like_prose or like_a_name)


def _is_proper_noun(word: str) -> bool:
    """Sam is not S am."""
    return word.isalpha() and word.istitle() and len(word) > 2


def _ends_like_an_operator(token: _Token, rule: _Alternative) -> bool:
    """As the last words of `<digit>+` and `x ("," x)*` do."""
    if token is not rule.tokens[-1] or len(rule.tokens) == 1:
        return False
    attached = token.text in ("*", "+", "?") and not token.spaced
    return attached or bool(re.search(r"""[)\]}"'][*+?]$""", token.text))


def _between_names(word: str, names: frozenset[str]) -> list[str] | None:
    """What is left of a word around the nonterminals in it, if it has any: aSb leaves a and b."""
    if (word.isalpha() and word.islower()) or re.fullmatch(_NUMBER, word):
        return None
    pieces = re.findall(r"[^\W\dA-Z_]+|\d+|.", word[:100])  # small letters and digits go in runs
    rest = [""]
    i = 0
    while i < len(pieces):
        ends = [j for j in range(i + 1, len(pieces) + 1) if "".join(pieces[i:j]) in names]
        if ends:
            rest.append("")
            i = ends[-1]
        else:
            rest[-1] += pieces[i]
            i += 1
    return rest if len(rest) > 1 else None


_OTHER_NOTATIONS = {
    "a feature grammar": r"\w\[[^\]\n]*\w *=|^\w+\[.*\] *->",
    "JSGF": r"^#JSGF|^public +<",
    "ANTLR": r"^(?:lexer |parser )?grammar +\w+ *;",
    "yacc": r"^%%|^%token",
    "nearley": r"\{%|^@builtin|\S:[*+?]",
    "a Prolog DCG": r"--> *(?:\[.*\]|.*\w, *\w.*)\.$",
    "Lark, yacc or ANTLR": r"^[ \t]*[?!]?[^\W\d]\w*(?:\.\d+)?\s*:(?![:=])(?: *\S|\n\s+\S)",
    "a PEG": r"^\w+ *(?:<-|←)|^\w+ *= *[_@$]?\{.* ~ ",
    "ABNF or a PEG": r"^[\w-]+ *=(?:/|.*(?: / |%[xdb]\d| \d*\*\d*[\w(]))",
    "a PonyGE grammar with macros": r"\bGE_[A-Z_]+:",
    "EBNF with a - b, 3 * a or ? special ?": r'^[\w -]+(?:::)?=(?: *\?|.*(?:\d \* |[\w"\])] - ))',
    "a grammar that is not context-free": r"^(?:[^\W\d]\w* +)+\w+ *(?:->|→)",
    "Python code": r"\bfromstring\(",
    "LaTeX": r"\\(?:to|rightarrow)\b",
    "a treebank in square brackets": r"\A\s*\[\.?\w+ *\[",
    "a treebank without a tag on each word": r"\A\s*\([^\W\d]",
}


def _name_the_notation(text: str) -> str:
    """For a file that has been refused, what else it seems to be."""
    code = re.sub(r"""".*?"|'.*?'|#(?!JSGF).*""", '""', text[:100_000])
    for name, signature in _OTHER_NOTATIONS.items():
        if re.search(signature, code, re.MULTILINE):
            return f" (the file looks like {name}, which cfglab does not read)"
    return ""


# The two notations that have no arrows.


def _read_columns(text: str, source: str) -> list[PlainRule]:
    """The rules of a .gr file. A # begins a comment, unless it begins a right-hand side."""
    rows = []
    for line, content in enumerate(text.split("\n"), 1):
        if re.match(r"\s*(?:$|[#%;]|//|/\*.*\*/\s*$)", content):
            continue
        match = re.fullmatch(r"(\S+)\s+(\S+)\s*(.*)", content.strip())
        if match is None:
            raise InputError(f"{source}:{line}: expected a weight, a symbol and what it gives")
        weight, lhs, rest = match.groups()
        columns = re.split(r"\s#", rest)[0].strip().split("\t")
        rows.append((line, weight, lhs, columns))

    # If spaces separate the symbols, a tab ends them. Otherwise tabs separate symbols too.
    if any(" " in columns[0].strip() for *_, columns in rows):
        odd = [line for line, *_, columns in rows if columns[1:] and not columns[-1].isdigit()]
        if odd:
            _log.warning(f"warning: {source}:{odd[0]}: a fourth column is not part of the rule")
        rows = [(line, weight, lhs, columns[:1]) for line, weight, lhs, columns in rows]

    defined = {lhs for _, _, lhs, _ in rows}
    sides = [" ".join(columns).split() for *_, columns in rows]
    empty = _EMPTY - defined - {word for side in sides if len(side) > 1 for word in side}
    written = []
    for (line, weight, lhs, _), side in zip(rows, sides, strict=True):
        words = [word for word in side if word not in ("ε", "ϵ")]
        if len(words) == 1 and words[0] in empty:
            _log.warning(f"warning: {source}:{line}: read {words.pop()} as the empty string")
        if re.search(r" (?://|/\*|\(\*|; [a-z]+ ) ?[a-z]{2}", " ".join(words)):
            _log.warning(f"warning: {source}:{line}: after a rule, only # begins a comment")
        rhs = tuple(Symbol(word, terminal=word not in defined) for word in words)
        written.append(_Written(line, lhs, rhs, _weight(weight, f"{source}:{line}")))
    start = _declared_start(text) or ("ROOT" if "ROOT" in defined else None)
    return _start_first(_with_weights(written, source), start, source)


def _read_json(text: str, source: str) -> list[PlainRule]:
    """Each level lists its symbols, whose `children` are places in the next level's list."""
    rules = []
    try:
        levels = json.loads(text)["all"]
        for upper, lower in itertools.pairwise(levels):
            terminal = lower is levels[-1]
            below = {i: Symbol(str(entry["id"]), terminal) for i, entry in enumerate(lower)}
            for entry in upper:
                for places in entry["children"]:
                    rhs = tuple(below[i] for i in places)
                    rules.append(PlainRule(str(entry["id"]), rhs, 1.0))
    except json.JSONDecodeError as error:
        raise InputError(f"{source}:{error.lineno}: this is not valid JSON") from None
    except (LookupError, TypeError, RecursionError):
        rules = []
    if not rules:
        raise InputError(f'{source}: expected "all": levels of symbols with "id" and "children"')
    return rules


# Files.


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
        text = file.read(_MAX_CHARACTERS + 1)
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{path}: a grammar file may hold {_MAX_CHARACTERS // 10**6} MB at most")
    if re.search("[\0-\x08\x0e-\x19]", text):
        raise InputError(f"{path}: this is a binary file, and not text")
    return text.rstrip("\x1a")  # the end-of-file mark of DOS


BETWEEN_TREES = re.compile(
    r"""(?: \s+
          | (?:\*x\*|[\#%;]).*               # the Penn Treebank's header, and comments
          | /~?\*[\s\S]*?\*~?/               # CorpusSearch's comments
          | </?\w[^<>\n]*>(?!\ *[^\s(])      # <S ID=1>
          | \w\S*\t(?=\(\w*\ ?\()            # a column that names the tree
        )*""",
    re.VERBOSE,
)


def is_treebank(text: str) -> bool:
    """Whether the text begins with a bracketed tree, which is for treebank.py to read."""
    beginning = text[skip(BETWEEN_TREES, text, 0) :]
    return bool(re.match(r"\(\s*(\w[^\s()]*\s*)?\(", beginning))
