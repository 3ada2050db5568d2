"""Results 6 to 9: where attention goes (sections 5.1 and 5.2, Appendix D).

A[j, i] is the weight that query j gives to key i. Much of it depends on the distance j - i alone
(Result 6). Take away the mean at each distance, the position bias, and call the rest B. The paper
finds B high where the key is an NT end, the last token under a nonterminal (Result 7); where the
query is one too (Result 8); and most of all where the two ends are adjacent (Result 9).

The model is any callable from (batch, length) ids to a list with a (batch, heads, length, length)
tensor of weights for each layer. A model from the transformers library is taken as it is.

    stats = attention_stats.measure(model.attention_weights, g)

The script measures a run, and draws Figures 8 and 9:

    python attention_stats.py runs/cfg3b-rot-laptop-seed0
"""

from __future__ import annotations

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from cfglab import parse
from cfglab.generate import Setup, adapt, check_vocabulary
from cfglab.grammar import Derivation, Grammar, InputError
from cfglab.intervals import Interval

if TYPE_CHECKING:
    from cfglab.plots import Grid

# The averages as section 5 defines them, for one head. Each walks over all pairs of tokens in a
# pool of strings, and puts each pair's number into the cells whose condition the pair meets.
#
# The paper's labels, on the levels l from 2 to L - 1 (1 is the root, and L the terminals):
#   b_l(i) = 1   token i is an NT end on level l
#   b#(i)        the level nearest the root on which token i is an NT end: its "deepest" end
#   p_l(i)       which nonterminal of level l is above token i, counting from the left

Pool = Sequence[tuple[Derivation, np.ndarray]]  # each string's labels, and the head's (T, T) A
OFFSETS = (-2, -1, 0, 1, 2)  # Result 7's delta
_PAIR_OFFSETS = (-1, 0, 1)  # Result 8's delta1 and delta2


def plain_beyond(pool: Pool) -> dict[int, float]:
    """Result 6, by distance p: the attention that a query gives to keys at p or further."""
    cells = defaultdict(list)
    for _, A in pool:
        for j, i in _pairs(A):
            p = j - i
            cells[p].append(A[j, : i + 1].sum())  # key i is p away, and the earlier keys further
    return _averages(cells)


def plain_by_distance(pool: Pool) -> dict[int, float]:
    """The position bias, by distance p: the average of A[j, i] where j - i = p."""
    cells = defaultdict(list)
    for _, A in pool:
        for j, i in _pairs(A):
            cells[j - i].append(A[j, i])
    return _averages(cells)


def _without_position_bias(pool: Pool) -> Iterator[tuple[Derivation, int, int, float]]:
    """(labels, j, i, B[j, i]) for every pair. B is A less its average at the distance j - i."""
    bias = plain_by_distance(pool)
    for d, A in pool:
        for j, i in _pairs(A):
            yield d, j, i, A[j, i] - bias[j - i]


def plain_to_ends(pool: Pool) -> dict[tuple[int, int], float]:
    """Result 7, by (l, delta): the average of B[j, i] where b#(i + delta) = l."""
    cells = defaultdict(list)
    for d, _, i, B in _without_position_bias(pool):
        for offset in OFFSETS:
            level = _deepest_end(d, i + offset)
            if level is not None:
                cells[level, offset].append(B)
    return _averages(cells)


def plain_ends_to_ends(pool: Pool) -> dict[tuple[int, int, int], float]:
    """Result 8, by (l, delta1, delta2): B's average where b_l(i+delta1) = b_l(j+delta2) = 1."""
    cells = defaultdict(list)
    for d, j, i, B in _without_position_bias(pool):
        for key_offset, query_offset in product(_PAIR_OFFSETS, _PAIR_OFFSETS):
            for level in _end_levels(d, i + key_offset):
                if level in _end_levels(d, j + query_offset):
                    cells[level, key_offset, query_offset].append(B)
    return _averages(cells)


