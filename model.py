"""A GPT-2 with the paper's five kinds of attention (section 3, Appendix A.2), written by hand.

    abs   learned absolute positions, added to the tokens (GPT-2)
    rel   learned relative positions, inside the scores (DeBERTa)
    rot   queries and keys rotated by their position (GPT-NeoX)
    pos   scores that depend on the distance alone
    uni   no scores: head h averages the last 2^h - 1 tokens

A kind is one class, built from (dim, heads, context, dropout) and called as (x, cache, weights):
it keeps its generation state in `cache`, and appends its attention pattern to the list `weights`.
After the GPT come the masked LM's attention, and two options that the paper lacks: the "modern"
block's attention and Canon layers, which make small models learn fast.

Shapes: B rows, T new tokens, S tokens so far, C channels, H heads of D channels each.

    model = GPT(ModelConfig(vocab_size=6, pos="rot", layers=2, heads=4, dim=64))
    logits = model(torch.tensor([[4, 0, 1]]))
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    pos: str = "rot"
    layers: int = 12
    heads: int = 12
    dim: int = 768
    context: int = 512
    dropout: float = 0.0
    block: str = "gpt2"  # or "modern"
    canon: bool = False
    causal: bool = True  # False makes the masked LM, in which every token sees every other

    def __post_init__(self) -> None:
        if self.pos not in ATTENTION:
            raise ValueError(f"pos is one of {', '.join(ATTENTION)}, not {self.pos!r}")
        if not self.causal and self.pos != "rel":
            raise ValueError(f"the masked LM has rel attention, not {self.pos}")
        if self.dim % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.dim}")
        if self.block not in ("gpt2", "modern"):
            raise ValueError(f"block is gpt2 or modern, not {self.block!r}")
        if self.pos == "rot" and (self.dim // self.heads < 8 or self.dim // self.heads % 2):
            raise ValueError("rot turns pairs of channels: dim / heads must be even, and 8 or more")


class Cache:
    """What one block remembers while generating: tensors by name, each with the batch first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0  # tokens before the current call; the block advances it
        self.state: dict[str, Tensor] = {}

    def extend(self, name: str, new: Tensor) -> Tensor:
        """Append (B, H, T, D) along time, in place, and return all of it: (B, H, S, D)."""
        B, H, T, D = new.shape
        if name not in self.state:
            self.state[name] = new.new_empty(B, H, self.capacity, D)
        self.state[name][:, :, self.length : self.length + T] = new
        return self.state[name][:, :, : self.length + T]

    def keep(self, rows: Tensor) -> None:
        """Keep only these rows, in this order. A row that keeps its place is not copied."""
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for name, tensor in self.state.items():
            if len(tensor) > 1:  # a batch of one is shared by all rows
                tensor[moved] = tensor[rows[moved]]
                self.state[name] = tensor[: len(rows)]


class PlainAttention(nn.Module):
    """abs: softmax(q_i . k_j / sqrt(D)). The positions are already in x."""

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3 * self.heads, -1)).transpose(1, 2).chunk(3, 1)
        if cache:
            k, v = cache.extend("k", k), cache.extend("v", v)  # (B, H, S, D)
        T, S = q.size(2), k.size(2)
        visible = torch.ones(T, S, dtype=torch.bool, device=x.device).tril(S - T)
        if weights is not None:
            weights.append((q @ k.mT / q.size(3) ** 0.5).where(visible, -torch.inf).softmax(3))
        mask = visible if cache else None  # is_causal is the faster way, but only right if T == S
        y = F.scaled_dot_product_attention(q, k, v, mask, self.dropout * self.training, not cache)
        return self.out(y.transpose(1, 2).flatten(2))  # (B, T, C)


