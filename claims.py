"""What a section of the report is made of, and the pieces that the sections share.

A section is a function in one of the claims_*.py files. It takes the run folders of its
experiments and a folder for new figures, and returns claims, paragraphs, tables and figures.
A claim carries its own threshold, so the verdict is computed where it is stated.
"""

from pathlib import Path
from typing import Any, NamedTuple

import plots
import runs
from config import TrainConfig
from evaluate import percent_text
from plots import Grid


class Claim(NamedTuple):
    text: str
    paper: str
    ours: str
    threshold: str
    held: bool | None


Part = Claim | str | Path
Folders = dict[str, list[Path]]
COMPETENT = 0.8  # a comparison with a model that is less accurate than this gets no verdict


def read(folder: Path, script: str) -> dict[str, Any]:
    return runs.read_json(folder / f"{script}.json") | {"config": runs.read_config(folder)}


def scale(folder: Path, shape: bool = True) -> str:
    """What a model is, and how it was trained."""
    c, tokens = read(folder, "train")["config"], runs.read_log(folder)[-1]["tokens"]
    words = [f"{Path(c.data).stem}, `{c.pos}` attention, {c.heads} heads, width {c.dim}"] * shape
    words += [
        f"{c.layers} layers",
        "the paper's block" if c.block == "gpt2" else "the modern block",
    ]
    words += ["Canon layers"] * c.canon + [f"{c.windows} windows", f"a context of {c.context}"]
    words += [f"{tokens / 1e6:,.1f} million tokens", "SOAP" if c.optimizer == "soap" else "AdamW"]
    words += ["exact targets"] * (c.targets == "exact")
    return ", ".join(words + ["a penalty on impossible tokens"] * bool(c.invalid_penalty))


def the_model(found: Folders) -> str:
    r = read(folder := found["inside"][0], "evaluate")
    return (
        f"The model has {r['parameters']:,} parameters, and {rate(r)}% accuracy: {scale(folder)}."
    )


def rate(r: dict[str, Any]) -> str:
    return percent_text(r["accuracy"], r["accuracy_interval"]).replace("± ", "±")


def mean(r: dict[str, Any], key: str, style: str) -> str:
    return f"{r[key]:{style}} ±{r[f'{key}_interval'][1] - r[key]:{style}}"


def scores(folders: list[Path], corner: str = "grammar, kind (layers, heads, width)") -> str:
    """A table with a row for each run."""
    rows = [read(folder, "evaluate") for folder in folders]
    labels = [f"{r['data']}, {_shape(r['config'])}" for r in rows]
    cells = [
        [f"{r['parameters']:,}", rate(r), rate(r["completions"][-1]), mean(r, "kl", ".4f")]
        for r in rows
    ]
    columns = ["parameters", "accuracy, %", "after a prompt, %", "KL"]
    return plots.markdown(corner, Grid(None, labels, columns, cells)) if rows else ""


def _shape(c: TrainConfig) -> str:
    return f"{c.pos} ({c.layers}, {c.heads}, {c.dim})"
