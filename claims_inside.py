"""The report's sections on the inside of the model: Results 4 to 9.

Each section is followed by its rules; claims.py says what those are. Results 4 and 5 read a run's
probe.json, and the rest its attention_stats.json. The paper's numbers were read from its figures.

    python reproduce.py --preset laptop --only 4 7
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import attention_stats
from claims import SAME_MODEL, Claim, Folders, Part, Result, model_text, read, table
from intervals import percent_text

# Result 4: the tree in the last layer

_FIGURE_5: dict[str, list] = {  # the full probe's accuracy on cfg3b, in %, from NT2 to NT6
    "rot": [100, 100, 100, 100, 100],
    "masked LM": [99.9, 99.7, 100, 100, 100],
    "untrained": [62.7, 61.5, 56.8, 65.7, 85.0],
}


def full_probe(found: Folders, figures: Path) -> list[Part]:
    """Result 4: a linear probe reads the parse tree from the last layer (Figure 5)."""
    folder = found["inside"][0]
    result = read(folder, "probe")
    settings = result["settings"]
    parts: list[Part] = [
        _finds_every_ancestor(result),
        _untrained_model_hides_ancestors(result),
        _finds_boundaries(result, mask="full"),
        f"The probes have {settings['heads']} heads and d' = {settings['dim']}, take "
        f"{settings['steps']:,} steps of {settings['batch_size']} strings, and are scored on "
        f"{settings['samples']:,} strings. The paper's have 16 heads and d' = 1,024, and take "
        "30,000 steps of 60 strings. A probe's score is a lower bound on what the states hold.",
        f"{SAME_MODEL} The masked LM: {model_text(found['masked'][0])}.",
        _probe_table(found, metric="ancestors", mask="full", paper=_FIGURE_5),
    ]
    for sweep in ("layers", "snapshots"):
        if len(result[sweep]) > 1:  # or else probe.py had nothing to draw
            parts.append(folder / f"probe_{sweep}.png")
    return parts


def _finds_every_ancestor(result: Result) -> Claim:
    min_accuracy = 0.95
    worst = _worst_level(result, "ancestors", mask="full")
    return Claim(
        "The full probe finds every ancestor",
        paper="100% accuracy",
        ours=f"at worst {worst.text}",
        holds_if=f"every level reaches {min_accuracy:.0%}",
        held=worst.score >= min_accuracy,
    )


def _untrained_model_hides_ancestors(result: Result) -> Claim:
    min_gap = 0.15
    trained = _worst_level(result, "ancestors", mask="full")
    untrained = _worst_level(result, "untrained_ancestors", mask="full")
    return Claim(
        "It does not find them in an untrained model",
        paper="at worst 56.8%",
        ours=f"at worst {untrained.text}",
        holds_if=f"that is {100 * min_gap:.0f} points or more below the trained model's worst",
        held=trained.score - untrained.score >= min_gap,
    )


def _finds_boundaries(result: Result, mask: str) -> Claim:
    min_score = 0.9
    precision = _worst_level(result, "boundary_precision", mask)
    recall = _worst_level(result, "boundary_recall", mask)
    accuracy = _worst_level(result, "boundaries", mask)
    untrained_recall = _worst_level(result, "untrained_boundary_recall", mask)
    return Claim(
        f"The {mask} probe finds the boundaries",
        paper="almost perfectly",
        ours=f"at worst, precision is {precision.text}, recall {recall.text} and accuracy "
        f"{accuracy.text}. In an untrained model, recall is {untrained_recall.text}",
        holds_if=f"precision and recall reach {min_score:.0%} at every level",
        held=min(precision.score, recall.score) >= min_score,
    )


# Result 5: ancestors at NT ends

_FIGURE_7: dict[str, list] = {  # the same for the diagonal probe, at NT ends
    "rot": [100, 99.8, 99.6, 100, 100],
    "masked LM": [85.7, 85.7, 98.9, 100, 100],
    "untrained": [83.4, 68.0, 66.8, 75.6, 91.3],
}


def local_probe(found: Folders, figures: Path) -> list[Part]:
    """Result 5: the state at a nonterminal's last token says which one it is (Figure 7)."""
    folder = found["inside"][0]
    result = read(folder, "probe")
    masked = read(found["masked"][0], "probe")
    return [
        _end_holds_its_ancestor(result),
        _finds_boundaries(result, mask="tridiagonal"),
        _masked_lm_keeps_less(result, masked),
        "The models and the probes are those of Result 4.",
        _probe_table(found, metric="ancestors_at_ends", mask="diagonal", paper=_FIGURE_7),
        folder / "probe_ends.png",
    ]


