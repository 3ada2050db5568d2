"""The training settings, and their presets.

The defaults of TrainConfig are the paper's (Appendix A.3). A preset beats a default, and a flag
beats the preset.

    python train.py --help
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from cli import InputError, flag


@dataclass(frozen=True)
class TrainConfig:
    preset: Literal["paper", "demo", "laptop", "gpt2_demo", "gpt2_laptop"] = flag(
        "paper",
        "replaces the defaults below: demo learns in a minute, and laptop in ten; the gpt2 ones "
        "are slower, and keep the paper's block and windows",
    )
    data: str = flag("cfg3f", "a built-in grammar, or a grammar file")
    out: str | None = flag(None, "the run folder (default: runs/DATA-POS-PRESET-seedSEED)")
    seed: int = flag(0, "fixes the initial weights and every batch", 0)
    overwrite: bool = flag(False, "delete the run in the folder and start afresh")
    # The model
    objective: Literal["causal", "masked"] = flag(
        "causal", "predict the next token, or masked tokens as the paper's DeBERTa does"
    )
    pos: str = flag("rot", "the kind of attention: abs, rel, rot, pos or uni")
    layers: int = flag(12, "blocks with attention", 1)
    heads: int = flag(12, "attention heads; --pos uni changes the default to 8", 1)
    dim: int = flag(768, "the model's width; --pos uni changes the paper's to 1024", 1)
    context: int = flag(512, "the most tokens that the model sees at once", 2)
    dropout: float = flag(0.0, "the dropout rate", 0)
    block: Literal["gpt2", "modern"] = flag("gpt2", "the paper's block, or one that learns faster")
    canon: bool = flag(False, "add Canon layers, short causal convolutions, to each block")
    # The data
    batch_size: int = flag(96, "rows in a step, over all processes", 1)
    windows: Literal["random", "aligned"] = flag(
        "random", "cut rows anywhere from a stream of strings, or give each string its own row"
    )
    targets: Literal["sampled", "exact"] = flag(
        "sampled", "learn the next token, or the parser's distribution of it"
    )
    invalid_penalty: float = flag(
        0.0, "add this times the probability given to impossible tokens to the loss", 0
    )
    train_tokens: int | None = flag(None, "reuse a training set of this size (default: fresh)", 1)
    mean_length: float | None = flag(None, "re-weight the grammar to this mean length", 0.01)
    implicit: int | None = flag(
        None, "turn each terminal into a bag of tokens, out of this many", 1
    )
    overlapping: bool = flag(False, "let those bags share tokens")
    nonuniform: bool = flag(False, "weigh a bag's k-th token by k")
    perturb: Literal["none", "t_random", "nt_random", "nt_deterministic"] = flag(
        "none", "put mistakes into the training strings; see robust.py"
    )
    gamma: float = flag(1.0, "the share of strings that --perturb acts on", 0)
    # The optimiser
    steps: int = flag(100_000, "optimiser steps", 1)
    optimizer: Literal["adamw", "soap"] = flag("adamw", "what updates the blocks' matrices")
    lr: float = flag(3e-4, "the peak learning rate", 0)
    weight_decay: float = flag(0.1, "decoupled weight decay, on the weight matrices", 0)
    warmup: int = flag(0, "steps over which the learning rate rises", 0)
    cooldown: float = flag(1.0, "the last share of the steps, over which the rate falls to 0", 0)
    cooldown_power: float = flag(1.0, "1 falls in a line; 2 spends longer at low rates", 0)
    # Measuring and saving
    eval_every: int = flag(1000, "steps between held-out evaluations", 1)
    save_every: int = flag(1000, "steps between checkpoints", 1)
    snapshots: tuple[int, ...] = flag((), "steps at which to keep the model, for probe.py", 1)
    held_out: int | None = flag(None, "held-out strings (default: up to 200, by their cost)", 1)
    samples: int | None = flag(None, "strings to generate at the end (default: up to 2000)", 1)
    # The machine
    device: str = flag("auto", "cpu, cuda, cuda:N or mps")
    precision: Literal["auto", "float32", "bfloat16"] = flag(
        "auto", "auto is bfloat16 on a GPU that has it"
    )
    micro_batch: int | None = flag(None, "rows in one forward pass (default: what fits)", 1)
    compile: bool | None = flag(None, "use torch.compile (default: on CUDA)")

    def __post_init__(self) -> None:
        if self.targets == "exact" and self.train_tokens:
            raise InputError(
                "exact targets would tell the model more than a finite training set holds; "
                "add --targets sampled"
            )
        if self.objective == "masked" and (self.targets, self.windows) != ("sampled", "random"):
            raise InputError("the masked LM needs --targets sampled and --windows random")
        if self.invalid_penalty and self.targets != "exact":
            raise InputError("--invalid_penalty needs --targets exact")
        if self.train_tokens and self.train_tokens <= self.context:
            raise InputError(f"--train_tokens must exceed the context of {self.context}")
        if (self.overlapping or self.nonuniform) and not self.implicit:
            raise InputError(
                "--overlapping and --nonuniform need --implicit, such as --implicit 90"
            )
        if self.gamma > 1 or (self.perturb == "none" and self.gamma not in (0, 1)):
            raise InputError("--gamma is a share from 0 to 1, and needs --perturb")
        if self.dropout >= 1:
            raise InputError("--dropout must be below 1")
        if self.cooldown > 1:
            raise InputError("--cooldown is a share of the steps, so it must be at most 1")


# What may differ when a run is continued. None of it changes the weights, beyond rounding.
MAY_CHANGE = (
    *("out", "overwrite", "device", "micro_batch", "compile"),
    *("eval_every", "save_every", "snapshots"),
)

_TUNED: dict[str, Any] = {  # how every small preset is optimised
    "targets": "exact",
    "optimizer": "soap",
    "warmup": 40,
    "cooldown": 0.9,
    "cooldown_power": 2.0,
    "compile": False,
}
_QUICK = _TUNED | {"block": "modern", "canon": True, "windows": "aligned", "lr": 0.008}
_DEMO = {"data": "demo", "layers": 3, "heads": 4, "dim": 64}
_CFG3B = {"data": "cfg3b", "heads": 3, "dim": 96, "batch_size": 6, "invalid_penalty": 3.0}
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "demo": _QUICK
    | _DEMO
    | {"context": 128, "batch_size": 16}
    | {"steps": 1000, "eval_every": 50, "save_every": 250},
    "laptop": _QUICK
    | _CFG3B
    | {"layers": 3}
    | {"steps": 5800, "eval_every": 725, "save_every": 725, "snapshots": (100, 400, 1600)},
    "gpt2_demo": _TUNED
    | _DEMO
    | {"context": 96, "batch_size": 8, "lr": 0.01}
    | {"steps": 3000, "eval_every": 300, "save_every": 600},
    "gpt2_laptop": _TUNED
    | _CFG3B
    | {"layers": 6, "context": 384, "lr": 0.004, "compile": True, "held_out": 100, "samples": 200}
    | {"steps": 14_000, "eval_every": 250, "snapshots": (250, 1000, 4000)},
}


def train_config(flags: dict[str, Any]) -> TrainConfig:
    """Lay the given flags over their preset, and the preset over the defaults."""
    settings = dict(PRESETS[flags.get("preset", "paper")])
    if flags.get("pos") == "uni":
        settings.setdefault("dim", 1024)
        settings["heads"] = 8  # with fewer, its long windows are lost
    if flags.get("objective") == "masked":
        settings.setdefault("lr", 1e-4)  # this rate and this warm-up are Appendix A.3's
        settings.setdefault("warmup", 2000)
        settings.update(pos="rel", targets="sampled", windows="random")
    if flags.get("perturb") == "t_random" and flags.get("gamma") != 0:
        settings["targets"] = "sampled"  # every span is possible, so parsing is slow
    if (settings | flags).get("targets") == "sampled":
        settings["invalid_penalty"] = 0.0
    return TrainConfig(**settings | flags)


def from_saved(saved: dict[str, Any]) -> TrainConfig:
    """The config of a run, from its config.json. JSON gives a tuple back as a list."""
    settings = dict(saved)
    for name, value in saved.items():
        if isinstance(value, list):
            settings[name] = tuple(value)
    return TrainConfig(**settings)


def differences(saved: TrainConfig, wanted: TrainConfig) -> list[str]:
    """The settings that forbid continuing a saved run. Its grammar is compared by its rules."""
    wanted = replace(wanted, held_out=wanted.held_out or saved.held_out)
    return [
        f"--{name} {old} (not {new})"
        for name, old in vars(saved).items()
        if name not in (*MAY_CHANGE, "data") and old != (new := getattr(wanted, name))
    ]