def plain_adjacent_ends(pool: Pool) -> dict[tuple[int, int, int], float]:
    """Result 9, by (l', l, r): B's average where b#(j) = l', b#(i) = l and p_l(j) - p_l(i) = r.

    So r is the distance from the key to the query, in nonterminals of the key's level.
    """
    cells = defaultdict(list)
    for d, j, i, B in _without_position_bias(pool):
        query_level = _deepest_end(d, j)
        key_level = _deepest_end(d, i)
        if query_level is not None and key_level is not None:
            p_l = d.indices[key_level - 1]  # row 0 is level 1
            r = int(p_l[j] - p_l[i])
            cells[query_level, key_level, r].append(B)
    return _averages(cells)


def _pairs(A: np.ndarray) -> list[tuple[int, int]]:
    """Each query j, with each key i <= j."""
    return [(j, i) for j in range(len(A)) for i in range(j + 1)]


def _end_levels(d: Derivation, i: int) -> list[int]:
    """The levels l, from 2 to L - 1, with b_l(i) = 1: token i is the last under its ancestor."""
    if not 0 <= i < len(d.tokens):
        return []
    L = len(d.boundaries)
    return [level for level in range(2, L) if d.boundaries[level - 1, i]]


def _deepest_end(d: Derivation, i: int) -> int | None:
    """The paper's b#(i): of the levels that end at token i, the nearest to the root."""
    return min(_end_levels(d, i), default=None)


def _averages(cells: dict[Any, list[float]]) -> dict[Any, float]:
    return {cell: float(np.mean(values)) for cell, values in cells.items()}


# The same averages for a model: all layers and heads at once, and one string at a time.

Attention = Callable[[Tensor], Sequence[Tensor]]
R_LIMIT = 12  # Result 9's distance r runs below this
_STRINGS_STREAM = 8  # each use of random numbers has its own stream
_BOOTSTRAP_STREAM = 11
_GROUPS = 50  # for the 95% intervals, the strings are split into so many groups,
_RESAMPLES = 200  # and the groups are resampled so many times


@dataclass(frozen=True)
class Stats:
    """The averages above, as arrays. A cell in which no pair falls is NaN.

    Each has the axes (layers, heads) before those shown. On an axis of levels, index 0 is level 2.
    """

    by_distance: np.ndarray  # (p,): the position bias
    beyond: np.ndarray  # (p,): Result 6
    to_ends: np.ndarray  # (level, offset): Result 7
    ends_to_ends: np.ndarray  # (level, the key's offset, the query's offset): Result 8
    adjacent_ends: np.ndarray  # (the query's level, the key's level, r): Result 9


def measure(
    attention: Attention, g: Grammar, samples: int = 1000, seed: int = 0, setup: Setup = Setup()
) -> Stats:
    """The averages over `samples` fresh strings."""
    attention, setup = adapt(attention, setup, output="attentions")
    return _add_up(attention, g, samples, seed, setup).stats()


class _Totals:
    """For each field of Stats, the sum and the number of pairs in each cell.

    The strings are dealt into _GROUPS groups whose totals stay apart, so that _bootstrap can
    resample them while memory does not grow with the number of strings.
    """

    def __init__(self, strings: int) -> None:
        self.groups = range(min(strings, _GROUPS))
        self.truncated = 0  # strings that overran the context
        self.sums: dict[tuple[str, int], Any] = defaultdict(float)  # by field and group
        self.counts: dict[tuple[str, int], Any] = defaultdict(float)

    def add(self, name: str, string_number: int, sums: Tensor, counts: Tensor) -> None:
        group = string_number % _GROUPS
        self.sums[name, group] += sums.cpu().double().numpy()
        self.counts[name, group] += counts.cpu().double().numpy()

    def average(self, name: str, groups: Sequence[int]) -> np.ndarray:
        sums = sum(self.sums[name, group] for group in groups)
        counts = sum(self.counts[name, group] for group in groups)
        with np.errstate(invalid="ignore"):  # a cell without pairs is 0 / 0, which is NaN
            return np.divide(sums, counts)

    def stats(self, groups: Sequence[int] | None = None) -> Stats:
        """The averages over these groups, or over all."""
        groups = self.groups if groups is None else groups
        by_distance = self.average("by_distance", groups)
        # Distances that no string is long enough for are NaN in every head, and are cut off.
        longest = np.isfinite(by_distance[0, 0]).sum()
        return Stats(
            by_distance=by_distance[..., :longest],
            beyond=self.average("beyond", groups)[..., :longest],
            to_ends=self.average("to_ends", groups),
            ends_to_ends=self.average("ends_to_ends", groups),
            adjacent_ends=self.average("adjacent_ends", groups),
        )


