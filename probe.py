"""Results 4 and 5: do the hidden states hold the parse tree? (section 4, Appendices A.4 and C).

A probe is a linear function of a string's hidden states. It is fitted to name each token's
ancestors s_l(i), and to say whether the token is a boundary b_l(i): the last one under its ancestor
on level l, also called an NT end. If a linear function can do that, the model has built the tree.

The model is any callable from (batch, length) ids to (batch, length, width) states, or to a list
of those with one for each layer:

    scores = probe.measure(model.hidden_states, g)
    scores[-1]["diagonal"]["ancestors_at_ends"][2].value

The script probes a run's layers and snapshots, and shows the baselines beside them:

    python probe.py runs/cfg3b-rot-laptop-seed0
"""

from __future__ import annotations

import json
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import parse
from generate import Setup, check_vocabulary
from grammar import Derivation, Grammar, InputError
from intervals import Interval, percent_text, wilson

if TYPE_CHECKING:
    from model import GPT
    from plots import Grid
    from runs import Run

_log = logging.getLogger("cfglab")

# Shapes: B strings, T tokens, H heads. "levels" are those between the root and the terminals.

MASKS = {"full": math.inf, "tridiagonal": 1, "diagonal": 0}  # the delta of equation 4.3


def probe_logits(
    states: Tensor, f: nn.Linear, positions: Tensor, delta: float, *, mask_first: bool = False
) -> Tensor:
    """The probe's output for one string: from (T, width) states E to (T, outputs) logits G.

        G_i = the sum over heads r and positions k of w[r, i, k] f_r(E_k)             (4.2)
        w[r, i, k] = the softmax over k of <P[r, i], P[r, k]>
        w[r, i, k] is then set to 0 where |i - k| > delta                             (4.3)

    `f` is the H linear maps f_r side by side, and `positions` is P, (H, context, d'). Both are
    fitted. This is attention whose weights depend on the positions alone, so G is linear in E.

    The softmax runs over the whole string, so even with delta = 0 it tells G the string's length.
    `mask_first` departs from the paper to prevent that.
    """
    T = len(states)
    H = len(positions)
    i = torch.arange(T, device=states.device)
    too_far = (i[:, None] - i[None, :]).abs() > delta  # (T, T)

    P = positions[:, :T]  # (H, T, d')
    scores = P @ P.mT  # (H, T, T)
    if mask_first:
        scores = scores.masked_fill(too_far, -math.inf)
    w = scores.softmax(dim=-1)
    w = w.masked_fill(too_far, 0.0)

    values = f(states).view(T, H, -1)  # f_r(E_k): (T, H, outputs)
    return torch.einsum("rik,kro->io", w, values)


@dataclass(frozen=True)
class Settings:
    """A probe's size, and how it is fitted and scored."""

    steps: int = 400
    batch_size: int = 8  # strings in a step
    heads: int = 8  # H
    dim: int = 32  # d', the width of the position vectors
    lr: float = 0.04
    mask_first: bool = False
    samples: int = 500  # fresh strings behind each score
    seed: int = 0


PAPER = Settings(steps=30_000, batch_size=60, heads=16, dim=1024, lr=0.003)  # Appendix A.4


class Probe(nn.Module):
    """The parameters f and P of one probe."""

    def __init__(self, width: int, outputs: int, context: int, delta: float, s: Settings) -> None:
        super().__init__()
        self.heads = s.heads
        self.delta = delta
        self.mask_first = s.mask_first
        self.f = nn.Linear(width, s.heads * outputs)
        nn.init.zeros_(self.f.weight)
        self.positions = nn.Parameter(_window_positions(s.heads, context, s.dim))

    def forward(self, states: Tensor, real: Tensor) -> Tensor:
        """probe_logits for each of (B, T, width) states. `real`, (B, T), is False on padding."""
        return _batched_probe_logits(self, states, real)


# Fitting and scoring.

Hidden = Callable[[Tensor], Tensor | Sequence[Tensor]]  # one layer's states, or several layers'
METRICS = ("ancestors", "ancestors_at_ends", "boundaries", "boundary_precision", "boundary_recall")

# Each use of strings has its own random stream, so no probe is scored on what it was fitted to.
_FITTING_STREAM = 5
_EXAMPLE_STREAM = 6
_SCORING_STREAM = 7
_EXAMPLE_STRINGS = 32
_SCORING_BATCH_SIZE = 20


class Rate(NamedTuple):
    """A share of right answers, its 95% interval, and how many positions it is a share of."""

    value: float
    interval: Interval
    positions: int


Scores = dict[str, dict[int, Rate]]  # by metric, then by level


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
    _check_settings(settings, setup)
    examples = _example_states(hidden, g, settings, setup)
    _warn_if_truncated(g, settings, setup)

    probes = _ProbeSet(examples, _masks_by_layer(masks, len(examples)), g, settings, setup.context)
    probes.to(setup.device)
    _fit(probes, hidden, g, settings, setup, keep)
    return _score(probes, hidden, g, settings, setup)


