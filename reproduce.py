"""Reproduce both papers: train what is needed, run every analysis, and write OUT/report.md.

It is a list of the commands that you could type yourself. A command whose result is there is
skipped, so the same call again continues, and the report covers whatever has been run.

    python reproduce.py --preset smoke                 minutes; proves the wiring, and no more
    python reproduce.py --preset laptop                a few hours on two cores
    python reproduce.py --preset laptop --only 10 H
    python reproduce.py --preset paper --print         the commands, for a cluster's scheduler
"""

import itertools
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch

import grammar
import report
import robust
import runs
from config import (
    InputError,
    TrainConfig,
    flag,
    notice,
    progress,
    read_flags,
    run_script,
    train_config,
)
from model import ATTENTION, GPT


@dataclass(frozen=True)
class ReproduceConfig:
    preset: Literal["smoke", "laptop", "paper"] = flag("laptop", "the scale")
    out: str = flag("runs/reproduction", "the folder for the report, its figures and its runs")
    only: tuple[str, ...] = flag((), "the results to run: 1 to 13, G, H or lstm (default: all)")
    print: bool = flag(False, "print the commands that are left, a line for each run, and stop")
    jobs: int | None = flag(None, "runs side by side (default: one a core; one on a GPU)", 1)
    gpus: int = flag(4, "torchrun's processes, under --preset paper", 1)
    treebank: str | None = flag(None, "your treebank's folder, for Appendix G.1's sweep of sizes")


@dataclass(frozen=True)
class Scale:
    """The flags of train.py for each experiment, and of the scripts that follow it."""

    compared: str  # Figure 4 and Appendix H
    grammars: tuple[str, ...]  # Figure 4's, from easy to hard
    seeds: int
    matched: dict[str, str]  # each kind's size in Figure 4
    six: tuple[tuple[str, int, int], ...]  # Appendix H's kinds, heads and widths
    inside: tuple[str, ...]  # the probed models; the verdicts are on the first
    masked: tuple[str, ...]
    implicit: str
    robust: dict[str, tuple[float, ...]]  # the values of gamma for each; likewise
    families: tuple[str, ...]
    finite: tuple[str, ...] = ()
    sizes: tuple[str, ...] = ()  # Figures 30 and 31
    after: dict[str, str] = field(default_factory=dict)


_SMALL = "--preset gpt2_demo --samples 500"
_UNI = f"{_SMALL} --pos uni --dim 72"  # the kind that learns soonest at this size
LAPTOP = Scale(
    compared=f"{_SMALL} --steps 1200",
    grammars=("demo", "demo3f"),
    seeds=2,
    matched={"abs": "", "rel": "--dim 60", "rot": "", "pos": "--dim 72", "uni": "--dim 72"},
    six=(
        ("abs", 4, 64),
        ("uni", 8, 72),
        ("uni", 8, 88),
        ("abs", 4, 80),
        ("abs", 8, 80),
        ("abs", 8, 88),
    ),
    inside=("--preset gpt2_laptop",),
    masked=(
        f"{_SMALL} --objective masked --data cfg3b --context 384 --batch_size 4 --layers 4 --lr 0.005",
    ),
    implicit=_UNI,
    robust={_UNI: (0.1, 0.5, 1), "--preset laptop --steps 2500 --samples 100": (0.5,)},
    families=tuple(
        f"{_UNI} --data {g} --context 288 --batch_size 3" for g in ("cfg8a", "cfg9b", "cfg0a")
    ),
    after={"evaluate": "--samples 1000", "robust": "--samples 500"},
)

_CFG3 = tuple(f"cfg3{x}" for x in ("b", "i", "h", "g", "e1", "e2", "f"))
_FAMILIES = [f"cfg{family}{x}" for family in "890" for x in "abcde"]
PAPER = Scale(
    compared="",
    grammars=_CFG3,
    seeds=1,
    matched=dict.fromkeys(ATTENTION, ""),
    six=(
        ("abs", 12, 768),
        ("uni", 8, 840),
        ("uni", 8, 1024),
        ("abs", 12, 936),
        ("abs", 8, 936),
        ("abs", 8, 1024),
    ),
    inside=(
        *(f"--data {g} --pos {pos}" for g in _CFG3 for pos in ("rot", "rel", "abs", "pos", "uni")),
        *(f"--data {g} --pos rot" for g in _FAMILIES if g.startswith("cfg9")),
    ),
    masked=tuple(f"--data {g} --objective masked" for g in _CFG3),
    implicit="--data cfg3i --pos rel",
    robust={"--data cfg3b --pos rel": tuple(n / 10 for n in range(1, 11))},
    families=tuple(f"--data {g} --pos {pos}" for g in _FAMILIES for pos in ATTENTION),
    finite=tuple(f"--data cfg3f --pos {pos} --train_tokens 100000000" for pos in ATTENTION),
    sizes=tuple(
        f"--layers {layers} --heads {heads} --dim {heads * each}"
        for layers, heads, each in [
            (2, 4, 16),
            (4, 4, 16),
            (6, 4, 32),
            (6, 8, 32),
            (8, 8, 64),
            (12, 12, 64),
        ]
    ),
    after={"evaluate": "--samples 20000", "probe": "--preset paper", "dyck": "--seeds 100"},
)

