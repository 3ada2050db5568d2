"""Reproduce both papers: train what is needed, run every analysis, and write OUT/report.md.

It runs the commands of experiments.py, which you could type yourself. One whose result is there
is skipped, so the same call again continues, and the report covers whatever has been run.

    python reproduce.py --preset smoke                 minutes; proves the wiring, and no more
    python reproduce.py --preset laptop                a few hours on two cores
    python reproduce.py --preset laptop --only 10 H
    python reproduce.py --preset paper --print         the commands, for a cluster's scheduler
"""

import os
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

import dyck
import experiments
import grammar
import report
import runs
from cli import InputError, flag, notice, progress, read_flags, run_script
from config import differences
from experiments import Job, Scale
from model import GPT

_Chains = dict[Path, list[list[str]]]  # for each folder its commands, which must run in order


@dataclass(frozen=True)
class ReproduceConfig:
    preset: Literal["smoke", "laptop", "paper"] = flag(
        "laptop", "the scale: minutes, hours on a CPU, or days on GPUs"
    )
    out: str = flag("results", "the folder for the report, its figures and its runs")
    only: tuple[str, ...] = flag((), "the results to run: 1 to 13, G, H or lstm (default: all)")
    print: bool = flag(False, "print the commands that are left, a line for each run, and stop")
    jobs: int | None = flag(None, "runs side by side (default: one a core; one on a GPU)", 1)
    gpus: int = flag(4, "torchrun's processes, under --preset paper", 1)
    treebank: str | None = flag(None, "your treebank's folder, for Appendix G.1's sweep of sizes")


def commands(jobs: list[Job], s: Scale, root: Path, lstm: bool) -> _Chains:
    """The scripts, with their flags, whose results are not there yet."""
    chains: dict[Path, dict[str, list[str]]] = {}
    for job in jobs:
        chain = chains.setdefault(folder := root / job.name, {})
        finished = (folder / "train.json").exists()
        if finished and (changes := differences(runs.read_config(folder), job.config)):
            raise InputError(f"{folder} holds a run with {', '.join(changes)}; delete it")
        chain.setdefault("train.json", ["train", *shlex.split(job.flags), "--out", str(folder)])
        for script, *own in map(str.split, job.scripts):
            flags = own or s.script_flags.get(script, "").split()
            chain[f"{script}.json"] = [script, str(folder), *flags]
    if lstm:
        one = ["dyck", "--out", str(root / "dyck"), *s.script_flags.get("dyck", "").split()]
        every = [*one, "--experiment", "all", *s.dyck_sweeps.split()]
        chains[root / "dyck"] = {"dyck.json": one, "dyck_transformer.json": every}  # its last file
    left = {
        folder: [words for result, words in chain.items() if not (folder / result).exists()]
        for folder, chain in chains.items()
    }
    return {folder: chain for folder, chain in left.items() if chain}


def _cost(jobs: list[Job], on_gpus: bool) -> str:
    configs, g = {job.name: job.config for job in jobs}.values(), grammar.load("demo")
    with torch.device("meta"):
        sizes = [GPT(runs.model_config(c, g)).parameter_count for c in configs]
    tokens = [c.steps * c.batch_size * c.context for c in configs]
    operations = sum(6 * size * n for size, n in zip(sizes, tokens, strict=True))
    text = f"GPTs left to train: {len(configs)}, on about {sum(tokens) / 1e6:,.0f} million tokens"
    if on_gpus:
        text += (
            f"; {operations / 3e14 / 3600:,.0f} hours of one GPU at 300 TFLOP/s, before analyses"
        )
    return text


def _brackets_cost(chain: list[list[str]]) -> str:
    configs = [dyck.DyckConfig(**read_flags(dyck.DyckConfig, None, words[2:])) for words in chain]
    trials = {t for c in configs for name in c.experiments for t in dyck.plan(name, c)}
    hours = sum(t.steps for t in trials) / 60 / 3600
    return (
        f"Bracket models: {len(trials):,}; {hours:,.0f} hours of one CPU core at 60 steps a second"
    )