def _end_holds_its_ancestor(result: Result) -> Claim:
    min_accuracy = 0.95
    worst = _worst_level(result, "ancestors_at_ends", mask="diagonal")
    return Claim(
        "The state at an NT's end alone says which NT it is",
        paper="at worst 99.6% accuracy",
        ours=f"at worst {worst.text}",
        holds_if=f"every level reaches {min_accuracy:.0%}",
        held=worst.score >= min_accuracy,
    )


def _masked_lm_keeps_less(causal: Result, masked: Result) -> Claim:
    min_gap = 0.05
    causal_worst = _worst_level(causal, "ancestors_at_ends", mask="diagonal")
    masked_worst = _worst_level(masked, "ancestors_at_ends", mask="diagonal")
    comparable = _training_tokens(masked) >= _training_tokens(causal)
    holds_if = f"that is {100 * min_gap:.0f} points or more below the GPT's worst"
    holds_if += ", after as much training"
    if not comparable:
        holds_if += ", which it has not had"
    return Claim(
        "A masked LM keeps less there",
        paper="at worst 85.7%",
        ours=f"at worst {masked_worst.text}",
        holds_if=holds_if,
        held=causal_worst.score - masked_worst.score >= min_gap if comparable else None,
    )


# Reading probe.json. It holds result[metric][mask][level], and result["intervals"] in that shape.


class _WorstLevel(NamedTuple):
    score: float
    text: str  # such as "78.3 ±0.9% on NT3"


def _worst_level(result: Result, metric: str, mask: str) -> _WorstLevel:
    scores = result[metric][mask]
    level = min(scores, key=scores.get)
    interval = result["intervals"][metric][mask][level]
    return _WorstLevel(scores[level], f"{percent_text(scores[level], interval)}% on NT{level}")


def _cells(result: Result, metric: str, mask: str | None = None) -> list[str]:
    """Each level's score, as text. The majority guess and the ceiling have no mask."""
    scores = result[metric]
    intervals = result["intervals"][metric]
    if mask is not None:
        scores = scores[mask]
        intervals = intervals[mask]
    return [percent_text(scores[level], intervals[level]) for level in scores]


def _training_tokens(result: Result) -> int:
    config = result["config"]
    return config.steps * config.batch_size * config.context


def _probe_table(found: Folders, metric: str, mask: str, paper: dict[str, list]) -> str:
    """A row for each probed run, then the first run's controls, then the paper's rows."""
    results = [read(folder, "probe") for folder in found["inside"] + found["masked"]]
    first = results[0]
    rows = []
    for result in results:
        config = result["config"]
        model = "masked LM" if config.objective == "masked" else config.pos
        label = f"{result['data']}, {model}"
        share = _training_tokens(result) / _training_tokens(first)
        if share != 1:
            label += f", on {share:.0%} of the tokens"
        rows.append([label, *_cells(result, metric, mask)])

    first_label = rows[0][0]
    rows.append([f"{first_label}, untrained", *_cells(first, f"untrained_{metric}", mask)])
    rows.append(["majority guess", *_cells(first, f"majority_{metric}")])
    if mask == "diagonal":
        rows.append(["ceiling of a causal model", *_cells(first, "ceiling")])
    if first["data"] == "cfg3b":
        rows += [[f"the paper's {name}", *map(str, scores)] for name, scores in paper.items()]

    levels = [f"NT{level}" for level in first[metric][mask]]
    return table(f"{mask} probe, {metric.replace('_', ' ')}, %", levels, rows)


# Result 6: attention by distance


