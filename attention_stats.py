"""Results 6 to 9: where attention goes (sections 5.1 and 5.2, Appendix D).

A[j, i] is the weight that query j gives to key i. Much of it depends on the distance j - i alone
(Result 6). Take away the mean at each distance, and the rest, B, favours the ends of
nonterminals (7), from other ends (8), and most of all from adjacent ones (9). The model is any
callable from a (batch, length) tensor of ids to a (batch, heads, length, length) for each layer.

    python attention_stats.py runs/cfg3b-rot-laptop-seed0
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import evaluate
import machine
import plots
import runs
import trees
from cli import flag, progress, read_flags, run_script
from evaluate import Setup
from grammar import Derivation, Grammar
from intervals import Interval
from linear_probe import probed_levels
from plots import Grid

Attention = Callable[[Tensor], Sequence[Tensor]]
OFFSETS = (-2, -1, 0, 1, 2)  # Result 7's delta; Result 8 takes the middle three
R_LIMIT = 12  # Result 9's distance r runs below this
_Sums = list[tuple[Tensor, Tensor]]  # for each field of Stats, a sum and its number of pairs
_GROUPS, _RESAMPLES = 50, 200  # an interval comes from drawing the groups of strings again


@dataclass(frozen=True)
class AttentionStatsConfig:
    run: str = flag(..., "a run folder", positional=True)
    samples: int | None = flag(None, "strings to average over (default: up to 1000, by cost)", 1)
    seed: int = flag(0, "fixes the strings", 0)
    device: str = flag("auto", "cpu, cuda, cuda:N or mps")
    json: bool = flag(False, "print JSON in place of the tables")


@dataclass(frozen=True)
class Stats:
    """Means, each with (layers, heads) first; NaN where no pair counts. Index 0 is level 2."""

    by_distance: np.ndarray  # (p,): the mean of A at distance p
    beyond: np.ndarray  # (p,): Result 6, the mass at distance p or further
    to_ends: np.ndarray  # (level, offset): Result 7
    ends_to_ends: np.ndarray  # (level, the key's offset, the query's offset): Result 8
    adjacent_ends: np.ndarray  # (the query's level, the key's level, r): Result 9


def measure(
    attention: Attention, g: Grammar, samples: int = 1000, seed: int = 0, setup: Setup = Setup()
) -> Stats:
    """The means over so many fresh strings."""
    return _stats(_grouped_sums(attention, g, samples, seed, setup))


def _grouped_sums(
    attention: Attention, g: Grammar, samples: int, seed: int, setup: Setup
) -> list[_Sums]:
    """Two passes over the same strings: one for the position bias, and one for what is left."""
    probed_levels(g)  # refuses a grammar that has none
    strings = partial(_patterns, attention, g, samples, seed, setup)
    bias = _in_groups(_position_sums(a, setup.context) for _, a in strings())
    by_distance = _means(bias)[0]
    rest = _in_groups(_boundary_sums(a, by_distance, d) for d, a in strings())
    return [first + second for first, second in zip(bias, rest, strict=True)]


def _patterns(
    attention: Attention, g: Grammar, samples: int, seed: int, setup: Setup
) -> Iterator[tuple[Derivation, Tensor]]:
    """Each string with its A, (layers, heads, T, T). BOS is left out, without renormalising."""
    rng = np.random.default_rng([seed, 8])
    for _ in progress(range(samples), desc="attention"):
        (d,) = g.sample_derivations(1, rng)
        ids = torch.tensor([[g.bos, *d.tokens][: setup.context]], device=setup.device)
        with torch.no_grad():
            weights = torch.cat(list(attention(ids)))[..., 1:, 1:].float()
        yield d, weights


def _in_groups(strings: Iterator[_Sums]) -> list[_Sums]:
    """Deal the strings into groups, and add each group up, so that memory does not grow."""
    groups: dict[int, _Sums] = {}
    for i, sums in enumerate(strings):
        sums = [(s.cpu().double(), n.cpu().double()) for s, n in sums]
        groups[i % _GROUPS] = _added(groups[i % _GROUPS], sums) if i >= _GROUPS else sums
    return [*groups.values()]


def _added(a: _Sums, b: _Sums) -> _Sums:
    return [(s + t, m + n) for (s, m), (t, n) in zip(a, b, strict=True)]


def _means(groups: list[_Sums]) -> list[Tensor]:
    return [total / count for total, count in reduce(_added, groups)]


def _stats(groups: list[_Sums]) -> Stats:
    by_distance, beyond, *rest = _means(groups)
    seen = int(by_distance[0, 0].isfinite().sum())  # the longest string's length
    return Stats(*(t.numpy() for t in (by_distance[..., :seen], beyond[..., :seen], *rest)))


def _position_sums(a: Tensor, context: int) -> _Sums:
    """The sums over j of A[j, j - p], and of A[j, i] for all i <= j - p."""
    T = a.size(3)
    at = torch.stack([a.diagonal(-p, 2, 3).sum(2) for p in range(T)], 2).cpu().double()
    at, pairs = F.pad(at, (0, context - T)), (T - torch.arange(context)).clamp(min=0)
    return [(at, pairs), (at.flip(2).cumsum(2).flip(2), pairs)]


def _boundary_sums(a: Tensor, by_distance: Tensor, d: Derivation) -> _Sums:
    T, device = a.size(3), a.device
    position = torch.arange(T, device=device)
    distance = position[:, None] - position
    causal = (distance >= 0).float()
    b = (a - by_distance.to(a)[..., distance.abs()]) * causal
    ends = torch.from_numpy(d.boundaries[1:-1]).to(device)  # b_l(i): (levels, length)
    deepest = ends & (ends.cumsum(0) == 1)  # b#(i) = l

    statistics = [
        partial(_to_ends, deepest=deepest),
        partial(_ends_to_ends, ends=ends),
        partial(
            _adjacent_ends, deepest=deepest, index=torch.from_numpy(d.indices[1:-1]).to(device)
        ),
    ]
    return [(total(b), total(causal[None, None])) for total in statistics]  # ones count the pairs


# In the next three, b is (layers, heads, query j, key i), and each returns sums of it.


def _to_ends(b: Tensor, deepest: Tensor) -> Tensor:
    """Result 7: over the keys with b#(i + offset) = l."""
    return torch.einsum("abi,lki->ablk", b.sum(2), _shifted(deepest, OFFSETS, b.size(3)))