def _add_up(attention: Attention, g: Grammar, samples: int, seed: int, setup: Setup) -> _Totals:
    """Two passes over the same strings: one for the position bias, and one for what is left."""
    _check_arguments(attention, g, samples, setup)
    totals = _Totals(samples)

    for n, (d, A) in enumerate(_patterns(attention, g, samples, seed, setup)):
        T = A.size(-1)
        if len(d.tokens) > T:
            totals.truncated += 1
        at_distance = _sums_by_distance(A, setup.context)  # (layers, heads, p)
        at_or_beyond = at_distance.flip(-1).cumsum(dim=-1).flip(-1)  # summed from the far end
        pairs = (T - torch.arange(setup.context)).clamp(min=0)  # T - p pairs are p apart
        totals.add("by_distance", n, at_distance, pairs)
        totals.add("beyond", n, at_or_beyond, pairs)
    if totals.truncated:
        logging.getLogger("cfglab").warning(
            f"warning: {totals.truncated:,} of {samples:,} strings overran the context of "
            f"{setup.context}; the averages cover the tokens that fit"
        )

    bias = torch.from_numpy(totals.average("by_distance", totals.groups))
    bias = bias.float().to(setup.device)  # (layers, heads, p)
    for n, (d, A) in enumerate(_patterns(attention, g, samples, seed, setup)):
        position = torch.arange(A.size(-1), device=A.device)
        distance = position[:, None] - position[None, :]  # (query, key)
        is_pair = (distance >= 0).float()  # 0 where the key comes after the query
        bias_of_pair = bias[..., distance.abs()]  # (layers, heads, query, key)
        B = (A - bias_of_pair) * is_pair
        ones = is_pair[None, None]  # adding up a 1 for each pair, in place of B, counts the pairs
        labels = _labels(d, A.device)
        for name, sums_of in [
            ("to_ends", _to_ends_sums),
            ("ends_to_ends", _ends_to_ends_sums),
            ("adjacent_ends", _adjacent_ends_sums),
        ]:
            totals.add(name, n, sums=sums_of(B, labels), counts=sums_of(ones, labels))

        # On the top levels, most of Result 8's pairs with equal offsets are a token and itself.
        is_other = (distance > 0).float()
        sums = _ends_to_ends_sums(B * is_other, labels)
        counts = _ends_to_ends_sums(ones * is_other, labels)
        totals.add("ends_to_other_ends", n, sums, counts)
    return totals


def _patterns(
    attention: Attention, g: Grammar, samples: int, seed: int, setup: Setup
) -> Iterator[tuple[Derivation, Tensor]]:
    """Each string with its A, (layers, heads, T, T). BOS is left out, without renormalising."""
    rng = np.random.default_rng([seed, _STRINGS_STREAM])
    for _ in tqdm(range(samples), desc="attention", delay=2, leave=False, mininterval=1):
        (d,) = g.sample_derivations(1, rng)
        ids = [g.bos, *d.tokens][: setup.context]
        with torch.no_grad():
            by_layer = attention(torch.tensor([ids], device=setup.device))
            A = torch.cat(list(by_layer))  # the batch of one becomes the axis of layers
        yield d, A[..., 1:, 1:].float()


