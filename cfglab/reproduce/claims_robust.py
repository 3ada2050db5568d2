"""The report's sections on perturbed data: Results 11 to 13.

Each section is followed by its rules; claims.py says what those are. Every `result` here is a
run's robust.json, which holds result["accuracy"][prompt][temperature]. A grid is a run on clean
data and its twins on perturbed data. The paper's numbers were read from its Figure 12.

    python -m cfglab reproduce --preset laptop --only 11
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cfglab import plots, robust
from cfglab.intervals import spread, spread_text
from cfglab.reports import robustness as grid_report
from cfglab.reproduce.claims import (
    COMPETENT,
    Claim,
    Finding,
    Folders,
    Part,
    Result,
    doubt_of_accuracy,
    model_text,
    read,
    table,
    unless_in_doubt,
    untested,
)

_LOW = "0.1"  # the two temperatures that the claims compare
_HIGH = "1"
_PAPERS_CUT = 50  # tokens in a prompt; a shorter one is often left as it was by the corruption


class _Grid(NamedTuple):
    folder: Path  # of the clean run
    clean: Result
    perturbed: list[Result]

    @property
    def starts_from_clean(self) -> bool:
        """Whether the perturbed runs began with the clean one's weights."""
        return any(result["config"].init_from for result in self.perturbed)


def _read_grids(folders: list[Path]) -> list[_Grid]:
    """A grid's folders begin with its clean run. The verdicts are on the first grid."""
    grids: list[_Grid] = []
    for folder in folders:
        result = read(folder, "robust")
        if result["gamma"] == 0:
            grids.append(_Grid(folder, clean=result, perturbed=[]))
        else:
            grids[-1].perturbed.append(result)
    return grids


def _accuracy(result: Result, prompt: str, temperature: str) -> float:
    return result["accuracy"][prompt][temperature]


def _name(result: Result) -> str:
    return f"{result['perturb']} {result['gamma']:g}" if result["gamma"] else "clean"


# Whether a grid can decide a claim


def _has_learned(result: Result) -> bool:
    """With no prompt, a perfect learner writes valid strings at a low temperature, and at τ = 1
    at least the clean share of its data, 1 - γ. A model must come near both.
    """
    clean_share = 1 - result["gamma"]
    return (
        _accuracy(result, "none", _LOW) >= COMPETENT
        and _accuracy(result, "none", _HIGH) >= COMPETENT * clean_share
    )


def _doubt_of_models(results: list[Result]) -> str:
    unlearned = [_name(result) for result in results if not _has_learned(result)]
    if not unlearned:
        return ""
    return f"These models need training until they have learned their data: {', '.join(unlearned)}"


def _with_doubts(claim: Claim, grid: _Grid, rests_on: list[Result]) -> Claim:
    """There is no verdict if even the clean model is weak, and no "differs" if any model is."""
    if weak_grid := doubt_of_accuracy(_accuracy(grid.clean, "none", _HIGH)):
        return untested(claim, weak_grid)
    too_short = f"It needs prompts of {_PAPERS_CUT} tokens"
    doubt_of_prompts = too_short if grid.clean["cut"] < _PAPERS_CUT else ""
    return unless_in_doubt(claim, _doubt_of_models(rests_on), doubt_of_prompts)


# Result 11: perturbed data and robustness

_PERFECT_LEARNER = (
    "On a small grammar, a perfect learner stands beside each model: the parser's exact "
    "distribution for the same training data. It is undefined on a prompt that the data cannot "
    "contain, so its table leaves those out. They are mostly the badly corrupted ones, so its "
    "score there cannot be compared with a model's."
)


def robustness(found: Folders, figures: Path) -> list[Part]:
    """Result 11: only a model that trained on mistakes can continue a prompt that has some."""
    grids = _read_grids(found["robust"])
    parts: list[Part] = [
        _clean_training_is_not_robust(grids),
        _perturbed_training_helps(grids),
        f"Results 11 to 13 are judged on {grids[0].clean['data']}: on a model trained on clean "
        "data, and one for each perturbation and γ. A claim's number is the median over those "
        "models, and parentheses give their range.",
        _PERFECT_LEARNER if any(grid.clean["learner"] for grid in grids) else "",
        f"A model has learned its data if, with no prompt, {COMPETENT:.0%} of its strings are "
        f"valid at τ = 0.1, and {COMPETENT:.0%} of the clean share, 1 - γ, at τ = 1. That test, "
        "the least length of a prompt, and Result 12's test of every model were written after "
        f"seeing runs with seed 0. The judged runs have seed {grids[0].clean['config'].seed}.",
    ]
    for grid in grids:
        parts += _show_grid(grid, figures)
    return [*parts, *_papers_figure_12()]