def _ends_to_ends(b: Tensor, ends: Tensor) -> Tensor:
    """Result 8: over the pairs with b_l(i + the key's offset) = b_l(j + the query's) = 1."""
    near = _shifted(ends, OFFSETS[1:-1], b.size(3))
    by_key = (b @ near.flatten(0, 1).T).unflatten(3, near.shape[:2])
    return torch.einsum("abjlk,lqj->ablkq", by_key, near)


def _adjacent_ends(b: Tensor, deepest: Tensor, index: Tensor) -> Tensor:
    """Result 9: over the pairs of ends with b#(j) = l', b#(i) = l and p_l(j) - p_l(i) = r."""
    levels, (level, at) = len(deepest), deepest[:, : b.size(3)].nonzero().T
    r = index[level[None], at[:, None]] - index[level, at]  # (query, key)
    query, key = ((at[:, None] >= at) & (r < R_LIMIT)).nonzero().T
    bins = (level[query] * levels + level[key]) * R_LIMIT + r[query, key]
    sums = b.new_zeros(*b.shape[:2], levels * levels * R_LIMIT)
    return sums.index_add_(2, bins, b[..., at[query], at[key]]).unflatten(2, (levels, levels, -1))


def _shifted(marks: Tensor, offsets: Sequence[int], T: int) -> Tensor:
    """[l, k, i] is marks[l, i + offsets[k]], or 0 outside the string."""
    padded = F.pad(marks.float(), (2, 2))
    return torch.stack([padded[:, 2 + k : 2 + k + T] for k in offsets], 1)


