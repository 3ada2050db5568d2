"""The run folder: loading its model, saving results beside it, and writing it safely.

A run can be moved, and loading it never runs code of its own: if it was trained with a --layer,
the caller names that file again. docs/runs.md gives the format.

    run = runs.load("runs/demo-rot-demo-seed0")
    logits = run.model(torch.tensor([[run.grammar.bos]]))

Every analysis's main() has the same shape. It gives the script --checkpoint and --out, and
makes its result record what it came from, so that out_of_date() can tell when to redo it:

    analysis = runs.open_analysis("probe", config.run, asdict(config), device)
    result = study(analysis.run)
    try:
        with runs.saving(analysis, result) as folder:  # writes probe.json
            draw(result, folder)
    finally:
        print(result)  # even if it could not be saved
"""

import errno
import hashlib
import json
import math
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import IO, Any

import torch

from cfglab import own_layer
from cfglab.cli import InputError, flag, notice
from cfglab.config import TrainConfig, differences, from_saved, train_config
from cfglab.files import WriteError, replacing, write_bytes, write_json, write_text
from cfglab.grammar import Grammar, Rule
from cfglab.model import GPT, ModelConfig
from cfglab.modern import VariantConfig, VariantGPT

FORMAT = 3  # the earlier formats lack some settings, which config.from_saved fills in
_REFERENCE = Path(__file__).resolve().parent / "reference"  # a trained run that comes with cfglab


# Loading a run


@dataclass(frozen=True)
class Run:
    folder: Path
    config: TrainConfig
    grammar: Grammar
    model: GPT  # in evaluation mode
    step: int  # when that model was saved
    checkpoint: str = "best"
    identity: str = ""  # a hash of that checkpoint's contents
    layer_file: str | Path | None = None  # as it was given to load()


def folder_of(name: str | Path) -> Path:
    """A run's folder. "reference" is the run that comes with cfglab, unless there is one here."""
    folder = Path(name)
    if folder == Path("reference") and not _is_run(folder):
        return _REFERENCE
    return folder


def load(
    folder: str | Path,
    device: torch.device | str = "cpu",
    checkpoint: str = "best",
    *,
    layer_file: str | Path | None = None,
) -> Run:
    """A run, with the model of a checkpoint: "best", "last", or a snapshot such as "step100".

    `layer_file` defines the run's own layer. It is not read for a run that has none.
    """
    folder = folder_of(folder)
    config = read_config(folder)
    g = read_grammar(folder)
    model = new_model(config, g, layer_file=layer_file)
    if config.layer and layer_file:
        _mention_changed_layer(folder, layer_file)
    try:
        saved = restore(folder / f"{checkpoint}.pt", model)
    except _LayerError:
        raise
    except InputError as error:
        raise InputError(f"{error}; {_other_checkpoints(folder, checkpoint)}") from None
    # So that generate.check_vocabulary can tell two vocabularies of one size apart.
    model.terminals = g.terminals  # type: ignore[assignment]
    model.to(device).eval()
    return Run(folder, config, g, model, saved["step"], checkpoint, saved["identity"], layer_file)


def new_model(config: TrainConfig, g: Grammar, *, layer_file: str | Path | None = None) -> GPT:
    """The untrained model of a run: model.py's GPT, unless it asks for a part of modern.py."""
    try:
        if config.is_papers_gpt:
            return GPT(model_config(config, g))
        return VariantGPT(_variant_config(config, g, layer_file))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(str(error)) from None


def model_config(config: TrainConfig, g: Grammar) -> ModelConfig:
    """What model.py's GPT takes from a run's settings."""
    if not config.is_papers_gpt:
        raise InputError("this is not model.py's GPT; build it with runs.new_model(config, g)")
    return ModelConfig(g.vocab_size, **_fields_of(ModelConfig, config))


