"""The paper's linear-probing experiments on a run folder: Figures 5, 7, 19, 20 and 21.

The probe itself is in probe.py. This file applies it to a run's layers and snapshots and to an
untrained control, makes the tables and figures, and saves the progress of a long fit.

    python probe.py runs/cfg3b-rot-laptop-seed0
"""

import json
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfglab import evaluate, parse, plots, runs
from cfglab.cli import notice
from cfglab.generate import Setup
from cfglab.grammar import Grammar, InputError
from cfglab.intervals import percent_text
from cfglab.model import GPT
from cfglab.probe import (
    MASKS,
    METRICS,
    PAPER,
    Hidden,
    Probe,
    ProbeConfig,
    Rate,
    Scores,
    Settings,
    _count_truncated,
    _ProbeSet,
    ceiling,
    ideal,
    majority,
    measure,
    probed_levels,
    untrained,
)

_log = logging.getLogger("cfglab")


def _study_and_report(analysis: runs.Analysis, config: ProbeConfig) -> None:
    """Probe the run, save the result with its figures, and print it even if that fails."""
    result = _study(analysis.run, config, analysis.out)
    saved = _as_json(result)
    try:
        with runs.saving(analysis, saved) as folder:
            _draw(result, folder)
    finally:
        causal = analysis.run.config.objective == "causal"
        print(json.dumps(saved) if config.json else _as_text(result, causal=causal))
        with suppress(OSError):
            for progress_file in analysis.out.glob(".probe-*.pt"):
                progress_file.unlink()


def _study(run: runs.Run, config: ProbeConfig, out: Path) -> dict[str, Any]:
    """All that probe.json holds, with a Rate in the place of each fraction."""
    g = run.grammar
    settings = _settings(config, run.model)
    setup = evaluate.setup_for(run.model)
    last_layer = len(run.model.blocks)
    layer = last_layer if config.layer is None else config.layer
    if layer > last_layer:
        raise InputError(f"--layer is at most {last_layer} for this model")
    probed_levels(g)  # refuses a grammar that has none
    # Read now, so that a damaged one is found before the long fit, and none can change during it.
    snapshots = _load_snapshots(run) if config.all_snapshots else {}
    _warn_if_ambiguous(g)
    with suppress(OSError):  # the result is printed even if it cannot be saved
        out.mkdir(parents=True, exist_ok=True)

    def probe_model(name: str, model: GPT, masks: dict[int, list[str]]) -> dict[int, dict]:
        """The scores by layer and mask, for the layers and masks given."""
        notice(f"probing {name}, at layer {', '.join(map(str, masks))}")

        def hidden(ids: Tensor) -> list[Tensor]:
            states = model.hidden_states(ids)
            return [states[n] for n in masks]

        masks_by_place = dict(enumerate(masks.values()))  # by place in the list that hidden gives
        progress_file = out / f".probe-{name.replace(' ', '')}-{layer}-{len(masks)}.pt"
        scores = measure(hidden, g, masks_by_place, settings, setup, keep=progress_file)
        return dict(zip(masks, scores, strict=True))

    sweep_mask = config.sweep_mask
    all_masks = {layer: list(MASKS)}
    other_layers: dict[int, list[str]] = {}
    if config.all_layers:
        other_layers = {n: [sweep_mask] for n in range(last_layer + 1) if n != layer}
    by_layer = probe_model(f"step {run.step}", run.model, all_masks | other_layers)
    trained = by_layer[layer]
    control = probe_model("untrained", untrained(run.model, settings.seed), all_masks)[layer]
    by_step = {run.step: trained}
    for step in list(snapshots):
        model = snapshots.pop(step).to(setup.device)  # popped, so that one at a time is on a GPU
        by_step[step] = probe_model(f"step {step}", model, {layer: [sweep_mask]})[layer]

    result: dict[str, Any] = {
        "run": config.run,
        "data": g.name,
        "step": run.step,
        "layer": layer,
        "settings": asdict(settings),
        "sweep_mask": sweep_mask,
        "truncated": _count_truncated(g, settings, setup),
        "ceiling": ceiling(g, settings, setup),
    }
    for metric, rates in majority(g, settings, setup).items():
        result[f"majority_{metric}"] = rates
    for metric in METRICS:
        result[metric] = {mask: trained[mask][metric] for mask in MASKS}
        result[f"untrained_{metric}"] = {mask: control[mask][metric] for mask in MASKS}
    if config.ideal:
        notice("probing ideal states")
        (on_ideal,) = measure(ideal(g), g, list(MASKS), settings, setup, out / ".probe-ideal.pt")
        for metric in METRICS:
            result[f"ideal_{metric}"] = {mask: on_ideal[mask][metric] for mask in MASKS}
    result["layers"] = {n: by_layer[n][sweep_mask] for n in sorted(by_layer)}
    result["snapshots"] = {step: by_step[step][sweep_mask] for step in sorted(by_step)}
    return result


