"""Where training runs: the device and its precision, torchrun's processes, and stop signals.

Started by plain python, there is one process. Under torchrun there are several, and the first of
them alone prints, evaluates and touches the run folder.

    with start("auto", "auto") as machine:
        model.to(machine.device)
        network = machine.prepare(model, compile=True)
"""

import copy
import ctypes
import os
import platform
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from cfglab.cli import InputError, OwnFault, notice
from cfglab.model import GPT, ModelConfig

_T = TypeVar("_T")
# Ctrl-C, a request to end, and a closed terminal. Windows lacks the last.
_STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def pick_device(name: str = "auto") -> torch.device:
    """The named device, if this machine has it. "auto" is a CUDA GPU, or else the CPU."""
    choices = ["cpu"]
    if torch.cuda.is_available():
        numbered = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
        choices = ["cuda", *numbered, "cpu"]
        # cuDNN's attention plans anew for each length of row, and our rows have hundreds.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if torch.backends.mps.is_available():
        choices.append("mps")  # never by default, since it is untested
    if name == "auto":
        return torch.device(choices[0])
    if name not in choices:
        raise InputError(f"there is no device {name} here; choose from {', '.join(choices)}")
    return torch.device(name)


@dataclass(frozen=True)
class Machine:
    """One process's view of the hardware and of the other processes."""

    device: torch.device
    bfloat16: bool = False
    rank: int = 0
    processes: int = 1
    host_group: Any = None  # under torchrun: a gloo group, so that agreeing never waits for a GPU

    @property
    def first(self) -> bool:
        return self.rank == 0

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy to the device. From pinned memory, the host need not wait for a GPU."""
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def prepare(
        self,
        model: GPT,
        *,
        compile: bool | None = None,
        dynamic: bool = False,
        all_weights_used: bool = True,
    ) -> nn.Module:
        """The model as training calls it: compiled, and sharing its gradients under torchrun.

        Only a GPU compiles by default. `dynamic` says that the rows vary in length.
        """
        network: nn.Module = model
        if compile is None:
            compile = self.device.type == "cuda"
        if compile and can_compile(self.device):
            notice("compiling, so the first steps will be slow")
            network = _compiled(model, dynamic=dynamic)
        elif compile:
            notice("torch.compile does not work here (is a compiler missing?); going without it")
        if self.processes > 1 or self.host_group is not None:
            # This also copies the first process's weights to the others.
            network = DistributedDataParallel(
                network,
                gradient_as_bucket_view=True,
                find_unused_parameters=not all_weights_used,
            )
        return network

    def rows_that_fit(self, model: ModelConfig, *, causal: bool = True) -> int:
        """How many rows' activations fill about half of a GPU's free memory, or else 1 GiB."""
        numbers_per_token = 24 * model.dim  # in one block
        if model.pos == "rel":  # which stores its scores
            copies = 2 if causal else 8
            numbers_per_token += copies * model.heads * model.context
        bytes_per_number = 2 if self.bfloat16 else 4
        block_bytes = bytes_per_number * numbers_per_token * model.context
        logit_bytes = 16 * model.vocab_size * model.context
        row_bytes = model.layers * block_bytes + logit_bytes

        memory = 2**30
        if self.device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(self.device)
            memory = free // 2
        return max(1, memory // row_bytes)

    def on_first(self, work: Callable[[], _T]) -> _T:
        """Do the work in the first process and give all its result. If it fails, all stop."""
        if self.processes == 1:
            return work()
        message: list[Any] = [False, None]  # whether the work succeeded, and its result
        try:
            if self.first:
                message = [True, work()]
        finally:
            dist.broadcast_object_list(message, src=0, group=self.host_group)
        succeeded, result = message
        if not succeeded:
            raise SystemExit(0)  # the first process reports the fault and sets the exit code
        return result

    def total(self, value: float) -> float:
        """The sum of a number over all processes."""
        if self.processes == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, group=self.host_group)
        return tensor.item()

    def take_all_cores(self) -> None:
        """torchrun gives each process one thread. The last one at work may have the others'."""
        if self.processes > 1:
            threads = self.processes * torch.get_num_threads()
            torch.set_num_threads(min(threads, os.cpu_count() or 1))