def _variant_config(
    config: TrainConfig, g: Grammar, layer_file: str | Path | None
) -> VariantConfig:
    layer = None
    if config.layer:  # which may come from a run's folder, so the file that it names is not trusted
        if not layer_file:
            raise InputError(
                f"the run has a layer of its own, {config.pos}, and only you can say which file to "
                "run for it; add --layer_file FILE.py, or layer_file= in Python"
            )
        layer = own_layer.load(_without_class(layer_file), config.pos)
    shared = _fields_of(VariantConfig, config)
    causal = config.objective == "causal"
    return VariantConfig(g.vocab_size, causal=causal, own_layer=layer, **shared)


def _fields_of(cls: type, config: TrainConfig) -> dict[str, Any]:
    """The run's settings that this dataclass has too."""
    return {f.name: getattr(config, f.name) for f in fields(cls) if hasattr(config, f.name)}


def _without_class(layer: str | Path) -> str:
    """my_layers.py, from that or from my_layers.py:GRU."""
    return re.sub(r"(?<=\.py):\w+$", "", str(layer))


def _is_same_layer_file(folder: Path, layer: str | Path) -> bool:
    saved = _json_object(folder / "config.json").get("layer_digest")
    return saved == own_layer.digest(_without_class(layer))


def _mention_changed_layer(folder: Path, layer: str | Path) -> None:
    """Not an error, since the change may be to another class in the file."""
    if not _is_same_layer_file(folder, layer):
        notice(
            f"warning: {_without_class(layer)} is not the text that {folder} began with; "
            "its layer must still compute the same"
        )


def read_config(folder: str | Path) -> TrainConfig:
    path = folder_of(folder) / "config.json"
    if not path.exists():
        raise InputError(f"{folder} is not a run folder: {path} is missing")
    with _reading(path):
        saved = json.loads(path.read_bytes())
        if "model_type" in saved:  # as `cfglab export` writes
            raise InputError(
                f"{folder} holds a transformers model, not a run; name a folder that train.py wrote"
            )
        _check_format(path, saved)
        return from_saved(saved["config"])


def read_origin(folder: str | Path) -> dict[str, Any]:
    """Where a run's first weights came from. It is empty unless they came by --init_from."""
    return _json_object(folder_of(folder) / "config.json").get("origin", {})


def read_grammar(folder: str | Path) -> Grammar:
    path = folder_of(folder) / "grammar.json"
    with _reading(path):
        saved = json.loads(path.read_bytes())
        rules = tuple(Rule(lhs, tuple(rhs), prob) for lhs, rhs, prob in saved["rules"])
        terminals = tuple(saved["terminals"])
        nonterminals = tuple(saved["nonterminals"])
        return Grammar(saved["name"], terminals, nonterminals, rules, saved["cut"])


def read_log(folder: str | Path) -> list[dict[str, Any]]:
    path = folder_of(folder) / "log.jsonl"
    if not path.exists():
        return []
    with _reading(path):
        return [json.loads(line) for line in path.read_bytes().splitlines()]


def snapshots(folder: str | Path) -> list[int]:
    """The steps at which training kept the model."""
    matches = (re.fullmatch(r"step(\d+)\.pt", path.name) for path in folder_of(folder).iterdir())
    return sorted(int(match[1]) for match in matches if match)


def is_started(folder: Path) -> bool:
    """Whether the folder holds training that a new run would destroy."""
    return (folder / "last.pt").exists() or (folder / "best.pt").exists()


def is_finished(folder: str | Path) -> bool:
    """Whether training has reached its last step."""
    folder = folder_of(folder)
    return (folder / "train.json").exists() or _steps_logged(folder) >= read_config(folder).steps


def require_causal(folder: str | Path, purpose: str) -> None:
    if read_config(folder).objective == "masked":
        raise InputError(f"{purpose} needs a causal model, and {folder} holds a masked LM")


def _steps_logged(folder: Path) -> int:
    return max((line["step"] for line in read_log(folder)), default=0)


def _checkpoints(folder: Path) -> list[str]:
    names = ["best", "last", *(f"step{step}" for step in snapshots(folder))]
    return [name for name in names if (folder / f"{name}.pt").exists()]


