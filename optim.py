"""The optimisers and their schedule: the paper's AdamW, and SOAP, which the quick presets use.

SOAP (Vyas et al., arXiv 2409.11321) is Adam in a turned basis. For each weight matrix it tracks
the main directions of the gradient's rows and of its columns, and runs Adam along those.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from config import TrainConfig
from model import GPT


def create(model: GPT, config: TrainConfig) -> list[Optimizer]:
    """AdamW for everything; or SOAP for the blocks' linear layers, and AdamW for the rest."""
    lr, decay = config.lr, config.weight_decay
    if config.optimizer == "soap":
        matrices = [m.weight for m in model.blocks.modules() if isinstance(m, nn.Linear)]
    else:  # the embeddings are matrices too, and the head may be one of them
        layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Embedding)]
        matrices = list(dict.fromkeys(m.weight for m in layers))
    rest = [p for p in model.parameters() if not any(p is m for m in matrices)]
    adamw: dict[str, Any] = {"betas": (0.9, 0.98), "weight_decay": 0.0, "fused": True}
    if config.optimizer == "soap":
        return [Soap(matrices, lr, decay), AdamW(rest, 2.5 * lr, **adamw)]  # tuned on cfg3b
    groups: list[dict] = [{"params": matrices, "weight_decay": decay}, {"params": rest}]
    return [AdamW(groups, lr, **adamw)]


def schedule(config: TrainConfig, step: int) -> float:
    """The share of the peak rate: it rises over the warm-up, stays, and falls to 0."""
    falling = (config.steps - step) / max(config.cooldown * config.steps, 1)
    return min((step + 1) / (config.warmup + 1), min(falling, 1) ** config.cooldown_power)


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
    """SOAP for 2-D parameters. Matrices of one shape are stacked, and updated at once."""

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        by_shape = defaultdict(list)
        for p in params:
            by_shape[p.shape].append(p)
        groups = [{"params": same} for same in by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            params, lr = group["params"], group["lr"]
            updates = _soap_update(torch.stack([p.grad for p in params]), self.state[params[0]])
            for p, update in zip(params, updates, strict=True):
                p.mul_(1 - lr * group["weight_decay"]).sub_(update, alpha=lr)


def _soap_update(
    grad: Tensor, s: dict[str, Any], beta1: float = 0.95, beta2: float = 0.99
) -> Tensor:
    """The update for a stack of (m, n) gradients. `s` is the stack's state."""
    if not s:
        s.update(step=0, mean=torch.zeros_like(grad), square=torch.zeros_like(grad))
        for side, size in (("left", grad.size(1)), ("right", grad.size(2))):
            s[side] = grad.new_zeros(len(grad), size, size)  # the covariance on that side
            s[f"{side}_basis"] = torch.eye(size, device=grad.device).repeat(len(grad), 1, 1)
    t = s["step"] = s["step"] + 1
    left, right = s["left_basis"], s["right_basis"]
    s["mean"].lerp_(grad, 1 - beta1)
    s["square"].lerp_((left.mT @ grad @ right).square(), 1 - beta2)  # kept in the turned basis
    adam = (left.mT @ s["mean"] @ right) / (s["square"].sqrt() + 1e-8)
    update = left @ adam @ right.mT * ((1 - beta2**t) ** 0.5 / (1 - beta1**t))

    s["left"].baddbmm_(grad, grad.mT, beta=beta2, alpha=1 - beta2)
    s["right"].baddbmm_(grad.mT, grad, beta=beta2, alpha=1 - beta2)
    if t < 10 or t % 10 == 0:  # one round of power iteration keeps each basis near the eigenvectors
        for axis, side in ((1, "left"), (2, "right")):
            basis = s[f"{side}_basis"]
            pushed = s[side] @ basis
            # Without this, rounding errors would choose the directions that have no gradient.
            pushed += (1e-5 * pushed.norm(dim=(1, 2), keepdim=True) + 1e-20) * basis
            order = (basis * pushed).sum(1).argsort(dim=1, descending=True, stable=True)
            s["square"] = s["square"].take_along_dim(order.unsqueeze(3 - axis), axis)
            pushed = pushed.take_along_dim(order[:, None], 2)
            turned = torch.linalg.qr(pushed.cpu() if pushed.is_mps else pushed).Q  # MPS has no QR
            s[f"{side}_basis"] = turned.to(grad.device)
    return update
