"""Text in cfglab's own notation to statements, without its comments.

People write it by hand, in many styles. The first rule shows the style of the whole file.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from tqdm import tqdm

from cfglab.grammars import syntax
from cfglab.grammars.rules import listed
from cfglab.grammars.syntax import NUMBER, Source, Statement, Token

QUOTES = "'\"‘’“”„"
RULE_NUMBER = r"(?:\d+[.)]|\(\d+\)|\[\d+\])"
_ARROW = r"(?:\|?--?>|[–—−]>|[→↦⟶]|::=)"
_BLANK = r"[^\S\n]"  # white space within a line
_ANGLED = r"<[^<>|\n]+>"
_BARE = rf"\S(?:(?!{_ARROW})[^\s|\[\#])*"
_SPELT_OUT = r'[TN]"(?:[^"\\\n]|\\.)+"'  # a JSON string after T or N; see writing.py
_BLOCK_COMMENT = r"/\*[\s\S]*?\*/ | \(\*[\s\S]*?\*\)"
_NLTK_HEADER = r"Grammar\ with\ \d+\ productions\ \(start\ state\ =\ (.+)\)"
_MARK = r"(?:;|//|%|--(?![\w<>(]))"  # each may begin a comment, or else be a terminal
_SURE_MARK = r"(?:#|/\*|\(\*)"  # each always begins one


def _head(name: str, arrow: str) -> re.Pattern[str]:
    """How a rule begins. Of any numbers before its name, the first is a weight."""
    numbers = rf"(?:(?P<weight>{NUMBER}|{RULE_NUMBER}){_BLANK}+(?:{NUMBER}{_BLANK}+)*)?"
    name = rf"(?P<name>(?P<spelt>{_SPELT_OUT})|(?P<angled>{_ANGLED})|{name})"
    return re.compile(rf"{_BLANK}*{numbers}{name}\s*(?P<arrow>{arrow})")


ARROW_HEAD = _head(rf"(?![|#{QUOTES}]){_BARE}", _ARROW)  # NP -> and PRP$ ->
_BNF_HEAD = _head(rf"(?![#<{{{QUOTES}])[^\s|\"(\[]+?", _ARROW)  # <list> ::= and root ::=
_EQUALS_HEAD = _head(r"\w(?:[\w -]*?[\w-])??", r":?:=|==?>|⇒|=")  # signed number =


@dataclass(frozen=True)
class Style:
    head: re.Pattern[str]  # one of the three above
    gap: re.Pattern[str]  # what may stand between two rules
    names: frozenset[str]  # the left-hand sides, as they are written
    angles: bool  # nonterminals stand in angle brackets
    equals: bool  # rules are written `name = ...`
    escapes: bool  # in quotes, a backslash begins an escape
    operators: bool = True  # ( ) [ ] { } * + ? are EBNF's operators, and not terminals

    @property
    def arrows(self) -> bool:
        return self.head is ARROW_HEAD

    @property
    def ebnf(self) -> bool:
        """Whether the file has more of EBNF than its operators: free line breaks, #x20, [01]."""
        return self.operators and not self.arrows

    @property
    def has_root(self) -> bool:
        return self.head is _BNF_HEAD and "root" in self.names

    def is_bare(self, token: Token) -> bool:
        """Whether the token is a word that has no rule, and so can only be a terminal."""
        return token.kind == "word" and token.text not in self.names

    def is_quoted(self, token: Token) -> bool:
        """Whether the token is a quoted terminal. In BNF, even a file that quotes none has ""."""
        if token.kind == "quoted":
            return len(token.text) > 2 or not self.angles
        return token.kind in ("range", "code") or (token.kind == "spelt" and token.text[0] == "T")


def style_of(source: Source) -> Style:
    text = source.text
    gap = gap_pattern(source)
    begin = skip(gap, text, 0)
    if first := ARROW_HEAD.match(text, begin):
        head = _BNF_HEAD if first["arrow"] == "::=" and _BNF_HEAD.match(text, begin) else ARROW_HEAD
    elif first := _EQUALS_HEAD.match(text, begin):
        head = _EQUALS_HEAD
    else:
        raise source.unreadable(source.line_at(begin), "expected a rule, such as S -> NP VP")
    names = frozenset(match["name"] for match in re.finditer(rf"(?m)(?:^|;){head.pattern}", text))
    angles = bool(re.fullmatch(_ANGLED, first["name"]))
    if head is ARROW_HEAD:  # NLTK reads no escapes, though it prints them
        escapes = bool(re.search(_NLTK_HEADER, text[:begin]))
    else:  # in BNF, "\times" is LaTeX and holds no tab
        escapes = not (angles and re.search(r'"\\[bfnrt][a-z]{2}', text))
    return Style(head, gap, names, angles, first["arrow"] == "=" and not angles, escapes)


