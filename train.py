"""Train a GPT on a grammar, on one device or under torchrun (Appendix A.3).

Each step takes a batch of fresh strings, predicts every next token, and lowers the cross-entropy.
The defaults are the paper's. The same command again continues a run that was stopped.

    python train.py --preset demo
    python train.py --preset laptop
    torchrun --nproc_per_node=4 train.py --data cfg3f --pos rel
"""

import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cfglab import evaluate, optim, own_layer, parse, plots, runs, samples
from cfglab.batches import Batch, batches
from cfglab.cli import InputError, notice, progress, read_flags, run_script
from cfglab.config import (
    Stream,
    TrainConfig,
    clean_grammar,
    limited_grammar,
    mean_string_length,
    sample_strings,
    train_config,
    training_grammar,
)
from cfglab.grammar import Grammar
from cfglab.machine import Machine, start, stop_signals
from cfglab.model import GPT


def plain_loop(model: GPT, g: Grammar, config: TrainConfig) -> None:
    """All of training, on a CPU, with nothing measured or saved. full_loop takes the same steps."""
    optimizers = optim.create(model, config)
    data = batches(g, config)
    for step in range(config.steps):
        batch = next(data)
        logits = model(batch.inputs)  # (B, T, vocabulary)
        loss = summed_loss(logits, batch.targets, _penalty(config, step), batch.inputs)
        mean_loss = loss / batch.divisor  # the divisor is an average batch's number of targets
        mean_loss.backward()
        optim.step(optimizers, config, step)  # sets the rate, updates, and clears the gradients


def summed_loss(
    logits: Tensor, targets: Tensor, invalid_penalty: float = 0.0, inputs: Tensor | None = None
) -> Tensor:
    """Cross-entropy against (B, T) tokens, or against (B, T, vocabulary) true distributions.

    The penalty, which the paper lacks, adds the probability given to impossible tokens. The truth
    gives them none, so it is still the best prediction.
    """
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1), reduction="sum")
    if not invalid_penalty:
        return loss

    # With a penalty, the targets are distributions. On padding, they are all zeros.
    not_padding = targets.any(dim=2, keepdim=True)
    impossible = (targets == 0) & not_padding  # (B, T, vocabulary)
    if inputs is not None:
        # Before a row's first BOS, what is impossible depends on tokens that the model cannot see.
        vocab_size = logits.size(2)
        bos = vocab_size - 2  # the vocabulary ends with BOS and MASK
        after_first_bos = (inputs == bos).cumsum(dim=1) > 0
        impossible &= after_first_bos[:, :, None]
    probabilities = logits.softmax(dim=2)
    return loss + invalid_penalty * (probabilities * impossible).sum()


def _penalty(config: TrainConfig, step: int) -> float:
    """The penalty's weight. It may grow, since one that is high from the start slows learning."""
    return config.invalid_penalty * config.penalty_growth ** (step / config.steps)


# The same loop for real use: on a GPU, in several processes, scored, saved, and able to continue.


