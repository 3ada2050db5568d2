"""From dyck.py's trials to the results of Sennhauser and Berwick's sections 4.4 to 4.7.

A trial is one trained model. It holds its test brackets and its mistakes, counted at each
distance and at each embedded depth. A number over several seeds is a spread: the median, the
lowest and the highest. report.py shows these results.

    python -m cfglab dyck --experiment sizes
"""

from collections import defaultdict
from typing import Any

import numpy as np

from cfglab.brackets import MEASURES, SPLITS
from cfglab.intervals import Spread, spread

Result = dict[str, Any]
TOLERANCE = 0.05  # the error that the memory demand allows
RELEVANCE = ("relevant", "irrelevant")

Curve = dict[int, float]  # such as the error at each distance
_FEWEST_BRACKETS = 200  # a distance or a depth with fewer test brackets is left out of the curves


def one(trials: list[Result]) -> Result:
    """One model's error: in all, and at each distance and embedded depth."""
    (trial,) = trials
    settings = ("hidden", "seed", "steps", "sentences", "test_sentences", "depth_from")
    result = {key: trial[key] for key in (*settings, "parameters", "error", "error_interval")}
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
        result[f"growth_with_{measure}"] = growth(_rising_part(medians(needed), smallest_size))
        result[f"growth_by_seed_with_{measure}"] = [
            growth(_rising_part(each, smallest_size)) for each in demands
        ]
    return result


def _rising_part(units: Curve, smallest_size: int) -> Curve:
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


def _demand_of_each_seed(trials: list[Result], measure: str) -> list[Curve]:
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
    short_first = [trial for trial in unsplit if trial["short_first"]]
    long_only = [trial for trial in unsplit if not trial["short_first"]]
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


def _split_curves(trials: list[Result]) -> dict[str, Curve]:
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
        for relevance in RELEVANCE:
            errors = np.array([trial["past_decoder"][relevance] for trial in group])  # (seeds, k)
            row[relevance] = {k: spread(seeds) for k, seeds in enumerate(errors.T, start=1)}
        rows.append(row)
    return _shared_settings(trials) | {"rows": rows}


def _shared_settings(trials: list[Result]) -> Result:
    seeds = sorted({trial["seed"] for trial in trials})
    settings = ("steps", "sentences", "test_sentences", "depth_from")
    return {"seeds": seeds} | {key: trials[0][key] for key in settings}


def _grouped(trials: list[Result], *keys: str) -> dict[tuple, list[Result]]:
    """The trials, by their values at these keys."""
    groups = defaultdict(list)
    for trial in trials:
        groups[tuple(trial[key] for key in keys)].append(trial)
    return groups


def _error_curve(trial: Result, measure: str) -> Curve:
    """The error at each distance, or at each depth."""
    counts = trial[f"by_{measure}"]
    return {
        value: counts["wrong"][value] / total
        for value, total in enumerate(counts["brackets"])
        if total >= _FEWEST_BRACKETS
    }


def _median_curve(curves: list[Curve]) -> Curve:
    """At each x, the median over the curves that have it."""
    xs = sorted({x for curve in curves for x in curve})
    return {x: float(np.median([curve[x] for curve in curves if x in curve])) for x in xs}


def medians(spreads: dict[int, Spread]) -> Curve:
    return {x: seeds["median"] for x, seeds in spreads.items()}


SUMMARIES = {  # by experiment
    "one": one,
    "sizes": sizes,
    "generalisation": generalisation,
    "decoders": decoders,
    "transformer": generalisation,
}
