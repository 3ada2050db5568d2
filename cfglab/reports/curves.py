"""The training curves of several runs in one figure, with a colour for each row of their table.

python -m cfglab evaluate runs/cfg3b-* --figure curves.png
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cfglab import plots
from cfglab.reports.scores import ranges_in_words
from cfglab.reports.sweeps import and_with_it, label
from cfglab.sweep import Row, columns, follows, grammar_name

_Log = list[dict[str, Any]]  # the lines of a run's log.jsonl


def draw(
    rows: Sequence[Row], logs: Mapping[str, _Log], ngram_kls: Mapping[str, float | None], path: Path
) -> None:
    """A panel for each set of held-out strings, with a line for each run. The maps are by run."""
    everyone = [run for row in rows for run in row.runs]
    by_held_out = defaultdict(list)
    for row in rows:
        first = row.runs[0]
        held_out = ", ".join([grammar_name(first, everyone), *ranges_in_words(first.training)])
        by_held_out[held_out].append(row)

    panels = {}
    findings = []
    for held_out, rivals in by_held_out.items():
        has_kl = not rivals[0].runs[0].training["lengths"]  # training under --lengths logs none
        key, measure = ("kl", "KL") if has_kl else ("loss", "loss")
        lines = {}
        final = {}
        leaders, followers = _telling_settings(rivals)
        for row in rivals:
            name = _name(row, leaders)
            seeds_logs = [logs[run.result["run"]] for run in row.runs]
            lines[name] = _as_one_line(seeds_logs, key)
            final[name] = np.median([log[-1][key] for log in seeds_logs])
        lowest = min(final, key=lambda name: final[name])
        ends = "ends lowest, at" if len(rivals) > 1 else "ends at"
        winner = lowest + and_with_it(followers)
        findings.append(f"{held_out}: {winner} {ends} a median {measure} of {final[lowest]:.3g}")
        ngram_kl = ngram_kls[rivals[0].runs[0].result["run"]]
        if ngram_kl is not None:
            longest = max(np.nanmax(millions) for millions, _ in lines.values())
            lines["an n-gram model"] = ([0, longest], [ngram_kl, ngram_kl])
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


def _telling_settings(rows: Sequence[Row]) -> tuple[list[str], list[str]]:
    """The settings that tell these rows apart, and the others that differ, which those decide."""
    settings = [row.settings for row in rows]
    leaders: list[str] = []
    followers = []
    for name in columns(settings):
        if any(follows(settings, name, leader) for leader in leaders):
            followers.append(name)
        else:
            leaders.append(name)
    return leaders, followers


def _name(row: Row, shown: list[str]) -> str:
    name = label({key: row.settings[key] for key in shown}) or row.runs[0].result["pos"]
    return f"{name} ({len(row.runs)} seeds)" if len(row.runs) > 1 else name
