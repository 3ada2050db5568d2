"""The training settings and their presets, and how a dataclass becomes a command line.

The defaults of TrainConfig are the paper's (Appendix A.3). A preset beats a default, and a flag
beats the preset. Try `python train.py --help`.
"""

import argparse
import io
import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from tqdm import tqdm


class InputError(ValueError):
    """A fault that the user can mend. Scripts show it as one line, without a traceback."""


def flag(default: Any, text: str, least: float | None = None, positional: bool = False) -> Any:
    """A dataclass field with its help and, for a number, its least value. `...` is no default."""
    default = MISSING if default is ... else default
    return field(default=default, metadata={"help": text, "least": least, "positional": positional})


@dataclass(frozen=True)
class TrainConfig:
    preset: Literal["paper", "demo", "laptop", "gpt2_demo", "gpt2_laptop"] = flag(
        "paper", "a named set of the flags below; gpt2 ones keep the paper's block and windows"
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
    heads: int = flag(12, "attention heads; uni has 8 unless this is given", 1)
    dim: int = flag(768, "the model's width; uni's default is 1024", 1)
    context: int = flag(512, "the most tokens that the model sees at once", 2)
    dropout: float = flag(0.0, "the dropout rate", 0)
    block: Literal["gpt2", "modern"] = flag("gpt2", "modern learns faster; see docs/speed.md")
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
    implicit: int | None = flag(None, "make the terminals bags of so many tokens in all", 1)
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

_SMALL: dict[str, Any] = {"targets": "exact", "optimizer": "soap", "warmup": 40, "compile": False}
_SMALL |= {"cooldown": 0.9, "cooldown_power": 2.0, "layers": 3, "heads": 4, "dim": 64}
_QUICK = _SMALL | {"block": "modern", "canon": True, "windows": "aligned", "lr": 0.008}
_CFG3B = {"data": "cfg3b", "dim": 96, "heads": 3, "batch_size": 6, "invalid_penalty": 3.0}
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "demo": _QUICK
    | {"data": "demo", "context": 128, "batch_size": 16}
    | {"steps": 1000, "eval_every": 50, "save_every": 250},
    "laptop": _QUICK
    | _CFG3B
    | {"steps": 5800, "eval_every": 725, "save_every": 725, "snapshots": (100, 400, 1600)},
    "gpt2_demo": _SMALL
    | {"data": "demo", "context": 96, "batch_size": 8, "lr": 0.01}
    | {"steps": 3000, "eval_every": 300, "save_every": 600},
    "gpt2_laptop": _SMALL
    | _CFG3B
    | {"layers": 6, "context": 384, "lr": 0.004, "compile": True, "held_out": 100, "samples": 200}
    | {"steps": 14_000, "eval_every": 250, "snapshots": (250, 1000, 4000)},
}


def train_config(flags: dict[str, Any]) -> TrainConfig:
    """Lay the given flags over their preset, and the preset over the defaults."""
    preset = PRESETS[flags.get("preset", "paper")]
    if flags.get("pos") == "uni":  # with fewer than 8 heads, its long windows are lost
        preset = {"dim": 1024} | preset | {"heads": 8}
    if flags.get("objective") == "masked":  # the rate and the warm-up are Appendix A.3's
        masked = {"pos": "rel", "targets": "sampled", "windows": "random"}
        preset = {"lr": 1e-4, "warmup": 2000} | preset | masked
    if flags.get("perturb") == "t_random" and flags.get("gamma") != 0:
        preset = preset | {"targets": "sampled"}  # every span is possible, so parsing is slow
    if (preset | flags).get("targets") == "sampled":
        preset = preset | {"invalid_penalty": 0.0}
    return TrainConfig(**preset | flags)


def differences(saved: TrainConfig, wanted: TrainConfig) -> list[str]:
    """The settings that forbid continuing a saved run. Its grammar is compared by its rules."""
    wanted = replace(wanted, held_out=wanted.held_out or saved.held_out)
    return [
        f"--{name} {old} (not {new})"
        for name, old in vars(saved).items()
        if name not in (*MAY_CHANGE, "data") and old != (new := getattr(wanted, name))
    ]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def read_flags(cls: type, doc: str | None, argv: Sequence[str] | None = None) -> dict[str, Any]:
    """The fields of the dataclass `cls` that the command line sets, by name."""
    parser = _Parser(
        description=doc,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    hints = get_type_hints(cls)
    for f in fields(cls):
        hint, text = hints[f.name], f.metadata["help"]
        if f.default not in (None, MISSING, ()):
            text += f" (default: {f.default})"
        options: dict[str, Any] = {"help": text.replace("%", "%%")}
        kind = (get_args(hint) or [hint])[0]  # int, of `int`, `int | None` or `tuple[int, ...]`
        if get_origin(hint) is Literal:
            options["choices"] = get_args(hint)
        elif kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif kind is not str:
            options["type"] = _number(kind, f.metadata["least"])
        if get_origin(hint) is tuple:
            options["nargs"] = "+"
        elif f.metadata["positional"] and f.default is not MISSING:
            options["nargs"] = "?"
        spellings = dict.fromkeys([f"--{f.name}", f"--{f.name.replace('_', '-')}"])
        parser.add_argument(*([f.name] if f.metadata["positional"] else spellings), **options)
    given = vars(parser.parse_args(argv))
    return {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}


def _number(kind: type, least: float | None) -> Callable[[str], float]:
    def read(text: str) -> float:
        value = kind(text)
        if not abs(value) < 2**63 or value < (-math.inf if least is None else least):
            raise argparse.ArgumentTypeError(f"{text} is out of range (the least is {least})")
        return value

    read.__name__ = kind.__name__  # argparse names the type in its message
    return read


def notice(text: str) -> None:
    """Notices go to stderr, so that stdout holds only results."""
    if _speaks():
        print(text, file=sys.stderr, flush=True)


def progress(iterable: Any = None, **options: Any) -> tqdm:
    """A bar that shows once work has proved long, and seldom refreshes in a log file."""
    options = {"leave": False, "delay": 2} | options
    return tqdm(iterable, mininterval=0.2 if sys.stderr.isatty() else 10, **options)


def _speaks() -> bool:
    """Under torchrun, one process on each machine says what all of them would."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def run_script(main: Callable[[], None]) -> None:
    """Call a script's main(), and turn a user's fault into one line and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would not write a file in UTF-8
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except InputError as error:
        sys.exit(f"error: {error}" if _speaks() else 0)
    except OSError as error:
        sys.exit(f"error: {error.filename or 'the system'}: {error.strerror or error}")
    except KeyboardInterrupt:
        sys.exit(130)
