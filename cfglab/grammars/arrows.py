"""cfglab's own notation: `symbol arrow alternatives`, as in NLTK, in textbooks and in BNF.

the text        S -> 'a' S? 0.7 | 'b' 0.3 ; a note
scanner.py      S:  'a'  S  ?  0.7  |  'b'  0.3
endings.py      'a' S ? with the weight 0.7, and 'b' with 0.3
this file       the terminals are quoted, so ? is an operator and S a name; guard.py has no work
operators.py    S -> 'a' S<aux1> | 'b'   and   S<aux1> -> S | ε
"""

import json
import re
from dataclasses import replace

from cfglab.grammars import characters, endings, guard, operators, scanner
from cfglab.grammars.rules import PlainRule, root_first, start_first
from cfglab.grammars.scanner import Style
from cfglab.grammars.syntax import EMPTY, Source, Statement, Token, choices


def read(source: Source) -> list[PlainRule]:
    style = scanner.style_of(source)
    statements = scanner.scan(source, style)
    style = replace(style, names=frozenset(statement.head.text for statement in statements))

    # "\"" and "\" are each right in some files. The wrong reading leaves a quote over.
    if "\\" in source.text and _has_stray_quote(statements, style):
        other_style = replace(style, escapes=not style.escapes)
        other_statements = scanner.scan(source, other_style)
        if not _has_stray_quote(other_statements, other_style):
            style, statements = other_style, other_statements
    alternatives = endings.alternatives(statements, style, source)

    # ( ) * + ? are operators where the terminals are quoted. Elsewhere they are terminals.
    if not _quotes_its_terminals(alternatives, style):
        style = replace(style, operators=False)
        alternatives = endings.alternatives(scanner.scan(source, style), style, source)
    if style.angles or not style.operators:
        guard.check(alternatives, style, source)

    empty = EMPTY - style.names  # a lone λ is the empty string, unless the file also has `λ x . e`
    if not style.operators:
        empty -= {token.text for a in alternatives if len(a.tokens) > 1 for token in a.tokens}
    for alternative in alternatives:
        _check_operators(alternative.tokens, style, source)
        alternative.head = _meaning(alternative.head, style, source)._replace(kind="name")
        alternative.tokens = _meanings(alternative.tokens, empty, style, source)
    spelling = characters.Spelling(escapes=True, code_points=True, dash=r"-|\.\.")
    rules = operators.expand(alternatives, source, spelling)
    if start := scanner.declared_start(source.text):
        return start_first(rules, start, source.name)
    return root_first(rules) if style.has_root and style.operators else rules


def _has_stray_quote(statements: list[Statement], style: Style) -> bool:
    tokens = (token for statement in statements for token in statement.tokens)
    return any(
        t.kind == "stray" or (style.is_bare(t) and re.search("['\"]", t.text)) for t in tokens
    )


def _quotes_its_terminals(alternatives: list[Statement], style: Style) -> bool:
    """Whether EBNF's operators can be told from the terminals."""
    tokens = [token for alternative in alternatives for token in alternative.tokens]
    bare = {token.text for token in tokens if style.is_bare(token)} - EMPTY
    if not any(style.is_quoted(token) for token in tokens):
        has_class = any(re.match(r"\[(\^|0\d|#x|.*\w-\w)", token.text) for token in tokens)
        has_model_token = style.has_root and any(re.fullmatch("<.+", word) for word in bare)
        return style.equals or has_model_token or (not bare and (has_class or style.has_root))
    if not style.angles:
        return True

    # BNF may mix quoted terminals with bare ones, as in `<e> ::= <e> + <e> | ( <e> ) | " "`.
    longer = [alternative.tokens for alternative in alternatives if len(alternative.tokens) > 1]
    in_sequences = [token for tokens in longer for token in tokens]
    if any(token.kind == "word" and token.text in bare for token in in_sequences):
        return False
    if bare and not any(style.is_quoted(token) for token in in_sequences):
        return False
    outline = "|".join("".join(map(_outline, tokens)) for tokens in longer)  # such as n+(n)|q
    rest, count = _ARITHMETIC.subn("n", outline)
    return count == 0 or bool(re.search("[^nq|]", rest))


_ARITHMETIC = re.compile(  # where brackets and signs stand as the terminals of arithmetic do
    r"""  \(n+\)(?![*+?{])            # ( <e> ), which is not repeated
        | (?<=[n)])[*+](?=n)          # <e> + <e>
        | \(\|\) | \[\|\] | \{\|\}    # one alternative ends in a bracket, and the next closes it
    """,
    re.VERBOSE,
)


