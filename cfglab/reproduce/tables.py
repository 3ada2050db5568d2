"""What the page's sections share: reading a run's results, and writing numbers and tables.

A section is a function of `found`, the run folders of each group of experiments, and `figures`, a
folder to draw in. It returns its paragraphs, tables and figures. Its words must be true of any
runs: what is said about particular ones belongs in their commentary.md (see page.py).
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from cfglab import plots, runs
from cfglab.intervals import Interval, Spread

Found = dict[str, list[Path]]  # by the groups of experiments.py
Part = str | Path  # Markdown, or a figure
Result = dict[str, Any]  # what a script saved as JSON

# The small grammars are the lowest levels of two of the paper's, and stand beside those.
_CUT_FROM = {"mini": "cfg3b", "demo": "cfg3b", "mini3f": "cfg3f", "demo3f": "cfg3f"}


def read(folder: Path, script: str) -> Result:
    return runs.read_json(folder / f"{script}.json")


def papers_grammar(name: str) -> str:
    return _CUT_FROM.get(name, name)


def model_name(folder: Path) -> str:
    """Such as "cfg3b rot"."""
    config = runs.read_config(folder)
    model = "masked LM" if config.objective == "masked" else config.pos
    return f"{Path(config.data).stem} {model}"


def first_of_each_grammar(folders: list[Path]) -> dict[str, Path]:
    """The runs that a figure has room for, by their names."""
    first: dict[str, Path] = {}
    for folder in folders:
        first.setdefault(runs.read_config(folder).data, folder)
    return {model_name(folder): folder for folder in first.values()}


def training_text(folders: list[Path]) -> str:
    """The main ways in which these runs' training may depart from the paper's."""
    configs = [runs.read_config(folder) for folder in folders]

    def every(values: Iterable[str]) -> str:
        return " or ".join(dict.fromkeys(values))

    blocks = every(config.block + "+Canon" * config.canon for config in configs)
    windows = every(config.windows for config in configs)
    targets = every(config.targets for config in configs)
    penalty = every("with" if config.invalid_penalty else "without" for config in configs)
    return f"Training: {blocks} block, {windows} windows, {targets} targets, {penalty} a penalty."


def kl_curve(folder: Path) -> tuple[list[float], list[float]]:
    """The held-out KL, by millions of training tokens."""
    log = runs.read_log(folder)
    return [line["tokens"] / 1e6 for line in log], [line["kl"] for line in log]


def with_margin(value: float, interval: Interval | None, style: str, scale: float = 1) -> str:
    """Such as "95.7±1.4": the value, and the distance to its interval's further end."""
    if interval is None:  # of a single string
        return format(scale * value, style)
    margin = max(abs(end - value) for end in interval)
    return f"{scale * value:{style}}±{scale * margin:{style}}"


def mean(result: Result, key: str, style: str = ".1f", scale: float = 1) -> str:
    return with_margin(result[key], result[f"{key}_interval"], style, scale)


def accuracy(result: Result) -> str:
    return mean(result, "accuracy", scale=100)


def kl(result: Result) -> str:
    return mean(result, "kl", ".2f", scale=1000)


def with_range(spread: Spread, style: str = ".1f", scale: float = 1) -> str:
    """Such as "2.7 (2.6–3.0)": the median, and the range unless it has no width."""
    median, low, high = (format(scale * spread[key], style) for key in ("median", "low", "high"))
    return median if low == high else f"{median} ({low}–{high})"


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table, whose head and rows each begin with a label."""
    corner, *columns = head
    labels = [row[0] for row in rows]
    cells = [row[1:] for row in rows]
    return plots.markdown(corner, plots.Grid(None, labels, columns, texts=cells))