def _sums_by_distance(A: Tensor, context: int) -> Tensor:
    """For each p below `context`, the sum over j of A[j, j - p]: a diagonal of A."""
    T = A.size(-1)
    sums = [A.diagonal(offset=-p, dim1=-2, dim2=-1).sum(dim=-1) for p in range(T)]
    by_distance = torch.stack(sums, dim=-1).cpu().double()  # (layers, heads, T)
    return F.pad(by_distance, (0, context - T))


class _Labels(NamedTuple):
    """A whole string's labels on levels 2 to L - 1, each (levels, length)."""

    ends: Tensor  # b_l(i) = 1
    deepest_ends: Tensor  # b#(i) = l
    indices: Tensor  # p_l(i)


def _labels(d: Derivation, device: torch.device) -> _Labels:
    ends = torch.from_numpy(d.boundaries[1:-1]).to(device)
    ends_so_far = ends.cumsum(dim=0)  # going down from the root
    deepest_ends = ends & (ends_so_far == 1)
    indices = torch.from_numpy(d.indices[1:-1]).to(device)
    return _Labels(ends, deepest_ends, indices)


# The next three take B as (layers, heads, query j, key i), and return its sum in each cell.
# In their einsums, l is the level, and k and q are the key's and the query's offsets.


def _to_ends_sums(B: Tensor, labels: _Labels) -> Tensor:
    near_end = _shifted(labels.deepest_ends, OFFSETS, T=B.size(-1))  # (level, offset, key)
    by_key = B.sum(dim=-2)  # the condition is on the key alone
    return torch.einsum("...i,lki->...lk", by_key, near_end)


def _ends_to_ends_sums(B: Tensor, labels: _Labels) -> Tensor:
    near_end = _shifted(labels.ends, _PAIR_OFFSETS, T=B.size(-1))  # (level, offset, position)
    by_query = torch.einsum("...ji,lki->...jlk", B, near_end)
    return torch.einsum("...jlk,lqj->...lkq", by_query, near_end)


def _adjacent_ends_sums(B: Tensor, labels: _Labels) -> Tensor:
    layers, heads, T, _ = B.shape
    levels = len(labels.ends)
    level, position = labels.deepest_ends[:, :T].nonzero().T  # of each NT end: (ends,)

    # For all pairs of ends, with the query down and the key across: (ends, ends).
    j = position[:, None]
    i = position[None, :]
    query_level = level[:, None]
    key_level = level[None, :]
    r = labels.indices[key_level, j] - labels.indices[key_level, i]
    cell = (query_level * levels + key_level) * R_LIMIT + r  # [l', l, r], flattened

    is_counted = (j >= i) & (r < R_LIMIT)
    query, key = is_counted.nonzero().T  # as places in the list of ends, not in the string
    sums = B.new_zeros(layers, heads, levels * levels * R_LIMIT)
    values = B[..., position[query], position[key]]  # (layers, heads, pairs)
    sums.index_add_(dim=2, index=cell[query, key], source=values)  # each pair into its cell
    return sums.view(layers, heads, levels, levels, R_LIMIT)


def _shifted(marks: Tensor, offsets: Sequence[int], T: int) -> Tensor:
    """[l, k, i] is marks[l, i + offsets[k]] for i < T, and 0 outside the string.

    marks         0 0 1 0 1
    offset -1     0 0 0 1 0
    offset +1     0 1 0 1 0
    """
    margin = max(abs(offset) for offset in offsets)
    padded = F.pad(marks.float(), (margin, margin))
    starts = [margin + offset for offset in offsets]
    return torch.stack([padded[:, start : start + T] for start in starts], dim=1)


