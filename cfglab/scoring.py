"""How a run is scored: on held-out strings as it trains, and on its own strings at the end.

The measures themselves are evaluate.py's. The result of a finished run is its train.json.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from cfglab import baselines, checkpoints, evaluate, parse, runs, samples
from cfglab.cli import notice
from cfglab.config import Stream, TrainConfig
from cfglab.grammar import Grammar
from cfglab.model import GPT
from cfglab.reports import training
from cfglab.strings import limited_grammar, sample_strings


class HeldOut(NamedTuple):
    grammar: Grammar
    strings: list[np.ndarray]
    tables: list[np.ndarray] | None  # their true next-token distributions, parsed once


def held_out(g: Grammar, config: TrainConfig) -> HeldOut:
    """The strings that training is scored on. They are the same for every seed.

    They keep to the training strings' limits, so longer ones have no say in which model is best.
    """
    g = limited_grammar(g, config)
    rng = np.random.default_rng(Stream.HELD_OUT)
    strings = sample_strings(g, config, config.held_out or 1, rng)
    strings = [x[: config.context] for x in strings]  # the model sees no more
    if config.objective == "masked":
        return HeldOut(g, strings, tables=None)
    if config.lengths:  # the parser does not know the limit, so the tokens stand in for the truth
        one_hot = [F.one_hot(torch.tensor([*x, g.eos]), g.eos + 1) for x in strings]
        return HeldOut(g, strings, [table.double().numpy() for table in one_hot])
    return HeldOut(g, strings, parse.next_token(g, strings))


def ngram_kl(config: TrainConfig, held_out: HeldOut) -> float | None:
    """What the model's KL stands against. A run without a KL has none."""
    if config.objective == "masked" or config.lengths:
        return None
    g, strings, tables = held_out
    return float(baselines.ngram_kl(g, strings, tables=tables, context=config.context).mean())


def on_held_out(model: GPT, config: TrainConfig, held_out: HeldOut) -> dict[str, Any]:
    """The held-out loss and, where the truth is known, the KL."""
    g = held_out.grammar
    setup = evaluate.setup_for(model)
    scores: dict[str, Any]
    if config.objective == "causal":
        found = evaluate.divergence(model, g, held_out.strings, setup, tables=held_out.tables)
        kl = None if config.lengths else float(found.kl.mean())
        scores = {"loss": float(found.loss.mean()), "kl": kl}
    else:
        rng = np.random.default_rng(Stream.HELD_OUT)
        # Skip the random numbers that drew the strings, so that the masks do not use them again.
        sample_strings(g, config, len(held_out.strings), rng)
        scores = {"loss": evaluate.masked_loss(model, g, held_out.strings, rng, setup), "kl": None}
    return scores


def conclude(folder: Path, config: TrainConfig, device: torch.device) -> None:
    """Generate with the best model, and save and print how the run went."""
    causal = config.objective == "causal"
    if (folder / "train.json").exists():
        # The saved result is today's only if the model is, which loading it checks.
        for name in runs.checkpoint_names(folder)[:1]:
            runs.load(folder, checkpoint=name, layer_file=config.layer)
        notice(
            f"{folder} is finished, so nothing is trained. After an edit to the loss, the "
            "optimiser or a default, choose another --out, or add --overwrite"
        )
        training.print_missed_snapshots(folder, config)
        result = runs.read_json(folder / "train.json")
        asks_for_other_samples = causal and config.samples not in (None, result["samples"])
        if not asks_for_other_samples:
            training.print_result(config, result)
            return

    flags = {"samples": config.samples, "layer_file": config.layer}
    analysis = runs.open_analysis("train", folder, flags, device)
    best = checkpoints.read(folder / "best.pt")
    result = {key: best[key] for key in ("step", "tokens", "loss", "kl")}
    result["ngram_kl"] = ngram_kl(config, held_out(analysis.run.grammar, config))
    if causal:
        result |= _write_strings(analysis.run.model, analysis.run.grammar, config)
    try:
        with runs.saving(analysis, result) as out:
            log = runs.read_log(folder)
            training.draw_curve(out / "curve.png", config, log, result["ngram_kl"], result)
    finally:
        training.print_result(config, result)


def _write_strings(model: GPT, g: Grammar, config: TrainConfig) -> dict[str, Any]:
    """The accuracy of the model's strings, and the first two of them to look at."""
    operations = 2e12
    if config.layer:  # without caches, a string of n tokens takes n² / 2 tokens' work
        n = min(g.mean_length + 1, config.context)
        operations /= max(n**2 / 2 / config.context, 1)
    count = config.samples or evaluate.affordable(model, operations=operations)
    empty_prompts = np.zeros((count, 0), int)
    rng = np.random.default_rng([config.seed, Stream.FINAL_SAMPLES])
    written = evaluate.complete(model, g, empty_prompts, rng, setup=evaluate.setup_for(model))
    examples = [
        {"text": samples.marked(g, sample), "verdict": samples.verdict(g, sample)}
        for sample in samples.judge(g, written.strings[:2], written.ended[:2])
    ]
    return written.summary() | {"examples": examples}
