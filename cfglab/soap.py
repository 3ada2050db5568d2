"""SOAP (Vyas et al., arXiv 2409.11321), with which the small presets learn in minutes.

It is Adam in a rotated basis. For each weight matrix it tracks the main directions of the
gradient's rows and of its columns, and runs Adam along those. This file needs only torch.

    optimizer = Soap([layer.weight for layer in linear_layers], lr=0.005)
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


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
