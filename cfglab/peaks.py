"""Do the averages of attention peak where the paper's do? (Results 6 to 9)

`stats` holds the arrays of attention_stats.Stats by name: vars(stats), or arrays(saved["by_head"])
for a saved result.

    hits, rows = views(stats)["7"].peaks(stats["to_ends"].mean(axis=(0, 1)))
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

Arrays = Mapping[str, np.ndarray]


def arrays(lists: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """From the nested lists of attention_stats.json, in which null stands for NaN."""
    return {name: np.array(values, float) for name, values in lists.items()}


def offsets(values: np.ndarray) -> range:
    """The offsets along the last axis, which has 0 in its middle."""
    furthest = values.shape[-1] // 2
    return range(-furthest, furthest + 1)


class View(NamedTuple):
    """One of Results 7 to 9 as a table for each head, whose rows are levels or pairs of levels."""

    name: str  # its field of Stats
    values: np.ndarray  # (layers, heads, rows, columns)
    rows: Sequence[object]
    columns: Sequence[object]
    peak: int  # the column that the paper says is highest
    x: str  # what the columns are

    def peaks(self, table: np.ndarray, among: int = 1) -> tuple[int, int]:
        """In how many rows the `peak` column is one of the `among` highest, and out of how many.

        A row counts only if it has a number in that column, and another to compare it with.
        """
        filled = np.isfinite(table)
        has_peak = filled[:, self.peak]
        has_another = filled.sum(axis=1) > 1
        rows = table[has_peak & has_another]
        at_peak = rows[:, [self.peak]]  # (rows, 1)
        rivals = (rows >= at_peak).sum(axis=1) - 1  # in each row, the other cells that are as high
        return int((rivals < among).sum()), len(rows)


def views(stats: Arrays) -> dict[str, View]:
    """Results 7, 8 and 9, by their numbers."""
    layers, heads, levels, _, r_limit = stats["adjacent_ends"].shape
    level_names = [f"NT{level}" for level in range(2, 2 + levels)]
    key_offsets = offsets(stats["to_ends"])
    offset_pairs = list(product(offsets(stats["ends_to_ends"]), repeat=2))
    to_ends = View(
        name="to_ends",
        values=stats["to_ends"],
        rows=level_names,
        columns=key_offsets,
        peak=key_offsets.index(0),
        x="the offset from the key to an end",
    )
    ends_to_ends = View(
        name="ends_to_ends",
        values=stats["ends_to_ends"].reshape(layers, heads, levels, len(offset_pairs)),
        rows=level_names,
        columns=[f"{key:+d},{query:+d}" for key, query in offset_pairs],
        peak=offset_pairs.index((0, 0)),
        x="the offsets from key and query to ends",
    )
    # The paper says that B is highest at r = 0, or at r = 1 where there is no r = 0. By its formula
    # r = 0 only where a token attends to itself, so the table starts at the adjacent end, r = 1.
    adjacent_ends = View(
        name="adjacent_ends",
        values=stats["adjacent_ends"].reshape(layers, heads, levels * levels, r_limit)[..., 1:],
        rows=[f"{query}→{key}" for query, key in product(level_names, level_names)],
        columns=range(1, r_limit),
        peak=0,
        x="the ends' distance r",
    )
    return {"7": to_ends, "8": ends_to_ends, "9": adjacent_ends}


def median_distances(stats: Arrays) -> np.ndarray:
    """For each layer and head, the furthest distance with over half its attention at or beyond."""
    total = stats["beyond"][..., :1]  # at distance 0 or beyond: below 1, since BOS is left out
    is_over_half = stats["beyond"] > total / 2  # true for p = 0, 1, ... up to the median
    return is_over_half.sum(axis=-1) - 1


def findings(stats: Arrays) -> dict[str, float]:
    """The results in brief: how far the heads look, and the shares of rows that peak as claimed."""
    distances = median_distances(stats)
    found = {
        "least_median_distance": float(distances.min()),
        "greatest_median_distance": float(distances.max()),
    }
    for view in views(stats).values():
        hits, rows = view.peaks(view.values.mean(axis=(0, 1)))
        found[f"{view.name}_peaks"] = hits / rows if rows else 0.0
    return found
