"""The contents of patching.json as tables and a figure."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from cfglab import plots

_CURVES = {
    "last_token": "last token",
    "other_position": "another token of the subtree",
    "same_nonterminal": "last token, same nonterminal",
    "untrained": "last token, untrained model",
}


@plots.needs_matplotlib
def draw(result: dict[str, Any], folder: Path) -> None:
    """patching.png, with a panel for each level."""
    path = folder / "patching.png"
    levels = result["levels"]
    effects = [f"{s['last_token'][0]['effect']:.2f} on {name}" for name, s in levels.items()]
    title = (
        f"{result['data']}, step {result['step']:,}: all the states of a subtree's last token move "
        f"the later predictions this share of the way to the second string's: {', '.join(effects)}"
    )
    count = len(levels) + 1  # the last panel holds the legend
    across = 2 if count == 4 else min(count, 3)
    down = math.ceil(count / across)
    with plots.new_figure(path, title, width=3.6 * across, height=0.8 + 2.8 * down) as figure:
        *panels, legend = plots.add_panels(figure, count, across)
        for axes, (name, scores) in zip(panels, levels.items(), strict=True):
            _draw_level(axes, scores)
            axes.set_title(f"{name}: " + "\n".join(_about_pairs(scores)))
            axes.sharey(panels[0])
        panels[0].autoscale(axis="y")
        legend.axis("off")
        entries = panels[0].get_legend_handles_labels()
        legend.legend(*entries, loc="center", frameon=False, title="with 95% intervals")


def _draw_level(axes: Any, scores: dict[str, Any]) -> None:
    layers = np.arange(len(scores["last_token"]))
    for (key, label), colour, marker in zip(_CURVES.items(), plots.COLOURS, "os^x", strict=False):
        effects = [entry["effect"] for entry in scores[key]]
        axes.plot(layers, effects, color=colour, marker=marker, markersize=4, label=label)
        if scores[key][0]["effect_interval"]:
            low, high = np.transpose([entry["effect_interval"] for entry in scores[key]])
            axes.fill_between(layers, low, high, color=colour, alpha=0.2, linewidth=0)
    reference = [scores["second_string"]["effect"]] * len(layers)
    axes.plot(layers, reference, "k--", linewidth=1, label="reading the second string itself")
    axes.set(xlabel="first patched layer (0: embeddings)", ylabel="effect on later predictions")
    axes.set_xticks(layers)
    axes.grid(alpha=0.25)


def _about_pairs(scores: dict[str, Any]) -> list[str]:
    kind = "whole strings" if scores["whole"] else "prefixes"
    phrases = [f"{scores['pairs']} pairs of {kind}"]
    if scores["identical_twins"]:
        phrases.append(f"same nonterminal: same tokens too in {scores['identical_twins']}")
    if scores["truncated"]:
        phrases.append(f"{scores['truncated']} cut short by the context")
    return phrases


def effect_text(entry: dict[str, Any]) -> str:
    """An effect with its margin, here and on the results page."""
    if entry["effect"] is None:
        return "undefined"
    effect = round(entry["effect"], 2) + 0.0  # adding 0.0 turns -0.0 into 0.0
    interval = entry["effect_interval"]
    margin = f" ±{interval[1] - entry['effect']:.2f}" if interval else ""
    return f"{effect:.2f}{margin}"


def as_text(result: dict[str, Any]) -> str:
    parts = ["{run}: {data}, step {step:,}; ± covers the 95% interval".format(**result)]
    for name, scores in result["levels"].items():
        lines = [
            f"{name}: " + "; ".join(_about_pairs(scores)),
            f"reading the second string: {effect_text(scores['second_string'])} on later "
            f"predictions, {effect_text(scores['own_prediction'])} at the subtree's last token",
        ]
        texts = [[effect_text(entry) for entry in scores[key]] for key in _CURVES]
        grid = plots.Grid(None, list(_CURVES.values()), range(len(texts[0])), texts)
        parts.append("\n".join([*lines, plots.table("later predictions; from layer", grid)]))
    return "\n\n".join(parts)
