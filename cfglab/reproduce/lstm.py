"""The page's section on the second paper, in which an LSTM learns to close brackets.

It reads the JSON files that dyck.py writes. A number over seeds is a spread, and a key is text.
"""

from pathlib import Path

from cfglab import plots
from cfglab.brackets import MEASURES
from cfglab.brackets.report import REPORTS
from cfglab.brackets.results import TOLERANCE
from cfglab.reproduce.tables import Found, Part, Result, mean, read, table, with_range

_PAPERS_ERROR = {50: "0.38", 20: "1"}  # in percent, by units
_PAPERS_RATIO = {("distance", 10): "5.4", ("depth", 10): "5.9"}  # on the regular split


def study(found: Found, figures: Path) -> list[Part]:
    """Sections 4.4 to 4.7."""
    (folder,) = found["lstm"]
    sizes = read(folder, "dyck_sizes")
    generalisation = read(folder, "dyck_generalisation")
    transformer = read(folder, "dyck_transformer")

    splits_figure = figures / "dyck_generalisation.png"
    REPORTS["generalisation"].draw(generalisation, splits_figure)
    return [
        f"An LSTM predicts each closing bracket's type. Seeds: {len(generalisation['seeds'])}.",
        _error_table(read(folder, "dyck"), generalisation),
        *_memory(sizes, figures / "dyck_memory.png"),
        "A split leaves some distances or depths out of training: every other one (regular), a "
        "random half, or the highest (extrapolation). The control trains on all.",
        _ratio_table(generalisation),
        _extrapolation_table(generalisation),
        splits_figure,
        _transformer_text(transformer),
        _decoder_table(read(folder, "dyck_decoders")["rows"][-1]),
    ]


def _error_table(one: Result, generalisation: Result) -> str:
    rows = [
        [
            f"{row['hidden']} units",
            _PAPERS_ERROR.get(row["hidden"], ""),
            with_range(row["short_first"], ".2f", scale=100),
            with_range(row["long_only"], ".2f", scale=100),
        ]
        for row in generalisation["initialisation"]
    ]
    label = f"{one['hidden']} units, {one['steps']:,} steps"
    rows.append([label, _PAPERS_ERROR.get(one["hidden"], ""), mean(one, "error", ".3f", 100), ""])
    return table(["error, %", "paper", "ours", "without the short-sentence start"], rows)


def _memory(sizes: Result, figure: Path) -> list[Part]:
    rows = []
    panels = {}
    reaches = []
    for measure in MEASURES:
        if fits := sizes[f"growth_with_{measure}"]:
            by_seed = [fit for fit in sizes[f"growth_by_seed_with_{measure}"] if fit]
            in_favour = sum(fit["exponential"] > fit["power_law"] for fit in by_seed)
            r_squared = [f"{fits['exponential']:.2f}", f"{fits['power_law']:.2f}"]
            rows.append([measure, *r_squared, f"{in_favour}/{len(by_seed)}"])
        if needed := sizes[f"units_by_{measure}"]:
            values = [int(value) for value in needed]
            panels[f"the closing bracket's {measure}"] = {
                f"{key} seed": (values, [units[end] for units in needed.values()])
                for key, end in (("worst", "high"), ("best", "low"), ("median", "median"))
            }
            reaches.append(f"{needed[str(values[-1])]['median']:g} up to {measure} {values[-1]}")

    parts: list[Part] = []
    if rows:
        head = ["memory by", "exponential, R²", "power law, R²", "seeds favouring exponential"]
        parts += ["Paper: the units needed grow exponentially.", table(head, rows)]
    if panels:
        title = f"The units that an LSTM needs for {TOLERANCE:.0%} error: {', and '.join(reaches)}"
        plots.lines(figure, title, panels, x=None, y="hidden units")
        parts.append(figure)
    return parts


def _ratio_table(generalisation: Result) -> str:
    """The regular split, for the paper's size and for the largest."""
    largest = max(row["hidden"] for row in generalisation["rows"])
    rows = []
    for row in generalisation["rows"]:
        key = row["measure"], row["hidden"]
        if row["split"] == "regular" and (key in _PAPERS_RATIO or row["hidden"] == largest):
            ratios = [with_range(row["ratio"]), with_range(row["ratio_to_control"])]
            rows.append([f"{key[0]}, {key[1]} units", _PAPERS_RATIO.get(key, ""), *ratios])
    return table(["regular split, error", "paper, out/in", "ours, out/in", "out/control"], rows)


def _extrapolation_table(generalisation: Result) -> str:
    """Errors and not ratios, since a model hardly ever errs on the short distances."""
    columns = ("in_sample", "out_of_sample", "control")
    largest = max(row["hidden"] for row in generalisation["rows"])
    rows = [
        [row["measure"], *(with_range(row[column], ".2f", scale=100) for column in columns)]
        for row in generalisation["rows"]
        if (row["split"], row["hidden"]) == ("extrapolation", largest)
    ]
    return table([f"extrapolation, {largest} units, error, %", "in", "out", "control"], rows)


def _transformer_text(transformer: Result) -> str:
    rows = [row for row in transformer["rows"] if row["model"] == "transformer"]
    ratios = [row["ratio_to_control"]["median"] for row in rows]
    return f"A small transformer errs {min(ratios):.0f} to {max(ratios):.0f} times its control."


def _decoder_table(row: Result) -> str:
    def error(relevance: str, k: int) -> str:
        return with_range(row[relevance][str(k)], scale=100)

    depth_errors = [with_range(row["depth_error"]), with_range(row["depth_error_of_constant"])]
    rows = [
        ["4th-last bracket, open, %", "1.8", error("relevant", 4), "50"],
        ["4th-last, closed, %", "33", error("irrelevant", 4), "50"],
        ["10th-last, closed, %", "50", error("irrelevant", 10), "50"],
        ["depth", "", *depth_errors],
    ]
    return table([f"error decoding {row['hidden']} units", "paper", "ours", "guessing"], rows)
