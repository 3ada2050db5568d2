"""A sweep's rows as a table, as CSV, and as a figure of the scores against one setting.

python -m cfglab evaluate runs/sweep/* --against lr
"""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cfglab import plots
from cfglab.intervals import spread_text
from cfglab.reports import scores
from cfglab.sweep import Row, Scored, follows, in_order

# The table


def table(rows: Sequence[Row], scored: Sequence[Scored]) -> str:
    """A line for each row. Whatever needs words comes before the table, or after it."""
    cells = [_cells(row) for row in rows]
    columns = _all_keys(cells)
    lines = [columns, *([each.get(column, "") for column in columns] for each in cells)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    body = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    heading = dict.fromkeys(text for run in scored for text in scores.about_test(run.result))
    return "\n".join([*heading, *body, "", *_notes(rows, scored)])


def _cells(row: Row) -> dict[str, str]:
    first = row.runs[0]
    cells = {name: _shown(value) for name, value in row.settings.items()}
    cells["seeds"] = str(len(row.runs))
    cells["parameters"] = f"{first.result['parameters']:,}"
    cells["KL"] = _score_text(row, "kl", ".5f")
    cells["n-gram KL"] = f"{row.spread('ngram_kl')['median']:.5f}"
    if "between" in first.result["baselines"]:
        cells["between"] = _between(row)
    for name in first.measures:
        if "accuracy" in name:
            label = name.replace("_accuracy", "").replace("_t", " at T ")
            cells[f"{label}, %"] = _score_text(row, name, ".1f", scale=100)
    return cells


def _score_text(row: Row, name: str, style: str, scale: float = 1) -> str:
    if len(row.runs) > 1:
        return spread_text(row.spread(name), style, scale)
    value, interval = row.runs[0].measures[name]
    if interval is None:
        return f"{scale * value:{style}}"
    margin = max(abs(end - value) for end in interval)
    return f"{scale * value:{style}} ±{scale * margin:{style}}"


def _between(row: Row) -> str:
    """The two learners between which all of the row's seeds lie."""
    by_kl = sorted(row.runs, key=lambda run: run.result["kl"])
    baselines = by_kl[-1].result["baselines"]
    worse, _ = baselines["between"]
    _, better = by_kl[0].result["baselines"]["between"]
    names = {None: "none", baselines["levels"][0]["level"]: "tokens", 1: "all"}
    return ", ".join(names.get(level, f"NT{level}") for level in (worse, better))


def _notes(rows: Sequence[Row], scored: Sequence[Scored]) -> list[str]:
    pooled = [run for row in rows for run in row.runs]
    counts = _or({run.result["samples"] for run in pooled})
    cuts = _or({run.result["completions"][-1]["cut"] for run in pooled})
    notes = [f"Each run is scored on {counts} strings. A prompt has {cuts} tokens."]
    if any(len(row.runs) > 1 for row in rows):
        notes.append("Several seeds show their median (and their range).")
    if any(len(row.runs) == 1 for row in rows):
        notes.append("One seed shows ± its 95% interval over the strings.")
    if any("between" in run.result["baselines"] for run in pooled):
        notes.append(
            "The KL lies `between` those of two learners. Each knows the grammar up to a level: "
            "from the tokens' frequencies, through the NTs, to all of it."
        )

    runs_by_remark = defaultdict(list)
    for run in pooled:
        for remark in scores.remarks(run.result, run.training):
            runs_by_remark[remark].append(run.result["run"])
    for remark, names in runs_by_remark.items():
        notes.append(f"{'Every run' if len(names) == len(pooled) else ', '.join(names)}: {remark}.")
    for run in scored:
        if run not in pooled:
            notes.append(f"{run.result['run']} is a copy of another run, and is counted once.")
    return notes


def _or(numbers: set[int]) -> str:
    return " or ".join(f"{number:,}" for number in sorted(numbers))


def _shown(value: Any) -> str:
    if value is None or value == ():
        return "-"
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _all_keys(records: Sequence[dict[str, Any]]) -> list[str]:
    fullest_first = sorted(records, key=len, reverse=True)
    return list(dict.fromkeys(key for record in fullest_first for key in record))


def label(settings: dict[str, Any]) -> str:
    """Settings in a few words, for a legend."""
    return ", ".join(f"{name} {_shown(value)}" for name, value in settings.items())


def and_with_it(followers: Sequence[str]) -> str:
    """Follows a setting's name, so that it gets no credit for those that change along with it."""
    if len(followers) > 3:
        return f" (and with it {len(followers)} other settings)"
    return f" (and with it {', '.join(followers)})" if followers else ""


# CSV


def pooled_csv(rows: Sequence[Row]) -> str:
    """The table's rows. Each score has its median over the seeds, its `_min` and its `_max`."""
    records = []
    for row in rows:
        first = row.runs[0]
        record = row.settings | {"seeds": len(row.runs), "parameters": first.result["parameters"]}
        for name in first.measures:
            spread = row.spread(name)
            record[name] = spread["median"]
            record[f"{name}_min"] = spread["low"]
            record[f"{name}_max"] = spread["high"]
        if "between" in first.result["baselines"]:
            record["between"] = _between(row)
        records.append(record)
    return _csv(records)


def runs_csv(rows: Sequence[Row]) -> str:
    """A line for each run. Each score has the `_low` and `_high` ends of its 95% interval."""
    records = []
    for row in rows:
        for run in row.runs:
            record = {"run": run.result["run"], **row.settings, "seed": run.training["seed"]}
            record |= {key: run.result[key] for key in ("parameters", "step", "samples")}
            for name, (value, interval) in run.measures.items():
                record[name] = value
                record[f"{name}_low"], record[f"{name}_high"] = interval or (None, None)
            records.append(record)
    return _csv(records)


def _csv(records: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _all_keys(records), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({key: _field(value) for key, value in record.items()} for record in records)
    return text.getvalue()


def _field(value: Any) -> Any:
    """A spreadsheet takes =A1 for a formula and 1-2 for a date, unless a ' comes first."""
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    if isinstance(value, str) and not (value[:1].isalpha() or value.startswith(("/", "./", "../"))):
        return f"'{value}"
    return value


# The figure


@plots.needs_matplotlib
def draw(rows: Sequence[Row], against: str, path: Path) -> None:
    """KL and accuracy against one setting, with a line for each choice of the other settings."""
    settings = [row.settings for row in rows]
    others = [name for name in settings[0] if name != against]
    followers = [name for name in others if follows(settings, name, against)]
    lines = defaultdict(list)
    for row in sorted(rows, key=lambda row: in_order(row.settings[against])):
        own = {name: row.settings[name] for name in others if name not in followers}
        lines[label(own) or "the model"].append(row)

    values = sorted({each[against] for each in settings}, key=in_order)
    is_number = all(type(value) in (int, float) for value in values)
    x_of = {value: value if is_number else place for place, value in enumerate(values)}
    x_label = against + and_with_it(followers)
    best = min(rows, key=lambda row: row.spread("kl")["median"])
    its_own = {name: value for name, value in best.settings.items() if name not in followers}
    finding = f"The KL is lowest, at {best.spread('kl')['median']:.3g}, with {label(its_own)}"
    key = "Lines are medians over the seeds. A band is their range, or one seed's 95% interval"
    title = "\n".join([finding, *scores.about_test(best.runs[0].result), key])

    with plots.new_figure(path, title, width=9.2, height=4.2) as figure:
        kl_axes, accuracy_axes = plots.add_panels(figure, 2, across=2)
        legend = {}
        for number, (name, line) in enumerate(lines.items()):
            xs = [x_of[row.settings[against]] for row in line]
            dashes, colour = divmod(number, len(plots.COLOURS))
            style = {"color": plots.COLOURS[colour], "linestyle": ("-", "--", "-.")[dashes % 3]}
            legend[name] = _draw_band(kl_axes, xs, line, "kl", style)
            _draw_band(accuracy_axes, xs, line, "accuracy", style, scale=100)
            ngram = [row.spread("ngram_kl")["median"] for row in line]
            # Lines on one grammar share their baseline.
            shade = style["color"] if "data" in set(others) - set(followers) else "grey"
            (dotted,) = kl_axes.plot(xs, ngram, color=shade, linestyle=":", marker="_")
        legend["n-grams"] = dotted

        kl_axes.set(ylabel="KL, nats per token", yscale="log")
        plots.label_log_ticks(kl_axes.yaxis)
        accuracy_axes.set(ylabel="accuracy, %", ylim=(-2, 102))
        for axes in (kl_axes, accuracy_axes):
            if is_number and 0 < 4 * values[0] <= values[-1]:
                axes.set_xscale("log")
                axes.set_xticks([], minor=True)
            axes.set_xticks(list(x_of.values()), labels=map(_shown, values))
            axes.set(xlabel=x_label)
            axes.margins(x=0.08)
            axes.grid(alpha=0.25)
        place = {"loc": "outside lower center", "ncols": min(len(legend), 3)}
        figure.legend(legend.values(), legend, frameon=False, fontsize=8, **place)


def _draw_band(
    axes: Any,
    xs: list[float],
    rows: list[Row],
    measure: str,
    style: dict[str, str],
    scale: float = 1,
) -> Any:
    median = scale * np.array([row.spread(measure)["median"] for row in rows])
    low, high = scale * np.array([_band(row, measure) for row in rows]).T
    axes.fill_between(xs, low, high, color=style["color"], alpha=0.2)
    (line,) = axes.plot(xs, median, marker="o", markersize=4, **style)
    return line


def _band(row: Row, measure: str) -> tuple[float, float]:
    interval = row.runs[0].measures[measure].interval
    if len(row.runs) == 1 and interval:
        return interval
    spread = row.spread(measure)
    return spread["low"], spread["high"]
