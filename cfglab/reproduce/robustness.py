"""The page's sections on perturbed data: Results 11 to 13.

Every `result` here is a run's robust.json, which holds result["accuracy"][prompt][temperature].
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from cfglab import plots, runs
from cfglab.intervals import spread
from cfglab.reproduce import tables
from cfglab.reproduce.tables import Found, Part, Result, read, table

# The paper's accuracies on cfg3b in percent, read from its Figure 12.
_PAPERS_CLEAN_MODEL = 30.0  # after a corrupted prompt, at τ = 0.1
_PAPERS_RANGES = {  # after a corrupted prompt: by τ, the lowest and the highest over all γ
    "t_random": {"0.1": "80.4–82.6", "1": "0–0.8"},
    "nt_random": {"0.1": "76.4–80.6", "1": "0–0.7"},
    "nt_deterministic": {"0.1": "56.5–60.6", "1": "0–0.9"},
}
_PAPERS_BY_GAMMA: dict[tuple[str, str], dict[float, float]] = {  # at τ = 1
    ("clean", "t_random"): {0.1: 99.7, 0.5: 99.1, 1: 0},
    ("clean", "nt_random"): {0.1: 99.4, 0.5: 98.7, 1: 0},
    ("clean", "nt_deterministic"): {0.1: 99.3, 0.5: 97.2, 1: 0},
    ("none", "t_random"): {0.1: 92.5, 0.5: 58.2, 1: 0},
    ("none", "nt_random"): {0.1: 91.8, 0.5: 55.7, 1: 0},
    ("none", "nt_deterministic"): {0.1: 91.8, 0.5: 56.8, 1: 0},
}
_MEANINGS = {  # for the figures' legends
    "t_random": "t_random: random tokens",
    "nt_random": "nt_random: random lowest nonterminals",
    "nt_deterministic": "nt_deterministic: permuted lowest nonterminals",
}
_GAMMA = "share of training strings perturbed, γ"


class _Models(NamedTuple):
    """One grammar's results: of training on clean data, and on each perturbation at each γ."""

    clean: Result
    perturbed: dict[str, list[Result]]

    @property
    def columns(self) -> list[str]:
        return [f"γ={result['gamma']:g}" for result in next(iter(self.perturbed.values()))]

    @property
    def has_papers_grammar(self) -> bool:
        return self.clean["data"] == "cfg3b"


def _by_grammar(folders: list[Path]) -> dict[str, _Models]:
    """Each grammar's folders begin with its clean run."""
    by_grammar: dict[str, _Models] = {}
    for folder in folders:
        result = read(folder, "robust")
        if result["gamma"] == 0:
            by_grammar[result["data"]] = _Models(clean=result, perturbed=defaultdict(list))
        else:
            by_grammar[result["data"]].perturbed[result["perturb"]].append(result)
    return by_grammar


def _cell(result: Result, prompt: str, temperature: str) -> str:
    interval = result["accuracy_interval"][prompt][temperature]
    return tables.with_margin(result["accuracy"][prompt][temperature], interval, ".0f", scale=100)


def _by_gamma(results: list[Result], prompt: str, temperature: str) -> tuple[list, list]:
    percents = [100 * result["accuracy"][prompt][temperature] for result in results]
    return [result["gamma"] for result in results], percents


def robustness(found: Found, figures: Path) -> list[Part]:
    """Result 11: training on mistakes helps a model to continue a prompt that has some."""
    parts: list[Part] = [
        "A share γ of the training strings has changed tokens (t) or lowest nonterminals (nt). "
        "These are the valid endings of corrupted prompts, at temperature τ=0.1."
    ]
    control_results = [read(folder, "robust") for folder in found["control"]]
    controls = {result["data"]: result for result in control_results}
    panels = {}
    gains = []
    for name, models in _by_grammar(found["robust"]).items():
        rows = []
        for kind, results in models.perturbed.items():
            paper = _PAPERS_RANGES[kind]["0.1"] if models.has_papers_grammar else ""
            rows.append([kind, paper, *(_cell(result, "corrupted", "0.1") for result in results)])
        parts.append(table([f"{name}, %", "paper", *models.columns], rows))

        clean = f"Trained on clean data: {_cell(models.clean, 'corrupted', '0.1')}"
        if models.has_papers_grammar:
            clean += f" (paper: {_PAPERS_CLEAN_MODEL})"
        if name in controls:
            clean += f", and {_cell(controls[name], 'corrupted', '0.1')} when trained as long"
        parts.append(f"{clean}.")

        panels[name] = {
            _MEANINGS[kind]: _by_gamma([models.clean, *results], "corrupted", "0.1")
            for kind, results in models.perturbed.items()
        }
        baseline = controls.get(name, models.clean)
        clean_percent = 100 * baseline["accuracy"]["corrupted"]["0.1"]
        gains += [y - clean_percent for _, ys in panels[name].values() for y in ys[1:]]
        if name in controls:
            panels[name]["clean, trained as long"] = ([0], [clean_percent])

    configs = [runs.read_config(folder) for folder in found["robust"]]
    more_steps = [config.steps for config in configs if config.init_from]
    training = tables.training_text(found["robust"])
    title = (
        f"After a prompt with mistakes, models that trained on mistakes score {min(gains):+.0f} to "
        f"{max(gains):+.0f} points against a clean one"
    )
    if more_steps:
        training += (
            f" The perturbed models start from the clean one, and take {min(more_steps):,} to "
            f"{max(more_steps):,} more steps."
        )
        title += " that trained as long" if controls else ". They also trained for longer"
    figure = figures / "robustness.png"
    plots.lines(figure, title, panels, x=_GAMMA, y="valid endings at temperature 0.1, %")
    return [*parts, training, figure]


