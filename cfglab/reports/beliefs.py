"""The contents of beliefs.json as a table and a figure."""

from pathlib import Path
from typing import Any

import numpy as np

from cfglab import plots

LAST_TOKENS = 8  # how many the baseline under the key "last_tokens" reads


def draw(result: dict[str, Any], folder: Path) -> None:
    """beliefs.png, from the contents of beliefs.json."""
    rows = _rows(result)
    values = [[np.nan if s["r2"] is None else s["r2"] for s in row] for row in rows.values()]
    grid = plots.Grid(values, list(rows), list(result["last_tokens"]))
    best = _best_layers(result["layers"])
    title = (
        f"{result['data']}, step {result['step']:,}: a linear map reads the exact belief from each "
        f"level's best layer with R² {_range_text(best)}, against "
        f"{_range_text(rows['untrained, best layer'])} untrained and "
        f"{_range_text(list(result['last_tokens'].values()))} from the last {LAST_TOKENS} tokens"
    )
    plots.heat_maps(
        folder / "beliefs.png",
        title,
        {"": grid},
        x="level",
        y="what the map reads",
        unit="R² on fresh strings",
        style=".2f",
        limits=(0, 1),
    )


def _rows(result: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """The rows of the table and of the figure, each with a score for each level."""
    rows = {f"layer {n}": list(layer.values()) for n, layer in enumerate(result["layers"])}
    rows["untrained, best layer"] = _best_layers(result["untrained_layers"])
    rows[f"last {LAST_TOKENS} tokens"] = list(result["last_tokens"].values())
    rows["true next token"] = list(result["next_token"].values())
    return rows


def _best_layers(layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each level, its highest score on any layer."""
    return [max((layer[n] for layer in layers), key=lambda s: s["r2"] or 0) for n in layers[0]]


def _range_text(scores: list[dict[str, Any]]) -> str:
    values = [score["r2"] for score in scores if score["r2"] is not None]
    return f"{min(values):.2f} to {max(values):.2f}" if values else "undefined"


def as_text(result: dict[str, Any]) -> str:
    def cell(score: dict[str, Any]) -> str:
        if score["r2"] is None:
            return ""
        interval = score["r2_interval"]
        return f"{score['r2']:.3f}" + (f" ±{interval[1] - score['r2']:.3f}" if interval else "")

    heading = (
        "{run}: {data}, step {step:,}; fitted on {fit_samples:,} strings, and scored on "
        "{samples:,} others; ± covers the 95% interval"
    ).format(**result)
    if result["truncated"]:
        heading += f"\n{result['truncated']:,} strings overran the context; scores cover what fits"
    rows = _rows(result)
    texts = [[cell(score) for score in row] for row in rows.values()]
    grid = plots.Grid(None, list(rows), list(result["last_tokens"]), texts)
    return heading + "\n\n" + plots.table("R² of the belief", grid)
