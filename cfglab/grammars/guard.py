"""Syntax that cfglab does not know would pass for bare terminals, so each of those is looked at.

What cannot be a word is refused, and what may be one gets a warning.
"""

import re

from cfglab.grammars.rules import listed
from cfglab.grammars.scanner import QUOTES, Style
from cfglab.grammars.syntax import EMPTY, NUMBER, Source, Statement, Token

_NEVER_A_WORD = re.compile(
    r"^GE_[A-Z_]+:|^\[(?:\^.|.*\w(?:-\w|=))"
)  # a macro, a class, or features
_LIKE_SYNTAX = re.compile(
    rf"""[{QUOTES}`«»]                                   # a quote
       | .; | ;. | // | /\* | \*/ | \(\* | \*\) | ^--    # a comment mark
       | [^\W\d].*\d\.\d | \d%$                          # a weight
       | [\w)\]}}][*+?]$ | ^[(\[{{]\w+[)\]}}]?$          # an operator
       | [^\W\d],$ | [∣│｜¦]                             # a separator, or a bar from a PDF
       | ^\w(?:-|\.\.)\w$ | ^(?:\.\.\.?|…)$              # a range
       | ^(?:empty|\\?lambda|nil|null|∅|∈)$              # the empty string
    """,
    re.VERBOSE,
)


def check(alternatives: list[Statement], style: Style, source: Source) -> None:
    # The habits of the whole file decide what an odd word is likely to be.
    tokens = [token for alternative in alternatives for token in alternative.tokens]
    texts = [" ".join(token.text for token in alternative.tokens) for alternative in alternatives]
    has_quotes = any(style.is_quoted(t) or re.search('".+"', t.text) for t in tokens)
    has_spaces = any(len(alternative.tokens) > 1 for alternative in alternatives)
    has_letters = any(len(text) <= 2 or text in EMPTY for text in texts)  # as in S -> Sab | c
    has_lower_case = any(style.is_bare(token) and token.text.islower() for token in tokens)

    doubtful: dict[str, int] = {}  # each word, and its first line
    for i, rule in enumerate(alternatives):
        for token in rule.tokens:
            word = token.text
            if not style.is_bare(token) or word in EMPTY:
                continue
            is_a_noun = word.isalpha() and word.istitle() and len(word) > 2  # Sam is not S am
            rest = None if style.angles else _between_names(word, style.names)
            if _NEVER_A_WORD.search(word) or (has_quotes and _ends_like_an_operator(token, rule)):
                fault = "looks like syntax, which is read only if every terminal is quoted"
            elif re.fullmatch(r"\[.*\d.*\]", word):
                fault = "is no weight; a weight is a number, 0 or more"
            elif texts[i] in ("..", "...", "…") and _stands_in_a_list(alternatives, i):
                fault = "stands for alternatives that are not there; list them, or quote it"
            elif (
                rest and (has_letters or not is_a_noun) and (not has_spaces or _is_run(word, rest))
            ):
                fault = "holds a nonterminal's name; put spaces between symbols, or quote terminals"
            else:
                holds_a_name = rest and not (is_a_noun and has_spaces)
                lacks_a_rule = (
                    has_lower_case and word.isupper() and word != "I" and not style.angles
                )
                is_odd = len(rule.tokens) > 1 and (has_quotes or lacks_a_rule)
                if holds_a_name or is_odd or _looks_like_syntax(token, rule, style):
                    doubtful.setdefault(word, token.line)
                continue
            raise source.unreadable(token.line, f"{word} {fault}")
    if doubtful:
        doubt = "read as terminals, though they look like nonterminals or syntax: {}; "
        doubt += "quote every terminal to be sure"
        source.warn(min(doubtful.values()), doubt, listed([*doubtful]))


def _is_run(word: str, rest: list[str]) -> bool:
    """aSb, (E) and E+T are several symbols. NNS, S1 and So may be the words that they seem."""
    is_plain = word.isalnum() and word[0].isalpha() and (word.isupper() or word.istitle())
    return not is_plain and all(len(part) <= 1 or not re.search(r"\w", part) for part in rest)


def _stands_in_a_list(alternatives: list[Statement], i: int) -> bool:
    """Whether an alternative has words or digits on both sides, as in 1 | ... | 9."""
    own = [a for a in alternatives[max(i - 1, 0) : i + 2] if a.head is alternatives[i].head]
    return sum(any(re.search(r"\w", token.text) for token in a.tokens) for a in own) == 2


def _looks_like_syntax(token: Token, rule: Statement, style: Style) -> bool:
    word = token.text
    lacks_its_angles = f"<{word}>" in style.names and f"<{word}>" != rule.head.text
    if lacks_its_angles or _LIKE_SYNTAX.search(word) or _ends_like_an_operator(token, rule):
        return True
    is_a_remark = word.isalpha() and token.line > rule.tokens[0].line  # prose below the rule
    is_odd_in_bnf = word in ("[", "{") or (is_a_remark and rule.tokens[-1].kind == "word")
    is_like_a_weight = re.search(r"^;$|\.\d|\d[,/]\d", word) is not None
    return len(rule.tokens) > 1 and (is_like_a_weight or (style.angles and is_odd_in_bnf))


def _ends_like_an_operator(token: Token, rule: Statement) -> bool:
    """As the last words of `<digit>+` and `x ("," x)*` do."""
    is_attached = token.text in ("*", "+", "?") and not token.spaced
    is_last = token is rule.tokens[-1] and len(rule.tokens) > 1
    return is_last and (is_attached or bool(re.search(r"""[)\]}"'][*+?]$""", token.text)))


def _between_names(word: str, names: frozenset[str]) -> list[str] | None:
    """What is left of a word around the nonterminals in it, if it has any: aSb leaves a and b."""
    if (word.isalpha() and word.islower()) or re.fullmatch(NUMBER, word):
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
