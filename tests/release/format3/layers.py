"""Two layers that can take attention's place. Each turns (batch, length, width) into the same.

cfglab train --preset demo --layer examples/layers.py:GRU
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class GRU(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gru = nn.GRU(dim, dim, batch_first=True)
        self.out = nn.Linear(dim, dim, bias=False)
        nn.init.zeros_(self.out.weight)  # so that the block starts as the identity

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.gru(x)
        return self.out(states)


class GLA(nn.Module):
    """Gated linear attention, with one gate for each head. A head's memory is a matrix that fades:

        S_i = gate_i S_{i-1} + k_i v_i^T        y_i = q_i S_i

    Unrolled, y_i is the sum over j <= i of gate_{j+1} ... gate_i (q_i . k_j) v_j.
    """

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.gate = nn.Linear(dim, heads)
        self.out = nn.Linear(dim, dim, bias=False)
        self.gate.bias.data = torch.linspace(1, 4, heads)  # memories of about 4 to 55 tokens
        nn.init.zeros_(self.out.weight)

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        qkv = self.qkv(x).view(B, T, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (B, H, T, D)

        log_gates = F.logsigmoid(self.gate(x).float()).mT  # (B, H, T)
        faded = log_gates.cumsum(dim=2)
        log_decay = faded[:, :, :, None] - faded[:, :, None, :]  # from j to i: (B, H, T, T)
        future = torch.ones(T, T, dtype=torch.bool, device=x.device).triu(1)
        decay = log_decay.masked_fill(future, -torch.inf).exp()

        y = (decay * (q @ k.mT)) @ v  # (B, H, T, D)
        y = F.rms_norm(y, y.shape[-1:], eps=1e-3)  # no softmax keeps the sum in bounds
        return self.out(y.transpose(1, 2).reshape(B, T, C))
