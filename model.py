"""A GPT-2 with the paper's five types of attention (section 3, Appendix A.2), written by hand.

Token i takes a weighted mean of the values of the tokens j <= i. The types differ in the weights:

    abs   softmax(q_i . k_j / sqrt(D)), with a learned vector for each position added to the tokens
    rot   the same, but in place of those vectors, q_i and k_j are rotated by their positions
    rel   softmax((q_i . k_j + q_i . Kr[i - j] + k_j . Qr[i - j]) / sqrt(3 D)), as in DeBERTa
    pos   softmax(score[i - j]), whatever the tokens are
    uni   equal weights on the last 2^h - 1 tokens, in head h

Each type is one class that can be copied alone. Its `pattern` method is the formula, and any faster
way to the same result comes last. The block and the GPT follow, and then what the paper lacks.

Shapes: B rows, T new tokens, S tokens so far (T, unless generating), C channels, H heads of D each.

    model = GPT(ModelConfig(vocab_size=6, pos="rot", layers=2, heads=4, dim=64))
    logits = model(torch.tensor([[4, 0, 1]]))
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PlainAttention(nn.Module):
    """abs: GPT-2's attention. The positions are already in x.

    Every type is called like this one. While generating, x holds only the new tokens, and `cache`
    has what is needed of the earlier ones. If `weights` is a list, the pattern is appended to it.
    """

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)

    def pattern(self, q: Tensor, k: Tensor, distance: Tensor) -> Tensor:
        """softmax(q_i . k_j / sqrt(D)) over j <= i: (B, H, T, S). distance[i, j] is i - j."""
        D = q.size(-1)
        scores = q @ k.mT / D**0.5
        scores = scores.masked_fill(distance < 0, -torch.inf)  # the future is hidden
        return scores.softmax(dim=-1)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        B, T, C = x.shape
        qkv = self.qkv(x).view(B, T, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (B, H, T, D)
        if cache is not None:
            k = cache.extend("k", k)  # (B, H, S, D)
            v = cache.extend("v", v)
        positions = torch.arange(k.size(2), device=x.device)  # the queries are the last T of them
        distance = positions[-T:, None] - positions[None, :]  # (T, S)

        if weights is not None:  # the caller wants to see the pattern
            attention = self.pattern(q, k, distance)
            weights.append(attention)
            y = F.dropout(attention, self.dropout, self.training) @ v  # (B, H, T, D)
        else:  # the same y, faster
            y = self._attend_fused(q, k, v, distance)
        return self.out(y.transpose(1, 2).reshape(B, T, C))

    def _attend_fused(self, q: Tensor, k: Tensor, v: Tensor, distance: Tensor) -> Tensor:
        """pattern @ v in one kernel, which never stores the pattern."""
        dropout = self.dropout if self.training else 0.0
        T, S = distance.shape
        if T == S:  # only then is `is_causal` right
            return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=distance >= 0, dropout_p=dropout)


class RotaryAttention(nn.Module):
    """rot: GPT-NeoX's attention. q and k turn with their positions, so q_i . k_j sees i - j.

    Only the first quarter of each head's channels turns, two channels at a time. Pair m is the
    channels m and m + pairs, and its angle is position * 10000^(-m / pairs).
    """

    cos: Tensor
    sin: Tensor

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)
        turning_channels = dim // heads // 4
        pairs = turning_channels // 2
        frequencies = 10000 ** -(torch.arange(pairs) / pairs)
        # In float32, whatever the model runs in: bfloat16 cannot tell position 256 from 257.
        angles = torch.arange(context)[:, None] * frequencies  # (context, pairs)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x: Tensor, start: int) -> Tensor:
        """Turn (B, H, T, D) vectors, the first of which stands at position `start`."""
        T, D = x.shape[2:]
        cos = self.cos[start : start + T]
        sin = self.sin[start : start + T]
        pairs = cos.size(1)
        a, b, rest = x.split([pairs, pairs, D - 2 * pairs], dim=-1)
        turned_a = a * cos - b * sin
        turned_b = b * cos + a * sin
        return torch.cat([turned_a.type_as(x), turned_b.type_as(x), rest], dim=-1)

    def pattern(self, q: Tensor, k: Tensor, distance: Tensor) -> Tensor:
        """softmax(q_i . k_j / sqrt(D)) over j <= i, for q and k that have been turned."""
        D = q.size(-1)
        scores = q @ k.mT / D**0.5
        scores = scores.masked_fill(distance < 0, -torch.inf)
        return scores.softmax(dim=-1)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        B, T, C = x.shape
        start = 0 if cache is None else cache.length
        qkv = self.qkv(x).view(B, T, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (B, H, T, D)
        q = self.rotate(q, start)
        k = self.rotate(k, start)
        if cache is not None:
            k = cache.extend("k", k)  # (B, H, S, D)
            v = cache.extend("v", v)
        positions = torch.arange(start + T, device=x.device)
        distance = positions[start:, None] - positions[None, :]  # (T, S)

        if weights is not None:
            attention = self.pattern(q, k, distance)
            weights.append(attention)
            y = F.dropout(attention, self.dropout, self.training) @ v  # (B, H, T, D)
        else:
            y = self._attend_fused(q, k, v, distance)
        return self.out(y.transpose(1, 2).reshape(B, T, C))

    def _attend_fused(self, q: Tensor, k: Tensor, v: Tensor, distance: Tensor) -> Tensor:
        """pattern @ v in fused kernels, which never store the pattern."""
        dropout = self.dropout if self.training else 0.0
        T, S = distance.shape
        if q.is_cpu and torch.is_autocast_enabled("cpu"):  # a CPU's kernel is slower in bfloat16
            with torch.autocast("cpu", enabled=False):
                return self._attend_fused(q.float(), k.float(), v.float(), distance)
        if T == S and (q.is_cuda or torch.compiler.is_compiling()):
            return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)

        # A CPU's kernel works through hidden keys too, so give each slice of the queries only the
        # keys up to its last query.
        size = 128  # queries in a slice
        slices = []
        for first, queries in zip(range(0, T, size), q.split(size, dim=2), strict=True):
            keys = slice(0, (S - T) + first + size)  # S - T tokens came before this call
            visible = distance[first : first + size, keys] >= 0
            y = F.scaled_dot_product_attention(
                queries, k[:, :, keys], v[:, :, keys], attn_mask=visible, dropout_p=dropout
            )
            slices.append(y.transpose(1, 2))  # the layout that the caller wants, to save a copy
        return torch.cat(slices, dim=1).transpose(1, 2)


class RelativeAttention(nn.Module):
    """rel: DeBERTa's attention. Each distance has a key Kr and a query Qr, as each token has.

    Both are projections of `distances`, a learned table with a row for each distance.
    """

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)
        self.distances = nn.Embedding(context, dim)
        self.to_kr = nn.Linear(dim, dim, bias=False)
        self.to_qr = nn.Linear(dim, dim)

    def split(self, t: Tensor) -> Tensor:
        """Split channels into heads: (B, T, C) to (B, H, T, D)."""
        D = self.out.in_features // self.heads
        return t.unflatten(2, (-1, D)).transpose(1, 2)

    def pattern(self, q: Tensor, k: Tensor, kr: Tensor, qr: Tensor, distance: Tensor) -> Tensor:
        """softmax((q_i . k_j + q_i . Kr[i - j] + k_j . Qr[i - j]) / sqrt(3 D)) over j <= i."""
        B, H, T, D = q.shape
        # Each position term is worked out for every distance r. Then (i, j) picks r = i - j.
        r = distance.clamp(min=0).expand(B, H, T, -1)  # (B, H, T, S)
        content = q @ k.mT  # [i, j]
        query_to_position = (q @ kr.mT).gather(3, r)  # from [i, r] to [i, j]
        key_to_position = (qr @ k.mT).gather(2, r)  # from [r, j] to [i, j]
        scores = (content + query_to_position + key_to_position) / (3 * D) ** 0.5
        scores = scores.masked_fill(distance < 0, -torch.inf)
        return scores.softmax(dim=-1)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        B, T, C = x.shape
        start = 0 if cache is None else cache.length
        q, k, v = map(self.split, self.qkv(x).chunk(3, dim=2))  # each (B, H, T, D)
        # S tokens are 0 to S - 1 apart. The cache has Kr and Qr for the distances below `start`,
        # so T new tokens bring T new distances.
        table = self.distances.weight[None, start : start + T]
        kr = self.split(self.to_kr(table))  # (1, H, T, D)
        qr = self.split(self.to_qr(table))
        if cache is not None:
            k = cache.extend("k", k)  # (B, H, S, D)
            v = cache.extend("v", v)
            kr = cache.extend("kr", kr)  # (1, H, S, D)
            qr = cache.extend("qr", qr)
        positions = torch.arange(start + T, device=x.device)
        distance = positions[start:, None] - positions[None, :]  # (T, S)

        if weights is not None:
            attention = self.pattern(q, k, kr, qr, distance)
            weights.append(attention)
            y = F.dropout(attention, self.dropout, self.training) @ v  # (B, H, T, D)
        else:
            y = self._attend_fast(q, k, v, kr, qr, distance)
        return self.out(y.transpose(1, 2).reshape(B, T, C))

    def _attend_fast(
        self, q: Tensor, k: Tensor, v: Tensor, kr: Tensor, qr: Tensor, distance: Tensor
    ) -> Tensor:
        """pattern @ v, with the two position terms as a bias on the scores q_i . k_j."""
        scale = (3 * q.size(-1)) ** -0.5
        q = q * scale  # scaling these two scales all three terms
        qr = qr * scale
        T, S = distance.shape
        if T == S:
            bias = self._bias_by_sliding(q, k, kr, qr)
        else:
            bias = self._bias_of_new_queries(q, k, kr, qr, distance)
        bias.masked_fill_(distance < 0, -torch.inf)

        dropout = self.dropout if self.training else 0.0
        if q.is_cuda:  # only CUDA has a fused kernel that trains a bias
            return F.scaled_dot_product_attention(
                q, k, v, attn_mask=bias, dropout_p=dropout, scale=1.0
            )
        scores = (q @ k.mT).add_(bias)
        return F.dropout(scores.softmax(dim=-1), dropout) @ v

    def _bias_by_sliding(self, q: Tensor, k: Tensor, kr: Tensor, qr: Tensor) -> Tensor:
        """The position terms without a gather, which is slow.

        Flatten a table, and cut it into rows that are one place shorter. Then row n has slid n
        places to the right. Since query = key + distance, [key, distance] becomes [key, query]:

            r0 r1 r2 .         r0 r1 r2
            r0 r1 r2 .    to   .  r0 r1        What wraps around is where the query comes before
            r0 r1 r2 .         r2 .  r0        the key, and is hidden anyway.

        For [query, distance], key = query - distance, so the distances are flipped first. That puts
        distance 0 in column T - 1, and skipping the first T - 1 numbers brings it to the diagonal.
        """
        T = q.size(2)
        width = (T // 8 + 1) * 8  # more than T, and a multiple of 8, as a GPU's tensor cores like
        spare_rows = (0, 0, 0, width - T)  # for F.pad: rows of zeros, which give the dots above

        def slide(table: Tensor, skip: int) -> Tensor:
            flat = table.flatten(2)[:, :, skip : skip + T * (width - 1)]
            return flat.unflatten(2, (T, width - 1))[:, :, :, :T]

        by_key = k @ F.pad(qr, spare_rows).mT  # [key, distance]: (B, H, T, width)
        by_query = q @ F.pad(kr.flip(2), spare_rows).mT  # [query, T - 1 - distance]
        return slide(by_query, skip=T - 1) + slide(by_key, skip=0).mT

    def _bias_of_new_queries(
        self, q: Tensor, k: Tensor, kr: Tensor, qr: Tensor, distance: Tensor
    ) -> Tensor:
        """The position terms while generating, without a table of every key and every distance."""
        r = distance.clamp(min=0)
        by_query = torch.einsum("bhtd,hrd->bhtr", q, kr[0])
        query_to_position = by_query.gather(3, r.expand_as(by_query))
        # For each query i, k_j . Qr[i - j] at every key j: (B, H, S).
        key_to_position = [(k * qr[:, :, to_keys]).sum(dim=3) for to_keys in r]
        return query_to_position + torch.stack(key_to_position, dim=2)


class PositionAttention(nn.Module):
    """pos: a learned score for each head and distance. The tokens have no say in where it looks."""

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.value = nn.Linear(dim, dim)
        self.out = nn.Linear(dim, dim)
        self.scores = nn.Parameter(torch.zeros(heads, context))

    def pattern(self, distance: Tensor) -> Tensor:
        """softmax(scores[head, i - j]) over j <= i: (H, T, S)."""
        r = distance.clamp(min=0).flatten()
        scores = self.scores.index_select(1, r)  # self.scores[:, r]: (H, T * S)
        scores = scores.view(self.heads, *distance.shape)
        scores = scores.masked_fill(distance < 0, -torch.inf)
        return scores.softmax(dim=-1)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        B, T, C = x.shape
        v = self.value(x).view(B, T, self.heads, -1).transpose(1, 2)  # (B, H, T, D)
        if cache is not None:
            v = cache.extend("v", v)  # (B, H, S, D)
        positions = torch.arange(v.size(2), device=x.device)
        distance = positions[-T:, None] - positions[None, :]  # (T, S)

        attention = self.pattern(distance)
        if weights is not None:
            weights.append(attention.expand(B, -1, -1, -1))
        attention = F.dropout(attention, self.dropout, self.training).type_as(v)
        if cache is not None:
            y = attention @ v
        else:  # the same, but einsum makes one large product of all the rows, which is faster
            y = torch.einsum("hts,bhsd->bhtd", attention, v)
        return self.out(y.transpose(1, 2).reshape(B, T, C))


class UniformAttention(nn.Module):
    """uni: head h = 1, 2, ... averages the last 2^h - 1 values. Where it looks is not learned."""

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.windows = [min(2**h - 1, context) for h in range(1, heads + 1)]
        self.value = nn.Linear(dim, dim)
        self.out = nn.Linear(dim, dim)

    def pattern(self, distance: Tensor) -> Tensor:
        """Equal weights on the j with 0 <= i - j < window: (H, T, S)."""
        inside = torch.stack([(distance >= 0) & (distance < window) for window in self.windows])
        return inside / inside.sum(dim=-1, keepdim=True)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        B, T, C = x.shape
        start = 0 if cache is None else cache.length
        v = self.value(x).view(B, T, len(self.windows), -1).transpose(1, 2)  # (B, H, T, D)
        if weights is not None:
            positions = torch.arange(start + T, device=x.device)
            distance = positions[start:, None] - positions[None, :]  # (T, S)
            weights.append(self.pattern(distance).expand(B, -1, -1, -1))
        y = self._means_by_running_sums(v, start, cache)  # (B, T, C)
        return self.out(y.type_as(v))

    def _means_by_running_sums(self, v: Tensor, start: int, cache: Cache | None) -> Tensor:
        """pattern @ v in linear time: a window's sum is sums[i] - sums[i - window]."""
        T = v.size(2)
        sums = v.float().cumsum(dim=2)  # in bfloat16 a long sum would swallow its last terms
        if cache is not None:
            if start > 0:
                sums = sums + cache.state["sums"][:, :, start - 1 : start]
            sums = cache.extend("sums", sums)  # (B, H, S, D)

        i = torch.arange(start, start + T, device=v.device)
        means = []
        for head_sums, window in zip(sums.unbind(dim=1), self.windows, strict=True):  # (B, S, D)
            before_window = head_sums.index_select(1, (i - window).clamp(min=0))
            before_window = before_window * (i >= window)[:, None]  # nothing precedes the start
            count = (i + 1).clamp(max=window)
            means.append((head_sums[:, start:] - before_window) / count[:, None])
        return torch.cat(means, dim=2)


