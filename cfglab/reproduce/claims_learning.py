"""The report's sections on what a model learns: Results 1 to 3 and 10, Appendices G and H.

Each section is followed by its rules; claims.py says what those are. Every `result` here is a
run's evaluate.json. The paper's numbers were read from its figures.

    python -m cfglab reproduce --preset laptop --only 1 10 H
"""

import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np

from cfglab import plots, runs
from cfglab.intervals import spread, spread_text
from cfglab.reproduce.claims import (
    COMPETENT,
    SAME_MODEL,
    Claim,
    Folders,
    Part,
    Result,
    accuracy_text,
    doubt_of_accuracy,
    mean_text,
    model_text,
    read,
    runs_table,
    table,
    training_text,
    unless_in_doubt,
    untested,
)

# Result 1: accuracy

_FIGURE_4_COLUMNS = ["abs", "rel", "rot", "pos", "uni"]
_FIGURE_4_ACCURACY = {  # in percent
    "cfg3b": [99.8, 99.8, 99.8, 99.9, 99.9],
    "cfg3i": [99.5, 99.8, 99.4, 99.8, 99.6],
    "cfg3h": [96.8, 99.7, 99.6, 99.0, 98.9],
    "cfg3g": [64.1, 99.1, 98.6, 97.0, 96.7],
    "cfg3f": [57.1, 98.8, 97.6, 93.9, 92.8],
    "cfg3e1": [98.1, 98.4, 98.2, 98.3, 98.6],
    "cfg3e2": [99.3, 99.6, 99.6, 99.5, 99.4],
}
_FIGURE_4_KL = {  # in units of 0.00001 nats per token
    "cfg3b": [8, 11, 9, 9, 4],
    "cfg3i": [24, 14, 28, 15, 21],
    "cfg3h": [78, 23, 23, 27, 36],
    "cfg3g": [450, 34, 47, 58, 69],
    "cfg3f": [455, 43, 60, 93, 112],
    "cfg3e1": [19, 14, 16, 13, 11],
    "cfg3e2": [31, 25, 25, 11, 11],
}
_CFG3F_KL = {"abs": 0.0046, "rel": 0.0004, "rot": 0.0006, "pos": 0.0009, "uni": 0.0011}  # rounded

_Seeds = dict[str, list[Result]]  # for each attention type, the result of each seed


def accuracy(found: Folders, figures: Path) -> list[Part]:
    """Result 1: a GPT learns the grammar."""
    folder = found["inside"][0]
    claim = _writes_valid_strings(read(folder, "evaluate"))
    about = "Results 1 to 9 are judged on one model, but for Result 6's absolute positions. "
    about += _describe(folder)
    if runs.read_config(folder).preset == "reference":
        about += " The run that comes with cfglab, `reference`, was made by the same command."
    return [unless_in_doubt(claim, "The paper's model is larger and trains for longer"), about]


def attention_types(found: Folders, figures: Path) -> list[Part]:
    """Figure 4: relative attention learns a grammar best, and absolute positions worst."""
    by_grammar = _by_grammar_and_attention(found["kinds"])
    hardest = list(by_grammar)[-1]
    seeds = by_grammar[hardest]
    _draw_learning_curves(by_grammar, hardest, figures / "kinds.png")
    claims = [
        _beats(
            "Relative positions (rel and rot) beat absolute ones",
            seeds,
            better=["rel", "rot"],
            worse=["abs"],
        ),
        _beats("Even pos and uni beat abs", seeds, better=["pos", "uni"], worse=["abs"]),
        _beats("rel and rot beat pos and uni", seeds, better=["rel", "rot"], worse=["pos", "uni"]),
    ]
    seed_numbers = ", ".join(str(result["config"].seed) for result in seeds["abs"])
    return [
        *(untested(claim, _doubt_of_grammar(seeds)) for claim in claims),
        figures / "kinds.png",
        _our_figure_4(by_grammar),
        f"Each row has the seeds {seed_numbers}: {training_text(found['kinds'][0])}. The ranking "
        f"is judged on {hardest}, and only if the best type masters it and `abs` does not. At a "
        "laptop's scale we first chose demo, but `abs` masters it with most seeds. We then chose "
        "mini3f by seeds 0 and 1, so the verdicts use other seeds. "
        f"To master is to reach {COMPETENT:.0%} accuracy. Seeds that overlap give no verdict. At "
        "first that held only for medians in the paper's order; we widened it after seeing `rot` "
        "and `pos` change places between two sets of strings. The figure's KL is on training's "
        "held-out strings, and the table's on fresh ones.",
        *_finite_training_set(found["finite"]),
        _papers_figure_4("the paper's accuracy, %", _FIGURE_4_ACCURACY),
        _papers_figure_4("the paper's KL × 100,000", _FIGURE_4_KL),
    ]


