"""The second paper's claims, each beside our number and the threshold at which it holds.

python reproduce.py --preset laptop --only lstm
"""

from pathlib import Path

import plots
import runs
from bracket_results import Result, generalisation_grid, spread_text
from brackets import MEASURES
from claims import Claim, Folders, Part


def study(found: Folders, figures: Path) -> list[Part]:
    (folder,) = found["lstm"]
    names = ("sizes", "generalisation", "decoders", "transformer")
    results = {name: runs.read_json(folder / f"dyck_{name}.json") for name in names}
    sizes, general, decoders, transformer = results.values()
    budgets = [
        f"{name}, {len(r['seeds'])} seeds of {r['steps']:,} steps" for name, r in results.items()
    ]
    return [
        *_memory(sizes),
        *_generalisation(general["rows"]),
        *_decoders(decoders["rows"][-1]),
        _attention(transformer["rows"]),
        f"The corpus has {sizes['sentences']:,} sentences, and each model is tested on "
        f"{sizes['tested']:,} of its second half. A step has up to 32 sentences. The experiments: "
        f"{'; '.join(budgets)}. The paper has 100 seeds, and does not give its steps.",
        folder / "dyck_sizes.png",
        folder / "dyck_memory.png",
        "The last column is a control: the error on the same held-out brackets, of a model that "
        "trained on every bracket.",
        plots.markdown("split and model", generalisation_grid(general)),
        folder / "dyck_generalisation.png",
        folder / "dyck_decoders.png",
        folder / "dyck_depth.png",
        "The transformer has {:,} parameters.".format(transformer["rows"][-1]["parameters"]),
        plots.markdown("split and model", generalisation_grid(transformer)),
        folder / "dyck_transformer.png",
    ]


def _memory(r: Result) -> list[Claim]:
    errors = {int(units): s for units, s in r["error"].items()}
    most, near = max(errors), min(errors, key=lambda units: abs(units - 20))
    first = min((units for units, s in errors.items() if s["median"] <= 0.01), default=0)
    ours = f"{spread_text(errors[near])}% at {near}; "
    ours += f"1% is reached at {first}" if first else "no size reaches 1%"
    found = [
        Claim(
            f"{most} units make few mistakes",
            "0.38%",
            f"{spread_text(errors[most])}%",
            "0.5% or less",
            errors[most]["median"] <= 0.005,
        ),
        Claim("About 20 units reach 1%", "1% near 20", ours, "at 14 to 26", 14 <= first <= 26),
    ]
    for m in MEASURES:
        fits = r[f"growth_with_{m}"]
        ours = (
            "R² {exponential:.3f} if exponential, {linear:.3f} if linear".format(**fits)
            if fits
            else "too few sizes"
        )
        held = fits and fits["exponential"] > fits["linear"]
        found.append(
            Claim(
                f"Memory grows exponentially with {m}",
                "exponentially",
                ours,
                "the first is higher",
                held,
            )
        )
    return found


def _generalisation(rows: list[Result]) -> list[Claim]:
    by_key = {(r["split"], r["measure"], r["hidden"]): r for r in rows}
    small, *_ = units = sorted({r["hidden"] for r in rows})
    found = []
    for size, paper, least in ((small, "5.4 and 5.9", 3), (units[-1], "8.1 to 14.3", 4)):
        ratios = [by_key["regular", m, size]["ratio"] for m in MEASURES]
        ours = "; ".join(
            f"by {m} {spread_text(s, 1, '.1f')}" for m, s in zip(MEASURES, ratios, strict=True)
        )
        text = f"With {size} units, regular interpolation multiplies the error"
        found.append(
            Claim(
                text,
                paper,
                ours,
                f"by {least} or more, in both",
                min(s["median"] for s in ratios) >= least,
            )
        )
    for split in ("random", "extrapolation"):
        pairs = {
            m: [by_key[s, m, small]["out_of_sample"] for s in (split, "regular")] for m in MEASURES
        }
        ours = "; ".join(
            f"by {m} {spread_text(a, 100, '.1f')}% against {b['median']:.1%}"
            for m, (a, b) in pairs.items()
        )
        held = all(a["median"] > b["median"] for a, b in pairs.values())
        text = f"With {small} units, the {split} split is worse than the regular one"
        found.append(Claim(text, "much worse", ours, "out of sample, in both", held))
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
    errors = {(r["split"], r["measure"], r["model"]): r["out_of_sample"]["median"] for r in rows}
    splits = [key[:2] for key in errors if key[2] == "lstm"]
    wins = [f"{s} by {m}" for s, m in splits if errors[s, m, "transformer"] < errors[s, m, "lstm"]]
    ours = f"it errs less out of sample in {len(wins)} of {len(splits)} splits"
    ours += f": {', '.join(wins)}" * bool(wins)
    text = "Attention generalises where recurrence does not"
    return Claim(text, "not in the paper", ours, "in most splits", 2 * len(wins) > len(splits))
