"""The multi-head linear probe of equations 4.2 and 4.3: what it is, and how it is fitted.

It reads a string's hidden states E_k, and guesses each token's ancestors and boundaries. How
position i weighs position k depends on i and k alone, so the guess is linear in the states.
The model is any callable from a (batch, length) tensor of ids to (batch, length, width) states.

    scores = linear_probe.measure(lambda ids: model.hidden_states(ids)[-1], g)
    scores[0]["diagonal"]["ancestors_at_ends"][2].value
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import parse
import runs
from cli import InputError, progress
from evaluate import Setup
from grammar import Derivation, Grammar
from intervals import Interval, wilson

Hidden = Callable[[Tensor], Tensor | Sequence[Tensor]]  # one layer's states, or several layers'
MASKS = {"full": math.inf, "tridiagonal": 1, "diagonal": 0}  # the delta of equation 4.3
METRICS = ("ancestors", "ancestors_at_ends", "boundaries", "boundary_precision", "boundary_recall")
_SAVE_SECONDS = 30


@dataclass(frozen=True)
class Settings:
    steps: int = 400
    batch_size: int = 8
    heads: int = 8  # H
    dim: int = 32  # d', the width of the position vectors
    lr: float = 0.04
    mask_first: bool = False  # the paper masks after the softmax
    samples: int = 500  # fresh strings behind each score
    seed: int = 0


PAPER = Settings(steps=30_000, batch_size=60, heads=16, dim=1024, lr=0.003)  # Appendix A.4


class Rate(NamedTuple):
    value: float
    interval: Interval
    positions: int


Scores = dict[str, dict[int, Rate]]  # by metric, then by level


class Probe(nn.Module):
    """G_i = the sum over heads r and positions k of w[r, i, k] f_r(E_k), for |i - k| <= delta."""

    def __init__(self, width: int, outputs: int, context: int, delta: float, s: Settings) -> None:
        super().__init__()
        self.heads, self.delta, self.mask_first = s.heads, delta, s.mask_first
        self.f = nn.Linear(width, s.heads * outputs)
        nn.init.zeros_(self.f.weight)
        self.positions = nn.Parameter(_windows(s.heads, context, s.dim))  # P: (H, T, d')

    def forward(self, states: Tensor, real: Tensor) -> Tensor:
        """(B, T, width) states, and which of them are not padding, to (B, T, outputs)."""
        B, T, _ = states.shape
        i, p = torch.arange(T, device=states.device), self.positions[:, :T]
        scores = p @ p.mT  # (H, T, T)
        if self.mask_first:
            scores = scores.where((i[:, None] - i).abs() <= self.delta, -torch.inf)
        # The softmax runs over each string's own length, so only its divisor differs by string.
        w = (scores - scores.detach().amax(2, keepdim=True)).exp()
        divisor = (w @ real.T.float()).clamp(min=1e-15)  # (H, T, B)
        f = (self.f(states) * real[..., None]).view(B, T, self.heads, -1).permute(2, 1, 0, 3)
        f = f.flatten(2)  # (H, T, B * outputs)
        if self.delta >= T:
            mixed = w @ f
        else:  # the same product, for a w that is zero but for a few diagonals
            reach = int(self.delta)
            w, f = F.pad(w, (reach, reach)), F.pad(f, (0, 0, reach, reach))
            mixed = w.diagonal(0, 1, 2)[..., None] * f[:, :T]
            for k in range(1, 2 * reach + 1):
                mixed = mixed + w.diagonal(k, 1, 2)[..., None] * f[:, k : k + T]
        return (mixed.view(self.heads, T, B, -1) / divisor[..., None]).sum(0).transpose(0, 1)


def _windows(heads: int, context: int, dim: int) -> Tensor:
    """Position vectors with which each head starts as a window around i, from 1 to 160 wide.

    They are waves of random frequency, whose dot product falls from 12 to 0 with the distance.
    """
    frequencies = torch.randn(heads, 1, dim) / torch.logspace(0, 2.2, heads)[:, None, None]
    angles = torch.arange(context)[:, None] * frequencies
    waves = torch.stack([angles.cos(), angles.sin()], 3).flatten(2)  # cos, sin, cos, sin, ...
    return waves[..., :dim] * (24 / dim) ** 0.5


class _Labelled(NamedTuple):
    ids: Tensor  # (B, T + 2): BOS, the string, EOS, and then more strings, as in training
    real: Tensor  # (B, T)
    ancestors: Tensor  # (B, T, levels): the ancestor's place among its level's symbols
    boundaries: Tensor  # (B, T, levels)


def measure(
    hidden: Hidden,
    g: Grammar,
    masks: Sequence[str] | Mapping[int, Sequence[str]] = tuple(MASKS),
    settings: Settings = Settings(),
    setup: Setup = Setup(),
    keep: Path | None = None,
) -> list[dict[str, Scores]]:
    """Fit probes, and score them on fresh strings: for each layer that `hidden` gives, by mask.

    `masks` may also give each of those layers its own, by its place in the list. With `keep`,
    progress is saved in that file, and the same call on the same model resumes it.
    """
    s, sizes = settings, [len(level) for level in probed_levels(g)]
    read, widths = _whitened(hidden, g, s, setup)
    by_layer = masks if isinstance(masks, Mapping) else dict.fromkeys(range(len(widths)), masks)
    pairs = [(layer, mask) for layer in range(len(widths)) for mask in by_layer[layer]]
    # Three questions for each level: the ancestor anywhere, the same at NT ends, the boundary.
    outputs = [*sizes, *sizes, len(sizes)]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(s.seed)
        made = [Probe(widths[n], sum(outputs), setup.context, MASKS[m], s) for n, m in pairs]
    probes = nn.ModuleList(made).to(setup.device)

    def answers(batch: _Labelled) -> Iterator[Sequence[Tensor]]:
        states = read(batch)
        for (layer, _), probe in zip(pairs, probes, strict=True):
            yield probe(states[layer], batch.real).split(outputs, 2)

    def backward(step: int) -> None:
        ds = g.sample_derivations(s.batch_size, np.random.default_rng([s.seed, 5, step]))
        batch = _label(g, ds, setup)
        for answer in answers(batch):
            _loss(answer, batch).backward()

    _fit(probes, backward, s, keep, about=[asdict(s), pairs, widths])
    counts: list[list[Tensor]] = [[] for _ in pairs]
    with torch.no_grad():
        for batch in _test_batches(g, s, setup):
            for mine, (*symbols, ends) in zip(counts, answers(batch), strict=True):
                anywhere, at_ends = torch.stack([a.argmax(2) for a in symbols], 2).chunk(2, 2)
                mine.append(_count(batch, anywhere, at_ends, ends > 0))
    scores = dict(zip(pairs, map(_scores, counts), strict=True))
    return [{mask: scores[n, mask] for mask in by_layer[n]} for n in range(len(widths))]


def _loss(answer: Sequence[Tensor], batch: _Labelled) -> Tensor:
    """Cross-entropy for the ancestors, anywhere and at NT ends, and logistic for the boundaries."""
    *symbols, ends = answer
    asked = zip(symbols, 2 * batch.ancestors.unbind(2), strict=True)  # each level, twice over
    named = torch.stack([F.cross_entropy(a.mT, b, reduction="none") for a, b in asked], 2)
    logistic = F.softplus(ends) - ends * batch.boundaries
    real = batch.real[..., None].expand_as(batch.boundaries)
    weights = torch.cat([real, real & batch.boundaries, real], 2).float()
    weights /= weights.sum((0, 1)).clamp(min=1)  # each question counts alike, however rare
    return (torch.cat([named, logistic], 2) * weights).sum()


def _fit(
    probes: nn.Module, backward: Callable[[int], None], s: Settings, keep: Path | None, about: list
) -> None:
    """Appendix A.4's AdamW, at a rate that falls to 0."""
    adamw = torch.optim.AdamW(probes.parameters(), s.lr, (0.9, 0.98), 1e-8, 0.001, fused=True)
    first, saved_at = 0, time.monotonic()
    if keep and keep.exists() and (saved := runs.read_checkpoint(keep))["about"] == about:
        probes.load_state_dict(saved["probes"])
        adamw.load_state_dict(saved["optimizer"])
        first = saved["step"]
    for step in progress(range(first, s.steps), desc="fitting", total=s.steps, initial=first):
        backward(step)
        adamw.param_groups[0]["lr"] = s.lr * (1 - step / s.steps)
        adamw.step()
        adamw.zero_grad()
        if keep and (step + 1 == s.steps or time.monotonic() > saved_at + _SAVE_SECONDS):
            state = {"probes": probes.state_dict(), "optimizer": adamw.state_dict()}
            runs.write_checkpoint(keep, state | {"about": about, "step": step + 1})
            saved_at = time.monotonic()


