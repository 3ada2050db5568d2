"""Result 10: implicit grammars, whose terminals are bags of tokens (section 6.1, Appendix E).

The model sees only the tokens. That is a grammar with one more level, so sampling, parsing and
probing need nothing new. The claim is that the token embeddings come to show the bags.

    python train.py --preset demo --implicit 90 --overlapping
    python evaluate.py runs/demo-implicit90-overlapping-rot-demo-seed0
"""

import random
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import grammar
import plots
from cli import InputError
from grammar import Grammar
from notation import PlainRule, Symbol
from plots import Grid


def with_bags(
    g: Grammar, tokens: int, overlapping: bool = False, nonuniform: bool = False
) -> Grammar:
    """Turn each terminal into a bag of tokens, the same ones on every machine.

    Disjoint bags are dealt the tokens in turn. An overlapping bag is 1.5 tokens / terminals random
    draws, without its repeats. In a non-uniform bag, the k-th token has weight k.
    """
    n, rng = len(g.terminals), random.Random(0)
    if not n <= tokens <= 20_000:
        raise InputError(f"--implicit takes from {n} tokens, one for each terminal, to 20,000")
    names = [*g.terminals, *g.nonterminals]
    for t in range(n):  # a terminal may share its name with a nonterminal
        while names[t] in names[t + 1 :] or names[t] in names[:t]:
            names[t] += "'"
    rules = [
        PlainRule(names[a], tuple(Symbol(names[b], False) for b in rhs), p) for a, rhs, p in g.rules
    ]
    for t in range(n):
        draws = (int(rng.random() * tokens) for _ in range(int(1.5 * tokens / n)))
        for k, w in enumerate(dict.fromkeys(draws) if overlapping else range(t, tokens, n), 1):
            rules.append(PlainRule(names[t], (Symbol(f"w{w + 1}", True),), k if nonuniform else 1))
    options = {"-overlapping": overlapping, "-nonuniform": nonuniform}
    name = f"{g.name}-implicit{tokens}" + "".join(word for word, on in options.items() if on)
    return replace(grammar.from_rules(rules, name), cut=g.cut)


def bags_of(g: Grammar) -> list[str]:
    """For each token of an implicit grammar, the bags that hold it, as in "1+3"."""
    found: list[list[str]] = [[] for _ in g.terminals]
    for a, rhs, _ in g.rules:
        if rhs and rhs[0] < g.start:
            found[rhs[0]].append(g.symbols[a])
    return ["+".join(bags) for bags in found]


def grouping(embeddings: np.ndarray, bags: list[str]) -> dict[str, Any]:
    """The mean correlation of tokens that have the same bags, less that of tokens that do not."""
    correlation, same = np.corrcoef(embeddings), np.array(bags)[:, None] == bags
    pairs = [correlation[same & ~np.eye(len(bags), dtype=bool)], correlation[~same]]
    within, between = (float(p.mean()) if len(p) else 0.0 for p in pairs)
    return {"grouping": within - between, "within_bags": within, "between_bags": between}


def report(embeddings: np.ndarray, bags: list[str], folder: Path) -> str:
    """Draw Figure 11, and return its finding."""
    order = sorted(range(len(bags)), key=lambda t: (bags[t].count("+"), bags[t]))
    names = [bags[t] for t in order]
    middles = {names.index(name) + names.count(name) // 2 for name in set(names)}
    labels = [name if i in middles else "" for i, name in enumerate(names)]
    finding = (
        "Embeddings group by {grouping:.2f}: their correlation is {within_bags:.2f} within bags, "
        "and {between_bags:.2f} between"
    ).format(**grouping(embeddings, bags))
    panel = {"": Grid(np.corrcoef(embeddings[order]), labels, labels)}
    path, axis = folder / "embeddings.png", "tokens, by their bags"
    plots.heat_maps(path, finding, panel, axis, axis, "correlation", "", (-1, 1))
    return finding