def sharing_gradients(network: nn.Module, *, now: bool) -> AbstractContextManager:
    """Processes share their gradients once a step, in the last micro-batch's backward pass."""
    if isinstance(network, DistributedDataParallel) and not now:
        return network.no_sync()
    return nullcontext()


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def start(device_name: str, precision: str) -> Iterator[Machine]:
    """Choose this process's device and precision, and under torchrun join the other processes."""
    processes = process_count()
    device = pick_device(device_name)
    if processes > 1:
        device = _own_device(device)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    tune_cpu()
    bfloat16 = _uses_bfloat16(device, precision)

    if processes == 1 and not dist.is_torchelastic_launched():
        yield Machine(device, bfloat16)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    machine = Machine(
        device,
        bfloat16=bfloat16,
        rank=dist.get_rank(),
        processes=processes,
        host_group=_new_host_group(),  # in no variable, which would keep it alive
    )
    try:
        yield machine
    finally:
        _end_host_group(machine)
    # Only on success. After a fault this could wait for ever, and torchrun ends the others anyway.
    dist.destroy_process_group()


def _new_host_group() -> Any:
    try:
        return dist.new_group(backend="gloo")
    except RuntimeError as error:  # gloo listens at the host's name, which may be a loopback
        cause = str(error).splitlines()[0]
        raise OwnFault(
            f"the machines cannot reach each other ({cause}); on each of them, set "
            "GLOO_SOCKET_IFNAME to its network interface, such as eth0"
        ) from None


def _end_host_group(machine: Machine) -> None:
    """Stop the group's threads. One that frees a tensor while Python exits aborts the process."""
    dist.destroy_process_group(machine.host_group)
    # The threads run until nothing refers to the group, and the caller may keep its Machine.
    # So clear the field. A frozen dataclass refuses a plain assignment.
    object.__setattr__(machine, "host_group", None)


def _own_device(device: torch.device) -> torch.device:
    """One process's device, of several: a GPU of its own, or the CPU that they share."""
    if device.type != "cuda":
        return torch.device("cpu")  # also for MPS, which has no collective operations
    gpus = torch.cuda.device_count()
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    if device.index is not None or gpus < processes:
        raise InputError(
            f"each of the {processes} processes needs a GPU of its own, and there are {gpus}; "
            "lower --nproc_per_node, and leave out --device"
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def _uses_bfloat16(device: torch.device, precision: str) -> bool:
    """The choices "auto" and "fastest" ask the hardware, since emulated bfloat16 is slow."""
    if precision in ("float32", "bfloat16"):
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu" and precision == "fastest":
        return torch.cpu._is_avx512_bf16_supported()
    return False


def tune_cpu() -> None:
    """Avoid two things that slow a small model on a CPU."""
    torch.set_flush_denormal(True)  # a confident model's tiny numbers cost many times the usual
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory, or it goes back to the system and is faulted in again each step.
        trim_threshold, mmap_threshold = -1, -3  # malloc.h's numbers for these options
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Note the stop signals in a list, so that training can stop where it is safe to save."""
    caught: list[int] = []
    terminal = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def note(number: int, frame: object) -> None:
        caught.append(number)
        if signal.Signals(number).name == "SIGHUP":
            for descriptor in terminal:  # or the next progress bar would fail before we save
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for number, handler in handlers.items():
        under_nohup = number.name == "SIGHUP" and handler == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, note)
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _compiled(model: GPT, *, dynamic: bool) -> GPT:
    """A twin with the same weights and compiled blocks. Blocks that are alike compile only once."""
    # Under torchrun, torch would cut a large block's graph into parts, to share their gradients
    # sooner. Separate blocks already allow that, and so a model of any size compiles the same way.
    torch._dynamo.config.optimize_ddp = False
    # Rows of many lengths, and layers of several reaches, need more than the usual 8 versions of
    # a block. Past its limit, torch would run the block uncompiled.
    torch._dynamo.config.recompile_limit = 64
    shared = {id(tensor): tensor for tensor in [*model.parameters(), *model.buffers()]}
    twin = copy.deepcopy(model, memo=shared)
    for block in twin.blocks:
        block.compile(dynamic=dynamic)
    return twin


def can_compile(device: torch.device) -> bool:
    """Whether torch.compile works here. It needs a C++ compiler, and on a GPU, Triton."""
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(1, device=device))
    except Exception:
        return False
    return True