def probed_levels(g: Grammar) -> list[list[int]]:
    """The symbols of levels 2 to L - 1. The root and the terminals need no probe."""
    levels = g.require_levels()
    if len(levels) < 3:
        raise InputError(f"{g.name} has no level between its root and its terminals")
    return levels[1:-1]


class _Batch(NamedTuple):
    """Strings with their true labels, padded to the longest."""

    ids: Tensor  # (B, up to T + 2): what the model reads
    real: Tensor  # (B, T): False on padding
    ancestors: Tensor  # (B, T, levels): the ancestor's place among its level's symbols
    boundaries: Tensor  # (B, T, levels): False on padding


def _label(g: Grammar, derivations: list[Derivation], setup: Setup) -> _Batch:
    """Derivations as tensors. A string that does not fit the context after BOS is cut short."""
    levels = probed_levels(g)
    place_in_level = np.zeros(len(g.symbols), dtype=np.int64)
    for symbols in levels:
        place_in_level[symbols] = np.arange(len(symbols))

    B = len(derivations)
    T = min(max(len(d.tokens) for d in derivations), setup.context - 1)
    real = np.zeros((B, T), dtype=bool)
    ancestors = np.zeros((B, T, len(levels)), dtype=np.int64)
    boundaries = np.zeros((B, T, len(levels)), dtype=bool)
    for row, d in enumerate(derivations):
        length = min(len(d.tokens), T)
        real[row, :length] = True
        ancestors[row, :length] = place_in_level[d.ancestors[1:-1, :length]].T
        boundaries[row, :length] = d.boundaries[1:-1, :length].T

    # A masked LM reads the padding too. So after BOS, its string and EOS, a row goes on with the
    # batch's next strings, as a row does in training.
    framed = [np.concatenate([[g.bos], d.tokens, [g.eos]]) for d in derivations]
    starts = np.cumsum([0] + [len(string) for string in framed[:-1]])
    columns = np.arange(min(T + 2, setup.context))
    ids = np.concatenate(framed).take(starts[:, None] + columns, mode="wrap")

    arrays = (ids, real, ancestors, boundaries)
    return _Batch(*(torch.from_numpy(array).to(setup.device) for array in arrays))


@torch.no_grad()
def _read_states(hidden: Hidden, batch: _Batch) -> list[Tensor]:
    """Each layer's states at the strings' own tokens, which follow BOS: (B, T, width)."""
    with _autocast(batch.ids.device):
        states = hidden(batch.ids)
    layers = [states] if isinstance(states, Tensor) else list(states)
    _check_shapes(layers, batch.ids)
    T = batch.real.size(1)
    return [layer[:, 1 : T + 1].float() for layer in layers]


def _example_states(hidden: Hidden, g: Grammar, settings: Settings, setup: Setup) -> list[Tensor]:
    """A first look at the model: each layer's states on a few strings, (tokens, width)."""
    check_vocabulary(hidden, g)
    rng = np.random.default_rng([settings.seed, _EXAMPLE_STREAM])
    batch = _label(g, g.sample_derivations(_EXAMPLE_STRINGS, rng), setup)
    try:
        examples = [states[batch.real] for states in _read_states(hidden, batch)]
    except IndexError as error:
        raise InputError(
            f"the model cannot read {g.name}'s strings ({error}); it needs a vocabulary of "
            f"{g.vocab_size} and a context of {setup.context}"
        ) from error
    if not all(states.isfinite().all() for states in examples):
        raise InputError("the model's states hold NaN or infinity; probe an earlier checkpoint")
    return examples


class _Logits(NamedTuple):
    """A probe's outputs, split among the three questions that it answers on each level."""

    ancestors: Sequence[Tensor]  # for each level, (B, T, its symbols)
    ancestors_at_ends: Sequence[Tensor]  # the same, but fitted and scored at NT ends alone
    boundaries: Tensor  # (B, T, levels)


class _ProbeSet(nn.Module):
    """A probe for each layer and mask. They are fitted side by side, to share the model's work.

    They read whitened states. _Whitening, below, changes nothing but how soon they are fitted.
    """

    def __init__(
        self,
        examples: list[Tensor],  # for each layer, some of its states: (tokens, width)
        masks: list[Sequence[str]],  # for each layer
        g: Grammar,
        settings: Settings,
        context: int,
    ) -> None:
        super().__init__()
        self.names = [(layer, mask) for layer in range(len(masks)) for mask in masks[layer]]
        self.whitenings = nn.ModuleList(_Whitening(states) for states in examples)
        # These tell _ProgressFile one model from another.
        self.mean_states = torch.cat([states.mean(dim=0).cpu() for states in examples])

        sizes = [len(symbols) for symbols in probed_levels(g)]
        self.levels = len(sizes)
        self.output_sizes = [*sizes, *sizes, self.levels]  # in the order of _Logits
        outputs = sum(self.output_sizes)
        self.probes = nn.ModuleList()
        with torch.random.fork_rng(devices=[]):  # leaves the caller's random state as it was
            torch.default_generator.manual_seed(settings.seed)
            for layer, mask in self.names:
                width = examples[layer].size(1)
                self.probes.append(Probe(width, outputs, context, MASKS[mask], settings))

    def each_logits(self, states: list[Tensor], real: Tensor) -> Iterator[_Logits]:
        """Each probe's logits, in the order of `names`. One at a time, to save memory."""
        with _autocast(real.device):
            states = [whiten(x) for whiten, x in zip(self.whitenings, states, strict=True)]
        for (layer, _), probe in zip(self.names, self.probes, strict=True):
            with _autocast(real.device):
                logits = probe(states[layer], real)
            *by_level, boundaries = logits.float().split(self.output_sizes, dim=-1)
            yield _Logits(by_level[: self.levels], by_level[self.levels :], boundaries)