# To add a type of attention, write a class like those above, and name it here. For a layer that
# needs no cache and no change to this file, see OwnLayer.
ATTENTION: dict[str, Callable[[int, int, int, float], nn.Module]] = {
    "abs": PlainAttention,
    "rel": RelativeAttention,
    "rot": RotaryAttention,
    "pos": PositionAttention,
    "uni": UniformAttention,
}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    pos: str = "rot"  # the type of attention
    layers: int = 12
    heads: int = 12
    dim: int = 768
    context: int = 512
    dropout: float = 0.0
    block: str = "gpt2"  # or "modern"
    canon: bool = False
    causal: bool = True  # False makes the masked LM, in which every token sees every other
    reach: tuple[int, ...] = ()  # for ModernRelativeAttention: the tokens that each layer sees
    own_layer: type[nn.Module] | None = None  # takes attention's place; see OwnLayer

    def __post_init__(self) -> None:
        if self.pos not in ATTENTION and self.own_layer is None:
            raise ValueError(f"pos is one of {', '.join(ATTENTION)}, not {self.pos!r}")
        if self.block not in ("gpt2", "modern"):
            raise ValueError(f"block is gpt2 or modern, not {self.block!r}")
        if not self.causal and self.own_layer is not None:
            raise ValueError("the masked LM has rel attention, and cannot take another layer")
        if not self.causal and self.pos != "rel":
            raise ValueError(f"the masked LM has rel attention, not {self.pos}")
        if self.dim % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.dim}")
        D = self.dim // self.heads
        if self.pos == "rot" and self.own_layer is None and (D < 8 or D % 2):
            raise ValueError("rot turns pairs of channels: dim / heads must be even, and 8 or more")
        if self.reach and not (self.pos == "rel" and self.block == "modern" and self.causal):
            raise ValueError("reach needs the modern block with causal rel attention")
        if self.reach and D % 2:
            raise ValueError("the modern rel turns pairs of channels: dim / heads must be even")


