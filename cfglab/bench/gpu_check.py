"""Check a GPU unattended, in under nine minutes. docs/reproducing.md says what each stage finds.

These are the stages, and stages.py runs them. On a CPU the sizes are tiny.

    python -m cfglab bench --only gpu
    python -m cfglab bench --only gpu --device cpu
"""

import copy
import itertools
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from cfglab import evaluate, files, grammar, machine, optim, runs, train
from cfglab.batches import Batch, batches
from cfglab.bench.stages import SECONDS_TO_STOP, Findings, Stage, run_side_by_side
from cfglab.cli import read_flags
from cfglab.config import TrainConfig, train_config
from cfglab.grammar import InputError
from cfglab.model import ATTENTION, GPT

# The stages of a group run side by side. Those that are timed have the GPU to themselves. Each
# group must end so many seconds after the check began, so it inherits the time that others left.
_GROUPS = {
    ("versions", "attention", "resume", "torchrun"): 85,
    ("speed_rot",): 140,
    ("speed_rel",): 195,
    ("learn",): 520,
}


def _versions(stage: Stage) -> Findings:
    yield {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "numpy": np.__version__,
        "system": platform.platform(),
        "cores": os.cpu_count(),
    }
    if stage.on_gpu:
        gpu = torch.cuda.get_device_properties(0)
        yield {
            "gpu": gpu.name,
            "gpus": torch.cuda.device_count(),
            "memory_gib": gpu.total_memory / 2**30,
            "capability": f"{gpu.major}.{gpu.minor}",
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "nccl": torch.cuda.nccl.version(),
            "bfloat16": torch.cuda.is_bf16_supported(including_emulation=False),
        }


# Attention: the device against float32 on the CPU.

# The largest relative error allowed. In float32, a GPU may round a convolution to TF32.
_TOLERANCES = {"float32": 0.005, "bfloat16": 0.1}


def _attention(stage: Stage) -> Findings:
    """Every attention type in both blocks, and the masked LM."""
    machine.pick_device(stage.device)  # which chooses among the kernels, as it does for training
    variants: dict[str, dict[str, Any]] = {"masked": {"objective": "masked"}}
    for pos in ATTENTION:
        variants[f"gpt2 {pos}"] = {"pos": pos}
        variants[f"modern {pos}"] = {"pos": pos, "preset": "hard"}
    if stage.on_gpu:
        size = {"layers": 2, "heads": 4, "dim": 256, "context": 301}  # odd, as no kernel likes it
    else:
        size = {"layers": 1, "heads": 2, "dim": 32, "context": 13}

    wrong = []
    for name, flags in variants.items():
        try:
            errors = _errors_on_device(train_config(flags | size), stage.device)
        except Exception as error:  # the other variants may still work
            traceback.print_exc()
            yield {name: {"error": repr(error)}}
            wrong.append(name)
            continue
        yield {name: errors}
        for precision, tolerance in _TOLERANCES.items():
            if not all(value <= tolerance for value in errors[precision].values()):
                wrong.append(f"{name} in {precision}")
    _require(not wrong, f"these do not agree with the CPU: {', '.join(wrong)}")


def _errors_on_device(config: TrainConfig, device: str) -> dict[str, dict[str, float]]:
    """For each precision, the relative error of the logits, the gradient and cached generation."""
    torch.manual_seed(0)
    g = grammar.load("cfg3f")
    model = runs.new_model(config, g)
    _randomise(model)
    ids = torch.randint(g.vocab_size, (3, config.context))
    causal = config.objective != "masked"
    truth = _outputs(model, ids, causal, bfloat16=False)

    errors = {}
    for precision in _TOLERANCES:
        on_device = copy.deepcopy(model).to(device)
        found = _outputs(on_device, ids.to(device), causal, bfloat16=precision == "bfloat16")
        errors[precision] = {name: _relative_error(found[name], truth[name]) for name in truth}
    return errors


@torch.no_grad()
def _randomise(model: GPT) -> None:
    """A new model's zeros and small weights would hide its attention."""
    for p in model.parameters():
        p.add_(0.1 * torch.randn_like(p))
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=module.in_features**-0.5)


def _outputs(model: GPT, ids: Tensor, causal: bool, bfloat16: bool) -> dict[str, Tensor]:
    precision = torch.autocast(ids.device.type, torch.bfloat16, enabled=bfloat16)
    with precision:
        logits = model(ids)
    loss = train.summed_loss(logits[:, :-1].float(), ids[:, 1:])
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    outputs = {"logits": logits, "gradient": torch.cat([part.flatten() for part in gradients])}

    if causal:  # as in generation: a prompt, and then a token at a time
        length = ids.size(1)
        caches = model.new_caches(length)
        with torch.no_grad(), precision:
            model(ids[:, :-8], caches)
            steps = [model(ids[:, t : t + 1], caches) for t in range(length - 8, length)]
        outputs["cached_logits"] = torch.cat(steps, dim=1)
    return {name: value.detach().float().cpu() for name, value in outputs.items()}