def mode_switch(found: Found, figures: Path) -> list[Part]:
    """Result 12: a model trained on both kinds of string continues a prompt in the same kind."""
    parts: list[Part] = ["Valid strings at τ=1 [paper]. Result 13 has corrupted prompts."]
    panels: dict[str, dict] = defaultdict(dict)
    mixed = []  # the accuracies of the models that saw both kinds
    for name, models in _by_grammar(found["robust"]).items():
        rows = []
        for prompt, label in (("clean", "clean prompt"), ("none", "no prompt")):
            for kind, results in models.perturbed.items():
                paper = _PAPERS_BY_GAMMA[prompt, kind] if models.has_papers_grammar else {}
                cells = [
                    _with_papers(_cell(result, prompt, "1"), paper.get(result["gamma"]))
                    for result in results
                ]
                rows.append([f"{label}, {kind}", *cells])
        parts.append(table([f"{name}, %", *models.columns], rows))
        prompted = _cell(models.clean, "clean", "1")
        unprompted = _cell(models.clean, "none", "1")
        parts.append(
            f"Trained on clean data: {prompted} after a clean prompt, {unprompted} without."
        )

        for kind, results in models.perturbed.items():
            panels[f"{name}, ours"][_MEANINGS[kind]] = _by_gamma(results, "clean", "1")
            if models.has_papers_grammar:
                paper = _PAPERS_BY_GAMMA["clean", kind]
                panels[f"{name}, the paper's"][_MEANINGS[kind]] = (list(paper), [*paper.values()])
            mixed += [r["accuracy"]["clean"]["1"] for r in results if r["gamma"] < 1]

    figure = figures / "mode_switch.png"
    title = (
        f"Our models that trained on clean and perturbed strings give {min(mixed):.0%} to "
        f"{max(mixed):.0%} of clean prompts a valid ending"
    )
    plots.lines(figure, title, panels, x=_GAMMA, y="valid at temperature 1, %")
    return [*parts, figure]


def temperature(found: Found, figures: Path) -> list[Part]:
    """Result 13: robustness needs a low temperature, and hardly depends on γ."""
    parts: list[Part] = ["Valid endings of corrupted prompts: median (range over γ) [paper]."]
    panels: dict[str, dict] = defaultdict(dict)
    gains = []
    for name, models in _by_grammar(found["robust"]).items():
        temperatures = list(models.clean["accuracy"]["corrupted"])
        rows = []
        for kind, results in models.perturbed.items():
            paper = _PAPERS_RANGES[kind] if models.has_papers_grammar else {}
            spreads = {t: spread(_by_gamma(results, "corrupted", t)[1]) for t in temperatures}
            ours = {t: tables.with_range(spreads[t], ".0f") for t in temperatures}
            rows.append([kind, *(_with_papers(ours[t], paper.get(t)) for t in temperatures)])
            medians = [each["median"] for each in spreads.values()]
            panels[name][_MEANINGS[kind]] = (list(map(float, temperatures)), medians)
            gains.append(medians[0] - medians[-1])
        clean = [100 * rate for rate in models.clean["accuracy"]["corrupted"].values()]
        panels[name]["clean training data"] = (list(map(float, temperatures)), clean)
        rows.append(["clean", *(_cell(models.clean, "corrupted", t) for t in temperatures)])
        parts.append(table([f"{name}, %", *(f"τ={t}" for t in temperatures)], rows))

    figure = figures / "temperature.png"
    title = (
        "After a prompt with mistakes, the lowest temperature gains models that trained on "
        f"mistakes {min(gains):.0f} to {max(gains):.0f} points over the highest"
    )
    plots.lines(figure, title, panels, x="temperature", y="valid endings, % (median model)")
    return [*parts, figure]


def _with_papers(cell: str, papers: float | str | None) -> str:
    return cell if papers is None else f"{cell} [{papers}]"
