"""Results 4 and 5: do the hidden states hold the parse tree? (section 4, Appendix C).

Linear probes (linear_probe.py) guess each token's ancestors s_l(i) and boundaries b_l(i): from the
whole string, from three positions, or from one. They read one layer, then every layer, then the
snapshots that training kept. The controls are the same architecture with random weights, the
majority guess, and the best guess that a prefix allows.

    python probe.py runs/cfg3b-rot-laptop-seed0
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

import evaluate
import linear_probe
import machine
import parse
import plots
import runs
from cli import InputError, flag, notice, read_flags, run_script
from grammar import Grammar
from intervals import percent_text
from linear_probe import MASKS, METRICS, Rate, Settings
from model import GPT
from plots import Grid


@dataclass(frozen=True)
class ProbeConfig:
    run: str = flag(..., "a run folder", positional=True)
    layer: int | None = flag(None, "the block to read; 0 is the embeddings (default: the last)", 0)
    all_layers: bool = flag(True, "also probe every other layer, as in Figure 20")
    all_snapshots: bool = flag(True, "also probe the run's snapshots, as in Figure 21")
    sweep_mask: Literal["full", "tridiagonal", "diagonal"] = flag(
        "full", "the mask under which the other layers and the snapshots are probed"
    )
    preset: Literal["quick", "paper"] = flag(
        "quick", "sets --steps, --batch_size, --heads, --dim and --lr; paper is Appendix A.4"
    )
    steps: int | None = flag(None, "optimiser steps for each probe", 1)
    batch_size: int | None = flag(None, "strings in a step", 1)
    heads: int | None = flag(None, "the probe's heads, H", 1)
    dim: int | None = flag(None, "the width of its position vectors, d'", 1)
    lr: float | None = flag(None, "its peak learning rate", 0)
    mask_first: bool = flag(False, "mask before the softmax, so that no length can leak in")
    samples: int | None = flag(None, "fresh strings behind each score (default: up to 500)", 1)
    seed: int = flag(0, "fixes the strings, the probes and the untrained control", 0)
    device: str = flag("auto", "cpu, cuda, cuda:N or mps")
    json: bool = flag(False, "print JSON in place of the tables")


def untrained(model: GPT, seed: int = 0) -> GPT:
    """The same architecture with random weights. Matrices left at zero would blind it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        control = GPT(model.config)
        for p in control.parameters():
            if p.dim() == 2 and not p.any():
                torch.nn.init.normal_(p, std=p.size(1) ** -0.5)
    return control.to(next(model.parameters()).device).eval()


