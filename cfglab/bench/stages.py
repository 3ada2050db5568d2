"""Run the stages of the GPU check, so that a crash or a hang costs only one of them.

Each stage is a process of its own, with a deadline. It yields its findings as it goes, and raises
if one is wrong. Whatever becomes of it, it gets a record, with all that it had found.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from cfglab import files
from cfglab.cli import notice

SECONDS_TO_STOP = 4  # between asking a late stage to end and killing it

Findings = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Stage:
    """All that a stage's process is told."""

    name: str
    work: Callable[["Stage"], Findings]
    device: str  # "cuda" or "cpu"
    out: Path  # the check's folder
    deadline: float  # as time.time() counts
    peak_tflops: float

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def path(self, suffix: str) -> Path:
        return self.out / (self.name + suffix)


def run_side_by_side(stages: list[Stage]) -> Iterator[dict[str, Any]]:
    """Start the stages, and yield each one's record as it ends or runs out of time."""
    began = time.time()
    with ExitStack() as cleanup:
        running = {}
        for stage in stages:
            running[stage] = _start(stage)
            cleanup.callback(_signal_all, running[stage], signal.SIGKILL)

        while running and time.time() < stages[0].deadline:
            time.sleep(0.05)
            for stage, process in list(running.items()):
                if not process.is_alive():
                    del running[stage]
                    status = "passed" if process.exitcode == 0 else "failed"
                    yield _record(stage, status, seconds=time.time() - began)

        for stage, process in running.items():
            _signal_all(process, signal.SIGTERM)
            yield _record(stage, "timed out", seconds=time.time() - began)
        if running:
            time.sleep(SECONDS_TO_STOP)


def _start(stage: Stage) -> BaseProcess:
    notice(f"starting {stage.name}; its output goes to {stage.path('.log')}")
    files.write_text(stage.path(".log"), "")
    files.write_json(stage.path(".findings"), {})
    # CUDA needs a fresh process. A tiny stage would spend most of its time importing torch, so it
    # is forked from a server that has done that once.
    context: Any = multiprocessing.get_context("spawn" if stage.on_gpu else "forkserver")
    context.set_forkserver_preload(["torch._dynamo", "matplotlib.figure"])
    process = context.Process(target=_run_stage, args=(stage,))
    process.start()
    return process


def _run_stage(stage: Stage) -> None:
    """All that a stage's process does."""
    os.setsid()  # a group of its own, so that one signal reaches all the processes that it starts
    seconds_left = max(stage.deadline - time.time(), 0)
    signal.alarm(int(seconds_left) + 2 * SECONDS_TO_STOP)  # it ends even if the check is killed
    with stage.path(".log").open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    torch.set_num_threads(min(torch.get_num_threads(), 4))  # four stages may share the cores

    findings: dict[str, Any] = {}
    try:
        for more in stage.work(stage):
            findings |= more
            files.write_json(stage.path(".findings"), findings)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # at once: an ordinary exit would wait for the processes that it started


def _signal_all(process: BaseProcess, number: int) -> None:
    """Signal a stage and all that it started. One that is still starting has no group yet."""
    assert process.pid is not None
    try:
        os.killpg(process.pid, number)
    except (ProcessLookupError, PermissionError):
        process.kill()


def _record(stage: Stage, status: str, seconds: float) -> dict[str, Any]:
    saved = stage.path(".findings").read_text()
    findings = json.loads(saved, parse_constant=lambda _: None)  # JSON has no NaN
    stage.path(".findings").unlink()
    record = {"stage": stage.name, "device": stage.device, "status": status, "seconds": seconds}
    if status != "passed":
        output = stage.path(".log").read_text(errors="replace")
        record["last_output"] = output.splitlines()[-30:]
    return record | {"findings": findings}