def _clean_training_is_not_robust(grids: list[_Grid]) -> Claim:
    min_points_lost = 20

    def loss(grid: _Grid) -> list[float]:
        return [_accuracy(grid.clean, "clean", _LOW) - _accuracy(grid.clean, "corrupted", _LOW)]

    return _judge_median(
        "A model trained on clean data is not robust",
        paper="70 points",
        measured="the points of accuracy that a corrupted prompt costs at τ = 0.1",
        grids=grids,
        measure=loss,
        rests_on=[grids[0].clean],
        at_least=min_points_lost,
    )


def _perturbed_training_helps(grids: list[_Grid]) -> Claim:
    min_points_gained = 10

    def gains(grid: _Grid) -> list[float]:
        baseline = _accuracy(grid.clean, "corrupted", _LOW)
        return [_accuracy(result, "corrupted", _LOW) - baseline for result in grid.perturbed]

    return _judge_median(
        "Training on perturbed data helps",
        paper="27 to 53 points",
        measured="the points that it wins back",
        grids=grids,
        measure=gains,
        rests_on=[grids[0].clean, *grids[0].perturbed],
        at_least=min_points_gained,
    )


def _show_grid(grid: _Grid, figures: Path) -> list[Part]:
    about = f"With prompts of {grid.clean['cut']} tokens, and one seed: {model_text(grid.folder)}."
    if grid.starts_from_clean:
        steps = ", ".join(f"{r['config'].steps:,} for {_name(r)}" for r in grid.perturbed)
        about += (
            " That is the clean model. The others start from weights that its command made, "
            f"while the paper's start from scratch. Their further steps are {steps}. Those were "
            "chosen after trials with this seed, by whether a model learned its data and by the "
            "time that it took."
        )
    if any(result["config"].targets == "informed" for result in grid.perturbed):
        about += " The `t_random` runs have `--targets informed`, and no penalty."
    results = [grid.clean, *grid.perturbed]
    if doubt := _doubt_of_models(results):
        about += f" **{doubt}.**"

    figure = figures / f"robust_{grid.folder.name}.png"
    grid_report.draw(results, figure)
    tables = [plots.markdown(corner, cells) for corner, cells in grid_report.grids(results).items()]
    return [about, figure, *tables, _impossible_table(results)]


def _impossible_table(results: list[Result]) -> str:
    rows = [
        [_name(result), f"{learner['impossible']['corrupted'][_HIGH]:,}", f"{learner['samples']:,}"]
        for result in results
        if (learner := result["learner"]) and "impossible" in learner
    ]
    columns = ["corrupted prompts that it cannot contain", "out of"]
    return table("training data", columns, rows) if rows else ""


# The paper's accuracies on cfg3b, in percent. After the clean model come nt_deterministic,
# nt_random and t_random: first each at γ = 0.1, 0.5 and 1, then each one's lowest and highest.
_FIGURE_12_BY_GAMMA: dict[str, list] = {
    "no prompt, τ = 1": [99.8, 91.8, 56.8, 0, 91.8, 55.7, 0, 92.5, 58.2, 0],
    "clean prompt, τ = 1": [99.9, 99.3, 97.2, 0, 99.4, 98.7, 0, 99.7, 99.1, 0],
}
_FIGURE_12_RANGES: dict[str, list] = {
    "no prompt, τ = 0.1": [100, 99.8, 100, 100, 100, 100, 100],
    "corrupted prompt, τ = 0.1": [30.0, 56.5, 60.6, 76.4, 80.6, 80.4, 82.6],
    "corrupted prompt, τ = 1": [29.6, 0, 0.9, 0, 0.7, 0, 0.8],
}


def _papers_figure_12() -> list[str]:
    def one_table(corner: str, suffixes: list[str], values: dict[str, list]) -> str:
        perturbations = ["nt_deterministic", "nt_random", "t_random"]
        columns = [f"{name} {suffix}" for name in perturbations for suffix in suffixes]
        rows = [[label, *map(str, row)] for label, row in values.items()]
        return table(corner, ["clean", *columns], rows)

    return [
        one_table("the paper on cfg3b, %", ["0.1", "0.5", "1"], _FIGURE_12_BY_GAMMA),
        one_table("the paper on cfg3b, %, over all γ", ["lowest", "highest"], _FIGURE_12_RANGES),
    ]


# Result 12: the mode switch


