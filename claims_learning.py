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
from bracket_results import spread, spread_text
from claims import COMPETENT, Claim, Folders, Part, mean, rate, read, scale, scores, the_model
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


def accuracy(found: Folders, figures: Path) -> list[Part]:
    big, cells = read(found["inside"][0], "evaluate"), defaultdict(list)
    panels: dict[str, dict] = defaultdict(dict)
    for folder in found["kinds"]:
        r, log = read(folder, "evaluate"), runs.read_log(folder)
        cells[r["data"], r["pos"]].append(r)
        curve = ([line["tokens"] / 1e6 for line in log], [line["kl"] for line in log])
        panels[r["data"]].setdefault(r["pos"], curve)
    hard, prompted = [*panels][-1], big["completions"][-1]
    kl = {pos: spread(r["kl"] for r in cells[hard, pos]) for pos in panels[hard]}
    title = (
        f"Figure 4's first seed; on {hard}, {min(kl, key=lambda p: kl[p]['median'])} ends lowest"
    )
    plots.lines(figures / "kinds.png", title, panels, "training tokens, millions", "KL", log_y=True)

    def ahead(text: str, paper: str, better: list[str], worse: list[str]) -> Claim:
        ours = "; ".join(f"{pos} {spread_text(kl[pos], 1, '.4f')}" for pos in better + worse)
        held = max(kl[pos]["high"] for pos in better) < min(kl[pos]["low"] for pos in worse)
        return Claim(
            text,
            f"KL on cfg3f: {paper}",
            f"on {hard}: {ours}",
            "each seed has a lower KL than any of theirs",
            held,
        )

    texts = [
        [
            f"{seeds[0]['parameters']:,}",
            spread_text(spread(r["accuracy"] for r in seeds), 100, ".1f"),
            spread_text(spread(r["completions"][-1]["accuracy"] for r in seeds), 100, ".1f"),
            spread_text(spread(r["kl"] for r in seeds), 1, ".4f"),
            "{:.1f} / {:.1f}".format(
                *(np.median([r[k] for r in seeds]) for k in ("entropy_bits", "true_entropy_bits"))
            ),
        ]
        for seeds in cells.values()
    ]
    columns = ["parameters", "accuracy, %", "after a prompt, %", "KL", "entropy / the true one"]
    ours = Grid(None, [", ".join(key) for key in cells], columns, texts)
    texts = [
        [f"{a}, {k}" for a, k in zip(*map(str.split, row), strict=True)]
        for row in _FIGURE_4.values()
    ]
    paper = Grid(None, [*_FIGURE_4], ["abs", "rel", "rot", "pos", "uni"], texts)
    return [
        Claim(
            f"A GPT writes valid strings of {big['data']}",
            "99.8%",
            f"{rate(big)}%, and {rate(prompted)}% after {prompted['cut']} tokens",
            "both are 90% or more",
            min(big["accuracy"], prompted["accuracy"]) >= 0.9,
        ),
        ahead("rel and rot beat abs", "0.0004, 0.0006; 0.0046", ["rel", "rot"], ["abs"]),
        ahead("Even pos and uni beat abs", "0.0009, 0.0011; 0.0046", ["pos", "uni"], ["abs"]),
        ahead(
            "rel and rot beat pos and uni",
            "0.0004, 0.0006; 0.0009, 0.0011",
            ["rel", "rot"],
            ["pos", "uni"],
        ),
        *_finite(found["finite"]),
        f"The first row, like Results 2 to 9, is of one model. {the_model(found)}",
        f"Figure 4 at this scale has {len(cells[hard, 'abs'])} seeds a row: "
        f"{scale(found['kinds'][0], shape=False)}.",
        plots.markdown("grammar, kind", ours),
        figures / "kinds.png",
        plots.markdown("the paper's accuracy in %, and KL × 100,000", paper),
    ]


def _finite(folders: list[Path]) -> list[Part]:
    if not (kl := {(r := read(folder, "evaluate"))["pos"]: r["kl"] for folder in folders}):
        return []
    ours = "KL: " + "; ".join(f"{pos} {value:.4f}" for pos, value in kl.items())
    text, held = "A finite training set changes little", max(kl, key=lambda p: kl[p]) == "abs"
    table = scores(folders, "with a finite training set")
    return [Claim(text, "similar conclusions", ours, "abs is still the worst", held), table]


def diversity(found: Folders, figures: Path) -> list[Part]:
    r = read(folder := found["inside"][0], "evaluate")
    cells = [(c["model"]["distinct"], c["truth"]["distinct"]) for c in r.get("diversity", ())]
    least = min((ours / true for ours, true in cells if true >= 100), default=np.nan)
    return [
        Claim(
            "The model's entropy is the grammar's",
            "the grammar's is 169 bits",
            f"{mean(r, 'entropy_bits', '.1f')} against {mean(r, 'true_entropy_bits', '.1f')}",
            "within 5%",
            abs(r["entropy_bits"] / r["true_entropy_bits"] - 1) <= 0.05,
        ),
        Claim(
            "It has not learned a few patterns by heart",
            "as few collisions as the grammar",
            f"at least {least:.0%} of the grammar's distinct expansions, in "
            f"{r.get('diversity_samples', 0):,} valid strings",
            "90%, wherever the grammar has 100 or more",
            None if np.isnan(least) else least >= 0.9,
        ),
        the_model(found),
        folder / "diversity.png",
    ]