def _check_arguments(attention: Attention, g: Grammar, samples: int, setup: Setup) -> None:
    """Refuse what would give numbers without a meaning. It tries the model on one string."""
    if len(g.require_levels()) < 3:
        raise InputError(f"{g.name} has no level between its root and its terminals")
    if samples < 1 or setup.context < 2:
        raise InputError("attention statistics need a string or more, and a context of 2 or more")
    check_vocabulary(attention, g)

    (string,) = g.sample(1, np.random.default_rng(0))
    ids = torch.tensor([[g.bos, *string][: setup.context]], device=setup.device)
    T = ids.size(1)
    try:
        with torch.no_grad():
            weights = attention(ids)
    except IndexError as error:
        raise InputError(
            f"the model cannot read {g.name}'s strings ({error}); it needs a vocabulary of "
            f"{g.vocab_size} and a context of {setup.context}"
        ) from error
    by_layer = [] if weights is None else list(weights)
    if not by_layer:
        raise InputError("the model gave no attention weights; without attention, try probe.py")
    shapes = [tuple(getattr(A, "shape", ())) for A in by_layer]
    if len(set(shapes)) > 1 or shapes[0][:1] != (1,) or shapes[0][2:] != (T, T):
        raise InputError(
            f"the model gave the shapes {shapes} for ids of shape {(1, T)}; attention statistics "
            "need a list of (batch, heads, length, length), with as many heads in every layer"
        )
    if not all(A.isfinite().all() for A in by_layer):
        raise InputError("the model's attention holds NaN or infinity; give it after the softmax")
    if any(A.triu(diagonal=1).any() for A in by_layer):
        raise InputError(
            "the model attends to later tokens, as a masked LM does; attention statistics need "
            "a causal model"
        )


# Do the averages peak where the paper's do?


class View(NamedTuple):
    """One of Results 7 to 9 as a table for each head, whose rows are levels or pairs of levels."""

    name: str  # its field of Stats
    values: np.ndarray  # (layers, heads, rows, columns)
    rows: Sequence[object]
    columns: Sequence[object]
    peak: int  # the column that the paper says is highest
    x: str  # what the columns are

    def peaks(self, table: np.ndarray, among: int = 1) -> tuple[int, int]:
        """In how many rows the `peak` column is one of the `among` highest, and out of how many.

        A row counts only if it has a number in that column, and another to compare it with.
        """
        filled = np.isfinite(table)
        has_peak = filled[:, self.peak]
        has_another = filled.sum(axis=1) > 1
        rows = table[has_peak & has_another]
        at_peak = rows[:, [self.peak]]  # (rows, 1)
        rivals = (rows >= at_peak).sum(axis=1) - 1  # in each row, the other cells that are as high
        return int((rivals < among).sum()), len(rows)


def views(stats: Stats) -> dict[str, View]:
    """Results 7, 8 and 9, by their numbers."""
    layers, heads, levels = stats.to_ends.shape[:3]
    level_names = [f"NT{level}" for level in range(2, 2 + levels)]
    offset_pairs = list(product(_PAIR_OFFSETS, _PAIR_OFFSETS))
    to_ends = View(
        name="to_ends",
        values=stats.to_ends,
        rows=level_names,
        columns=OFFSETS,
        peak=OFFSETS.index(0),
        x="the offset from the key to an end",
    )
    ends_to_ends = View(
        name="ends_to_ends",
        values=stats.ends_to_ends.reshape(layers, heads, levels, len(offset_pairs)),
        rows=level_names,
        columns=[f"{key:+d},{query:+d}" for key, query in offset_pairs],
        peak=offset_pairs.index((0, 0)),
        x="the offsets from key and query to ends",
    )
    # The paper says that B is highest at r = 0, or at r = 1 where there is no r = 0. By its formula
    # r = 0 only where a token attends to itself, so the table starts at the adjacent end, r = 1.
    adjacent_ends = View(
        name="adjacent_ends",
        values=stats.adjacent_ends.reshape(layers, heads, levels * levels, R_LIMIT)[..., 1:],
        rows=[f"{query}→{key}" for query, key in product(level_names, level_names)],
        columns=range(1, R_LIMIT),
        peak=0,
        x="the ends' distance r",
    )
    return {"7": to_ends, "8": ends_to_ends, "9": adjacent_ends}


