"""The second paper's claims, each beside our number and the threshold at which it holds.

claims.py says what a section is.

    python reproduce.py --preset laptop --only lstm
"""

from pathlib import Path

import plots
import runs
from bracket_results import CONTROL, Result, generalisation_grid, growth_text
from brackets import MEASURES
from claims import Claim, Folders, Part
from intervals import spread_text
from plots import Grid


def study(found: Folders, figures: Path) -> list[Part]:
    (folder,) = found["lstm"]
    one = runs.read_json(folder / "dyck.json")
    names = ("sizes", "generalisation", "decoders", "transformer")
    sweeps = {name: runs.read_json(folder / f"dyck_{name}.json") for name in names}
    sizes, general, decoders, transformer = sweeps.values()
    budgets = [
        [str(len(r.get("seeds", [0]))), f"{r['steps']:,}", f"{r['test_sentences']:,}"]
        for r in (one, *sweeps.values())
    ]
    budget = Grid(None, ["one model", *names], ["seeds", "steps", "test sentences"], budgets)
    low, high = one["error_interval"]
    return [
        Claim(
            f"{one['hidden']} units make few mistakes",
            paper="0.38%",
            ours=f"{one['error']:.3%} ({low:.3%} to {high:.3%}), for one seed",
            holds_if="0.5% or less",
            held=one["error"] <= 0.005,
        ),
        *_memory(sizes),
        *_generalisation(general["rows"]),
        *_decoders(decoders["rows"][-1]),
        _attention(transformer["rows"]),
        f"The corpus has {one['sentences']:,} sentences, and a step has up to 32. The paper has "
        "100 seeds, and does not give its steps.",
        plots.markdown("experiment", budget),
        *(folder / f"dyck_{name}.png" for name in ("sizes", "errors", "memory")),
        f"{CONTROL} It matters, since some brackets are hard for any model. A ratio's divisor "
        "counts at least one mistake, so a ratio of many thousands says that it had almost none.",
        plots.markdown("split and model", generalisation_grid(general)),
        *(folder / f"dyck_{name}.png" for name in ("generalisation", "decoders", "depth")),
        "The transformer has Canon layers, and {parameters:,} parameters.".format(
            **transformer["rows"][-1]
        ),
        plots.markdown("split and model", generalisation_grid(transformer)),
        folder / "dyck_transformer.png",
    ]


def _memory(r: Result) -> list[Claim]:
    errors = {int(units): s for units, s in r["error"].items()}
    near = min(errors, key=lambda units: abs(units - 20))
    first = min((units for units, s in errors.items() if s["median"] <= 0.01), default=0)
    ours = f"after {r['steps']:,} steps, {spread_text(errors[near], '.2f', 100)}% at {near}; "
    ours += f"1% is reached at {first}" if first else "no size reaches 1%"
    found = [Claim("About 20 units reach 1%", "1% near 20", ours, "at 14 to 26", 14 <= first <= 26)]
    for m in MEASURES:
        text, fits = f"Memory grows exponentially with {m}", r[f"growth_with_{m}"]
        held = fits and fits["exponential"] > fits["power_law"]
        found.append(Claim(text, "exponentially", growth_text(r, m), "the first is higher", held))
    return found


def _generalisation(rows: list[Result]) -> list[Claim]:
    """A gap of 2 over the control is asked for too, or else hard brackets alone would pass."""
    by_key = {(r["split"], r["hidden"], r["measure"]): r for r in rows}
    small, *_ = units = sorted({r["hidden"] for r in rows})
    cases = [("regular", small, "5.4 and 5.9", 3), ("regular", units[-1], "8.1 to 14.3", 4)]
    cases += [(split, small, "worse still", 3) for split in ("random", "extrapolation")]
    found = []
    for split, size, paper, least in cases:
        both = [by_key[split, size, m] for m in MEASURES]
        ours = "; ".join(
            f"by {r['measure']} {spread_text(r['ratio'], ',.1f')}, "
            f"and {r['ratio_to_control']['median']:.1f} times the control"
            for r in both
        )
        held = all(
            r["ratio"]["median"] >= least and r["ratio_to_control"]["median"] >= 2 for r in both
        )
        text = f"With {size} units, the {split} split multiplies the error out of sample"
        found.append(Claim(text, paper, ours, f"by {least}, and twice the control, in both", held))
    return found


def _decoders(row: Result) -> list[Claim]:
    kept, lost = row["relevant"]["4"], row["irrelevant"]["4"]
    ours, constant = row["depth_error"], row["depth_error_of_constant"]
    return [
        Claim(
            f"{row['hidden']} units forget the fourth-last character if it is irrelevant",
            paper="33% against 1.8%",
            ours=f"{spread_text(lost, '.1f', 100)}% against {spread_text(kept, '.1f', 100)}%",
            holds_if="five times the error",
            held=lost["median"] >= 5 * kept["median"],
        ),
        Claim(
            "Their state holds the depth",
            paper="a figure only",
            ours=f"off by {spread_text(ours, '.2f')}, and a constant by {constant['median']:.2f}",
            holds_if="half the constant's error",
            held=ours["median"] <= constant["median"] / 2,
        ),
    ]


def _attention(rows: list[Result]) -> Claim:
    """The models are in order of size, so each split's last LSTM is its largest."""
    gaps = {(r["split"], r["measure"], r["model"]): r["ratio_to_control"]["median"] for r in rows}
    splits = [key[:2] for key in gaps if key[2] == "lstm"]
    wins = [f"{s} by {m}" for s, m in splits if gaps[s, m, "transformer"] < 2 <= gaps[s, m, "lstm"]]
    ours = f"in {len(wins)} of {len(splits)} splits"
    if wins:
        ours += f": {', '.join(wins)}"
    threshold = "in most splits, it alone stays within twice its control"
    text = "Attention generalises where recurrence does not"
    return Claim(text, "not in the paper", ours, threshold, 2 * len(wins) > len(splits))