class Block(nn.Module):
    """GPT-2's block: x + attention(norm(x)), then x + MLP(norm(x)).

    The "modern" block has no biases, norms without weights, and a half-size MLP with a squared
    ReLU. With Canon layers, one follows each norm: over 4 tokens, or 8 in the modern block.
    """

    def __init__(self, c: ModelConfig, attends: bool = True, *, layer: int = 0) -> None:
        super().__init__()
        self.modern = c.block == "modern"
        self.norms = nn.ModuleDict()
        self.canons = nn.ModuleDict()
        parts = ["attention", "mlp"] if attends else ["mlp"]
        for part in parts:
            self.norms[part] = nn.LayerNorm(c.dim, elementwise_affine=not self.modern)
            if c.canon:
                self.canons[part] = Canon(c.dim, span=8 if self.modern else 4, name=part)
        self.attention = _attention_for(c, layer) if attends else None
        hidden = 2 * c.dim if self.modern else 4 * c.dim
        self.up = nn.Linear(c.dim, hidden, bias=not self.modern)
        self.down = nn.Linear(hidden, c.dim, bias=not self.modern)
        self.dropout = nn.Dropout(c.dropout)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        if self.attention is not None:
            h = self._input_of("attention", x, cache)
            x = x + self.dropout(self.attention(h, cache, weights))

        h = self.up(self._input_of("mlp", x, cache))
        if self.modern:
            h = F.relu(h, inplace=True).square()
        else:
            h = F.gelu(h, approximate="tanh")
        x = x + self.dropout(self.down(h))

        if cache is not None:
            cache.length += x.size(1)
        return x

    def _input_of(self, part: str, x: Tensor, cache: Cache | None) -> Tensor:
        x = self.norms[part](x)
        if part in self.canons:
            x = self.canons[part](x, cache)
        return x