def median_distances(stats: Stats) -> np.ndarray:
    """For each layer and head, the furthest distance with over half its attention at or beyond."""
    total = stats.beyond[..., :1]  # at distance 0 or beyond: below 1, since BOS is left out
    is_over_half = stats.beyond > total / 2  # true for p = 0, 1, ... up to the median
    return is_over_half.sum(axis=-1) - 1


def findings(stats: Stats) -> dict[str, float]:
    """The results in brief: how far the heads look, and the shares of rows that peak as claimed."""
    distances = median_distances(stats)
    found = {
        "least_median_distance": float(distances.min()),
        "greatest_median_distance": float(distances.max()),
    }
    for view in views(stats).values():
        hits, rows = view.peaks(view.values.mean(axis=(0, 1)))
        found[f"{view.name}_peaks"] = hits / rows if rows else 0.0
    return found


def ideal(g: Grammar) -> Attention:
    """One head that attends just as Results 7 to 9 say, to be measured as a positive control.

    A query attends only to NT ends: more for each level on which it is an end too, and less for
    each end in between. The ends are those that the parser sees in the prefix.
    """
    levels = g.require_levels()[1:-1]

    def attention(ids: Tensor) -> list[Tensor]:
        (string,) = ids[:, 1:].cpu().numpy()
        (symbol_ends,) = parse.symbol_ends(g, [string])  # (T, symbols)
        ends = np.stack([symbol_ends[:, symbols].sum(axis=1) for symbols in levels], axis=1)
        shared_levels = ends @ ends.T  # (query, key)
        is_end = ends[:, -1]  # an end of any level is an end of the lowest
        ends_so_far = is_end.cumsum()
        ends_apart = np.abs(ends_so_far[:, None] - ends_so_far[None, :])
        A = np.tril(is_end[None, :] * (1 + shared_levels) / (1 + ends_apart))
        A /= max(A.sum(axis=1).max(), 1)  # what a row lacks of 1 would go to BOS
        with_bos = F.pad(torch.from_numpy(A).float(), (1, 0, 1, 0))
        return [with_bos[None, None].to(ids.device)]

    return attention


def _bootstrap(totals: _Totals, seed: int) -> dict[str, Interval]:
    """Each finding's 95% interval, from resampling the groups. A single string gives none."""
    groups = len(totals.groups)
    if groups < 2:
        return {}
    rng = np.random.default_rng([seed, _BOOTSTRAP_STREAM])
    draws = rng.integers(groups, size=(_RESAMPLES, groups)).tolist()
    resampled = [findings(totals.stats(draw)) for draw in draws]
    tail = round(0.025 * _RESAMPLES)
    intervals = {}
    for name in resampled[0]:
        values = sorted(found[name] for found in resampled)
        intervals[name] = (values[tail], values[-1 - tail])
    return intervals


# The idea ends here. The rest is the script: it measures a run folder, prints and draws.


@dataclass(frozen=True)
class AttentionStatsConfig:
    run: str = field(metadata={"help": "a run folder", "positional": True})
    samples: int | None = field(
        default=None,
        metadata={"help": "strings to average over (default: up to 1000, by cost)", "least": 1},
    )
    seed: int = field(default=0, metadata={"help": "fixes the strings", "least": 0})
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
        default=False, metadata={"help": "also measure a head that attends as the paper says"}
    )


def _as_lists(values: np.ndarray) -> Any:
    rounded = np.array(values.round(8), dtype=object)
    rounded[np.isnan(values)] = None  # JSON has no NaN
    return rounded.tolist()


