"""The page's sections on what a model learns: Results 1 to 3 and 10, Appendices G and H.

Every `result` here is a run's evaluate.json. The paper's numbers were read from its Figure 4.
"""

import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np

from cfglab import plots, runs
from cfglab.intervals import spread
from cfglab.reproduce import tables
from cfglab.reproduce.tables import Found, Part, model_name, read, table

_TYPES = ["abs", "rel", "rot", "pos", "uni"]
_PAPERS_ACCURACY = {  # in percent, for each of _TYPES
    "cfg3b": [99.8, 99.8, 99.8, 99.9, 99.9],
    "cfg3i": [99.5, 99.8, 99.4, 99.8, 99.6],
    "cfg3h": [96.8, 99.7, 99.6, 99.0, 98.9],
    "cfg3g": [64.1, 99.1, 98.6, 97.0, 96.7],
    "cfg3f": [57.1, 98.8, 97.6, 93.9, 92.8],
    "cfg3e1": [98.1, 98.4, 98.2, 98.3, 98.6],
    "cfg3e2": [99.3, 99.6, 99.6, 99.5, 99.4],
}
_PAPERS_KL = {  # × 1000
    "cfg3b": [0.08, 0.11, 0.09, 0.09, 0.04],
    "cfg3i": [0.24, 0.14, 0.28, 0.15, 0.21],
    "cfg3h": [0.78, 0.23, 0.23, 0.27, 0.36],
    "cfg3g": [4.50, 0.34, 0.47, 0.58, 0.69],
    "cfg3f": [4.55, 0.43, 0.60, 0.93, 1.12],
    "cfg3e1": [0.19, 0.14, 0.16, 0.13, 0.11],
    "cfg3e2": [0.31, 0.25, 0.25, 0.11, 0.11],
}
_PAPERS_ENTROPY = {  # of the grammar, in bits
    "cfg3b": 169,
    "cfg3i": 185,
    "cfg3h": 204,
    "cfg3g": 268,
    "cfg3f": 268,
    "cfg3e1": 216,
    "cfg3e2": 256,
}
_TOKENS = "training tokens, millions"
_KL = "KL from the grammar, nats per token"


def _papers_cell(figure: dict[str, list[float]], result: tables.Result) -> str:
    """The paper's number for this attention type. It names its grammar, if that is not ours."""
    name = tables.papers_grammar(result["data"])
    if name not in figure:
        return ""
    number = figure[name][_TYPES.index(result["pos"])]
    return f"{number}" if name == result["data"] else f"{number} ({name})"


def accuracy(found: Found, figures: Path) -> list[Part]:
    """Result 1: a GPT writes valid strings, also after a prompt that it has never seen."""
    folders = found["inside"]
    rows = []
    for folder in folders:
        result = read(folder, "evaluate")
        rows.append(
            [
                model_name(folder),
                f"{result['parameters']:,}",
                _papers_cell(_PAPERS_ACCURACY, result),
                tables.accuracy(result),
                tables.accuracy(result["completions"][-1]),
            ]
        )

    figure = figures / "accuracy.png"
    _draw_training(figure, folders)
    head = ["accuracy, %", "parameters", "paper", "ours", "prompted"]
    return [table(head, rows), tables.training_text(folders), figure]


def _draw_training(figure: Path, folders: list[Path]) -> None:
    drawn = tables.first_of_each_grammar(folders)
    valid = {name: read(folder, "evaluate")["accuracy"] for name, folder in drawn.items()}
    panels = {f"{n}: {valid[n]:.1%} valid": {"": tables.kl_curve(drawn[n])} for n in drawn}
    title = f"After training, at least {min(valid.values()):.1%} of each model's strings are valid"
    plots.lines(figure, title, panels, x=_TOKENS, y=_KL, log_y=True)