def _attention_for(config: ModelConfig, layer: int) -> nn.Module:
    """The paper's attention of this type, unless the config asks for one of those further down."""
    if config.own_layer is not None:
        return OwnLayer(config)
    shape = (config.dim, config.heads, config.context, config.dropout)
    if not config.causal:
        return TwoWayAttention(*shape)
    if config.block == "modern" and config.pos == "rot":
        return ModernAttention(*shape)
    if config.reach:
        entry = min(layer, len(config.reach) - 1)  # the last one serves all further layers
        return ModernRelativeAttention(*shape, reach=config.reach[entry])
    return ATTENTION[config.pos](*shape)


class GPT(nn.Module):
    """Embeddings, blocks, a last norm, and a linear head that gives the logits.

    With the modern block and Canon layers, two blocks without attention come before the others.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.dim)
        self.positions = nn.Embedding(config.context, config.dim) if config.pos == "abs" else None
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList()
        if config.block == "modern" and config.canon:
            # Canon layers find a grammar's lowest levels without attention, at half the cost.
            self.blocks.extend(Block(config, attends=False) for _ in range(2))
        self.blocks.extend(Block(config, layer=layer) for layer in range(config.layers))
        self.norm = nn.LayerNorm(config.dim, elementwise_affine=config.block == "gpt2")
        self.head = nn.Linear(config.dim, config.vocab_size, bias=False)

        if config.block == "gpt2":
            self.head.weight = self.tokens.weight
        relative = [module for module in self.modules() if isinstance(module, RelativeAttention)]
        for attention in relative:  # one table of distances serves all layers
            attention.distances = relative[0].distances
        self._initialise()

    def _initialise(self) -> None:
        """GPT-2's initial weights. The modern block keeps torch's, but its outputs start at 0."""
        for name, parameter in self.named_parameters():  # a tied head is here as tokens.weight
            is_output = name.endswith(("out.weight", "down.weight", "head.weight"))
            is_matrix = name.endswith("weight") and parameter.dim() == 2
            if ".attention.module." in name:  # an OwnLayer's, which keeps its own
                continue
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif self.config.block == "modern":
                if is_output:
                    nn.init.zeros_(parameter)
            elif is_output:  # 2 * layers of these add to the residual stream
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * self.config.layers))
            elif is_matrix:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids: Tensor, caches: list[Cache] | None = None) -> Tensor:
        """(B, T) ids to (B, T, vocabulary) logits. With caches, pass only the new ids."""
        states = self._states(ids, caches=caches)
        return self.head(states[-1])

    def hidden_states(self, ids: Tensor) -> list[Tensor]:
        """The embeddings, then each block's output, the last after the final norm: (B, T, C)."""
        return self._states(ids)

    def attention_weights(self, ids: Tensor) -> list[Tensor]:
        """For each layer, how much query i attends to key j: (B, H, T, T)."""
        weights: list[Tensor] = []
        self._states(ids, weights=weights)
        return weights

    def _states(
        self, ids: Tensor, caches: list[Cache] | None = None, weights: list | None = None
    ) -> list[Tensor]:
        start = caches[0].length if caches else 0
        stop = start + ids.size(1)
        if stop > self.config.context:
            raise ValueError(f"{stop} tokens do not fit a context of {self.config.context}")

        x = self.tokens(ids)
        if self.positions is not None:
            x = x + self.positions.weight[start:stop]
        x = self.dropout(x)
        states = [x]
        for i, block in enumerate(self.blocks):
            x = block(x, caches[i] if caches else None, weights)
            states.append(x)
        states[-1] = self.norm(x)
        return states

    def new_caches(self, capacity: int) -> list[Cache]:
        """Empty caches, for generating up to `capacity` tokens. An OwnLayer can use none."""
        if self.config.own_layer is not None:
            return []
        return [Cache(capacity) for _ in self.blocks]

    @property
    def parameter_count(self) -> int:
        return sum(p.numel() for p in self.parameters())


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
        places = torch.arange(len(rows), device=rows.device)
        moved = places[rows != places]
        for name, tensor in self.state.items():
            if len(tensor) > 1:  # rel's Kr and Qr have a batch of one, which all rows share
                tensor[moved] = tensor[rows[moved]]
                self.state[name] = tensor[: len(rows)]