def _as_json(stats: Stats) -> dict[str, Any]:
    """Results 7 to 9 as dicts, averaged over layers and heads; and all of Stats as nested lists."""

    def as_dicts(values: np.ndarray, keys_by_axis: list[Sequence[int]]) -> Any:
        if not keys_by_axis:
            return _as_lists(values)
        keys, *other_axes = keys_by_axis
        return {str(key): as_dicts(values[n], other_axes) for n, key in enumerate(keys)}

    levels = range(2, 2 + stats.to_ends.shape[2])
    axes: dict[str, list[Sequence[int]]] = {
        "to_ends": [levels, OFFSETS],
        "ends_to_ends": [levels, _PAIR_OFFSETS, _PAIR_OFFSETS],
        "adjacent_ends": [levels, levels, range(R_LIMIT)],
    }
    by_head = vars(stats)
    saved = {name: as_dicts(by_head[name].mean(axis=(0, 1)), axes[name]) for name in axes}
    saved["by_head"] = {name: _as_lists(values) for name, values in by_head.items()}
    return saved


_UNIT = "B × 1000"


def _distance_title(stats: Stats) -> str:
    distances = median_distances(stats)
    least, greatest = distances.min(), distances.max()
    return f"Result 6: the heads' median distances run from {least} to {greatest} tokens"


def _view_title(number: str, view: View) -> str:
    hits, rows = view.peaks(view.values.mean(axis=(0, 1)))
    return (
        f"Result {number}: in {hits} of {rows} rows, the heads' mean B peaks as in the paper, "
        f"with {view.x} at {view.columns[view.peak]}"
    )


def _grid(view: View, table: np.ndarray) -> Grid:
    from cfglab.plots import Grid

    return Grid(1000 * table, view.rows, view.columns)


def _as_text(result: dict[str, Any], stats: Stats) -> str:
    from cfglab import plots

    heading = (
        f"{result['run']}: {result['data']}, step {result['step']:,}, {result['samples']:,} strings"
    )
    if result["truncated"]:
        heading += f"\n{result['truncated']:,} strings overran the context; means cover what fits"

    distances = median_distances(stats)
    heads = distances.shape[1]
    layer_names = [f"layer {layer}" for layer in result["layers"]]
    grid = plots.Grid(distances, layer_names, range(1, heads + 1))
    parts = [heading, _distance_title(stats), plots.table("head", grid, style="d")]
    parts.append("B is the attention that a key gets, less the mean at its distance.")

    for number, view in views(stats).items():
        grid = _grid(view, view.values.mean(axis=(0, 1)))
        parts += [_view_title(number, view), plots.table(_UNIT, grid, style=".2f")]

    if "ideal" in result:
        arrays = {name: np.array(values, float) for name, values in result["ideal"].items()}
        titles = [_view_title(number, view) for number, view in views(Stats(**arrays)).items()]
        parts.append("\n".join(["For the ideal head:", *titles]))

    lines = []
    for name, (low, high) in result["intervals"].items():
        value = result["findings"][name]
        lines.append(f"{name.replace('_', ' ')}: {value:g} (95% interval {low:g} to {high:g})")
    return "\n\n".join([*parts, "\n".join(lines)])


def _draw_distances(stats: Stats, layers: list[int], folder: Path) -> None:
    """The paper's Figure 8: a panel for each layer, with a line for each head."""
    from cfglab import plots

    _, heads, longest = stats.beyond.shape
    distances = range(1, longest + 1)  # plus 1, since a log axis has no 0
    panels = {}
    for layer, beyond in zip(layers, stats.beyond, strict=True):
        panels[f"layer {layer}"] = {f"head {h + 1}": (distances, beyond[h]) for h in range(heads)}
    plots.lines(
        folder / "attention_result6.png",
        _distance_title(stats),
        panels,
        x="distance p, plus 1",
        y="attention at distance p or further",
        log_x=True,
    )