def attention_types(found: Found, figures: Path) -> list[Part]:
    """Figure 4: the five attention types, each with several seeds."""
    by_grammar: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for folder in found["kinds"]:
        result = read(folder, "evaluate")
        by_grammar[result["data"]][result["pos"]].append(folder)

    rows = []
    panels = {}
    for name, seeds in by_grammar.items():
        for key, unit, paper, scale in (
            ("accuracy", "%", _PAPERS_ACCURACY, 100),
            ("kl", "KL×1000", _PAPERS_KL, 1000),
        ):
            spreads = [spread(read(run, "evaluate")[key] for run in seeds[pos]) for pos in _TYPES]
            rows.append([f"{name}, {unit}", *(tables.with_range(s, scale=scale) for s in spreads)])
            source = tables.papers_grammar(name)
            if source in paper:
                rows.append([f"paper, {source}", *map(str, paper[source])])
        panels[name] = {pos: _median_kl_curve(seeds[pos]) for pos in _TYPES}

    figure = figures / "kinds.png"
    hardest = list(panels)[-1]
    order = sorted(_TYPES, key=lambda pos: panels[hardest][pos][1][-1])
    title = f"The attention types on {hardest}, from the lowest final KL up: {', '.join(order)}"
    plots.lines(figure, title, panels, x=_TOKENS, y="KL, nats per token (median seed)", log_y=True)
    parts: list[Part] = [table(["", *_TYPES], rows), tables.training_text(found["kinds"]), figure]
    if found["finite"]:
        parts.append(_runs_table("with a finite training set", found["finite"]))
    return parts


def _median_kl_curve(folders: list[Path]) -> tuple[list[float], np.ndarray]:
    tokens, kls = zip(*map(tables.kl_curve, folders), strict=True)
    return tokens[0], np.median(kls, axis=0)


def diversity(found: Found, figures: Path) -> list[Part]:
    """Result 2: the model's strings are as varied as the grammar's."""
    folders = found["inside"]
    drawn = tables.first_of_each_grammar(folders)
    rows = []
    panels = {}
    for folder in folders:
        result = read(folder, "evaluate")
        paper = str(_PAPERS_ENTROPY.get(result["data"], ""))
        entropies = [tables.mean(result, "entropy_bits"), tables.mean(result, "true_entropy_bits")]
        rows.append([model_name(folder), paper, *entropies])
        if "diversity" in result and folder in drawn.values():  # it needs some valid strings
            panels[model_name(folder)] = _expansions_grid(result["diversity"])

    parts: list[Part] = [
        table(["entropy, bits", "paper's grammar", "our model", "our grammar"], rows)
    ]
    if panels:
        figure = figures / "diversity.png"
        least = min(np.nanmin(grid.values) for grid in panels.values())
        title = (
            f"A model expands each level's symbols in at least {least:.0f}% as many distinct ways "
            "as the grammar. Cells: the model's count / the grammar's"
        )
        x = "expanded down to level"
        y = "symbols of level (1 is the root)"
        plots.heat_maps(figure, title, panels, x, y, unit="% of the grammar's", limits=(0, 110))
        parts.append(figure)
    return parts


def _expansions_grid(cells: list[tables.Result]) -> plots.Grid:
    """The distinct expansions from each level to each lower one, summed over its symbols."""
    size = max(cell["from_level"] for cell in cells)
    model = np.zeros((size, size), int)
    truth = np.zeros((size, size), int)
    for cell in cells:
        place = cell["from_level"] - 1, cell["to_level"] - 2
        model[place] += cell["model"]["distinct"]
        truth[place] += cell["truth"]["distinct"]
    percents = np.where(truth > 0, 100 * model / truth.clip(min=1), np.nan)
    texts = [[f"{model[i, j]} / {truth[i, j]}" for j in range(size)] for i in range(size)]
    return plots.Grid(percents, range(1, size + 1), range(2, size + 2), texts)


def distribution(found: Found, figures: Path) -> list[Part]:
    """Result 3: the KL, and the marginals p(a, i)."""
    folders = found["inside"]
    drawn = tables.first_of_each_grammar(folders)
    rows = []
    panels: dict[str, dict] = defaultdict(dict)
    for folder in folders:
        result = read(folder, "evaluate")
        gaps = ["", ""]
        if "marginals" in result:  # it needs some valid strings
            gaps = [f"{result['marginal_gap']:.3f}", f"{result['marginal_gap_by_chance']:.3f}"]
        name = model_name(folder)
        rows.append([name, _papers_cell(_PAPERS_KL, result), tables.kl(result), *gaps])
        if "marginals" in result and name in drawn:
            panel = panels[f"{name}: largest gap {gaps[0]}, by chance {gaps[1]}"]
            for symbol in list(result["marginals"]["truth"])[:3]:
                for source, label in (("model", "model"), ("truth", "grammar")):
                    shares = result["marginals"][source][symbol]
                    panel[f"symbol {symbol}, {label}"] = (range(1, len(shares) + 1), shares)

    head = ["KL×1000", "paper", "ours", "marginals' largest gap", "by chance"]
    if not panels:
        return [table(head, rows)]
    figure = figures / "marginals.png"
    title = "How often each symbol under the root is above a position: model against grammar"
    plots.lines(figure, title, panels, x="position", y="share of strings", paired=True)
    return [table(head, rows), figure]