class RotaryAttention(nn.Module):
    """rot: as abs, but the first quarter of each q and k turns by an angle that grows with i."""

    cos: Tensor
    sin: Tensor

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        pairs = dim // heads // 8
        # In float32, whatever the model runs in: bfloat16 cannot tell position 256 from 257.
        angles = torch.arange(context)[:, None] * 10000 ** -(torch.arange(pairs) / pairs)
        self.register_buffer("cos", angles.cos(), persistent=False)  # (context, pairs)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x: Tensor, start: int) -> Tensor:
        cos, sin = self.cos[start : start + x.size(2)], self.sin[start : start + x.size(2)]
        a, b, rest = x.split([cos.size(1), cos.size(1), x.size(3) - 2 * cos.size(1)], 3)
        return torch.cat([(a * cos - b * sin).type_as(x), (b * cos + a * sin).type_as(x), rest], 3)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3 * self.heads, -1)).transpose(1, 2).chunk(3, 1)
        T, start, dropout = x.size(1), cache.length if cache else 0, self.dropout * self.training
        q, k = self.rotate(q, start), self.rotate(k, start)
        if cache:
            k, v = cache.extend("k", k), cache.extend("v", v)  # (B, H, S, D)
        visible = torch.ones(T, start + T, dtype=torch.bool, device=x.device).tril(start)
        if weights is not None:
            weights.append((q @ k.mT / q.size(3) ** 0.5).where(visible, -torch.inf).softmax(3))
        if (x.is_cuda or torch.compiler.is_compiling()) and not start:  # is_causal needs T == S
            y = F.scaled_dot_product_attention(q, k, v, None, dropout, True).transpose(1, 2)
        else:  # a CPU's kernel works through masked keys too, so give each block of queries its own
            blocks = []
            for i, queries in zip(range(0, T, 128), q.split(128, 2), strict=True):
                n = start + i + 128
                seen = (k[:, :, :n], v[:, :, :n], visible[i : i + 128, :n])
                blocks.append(F.scaled_dot_product_attention(queries, *seen, dropout))
            y = torch.cat([block.transpose(1, 2) for block in blocks], 1)
        return self.out(y.flatten(2))  # (B, T, C)


