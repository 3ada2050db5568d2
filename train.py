"""Train a GPT on a grammar, on one device or under torchrun (Appendix A.3).

The defaults are the paper's. The same command again continues a run that was stopped.

    python train.py --preset demo
    python train.py --preset laptop
    torchrun --nproc_per_node=4 train.py --data cfg3f --pos rel
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import evaluate
import grammar
import machine
import optim
import parse
import plots
import runs
from batches import Batch, batches
from config import MAY_CHANGE, InputError, TrainConfig, notice, read_flags, run_script, train_config
from grammar import Grammar
from machine import Machine
from model import GPT


def train(config: TrainConfig, g: Grammar, folder: Path, model: GPT, here: Machine) -> None:
    """Train to the last step, from the folder's last checkpoint if it has one."""
    optimizers, step, tokens = optim.create(model, config), 0, 0
    if saved := here.on_first(partial(_resume, folder, model)):
        step, tokens = saved["step"], saved["tokens"]
        optim.load_state(optimizers, saved.pop("optimizers"))
    if step == config.steps:
        return
    network = _network(model, config, here)  # DDP copies the first process's weights to the others
    rows = config.micro_batch or here.on_first(partial(_rows_that_fit, model, here.device))
    config = replace(config, micro_batch=rows)

    def save() -> None:
        _check_finite(sum(p.detach().sum().item() for p in model.parameters()), step)
        state = {"step": step, "tokens": tokens, "optimizers": optim.state(optimizers)}
        runs.save(folder / "last.pt", model, state)

    with (
        machine.stop_signals() as signals,
        closing(batches(g, config, step)) as data,
        _progress(here, total=config.steps, initial=step, unit="step") as bar,
    ):
        while step < config.steps:
            if config.dropout:  # seeded by the step, so that a restart draws the same masks
                torch.manual_seed(hash((config.seed, step, here.rank)))
            batch = next(data)
            loss = backward(network, batch, config, here, lambda: here.total(len(signals)) > 0)
            if loss is None:
                here.on_first(save)
                break
            optim.step(optimizers, config, step)
            step, tokens = step + 1, tokens + batch.tokens
            bar.update()

            if step % 50 == 0:  # seldom, since reading the loss makes the host wait for a GPU
                here.on_first(partial(_check_finite, loss.item(), step))
            if step % config.eval_every == 0 or step == config.steps:
                line = {"step": step, "tokens": tokens, "train_loss": here.total(loss.item())}
                kl = here.on_first(partial(_evaluate, config, g, folder, model, line))
                bar.set_postfix_str(f"KL {kl:.5f}", refresh=False)
            if step % config.save_every == 0 or step == config.steps:
                here.on_first(save)
    if here.total(len(signals)):
        again = "the same command" + " without --overwrite" * config.overwrite
        notice(f"stopped and saved at step {step}; run {again} to continue")
        sys.exit(130 if here.first else 0)  # torchrun would kill the first if another failed sooner


def backward(
    network: nn.Module,
    batch: Batch,
    config: TrainConfig,
    here: Machine,
    stop: Callable[[], bool] = lambda: False,
) -> Tensor | None:
    """Add up the gradient of this process's part of the batch, a micro-batch at a time.

    Returns its share of the batch's mean loss, or None if stop() cut it short.
    """
    mine = [here.send(t.chunk(here.size)[here.rank]) for t in (batch.inputs, batch.targets)]
    pieces = list(zip(*(t.split(config.micro_batch or len(t)) for t in mine), strict=True))
    total = torch.zeros((), device=here.device)
    for i, (inputs, targets) in enumerate(
        _progress(here, iterable=pieces, leave=False, delay=5), 1
    ):
        if stop():
            return None
        with ExitStack() as context:
            if isinstance(network, DistributedDataParallel) and i < len(pieces):
                context.enter_context(network.no_sync())  # share gradients once, at the end
            with torch.autocast(here.device.type, torch.bfloat16, enabled=here.bfloat16):
                logits = network(inputs)
            loss = summed_loss(logits.float(), targets, config.invalid_penalty)
            # One divisor for the whole batch, so how it is split does not matter. DDP averages
            # over processes, where we want their sum.
            (loss * (here.size / batch.divisor)).backward()
        total += loss.detach() / batch.tokens
    return total


