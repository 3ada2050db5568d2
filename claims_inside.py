"""The report's sections on the inside of the model: Results 4 to 9.

claims.py says what a section is. The paper's numbers were read from its figures.

    python reproduce.py --preset laptop --only 4 7
"""

from pathlib import Path
from typing import Any

import numpy as np

import attention_stats
import plots
from claims import SAME_MODEL, Claim, Folders, Part, model_text, read
from intervals import percent_text
from plots import Grid

_FIGURES_5_AND_7 = {  # on cfg3b, from NT2 to NT6
    "full": {
        "rot": "100 100 100 100 100",
        "masked LM": "99.9 99.7 100 100 100",
        "untrained": "62.7 61.5 56.8 65.7 85.0",
    },
    "diagonal": {
        "rot": "100 99.8 99.6 100 100",
        "masked LM": "85.7 85.7 98.9 100 100",
        "untrained": "83.4 68.0 66.8 75.6 91.3",
    },
}


def _probed(r: dict[str, Any], *keys: str) -> list[str]:
    values, intervals = r, r["intervals"]
    for key in keys:
        values, intervals = values[key], intervals[key]
    return [percent_text(values[n], intervals[n]) for n in values]


def _worst(r: dict[str, Any], metric: str, mask: str) -> tuple[float, str]:
    """The lowest level's score, and that as text."""
    level = min(levels := r[metric][mask], key=levels.get)
    return levels[level], f"{_probed(r, metric, mask)[int(level) - 2]}% on NT{level}"


def _probe_table(found: Folders, metric: str, mask: str) -> str:
    first, rows = read(found["inside"][0], "probe"), {}
    for r in [read(folder, "probe") for folder in found["inside"] + found["masked"]]:
        kind = "masked LM" if r["config"].objective == "masked" else r["config"].pos
        if (share := _tokens(r) / _tokens(first)) != 1:
            kind += f", on {share:.0%} of the tokens"
        rows[f"{r['data']}, {kind}"] = _probed(r, metric, mask)
    rows[f"{next(iter(rows))}, untrained"] = _probed(first, f"untrained_{metric}", mask)
    rows["majority guess"] = _probed(first, f"majority_{metric}")
    if mask == "diagonal":
        rows["ceiling of a causal model"] = _probed(first, "ceiling")
    if first["data"] == "cfg3b":
        rows |= {f"the paper's {name}": row.split() for name, row in _FIGURES_5_AND_7[mask].items()}
    levels = [f"NT{level}" for level in first["ceiling"]]
    corner = f"{mask} probe, {metric.replace('_', ' ')}, %"
    return plots.markdown(corner, Grid(None, [*rows], levels, [*rows.values()]))


def _boundaries(r: dict[str, Any], mask: str) -> Claim:
    (p, precision), (q, recall) = (
        _worst(r, f"boundary_{m}", mask) for m in ("precision", "recall")
    )
    ours = f"at worst, precision {precision} and recall {recall}; "
    ours += f"accuracy {_worst(r, 'boundaries', mask)[1]}; "
    ours += f"untrained, recall {_worst(r, 'untrained_boundary_recall', mask)[1]}"
    text = f"The {mask} probe finds the boundaries"
    return Claim(text, "almost perfectly", ours, "precision and recall reach 90%", min(p, q) >= 0.9)


def full_probe(found: Folders, figures: Path) -> list[Part]:
    r = read(folder := found["inside"][0], "probe")
    worst, ours = _worst(r, "ancestors", "full")
    floor, control = _worst(r, "untrained_ancestors", "full")
    return [
        Claim(
            "The full probe finds every ancestor",
            paper="100%",
            ours=f"at worst {ours}",
            holds_if="95% or more",
            held=worst >= 0.95,
        ),
        Claim(
            "An untrained model hides them",
            paper="at worst 56.8%",
            ours=f"at worst {control}",
            holds_if="15 points lower",
            held=worst - floor >= 0.15,
        ),
        _boundaries(r, "full"),
        "The probes have {heads} heads and d' = {dim}, take {steps:,} steps of "
        "{batch_size} strings, and are scored on {samples:,}. The paper's have 16 and 1,024, and "
        "take 30,000 of 60. A probe's score is a lower bound on what the states hold.".format(
            **r["settings"]
        ),
        f"{SAME_MODEL} The masked LM: {model_text(found['masked'][0])}.",
        _probe_table(found, "ancestors", "full"),
        folder / "probe_layers.png",
        folder / "probe_snapshots.png",
    ]