def full_loop(model: GPT, g: Grammar, config: TrainConfig, folder: Path, machine: Machine) -> None:
    """Train to the last step, from the folder's last checkpoint if it has one."""
    optimizers = optim.create(model, config, bfloat16=machine.bfloat16 and config.soap_bfloat16)
    step = 0
    tokens = 0
    # Only the first process loads the weights. machine.prepare copies them to the others.
    checkpoint = machine.on_first(lambda: runs.resume(folder, model))
    if checkpoint is not None:
        step = checkpoint["step"]
        tokens = checkpoint["tokens"]
        if checkpoint["optimizers"]:  # --init_from gives only the weights
            optim.load_state(optimizers, checkpoint.pop("optimizers"))
    if step == config.steps:
        return

    network = machine.prepare(model, compile=config.compile, dynamic=config.windows == "aligned")
    if config.micro_batch is None:
        rows = machine.on_first(lambda: machine.rows_that_fit(model.config))
        config = replace(config, micro_batch=rows)
    first_batch = machine.on_first(lambda: runs.read_origin(folder)).get("first_batch", 0)
    data = _own_batches(g, config, first_batch + step, machine)
    held_out = _held_out(g, config) if machine.first else None

    redraw_curve = _curve_redrawer(config, folder)

    # These four read the variables of the loop below, `bar` and `signals` among them.
    def save_last() -> None:
        _require_finite(sum(p.detach().sum() for p in model.parameters()), step)
        state = {"step": step, "tokens": tokens, "optimizers": optim.state(optimizers)}
        runs.save(folder / "last.pt", model, state)

    def save_snapshot() -> None:
        runs.save(folder / f"step{step}.pt", model, {"step": step})

    def score_and_log(train_loss: float) -> None:
        assert held_out is not None
        scores = _score(model, config, held_out)
        _require_finite(scores["loss"], step)
        line = {"step": step, "tokens": tokens, "train_loss": train_loss} | scores
        runs.log_and_keep_best(folder, model, line)
        shown = f"loss {line['loss']:.5f}" if line["kl"] is None else f"KL {line['kl']:.5f}"
        bar.set_postfix_str(shown, refresh=False)
        redraw_curve()

    def asked_to_stop() -> bool:
        """Whether any process has had Ctrl-C or the like. All of them must call this together."""
        return machine.total(len(signals)) > 0

    bar = progress(total=config.steps, initial=step, disable=not machine.first, **_BAR)
    with stop_signals() as signals, closing(data), bar:
        while step < config.steps:
            if config.dropout or config.layer:  # so that a restart draws the same random numbers
                torch.manual_seed(hash((config.seed, step, machine.rank)))
            batch = next(data)
            loss = accumulate_gradients(
                network, batch, config, machine, step=step, stop=asked_to_stop
            )
            if loss is None:
                machine.on_first(save_last)
                break
            optim.step(optimizers, config, step)

            step += 1
            # A masked LM reads every token, though few of them are targets.
            tokens_read = batch.inputs.numel() if config.objective == "masked" else batch.tokens
            tokens += int(machine.total(tokens_read))
            bar.update()

            finished = step == config.steps
            if step % 50 == 0:  # seldom, since reading the loss makes the host wait for a GPU
                _require_finite(machine.total(loss.item()), step)
            if step % config.eval_every == 0 or finished:
                train_loss = machine.total(loss.item()) / max(machine.total(batch.tokens), 1)
                machine.on_first(partial(score_and_log, train_loss))
            if step in config.snapshots:
                machine.on_first(save_snapshot)
            if step % config.save_every == 0 or finished:
                machine.on_first(save_last)

    if asked_to_stop():
        again = "the same command without --overwrite" if config.overwrite else "the same command"
        notice(f"stopped and saved at step {step}; run {again} to continue")
        # 130 is the exit code for Ctrl-C. Only the first process gives it: if another did so
        # sooner, torchrun would kill the first before it had printed its notice.
        sys.exit(130 if machine.first else 0)


_BAR: dict[str, Any] = {"unit": "step", "leave": True, "delay": 0, "smoothing": 0.05}
_SECONDS_BETWEEN_CURVES = 5  # or drawing would slow a run that is evaluated often


def accumulate_gradients(
    network: nn.Module,
    batch: Batch,
    config: TrainConfig,
    machine: Machine,
    *,
    step: int = 0,
    stop: Callable[[], bool] = lambda: False,
) -> Tensor | None:
    """The forward and backward pass over this process's rows, a micro-batch at a time.

    Returns their summed loss, or None if stop() cut the work short.
    """
    rows = len(batch.inputs)
    pieces = math.ceil(rows / (config.micro_batch or rows))
    inputs = machine.send(batch.inputs).tensor_split(pieces)
    targets = machine.send(batch.targets).tensor_split(pieces)
    # DDP averages the processes' gradients, where we want their sum.
    scale = machine.processes / batch.divisor

    total = torch.zeros((), device=machine.device)
    for i in progress(range(pieces), disable=not machine.first, delay=5):
        if stop():
            return None
        with _sharing_gradients(network, now=i == pieces - 1):
            with torch.autocast(machine.device.type, torch.bfloat16, enabled=machine.bfloat16):
                logits = network(inputs[i])
            loss = summed_loss(logits.float(), targets[i], _penalty(config, step), inputs[i])
            (loss * scale).backward()
        total += loss.detach()
    return total