def _fit(
    probes: _ProbeSet,
    hidden: Hidden,
    g: Grammar,
    settings: Settings,
    setup: Setup,
    keep: Path | None,
) -> None:
    """Appendix A.4's AdamW, on fresh strings at each step, at a learning rate that falls to 0."""
    optimizer = torch.optim.AdamW(
        probes.parameters(), lr=settings.lr, betas=(0.9, 0.98), weight_decay=0.001, fused=True
    )
    progress = _ProgressFile(keep, probes, optimizer, g, settings, setup)
    steps = range(progress.resume(), settings.steps)
    for step in tqdm(steps, desc="fitting", delay=2, leave=False, mininterval=1):
        rng = np.random.default_rng([settings.seed, _FITTING_STREAM, step])
        batch = _label(g, g.sample_derivations(settings.batch_size, rng), setup)
        states = _read_states(hidden, batch)
        for logits in probes.each_logits(states, batch.real):
            _loss(logits, batch).backward()
        optimizer.param_groups[0]["lr"] = settings.lr * (1 - step / settings.steps)
        optimizer.step()
        optimizer.zero_grad()
        progress.save_if_due(steps_done=step + 1)


def _loss(logits: _Logits, batch: _Batch) -> Tensor:
    """Cross-entropy for the ancestors, and the logistic loss for the boundaries (section 4.1)."""

    def cross_entropy(by_level: Sequence[Tensor]) -> Tensor:
        losses = [
            F.cross_entropy(scores.mT, batch.ancestors[..., level], reduction="none")
            for level, scores in enumerate(by_level)
        ]
        return torch.stack(losses, dim=-1)  # (B, T, levels)

    def mean(losses: Tensor, among: Tensor) -> Tensor:
        """A mean for each level, so that levels count alike however few their ends are."""
        return (losses * among).sum(dim=(0, 1)) / among.sum(dim=(0, 1)).clamp(min=1)

    real = batch.real[..., None]
    logistic = F.softplus(logits.boundaries) - logits.boundaries * batch.boundaries
    ancestors = mean(cross_entropy(logits.ancestors), among=real)
    ancestors_at_ends = mean(cross_entropy(logits.ancestors_at_ends), among=batch.boundaries)
    boundaries = mean(logistic, among=real)
    return (ancestors + ancestors_at_ends + boundaries).sum()


@torch.no_grad()
def _score(
    probes: _ProbeSet, hidden: Hidden, g: Grammar, settings: Settings, setup: Setup
) -> list[dict[str, Scores]]:
    """Take each probe's likeliest answers on fresh strings, and count how many are right."""

    def likeliest(by_level: Sequence[Tensor]) -> Tensor:
        return torch.stack([scores.argmax(dim=-1) for scores in by_level], dim=-1)

    counts: list[list[_Counts]] = [[] for _ in probes.names]
    for batch in _scoring_batches(g, settings, setup):
        states = _read_states(hidden, batch)
        for n, logits in enumerate(probes.each_logits(states, batch.real)):
            ancestors = likeliest(logits.ancestors)
            ancestors_at_ends = likeliest(logits.ancestors_at_ends)
            counts[n].append(_count(batch, ancestors, ancestors_at_ends, logits.boundaries > 0))

    scores: list[dict[str, Scores]] = [{} for _ in probes.whitenings]
    for n, (layer, mask) in enumerate(probes.names):
        scores[layer][mask] = _rates(counts[n])
    return scores


def _scoring_strings(g: Grammar, settings: Settings) -> Iterator[list[Derivation]]:
    """The same strings for every probe and baseline, a batch at a time."""
    for done in range(0, settings.samples, _SCORING_BATCH_SIZE):
        rng = np.random.default_rng([settings.seed, _SCORING_STREAM, done])
        yield g.sample_derivations(min(_SCORING_BATCH_SIZE, settings.samples - done), rng)


def _scoring_batches(g: Grammar, settings: Settings, setup: Setup) -> Iterator[_Batch]:
    with tqdm(total=settings.samples, desc="scoring", delay=2, leave=False, mininterval=1) as bar:
        for derivations in _scoring_strings(g, settings):
            yield _label(g, derivations, setup)
            bar.update(len(derivations))


_Counts = dict[str, tuple[Tensor, Tensor]]  # by metric, the hits and the tries: each (B, levels)


