"""Where training runs: the device and its precision, torchrun's processes, and stop signals.

Started by plain python, there is one process. Under torchrun there are several, and the first of
them alone prints, evaluates and touches the run folder.
"""

import ctypes
import os
import platform
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from cli import InputError

_T = TypeVar("_T")


def pick_device(name: str = "auto") -> torch.device:
    """The named device, if this machine has it; for "auto", the fastest one."""
    found = ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if gpus := torch.cuda.device_count():
        found = ["cuda", *(f"cuda:{i}" for i in range(gpus)), *found]
    if name not in ("auto", *found):
        raise InputError(f"there is no device {name} here; choose from {', '.join(found)}")
    return torch.device(found[0] if name == "auto" else name)


@dataclass(frozen=True)
class Machine:
    device: torch.device
    bfloat16: bool = False
    rank: int = 0
    processes: int = 1
    host_group: Any = None  # gloo, so that agreeing on something never waits for a GPU

    @property
    def first(self) -> bool:
        return self.rank == 0

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy to the device. From pinned memory, the host need not wait for a GPU."""
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def take_all_cores(self) -> None:
        """torchrun gives each process one thread. The last one at work may have more."""
        if self.processes > 1:
            torch.set_num_threads(
                min(self.processes * torch.get_num_threads(), os.cpu_count() or 1)
            )

    def on_first(self, work: Callable[[], _T]) -> _T:
        """Do the work in the first process and give all its result. If it fails, all stop."""
        if self.processes == 1:
            return work()
        box: list[Any] = [None]  # stays None if the work fails
        try:
            box = [(work(),) if self.first else None]
        finally:
            dist.broadcast_object_list(box, group=self.host_group)
        if box[0] is None:
            raise SystemExit(0)  # the first process reports the fault and sets the exit code
        return box[0][0]

    def total(self, value: float) -> float:
        """The sum of a number over all processes."""
        if self.processes == 1:
            return value
        dist.all_reduce(tensor := torch.tensor(float(value)), group=self.host_group)
        return tensor.item()


@contextmanager
def start(device_name: str, precision: str) -> Iterator[Machine]:
    """Choose this process's device and join the other processes, if there are any."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device, backend = pick_device(device_name), "gloo"
    if size > 1 and device.type == "mps":
        device = torch.device("cpu")  # MPS has no collective operations
    if size > 1 and device.type == "cuda":
        gpus, processes = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", size))
        if device.index is not None or gpus < processes:
            raise InputError(
                f"each of the {processes} processes needs a GPU of its own, and there are {gpus}; "
                "lower --nproc_per_node, and leave out --device"
            )
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    tune_cpu()
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    bfloat16 = has_bfloat16 if precision == "auto" else precision == "bfloat16"
    if size == 1:
        yield Machine(device, bfloat16)
        return
    dist.init_process_group(backend)
    try:
        yield Machine(device, bfloat16, rank, size, dist.new_group(backend="gloo"))
    finally:
        dist.destroy_process_group()


def tune_cpu() -> None:
    torch.set_flush_denormal(True)  # a confident model's tiny numbers slow a CPU down manyfold
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory, or it goes back to the system and is faulted in again each step.
        libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, so that training can stop where it is safe to save."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(n, lambda number, _: caught.append(number)) for n in numbers]
    try:
        yield caught
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


def can_compile(device: torch.device) -> bool:
    """Whether torch.compile works here. It needs a C++ compiler, and on a GPU, Triton."""
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(1, device=device))
    except Exception:
        return False
    return True