def gap_pattern(source: Source) -> re.Pattern[str]:
    """What may stand between two rules: white space, comments, and what other programs print."""
    no_rule = "".join(rf"(?!{re.escape(n)}{_BLANK}*{_ARROW})" for n in _names_like_comments(source))
    return re.compile(
        rf"""(?: \s+
               | (?!{syntax.CODE_POINT}\b) \#.*
               | {no_rule} (?: {_MARK}.* | {_BLOCK_COMMENT} )
               | {_NLTK_HEADER}
               | (?<=\n){_BLANK}*\{{['"]\w+['"]:.*\}}\s*\Z  # the authors' printout ends with a dict
             )*""",
        re.VERBOSE,
    )


def _names_like_comments(source: Source) -> list[str]:
    """`//x -> a` is commented out, unless a rule uses //x, or it is the start and x is no name."""
    marked = re.findall(rf"(?m)^{_BLANK}*(({_MARK}|/\*)\S*?){_BLANK}*{_ARROW}", source.text)
    if not marked:
        return []
    rules = re.findall(rf"(?m)^{_BLANK}*(\S.*?){_BLANK}*{_ARROW}(.*)", source.text)
    used = {word for _, rest in rules for word in rest.split()}
    first, mark = marked[0]
    if rules[0][0] == first and all(head != first.removeprefix(mark) for head, _ in rules):
        used.add(first)
    names = sorted({name for name, _ in marked} & used)
    if names:
        doubt = "read {} as a nonterminal's name; to comment out a rule, put # before it"
        source.warn(source.line_at(source.text.index(names[0])), doubt, listed(names))
    return names


def skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    """The position after whatever the pattern matches there."""
    match = pattern.match(text, position)
    return match.end() if match else position


def declared_start(text: str) -> str | None:
    match = re.search(rf"(?m)^{_BLANK}*%{_BLANK}*start{_BLANK}+<?([^\s<>]+)", text)
    match = match or re.search(rf"(?m)^{_BLANK}*{_NLTK_HEADER}", text)
    return match[1] if match else None


def opens_an_option(brackets: str, names: frozenset[str], is_like_gbnf: bool) -> bool:
    """["-"], [<sign>], [ sign ] and [sign] are optional parts; [a-z] and ["'] are classes."""
    first_symbol = r""" "[^"\]\n]+" | '[^'\]\n]+' | "\]" | [“‘]\w | <\w[^<>\n]*> """
    if re.match(rf"[\[({{\s]+ (?:{first_symbol})", brackets, re.VERBOSE):
        return True
    name = re.match(r"[\[({\s]+([\w-]+)([\w -]*)", brackets)
    if name and (name[1] in names or (name[1] + name[2]).strip() in names):
        return len(name[1]) > 1 or not is_like_gbnf  # GBNF often has [e] for "e"
    return bool(re.match(r"\[ +[^\W\d]\w[^\]]* \]", brackets))


def _token_kinds(style: Style) -> dict[str, str]:
    if style.operators:
        word = rf"[;,] | \d+,\d+ | \S (?: (?!{_ARROW}|//|/\*) [^\s|<\#()\[\]{{}}*+?,;\"“] )*"
    else:
        word = r"[^\s|<;]+ | <[-=<>]+(?![^\s|]) | \S" if style.angles else _BARE
    operators = style.operators
    kinds = [  # the kind, whether this style has it, and its pattern
        ("newline", True, r"\n | \Z"),
        ("code", style.ebnf, rf"{syntax.CODE_POINT}\b"),
        ("comment", True, rf"\#.* | {_BLOCK_COMMENT}"),
        ("note", operators, rf"//.* | {syntax.CONSTRAINT}"),  # a comment beyond doubt
        ("mark", True, rf"(?!%\S|--\S) {_MARK}"),  # it begins a comment, or else a word
        ("arrow", True, _ARROW),
        ("bar", True, r"\|"),
        ("weight", True, syntax.WEIGHT),
        ("spelt", True, _SPELT_OUT),
        ("range", operators, r""" (?:'.'|".") (?: \ * (?:\.\.\.?|…) \ * | - ) (?:'.'|".") """),
        ("quoted", True, syntax.ESCAPED_STRING if style.escapes else syntax.RAW_STRING),
        ("stray", True, r""" ['"] """),
        ("angled", style.angles, _ANGLED),
        ("class", operators, r"\[ (?:[^\]\\\n]|\\.)+ \]"),
        ("any", operators and style.has_root, r"\."),
        ("postfix", operators, syntax.POSTFIX),
        ("open", operators, r"[(\[{]"),
        ("close", operators, r"[)\]}]"),
        ("comma", operators and style.head is _EQUALS_HEAD, ","),
        ("word", True, word),
    ]
    return {kind: pattern for kind, present, pattern in kinds if present}