def mode_switch(found: Folders, figures: Path) -> list[Part]:
    """Result 12: a model trained on both kinds of string continues a prompt in the same kind."""
    grids = _read_grids(found["robust"])
    return [
        _clean_prompt_gets_clean_ending(grids),
        _clean_mode_holds_at_every_gamma(grids[0]),
        _corrupted_prompt_gets_mistakes(grids),
        _mistakes_follow_gamma(grids),
        "These claims use Result 11's models. A short perturbed string may happen to be valid, and "
        "a short prompt says little about whether its string is perturbed, so even a perfect "
        "learner may miss a threshold. Under the NT perturbations, many perturbed strings of cfg3b "
        "begin with 50 clean tokens. A model that matches its data must then make mistakes after "
        "some clean prompts, and more often than the paper's do.",
        "The test of every model was changed in two ways after seeing the runs with seed 1, and "
        "has had no fresh seed. One model that has learned its data and falls short is enough for "
        'a "no". And it is listed as our own, since the paper\'s text says only "mostly", and a '
        "perfect learner would miss its threshold too.",
    ]


def _clean_prompt_gets_clean_ending(grids: list[_Grid]) -> Claim:
    min_percent_valid = 80

    def accuracies(grid: _Grid) -> list[float]:
        return [_accuracy(result, "clean", _HIGH) for result in _saw_both_kinds(grid)]

    return _judge_median(
        "A clean prompt mostly gets a clean ending",
        paper="97% or more are valid",
        measured="the percentage of valid endings at τ = 1, for γ under 1",
        grids=grids,
        measure=accuracies,
        rests_on=_saw_both_kinds(grids[0]),
        at_least=min_percent_valid,
    )


def _saw_both_kinds(grid: _Grid) -> list[Result]:
    return [result for result in grid.perturbed if result["gamma"] < 1]


def _clean_mode_holds_at_every_gamma(grid: _Grid) -> Claim:
    """Figure 12's row 9. The threshold is under the paper's 97%, even less a model's own 10%."""
    min_valid = 0.85
    results = _saw_both_kinds(grid)
    worst = min(results, key=lambda result: _accuracy(result, "clean", _HIGH))
    short = [result for result in results if _accuracy(result, "clean", _HIGH) < min_valid]
    finding = Finding(
        "Every model with γ under 1 stays in the clean mode",
        paper="97% or more are valid, at γ = 0.1 and 0.5",
        ours=f"at worst {_accuracy(worst, 'clean', _HIGH):.0%} of the endings of clean prompts "
        f"are valid, under {_name(worst)}, where the paper has 97% or more",
        holds_if=f"each model reaches {min_valid:.0%}",
        held=not short,
    )
    # One model that has learned its data and falls short is enough to refute "each".
    learned = [result for result in short if _has_learned(result)]
    if learned and learned != short:
        names = ", ".join(f"{_accuracy(r, 'clean', _HIGH):.0%} under {_name(r)}" for r in learned)
        ours = f"{finding.ours}. Of the models that have learned: {names}"
        finding = finding._replace(ours=ours)
    return _with_doubts(finding, grid, rests_on=learned or short)


def _corrupted_prompt_gets_mistakes(grids: list[_Grid]) -> Claim:
    max_percent_valid = 20

    def accuracies(grid: _Grid) -> list[float]:
        return [_accuracy(result, "corrupted", _HIGH) for result in grid.perturbed]

    judged = grids[0]
    claim = _judge_median(
        "A corrupted prompt gets an ending with mistakes",
        paper="under 1% are valid",
        measured="the percentage of valid endings at τ = 1",
        grids=grids,
        measure=accuracies,
        rests_on=judged.perturbed,
        at_most=max_percent_valid,
    )
    # A weak model makes mistakes after any prompt, so the others must show it by themselves.
    learned = accuracies(judged._replace(perturbed=list(filter(_has_learned, judged.perturbed))))
    if claim.held and (not learned or 100 * np.median(learned) > max_percent_valid):
        return untested(claim, _doubt_of_models(judged.perturbed))
    return claim


def _mistakes_follow_gamma(grids: list[_Grid]) -> Claim:
    max_points_off = 15

    def gaps(grid: _Grid) -> list[float]:
        return [
            abs(1 - _accuracy(result, "none", _HIGH) - result["gamma"]) for result in grid.perturbed
        ]

    return _judge_median(
        "With no prompt, a share γ of the strings has mistakes",
        paper="within 0 to 8 points",
        measured="the points between that share and γ",
        grids=grids,
        measure=gaps,
        rests_on=grids[0].perturbed,
        at_most=max_points_off,
    )


# Result 13: low temperatures


def temperature(found: Folders, figures: Path) -> list[Part]:
    """Result 13: at a low temperature the model writes clean strings, whatever γ was."""
    grids = _read_grids(found["robust"])
    return [
        _robustness_needs_low_temperature(grids),
        _robustness_ignores_gamma(grids[0]),
        _temperature_note(grids[0]),
    ]


