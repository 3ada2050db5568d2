"""The page's sections on attention: Results 6 to 9.

Every `result` here is a run's attention_stats.json. Results 7 to 9 are each a table of B, the
attention less its mean at the same distance. The paper says which column is each row's highest.
"""

import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cfglab import plots
from cfglab.plots import Grid
from cfglab.reproduce import tables
from cfglab.reproduce.tables import Found, Part, Result, model_name, read, table

_OFFSETS = (-2, -1, 0, 1, 2)  # Result 7's
_PAIR_OFFSETS = (-1, 0, 1)  # Result 8's


def by_distance(found: Found, figures: Path) -> list[Part]:
    """Result 6: the heads differ in how far they look."""
    folders = found["inside"] + found["absolute"]
    rows = []
    for folder in folders:
        result = read(folder, "attention_stats")
        cells = [
            tables.with_margin(result["findings"][key], result["intervals"][key], ".0f")
            for key in ("least_median_distance", "greatest_median_distance")
        ]
        rows.append([model_name(folder), *cells])

    panels = {}
    for name, folder in tables.first_of_each_grammar(folders).items():
        result = read(folder, "attention_stats")
        beyond = np.array(result["by_head"]["beyond"], float)  # (layers, heads, distance)
        medians = (beyond > beyond[..., :1] / 2).sum(axis=-1) - 1
        panels[name] = Grid(medians, result["layers"], range(1, medians.shape[1] + 1))
    nearest = min(grid.values.min() for grid in panels.values())
    furthest = max(grid.values.max() for grid in panels.values())
    figure = figures / "attention_result6.png"
    title = f"A head's attention goes a median of {nearest} to {furthest} tokens back"
    plots.heat_maps(figure, title, panels, "head", "layer", unit="tokens back", style=".0f")
    return [
        "Paper: some heads look near and some far, even with absolute positions.",
        table(["median distance, tokens", "nearest head", "furthest head"], rows),
        figure,
    ]


def to_ends(found: Found, figures: Path) -> list[Part]:
    """Result 7: a key gets the most attention when it is the last token of a nonterminal."""

    def view(values: np.ndarray) -> Grid:
        return Grid(values, _levels(values), _OFFSETS)

    figure = figures / "attention_result7.png"
    x = "tokens from the key to the end"
    _draw(found, "to_ends", view, figure, "Attention to the last token of a subtree", 0, x, "level")
    return [
        "Attention is averaged over heads, less its mean at each distance. An ideal head reads "
        "only NT ends. Paper: it peaks at the NT end on every level.",
        _peaks_table(found, "to_ends", view, peak=0, corner="levels that peak"),
        figure,
    ]


def ends_to_ends(found: Found, figures: Path) -> list[Part]:
    """Result 8: attention is highest when the query and the key both end a nonterminal."""

    def view(values: np.ndarray) -> Grid:
        offsets = [f"{key},{query}" for key, query in itertools.product(_PAIR_OFFSETS, repeat=2)]
        return Grid(values.reshape(len(values), -1), _levels(values), offsets)

    figure = figures / "attention_result8.png"
    subject = "Attention between the last tokens of subtrees"
    x = "tokens to an end: from the key, from the query"
    _draw(found, "ends_to_ends", view, figure, subject, "0,0", x, "level")
    return [
        "Paper: it peaks when query and key are both NT ends.",
        _peaks_table(found, "ends_to_ends", view, peak="0,0", corner="levels that peak"),
        figure,
    ]


def adjacent_ends(found: Found, figures: Path) -> list[Part]:
    """Result 9: among those ends, the nearest gets the most. r = 0 is only a token and itself."""

    def view(values: np.ndarray) -> Grid:
        pairs = [f"{query}→{key}" for query, key in itertools.product(_levels(values), repeat=2)]
        from_r_1 = values.reshape(len(pairs), -1)[:, 1:]
        return Grid(from_r_1, pairs, range(1, from_r_1.shape[1] + 1))

    figure = figures / "attention_result9.png"
    subject = "Attention from one subtree's end to an earlier one's"
    x = "how many subtrees back"
    _draw(found, "adjacent_ends", view, figure, subject, 1, x, "query's level → key's level")
    return [
        "Paper: it peaks at the adjacent NT end.",
        _peaks_table(found, "adjacent_ends", view, peak=1, corner="pairs of levels that peak"),
        figure,
    ]


_View = Callable[[np.ndarray], Grid]  # lays out one head's averages, or their mean, as a table


def _levels(values: np.ndarray) -> list[str]:
    return [f"NT{level}" for level in range(2, 2 + len(values))]


def _mean_over_heads(arrays: Result, name: str) -> np.ndarray:
    return np.array(arrays[name], float).mean(axis=(0, 1))


def _peaks(grid: Grid, peak: object) -> tuple[int, int]:
    """In how many rows the column `peak` is the highest, of those that have it and another."""
    column = list(grid.columns).index(peak)
    hits = []
    for row in grid.values:
        others = np.delete(row, column)
        if np.isfinite(row[column]) and np.isfinite(others).any():
            hits.append(row[column] > np.nanmax(others))
    return sum(hits), len(hits)


def _peaks_table(found: Found, name: str, view: _View, peak: object, corner: str) -> str:
    rows = []
    for folder in found["inside"]:
        result = read(folder, "attention_stats")
        hits, count = _peaks(view(_mean_over_heads(result["by_head"], name)), peak)
        ideal_hits, ideal_count = _peaks(view(_mean_over_heads(result["ideal"], name)), peak)
        low, high = (round(share * count) for share in result["intervals"][f"{name}_peaks"])
        cells = [f"{hits}/{count}", f"{low}–{high}", f"{ideal_hits}/{ideal_count}"]
        rows.append([model_name(folder), *cells])
    return table([corner, "ours", "interval", "ideal head"], rows)


def _draw(
    found: Found, name: str, view: _View, figure: Path, subject: str, peak: object, x: str, y: str
) -> None:
    panels = {}
    for model, folder in tables.first_of_each_grammar(found["inside"]).items():
        grid = view(1000 * _mean_over_heads(read(folder, "attention_stats")["by_head"], name))
        hits, count = _peaks(grid, peak)
        panels[f"{model}: highest at {peak} in {hits} of {count} rows"] = grid
    title = (
        f"{subject}. A cell is the attention weight, less the mean weight at the same distance, "
        "averaged over all heads. NT2 is the level below the root"
    )
    plots.heat_maps(figure, title, panels, x, y, unit="excess weight × 1000")