def _draw_view(number: str, view: View, layers: list[int], folder: Path) -> None:
    """A part of the paper's Figure 9: over all heads, by layer, and by head."""
    from cfglab import plots

    def draw(suffix: str, tables: dict[str, np.ndarray], across: int) -> None:
        cells = sum(table.size for table in tables.values())
        plots.heat_maps(
            folder / f"attention_result{number}{suffix}.png",
            _view_title(number, view),
            {name: _grid(view, table) for name, table in tables.items()},
            x=view.x,
            y="level",
            unit=_UNIT,
            style=".1f" if cells < 1500 else "",  # more numbers than that could not be read
            across=across,
        )

    heads = view.values.shape[1]
    by_layer = {}
    by_head = {}
    for layer, values in zip(layers, view.values, strict=True):
        by_layer[f"layer {layer}"] = values.mean(axis=0)
        for head in range(heads):
            by_head[f"layer {layer}, head {head + 1}"] = values[head]
    draw("", {"all layers and heads": view.values.mean(axis=(0, 1))}, across=1)
    draw("_by_layer", by_layer, across=3)
    draw("_by_head", by_head, across=heads)


def _draw_example(
    g: Grammar, d: Derivation, A: Tensor, stats: Stats, layers: list[int], folder: Path
) -> None:
    """One string's tree, over the attention of the head that most favours NT ends."""
    from cfglab import plots, trees

    at_ends = stats.to_ends[..., OFFSETS.index(0)]  # (layers, heads, levels)
    by_head = np.nansum(at_ends, axis=-1)
    layer, head = np.unravel_index(by_head.argmax(), by_head.shape)
    where = f"layer {layers[layer]}, head {head + 1}"
    title = f"One string's attention in {where}, which most favours ends"
    nodes = trees.named(g, trees.from_derivation(d))
    plots.tree(folder / "attention_example.png", title, nodes, A.cpu().numpy()[layer, head])


def main() -> None:
    from cfglab import machine, runs
    from cfglab.cli import notice, read_flags
    from cfglab.evaluate import affordable, setup_for

    config = AttentionStatsConfig(**read_flags(AttentionStatsConfig, __doc__))
    runs.require_causal(config.run, "attention_stats.py")
    machine.tune_cpu()
    device = machine.pick_device(config.device)
    analysis = runs.open_analysis("attention_stats", config.run, asdict(config), device)
    g = analysis.run.grammar
    model = analysis.run.model
    if analysis.run.config.canon:
        notice("Canon layers do much of this model's work, so it may differ from the paper's")
    setup = setup_for(model)
    samples = config.samples or affordable(model, most=1000)

    totals = _add_up(model.attention_weights, g, samples, config.seed, setup)
    stats = totals.stats()
    # Layer n is block n, as in every analysis. A model's first blocks may have no attention.
    without_attention = len(model.blocks) - len(stats.beyond)
    layers = list(range(without_attention + 1, len(model.blocks) + 1))
    result = {
        "run": config.run,
        "data": g.name,
        "step": analysis.run.step,
        "samples": samples,
        "truncated": totals.truncated,
        "findings": findings(stats),
        "intervals": _bootstrap(totals, config.seed),
        "layers": layers,
        **_as_json(stats),
        "ends_to_other_ends": _as_lists(totals.average("ends_to_other_ends", totals.groups)),
    }
    if config.ideal:
        result["ideal"] = _as_json(measure(ideal(g), g, samples, config.seed, setup))["by_head"]
    try:
        with runs.saving(analysis, result) as folder:
            _draw_distances(stats, layers, folder)
            for number, view in views(stats).items():
                _draw_view(number, view, layers, folder)
            d, A = next(_patterns(model.attention_weights, g, samples, config.seed, setup))
            _draw_example(g, d, A, stats, layers, folder)
    finally:
        print(json.dumps(result) if config.json else _as_text(result, stats))


if __name__ == "__main__":
    from cfglab.cli import run_script

    run_script(main)