def _relative_error(found: Tensor, truth: Tensor) -> float:
    return float((found - truth).norm() / truth.norm())


# Short runs of train.py: killed and resumed, and under torchrun.


def _short_run(stage: Stage, folder: Path, *more: str) -> list[str]:
    """The flags of a run of twelve steps, with twelve rows: one to four processes can share it.

    Its length is odd, since rel's bias has failed to compile at lengths that 8 does not divide
    (pytorch #121943). The stages of speed compile a length of 512.
    """
    size = "--dim 128 --context 127" if stage.on_gpu else "--dim 16 --context 31"
    flags = (
        f"--data mini --pos rel --layers 2 --heads 2 {size} --batch_size 12 --steps 12 --lr 0.003 "
        "--warmup 2 --eval_every 6 --save_every 6 --held_out 8 --samples 8 --no-compile"
    )
    return [*flags.split(), "--device", stage.device, "--out", str(folder), *more]


def _resumable_run(stage: Stage, folder: Path) -> list[str]:
    """SOAP and AdamW both have state to restore. Float32 keeps a GPU's rounding from growing."""
    return _short_run(stage, folder, "--preset", "quick", "--precision", "float32")


def _resume(stage: Stage) -> Findings:
    """A run that is killed and continued must end where one that was left alone does."""
    killed = stage.out / "killed"
    whole = stage.out / "whole"
    context: Any = multiprocessing.get_context("spawn" if stage.on_gpu else "fork")
    victim = context.Process(target=_train_until_killed, args=(stage, killed))
    victim.start()
    _train([*_resumable_run(stage, whole), "--overwrite"])
    victim.join()
    _require(victim.exitcode == -signal.SIGKILL, "the run ended before it could be killed")
    at_kill = runs.load(killed, checkpoint="last")
    yield {"resumed_from_step": at_kill.step}

    _train(_resumable_run(stage, killed))
    before = _some_logits(at_kill)
    resumed = _some_logits(runs.load(killed, checkpoint="last"))
    left_alone = _some_logits(runs.load(whole, checkpoint="last"))
    error = _relative_error(resumed - before, left_alone - before)
    yield {"error": error}
    _require(error <= 0.05, f"the resumed run is {error:.1%} off the one that was left alone")


def _train_until_killed(stage: Stage, folder: Path) -> None:
    """Train, and die without warning in the step after the first checkpoint."""

    def kill_if_saved(*_: object) -> None:
        if (folder / "last.pt").exists():
            signal.raise_signal(signal.SIGKILL)

    register_optimizer_step_post_hook(kill_if_saved)
    _train([*_resumable_run(stage, folder), "--overwrite"])


@torch.no_grad()
def _some_logits(run: runs.Run) -> Tensor:
    (string,) = run.grammar.sample(1, np.random.default_rng(0))
    return run.model(torch.tensor([[run.grammar.bos, *string]]))


def _torchrun(stage: Stage) -> Findings:
    """train.py under torchrun, on up to four GPUs, must reach the losses of plain train.py."""
    processes = min(torch.cuda.device_count(), 4) if stage.on_gpu else 1
    variants = {"uncompiled": "--no-compile"}
    if stage.on_gpu:
        variants["compiled"] = "--compile"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += [f"--nproc_per_node={processes}", "-m", "cfglab", "train"]
    environment = os.environ | {
        "NCCL_DEBUG": "VERSION",  # NCCL prints its version when it starts
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SECONDS_TO_STOP // 2),  # then torchrun kills
    }
    launched = {}
    for name, flag in variants.items():
        flags = _short_run(stage, stage.path(f"_{name}"), "--overwrite", flag)
        log_path = stage.path(f"_{name}.log")
        files.write_text(log_path, "")
        with log_path.open("a") as log:
            launched[name] = subprocess.Popen(
                launcher + flags, env=environment, stdout=log, stderr=subprocess.STDOUT
            )
    try:
        plain = stage.out / "plain"
        _train(_short_run(stage, plain, "--overwrite"))
        yield {"processes": processes}
        yield from _compare_with_plain(stage, launched, plain)
    finally:
        for process in launched.values():  # only torchrun can end the processes that it started
            process.terminate()
            process.wait()