def by_distance(found: Folders, figures: Path) -> list[Part]:
    """Result 6: attention depends on distance, and the heads differ in how far they look."""
    folder = found["inside"][0]
    result = read(folder, "attention_stats")
    return [
        _heads_span_many_scales(result),
        f"{SAME_MODEL} In Results 6 to 9, the 95% intervals come from a bootstrap over "
        f"{result['samples']:,} strings. An interval of no width is left out.",
        folder / "attention_result6.png",
    ]


def _heads_span_many_scales(result: Result) -> Claim:
    min_factor = 4
    shortest = result["findings"]["least_median_distance"]
    longest = result["findings"]["greatest_median_distance"]
    return Claim(
        "Heads attend by distance, at many scales",
        paper="some heads look near, and some far",
        ours="the heads' median distances, in tokens, run from "
        f"{shortest:g}{_interval_text(result, 'least_median_distance', 'g')} to "
        f"{longest:g}{_interval_text(result, 'greatest_median_distance', 'g')}",
        holds_if=f"they differ by a factor of {min_factor} or more",
        held=longest >= min_factor * max(shortest, 1),  # a distance of 0 counts as 1
    )


def _interval_text(result: Result, finding: str, style: str) -> str:
    """The interval to put after a finding; nothing if every resampling gave that same value."""
    low, high = result["intervals"][finding]
    if low == high == result["findings"][finding]:
        return ""
    return f" (95% interval {low:{style}} to {high:{style}})"


# Results 7 to 9: attention and NT ends. Each is a table, in which the paper says that one column
# is the highest in every row.

_WHICH_ROWS = "A row of the figure counts only if it has a value in that column and in another."


def to_ends(found: Folders, figures: Path) -> list[Part]:
    """Result 7: a key gets the most attention when it is the last token of a nonterminal."""
    folder = found["inside"][0]
    claim = _peaks_as_claimed(
        "Attention favours NT ends",
        read(folder, "attention_stats"),
        number="7",
        column="offset 0",
        rows_are="levels",
    )
    return [claim, f"{SAME_MODEL} {_WHICH_ROWS}", folder / "attention_result7.png"]


def ends_to_ends(found: Folders, figures: Path) -> list[Part]:
    """Result 8: attention is highest when the query and the key both end a nonterminal."""
    folder = found["inside"][0]
    claim = _peaks_as_claimed(
        "NT ends attend to NT ends",
        read(folder, "attention_stats"),
        number="8",
        column="offsets 0, 0",
        rows_are="levels",
    )
    return [
        claim,
        f"{SAME_MODEL} {_WHICH_ROWS}",
        folder / "attention_result8.png",
        "On the top levels, a cell with equal offsets is mostly tokens attending to themselves.",
    ]


def adjacent_ends(found: Folders, figures: Path) -> list[Part]:
    """Result 9: among those ends, the nearest gets the most."""
    folder = found["inside"][0]
    claim = _peaks_as_claimed(
        "NT ends attend most to the adjacent NT end",
        read(folder, "attention_stats"),
        number="9",
        column="the least distance r",
        rows_are="pairs of levels",
    )
    return [claim, f"{SAME_MODEL} {_WHICH_ROWS}", folder / "attention_result9.png"]


def _peaks_as_claimed(text: str, result: Result, number: str, column: str, rows_are: str) -> Claim:
    min_share = 0.75
    arrays = {name: np.array(values, float) for name, values in result["by_head"].items()}
    view = attention_stats.views(attention_stats.Stats(**arrays))[number]
    finding = f"{view.name}_peaks"
    share = result["findings"][finding]  # of the rows, in the mean over heads

    # These counts are shown beside the verdict, and do not decide it.
    in_top_two, rows = view.peaks(view.values.mean(axis=(0, 1)), among=2)
    heads = [head for layer in view.values for head in layer]
    heads_that_pass = sum(view.peaks(head)[0] >= min_share * rows for head in heads)

    return Claim(
        text,
        paper=f"attention is highest at {column}",
        ours=f"the mean over heads is highest there at {round(share * rows)} of {rows} {rows_are}"
        f"{_interval_text(result, finding, '.0%')}, and among the highest two at {in_top_two}. "
        f"Taken alone, {heads_that_pass} of {len(heads)} heads would pass",
        holds_if=f"it is highest there at {min_share:.0%} or more of the {rows_are}",
        held=share >= min_share,
    )