def _sharing_gradients(network: nn.Module, *, now: bool) -> Any:
    """Processes share their gradients once a step, in the last micro-batch's backward pass."""
    if isinstance(network, DistributedDataParallel) and not now:
        return network.no_sync()
    return nullcontext()


def _own_batches(g: Grammar, config: TrainConfig, step: int, machine: Machine) -> Any:
    """This process's rows of each batch, from this step on."""
    workers = config.workers
    if workers is None:  # one thread keeps up, unless a GPU waits for the parser
        workers = 2 if machine.device.type == "cuda" and config.targets != "sampled" else 0
    train_g = training_grammar(g, config)
    return batches(
        train_g, config, step, rank=machine.rank, processes=machine.processes, workers=workers
    )


def _require_finite(value: Any, step: int) -> None:
    if not math.isfinite(value):
        raise InputError(
            f"training diverged: the loss or the weights are {float(value)} at step {step}. "
            "The checkpoints are from before that; try a lower learning rate"
        )


class _HeldOut(NamedTuple):
    grammar: Grammar
    strings: list[np.ndarray]
    tables: list[np.ndarray] | None  # their true next-token distributions, parsed once


def _held_out(g: Grammar, config: TrainConfig) -> _HeldOut:
    """The strings that training is scored on. They are the same for every seed.

    They keep to the training strings' limits, so longer ones have no say in which model is best.
    """
    g = limited_grammar(g, config)
    rng = np.random.default_rng(Stream.HELD_OUT)
    strings = sample_strings(g, config, config.held_out or 1, rng)
    strings = [x[: config.context] for x in strings]  # the model sees no more
    if config.objective == "masked":
        return _HeldOut(g, strings, tables=None)
    if config.lengths:  # the parser does not know the limit, so the tokens stand in for the truth
        one_hot = [F.one_hot(torch.tensor([*x, g.eos]), g.eos + 1) for x in strings]
        return _HeldOut(g, strings, [table.double().numpy() for table in one_hot])
    return _HeldOut(g, strings, parse.next_token(g, strings))


def _score(model: GPT, config: TrainConfig, held_out: _HeldOut) -> dict[str, Any]:
    """The held-out loss and, where the truth is known, the KL."""
    g = held_out.grammar
    setup = evaluate.setup_for(model)
    scores: dict[str, Any]
    model.eval()
    if config.objective == "causal":
        found = evaluate.divergence(model, g, held_out.strings, setup, tables=held_out.tables)
        kl = None if config.lengths else float(found.kl.mean())
        scores = {"loss": float(found.loss.mean()), "kl": kl}
    else:
        rng = np.random.default_rng(Stream.HELD_OUT)
        # Skip the random numbers that drew the strings, so that the masks do not use them again.
        sample_strings(g, config, len(held_out.strings), rng)
        scores = {"loss": evaluate.masked_loss(model, g, held_out.strings, rng, setup), "kl": None}
    model.train()
    return scores


# The command line


