"""Results 4 and 5: do the hidden states hold the parse tree? (section 4, Appendices A.4 and C).

A probe is a linear function of a string's hidden states. It is fitted to name each token's
ancestors s_l(i), and to say whether the token is a boundary b_l(i): the last one under its ancestor
on level l, also called an NT end. If a linear function can do that, the model has built the tree.

The model is any callable from (batch, length) ids to (batch, length, width) states, or to a list
of those with one for each layer. A model from the transformers library is taken as it is.

    scores = probe.measure(model.hidden_states, g)
    scores[-1]["diagonal"]["ancestors_at_ends"][2].value

The script probes a run's layers and snapshots. Its tables and figures are in linear_probe.py.

    python probe.py runs/cfg3b-rot-laptop-seed0
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from cfglab import parse
from cfglab.generate import Setup, adapt, check_vocabulary
from cfglab.grammar import Derivation, Grammar, InputError
from cfglab.intervals import Interval, wilson

if TYPE_CHECKING:
    from cfglab.model import GPT

# Shapes: B strings, T tokens, H heads of the probe.


def probe_logits(
    states: Tensor, f: nn.Linear, positions: Tensor, delta: float, *, mask_first: bool = False
) -> Tensor:
    """The probe's output for one string: from (T, width) states E to (T, outputs) logits G.

        G_i = the sum over heads r and positions k of w[r, i, k] f_r(E_k)             (4.2)
        w[r, i, k] = the softmax over k of <P[r, i], P[r, k]>
        w[r, i, k] is then set to 0 where |i - k| > delta                             (4.3)

    `f` is the H linear maps f_r side by side, and `positions` is P, (H, context, d'). Both are
    fitted. This is attention whose weights depend on the positions alone, so G is linear in E.

    The softmax divides by a sum over all T positions. So even with delta = 0, w depends on the
    string's length, and G can use that. `mask_first` departs from the paper to prevent it.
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
    by_head = w @ values.transpose(0, 1)  # the sum over k: (H, T, outputs)
    return by_head.sum(dim=0)  # the sum over r


MASKS = {"full": math.inf, "tridiagonal": 1, "diagonal": 0}  # the paper's names for each delta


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
    one_sided: bool = False  # whether the full probe has fixed windows: see _OneSidedProbe


PAPER = Settings(steps=30_000, batch_size=60, heads=16, dim=1024, lr=0.003)  # Appendix A.4


class Probe(nn.Module):
    """The parameters f and P of one probe. At first, each head attends to a window around i."""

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


class _OneSidedProbe(nn.Module):
    """A full probe whose weights w are fixed: each head looks only ahead of i, or only behind it.

    A token's ancestor is named at the next NT end, and the last one is of no use. Fitted position
    vectors are slow to tell those apart, since <P[i], P[k]> is symmetric. A head that looks ahead
    has

        score[i, k] = -(k - i) / reach     if k >= i
                      -(i - k) * steep     if k < i

    That is -a |k - i| + b (k - i) for some a > 0 and b. Some P gives any such score, plus a term
    in i alone, which the softmax ignores. So this is a special case of probe_logits.
    """

    numerators: Tensor
    gains: Tensor

    def __init__(self, width: int, outputs: int, context: int, s: Settings) -> None:
        super().__init__()
        # Each head's reach: its weights fall by a factor of e over so many tokens.
        ahead = torch.logspace(-0.5, 2, s.heads)  # from 0.3 to 100
        behind = torch.logspace(0, 1.7, s.heads // 2)  # from 1 to 50
        i = torch.arange(context)
        offset = i[None, :] - i[:, None]  # k - i: (context, context)
        scores = [_one_sided_scores(offset, reach) for reach in ahead]
        scores += [_one_sided_scores(-offset, reach) for reach in behind]
        self.register_buffer("numerators", torch.stack(scores).exp(), persistent=False)

        # A mean over n states varies about sqrt(n) times less than one does, and would need an f
        # that much larger. A fixed gain spares the fit that work. Its factor was found by trial.
        reaches = torch.cat([ahead, behind])
        self.register_buffer("gains", 2.5 * reaches.sqrt(), persistent=False)
        self.f = nn.Linear(width, len(scores) * outputs)
        nn.init.zeros_(self.f.weight)
        nn.init.zeros_(self.f.bias)

    def forward(self, states: Tensor, real: Tensor) -> Tensor:
        T = states.size(1)
        by_head = _attend(self.numerators[:, :T, :T], self.f(states), real, delta=math.inf)
        # The sum over the heads h of gains[h] * by_head[h], turned to (B, T, outputs).
        return torch.einsum("h,htbo->bto", self.gains, by_head)


def _one_sided_scores(offset: Tensor, reach: Tensor) -> Tensor:
    """They fall slowly where the offset is positive, and steeply where it is negative."""
    steep = 10
    return torch.where(offset >= 0, -offset / reach, steep * offset)


# Fitting and scoring.

Hidden = Callable[[Tensor], Tensor | Sequence[Tensor]]  # one layer's states, or several layers'
METRICS = (
    "ancestors",  # how often s_l(i) is right, over all tokens (Result 4)
    "ancestors_at_ends",  # the same, over the NT ends of level l (Result 5)
    "boundaries",  # how often b_l(i) is right
    "boundary_precision",  # the share of the guessed NT ends that are true
    "boundary_recall",  # the share of the true NT ends that are guessed
)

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


Scores = dict[str, dict[int, Rate]]  # by metric, then by level; the root is level 1


def measure(
    hidden: Hidden,
    g: Grammar,
    masks: Sequence[str] | Mapping[int, Sequence[str]] = tuple(MASKS),
    settings: Settings = Settings(),
    setup: Setup = Setup(),
    keep: Path | None = None,
) -> list[dict[str, Scores]]:
    """Fit a probe for each layer and mask, and score it on fresh strings: scores[layer][mask].

    To give each layer its own masks, pass them as {0: ["diagonal"], 1: ["full"]}. `keep` is a file
    in which to save progress, so that the same call on the same model resumes an interrupted fit.
    """
    hidden, setup = adapt(hidden, setup, output="hidden_states")
    _check_settings(settings, setup)
    examples = _example_states(hidden, g, settings, setup)
    _warn_if_truncated(g, settings, setup)
    masks_by_layer = _masks_by_layer(masks, layers=len(examples))

    probes = _ProbeSet(examples, masks_by_layer, g, settings, setup.context).to(setup.device)
    _fit(probes, hidden, g, settings, setup, keep)
    return _score(probes, hidden, g, settings, setup)


def probed_levels(g: Grammar) -> list[list[int]]:
    """The symbols of levels 2 to L - 1. Level 1, the root, and L, the terminals, need no probe."""
    levels = g.require_levels()
    if len(levels) < 3:
        raise InputError(f"{g.name} has no level between its root and its terminals")
    return levels[1:-1]


class _Batch(NamedTuple):
    """Strings with their true labels on the probed levels, padded to the longest."""

    ids: Tensor  # (B, up to T + 2): what the model reads
    real: Tensor  # (B, T): True on a string's own tokens, False on padding
    ancestors: Tensor  # (B, T, levels): s_l(i), as its place among the symbols of level l
    boundaries: Tensor  # (B, T, levels): b_l(i), and False on padding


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
        symbol_ids = d.ancestors[1:-1, :length]  # without the root and terminals: (levels, length)
        real[row, :length] = True
        ancestors[row, :length] = place_in_level[symbol_ids].T
        boundaries[row, :length] = d.boundaries[1:-1, :length].T

    ids = _input_ids(g, derivations, width=min(T + 2, setup.context))
    tensors = [torch.from_numpy(x).to(setup.device) for x in (ids, real, ancestors, boundaries)]
    return _Batch(*tensors)


def _input_ids(g: Grammar, derivations: list[Derivation], width: int) -> np.ndarray:
    """A row for each string, filled up with the strings that follow it.

    A masked LM also reads what comes after a string, and in training that was more text.

    strings   a a b      rows   BOS a a   b   EOS
              b                 BOS b EOS BOS a
    """
    framed = [np.concatenate([[g.bos], d.tokens, [g.eos]]) for d in derivations]
    text = np.concatenate(framed)
    starts = np.flatnonzero(text == g.bos)
    places = starts[:, None] + np.arange(width)  # (B, width)
    return text[places % len(text)]  # after the last string comes the first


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
    """Each layer's states on a few strings, (tokens, width), to size and whiten the probes by."""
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

    Each layer's states are first whitened: mapped linearly to mean 0 and covariance 1. A probe's
    f could do that itself, so it changes only how many steps the fit needs.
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
        self.layers = len(examples)
        self.layers_and_masks = [(n, mask) for n in range(self.layers) for mask in masks[n]]
        self.whitenings = nn.ModuleList(_Whitening(states) for states in examples)

        sizes = [len(symbols) for symbols in probed_levels(g)]
        self.levels = len(sizes)
        self.output_sizes = [*sizes, *sizes, self.levels]  # in the order of _Logits
        outputs = sum(self.output_sizes)
        self.probes = nn.ModuleList()
        with torch.random.fork_rng(devices=[]):  # leaves the caller's random state as it was
            torch.default_generator.manual_seed(settings.seed)
            for layer, mask in self.layers_and_masks:
                width = examples[layer].size(1)
                if settings.one_sided and mask == "full":
                    self.probes.append(_OneSidedProbe(width, outputs, context, settings))
                else:
                    self.probes.append(Probe(width, outputs, context, MASKS[mask], settings))

    def each_logits(self, states: list[Tensor], real: Tensor) -> Iterator[_Logits]:
        """Each probe's logits, in the order of `layers_and_masks`, one at a time to save memory."""
        with _autocast(real.device):
            states = [whiten(x) for whiten, x in zip(self.whitenings, states, strict=True)]
        for (layer, _), probe in zip(self.layers_and_masks, self.probes, strict=True):
            with _autocast(real.device):
                logits = probe(states[layer], real)
            parts = logits.float().split(self.output_sizes, dim=-1)
            yield _Logits(
                ancestors=parts[: self.levels],
                ancestors_at_ends=parts[self.levels : -1],
                boundaries=parts[-1],
            )


def _fit(
    probes: _ProbeSet,
    hidden: Hidden,
    g: Grammar,
    settings: Settings,
    setup: Setup,
    keep: Path | None,
) -> None:
    """AdamW on fresh strings at each step (Appendix A.4). We let the learning rate fall to 0."""
    optimizer = torch.optim.AdamW(
        probes.parameters(), lr=settings.lr, betas=(0.9, 0.98), weight_decay=0.001, fused=True
    )
    progress = None
    first_step = 0
    if keep is not None:
        from cfglab.linear_probe import _ProgressFile

        progress = _ProgressFile(keep, probes, optimizer, g, settings, setup)
        first_step = progress.resume()

    steps = range(first_step, settings.steps)
    for step in tqdm(steps, desc="fitting", delay=2, leave=False, mininterval=1):
        rng = np.random.default_rng([settings.seed, _FITTING_STREAM, step])
        batch = _label(g, g.sample_derivations(settings.batch_size, rng), setup)
        states = _read_states(hidden, batch)
        for logits in probes.each_logits(states, batch.real):
            _loss(logits, batch).backward()
        optimizer.param_groups[0]["lr"] = settings.lr * (1 - step / settings.steps)
        optimizer.step()
        optimizer.zero_grad()
        if progress is not None:
            progress.save_if_due(steps_done=step + 1)


def _loss(logits: _Logits, batch: _Batch) -> Tensor:
    """Cross-entropy for the ancestors, and the logistic loss for the boundaries (section 4.1)."""

    def cross_entropy(by_level: Sequence[Tensor]) -> Tensor:
        losses = []
        for level, scores in enumerate(by_level):
            scores = scores.transpose(1, 2)  # torch wants the classes second: (B, symbols, T)
            losses.append(F.cross_entropy(scores, batch.ancestors[..., level], reduction="none"))
        return torch.stack(losses, dim=-1)  # (B, T, levels)

    def mean(losses: Tensor, among: Tensor) -> Tensor:
        """A mean for each level, so that levels count alike however few their ends are."""
        return (losses * among).sum(dim=(0, 1)) / among.sum(dim=(0, 1)).clamp(min=1)

    real = batch.real[..., None]
    z = logits.boundaries
    logistic = F.softplus(z) - z * batch.boundaries  # log(1 + e^z) - z b = -log P(b)
    ancestors = mean(cross_entropy(logits.ancestors), among=real)
    ancestors_at_ends = mean(cross_entropy(logits.ancestors_at_ends), among=batch.boundaries)
    boundaries = mean(logistic, among=real)
    return (ancestors + ancestors_at_ends + boundaries).sum()


class _Count(NamedTuple):
    """For each string and level, the right answers and all answers: each (B, levels)."""

    hits: Tensor
    tries: Tensor


_Counts = dict[str, _Count]  # by metric


@torch.no_grad()
def _score(
    probes: _ProbeSet, hidden: Hidden, g: Grammar, settings: Settings, setup: Setup
) -> list[dict[str, Scores]]:
    """Take each probe's likeliest answers on fresh strings, and count how many are right."""

    def likeliest(by_level: Sequence[Tensor]) -> Tensor:
        return torch.stack([scores.argmax(dim=-1) for scores in by_level], dim=-1)

    counts: list[list[_Counts]] = [[] for _ in probes.layers_and_masks]
    for batch in _scoring_batches(g, settings, setup):
        states = _read_states(hidden, batch)
        for n, logits in enumerate(probes.each_logits(states, batch.real)):
            ancestors = likeliest(logits.ancestors)
            ancestors_at_ends = likeliest(logits.ancestors_at_ends)
            boundaries = logits.boundaries > 0  # a probability over one half
            counts[n].append(_count(batch, ancestors, ancestors_at_ends, boundaries))

    scores: list[dict[str, Scores]] = [{} for _ in range(probes.layers)]
    for n, (layer, mask) in enumerate(probes.layers_and_masks):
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


def _count(
    batch: _Batch, ancestors: Tensor, ancestors_at_ends: Tensor, guessed_ends: Tensor
) -> _Counts:
    """Compare the guesses for the three questions, each (B, T, levels), with the truth."""

    def hits_and_tries(right: Tensor, among: Tensor) -> _Count:
        return _Count(hits=(right & among).sum(dim=1), tries=among.sum(dim=1))

    true_ends = batch.boundaries
    real = batch.real[..., None].expand_as(true_ends)
    return {
        "ancestors": hits_and_tries(ancestors == batch.ancestors, among=real),
        "ancestors_at_ends": hits_and_tries(ancestors_at_ends == batch.ancestors, among=true_ends),
        "boundaries": hits_and_tries(guessed_ends == true_ends, among=real),
        "boundary_precision": hits_and_tries(true_ends, among=guessed_ends & real),
        "boundary_recall": hits_and_tries(guessed_ends, among=true_ends),
    }


def _rates(batches: list[_Counts]) -> Scores:
    """Each metric's rate on each level, over the strings of all batches."""
    scores: Scores = {}
    for metric in METRICS:
        hits = torch.cat([counts[metric].hits for counts in batches]).cpu().numpy()
        tries = torch.cat([counts[metric].tries for counts in batches]).cpu().numpy()
        by_level = [_rate(hits[:, n], tries[:, n]) for n in range(hits.shape[1])]
        scores[metric] = dict(enumerate(by_level, start=2))  # the first probed level is 2
    return scores


def _rate(hits: np.ndarray, tries: np.ndarray) -> Rate:
    """The share of hits, from each string's counts.

    The positions of one string tend to be right or wrong together. So the interval rests on an
    effective sample size n. The share's variance is measured across strings, and n independent
    tries would have the variance share (1 - share) / n. Equating the two gives n.
    """
    positions = int(tries.sum())
    if positions == 0:
        return Rate(0.0, (0.0, 1.0), 0)
    share = float(hits.sum() / positions)
    surplus = hits - share * tries  # each string's hits, less those that the share predicts
    variance = float((surplus**2).sum()) / positions**2
    if variance > 1e-20:  # not 0, up to rounding
        sample_size = min(positions, share * (1 - share) / variance)
    else:  # every string has the same share, so count each as one try
        sample_size = int(np.count_nonzero(tries))
    return Rate(share, wilson(share * sample_size, sample_size), positions)


# Four baselines, which say whether a probe's score is high.


def majority(g: Grammar, settings: Settings = Settings(), setup: Setup = Setup()) -> Scores:
    """The scores of always giving the commonest answer: try each constant, and keep the best."""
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
        best[metric] = {}
        for level in tried[0][metric]:
            rates = [scores[metric][level] for scores in tried]
            best[metric][level] = max(rates, key=lambda rate: rate.value)
    return best


def ceiling(g: Grammar, settings: Settings = Settings(), setup: Setup = Setup()) -> dict[int, Rate]:
    """By level, the accuracy at NT ends of the best guess that the prefix alone allows.

    A causal model's state has seen only the prefix, so this bounds its diagonal probe.
    """
    _check_settings(settings, setup)
    counts = []
    for batch in _scoring_batches(g, settings, replace(setup, device="cpu")):
        lengths = batch.real.sum(dim=1).tolist()
        after_bos = batch.ids[:, 1:].cpu().numpy()
        strings = [ids[:length] for ids, length in zip(after_bos, lengths, strict=True)]
        guesses = torch.zeros_like(batch.ancestors)
        # table[i, a] is the probability, given the tokens up to i, that symbol a ends at token i.
        for row, table in enumerate(parse.symbol_ends(g, strings)):
            for n, symbols in enumerate(probed_levels(g)):
                likeliest = table[:, symbols].argmax(axis=1)  # (length,)
                guesses[row, : lengths[row], n] = torch.from_numpy(likeliest)
        # Only ancestors_at_ends is wanted. The true labels stand in for the other two guesses.
        counts.append(_count(batch, batch.ancestors, guesses, batch.boundaries))
    return _rates(counts)["ancestors_at_ends"]


def ideal(g: Grammar) -> Hidden:
    """States that are known to hold the tree, to be probed as a positive control.

    A token's state is the parser's own belief, from the prefix alone, of which symbols end there.
    Where a probe fails on these, its failure on a model says nothing.
    """
    nonterminals = [symbol for symbols in probed_levels(g) for symbol in symbols]

    def hidden(ids: Tensor) -> Tensor:
        strings = []
        for after_bos in ids[:, 1:].cpu().numpy():
            before_eos = (after_bos == g.eos).cumsum() == 0
            strings.append(after_bos[before_eos])
        states = np.zeros((*ids.shape, len(nonterminals)), dtype=np.float32)
        for row, ends in enumerate(parse.symbol_ends(g, strings)):  # each (length, symbols)
            states[row, 1 : len(ends) + 1] = ends[:, nonterminals]
        return torch.from_numpy(states).to(ids.device)

    return hidden


def untrained(model: GPT, seed: int = 0) -> GPT:
    """The same architecture with random weights, to be probed as a control."""

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        control = type(model)(model.config)
        for weights in control.parameters():
            # The modern block's output matrices start at 0, which would hide all other tokens.
            if weights.dim() == 2 and not weights.any():
                nn.init.normal_(weights, std=weights.size(1) ** -0.5)
    return control.to(next(model.parameters()).device).eval()


# That is the whole method. This part makes the fit faster, and changes nothing that a probe can
# express.


def _batched_probe_logits(probe: Probe, states: Tensor, real: Tensor) -> Tensor:
    """probe_logits for B padded strings at once: (B, T, width) to (B, T, outputs)."""
    T = states.size(1)
    P = probe.positions[:, :T]
    scores = (P @ P.mT).float()  # (H, T, T)
    if probe.mask_first:
        i = torch.arange(T, device=states.device)
        too_far = (i[:, None] - i[None, :]).abs() > probe.delta
        scores = scores.masked_fill(too_far, -math.inf)
    largest = scores.detach().amax(dim=-1, keepdim=True)  # taken off, so that exp cannot overflow
    numerators = (scores - largest).exp()  # (H, T, T)
    by_head = _attend(numerators, probe.f(states), real, probe.delta)
    return by_head.sum(dim=0).transpose(0, 1)


def _attend(numerators: Tensor, values: Tensor, real: Tensor, delta: float) -> Tensor:
    """Each head's weighted mean of its values: from (B, T, H * outputs) to (H, T, B, outputs).

    A softmax is exp(score) over a sum. The numerators are the same for every string, and only the
    sums depend on its length. So one product serves the whole batch, and the division comes last.
    """
    B, T = real.shape
    H = len(numerators)
    is_own_key = real.T.float()  # (T, B): 1 where a string has a token at position k
    sums = numerators @ is_own_key  # each string's denominators: (H, T, B)
    sums = sums.clamp(min=1e-15)  # a row of padding may sum to 0

    values = values * real[..., None]
    values = values.view(B, T, H, -1).permute(2, 1, 0, 3)  # (H, T, B, outputs)
    values = values.flatten(2)  # (H, T, B * outputs)
    if delta >= T:
        mixed = numerators @ values
    else:
        mixed = _banded_product(numerators, values, int(delta))
    return mixed.view(H, T, B, -1) / sums[..., None]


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
    is the sum of cos(frequency × (i - k)). It peaks at k = i, and higher frequencies make the peak
    narrower.
    """
    peak = 12  # the score <P[r, i], P[r, k]> at k = i; far from i, the scores are about 0
    window_widths = torch.logspace(0, 2.2, heads)  # from 1 token to about 160
    frequencies = torch.randn(heads, 1, dim) / window_widths[:, None, None]
    angles = torch.arange(context)[:, None] * frequencies  # (H, context, d')
    waves = torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(2)  # cos, sin, cos, sin, ...
    pairs = dim / 2  # each pair adds cos² + sin² = 1 to <P[r, i], P[r, i]>
    return waves[..., :dim] * (peak / pairs) ** 0.5


class _Whitening(nn.Module):
    """A fixed affine map that gives states like the examples mean 0 and covariance 1.

    It centres the states, turns them to the covariance's axes, and divides each axis by its
    standard deviation.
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
        logging.getLogger("cfglab").warning(
            f"warning: {truncated:,} of {settings.samples:,} strings overran the context of "
            f"{setup.context}; the probes' scores cover the tokens that fit"
        )


# The idea ends here. The rest is the command line.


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
    layer_file: str | None = field(
        default=None,
        metadata={
            "help": "the file that defines the run's own layer, for a run trained with --layer"
        },
    )
    ideal: bool = field(
        default=False, metadata={"help": "also probe ideal states, to see what the fit can reach"}
    )
    one_sided: bool = field(
        default=False,
        metadata={"help": "fix the full probe's windows ahead and behind, which fits much sooner"},
    )


def main() -> None:
    from cfglab import linear_probe, machine, runs
    from cfglab.cli import read_flags

    config = ProbeConfig(**read_flags(ProbeConfig, __doc__))
    machine.tune_cpu()
    device = machine.pick_device(config.device)
    analysis = runs.open_analysis("probe", config.run, asdict(config), device)
    linear_probe._study_and_report(analysis, config)


if __name__ == "__main__":
    from cfglab.cli import run_script

    run_script(main)
