"""The report's sections on the inside of the model: Results 4 to 9.

Each section is followed by its rules; claims.py says what those are. Results 4 and 5 read a run's
probe.json, and the rest its attention_stats.json. The paper's numbers were read from its figures.

    python -m cfglab reproduce --preset laptop --only 4 7
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cfglab.intervals import percent_text
from cfglab.peaks import View, views
from cfglab.reproduce.claims import (
    SAME_MODEL,
    Claim,
    Finding,
    Folders,
    Part,
    Result,
    doubt_of_accuracy,
    model_text,
    read,
    table,
    unless_in_doubt,
    untested,
)

_NO_CONTROL = "It needs its positive control, from the flag --ideal"


def _doubt_of_model(folder: Path) -> str:
    return doubt_of_accuracy(read(folder, "evaluate")["accuracy"])


# Result 4: the tree in the last layer

_FIGURE_5: dict[str, list] = {  # the full probe's accuracy on cfg3b, in %, from NT2 to NT6
    "rot": [100, 100, 100, 100, 100],
    "masked LM": [99.9, 99.7, 100, 100, 100],
    "untrained": [62.7, 61.5, 56.8, 65.7, 85.0],
}
_MIN_PROBE_SCORE = 0.95  # our reading of "almost perfectly"
_ONE_SIDED = (
    "The full probe has fixed windows in place of fitted position vectors, with half as many heads "
    "again that look behind. The windows were chosen by trials on the reference model and on ideal "
    "states, with other strings than these."
)
_LONGER_FIT = (
    "On the reference model, the full probe's scores still rise slowly with more steps. The "
    "manual's `inside.md` has a fit that is 16 times as long, and gives the same verdicts."
)


def full_probe(found: Folders, figures: Path) -> list[Part]:
    """Result 4: a linear probe reads the parse tree from the last layer (Figures 5, 20 and 21)."""
    folder = found["inside"][0]
    result = read(folder, "probe")
    doubt = _doubt_of_model(folder)
    settings = result["settings"]
    ancestors = _probe_finds(
        "The full probe finds every ancestor", "100% accuracy", result, "ancestors", mask="full"
    )
    boundaries = _probe_finds_boundaries(result, mask="full")
    by_layer = _levels_arrive_in_order("in later layers", result, "layers", unit="layer")
    by_step = _levels_arrive_in_order("later in training", result, "snapshots", unit="step")
    doubt_of_probe = _doubt_of_probe(result, "ancestors", mask="full")
    parts: list[Part] = [
        unless_in_doubt(ancestors, doubt),
        unless_in_doubt(_untrained_model_hides_ancestors(result), doubt, doubt_of_probe),
        unless_in_doubt(boundaries, doubt),
        unless_in_doubt(by_layer, doubt, doubt_of_probe),
        unless_in_doubt(by_step, doubt, doubt_of_probe),
        _boundaries_are_precise(result, mask="full"),
    ]
    for sweep in ("layers", "snapshots"):
        if len(result[sweep]) > 1:  # or else probe.py had nothing to draw
            parts.append(folder / f"probe_{sweep}.png")
    return [
        *parts,
        _probe_table(found["inside"], metric="ancestors", mask="full", paper=_FIGURE_5),
        f"{SAME_MODEL} The probes have {settings['heads']} heads and d' = {settings['dim']}, take "
        f"{settings['steps']:,} steps of {settings['batch_size']} strings, and are scored on "
        f"{settings['samples']:,} strings. The paper's have 16 heads and d' = 1,024, and take "
        "30,000 steps of 60 strings. A probe's score is a lower bound on what the states hold. "
        "The ideal states are the parser's own beliefs about which symbols end at each token.",
        _ONE_SIDED if settings.get("one_sided") else "",
        _LONGER_FIT if result["config"].preset == "reference" else "",
        "One criterion was changed after seeing a model with seed 0: boundaries are judged by "
        "accuracy, as the paper does, and no longer by precision and recall. On the top levels "
        "the majority guess, that no token is an end, is itself very accurate, so the probe must "
        "also beat that.",
    ]


def _probe_finds(text: str, paper: str, result: Result, metric: str, mask: str) -> Claim:
    worst = _worst_level(result, metric, mask)
    claim = Claim(
        text,
        paper=paper,
        ours=f"at worst {worst.text}",
        holds_if=f"every level reaches {_MIN_PROBE_SCORE:.0%}",
        held=worst.score >= _MIN_PROBE_SCORE,
    )
    return unless_in_doubt(claim, _doubt_of_probe(result, metric, mask))


def _probe_finds_boundaries(result: Result, mask: str) -> Claim:
    """Accuracy alone would pass a probe that finds no end of cfg3b's NT2 or NT3: they are rare."""
    most_errors = 0.5  # as a share of those of the majority guess

    def levels_near_the_guess(metric: str) -> str:
        levels = []
        for level, guess in result["majority_boundaries"].items():
            errors = 1 - result[metric][mask][level]
            if errors > most_errors * (1 - guess):
                levels.append(f"NT{level}")
        return ", ".join(levels)

    worst = _worst_level(result, "boundaries", mask)
    weak_levels = levels_near_the_guess("boundaries")
    ours = f"at worst {worst.text}"
    if weak_levels:
        ours += f", and too near the majority guess on {weak_levels}"
    claim = Claim(
        f"The {mask} probe finds the boundaries",
        paper="almost perfectly",
        ours=ours,
        holds_if=f"every level reaches {_MIN_PROBE_SCORE:.0%}, with at most {most_errors:.0%} of "
        "the errors of the majority guess",
        held=worst.score >= _MIN_PROBE_SCORE and not weak_levels,
    )
    doubt = _doubt_of_probe(result, "boundaries", mask)
    if not doubt and levels_near_the_guess("ideal_boundaries"):
        doubt = "Even on ideal states the probe is too near that guess, so it needs a longer fit"
    return unless_in_doubt(claim, doubt)


