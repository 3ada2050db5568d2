"""What a grammar is, and how to sample its strings with their hidden structure (section 2).

A grammar is a list of weighted rules. The paper's are layered: every rule leads from one level to
the next, from the root on level 1 to the terminals on level L. Each token of a string then has an
ancestor on every level.

    python grammar.py --data cfg3f
    python grammar.py --data english --samples 5
    python grammar.py --sizes 1 3 3 3 3 --degrees 2 3 > mine.cfg
    python grammar.py --data cfg3f --samples 1000 --labels labels.npz
"""

import graphlib
import hashlib
import json
import logging
import math
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

import notation
from notation import InputError, PlainRule, Symbol

_log = logging.getLogger("cfglab")
_FOLDER = Path(__file__).parent / "grammars"
_CUTS = {"demo": 15, "demo3f": 15, "mini": 6, "english": 4} | {f"cfg3{x}": 50 for x in "bihgf"}
_DRAWN = {"cfg3e1": 50, "cfg3e2": 50} | {f"cfg{n}{x}": 20 for n in "890" for x in "abcde"}
_CUTS |= _DRAWN
BUILT_IN = tuple(_CUTS)
_MAX_MEAN_LENGTH = 20_000
_AUXILIARY = re.compile(r"<aux\d+>$")


class Rule(NamedTuple):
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


