"""The page's sections on the probes: Results 4 and 5.

Every `result` here is a run's probe.json. It holds result[metric][mask][level], and
result["intervals"] in the same shape.
"""

from pathlib import Path

from cfglab import plots
from cfglab.reproduce import tables
from cfglab.reproduce.experiments import SHORT_FIT
from cfglab.reproduce.tables import Found, Part, Result, model_name, read, table

# The paper's accuracies in percent, from NT2 to NT6, read from its Figures 5 and 7.
_PAPERS_GPT: dict[tuple[str, str], list[float]] = {  # with rot attention
    ("ancestors", "cfg3b"): [100, 100, 100, 100, 100],
    ("ancestors", "cfg3i"): [99.8, 99.2, 99.6, 99.7, 99.6],
    ("ancestors", "cfg3h"): [100, 99.3, 98.2, 98.4, 99.7],
    ("ancestors", "cfg3g"): [99.0, 97.2, 96.6, 99.3, 100],
    ("ancestors", "cfg3f"): [94.2, 93.3, 95.2, 97.7, 100],
    ("ancestors_at_ends", "cfg3b"): [100, 99.8, 99.6, 100, 100],
    ("ancestors_at_ends", "cfg3i"): [100, 100, 100, 98.4, 97.2],
    ("ancestors_at_ends", "cfg3h"): [100, 100, 99.4, 99.7, 99.8],
    ("ancestors_at_ends", "cfg3g"): [99.8, 99.5, 99.7, 100, 100],
    ("ancestors_at_ends", "cfg3f"): [98.1, 98.9, 99.3, 99.2, 100],
}
_PAPERS_MASKED_LM: dict[tuple[str, str], list[float]] = {
    ("ancestors", "cfg3b"): [99.9, 99.7, 100, 100, 100],
    ("ancestors", "cfg3f"): [77.5, 84.0, 96.3, 99.6, 100],
    ("ancestors_at_ends", "cfg3b"): [85.7, 85.7, 98.9, 100, 100],
    ("ancestors_at_ends", "cfg3f"): [80.0, 69.3, 78.2, 99.1, 100],
}


def full_probe(found: Found, figures: Path) -> list[Part]:
    """Result 4: a linear probe reads the parse tree from the last layer (Figures 5, 20 and 21)."""
    parts: list[Part] = [
        "A linear probe reads all the last layer's states, and names each token's ancestors and "
        "the NT ends. Ideal states are the parser's own beliefs."
    ]
    for folder in found["inside"]:
        result = read(folder, "probe")
        fits = [result]
        if folder in found["short_fit"]:
            fits.append(read(folder / SHORT_FIT, "probe"))
        rows = _papers_row(_PAPERS_GPT, result, "ancestors")
        rows += [_row(f"{f['settings']['steps']:,} steps", f, "ancestors", "full") for f in fits]
        rows += [
            _row("untrained", result, "untrained_ancestors", "full"),
            _row("ideal states", result, "ideal_ancestors", "full"),
            _row("ends", result, "boundaries", "full"),
            _row("ends, majority guess", result, "majority_boundaries"),
        ]
        parts.append(_level_table(folder, result, rows))

    drawn = tables.first_of_each_grammar(found["inside"])
    results = {}
    for name, folder in drawn.items():
        result = read(folder / SHORT_FIT if folder in found["short_fit"] else folder, "probe")
        results[f"{name}, probes of {result['settings']['steps']:,} steps"] = result
    for sweep, unit in (("layers", "layer (0 is the embeddings)"), ("snapshots", "training step")):
        swept = {name: result for name, result in results.items() if len(result[sweep]) > 1}
        if swept:
            parts.append(_draw_sweep(swept, sweep, unit, figures / f"probe_{sweep}.png"))
    return parts


