"""What a grammar is, and how to sample its strings with their hidden structure (section 2.1).

A grammar is a list of weighted rules. To sample a string, begin with the start symbol, and replace
every nonterminal by one of its right-hand sides, again and again, until only terminals are left.
In the paper, a symbol's rules are equally likely and have length 2 or 3. Here they need not be.

The paper's grammars are layered: every rule leads from one level to the next, from the root on
level 1 to the terminals on level L. So each token has one ancestor on every level. With the rules
S -> A B A, A -> x y and B -> y x x:

    level 1    S--------------------
    level 2    A---  B------  A-----
    level 3    x  y  y  x  x  x  y       the string

    ancestors  A  A  B  B  B  A  A       s_2(i): the symbol above token i on level 2
    indices    0  0  1  1  1  2  2       p_2(i) - 1: which of that level's symbols it is
    boundaries 0  1  0  0  1  0  1       b_2(i): token i is the last under that symbol

    python grammar.py --data cfg3f
    python grammar.py --data english --samples 5
    python grammar.py --sizes 1 3 3 3 3 --degrees 2 3 > mine.cfg
    python grammar.py --data cfg3f --samples 1000 --labels labels.npz
    python grammar.py --data cfg3f --nanogpt nanoGPT/data/cfg3f
"""

import graphlib
import hashlib
import itertools
import json
import logging
import math
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cfglab.grammars import notation
from cfglab.grammars.notation import InputError, PlainRule, Symbol

_log = logging.getLogger("cfglab")


class Rule(NamedTuple):
    """lhs -> rhs, with its probability among the rules of lhs. Symbols are numbers."""

    lhs: int
    rhs: tuple[int, ...]
    prob: float


@dataclass(frozen=True)
class Derivation:
    """A string and its labels. Row l - 1 of each (levels, length) array is the paper's level l."""

    tokens: np.ndarray
    ancestors: np.ndarray  # s_l(i): the symbol above token i, as an index into Grammar.symbols
    indices: np.ndarray  # p_l(i): that ancestor's place in its level, counted from 0
    boundaries: np.ndarray  # b_l(i): token i is the last one under that ancestor


# The sampler in plain form. Grammar.sample and Grammar.sample_derivations give the same results
# from the same seed, but work on whole arrays. A Grammar, defined below, numbers its terminals
# first and its start symbol next. So a symbol is a terminal if it is less than g.start.


def plain_sample(g: "Grammar", n: int, rng: np.random.Generator) -> list[list[int]]:
    """n strings, by steps 1 to 3 of section 2.1. The grammar's mean length must be finite."""
    strings = [[g.start] for _ in range(n)]
    while any(_has_nonterminal(g, string) for string in strings):
        for i in range(n):
            strings[i], _ = _rewrite(g, strings[i], rng)
    return strings


def _has_nonterminal(g: "Grammar", symbols: list[int]) -> bool:
    return any(symbol >= g.start for symbol in symbols)


def _rewrite(
    g: "Grammar", symbols: list[int], rng: np.random.Generator
) -> tuple[list[int], list[int]]:
    """Replace each nonterminal by one of its right-hand sides, which gives the next level.

    Returns the new symbols, and for each of them the place of its parent in `symbols`.
    """
    children: list[int] = []
    parents: list[int] = []
    for place, symbol in enumerate(symbols):
        is_terminal = symbol < g.start
        rhs = (symbol,) if is_terminal else _draw(g.rules_of[symbol], rng).rhs
        children += rhs
        parents += [place] * len(rhs)
    return children, parents


def _draw(rules: list[Rule], rng: np.random.Generator) -> Rule:
    """One of a symbol's rules. Each owns a part of [0, 1) that is as long as its probability."""
    point = rng.random()
    for rule in rules:
        point -= rule.prob
        if point < 0:
            return rule
    return rules[-1]  # rounding has left a gap at the end


def plain_derivation(g: "Grammar", rng: np.random.Generator) -> Derivation:
    """One string of a layered grammar with its labels, by steps 4 and 5 and Definition 2.1."""
    depth = len(g.require_levels())  # the paper's L
    levels = [[g.start]]  # the sequence of symbols on each level
    parents = []  # the paper's par, for each level below the root
    while len(levels) < depth:
        children, their_parents = _rewrite(g, levels[-1], rng)
        levels.append(children)
        parents.append(np.array(their_parents))
    tokens = np.array(levels[-1])

    # p_L(i) = i, and p_l(i) is the parent of p_{l+1}(i).
    indices = [np.arange(len(tokens))]
    for parent_of in reversed(parents):
        on_level_below = indices[-1]
        indices.append(parent_of[on_level_below])
    indices.reverse()  # the root's level comes first

    # s_l(i) is the symbol at place p_l(i) of level l.
    ancestors = [np.array(level)[p] for level, p in zip(levels, indices, strict=True)]

    # b_l(i) holds where p_l(i) differs from p_l(i + 1), and at the last token.
    boundaries = [np.append(p[:-1] != p[1:], True) for p in indices]
    return Derivation(tokens, np.array(ancestors), np.array(indices), np.array(boundaries))