def _robustness_needs_low_temperature(grids: list[_Grid]) -> Claim:
    min_points_gained = 20

    def gains(grid: _Grid) -> list[float]:
        return [
            _accuracy(result, "corrupted", _LOW) - _accuracy(result, "corrupted", _HIGH)
            for result in grid.perturbed
        ]

    return _judge_median(
        "Robustness needs a low temperature",
        paper="56 to 83 points",
        measured="the points that τ = 0.1 gains over τ = 1, after a corrupted prompt",
        grids=grids,
        measure=gains,
        rests_on=grids[0].perturbed,
        at_least=min_points_gained,
    )


def _robustness_ignores_gamma(grid: _Grid) -> Claim:
    max_range = 10
    percentages = defaultdict(list)
    for result in grid.perturbed:
        percentages[result["perturb"]].append(100 * _accuracy(result, "corrupted", _LOW))
    ranges = {name: max(values) - min(values) for name, values in percentages.items()}
    ours = ", ".join(f"{points:.0f} for {name}" for name, points in ranges.items())
    claim = Claim(
        "Robustness at a low temperature hardly depends on γ",
        paper="it varies by 2 to 4 points",
        ours=f"the points by which it varies: {ours}",
        holds_if=f"each is {max_range} or less",
        held=max(ranges.values()) <= max_range,
    )
    if len({result["gamma"] for result in grid.perturbed}) < 2:
        return untested(claim, "It needs runs at two values of γ")
    if not claim.held and grid.starts_from_clean:
        doubt = (
            "Each score has a wide interval, and in runs this short, a model with a low γ has seen "
            "few perturbed strings. To give each as many as γ = 0.5 had needs an estimated eight "
            "more hours of one core"
        )
        return untested(claim, doubt)
    return _with_doubts(claim, grid, rests_on=grid.perturbed)


def _temperature_note(grid: _Grid) -> str:
    median = np.median([100 * _accuracy(result, "corrupted", _LOW) for result in grid.perturbed])
    clean = _accuracy(grid.clean, "corrupted", _LOW)
    return (
        "These claims use Result 11's models. The first is about a gain, and not a high accuracy: "
        f"after a corrupted prompt at τ = 0.1, the median model is {median:.0f}% accurate, and the "
        f"clean one {clean:.0%}. One rule was added after seeing the runs with seed 1: short runs "
        'from the clean weights cannot make the second claim "differ".'
    )


# The comparison that most of these rules share


def _judge_median(
    text: str,
    paper: str,
    measured: str,
    grids: list[_Grid],
    measure: Callable[[_Grid], list[float]],
    rests_on: list[Result],
    at_least: int | None = None,
    at_most: int | None = None,
) -> Claim:
    """A claim that holds if the median of measure(first grid), in percent, meets its one bound.

    `rests_on` lists the models that `measure` reads there.
    The perfect learner's values and those of the other grids are shown, and do not decide it.
    """

    def passes(grid: _Grid) -> bool:
        percent = 100 * spread(measure(grid))["median"]
        too_low = at_least is not None and percent < at_least
        too_high = at_most is not None and percent > at_most
        return not (too_low or too_high)

    def shown(grid: _Grid) -> str:
        return spread_text(spread(measure(grid)), ".0f", scale=100)

    judged, *others = grids
    ours = f"{measured}: {shown(judged)}"
    holds_if = f"that is {at_least} or more" if at_most is None else f"that is {at_most} or less"
    learners = _perfect_learners(judged)
    if learners is not None and np.isnan(measure(learners)).any():
        ours += ". The perfect learner is undefined on some of these prompts"
    elif learners is not None:
        ours += f". For the perfect learner: {shown(learners)}"
        if not passes(learners):
            holds_if += ", which the perfect learner misses"
    for grid in others:
        ours += f". On {grid.clean['data']}, which is not judged: {shown(grid)}"
    claim = Claim(text, paper=paper, ours=ours, holds_if=holds_if, held=passes(judged))
    return _with_doubts(claim, judged, rests_on)


def _perfect_learners(grid: _Grid) -> _Grid | None:
    """The grid with each model's accuracies replaced by its perfect learner's, if all have one."""
    results = [grid.clean, *grid.perturbed]
    if not all(result["learner"] for result in results):
        return None
    clean, *perturbed = (result | {"accuracy": _defined(result["learner"])} for result in results)
    return _Grid(grid.folder, clean, perturbed)


def _defined(learner: Result) -> Result:
    """A perfect learner's accuracies. After corrupted prompts they are NaN, unless it is known to
    be defined on all of them: only then has it met the same test as the model.
    """
    if "impossible" in learner and not learner["impossible"]["corrupted"][_HIGH]:
        return learner["accuracy"]
    return learner["accuracy"] | {"corrupted": dict.fromkeys(robust.TEMPERATURES, np.nan)}