def main() -> None:
    flags = read_flags(TrainConfig, __doc__)
    if flags.get("init_from"):
        out = runs.folder_after(flags["init_from"], flags.get("out"))
        flags["out"] = str(out)
        config = runs.config_for(out, flags)
    else:
        config = train_config(flags)
    g = clean_grammar(config)
    train_g = training_grammar(g, config)
    # What cannot be built or sampled is refused before any work.
    shape: Any = runs.new_model(config, g, layer_file=flags.get("layer")).config
    sample_strings(train_g, config, 1, np.random.default_rng(0))
    folder = Path(config.out) if config.out else runs.default_folder(config, train_g)

    # The folder's lock is taken after the processes start, and held until _conclude is done.
    with ExitStack() as until_the_end:
        with start(config.device, config.precision) as machine:
            _check_processes(config, folder, machine)
            if config.layer:
                machine.on_first(lambda: own_layer.check(shape, machine.device))
            machine.on_first(lambda: until_the_end.enter_context(runs.lock(folder)))
            # A run that is already in the folder has a say in the settings.
            config = machine.on_first(lambda: runs.config_for(folder, flags))
            torch.manual_seed(config.seed)
            model = runs.new_model(config, g, layer_file=flags.get("layer")).to(machine.device)
            how_many = evaluate.affordable(model, most=200, operations=2e11)
            config = machine.on_first(lambda: runs.begin(folder, config, g, held_out=how_many))
            machine.on_first(lambda: _print_plan(config, g, folder, model, machine))
            finished = machine.on_first((folder / "train.json").exists)
            if not finished:
                full_loop(model, g, config, folder, machine)
        if machine.first:
            machine.take_all_cores()
            _conclude(config, folder, machine.device)


def _check_processes(config: TrainConfig, folder: Path, machine: Machine) -> None:
    if config.batch_size % machine.processes:
        raise InputError(
            f"{machine.processes} processes cannot share --batch_size {config.batch_size}"
        )
    if machine.processes == 1 or config.overwrite:
        return
    # Machines without a shared disk each see their own copy of the folder, or none.
    own_step = runs._steps_logged(folder) if runs.is_started(folder) else -1
    first_step = machine.on_first(lambda: own_step)
    if machine.total(own_step > first_step) > 0:
        raise InputError(
            f"another machine has more of {folder} than the first, which would repeat that work; "
            "put it on a disk that the machines share, or copy the newest to each of them"
        )


def _print_plan(
    config: TrainConfig, g: Grammar, folder: Path, model: GPT, machine: Machine
) -> None:
    g = limited_grammar(g, config)
    row_length: float = config.context
    if config.windows == "aligned":
        row_length = min(mean_string_length(g, config) + 1, config.context)
    tokens = config.steps * config.batch_size * row_length
    precision = "bfloat16" if machine.bfloat16 else "float32"
    notice(f"{folder}: {g.name}, {_model_name(config)}, {model.parameter_count:,} parameters")
    notice(
        f"{config.steps:,} steps, about {tokens:,.0f} tokens, on {machine.processes} x "
        f"{machine.device.type} in {precision}; {config.held_out} held-out strings"
    )

    operations = 6 * model.parameter_count * tokens  # 2 in the forward pass, 4 in the backward
    seconds = operations / 2e11  # at a laptop's 200 GFLOP/s
    days = seconds / (24 * 60 * 60)
    if machine.device.type != "cuda" and days > 1:
        notice(
            f"without a GPU this may take {days:,.0f} days; try --preset laptop or --preset demo"
        )
    strings = sample_strings(g, config, 1000, np.random.default_rng(0))
    too_long = np.mean([len(x) >= config.context for x in strings])
    if too_long > 0.01:
        notice(f"warning: {too_long:.0%} of {g.name}'s strings overrun --context {config.context}")
    for step in runs.missed_snapshots(folder, config):
        if step > config.steps:
            notice(f"no snapshot at step {step:,}, since training ends at step {config.steps:,}")
        else:
            notice(f"no snapshot at step {step:,}, since the run has passed it")


def _conclude(config: TrainConfig, folder: Path, device: torch.device) -> None:
    """Generate with the best model, and save and print how the run went."""
    causal = config.objective == "causal"
    if (folder / "train.json").exists():
        result = runs.read_json(folder / "train.json")
        asks_for_other_samples = causal and config.samples not in (None, result["samples"])
        if not asks_for_other_samples:
            _print_result(config, result)
            return

    flags = {"samples": config.samples, "layer_file": config.layer}
    analysis = runs.open_analysis("train", folder, flags, device)
    best = runs.read_checkpoint(folder / "best.pt")
    result = {key: best[key] for key in ("step", "tokens", "loss", "kl")}
    if causal:
        result |= _write_strings(analysis.run.model, analysis.run.grammar, config)
    try:
        with runs.saving(analysis, result) as files:
            _draw_curve(config, result, runs.read_log(folder), files / "curve.png")
    finally:
        _print_result(config, result)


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