@dataclass(frozen=True)
class Grammar:
    """A weighted grammar. Symbols are numbered: the terminals, the start symbol, then the rest."""

    name: str
    terminals: tuple[str, ...]
    nonterminals: tuple[str, ...]
    rules: tuple[Rule, ...]  # sorted by lhs; each symbol's probabilities sum to 1
    cut: int = 0  # the paper's c: how many tokens of a string a model is given to complete

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        return self.terminals + self.nonterminals

    @property
    def start(self) -> int:
        """The start symbol. Every symbol with a lower number is a terminal."""
        return len(self.terminals)

    @cached_property
    def rules_of(self) -> list[list[Rule]]:
        """Each symbol's rules. A terminal has none."""
        return _by_lhs(self.rules, len(self.symbols))

    def is_auxiliary(self, symbol: int) -> bool:
        """Whether notation.py made this symbol up, to write an operator such as * as rules."""
        return symbol > self.start and bool(notation._AUXILIARY.search(self.symbols[symbol]))

    @cached_property
    def digest(self) -> str:
        """A short hash of the symbols and the rules. The name and the cut are not part of it."""
        # Probabilities that differ only by rounding agree in their first 12 digits.
        rules = [(lhs, rhs, f"{prob:.12g}") for lhs, rhs, prob in self.rules]
        content = json.dumps([self.terminals, self.nonterminals, rules], default=int)
        return hashlib.sha256(content.encode()).hexdigest()[:12]

    # A model's vocabulary is the terminals, then EOS, BOS and MASK. A model never sees a
    # nonterminal, so these three use the same numbers as the first nonterminals.

    @property
    def eos(self) -> int:
        return len(self.terminals)

    @property
    def bos(self) -> int:
        return len(self.terminals) + 1

    @property
    def mask(self) -> int:
        return len(self.terminals) + 2

    @property
    def vocab_size(self) -> int:
        return len(self.terminals) + 3

    # Sampling.

    def sample(self, n: int, rng: np.random.Generator) -> list[np.ndarray]:
        """n strings, as arrays of token ids. If the mean length is infinite, see `finite`."""
        return _fast_sample(self.finite, n, rng)

    def sample_derivations(self, n: int, rng: np.random.Generator) -> list[Derivation]:
        """The strings that sample() would give, with every level's labels."""
        self.require_levels()
        return _fast_derivations(self, n, rng)

    @cached_property
    def _rule_arrays(self) -> "_RuleArrays":
        return _as_arrays(self)

    # Levels.

    @cached_property
    def bottom_up(self) -> list[int] | None:
        """The nonterminals, each after all that it uses; None if the grammar is recursive."""
        uses = dict(enumerate(_uses(self.rules_of)))
        try:
            order = list(graphlib.TopologicalSorter(uses).static_order())
        except graphlib.CycleError:
            return None
        return [symbol for symbol in order if symbol >= self.start]

    @cached_property
    def levels(self) -> list[list[int]] | None:
        """The symbols of each level, from the root down; None if the grammar is not layered."""
        has_empty_rule = any(not rule.rhs for rule in self.rules)
        if self.bottom_up is None or has_empty_rule:
            return None
        levels = [[self.start]]
        while min(levels[-1]) >= self.start:  # until a level holds a terminal
            rules = [rule for symbol in levels[-1] for rule in self.rules_of[symbol]]
            levels.append(sorted({child for rule in rules for child in rule.rhs}))
        only_terminals = max(levels[-1]) < self.start
        return levels if only_terminals else None

    def require_levels(self) -> list[list[int]]:
        """`levels`, for a caller that cannot do without them."""
        if self.levels is None:
            why = "recursive" if self.bottom_up is None else "not layered"
            raise InputError(f"{self.name} is {why}, so its tokens have no ancestors by level")
        return self.levels

    # How large derivations are, and how to change that.

    @cached_property
    def mean_counts(self) -> np.ndarray:
        """How often each symbol occurs in a derivation, on average; inf if there is no bound."""
        return mean_counts(self.rules, self.start, len(self.symbols))

    @property
    def mean_length(self) -> float:
        return float(self.mean_counts[: self.start].sum())

    @property
    def derivation_entropy(self) -> float:
        """The entropy of the trees, in bits. The strings' is less if some have several trees."""
        bits = 0.0
        for lhs, _, prob in self.rules:
            if prob < 1:
                mean_uses = self.mean_counts[lhs] * prob
                bits -= mean_uses * math.log2(prob)
        return float(bits)

    def with_mean_length(self, length: float) -> "Grammar":
        """The same language, re-weighted to this mean length.

        Each string's probability is multiplied by z^len(string), and all are normalised again.
        A z below 1 favours short strings. branching.py finds the z.
        """
        from cfglab.grammars import branching

        rules = branching.with_mean_length(self.rules, self.start, len(self.symbols), length)
        g = self._with_rules(rules or self.rules)  # `rules` is None if no z could be used
        is_close = abs(g.mean_length / length - 1) < 0.01
        if not is_close:
            raise InputError(f"no weights give {self.name} a mean length of {length:g}")
        return replace(g, cut=min(self.cut, round(_CUT_SHARE * length)))

    @cached_property
    def finite(self) -> "Grammar":
        """This grammar, or a re-weighted one if its mean length is infinite. sample() uses it.

        Under S -> S S [0.6] | 'a' [0.4], for one, a third of all derivations never end.
        """
        if np.isfinite(self.mean_counts).all():
            return self
        from cfglab.grammars import branching

        for length in (20, 100, 500):  # a mean of 20 is out of reach if every string is longer
            with suppress(InputError):
                g = self.with_mean_length(length)
                _log.warning(f"{self.name}'s mean length is infinite; re-weighted it to {length}")
                return g

        # No such mean could be reached, as when every string is shorter than 20. Then it may be
        # enough to drop the derivations that never end.
        chance_to_end = branching.partition(self.rules, self.start, len(self.symbols), z=1.0)
        if chance_to_end is not None:
            g = self._with_rules(branching.tilted(self.rules, chance_to_end))
            if np.isfinite(g.mean_counts).all():
                return g
        raise InputError(f"{self.name}'s mean length is infinite; choose one with --mean_length")

    def _with_rules(self, rules: Sequence[Rule]) -> "Grammar":
        """This grammar with other rules. A nonterminal that is left without a rule is dropped."""
        terminals = list(range(self.start))
        nonterminals = sorted({rule.lhs for rule in rules})
        number = {old: new for new, old in enumerate(terminals + nonterminals)}
        renumbered = [
            Rule(number[lhs], tuple(number[child] for child in rhs), prob)
            for lhs, rhs, prob in rules
        ]
        names = [self.symbols[old] for old in nonterminals]
        return replace(self, nonterminals=tuple(names), rules=tuple(renumbered))

    # Text.

    def split(self, text: str) -> list[str]:
        """Tokens stand between spaces, which may be left out if every terminal is one character."""
        if not self._one_character_each:
            return text.split()
        special_tokens = self._spellings[self.eos :]  # such as <eos>
        tokens = []
        for word in text.split():
            if word in special_tokens:
                tokens.append(word)
            elif word.isascii() or all(character in self._ids for character in word):
                tokens += word  # a token for each character
            else:  # NFC joins a letter and its accent into one character
                tokens += unicodedata.normalize("NFC", word)
        return tokens

    def encode(self, text: str) -> np.ndarray:
        """Text to token ids, with -1 for a token that the grammar lacks."""
        if not isinstance(text, str):
            raise InputError("encode takes one text; join a list of tokens with spaces")
        ids = self._ids
        tokens = [
            ids[word] if word in ids else ids.get(unicodedata.normalize("NFC", word), -1)
            for word in self.split(text)
        ]
        return np.array(tokens, dtype=int)

    def decode(self, tokens: Sequence[int] | np.ndarray) -> str:
        """Token ids to text. The special tokens are <eos>, <bos> and <mask>, and -1 is <unk>."""
        words = []
        for element in tokens.tolist() if hasattr(tokens, "tolist") else tokens:
            token = element.item() if hasattr(element, "item") else element  # numpy's or torch's
            if not isinstance(token, int) or not -1 <= token < self.vocab_size:
                raise InputError(
                    f"{token!r} is not a token id of {self.name}: "
                    f"those are whole numbers from 0 to {self.vocab_size - 1}"
                )
            words.append(self._spellings[token])
        return " ".join(words)

    def to_text(self) -> str:
        """The rules, in the notation that load() reads."""
        named = [Symbol(name, terminal=a < self.start) for a, name in enumerate(self.symbols)]
        plain = [
            PlainRule(named[lhs].name, tuple(named[child] for child in rhs), prob)
            for lhs, rhs, prob in self.rules
        ]
        return notation.write(plain)

    @cached_property
    def _spellings(self) -> list[str]:
        """How each token id is written; no two alike. <unk> is last, so the id -1 finds it."""
        taken = set(self.terminals)
        spellings = []
        for token, word in enumerate([*self.terminals, "<eos>", "<bos>", "<mask>", "<unk>"]):
            spelling = re.sub(r"\s", _visible, word)
            is_made_up = spelling != word or token >= self.eos  # so it may clash with a terminal
            if is_made_up:
                while spelling in taken:  # the grammar has a word <unk> of its own, say
                    spelling = f"<{spelling}>"
                taken.add(spelling)
            spellings.append(spelling)
        return spellings

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Each terminal's id, by its spelling, and also with accents joined to their letters."""
        exact = {word: token for token, word in enumerate(self._spellings[: self.eos])}
        composed = {unicodedata.normalize("NFC", word): token for word, token in exact.items()}
        return composed | exact

    @cached_property
    def _one_character_each(self) -> bool:
        return all(len(word) == 1 for word in self._spellings[: self.eos])


