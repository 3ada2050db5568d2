"""Results 2 and 3: do a model's strings have the grammar's variety and frequencies? (Appendix B).

The first test counts the distinct sequences that each symbol became: by the birthday paradox, n
samples without a repeat suggest at least about n^2 possibilities. The second compares how often
each symbol stands above each position. Both look at the hidden trees, so the model's valid strings
are parsed first. evaluate.py runs them, on as many strings from the grammar as from the model.

    python -m cfglab evaluate runs/cfg3b-rot-laptop-seed0
"""

import logging
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from cfglab import parse, trees
from cfglab.grammar import Derivation, Grammar, InputError

if TYPE_CHECKING:
    from cfglab.plots import Grid

_MOST_PARSES = 1000  # with more, a string's best parse says little about how it was made
_STRINGS_COUNTED = 21  # whose parses are counted to find that out
_STRINGS_AT_ONCE = 100  # parsed between two updates of the progress bar


def expansions(ds: list[Derivation]) -> dict[tuple[int, int], Counter]:
    """Definition B.2: for each (symbol, lower level), the multiset of what the symbol became.

    A sequence of symbols is kept as the bytes of its int32 ids, which are small and quick to hash.
    """
    found: dict[tuple[int, int], Counter] = defaultdict(Counter)
    for d in ds:
        for lower in range(1, len(d.ancestors)):  # row `lower` is the paper's level lower + 1
            # The ancestor at each boundary: that is every symbol of the level, once.
            sequence = d.ancestors[lower, d.boundaries[lower]].astype(np.int32)
            for upper in range(lower):
                last_tokens = d.boundaries[upper]
                symbols = d.ancestors[upper, last_tokens].tolist()
                # Where each of those symbols' descendants stop, in the lower level's sequence.
                stops = (d.indices[lower, last_tokens] + 1).tolist()
                start = 0
                for symbol, stop in zip(symbols, stops, strict=True):
                    expansion = sequence[start:stop].tobytes()
                    found[symbol, lower + 1][expansion] += 1
                    start = stop
    return found


def marginals(g: Grammar, ds: list[Derivation], length: int) -> np.ndarray:
    """p[a, i] of Appendix B.2: the share of strings whose token i lies under the symbol a."""
    counts = np.zeros((len(g.symbols), length))
    for d in ds:
        counts[d.ancestors, np.arange(len(d.tokens))] += 1
    return counts / len(ds)


def compare(g: Grammar, valid: list[np.ndarray], rng: np.random.Generator) -> dict[str, Any]:
    """The two tests on a model's valid strings, beside as many of a layered grammar's own."""
    levels = g.require_levels()
    generated = _derivations(g, valid)
    truth = g.sample_derivations(len(generated), rng)
    # A second draw from the grammar shows how far apart chance alone puts the marginals.
    second_draw = g.sample_derivations(len(generated), rng)

    model_expansions = expansions(generated)
    true_expansions = expansions(truth)
    counts = [
        {
            "symbol": g.symbols[symbol],
            "from_level": upper,
            "to_level": lower,
            "model": _distinct_and_collisions(model_expansions[symbol, lower]),
            "truth": _distinct_and_collisions(true_expansions[symbol, lower]),
        }
        for upper, level in enumerate(levels[:-1], start=1)
        for symbol in level
        for lower in range(upper + 1, len(levels) + 1)
    ]

    length = max(len(d.tokens) for d in generated + truth + second_draw)
    model_p = marginals(g, generated, length)
    true_p = marginals(g, truth, length)
    second_p = marginals(g, second_draw, length)
    inner = [symbol for level in levels[1:-1] for symbol in level]  # not the root, nor terminals
    return {
        "diversity_samples": len(generated),
        "diversity": counts,
        "marginals": {
            "model": {g.symbols[a]: model_p[a].round(5).tolist() for a in inner},
            "truth": {g.symbols[a]: true_p[a].round(5).tolist() for a in inner},
        },
        "marginal_gap": float(abs(model_p - true_p)[inner].max(initial=0)),
        "marginal_gap_by_chance": float(abs(second_p - true_p)[inner].max(initial=0)),
    }


