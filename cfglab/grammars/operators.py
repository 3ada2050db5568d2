"""Statements to plain rules, in whichever notation. Each operator becomes an auxiliary symbol X:

(a | b)   X -> a | b          a?  [a]   X -> a | ε          a+   X -> X a | a
[a-c]     X -> a | b | c      a*  {a}   X -> X a | ε
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from cfglab.grammars import characters
from cfglab.grammars.rules import MAX_RULES, PlainRule, Symbol, listed
from cfglab.grammars.syntax import MAX_NESTING, Source, Statement, Token

_MAX_REPEATS = 10_000  # the n of x{m,n}
_CLOSER = {"(": ")", "[": "]", "{": "}"}
_NOT_READ = {  # kinds of token that the standards have
    "exception": "exceptions, a - b, are not read; list what is left, or quote - if it is a word",
    "special": "a special sequence, ? ... ?, has no meaning of its own; write rules for it",
    "link": "a link is not followed; write rules for it",
    "model_token": "<...> is one of a model's tokens, which is not read; quote its text",
}
_Symbols = tuple[Symbol, ...]


@dataclass
class _Side:
    """A right-hand side, in the pieces that a postfix operator may repeat."""

    operands: list[_Symbols] = field(default_factory=list)
    weight: float | None = None

    @property
    def symbols(self) -> _Symbols:
        return tuple(symbol for operand in self.operands for symbol in operand)


def expand(
    statements: list[Statement], source: Source, spelling: characters.Spelling | None = None
) -> list[PlainRule]:
    """The statements' rules, then the auxiliary ones. A symbol is a `name` or a `terminal`."""
    expander = _Expander(source, spelling, {statement.head.text for statement in statements})
    written = []
    for statement in statements:
        expander.lhs = statement.head.text
        for side in expander.sides(statement):
            written.append((statement.head.line, expander.lhs, side))

    weighted: dict[str, bool] = {}
    sums: dict[str, float] = defaultdict(float)
    rules = []
    for line, lhs, side in written + expander.auxiliary_rules:
        if weighted.setdefault(lhs, side.weight is not None) != (side.weight is not None):
            raise source.error(line, f"give a weight to all of {lhs}'s rules, or to none")
        rules.append(PlainRule(lhs, side.symbols, 1.0 if side.weight is None else side.weight))
        sums[lhs] += rules[-1].weight
    far = [lhs for lhs, total in sums.items() if weighted[lhs] and total and abs(total - 1) > 0.05]
    if far:
        notice = f"{source.name}: normalised the weights of {listed(far)}, which did not sum to 1"
        source.warnings["weights"] = notice
    return rules


