"""Results 11 to 13: corrupted prompts, and training on perturbed strings (section 6.2).

A model reads a prompt with mistakes in it. Its completion counts if it is right after the clean
prompt. Perturbed training data is itself a grammar, so the parser can play its perfect learner,
which shows how much of the model's behaviour is just exact inference.

    python train.py --preset demo --perturb t_random --gamma 0.5
    python robust.py runs/demo-t_random0.5-rot-demo-seed0 runs/demo-rot-demo-seed0
"""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import earley
import evaluate
import machine
import parse
import plots
import runs
from branching import Rule
from cli import InputError, flag, notice, progress, read_flags, run_script
from evaluate import Setup
from grammar import Grammar
from intervals import percent_text, wilson
from plots import Grid

RATES = {"t_random": 0.15, "nt_random": 0.10, "nt_deterministic": 0.05}
PROMPTS, TEMPERATURES = ("none", "corrupted", "clean"), ("0.1", "0.2", "1")
# From (n, cut) prompts, a random generator and a temperature: each whole string, if it ends.
_Writer = Callable[[np.ndarray, np.random.Generator, float], list[np.ndarray | None]]


@dataclass(frozen=True)
class RobustConfig:
    runs: tuple[str, ...] = flag((), "run folders, before any flag", positional=True)
    samples: int | None = flag(None, "strings behind each number (default: up to 2000, by cost)", 1)
    cut: int | None = flag(None, "the length of the prompts (default: the grammar's own)", 0)
    rho: float = flag(0.15, "the chance that a corrupted prompt's token is drawn anew", 0)
    learner_samples: int | None = flag(
        None, "strings for the perfect learner (default: 500 on a small grammar, or else 0)", 0
    )
    figure: str | None = flag(None, "where the grid of several runs goes (default: beside them)")
    seed: int = flag(0, "fixes the prompts and the sampling", 0)
    device: str = flag("auto", "cpu, cuda, cuda:N or mps")
    json: bool = flag(False, "print JSON in place of the table")


def perturb(g: Grammar, kind: str, gamma: float = 1.0) -> Grammar:
    """The grammar of the training data, in which a share gamma of the strings is perturbed.

    A new root chooses between g and a copy of it. In the copy, each symbol of the perturbed level
    passes through one more rule, which sometimes gives another symbol of that level.
    """
    if kind == "none" or not gamma:
        return g
    level = list(range(g.start)) if kind == "t_random" else g.require_levels()[-2]
    rate, inner = RATES[kind], range(g.start, len(g.symbols))
    # The new symbols are numbered in the order of their names: A's copy is ~A, and its gate is ?A.
    names = ["either", *g.nonterminals, *(f"~{a}" for a in g.nonterminals)]
    names += [*(f"?{g.symbols[a]}" for a in level), "?"]
    number = itertools.count(g.start)
    root = next(number)
    clean = {t: t for t in range(g.start)} | {a: next(number) for a in inner}
    copy = clean | {a: next(number) for a in inner}
    gate = {a: next(number) for a in level}
    anything = next(number)  # a random symbol of the level, which may be the old one
    noisy = copy | gate

    rules = [Rule(root, (clean[g.start],), 1 - gamma), Rule(root, (noisy[g.start],), gamma)]
    rules += [Rule(clean[a], tuple(clean[b] for b in rhs), p) for a, rhs, p in g.rules]
    rules += [Rule(copy[a], tuple(noisy[b] for b in rhs), p) for a, rhs, p in g.rules]
    for a, after in zip(level, [*level[1:], level[0]], strict=True):
        other = clean[after] if kind == "nt_deterministic" else anything
        rules += [Rule(gate[a], (clean[a],), 1 - rate), Rule(gate[a], (other,), rate)]
    rules += [Rule(anything, (clean[a],), 1 / len(level)) for a in level]
    used = tuple(rule for rule in rules if rule.prob)
    return replace(g, name=f"{g.name}-{kind}{gamma:g}", nonterminals=tuple(names), rules=used)


