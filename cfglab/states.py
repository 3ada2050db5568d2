"""Read a model's hidden states and its attention, and refuse what would give no true figure."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfglab import adapters, labels
from cfglab.generate import Setup, check_repeatable
from cfglab.grammar import Grammar, InputError

Hidden = Callable[[Tensor], Tensor | Sequence[Tensor]]  # one layer's states, or several layers'
Attention = Callable[[Tensor], Sequence[Tensor]]  # each layer's (batch, heads, length, length)
_EXAMPLE_STRINGS = 32


def own_method(model: Any, name: str) -> Any:
    """If our GPT is passed whole, wrapped or not, its method: its own call would give logits."""
    method = getattr(adapters.owner(model), name, None)
    return method if isinstance(model, nn.Module) and callable(method) else model


def attention_layers(model: Any, count: int) -> list[int]:
    """The numbers of a model's `count` layers of attention. Layer n is block n, if it has one."""
    blocks = getattr(adapters.owner(model), "blocks", [])
    numbers = [n for n, block in enumerate(blocks, 1) if getattr(block, "attention", None)]
    return numbers if len(numbers) == count else list(range(1, count + 1))


@torch.no_grad()
def read(hidden: Hidden, ids: Tensor) -> list[Tensor]:
    """Each layer's states, in float32: (B, T, width)."""
    states = hidden(ids)
    layers = list(states) if isinstance(states, Sequence) else [states]
    shapes = [tuple(getattr(layer, "shape", ())) for layer in layers]
    if not layers or any(shape[:-1] != tuple(ids.shape) for shape in shapes):
        raise InputError(
            f"the model gave the shapes {shapes} for ids of shape {tuple(ids.shape)}; a probe "
            "needs (batch, length, width) states, or a list of those"
        )
    if not all(layer.isfinite().all() for layer in layers):
        raise InputError("the model's states hold NaN or infinity; use an earlier checkpoint")
    return [layer.float() for layer in layers]


def token_states(hidden: Hidden, batch: labels.Batch) -> list[Tensor]:
    """Each layer's states at the strings' own tokens, which follow BOS: (B, T, width)."""
    with autocast(batch.ids.device):
        layers = read(hidden, batch.ids)
    T = batch.real.size(1)
    return [layer[:, 1 : T + 1] for layer in layers]


def example_states(hidden: Hidden, g: Grammar, seed: int, setup: Setup) -> list[Tensor]:
    """Each layer's states on a few strings, (tokens, width), to size and whiten the probes by."""
    rng = np.random.default_rng([seed, labels.EXAMPLE_STREAM])
    batch = labels.label(g, g.sample_derivations(_EXAMPLE_STRINGS, rng), setup)
    with _explaining_index_errors(g, batch.ids):
        examples = [states[batch.real] for states in token_states(hidden, batch)]
    check_repeatable(hidden, batch.ids[:1])
    return examples


@contextmanager
def _explaining_index_errors(g: Grammar, ids: Tensor) -> Iterator[None]:
    try:
        yield
    except IndexError as error:
        raise InputError(
            f"the model cannot read {g.name}'s strings ({error}); it needs a vocabulary of "
            f"{g.vocab_size} and a context of {ids.size(1)} or more"
        ) from error


class Whitening(nn.Module):
    """A fixed affine map that gives states like the examples mean 0 and covariance 1.

    It centres the states, turns them to the covariance's axes, and divides each axis by its
    standard deviation.
    """

    mean: Tensor
    matrix: Tensor

    def __init__(self, examples: Tensor) -> None:
        super().__init__()
        examples = examples.cpu()  # (tokens, width)
        covariance = torch.atleast_2d(examples.T.double().cov())
        variances, axes = torch.linalg.eigh(covariance)
        # Along some axes the states hardly vary, and rounding errors must not be blown up.
        variances = variances + 1e-4 * variances.mean() + 1e-12
        self.register_buffer("mean", examples.mean(dim=0))
        self.register_buffer("matrix", (axes * variances.rsqrt()).float())

    def forward(self, states: Tensor) -> Tensor:
        with autocast(states.device):
            return (states - self.mean) @ self.matrix


def autocast(device: torch.device) -> AbstractContextManager:
    """Matrix products in bfloat16, on a GPU that has it."""
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.autocast("cuda", dtype=torch.bfloat16)
    return nullcontext()


@torch.no_grad()
def check_attention(attention: Attention, g: Grammar, setup: Setup) -> None:
    """Try the model on one string. It must give a causal model's weights, after the softmax."""
    (string,) = g.sample(1, np.random.default_rng(0))
    ids = torch.tensor([[g.bos, *string[: labels.most_tokens(g, setup)]]], device=setup.device)
    T = ids.size(1)
    with _explaining_index_errors(g, ids):
        weights = attention(ids)
    by_layer = [] if weights is None else list(weights)
    if not by_layer:
        raise InputError("the model gave no attention weights; without attention, try probe.py")
    shapes = [tuple(getattr(A, "shape", ())) for A in by_layer]
    if len(set(shapes)) > 1 or shapes[0][:1] != (1,) or shapes[0][2:] != (T, T):
        raise InputError(
            f"the model gave the shapes {shapes} for ids of shape {(1, T)}; attention statistics "
            "need a list of (batch, heads, length, length), with as many heads in every layer"
        )
    if not all(A.isfinite().all() for A in by_layer):
        raise InputError("the model's attention holds NaN or infinity; give it after the softmax")
    if any(A.triu(diagonal=1).any() for A in by_layer):
        raise InputError(
            "the model attends to later tokens, as a masked LM does; attention statistics need "
            "a causal model"
        )
    check_repeatable(attention, ids)