def _outline(token: Token) -> str:
    """An operator as itself, a nonterminal as n, and a terminal as q."""
    if token.kind in ("open", "close", "bar", "postfix"):
        return token.text[0]
    return "n" if token.kind == "angled" else "q"


def _check_operators(tokens: list[Token], style: Style, source: Source) -> None:
    """Refuse what would be read as an operator, but was likely meant as something else."""
    has_bars: list[bool] = []  # for each bracket that is open
    edge = Token("bar", "|", 0)
    for before, token, after in zip([edge, *tokens], tokens, [*tokens[1:], edge], strict=False):
        cause = ""
        if token.kind == "open":
            has_bars.append(False)
        elif token.kind == "bar" and has_bars:
            has_bars[-1] = True
        elif token.kind == "close" and has_bars and not has_bars.pop():
            if style.arrows and token.text == ")" and after.kind != "postfix":
                cause = "these ( ) group nothing; quote them, or write ( )? for an option"
        elif token.kind == "postfix" and before.kind not in ("open", "bar"):
            is_infix = (
                token.spaced and before.kind != "close" and after.kind not in ("bar", "close")
            )
            if before.text + token.text == "}+":
                cause = "{ }+ has two readings; write ( )+ or ( )*"
            elif before.kind == "comma" or (is_infix and not style.has_root):
                cause = f"{token.text} stands between two symbols; quote it if it is a terminal, "
                cause += "or write it directly after what it repeats"
        is_features = token.text[0] == "[" and token.kind != "weight" and not token.spaced
        if is_features and style.arrows and before.text in style.names:  # as in NP[sg]
            cause = f"did not expect {token.text} directly after {before.text}"
        if cause:
            raise source.unreadable(token.line, cause)


def _meanings(tokens: list[Token], empty: set[str], style: Style, source: Source) -> list[Token]:
    """The tokens of an alternative, in the kinds that operators.py knows."""
    if len(tokens) == 1 and tokens[0].kind == "postfix" and style.angles:
        return [tokens[0]._replace(kind="terminal")]  # <mark> ::= "!" | ?
    *in_brackets, outside = choices(tokens)
    lone = {id(s[0]) for sides in [*in_brackets, outside] for s in sides if len(s) == 1}
    weights = {id(s[-1]) for c in in_brackets if not endings.end_in_classes(c) for s in c if s}
    meanings = []
    for token in tokens:
        if token.text in empty and id(token) in lone:
            if not style.operators and token.text not in "εϵ":
                source.warn(token.line, f"read {token.text} as the empty string")
            continue
        may_be_a_class = token.kind == "weight" and style.ebnf and id(token) not in weights
        if may_be_a_class and not re.search("[./%]", token.text):
            token = token._replace(kind="class")
        meanings.append(_meaning(token, style, source))
    return meanings


def _meaning(token: Token, style: Style, source: Source) -> Token:
    kind, text, line, _ = token
    inside = text[1:-1]
    if kind == "word" and text not in style.names:
        if text in ("ε", "ϵ"):
            return Token("terminal", "", line)
        if style.angles or not style.operators:
            return Token("terminal", text, line)
        if not re.search(r"\w", text):
            return Token("exception" if text == "-" and style.ebnf else "stray", text, line)
    if kind in ("word", "angled"):
        is_angled = re.fullmatch(r"<[^<>|]+>", text) and not style.arrows
        return Token("name", inside if is_angled else text, line)
    if kind == "spelt":
        try:
            name = json.loads(text[1:]).encode().decode()
        except ValueError:
            raise source.unreadable(line, f"did not expect {text} here") from None
        return Token("terminal" if text[0] == "T" else "name", name, line)
    if kind == "quoted":
        word = characters.unescape(inside) if "\\" in inside else inside
        is_latex = style.arrows and re.search(r"\\[a-z]{2}", inside)
        if word != inside and not style.escapes and not is_latex:
            source.warn(line, r'a backslash in quotes is read as it stands; T"\n" is a newline')
        return Token("terminal", word if style.escapes else inside, line)
    if kind == "class" and not re.search(r"^\^.|.(?:-|\.\.).", inside) and not style.has_root:
        if style.arrows and re.search(r"\d", text):
            source.weight(line, text)  # it was meant as one, and is refused
        is_word = re.fullmatch(r"[^\W\d][\w ]{2,}", inside) and [*inside] != sorted(inside)
        if is_word and style.equals and inside.islower():  # an optional part that is misspelt
            return Token("name", inside, line)
        if len(inside) == 1 or "|" in inside or is_word:
            source.warn(line, "read {} as a class of characters, and not as an optional part", text)
    return token