def _visible(space: re.Match[str]) -> str:
    """A sign for a white-space character, which would otherwise be taken for a separator."""
    signs = {" ": "␣", "\t": "⇥", "\n": "↵", "\r": "␍", "\v": "␋", "\f": "␌"}
    return signs.get(space[0], f"\\u{ord(space[0]):04x}")


def _by_lhs(rules: Sequence[Rule], symbols: int) -> list[list[Rule]]:
    rules_of: list[list[Rule]] = [[] for _ in range(symbols)]
    for rule in rules:
        rules_of[rule.lhs].append(rule)
    return rules_of


def _uses(rules_of: list[list[Rule]]) -> list[list[int]]:
    """For each symbol, the symbols on the right-hand sides of its rules."""
    return [[child for rule in rules for child in rule.rhs] for rules in rules_of]


# Loading. notation.py reads the files.

_FOLDER = Path(notation.__file__).parent
# The built-in grammars, each with its `cut`. These are files in _FOLDER ...
_FILES = {
    "demo": 15,
    "demo3f": 15,
    "mini": 6,
    "mini3f": 6,
    "english": 4,
    "cfg3b": 50,
    "cfg3i": 50,
    "cfg3h": 50,
    "cfg3g": 50,
    "cfg3f": 50,
}
# ... and families.py draws these at random, from fixed seeds.
_DRAWN = {
    "cfg3e1": 50,
    "cfg3e2": 50,
    **{family + letter: 20 for family in ("cfg8", "cfg9", "cfg0") for letter in "abcde"},
}
BUILT_IN = (*_FILES, *_DRAWN)
_CUT_SHARE = 0.25  # any other grammar's cut is this share of its mean length, up to _LONGEST_CUT
_LONGEST_CUT = 50
_TREEBANK_CUT = 10