def _compare_with_plain(
    stage: Stage, launched: dict[str, subprocess.Popen], plain: Path
) -> Findings:
    for name, process in launched.items():
        log_path = stage.path(f"_{name}.log")
        _require(process.wait() == 0, f"torchrun failed; see {log_path}")
        used_nccl = b"NCCL version" in log_path.read_bytes()
        error = _relative_error(_losses(stage.path(f"_{name}")), _losses(plain))
        yield {name: {"nccl": used_nccl, "error": error}}
        _require(error <= 0.02, f"the {name} run's losses are {error:.1%} off plain train.py's")
        _require(used_nccl or not stage.on_gpu, f"the {name} run did not start NCCL")


def _losses(folder: Path) -> Tensor:
    return torch.tensor([[line["train_loss"], line["loss"]] for line in runs.read_log(folder)])


def _train(flags: list[str]) -> None:
    """Run train.py in this process, which saves starting another."""
    sys.argv = ["train.py", *flags]
    train.main()


# Speed: the paper's model, as a share of the GPU's peak arithmetic.

_GOALS = {"rot": 0.4, "rel": 0.3}
# How many products of a (T, D) matrix with another each attention type makes: q k and weights v,
# and for rel, two more with the table of distances.
_ATTENTION_PRODUCTS = {"abs": 2, "rot": 2, "rel": 4, "pos": 1, "uni": 0}


def flops_per_token(model: GPT) -> int:
    """The floating-point operations of the GPT-2 block's training step, for each token.

    A weight costs 2 on the way forward and 4 on the way back. A product in attention costs the
    same for each channel of each visible key, and on average half of the context is visible.
    """
    config = model.config
    weights = 0
    for name, module in model.named_modules():
        once_per_batch = name.endswith(("to_kr", "to_qr"))  # rel's projections of its distances
        if isinstance(module, nn.Linear) and not once_per_batch:
            weights += module.weight.numel()
    products = _ATTENTION_PRODUCTS[config.pos] * config.layers
    return 6 * weights + 3 * products * config.context * config.dim


def _speed(stage: Stage) -> Findings:
    """The training step alone, on a batch that is ready. Missing the goal is not a failure."""
    pos = stage.name.removeprefix("speed_")
    tiny = {"layers": 1, "heads": 2, "dim": 16, "context": 32, "batch_size": 2}
    config = train_config({"pos": pos} | ({} if stage.on_gpu else tiny))
    g = grammar.load(config.data)

    with machine.start(stage.device, "auto") as hardware:
        model = runs.new_model(config, g).to(hardware.device)
        flops = flops_per_token(model)
        yield {"parameters": model.parameter_count, "flops_per_token": flops, "goal": _GOALS[pos]}

        # One micro-batch has the pace of the whole batch, for which a small GPU has no time.
        rows = min(config.batch_size, hardware.rows_that_fit(model.config))
        config = replace(config, batch_size=rows)
        with closing(batches(g, config)) as data:
            batch = next(data)
        yield {"rows": rows}

        # Uncompiled first, so that there is a figure even if compiling fails or takes too long.
        for compiled in (False, True) if stage.on_gpu else (False,):
            config = replace(config, compile=compiled)
            seconds = _seconds_per_step(model, config, hardware, itertools.repeat(batch), steps=10)
            tokens_per_second = batch.inputs.numel() / seconds
            share = tokens_per_second * flops / (stage.peak_tflops * 1e12)
            figures = {"tokens_per_second": tokens_per_second, "share_of_peak": share}
            yield {"compiled" if compiled else "uncompiled": figures}


def _seconds_per_step(
    model: GPT, config: TrainConfig, hardware: machine.Machine, data: Iterator[Batch], steps: int
) -> float:
    """The mean time of so many training steps, after a few more to compile and warm up."""
    network = hardware.prepare(model, compile=config.compile)
    optimizers = optim.create(model, config, bfloat16=hardware.bfloat16)

    def take_steps(numbers: range) -> float:
        began = time.perf_counter()
        for step in numbers:
            loss = train.accumulate_gradients(network, next(data), config, hardware)
            optim.step(optimizers, config, step)
        # Reading the loss waits until the GPU has done all the work before it.
        _require(bool(loss.isfinite()), "the loss is not finite")
        return time.perf_counter() - began

    warm_up = 3
    take_steps(range(warm_up))
    return take_steps(range(warm_up, warm_up + steps)) / steps


# Learning: five minutes of cfg3f.

# Sized by what a level costs on a CPU; docs/reproducing.md has the reckoning.
_FOR_AN_H100 = (
    "--layers 8 --dim 256 --heads 4 --context 512 --batch_size 64 --lr 0.004 --warmup 200 "
    "--soap_refresh 50 --compile --workers 4"
)
_TINY = "--layers 1 --dim 16 --heads 2 --context 64 --batch_size 2 --held_out 2 --no-compile"
_SECONDS_TO_LEARN = 300  # with compiling
_SECONDS_TO_SCORE = 25


