"""Reproduce both papers: train what is needed, run every analysis, and write OUT/report.md.

It runs the commands of experiments.py, which you could type yourself. One whose result is up to
date is skipped, so the same call again continues, and the report covers whatever has been run.

    cfglab reproduce --preset smoke                 minutes; checks that every part runs
    cfglab reproduce --preset laptop                a few hours on two cores
    cfglab reproduce --preset laptop --only 10 H
    cfglab reproduce --preset paper --print         the commands, for a cluster's scheduler
    cfglab reproduce --out docs/results --page_only    the manual's page, from its JSON files
"""

import os
import shlex
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from cfglab import grammar, runs
from cfglab.attention_stats import AttentionStatsConfig
from cfglab.brackets import dyck
from cfglab.cli import InputError, flag, notice, progress, read_flags, run_script
from cfglab.commands.evaluate import EvaluateConfig
from cfglab.config import conflicts
from cfglab.extras.beliefs import BeliefsConfig
from cfglab.extras.errors import ErrorsConfig
from cfglab.extras.patching import PatchingConfig
from cfglab.probe import ProbeConfig
from cfglab.reproduce import experiments, report
from cfglab.reproduce.experiments import Job, Scale
from cfglab.robust import RobustConfig
from cfglab.strings import clean_grammar

_Command = list[str]  # its words
_Chains = dict[Path, list[_Command]]  # for each folder its commands, which must run in order


@dataclass(frozen=True)
class ReproduceConfig:
    preset: Literal["smoke", "laptop", "paper"] = flag(
        "laptop", "the scale: minutes, hours on a CPU, or days on GPUs"
    )
    out: str = flag("results", "the folder for the report, its figures and its runs")
    only: tuple[str, ...] = flag(
        (),
        "the sections to run: 1 to 13, figure4, masked, G, H, lstm, errors, beliefs or patching "
        "(default: all)",
    )
    print: bool = flag(False, "print the commands that are left, a line for each run, and stop")
    jobs: int | None = flag(None, "runs side by side (default: one a core; one on a GPU)", least=1)
    gpus: int = flag(4, "torchrun's processes, under --preset paper", least=1)
    treebank: str | None = flag(None, "your treebank's folder, for Appendix G.1's sweep of sizes")
    page_only: bool = flag(False, "run nothing, and write the page from the results that are there")


_INCLUDES = {"1": "figure4", "4": "masked", "5": "masked"}  # a result's second section


# What is left to do


class _Step(NamedTuple):
    result: Path  # a JSON file
    command: _Command  # the script that writes it, by name, and its flags
    reason: str | None  # why it must be written, or None if it is up to date


def commands(jobs: list[Job], s: Scale, root: Path, lstm: bool) -> _Chains:
    """The scripts, with their flags, whose results are missing or out of date.

    An analysis is done again, with a notice. Training is never thrown away: a folder that holds
    another run than its job's is refused.
    """
    for job in jobs:
        folder = root / job.name
        if conflict := _conflict(job, folder):
            raise InputError(f"{folder} holds a run with {conflict}; delete it to train it again")
        if job.source and not _holds_a_run(folder):
            _require_weights(root / job.source, needed_by=folder)

    # A run that starts from another's weights joins that one's chain, until they are there.
    waits_for = {
        root / job.name: root / job.source
        for job in jobs
        if job.source and not (root / job.source / "train.json").exists()
    }
    chains: _Chains = {}
    unrecorded = 0
    for result, command, reason in _steps(jobs, s, root, lstm):
        if reason == runs.NO_RECORD:
            unrecorded += 1
        elif reason:
            if result.exists():
                notice(f"{result} will be made again: {reason}")
            first_folder = waits_for.get(result.parent, result.parent)
            chain = chains.setdefault(first_folder, [])
            if command not in chain:  # one command writes all of dyck.py's sweeps
                chain.append(command)
    if unrecorded:
        notice(
            f"results that do not record their checkpoint and flags: {unrecorded}. They are used "
            "as they are; delete one's JSON file to have it made again"
        )
    return chains


def _holds_a_run(folder: Path) -> bool:
    """Whether it has a run's weights, or at least the results of a finished run."""
    return runs.is_started(folder) or (folder / "train.json").exists()


def _require_weights(source: Path, needed_by: Path) -> None:
    """A finished run may have lost its weights, as those of docs/results have in a clone."""
    if (source / "train.json").exists() and not runs.is_started(source):
        raise InputError(
            f"{needed_by.name} starts from the weights of {source}, which holds only results; "
            "delete that folder to train it again"
        )


def _steps(jobs: list[Job], scale: Scale, root: Path, lstm: bool) -> list[_Step]:
    steps = [step for job in jobs for step in _steps_of_job(job, scale, root / job.name)]
    if lstm:
        steps += _steps_of_brackets(scale, root / "dyck")
    return list({step.result: step for step in steps}.values())  # jobs may share a run