def load(source: str | Path, min_count: int | None = None) -> Grammar:
    """A grammar from a built-in name, or from the path of a grammar file or a treebank.

    A treebank's rules are dropped if they occur fewer than `min_count` times.
    """
    if isinstance(source, str) and source in _FILES:
        g = from_text(notation.read_text(_FOLDER / f"{source}.cfg"), source)
        return replace(g, cut=_FILES[source])
    if isinstance(source, str) and source in _DRAWN:
        from cfglab.grammars import families

        g = from_rules(families.draw(families.SHAPES[source]), source)
        return replace(g, cut=_DRAWN[source])

    path = Path(source)
    if not source or not path.exists():
        raise InputError(
            f"{source} is neither a file nor a built-in grammar ({', '.join(BUILT_IN)})"
        )
    text = "" if path.is_dir() else notation.read_text(path)
    if path.is_dir() or notation.is_treebank(text):
        from cfglab.grammars import treebank

        g = from_rules(treebank.read(path, min_count), str(path))
        return replace(g, name=path.absolute().stem, cut=_TREEBANK_CUT)
    return replace(from_text(text, str(path)), name=path.absolute().stem)


def from_text(text: str, name: str = "grammar") -> Grammar:
    """A grammar from the text of a grammar file."""
    return from_rules(notation.rules_of(text, name), name)