def corrupt(g: Grammar, prompts: np.ndarray, rho: float, rng: np.random.Generator) -> np.ndarray:
    """Replace each token, with probability rho, by a random terminal."""
    noise = rng.integers(len(g.terminals), size=prompts.shape)
    return np.where(rng.random(prompts.shape) < rho, noise, prompts)


def score(
    model: evaluate.Model,
    g: Grammar,
    samples: int = evaluate.MOST_SAMPLES,
    cut: int | None = None,
    rho: float = 0.15,
    seed: int = 0,
    setup: Setup = Setup(),
) -> dict[str, Any]:
    """A column of Figure 12, with `accuracy[prompt][temperature]`. `g` is the clean grammar."""

    def write(prompts: np.ndarray, rng: np.random.Generator, temperature: float) -> list:
        done = evaluate.complete(model, g, prompts, rng, temperature, setup)
        return [x if ended else None for x, ended in zip(done.strings, done.ended, strict=True)]

    return _nine_rows(write, g, samples, evaluate.checked_cut(g, cut, setup), rho, seed)


def score_learner(
    data: Grammar,
    g: Grammar,
    samples: int = 500,
    cut: int | None = None,
    rho: float = 0.15,
    seed: int = 0,
    setup: Setup = Setup(),
) -> dict[str, Any]:
    """The same for the perfect learner of the grammar `data`. An impossible prompt defeats it."""
    write = partial(_sample_exactly, data, setup.context)
    return _nine_rows(write, g, samples, evaluate.checked_cut(g, cut, setup), rho, seed)


def _nine_rows(write: _Writer, g: Grammar, n: int, cut: int, rho: float, seed: int) -> dict:
    rngs = [np.random.default_rng([seed, 10, i]) for i in range(3)]
    clean = evaluate.sample_prompts(g, n, cut, rngs[0])
    shown = {"none": clean[:, :0], "corrupted": corrupt(g, clean, rho, rngs[1]), "clean": clean}
    accuracy, interval = ({p: dict[str, Any]() for p in PROMPTS} for _ in range(2))
    for p, t in progress([(p, t) for p in PROMPTS for t in TEMPERATURES], desc="rows"):
        k, strings = shown[p].shape[1], write(shown[p], rngs[2], float(t))
        pairs = zip(clean, strings, strict=True)
        valid = int(parse.accepts(g, [[*a[:k], *x[k:]] for a, x in pairs if x is not None]).sum())
        accuracy[p][t], interval[p][t] = valid / n, wilson(valid, n)
    settings = {"samples": n, "cut": cut, "rho": rho}
    return {"accuracy": accuracy, "accuracy_interval": interval} | settings


