"""The optimisers and their schedule: the paper's AdamW, and SOAP, which the quick presets use.

SOAP (Vyas et al., arXiv 2409.11321) is Adam in a rotated basis. For each weight matrix it tracks
the main directions of the gradient's rows and of its columns, and runs Adam along those.

    optimizer = Soap([layer.weight for layer in linear_layers], lr=0.005)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

if TYPE_CHECKING:
    from cfglab.config import TrainConfig
    from cfglab.model import GPT

_ADAMW_BETAS = (0.9, 0.98)  # Appendix A.3
_ADAMW_RATE_BESIDE_SOAP = 2.5  # times SOAP's rate; tuned on cfg3b


def create(model: GPT, config: TrainConfig, *, bfloat16: bool = False) -> list[Optimizer]:
    """AdamW for everything; or SOAP for the blocks' linear layers, and AdamW for the rest.

    Only weight matrices decay.
    """
    if config.optimizer == "adamw":
        matrices, rest = _split(model, model, (nn.Linear, nn.Embedding))
        groups: list[dict] = [
            {"params": matrices, "weight_decay": config.weight_decay},
            {"params": rest, "weight_decay": 0.0},
        ]
        return [AdamW(groups, lr=config.lr, betas=_ADAMW_BETAS, fused=True)]

    matrices, rest = _split(model, model.blocks, (nn.Linear,))
    soap = Soap(
        matrices,
        lr=config.lr,
        weight_decay=config.weight_decay,
        refresh_every=config.soap_refresh,
        bfloat16=bfloat16,
    )
    adamw_lr = _ADAMW_RATE_BESIDE_SOAP * config.lr
    return [soap, AdamW(rest, lr=adamw_lr, betas=_ADAMW_BETAS, weight_decay=0.0, fused=True)]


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


def schedule(config: TrainConfig, step: int) -> float:
    """The share of the peak rate: it rises over the warm-up, stays, and falls to 0."""
    rising = (step + 1) / (config.warmup + 1)
    cooldown_steps = max(config.cooldown * config.steps, 1)
    falling = min((config.steps - step) / cooldown_steps, 1)
    return min(rising, falling**config.cooldown_power)


def step(optimizers: list[Optimizer], config: TrainConfig, step: int) -> None:
    """Take step number `step`, counted from 0, and clear the gradients."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = optimizer.defaults["lr"] * schedule(config, step)
        optimizer.step()
        optimizer.zero_grad()


def state(optimizers: list[Optimizer]) -> list[dict]:
    """What a checkpoint needs. The settings come from the config, and are left out."""
    return [optimizer.state_dict()["state"] for optimizer in optimizers]


def load_state(optimizers: list[Optimizer], states: list[dict]) -> None:
    for optimizer, saved in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})


class Soap(Optimizer):
    """SOAP for 2-D parameters. Matrices of one shape are stacked, and updated at once.

    The bases are refreshed every `refresh_every` steps, which costs a QR decomposition for each.
    With `bfloat16`, the products of every step are in that type; the state stays in float32.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        weight_decay: float = 0.0,
        *,
        refresh_every: int = 10,
        bfloat16: bool = False,
    ) -> None:
        by_shape = defaultdict(list)
        for p in params:
            by_shape[p.shape].append(p)
        groups = [{"params": same_shape} for same_shape in by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self._refresh_every = refresh_every
        self._product_type = torch.bfloat16 if bfloat16 else None

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            params = group["params"]
            state = self.state[params[0]]  # the first matrix holds the whole stack's state
            # A matrix that the step did not use has no gradient.
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
            gradients = torch.stack(grads)  # (matrices, m, n)
            updates = _soap_update(gradients, state, self._product_type or gradients.dtype)
            for p, update in zip(params, updates, strict=True):
                p.mul_(1 - group["lr"] * group["weight_decay"])
                p.sub_(update, alpha=group["lr"])
            # The bases start as the identity, so they need every one of the first steps.
            if state["step"] < 10 or state["step"] % self._refresh_every == 0:
                _refresh_basis(state, "left")
                _refresh_basis(state, "right")


def _soap_update(
    grad: Tensor,
    state: dict[str, Any],
    product_type: torch.dtype,
    beta1: float = 0.95,
    beta2: float = 0.99,
) -> Tensor:
    """The update for a stack of (m, n) gradients: Algorithm 3 of the SOAP paper.

    Its M, V, L, R, Q_L and Q_R are the state's mean, square, left, right and the two bases.
    """
    if not state:
        state.update(step=0, mean=torch.zeros_like(grad), square=torch.zeros_like(grad))
        matrices, m, n = grad.shape
        for side, size in (("left", m), ("right", n)):
            identity = torch.eye(size, dtype=grad.dtype, device=grad.device)
            state[side] = grad.new_zeros(matrices, size, size)
            state[f"{side}_basis"] = identity.repeat(matrices, 1, 1)
    state["step"] += 1
    left_basis = state["left_basis"].to(product_type)
    right_basis = state["right_basis"].to(product_type)

    def product(*factors: Tensor) -> Tensor:
        result = factors[0].to(product_type)
        for factor in factors[1:]:
            result = result @ factor.to(product_type)
        return result.to(grad.dtype)

    # Adam, with the second moment kept in the rotated basis.
    state["mean"].lerp_(grad, 1 - beta1)
    rotated_grad = product(left_basis.mT, grad, right_basis)
    rotated_mean = product(left_basis.mT, state["mean"], right_basis)
    state["square"].lerp_(rotated_grad.square(), 1 - beta2)
    rotated_update = rotated_mean / (state["square"].sqrt() + 1e-8)
    bias_correction = (1 - beta2 ** state["step"]) ** 0.5 / (1 - beta1 ** state["step"])

    # The covariances of the gradient's rows and of its columns, whose eigenvectors are the bases.
    state["left"].lerp_(product(grad, grad.mT), 1 - beta2)
    state["right"].lerp_(product(grad.mT, grad), 1 - beta2)
    return product(left_basis, rotated_update, right_basis.mT) * bias_correction


def _refresh_basis(state: dict[str, Any], side: str) -> None:
    """One round of power iteration, Q = QR(L Q), keeps a basis near the eigenvectors."""
    basis = state[f"{side}_basis"]
    pushed = state[side] @ basis
    # Without this, rounding errors would choose the directions that have no gradient.
    ridge = 1e-5 * pushed.norm(dim=(1, 2), keepdim=True) + 1e-20
    pushed += ridge * basis

    # QR favours the first columns, so sort them by eigenvalue. The second moment follows suit.
    eigenvalues = (basis * pushed).sum(dim=1)
    order = eigenvalues.argsort(dim=1, descending=True, stable=True)
    pushed = pushed.gather(2, order[:, None, :].expand_as(pushed))
    square = state["square"]
    if side == "left":
        state["square"] = square.gather(1, order[:, :, None].expand_as(square))
    else:
        state["square"] = square.gather(2, order[:, None, :].expand_as(square))

    if pushed.is_mps:  # which has no QR
        pushed = pushed.cpu()
    state[f"{side}_basis"] = torch.linalg.qr(pushed).Q.to(basis.device)
