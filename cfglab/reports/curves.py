"""The training curves of several runs in one figure, with a colour for each setting.

Runs that differ only in their seed share a colour. evaluate.py draws this beside its table.

    python -m cfglab evaluate runs/cfg3b-* --figure curves.png
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_Log = list[dict[str, Any]]  # the lines of a run's log.jsonl
_MOST_FLAGS = 3  # in a line's label


@dataclass(frozen=True)
class Setting:
    """One way to train, with its seeds."""

    name: str  # the type of attention, or the user's layer
    flags: dict[str, Any]  # those of train.py that the seeds share
    held_out: str  # names the strings that it was scored on; curves on the same ones share a panel
    logs: list[_Log]  # one for each seed


def draw(settings: Sequence[Setting], path: Path) -> None:
    """A panel for each set of held-out strings, with a line for each run."""
    from cfglab import plots

    by_held_out = defaultdict(list)
    for setting in settings:
        by_held_out[setting.held_out].append(setting)

    panels = {}
    findings = []
    for held_out, rivals in by_held_out.items():
        has_kl = rivals[0].logs[0][0]["kl"] is not None  # training under --lengths logs none
        key, measure = ("kl", "KL") if has_kl else ("loss", "loss")
        lines = {}
        final = {}
        for label, setting in zip(_labels(rivals), rivals, strict=True):
            lines[label] = _as_one_line(setting.logs, key)
            final[label] = np.median([log[-1][key] for log in setting.logs])
        lowest = min(final, key=lambda label: final[label])
        ends = "ends lowest, at" if len(rivals) > 1 else "ends at"
        findings.append(f"{held_out}: {lowest} {ends} a median {measure} of {final[lowest]:.3g}")
        panels[f"{measure} on {held_out}"] = lines

    x = "training tokens, millions"
    y = "nats per held-out token"
    plots.lines(path, "\n".join(findings), panels, x=x, y=y, log_y=True)


def _as_one_line(logs: list[_Log], key: str) -> tuple[list[float], list[float]]:
    """The seeds' curves end to end. A NaN after each lifts the pen."""
    millions = []
    values = []
    for log in logs:
        millions += [line["tokens"] / 1e6 for line in log] + [np.nan]
        values += [line[key] for line in log] + [np.nan]
    return millions, values


def _labels(settings: Sequence[Setting]) -> list[str]:
    """Each setting's name, the flags that tell it from others of that name, and its seeds."""
    labels: list[str] = []
    for place, setting in enumerate(settings, start=1):
        namesakes = [other for other in settings if other.name == setting.name]
        differences = [
            _as_typed(flag, value)
            for flag, value in setting.flags.items()
            if value not in (None, ()) and any(other.flags[flag] != value for other in namesakes)
        ]
        label = " ".join([setting.name, *differences[:_MOST_FLAGS]])
        if len(setting.logs) > 1:
            label += f" ({len(setting.logs)} seeds)"
        if label in labels:  # what tells them apart is not shown
            label += f", setting {place}"
        labels.append(label)
    return labels


def _as_typed(flag: str, value: Any) -> str:
    """A setting, as it is written on the command line."""
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    if isinstance(value, tuple):
        return " ".join([f"--{flag}", *map(str, value)])
    return f"--{flag} {value}"