def from_rules(plain: list[PlainRule], name: str) -> Grammar:
    """Number the symbols, and normalise the weights. The first rule's symbol is the start."""
    weights = notation.tidied(plain, name)  # weights[lhs][rhs]
    used = {symbol for sides in weights.values() for rhs in sides for symbol in rhs}
    terminals = sorted((symbol.name for symbol in used if symbol.terminal), key=_natural)
    nonterminals = list(weights)
    symbols = [Symbol(word, terminal=True) for word in terminals]
    symbols += [Symbol(lhs, terminal=False) for lhs in nonterminals]
    number = {symbol: i for i, symbol in enumerate(symbols)}

    rules = []
    for lhs, sides in enumerate(weights.values(), start=len(terminals)):
        total = sum(sides.values())
        for rhs, weight in sides.items():
            prob = weight / total
            if prob > 0:
                rules.append(Rule(lhs, tuple(number[symbol] for symbol in rhs), prob))
    g = Grammar(name, tuple(terminals), tuple(nonterminals), tuple(rules))
    try:
        mean_length = g.mean_length
    except InputError as error:  # too many symbols are recursive through one another
        raise InputError(f"{name}: {error}") from None
    cut = min(_LONGEST_CUT, _CUT_SHARE * mean_length)
    return replace(g, cut=round(cut))


def _natural(word: str) -> tuple[str, str]:
    """A sort key under which 2 comes before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), word), word


# The fast sampler. It lays all n strings end to end, and rewrites all their nonterminals at once.

_MAX_MEAN_LENGTH = 20_000
_MAX_MEAN_NODES = 20 * _MAX_MEAN_LENGTH


class _RuleArrays(NamedTuple):
    """The rules, laid out so that one binary search draws a rule for any symbol.

    In _draw, a symbol's rules share the interval [0, 1). Here those of symbol a share [a, a + 1).
    If symbol 3 has two equally likely rules and symbol 4 has one, the thresholds are 3, 3.5 and 4.
    """

    thresholds: np.ndarray  # where each rule's part of the interval begins
    widths: np.ndarray  # the length of each right-hand side
    ends: np.ndarray  # where each right-hand side ends in `sides`
    sides: np.ndarray  # all right-hand sides, end to end


def _as_arrays(g: Grammar) -> _RuleArrays:
    thresholds = []
    sides = []
    for lhs, rules in enumerate(g.rules_of):
        before = 0.0
        for rule in rules:
            thresholds.append(lhs + before)
            sides.append(rule.rhs)
            before += rule.prob
    widths = np.array([len(rhs) for rhs in sides])
    joined = np.array(list(itertools.chain(*sides)), dtype=int)
    return _RuleArrays(np.array(thresholds), widths, widths.cumsum(), joined)


def _rounds(
    g: Grammar, n: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each round of rewriting: the nonterminals' children, and how many each of them has."""
    if g.mean_length > _MAX_MEAN_LENGTH or g.mean_counts.sum() > _MAX_MEAN_NODES:
        raise InputError(
            f"{g.name}'s derivations are too large to sample: the mean length is "
            f"{g.mean_length:.3g}, and the limit {_MAX_MEAN_LENGTH:,}; try --mean_length"
        )
    arrays = g._rule_arrays
    nonterminals = np.full(n, g.start)
    while len(nonterminals) > 0:
        points = nonterminals + rng.random(len(nonterminals))
        chosen = np.searchsorted(arrays.thresholds, points, side="right") - 1
        widths = arrays.widths[chosen]
        # Copy the chosen slices of `sides` with one array of indices. For the slices 5:7 and 0:3,
        #     arange     0  1  2  3  4
        #     shift      5  5 -2 -2 -2      a slice's end in `sides`, less its end in the copy
        #     their sum  5  6  0  1  2
        shift = (arrays.ends[chosen] - widths.cumsum()).repeat(widths)
        children = arrays.sides[np.arange(len(shift)) + shift]
        yield children, widths
        nonterminals = children[children >= g.start]