@dataclass
class _Expander:
    source: Source
    spelling: characters.Spelling | None  # None in a notation without classes
    defined: set[str]
    lhs: str = ""  # of the statement that is being read
    line: int = 0
    auxiliaries: int = 0
    auxiliary_rules: list[tuple[int, str, _Side]] = field(default_factory=list)
    classes: dict[str, _Symbols] = field(default_factory=dict)  # one symbol, however often used

    def sides(self, statement: Statement) -> list[_Side]:
        brackets: list[Token] = []  # those that are open
        choices = [[_Side()]]  # the alternatives so far: outside the brackets, and in each
        weight = Token("weight", f"[{statement.weight}]", statement.head.line)
        for token in statement.tokens + ([weight] if statement.weight else []):
            self.line = token.line
            side = choices[-1][-1]
            if token.kind == "bar":
                choices[-1].append(_Side())
            elif token.kind == "close" and brackets:
                if token.text != _CLOSER[brackets[-1].text]:
                    break
                group = self.group(brackets.pop().text, choices.pop())
                choices[-1][-1].operands.append(group)
            elif side.weight is not None:
                raise self.source.unreadable(
                    self.line, f"did not expect {token.text} after a weight"
                )
            elif token.kind == "weight":
                side.weight = self.source.weight(self.line, token.text[1:-1].strip())
            elif token.kind == "open":
                brackets.append(token)
                choices.append([_Side()])
                if len(brackets) > MAX_NESTING:
                    raise self.source.error(self.line, "its brackets are nested too deeply")
            elif token.kind == "postfix" and side.operands:
                side.operands[-1] = self.repeat(side.operands[-1], *_counts(token.text))
            elif token.kind != "comma":
                side.operands.append(self.operand(token))
        if brackets:
            cause = f"{brackets[-1].text} is never closed; quote it if it is a terminal"
            raise self.source.unreadable(brackets[-1].line, cause)
        return choices[0]

    def operand(self, token: Token) -> _Symbols:
        kind, text = token.kind, token.text
        if kind == "terminal":
            return (Symbol(text, terminal=True),) if text else ()
        if kind == "name":
            if text not in self.defined:
                is_a_name = re.fullmatch(r"[^\W\d][\w -]*", text)  # or the syntax of some notation
                refusal = self.source.error if is_a_name else self.source.unreadable
                raise refusal(
                    self.line, f"{text} is used but has no rule; quote it if it is a word"
                )
            return (Symbol(text, terminal=False),)
        if kind in ("class", "range", "code", "any") and self.spelling:
            if text not in self.classes:
                members = characters.members(token, self.spelling, self.source)
                sides = [_Side([(Symbol(member, terminal=True),)]) for member in members]
                self.classes[text] = self.define(self.new_auxiliary(), sides)
            return self.classes[text]
        unexpected = f"did not expect {text} here; quote it if it is a terminal"
        raise self.source.unreadable(self.line, _NOT_READ.get(kind, unexpected))

    def group(self, bracket: str, sides: list[_Side]) -> _Symbols:
        operand = sides[0].symbols if len(sides) == 1 else self.define(self.new_auxiliary(), sides)
        if bracket == "(":
            return operand
        return self.repeat(operand, 0, 1 if bracket == "[" else None)

    def repeat(self, operand: _Symbols, least: int, most: int | None) -> _Symbols:
        """From `least` to `most` copies. Without a `most`, each further copy has the chance 1/2."""
        if max(least, most or 0) > _MAX_REPEATS or (most is not None and most < least):
            raise self.source.error(self.line, f"a count {{m,n}} needs m <= n <= {_MAX_REPEATS:,}")
        if len(operand) > 1 and max(least, most or 0) > 1:
            operand = self.define(self.new_auxiliary(), [_Side([operand])])
        if most is None:
            loop = self.new_auxiliary()
            self.define(loop, [_Side([loop, operand]), _Side([operand] if least else [])])
            return operand * (least - 1) + loop
        optional: _Symbols = ()  # up to `room` copies, with each number of them as likely
        for room in range(1, most - least + 1):
            sides = [_Side([operand, optional], room / (room + 1)), _Side([], 1 / (room + 1))]
            optional = self.define(self.new_auxiliary(), sides)
        return operand * least + optional

    def new_auxiliary(self) -> _Symbols:
        while True:
            self.auxiliaries += 1
            name = f"{self.lhs}<aux{self.auxiliaries}>"
            if name not in self.defined:
                return (Symbol(name, terminal=False),)

    def define(self, auxiliary: _Symbols, sides: list[_Side]) -> _Symbols:
        self.auxiliary_rules += [(self.line, auxiliary[0].name, side) for side in sides]
        if len(self.auxiliary_rules) > MAX_RULES:
            raise self.source.error(self.line, f"the operators make more than {MAX_RULES:,} rules")
        return auxiliary


def _counts(operator: str) -> tuple[int, int | None]:
    """The least and the most copies that a postfix operator allows."""
    if operator in "?*+":
        return {"?": (0, 1), "*": (0, None), "+": (1, None)}[operator]
    least, comma, most = (part.strip()[:9] for part in operator[1:-1].partition(","))
    if not comma:
        return int(least), int(least)
    return int(least or 0), int(most) if most else None
