"""A pretend GPU, so that a machine without one can find the faults that only a GPU would show.

    with pretend_gpu():
        x = torch.ones(3, device="cuda")
        x + torch.ones(3)    # raises, as it would on a GPU
        x.numpy()            # so does this

Every tensor is really on the CPU. One that is on the pretend GPU has a mark on its storage, which
its views share. Each call to torch is intercepted: it is refused if it mixes marked tensors with
unmarked ones, and otherwise it passes the mark on to its results. Marked tensors report the device
cuda:0, so `--device cuda` works and the code's CUDA branches run.

It does not imitate CUDA's kernels, torch.compile or NCCL, and it acts only in the current thread.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch
import torch._dynamo  # optimisers import it, and it must see the real torch.cuda
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
REPORTED = {"device": GPU, "is_cuda": True, "is_cpu": False}
# These may be given tensors from both devices. The first argument's device is the result's.
MAY_MIX = {"copy_", "expand_as", "view_as", "new_tensor", "_has_compatible_shallow_copy_type"}


class DeviceError(RuntimeError):
    """What a real GPU would have refused."""


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_pretend_gpu", False)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def marked(value):
    for tensor in tensors_in(value):
        tensor.untyped_storage().on_pretend_gpu = True
    return value


def is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def moved(tensor, to_gpu):
    if on_gpu(tensor) == to_gpu:
        return tensor
    return marked(tensor.clone()) if to_gpu else tensor.clone()


class Interceptor(TorchFunctionMode):
    operations = 0  # how many ran on the pretend GPU

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        attribute = getattr(func.__self__, "__name__", None) if name == "__get__" else None
        if attribute in REPORTED and on_gpu(args[0]):
            return REPORTED[attribute]
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.transfer(name, args[0], args[1:], kwargs)
        if name == "pin_memory":
            if on_gpu(args[0]):
                raise DeviceError("only a tensor on the CPU can be pinned")
            return args[0].clone()
        if name in ("numpy", "__array__") and on_gpu(args[0]) and not kwargs.get("force"):
            raise DeviceError("a tensor on the GPU cannot become an array; use .cpu() first")
        if name in ("__set__", "_parse_to", "device"):
            return func(*args, **kwargs)

        if kwargs.get("device") is not None:  # such as torch.zeros(3, device="cuda")
            to_gpu = is_gpu(kwargs["device"])
            self.check_generator(name, kwargs, to_gpu)
            result = func(*args, **kwargs | {"device": "cpu"})
            if name in ("as_tensor", "asarray"):  # which may share their argument's memory
                return moved(result, to_gpu)
            return self.put(result, to_gpu)

        to_gpu = self.where_it_runs(name, args, kwargs)
        self.check_generator(name, kwargs, to_gpu)
        return self.put(func(*args, **kwargs), to_gpu)

    def put(self, result, to_gpu):
        self.operations += to_gpu
        return marked(result) if to_gpu else result

    def transfer(self, name, tensor, args, kwargs):
        if name in ("cpu", "cuda"):
            return moved(tensor, to_gpu=name == "cuda")
        if args and isinstance(args[0], torch.Tensor):  # to the device and type of another tensor
            to_gpu, dtype = on_gpu(args[0]), args[0].dtype
        else:
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            device, dtype, *_ = torch._C._nn._parse_to(*args, **options)
            to_gpu = on_gpu(tensor) if device is None else is_gpu(device)
        copy = kwargs.get("copy", False) or to_gpu != on_gpu(tensor)
        return self.put(tensor.to(dtype or tensor.dtype, copy=copy), to_gpu)

    def where_it_runs(self, name, args, kwargs):
        """Whether a call runs on the GPU. It is refused if its tensors do not agree."""
        tensors = tensors_in((args, kwargs))
        if name in MAY_MIX:
            return on_gpu(args[0])
        if name in ("__getitem__", "__setitem__"):
            tensor, index, *value = args
            parts = index if isinstance(index, tuple) else (index,)
            if not any(isinstance(part, list) or np.ndim(part) > 0 for part in parts):
                return on_gpu(tensor)  # a slice, which is written by a copy
            if on_gpu(tensor):  # whose indices may be on the CPU
                tensors = tensors_in((tensor, value))
        if not any(on_gpu(tensor) for tensor in tensors):
            return False
        for tensor in tensors:
            if not on_gpu(tensor) and tensor.dim() > 0:  # a single number may be on the CPU
                shape = tuple(tensor.shape)
                raise DeviceError(f"{name} mixes the GPU with a CPU tensor of shape {shape}")
        return True

    def check_generator(self, name, kwargs, to_gpu):
        generator = kwargs.get("generator")
        if generator is not None and is_gpu(generator.device) != to_gpu:
            raise DeviceError(f"{name} is given a generator of the other device")


class Generator(torch.Generator):
    """A CPU generator that reports the device it was asked for."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.asked_for = torch.device(device)

    @property
    def device(self):
        return self.asked_for


class Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


@contextmanager
def pretend_gpu(bfloat16=True):
    """Give torch one GPU with 1 GiB free. Yields the interceptor, which counts operations."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": bfloat16,
        "mem_get_info": (2**30, 2**30),
        "is_current_stream_capturing": False,
        "set_device": None,
        "get_rng_state": None,
        "set_rng_state": None,
        "synchronize": None,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch(f"torch.cuda.{name}", lambda *_, it=answer, **__: it))
        stack.enter_context(patch("torch.Generator", Generator))
        stack.enter_context(patch("torch.autocast", Autocast))
        yield stack.enter_context(Interceptor())