def _as_json(stats: Stats) -> dict[str, Any]:
    """Results 7 to 9 as dicts, averaged over layers and heads; and all of Stats as nested lists."""
    levels = range(2, 2 + stats.to_ends.shape[2])

    def nested(values: np.ndarray, keys: Sequence[Sequence[int]] = ()) -> Any:
        if keys:
            return {str(k): nested(v, keys[1:]) for k, v in zip(keys[0], values, strict=True)}
        return np.where(np.isnan(values), None, values.round(8).astype(object)).tolist()  # type: ignore[call-overload]

    keys: dict[str, list[Sequence[int]]] = {
        "to_ends": [levels, OFFSETS],
        "ends_to_ends": [levels, OFFSETS[1:-1], OFFSETS[1:-1]],
        "adjacent_ends": [levels, levels, range(R_LIMIT)],
    }
    means = {name: nested(getattr(stats, name).mean((0, 1)), k) for name, k in keys.items()}
    return means | {"by_head": {name: nested(values) for name, values in vars(stats).items()}}


class View(NamedTuple):
    """One of Results 7 to 9, as a table for each head."""

    name: str  # its field of Stats
    values: np.ndarray  # (layers, heads, rows, columns)
    rows: Sequence[object]
    columns: Sequence[object]
    peak: int  # the column that the paper says is highest
    x: str  # what the columns are

    def peaks(self, table: np.ndarray, among: int = 1) -> tuple[int, int]:
        """How many of a table's rows have that column among their highest, and how many could."""
        known = table[np.isfinite(table[:, self.peak]) & (np.isfinite(table).sum(1) > 1)]
        return int(((known > known[:, [self.peak]]).sum(1) < among).sum()), len(known)


def views(stats: Stats) -> dict[str, View]:
    layers, heads, n = stats.to_ends.shape[:3]
    levels = [f"NT{level + 2}" for level in range(n)]
    pairs = [f"{k:+d},{q:+d}" for k in OFFSETS[1:-1] for q in OFFSETS[1:-1]]
    links = [f"{q}→{k}" for q in levels for k in levels]
    both = stats.ends_to_ends.reshape(layers, heads, n, 9)
    near = stats.adjacent_ends.reshape(layers, heads, n * n, R_LIMIT)[..., 1:]
    return {
        "7": View(
            "to_ends", stats.to_ends, levels, OFFSETS, 2, "the offset from the key to an end"
        ),
        "8": View("ends_to_ends", both, levels, pairs, 4, "the offsets from key and query to ends"),
        "9": View("adjacent_ends", near, links, range(1, R_LIMIT), 0, "the ends' distance r"),
    }


def median_distances(stats: Stats) -> np.ndarray:
    """For each layer and head, the furthest distance that has over half of the mass beyond it."""
    return (stats.beyond > stats.beyond[..., :1] / 2).sum(2) - 1


def findings(stats: Stats) -> dict[str, float]:
    """The results in brief: the heads' reach, and the shares of rows that peak as claimed."""
    half = median_distances(stats)
    found = {
        "least_median_distance": float(half.min()),
        "greatest_median_distance": float(half.max()),
    }
    for view in views(stats).values():
        hits, rows = view.peaks(view.values.mean((0, 1)))
        found[f"{view.name}_peaks"] = hits / rows if rows else 0.0
    return found


def _bootstrap(groups: list[_Sums], seed: int) -> dict[str, Interval]:
    """The 95% interval of each finding. A single string gives none."""
    if len(groups) < 2:
        return {}
    draws = np.random.default_rng([seed, 11]).integers(len(groups), size=(_RESAMPLES, len(groups)))
    again = [findings(_stats([groups[i] for i in draw])) for draw in draws]
    ordered, tail = {key: sorted(a[key] for a in again) for key in again[0]}, _RESAMPLES // 40
    return {key: (values[tail], values[-1 - tail]) for key, values in ordered.items()}