def _whitened(
    hidden: Hidden, g: Grammar, s: Settings, setup: Setup
) -> tuple[Callable[[_Labelled], list[Tensor]], list[int]]:
    """A reader of each layer's states, made uncorrelated and of unit variance; and their widths.

    The map is fixed and linear, so a probe can express no more with it, but is fitted far sooner.
    """

    @torch.no_grad()
    def raw(batch: _Labelled) -> list[Tensor]:
        states = hidden(batch.ids)
        layers = [states] if isinstance(states, Tensor) else states
        return [layer[:, 1 : batch.real.size(1) + 1].float() for layer in layers]

    batch = _label(g, g.sample_derivations(32, np.random.default_rng([s.seed, 6])), setup)
    maps = []
    for layer in raw(batch):
        x = layer[batch.real].cpu()
        variances, axes = torch.linalg.eigh(torch.atleast_2d(x.T.double().cov()))
        scale = (variances + 1e-4 * variances.mean() + 1e-12).rsqrt()
        maps.append((x.mean(0).to(setup.device), (axes * scale).float().to(setup.device)))

    def read(batch: _Labelled) -> list[Tensor]:
        return [(x - mean) @ turn for x, (mean, turn) in zip(raw(batch), maps, strict=True)]

    return read, [len(mean) for mean, _ in maps]