def _launch(words: list[str], processes: int | None) -> list[str]:
    """A script's whole command, as a user would type it."""
    path = Path(__file__).with_name(f"{words[0]}.py")
    script = path.name if path.parent == Path.cwd() else str(path)
    if processes and words[0] == "train":
        return ["torchrun", "--standalone", f"--nproc_per_node={processes}", script, *words[1:]]
    return ["python", script, *words[1:]]


def _run_all(chains: _Chains, at_once: int) -> list[Path]:
    """Run so many folders' commands side by side. Returns the logs of those that failed."""
    programs = {
        "python": [sys.executable],
        "torchrun": [sys.executable, "-m", "torch.distributed.run"],
    }
    env = os.environ | {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // at_once, 1))}

    def run(folder: Path) -> Path | None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(log := folder.with_name(f"{folder.name}.log"), "ab") as file:
            for program, *words in chains[folder]:
                if stopped.is_set():
                    break
                bar.set_postfix_str(f"see {log}")
                if subprocess.call([*programs[program], *words], stdout=file, stderr=file, env=env):
                    return log
                bar.update()
        return None

    total, stopped = sum(map(len, chains.values())), threading.Event()
    bar = progress(total=total, unit="command", delay=0, disable=not total)
    with bar, ThreadPoolExecutor(at_once) as pool:
        try:
            return [log for log in pool.map(run, chains) if log]
        finally:
            stopped.set()  # after Ctrl-C, nothing more begins


def main() -> None:
    config = ReproduceConfig(**read_flags(ReproduceConfig, __doc__))
    sections, paper = report.SECTIONS, config.preset == "paper"
    if unknown := [name for name in config.only if name not in sections]:
        raise InputError(f"there is no result {unknown[0]}; choose from {', '.join(sections)}")
    if "LOCAL_RANK" in os.environ:
        raise InputError("start reproduce.py with python; it calls torchrun itself")
    if config.treebank and not paper:
        raise InputError("--treebank is for --preset paper, which has the sweep of sizes")
    if config.treebank:
        grammar.load(config.treebank)
    scale, out = experiments.SCALES[config.preset], Path(config.out)
    root = out / "runs" / config.preset
    groups = {group for name in config.only or sections for group in sections[name].groups}
    every = experiments.jobs(scale, config.treebank)
    jobs = [job for job in every if job.group in groups]
    if untrained := [job for job in jobs if not (root / job.name / "train.json").exists()]:
        notice(_cost(untrained, paper))
    chains = {
        folder: [_launch(words, config.gpus if paper else None) for words in chain]
        for folder, chain in commands(jobs, scale, root, "lstm" in groups).items()
    }
    if paper and root / "dyck" in chains:
        notice(_brackets_cost(chains[root / "dyck"]))
    if config.print:
        for chain in chains.values():
            print(" && ".join(map(shlex.join, chain)))
        return

    brackets = {root / "dyck": chains.pop(root / "dyck")} if root / "dyck" in chains else {}
    if paper and chains and torch.cuda.device_count() < config.gpus:
        raise InputError(f"this needs {config.gpus} GPUs; change --gpus, or add --print")
    cores = 1 if torch.cuda.is_available() else torch.get_num_threads()
    failed = _run_all(chains, config.jobs or min(cores, len(chains) or 1))
    failed += _run_all(brackets, 1)  # dyck.py fills the cores itself
    folders = {"lstm": [root / "dyck"]}
    for job in every:
        folders.setdefault(job.group, []).append(root / job.name)
    print(report.write(out, config.preset, folders))
    if failed:
        raise InputError(f"{len(failed)} of the runs failed; the first one's log is {failed[0]}")


if __name__ == "__main__":
    run_script(main)
