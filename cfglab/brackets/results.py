"""From dyck.py's trials to the results of Sennhauser and Berwick's sections 4.4 to 4.7.

A trial is one trained model. It holds its test brackets and its mistakes, counted at each
distance and at each embedded depth. The first part of this file turns an experiment's trials
into numbers, the second into text, and the third into figures. A number over several seeds is a
spread: the median, the lowest and the highest.

    python -m cfglab dyck --experiment sizes
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cfglab import plots
from cfglab.brackets import MEASURES, SPLITS
from cfglab.intervals import Spread, spread, spread_text
from cfglab.plots import Grid

Result = dict[str, Any]
TOLERANCE = 0.05  # the error that the memory demand allows
CONTROL = "The control is the error on the held-out brackets of a model that trained on them too."

_Curve = dict[int, float]  # such as the error at each distance
_FEWEST_BRACKETS = 200  # a distance or a depth with fewer test brackets is left out of the curves
_RELEVANCE = ("relevant", "irrelevant")
_PERCENT = 100


def one(trials: list[Result]) -> Result:
    """One model's error: in all, and at each distance and embedded depth."""
    (trial,) = trials
    settings = ("hidden", "seed", "steps", "sentences", "test_sentences")
    result = {key: trial[key] for key in (*settings, "parameters", "error", "error_interval")}
    result["depth_from"] = _depth_from(trial)
    for measure in MEASURES:
        result[f"error_by_{measure}"] = _error_curve(trial, measure)
    return result


def sizes(trials: list[Result]) -> Result:
    """Sections 4.4 and 4.5: the error at each number of hidden units, and the memory demand."""
    by_size = _grouped(trials, "hidden")
    result = _shared_settings(trials)
    result["error"] = {
        units: spread(trial["error"] for trial in group) for (units,), group in by_size.items()
    }
    smallest_size = min(result["error"])
    for measure in MEASURES:
        result[f"error_by_{measure}"] = {
            units: _median_curve([_error_curve(trial, measure) for trial in group])
            for (units,), group in by_size.items()
        }
        demands = _demand_of_each_seed(trials, measure)
        needed = {value: spread(each[value] for each in demands) for value in demands[0]}
        result[f"units_by_{measure}"] = needed
        result[f"growth_with_{measure}"] = growth(_rising_part(_medians(needed), smallest_size))
        result[f"growth_by_seed_with_{measure}"] = [
            growth(_rising_part(each, smallest_size)) for each in demands
        ]
    return result


def _rising_part(units: _Curve, smallest_size: int) -> _Curve:
    """The memory demand between its floor and its plateau, neither of which shows its growth.

    Where the smallest size is enough, the true demand may be lower. And once a size is enough for
    every longer clause that a sentence can hold, the demand cannot rise.
    """
    if not units:
        return {}
    plateau = max(units.values())
    plateau_starts = min(value for value in units if units[value] == plateau)
    return {v: n for v, n in units.items() if n > smallest_size and v <= plateau_starts}


def demand(errors: dict[int, dict[int, float]]) -> dict[int, int]:
    """Section 4.5's memory demand, from errors[units][value]. A value is a distance or a depth.

    It is the fewest units that are within the tolerance at that value and at every smaller one.
    """
    needed: dict[int, int] = {}
    for units, curve in sorted(errors.items()):
        for value, error in sorted(curve.items()):
            if error > TOLERANCE:
                break
            needed.setdefault(value, units)
    return needed


def _demand_of_each_seed(trials: list[Result], measure: str) -> list[_Curve]:
    """The memory demands, at the values that every seed reaches."""
    demands = []
    for group in _grouped(trials, "seed").values():
        errors = {trial["hidden"]: _error_curve(trial, measure) for trial in group}
        demands.append(demand(errors))
    reached = [value for value in demands[0] if all(value in needed for needed in demands)]
    return [{value: needed[value] for value in reached} for needed in demands]