def _steps_of_job(job: Job, scale: Scale, folder: Path) -> list[_Step]:
    trained = (folder / "train.json").exists()
    conflict = _conflict(job, folder)
    train = ["train", *shlex.split(job.flags), "--out", str(folder)]
    if job.source:
        train += ["--init_from", str(folder.with_name(job.source))]
    steps = [_Step(folder / "train.json", train, None if trained else runs._MISSING)]

    for analysis in job.scripts:
        script, *own_flags = analysis.split()
        flags = own_flags or scale.script_flags.get(script, "").split()
        arguments = [str(folder), *flags]
        result = folder / f"{script}.json"
        if conflict:
            reason: str | None = f"its run has {conflict}"
        elif result.exists() and not trained:
            reason = "its run is unfinished"
        else:
            reason = runs.out_of_date(folder, script, _all_flags(script, arguments))
        steps.append(_Step(result, [script, *arguments], reason))
    return steps


def _conflict(job: Job, folder: Path) -> str:
    """How the training that the folder holds differs from the job's; empty if it does not."""
    if not _holds_a_run(folder):
        return ""
    wanted = replace(job.config, init_from=job.source)
    saved = runs.read_config(folder)
    if saved.init_from:  # only the name counts, since the runs may have been moved together
        saved = replace(saved, init_from=Path(saved.init_from).name)
    changes = conflicts(saved, wanted)
    if not changes and runs.read_grammar(folder).digest != clean_grammar(wanted).digest:
        changes.append(f"other rules than {wanted.data} has now")
    return ", ".join(changes)


_CONFIGS: dict[str, Any] = {
    "evaluate": EvaluateConfig,
    "probe": ProbeConfig,
    "attention_stats": AttentionStatsConfig,
    "robust": RobustConfig,
    "errors": ErrorsConfig,
    "beliefs": BeliefsConfig,
    "patching": PatchingConfig,
    "dyck": dyck.DyckConfig,
}


def _all_flags(script: str, arguments: list[str]) -> dict[str, Any]:
    """A script's flags with their defaults, so that removing a flag counts as a change too."""
    if script not in _CONFIGS:
        return {}
    config = _CONFIGS[script]
    return asdict(config(**read_flags(config, doc=None, argv=arguments)))


def _steps_of_brackets(scale: Scale, folder: Path) -> list[_Step]:
    """dyck.py keeps every model's result, so repeating a command trains only what is new."""
    one_model = ["--out", str(folder), *scale.script_flags.get("dyck", "").split()]
    sweeps = [*one_model, "--experiment", "all", *scale.dyck_sweeps.split()]
    steps = []
    for arguments in (one_model, sweeps):
        flags = _all_flags("dyck", arguments)
        for experiment in dyck.DyckConfig(**flags).experiments:
            flags["experiment"] = experiment  # ask about each one alone
            name = "dyck" if experiment == "one" else f"dyck_{experiment}"
            result = folder / f"{name}.json"
            if result.exists():
                reason = dyck.out_of_date(experiment, dyck.DyckConfig(**flags))
            else:
                reason = runs._MISSING  # so a sweep that is under way keeps its old section
            steps.append(_Step(result, ["dyck", *arguments], reason))
    return steps


# What it will cost

_GPU_FLOPS = 300e12
_BRACKET_STEPS_PER_SECOND = 60


def _gpt_cost(jobs: list[Job], on_gpus: bool) -> str:
    configs = {job.name: job.config for job in jobs}.values()  # jobs may share a run
    g = grammar.load("demo")  # the vocabulary hardly changes a model's size
    tokens = 0
    operations = 0
    for config in configs:
        with torch.device("meta"):  # the weights are counted, and not made
            parameters = runs.new_model(config, g).parameter_count
        run_tokens = config.steps * config.batch_size * config.context
        tokens += run_tokens
        operations += 6 * parameters * run_tokens  # the usual estimate, forward and backward

    text = f"GPTs left to train: {len(configs)}, on about {tokens / 1e6:,.0f} million tokens"
    if on_gpus:
        hours = operations / _GPU_FLOPS / 3600
        text += (
            f"; {hours:,.0f} hours of one GPU at {_GPU_FLOPS / 1e12:.0f} TFLOP/s, before analyses"
        )
    return text


def _brackets_cost(chain: list[_Command]) -> str:
    trials = set()  # experiments may share a trial
    for script, *arguments in chain:
        config = dyck.DyckConfig(**_all_flags(script, arguments))
        for experiment in config.experiments:
            trials.update(dyck.plan(experiment, config))
    hours = sum(trial.steps for trial in trials) / _BRACKET_STEPS_PER_SECOND / 3600
    return (
        f"Bracket models: {len(trials):,}; {hours:,.0f} hours of one CPU core "
        f"at {_BRACKET_STEPS_PER_SECOND} steps per second"
    )


# Running the commands


def _as_typed(command: _Command, gpus: int | None) -> _Command:
    """A script's whole command, as a user would type it."""
    if gpus and command[0] == "train":
        return ["torchrun", "--standalone", f"--nproc_per_node={gpus}", "-m", "cfglab", *command]
    return ["python", "-m", "cfglab", *command]


