"""The page's section on what one more level of a grammar costs, in tokens and in processor time.

Each size of model trains on each cut of cfg3f for several numbers of steps. Those are whole runs,
since a model is far better at the end of its schedule than at the same step of a longer one.
"""

import itertools
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cfglab import plots, runs
from cfglab.reproduce import tables
from cfglab.reproduce.tables import Found, Part, read, table

_TARGETS = (0.5, 0.9)  # accuracies
_ALL_LEVELS = 7  # of cfg3f
_FURTHEST = 5  # how far a line through two trials is followed, in units of the gap between them


class Cost(NamedTuple):
    tokens: float  # in millions
    minutes: float  # of one processor


class Trial(NamedTuple):
    cost: Cost
    accuracy: float


def cost_of(target: float, trials: list[Trial]) -> Cost | None:
    """The cost at which the accuracy crosses the target; None if no two trials lie around it."""
    for below, above in itertools.pairwise(sorted(trials)):
        if below.accuracy < target <= above.accuracy:
            return _along(below.cost, above.cost, _share(target, below, above))
    return None


def cost_beyond(target: float, trials: list[Trial]) -> Cost | None:
    """An estimate for a target that no trial reached, if the two longest are heading for it."""
    if len(trials) < 2:
        return None
    shorter, longest = sorted(trials)[-2:]
    if not _log_odds(shorter.accuracy) < _log_odds(longest.accuracy) < _log_odds(target):
        return None
    share = _share(target, shorter, longest)
    return _along(shorter.cost, longest.cost, share) if share <= _FURTHEST else None


def extended(costs: dict[int, Cost], levels: int) -> Cost | None:
    """The cost of so many levels, if each multiplies it as the last known one did."""
    if len(costs) < 2:
        return None
    lower, upper = sorted(costs)[-2:]
    return _along(costs[lower], costs[upper], share=(levels - lower) / (upper - lower))


def _share(target: float, first: Trial, second: Trial) -> float:
    """Where the target lies, with the first trial at 0 and the second at 1.

    The log odds of a valid string are taken to be linear in the log of the cost.
    """
    low, wanted, high = map(_log_odds, (first.accuracy, target, second.accuracy))
    return (wanted - low) / (high - low)


def _log_odds(accuracy: float) -> float:
    p = np.clip(accuracy, 0.001, 0.999)  # a thousand strings tell no more
    return float(np.log(p / (1 - p)))


def _along(first: Cost, second: Cost, share: float) -> Cost:
    """So far from the first cost toward the second, on a logarithmic scale."""
    return Cost(*(a * (b / a) ** share for a, b in zip(first, second, strict=True)))


def level_cost(found: Found, figures: Path) -> list[Part]:
    by_size: dict[str, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for folder in found["levels"]:
        config = runs.read_config(folder)
        levels = len(runs.read_grammar(folder).require_levels())
        by_size[f"{config.layers}×{config.dim}"][levels].append(folder)
    measured_levels = sorted({levels for size in by_size.values() for levels in size})
    columns = [*measured_levels, _ALL_LEVELS]

    rows = []
    panels: dict[str, dict] = {"tokens, millions": {}, "minutes of one core": {}}
    for (size, folders), target in itertools.product(by_size.items(), _TARGETS):
        trials = {levels: [_trial(folder) for folder in its] for levels, its in folders.items()}
        measured, estimated = _costs(target, trials)
        label = f"{size}, {target:.0%}"
        cells = {n: _bound_text(target, trials[n]) for n in trials}
        cells |= {n: _cost_text(cost) for n, cost in measured.items()}
        cells |= {n: f"≈{_cost_text(cost)}" for n, cost in estimated.items()}
        rows.append([label, *(cells.get(n, "") for n in columns)])
        if measured and estimated:
            last = max(measured)
            dashed = {last: measured[last]} | estimated
            for unit, curves in enumerate(panels.values()):
                curves[label] = _curve(measured, unit)
                curves[f"{label}, estimate"] = _curve(dashed, unit)

    head = ["layers×width, accuracy", *(f"{n} levels" for n in columns)]
    parts: list[Part] = [
        "Millions of tokens (core minutes) to reach an accuracy, on cuts of cfg3f, which has "
        "seven levels. ≈ is extrapolated: from the two longest runs, or at seven levels from "
        "the two levels before.",
        table(head, rows),
    ]
    if panels["tokens, millions"]:
        figure = figures / "level_cost.png"
        title = (
            "The training that a model of so many layers×width needs until 50% or 90% of its "
            "strings are valid, on cfg3f cut to fewer levels. Dashed lines are only estimates"
        )
        plots.lines(figure, title, panels, x="levels", y="cost", log_y=True, paired=True)
        parts.append(figure)
    deepest = measured_levels[-1]
    return [*parts, _sizes_table(deepest, {size: by_size[size][deepest] for size in by_size})]


def _trial(folder: Path) -> Trial:
    config = runs.read_config(folder)
    tokens = runs.read_log(folder)[-1]["tokens"]
    seconds = config.steps * read(folder, "pace")["processor_seconds_per_step"]
    return Trial(Cost(tokens / 1e6, seconds / 60), read(folder, "train")["accuracy"])


def _costs(
    target: float, trials: dict[int, list[Trial]]
) -> tuple[dict[int, Cost], dict[int, Cost]]:
    """By the number of levels, the costs that were measured, and those that are estimates."""
    measured = {}
    estimated = {}
    for levels in sorted(trials):
        if cost := cost_of(target, trials[levels]):
            measured[levels] = cost
        elif cost := cost_beyond(target, trials[levels]):
            estimated[levels] = cost
    if cost := extended(measured | estimated, _ALL_LEVELS):
        estimated[_ALL_LEVELS] = cost
    return measured, estimated


def _curve(costs: dict[int, Cost], unit: int) -> tuple[list[int], list[float]]:
    return list(costs), [cost[unit] for cost in costs.values()]


def _bound_text(target: float, trials: list[Trial]) -> str:
    if min(trials).accuracy >= target:
        return f"under {_cost_text(min(trials).cost)}"
    return f"over {_cost_text(max(trials).cost)}"


def _cost_text(cost: Cost) -> str:
    """Two digits of each, which is all that one seed can give."""
    tokens, minutes = (float(f"{number:.2g}") for number in cost)
    return f"{tokens:,g} ({minutes:,g})"


def _sizes_table(levels: int, by_size: dict[str, list[Path]]) -> str:
    """Each size's accuracy after the same tokens, which shows whether size can stand for them."""
    accuracies = {
        size: {_trial(f).cost.tokens: tables.accuracy(read(f, "train")) for f in folders}
        for size, folders in by_size.items()
    }
    columns = sorted({tokens for row in accuracies.values() for tokens in row})
    rows = [[size, *(row.get(n, "") for n in columns)] for size, row in accuracies.items()]
    head = [f"{levels} levels, accuracy, %", *(f"{n:.2g}M tokens" for n in columns)]
    return table(head, rows)