def growth(units: dict[int, float]) -> dict[str, float] | None:
    """The R² of two straight lines through log(units), or None if there are too few sizes.

    Exponential growth is straight against the value, and a power law against its logarithm.
    """
    if len(set(units.values())) < 3:
        return None
    values = np.array(list(units))
    log_units = np.log(list(units.values()))
    return {
        "exponential": float(np.corrcoef(values, log_units)[0, 1] ** 2),
        "power_law": float(np.corrcoef(np.log(values), log_units)[0, 1] ** 2),
    }


def generalisation(trials: list[Result]) -> Result:
    """Section 4.6: the error in and out of sample, with a row for each model and split.

    Each trial has a control: the same model and seed, trained on every bracket.
    """
    unsplit = [trial for trial in trials if trial["split"] == "none"]
    short_first = [trial for trial in unsplit if trial.get("short_first", True)]
    long_only = [trial for trial in unsplit if not trial.get("short_first", True)]
    controls = _grouped(short_first, "model", "hidden", "seed")
    split = [trial for trial in trials if trial["split"] != "none"]
    row_keys = ("model", "hidden", "parameters", "split", "measure")

    rows = []
    for group in _grouped(split, *row_keys).values():  # a trial for each seed
        its_controls = [controls[t["model"], t["hidden"], t["seed"]][0] for t in group]
        row = {key: group[0][key] for key in row_keys}
        row |= _split_errors(group, its_controls)
        row |= _split_curves(group)
        rows.append(row)
    rows.sort(key=lambda row: (MEASURES.index(row["measure"]), SPLITS.index(row["split"])))
    initialisation = _initialisation(short_first, long_only)
    return _shared_settings(trials) | {"rows": rows, "initialisation": initialisation}


def _initialisation(short_first: list[Result], long_only: list[Result]) -> list[Result]:
    """Section 4.2: the error with and without a start on short sentences. A row for each size."""
    twins = _grouped(short_first, "hidden")
    return [
        {
            "hidden": units,
            "short_first": spread(trial["error"] for trial in twins[(units,)]),
            "long_only": spread(trial["error"] for trial in group),
        }
        for (units,), group in _grouped(long_only, "hidden").items()
    ]


def _split_errors(trials: list[Result], controls: list[Result]) -> Result:
    by_seed = defaultdict(list)
    for trial, control in zip(trials, controls, strict=True):
        counts = trial[f"by_{trial['measure']}"]
        control_counts = control[f"by_{trial['measure']}"]
        trained_on = np.isin(np.arange(len(counts["brackets"])), trial["in_sample"])

        in_sample = _pooled_error(counts, trained_on)
        out_of_sample = _pooled_error(counts, ~trained_on)
        control_error = _pooled_error(control_counts, ~trained_on)
        one_mistake = 1 / sum(counts["brackets"])  # the least divisor, to keep a ratio finite

        by_seed["in_sample"].append(in_sample)
        by_seed["out_of_sample"].append(out_of_sample)
        by_seed["control"].append(control_error)
        by_seed["ratio"].append(out_of_sample / max(in_sample, one_mistake))
        by_seed["ratio_to_control"].append(out_of_sample / max(control_error, one_mistake))
    result: Result = {name: spread(values) for name, values in by_seed.items()}
    beats_best = np.array(by_seed["in_sample"]) < min(by_seed["out_of_sample"])
    result["in_sample_beats_best"] = float(beats_best.mean())
    return result


def _pooled_error(counts: Result, chosen: np.ndarray) -> float:
    """The error over all the brackets at the chosen distances or depths."""
    wrong = np.array(counts["wrong"])[chosen].sum()
    total = np.array(counts["brackets"])[chosen].sum()
    return wrong / max(total, 1)


def _split_curves(trials: list[Result]) -> dict[str, _Curve]:
    inside, outside = [], []
    for trial in trials:
        curve = _error_curve(trial, trial["measure"])
        inside.append({v: error for v, error in curve.items() if v in trial["in_sample"]})
        outside.append({v: error for v, error in curve.items() if v not in trial["in_sample"]})
    return {"in_sample_curve": _median_curve(inside), "out_of_sample_curve": _median_curve(outside)}