@dataclass(frozen=True)
class Grammar:
    """A weighted grammar. Symbols are numbered: the terminals, the start symbol, then the rest."""

    name: str
    terminals: tuple[str, ...]
    nonterminals: tuple[str, ...]
    rules: tuple[Rule, ...]  # sorted by lhs; each symbol's probabilities sum to 1
    cut: int = 0  # the length of the prompts in the completion test

    @property
    def symbols(self) -> tuple[str, ...]:
        return self.terminals + self.nonterminals

    @property
    def start(self) -> int:
        return len(self.terminals)

    # A model's vocabulary is the terminals, then EOS, BOS and MASK.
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

    def is_auxiliary(self, symbol: int) -> bool:
        """Whether the symbol stands for an operator of the grammar file, such as * or ( | )."""
        return symbol > self.start and bool(
            _AUXILIARY.search(self.nonterminals[symbol - self.start])
        )

    @cached_property
    def digest(self) -> str:
        """A short hash of the symbols and the rules. The name and the cut are not part of it."""
        rules = [(lhs, rhs, f"{prob:.12g}") for lhs, rhs, prob in self.rules]  # less their rounding
        content = json.dumps([self.terminals, self.nonterminals, rules], default=int)
        return hashlib.sha256(content.encode()).hexdigest()[:12]

    @cached_property
    def rules_of(self) -> list[list[Rule]]:
        """Each symbol's rules. A terminal has none."""
        table: list[list[Rule]] = [[] for _ in self.symbols]
        for rule in self.rules:
            table[rule.lhs].append(rule)
        return table

    @cached_property
    def bottom_up(self) -> list[int] | None:
        """The nonterminals, each after all that it uses; None if the grammar is recursive."""
        uses = {a: [b for rule in rules for b in rule.rhs] for a, rules in enumerate(self.rules_of)}
        try:
            return [a for a in graphlib.TopologicalSorter(uses).static_order() if a >= self.start]
        except graphlib.CycleError:
            return None

    @cached_property
    def levels(self) -> list[list[int]] | None:
        """The symbols of each level, from the root down; None if the grammar is not layered."""
        if self.bottom_up is None or not all(rule.rhs for rule in self.rules):
            return None
        levels = [[self.start]]
        while min(levels[-1]) >= self.start:
            levels.append(sorted({b for a in levels[-1] for r in self.rules_of[a] for b in r.rhs}))
        return levels if max(levels[-1]) < self.start else None

    def require_levels(self) -> list[list[int]]:
        if self.levels is None:
            why = "recursive" if self.bottom_up is None else "not layered"
            raise InputError(f"{self.name} is {why}, so its tokens have no ancestors by level")
        return self.levels

    @cached_property
    def mean_counts(self) -> np.ndarray:
        """How often each symbol occurs in a derivation, on average; inf if there is no bound."""
        return mean_counts(self.rules, self.start, len(self.symbols))

    @property
    def mean_length(self) -> float:
        return float(self.mean_counts[: self.start].sum())

    @property
    def derivation_entropy(self) -> float:
        """In bits. It exceeds the entropy of the strings by however ambiguous they are."""
        return float(sum(-self.mean_counts[a] * p * np.log2(p) for a, _, p in self.rules if p < 1))

    def with_mean_length(self, length: float) -> "Grammar":
        """The same language, with each string's probability times z^len for a suitable z."""
        import branching

        rules = branching.with_mean_length(self.rules, self.start, len(self.symbols), length)
        g = replace(self._with_rules(rules or self.rules), cut=min(self.cut, round(length / 4)))
        if not abs(g.mean_length / length - 1) < 0.01:
            raise InputError(f"no weights give {self.name} a mean length of {length:g}")
        return g

    def _with_rules(self, rules: Sequence[Rule]) -> "Grammar":
        """Other rules over the same symbols, of which those that are left with none are dropped."""
        kept = [*range(self.start), *sorted({rule.lhs for rule in rules})]
        new = {old: i for i, old in enumerate(kept)}
        rules = tuple(Rule(new[a], tuple(new[b] for b in rhs), p) for a, rhs, p in rules)
        names = tuple(self.symbols[a] for a in kept[self.start :])
        return replace(self, nonterminals=names, rules=rules)

    @cached_property
    def finite(self) -> "Grammar":
        """The grammar that is sampled: this one, unless its mean length is infinite."""
        if np.isfinite(self.mean_counts).all():
            return self
        import branching

        for length in (20, 100, 500):  # its strings may all be longer than 20
            with suppress(InputError):
                g = self.with_mean_length(length)
                _log.warning(f"{self.name}'s mean length is infinite; re-weighted it to {length}")
                return g
        total = branching.partition(self.rules, self.start, len(self.symbols), 1.0)  # or shorter
        g = self if total is None else self._with_rules(branching.tilted(self.rules, total))
        if not np.isfinite(g.mean_counts).all():
            raise InputError(
                f"{self.name}'s mean length is infinite; choose one with --mean_length"
            )
        return g

    def sample(self, n: int, rng: np.random.Generator) -> list[np.ndarray]:
        """n strings, as arrays of token ids."""
        rounds, sizes = [], np.zeros(0, int)
        for children, widths in reversed(list(self.finite._expand(n, rng))):  # sizes, upwards
            own = np.ones(len(children), int)
            own[children >= self.start] = sizes
            ends = np.append(0, own.cumsum())
            edges = ends[np.append(0, widths.cumsum())]
            rounds.append((children, widths, ends[:-1] - edges[:-1].repeat(widths)))
            sizes = np.diff(edges)
        edges = np.append(0, sizes.cumsum())
        tokens, at = np.empty(edges[-1], int), edges[:-1]
        for children, widths, offsets in reversed(rounds):  # and places, downwards
            at, leaf = at.repeat(widths) + offsets, children < self.start
            tokens[at[leaf]], at = children[leaf], at[~leaf]
        return [tokens[a:b] for a, b in zip(edges[:-1], edges[1:], strict=True)]

    def sample_derivations(self, n: int, rng: np.random.Generator) -> list[Derivation]:
        """The strings that sample() would give, with every level's labels."""
        self.require_levels()
        rows = [np.full(n, self.start)]  # each level's symbols, all strings end to end
        nodes = np.arange(n)[None]  # (levels, tokens): where in its row each ancestor stands
        for children, widths in self._expand(n, rng):
            rows.append(children)
            nodes = np.vstack([nodes.repeat(widths, axis=1), np.arange(len(children))])
        ancestors = np.stack([row[node] for row, node in zip(rows, nodes, strict=True)])
        boundaries = np.diff(nodes, append=-1) != 0
        edges = np.searchsorted(nodes[0], np.arange(n + 1))
        return [
            Derivation(
                rows[-1][a:b], ancestors[:, a:b], nodes[:, a:b] - nodes[:, [a]], boundaries[:, a:b]
            )
            for a, b in zip(edges[:-1], edges[1:], strict=True)
        ]

    def _expand(self, n: int, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rewrite all nonterminals of n strings at once, again and again, until none is left.

        Each round yields their children, and how many each of them had.
        """
        if self.mean_length > _MAX_MEAN_LENGTH or self.mean_counts.sum() > 20 * _MAX_MEAN_LENGTH:
            raise InputError(
                f"{self.name}'s derivations are too large to sample: the mean length is "
                f"{self.mean_length:.3g}, and the limit {_MAX_MEAN_LENGTH:,}; try --mean_length"
            )
        thresholds, sizes, ends, flat = self._sampling_tables
        symbols = np.full(n, self.start)
        while len(symbols := symbols[symbols >= self.start]):
            chosen = np.searchsorted(thresholds, symbols + rng.random(len(symbols)), "right") - 1
            widths = sizes[chosen]
            # Lay the chosen right-hand sides end to end: each one is a slice of `flat`.
            shift = (ends[chosen] - widths.cumsum()).repeat(widths)
            symbols = flat[shift + np.arange(len(shift))]
            yield symbols, widths

    @cached_property
    def _sampling_tables(self) -> tuple[np.ndarray, ...]:
        """Symbol a's rules share out the interval [a, a + 1)."""
        thresholds, sides = [], []
        for a, rules in enumerate(self.rules_of):
            thresholds += list(a + np.cumsum([0] + [rule.prob for rule in rules])[:-1])
            sides += [rule.rhs for rule in rules]
        sizes = np.array([len(rhs) for rhs in sides])
        flat = np.array([b for rhs in sides for b in rhs], dtype=int)
        return np.array(thresholds), sizes, sizes.cumsum(), flat

    @cached_property
    def _words(self) -> dict[str, int]:
        return {_visible(word): i for i, word in enumerate(self.terminals)}

    def split(self, text: str) -> list[str]:
        """Tokens stand between spaces, which may be left out if every terminal is one character."""
        single = all(len(word) == 1 for word in self.terminals)
        return list("".join(text.split())) if single else text.split()

    def encode(self, text: str) -> np.ndarray:
        """Text to token ids, with -1 for a token that the grammar lacks."""
        return np.array([self._words.get(word, -1) for word in self.split(text)], dtype=int)

    def decode(self, tokens: Sequence[int] | np.ndarray) -> str:
        """Token ids to text. The special tokens have names too, since a model may emit them."""
        words = [*self.terminals, "<eos>", "<bos>", "<mask>"]
        return " ".join(_visible(words[token]) for token in tokens)

    def to_text(self) -> str:
        """The rules, in the notation that load() reads."""
        named = [Symbol(name, a < self.start) for a, name in enumerate(self.symbols)]
        return notation.write(
            [PlainRule(named[a].name, tuple(named[b] for b in rhs), p) for a, rhs, p in self.rules]
        )


def mean_counts(rules: Sequence[Rule], terminals: int, symbols: int) -> np.ndarray:
    """How often each symbol occurs in a derivation, on average; inf if there is no bound."""
    lhs, prob, owner, child = _flat(rules)
    children = np.zeros((symbols - terminals, symbols))
    np.add.at(children, (lhs[owner] - terminals, child), prob[owner])
    try:  # 1 + G + G^2 + ..., which is this inverse if it converges, and then has no negative row
        descendants = np.linalg.inv(np.eye(len(children)) - children[:, terminals:])
    except np.linalg.LinAlgError:
        return np.full(symbols, np.inf)
    if descendants.sum(1).min() < 0.5 or descendants.diagonal().max() > 1e9:
        return np.full(symbols, np.inf)
    return np.concatenate([descendants[0] @ children[:, :terminals], descendants[0]])


def _flat(rules: Sequence[Rule]) -> tuple[np.ndarray, ...]:
    """Each rule's lhs and probability; and for each symbol on a right side, its rule and itself."""
    lhs, sides, prob = zip(*rules, strict=True)
    owner = np.arange(len(rules)).repeat([len(rhs) for rhs in sides])
    return np.array(lhs), np.array(prob), owner, np.array([b for rhs in sides for b in rhs], int)


def load(source: str | Path, min_count: int | None = None) -> Grammar:
    """A built-in grammar by its name; or by its path a grammar file, or a treebank's grammar."""
    if isinstance(source, str) and source in _CUTS:
        if source in _DRAWN:
            import families

            g = from_rules(families.draw(families.SHAPES[source]), source)
        else:
            g = from_text(notation.read_text(_FOLDER / f"{source}.cfg"), source)
        return replace(g, cut=_CUTS[source])
    if not source or not (path := Path(source)).exists():
        raise InputError(
            f"{source} is neither a file nor a built-in grammar ({', '.join(BUILT_IN)})"
        )
    if path.is_dir() or notation.is_treebank(text := notation.read_text(path)):
        import treebank

        g = replace(from_rules(treebank.read(path, min_count), str(path)), cut=10)
    else:
        g = from_text(text, str(path))
    return replace(g, name=path.absolute().stem)


def from_text(text: str, name: str = "grammar") -> Grammar:
    """A grammar from the text of a grammar file."""
    return from_rules(notation.rules_of(text, name), name)


def from_rules(plain: list[PlainRule], name: str) -> Grammar:
    """Number the symbols, and normalise the weights. The first rule's is the start."""
    weights = notation.tidied(plain, name)
    words = {s.name for sides in weights.values() for rhs in sides for s in rhs if s.terminal}
    terminals, nonterminals = sorted(words, key=_natural), [*weights]
    symbols = [Symbol(t, True) for t in terminals] + [Symbol(a, False) for a in nonterminals]
    number = {symbol: i for i, symbol in enumerate(symbols)}
    rules = []
    for lhs in nonterminals:
        total = sum(weights[lhs].values())
        for rhs, weight in weights[lhs].items():
            if prob := weight / total:
                rules.append(Rule(number[Symbol(lhs, False)], tuple(number[b] for b in rhs), prob))
    g = Grammar(name, tuple(terminals), tuple(nonterminals), tuple(rules))
    return replace(g, cut=round(min(50, g.mean_length / 4)))


def _visible(word: str) -> str:
    return "".join("␣" if c.isspace() else c for c in word) if word.split() != [word] else word


def _natural(word: str) -> tuple[str, str]:
    """A sort key under which 2 comes before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), word), word


def save_labels(g: Grammar, derivations: list[Derivation], path: str | Path) -> None:
    """Write an .npz file of arrays padded to the longest string; docs/grammars.md lists them."""

    def padded(name: str, dtype: type, fill: int) -> np.ndarray:
        rows = [getattr(d, name) for d in derivations]
        out: np.ndarray = np.full((len(rows), *rows[0].shape[:-1], lengths.max()), fill, dtype)
        for target, row in zip(out, rows, strict=True):
            target[..., : row.shape[-1]] = row
        return out

    lengths = np.array([len(d.tokens) for d in derivations])
    with open(path, "wb") as file:
        np.savez_compressed(
            file,
            symbols=np.array(g.symbols),
            lengths=lengths,
            tokens=padded("tokens", np.int32, -1),
            ancestors=padded("ancestors", np.int32, -1),
            indices=padded("indices", np.int32, -1),
            boundaries=padded("boundaries", bool, False),
        )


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


def main() -> None:
    import families
    from cli import notice, progress, read_flags

    c = GrammarConfig(**(given := read_flags(GrammarConfig, __doc__)))
    if idle := given.keys() & (
        {"data", "min_count"} if c.sizes else {"degrees", "lengths", "distinct"}
    ):
        raise InputError(f"--{min(idle)} does nothing {'with' if c.sizes else 'without'} --sizes")
    if c.sizes:
        shape = families.Shape(c.sizes, c.degrees, c.lengths, c.seed, c.distinct)
        g = from_rules(families.draw(shape), "random")
    else:
        g = load(c.data, c.min_count)
    g = g.with_mean_length(c.mean_length) if c.mean_length else g
    n, rng = c.samples or 1000, np.random.default_rng(c.seed)
    batches = [min(1000, n - done) for done in range(0, n, 1000)]
    if c.labels:
        save_labels(g, [d for k in batches for d in g.sample_derivations(k, rng)], c.labels)
        notice(f"wrote {n:,} labelled strings to {c.labels}")
    elif c.samples:
        for k in progress(batches, disable=sys.stdout.isatty()):
            print("\n".join(map(g.decode, g.sample(k, rng))))
    else:
        kind = "recursive" if g.bottom_up is None else "not layered"
        kind = f"{len(g.levels)} levels" if g.levels else kind
        print(g.to_text())
        print(f"# {g.name}: start {g.nonterminals[0]}, {len(g.rules)} rules, {kind}")
        if g.finite != g:
            print("# the weights are as written; what follows is re-weighted")
        n = math.ceil(min(1000, 500_000 / (g.finite.mean_length + 1)))
        lengths = [len(x) for _ in range(20) for x in g.sample(n, rng)]
        shown = ", ".join(f"{q}% {np.percentile(lengths, q):.0f}" for q in (25, 50, 75, 95))
        print(f"# length: mean {g.finite.mean_length:.1f}; of {len(lengths):,} samples, {shown}")
        print(f"# entropy of derivations: {g.finite.derivation_entropy:.1f} bits")


if __name__ == "__main__":
    from cli import run_script

    run_script(main)
