"""The optimisers and their schedule: the paper's AdamW, and SOAP, which the small presets use.

optimizers = create(model, Recipe(optimizer="soap", lr=0.008, steps=1000))
step(optimizers, recipe, 0)  # after loss.backward()
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from cfglab.cli import InputError, flag
from cfglab.model import GPT
from cfglab.soap import Soap

_ADAMW_BETAS = (0.9, 0.98)  # Appendix A.3
_ADAMW_RATE_BESIDE_SOAP = 2.5  # times SOAP's rate; tuned on cfg3b


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are the paper's. A field that you add here becomes a flag of train.py."""

    steps: int = flag(100_000, "optimiser steps", least=1)
    optimizer: str = flag("adamw", "adamw, soap, or another that you add to cfglab/optim.py")
    lr: float = flag(3e-4, "the peak learning rate", least=0)
    weight_decay: float = flag(0.1, "decoupled weight decay, on the weight matrices", least=0)
    warmup: int = flag(0, "steps over which the learning rate rises", least=0)
    cooldown: float = flag(
        1.0, "the last share of the steps, over which the rate falls to 0", least=0
    )
    cooldown_power: float = flag(1.0, "1 falls in a line; 2 spends longer at low rates", least=0)
    soap_refresh: int = flag(10, "steps between SOAP's refreshes of its bases", least=1)
    soap_bfloat16: bool = flag(False, "where the model runs in bfloat16, let SOAP's products too")


def adamw(model: GPT, recipe: Recipe) -> list[Optimizer]:
    """AdamW for everything. Only weight matrices decay."""
    matrices, rest = _split(model, model, (nn.Linear, nn.Embedding))
    groups: list[dict] = [
        {"params": matrices, "weight_decay": recipe.weight_decay},
        {"params": rest, "weight_decay": 0.0},
    ]
    return [AdamW(groups, lr=recipe.lr, betas=_ADAMW_BETAS, fused=True)]


def soap(model: GPT, recipe: Recipe) -> list[Optimizer]:
    """SOAP for the blocks' linear layers, and AdamW for the rest."""
    matrices, rest = _split(model, model.blocks, (nn.Linear,))
    for_matrices = Soap(
        matrices,
        lr=recipe.lr,
        weight_decay=recipe.weight_decay,
        refresh_every=recipe.soap_refresh,
        bfloat16=recipe.soap_bfloat16,
    )
    adamw_lr = _ADAMW_RATE_BESIDE_SOAP * recipe.lr
    for_rest = AdamW(rest, lr=adamw_lr, betas=_ADAMW_BETAS, weight_decay=0.0, fused=True)
    return [for_matrices, for_rest]


# To add an optimiser, write a function like those above, and name it here.
OPTIMIZERS: dict[str, Callable[[GPT, Recipe], list[Optimizer]]] = {"adamw": adamw, "soap": soap}


def create(model: GPT, recipe: Recipe, *, bfloat16: bool = False) -> list[Optimizer]:
    """The recipe's optimisers. `bfloat16` says whether the model runs in that type."""
    recipe = replace(recipe, soap_bfloat16=recipe.soap_bfloat16 and bfloat16)
    optimizers = OPTIMIZERS[recipe.optimizer](model, recipe)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for group in groups:
        group["peak_lr"] = group["lr"]

    covered = {p for group in groups for p in group["params"]}
    for name, p in model.named_parameters():
        if p.requires_grad and p not in covered:
            raise InputError(f"{recipe.optimizer} leaves {name} out; add it, or freeze it")
    return optimizers


def _split(
    model: nn.Module, part: nn.Module, layer_types: tuple[type, ...]
) -> tuple[list[Tensor], list[Tensor]]:
    """The weights of such layers in one part of the model, and all its other parameters."""
    layers: list[Any] = [layer for layer in part.modules() if isinstance(layer, layer_types)]
    # In a layer of the user's own, a weight may be frozen, or computed from other parameters.
    trained = {p for p in model.parameters() if p.requires_grad}
    weights = [layer.weight for layer in layers if layer.weight in trained]
    matrices = dict.fromkeys(weights)  # a tied weight counts once
    rest: list[Tensor] = [p for p in model.parameters() if p not in matrices]
    return list(matrices), rest


def schedule(recipe: Recipe, step: int) -> float:
    """The share of the peak rate: it rises over the warm-up, stays, and falls to 0."""
    rising = (step + 1) / (recipe.warmup + 1)
    cooldown_steps = max(recipe.cooldown * recipe.steps, 1)
    falling = min((recipe.steps - step) / cooldown_steps, 1)
    return min(rising, falling**recipe.cooldown_power)


def step(optimizers: list[Optimizer], recipe: Recipe, step: int) -> None:
    """Take step number `step`, counted from 0, and clear the gradients."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * schedule(recipe, step)
        optimizer.step()
        optimizer.zero_grad()


def state(optimizers: list[Optimizer]) -> list[dict]:
    """What a checkpoint needs. The settings come from the recipe, and are left out."""
    return [optimizer.state_dict()["state"] for optimizer in optimizers]


def load_state(optimizers: list[Optimizer], states: list[dict]) -> None:
    for optimizer, saved in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})