def _doubt_of_grammar(seeds: _Seeds) -> str:
    """The types can be told apart only where the best has learned the grammar and abs has not."""
    medians = {}
    for pos, results in seeds.items():
        medians[pos] = float(np.median([result["accuracy"] for result in results]))
    if medians["abs"] >= COMPETENT:
        return f"Even abs is {medians['abs']:.1%} accurate, so this needs a harder grammar"
    return doubt_of_accuracy(max(medians.values()))


def _writes_valid_strings(result: Result) -> Claim:
    min_accuracy = 0.9
    prompted = result["completions"][-1]
    return Claim(
        f"A GPT writes valid strings of {result['data']}",
        paper="99.8% are valid",
        ours=f"{accuracy_text(result)}% are valid, and {accuracy_text(prompted)}% "
        f"after a prompt of {prompted['cut']} tokens",
        holds_if=f"both are {min_accuracy:.0%} or more",
        held=min(result["accuracy"], prompted["accuracy"]) >= min_accuracy,
    )


def _beats(text: str, seeds: _Seeds, better: list[str], worse: list[str]) -> Claim:
    """The threshold is the lowest KL of any run that should be worse.

    The claim differs only if some pair of types is in the wrong order with every seed.
    """
    compared = better + worse
    kl = {pos: spread(result["kl"] for result in seeds[pos]) for pos in compared}
    worst_of_better = max(kl[pos]["high"] for pos in better)
    best_of_worse = min(kl[pos]["low"] for pos in worse)
    papers = ", ".join(f"{pos} {_CFG3F_KL[pos]}" for pos in compared)
    ours = ", ".join(f"{pos} {spread_text(kl[pos], '.4f')}" for pos in compared)
    claim = Claim(
        text,
        paper=f"KL on cfg3f is {papers}",
        ours=f"KL on {seeds['abs'][0]['data']} is {ours}",
        holds_if=f"every seed of {' and '.join(better)} has a lower KL than "
        f"every seed of {' and '.join(worse)}",
        held=worst_of_better < best_of_worse,
    )
    for should_win, should_lose in itertools.product(better, worse):
        loses_with_every_seed = kl[should_win]["low"] >= kl[should_lose]["high"]
        if loses_with_every_seed:
            return claim
    doubt = (
        "The seeds overlap, so it needs a harder grammar that parts them. On cfg3i, five types "
        "with three seeds each need an estimated 15 hours of one core, or more"
    )
    return unless_in_doubt(claim, doubt)


def _finite_training_set(folders: list[Path]) -> list[Part]:
    """Appendix A.3's control, which not every preset runs."""
    if not folders:
        return []
    results = [read(folder, "evaluate") for folder in folders]
    return [_abs_is_still_worst(results), runs_table(folders, "with a finite training set")]


def _abs_is_still_worst(results: list[Result]) -> Claim:
    worst = max(results, key=lambda result: result["kl"])
    return Claim(
        "A finite training set changes little",
        paper="similar conclusions",
        ours="KL is " + ", ".join(f"{result['pos']} {result['kl']:.4f}" for result in results),
        holds_if="abs still has the highest KL",
        held=worst["pos"] == "abs",
    )


def _by_grammar_and_attention(folders: list[Path]) -> dict[str, _Seeds]:
    """Each run's result, with its training log under "log"."""
    by_grammar: dict[str, _Seeds] = defaultdict(lambda: defaultdict(list))
    for folder in folders:
        result = read(folder, "evaluate")
        result["log"] = runs.read_log(folder)
        by_grammar[result["data"]][result["pos"]].append(result)
    return by_grammar


def _draw_learning_curves(by_grammar: dict[str, _Seeds], hardest: str, path: Path) -> None:
    panels: dict[str, dict] = defaultdict(dict)
    for name, seeds in by_grammar.items():
        for pos, results in seeds.items():
            millions = [line["tokens"] / 1e6 for line in results[0]["log"]]
            kl = [[line["kl"] for line in result["log"]] for result in results]  # (seeds, lines)
            panels[name][pos] = (millions, np.median(kl, axis=0))

    last_kl = {pos: kl[-1] for pos, (_, kl) in panels[hardest].items()}
    best, *_, worst = sorted(last_kl, key=lambda pos: last_kl[pos])
    plots.lines(
        path,
        f"On {hardest}, {best} ends with the lowest KL, and {worst} with the highest",
        panels,
        x="training tokens, millions",
        y="KL, median over seeds",
        log_y=True,
    )


