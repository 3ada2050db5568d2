"""The tables and figures of Appendix B, from the result of diversity.compare."""

from pathlib import Path
from typing import Any

import numpy as np

from cfglab import plots


def to_text(result: dict[str, Any]) -> str:
    """Figure 14's tables, and the gap between the marginals."""
    tables = [plots.table(f"{side}, to level", _grid(result, side)) for side in ("model", "truth")]
    return "\n\n".join([_title(result), *tables, _gap_text(result)])


def draw(result: dict[str, Any], folder: Path) -> None:
    """Figures 14 and 18."""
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


def _grid(result: dict[str, Any], side: str) -> plots.Grid:
    """One side's counts, with a row for each symbol and a column for each lower level."""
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
    return plots.Grid(values, symbols, levels, texts)


def _title(result: dict[str, Any]) -> str:
    samples = result["diversity_samples"]
    return f"Distinct expansions of each symbol (and collisions), in {samples:,} valid strings"


def _gap_text(result: dict[str, Any]) -> str:
    return (
        f"The marginals p(a, i) differ by at most {result['marginal_gap']:.3f}; "
        f"two draws from the grammar, by {result['marginal_gap_by_chance']:.3f}"
    )