def _draw_sweep(results: dict[str, Result], sweep: str, unit: str, figure: Path) -> Path:
    panels = {}
    for name, result in results.items():
        points = result[sweep]
        panels[name] = {
            f"NT{level}": (
                [int(x) for x in points],
                [100 * scores["ancestors"][level] for scores in points.values()],
            )
            for level in result["ceiling"]
        }
    worst = min(min(result["ancestors"]["full"].values()) for result in results.values())
    title = (
        f"In the end, a linear probe names at least {worst:.1%} of the tokens' ancestors on every "
        "level. NT2 is the level below the root"
    )
    plots.lines(figure, title, panels, x=unit, y="ancestors named, %")
    return figure


def local_probe(found: Found, figures: Path) -> list[Part]:
    """Result 5: the states at a nonterminal's last token say which one it is (Figure 7)."""
    metric = "ancestors_at_ends"
    parts: list[Part] = [
        "At an NT end, a probe names the NT from that state (diagonal, as in the paper's row), or "
        "with its two neighbours (tridiagonal). The ceiling is the best guess from the prefix."
    ]
    for folder in found["inside"]:
        result = read(folder, "probe")
        rows = _papers_row(_PAPERS_GPT, result, metric)
        rows.append(_row("diagonal", result, metric, "diagonal"))
        if folder in found["short_fit"]:
            short = read(folder / SHORT_FIT, "probe")
            rows.append(_row(f"at {short['settings']['steps']:,} steps", short, metric, "diagonal"))
        rows += [
            _row("tridiagonal", result, metric, "tridiagonal"),
            _row("untrained, tridiagonal", result, f"untrained_{metric}", "tridiagonal"),
            _row("ceiling", result, "ceiling"),
        ]
        parts.append(_level_table(folder, result, rows))

    panels = {}
    for name, folder in tables.first_of_each_grammar(found["inside"]).items():
        result = read(folder, "probe")
        scores = {
            "trained": result[metric]["tridiagonal"],
            "untrained": result[f"untrained_{metric}"]["tridiagonal"],
        }
        percents = [[100 * rate for rate in row.values()] for row in scores.values()]
        panels[name] = plots.Grid(percents, list(scores), _levels(result))
    worst = min(min(grid.values[0]) for grid in panels.values())
    figure = figures / "probe_ends.png"
    title = (
        "From the states at a subtree's last token and its two neighbours, a linear probe names "
        f"the subtree's symbol at least {worst:.1f}% of the time"
    )
    x = "level, from the root down"
    plots.heat_maps(figure, title, panels, x, "model", unit="accuracy, %", limits=(0, 100))
    return [*parts, figure]


def masked_lm(found: Found, figures: Path) -> list[Part]:
    """Results 4 and 5: the same probes on a masked LM."""
    parts: list[Part] = []
    for folder in found["masked"]:
        result = read(folder, "probe")
        rows = []
        for metric, mask in (("ancestors", "full"), ("ancestors_at_ends", "diagonal")):
            rows.append(_row(mask, result, metric, mask))
            rows += _papers_row(_PAPERS_MASKED_LM, result, metric)
            rows.append(_row("untrained", result, f"untrained_{metric}", mask))
        parts.append(_level_table(folder, result, rows))
    return parts


def _levels(result: Result) -> list[str]:
    return [f"NT{level}" for level in result["ceiling"]]


def _level_table(folder: Path, result: Result, rows: list[list[str]]) -> str:
    return table([f"{model_name(folder)}, %", *_levels(result)], rows)


def _row(label: str, result: Result, metric: str, mask: str | None = None) -> list[str]:
    """Each level's score. The majority guess and the ceiling have no mask."""
    scores = result[metric]
    intervals = result["intervals"][metric]
    if mask is not None:
        scores = scores[mask]
        intervals = intervals[mask]
    return [label, *(tables.with_margin(scores[n], intervals[n], ".1f", 100) for n in scores)]


def _papers_row(
    paper: dict[tuple[str, str], list[float]], result: Result, metric: str
) -> list[list[str]]:
    """That row, or no rows. A small grammar's levels are the lowest of its source's."""
    name = tables.papers_grammar(result["data"])
    if (metric, name) not in paper:
        return []
    label = "paper" if name == result["data"] else f"paper, rot, {name}'s lowest levels"
    lowest = paper[metric, name][-len(_levels(result)) :]
    return [[label, *map(str, lowest)]]