@np.errstate(under="ignore", divide="ignore")
def _sample_exactly(
    g: Grammar, context: int, prompts: np.ndarray, rng: np.random.Generator, temperature: float
) -> list[np.ndarray | None]:
    strings: list[np.ndarray | None] = []
    for batch in np.array_split(prompts, -(-len(prompts) // 50)):
        parser, columns = earley.Parser(g, len(batch)), list(batch.T)
        for tokens in columns:
            parser.read(tokens)
        while len(columns) < context and parser.next.any():  # a row that has ended is all zeros
            noisy = np.log(parser.next) / temperature + rng.gumbel(size=parser.next.shape)
            columns.append(np.where(parser.next.any(1), noisy.argmax(1), -1))
            parser.read(columns[-1])
        for row in np.reshape(columns, (-1, len(batch))).T:
            strings.append(row[: (row == g.eos).argmax()] if g.eos in row else None)
    return strings


def grids(results: list[dict[str, Any]]) -> dict[str, Grid]:
    """Figure 12, with a column for each run: the models' grid, and the perfect learners'."""
    results = sorted(results, key=lambda r: (r["gamma"] > 0, r["perturb"], r["gamma"]))
    cells = [(p, t) for p in PROMPTS for t in TEMPERATURES]
    rows = [f"{p.replace('none', 'no')} prompt, τ = {t}" for p, t in cells]
    columns = [f"{r['perturb']} {r['gamma']:g}" if r["gamma"] else "clean" for r in results]
    tables = {}
    for who, found in (("model", results), ("perfect learner", [r["learner"] for r in results])):
        if any(found):
            values = [[100 * r["accuracy"][p][t] if r else np.nan for r in found] for p, t in cells]
            texts = [[_cell(r, p, t) for r in found] for p, t in cells]
            counts = " or ".join(f"{n:,}" for n in sorted({r["samples"] for r in found if r}))
            tables[f"{who}, % of {counts}"] = Grid(values, rows, columns, texts)
    return tables


def report(results: list[dict[str, Any]], path: Path) -> str:
    """Draw the grids, and return them as text."""
    tables, panels = grids(results), {}
    for name, grid in tables.items():
        short = [str(c).replace("deterministic", "determ.").replace("_", " ") for c in grid.columns]
        panels[name] = Grid(grid.values, grid.rows, [c.replace(" ", "\n") for c in short])
    robust = sorted(r["accuracy"]["corrupted"]["0.1"] for r in results)
    span = " to ".join(dict.fromkeys(f"{a:.0%}" for a in (robust[0], robust[-1])))
    title = f"{results[0]['data']}: at τ = 0.1, {span} of corrupted prompts are completed rightly"
    x = "the training data's perturbation, and γ"
    plots.heat_maps(path, title, panels, x, "", "valid, %", limits=(0, 100), across=1)
    text = [plots.table(*table) for table in tables.items()]
    return "\n\n".join([*text, "± covers the 95% interval. Valid means: under the clean grammar."])


def _cell(result: dict[str, Any] | None, prompt: str, temperature: str) -> str:
    if not result:
        return ""
    rate, interval = (result[k][prompt][temperature] for k in ("accuracy", "accuracy_interval"))
    return percent_text(rate, interval)


def main() -> None:
    config = RobustConfig(**read_flags(RobustConfig, __doc__))
    if config.rho > 1:
        raise InputError("--rho is a probability, so it must be at most 1")
    machine.tune_cpu()
    device, results = machine.pick_device(config.device), []
    folders = list({Path(folder).resolve(): folder for folder in config.runs}.values())
    for folder in folders:
        runs.require_causal(folder, "generating strings")
    if len(names := {runs.read_grammar(Path(folder)).name for folder in folders}) > 1:
        raise InputError(f"a grid has one grammar, and these runs have {', '.join(sorted(names))}")
    figure = plots.checked_path(config.figure or Path(folders[0]).resolve().parent / "robust.png")
    for folder in folders:
        notice(f"scoring {folder}")
        run = runs.load(folder, device)
        g, c, setup = run.grammar, run.config, evaluate.setup_for(run.model)
        samples = config.samples or evaluate.affordable(run.model)
        how = (config.cut, config.rho, config.seed, setup)
        result = {"run": folder, "data": g.name, "step": run.step, "perturb": c.perturb}
        result |= {"gamma": 0.0 if c.perturb == "none" else c.gamma, "learner": None}
        result |= score(run.model, g, samples, *how)
        small = g.levels is not None and g.mean_length < 100
        if (n := config.learner_samples) is None:
            n = min(samples, 500) if small else 0
        if n:
            result["learner"] = score_learner(perturb(g, c.perturb, c.gamma), g, n, *how)
        runs.write_json(run.folder / "robust.json", result)
        text = report([result], run.folder / "robust.png")
        results.append(result)
    if len(results) > 1:
        text = report(results, figure)
        notice(f"the grid is {figure}")
    print(json.dumps(results if len(results) > 1 else results[0]) if config.json else text)


if __name__ == "__main__":
    run_script(main)