def _count(
    batch: _Batch, ancestors: Tensor, ancestors_at_ends: Tensor, boundaries: Tensor
) -> _Counts:
    """Compare the guesses for the three questions, each (B, T, levels), with the truth."""

    def hits_and_tries(right: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
        return (right & among).sum(dim=1), among.sum(dim=1)

    ends = batch.boundaries
    real = batch.real[..., None].expand_as(ends)
    return {
        "ancestors": hits_and_tries(ancestors == batch.ancestors, among=real),
        "ancestors_at_ends": hits_and_tries(ancestors_at_ends == batch.ancestors, among=ends),
        "boundaries": hits_and_tries(boundaries == ends, among=real),
        "boundary_precision": hits_and_tries(ends, among=boundaries & real),
        "boundary_recall": hits_and_tries(boundaries, among=ends),
    }


def _rates(batches: list[_Counts]) -> Scores:
    scores: Scores = {}
    for metric in METRICS:
        hits = torch.cat([counts[metric][0] for counts in batches]).cpu().numpy()
        tries = torch.cat([counts[metric][1] for counts in batches]).cpu().numpy()
        columns = range(hits.shape[1])  # column 0 is level 2
        scores[metric] = {n + 2: _rate(hits[:, n], tries[:, n]) for n in columns}
    return scores


def _rate(hits: np.ndarray, tries: np.ndarray) -> Rate:
    """The share of hits, from each string's counts.

    The positions of one string tend to be right or wrong together. So the interval rests on an
    effective sample size: the number of independent tries whose share would vary as much.
    """
    positions = int(tries.sum())
    if positions == 0:
        return Rate(0.0, (0.0, 1.0), 0)
    share = float(hits.sum() / positions)
    variance = float(((hits - share * tries) ** 2).sum()) / positions**2  # of the share
    if variance > 1e-20:
        sample_size = min(positions, share * (1 - share) / variance)
    else:  # every string has the same share, so count each as one try
        sample_size = int(np.count_nonzero(tries))
    return Rate(share, wilson(share * sample_size, sample_size), positions)


# Three baselines, which say whether a probe's score is high.


def majority(g: Grammar, settings: Settings = Settings(), setup: Setup = Setup()) -> Scores:
    """The scores of always giving the commonest answer, for each metric and level its own."""
    _check_settings(settings, setup)
    batches = list(_scoring_batches(g, settings, setup))

    def always(place: int, *, boundary: bool) -> Scores:
        counts = []
        for batch in batches:
            ancestors = torch.full_like(batch.ancestors, place)
            boundaries = torch.full_like(batch.boundaries, boundary)
            counts.append(_count(batch, ancestors, ancestors, boundaries))
        return _rates(counts)

    most_symbols = max(len(symbols) for symbols in probed_levels(g))
    tried = [always(place, boundary=False) for place in range(most_symbols)]
    tried.append(always(0, boundary=True))
    best: Scores = {}
    for metric in ("ancestors", "ancestors_at_ends", "boundaries"):
        levels = tried[0][metric]
        best[metric] = {level: max(scores[metric][level] for scores in tried) for level in levels}
    return best


def ceiling(g: Grammar, settings: Settings = Settings(), setup: Setup = Setup()) -> dict[int, Rate]:
    """By level, the accuracy at NT ends of the best guess that the prefix alone allows.

    A causal model's state has seen only the prefix, so this bounds its diagonal probe.
    """
    _check_settings(settings, setup)
    counts = []
    for batch in _scoring_batches(g, settings, replace(setup, device="cpu")):
        lengths = batch.real.sum(dim=1).tolist()
        strings = [batch.ids[row, 1 : n + 1].cpu().numpy() for row, n in enumerate(lengths)]
        guesses = torch.zeros_like(batch.ancestors)
        # table[i, a] is the probability, given the tokens up to i, that symbol a ends at token i.
        for row, table in enumerate(parse.symbol_ends(g, strings)):
            for n, symbols in enumerate(probed_levels(g)):
                guesses[row, : lengths[row], n] = torch.from_numpy(table[:, symbols].argmax(axis=1))
        counts.append(_count(batch, guesses, guesses, batch.boundaries))
    return _rates(counts)["ancestors_at_ends"]


def untrained(model: GPT, seed: int = 0) -> GPT:
    """The same architecture with random weights, to be probed as a control."""
    from model import GPT

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        control = GPT(model.config)
        for weights in control.parameters():
            # The modern block's output matrices start at 0, which would hide all other tokens.
            if weights.dim() == 2 and not weights.any():
                nn.init.normal_(weights, std=weights.size(1) ** -0.5)
    return control.to(next(model.parameters()).device).eval()


# Speed. Nothing in this part changes what a probe can express.


def _batched_probe_logits(probe: Probe, states: Tensor, real: Tensor) -> Tensor:
    """probe_logits for B padded strings at once: (B, T, width) to (B, T, outputs).

    A softmax is exp(score) over a sum. The numerators are the same for every string, and only the
    sums depend on its length. So one product serves the whole batch, and the division comes last.
    """
    B, T, _ = states.shape
    H = probe.heads
    P = probe.positions[:, :T]
    scores = (P @ P.mT).float()  # (H, T, T)
    if probe.mask_first:
        i = torch.arange(T, device=states.device)
        too_far = (i[:, None] - i[None, :]).abs() > probe.delta
        scores = scores.masked_fill(too_far, -math.inf)
    largest = scores.detach().amax(dim=-1, keepdim=True)
    numerators = (scores - largest).exp()  # (H, T, T)
    sums = numerators @ real.T.float()  # over each string's own positions: (H, T, B)
    sums = sums.clamp(min=1e-15)  # with mask_first, a row of padding sums to 0

    values = probe.f(states) * real[..., None]  # (B, T, H * outputs)
    values = values.view(B, T, H, -1).permute(2, 1, 0, 3)  # (H, T, B, outputs)
    values = values.flatten(2)  # (H, T, B * outputs)
    if probe.delta >= T:
        mixed = numerators @ values
    else:
        mixed = _banded_product(numerators, values, int(probe.delta))
    by_head = mixed.view(H, T, B, -1) / sums[..., None]  # (H, T, B, outputs)
    return by_head.sum(dim=0).transpose(0, 1)


def _banded_product(w: Tensor, values: Tensor, delta: int) -> Tensor:
    """w @ values, as if w[:, i, k] were 0 for |i - k| > delta. It reads just those diagonals."""
    T = w.size(1)
    # With delta zeros on each side of k, diagonal n of w pairs position i with k = i + n - delta.
    w = F.pad(w, (delta, delta))  # (H, T, T + 2 delta)
    values = F.pad(values, (0, 0, delta, delta))  # (H, T + 2 delta, columns)
    product = w.diagonal(dim1=1, dim2=2)[..., None] * values[:, :T]
    for n in range(1, 2 * delta + 1):
        diagonal = w.diagonal(offset=n, dim1=1, dim2=2)  # (H, T)
        product = product + diagonal[..., None] * values[:, n : n + T]
    return product


def _window_positions(heads: int, context: int, dim: int) -> Tensor:
    """A first P, (H, context, d'), with which each head attends to a window around i.

    P[r, i] holds the cosines and sines of i times some random frequencies. Then <P[r, i], P[r, k]>
    is a sum of cosines of i - k: it peaks at k = i, and fades the sooner the higher they are.
    """
    peak = 12
    window_widths = torch.logspace(0, 2.2, heads)  # from 1 token to about 160
    frequencies = torch.randn(heads, 1, dim) / window_widths[:, None, None]
    angles = torch.arange(context)[:, None] * frequencies  # (H, context, d')
    waves = torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(2)  # cos, sin, cos, sin, ...
    pairs = dim / 2  # each pair adds cos² + sin² = 1 to <P[r, i], P[r, i]>
    return waves[..., :dim] * (peak / pairs) ** 0.5


class _Whitening(nn.Module):
    """A fixed affine map that gives states like the examples mean 0 and covariance 1.

    A probe's f could absorb it, but is fitted in far fewer steps behind it.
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
        return (states - self.mean) @ self.matrix


def _autocast(device: torch.device) -> AbstractContextManager:
    """Matrix products in bfloat16, on a GPU that has it."""
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.autocast("cuda", dtype=torch.bfloat16)
    return nullcontext()


# Resuming a long fit.

_LEAST_SECONDS_BETWEEN_SAVES = 30
_SHARE_OF_TIME_FOR_SAVING = 0.02  # at the paper's size the file is over a gigabyte


class _ProgressFile:
    """Saves the probes and their optimiser from time to time. Without a path, it does nothing."""

    def __init__(
        self,
        path: Path | None,
        probes: _ProbeSet,
        optimizer: torch.optim.Optimizer,
        g: Grammar,
        settings: Settings,
        setup: Setup,
    ) -> None:
        self.path = path
        self.probes = probes
        self.optimizer = optimizer
        self.steps = settings.steps
        self.next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN_SAVES
        self.about = repr((asdict(settings), probes.names, setup.context, g.to_text()))

    def resume(self) -> int:
        """Load the file if it holds this very fit, and return the number of steps done."""
        if self.path is None or not self.path.exists():
            return 0
        with open(self.path, "rb") as file:
            try:
                saved = torch.load(file, map_location="cpu", weights_only=True)
                same_settings = saved["about"] == self.about
            except Exception:  # a bad file can make torch.load raise almost anything
                raise InputError(
                    f"{self.path} is damaged, or is not a probe's progress; delete it to fit again"
                ) from None
        if not same_settings or not self._is_same_model(saved["mean_states"]):
            _log.warning(f"{self.path} is of another model, settings or version; fitting afresh")
            return 0
        self.probes.load_state_dict(saved["probes"])
        self.optimizer.load_state_dict(saved["optimizer"])
        return saved["step"]

    def _is_same_model(self, mean_states: Tensor) -> bool:
        """The model is only a callable, so it is recognised by its states on the same strings."""
        ours = self.probes.mean_states
        return ours.shape == mean_states.shape and torch.allclose(ours, mean_states, atol=1e-5)

    def save_if_due(self, steps_done: int) -> None:
        started = time.monotonic()
        if self.path is None or (started < self.next_save and steps_done < self.steps):
            return
        state = {
            "about": self.about,
            "mean_states": self.probes.mean_states,
            "probes": self.probes.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "step": steps_done,
        }
        partial = self.path.with_name(f"{self.path.name}.partial")
        try:  # write beside the old file and then swap, so that there is always a whole one
            with open(partial, "wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        except (OSError, RuntimeError):  # torch.save reports a full disk as a RuntimeError
            _log.warning(f"could not write {self.path}; the fit goes on, but cannot be resumed")
            self.path = None
        finally:
            with suppress(OSError):
                partial.unlink()
        cost = time.monotonic() - started
        wait = max(_LEAST_SECONDS_BETWEEN_SAVES, cost / _SHARE_OF_TIME_FOR_SAVING)
        self.next_save = time.monotonic() + wait


# What measure() refuses, and what it warns of.


def _check_settings(settings: Settings, setup: Setup) -> None:
    for name in ("batch_size", "heads", "dim", "samples"):
        if getattr(settings, name) < 1:
            raise InputError(f"a probe's {name} is 1 or more, not {getattr(settings, name)}")
    if setup.context < 2:
        raise InputError(f"a context of {setup.context} has no room for a token after BOS")


def _check_shapes(layers: list[Tensor], ids: Tensor) -> None:
    shapes = [tuple(getattr(layer, "shape", ())) for layer in layers]
    if not layers or any(shape[:-1] != tuple(ids.shape) for shape in shapes):
        raise InputError(
            f"the model gave the shapes {shapes} for ids of shape {tuple(ids.shape)}; a probe "
            "needs (batch, length, width) states, or a list of those"
        )


def _masks_by_layer(
    masks: Sequence[str] | Mapping[int, Sequence[str]], layers: int
) -> list[Sequence[str]]:
    if not isinstance(masks, Mapping):
        masks = dict.fromkeys(range(layers), masks)
    for layer in range(layers):
        if layer not in masks:
            raise InputError(f"`masks` needs a list for each layer, and has none for layer {layer}")
        if not set(masks[layer]) <= set(MASKS):
            raise InputError(f"masks are a list out of {list(MASKS)}, not {masks[layer]!r}")
    return [masks[layer] for layer in range(layers)]


def _count_truncated(g: Grammar, settings: Settings, setup: Setup) -> int:
    """How many of the strings that are scored do not fit the context after BOS."""
    lengths = [len(d.tokens) for batch in _scoring_strings(g, settings) for d in batch]
    return sum(1 + length > setup.context for length in lengths)


def _warn_if_truncated(g: Grammar, settings: Settings, setup: Setup) -> None:
    truncated = _count_truncated(g, settings, setup)
    if truncated:
        _log.warning(
            f"warning: {truncated:,} of {settings.samples:,} strings overran the context of "
            f"{setup.context}; the probes' scores cover the tokens that fit"
        )


# The idea ends here. The rest is the script: it probes a run folder, prints and draws.


@dataclass(frozen=True)
class ProbeConfig:
    run: str = field(metadata={"help": "a run folder", "positional": True})
    layer: int | None = field(
        default=None,
        metadata={"help": "the block to read; 0 is the embeddings (default: the last)", "least": 0},
    )
    all_layers: bool = field(
        default=True, metadata={"help": "also probe every other layer, as in Figure 20"}
    )
    all_snapshots: bool = field(
        default=True, metadata={"help": "also probe the run's snapshots, as in Figure 21"}
    )
    sweep_mask: Literal["full", "tridiagonal", "diagonal"] = field(
        default="full",
        metadata={"help": "the mask under which the other layers and the snapshots are probed"},
    )
    preset: Literal["quick", "paper"] = field(
        default="quick",
        metadata={
            "help": "sets --steps, --batch_size, --heads, --dim and --lr; paper is Appendix A.4"
        },
    )
    steps: int | None = field(
        default=None, metadata={"help": "optimiser steps for each probe", "least": 1}
    )
    batch_size: int | None = field(default=None, metadata={"help": "strings in a step", "least": 1})
    heads: int | None = field(default=None, metadata={"help": "the probe's heads, H", "least": 1})
    dim: int | None = field(
        default=None, metadata={"help": "the width of its position vectors, d'", "least": 1}
    )
    lr: float | None = field(default=None, metadata={"help": "its peak learning rate", "least": 0})
    mask_first: bool = field(
        default=False, metadata={"help": "mask before the softmax, so that no length can leak in"}
    )
    samples: int | None = field(
        default=None,
        metadata={"help": "fresh strings behind each score (default: up to 500)", "least": 1},
    )
    seed: int = field(
        default=0,
        metadata={"help": "fixes the strings, the probes and the untrained control", "least": 0},
    )
    device: str = field(default="auto", metadata={"help": "cpu, cuda, cuda:N or mps"})
    json: bool = field(default=False, metadata={"help": "print JSON in place of the tables"})
    checkpoint: str = field(
        default="best", metadata={"help": "best, last, or a snapshot such as step100"}
    )
    out: str | None = field(
        default=None, metadata={"help": "the folder for the results (default: in the run's)"}
    )


def _settings(config: ProbeConfig, model: GPT) -> Settings:
    """The preset's settings, under those that the flags give. A slow model gets fewer strings."""
    from evaluate import affordable

    if config.preset == "paper":
        preset = PAPER
    elif next(model.parameters()).is_cuda:
        preset = Settings(steps=2000, batch_size=32, heads=16, dim=64)
    else:
        preset = Settings()
        strings = affordable(model, most=preset.steps * preset.batch_size, operations=1e13)
        preset = replace(preset, steps=max(100, strings // preset.batch_size))
    preset = replace(preset, samples=affordable(model, most=preset.samples))
    flags = {f.name: getattr(config, f.name) for f in fields(Settings)}
    return replace(preset, **{name: value for name, value in flags.items() if value is not None})


def _load_snapshots(run: Run) -> dict[int, GPT]:
    """The run's other snapshots by step, on the CPU."""
    import runs

    models = {}
    for step in runs.snapshots(run.folder):
        if step != run.step:
            try:
                models[step] = runs.load(run.folder, checkpoint=f"step{step}").model
            except InputError:
                path = run.folder / f"step{step}.pt"
                raise InputError(
                    f"{path} is damaged, or holds another model; delete it, or pass "
                    "--no-all_snapshots"
                ) from None
    return models


def _warn_if_ambiguous(g: Grammar) -> None:
    """Where a string has several parses, its labels cannot be known from the string."""
    strings = g.sample(100, np.random.default_rng(0))
    share = np.mean([count > 1 for count in parse.count_parses(g, strings, exact=False)])
    if share > 0.1:
        _log.warning(
            f"warning: {share:.0%} of 100 strings of {g.name} have more than one parse, so no "
            "probe can get every label right"
        )


def _study(run: Run, config: ProbeConfig, out: Path) -> dict[str, Any]:
    """All that probe.json holds, with a Rate in the place of each fraction."""
    from cli import notice
    from evaluate import setup_for

    g = run.grammar
    settings = _settings(config, run.model)
    setup = setup_for(run.model)
    last_layer = len(run.model.blocks)
    layer = last_layer if config.layer is None else config.layer
    if layer > last_layer:
        raise InputError(f"--layer is at most {last_layer} for this model")
    probed_levels(g)  # refuses a grammar that has none
    # Read now, so that a damaged one is found before the long fit, and none can change during it.
    snapshots = _load_snapshots(run) if config.all_snapshots else {}
    _warn_if_ambiguous(g)
    with suppress(OSError):  # the result is printed even if it cannot be saved
        out.mkdir(parents=True, exist_ok=True)

    def probe_model(name: str, model: GPT, masks: dict[int, list[str]]) -> dict[int, dict]:
        """The scores by layer and mask, for the layers and masks given."""
        notice(f"probing {name}, at layer {', '.join(map(str, masks))}")

        def hidden(ids: Tensor) -> list[Tensor]:
            states = model.hidden_states(ids)
            return [states[n] for n in masks]

        keep = out / f".probe-{name.replace(' ', '')}-{layer}-{len(masks)}.pt"
        scores = measure(hidden, g, dict(enumerate(masks.values())), settings, setup, keep)
        return dict(zip(masks, scores, strict=True))

    sweep_mask = config.sweep_mask
    all_masks = {layer: list(MASKS)}
    other_layers: dict[int, list[str]] = {}
    if config.all_layers:
        other_layers = {n: [sweep_mask] for n in range(last_layer + 1) if n != layer}
    by_layer = probe_model(f"step {run.step}", run.model, all_masks | other_layers)
    trained = by_layer[layer]
    control = probe_model("untrained", untrained(run.model, settings.seed), all_masks)[layer]
    by_step = {run.step: trained}
    for step in list(snapshots):
        model = snapshots.pop(step).to(setup.device)  # popped, so that one at a time is on a GPU
        by_step[step] = probe_model(f"step {step}", model, {layer: [sweep_mask]})[layer]

    result: dict[str, Any] = {
        "run": config.run,
        "data": g.name,
        "step": run.step,
        "layer": layer,
        "settings": asdict(settings),
        "sweep_mask": sweep_mask,
        "truncated": _count_truncated(g, settings, setup),
        "ceiling": ceiling(g, settings, setup),
    }
    for metric, rates in majority(g, settings, setup).items():
        result[f"majority_{metric}"] = rates
    for metric in METRICS:
        result[metric] = {mask: trained[mask][metric] for mask in MASKS}
        result[f"untrained_{metric}"] = {mask: control[mask][metric] for mask in MASKS}
    result["layers"] = {n: by_layer[n][sweep_mask] for n in sorted(by_layer)}
    result["snapshots"] = {step: by_step[step][sweep_mask] for step in sorted(by_step)}
    return result


def _as_json(result: dict[str, Any]) -> dict[str, Any]:
    """Each Rate becomes its value. "intervals" and "positions" repeat the layout for the rest."""

    def take(part: str, entry: Any) -> Any:
        if isinstance(entry, dict):
            return {key: take(part, inner) for key, inner in entry.items()}
        return getattr(entry, part) if isinstance(entry, Rate) else entry

    tables = {key: entry for key, entry in result.items() if isinstance(entry, dict)}
    del tables["settings"]
    return {
        **take("value", result),
        "intervals": take("interval", tables),
        "positions": take("positions", tables),
    }


_Table = dict[str, dict[int, Rate]]  # by the row's label, then by level


class _Figure(NamedTuple):
    name: str  # the file is probe_NAME.png
    title: str
    tables: dict[str, _Table]  # by metric


def _figures(result: dict[str, Any]) -> list[_Figure]:
    """The paper's Figures 5, 7 and 19, and if there is a sweep, 20 and 21."""

    def title(subject: str, metric: str, mask: str) -> str:
        trained = min(result[metric][mask].values())
        control = min(result[f"untrained_{metric}"][mask].values())
        return (
            f"{subject}, {result['data']}: at layer {result['layer']} the {mask} probe's worst "
            f"level scores {trained.value:.1%}, against {control.value:.1%} untrained"
        )

    figures = []
    boundary_metrics = ["boundaries", "boundary_precision", "boundary_recall"]
    for name, subject, metrics, title_mask in [
        ("ancestors", "Ancestors at every position", ["ancestors"], "full"),
        ("ends", "Ancestors at NT ends", ["ancestors_at_ends"], "diagonal"),
        ("boundaries", "Boundaries", boundary_metrics, "full"),
    ]:
        tables = {metric: result[metric] | _baselines(result, metric, MASKS) for metric in metrics}
        figures.append(_Figure(name, title(subject, metrics[0], title_mask), tables))

    mask = result["sweep_mask"]
    for name, unit in [("layers", "layer"), ("snapshots", "step")]:
        if len(result[name]) > 1:
            tables = {}
            for metric in METRICS:
                rows = {f"{unit} {n}": scores[metric] for n, scores in result[name].items()}
                tables[metric] = rows | _baselines(result, metric, [mask])
            subject = f"The {mask} probe by {unit}"
            figures.append(_Figure(name, title(subject, "ancestors", mask), tables))
    return figures


def _baselines(result: dict[str, Any], metric: str, masks: Collection[str]) -> _Table:
    rows = {f"untrained, {mask}": result[f"untrained_{metric}"][mask] for mask in masks}
    if f"majority_{metric}" in result:
        rows["majority guess"] = result[f"majority_{metric}"]
    if metric == "ancestors_at_ends" and "diagonal" in masks:
        rows["ceiling, diagonal"] = result["ceiling"]
    return rows


def _grid(table: _Table) -> Grid:
    """The table in percent. A rate over no positions stays blank."""
    from plots import Grid

    values = []
    texts = []
    for row in table.values():
        rates = row.values()
        values.append([100 * rate.value if rate.positions else np.nan for rate in rates])
        texts.append([percent_text(r.value, r.interval) if r.positions else "" for r in rates])
    levels = next(iter(table.values()))
    return Grid(values, list(table), [f"NT{level}" for level in levels], texts)


def _as_text(result: dict[str, Any], *, causal: bool) -> str:
    import plots

    heading = (
        f"{result['run']}: {result['data']}, step {result['step']:,}, layer {result['layer']}; "
        f"{result['settings']['samples']:,} fresh strings; ± covers the 95% interval"
    )
    if result["truncated"]:
        heading += f"\n{result['truncated']:,} strings overran the context; scores cover what fits"
    if not causal:
        heading += "\nthe ceiling is a causal model's, and this masked LM may pass it"
    parts = [heading]
    for figure in _figures(result):
        for metric, table in figure.tables.items():
            parts.append(plots.table(f"{metric.replace('_', ' ')}, %", _grid(table)))
    return "\n\n".join(parts)


def _draw(result: dict[str, Any], folder: Path) -> None:
    import plots

    for figure in _figures(result):
        panels = {}
        for metric, table in figure.tables.items():
            panels[metric.replace("_", " ")] = _grid(table)._replace(texts=None)  # no intervals
        path = folder / f"probe_{figure.name}.png"
        plots.heat_maps(
            path, figure.title, panels, x="level", y="", unit="%", limits=(0, 100), across=2
        )


def main() -> None:
    import machine
    import runs
    from cli import read_flags

    config = ProbeConfig(**read_flags(ProbeConfig, __doc__))
    machine.tune_cpu()
    device = machine.pick_device(config.device)
    analysis = runs.open_analysis("probe", config.run, asdict(config), device)
    result = _study(analysis.run, config, analysis.out)
    saved = _as_json(result)
    try:
        with runs.saving(analysis, saved) as folder:
            _draw(result, folder)
    finally:
        causal = analysis.run.model.config.causal
        print(json.dumps(saved) if config.json else _as_text(result, causal=causal))
        with suppress(OSError):
            for progress_file in analysis.out.glob(".probe-*.pt*"):
                progress_file.unlink()


if __name__ == "__main__":
    from cli import run_script

    run_script(main)