def _fast_sample(g: Grammar, n: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Terminals appear in any round, so each one's place in its string must be worked out."""
    rounds = list(_rounds(g, n, rng))

    # Upwards: how many tokens lie under each nonterminal, and before each child within its parent.
    #     child_lengths  1 3 1 1 2      of two parents, whose widths are 2 and 3
    #     child_edges    0 1 4 5 6 8
    #     parent_edges   0   4     8
    #     offsets        0 1 0 1 2
    # One round's parents are the nonterminal children of the round before, so `lengths` is handed
    # up from round to round, and ends as the lengths of the strings.
    lengths = np.zeros(0, dtype=int)  # the last round has no nonterminal children
    offsets = []
    for children, widths in reversed(rounds):
        child_lengths = np.ones(len(children), dtype=int)
        child_lengths[children >= g.start] = lengths
        child_edges = _edges(child_lengths)
        parent_edges = child_edges[_edges(widths)]
        offsets.append(child_edges[:-1] - parent_edges[:-1].repeat(widths))
        lengths = np.diff(parent_edges)

    # Downwards: a child's place is its parent's place plus its offset.
    edges = _edges(lengths)
    tokens = np.empty(edges[-1], dtype=int)
    places = edges[:-1]
    for (children, widths), offset in zip(rounds, reversed(offsets), strict=True):
        places = places.repeat(widths) + offset
        is_terminal = children < g.start
        tokens[places[is_terminal]] = children[is_terminal]
        places = places[~is_terminal]
    return [tokens[begin:end] for begin, end in itertools.pairwise(edges)]


def _edges(lengths: np.ndarray) -> np.ndarray:
    """Where pieces that are laid end to end begin and end: lengths 2 3 1 give 0 2 5 6."""
    return np.append(0, lengths.cumsum())


def _fast_derivations(g: Grammar, n: int, rng: np.random.Generator) -> list[Derivation]:
    """In a layered grammar, each round gives one whole level."""
    levels = [np.full(n, g.start)]
    indices = np.arange(n)[None]  # (levels, tokens), counted across all the strings
    for children, widths in _rounds(g, n, rng):
        levels.append(children)
        inherited = indices.repeat(widths, axis=1)  # a child has its parent's ancestors
        indices = np.vstack([inherited, np.arange(len(children))])
    ancestors = np.stack([level[p] for level, p in zip(levels, indices, strict=True)])
    # A boundary is where the index changes. The -1, which is no index, makes the last token one.
    boundaries = np.diff(indices, append=-1) != 0
    string_of_token = indices[0]  # each string has one root
    edges = np.searchsorted(string_of_token, np.arange(n + 1))
    return [
        Derivation(
            tokens=levels[-1][begin:end],
            ancestors=ancestors[:, begin:end],
            indices=indices[:, begin:end] - indices[:, [begin]],  # from 0 in each string
            boundaries=boundaries[:, begin:end],
        )
        for begin, end in itertools.pairwise(edges)
    ]


# The mean size of a derivation.


def mean_counts(rules: Sequence[Rule], terminals: int, symbols: int) -> np.ndarray:
    """How often each symbol occurs in a derivation, on average; inf if there is no bound.

    `terminals` and `symbols` say how many there are. The start symbol occurs once, and each b in
    a rule a -> ... b ... with probability p adds

        counts[b] += counts[a] * p

    So counts flow down from the start. Inside a group of symbols that are recursive through one
    another they also flow in circles, which gives a geometric series.
    """
    rules_of = _by_lhs(rules, symbols)
    counts = [0.0] * symbols
    start = terminals  # the start symbol is numbered right after them
    counts[start] = 1.0
    for group in reversed(_recursive_groups(rules_of, terminals)):
        place = {symbol: i for i, symbol in enumerate(group)}
        rules_of_group = [rule for symbol in group for rule in rules_of[symbol]]
        flows = [(a, b, p) for a, rhs, p in rules_of_group for b in rhs]  # from a to b
        # The entries of a matrix that takes the counts one step on: (row b, column a, p).
        within_group = [(place[b], place[a], p) for a, b, p in flows if b in place]
        if within_group:
            from_above = np.array([counts[a] for a in group])
            totals = _geometric_series(np.array(within_group), from_above)
            if totals is None:
                return np.full(symbols, np.inf)
            for symbol, total in zip(group, totals.tolist(), strict=True):
                counts[symbol] = total
        for a, b, p in flows:
            if b not in place:
                counts[b] += counts[a] * p
    return np.array(counts)


def _recursive_groups(rules_of: list[list[Rule]], terminals: int) -> list[list[int]]:
    """The nonterminals in groups whose members lead to one another, each after those that it uses.

    These are the strongly connected components, by Kosaraju's two depth-first searches.
    """
    uses = [[b for b in used if b >= terminals] for used in _uses(rules_of)]
    used_by = defaultdict(list)
    for a, used in enumerate(uses):
        for b in used:
            used_by[b].append(a)

    finished = []  # in the order in which the first search leaves them
    unvisited = set(range(terminals, len(uses)))
    stack = [(symbol, False) for symbol in sorted(unvisited)]
    while stack:
        symbol, leaving = stack.pop()
        if leaving:
            finished.append(symbol)
        elif symbol in unvisited:
            unvisited.remove(symbol)
            stack.append((symbol, True))
            stack += [(a, False) for a in used_by[symbol] if a in unvisited]

    groups = []
    ungrouped = set(finished)
    for first in reversed(finished):
        if first in ungrouped:
            ungrouped.remove(first)
            group = [first]
            for member in group:  # this also visits the members that it adds
                new = ungrouped.intersection(uses[member])
                ungrouped.difference_update(new)
                group += new
            groups.append(sorted(group))
    return groups


_SMALL_GROUP = 300  # up to this size, inverting a matrix is quicker than adding up its powers
_MAX_INVERTED = 2_000
_MAX_STEPS = 3_000
_UNBOUNDED = 1e9  # a series that multiplies a count by this much is taken to diverge


def _geometric_series(entries: np.ndarray, v: np.ndarray) -> np.ndarray | None:
    """v + M v + M² v + ..., or None if it diverges. Neither v nor M has a negative entry.

    Each row of `entries` is (i, j, x), and adds x to M[i, j].
    """
    size = len(v)
    rows, columns = entries[:, :2].T.astype(int)
    values = entries[:, 2]
    if size > _SMALL_GROUP:
        # Add up the terms one by one. Those of M might alternate and never settle, so use
        # H = (I + M) / 2, which averages each term with the next. The sum stays the same:
        #     (I + H + H² + ...) v / 2  =  (I - H)⁻¹ v / 2  =  (I - M)⁻¹ v
        term = v / 2
        total = term
        for _ in range(_MAX_STEPS):
            if term.sum() <= 1e-17 * total.sum():  # too small to change a float
                return total
            m_times_term = np.bincount(rows, weights=values * term[columns], minlength=size)
            following = (term + m_times_term) / 2
            never_shrinks = (following >= term).all()
            is_bounded = total.sum() < _UNBOUNDED**2 * v.sum()
            if never_shrinks or not is_bounded:
                return None
            # Once each term is a fixed multiple of the last, the rest has a closed form.
            ratio = following.sum() / term.sum()
            if abs(following - ratio * term).sum() < 1e-14 * term.sum():
                converges = ratio < 1 - 1 / _UNBOUNDED
                return total + following / (1 - ratio) if converges else None
            term = following
            total = total + term
        if size > _MAX_INVERTED:
            raise InputError(
                f"{size:,} symbols are recursive through one another, along cycles too long to "
                f"follow; the limit for such a group is {_MAX_INVERTED:,}"
            )

    # If I + M + M² + ... converges, it is the inverse of I - M, whose rows then sum to 1 or more.
    # If it diverges, some row of the inverse has a negative sum. So 0.5 tells the two apart.
    matrix = np.eye(size)
    np.subtract.at(matrix, (rows, columns), values)
    try:
        inverse = np.linalg.inv(matrix)
    except np.linalg.LinAlgError:
        return None
    largest_factor = inverse.diagonal().max()  # by which the cycles multiply a symbol's own count
    converges = inverse.sum(axis=1).min() > 0.5 and largest_factor < _UNBOUNDED
    return inverse @ v if converges else None


# Saving labelled strings.


def save_labels(g: Grammar, derivations: list[Derivation], path: str | Path) -> None:
    """Write an .npz file of arrays padded to the longest string; docs/grammars.md lists them."""
    with open(path, "wb") as file:
        np.savez_compressed(
            file,
            symbols=np.array(g.symbols),
            lengths=np.array([len(d.tokens) for d in derivations]),
            tokens=_padded([d.tokens for d in derivations], np.int32(-1)),
            ancestors=_padded([d.ancestors for d in derivations], np.int32(-1)),
            indices=_padded([d.indices for d in derivations], np.int32(-1)),
            boundaries=_padded([d.boundaries for d in derivations], np.False_),
        )


def _padded(arrays: list[np.ndarray], padding: np.generic) -> np.ndarray:
    """Stack arrays whose last axes differ in length. The result has the padding's type."""
    longest = max(array.shape[-1] for array in arrays)
    stacked = np.full((len(arrays), *arrays[0].shape[:-1], longest), padding)
    for target, array in zip(stacked, arrays, strict=True):
        target[..., : array.shape[-1]] = array
    return stacked


# The idea ends here. What follows is the command line.


@dataclass(frozen=True)
class GrammarConfig:
    data: str = field(
        default="cfg3f",
        metadata={"help": f"a grammar file, a treebank, or one of {', '.join(BUILT_IN)}"},
    )
    samples: int | None = field(
        default=None, metadata={"help": "print this many strings, and nothing else", "least": 1}
    )
    labels: str | None = field(
        default=None,
        metadata={"help": "write the samples, or else 1000, with their labels to this .npz file"},
    )
    seed: int = field(
        default=0, metadata={"help": "fixes the samples, and a random grammar", "least": 0}
    )
    mean_length: float | None = field(
        default=None, metadata={"help": "re-weight the grammar to this mean length", "least": 0.01}
    )
    min_count: int | None = field(
        default=None,
        metadata={
            "help": "drop a treebank's rarer rules (default: 50; less in a small treebank)",
            "least": 1,
        },
    )
    sizes: tuple[int, ...] = field(
        default=(),
        metadata={
            "help": "in place of --data, draw a grammar with these level sizes: 1 3 3 3",
            "least": 1,
        },
    )
    degrees: tuple[int, ...] = field(
        default=(2,),
        metadata={"help": "with --sizes: how many rules a symbol may have", "least": 1},
    )
    lengths: tuple[int, ...] = field(
        default=(2, 3), metadata={"help": "with --sizes: how long a rule may be", "least": 1}
    )
    distinct: bool = field(
        default=False, metadata={"help": "with --sizes: let no symbol stand twice in a row"}
    )
    nanogpt: str | None = field(
        default=None,
        metadata={"help": "write nanoGPT's train.bin, val.bin and meta.pkl into this folder"},
    )
    tokens: int = field(
        default=10_000_000,
        metadata={"help": "with --nanogpt: how many to train on; val.bin has a tenth", "least": 1},
    )


_BATCH = 1000  # strings that are sampled at once
_BATCH_TOKENS = 500_000  # for the statistics, a batch of long strings has about this many tokens
_STATISTICS_BATCHES = 20
_LABELLED_STRINGS = 1000  # with --labels, unless --samples is given


def main() -> None:
    from cfglab.cli import notice, progress, read_flags

    given = read_flags(GrammarConfig, __doc__)
    config = GrammarConfig(**given)
    if config.nanogpt and (unused := given.keys() & {"samples", "labels"}):
        raise InputError(f"--{min(unused)} does nothing with --nanogpt; --tokens sets the size")
    if "tokens" in given and not config.nanogpt:
        raise InputError("--tokens does nothing without --nanogpt")
    g = _chosen_grammar(config, set(given))
    rng = np.random.default_rng(config.seed)
    n = config.samples or _LABELLED_STRINGS
    batches = [min(_BATCH, n - done) for done in range(0, n, _BATCH)]
    if config.nanogpt:
        from cfglab.grammars import nanogpt

        nanogpt.save(g, config.nanogpt, config.tokens, config.seed)
        notice(f"wrote train.bin, val.bin and meta.pkl to {config.nanogpt}")
    elif config.labels:
        derivations = [d for size in progress(batches) for d in g.sample_derivations(size, rng)]
        save_labels(g, derivations, config.labels)
        notice(f"wrote {n:,} labelled strings to {config.labels}")
    elif config.samples:
        for size in progress(batches, disable=sys.stdout.isatty()):
            print("\n".join(g.decode(x) for x in g.sample(size, rng)))
    else:
        _describe(g, rng)


def _chosen_grammar(config: GrammarConfig, given: set[str]) -> Grammar:
    from cfglab.grammars import families

    if config.sizes:
        if unused := given & {"data", "min_count"}:
            raise InputError(f"--{min(unused)} does nothing with --sizes")
        shape = families.Shape(
            config.sizes, config.degrees, config.lengths, seed=config.seed, distinct=config.distinct
        )
        g = from_rules(families.draw(shape), "random")
    else:
        if unused := given & {"degrees", "lengths", "distinct"}:
            raise InputError(f"--{min(unused)} does nothing without --sizes")
        g = load(config.data, config.min_count)
    return g.with_mean_length(config.mean_length) if config.mean_length else g


def _describe(g: Grammar, rng: np.random.Generator) -> None:
    """Print the rules, and then some statistics as comments, so that it is all a grammar file."""
    if g.levels:
        structure = f"{len(g.levels)} levels"
    else:
        structure = "recursive" if g.bottom_up is None else "not layered"
    print(g.to_text())
    print(f"# {g.name}: start {g.nonterminals[0]}, {len(g.rules)} rules, {structure}")
    if g.finite != g:
        print("# the weights are as written; what follows is re-weighted")

    mean = g.finite.mean_length
    size = math.ceil(min(_BATCH, _BATCH_TOKENS / (mean + 1)))
    lengths = [len(x) for _ in range(_STATISTICS_BATCHES) for x in g.sample(size, rng)]
    percentiles = ", ".join(f"{q}% {np.percentile(lengths, q):.0f}" for q in (25, 50, 75, 95))
    print(f"# length: mean {mean:.1f}; of {len(lengths):,} samples, {percentiles}")
    print(f"# entropy of derivations: {g.finite.derivation_entropy:.1f} bits")


if __name__ == "__main__":
    from cfglab.cli import run_script

    run_script(main)