def scan(source: Source, style: Style) -> list[Statement]:
    scanner = _Scanner(source, style)
    text = source.text
    statements: list[Statement] = []
    with tqdm(total=len(text), desc="reading rules", delay=2, leave=False, mininterval=1) as bar:
        while scanner.move_to(skip(style.gap, text, scanner.position)) < len(text):
            if match := style.head.match(text, scanner.position):
                kind = "spelt" if match["spelt"] else "angled" if match["angled"] else "word"
                head = Token(kind, match["name"], scanner.line)
                scanner.move_to(match.end())
                statements.append(Statement(head, scanner.rest_of_line(), match["weight"]))
            elif tokens := scanner.rest_of_line():  # the line may carry on the rule before it
                before = statements[-1].tokens
                is_open = before and before[-1].text.endswith(("|", "\\"))
                if not (is_open or style.angles or style.ebnf or tokens[0].kind == "bar"):
                    raise source.unreadable(tokens[0].line, "expected a rule, such as S -> NP VP")
                drop_ending(before, "\\")
                before += tokens
            bar.update(scanner.position - bar.n)
    return statements


def drop_ending(tokens: list[Token], ending: str) -> None:
    """Remove a closing mark, which stands alone or at the end of a word."""
    if tokens and tokens[-1].text.endswith(ending):
        last = tokens.pop()
        if last.text != ending:
            tokens.append(last._replace(text=last.text.removesuffix(ending)))


class _Scanner:
    """A position in a text, which moves on as tokens are taken."""

    def __init__(self, source: Source, style: Style) -> None:
        self.source = source
        self.text = source.text
        self.style = style
        self.position = 0
        self.line = 1
        kinds = _token_kinds(style)
        self.token = re.compile(f"{_BLANK}*(?:{syntax.token_pattern(kinds)})", re.VERBOSE)
        self.word = re.compile(kinds["word"], re.VERBOSE)
        # A left-hand side may hold what would otherwise end a word, as NP+VP and `odd digit` do.
        self.odd_names = {name for name in style.names if not re.fullmatch(r"\w[\w-]*", name)}
        self.longest_name = max(map(len, self.odd_names), default=0)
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

    def move_to(self, position: int) -> int:
        self.line += self.text.count("\n", self.position, position)
        self.position = position
        return position

    def rest_of_line(self) -> list[Token]:
        """The tokens up to the end of the line, or up to a ; that another rule follows."""
        tokens: list[Token] = []
        depth = 0
        while True:
            kind, start, end = self.peek()
            token = Token(kind, self.text[start:end], self.line, spaced=start > self.position)
            self.move_to(end)
            depth += (kind == "open") - (kind == "close")
            if depth > syntax.MAX_NESTING:  # now, since each [ costs a search for its ]
                raise self.source.error(self.line, "its brackets are nested too deeply")
            if kind == "comment":  # one that says nothing may have been meant as symbols
                if not self.style.operators and self.vocabulary.issuperset(_words(token.text)):
                    doubt = "read `{}` as a comment; if it holds terminals, quote every terminal"
                    self.source.warn(token.line, doubt, " ".join(token.text.split()))
            elif kind not in ("note", "newline"):
                tokens.append(token)
            if kind == "newline" or (kind == "word" and self.rule_follows(end)):
                return tokens

    def peek(self) -> tuple[str, int, int]:
        """The next token's kind, start and end."""
        match = self.token.match(self.text, self.position)
        assert match and match.lastgroup  # "word" takes any character
        kind = match.lastgroup
        start, end = match.span(kind)
        if self.odd_names and kind not in ("spelt", "angled"):  # NP+VP, or NP and + and VP?
            name = self.name.match(self.text, start, start + self.longest_name + len("|-->"))
            if name and name[0] in self.odd_names:
                return "word", start, name.end()
        brackets = self.text[start : end + 1]  # with one more character, for ["]"]
        if kind == "class" and opens_an_option(brackets, self.style.names, self.style.has_root):
            return "open", start, start + 1
        if kind == "mark":  # a comment, or a terminal?
            line_end = skip(re.compile(".*"), self.text, end)
            if not self.rule_follows(end) and self.is_comment(match[kind], self.text[end:line_end]):
                return "note", start, line_end
            return "word", start, skip(self.word, self.text, start)
        return kind, start, end

    def rule_follows(self, position: int) -> bool:
        """Whether a new rule begins on the same line, after a ; that ends at `position`."""
        return self.text[position - 1] == ";" and bool(self.style.head.match(self.text, position))

    def is_comment(self, mark: str, rest: str) -> bool:
        """Whether the `rest` of the line after a mark such as ; is prose, and not more symbols."""
        weight = rf"{NUMBER}(?: +\.)?\s*(?:$|\||{_SURE_MARK}|{_MARK})"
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
        like_a_symbol = "[a-zA-Z]{1,2}|end|else|done"
        new = [w for w in words if w not in self.vocabulary and not re.fullmatch(like_a_symbol, w)]
        if not new or (mark != "//" and len(new) + (words[-1] in new) <= len(known)):
            return False
        self.source.warn(self.line, "read `{}` as a comment", mark + rest)
        return True


def _words(text: str) -> list[str]:
    return re.findall(r"\b[^\W\d]\w*(?:-\w+)*", text)
