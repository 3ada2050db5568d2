"""What a claim is, and the pieces of text that the report's sections share.

A section is a function in one of the claims_*.py files. It takes `found`, the run folders of each
group of experiments, and `figures`, a folder to draw in. It returns its claims, paragraphs, tables
and figures. Each claim comes from a rule: a small function that names a threshold, and compares
our result with it. report.py puts the sections on one page.

A claim is shown, or differs, or is not tested at this scale. A rule that fails says "differs" only
if the model has learned its task and the method passes on ideal input: see unless_in_doubt.
"""

from pathlib import Path
from typing import Any, NamedTuple

from cfglab import plots, runs
from cfglab.cli import InputError
from cfglab.intervals import percent_text
from cfglab.plots import Grid


class Claim(NamedTuple):
    text: str  # what the paper claims
    paper: str  # its evidence
    ours: str  # our evidence
    holds_if: str  # the rule, in words
    held: bool | None  # the verdict: shown, differs, or None if these runs cannot decide it


class Finding(Claim):
    """A test of our own, which the paper does not make. The page lists these apart."""


Part = Claim | str | Path  # a str is Markdown, and a Path is a figure
Folders = dict[str, list[Path]]  # by the groups of experiments.py
Result = dict[str, Any]  # what a script saved as JSON

COMPETENT = 0.9  # a less accurate model has not learned its grammar, and the report says so
SAME_MODEL = "The model is that of Result 1."


def untested(claim: Claim, *doubts: str) -> Claim:
    """The claim without its verdict, if any doubt is not empty. A doubt says what is needed."""
    reasons = [doubt for doubt in doubts if doubt]
    if not reasons:
        return claim
    return claim._replace(held=None, ours=". ".join([claim.ours, *reasons]))


def unless_in_doubt(claim: Claim, *doubts: str) -> Claim:
    """The same, but only for a rule that failed. What a weak model shows is still shown."""
    return claim if claim.held else untested(claim, *doubts)


def doubt_of_accuracy(accuracy: float) -> str:
    """Empty if a model with this accuracy has learned its grammar."""
    if accuracy >= COMPETENT:
        return ""
    return f"The model is {accuracy:.1%} accurate, and needs training until it is {COMPETENT:.0%}"


def read(folder: Path, script: str) -> Result:
    """A script's saved result, with the run's settings under "config"."""
    result = runs.read_json(folder / f"{script}.json")
    return result | {"config": runs.read_config(folder)}


def model_text(folder: Path) -> str:
    """A run's grammar, model and training, in words."""
    config = runs.read_config(folder)
    shape = f"`{config.pos}` attention, {config.heads} heads, width {config.dim}"
    return f"{Path(config.data).stem}, {shape}, {training_text(folder)}"


def training_text(folder: Path) -> str:
    """The part of model_text that the runs of a comparison have in common."""
    config = runs.read_config(folder)
    log = runs.read_log(folder)
    if not log:
        raise InputError(f"{folder / 'log.jsonl'} is missing or empty; restore it, or train again")

    phrases = [f"{config.layers} layers" if config.layers > 1 else "one layer"]
    phrases.append("the GPT-2 block" if config.block == "gpt2" else "the modern block")
    if config.canon:
        phrases.append("Canon layers")
    phrases.append(f"{config.windows} windows")
    phrases.append(f"a context of {config.context}")
    phrases.append(f"{log[-1]['tokens'] / 1e6:,.1f} million tokens")
    phrases.append("SOAP" if config.optimizer == "soap" else "AdamW")
    if config.targets == "exact":
        phrases.append("exact targets")
    if config.invalid_penalty:
        phrases.append("a penalty on impossible tokens")
    return ", ".join(phrases)


def accuracy_text(r: Result) -> str:
    """The accuracy in percent, such as "95.7 ±1.4"."""
    return percent_text(r["accuracy"], r["accuracy_interval"])


def mean_text(r: Result, key: str, style: str) -> str:
    """The mean r[key] in the format `style`, such as "0.0074 ±0.0006"."""
    mean = r[key]
    _, high = r[f"{key}_interval"]
    return f"{mean:{style}} ±{high - mean:{style}}"


def table(corner: str, columns: list[str], rows: list[list[str]]) -> str:
    """A Markdown table. Each row begins with its label, and `corner` stands above the labels."""
    labels = [row[0] for row in rows]
    cells = [row[1:] for row in rows]
    return plots.markdown(corner, Grid(values=None, rows=labels, columns=columns, texts=cells))


def runs_table(folders: list[Path], corner: str = "grammar, attention type") -> str:
    """A row for each run, with its size and what evaluate.py measured."""
    rows = []
    for folder in folders:
        result = read(folder, "evaluate")
        config = result["config"]
        rows.append(
            [
                f"{result['data']}, {config.pos}",
                str(config.layers),
                str(config.heads),
                str(config.dim),
                f"{result['parameters']:,}",
                accuracy_text(result),
                accuracy_text(result["completions"][-1]),
                mean_text(result, "kl", ".4f"),
            ]
        )
    columns = ["layers", "heads", "width", "parameters", "accuracy, %", "after a prompt, %", "KL"]
    return table(corner, columns, rows)


def scores_table(folders: list[Path], corner: str = "grammar, kind (layers, heads, width)") -> str:
    """Another name for runs_table."""
    return runs_table(folders, corner)
