"""Record what release 0.1.0 does, for test_release.py to compare with.

The code that is recorded is that of the current directory. The pins are written beside this file.

    python tests/release/pins.py losses     renew losses.json, after a deliberate change of batches
    python PATH/TO/THIS/pins.py release     all the others; only from a checkout of commit 24034c3

    folders/        run folders that the release saved, without their figures
    folders.json    each one's logits, and the log and logits that it reaches when it is continued
    names.json      the public names, with their signatures
    flags.json      each script's flags, with their choices
    keys.json       the JSON keys that the scripts write or print
    losses.json     the first losses of each preset

losses_revision_1.json has those of the release itself, which `--revision 1` must still give.
"""

import ast
import importlib
import inspect
import io
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import torch

HERE = Path(__file__).resolve().parent
FOLDERS = HERE / "folders"

STOPPED_AT = 3
TINY = (
    "--data mini --layers 1 --heads 2 --dim 8 --context 32 --batch_size 4 --steps 7 --lr 0.02 "
    "--warmup 1 --eval_every 1 --held_out 4 --samples 4 --device cpu"
)
# The release makes 100,000 tokens of batches at once. With so many rows, a run needs two such lots.
MANY_ROWS = "--batch_size 640"
STOPPED = {
    "abs": f"{TINY} --pos abs {MANY_ROWS}",
    "rel": f"{TINY} --pos rel --layers 2",
    "rot": f"{TINY} --pos rot --dim 16 --targets exact",
    "pos": f"{TINY} --pos pos --windows aligned --canon",
    "uni": f"{TINY} --pos uni --seed 1",
    "modern_rot": f"--preset demo {TINY} --pos rot --dim 16 --invalid_penalty 3",
    "modern_rel": f"--preset demo {TINY} --pos rel {MANY_ROWS}",
    "masked": f"{TINY} --objective masked",
    "implicit": f"{TINY} --pos abs --implicit 12 --overlapping --nonuniform",
    "perturbed": f"{TINY} --pos abs --perturb nt_random --gamma 0.5",
    "finite": f"{TINY} --pos abs --train_tokens 2000",
}
FINISHED = (
    f"{TINY} --pos pos --dim 16 --block modern --canon --windows aligned --targets exact "
    "--batch_size 16 --lr 0.01 --steps 500 --eval_every 250 --snapshots 100"
)
ANALYSES = {
    "evaluate": "--samples 60 --temperature 0.5",
    "probe": "--steps 2 --samples 8",
    "attention_stats": "--samples 8",
    "robust": "--samples 8",
}
DYCK = "--sentences 60 --steps 2 --hidden 2 --seeds 1"
SCRIPTS = ("grammar", "parse", "train", "dyck", "reproduce", "bench", "ingredients", *ANALYSES)


def read(name):
    return json.loads((HERE / f"{name}.json").read_text())