def _settings(config: ProbeConfig, model: GPT) -> Settings:
    """The preset's settings, except where a flag is given. A slow model gets fewer strings."""
    if config.preset == "paper":
        preset = PAPER
    elif next(model.parameters()).is_cuda:
        preset = Settings(steps=2000, batch_size=32, heads=16, dim=64)
    else:
        preset = Settings()
        strings = evaluate.affordable(model, most=preset.steps * preset.batch_size, operations=1e13)
        preset = replace(preset, steps=max(100, strings // preset.batch_size))
    preset = replace(preset, samples=evaluate.affordable(model, most=preset.samples))
    flags = {f.name: getattr(config, f.name) for f in fields(Settings)}
    given = {name: value for name, value in flags.items() if value is not None}
    return replace(preset, **given)


def _load_snapshots(run: runs.Run) -> dict[int, GPT]:
    """The run's other snapshots by step, on the CPU."""
    models = {}
    for step in runs.snapshots(run.folder):
        if step != run.step:
            try:
                models[step] = runs.load(run.folder, checkpoint=f"step{step}").model
            except InputError:
                path = run.folder / f"step{step}.pt"
                raise InputError(
                    f"{path} is damaged, or holds another model; delete it, or pass "
                    "--no-all_snapshots"
                ) from None
    return models


def _warn_if_ambiguous(g: Grammar) -> None:
    """Where a string has several parses, its labels cannot be known from the string."""
    strings = g.sample(100, np.random.default_rng(0))
    share = np.mean([count > 1 for count in parse.count_parses(g, strings, exact=False)])
    if share > 0.1:
        _log.warning(
            f"warning: {share:.0%} of 100 strings of {g.name} have more than one parse, so no "
            "probe can get every label right"
        )


# Showing the result.


def _as_json(result: dict[str, Any]) -> dict[str, Any]:
    """Each Rate becomes its value. "intervals" and "positions" repeat the layout for the rest."""

    def take(part: str, entry: Any) -> Any:
        if isinstance(entry, dict):
            return {key: take(part, inner) for key, inner in entry.items()}
        return getattr(entry, part) if isinstance(entry, Rate) else entry

    tables = {key: entry for key, entry in result.items() if isinstance(entry, dict)}
    del tables["settings"]
    return {
        **take("value", result),
        "intervals": take("interval", tables),
        "positions": take("positions", tables),
    }


_Table = dict[str, dict[int, Rate]]  # by the row's label, then by level


class _Figure(NamedTuple):
    name: str  # the file is probe_NAME.png
    title: str
    tables: dict[str, _Table]  # by metric


def _figures(result: dict[str, Any]) -> list[_Figure]:
    """The paper's Figures 5, 7 and 19, and if there is a sweep, 20 and 21."""

    def title(subject: str, metric: str, mask: str) -> str:
        scores = result[metric][mask]
        level = min(scores, key=scores.get)
        control = result[f"untrained_{metric}"][mask][level]
        return (
            f"{subject}, {result['data']}: at layer {result['layer']} the {mask} probe's worst "
            f"level, NT{level}, scores {scores[level].value:.1%}, against {control.value:.1%} "
            "untrained"
        )

    figures = []
    boundary_metrics = ["boundaries", "boundary_precision", "boundary_recall"]
    for name, subject, metrics, title_mask in [
        ("ancestors", "Ancestors at every position", ["ancestors"], "full"),
        ("ends", "Ancestors at NT ends", ["ancestors_at_ends"], "diagonal"),
        ("boundaries", "Boundaries", boundary_metrics, "full"),
    ]:
        tables = {metric: result[metric] | _baselines(result, metric, MASKS) for metric in metrics}
        figures.append(_Figure(name, title(subject, metrics[0], title_mask), tables))

    mask = result["sweep_mask"]
    for name, unit in [("layers", "layer"), ("snapshots", "step")]:
        if len(result[name]) > 1:
            tables = {}
            for metric in METRICS:
                rows = {f"{unit} {n}": scores[metric] for n, scores in result[name].items()}
                tables[metric] = rows | _baselines(result, metric, [mask])
            subject = f"The {mask} probe by {unit}"
            figures.append(_Figure(name, title(subject, "ancestors", mask), tables))
    return figures


def _baselines(result: dict[str, Any], metric: str, masks: Collection[str]) -> _Table:
    rows = {f"untrained, {mask}": result[f"untrained_{metric}"][mask] for mask in masks}
    if f"ideal_{metric}" in result:
        rows |= {f"ideal states, {mask}": result[f"ideal_{metric}"][mask] for mask in masks}
    if f"majority_{metric}" in result:
        rows["majority guess"] = result[f"majority_{metric}"]
    if metric == "ancestors_at_ends" and "diagonal" in masks:
        rows["ceiling, diagonal"] = result["ceiling"]
    return rows


def _grid(table: _Table) -> plots.Grid:
    """The table in percent. A rate over no positions stays blank."""
    values = []
    texts = []
    for row in table.values():
        rates = row.values()
        values.append([100 * rate.value if rate.positions else np.nan for rate in rates])
        texts.append([percent_text(r.value, r.interval) if r.positions else "" for r in rates])
    levels = next(iter(table.values()))
    return plots.Grid(values, list(table), [f"NT{level}" for level in levels], texts)


def _as_text(result: dict[str, Any], *, causal: bool) -> str:
    heading = (
        f"{result['run']}: {result['data']}, step {result['step']:,}, layer {result['layer']}; "
        f"{result['settings']['samples']:,} fresh strings; ± covers the 95% interval"
    )
    if result["truncated"]:
        heading += f"\n{result['truncated']:,} strings overran the context; scores cover what fits"
    if not causal:
        heading += "\nthe ceiling is a causal model's, and this masked LM may pass it"
    parts = [heading]
    for figure in _figures(result):
        for metric, table in figure.tables.items():
            parts.append(plots.table(f"{metric.replace('_', ' ')}, %", _grid(table)))
    return "\n\n".join(parts)


def _draw(result: dict[str, Any], folder: Path) -> None:
    for figure in _figures(result):
        panels = {}
        for metric, table in figure.tables.items():
            panels[metric.replace("_", " ")] = _grid(table)._replace(texts=None)  # no intervals
        path = folder / f"probe_{figure.name}.png"
        plots.heat_maps(
            path, figure.title, panels, x="level", y="", unit="%", limits=(0, 100), across=2
        )


# Resuming a long fit.

_LEAST_SECONDS_BETWEEN_SAVES = 30
_SHARE_OF_TIME_FOR_SAVING = 0.02  # at the paper's size the file is over a gigabyte


class _ProgressFile:
    """Saves the probes and their optimiser from time to time, for measure(keep=path)."""

    def __init__(
        self,
        path: Path,
        probes: _ProbeSet,
        optimizer: torch.optim.Optimizer,
        g: Grammar,
        settings: Settings,
        setup: Setup,
    ) -> None:
        self.path = path
        self.probes = probes
        self.optimizer = optimizer
        self.steps = settings.steps
        self.can_write = True
        self.next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN_SAVES
        self.about = repr((asdict(settings), probes.layers_and_masks, setup.context, g.to_text()))
        # The model is only a callable, so it is recognised by its mean states on the same strings.
        self.mean_states = torch.cat([w.get_buffer("mean").cpu() for w in probes.whitenings])

    def resume(self) -> int:
        """Load the file if it holds this very fit, and return the number of steps done."""
        if not self.path.exists():
            return 0
        try:
            saved = runs.read_checkpoint(self.path)
            same_settings = saved["about"] == self.about
        except (InputError, KeyError):
            raise InputError(
                f"{self.path} is damaged, or is not a probe's progress; delete it to fit again"
            ) from None
        if not same_settings or not self._is_same_model(saved["mean_states"]):
            _log.warning(f"{self.path} is of another model, settings or version; fitting afresh")
            return 0
        self.probes.load_state_dict(saved["probes"])
        self.optimizer.load_state_dict(saved["optimizer"])
        return saved["step"]

    def _is_same_model(self, mean_states: Tensor) -> bool:
        ours = self.mean_states
        return ours.shape == mean_states.shape and torch.allclose(ours, mean_states, atol=1e-5)

    def save_if_due(self, steps_done: int) -> None:
        started = time.monotonic()
        is_due = started >= self.next_save or steps_done == self.steps
        if not (is_due and self.can_write):
            return
        state = {
            "about": self.about,
            "mean_states": self.mean_states,
            "probes": self.probes.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "step": steps_done,
        }
        try:
            runs.write_checkpoint(self.path, state)
        except InputError:
            _log.warning(f"could not write {self.path}; the fit goes on, but cannot be resumed")
            self.can_write = False
        cost = time.monotonic() - started
        wait = max(_LEAST_SECONDS_BETWEEN_SAVES, cost / _SHARE_OF_TIME_FOR_SAVING)
        self.next_save = time.monotonic() + wait


# These names of probe.py can be imported from here too.
__all__ = [
    "MASKS",
    "METRICS",
    "PAPER",
    "Hidden",
    "Probe",
    "Rate",
    "Scores",
    "Settings",
    "ceiling",
    "majority",
    "measure",
    "probed_levels",
]