def _learn(stage: Stage) -> Findings:
    """Time a few steps, train for as many as fit, and score. A poor score is not a failure."""
    began = time.time()
    folder = stage.out / "cfg3f"
    (folder / "last.pt").unlink(missing_ok=True)  # or an earlier check's model might be scored
    size = _FOR_AN_H100 if stage.on_gpu else _TINY
    flags = f"--preset hard --data cfg3f --pos rel {size}".split()
    seconds_per_step = _pace(stage, train_config(read_flags(TrainConfig, None, flags)))

    # The learning rate falls to zero at the last step, so the steps must be known beforehand.
    last_moment = stage.deadline - _SECONDS_TO_SCORE
    seconds_left = min(began + _SECONDS_TO_LEARN, last_moment) - time.time()
    steps_that_fit = int(0.9 * seconds_left / seconds_per_step)  # a tenth is for evaluating
    steps = max(steps_that_fit, 5) if stage.on_gpu else 5
    flags += f"--steps {steps} --eval_every {steps // 5} --save_every {steps // 5}".split()
    yield {"flags": " ".join(flags), "seconds_per_step": seconds_per_step, "planned_steps": steps}

    # If the run is slower than planned, Ctrl-C makes it save in time to be scored.
    ctrl_c = threading.Timer(last_moment - time.time(), signal.raise_signal, [signal.SIGINT])
    ctrl_c.start()
    try:
        with suppress(SystemExit, KeyboardInterrupt):
            where = ["--device", stage.device, "--out", str(folder), "--overwrite"]
            _train([*flags, *where, "--samples", "8"])
    finally:
        ctrl_c.cancel()
    run = runs.load(folder, stage.device, checkpoint="last")
    yield {"steps": run.step, "tokens": run.step * run.config.batch_size * run.config.context}
    yield {"training_seconds": time.time() - began, "log": runs.read_log(folder)}

    g, rng = run.grammar, np.random.default_rng(0)
    setup = evaluate.setup_for(run.model)
    held_out = g.sample(200 if stage.on_gpu else 2, rng)
    yield {"kl": float(evaluate.divergence(run.model, g, held_out, setup).kl.mean())}
    no_prompts = np.zeros((2000 if stage.on_gpu else 8, 0), dtype=int)
    yield evaluate.complete(run.model, g, no_prompts, rng, setup=setup).summary()


def _pace(stage: Stage, config: TrainConfig) -> float:
    """The seconds that a step takes. Workers run ahead, so a slow supply may not show here."""
    g = grammar.load(config.data)
    data = batches(g, config)
    with machine.start(stage.device, config.precision) as hardware, closing(data):
        model = runs.new_model(config, g).to(hardware.device)
        return _seconds_per_step(model, config, hardware, data, steps=100 if stage.on_gpu else 2)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise RuntimeError(fault)


# The whole check.

_WORK: dict[str, Callable[[Stage], Findings]] = {
    "versions": _versions,
    "attention": _attention,
    "resume": _resume,
    "torchrun": _torchrun,
    "speed_rot": _speed,
    "speed_rel": _speed,
    "learn": _learn,
}
STAGES = tuple(name for group in _GROUPS for name in group)


def check(
    device: str, out: Path, peak_tflops: float, stages: Sequence[str] = STAGES
) -> Iterator[dict[str, Any]]:
    """Run the stages. Each one's record is appended to out/gpu_check.json, and then yielded."""
    if unknown := [name for name in stages if name not in STAGES]:
        raise InputError(f"there is no stage {unknown[0]}; choose from {', '.join(STAGES)}")
    out.mkdir(parents=True, exist_ok=True)
    path = out / "gpu_check.json"
    if not path.exists():
        if others := sorted(out.glob("*/config.json")):  # a stage overwrites its run folders
            raise InputError(f"{others[0].parent} is not a run of this check; choose another --out")
        files.write_json(path, [])
    records = runs.read_json(path)
    began = time.time()
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")

    for group, seconds in _GROUPS.items():
        if device == "cpu":  # the tiny stages need seconds, but the machine may be busy
            seconds = max(_GROUPS.values())
        deadline = began + seconds
        chosen = [name for name in group if name in stages]
        together = [Stage(name, _WORK[name], device, out, deadline, peak_tflops) for name in chosen]
        for record in run_side_by_side(together):
            records.append({"check_started": started} | record)
            files.write_json(path, records)
            yield records[-1]