def call(script, flags):
    """Run a script's main() in this process, without rendering figures. Returns what it printed."""
    with (
        patch("sys.argv", [script, *flags.split()]),
        patch("matplotlib.figure.Figure.savefig"),
        redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            importlib.import_module(script).main()
        except SystemExit as end:
            if end.code:
                raise
        finally:
            torch.set_flush_denormal(False)  # the scripts turn it on for the whole process
    return printed.getvalue()


def logits(folder, checkpoint):
    """A checkpoint's step, and its logits at a few places of a fixed row."""
    import runs

    run = runs.load(folder, checkpoint=checkpoint)
    row = [run.grammar.bos] + [(i * i + i // 3) % 3 for i in range(31)]
    with torch.no_grad():
        values = run.model(torch.tensor([row]))[0, [0, 9, 31]].flatten()
    return {"step": run.step, "logits": [round(value, 6) for value in values.tolist()]}


def log(folder):
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


def first_losses(preset, more_flags=""):
    """The training and held-out losses of three steps. The run goes in the current directory."""
    flags = f"--preset {preset} --steps 3 --eval_every 1 --held_out 2 --samples 1 --no-compile"
    if preset == "paper":
        flags += " --layers 2 --heads 2 --dim 32 --batch_size 4"
    if preset == "hard":
        flags += " --pos rel"
    if preset in ("hard", "reference"):  # which would choose their precision by the CPU
        flags += " --precision float32"
    call("train", f"{flags} {more_flags} --device cpu --out first-{preset}")
    return {key: [line[key] for line in log(f"first-{preset}")] for key in ("train_loss", "loss")}


def parameters(function):
    """Each parameter as [name, kind] or [name, kind, default]. An object stands as its class."""
    found = []
    for p in inspect.signature(function).parameters.values():
        found.append([p.name, p.kind.name.lower()])
        if p.default is not p.empty:
            plain = p.default is None or type(p.default) in (bool, int, float, str, tuple)
            found[-1].append(repr(p.default) if plain else type(p.default).__name__)
    return found


def flags_of(script):
    """Each flag in a script's help, with its choices if it has any."""
    found = {}
    for line in re.findall(r"^  (--.*?)(?:  |$)", call(script, "--help"), re.MULTILINE):
        choices = re.search(r"\{(.*?)\}", line)
        for flag in re.findall(r"--[\w-]+", line):
            found[flag] = choices[1].split(",") if choices else []
    return found


def key_paths(value, path=""):
    """The paths to all keys in a JSON value. A key that is a number is data, and stands as #."""
    found = set()
    if isinstance(value, dict):
        for key, inner in value.items():
            name = "#" if re.fullmatch(r"[\d.]+", key) else key
            found |= {f"{path}/{name}"} | key_paths(inner, f"{path}/{name}")
    elif isinstance(value, list):
        for inner in value:
            found |= key_paths(inner, f"{path}[]")
    return found


def outputs(script):
    """The JSON that a script prints and writes in the current directory, by a name for each."""
    if script == "train":
        call("train", f"{TINY} --pos abs --steps 1 --out new")
        return {"log.jsonl": log("new")} | _json_files("new")
    if script == "parse":
        Path("strings.txt").write_text("3 2 1 3 1 1 1 1\n" + _valid_string())
        printed = call("parse", "strings.txt --data mini --json --next_token --tree --distance")
        return {"printed": [json.loads(line) for line in printed.splitlines()]}
    if script == "bench":
        flags = "--only verdicts --data mini --samples 2 --repeats 1 --device cpu --json"
        return {"printed": json.loads(call("bench", flags))}
    if script == "dyck":
        one = json.loads(call("dyck", f"{DYCK} --json --out dyck"))
        every = json.loads(call("dyck", f"{DYCK} --json --out dyck --experiment all"))
        trials = [*_json_files("dyck/trials").values()]
        return {"printed": one, "printed for all": every, "trials": trials} | _json_files("dyck")
    found = {}
    for name in ("finished", "implicit") if script == "evaluate" else ("finished",):
        shutil.copytree(FOLDERS / name, name, ignore=shutil.ignore_patterns(f"{script}.json"))
        printed = call(script, f"{name} {ANALYSES[script]} --device cpu --json")
        found[f"printed for {name}"] = json.loads(printed)
        found[f"written for {name}"] = _json_files(name)[f"{script}.json"]
    return found


def _json_files(folder):
    return {path.name: json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))}


def _valid_string():
    import numpy as np

    import grammar

    g = grammar.load("mini")
    return g.decode(g.sample(1, np.random.default_rng(0))[0])


# What follows only records.


def _defined(body):
    """The public names that these statements define, each with its statement."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names = [node.name]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = [n.id for target in targets for n in ast.walk(target) if hasattr(n, "id")]
        else:
            names = []
        yield from ((name, node) for name in names if not name.startswith("_"))


def _describe(owner, name, node):
    value = getattr(owner, name, None)
    if isinstance(node, ast.ClassDef) and issubclass(value, Exception):
        return {"kind": "exception"}
    if isinstance(node, ast.FunctionDef | ast.ClassDef) and callable(value):
        return {"kind": "callable", "parameters": parameters(value)}
    if isinstance(value, dict):
        return {"kind": "dict", "keys": [key for key in value if isinstance(key, str)]}
    return {"kind": "value"}


def _names(root):
    found = {}
    for path in sorted(root.glob("[a-z]*.py")):
        module = importlib.import_module(path.stem)
        for name, node in _defined(ast.parse(path.read_text()).body):
            found[f"{path.stem}.{name}"] = _describe(module, name, node)
            for member, inner in _defined(node.body if isinstance(node, ast.ClassDef) else []):
                described = _describe(getattr(module, name), member, inner)
                found[f"{path.stem}.{name}.{member}"] = described
    return found


def _train_until_stopped(name):
    import optim

    def step_and_stop(optimizers, config, step, take_step=optim.step):
        take_step(optimizers, config, step)
        if step + 1 == STOPPED_AT:
            signal.raise_signal(signal.SIGTERM)

    with patch("optim.step", step_and_stop), suppress(SystemExit):
        call("train", f"{STOPPED[name]} --out {name}")


def _folders():
    shutil.rmtree(FOLDERS, ignore_errors=True)
    found = {}
    for name in STOPPED:
        _train_until_stopped(name)
        shutil.copytree(name, FOLDERS / name)
        found[name] = {checkpoint: logits(name, checkpoint) for checkpoint in ("best", "last")}
        call("train", f"{STOPPED[name]} --out {name}")
        found[name] |= {"log": log(name), "end": logits(name, "last")}
    call("train", f"{FINISHED} --out finished")
    for script, flags in ANALYSES.items():
        call(script, f"finished {flags} --device cpu")
    found["finished"] = {name: logits("finished", name) for name in ("best", "last", "step100")}
    call("dyck", f"{DYCK} --steps 20 --out dyck")
    for name in ("finished", "dyck"):
        shutil.copytree(name, FOLDERS / name)
    return found


def _keys():
    found = {}
    for script in ("train", "parse", "bench", "dyck", *ANALYSES):
        os.chdir(tempfile.mkdtemp(dir="."))
        found[script] = sorted(key_paths(outputs(script)))
    return found


def _write(name, pins):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in pins.items()]
    (HERE / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    root = Path.cwd()
    sys.path.insert(0, str(root))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if sys.argv[1:] == ["losses"]:
            presets = importlib.import_module("config").PRESETS
            _write("losses", {preset: first_losses(preset) for preset in presets})
        elif sys.argv[1:] == ["release"]:
            _write("names", _names(root))
            _write("flags", {script: flags_of(script) for script in SCRIPTS})
            _write("folders", _folders())
            _write("keys", _keys())
        else:
            sys.exit(__doc__)
        os.chdir(root)


if __name__ == "__main__":
    main()
