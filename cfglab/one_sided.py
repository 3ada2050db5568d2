"""A full probe whose weights w are fixed: each head looks only ahead of i, or only behind it.

A token's ancestor is named at the next NT end, and the last one is of no use. The paper's fitted
position vectors are slow to tell those apart, since <P[i], P[k]> is symmetric. A head that looks
ahead has

    score[i, k] = -(k - i) / reach     if k >= i
                  -(i - k) * steep     if k < i

That is -a |k - i| + b (k - i) for some a > 0 and b. Some P gives any such score, plus a term in i
alone, which the softmax ignores. So this is a special case of probe.probe_logits.

    python probe.py reference --one_sided
"""

import torch
from torch import Tensor, nn

_STEEP = 10


class OneSidedProbe(nn.Module):
    """`heads` heads look ahead, and half as many behind. Only the linear maps f are fitted."""

    numerators: Tensor
    gains: Tensor

    def __init__(self, width: int, outputs: int, context: int, heads: int) -> None:
        super().__init__()
        # Each head's reach: its weights fall by a factor of e over so many tokens.
        ahead = torch.logspace(-0.5, 2, heads)  # from 0.3 to 100
        behind = torch.logspace(0, 1.7, heads // 2)  # from 1 to 50
        i = torch.arange(context)
        offset = i[None, :] - i[:, None]  # k - i: (context, context)
        scores = [_scores(offset, reach) for reach in ahead]
        scores += [_scores(-offset, reach) for reach in behind]
        self.register_buffer("numerators", torch.stack(scores).exp(), persistent=False)

        # A mean over n states varies about sqrt(n) times less than one does, and would need an f
        # that much larger. A fixed gain spares the fit that work. Its factor was found by trial.
        reaches = torch.cat([ahead, behind])
        self.register_buffer("gains", 2.5 * reaches.sqrt(), persistent=False)
        self.f = nn.Linear(width, len(scores) * outputs)
        nn.init.zeros_(self.f.weight)
        nn.init.zeros_(self.f.bias)

    def forward(self, states: Tensor, real: Tensor) -> Tensor:
        """From (B, T, width) states to (B, T, outputs). `real`, (B, T), is False on padding."""
        B, T = real.shape
        numerators = self.numerators[:, :T, :T]
        sums = numerators @ real.T.float()  # over each string's own tokens: (H, T, B)
        sums = sums.clamp(min=1e-15)  # a row of padding may sum to 0
        values = self.f(states) * real[..., None]
        values = values.view(B, T, len(numerators), -1)  # (B, T, H, outputs)
        by_head = torch.einsum("hik,bkho->hibo", numerators, values) / sums[..., None]
        return torch.einsum("h,hibo->bio", self.gains, by_head)


def _scores(offset: Tensor, reach: Tensor) -> Tensor:
    """They fall slowly where the offset is positive, and steeply where it is negative."""
    return torch.where(offset >= 0, -offset / reach, _STEEP * offset)