def decoders(trials: list[Result]) -> Result:
    """Section 4.7: how well the depth and the past characters are read. A row for each size."""
    rows = []
    for (units,), group in _grouped(trials, "hidden").items():
        depths = [trial["depth_decoder"] for trial in group]
        row = {
            "hidden": units,
            "error": spread(trial["error"] for trial in group),
            "depth_error": spread(depth["error"] for depth in depths),
            "depth_error_of_constant": spread(depth["error_of_constant"] for depth in depths),
            "depth_guessed": _median_curve([dict(depth["guessed"]) for depth in depths]),
        }
        for relevance in _RELEVANCE:
            errors = np.array([trial["past_decoder"][relevance] for trial in group])  # (seeds, k)
            row[relevance] = {k: spread(seeds) for k, seeds in enumerate(errors.T, start=1)}
        rows.append(row)
    return _shared_settings(trials) | {"rows": rows}


def _shared_settings(trials: list[Result]) -> Result:
    seeds = sorted({trial["seed"] for trial in trials})
    shared = {key: trials[0][key] for key in ("steps", "sentences", "test_sentences")}
    return {"seeds": seeds} | shared | {"depth_from": _depth_from(trials[0])}


def _depth_from(trial: Result) -> str:
    return trial.get("depth_from", "sentence")  # version 0.1 knew no other, and did not record it


def _grouped(trials: list[Result], *keys: str) -> dict[tuple, list[Result]]:
    """The trials, by their values at these keys."""
    groups = defaultdict(list)
    for trial in trials:
        groups[tuple(trial[key] for key in keys)].append(trial)
    return groups


def _error_curve(trial: Result, measure: str) -> _Curve:
    """The error at each distance, or at each depth."""
    counts = trial[f"by_{measure}"]
    return {
        value: counts["wrong"][value] / total
        for value, total in enumerate(counts["brackets"])
        if total >= _FEWEST_BRACKETS
    }


def _median_curve(curves: list[_Curve]) -> _Curve:
    """At each x, the median over the curves that have it."""
    xs = sorted({x for curve in curves for x in curve})
    return {x: float(np.median([curve[x] for curve in curves if x in curve])) for x in xs}


def _medians(spreads: dict[int, Spread]) -> _Curve:
    return {x: seeds["median"] for x, seeds in spreads.items()}


# The results as text.


def _one_text(result: Result) -> str:
    text = f"{_one_finding(result)}, in {result['test_sentences']:,} test sentences"
    if result["error_interval"]:
        low, high = result["error_interval"]
        text += f" (95% interval {low:.3%} to {high:.3%})"
    return text


def _one_finding(result: Result) -> str:
    return f"{result['hidden']} units get {result['error']:.3%} of the closing brackets wrong"


def _sizes_text(result: Result) -> str:
    errors = _spread_table("units", {"error, %": result["error"]}, ".2f", scale=_PERCENT)
    parts = [_sizes_finding(result), errors]
    for measure in MEASURES:
        parts.append(_spread_table(measure, {"units needed": result[f"units_by_{measure}"]}, "g"))
        parts.append(growth_text(result, measure))
    return "\n\n".join(parts)


def _sizes_finding(result: Result) -> str:
    units = max(result["error"], key=int)
    return f"{units} units get {result['error'][units]['median']:.2%} of the closing brackets wrong"


def growth_text(r: Result, measure: str) -> str:
    """From a result of `sizes`: how far the memory reaches, and how it grows."""
    fits = r[f"growth_with_{measure}"]
    if not fits:
        return f"too few sizes reach {TOLERANCE:.0%} error to fit the growth with {measure}"
    needed = r[f"units_by_{measure}"]
    furthest = max(needed, key=int)  # a key is text once it has been through JSON
    return (
        f"{spread_text(needed[furthest], 'g')} units reach {measure} {furthest}; where it rises, "
        f"the demand's R² is {fits['exponential']:.3f} if exponential, "
        f"{fits['power_law']:.3f} if a power law"
    )