def _doubt_of_probe(result: Result, metric: str, mask: str) -> str:
    """Empty if the same fit passes on states that are known to hold the tree."""
    if f"ideal_{metric}" not in result:
        return _NO_CONTROL
    worst = _worst_level(result, f"ideal_{metric}", mask)
    if worst.score >= _MIN_PROBE_SCORE:
        return ""
    return f"Even on ideal states the probe scores {worst.text}, so it needs a longer fit"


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


def _levels_arrive_in_order(when: str, result: Result, sweep: str, unit: str) -> Claim:
    """Appendices C.2 and C.3. A level arrives where its score has made most of its gain."""
    share_of_gain = 0.9
    least_gain = 0.1  # a level that gains less never appears, so it has no place in the order
    claim = Claim(
        f"The levels nearer the root appear {when}",
        paper="they appear one after another",
        ours=f"one {unit} was probed",
        holds_if=f"no level makes {share_of_gain:.0%} of its gain over the majority guess before "
        "the level below it does, and the highest does so after the lowest",
        held=None,
    )
    if len(result[sweep]) < 2:
        doubt = f"It needs --all_{sweep}, which fits a probe for each"
        if sweep == "snapshots":
            doubt += (
                ". `reference` comes without its snapshots; to train it again and probe them takes "
                "an estimated three hours on two cores"
            )
        return untested(claim, doubt)

    arrivals = {}  # from the lowest level up
    for level, guess in reversed(result["majority_ancestors"].items()):
        gains = {int(n): scores["ancestors"][level] - guess for n, scores in result[sweep].items()}
        enough = share_of_gain * max(gains.values())
        if max(gains.values()) < least_gain:
            return untested(
                claim._replace(ours=f"NT{level} stays near the majority guess at every {unit}"),
                "It needs a model and a probe that find every level",
            )
        arrivals[level] = min(n for n in gains if gains[n] >= enough)
    order = list(arrivals.values())
    return claim._replace(
        ours=", ".join(f"NT{level} at {unit} {n:,}" for level, n in arrivals.items()),
        held=order == sorted(order) and order[0] < order[-1],
    )


