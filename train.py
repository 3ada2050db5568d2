"""Train a GPT on a grammar, on one device or under torchrun (Appendix A.3).

The defaults are the paper's. The same command again continues a run that was stopped.

    python train.py --preset demo
    python train.py --preset laptop
    torchrun --nproc_per_node=4 train.py --data cfg3f --pos rel
"""

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import evaluate
import grammar
import implicit
import machine
import optim
import plots
import robust
import runs
from batches import Batch, batches
from cli import InputError, notice, progress, read_flags, run_script
from config import TrainConfig, differences, train_config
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
    # DDP copies the first process's weights to the others.
    network = for_training(model, config, here)
    rows = config.micro_batch or here.on_first(partial(rows_that_fit, model, here))
    config = replace(config, micro_batch=rows)

    def save() -> None:
        _check_finite(sum(p.detach().sum().item() for p in model.parameters()), step)
        state = {"step": step, "tokens": tokens, "optimizers": optim.state(optimizers)}
        runs.save(folder / "last.pt", model, state)

    look = {"disable": not here.first, "leave": True, "delay": 0, "smoothing": 0.05}
    with (
        machine.stop_signals() as signals,
        closing(batches(robust.perturb(g, config.perturb, config.gamma), config, step)) as data,
        progress(total=config.steps, initial=step, unit="step", **look) as bar,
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
            step += 1
            tokens += batch.inputs.numel() if config.objective == "masked" else batch.tokens
            bar.update()

            if step % 50 == 0:  # seldom, since reading the loss makes the host wait for a GPU
                here.on_first(partial(_check_finite, loss.item(), step))
            if step % config.eval_every == 0 or step == config.steps:
                line = {"step": step, "tokens": tokens, "train_loss": here.total(loss.item())}
                shown = here.on_first(partial(_evaluate, config, g, folder, model, line))
                bar.set_postfix_str(shown, refresh=False)
            if step in config.snapshots:
                here.on_first(partial(runs.save, folder / f"step{step}.pt", model, {"step": step}))
            if step % config.save_every == 0 or step == config.steps:
                here.on_first(save)
    if here.total(len(signals)):
        again = "the same command without --overwrite" if config.overwrite else "the same command"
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
    mine = [here.send(t.chunk(here.processes)[here.rank]) for t in (batch.inputs, batch.targets)]
    count = math.ceil(len(mine[0]) / (config.micro_batch or len(mine[0])))
    pieces = list(zip(*(t.tensor_split(count) for t in mine), strict=True))
    total = torch.zeros((), device=here.device)
    for i, (inputs, targets) in enumerate(progress(pieces, disable=not here.first, delay=5), 1):
        if stop():
            return None
        with ExitStack() as context:
            if isinstance(network, DistributedDataParallel) and i < len(pieces):
                context.enter_context(network.no_sync())  # share gradients once, at the end
            with torch.autocast(here.device.type, torch.bfloat16, enabled=here.bfloat16):
                logits = network(inputs)
            loss = summed_loss(logits.float(), targets, config.invalid_penalty, inputs)
            # One divisor for the whole batch, so how it is split does not matter. DDP averages
            # over processes, where we want their sum.
            (loss * (here.processes / batch.divisor)).backward()
        total += loss.detach() / batch.tokens
    return total


def summed_loss(
    logits: Tensor, targets: Tensor, invalid_penalty: float = 0.0, inputs: Tensor | None = None
) -> Tensor:
    """Cross-entropy against tokens or distributions. With the penalty, the truth still wins.

    Before the inputs' first BOS, what is impossible depends on unseen tokens, so it goes free.
    """
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1), reduction="sum")
    if invalid_penalty:
        impossible = (targets == 0) & targets.any(2, keepdim=True)  # padding has no targets
        if inputs is not None:
            bos = logits.size(2) - 2
            impossible &= (inputs == bos).cumsum(1)[..., None] > 0
        loss = loss + invalid_penalty * (logits.softmax(2) * impossible).sum()
    return loss


