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
        "100 seeds for generalisation. It does not give its steps, so a sweep with fewer than the "
        "first model may fall short for want of training.",
        plots.markdown("experiment", budget),
        "Two criteria were chosen after seeing the laptop run: that growth is not fitted where the "
        "smallest size is enough, and which splits the last row counts. There, the first turned "
        "the verdict on depth from held to not held, and nothing else changed.",
        *(folder / f"dyck_{name}.png" for name in ("sizes", "errors", "memory")),
        f"{CONTROL} The paper has none. We ask for twice its error, since some brackets are hard "
        "for any model; that is a high bar where the control is poor, since guessing errs 50%. "
        "The splits by depth rest on our reading of embedded depth, which may not be the paper's. "
        "A ratio's divisor counts at least one mistake.",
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
    cases += [(split, small, "more than the regular", 3) for split in ("random", "extrapolation")]
    found = []
    for split, size, paper, least in cases:
        both = [by_key[split, size, m] for m in MEASURES]
        met = [r["ratio"]["median"] >= least and r["ratio_to_control"]["median"] >= 2 for r in both]
        ours = "; ".join(
            f"by {r['measure']} {spread_text(r['ratio'], ',.1f')}, and "
            f"{r['ratio_to_control']['median']:.2f} times the control ({'met' if ok else 'missed'})"
            for r, ok in zip(both, met, strict=True)
        )
        text = f"With {size} units, the {split} split multiplies the error out of sample"
        found.append(
            Claim(text, paper, ours, f"by {least}, and twice the control, in both", all(met))
        )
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
    failed = [(split, m) for (split, m, model), gap in gaps.items() if model == "lstm" and gap >= 2]
    wins = sum(gaps[split, m, "transformer"] < 2 for split, m in failed)
    return Claim(
        "Attention generalises where recurrence does not",
        paper="not in the paper",
        ours=f"in {wins} of the {len(failed)} splits where the LSTM errs "
        "twice as often as its control",
        holds_if="the transformer stays under that in most of them",
        held=2 * wins > len(failed) if failed else None,
    )
