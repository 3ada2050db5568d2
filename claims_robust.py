"""The report's sections on perturbed data: Results 11 to 13.

claims.py says what a section is. The paper's numbers were read from its figures.

    python reproduce.py --preset laptop --only 11
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import plots
import robust
from claims import (
    COMPETENT,
    Claim,
    Folders,
    Part,
    model_text,
    read,
)
from intervals import Spread, spread, spread_text
from plots import Grid

_FIGURE_12 = {  # on cfg3b: clean, nt_deterministic, nt_random and t_random
    "no prompt, τ = 0.1": "100; 99.8 to 100; 100; 100",
    "no prompt, τ = 1": "99.8; 91.8 / 56.8 / 0; 91.8 / 55.7 / 0; 92.5 / 58.2 / 0",
    "corrupted prompt, τ = 0.1": "30.0; 56.5 to 60.6; 76.4 to 80.6; 80.4 to 82.6",
    "corrupted prompt, τ = 1": "29.6; 0 to 0.9; 0 to 0.7; 0 to 0.8",
    "clean prompt, τ = 1": "99.9; 99.3 / 97.2 / 0; 99.4 / 98.7 / 0; 99.7 / 99.1 / 0",
}
_Figures = Callable[[dict[str, Any], list[dict[str, Any]]], list[float]]


def _grids(found: Folders) -> dict[Path, list[dict[str, Any]]]:
    """Each grid's results, by the folder of its clean run, which comes first in it."""
    grids: dict[Path, list] = {}
    for folder in found["robust"]:
        if not (r := read(folder, "robust"))["gamma"]:
            grids[folder] = grid = []
        grid.append(r)
    return grids


def _competent(found: Folders) -> bool:
    return read(found["robust"][0], "robust")["accuracy"]["none"]["1"] >= COMPETENT


def _judged(
    found: Folders,
    text: str,
    paper: str,
    unit: str,
    figures: _Figures,
    at_least: int = 0,
    at_most: int = 100,
) -> Claim:
    """A claim on the first grid. It holds if the median of figures(clean, others) is in bounds."""

    def over(results: list[dict[str, Any]], side: list[dict[str, Any]]) -> Spread:
        pairs = zip(side, results, strict=True)
        clean, *others = (s["accuracy"] | {"gamma": r["gamma"]} for s, r in pairs)
        return spread(figures(clean, others))

    first, *rest = _grids(found).values()
    sides = {"model": over(first, first)}
    if all(learners := [r["learner"] for r in first]):
        sides["perfect learner"] = over(first, learners)
    unjudged = {f"unjudged, on {grid[0]['data']}": over(grid, grid) for grid in rest}
    ours = "; ".join(f"{who} {spread_text(s, '.0f', 100)}" for who, s in (sides | unjudged).items())
    threshold = f"{at_least} or more" if at_least else f"{at_most} or less"
    met = {who: at_least <= 100 * s["median"] <= at_most for who, s in sides.items()}
    threshold += "" if met.get("perfect learner", True) else ", which the perfect learner misses"
    held = met["model"] if _competent(found) else None
    return Claim(text, paper, f"{unit}: {ours}", threshold, held)


def robustness(found: Folders, figures: Path) -> list[Part]:
    parts: list[Part] = [
        _judged(
            found,
            "Clean training is not robust",
            paper="70",
            unit="points lost to a corrupted prompt at τ = 0.1",
            at_least=20,
            figures=lambda clean, _: [clean["clean"]["0.1"] - clean["corrupted"]["0.1"]],
        ),
        _judged(
            found,
            "Perturbed training helps",
            paper="27 to 53",
            unit="points that it wins back",
            at_least=10,
            figures=lambda clean, rest: [
                r["corrupted"]["0.1"] - clean["corrupted"]["0.1"] for r in rest
            ],
        ),
        "Results 11 to 13 are judged on the first grid, by the median over its models; parentheses "
        "give the range. A column is a perturbation and its γ. On a small grammar, a perfect "
        "learner stands beside the model: the parser's distribution for that training data. It "
        "fails on a prompt that the data cannot contain.",
    ]
    for folder, results in _grids(found).items():
        robust.report(results, path := figures / f"robust_{folder.name}.png")
        about = f"With prompts of {results[0]['cut']} tokens, and one seed: {model_text(folder)}."
        if results[0]["config"].targets == "exact":
            about += " The `t_random` runs learn from sampled tokens, which is far slower."
        if results[0]["accuracy"]["none"]["1"] < COMPETENT:
            about += " **Even the clean model is far from trained, so this grid tests no claim.**"
        parts += [about, path, *(plots.markdown(*table) for table in robust.grids(results).items())]
    cells = [row.split("; ") for row in _FIGURE_12.values()]
    paper = Grid(None, [*_FIGURE_12], ["clean", *sorted(robust.RATES)], cells)
    return [*parts, plots.markdown("the paper's, on cfg3b; γ = 0.1 / 0.5 / 1, or its range", paper)]


def mode_switch(found: Folders, figures: Path) -> list[Part]:
    return [
        _judged(
            found,
            "A clean prompt mostly gets a clean ending",
            paper="97 or more",
            unit="% valid at τ = 1, for γ under 1",
            at_least=80,
            figures=lambda _, rest: [r["clean"]["1"] for r in rest if r["gamma"] < 1],
        ),
        _judged(
            found,
            "A corrupted prompt gets mistakes",
            paper="under 1",
            unit="% valid at τ = 1",
            at_most=20,
            figures=lambda _, rest: [r["corrupted"]["1"] for r in rest],
        ),
        _judged(
            found,
            "With no prompt, a share γ has mistakes",
            paper="0 to 8",
            unit="points away from that",
            at_most=15,
            figures=lambda _, rest: [abs(1 - r["none"]["1"] - r["gamma"]) for r in rest],
        ),
        "These read Result 11's grids. A short perturbed string may happen to be valid, and a "
        "short prompt says little about its mode, so even a perfect learner may miss a threshold.",
    ]


def temperature(found: Folders, figures: Path) -> list[Part]:
    by_kind, perturbed = defaultdict(list), next(iter(_grids(found).values()))[1:]
    for r in perturbed:
        by_kind[r["perturb"]].append(100 * r["accuracy"]["corrupted"]["0.1"])
    ours = "; ".join(f"{kind} {np.ptp(values):.0f}" for kind, values in by_kind.items())
    steady = max(map(np.ptp, by_kind.values())) <= 10 if _competent(found) else None
    weak = [
        f"{r['perturb']} {r['gamma']:g}"
        for r in perturbed
        if r["accuracy"]["none"]["0.1"] < COMPETENT
    ]
    clean = read(found["robust"][0], "robust")["accuracy"]["corrupted"]["0.1"]
    note = (
        "These read Result 11's grids. The first row is a gain, and not a high accuracy: at "
        f"τ = 0.1 the median model is {np.median(sum(by_kind.values(), [])):.0f}% robust, and the "
        f"clean one {clean:.0%}."
    )
    if weak:
        note += f" Under {', '.join(weak)}, the model fails even with no prompt, "
        note += "which alone can decide the second verdict."
    return [
        _judged(
            found,
            "Robustness needs a low temperature",
            paper="56 to 83",
            unit="points that τ = 0.1 gains over τ = 1",
            at_least=20,
            figures=lambda _, rest: [r["corrupted"]["0.1"] - r["corrupted"]["1"] for r in rest],
        ),
        Claim(
            "It hardly depends on γ",
            paper="2 to 4",
            ours=f"its range over γ: {ours}",
            holds_if="10 or less",
            held=steady,
        ),
        note,
    ]