# The paper's GPT ends here. Below are a place for a layer of your own, the masked LM's attention,
# and three parts of the quick recipe, which make small models learn fast: Canon layers, and the
# modern block's rot and rel.


class OwnLayer(nn.Module):
    """Any module from (B, T, C) to the same, in attention's place. It has no cache and no pattern.

    Its class is given the width, and also `heads`, `context` and `dropout` if it names them.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.own_layer is not None
        named = inspect.signature(config.own_layer).parameters
        offered = {"heads": config.heads, "context": config.context, "dropout": config.dropout}
        options = {name: value for name, value in offered.items() if name in named}
        self.module = config.own_layer(config.dim, **options)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        return self.module(x)


class TwoWayAttention(RelativeAttention):
    """The masked LM's rel, which is DeBERTa's own: nothing is hidden, and i - j may be negative."""

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        table_rows = 2 * context - 1  # for the distances from -(context - 1) to context - 1
        super().__init__(dim, heads, table_rows, dropout)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        B, T, C = x.shape
        q, k, v = map(self.split, self.qkv(x).chunk(3, dim=2))  # each (B, H, T, D)
        middle = len(self.distances.weight) // 2  # the row of distance 0
        table = self.distances.weight[None, middle - (T - 1) : middle + T]
        kr = self.split(self.to_kr(table))  # (1, H, 2T - 1, D)
        qr = self.split(self.to_qr(table))

        if weights is not None:
            positions = torch.arange(T, device=x.device)
            distance = positions[:, None] - positions[None, :]
            # Counted from the table's first row, no distance is negative, so none is hidden.
            attention = self.pattern(q, k, kr, qr, distance + (T - 1))
            weights.append(attention)
        else:
            attention = self._pattern_by_sliding(q, k, kr, qr)
        y = F.dropout(attention, self.dropout, self.training) @ v
        return self.out(y.transpose(1, 2).reshape(B, T, C))

    def _pattern_by_sliding(self, q: Tensor, k: Tensor, kr: Tensor, qr: Tensor) -> Tensor:
        """The same pattern without a gather. _bias_by_sliding draws the trick."""
        T, D = q.shape[2:]
        q = q / (3 * D) ** 0.5  # scaling these two scales all three terms
        qr = qr / (3 * D) ** 0.5

        def slide(x: Tensor, table: Tensor) -> Tensor:
            """[m, n] is x_m . table[the row of distance n - m]."""
            spare_row = (0, 0, 0, 1)  # for F.pad
            products = x @ F.pad(table, spare_row).mT  # (B, H, T, 2T)
            flat = products.flatten(2)[:, :, T - 1 : -1]  # it starts at distance 0
            slid = flat.unflatten(2, (T, 2 * T - 1))  # in rows that are one place shorter
            return slid[:, :, :, :T]

        content = q @ k.mT
        query_to_position = slide(q, kr.flip(2))  # q_i . Kr[i - j]: the flip turns j - i to i - j
        key_to_position = slide(k, qr).mT  # k_j . Qr[i - j], from [j, i] to [i, j]
        scores = content + query_to_position + key_to_position
        return scores.softmax(dim=-1)


class Canon(nn.Module):
    """A Canon layer (Part 4.1 of the paper's series) adds a mix of the last few tokens to each:

    y[i] = x[i] + kernel[:, -1] * x[i] + kernel[:, -2] * x[i - 1] + ..., channel by channel.
    """

    def __init__(self, dim: int, span: int, name: str) -> None:
        super().__init__()
        self.span = span
        self.name = name  # its key in the block's cache
        self.kernel = nn.Parameter(torch.empty(dim, span).uniform_(-0.5, 0.5))

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        B, T, C = x.shape
        if cache is not None and self.name in cache.state:
            earlier = cache.state[self.name]
        else:
            earlier = x.new_zeros(B, self.span - 1, C)
        padded = torch.cat([earlier, x], dim=1)  # (B, span - 1 + T, C)
        if cache is not None:
            cache.state[self.name] = padded[:, T:].clone()  # the last span - 1 tokens

        if torch.compiler.is_compiling():  # the compiler fuses this sum into one kernel
            return x + sum(padded[:, m : m + T] * self.kernel[:, m] for m in range(self.span))
        return self._as_convolution(padded)

    def _as_convolution(self, padded: Tensor) -> Tensor:
        """The same sum in one call. conv2d reads this layout without a copy; conv1d does not."""
        C = padded.size(2)
        image = padded[:, None].permute(0, 3, 1, 2)  # (B, C, 1, span - 1 + T)
        kernel = torch.cat([self.kernel[:, :-1], self.kernel[:, -1:] + 1], dim=1)  # + 1 keeps x
        y = F.conv2d(image, kernel[:, None, None], groups=C)  # (B, C, 1, T)
        return y.permute(0, 2, 3, 1).squeeze(1)


class ModernAttention(nn.Module):
    """The modern block's rot. It differs from the paper's in three ways.

    q and k are normalised, and whole heads turn. The values turn too and the result turns back, so
    a head can tell how far back it found something. Attention starts out as 1 / (1 + distance).
    """

    turns: Tensor

    def __init__(self, dim: int, heads: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)
        D = dim // heads
        self._scale = 1.5 / D**0.5  # normalised, q and k need more than usual to single a key out
        frequencies = 200 ** -(torch.arange(D // 2) / (D // 2))
        angles = torch.arange(context)[:, None] * frequencies
        turns = torch.stack([angles.cos(), angles.sin()], dim=2)  # (context, D / 2, 2)
        self.register_buffer("turns", turns, persistent=False)

    def pattern(self, q: Tensor, k: Tensor, distance: Tensor) -> Tensor:
        """softmax(1.5 q_i . k_j / sqrt(D) - ln(1 + i - j)) over j <= i: (B, H, T, S)."""
        scores = self._scale * q @ k.mT + self._bias(distance)
        return scores.softmax(dim=-1)

    def _bias(self, distance: Tensor) -> Tensor:
        return (-distance.log1p()).masked_fill(distance < 0, -torch.inf)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        B, T, C = x.shape
        start = 0 if cache is None else cache.length
        q, k, v = self.qkv(x).view(B, T, 3, self.heads, -1).unbind(2)  # each (B, T, H, D)
        q = F.layer_norm(q, q.shape[-1:])
        k = F.layer_norm(k, k.shape[-1:])
        turns = self.turns[start : start + T, None].float()  # the same for all heads
        cos, sin = turns.unbind(-1)  # each (T, 1, D / 2)
        q, k, v = (self._rotate(t, cos, sin).transpose(1, 2) for t in (q, k, v))  # (B, H, T, D)
        if cache is not None:
            k = cache.extend("k", k)  # (B, H, S, D)
            v = cache.extend("v", v)
        positions = torch.arange(start + T, device=x.device)
        distance = positions[start:, None] - positions[None, :]  # (T, S)

        if weights is not None:
            attention = self.pattern(q, k, distance)
            weights.append(attention)
            y = F.dropout(attention, self.dropout, self.training) @ v  # (B, H, T, D)
        else:
            y = self._attend_fast(q, k, v, distance)
        y = self._rotate(y.transpose(1, 2), cos, -sin)  # turned back
        return self.out(y.reshape(B, T, C))

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Turn each pair of neighbouring channels of (B, T, H, D)."""
        pairs = x.float().unflatten(3, (-1, 2))
        if torch.compiler.is_compiling():
            a, b = pairs.unbind(-1)
            turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1)
        else:  # the same as one complex product: faster, but the compiler cannot fuse it
            turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.complex(cos, sin))
        return turned.flatten(3).type_as(x)

    def _attend_fast(self, q: Tensor, k: Tensor, v: Tensor, distance: Tensor) -> Tensor:
        """pattern @ v."""
        dropout = self.dropout if self.training else 0.0
        bias = self._bias(distance).type_as(q)
        T, S = distance.shape
        if q.is_cuda or torch.compiler.is_compiling() or T == 1:
            return F.scaled_dot_product_attention(
                q, k, v, attn_mask=bias, dropout_p=dropout, scale=self._scale
            )

        # On a CPU, plain products are faster, if each slice of the queries gets only the keys up
        # to its last query.
        q, k, v = (t.flatten(0, 1) for t in (q, k, v))  # each (B H, T or S, D)
        size = 96  # queries in a slice
        slices = []
        for first, queries in zip(range(0, T, size), q.split(size, dim=1), strict=True):
            keys = slice(0, (S - T) + first + size)  # S - T tokens came before this call
            own_bias = bias[first : first + size, keys]
            scores = torch.baddbmm(own_bias, queries, k[:, keys].mT, alpha=self._scale)
            slices.append(F.dropout(scores.softmax(dim=-1), dropout) @ v[:, keys])
        return torch.cat(slices, dim=1).unflatten(0, (-1, self.heads))


