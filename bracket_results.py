"""From dyck.py's trials to the second paper's tables and figures (its sections 4.4 to 4.7).

Each experiment has two functions. One turns the trials into the numbers that its JSON holds, and
the other draws those and returns them as text. A number over seeds is a median, with its range.

    python dyck.py --experiment sizes
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import plots
from brackets import MEASURES, SPLITS
from intervals import Spread, spread, spread_text
from plots import Grid

Result = dict[str, Any]
TOLERANCE = 0.05  # the error that the memory demand allows
CONTROL = "The control is the error on the held-out brackets of a model that trained on them too."
_FEWEST = 200  # a distance or a depth with fewer test brackets is left out of the curves


def _about(trials: list[Result]) -> Result:
    seeds = sorted({t["seed"] for t in trials})
    return {"seeds": seeds} | {
        key: trials[0][key] for key in ("steps", "sentences", "test_sentences")
    }


def _grouped(trials: list[Result], *keys: str) -> dict[tuple, list[Result]]:
    groups = defaultdict(list)
    for t in trials:
        groups[tuple(t[key] for key in keys)].append(t)
    return groups


def _errors(trial: Result, measure: str) -> dict[int, float]:
    """The error at each distance, or at each depth."""
    counts = zip(*trial[f"by_{measure}"].values(), strict=True)
    return {value: wrong / n for value, (wrong, n) in enumerate(counts) if n >= _FEWEST}


def _medians(rows: list[dict[int, float]]) -> dict[int, float]:
    """By key, the median over the rows that have it."""
    keys = sorted({key for row in rows for key in row})
    return {key: float(np.median([row[key] for row in rows if key in row])) for key in keys}


def _curve(points: dict[int, float], scale: float = 100) -> tuple[list[int], list[float]]:
    return [*points], [scale * y for y in points.values()]


def one(trials: list[Result]) -> Result:
    (t,) = trials
    keys = ("hidden", "seed", "steps", "sentences", "test_sentences", "parameters", "error")
    found = {key: t[key] for key in (*keys, "error_interval")}
    return found | {f"error_by_{m}": _errors(t, m) for m in MEASURES}


def _show_one(r: Result, path: Path) -> str:
    title = "{hidden} units get {error:.3%} of the closing brackets wrong".format(**r)
    panels = {m: {"": _curve(r[f"error_by_{m}"])} for m in MEASURES}
    plots.lines(path, title, panels, None, "error, %")
    ends = " (95% interval {:.3%} to {:.3%})".format(*e) if (e := r["error_interval"]) else ""
    return f"{title}, in {r['test_sentences']:,} test sentences{ends}"


def sizes(trials: list[Result]) -> Result:
    by_size = {units: group for (units,), group in _grouped(trials, "hidden").items()}
    found = _about(trials)
    found["error"] = {units: spread(t["error"] for t in g) for units, g in by_size.items()}
    for m in MEASURES:
        curves = {units: _medians([_errors(t, m) for t in g]) for units, g in by_size.items()}
        seeds = [
            demand({t["hidden"]: _errors(t, m) for t in group})
            for group in _grouped(trials, "seed").values()
        ]
        met = [value for value in seeds[0] if all(value in units for units in seeds)]
        needed = {value: spread(units[value] for units in seeds) for value in met}
        found |= {f"error_by_{m}": curves, f"units_by_{m}": needed}
        # Where the smallest size is enough, the true demand may be lower, so it is not fitted.
        known = {v: s["median"] for v, s in needed.items() if s["median"] > min(by_size)}
        found[f"growth_with_{m}"] = growth(known)
    return found


def demand(errors: dict[int, dict[int, float]]) -> dict[int, int]:
    """From errors[units][value]: the fewest units within the tolerance at every value up to it."""
    needed: dict[int, int] = {}
    for units, curve in sorted(errors.items()):
        for value, error in sorted(curve.items()):
            if error > TOLERANCE:
                break
            needed.setdefault(value, units)
    return needed


def growth(units: dict[int, float]) -> dict[str, float] | None:
    """How much of the variance of log(units) an exponential explains, and how much a power law."""
    if len(set(units.values())) < 3:
        return None
    x, y = np.array([*units.items()]).T
    fits = {"exponential": x, "power_law": np.log(x)}
    return {name: float(np.corrcoef(xs, np.log(y))[0, 1] ** 2) for name, xs in fits.items()}


def growth_text(r: Result, measure: str) -> str:
    if not (fits := r[f"growth_with_{measure}"]):
        return f"too few sizes reach {TOLERANCE:.0%} error to fit the growth with {measure}"
    value, units = [*r[f"units_by_{measure}"].items()][-1]
    text = f"{spread_text(units, 'g')} units reach {measure} {value}; up to there, R² is "
    return text + "{exponential:.3f} if exponential, {power_law:.3f} if a power law".format(**fits)


def _show_sizes(r: Result, path: Path) -> str:
    (most, last), units = [*r["error"].items()][-1], [*r["error"]]
    title = f"{most} units get {last['median']:.2%} of the closing brackets wrong"
    plots.lines(path, title, {"": _band(r["error"], 100)}, "hidden units", "error, %", log_y=True)
    cells = [[spread_text(s, ".2f", 100)] for s in r["error"].values()]
    text = [title, plots.table("units", Grid(None, units, ["error, %"], cells))]

    shown = sorted(units[:: -max(len(units) // 5, 1)])
    panels = {m: {f"{n} units": _curve(r[f"error_by_{m}"][n]) for n in shown} for m in MEASURES}
    title = "The median seed's error, by the bracket's distance and embedded depth"
    plots.lines(path.with_stem("dyck_errors"), title, panels, None, "error, %")

    title = f"The units needed for {TOLERANCE:.0%} error, up to each distance and depth"
    if panels := {m: _band(needed, 1) for m in MEASURES if (needed := r[f"units_by_{m}"])}:
        plots.lines(path.with_stem("dyck_memory"), title, panels, None, "hidden units", log_y=True)
    for m in MEASURES:
        cells = [[spread_text(s, "g")] for s in r[f"units_by_{m}"].values()]
        grid = Grid(None, [*r[f"units_by_{m}"]], ["units needed"], cells)
        text += [plots.table(m, grid), growth_text(r, m)]
    return "\n\n".join(text)


def _band(spreads: dict[int, Spread], scale: float) -> dict[str, tuple]:
    names = {"median": "median seed", "low": "lowest", "high": "highest"}
    return {
        name: _curve({x: s[key] for x, s in spreads.items()}, scale) for key, name in names.items()
    }


def generalisation(trials: list[Result]) -> Result:
    """A row for each model and split. The control is a model that trained on every bracket."""
    controls = _grouped([t for t in trials if t["split"] == "none"], "model", "hidden", "seed")
    held, rows = [t for t in trials if t["split"] != "none"], []
    keys = ("model", "hidden", "parameters", "split", "measure")
    for values, group in _grouped(held, *keys).items():
        row, m = dict(zip(keys, values, strict=True)), group[0]["measure"]
        inside, outside = np.array([_sides(t, m, t["in_sample"]) for t in group]).T
        twins = [controls[t["model"], t["hidden"], t["seed"]][0] for t in group]
        control = np.array(
            [_sides(c, m, t["in_sample"])[1] for c, t in zip(twins, group, strict=True)]
        )
        floor = 1 / sum(group[0][f"by_{m}"]["brackets"])  # so that no mistakes give a finite ratio
        figures = {"in_sample": inside, "out_of_sample": outside, "control": control}
        figures["ratio"] = outside / inside.clip(floor)
        figures["ratio_to_control"] = outside / control.clip(floor)
        row |= {name: spread(values) for name, values in figures.items()}
        for side, wanted in (("in_sample", True), ("out_of_sample", False)):
            curves = [
                {v: e for v, e in _errors(t, m).items() if (v in t["in_sample"]) == wanted}
                for t in group
            ]
            row[f"{side}_curve"] = _medians(curves)
        rows.append(row)
    rows.sort(key=lambda row: (MEASURES.index(row["measure"]), SPLITS.index(row["split"])))
    return _about(trials) | {"rows": rows}


def _sides(trial: Result, measure: str, in_sample: list[int]) -> list[float]:
    """The error over all the brackets in the sample, and over all those outside it."""
    wrong, n = map(np.array, trial[f"by_{measure}"].values())
    inside = np.isin(np.arange(len(n)), in_sample)
    return [wrong[side].sum() / max(n[side].sum(), 1) for side in (inside, ~inside)]


def _model_name(row: Result) -> str:
    return f"LSTM, {row['hidden']} units" if row["model"] == "lstm" else "transformer"


def generalisation_grid(r: Result) -> Grid:
    columns = {  # each key's heading, format and scale
        "in_sample": ("in sample, %", ".2f", 100),
        "out_of_sample": ("out of it, %", ".2f", 100),
        "ratio": ("out / in", ",.1f", 1),
        "control": ("control, %", ".2f", 100),
        "ratio_to_control": ("out / control", ",.1f", 1),
    }
    labels = [f"{row['split']} by {row['measure']}: {_model_name(row)}" for row in r["rows"]]
    cells = [
        [spread_text(row[key], style, scale) for key, (_, style, scale) in columns.items()]
        for row in r["rows"]
    ]
    return Grid(None, labels, [heading for heading, _, _ in columns.values()], cells)


def _show_generalisation(r: Result, path: Path) -> str:
    panels: dict[str, dict] = defaultdict(dict)
    for row in r["rows"]:
        for side in ("in_sample", "out_of_sample"):
            name = f"{_model_name(row)}, {side.replace('_', ' ')}"
            panels[f"{row['split']}: {row['measure']}"][name] = _curve(row[f"{side}_curve"])
    low, *_, high = sorted(row["ratio_to_control"]["median"] for row in r["rows"])
    title = f"Leaving brackets out of training multiplies their error by {low:.1f} to {high:.1f}"
    plots.lines(path, title, panels, None, "error, %", paired=True)
    return "\n\n".join([title, plots.table("", generalisation_grid(r)), CONTROL])


def decoders(trials: list[Result]) -> Result:
    rows = []
    for (units,), group in _grouped(trials, "hidden").items():
        depth, past = ([t[key] for t in group] for key in ("depth_decoder", "past_decoder"))
        row: Result = {"hidden": units}
        row |= {f"depth_{k}": spread(d[k] for d in depth) for k in ("error", "error_of_constant")}
        row["depth_guessed"] = _medians([dict(d["guessed"]) for d in depth])
        for kind in ("relevant", "irrelevant"):
            by_k = zip(*(p[kind] for p in past), strict=True)
            row[kind] = {k: spread(errors) for k, errors in enumerate(by_k, 1)}
        rows.append(row)
    return _about(trials) | {"rows": rows}


def _show_decoders(r: Result, path: Path) -> str:
    past, depth, text = {}, {}, []
    for row in r["rows"]:
        name, kinds = f"{row['hidden']} units", ("relevant", "irrelevant")
        depth[name] = _curve(row["depth_guessed"], 1)
        for kind in kinds:
            past[f"{name}, {kind}"] = _curve({k: s["median"] for k, s in row[kind].items()})
        cells = [[spread_text(row[kind][k], ".2f", 100) for kind in kinds] for k in row["relevant"]]
        text.append(
            f"{name}: the depth is off by {spread_text(row['depth_error'], '.2f')} on average, "
            f"and a constant by {spread_text(row['depth_error_of_constant'], '.2f')}"
        )
        text.append(plots.table("k-th last, error %", Grid(None, [*row["relevant"]], kinds, cells)))
    title = (
        f"With {name}, the fourth-last character is lost {row['relevant'][4]['median']:.1%} of "
        f"the time if relevant, and {row['irrelevant'][4]['median']:.1%} if not"
    )
    x, y = "k, for the k-th last character", "error in its type, %"
    plots.lines(path, title, {"": past}, x, y, paired=True)
    true = [*row["depth_guessed"]]
    title = (
        f"A dense layer reads the depth from {name} to within {row['depth_error']['median']:.1f}"
    )
    panels = {"": depth | {"the truth": (true, true)}}
    plots.lines(path.with_stem("dyck_depth"), title, panels, "depth", "the decoder's mean guess")
    return "\n\n".join(text)


EXPERIMENTS: dict[str, tuple[Callable[[list[Result]], Result], Callable[[Result, Path], str]]] = {
    "one": (one, _show_one),
    "sizes": (sizes, _show_sizes),
    "generalisation": (generalisation, _show_generalisation),
    "decoders": (decoders, _show_decoders),
    "transformer": (generalisation, _show_generalisation),
}