def _settings(config: ProbeConfig, model: GPT) -> Settings:
    if config.preset == "paper":
        base = linear_probe.PAPER
    elif next(model.parameters()).is_cuda:
        base = Settings(steps=2000, batch_size=32, heads=16, dim=64)
    else:
        base = Settings(steps=max(100, evaluate.affordable(model, 3200, 1e13) // 8))
    given = {f.name: v for f in fields(base) if (v := getattr(config, f.name)) is not None}
    return replace(replace(base, samples=evaluate.affordable(model, 500)), **given)


def _study(run: runs.Run, config: ProbeConfig, device: torch.device) -> dict[str, Any]:
    """All that probe.json holds, with a Rate in the place of each fraction."""
    g, s, setup = run.grammar, _settings(config, run.model), evaluate.setup_for(run.model)
    last = len(run.model.blocks)
    if (layer := last if config.layer is None else config.layer) > last:
        raise InputError(f"--layer is at most {last} for this model")

    def measure(name: str, model: GPT, masks: dict[int, list[str]]) -> dict[int, dict]:
        notice(f"probing {name}, at layer {', '.join(map(str, masks))}")
        keep = run.folder / f".probe-{name.replace(' ', '')}-{layer}-{len(masks)}.pt"

        def hidden(ids: torch.Tensor) -> list[torch.Tensor]:
            states = model.hidden_states(ids)
            return [states[n] for n in masks]

        found = linear_probe.measure(hidden, g, dict(enumerate(masks.values())), s, setup, keep)
        return dict(zip(masks, found, strict=True))

    result: dict[str, Any] = {"run": config.run, "data": g.name, "step": run.step, "layer": layer}
    result |= {"settings": asdict(s), "sweep_mask": (mask := config.sweep_mask)}
    result["ceiling"] = linear_probe.ceiling(g, s, setup)
    result |= {f"majority_{k}": v for k, v in linear_probe.majority(g, s, setup).items()}
    others: dict = {n: [mask] for n in range(last + 1) if n != layer and config.all_layers}
    every = measure(f"step {run.step}", run.model, {layer: [*MASKS]} | others)
    control = measure("untrained", untrained(run.model, s.seed), {layer: [*MASKS]})[layer]
    for prefix, found in (("", every[layer]), ("untrained_", control)):
        result |= {prefix + key: {m: found[m][key] for m in MASKS} for key in METRICS}

    by_step = {run.step: every[layer][mask]}
    for step in runs.snapshots(run.folder) if config.all_snapshots else ():
        if step != run.step:
            model = runs.load(run.folder, device, f"step{step}").model
            by_step[step] = measure(f"step {step}", model, {layer: [mask]})[layer][mask]
    result["layers"] = {n: every[n][mask] for n in sorted(every)}
    return result | {"snapshots": dict(sorted(by_step.items()))}


def _warn_if_ambiguous(g: Grammar) -> None:
    """Where a string has several parses, its labels cannot be known from the string."""
    xs = g.sample(100, np.random.default_rng(0))
    if (share := np.mean([n > 1 for n in parse.count_parses(g, xs, exact=False)])) > 0.1:
        notice(
            f"warning: {share:.0%} of 100 strings of {g.name} have more than one parse, so no "
            "probe can get every label right"
        )


def _plain(value: Any, field: str) -> Any:
    """Nested dicts, with each Rate replaced by one of its fields."""
    if isinstance(value, dict):
        return {key: _plain(inner, field) for key, inner in value.items()}
    return getattr(value, field) if isinstance(value, Rate) else value


def _rows(result: dict[str, Any], metric: str) -> dict[str, dict[int, Rate]]:
    """A table's rows: the model and its controls."""
    rows = {mask: result[metric][mask] for mask in MASKS}
    rows |= {f"untrained, {mask}": result[f"untrained_{metric}"][mask] for mask in MASKS}
    if f"majority_{metric}" in result:
        rows["majority guess"] = result[f"majority_{metric}"]
    if metric == "ancestors_at_ends":
        rows["ceiling, diagonal"] = result["ceiling"]
    return rows


def _sweep_rows(result: dict[str, Any], key: str, metric: str) -> dict[str, dict[int, Rate]]:
    word, mask = "layer" if key == "layers" else "step", result["sweep_mask"]
    rows = {f"{word} {n}": scores[metric] for n, scores in result[key].items()}
    controls = (f"untrained, {mask}", "majority guess", f"ceiling, {mask}")
    return rows | {name: row for name, row in _rows(result, metric).items() if name in controls}


def _grid(rows: dict[str, dict[int, Rate]]) -> Grid:
    rates = [[*row.values()] for row in rows.values()]
    values = [[100 * r.value if r.positions else np.nan for r in row] for row in rates]
    texts = [
        [percent_text(r.value, r.interval) if r.positions else "" for r in row] for row in rates
    ]
    return Grid(values, [*rows], [f"NT{level}" for level in next(iter(rows.values()))], texts)


def _report(result: dict[str, Any], folder: Path) -> str:
    """Draw Figures 5, 7, 19, 20 and 21, and return their tables as text."""
    heading = "{run}: {data}, step {step:,}, layer {layer}".format(**result)
    text = [
        f"{heading}; {result['settings']['samples']:,} fresh strings; ± covers the 95% interval"
    ]

    def show(name: str, subject: str, mask: str, metrics: Sequence[str], rows: Callable) -> None:
        grids = {metric.replace("_", " "): _grid(rows(metric)) for metric in metrics}
        text.extend(plots.table(f"{label}, %", grid) for label, grid in grids.items())
        ours, control = (min(result[p + metrics[0]][mask].values()) for p in ("", "untrained_"))
        title = (
            f"{subject}, {result['data']}: at layer {result['layer']} the {mask} probe's worst "
            f"level scores {ours.value:.1%}, against {control.value:.1%} untrained"
        )
        panels = {label: grid._replace(texts=None) for label, grid in grids.items()}
        path = folder / f"probe_{name}.png"
        plots.heat_maps(path, title, panels, "level", "", "%", limits=(0, 100), across=2)

    rows, mask = partial(_rows, result), result["sweep_mask"]
    show("ancestors", "Ancestors at every position", "full", METRICS[:1], rows)
    show("ends", "Ancestors at NT ends", "diagonal", METRICS[1:2], rows)
    show("boundaries", "Boundaries", "full", METRICS[2:], rows)
    for key, by in (("layers", "layer"), ("snapshots", "step")):
        (folder / f"probe_{key}.png").unlink(missing_ok=True)
        if len(result[key]) > 1:
            show(key, f"The {mask} probe by {by}", mask, METRICS, partial(_sweep_rows, result, key))
    return "\n\n".join(text)


def main() -> None:
    config = ProbeConfig(**read_flags(ProbeConfig, __doc__))
    machine.tune_cpu()
    run = runs.load(config.run, device := machine.pick_device(config.device))
    linear_probe.probed_levels(run.grammar)
    _warn_if_ambiguous(run.grammar)
    result = _study(run, config, device)
    saved = _plain(result, "value")
    # Only an entry that holds a Rate differs from its plain form.
    rates = {key: value for key, value in result.items() if value != saved[key]}
    saved |= {"intervals": _plain(rates, "interval"), "positions": _plain(rates, "positions")}
    runs.write_json(run.folder / "probe.json", saved)
    text = _report(result, run.folder)
    print(json.dumps(saved) if config.json else text)
    for path in run.folder.glob(".probe-*.pt"):
        path.unlink()


if __name__ == "__main__":
    run_script(main)
