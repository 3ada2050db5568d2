"""The second paper's claims, each beside our number and the threshold at which it holds.

claims.py says what a section is.

    python reproduce.py --preset laptop --only lstm
"""

from pathlib import Path

import plots
import runs
from bracket_results import CONTROL, Result, generalisation_grid, growth_text, spread_text
from brackets import MEASURES
from claims import Claim, Folders, Part


def study(found: Folders, figures: Path) -> list[Part]:
    (folder,) = found["lstm"]
    one, names = (
        runs.read_json(folder / "dyck.json"),
        ("sizes", "generalisation", "decoders", "transformer"),
    )
    results = {name: runs.read_json(folder / f"dyck_{name}.json") for name in names}
    sizes, general, decoders, transformer = results.values()
    budgets = [
        f"{k} has {len(r['seeds'])} seeds of {r['steps']:,} steps" for k, r in results.items()
    ]
    ours = "{error:.3%} ({0:.3%} to {1:.3%}), for one seed after {steps:,} steps"
    ours = ours.format(*one["error_interval"], **one)
    return [
        Claim(
            f"{one['hidden']} units make few mistakes",
            "0.38%",
            ours,
            "0.5% or less",
            one["error"] <= 0.005,
        ),
        *_memory(sizes),
        *_generalisation(general["rows"]),
        *_decoders(decoders["rows"][-1]),
        _attention(transformer["rows"]),
        f"The corpus has {one['sentences']:,} sentences. The first model is tested on "
        f"{one['tested']:,}, the decoders on {decoders['tested']:,}, and the others on "
        f"{sizes['tested']:,}. Of the experiments, {'; '.join(budgets)}. A step has up to 32 "
        "sentences. The paper has 100 seeds, and does not give its steps.",
        *(folder / f"dyck_{name}.png" for name in ("sizes", "errors", "memory")),
        f"{CONTROL} It matters, since some brackets are hard for any model.",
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
    ours = f"after {r['steps']:,} steps, {spread_text(errors[near])}% at {near}; "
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
            f"by {r['measure']} {spread_text(r['ratio'], 1, '.1f')}, "
            f"and {r['gap']['median']:.1f} times the control"
            for r in both
        )
        held = all(r["ratio"]["median"] >= least and r["gap"]["median"] >= 2 for r in both)
        text = f"With {size} units, the {split} split multiplies the error out of sample"
        found.append(Claim(text, paper, ours, f"by {least}, and twice the control, in both", held))
    return found


def _decoders(row: Result) -> list[Claim]:
    kept, lost = row["relevant"]["4"], row["irrelevant"]["4"]
    ours, constant = row["depth_error"], row["depth_error_of_constant"]
    return [
        Claim(
            f"{row['hidden']} units forget the fourth-last character if it is irrelevant",
            "33% against 1.8%",
            f"{spread_text(lost, 100, '.1f')}% against {spread_text(kept, 100, '.1f')}%",
            "five times the error",
            lost["median"] >= 5 * kept["median"],
        ),
        Claim(
            "Their state holds the depth",
            "a figure only",
            f"off by {spread_text(ours, 1)}, and a constant by {constant['median']:.2f}",
            "half the constant's error",
            ours["median"] <= constant["median"] / 2,
        ),
    ]


def _attention(rows: list[Result]) -> Claim:
    """The models are in order of size, so each split's last LSTM is its largest."""
    gaps = {(r["split"], r["measure"], r["model"]): r["gap"]["median"] for r in rows}
    splits = [key[:2] for key in gaps if key[2] == "lstm"]
    wins = [f"{s} by {m}" for s, m in splits if gaps[s, m, "transformer"] < 2 <= gaps[s, m, "lstm"]]
    ours = f"in {len(wins)} of {len(splits)} splits" + f": {', '.join(wins)}" * bool(wins)
    threshold = "in most splits, it alone stays within twice its control"
    text = "Attention generalises where recurrence does not"
    return Claim(text, "not in the paper", ours, threshold, 2 * len(wins) > len(splits))