def _tokens(r: dict[str, Any]) -> int:
    return r["config"].steps * r["config"].batch_size * r["config"].context


def local_probe(found: Folders, figures: Path) -> list[Part]:
    r, masked = (read(found[group][0], "probe") for group in ("inside", "masked"))
    (worst, ours), (lower, theirs) = (
        _worst(p, "ancestors_at_ends", "diagonal") for p in (r, masked)
    )
    equal = _tokens(r) <= _tokens(masked)
    return [
        Claim(
            "One position at an NT's end holds its name",
            paper="at worst 99.6%",
            ours=f"at worst {ours}",
            holds_if="95% or more",
            held=worst >= 0.95,
        ),
        _boundaries(r, "tridiagonal"),
        Claim(
            "A masked LM keeps less there",
            paper="at worst 85.7%",
            ours=f"at worst {theirs}",
            holds_if="5 points lower, after as much training"
            + ("" if equal else ", which it has not had"),
            held=worst - lower >= 0.05 if equal else None,
        ),
        "The models and the probes are those of Result 4.",
        _probe_table(found, "ancestors_at_ends", "diagonal"),
        found["inside"][0] / "probe_ends.png",
    ]


def _finding(r: dict[str, Any], key: str, style: str = "g") -> str:
    low, high = r["intervals"][key]
    return f"{r['findings'][key]:{style}} ({low:{style}} to {high:{style}})"


def by_distance(found: Folders, figures: Path) -> list[Part]:
    r = read(folder := found["inside"][0], "attention_stats")
    least, greatest = "least_median_distance", "greatest_median_distance"
    return [
        Claim(
            "Heads attend by distance, at many scales",
            paper="short and long heads",
            ours=f"their median distances run from {_finding(r, least)} to "
            f"{_finding(r, greatest)} tokens",
            holds_if="a factor of 4",
            held=r["findings"][greatest] >= 4 * max(r["findings"][least], 1),
        ),
        f"{SAME_MODEL} In Results 6 to 9, parentheses give a 95% bootstrap interval over "
        f"{r['samples']:,} strings.",
        folder / "attention_result6.png",
    ]


def _peaks(found: Folders, number: str, text: str, paper: str) -> list[Part]:
    r = read(folder := found["inside"][0], "attention_stats")
    stats = attention_stats.Stats(**{k: np.array(v, float) for k, v in r["by_head"].items()})
    view = attention_stats.views(stats)[number]
    key = f"{view.name}_peaks"
    top_two, rows = view.peaks(view.values.mean((0, 1)), among=2)
    heads = [view.peaks(head)[0] >= 0.75 * rows for layer in view.values for head in layer]
    return [
        Claim(
            text,
            paper=paper,
            ours=f"in {_finding(r, key, '.0%')} of the {rows} rows of the mean over heads; "
            f"among the highest two in {top_two} rows; "
            f"heads that meet the threshold alone: {sum(heads)} of {len(heads)}",
            holds_if="three quarters of the rows",
            held=r["findings"][key] >= 0.75,
        ),
        f"{SAME_MODEL} A row of the figure counts if it has that cell and another.",
        folder / f"attention_result{number}.png",
    ]


def to_ends(found: Folders, figures: Path) -> list[Part]:
    return _peaks(found, "7", "Attention favours NT ends", "highest at offset 0")


def ends_to_ends(found: Folders, figures: Path) -> list[Part]:
    caveat = (
        "On the top levels, a cell with equal offsets is mostly tokens attending to themselves."
    )
    return [*_peaks(found, "8", "NT ends attend to NT ends", "highest at offsets 0, 0"), caveat]


def adjacent_ends(found: Folders, figures: Path) -> list[Part]:
    return _peaks(found, "9", "They favour the adjacent end", "highest at the least r")