def _report(stats: Stats, folder: Path) -> str:
    """Draw Figures 8 and 9, also by layer and by head, and return their tables as text."""
    (layers, heads, longest), half = stats.beyond.shape, median_distances(stats)
    curves = {
        f"layer {i}": {
            f"head {h}": (range(1, longest + 1), mass) for h, mass in enumerate(layer, 1)
        }
        for i, layer in enumerate(stats.beyond, 1)
    }
    title = f"Result 6: the heads' median distances run from {half.min()} to {half.max()} tokens"
    labels = ("distance p, plus 1", "attention at distance p or further")
    plots.lines(folder / "attention_result6.png", title, curves, *labels, log_x=True)
    text = [title, plots.table("head", Grid(half, [*curves], range(1, heads + 1)), "d")]

    for number, view in views(stats).items():
        _, values, rows, columns, peak, x = view
        mean = 1000 * values.mean((0, 1))
        title = f"Result {number}: the heads' mean B is highest with {x} at {columns[peak]}, "
        title += "in {} of {} rows".format(*view.peaks(mean))
        figures = {
            "": {"all layers and heads": mean},
            "_by_layer": {f"layer {i + 1}": 1000 * values[i].mean(0) for i in range(layers)},
            "_by_head": {
                f"layer {i + 1}, head {h + 1}": 1000 * values[i, h]
                for i, h in np.ndindex(layers, heads)
            },
        }
        for suffix, panels in figures.items():
            grids = {name: Grid(v, rows, columns) for name, v in panels.items()}
            path = folder / f"attention_result{number}{suffix}.png"
            across = heads if suffix == "_by_head" else 3
            style = ".1f" if len(grids) * mean.size < 1500 else ""
            plots.heat_maps(path, title, grids, x, "level", "B × 1000", style, across=across)
        text += [title, plots.table("B × 1000", Grid(mean, rows, columns), ".2f")]
    return "\n\n".join(text)


def main() -> None:
    config = AttentionStatsConfig(**read_flags(AttentionStatsConfig, __doc__))
    runs.require_causal(config.run, "attention_stats.py")
    machine.tune_cpu()
    run = runs.load(config.run, machine.pick_device(config.device))
    g, weights, setup = run.grammar, run.model.attention_weights, evaluate.setup_for(run.model)
    samples = config.samples or evaluate.affordable(run.model, 1000)
    groups = _grouped_sums(weights, g, samples, config.seed, setup)
    stats, ranges = _stats(groups), _bootstrap(groups, config.seed)
    result = {"run": config.run, "data": g.name, "step": run.step, "samples": samples}
    result |= {"findings": (found := findings(stats)), "intervals": ranges} | _as_json(stats)
    runs.write_json(run.folder / "attention_stats.json", result)
    text = _report(stats, run.folder) + "\n"
    for key, (low, high) in ranges.items():
        text += f"\n{key.replace('_', ' ')}: {found[key]:g} (95% interval {low:g} to {high:g})"

    d, a = next(_patterns(weights, g, 1, config.seed, setup))
    layer, head = np.unravel_index(np.nansum(stats.to_ends[..., 2], 2).argmax(), a.shape[:2])
    title = f"One string's attention in layer {layer + 1}, head {head + 1}, which most favours ends"
    nodes = trees.named(g, trees.from_derivation(d))
    plots.tree(run.folder / "attention_example.png", title, nodes, a[layer, head].cpu().numpy())
    heading = f"{config.run}: {g.name}, step {run.step:,}, {samples:,} strings\n\n"
    print(json.dumps(result) if config.json else heading + text)


if __name__ == "__main__":
    run_script(main)
