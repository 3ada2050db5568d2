"""What a section of the report is made of, and the pieces that the sections share.

A section is a function in one of the claims_*.py files. It takes the run folders of its
experiments and a folder for new figures, and returns claims, paragraphs, tables and figures.
A claim carries its own threshold, so the verdict is computed where it is stated.
"""

from pathlib import Path
from typing import Any, NamedTuple

import plots
import runs
from intervals import percent_text
from plots import Grid


class Claim(NamedTuple):
    text: str
    paper: str
    ours: str
    holds_if: str
    held: bool | None  # None if these runs cannot decide it


Part = Claim | str | Path
Folders = dict[str, list[Path]]
SAME_MODEL = "The model is that of Result 2."
COMPETENT = 0.8  # a less accurate model has not learned its grammar, and the report says so


def read(folder: Path, script: str) -> dict[str, Any]:
    """A script's saved result, with the run's config under "config"."""
    return runs.read_json(folder / f"{script}.json") | {"config": runs.read_config(folder)}


def model_text(folder: Path) -> str:
    c = runs.read_config(folder)
    shape = f"{Path(c.data).stem}, `{c.pos}` attention, {c.heads} heads, width {c.dim}"
    return f"{shape}, {training_text(folder)}"


def training_text(folder: Path) -> str:
    c, tokens = runs.read_config(folder), runs.read_log(folder)[-1]["tokens"]
    words = [
        f"{c.layers} layers" if c.layers > 1 else "one layer",
        "the paper's block" if c.block == "gpt2" else "the modern block",
        "Canon layers" if c.canon else "",
        f"{c.windows} windows",
        f"a context of {c.context}",
        f"{tokens / 1e6:,.1f} million tokens",
        "SOAP" if c.optimizer == "soap" else "AdamW",
        "exact targets" if c.targets == "exact" else "",
        "a penalty on impossible tokens" if c.invalid_penalty else "",
    ]
    return ", ".join(filter(None, words))


def accuracy_text(r: dict[str, Any]) -> str:
    return percent_text(r["accuracy"], r["accuracy_interval"])


def mean_text(r: dict[str, Any], key: str, style: str) -> str:
    return f"{r[key]:{style}} ±{r[f'{key}_interval'][1] - r[key]:{style}}"


def scores_table(folders: list[Path], corner: str = "grammar, kind (layers, heads, width)") -> str:
    """A row for each run."""
    labels, cells = [], []
    for r in (read(folder, "evaluate") for folder in folders):
        c, prompted = r["config"], r["completions"][-1]
        labels.append(f"{r['data']}, {c.pos} ({c.layers}, {c.heads}, {c.dim})")
        accuracies = [accuracy_text(r), accuracy_text(prompted)]
        cells.append([f"{r['parameters']:,}", *accuracies, mean_text(r, "kl", ".4f")])
    columns = ["parameters", "accuracy, %", "after a prompt, %", "KL"]
    return plots.markdown(corner, Grid(None, labels, columns, cells))
