"""What a grammar is, and how to sample its strings with their hidden structure (section 2).

A grammar is a list of weighted rules. The paper's are layered: every rule leads from one level to
the next, from the root on level 1 to the terminals on level L. Each token of a string then has an
ancestor on every level.

    python grammar.py --data cfg3f
    python grammar.py --data cfg3f --samples 5
    python grammar.py --data cfg3f --samples 1000 --labels labels.npz
"""

import graphlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

import notation
from config import InputError, flag, notice, read_flags, run_script
from notation import PlainRule, Symbol

_FOLDER = Path(__file__).parent / "grammars"
_CUTS = {"demo": 15, "cfg3b": 50, "cfg3i": 50, "cfg3h": 50, "cfg3g": 50, "cfg3f": 50}
BUILT_IN = tuple(_CUTS)
_MAX_MEAN_LENGTH = 20_000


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
        children = np.zeros((len(self.nonterminals), len(self.symbols)))
        for lhs, rhs, prob in self.rules:
            np.add.at(children[lhs - self.start], list(rhs), prob)
        growth = children[:, self.start :]
        if self.bottom_up is None and abs(np.linalg.eigvals(growth)).max() > 1 - 1e-9:
            return np.full(len(self.symbols), np.inf)
        identity = np.eye(len(growth))
        counts = np.linalg.solve(identity - growth.T, identity[0])  # 1 + G + G^2 + ...
        return np.concatenate([counts @ children[:, : self.start], counts])

    @property
    def mean_length(self) -> float:
        return float(self.mean_counts[: self.start].sum())

    @property
    def derivation_entropy(self) -> float:
        """In bits. It exceeds the entropy of the strings by however ambiguous they are."""
        return float(sum(-self.mean_counts[a] * p * np.log2(p) for a, _, p in self.rules if p < 1))

    def sample(self, n: int, rng: np.random.Generator) -> list[np.ndarray]:
        """n strings, as arrays of token ids."""
        tokens, edges = np.full(n, self.start), np.arange(n + 1)
        for children, widths in self._expand(n, rng):
            tokens, edges = children, np.append(0, widths.cumsum())[edges]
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
        """Rewrite all symbols of n strings at once, again and again, until only terminals are left.

        Each round yields the new symbols, and how many of them each old symbol became.
        """
        if self.mean_length > _MAX_MEAN_LENGTH:
            raise InputError(
                f"{self.name}'s mean length is {self.mean_length:.3g}, too long to sample "
                f"(the limit is {_MAX_MEAN_LENGTH:,}); give its shorter rules more weight"
            )
        thresholds, sizes, ends, flat = self._sampling_tables
        symbols = np.full(n, self.start)
        while len(symbols) and symbols.max() >= self.start:
            chosen = np.searchsorted(thresholds, symbols + rng.random(len(symbols)), "right") - 1
            widths = sizes[chosen]
            # Lay the chosen right-hand sides end to end: each one is a slice of `flat`.
            shift = (ends[chosen] - widths.cumsum()).repeat(widths)
            symbols = flat[shift + np.arange(len(shift))]
            yield symbols, widths

    @cached_property
    def _sampling_tables(self) -> tuple[np.ndarray, ...]:
        """Symbol a's rules share out the interval [a, a + 1). A terminal rewrites to itself."""
        thresholds, sides = [], []
        for a, rules in enumerate(self.rules_of):
            rules = rules or [Rule(a, (a,), 1.0)]
            thresholds += list(a + np.cumsum([0] + [rule.prob for rule in rules[:-1]]))
            sides += [rule.rhs for rule in rules]
        sizes = np.array([len(rhs) for rhs in sides])
        flat = np.array([b for rhs in sides for b in rhs], dtype=int)
        return np.array(thresholds), sizes, sizes.cumsum(), flat

    @cached_property
    def _words(self) -> dict[str, int]:
        return {word.replace(" ", "␣"): i for i, word in enumerate(self.terminals)}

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
        return " ".join(words[token].replace(" ", "␣") for token in tokens)

    def to_text(self) -> str:
        """The rules, in the notation that load() reads."""
        named = [Symbol(name, a < self.start) for a, name in enumerate(self.symbols)]
        return notation.write(
            [PlainRule(named[a].name, tuple(named[b] for b in rhs), p) for a, rhs, p in self.rules]
        )