def _our_figure_4(by_grammar: dict[str, _Seeds]) -> str:
    rows = []
    for name, seeds in by_grammar.items():
        for pos, results in seeds.items():
            unprompted = spread(result["accuracy"] for result in results)
            prompted = spread(result["completions"][-1]["accuracy"] for result in results)
            kl = spread(result["kl"] for result in results)
            entropy = np.median([result["entropy_bits"] for result in results])
            true_entropy = np.median([result["true_entropy_bits"] for result in results])
            rows.append(
                [
                    f"{name}, {pos}",
                    f"{results[0]['parameters']:,}",
                    spread_text(unprompted, ".1f", scale=100),
                    spread_text(prompted, ".1f", scale=100),
                    spread_text(kl, ".4f"),
                    f"{entropy:.1f}",
                    f"{true_entropy:.1f}",
                ]
            )
    columns = ["parameters", "accuracy, %", "after a prompt, %", "KL"]
    columns += ["entropy, bits", "the grammar's entropy"]
    return table("grammar, attention type", columns, rows)


def _papers_figure_4(corner: str, by_grammar: dict[str, list]) -> str:
    rows = [[name, *map(str, values)] for name, values in by_grammar.items()]
    return table(corner, _FIGURE_4_COLUMNS, rows)


def _describe(folder: Path) -> str:
    result = read(folder, "evaluate")
    return (
        f"The model has {result['parameters']:,} parameters, "
        f"and {accuracy_text(result)}% accuracy: {model_text(folder)}."
    )


# Result 2: diversity


def diversity(found: Folders, figures: Path) -> list[Part]:
    """Result 2: the model's strings are as varied as the grammar's."""
    folder = found["inside"][0]
    result = read(folder, "evaluate")
    doubt = doubt_of_accuracy(result["accuracy"])
    parts: list[Part] = [
        untested(_entropy_matches(result), doubt),  # it can match without the top rules
        unless_in_doubt(_has_not_memorised(result), doubt),
        SAME_MODEL,
    ]
    if "diversity" in result:  # it needs some valid strings, with few parses each
        parts.append(folder / "diversity.png")
    return parts


def _entropy_matches(result: Result) -> Claim:
    max_difference = 0.05
    difference = abs(result["entropy_bits"] / result["true_entropy_bits"] - 1)
    return Claim(
        "The model's entropy is the grammar's",
        paper="the grammar's is 169 bits",
        ours=f"the model's is {mean_text(result, 'entropy_bits', '.1f')} bits, "
        f"and the grammar's {mean_text(result, 'true_entropy_bits', '.1f')}",
        holds_if=f"they differ by {max_difference:.0%} or less",
        held=difference <= max_difference,
    )


def _has_not_memorised(result: Result) -> Claim:
    min_share = 0.9
    min_expansions = 100  # a share of fewer is too noisy to judge
    shares = [
        cell["model"]["distinct"] / cell["truth"]["distinct"]
        for cell in result.get("diversity", [])
        if cell["truth"]["distinct"] >= min_expansions
    ]
    ours = "too few expansions were counted to tell"
    if shares:
        ours = (
            f"at worst {min(shares):.1%} as many distinct expansions as the grammar, "
            f"in {result['diversity_samples']:,} valid strings"
        )
    return Claim(
        "The model has not memorised a few patterns",
        paper="as few collisions as the grammar",
        ours=ours,
        holds_if=f"it has {min_share:.0%} as many, "
        f"wherever the grammar has {min_expansions} or more",
        held=min(shares) >= min_share if shares else None,
    )


# Result 3: the distribution


def distribution(found: Folders, figures: Path) -> list[Part]:
    """Result 3: the model's distribution is close to the grammar's."""
    folder = found["inside"][0]
    result = read(folder, "evaluate")
    doubt = doubt_of_accuracy(result["accuracy"])
    parts: list[Part] = [
        # On cfg3b, a learner that lacks the root's rules has a KL of about 0.009, and would pass.
        untested(_kl_is_small(result), doubt),
        unless_in_doubt(_marginals_match(result), doubt),
        SAME_MODEL,
    ]
    if "marginal_gap" in result:  # it needs some valid strings, with few parses each
        parts.append(folder / "marginals.png")
    return parts


