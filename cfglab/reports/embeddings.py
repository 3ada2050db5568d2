"""Result 10's sentence and figure: whether token embeddings group by their bags."""

from pathlib import Path
from typing import Any

import numpy as np

from cfglab import plots
from cfglab.implicit import grouping


def finding(result: dict[str, Any]) -> str:
    """implicit.grouping()'s result, as a sentence."""
    return (
        f"Embeddings group by {result['grouping']:.2f}: their correlation is "
        f"{result['within_bags']:.2f} within bags, and {result['between_bags']:.2f} between"
    )


def report(embeddings: np.ndarray, bags: list[str], folder: Path) -> str:
    """Draw Figure 11 in the folder, and return its finding."""
    # Tokens of one bag come first, then those of two, and so on. A label marks each group's middle.
    order = sorted(range(len(bags)), key=lambda token: (bags[token].count("+"), bags[token]))
    names = [bags[token] for token in order]
    middles = {names.index(name) + names.count(name) // 2 for name in set(names)}
    labels = [name if i in middles else "" for i, name in enumerate(names)]

    title = finding(grouping(embeddings, bags))
    correlation = np.atleast_2d(np.corrcoef(embeddings[order]))
    plots.heat_maps(
        folder / "embeddings.png",
        title,
        {"": plots.Grid(correlation, labels, labels)},
        x="tokens, by their bags",
        y="tokens, by their bags",
        unit="correlation",
        style="",
        limits=(-1, 1),
    )
    return title