def _model_name(config: TrainConfig) -> str:
    return f"{config.pos} layers" if config.layer else f"{config.pos} attention"


def _measure(config: TrainConfig) -> tuple[str, str]:
    """The key and the name of the figure that training is judged by."""
    if config.objective == "masked":
        return "loss", "loss on masked tokens"
    if config.lengths:
        return "loss", "loss at lengths {} to {}".format(*config.lengths)
    if config.depths:
        return "kl", "KL to the grammar at depths {} to {}".format(*config.depths)
    return "kl", "KL to the grammar"


def _print_result(config: TrainConfig, result: dict[str, Any]) -> None:
    key, name = _measure(config)
    print(f"best model: step {result['step']:,}, after {result['tokens']:,} tokens")
    print(f"{name}: {result[key]:.6f} nats per token, on {config.held_out} strings")
    if config.perturb != "none":
        print(f"trained on perturbed strings; KL and accuracy refer to the clean {config.data}")
    if config.objective == "causal":
        print(f"accuracy: {evaluate.rate_text(result)}")
        if config.samples is None and result["samples"] < evaluate.MOST_SAMPLES:
            notice(f"only {result['samples']} strings, to save time; --samples scores more")
    for number, example in enumerate(result.get("examples", []), start=1):
        print(f"sample {number}: {example['verdict']}\n  {example['text']}")


def _curve_redrawer(config: TrainConfig, folder: Path) -> Callable[[], None]:
    """A function that draws the curve so far, unless it did so a moment ago."""
    last_drawn = time.monotonic()

    def redraw() -> None:
        nonlocal last_drawn
        # Without matplotlib, the last drawing alone says that it is missing.
        if time.monotonic() - last_drawn >= _SECONDS_BETWEEN_CURVES and find_spec("matplotlib"):
            log = runs.read_log(folder)
            _draw_curve(config, {}, log, folder / "curve.png")
            last_drawn = time.monotonic()

    return redraw


def _draw_curve(config: TrainConfig, result: dict[str, Any], log: list[dict], path: Path) -> None:
    key, name = _measure(config)
    if "accuracy" in result:
        finding = f"{result['accuracy']:.2%} of the best model's strings are valid"
    else:
        best = min(line[key] for line in log)
        finding = f"by step {log[-1]['step']:,}, the best {name} is {best:.4f}"
    title = f"{Path(config.data).stem}, {_model_name(config)}: {finding}"
    millions = [line["tokens"] / 1e6 for line in log]
    values = [line[key] for line in log]
    panels = {"": {name: (millions, values)}}
    x_label = "training tokens, millions"
    plots.lines(path, title, panels, x=x_label, y=f"{name}, nats per token", log_y=True)


# Older names, kept for the programs that use them.


def train(config: TrainConfig, g: Grammar, folder: Path, model: GPT, here: Machine) -> None:
    # Worker processes would import the caller's script again, and it may not expect that.
    full_loop(model, g, replace(config, workers=config.workers or 0), folder, here)


def backward(
    network: nn.Module,
    batch: Batch,
    config: TrainConfig,
    here: Machine,
    stop: Callable[[], bool] = lambda: False,
) -> Tensor | None:
    """accumulate_gradients for a whole batch. Returns this process's share of its mean loss."""
    inputs = batch.inputs.chunk(here.processes)[here.rank]
    targets = batch.targets.chunk(here.processes)[here.rank]
    own_rows = batch._replace(inputs=inputs, targets=targets)
    loss = accumulate_gradients(network, own_rows, config, here, stop=stop)
    return None if loss is None else loss / batch.tokens


def for_training(model: GPT, config: TrainConfig, here: Machine) -> nn.Module:
    return here.prepare(model, compile=config.compile, dynamic=config.windows == "aligned")


def rows_that_fit(model: GPT, here: Machine) -> int:
    return here.rows_that_fit(model.config)


if __name__ == "__main__":
    run_script(main)