def _generalisation_text(result: Result) -> str:
    table = plots.table("", generalisation_grid(result))
    parts = [_generalisation_finding(result), table, CONTROL]
    if rows := result.get("initialisation"):
        columns = {
            "short sentences first": {row["hidden"]: row["short_first"] for row in rows},
            "long ones only": {row["hidden"]: row["long_only"] for row in rows},
        }
        parts.append(_spread_table("units, error %", columns, ".2f", scale=_PERCENT))
    return "\n\n".join(parts)


def _generalisation_finding(result: Result) -> str:
    ratios = [row["ratio_to_control"]["median"] for row in result["rows"]]
    return (
        "Leaving brackets out of training multiplies their error by "
        f"{min(ratios):.1f} to {max(ratios):.1f}, against a control that trained on them"
    )


def generalisation_grid(r: Result) -> Grid:
    """A result of `generalisation` as a table."""
    columns = ["in sample, %", "out of it, %", "out / in", "control, %", "out / control"]
    labels = [f"{row['split']} by {row['measure']}: {_model_name(row)}" for row in r["rows"]]
    cells = [
        [
            spread_text(row["in_sample"], ".2f", scale=_PERCENT),
            spread_text(row["out_of_sample"], ".2f", scale=_PERCENT),
            spread_text(row["ratio"], ",.1f"),
            spread_text(row["control"], ".2f", scale=_PERCENT),
            spread_text(row["ratio_to_control"], ",.1f"),
        ]
        for row in r["rows"]
    ]
    return Grid(None, labels, columns, texts=cells)


def _model_name(row: Result) -> str:
    return f"LSTM, {row['hidden']} units" if row["model"] == "lstm" else "transformer"


def _decoders_text(result: Result) -> str:
    parts = []
    for row in result["rows"]:
        error = spread_text(row["depth_error"], ".2f")
        of_constant = spread_text(row["depth_error_of_constant"], ".2f")
        parts.append(
            f"{row['hidden']} units: the depth is off by {error} on average, "
            f"and a constant by {of_constant}"
        )
        columns = {relevance: row[relevance] for relevance in _RELEVANCE}
        parts.append(_spread_table("k-th last, error %", columns, ".2f", scale=_PERCENT))
    return "\n\n".join(parts)


def _spread_table(
    corner: str, columns: dict[str, dict[int, Spread]], style: str, scale: float = 1
) -> str:
    """A table from columns[heading][row]. All the columns have the same rows."""
    rows = list(next(iter(columns.values())))
    cells = [
        [spread_text(column[row], style, scale) for column in columns.values()] for row in rows
    ]
    return plots.table(corner, Grid(None, rows, list(columns), texts=cells))


# The results as figures. `path` is an experiment's main figure, and its others go beside it.

_ERRORS_FIGURE = "dyck_errors"
_MEMORY_FIGURE = "dyck_memory"
_DEPTH_FIGURE = "dyck_depth"


def _draw_one(result: Result, path: Path) -> None:
    panels = {m: {"": _line(result[f"error_by_{m}"], scale=_PERCENT)} for m in MEASURES}
    plots.lines(path, _one_finding(result), panels, x=None, y="error, %")


def _draw_sizes(result: Result, path: Path) -> None:
    panels = {"": _spread_lines(result["error"], scale=_PERCENT)}
    plots.lines(path, _sizes_finding(result), panels, x="hidden units", y="error, %", log_y=True)
    _draw_errors(result, path.with_stem(_ERRORS_FIGURE))
    _draw_memory(result, path.with_stem(_MEMORY_FIGURE))