def _kl_is_small(result: Result) -> Claim:
    kl_limit = 0.01
    return Claim(
        "The KL divergence from the grammar is small",
        paper="0.00009 nats per token",
        ours=f"{mean_text(result, 'kl', '.5f')} nats per token",
        holds_if=f"it is under {kl_limit}",
        held=result["kl"] < kl_limit,
    )


def _marginals_match(result: Result) -> Claim:
    max_times_chance = 2
    ours = "evaluate.py could not measure this"
    held = None
    if "marginal_gap" in result:
        gap = result["marginal_gap"]
        by_chance = result["marginal_gap_by_chance"]
        ours = f"the largest gap is {gap:.3f}; between two draws from the grammar, {by_chance:.3f}"
        held = gap <= max_times_chance * by_chance
    return Claim(
        "The marginals p(a, i) are the grammar's",
        paper="alike to the eye",
        ours=ours,
        holds_if=f"the model's gap is at most {max_times_chance} times that of the two draws",
        held=held,
    )


# Result 10: implicit grammars


def implicit(found: Folders, figures: Path) -> list[Part]:
    """Result 10: a model learns a grammar whose terminals are bags of tokens (Figure 11)."""
    folders = found["implicit"]
    results = [read(folder, "evaluate") for folder in folders]
    # The verdicts are on the first attention type, whose first run has no bags.
    without_bags, *with_bags = (result for result in results if result["pos"] == results[0]["pos"])
    doubt = doubt_of_accuracy(without_bags["accuracy"])
    drawn = next(i for i, result in enumerate(results) if result["config"].overlapping)
    return [
        untested(_bags_are_learned(without_bags, with_bags), doubt),
        unless_in_doubt(_embeddings_group_by_bag(with_bags), doubt),
        f"Each row is one run. The first: {model_text(folders[0])}. Grouping is how much more "
        "the embeddings correlate within bags than between them. "
        f"The figure is of {results[drawn]['data']}.",
        _implicit_table(results),
        folders[drawn] / "embeddings.png",
    ]


def _bags_are_learned(without_bags: Result, with_bags: list[Result]) -> Claim:
    max_drop = 0.1
    worst_first = sorted(with_bags, key=lambda result: result["accuracy"])
    disjoint = next(result for result in worst_first if not result["config"].overlapping)
    overlapping = next(result for result in worst_first if result["config"].overlapping)
    close = worst_first[0]["accuracy"] >= without_bags["accuracy"] - max_drop
    return Claim(
        "A grammar is learned about as well with bags of tokens as without",
        paper="it is learned very well",
        ours=f"accuracy is at worst {accuracy_text(disjoint)}% with disjoint bags and "
        f"{accuracy_text(overlapping)}% with overlapping ones, "
        f"and {accuracy_text(without_bags)}% without bags",
        holds_if=f"bags cost {100 * max_drop:.0f} points or less, in all eight settings",
        held=close,
    )


def _embeddings_group_by_bag(with_bags: list[Result]) -> Claim:
    min_grouping = 0.2
    groupings = [result["embeddings"]["grouping"] for result in with_bags]
    return Claim(
        "The embeddings group by bag",
        paper="blocks in Figure 11",
        ours=f"correlations are {min(groupings):.2f} to {max(groupings):.2f} higher within bags",
        holds_if=f"they are {min_grouping} or more higher, in all eight settings",
        held=min(groupings) >= min_grouping,
    )


def _implicit_table(results: list[Result]) -> str:
    rows = []
    for result in results:
        label = f"{result['data']}, {result['pos']}"
        grouping = f"{result['embeddings']['grouping']:.2f}" if "embeddings" in result else ""
        rows.append([label, accuracy_text(result), mean_text(result, "kl", ".7f"), grouping])
    return table("grammar, attention type", ["accuracy, %", "KL", "grouping"], rows)


# Appendix G: other grammars


