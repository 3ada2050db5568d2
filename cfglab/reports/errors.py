"""The contents of errors.json as tables and figures."""

from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from cfglab import plots

_SPLITS = {
    "by_level": "the highest level just closed",
    "by_nonterminal": "the highest nonterminal just closed",
    "by_position": "tokens read",
}
_UNITS = {"kl": "KL, nats per token", "impossible": "probability of impossible tokens"}
_MOST_BARS = 30
_Split = dict[str, dict[str, Any]]  # the numbers of each group of positions, by its name


@plots.needs_matplotlib
def draw(result: dict[str, Any], folder: Path) -> None:
    """From the contents of errors.json: errors.png and, given snapshots, errors_snapshots.png."""
    _draw_parts(result, folder / "errors.png")
    if result["snapshots"]:
        _draw_snapshots(result, folder / "errors_snapshots.png")


def _draw_parts(result: dict[str, Any], path: Path) -> None:
    splits = {key: _largest(result[key]) for key in _SPLITS if result[key]}
    first = next(iter(splits))
    name, worst = max(result[first].items(), key=lambda item: item[1]["kl_part"])
    title = (
        f'{result["data"]}, step {result["step"]:,}: by {_SPLITS[first]}, "{name}" has the largest '
        f"part of the KL, {worst['kl_part']:.2g} of {result['kl']:.2g} nats, on "
        f"{worst['share']:.0%} of the positions"
    )
    widths = [len(groups) + 3 for groups in splits.values()]
    with plots.new_figure(path, title, width=1 + 0.22 * sum(widths), height=6.5) as figure:
        panels = figure.subplots(2, len(splits), squeeze=False, sharex="col", width_ratios=widths)
        for row, (error, unit) in zip(panels, _UNITS.items(), strict=True):
            row[0].set_ylabel(unit)
            for axes, groups in zip(row, splits.values(), strict=True):
                _draw_bars(axes, list(groups.values()), error, total=result[error])
        for axes, (key, groups) in zip(panels[-1], splits.items(), strict=True):
            axes.set_xticks(range(len(groups)), labels=list(groups), rotation=90, fontsize=8)
            left_out = len(result[key]) - len(groups)
            axes.set_xlabel(_SPLITS[key] + (f" (and {left_out} smaller)" if left_out else ""))
        entries = panels[0, 0].get_legend_handles_labels()
        figure.legend(*entries, loc="outside lower center", ncols=2, frameon=False)


def _draw_bars(axes: Any, groups: list[dict[str, Any]], error: str, total: float) -> None:
    parts = [group[f"{error}_part"] for group in groups]
    label = "part of the total, with its 95% interval"
    axes.bar(range(len(groups)), parts, color=plots.COLOURS[0], label=label)
    for n, group in enumerate(groups):
        if group[f"{error}_part_interval"]:
            axes.vlines(n, *group[f"{error}_part_interval"], color="black", linewidth=1)
    even = [total * group["share"] for group in groups]
    label = "the part if every position erred alike"
    axes.plot(even, "D", color=plots.COLOURS[4], markersize=4, label=label)


def _draw_snapshots(result: dict[str, Any], path: Path) -> None:
    history = result["snapshots"]
    steps = [snapshot["step"] for snapshot in history]
    title = f"{result['data']}: {_order_text(result)}"
    with plots.new_figure(path, title, width=10, height=4.2) as figure:
        rules, kl = figure.subplots(1, 2)
        for level, colour in zip(result["learned_at"], cycle(plots.COLOURS)):
            style = {"color": colour, "marker": "o", "markersize": 3}
            fits = [snapshot["rules"][level] for snapshot in history]
            rules.plot(steps, [fit["learned"] for fit in fits], label=level, **style)
            if fits[0]["learned_interval"]:
                low, high = np.transpose([fit["learned_interval"] for fit in fits])
                rules.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
            kl.plot(steps, [snapshot["kl_mean"].get(level) for snapshot in history], **style)
        rules.set(ylabel="share of the level's rules learned\n(95% interval)")
        kl.set(ylabel="mean KL, in nats,\nwhere the level has just closed")
        kl.set_yscale("log")
        plots.label_log_ticks(kl.yaxis)
        for axes in (rules, kl):
            axes.set(xscale="log", xlabel="training step")
            axes.set_xticks(steps, labels=steps, rotation=90, fontsize=8)
            axes.set_xticks([], minor=True)
            axes.grid(alpha=0.25)
        figure.legend(loc="outside right center", frameon=False)


def _largest(groups: _Split) -> _Split:
    """As many groups as a figure can show: those with the most KL, in their own order."""
    kept = sorted(groups, key=lambda name: -groups[name]["kl_part"])[:_MOST_BARS]
    return {name: entry for name, entry in groups.items() if name in kept}


def _order_text(result: dict[str, Any]) -> str:
    learned_at = result["learned_at"]
    steps = sorted({step for step in learned_at.values() if step is not None})
    phrases = []
    for step in [*steps, None]:
        levels = ", ".join(level for level in learned_at if learned_at[level] == step)
        if levels:
            phrases.append(f"{levels} not yet" if step is None else f"{levels} from step {step:,}")
    return "the levels whose rules are at least half learned: " + "; ".join(phrases)


def as_text(result: dict[str, Any]) -> str:
    def with_margin(entry: dict[str, Any], key: str, style: str = ".6f") -> str:
        if entry[key] is None:
            return "undefined"
        interval = entry.get(f"{key}_interval")
        margin = f" ±{abs(interval[1] - entry[key]):{style}}" if interval else ""
        return f"{entry[key]:{style}}{margin}"

    lines = [
        "{run}: {data}, step {step:,}; {samples:,} fresh strings; ".format(**result)
        + "± covers the 95% interval",
        *(f"{unit}: {with_margin(result, name)}" for name, unit in _UNITS.items()),
    ]
    if result["truncated"]:
        lines.append(f"{result['truncated']:,} strings overran the context; this covers what fits")
    keys = ["kl_part", "kl_mean", "impossible_part", "impossible_mean"]
    columns = ["positions", "part of the KL", "mean KL", "part of impossible", "mean impossible"]
    for split, corner in _SPLITS.items():
        if result[split]:
            texts = [
                [f"{entry['share']:.1%}", *(with_margin(entry, key) for key in keys)]
                for entry in result[split].values()
            ]
            grid = plots.Grid(None, list(result[split]), columns, texts)
            lines += ["", plots.table(corner, grid)]
    if result["rules"]:
        history = result["snapshots"] or [result]
        texts = [
            [with_margin(fit, "learned", ".2f") for fit in h["rules"].values()] for h in history
        ]
        rows = [f"step {h['step']:,}" for h in history]
        grid = plots.Grid(None, rows, list(result["rules"]), texts)
        lines += ["", plots.table("share of the rules learned", grid)]
    if result["snapshots"]:
        lines += ["", _order_text(result)]
    return "\n".join(lines)