def distribution(found: Folders, figures: Path) -> list[Part]:
    r = read(folder := found["inside"][0], "evaluate")
    gap, chance = r.get("marginal_gap", np.nan), r.get("marginal_gap_by_chance", np.nan)
    return [
        Claim("Its KL is small", "0.00009", mean(r, "kl", ".5f"), "under 0.01", r["kl"] < 0.01),
        Claim(
            "Its marginals p(a, i) are the grammar's",
            "alike to the eye",
            f"off by {gap:.3f} at most; a second draw from the grammar, by {chance:.3f}",
            "within twice that",
            None if np.isnan(gap) else gap <= 2 * chance,
        ),
        "The model is that of Result 2.",
        folder / "marginals.png",
    ]


def implicit(found: Folders, figures: Path) -> list[Part]:
    plain, *bags = rows = [read(folder, "evaluate") for folder in found["implicit"]]
    disjoint, shared = (
        min((r for r in bags if r["config"].overlapping == kind), key=lambda r: r["accuracy"])
        for kind in (False, True)
    )
    close = min(disjoint["accuracy"], shared["accuracy"]) >= plain["accuracy"] - 0.1
    groupings = [r["embeddings"]["grouping"] for r in bags]
    cells = [
        [rate(r), mean(r, "kl", ".5f"), grouping]
        for r, grouping in zip(rows, ["", *(f"{x:.2f}" for x in groupings)], strict=True)
    ]
    grid = Grid(None, [r["data"] for r in rows], ["accuracy, %", "KL", "grouping"], cells)
    return [
        Claim(
            "Bags of tokens are learned about as well",
            "very well",
            f"at worst, disjoint {rate(disjoint)}% and overlapping {rate(shared)}%; "
            f"without bags {rate(plain)}%",
            "within 10 points, in all eight",
            close if plain["accuracy"] >= COMPETENT else None,
        ),
        Claim(
            "The embeddings group by bag",
            "blocks in Figure 11",
            f"correlations are {min(groupings):.2f} to {max(groupings):.2f} higher within bags",
            "0.2 or more, in all eight",
            min(groupings) >= 0.2,
        ),
        f"Each is one run: {scale(found['implicit'][0])}. The picture is of {bags[2]['data']}.",
        plots.markdown("grammar", grid),
        found["implicit"][3] / "embeddings.png",
    ]


def other_grammars(found: Folders, figures: Path) -> list[Part]:
    best: dict[str, dict[str, Any]] = {}
    for r in sorted((read(f, "evaluate") for f in found["families"]), key=lambda r: r["accuracy"]):
        best[r["data"]] = r
    ours = "; ".join(f"{name} {rate(r)}%" for name, r in sorted(best.items()))
    held = min(r["accuracy"] for r in best.values()) >= 0.9
    return [
        Claim(
            "Unbalanced grammars are learned too",
            "almost perfectly",
            ours,
            "90% or more on each, for its best kind",
            held,
        ),
        f"The grammars are our own draws. Each is one run: {scale(found['families'][0], False)}.",
        scores(found["families"]),
        *_sizes(found["sizes"]),
    ]


def _sizes(folders: list[Path]) -> list[Part]:
    if not folders:
        return ["The sweeps of sizes, on cfg3f and on a treebank, are in `--preset paper`."]
    smallest = {r["data"]: r for r in (read(folder, "evaluate") for folder in reversed(folders))}
    found: list[Part] = []
    for name, r in smallest.items():
        ours = f"{rate(r)}%, with {r['parameters']:,} parameters"
        if name == "cfg3f":
            text, held = "The smallest model cannot learn cfg3f", r["accuracy"] < 0.5
            found.append(Claim(text, "it cannot", ours, "under 50%", held))
        else:
            text, held = "The smallest model learns the treebank", r["accuracy"] >= 0.9
            found.append(Claim(text, "about 95%", ours, "90% or more", held))
    return [*found, scores(folders)]


def uniform_attention(found: Folders, figures: Path) -> list[Part]:
    rows = sorted((read(folder, "evaluate") for folder in found["six"]), key=lambda r: r["kl"])
    uni = [r for r in rows if r["pos"] == "uni"][-1]
    best = next(r for r in rows if r["pos"] == "abs")
    return [
        Claim(
            "uni beats abs, even one with more parameters",
            "in every setting",
            f"KL of the worse uni {mean(uni, 'kl', '.4f')}; best abs {mean(best, 'kl', '.4f')}",
            "it is lower",
            uni["kl"] < best["kl"],
        ),
        f"Each is one run: {scale(found['six'][0], shape=False)}.",
        scores(found["six"]),
    ]
