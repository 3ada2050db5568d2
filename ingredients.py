"""What each ingredient of the laptop preset buys: from the paper's recipe, add one at a time.

Every row trains three attention layers of one width on cfg3b, for the same time, on one core. The
learning rate follows the clock, so run it on a core that is otherwise idle.

    python ingredients.py --seconds 90
"""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

import evaluate
import grammar
import machine
import optim
import parse
import runs
import train
from batches import batches
from cli import InputError, flag, progress, read_flags, run_script
from config import TrainConfig, train_config
from model import GPT

_LAPTOP = train_config({"preset": "laptop"})
_ROWS: dict[str, tuple[str, ...] | dict[str, Any]] = {  # the flags that each takes from the preset
    "the paper's recipe": ("data", "layers", "heads", "dim", "steps"),
    "small batches, a higher rate": {"batch_size": _LAPTOP.batch_size, "lr": 0.002, "warmup": 40},
    "aligned windows": ("windows",),
    "exact targets": ("targets",),
    "SOAP, with its schedule": ("optimizer", "lr", "cooldown", "cooldown_power"),
    "Canon layers": ("canon",),
    "the modern block": ("block",),
    "the penalty": ("invalid_penalty",),
}


@dataclass(frozen=True)
class IngredientsConfig:
    seconds: float = flag(90.0, "the training time of each row", 0.1)
    only: tuple[int, ...] = flag((), "the rows to run, from 1 to 8 (default: all)", 1)
    seed: int = flag(0, "fixes the weights and the batches", 0)


def _recipes(seed: int) -> list[TrainConfig]:
    found = [TrainConfig(seed=seed, micro_batch=8)]
    for row in _ROWS.values():
        flags = row if isinstance(row, dict) else {name: getattr(_LAPTOP, name) for name in row}
        found.append(replace(found[-1], **flags))
    return found[1:]


def _trial(c: TrainConfig, seconds: float, here: machine.Machine) -> str:
    """A row's cells: the size, the tokens seen, the KL, and the mass on impossible tokens."""
    torch.manual_seed(c.seed)
    g = grammar.load(c.data)
    model = GPT(runs.model_config(c, g))
    optimizers, tokens, began = optim.create(model, c), 0, time.monotonic()
    with closing(batches(g, c)) as data, progress(unit="step") as bar:
        while (share := (time.monotonic() - began) / seconds) < 1:
            train.backward(model, batch := next(data), c, here)
            optim.step(optimizers, c, int(share * c.steps))
            tokens += batch.tokens
            bar.update()
    xs, wrong = g.sample(200, np.random.default_rng(1)), []
    for x, truth in zip(xs, parse.next_token(g, xs), strict=True):
        ours = model(torch.tensor([[g.bos, *x]]))[0].softmax(1).numpy(force=True)
        wrong.append(1 - (ours[:, : g.eos + 1] * (truth > 0)).sum(1).mean())
    kl = evaluate.divergence(model, g, xs).kl.mean()
    return (
        f"{model.parameter_count:,} | {tokens / 1e6:.2f} | {kl:.4f} | {1000 * np.mean(wrong):.1f}"
    )


def main() -> None:
    config = IngredientsConfig(**read_flags(IngredientsConfig, __doc__))
    if max(config.only, default=1) > len(_ROWS):
        raise InputError(f"--only takes rows from 1 to {len(_ROWS)}")
    torch.set_num_threads(1)
    print("| recipe | parameters | tokens, millions | KL | errors in 1,000 tokens |")
    print("|---|--:|--:|--:|--:|")
    with machine.start("cpu", "auto") as here:
        for number, (name, c) in enumerate(zip(_ROWS, _recipes(config.seed), strict=True), 1):
            if not config.only or number in config.only:
                cells = _trial(c, config.seconds, here)
                print(f"| {'+ ' * (number > 1)}{name} | {cells} |", flush=True)


if __name__ == "__main__":
    run_script(main)