def _other_checkpoints(folder: Path, checkpoint: str) -> str:
    """The way on from a checkpoint that cannot be used."""
    others = [name for name in _checkpoints(folder) if name != checkpoint]
    if not others:
        return "the run has no other checkpoint, so it needs training"
    return f"an analysis can use another, with --checkpoint {' or '.join(others)}"


# Results, and the record of what they came from

_MISSING = "it is missing"  # the one reason for which the results page keeps a section's old text
NO_RECORD = "it has no record of what it came from"
# Flags that say where a result is computed, kept or shown. All the others are its settings.
_NOT_SETTINGS = ("run", "runs", "checkpoint", "out", "figure", "device", "json", "layer_file")


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    """The flags of every script that reads a run. A script's own config inherits them."""

    checkpoint: str = flag("best", "the model: best, last, or a snapshot such as step100")
    layer_file: str | None = flag(None, "the .py file that defines the run's own --layer")
    out: str | None = flag(None, "a folder for the result (default: the run's)")
    device: str = flag("auto", "cpu, cuda, cuda:N or mps")
    json: bool = flag(False, "print the result as JSON")


@dataclass(frozen=True)
class Analysis:
    """An analysis at work on a run."""

    name: str  # its result is NAME.json
    run: Run
    out: Path  # the folder for the result and its files
    record: dict[str, Any]  # what the result comes from
    run_created: int  # when the run began, which tells it from a later one in the same folder


def open_analysis(
    name: str, folder: str | Path, flags: Mapping[str, Any], device: torch.device | str = "cpu"
) -> Analysis:
    """Load a run for a script, which passes all its flags.

    "checkpoint", "layer_file" and "out" are optional. Without "out", results go in the run's
    folder; those of any checkpoint but the best go in a folder of that name inside it. The
    reference run's go in runs/reference.
    """
    folder = folder_of(folder)
    checkpoint = flags.get("checkpoint", "best")
    read_config(folder)  # refuses a folder that is not a run
    finished = is_finished(folder)
    run_created = _time_created(folder)
    if checkpoint not in _checkpoints(folder):
        way_on = _other_checkpoints(folder, checkpoint)
        raise InputError(f"{folder} has no checkpoint {checkpoint}; {way_on}")
    out = _result_folder(folder, flags)
    _keep_out_of_reference(out)
    if _is_run(out) and not out.samefile(folder):
        raise InputError(f"{out} holds another run; choose a different --out")

    run = load(folder, device, checkpoint, layer_file=flags.get("layer_file"))
    if not finished:
        notice(
            f"{folder} is unfinished: {checkpoint}.pt is from step {run.step:,} "
            f"of {run.config.steps:,}"
        )
    record = {
        "analysis": name,
        "checkpoint": checkpoint,
        "step": run.step,
        "identity": run.identity,
        "finished": finished,
        "grammar": run.grammar.digest,
        "settings": _settings(flags),
    }
    return Analysis(name, run, out, record, run_created)