def _draw_errors(result: Result, path: Path) -> None:
    largest_first = sorted(result["error"], reverse=True)
    stride = max(len(largest_first) // 5, 1)  # about five lines can be told apart
    shown = sorted(largest_first[::stride])
    panels = {}
    for measure in MEASURES:
        curves = result[f"error_by_{measure}"]
        panels[measure] = {f"{n} units": _line(curves[n], scale=_PERCENT) for n in shown}
    title = "The median seed's error, by the bracket's distance and embedded depth"
    plots.lines(path, title, panels, x=None, y="error, %")


def _draw_memory(result: Result, path: Path) -> None:
    """There is no figure if no size is within the tolerance anywhere."""
    demands = {measure: result[f"units_by_{measure}"] for measure in MEASURES}
    panels = {measure: _spread_lines(needed) for measure, needed in demands.items() if needed}
    if panels:
        title = f"The units needed for {TOLERANCE:.0%} error, up to each distance and depth"
        plots.lines(path, title, panels, x=None, y="hidden units", log_y=True)


def _draw_generalisation(result: Result, path: Path) -> None:
    panels: dict[str, dict] = defaultdict(dict)
    for row in result["rows"]:
        panel = panels[f"{row['split']}: {row['measure']}"]
        model = _model_name(row)
        panel[f"{model}, in sample"] = _line(row["in_sample_curve"], scale=_PERCENT)
        panel[f"{model}, out of sample"] = _line(row["out_of_sample_curve"], scale=_PERCENT)
    plots.lines(path, _generalisation_finding(result), panels, x=None, y="error, %", paired=True)


def _draw_decoders(result: Result, path: Path) -> None:
    _draw_past(result["rows"], path)
    _draw_depth(result["rows"], path.with_stem(_DEPTH_FIGURE))


def _draw_past(rows: list[Result], path: Path) -> None:
    curves = {
        f"{row['hidden']} units, {relevance}": _line(_medians(row[relevance]), scale=_PERCENT)
        for row in rows
        for relevance in _RELEVANCE
    }
    largest = rows[-1]
    title = (
        f"With {largest['hidden']} units, the fourth-last character is lost "
        f"{largest['relevant'][4]['median']:.1%} of the time if relevant, "
        f"and {largest['irrelevant'][4]['median']:.1%} if not"
    )
    x = "k, for the k-th last character"
    plots.lines(path, title, {"": curves}, x=x, y="error in its type, %", paired=True)


def _draw_depth(rows: list[Result], path: Path) -> None:
    largest = rows[-1]
    curves = {f"{row['hidden']} units": _line(row["depth_guessed"]) for row in rows}
    curves["the truth"] = _line({depth: depth for depth in largest["depth_guessed"]})
    title = (
        f"A dense layer reads the depth from {largest['hidden']} units "
        f"to within {largest['depth_error']['median']:.1f}"
    )
    plots.lines(path, title, {"": curves}, x="depth", y="the decoder's mean guess")


def _line(curve: _Curve, scale: float = 1) -> tuple[list[int], list[float]]:
    return list(curve), [scale * y for y in curve.values()]


def _spread_lines(spreads: dict[int, Spread], scale: float = 1) -> plots.Curves:
    lines = {}
    for key, name in (("median", "median seed"), ("low", "lowest"), ("high", "highest")):
        lines[name] = _line({x: seeds[key] for x, seeds in spreads.items()}, scale)
    return lines


class Analysis(NamedTuple):
    """What becomes of one experiment's trials."""

    summarise: Callable[[list[Result]], Result]
    text: Callable[[Result], str]
    draw: Callable[[Result, Path], None]
    other_figures: tuple[str, ...] = ()  # the stems of those that `draw` may put beside its path

    def _draw_and_tell(self, result: Result, path: Path) -> str:
        self.draw(result, path)
        return self.text(result)


ANALYSES = {
    "one": Analysis(one, _one_text, _draw_one),
    "sizes": Analysis(sizes, _sizes_text, _draw_sizes, (_ERRORS_FIGURE, _MEMORY_FIGURE)),
    "generalisation": Analysis(generalisation, _generalisation_text, _draw_generalisation),
    "decoders": Analysis(decoders, _decoders_text, _draw_decoders, (_DEPTH_FIGURE,)),
    "transformer": Analysis(generalisation, _generalisation_text, _draw_generalisation),
}

# An older form of ANALYSES, kept for programs that use it.
EXPERIMENTS = {name: (a.summarise, a._draw_and_tell) for name, a in ANALYSES.items()}