_TINY = "--preset gpt2_demo --layers 1 --dim 32 --steps 20 --held_out 4 --samples 4"
SMOKE = replace(
    LAPTOP,
    compared=_TINY,
    grammars=("demo",),
    seeds=1,
    matched=dict.fromkeys(ATTENTION, ""),
    six=(("abs", 4, 32), ("uni", 8, 32)),
    inside=(f"{_TINY} --block modern --canon --steps 150",),
    masked=(f"{_TINY} --objective masked",),
    implicit=_TINY,
    robust={_TINY: (0.5,)},
    families=(f"{_TINY} --data cfg8a",),
    after={
        "evaluate": "--samples 50",
        "probe": "--steps 5 --samples 10",
        "attention_stats": "--samples 10",
        "robust": "--samples 10 --learner_samples 2",
        "dyck": "--sentences 400 --steps 10 --seeds 2 --hidden 4 10",
    },
)
SCALES = {"smoke": SMOKE, "laptop": LAPTOP, "paper": PAPER}


class Job(NamedTuple):
    group: str  # the experiment that it belongs to, by which the report finds it
    flags: str  # of train.py
    scripts: tuple[str, ...]  # that follow


def jobs(s: Scale, treebank: str | None = None) -> list[Job]:
    """Every model of the first paper, the slowest first."""
    scored, inside = ("evaluate",), ("evaluate", "probe", "attention_stats")
    found = [Job("inside", flags, inside) for flags in s.inside]
    found += [Job("masked", flags, ("probe",)) for flags in s.masked]
    for flags, gammas in s.robust.items():
        noise = [f"--perturb {kind} --gamma {x:g}" for kind in robust.RATES for x in gammas]
        found += [Job("robust", f"{flags} {more}", ("robust",)) for more in ["", *noise]]
    bags = itertools.product((90, 300), ("", " --overlapping"), ("", " --nonuniform"))
    for more in ["", *("--implicit {}{}{}".format(*choice) for choice in bags)]:
        found.append(Job("implicit", f"{s.implicit} {more}", scored))
    for g, (pos, size), seed in itertools.product(s.grammars, s.matched.items(), range(s.seeds)):
        found.append(
            Job("kinds", f"{s.compared} --data {g} --pos {pos} {size} --seed {seed}", scored)
        )
    for pos, heads, dim in s.six:
        flags = f"{s.compared} --data {s.grammars[-1]} --pos {pos} --heads {heads} --dim {dim}"
        found.append(Job("six", flags, scored))
    found += [Job("finite", flags, scored) for flags in s.finite]
    found += [Job("families", flags, scored) for flags in s.families]
    for data, size in itertools.product(["cfg3f", *filter(None, [treebank])], s.sizes):
        found.append(Job("sizes", f"--data {shlex.quote(data)} {size}", scored))
    return found


def _config(job: Job) -> TrainConfig:
    return train_config(read_flags(TrainConfig, None, shlex.split(job.flags)))


def _name(job: Job) -> str:
    """A folder's name tells its run from every other, so experiments that share a run find it."""
    c = _config(job)
    parts = [Path(c.data).stem, "masked" if c.objective == "masked" else c.pos]
    parts += [f"{c.layers}x{c.heads}x{c.dim}", f"{c.steps}steps"]
    parts += [f"{c.perturb}{c.gamma:g}"] * (c.perturb != "none")
    parts += [f"implicit{c.implicit}"] * bool(c.implicit) + ["finite"] * bool(c.train_tokens)
    parts += ["overlapping"] * c.overlapping + ["nonuniform"] * c.nonuniform
    return "-".join([*parts, f"seed{c.seed}"])


