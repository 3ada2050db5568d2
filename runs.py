"""The run folder: writing it so that no crash can spoil it, and loading its model and grammar.

A run needs nothing outside its folder, so it can be moved. docs/runs.md gives the format.

    run = runs.load("runs/demo-rot-demo-seed0")
    logits = run.model(torch.tensor([[run.grammar.bos]]))
"""

import errno
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import torch

from branching import Rule
from cli import InputError
from config import TrainConfig
from grammar import Grammar
from model import GPT, ModelConfig

FORMAT = 1
# All that the scripts write into a run folder. Any other file there is the user's.
_FILES = (
    *("evaluate.json", "samples.txt", "diversity.png", "marginals.png", "embeddings.png"),
    *("robust.json", "robust.png"),
    *("probe.json", "probe_ancestors.png", "probe_ends.png", "probe_boundaries.png"),
    *("probe_layers.png", "probe_snapshots.png", "attention_stats.json", "attention_example.png"),
    *(f"attention_result{n}{by}.png" for n in "789" for by in ("", "_by_layer", "_by_head")),
    "attention_result6.png",
    *("train.json", "curve.png", "last.pt", "best.pt", "log.jsonl"),
    *("grammar.json", "config.json"),  # deleted last: it is what marks the folder as a run
)


@dataclass(frozen=True)
class Run:
    folder: Path
    config: TrainConfig
    grammar: Grammar
    model: GPT  # in evaluation mode
    step: int  # when that model was saved


def load(folder: str | Path, device: torch.device | str = "cpu", checkpoint: str = "best") -> Run:
    """A run, with the model of a checkpoint: "best", "last", or a snapshot such as "step100"."""
    folder = Path(folder)
    config, g = read_config(folder), read_grammar(folder)
    model = GPT(model_config(config, g))
    step = restore(folder / f"{checkpoint}.pt", model)["step"]
    return Run(folder, config, g, model.to(device).eval(), step)


def snapshots(folder: Path) -> list[int]:
    """The steps at which training kept the model."""
    names = (re.fullmatch(r"step(\d+)\.pt", path.name) for path in folder.iterdir())
    return sorted(int(name[1]) for name in names if name)


def require_causal(folder: str | Path, purpose: str) -> None:
    if read_config(Path(folder)).objective == "masked":
        raise InputError(f"{purpose} needs a causal model, and {folder} holds a masked LM")


def model_config(c: TrainConfig, g: Grammar) -> ModelConfig:
    shape = (c.layers, c.heads, c.dim, c.context, c.dropout, c.block, c.canon)
    try:
        return ModelConfig(g.vocab_size, c.pos, *shape, causal=c.objective == "causal")
    except ValueError as error:
        raise InputError(str(error)) from None


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Keep a second trainer out. The system holds the lock, so it ends with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems have no locks; do without
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InputError(f"{folder} is in use by another training run") from None
        yield
    finally:
        os.close(handle)


def create(folder: Path, config: TrainConfig, g: Grammar) -> None:
    """Begin a run in the folder, deleting the files of any earlier run and no others."""
    names = [*(f"step{step}.pt" for step in snapshots(folder)), *_FILES]
    present = [folder / name for name in names if (folder / name).exists()]
    if present and not _is_run(folder):
        raise InputError(
            f"{present[-1]} is not part of a run, and is in the way; use another --out"
        )
    for path in [*folder.glob(".probe-*.pt"), *present]:
        path.unlink()
    write_json(folder / "config.json", {"cfglab_format": FORMAT, "config": asdict(config)})
    write_json(folder / "grammar.json", asdict(g))


def _is_run(folder: Path) -> bool:
    try:
        return "cfglab_format" in json.loads((folder / "config.json").read_bytes())
    except (FileNotFoundError, ValueError, TypeError):
        return False


def is_started(folder: Path) -> bool:
    """Whether the folder holds training that a new run would destroy."""
    return (folder / "last.pt").exists() or (folder / "best.pt").exists()


def read_config(folder: Path) -> TrainConfig:
    path = folder / "config.json"
    if not path.exists():
        raise InputError(f"{folder} is not a run folder: {path} is missing")
    with _reading(path):
        saved = _checked(path, json.loads(path.read_bytes()))["config"]
        saved |= {name: tuple(value) for name, value in saved.items() if isinstance(value, list)}
        return TrainConfig(**saved)


def read_grammar(folder: Path) -> Grammar:
    with _reading(path := folder / "grammar.json"):
        g = json.loads(path.read_bytes())
        rules = tuple(Rule(lhs, tuple(rhs), prob) for lhs, rhs, prob in g["rules"])
        return Grammar(g["name"], tuple(g["terminals"]), tuple(g["nonterminals"]), rules, g["cut"])


def read_log(folder: Path) -> list[dict[str, Any]]:
    with _reading(path := folder / "log.jsonl"):
        lines = path.read_bytes().splitlines() if path.exists() else []
        return [json.loads(line) for line in lines]


def write_log(folder: Path, log: list[dict[str, Any]]) -> None:
    write_text(folder / "log.jsonl", "".join(json.dumps(line) + "\n" for line in log))


def save(path: Path, model: GPT, state: dict[str, Any]) -> None:
    """Write a checkpoint: the weights, and `state`, which holds at least the step."""
    write_checkpoint(
        path, state | {"model_config": asdict(model.config), "model": model.state_dict()}
    )


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    _write(path, lambda file: torch.save({"cfglab_format": FORMAT} | state, file))


def read_checkpoint(path: Path) -> dict[str, Any]:
    with _reading(path):
        return _checked(path, torch.load(path, map_location="cpu", weights_only=True))


def restore(path: Path, model: GPT) -> dict[str, Any]:
    """Put a checkpoint's weights into the model, and return the rest of it."""
    saved = read_checkpoint(path)
    with _reading(path):
        if ModelConfig(**saved["model_config"]) != model.config:
            raise InputError(f"{path} holds another model than the run's config.json describes")
        model.load_state_dict(saved.pop("model"))
    return saved


def read_json(path: Path) -> Any:
    with _reading(path):
        return json.loads(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def write_text(path: Path, text: str) -> None:
    _write(path, lambda file: file.write(text.encode()))


def _write(path: Path, fill: Callable[[IO[bytes]], object]) -> None:
    """Fill a file beside the old one and then swap them, so there is always one whole file."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except (OSError, RuntimeError) as error:  # torch.save wraps an OSError in a RuntimeError
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise InputError(f"could not write {path}: {cause.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A bad file can make torch.load raise almost anything; all of it becomes one line."""
    try:
        yield
    except (InputError, FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception:
        raise InputError(f"{path} is damaged, or was not written by cfglab") from None


def _checked(path: Path, saved: dict[str, Any]) -> dict[str, Any]:
    if saved["cfglab_format"] > FORMAT:
        raise InputError(f"{path} has format {saved['cfglab_format']}; update cfglab to read it")
    return saved