def _boundaries_are_precise(result: Result, mask: str) -> Finding:
    """A stricter test than accuracy: always saying "no end" is 99.3% accurate on cfg3b's NT2."""
    min_score = 0.9
    precision = _worst_level(result, "boundary_precision", mask)
    recall = _worst_level(result, "boundary_recall", mask)
    untrained_recall = _worst_level(result, "untrained_boundary_recall", mask)
    return Finding(
        f"The {mask} probe finds the boundaries by precision and recall too",
        paper="",
        ours=f"at worst, precision is {precision.text} and recall {recall.text}. "
        f"In an untrained model, recall is {untrained_recall.text}",
        holds_if=f"both reach {min_score:.0%} at every level",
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
    doubt = _doubt_of_model(folder)
    ancestors = _probe_finds(
        "The state at an NT's end alone says which NT it is",
        "at worst 99.6% accuracy",
        result,
        "ancestors_at_ends",
        mask="diagonal",
    )
    nearby_ancestors = _probe_finds(
        "The states within one token of an NT's end name that NT",
        "it is encoded at the end, or at one token from it",
        result,
        "ancestors_at_ends",
        mask="tridiagonal",
    )
    boundaries = _probe_finds_boundaries(result, mask="tridiagonal")
    return [
        unless_in_doubt(ancestors, doubt),
        unless_in_doubt(nearby_ancestors, doubt),
        unless_in_doubt(boundaries, doubt),
        _boundaries_are_precise(result, mask="tridiagonal"),
        folder / "probe_ends.png",
        _probe_table(found["inside"], metric="ancestors_at_ends", mask="diagonal", paper=_FIGURE_7),
        "The model, the probes and the changed criterion are those of Result 4.",
    ]


def masked_lm(found: Folders, figures: Path) -> list[Part]:
    """Results 4 and 5: a masked LM does not keep the top levels at the NT ends."""
    folders = [found["inside"][0], *found["masked"]]
    return [
        _masked_lm_keeps_less(causal=read(folders[0], "probe"), masked=read(folders[1], "probe")),
        _probe_table(folders, metric="ancestors_at_ends", mask="diagonal", paper=_FIGURE_7),
        f"The probes are those of Result 4. The masked LM: {model_text(folders[1])}. One criterion "
        "was changed after seeing models with seed 0: only the top two levels are compared, since "
        "the paper speaks of the deep ones. There is a verdict only if the masked LM is within 5 "
        "points of the GPT on each of the other levels. That rule was fixed before this masked LM "
        "was probed.",
        "The two models read as many tokens, but the masked LM learns from only 15% of them. Where "
        "the GPT has exact targets, that gives it a further lead, which the paper's does not have.",
        "Only Result 5's statement is judged. Result 4's is about the full probe, and needs a "
        "harder grammar: the paper's masked LM passes it on cfg3b, and falls to 77.5% on cfg3f.",
        _probe_table(folders, metric="ancestors", mask="full", paper=_FIGURE_5),
    ]


def _masked_lm_keeps_less(causal: Result, masked: Result) -> Claim:
    """The paper's masked LM has the low levels, and lacks the deep ones, near the root."""
    min_gap = 0.05
    causal_scores = causal["ancestors_at_ends"]["diagonal"]
    masked_scores = masked["ancestors_at_ends"]["diagonal"]
    levels = list(masked_scores)
    deep = levels[:2]
    low = levels[2:]
    causal_worst = _worst_level(causal, "ancestors_at_ends", mask="diagonal", among=deep)
    masked_worst = _worst_level(masked, "ancestors_at_ends", mask="diagonal", among=deep)
    claim = Claim(
        "A masked LM keeps less of the top two levels at NT ends",
        paper="at worst 85.7%",
        ours=f"at worst {masked_worst.text}, against the GPT's {causal_worst.text}",
        holds_if=f"the first is lower by {100 * min_gap:.0f} points or more",
        held=causal_worst.score - masked_worst.score >= min_gap,
    )
    if _training_tokens(masked) < _training_tokens(causal):
        return untested(claim, "It needs as many training tokens as the GPT had")
    # An untrained model would also keep less. So it must match the GPT on the low levels.
    for level in reversed(low):
        score = masked_scores[level]
        if causal_scores[level] - score >= min_gap:
            doubt = f"The masked LM scores {score:.1%} even on NT{level}, so it needs more training"
            cost = "At the laptop scale, twice the steps take an estimated seven hours of one core"
            return untested(claim, doubt, cost)
    doubt_of_gpt = ""
    if causal_worst.score < _MIN_PROBE_SCORE:
        doubt_of_gpt = "The GPT lacks those levels too, so it needs more training"
    doubt_of_probe = _doubt_of_probe(causal, "ancestors_at_ends", mask="diagonal")
    return unless_in_doubt(claim, doubt_of_probe or doubt_of_gpt)


# Reading probe.json. It holds result[metric][mask][level], and result["intervals"] in that shape.


class _WorstLevel(NamedTuple):
    score: float
    text: str  # such as "78.3 ±0.9% on NT3"


def _worst_level(
    result: Result, metric: str, mask: str, among: list[str] | None = None
) -> _WorstLevel:
    scores = result[metric][mask]
    level = min(among or scores, key=scores.get)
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


def _probe_table(folders: list[Path], metric: str, mask: str, paper: dict[str, list]) -> str:
    """A row for each probed run, then the first run's controls, then the paper's rows."""
    results = [read(folder, "probe") for folder in folders]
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
    if f"ideal_{metric}" in first:
        rows.append(["ideal states", *_cells(first, f"ideal_{metric}", mask)])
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
    claim = _heads_span_many_scales("Heads attend at many scales of distance", result)
    parts: list[Part] = [
        unless_in_doubt(claim, _doubt_of_model(folder)),
        folder / "attention_result6.png",
        f"{SAME_MODEL} Results 6 to 9 are averages over {result['samples']:,} strings, and their "
        "95% intervals come from a bootstrap. An interval of no width is left out. The paper also "
        "says that distance is the main influence on attention, which this does not test.",
    ]
    for absolute in found.get("absolute", []):
        text = "They do so even with absolute positions"
        claim = _heads_span_many_scales(text, read(absolute, "attention_stats"))
        parts.append(unless_in_doubt(claim, _doubt_of_model(absolute)))
        parts.append(f"The model with absolute positions: {model_text(absolute)}.")
    return parts


def _heads_span_many_scales(text: str, result: Result) -> Claim:
    min_factor = 4
    shortest = result["findings"]["least_median_distance"]
    longest = result["findings"]["greatest_median_distance"]
    return Claim(
        text,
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


# Results 7 to 9: attention and NT ends. Each is a table, of which the paper says something that
# should be true in every row.

_WHICH_ROWS = "A row of the figure counts only if it has two numbers to compare."
_MIN_SHARE_OF_ROWS = 0.75

_RowTest = Callable[[View, np.ndarray], tuple[int, int]]  # the rows that pass, and all that count


def to_ends(found: Folders, figures: Path) -> list[Part]:
    """Result 7: a key gets the most attention when it is the last token of a nonterminal."""
    folder = found["inside"][0]
    claim = _true_in_most_rows(
        "Attention favours NT ends",
        folder,
        number="7",
        statement="is highest at offset 0",
        test=View.peaks,
        rows_are="levels",
    )
    return [claim, folder / "attention_result7.png", f"{SAME_MODEL} {_WHICH_ROWS}"]


def ends_to_ends(found: Folders, figures: Path) -> list[Part]:
    """Result 8: attention is highest when the query and the key both end a nonterminal."""
    folder = found["inside"][0]
    result = read(folder, "attention_stats")
    claim = _true_in_most_rows(
        "NT ends attend to NT ends",
        folder,
        number="8",
        statement="is highest at the offsets 0, 0",
        test=_peaks_above_the_lowest_level,
        rows_are="levels",
    )
    parts: list[Part] = [claim, folder / "attention_result8.png"]
    if "ends_to_other_ends" in result:
        parts += _without_self_pairs(result)
    return [
        *parts,
        f"{SAME_MODEL} One criterion was changed after seeing a model with seed 0: the lowest "
        "level is left out, as in the paper's Appendix D.3.",
    ]


def _peaks_above_the_lowest_level(view: View, values: np.ndarray) -> tuple[int, int]:
    return view.peaks(values[:-1])


def _without_self_pairs(result: Result) -> list[Part]:
    """On the top levels, a cell with equal offsets is mostly tokens attending to themselves."""
    others = np.array(result["ends_to_other_ends"], float)
    view = views(_stats(result["by_head"]) | {"ends_to_ends": others})["8"]
    means = view.values.mean(axis=(0, 1))
    hits, rows = _peaks_above_the_lowest_level(view, means)
    finding = Finding(
        "NT ends attend to other NT ends, once a token's attention to itself is left out",
        paper="",
        ours=f"the mean over heads is highest at the offsets 0, 0 at {hits} of {rows} levels",
        holds_if=f"that is so at {_MIN_SHARE_OF_ROWS:.0%} or more of the levels",
        held=hits >= _MIN_SHARE_OF_ROWS * rows if rows else None,
    )
    cells = [
        [str(level), *(f"{1000 * value:.2f}" if np.isfinite(value) else "" for value in row)]
        for level, row in zip(view.rows, means, strict=True)
    ]
    corner = "B × 1000 between different tokens, by the key's and the query's offset"
    return [finding, table(corner, [str(column) for column in view.columns], cells)]


def adjacent_ends(found: Folders, figures: Path) -> list[Part]:
    """Result 9: among those ends, the nearer get more. Its two statements are judged apart."""
    folder = found["inside"][0]
    falls = _true_in_most_rows(
        "Attention between NT ends falls with their distance",
        folder,
        number="9",
        statement="falls with the distance r",
        test=_falls,
        rows_are="pairs of levels",
    )
    peaks = _true_in_most_rows(
        "NT ends attend most to the adjacent NT end",
        folder,
        number="9",
        statement="is highest at the least distance r",
        test=View.peaks,
        rows_are="pairs of levels",
    )
    return [
        falls,
        peaks,
        folder / "attention_result9.png",
        f"{SAME_MODEL} {_WHICH_ROWS} It falls if its least-squares line does. The least r is 1, "
        "since by the paper's formula r = 0 only from a token to itself. One criterion was "
        "changed after seeing a model with seed 0: the two statements were judged as one.",
    ]


def _falls(view: View, values: np.ndarray) -> tuple[int, int]:
    slopes = []
    for row in values:
        (filled,) = np.isfinite(row).nonzero()
        if len(filled) > 1:
            slope, _ = np.polyfit(filled, row[filled], deg=1)
            slopes.append(slope)
    return sum(slope < 0 for slope in slopes), len(slopes)


def _true_in_most_rows(
    text: str, folder: Path, number: str, statement: str, test: _RowTest, rows_are: str
) -> Claim:
    """Apply the test to the mean over the model's heads, and to the ideal head as a control."""
    result = read(folder, "attention_stats")

    def count(arrays: Result) -> tuple[int, int]:
        view = views(_stats(arrays))[number]
        return test(view, view.values.mean(axis=(0, 1)))

    def is_enough(hits: int, rows: int) -> bool:
        return rows > 0 and bool(hits >= _MIN_SHARE_OF_ROWS * rows)

    hits, rows = count(result["by_head"])
    view = views(_stats(result["by_head"]))[number]
    heads = [head for layer in view.values for head in layer]
    heads_that_pass = sum(is_enough(*test(view, head)) for head in heads)
    ours = (
        f"that is so for the mean over heads at {hits} of {rows} {rows_are}. "
        f"Taken alone, {heads_that_pass} of {len(heads)} heads would pass"
    )

    doubt_of_method = _NO_CONTROL
    if "ideal" in result:
        ideal_hits, ideal_rows = count(result["ideal"])
        ours += f". An ideal head passes at {ideal_hits} of {ideal_rows}"
        doubt_of_method = "" if is_enough(ideal_hits, ideal_rows) else "So this test cannot show it"

    claim = Claim(
        text,
        paper=f"attention {statement}",
        ours=ours,
        holds_if=f"that is so at {_MIN_SHARE_OF_ROWS:.0%} or more of the {rows_are}",
        held=is_enough(hits, rows),
    )
    return unless_in_doubt(claim, _doubt_of_model(folder), doubt_of_method)


def _stats(arrays: Result) -> dict[str, np.ndarray]:
    return {name: np.array(values, float) for name, values in arrays.items()}