def _run_all(chains: _Chains, at_once: int) -> list[Path]:
    """Run so many folders' commands side by side. Returns the logs of those that failed."""
    programs = {  # those of this very Python, whatever is on the PATH
        "python": [sys.executable],
        "torchrun": [sys.executable, "-m", "torch.distributed.run"],
    }
    threads_each = max(torch.get_num_threads() // at_once, 1)
    env = os.environ | {"OMP_NUM_THREADS": str(threads_each)}
    stopped = threading.Event()
    total = sum(len(chain) for chain in chains.values())
    bar = progress(total=total, unit="command", delay=0, disable=not total)

    def run_chain(folder: Path) -> Path | None:
        log = folder.with_name(f"{folder.name}.log")
        for program, *arguments in chains[folder]:
            if stopped.is_set():
                break
            folder.mkdir(parents=True, exist_ok=True)  # so the report sees that it was begun
            bar.set_postfix_str(f"see {log}")
            with open(log, "ab") as file:
                command = [*programs[program], *arguments]
                exit_code = subprocess.call(command, stdout=file, stderr=file, env=env)
            if exit_code != 0:
                return log
            bar.update()
        return None

    with bar, ThreadPoolExecutor(at_once) as pool:
        try:
            return [log for log in pool.map(run_chain, chains) if log]
        finally:
            stopped.set()  # after Ctrl-C, nothing more begins


def _run(chains: _Chains, brackets_folder: Path, config: ReproduceConfig) -> list[Path]:
    """Run the GPTs' commands, and then the brackets'. Returns the logs of those that failed."""
    gpts = {folder: chain for folder, chain in chains.items() if folder != brackets_folder}
    brackets = {folder: chain for folder, chain in chains.items() if folder == brackets_folder}
    if config.preset == "paper" and gpts and torch.cuda.device_count() < config.gpus:
        raise InputError(f"this needs {config.gpus} GPUs; change --gpus, or add --print")
    cores = 1 if torch.cuda.is_available() else torch.get_num_threads()
    at_once = config.jobs or max(min(cores, len(gpts)), 1)
    failed = _run_all(gpts, at_once)
    return failed + _run_all(brackets, at_once=1)  # dyck.py fills the cores itself


def _out_of_date(jobs: list[Job], scale: Scale, root: Path, lstm: bool) -> dict[Path, str]:
    """Each result that the report must not show, and why."""
    steps = _steps(jobs, scale, root, lstm)
    return {result: reason for result, _, reason in steps if reason and reason != runs.NO_RECORD}


def _check_flags(config: ReproduceConfig) -> None:
    for name in config.only:
        if name not in report.SECTIONS:
            raise InputError(f"there is no result {name}; choose from {', '.join(report.SECTIONS)}")
    if "LOCAL_RANK" in os.environ:
        raise InputError("start reproduce.py with python; it calls torchrun itself")
    if config.page_only and (config.only or config.print):
        raise InputError("--page_only runs nothing, so it takes neither --only nor --print")
    if config.treebank:
        if config.preset != "paper":
            raise InputError("--treebank is for --preset paper, which has the sweep of sizes")
        grammar.load(config.treebank)  # so that a bad one is refused before any work


def main() -> None:
    config = ReproduceConfig(**read_flags(ReproduceConfig, __doc__))
    _check_flags(config)
    scale = experiments.SCALES[config.preset]
    on_gpus = config.preset == "paper"
    root = Path(config.out) / "runs" / config.preset
    brackets_folder = root / "dyck"

    # Choose the commands, and say what they will cost.
    sections = list(config.only or report.SECTIONS)
    sections += [_INCLUDES[name] for name in sections if name in _INCLUDES]
    if config.page_only:
        sections = []
    groups = {group for name in sections for group in report.SECTIONS[name].groups}
    all_jobs = experiments.jobs(scale, config.treebank)
    jobs = [job for job in all_jobs if job.group in groups]
    chains = commands(jobs, scale, root, lstm="lstm" in groups)
    untrained = [job for job in jobs if not (root / job.name / "train.json").exists()]
    if untrained:
        notice(_gpt_cost(untrained, on_gpus))
    if on_gpus and brackets_folder in chains:
        notice(_brackets_cost(chains[brackets_folder]))

    # Print them, or run them.
    gpus = config.gpus if on_gpus else None
    typed = {folder: [_as_typed(c, gpus) for c in chain] for folder, chain in chains.items()}
    if config.print:
        for chain in typed.values():
            print(" && ".join(map(shlex.join, chain)))
        return
    failed = _run(typed, brackets_folder, config)

    # The page has every section. Those outside --only are left alone unless they have results.
    folders = defaultdict(list, lstm=[brackets_folder])
    for job in all_jobs:
        folders[job.group].append(root / job.name)
    out_of_date = _out_of_date(all_jobs, scale, root, lstm=True)
    print(report.write(Path(config.out), config.preset, folders, out_of_date, renew=sections))

    if failed:
        raise InputError(f"{len(failed)} of the runs failed; the first one's log is {failed[0]}")
    if left := _out_of_date(jobs, scale, root, lstm="lstm" in groups):
        result, reason = next(iter(left.items()))
        raise InputError(f"every command ran, but {result} cannot be used: {reason}; run again")


if __name__ == "__main__":
    run_script(main)