def majority(g: Grammar, settings: Settings = Settings(), setup: Setup = Setup()) -> Scores:
    """The scores of always giving the commonest answer, for each metric its own."""
    batches = list(_test_batches(g, settings, setup))
    constant = [  # the same place on every level, and a boundary nowhere or everywhere
        _scores([_count(b, k, k, k > 0) for b in batches])
        for k in torch.arange(max(2, *map(len, probed_levels(g))), device=setup.device)
    ]
    return {
        metric: {level: max(c[metric][level] for c in constant) for level in constant[0][metric]}
        for metric in METRICS[:3]
    }


def ceiling(g: Grammar, settings: Settings = Settings(), setup: Setup = Setup()) -> dict[int, Rate]:
    """By level, the accuracy at NT ends of the best guess that the prefix alone allows."""
    counts = []
    for b in _test_batches(g, settings, Setup(setup.context)):
        tables = np.stack(parse.symbol_ends(g, list(b.ids[:, 1 : b.real.size(1) + 1].numpy())))
        guess = torch.tensor(np.stack([tables[..., s].argmax(2) for s in probed_levels(g)], 2))
        counts.append(_count(b, guess, guess, b.boundaries))
    return _scores(counts)["ancestors_at_ends"]


def probed_levels(g: Grammar) -> list[list[int]]:
    """The symbols of levels 2 to L - 1."""
    if len(levels := g.require_levels()) < 3:
        raise InputError(f"{g.name} has no level between its root and its terminals")
    return levels[1:-1]


def _label(g: Grammar, ds: list[Derivation], setup: Setup) -> _Labelled:
    """A string that overruns the context is cut short."""
    lengths = np.array([len(d.tokens) for d in ds])
    T, starts = min(lengths.max(), setup.context - 1), (lengths + 2).cumsum() - lengths - 2
    stream = np.concatenate([part for d in ds for part in ([g.bos], d.tokens, [g.eos])])
    ids = stream.take(starts[:, None] + np.arange(min(T + 2, setup.context)), mode="wrap")
    place = np.zeros(len(g.symbols), int)
    for level in probed_levels(g):
        place[level] = np.arange(len(level))
    columns = np.arange(T)
    ancestors = np.stack([place[d.ancestors[1:-1].take(columns, 1, mode="clip").T] for d in ds])
    boundaries = np.stack([d.boundaries[1:-1].take(columns, 1, mode="clip").T for d in ds])
    arrays = (ids, columns < lengths[:, None], ancestors, boundaries)
    return _Labelled(*(torch.from_numpy(a).to(setup.device) for a in arrays))


def _test_batches(g: Grammar, s: Settings, setup: Setup) -> Iterator[_Labelled]:
    for done in progress(range(0, s.samples, 20), desc="scoring"):
        rng = np.random.default_rng([s.seed, 7, done])
        yield _label(g, g.sample_derivations(min(20, s.samples - done), rng), setup)


def _count(batch: _Labelled, anywhere: Tensor, at_ends: Tensor, boundaries: Tensor) -> Tensor:
    """Given the three guesses, each string's hits and tries: (B, METRICS, 2, levels)."""
    ends = batch.boundaries
    real, agree = batch.real[..., None].expand_as(ends), boundaries == ends
    cases = [(anywhere == batch.ancestors, real), (at_ends == batch.ancestors, ends)]
    cases += [(agree, real), (agree, boundaries), (agree, ends)]
    counts = [torch.stack([hit & among & real, among & real], 1) for hit, among in cases]
    return torch.stack(counts, 1).sum(3).cpu()


def _scores(counts: list[Tensor]) -> Scores:
    table = torch.cat(counts).numpy().transpose(1, 3, 2, 0)  # (metrics, levels, 2, strings)
    return {
        metric: {level: _rate(*pair) for level, pair in enumerate(levels, 2)}
        for metric, levels in zip(METRICS, table, strict=True)
    }


def _rate(hits: np.ndarray, tries: np.ndarray) -> Rate:
    """A string's positions err together, so the interval counts them as fewer than they are."""
    if not (n := int(tries.sum())):
        return Rate(0.0, (0.0, 1.0), 0)
    p = float(hits.sum() / n)
    variance = ((hits - p * tries) ** 2).sum() / n**2
    worth = min(n, p * (1 - p) / variance) if variance > 1e-20 else np.count_nonzero(tries)
    return Rate(p, wilson(p * worth, float(worth)), n)