def commands(todo: list[Job], s: Scale, root: Path, lstm: bool) -> dict[Path, list[list[str]]]:
    """For each folder, the scripts and flags whose results are not in it yet, in their order."""
    chains: dict[Path, dict[str, list[str]]] = {}
    for job in todo:
        chain = chains.setdefault(folder := root / _name(job), {})
        chain.setdefault("train.json", ["train", *shlex.split(job.flags), "--out", str(folder)])
        for script in job.scripts:
            chain[f"{script}.json"] = [script, str(folder), *s.after.get(script, "").split()]
    if lstm:
        flags = ["--out", str(root / "dyck"), *s.after.get("dyck", "").split()]
        chains[root / "dyck"] = {"dyck_transformer.json": ["dyck", "--experiment", "all", *flags]}
    left = {
        folder: [words for result, words in chain.items() if not (folder / result).exists()]
        for folder, chain in chains.items()
    }
    return {folder: chain for folder, chain in left.items() if chain}


def _cost(todo: list[Job]) -> str:
    tokens = operations = 0.0
    for c in map(_config, distinct := {_name(job): job for job in todo}.values()):
        with torch.device("meta"):
            size = GPT(runs.model_config(c, grammar.load("demo"))).size
        tokens += (n := c.steps * c.batch_size * c.context)
        operations += 6 * size * n
    return (
        f"{len(distinct)} models to train, on about {tokens / 1e6:,.0f} million tokens: "
        f"{operations:.1e} operations, or {operations / 3e14 / 3600:,.0f} hours of one GPU at 300 TFLOP/s"
    )


def _run_all(chains: dict[Path, list[list[str]]], at_once: int) -> None:
    """Run the folders' commands side by side. A failure does not hold up the other folders."""
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // at_once, 1))}
    failed: list[str] = []

    def run(folder: Path) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(log := folder.with_name(f"{folder.name}.log"), "ab") as file:
            for words in chains[folder]:
                bar.set_postfix_str(f"see {log.name}")
                done = subprocess.run(words, stdout=file, stderr=file, env=os.environ | threads)
                if done.returncode:
                    return failed.append(str(log))
                bar.update()

    pool = ThreadPoolExecutor(at_once)
    with progress(total=sum(map(len, chains.values())), unit="command", delay=0) as bar:
        try:
            for finished in as_completed([pool.submit(run, folder) for folder in chains]):
                finished.result()
        finally:
            pool.shutdown(cancel_futures=True)
    if failed:
        raise InputError(f"{len(failed)} of the runs failed; the first one's log is {failed[0]}")


def main() -> None:
    config = ReproduceConfig(**read_flags(ReproduceConfig, __doc__))
    if unknown := [name for name in config.only if name not in report.SECTIONS]:
        raise InputError(
            f"there is no result {unknown[0]}; choose from {', '.join(report.SECTIONS)}"
        )
    if "WORLD_SIZE" in os.environ:
        raise InputError("start reproduce.py with python; it calls torchrun itself")
    if config.treebank:
        grammar.load(config.treebank)
    scale, out, paper = SCALES[config.preset], Path(config.out), config.preset == "paper"
    groups = {g for name in config.only or report.SECTIONS for g in report.SECTIONS[name].groups}
    every, root = jobs(scale, config.treebank), out / "runs" / config.preset
    todo = [job for job in every if job.group in groups]
    notice(_cost([job for job in todo if not (root / _name(job) / "train.json").exists()]))

    def launched(script: str, *flags: str) -> list[str]:
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            f"--nproc_per_node={config.gpus}",
        ]
        path = str(Path(__file__).with_name(f"{script}.py"))
        path = os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path
        return [sys.executable, *torchrun * (paper and script == "train"), path, *flags]

    chains = {
        folder: [launched(*words) for words in chain]
        for folder, chain in commands(todo, scale, root, "lstm" in groups).items()
    }
    if config.print:
        for chain in chains.values():
            line = " && ".join(shlex.join(["python", *words[1:]]) for words in chain)
            print(line.replace("python -m torch.distributed.run", "torchrun"))
        return
    if paper and chains.keys() - {root / "dyck"} and torch.cuda.device_count() < config.gpus:
        raise InputError(f"this needs {config.gpus} GPUs; change --gpus, or add --print")
    sweeps = {folder: chains.pop(folder) for folder in chains.keys() & {root / "dyck"}}
    try:
        _run_all(
            chains, config.jobs or (1 if torch.cuda.is_available() else torch.get_num_threads())
        )
        _run_all(sweeps, 1)  # dyck.py fills the cores itself
    finally:
        folders = {"lstm": [root / "dyck"]}
        for job in every:
            folders.setdefault(job.group, []).append(root / _name(job))
        print(report.write(out, config.preset, folders))


if __name__ == "__main__":
    run_script(main)