def summed_loss(logits: Tensor, targets: Tensor, invalid_penalty: float = 0.0) -> Tensor:
    """Cross-entropy against tokens or distributions. With the penalty, the truth still wins."""
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1), reduction="sum")
    if invalid_penalty:
        impossible = (targets == 0) & targets.any(2, keepdim=True)  # padding has no targets
        loss = loss + invalid_penalty * (logits.softmax(2) * impossible).sum()
    return loss


def _network(model: GPT, config: TrainConfig, here: Machine) -> nn.Module:
    """The model as training calls it. Evaluation and checkpoints use the plain one."""
    network: Any = model
    if config.compile or (config.compile is None and here.device.type == "cuda"):
        if machine.can_compile(here.device):
            notice("compiling, so the first steps will be slow")
            network = torch.compile(model, dynamic=config.windows == "aligned")
        else:
            notice("torch.compile does not work here (is a compiler missing?); going without it")
    if here.size > 1:
        network = DistributedDataParallel(network, gradient_as_bucket_view=True)
    return network


def _rows_that_fit(model: GPT, device: torch.device) -> int:
    """Rows whose activations fill about half of a GPU, or 1 GiB elsewhere."""
    c = model.config
    scores = 4 * c.heads * c.context if c.pos == "rel" else 0
    row = 4 * c.layers * c.context * (24 * c.dim + scores) + 16 * c.context * c.vocab_size
    memory = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 2**30
    return max(1, memory // row)


def _progress(here: Machine, **options: Any) -> tqdm:
    pause = 0.2 if sys.stderr.isatty() else 10  # a log file keeps every refresh
    return tqdm(disable=not here.first, mininterval=pause, smoothing=0.05, **options)


def _check_finite(value: float, step: int) -> None:
    if not np.isfinite(value):
        raise InputError(
            f"training diverged: the loss or the weights are {value} at step {step}. "
            "The checkpoints are from before that; try a lower learning rate"
        )


def _evaluate(config: TrainConfig, g: Grammar, folder: Path, model: GPT, line: dict) -> float:
    """Score the held-out strings, add a line to the log, and keep the model if it is the best."""
    xs = g.sample(config.held_out or 1, np.random.default_rng(1))
    found = evaluate.divergence(model.eval(), g, xs, evaluate.setup_for(model))
    model.train()
    line |= {"loss": float(found.loss.mean()), "kl": float(found.kl.mean())}
    _check_finite(line["loss"], line["step"])
    best = folder / "best.pt"
    if not best.exists() or line["loss"] < runs.read_checkpoint(best)["loss"]:
        runs.save(best, model, line)
    runs.write_log(folder, [*runs.read_log(folder), line])
    return line["kl"]


def _resume(folder: Path, model: GPT) -> dict[str, Any] | None:
    """Load the last checkpoint, and drop the log lines that will now be written again."""
    saved = runs.restore(folder / "last.pt", model) if (folder / "last.pt").exists() else None
    step = saved["step"] if saved else 0
    runs.write_log(folder, [line for line in runs.read_log(folder) if line["step"] <= step])
    if saved or runs.is_started(folder):
        notice(f"resuming at step {step}")
    return saved


def _open_run(config: TrainConfig, g: Grammar, folder: Path, model: GPT) -> TrainConfig:
    """Begin a run, or check that the folder holds this very one. Returns the config as saved."""
    if config.overwrite or not runs.is_started(folder):
        config = replace(config, held_out=config.held_out or evaluate.affordable(model, 200, 2e11))
        runs.create(folder, config, g)
        return config
    saved = runs.read_config(folder)
    config = replace(config, held_out=config.held_out or saved.held_out)
    changes = [
        f"--{name} {old} (not {new})"
        for name, old in asdict(saved).items()
        if name not in (*MAY_CHANGE, "data") and old != (new := getattr(config, name))
    ]
    if replace(runs.read_grammar(folder), name=g.name) != g:
        changes.append(f"--data {saved.data} (whose rules were not those of {config.data})")
    if changes:
        raise InputError(
            f"{folder} holds a run with {', '.join(changes)}; "
            "choose another --out, or add --overwrite to start afresh"
        )
    return config


def _introduce(config: TrainConfig, g: Grammar, folder: Path, model: GPT, here: Machine) -> None:
    row = config.context if config.windows == "random" else min(g.mean_length + 1, config.context)
    tokens = config.steps * config.batch_size * row
    notice(f"{folder}: {g.name}, {config.pos} attention, {model.size:,} parameters")
    notice(
        f"{config.steps:,} steps, about {tokens:,.0f} tokens, on {here.size} x {here.device.type} "
        f"in {'bfloat16' if here.bfloat16 else 'float32'}; {config.held_out} held-out strings"
    )
    days = 6 * model.size * tokens / 2e11 / 86400  # at 200 GFLOP/s, a laptop's pace
    if here.device.type != "cuda" and days > 1:
        notice(
            f"without a GPU this may take {days:,.0f} days; try --preset laptop or --preset demo"
        )
    lengths = [len(x) for x in g.sample(1000, np.random.default_rng(0))]
    if (share := np.mean(np.array(lengths) >= config.context)) > 0.01:
        notice(f"warning: {share:.0%} of {g.name}'s strings overrun --context {config.context}")


def _conclude(config: TrainConfig, folder: Path, device: torch.device) -> None:
    """Generate with the best model, and show and save how the run went."""
    path, log = folder / "train.json", runs.read_log(folder)
    if not path.exists():
        run = runs.load(folder, device)
        n = config.samples or evaluate.affordable(run.model)
        prompts, rng = np.zeros((n, 0), int), np.random.default_rng([config.seed, 4])
        setup = evaluate.setup_for(run.model)
        summary = evaluate.complete(run.model, run.grammar, prompts, rng, 1.0, setup).summary()
        best = runs.read_checkpoint(folder / "best.pt")
        runs.write_json(path, {key: best[key] for key in ("step", "tokens", "kl")} | summary)
    result = runs.read_json(path)
    print(f"best model: step {result['step']:,}, after {result['tokens']:,} tokens")
    print(f"KL to the grammar: {result['kl']:.6f} nats a token, on {config.held_out} strings")
    print(f"accuracy: {evaluate.rate_text(result)}")
    if result["samples"] < evaluate.MOST_SAMPLES and not config.samples:
        notice(f"only {result['samples']} strings, to save time; evaluate.py --samples scores more")
    plots.lines(
        folder / "curve.png",
        f"{Path(config.data).stem}, {config.pos} attention: {result['accuracy']:.2%} of the best "
        "model's strings are valid",
        {"KL": ([line["tokens"] / 1e6 for line in log], [line["kl"] for line in log])},
        x="training tokens, millions",
        y="KL to the grammar, nats a token",
        log_y=True,
    )


def main() -> None:
    config = train_config(read_flags(TrainConfig, __doc__))
    g = grammar.load(config.data)
    parse.accepts(g, [[]])  # a grammar that the parser cannot take is refused before any work
    folder = Path(config.out or f"runs/{g.name}-{config.pos}-{config.preset}-seed{config.seed}")
    torch.manual_seed(config.seed)
    model = GPT(runs.model_config(config, g))
    with ExitStack() as held:
        with machine.start(config.device, config.precision) as here:
            if config.batch_size % here.size:
                raise InputError(
                    f"{here.size} processes cannot share --batch_size {config.batch_size}"
                )
            model.to(here.device)
            here.on_first(lambda: held.enter_context(runs.lock(folder)))
            config = here.on_first(partial(_open_run, config, g, folder, model))
            here.on_first(partial(_introduce, config, g, folder, model, here))
            if not here.on_first((folder / "train.json").exists):  # or else it has finished
                train(config, g, folder, model, here)
        if here.first:
            here.take_all_cores()
            _conclude(config, folder, here.device)


if __name__ == "__main__":
    run_script(main)