class ModernRelativeAttention(nn.Module):
    """The modern block's rel. Its scores have the paper's three terms, but much else differs.

    The table of distances is fixed: row r holds the cosines and sines of r at a few frequencies,
    and each head learns its projections Kr and Qr of that. A token sees only the last `reach`
    tokens. A gate lets it ignore what a head found. And as in the modern rot, q and k are
    normalised, the values turn, and attention starts out as 1 / (1 + distance). The scores' scale
    is that rot's too, and no projection has a bias.
    """

    table: Tensor
    value_turns: Tensor

    def __init__(
        self, dim: int, heads: int, context: int, dropout: float = 0.0, *, reach: int = 256
    ) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.reach = reach
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)
        self.gate = nn.Linear(dim, dim, bias=False)
        D = dim // heads
        self._scale = 1.5 / D**0.5
        columns = 16  # of the table of distances
        # These two are never called. Their weights hold each head's (columns, D) projection, one
        # below the other, so that the SOAP optimiser of optim.py sees a single matrix.
        self.to_kr = nn.Linear(D, heads * columns, bias=False)
        self.to_qr = nn.Linear(D, heads * columns, bias=False)
        self.register_buffer("table", self._sinusoids(context, columns), persistent=False)
        self.register_buffer("value_turns", self._sinusoids(context, D), persistent=False)

    def _sinusoids(self, rows: int, columns: int) -> Tensor:
        """Row r is cos(r f) for each frequency f, and then sin(r f) for each."""
        frequencies = 200 ** -(torch.arange(columns // 2) / (columns // 2))
        angles = torch.arange(rows)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def _projections(self) -> tuple[Tensor, Tensor]:
        """From the table to Kr, and to Qr: each (H, columns, D). Doubled, they learn faster."""
        to_kr = 2 * self.to_kr.weight.unflatten(0, (self.heads, -1))
        to_qr = 2 * self.to_qr.weight.unflatten(0, (self.heads, -1))
        return to_kr, to_qr

    def pattern(self, q: Tensor, k: Tensor, distance: Tensor) -> Tensor:
        """softmax(1.5 (q_i . k_j + q_i . Kr[r] + k_j . Qr[r]) / sqrt(D) - ln(1 + r)), r = i - j."""
        to_kr, to_qr = self._projections()
        kr = self.table @ to_kr  # (H, context, D)
        qr = self.table @ to_qr
        r = distance.clamp(min=0).expand(*q.shape[:3], -1)  # (B, H, T, S)
        content = q @ k.mT
        query_to_position = (q @ kr.mT).gather(3, r)
        key_to_position = (qr @ k.mT).gather(2, r)
        scores = self._scale * (content + query_to_position + key_to_position)
        return (scores + self._bias(distance)).softmax(dim=-1)

    def _bias(self, distance: Tensor) -> Tensor:
        hidden = (distance < 0) | (distance >= self.reach)
        return (-distance.log1p()).masked_fill(hidden, -torch.inf)

    def forward(self, x: Tensor, cache: Cache | None = None, weights: list | None = None) -> Tensor:
        B, T, C = x.shape
        start = 0 if cache is None else cache.length
        qkv = self.qkv(x).view(B, T, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (B, H, T, D)
        q = F.layer_norm(q, q.shape[-1:])
        k = F.layer_norm(k, k.shape[-1:])
        cos, sin = self.value_turns[start : start + T].chunk(2, dim=1)
        v = self._rotate(v, cos, sin)

        if weights is not None and cache is None:
            positions = torch.arange(T, device=x.device)
            attention = self.pattern(q, k, positions[:, None] - positions[None, :])
            weights.append(attention)
            y = F.dropout(attention, self.dropout, self.training) @ v  # (B, H, T, D)
        else:
            q, k = self._fold_in_positions(q, k, start)
            if cache is None:
                y = self._attend_in_bands(q, k, v)
            else:
                y = self._attend_to_cache(q, cache.extend("k", k), cache.extend("v", v))
        y = self._rotate(y, cos, -sin)  # turned back
        gate = 2 * self.gate(x).sigmoid()  # from 0 to 2, for each channel
        return self.out(gate * y.transpose(1, 2).reshape(B, T, C))

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Turn each channel of x's first half together with its partner in the second."""
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).type_as(x)

    def _fold_in_positions(self, q: Tensor, k: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Longer q and k, whose dot product is the scaled sum of all three terms.

        q_i . Kr[i - j] is u . table[i - j], where u is q_i projected onto the table's columns. By
        the formulas for cos(i - j) and sin(i - j), that is u turned by -i, times table[-j].
        Likewise k_j . Qr[i - j] is the projected k_j turned by j, times table[i].

                     q_i . k_j    q_i . Kr[i - j]    k_j . Qr[i - j]
            long_q   q_i          turned_q           table[i]
            long_k   k_j          table[-j]          turned_k
        """
        B, H, T, D = q.shape
        cos, sin = self.table[start : start + T].chunk(2, dim=1)
        to_kr, to_qr = self._projections()
        turned_q = self._rotate(torch.einsum("bhtd,hcd->bhtc", q, to_kr), cos, -sin)
        turned_k = self._rotate(torch.einsum("bhtd,hcd->bhtc", k, to_qr), cos, sin)
        table_at_i = torch.cat([cos, sin], dim=1).type_as(q).expand(B, H, T, -1)
        table_at_minus_j = torch.cat([cos, -sin], dim=1).type_as(k).expand(B, H, T, -1)
        long_q = torch.cat([q, turned_q, table_at_i], dim=-1)
        long_k = torch.cat([k, table_at_minus_j, turned_k], dim=-1)
        return self._scale * long_q, long_k

    def _attend_to_cache(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        T = q.size(2)
        within_reach = T + self.reach - 1  # the new keys, and those that the first new token sees
        k = k[:, :, -within_reach:]
        v = v[:, :, -within_reach:]
        positions = torch.arange(k.size(2), device=q.device)
        scores = q @ k.mT + self._bias(positions[-T:, None] - positions[None, :])
        return F.dropout(scores.softmax(dim=-1), self.dropout, self.training) @ v

    def _attend_in_bands(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The same in time that grows with T * reach, not T * T.

        The queries are cut into groups. Each meets a band of keys: its own, and those of the few
        groups before it. With groups of 2 and a reach of 2, where `.` is padding:

            queries        0 1        2 3        4 5
            their band   . . 0 1    0 1 2 3    2 3 4 5
        """
        T = q.size(2)
        reach = min(self.reach, T)
        group = 32 if reach <= 64 else 64
        groups = (T + group - 1) // group
        earlier_groups = (reach + group - 1) // group
        pad_before = earlier_groups * group
        pad_after = groups * group - T

        def in_bands(t: Tensor) -> Tensor:
            t = F.pad(t, (0, 0, pad_before, pad_after))
            t = t.unflatten(2, (-1, group))  # (B, H, earlier_groups + groups, group, D)
            parts = [t[:, :, n : n + groups] for n in range(earlier_groups + 1)]
            return torch.cat(parts, dim=3)  # (B, H, groups, band, D)

        i = torch.arange(group, device=q.device)  # both are counted from the group's start
        j = torch.arange(-pad_before, group, device=q.device)
        group_starts = group * torch.arange(groups, device=q.device)
        key_positions = group_starts[:, None, None] + j  # (groups, 1, band)
        is_padding = key_positions < 0
        bias = self._bias(i[:, None] - j).masked_fill(is_padding, -torch.inf)

        q = F.pad(q, (0, 0, 0, pad_after)).unflatten(2, (groups, group))
        scores = q @ in_bands(k).mT + bias  # (B, H, groups, group, band)
        attention = F.dropout(scores.softmax(dim=-1), self.dropout, self.training)
        y = attention @ in_bands(v)
        return y.flatten(2, 3)[:, :, :T]