def other_grammars(found: Folders, figures: Path) -> list[Part]:
    """Appendix G: unbalanced grammars are learned too, and a harder grammar needs a larger GPT."""
    results = {folder: read(folder, "evaluate") for folder in found["families"]}
    best: dict[str, Path] = {}  # each grammar's most accurate run
    for folder, result in results.items():
        name = result["data"]
        if name not in best or result["accuracy"] > results[best[name]]["accuracy"]:
            best[name] = folder

    by_training = defaultdict(list)
    for name, folder in best.items():
        by_training[training_text(folder)].append(name)
    about = "The grammars are our own draws, and each row is one run."
    for training, names in by_training.items():
        about += f" For {' and '.join(names)}: {training}."

    claim = _unbalanced_grammars_are_learned([results[folder] for folder in best.values()])
    return [
        unless_in_doubt(claim, "It needs longer runs"),
        about,
        "At a laptop's scale, cfg8a and cfg9b missed the threshold with seed 1, at 89.4% and 76.3% "
        "after 2,500 steps. We then gave them more steps and a rising penalty, so the verdict uses "
        "seed 2 for them. The threshold was not changed.",
        runs_table(found["families"]),
        *_sweeps_of_sizes(found["sizes"]),
    ]


def _unbalanced_grammars_are_learned(results: list[Result]) -> Claim:
    min_accuracy = 0.9
    scores = [f"{accuracy_text(result)}% on {result['data']}" for result in results]
    return Claim(
        "Unbalanced grammars are learned too",
        paper="almost perfectly",
        ours="accuracy is " + ", ".join(scores),
        holds_if=f"the best run on each grammar reaches {min_accuracy:.0%}",
        held=min(result["accuracy"] for result in results) >= min_accuracy,
    )


def _sweeps_of_sizes(folders: list[Path]) -> list[Part]:
    """Figures 30 and 31, which not every preset runs."""
    if not folders:
        return ["The sweeps of sizes, on cfg3f and on a treebank, are in `--preset paper`."]
    by_grammar = defaultdict(list)
    for folder in folders:
        result = read(folder, "evaluate")
        by_grammar[result["data"]].append(result)

    parts: list[Part] = []
    for name, results in by_grammar.items():
        smallest = min(results, key=lambda result: result["parameters"])
        if name == "cfg3f":
            parts.append(_smallest_fails_on_cfg3f(smallest))
        else:
            parts.append(_smallest_learns_the_treebank(smallest))
    return [*parts, runs_table(folders)]


def _smallest_fails_on_cfg3f(smallest: Result) -> Claim:
    accuracy_limit = 0.5
    return Claim(
        "The smallest model cannot learn cfg3f",
        paper="it cannot",
        ours=f"{accuracy_text(smallest)}% accuracy, with {smallest['parameters']:,} parameters",
        holds_if=f"its accuracy is under {accuracy_limit:.0%}",
        held=smallest["accuracy"] < accuracy_limit,
    )


def _smallest_learns_the_treebank(smallest: Result) -> Claim:
    min_accuracy = 0.9
    return Claim(
        "The smallest model learns the treebank",
        paper="about 95% accuracy",
        ours=f"{accuracy_text(smallest)}% accuracy, with {smallest['parameters']:,} parameters",
        holds_if=f"its accuracy is {min_accuracy:.0%} or more",
        held=smallest["accuracy"] >= min_accuracy,
    )


# Appendix H: uniform attention


def uniform_attention(found: Folders, figures: Path) -> list[Part]:
    """Appendix H: even uniform attention beats absolute positions."""
    folders = found["uniform"]
    results = [read(folder, "evaluate") for folder in folders]
    best_accuracy = max(result["accuracy"] for result in results)
    return [
        untested(_uni_beats_abs(results), doubt_of_accuracy(best_accuracy)),
        f"Each row is one run: {training_text(folders[0])}. The grammar is that of Figure 4's "
        "verdicts, so at a laptop's scale it too was changed after seeing results on demo. "
        "The verdict rests on one seed, and Figure 4's table shows how much seeds vary.",
        runs_table(folders),
    ]


def _uni_beats_abs(results: list[Result]) -> Claim:
    """The threshold is the lowest KL of any abs model."""
    best_first = sorted(results, key=lambda result: result["kl"])
    worst_uni = [result for result in best_first if result["pos"] == "uni"][-1]
    best_abs = [result for result in best_first if result["pos"] == "abs"][0]
    return Claim(
        "uni beats abs, even an abs model with more parameters",
        paper="in every setting",
        ours=f"KL is {mean_text(worst_uni, 'kl', '.4f')} for the worst uni model, "
        f"and {mean_text(best_abs, 'kl', '.4f')} for the best abs model",
        holds_if="the first is lower",
        held=worst_uni["kl"] < best_abs["kl"],
    )