def for_training(model: GPT, config: TrainConfig, here: Machine) -> nn.Module:
    """The model as training calls it. Evaluation and checkpoints use the plain one."""
    network: Any = model
    if config.compile or (config.compile is None and here.device.type == "cuda"):
        if machine.can_compile(here.device):
            notice("compiling, so the first steps will be slow")
            network = torch.compile(model, dynamic=config.windows == "aligned")
        else:
            notice("torch.compile does not work here (is a compiler missing?); going without it")
    if here.processes > 1:
        network = DistributedDataParallel(network, gradient_as_bucket_view=True)
    return network


def rows_that_fit(model: GPT, here: Machine) -> int:
    """Rows whose activations fill about half of a GPU, or 1 GiB elsewhere."""
    c, device, size = model.config, here.device, 2 if here.bfloat16 else 4
    scores = (2 if c.causal else 8) * c.heads * c.context if c.pos == "rel" else 0
    row = size * c.layers * c.context * (24 * c.dim + scores) + 16 * c.context * c.vocab_size
    memory = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 2**30
    return max(1, memory // row)


def _check_finite(value: float, step: int) -> None:
    if not np.isfinite(value):
        raise InputError(
            f"training diverged: the loss or the weights are {value} at step {step}. "
            "The checkpoints are from before that; try a lower learning rate"
        )


def _evaluate(config: TrainConfig, g: Grammar, folder: Path, model: GPT, line: dict) -> str:
    """Score the held-out strings, add a line to the log, and keep the model if it is the best."""
    rng, setup = np.random.default_rng(1), evaluate.setup_for(model)
    xs = g.sample(config.held_out or 1, rng)
    if config.objective == "masked":
        line |= {"loss": evaluate.masked_loss(model.eval(), g, xs, rng, setup), "kl": None}
    else:
        found = evaluate.divergence(model.eval(), g, xs, setup)
        line |= {"loss": float(found.loss.mean()), "kl": float(found.kl.mean())}
    model.train()
    _check_finite(line["loss"], line["step"])
    best = folder / "best.pt"
    if not best.exists() or line["loss"] < runs.read_checkpoint(best)["loss"]:
        runs.save(best, model, line)
    runs.write_log(folder, [*runs.read_log(folder), line])
    return f"loss {line['loss']:.5f}" if line["kl"] is None else f"KL {line['kl']:.5f}"


def _resume(folder: Path, model: GPT) -> dict[str, Any] | None:
    """Load the last checkpoint, and drop the log lines that will now be written again."""
    saved = runs.restore(folder / "last.pt", model) if (folder / "last.pt").exists() else None
    step = saved["step"] if saved else 0
    runs.write_log(folder, [line for line in runs.read_log(folder) if line["step"] <= step])
    if saved or runs.is_started(folder):
        notice(f"resuming at step {step}")
    return saved


def _grammar(config: TrainConfig) -> Grammar:
    """The run's clean grammar, which it saves, and to which its KL and its accuracy refer."""
    g = grammar.load(config.data)
    g = g.with_mean_length(config.mean_length) if config.mean_length else g.finite
    if config.implicit:
        g = implicit.with_bags(g, config.implicit, config.overlapping, config.nonuniform)
    return g


def _open_run(config: TrainConfig, g: Grammar, folder: Path, model: GPT) -> TrainConfig:
    """Begin a run, or check that the folder holds this very one. Returns the config as saved."""
    if config.overwrite or not runs.is_started(folder):
        config = replace(config, held_out=config.held_out or evaluate.affordable(model, 200, 2e11))
        runs.create(folder, config, g)
        return config
    saved = runs.read_config(folder)
    config = replace(config, held_out=config.held_out or saved.held_out)
    changes = differences(saved, config)
    if not _same_rules(runs.read_grammar(folder), g):
        changes.append(f"--data {saved.data} (whose rules were not those of {config.data})")
    if changes:
        raise InputError(
            f"{folder} holds a run with {', '.join(changes)}; "
            "choose another --out, or add --overwrite to start afresh"
        )
    return config


def _same_rules(a: Grammar, b: Grammar) -> bool:
    """Up to rounding, in which two machines' re-weightings may differ."""
    if (a.symbols, [r[:2] for r in a.rules]) != (b.symbols, [r[:2] for r in b.rules]):
        return False
    return np.allclose([r.prob for r in a.rules], [r.prob for r in b.rules], 1e-6, 0)


def _introduce(config: TrainConfig, g: Grammar, folder: Path, model: GPT, here: Machine) -> None:
    row = config.context if config.windows == "random" else min(g.mean_length + 1, config.context)
    tokens = config.steps * config.batch_size * row
    notice(f"{folder}: {g.name}, {config.pos} attention, {model.parameter_count:,} parameters")
    notice(
        f"{config.steps:,} steps, about {tokens:,.0f} tokens, on {here.processes} x "
        f"{here.device.type} in {'bfloat16' if here.bfloat16 else 'float32'}; "
        f"{config.held_out} held-out strings"
    )
    days = 6 * model.parameter_count * tokens / 2e11 / 86400  # at 200 GFLOP/s, a laptop's pace
    if here.device.type != "cuda" and days > 1:
        notice(
            f"without a GPU this may take {days:,.0f} days; try --preset laptop or --preset demo"
        )
    lengths = [len(x) for x in g.sample(1000, np.random.default_rng(0))]
    if (share := np.mean(np.array(lengths) >= config.context)) > 0.01:
        notice(f"warning: {share:.0%} of {g.name}'s strings overrun --context {config.context}")


def _conclude(config: TrainConfig, folder: Path, device: torch.device) -> None:
    """Generate with the best model, if it is a causal one. Show and save how the run went."""
    path, log, causal = folder / "train.json", runs.read_log(folder), config.objective == "causal"
    if not path.exists():
        best = runs.read_checkpoint(folder / "best.pt")
        result = {key: best[key] for key in ("step", "tokens", "loss", "kl")}
        if causal:
            run = runs.load(folder, device)
            n = config.samples or evaluate.affordable(run.model)
            prompts, rng = np.zeros((n, 0), int), np.random.default_rng([config.seed, 4])
            setup = evaluate.setup_for(run.model)
            result |= evaluate.complete(run.model, run.grammar, prompts, rng, 1.0, setup).summary()
        runs.write_json(path, result)
    result = runs.read_json(path)
    key, name = ("kl", "KL to the grammar") if causal else ("loss", "loss on masked tokens")
    print(f"best model: step {result['step']:,}, after {result['tokens']:,} tokens")
    print(f"{name}: {result[key]:.6f} nats a token, on {config.held_out} strings")
    if config.perturb != "none":
        print(f"trained on perturbed strings; KL and accuracy refer to the clean {config.data}")
    finding = f"the best {name} is {result[key]:.4f}"
    if causal:
        print(f"accuracy: {evaluate.rate_text(result)}")
        finding = f"{result['accuracy']:.2%} of the best model's strings are valid"
        if (n := result["samples"]) < evaluate.MOST_SAMPLES and not config.samples:
            notice(f"only {n} strings, to save time; evaluate.py --samples scores more")
    curve = ([line["tokens"] / 1e6 for line in log], [line[key] for line in log])
    plots.lines(
        folder / "curve.png",
        f"{Path(config.data).stem}, {config.pos} attention: {finding}",
        {"": {name: curve}},
        x="training tokens, millions",
        y=f"{name}, nats a token",
        log_y=True,
    )


def main() -> None:
    config = train_config(read_flags(TrainConfig, __doc__))
    g = _grammar(config)
    data = robust.perturb(g, config.perturb, config.gamma)
    data.sample(1, np.random.default_rng(0))  # what cannot be sampled is refused before any work
    kind = "masked" if config.objective == "masked" else config.pos
    folder = Path(config.out or f"runs/{data.name}-{kind}-{config.preset}-seed{config.seed}")
    torch.manual_seed(config.seed)
    model = GPT(runs.model_config(config, g))
    with ExitStack() as held:
        with machine.start(config.device, config.precision) as here:
            if config.batch_size % here.processes:
                raise InputError(
                    f"{here.processes} processes cannot share --batch_size {config.batch_size}"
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
