"""The report's sections on what a model learns: Results 1 to 3 and 10, Appendices G and H.

claims.py says what a section is. The paper's numbers were read from its figures.

    python reproduce.py --preset laptop --only 1 10 H
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import plots
import runs
from claims import (
    COMPETENT,
    SAME_MODEL,
    Claim,
    Folders,
    Part,
    accuracy_text,
    mean_text,
    model_text,
    read,
    scores_table,
    training_text,
)
from intervals import spread, spread_text
from plots import Grid

_FIGURE_4 = {  # accuracy in % and KL in units of 0.00001, for abs, rel, rot, pos and uni
    "cfg3b": ("99.8 99.8 99.8 99.9 99.9", "8 11 9 9 4"),
    "cfg3i": ("99.5 99.8 99.4 99.8 99.6", "24 14 28 15 21"),
    "cfg3h": ("96.8 99.7 99.6 99.0 98.9", "78 23 23 27 36"),
    "cfg3g": ("64.1 99.1 98.6 97.0 96.7", "450 34 47 58 69"),
    "cfg3f": ("57.1 98.8 97.6 93.9 92.8", "455 43 60 93 112"),
    "cfg3e1": ("98.1 98.4 98.2 98.3 98.6", "19 14 16 13 11"),
    "cfg3e2": ("99.3 99.6 99.6 99.5 99.4", "31 25 25 11 11"),
}
_Seeds = dict[tuple[str, str], list[dict[str, Any]]]  # each seed's result, by grammar and kind


def _the_model(found: Folders) -> str:
    r = read(folder := found["inside"][0], "evaluate")
    size = f"{r['parameters']:,} parameters, and {accuracy_text(r)}% accuracy"
    return f"The model has {size}: {model_text(folder)}."


def accuracy(found: Folders, figures: Path) -> list[Part]:
    big = read(found["inside"][0], "evaluate")
    prompted = big["completions"][-1]
    seeds: _Seeds = defaultdict(list)
    for folder in found["kinds"]:
        r = read(folder, "evaluate")
        r["log"] = runs.read_log(folder)
        seeds[r["data"], r["pos"]].append(r)
    hard = [*seeds][-1][0]
    on_hard = {pos: results for (name, pos), results in seeds.items() if name == hard}
    kl = {pos: spread(r["kl"] for r in results) for pos, results in on_hard.items()}
    _draw_kinds(seeds, hard, figures / "kinds.png")

    def beat(text: str, paper: str, better: list[str], worse: list[str]) -> Claim:
        ours = "; ".join(f"{pos} {spread_text(kl[pos], '.4f')}" for pos in better + worse)
        return Claim(
            text,
            paper=f"KL on cfg3f: {paper}",
            ours=f"on {hard}: {ours}",
            holds_if="each seed has a lower KL than any of theirs",
            held=max(kl[pos]["high"] for pos in better) < min(kl[pos]["low"] for pos in worse),
        )

    relative, blind = ["rel", "rot"], ["pos", "uni"]
    texts = [
        [f"{a}, {k}" for a, k in zip(*map(str.split, row), strict=True)]
        for row in _FIGURE_4.values()
    ]
    paper = Grid(None, [*_FIGURE_4], ["abs", *relative, *blind], texts)
    return [
        Claim(
            f"A GPT writes valid strings of {big['data']}",
            paper="99.8%",
            ours=f"{accuracy_text(big)}%, and {accuracy_text(prompted)}% "
            f"after {prompted['cut']} tokens",
            holds_if="both are 90% or more",
            held=min(big["accuracy"], prompted["accuracy"]) >= 0.9,
        ),
        beat("rel and rot beat abs", "0.0004, 0.0006; 0.0046", relative, ["abs"]),
        beat("Even pos and uni beat abs", "0.0009, 0.0011; 0.0046", blind, ["abs"]),
        beat("rel and rot beat pos and uni", "0.0004, 0.0006; 0.0009, 0.0011", relative, blind),
        *_finite(found["finite"]),
        f"The first row, like Results 2 to 9, is of one model. {_the_model(found)}",
        f"Figure 4 at this scale, with seeds 0 to {len(on_hard['abs']) - 1} in each row: "
        f"{training_text(found['kinds'][0])}.",
        _figure_4(seeds),
        _caveat([r for results in on_hard.values() for r in results]),
        figures / "kinds.png",
        plots.markdown("the paper's accuracy in %, and KL × 100,000", paper),
    ]


def _draw_kinds(seeds: _Seeds, hard: str, path: Path) -> None:
    panels: dict[str, dict] = defaultdict(dict)
    for (name, pos), results in seeds.items():
        tokens = [line["tokens"] / 1e6 for line in results[0]["log"]]
        kl = np.median([[line["kl"] for line in r["log"]] for r in results], 0)
        panels[name][pos] = (tokens, kl)
    best, *_, worst = sorted(panels[hard], key=lambda pos: panels[hard][pos][1][-1])
    title = f"On {hard}, {best} ends with the lowest KL, and {worst} with the highest"
    plots.lines(
        path, title, panels, "training tokens, millions", "KL, median over seeds", log_y=True
    )


def _caveat(results: list[dict[str, Any]]) -> str:
    if (best := max(r["accuracy"] for r in results)) >= COMPETENT:
        return ""
    return (
        f"No model here has learned {results[0]['data']}: the best is {best:.0%} accurate. "
        "So these verdicts say which learns sooner. The paper's are about fully trained models."
    )


def _figure_4(seeds: _Seeds) -> str:
    def row(results: list[dict[str, Any]]) -> list[str]:
        ours, true = (
            np.median([r[k] for r in results]) for k in ("entropy_bits", "true_entropy_bits")
        )
        return [
            f"{results[0]['parameters']:,}",
            spread_text(spread(r["accuracy"] for r in results), ".1f", 100),
            spread_text(spread(r["completions"][-1]["accuracy"] for r in results), ".1f", 100),
            spread_text(spread(r["kl"] for r in results), ".4f"),
            f"{ours:.1f} / {true:.1f}",
        ]

    columns = ["parameters", "accuracy, %", "after a prompt, %", "KL", "entropy / the true one"]
    grid = Grid(None, [", ".join(key) for key in seeds], columns, [*map(row, seeds.values())])
    return plots.markdown("grammar, kind", grid)


def _finite(folders: list[Path]) -> list[Part]:
    if not (kl := {(r := read(folder, "evaluate"))["pos"]: r["kl"] for folder in folders}):
        return []
    ours = "KL: " + "; ".join(f"{pos} {value:.4f}" for pos, value in kl.items())
    text, held = "A finite training set changes little", max(kl, key=lambda p: kl[p]) == "abs"
    table = scores_table(folders, "with a finite training set")
    return [Claim(text, "similar conclusions", ours, "abs is still the worst", held), table]


def diversity(found: Folders, figures: Path) -> list[Part]:
    r = read(folder := found["inside"][0], "evaluate")
    cells = [(c["model"]["distinct"], c["truth"]["distinct"]) for c in r.get("diversity", ())]
    least = min((ours / true for ours, true in cells if true >= 100), default=np.nan)
    return [
        Claim(
            "The model's entropy is the grammar's",
            paper="the grammar's is 169 bits",
            ours=f"{mean_text(r, 'entropy_bits', '.1f')} against "
            f"{mean_text(r, 'true_entropy_bits', '.1f')}",
            holds_if="within 5%",
            held=abs(r["entropy_bits"] / r["true_entropy_bits"] - 1) <= 0.05,
        ),
        Claim(
            "It has not learned a few patterns by heart",
            paper="as few collisions as the grammar",
            ours=f"at least {least:.0%} of the grammar's distinct expansions, in "
            f"{r.get('diversity_samples', 0):,} valid strings",
            holds_if="90%, wherever the grammar has 100 or more",
            held=None if np.isnan(least) else least >= 0.9,
        ),
        _the_model(found),
        folder / "diversity.png",
    ]


def distribution(found: Folders, figures: Path) -> list[Part]:
    r = read(folder := found["inside"][0], "evaluate")
    gap, chance = r.get("marginal_gap", np.nan), r.get("marginal_gap_by_chance", np.nan)
    return [
        Claim(
            "Its KL is small", "0.00009", mean_text(r, "kl", ".5f"), "under 0.01", r["kl"] < 0.01
        ),
        Claim(
            "Its marginals p(a, i) are the grammar's",
            paper="alike to the eye",
            ours=f"off by {gap:.3f} at most; a second draw from the grammar, by {chance:.3f}",
            holds_if="within twice that",
            held=None if np.isnan(gap) else gap <= 2 * chance,
        ),
        SAME_MODEL,
        folder / "marginals.png",
    ]


def implicit(found: Folders, figures: Path) -> list[Part]:
    rows = [read(folder, "evaluate") for folder in found["implicit"]]
    plain, *bags = (r for r in rows if r["pos"] == rows[0]["pos"])  # the first kind is judged
    disjoint, shared = (
        min((r for r in bags if r["config"].overlapping == kind), key=lambda r: r["accuracy"])
        for kind in (False, True)
    )
    close = min(disjoint["accuracy"], shared["accuracy"]) >= plain["accuracy"] - 0.1
    groupings = [r["embeddings"]["grouping"] for r in bags]
    cells = [[accuracy_text(r), mean_text(r, "kl", ".5f"), _grouping(r)] for r in rows]
    labels = [f"{r['data']}, {r['pos']}" for r in rows]
    grid = Grid(None, labels, ["accuracy, %", "KL", "grouping"], cells)
    return [
        Claim(
            "Bags of tokens are learned about as well",
            paper="very well",
            ours=f"at worst, disjoint {accuracy_text(disjoint)}% and overlapping "
            f"{accuracy_text(shared)}%; without bags {accuracy_text(plain)}%",
            holds_if="within 10 points, in all eight",
            held=close if plain["accuracy"] >= COMPETENT else None,
        ),
        Claim(
            "The embeddings group by bag",
            paper="blocks in Figure 11",
            ours=f"correlations {min(groupings):.2f} to {max(groupings):.2f} higher within bags",
            holds_if="0.2 or more, in all eight",
            held=min(groupings) >= 0.2,
        ),
        f"Each row is one run. The first: {model_text(found['implicit'][0])}. "
        f"The picture is of {bags[2]['data']}.",
        plots.markdown("grammar, kind", grid),
        found["implicit"][3] / "embeddings.png",
    ]


def _grouping(r: dict[str, Any]) -> str:
    return f"{r['embeddings']['grouping']:.2f}" if "embeddings" in r else ""


def other_grammars(found: Folders, figures: Path) -> list[Part]:
    results = {folder: read(folder, "evaluate") for folder in found["families"]}
    by_grammar = defaultdict(list)
    for folder, r in results.items():
        by_grammar[r["data"]].append(folder)
    best = {  # each grammar's most accurate run
        name: max(folders, key=lambda folder: results[folder]["accuracy"])
        for name, folders in by_grammar.items()
    }
    recipes = defaultdict(list)
    for name, folder in best.items():
        recipes[training_text(folder)].append(name)
    return [
        Claim(
            "Unbalanced grammars are learned too",
            paper="almost perfectly",
            ours="; ".join(f"{name} {accuracy_text(results[f])}%" for name, f in best.items()),
            holds_if="90% or more on each, for the best kind that was run",
            held=min(results[folder]["accuracy"] for folder in best.values()) >= 0.9,
        ),
        "The grammars are our own draws, and each row is one run. "
        + " ".join(f"For {' and '.join(names)}: {text}." for text, names in recipes.items()),
        scores_table(found["families"]),
        *_sizes(found["sizes"]),
    ]


def _sizes(folders: list[Path]) -> list[Part]:
    if not folders:
        return ["The sweeps of sizes, on cfg3f and on a treebank, are in `--preset paper`."]
    results = [read(folder, "evaluate") for folder in folders]
    found: list[Part] = []
    for name in dict.fromkeys(r["data"] for r in results):
        r = min((r for r in results if r["data"] == name), key=lambda r: r["parameters"])
        ours = f"{accuracy_text(r)}%, with {r['parameters']:,} parameters"
        if name == "cfg3f":
            text, held = "The smallest model cannot learn cfg3f", r["accuracy"] < 0.5
            found.append(Claim(text, "it cannot", ours, "under 50%", held))
        else:
            text, held = "The smallest model learns the treebank", r["accuracy"] >= 0.9
            found.append(Claim(text, "about 95%", ours, "90% or more", held))
    return [*found, scores_table(folders)]


def uniform_attention(found: Folders, figures: Path) -> list[Part]:
    rows = sorted((read(folder, "evaluate") for folder in found["uniform"]), key=lambda r: r["kl"])
    uni = [r for r in rows if r["pos"] == "uni"][-1]
    best = next(r for r in rows if r["pos"] == "abs")
    return [
        Claim(
            "uni beats abs, even one with more parameters",
            paper="in every setting",
            ours=f"KL of the worse uni {mean_text(uni, 'kl', '.4f')}; "
            f"best abs {mean_text(best, 'kl', '.4f')}",
            holds_if="it is lower",
            held=uni["kl"] < best["kl"],
        ),
        f"Each is one run: {training_text(found['uniform'][0])}.",
        scores_table(found["uniform"]),
        _caveat(rows),
    ]