def implicit(found: Found, figures: Path) -> list[Part]:
    """Result 10: terminals that are bags of tokens (Figure 11)."""
    accuracies: dict[str, dict] = defaultdict(lambda: defaultdict(dict))  # [model][bags][column]
    controls = {}
    correlations = {}
    for folder in found["implicit"]:
        result = read(folder, "evaluate")
        config = runs.read_config(folder)
        bags = "overlapping" if config.overlapping else "disjoint"
        if config.nonuniform:
            bags += ", nonuniform"
        if config.implicit:
            accuracies[model_name(folder)][bags][f"{config.implicit} tokens"] = tables.accuracy(
                result
            )
            embeddings = result["embeddings"]
            label = f"{model_name(folder)}: {config.implicit} tokens, {bags}"
            correlations[label] = [embeddings["within_bags"], embeddings["between_bags"]]
        else:
            controls[model_name(folder)] = tables.accuracy(result)

    parts: list[Part] = ['Each terminal becomes a bag of tokens. Paper: learned "very well".']
    for name, by_bags in accuracies.items():
        rows = [[bags, *cells.values()] for bags, cells in by_bags.items()]
        parts.append(table([f"{name}, accuracy, %", *by_bags["disjoint"]], rows))
        parts.append(f"Without bags: {controls[name]}.")

    figure = figures / "embeddings.png"
    least = min(within - between for within, between in correlations.values())
    title = f"Embeddings of tokens correlate at least {least:.2f} more if they share their bags"
    grid = plots.Grid(list(correlations.values()), list(correlations), ["same bags", "other bags"])
    x = "pairs of tokens"
    plots.heat_maps(figure, title, {"": grid}, x, "model", unit="mean correlation", style=".2f")
    return [*parts, tables.training_text(found["implicit"]), figure]


def other_grammars(found: Found, figures: Path) -> list[Part]:
    """Appendix G: unbalanced grammars, and the sweeps of sizes."""
    figure = figures / "families.png"
    _draw_training(figure, found["families"])
    parts: list[Part] = [
        "Paper: unbalanced grammars are learned almost perfectly. Ours are other random draws.",
        _runs_table("", found["families"]),
        tables.training_text(found["families"]),
        figure,
    ]
    if found["sizes"]:
        parts.append("Paper: 135,000 parameters reach about 95% on a treebank, and fail on cfg3f.")
        parts.append(_runs_table("", found["sizes"]))
    return parts


def uniform_attention(found: Found, figures: Path) -> list[Part]:
    """Appendix H: uniform attention against absolute positions, at several sizes."""
    by_type: dict[str, list] = defaultdict(list)
    for folder in found["uniform"]:
        result = read(folder, "evaluate")
        by_type[result["pos"]].append((result["parameters"] / 1000, result["kl"]))
    pairings = list(itertools.product(by_type["uni"], by_type["abs"]))
    wins = sum(uni_kl < abs_kl for (_, uni_kl), (_, abs_kl) in pairings)
    finding = f"uni has a lower KL than abs in {wins} of {len(pairings)} pairings"

    figure = figures / "uniform.png"
    curves = {pos: tuple(np.transpose(sorted(points))) for pos, points in by_type.items()}
    plots.lines(figure, finding, {"": curves}, x="parameters, thousands", y=_KL)
    return [f"{finding}. Paper: in all.", _runs_table("", found["uniform"]), figure]


def _runs_table(corner: str, folders: list[Path]) -> str:
    rows = []
    for folder in folders:
        result = read(folder, "evaluate")
        size = f"{result['parameters']:,}"
        rows.append([model_name(folder), size, tables.accuracy(result), tables.kl(result)])
    return table([corner, "parameters", "accuracy, %", "KL×1000"], rows)