def load(source: str | Path) -> Grammar:
    """A built-in grammar by its name, or a grammar file by its path."""
    if source in _CUTS:
        name = str(source)
        return replace(from_rules(notation.read(_FOLDER / f"{name}.cfg"), name), cut=_CUTS[name])
    path = Path(source)
    if not path.exists():
        raise InputError(
            f"{source} is neither a file nor a built-in grammar ({', '.join(BUILT_IN)})"
        )
    return from_rules(notation.read(path), path.stem)


def from_text(text: str, name: str = "grammar") -> Grammar:
    """A grammar from the text of a grammar file."""
    return from_rules(notation.rules_of(text, name), name)


def from_rules(plain: list[PlainRule], name: str) -> Grammar:
    """Number the symbols, add up repeated rules and normalise. The first rule's is the start."""
    weights: dict[str, dict[tuple[Symbol, ...], float]] = {rule.lhs: {} for rule in plain}
    for lhs, rhs, weight in plain:
        if weight > 0:
            weights[lhs][rhs] = weights[lhs].get(rhs, 0.0) + weight
    reached = [plain[0].lhs]
    for lhs in reached:  # the list grows as it is read
        if not weights.get(lhs):
            raise InputError(f"{name}: {lhs} has no rule with a weight above 0")
        below = dict.fromkeys(s.name for rhs in weights[lhs] for s in rhs if not s.terminal)
        reached += [symbol for symbol in below if symbol not in reached]
    if unused := sorted(weights.keys() - set(reached)):
        notice(f"warning: {name}: the start symbol {reached[0]} never leads to {', '.join(unused)}")

    words = {s.name for lhs in reached for rhs in weights[lhs] for s in rhs if s.terminal}
    terminals = sorted(words, key=_natural)
    nonterminals = [lhs for lhs in weights if lhs not in unused]
    symbols = [Symbol(t, True) for t in terminals] + [Symbol(a, False) for a in nonterminals]
    number = {symbol: i for i, symbol in enumerate(symbols)}
    rules = []
    for lhs in nonterminals:
        total = sum(weights[lhs].values())
        for rhs, weight in weights[lhs].items():
            rules.append(
                Rule(
                    number[Symbol(lhs, False)], tuple(map(number.__getitem__, rhs)), weight / total
                )
            )
    g = Grammar(name, tuple(terminals), tuple(nonterminals), tuple(rules))
    return replace(g, cut=round(min(50, g.mean_length / 4)))


def _natural(word: str) -> tuple[str, str]:
    """A sort key under which 2 comes before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), word), word


def save_labels(g: Grammar, derivations: list[Derivation], path: str | Path) -> None:
    """Write an .npz file of arrays padded to the longest string; docs/grammars.md lists them."""

    def padded(field: str, dtype: type, fill: int) -> np.ndarray:
        rows = [getattr(d, field) for d in derivations]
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
    data: str = flag("cfg3f", f"a grammar file, or one of {', '.join(BUILT_IN)}")
    samples: int | None = flag(None, "print this many strings, and nothing else", 1)
    labels: str | None = flag(None, "write the samples and their labels to this .npz file instead")
    seed: int = flag(0, "fixes the samples", 0)


def main() -> None:
    config = GrammarConfig(**read_flags(GrammarConfig, __doc__))
    g, rng = load(config.data), np.random.default_rng(config.seed)
    n = config.samples or 1000
    batches = [min(1000, n - done) for done in range(0, n, 1000)]
    if config.labels:
        save_labels(g, [d for k in batches for d in g.sample_derivations(k, rng)], config.labels)
        notice(f"wrote {n:,} labelled strings to {config.labels}")
    elif config.samples:
        for k in batches:
            print("\n".join(map(g.decode, g.sample(k, rng))))
    else:
        print(g.to_text())
        shape = f"{len(g.levels)} levels" if g.levels else "not layered"
        print(f"# {g.name}: start {g.nonterminals[0]}, {len(g.rules)} rules, {shape}")
        lengths = [len(x) for _ in range(20) for x in g.sample(1000, rng)]
        shown = ", ".join(f"{q}% {np.percentile(lengths, q):.0f}" for q in (25, 50, 75, 95))
        print(f"# length: mean {g.mean_length:.1f}; of {len(lengths):,} samples, {shown}")
        print(f"# entropy of derivations: {g.derivation_entropy:.1f} bits")


if __name__ == "__main__":
    run_script(main)