def each_run(folders: Sequence[str], flags: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """For a script that takes several runs: each folder once, with its flags for open_analysis.

    Several runs cannot share "out", so each gets a folder of its own name in there.
    """
    distinct = {folder_of(folder).resolve(): folder for folder in folders}
    if len(distinct) == 1 or not flags.get("out"):
        return {folder: dict(flags) for folder in distinct.values()}
    if len({path.name for path in distinct}) < len(distinct):
        raise InputError("two of these runs have one name, so they cannot share --out; rename one")
    out = Path(flags["out"])
    return {folder: {**flags, "out": out / path.name} for path, folder in distinct.items()}


@contextmanager
def saving(analysis: Analysis, result: dict[str, Any]) -> Iterator[Path]:
    """Save a result, with whatever files the block writes into the folder that it is given.

    They replace the earlier result and all of its files. `result` gains the key "record".
    If it cannot be saved, an InputError says why.
    """
    path = analysis.out / f"{analysis.name}.json"
    result["record"] = analysis.record | {"files": []}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            files = {file.name: file.read_bytes() for file in sorted(Path(scratch).iterdir())}
        if _was_replaced(analysis):
            raise InputError(
                f"{analysis.run.folder} was replaced during the analysis, so the result is not "
                "saved; run it again"
            )
        result["record"]["files"] = list(files)
        analysis.out.mkdir(parents=True, exist_ok=True)
        old_files = _files_of_result(path)
        # The JSON goes first. If the rest fails, out_of_date() finds a file missing.
        write_json(path, result)
        for old in old_files:
            old.unlink()
        for name, content in files.items():
            write_bytes(analysis.out / name, content)
    except (OSError, WriteError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{path} is not saved ({cause}); choose a folder with --out") from None
    if analysis.out != analysis.run.folder:
        notice(f"saved {path}")


def out_of_date(
    folder: str | Path,
    name: str,
    flags: Mapping[str, Any] | None = None,
    *,
    g: Grammar | None = None,
) -> str | None:
    """Why a run's NAME.json is not what the analysis would give today, or None if it is.

    `flags` are as for open_analysis, and only those given are compared. `g` is the grammar that
    the result should be about; by default, the run's own. A result without a record gives
    NO_RECORD, unless its step shows it to be out of date.
    """
    folder = folder_of(folder)
    flags = flags or {}
    checkpoint = flags.get("checkpoint", "best")
    path = _result_folder(folder, flags) / f"{name}.json"
    if not path.exists():
        return _MISSING
    result = _json_object(path)
    if not result:
        return "it is damaged"
    if g is not None and g.digest != read_grammar(folder).digest:
        return "the run was trained on other rules"
    best_step = _json_object(folder / "train.json").get("step")
    if checkpoint == "best" and best_step and result.get("step", best_step) != best_step:
        return f"it is from step {result['step']:,}, and the best model from step {best_step:,}"
    record = _record(path)
    if not record:
        return NO_RECORD

    if record["grammar"] != read_grammar(folder).digest:
        return "it is about other rules"
    if record["checkpoint"] != checkpoint:
        return f"it is from {record['checkpoint']}.pt, not {checkpoint}.pt"
    if _has_changed(folder / f"{checkpoint}.pt", record["identity"]):
        return f"{checkpoint}.pt has changed"
    if not record["finished"] and is_finished(folder):
        return "it is from before the run had finished"
    for key, wanted in _settings(flags).items():
        used = record["settings"].get(key)
        if used is None and wanted is False:  # the result is older than this switch
            continue
        if used != wanted:
            return f"it was made with --{key} {_shown(used)}, not {_shown(wanted)}"
    if not is_started(folder):  # only the results were kept, so no figure can be drawn again
        return None
    for file in record["files"]:
        if not (path.parent / file).exists():
            return f"its {file} is missing"
    return None


def _settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that decide a result, as JSON would give them back."""
    settings = {key: value for key, value in flags.items() if key not in _NOT_SETTINGS}
    return json.loads(json.dumps(settings))


def _shown(setting: Any) -> str:
    if setting is None or setting == []:
        return "unset"
    return " ".join(map(str, setting)) if isinstance(setting, list) else str(setting)


def _result_folder(folder: Path, flags: Mapping[str, Any]) -> Path:
    if flags.get("out"):
        return Path(flags["out"])
    if folder.resolve() == _REFERENCE:
        folder = Path("runs/reference")
    checkpoint = flags.get("checkpoint", "best")
    return folder if checkpoint == "best" else folder / checkpoint


def _keep_out_of_reference(out: Path) -> None:
    if out.resolve().is_relative_to(_REFERENCE):
        raise InputError("reference comes with cfglab, and is never changed; choose another --out")


def _time_created(folder: Path) -> int:
    return (folder / "grammar.json").stat().st_mtime_ns  # only create() writes this file


def _was_replaced(analysis: Analysis) -> bool:
    """Whether the folder holds another run than it did. More training is not a replacement."""
    run = analysis.run
    if not (run.folder / "grammar.json").exists():
        return True
    if _time_created(run.folder) != analysis.run_created:
        return True
    checkpoint = run.folder / f"{run.checkpoint}.pt"
    return analysis.record["finished"] and _has_changed(checkpoint, run.identity)


def _files_of_result(path: Path) -> list[Path]:
    """The files that belong to the result at this path, apart from its JSON."""
    names = _record(path).get("files", [])
    if _is_run(path.parent):
        names = [*names, *_UNRECORDED_FILES.get(path.stem, ())]
    return [file for file in path.parent.iterdir() if file.name in names]


def _record(path: Path) -> dict[str, Any]:
    """A result's record. It is empty for any other file, such as a copy under another name."""
    record = _json_object(path).get("record")
    if isinstance(record, dict) and record.get("analysis") == path.stem:
        return record
    return {}


# Beginning a run, and continuing it

_TRAINING_FILES = ("last.pt", "best.pt", "log.jsonl", "grammar.json", "config.json")
# A result may lack a record, and then it owns these files. A new analysis needs no entry.
_UNRECORDED_FILES = {
    "train": ["curve.png"],
    "evaluate": ["samples.txt", "diversity.png", "marginals.png", "embeddings.png"],
    "robust": ["robust.png"],
    "probe": [
        f"probe_{name}.png" for name in ("ancestors", "ends", "boundaries", "layers", "snapshots")
    ],
    "attention_stats": [
        "attention_example.png",
        "attention_result6.png",
        *(f"attention_result{n}{by}.png" for n in "789" for by in ("", "_by_layer", "_by_head")),
    ],
}


def default_folder(config: TrainConfig, data: Grammar) -> Path:
    model = "masked" if config.objective == "masked" else config.pos
    lengths = "-lengths{}to{}".format(*config.lengths) if config.lengths else ""
    return Path(f"runs/{data.name}{lengths}-{model}-{config.preset}-seed{config.seed}")


def folder_after(source: str, out: str | None = None) -> Path:
    """The folder of a run that starts from another's weights. It is never that run's own."""
    source_folder = folder_of(source).resolve()
    folder = Path(out or f"runs/{source_folder.name}-continued")
    if folder.resolve() == source_folder:
        raise InputError(f"{folder} is the run that --init_from names; choose another --out")
    return folder


def config_for(folder: Path, flags: dict[str, Any]) -> TrainConfig:
    """The config that these flags mean in this folder, where a started run keeps its revision."""
    saved = None
    if is_started(folder) and not flags.get("overwrite"):
        saved = read_config(folder)
        flags = flags | {"revision": saved.revision}
    if not flags.get("init_from"):
        return train_config(flags)

    source = Path(flags["init_from"]).as_posix()
    flags = flags | {"init_from": source}
    if saved is not None and saved.init_from == source:
        return train_config(flags, saved)  # which has all that it took, so the source may be gone
    return train_config(flags, read_config(source))


def begin(folder: Path, config: TrainConfig, g: Grammar, *, held_out: int) -> TrainConfig:
    """Create a run, or check that the folder holds this very one. Returns the config to train by.

    `held_out` is the default number of held-out strings for a new run. The config must be the
    user's own, and not one read from a folder, since the file of its layer may be run.
    """
    if config.overwrite or not is_started(folder):
        config = replace(config, held_out=config.held_out or held_out)
        if config.init_from:
            _create_from(config.init_from, folder, config, g)
        else:
            create(folder, config, g)
        return config

    saved = read_config(folder)
    changes = differences(saved, config)
    if not _same_rules(read_grammar(folder), g):
        changes.append(f"--data {saved.data} (whose rules were not those of {config.data})")
    if saved.layer and config.layer and not changes:
        if saved.layer == config.layer:
            _mention_changed_layer(folder, config.layer)
        elif not _is_same_layer_file(folder, config.layer):  # so it has not just been moved
            changes.append(f"--layer {saved.layer} (not {config.layer})")
    if changes:
        raise InputError(
            f"{folder} holds a run with {', '.join(changes)}; "
            "choose another --out, or add --overwrite to start afresh"
        )
    return replace(config, held_out=saved.held_out)


def _create_from(name: str, folder: Path, config: TrainConfig, g: Grammar) -> None:
    """Begin a run whose last checkpoint, at step 0, holds the best weights of another."""
    source = load(name, layer_file=config.layer)
    if source.grammar.terminals != g.terminals:
        odd_one = min(set(source.grammar.terminals) ^ set(g.terminals))
        raise InputError(
            f"--init_from needs the same terminals, but only one of {g.name} and {name}'s "
            f"{source.grammar.name} has {odd_one!r}; choose another --data"
        )
    model = new_model(config, g, layer_file=config.layer)
    try:
        model.load_state_dict(source.model.state_dict())
    except RuntimeError:
        raise InputError(
            f"{name}'s weights are made for --context {source.config.context}; leave that flag out"
        ) from None

    origin = {
        "folder": name,
        "step": source.step,
        "identity": source.identity,
        "grammar": source.grammar.digest,
        # With the same seed, starting at batch 0 would show the model its old strings again.
        "first_batch": read_origin(name).get("first_batch", 0) + source.config.steps,
    }
    create(folder, config, g, origin=origin)
    save(folder / "last.pt", model, {"step": 0, "tokens": 0, "optimizers": []})


def _same_rules(a: Grammar, b: Grammar) -> bool:
    """Up to rounding, in which two machines' re-weightings may differ."""
    if a.symbols != b.symbols or len(a.rules) != len(b.rules):
        return False
    return all(
        (one.lhs, one.rhs) == (other.lhs, other.rhs)
        and math.isclose(one.prob, other.prob, rel_tol=1e-6)
        for one, other in zip(a.rules, b.rules, strict=True)
    )


def missed_snapshots(folder: Path, config: TrainConfig) -> list[int]:
    """The steps asked for that lie beyond the run's end, or that it passed without a snapshot."""
    reached = _steps_logged(folder)
    wanted = set(config.snapshots) - set(snapshots(folder))
    return sorted(step for step in wanted if not reached < step <= config.steps)


def resume(folder: Path, model: GPT) -> dict[str, Any] | None:
    """Load the last checkpoint, if there is one, and drop the log's lines that came after it."""
    checkpoint = None
    step = 0
    if (folder / "last.pt").exists():
        try:
            checkpoint = restore(folder / "last.pt", model)
        except _LayerError:
            raise
        except InputError as error:
            way_on = _other_checkpoints(folder, "last")
            raise InputError(f"{error}; --overwrite trains afresh, and {way_on}") from None
        step = checkpoint["step"]
    write_log(folder, [line for line in read_log(folder) if line["step"] <= step])
    origin = read_origin(folder)
    if origin and step == 0:
        notice(f"starting from the weights of {origin['folder']} at step {origin['step']:,}")
    elif is_started(folder):
        notice(f"resuming at step {step}")
    return checkpoint


def log_and_keep_best(folder: Path, model: GPT, line: dict[str, Any]) -> None:
    """Add a line to the log, and save the model if its held-out loss is the lowest so far."""
    best = folder / "best.pt"
    if not best.exists() or line["loss"] < read_checkpoint(best)["loss"]:
        save(best, model, line)
    write_log(folder, [*read_log(folder), line])


def create(
    folder: Path, config: TrainConfig, g: Grammar, *, origin: dict[str, Any] | None = None
) -> None:
    """Begin a run in the folder, deleting the files of any earlier run and no others."""
    _keep_out_of_reference(folder)
    earlier = _files_of_run(folder)
    if earlier and not _is_run(folder):
        raise InputError(
            f"{earlier[-1]} is not part of a run, and is in the way; use another --out"
        )
    for path in earlier:
        path.unlink()
        if path.parent != folder:
            with suppress(OSError):  # a checkpoint's folder of results goes once it is empty
                path.parent.rmdir()
    described = {"cfglab_format": FORMAT, "config": asdict(config), "origin": origin or {}}
    if config.layer:
        described["layer_digest"] = own_layer.digest(_without_class(config.layer))
    write_json(folder / "config.json", described)
    write_json(folder / "grammar.json", asdict(g))


def _files_of_run(folder: Path) -> list[Path]:
    """All that the scripts wrote. Last is config.json, which marks the folder as a run."""
    paths: list[Path] = []
    for place in [folder, folder / "last", *folder.glob("step[0-9]*")]:
        paths += place.glob(".probe-*.pt")
        for result in place.glob("*.json"):
            if _record(result):
                paths += [*_files_of_result(result), result]
    for name, files in _UNRECORDED_FILES.items():
        paths += [folder / file for file in [*files, f"{name}.json"]]
    paths += [folder / f"step{step}.pt" for step in snapshots(folder)]
    paths += [folder / name for name in _TRAINING_FILES]
    return [path for path in dict.fromkeys(paths) if path.exists()]


def _is_run(folder: Path) -> bool:
    return "cfglab_format" in _json_object(folder / "config.json")


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Keep a second trainer out. The system holds the lock, so it ends with the process."""
    _keep_out_of_reference(folder_of(folder))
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


# Checkpoints


def save(path: Path, model: GPT, state: dict[str, Any]) -> None:
    """Write a checkpoint: the weights, and `state`, which holds at least the step."""
    shape = asdict(model.config)
    shape.pop("own_layer", None)  # a checkpoint holds no code
    write_checkpoint(path, state | {"model_config": shape, "model": model.state_dict()})


def restore(path: Path, model: GPT) -> dict[str, Any]:
    """Put a checkpoint's weights into the model. Return the rest of it, and its "identity"."""
    with _reading(path), open(path, "rb") as file:  # opened once, since training may replace it
        saved = _read_open_checkpoint(path, file)
        layer = getattr(model.config, "own_layer", None)
        if any(getattr(model.config, k, v) != v for k, v in saved["model_config"].items()):
            raise InputError(f"{path} holds another model than the run's config.json describes")
        try:
            model.load_state_dict(saved.pop("model"))
        except RuntimeError:
            if layer is None:
                raise
            raise _LayerError(
                f"{layer.__name__} has other weights than those in {path}; "
                "name the file as it was when the run was trained"
            ) from None
        return saved | {"identity": _identity(file)}


class _LayerError(InputError):
    """The checkpoint is sound, but the user's layer does not fit it."""


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save({"cfglab_format": FORMAT} | state, file)


def read_checkpoint(path: Path) -> dict[str, Any]:
    with _reading(path), open(path, "rb") as file:
        return _read_open_checkpoint(path, file)


def _read_open_checkpoint(path: Path, file: IO[bytes]) -> dict[str, Any]:
    # A checkpoint is a zip file, with a checksum for each tensor. torch.load does not check them.
    if zipfile.ZipFile(file).testzip() is not None:
        raise zipfile.BadZipFile
    file.seek(0)
    saved = torch.load(file, map_location="cpu", weights_only=True)
    _check_format(path, saved)
    return saved


def _identity(checkpoint: Path | IO[bytes]) -> str:
    """A hash of a checkpoint's checksums. They are in its index, so its size does not matter."""
    with zipfile.ZipFile(checkpoint) as archive:
        checksums = [member.CRC for member in archive.infolist()]
    return hashlib.sha256(repr(checksums).encode()).hexdigest()[:12]


def _has_changed(checkpoint: Path, identity: str) -> bool:
    """A checkpoint that is deleted or damaged has not become another model."""
    try:
        return _identity(checkpoint) != identity
    except (FileNotFoundError, zipfile.BadZipFile):
        return False


# Reading and writing files


def read_json(path: Path) -> Any:
    with _reading(path):
        return json.loads(path.read_bytes())


def write_log(folder: Path, log: list[dict[str, Any]]) -> None:
    write_text(folder / "log.jsonl", "".join(json.dumps(line) + "\n" for line in log))


def _json_object(path: Path) -> dict[str, Any]:
    """The object in a JSON file. It is empty if the file is missing, or holds anything else."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A bad file can make torch.load raise almost anything; all of it becomes one line."""
    try:
        yield
    except (InputError, FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception:
        raise InputError(f"{path} is damaged, or was not written by cfglab") from None


def _check_format(path: Path, saved: dict[str, Any]) -> None:
    if saved["cfglab_format"] > FORMAT:
        raise InputError(f"{path} has format {saved['cfglab_format']}; update cfglab to read it")
