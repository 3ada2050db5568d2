"""Results 2 and 3: are a model's strings as varied as the grammar's, and as often? (Appendix B).

Both tests look at the hidden trees, so the model's valid strings are parsed first. evaluate.py
runs them, on as many strings from the grammar as from the model.

    python evaluate.py runs/cfg3b-rot-laptop-seed0
"""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import parse
import plots
import trees
from cli import notice, progress
from grammar import Derivation, Grammar
from plots import Grid


def expansions(ds: list[Derivation]) -> dict[tuple[int, int], Counter]:
    """Definition B.2: for each (symbol, lower level), the multiset of what the symbol became."""
    found: dict[tuple[int, int], Counter] = defaultdict(Counter)
    for d in ds:
        for lower in range(1, len(d.ancestors)):
            row = d.ancestors[lower, d.boundaries[lower]].astype(np.int32).tobytes()
            for upper in range(lower):
                symbols = d.ancestors[upper, d.boundaries[upper]].tolist()
                cuts = (4 * d.indices[lower, d.boundaries[upper]] + 4).tolist()  # in bytes
                for a, i, j in zip(symbols, [0, *cuts], cuts, strict=False):
                    found[a, lower + 1][row[i:j]] += 1
    return found


def marginals(g: Grammar, ds: list[Derivation], length: int) -> np.ndarray:
    """p(a, i) of B.2: the share of strings whose token i lies under symbol a: (symbols, length)."""
    counts = np.zeros((len(g.symbols), length))
    for d in ds:
        counts[d.ancestors, np.arange(len(d.tokens))] += 1
    return counts / len(ds)


def applies(g: Grammar, valid: list[np.ndarray]) -> bool:
    """Whether there are trees to compare. If not, a notice says why."""
    if not valid:
        notice("no string is valid, so there is no diversity to measure")
    elif np.median(parse.count_parses(g, valid[:21], exact=False)) > 1000:
        notice(f"{g.name}'s strings have thousands of parses, so diversity is not measured")
    else:
        return True
    return False


def compare(g: Grammar, valid: list[np.ndarray], rng: np.random.Generator) -> dict[str, Any]:
    """The two tests on a model's valid strings, beside as many of a layered grammar's own."""
    parsed = []
    for done in progress(range(0, len(valid), 100), desc="parsing"):
        best = parse.best_parse(g, valid[done : done + 100])
        parsed += [trees.to_derivation(tree) for tree in best if tree]
    # A second draw from the grammar shows how far apart chance alone puts the marginals.
    truth, again = (g.sample_derivations(len(parsed), rng) for _ in range(2))
    length = max(len(d.tokens) for d in parsed + truth + again)
    ours, true, other = (marginals(g, ds, length) for ds in (parsed, truth, again))
    sets = {"model": expansions(parsed), "truth": expansions(truth)}
    levels = g.levels or []
    return {
        "diversity_samples": len(parsed),
        "diversity": [
            {"symbol": g.symbols[a], "from_level": upper, "to_level": lower}
            | {side: _birthdays(found[a, lower]) for side, found in sets.items()}
            for upper, level in enumerate(levels[:-1], 1)
            for a in level
            for lower in range(upper + 1, len(levels) + 1)
        ],
        "marginals": {
            side: {g.symbols[a]: p[a].round(5).tolist() for level in levels[1:-1] for a in level}
            for side, p in (("model", ours), ("truth", true))
        },
        "marginal_gap": float(abs(ours - true)[g.start + 1 :].max(initial=0)),
        "marginal_gap_by_chance": float(abs(other - true)[g.start + 1 :].max(initial=0)),
    }


def _birthdays(seen: Counter) -> dict[str, int]:
    """A collision is a sequence that has been seen before."""
    return {"distinct": len(seen), "collisions": seen.total() - len(seen)}


def report(result: dict[str, Any], folder: Path) -> str:
    """Draw Figures 14 and 18 from compare()'s result, and return the table as text."""
    cells = {(row["symbol"], row["to_level"]): row for row in result["diversity"]}
    symbols, levels = list(dict.fromkeys(a for a, _ in cells)), sorted({n for _, n in cells})

    def grid(side: str) -> Grid:
        rows = [[cells.get((a, n), {}).get(side) for n in levels] for a in symbols]
        values = [[np.log10(max(c["distinct"], 1)) if c else np.nan for c in row] for row in rows]
        texts = [[c and "{distinct} ({collisions})".format(**c) or "" for c in r] for r in rows]
        return Grid(values, symbols, levels, texts)

    sides, n = {side: grid(side) for side in ("model", "truth")}, result["diversity_samples"]
    title = f"Distinct expansions of each symbol (and collisions), in {n:,} valid strings"
    unit = "log10 of the distinct count"
    plots.heat_maps(folder / "diversity.png", title, sides, "down to level", "symbol", unit)
    gap = (
        f"The marginals p(a, i) differ by at most {result['marginal_gap']:.3f}; "
        f"two draws from the grammar, by {result['marginal_gap_by_chance']:.3f}"
    )
    if names := list(result["marginals"]["model"]):
        ours, true = (np.array([*p.values()]) for p in result["marginals"].values())
        maps = {"model": ours, "truth": true, "the difference": abs(ours - true)}
        positions = plots.sparse_labels(ours.shape[1], 50 if ours.shape[1] > 100 else 10, 1)
        panels = {name: Grid(p, names, positions) for name, p in maps.items()}
        plots.heat_maps(folder / "marginals.png", gap, panels, "position i", "symbol a", "p", "")
    tables = [plots.table(f"{side}, to level", grid) for side, grid in sides.items()]
    return "\n\n".join([title, *tables, gap])
