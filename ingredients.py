"""What each ingredient of the laptop preset buys: from the paper's recipe, add one at a time.

Every row trains three attention layers of one width on cfg3b, for the same time, on one core. The
learning rate follows the clock, so run it on a core that is otherwise idle.

    python ingredients.py --seconds 90
"""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

import evaluate
import grammar
import optim
import parse
import runs
import train
from batches import batches
from cli import InputError, flag, progress, read_flags, run_script
from config import Stream, TrainConfig, train_config
from grammar import Grammar
from machine import Machine, start
from model import GPT


def _from_laptop(*names: str) -> dict[str, Any]:
    laptop = train_config({"preset": "laptop"})
    return {name: getattr(laptop, name) for name in names}


# What each row changes in the one before it.
_INGREDIENTS = {
    "the paper's recipe": _from_laptop("data", "layers", "heads", "dim", "steps"),
    "+ small batches, a higher rate": _from_laptop("batch_size") | {"lr": 0.002, "warmup": 40},
    "+ aligned windows": _from_laptop("windows"),
    "+ exact targets": _from_laptop("targets"),
    "+ SOAP, with its schedule": _from_laptop("optimizer", "lr", "cooldown", "cooldown_power"),
    "+ Canon layers": _from_laptop("canon"),
    "+ the modern block": _from_laptop("block"),
    "+ the penalty": _from_laptop("invalid_penalty"),
}


def _recipes(seed: int) -> list[TrainConfig]:
    config = TrainConfig(seed=seed, micro_batch=8)
    recipes = []
    for changes in _INGREDIENTS.values():
        config = replace(config, **changes)
        recipes.append(config)
    return recipes


class _Trial(NamedTuple):
    parameters: int
    tokens: int
    kl: float
    errors_per_token: float


def _trial(config: TrainConfig, seconds: float, machine: Machine) -> _Trial:
    """Train for so long, and score the model."""
    torch.manual_seed(config.seed)
    g = grammar.load(config.data)
    model = GPT(runs.model_config(config, g))
    optimizers = optim.create(model, config)

    tokens = 0
    began = time.monotonic()
    with closing(batches(g, config)) as data, progress(unit="step") as bar:
        while (share_of_time := (time.monotonic() - began) / seconds) < 1:
            batch = next(data)
            train.accumulate_gradients(model, batch, config, machine)
            optim.step(optimizers, config, step=int(share_of_time * config.steps))
            tokens += batch.tokens
            bar.update()

    strings = g.sample(200, np.random.default_rng(Stream.HELD_OUT))
    kl = evaluate.divergence(model, g, strings).kl.mean()
    return _Trial(model.parameter_count, tokens, kl, _errors_per_token(model, g, strings))


@torch.no_grad()
def _errors_per_token(model: GPT, g: Grammar, strings: list[np.ndarray]) -> float:
    """The mean probability that the model gives to tokens that cannot come next."""
    errors = []
    for x, truth in zip(strings, parse.next_token(g, strings), strict=True):
        logits = model(torch.tensor([[g.bos, *x]]))[0]
        predicted = logits.softmax(dim=1)[:, : g.eos + 1].numpy(force=True)
        on_possible_tokens = (predicted * (truth > 0)).sum(axis=1)
        errors.append(1 - on_possible_tokens.mean())
    return float(np.mean(errors))


@dataclass(frozen=True)
class IngredientsConfig:
    seconds: float = flag(90.0, "the training time of each row", least=0.1)
    only: tuple[int, ...] = flag((), "the rows to run, from 1 to 8 (default: all)", least=1)
    seed: int = flag(0, "fixes the weights and the batches", least=0)


def main() -> None:
    config = IngredientsConfig(**read_flags(IngredientsConfig, __doc__))
    if max(config.only, default=1) > len(_INGREDIENTS):
        raise InputError(f"--only takes rows from 1 to {len(_INGREDIENTS)}")
    torch.set_num_threads(1)
    print("| recipe | parameters | tokens, millions | KL | errors in 1,000 tokens |")
    print("|---|--:|--:|--:|--:|")
    rows = zip(_INGREDIENTS, _recipes(config.seed), strict=True)
    with start("cpu", "auto") as machine:
        for number, (name, recipe) in enumerate(rows, start=1):
            if config.only and number not in config.only:
                continue
            trial = _trial(recipe, config.seconds, machine)
            print(
                f"| {name} | {trial.parameters:,} | {trial.tokens / 1e6:.2f} | {trial.kl:.4f} "
                f"| {1000 * trial.errors_per_token:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    run_script(main)