class RelativeAttention(nn.Module):
    """rel: softmax((q_i . k_j + q_i . Kr[i - j] + k_j . Qr[i - j]) / sqrt(3 D)).

    Kr and Qr are projections of `distances`, a table with a row for each distance.
    """

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.distances = nn.Embedding(context, dim)
        self.to_kr, self.to_qr = nn.Linear(dim, dim, bias=False), nn.Linear(dim, dim)

    def split(self, t: Tensor) -> Tensor:
        return t.unflatten(2, (-1, self.out.in_features // self.heads)).transpose(1, 2)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        q, k, v = self.split(self.qkv(x)).chunk(3, 1)  # (B, H, T, D)
        T, start = x.size(1), cache.length if cache else 0
        table = self.distances.weight[None, start : start + T]
        kr, qr = self.split(self.to_kr(table)), self.split(self.to_qr(table))  # (1, H, T, D)
        if cache:
            k, v = cache.extend("k", k), cache.extend("v", v)
            kr, qr = cache.extend("kr", kr), cache.extend("qr", qr)
        j, scale = torch.arange(start + T, device=x.device), (3 * q.size(3)) ** -0.5
        q, qr, distance = q * scale, qr * scale, j[start:, None] - j
        if start:  # a few new queries: look their distances up
            r = distance.clamp(min=0)
            bias = torch.einsum("bhtd,hsd->bhts", q, kr[0]).take_along_dim(r[None, None], 3)
            bias = bias + torch.stack([(k * qr[:, :, row]).sum(3) for row in r], 2)
        else:
            # A table by (token, distance) becomes one by (token, token) when each row slides one
            # place further than the row above. Reading rows of T + 1 as rows of T does that, and
            # a spare distance makes the rows that long. What wraps around lands in the future.
            by_query = (q @ F.pad(kr, (0, 0, 0, 1)).flip(2).mT).flatten(2)[..., T:]
            by_key = (k @ F.pad(qr, (0, 0, 0, 1)).mT).flatten(2)[..., :-T]
            bias = by_query.unflatten(2, (T, T)) + by_key.unflatten(2, (T, T)).mT
        bias = bias.masked_fill_(distance < 0, -torch.inf)  # (B, H, T, S)
        if x.is_cuda and weights is None:  # only CUDA has a fused kernel that trains a bias
            y = F.scaled_dot_product_attention(q, k, v, bias, self.dropout * self.training, scale=1)
        else:
            attention = (q @ k.mT).add_(bias).softmax(3)
            y = F.dropout(attention, self.dropout, self.training) @ v
            if weights is not None:
                weights.append(attention)
        return self.out(y.transpose(1, 2).flatten(2))  # (B, T, C)


class PositionAttention(nn.Module):
    """pos: softmax(scores[head, i - j]). The tokens have no say in where it looks."""

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.value, self.out = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.scores = nn.Parameter(torch.zeros(heads, context))

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        v = self.value(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
        if cache:
            v = cache.extend("v", v)  # (B, H, S, D)
        j = torch.arange(v.size(2), device=x.device)
        distance = j[-x.size(1) :, None] - j  # (T, S)
        scores = self.scores.index_select(1, distance.abs().flatten()).view(-1, *distance.shape)
        attention = scores.where(distance >= 0, -torch.inf).softmax(2)  # (H, T, S)
        if weights is not None:
            weights.append(attention.expand(len(x), -1, -1, -1))
        attention = F.dropout(attention, self.dropout, self.training).type_as(v)
        # One pattern serves all rows, so einsum can fold the batch into one product a head.
        y = attention @ v if cache else torch.einsum("hts,bhsd->bhtd", attention, v)
        return self.out(y.transpose(1, 2).flatten(2))  # (B, T, C)


class UniformAttention(nn.Module):
    """uni: head h = 1, 2, ... averages the last 2^h - 1 values, as a difference of running sums."""

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.windows = [min(2**h - 1, context) for h in range(1, heads + 1)]
        self.value, self.out = nn.Linear(dim, dim), nn.Linear(dim, dim)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        v = self.value(x).unflatten(2, (len(self.windows), -1)).transpose(1, 2)
        T, start = x.size(1), cache.length if cache else 0
        sums = v.float().cumsum(2)  # in bfloat16 a long sum would swallow its last terms
        if cache:
            earlier = cache.state["sums"][:, :, start - 1 : start] if start else 0
            sums = cache.extend("sums", earlier + sums)  # (B, H, S, D)
        i = torch.arange(start, start + T, device=x.device)[:, None]  # (T, 1)
        means = []
        for head, window in zip(sums.unbind(1), self.windows, strict=True):  # (B, S, D)
            before = head.index_select(1, (i[:, 0] - window).clamp(min=0)) * (i >= window)
            means.append((head[:, start:] - before) / (i + 1).clamp(max=window))
        if weights is not None:
            j = torch.arange(start + T, device=x.device)
            inside = torch.stack([(j <= i) & (j > i - window) for window in self.windows])
            weights.append((inside / inside.sum(2, keepdim=True)).expand(len(x), -1, -1, -1))
        return self.out(torch.cat(means, 2).type_as(v))  # (B, T, C)


ATTENTION: dict[str, Callable[[int, int, int, float], nn.Module]] = {
    "abs": PlainAttention,
    "rel": RelativeAttention,
    "rot": RotaryAttention,
    "pos": PositionAttention,
    "uni": UniformAttention,
}


class Block(nn.Module):
    """GPT-2's block. The modern one has bare norms, and a half-size MLP with a squared ReLU."""

    def __init__(self, c: ModelConfig, attends: bool = True) -> None:
        super().__init__()
        self.modern = modern = c.block == "modern"
        kind = ModernAttention if modern and c.pos == "rot" else ATTENTION[c.pos]
        kind = kind if c.causal else TwoWayAttention
        hidden, span = (2 * c.dim, 8) if modern else (4 * c.dim, 4)
        parts = ["attention", "mlp"] if attends else ["mlp"]
        self.norms = nn.ModuleDict({p: nn.LayerNorm(c.dim, 1e-5, not modern) for p in parts})
        self.canons = nn.ModuleDict({p: Canon(c.dim, span, p) for p in parts if c.canon})
        self.attention = kind(c.dim, c.heads, c.context, c.dropout) if attends else None
        self.up = nn.Linear(c.dim, hidden, bias=not modern)
        self.down = nn.Linear(hidden, c.dim, bias=not modern)
        self.dropout = nn.Dropout(c.dropout)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        def input_to(part: str, x: Tensor) -> Tensor:
            x = self.norms[part](x)
            return self.canons[part](x, cache) if self.canons else x

        if self.attention is not None:
            x = x + self.dropout(self.attention(input_to("attention", x), cache, weights))
        h = self.up(input_to("mlp", x))
        h = h.relu_().square() if self.modern else F.gelu(h, approximate="tanh")
        if cache:
            cache.length += x.size(1)
        return x + self.dropout(self.down(h))


class GPT(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = c = config
        self.tokens = nn.Embedding(c.vocab_size, c.dim)
        self.positions = nn.Embedding(c.context, c.dim) if c.pos == "abs" else None
        self.dropout = nn.Dropout(c.dropout)
        # Canon layers find a grammar's lowest levels without attention, at half the cost.
        stem = [Block(c, attends=False) for _ in range(2) if c.block == "modern" and c.canon]
        layers: list[Any] = [Block(c) for _ in range(c.layers)]
        self.blocks = nn.ModuleList(stem + layers)
        self.norm = nn.LayerNorm(c.dim, 1e-5, c.block == "gpt2")
        self.head = nn.Linear(c.dim, c.vocab_size, bias=False)
        if c.pos == "rel":  # one table of distances serves all layers
            for layer in layers:
                layer.attention.distances = layers[0].attention.distances
        if c.block == "gpt2":
            self.head.weight = self.tokens.weight
        for name, p in self.named_parameters():
            writes = name.endswith(("out.weight", "down.weight", "head.weight"))
            if name.endswith("bias") or (writes and c.block == "modern"):
                nn.init.zeros_(p)
            elif name.endswith("weight") and p.dim() == 2 and c.block == "gpt2":
                nn.init.normal_(p, std=0.02 / math.sqrt(2 * c.layers) if writes else 0.02)

    @property
    def parameter_count(self) -> int:
        return sum(p.numel() for p in self.parameters())

    def new_caches(self, capacity: int) -> list[Cache]:
        """An empty cache for each block, with room for `capacity` tokens."""
        return [Cache(capacity) for _ in self.blocks]

    def forward(self, ids: Tensor, caches: list[Cache] | None = None) -> Tensor:
        """(B, T) ids to (B, T, vocabulary) logits. With caches, pass only the new ids."""
        return self.head(self._states(ids, caches, None)[-1])

    def hidden_states(self, ids: Tensor) -> list[Tensor]:
        """The embeddings, then each block's output, the last after the final norm: (B, T, C)."""
        return self._states(ids, None, None)

    def attention_weights(self, ids: Tensor) -> list[Tensor]:
        """For each layer, how much query i attends to key j: (B, H, T, T)."""
        weights: list[Tensor] = []
        self._states(ids, None, weights)
        return weights

    def _states(
        self, ids: Tensor, caches: list[Cache] | None, weights: list | None
    ) -> list[Tensor]:
        start = caches[0].length if caches else 0
        if (stop := start + ids.size(1)) > self.config.context:
            raise ValueError(f"{stop} tokens do not fit a context of {self.config.context}")
        x = self.tokens(ids)
        if self.positions is not None:
            x = x + self.positions.weight[start:stop]
        states = [self.dropout(x)]
        for i, block in enumerate(self.blocks):
            states.append(block(states[-1], caches[i] if caches else None, weights))
        return [*states[:-1], self.norm(states[-1])]


# The paper's GPT ends here. What follows is used only if the config asks for it.


class TwoWayAttention(RelativeAttention):
    """The masked LM's rel, which is DeBERTa's: nothing is hidden, and i - j may be negative."""

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        super().__init__(dim, heads, 2 * context - 1, dropout)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        T, zero = x.size(1), len(self.distances.weight) // 2
        table = self.distances.weight[None, zero - T + 1 : zero + T]
        q, k, v = self.split(self.qkv(x)).chunk(3, 1)  # (B, H, T, D)
        kr, qr = self.split(self.to_kr(table)), self.split(self.to_qr(table))  # (1, H, 2T - 1, D)
        j = torch.arange(T, device=x.device)
        r = (j[:, None] - j + T - 1).expand(len(x), self.heads, T, T)
        scores = q @ k.mT + (q @ kr.mT).gather(3, r) + (qr @ k.mT).gather(2, r)
        attention = (scores / (3 * q.size(3)) ** 0.5).softmax(3)
        if weights is not None:
            weights.append(attention)
        y = F.dropout(attention, self.dropout, self.training) @ v
        return self.out(y.transpose(1, 2).flatten(2))  # (B, T, C)


class ModernAttention(nn.Module):
    """The modern block's rot, which is not in the paper and learns faster.

    q and k are normalised, and whole heads turn. Values turn too and the result turns back, so a
    head can tell how far back it found something. Attention starts out as 1 / (1 + distance).
    """

    turns: Tensor

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv, self.out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)
        pairs = dim // heads // 2
        angles = torch.arange(context)[:, None] * 200 ** -(torch.arange(pairs) / pairs)
        turns = torch.stack([angles.cos(), angles.sin()], 2)
        self.register_buffer("turns", turns, persistent=False)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        T, start = x.size(1), cache.length if cache else 0
        turns = torch.view_as_complex(self.turns[start : start + T, None].float())  # (T, 1, D / 2)

        def rotate(t: Tensor, by: Tensor) -> Tensor:  # pairs of channels, as complex numbers
            pairs = torch.view_as_complex(t.float().unflatten(3, (-1, 2)))
            return torch.view_as_real(pairs * by).flatten(3).type_as(t)

        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2)  # (B, T, H, D)
        q, k = F.layer_norm(q, q.shape[3:]), F.layer_norm(k, k.shape[3:])
        scale = 1.5 / q.size(3) ** 0.5  # normalised, they need more than usual to single a key out
        q, k, v = (rotate(t, turns).transpose(1, 2) for t in (q, k, v))
        if cache:
            k, v = cache.extend("k", k), cache.extend("v", v)  # (B, H, S, D)
        j = torch.arange(start + T, device=x.device)
        distance = j[start:, None] - j
        bias = (-distance.log1p()).where(distance >= 0, -torch.inf).type_as(q)  # (T, S)
        if weights is not None:
            weights.append((q @ k.mT * scale + bias).softmax(3))
        if x.is_cuda or torch.compiler.is_compiling() or T == 1:
            dropout = self.dropout * self.training
            y = F.scaled_dot_product_attention(q, k, v, bias, dropout, scale=scale).transpose(1, 2)
        else:  # on a CPU, plain products are quicker, with only the keys that each block can see
            (q, k, v), blocks = (t.flatten(0, 1) for t in (q, k, v)), []
            for i, queries in zip(range(0, T, 96), q.split(96, 1), strict=True):
                n = start + i + 96
                scores = torch.baddbmm(bias[i : i + 96, :n], queries, k[:, :n].mT, alpha=scale)
                blocks.append(F.dropout(scores.softmax(2), self.dropout, self.training) @ v[:, :n])
            y = torch.cat(blocks, 1).unflatten(0, (-1, self.heads)).transpose(1, 2)
        return self.out(rotate(y, turns.conj()).flatten(2))  # (B, T, C)


class Canon(nn.Module):
    """Adds to each token a mix of the last `span` tokens, channel by channel."""

    def __init__(self, dim: int, span: int, name: str) -> None:
        super().__init__()
        self.span, self.name = span, name  # the name is its key in the block's cache
        self.kernel = nn.Parameter(torch.empty(dim, span).uniform_(-0.5, 0.5))

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        B, T, C = x.shape
        blank = x.new_zeros(B, self.span - 1, C)
        padded = torch.cat([cache.state.get(self.name, blank) if cache else blank, x], 1)
        if cache:
            cache.state[self.name] = padded[:, T:].clone()
        image = padded[:, None].permute(0, 3, 1, 2)  # conv2d reads this layout without a copy
        kernel = torch.cat([self.kernel[:, :-1], self.kernel[:, -1:] + 1], 1)  # + 1 keeps x
        return F.conv2d(image, kernel[:, None, None], groups=C).permute(0, 2, 3, 1).squeeze(1)