def applies(g: Grammar, valid: list[np.ndarray]) -> bool:
    """Whether there are trees to compare. If not, a notice says why."""
    log = logging.getLogger("cfglab")
    if not valid:
        log.warning("no string is valid, so there is no diversity to measure")
        return False
    parses = parse.count_parses(g, valid[:_STRINGS_COUNTED], exact=False)
    if np.median(parses) > _MOST_PARSES:
        log.warning(f"{g.name}'s strings have thousands of parses, so diversity is not measured")
        return False
    return True


def _derivations(g: Grammar, valid: list[np.ndarray]) -> list[Derivation]:
    """The labels of each string's most probable parse."""
    found = []
    firsts = range(0, len(valid), _STRINGS_AT_ONCE)
    for first in tqdm(firsts, desc="parsing", delay=2, leave=False, mininterval=1):
        parses = parse.best_parse(g, valid[first : first + _STRINGS_AT_ONCE], auxiliary=True)
        found += [trees.to_derivation(tree) for tree in parses if tree is not None]
    if not found:
        raise InputError(f"diversity needs at least one string in the language of {g.name}")
    if len(found) < len(valid):
        message = f"{len(valid) - len(found):,} strings are not in {g.name}, and are left out"
        logging.getLogger("cfglab").warning(message)
    return found


def _distinct_and_collisions(seen: Counter) -> dict[str, int]:
    """A collision is a sequence that has been seen before."""
    return {"distinct": len(seen), "collisions": seen.total() - len(seen)}


# The idea ends here. The rest shows compare()'s result, and needs plots.py.


def to_text(result: dict[str, Any]) -> str:
    """Figure 14's tables, and the gap between the marginals."""
    from cfglab import plots

    tables = [plots.table(f"{side}, to level", _grid(result, side)) for side in ("model", "truth")]
    return "\n\n".join([_title(result), *tables, _gap_text(result)])


def report(result: dict[str, Any], folder: Path) -> str:
    """Draw Figures 14 and 18 in the folder, and return the result as text."""
    from cfglab import plots

    plots.heat_maps(
        folder / "diversity.png",
        _title(result),
        {side: _grid(result, side) for side in ("model", "truth")},
        x="down to level",
        y="symbol",
        unit="log10 of the distinct count",
    )
    symbols = list(result["marginals"]["model"])
    if symbols:  # a grammar of two levels has no symbol between its root and its terminals
        model_p = np.array(list(result["marginals"]["model"].values()))
        true_p = np.array(list(result["marginals"]["truth"].values()))
        length = model_p.shape[1]
        positions = plots.sparse_labels(length, every=50 if length > 100 else 10, first=1)
        maps = {"model": model_p, "truth": true_p, "the difference": abs(model_p - true_p)}
        plots.heat_maps(
            folder / "marginals.png",
            _gap_text(result),
            {name: plots.Grid(p, symbols, positions) for name, p in maps.items()},
            x="position i",
            y="symbol a",
            unit="p",
            style="",
        )
    return to_text(result)


def _grid(result: dict[str, Any], side: str) -> "Grid":
    """One side's counts, with a row for each symbol and a column for each lower level."""
    from cfglab.plots import Grid

    symbols = list(dict.fromkeys(entry["symbol"] for entry in result["diversity"]))
    levels = sorted({entry["to_level"] for entry in result["diversity"]})
    values = np.full((len(symbols), len(levels)), np.nan)
    texts = [[""] * len(levels) for _ in symbols]
    for entry in result["diversity"]:
        row = symbols.index(entry["symbol"])
        column = levels.index(entry["to_level"])
        counts = entry[side]
        values[row, column] = np.log10(max(counts["distinct"], 1))
        texts[row][column] = f"{counts['distinct']} ({counts['collisions']})"
    return Grid(values, symbols, levels, texts)


def _title(result: dict[str, Any]) -> str:
    samples = result["diversity_samples"]
    return f"Distinct expansions of each symbol (and collisions), in {samples:,} valid strings"


def _gap_text(result: dict[str, Any]) -> str:
    return (
        f"The marginals p(a, i) differ by at most {result['marginal_gap']:.3f}; "
        f"two draws from the grammar, by {result['marginal_gap_by_chance']:.3f}"
    )
