"""Results 11 to 13: training on perturbed strings, and completing corrupted prompts (section 6.2).

A share gamma of the training strings is perturbed, in one of three ways. The trained model then
reads a prompt with mistakes in it, and its completion counts if it is valid after the clean prompt.

Beside the model we score a perfect learner, which the paper does not have. It draws each token from
the training data's true next-token distribution, so it shows how much of the model's behaviour is
just exact inference.

    python train.py --preset demo --perturb t_random --gamma 0.5
    python robust.py runs/demo-t_random0.5-rot-demo-seed0 runs/demo-rot-demo-seed0
"""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tqdm import tqdm

from cfglab import parse
from cfglab.generate import Model, Setup, adapt
from cfglab.grammar import Derivation, Grammar, InputError, Rule
from cfglab.intervals import percent_text, wilson

if TYPE_CHECKING:
    from cfglab.plots import Grid
    from cfglab.runs import Run

# The chance that a perturbation acts on one symbol. "t" acts on terminals, "nt" on nonterminals.
RATES = {"t_random": 0.15, "nt_random": 0.10, "nt_deterministic": 0.05}


# The perturbations as the paper states them, one string at a time


def t_random(g: Grammar, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """T-level random: each token may be replaced by a random terminal."""
    chosen = rng.random(len(tokens)) < RATES["t_random"]
    random_terminals = rng.integers(len(g.terminals), size=len(tokens))
    return np.where(chosen, random_terminals, tokens)


def nt_random(g: Grammar, derivation: Derivation, rng: np.random.Generator) -> np.ndarray:
    """NT-level random: each symbol just above the tokens may become a random one of its level."""
    level = _level_above_tokens(g)
    symbols = _symbols_above_tokens(derivation)
    chosen = rng.random(len(symbols)) < RATES["nt_random"]
    random_symbols = rng.choice(level, size=len(symbols))
    return _expand(g, np.where(chosen, random_symbols, symbols), rng)


def nt_deterministic(g: Grammar, derivation: Derivation, rng: np.random.Generator) -> np.ndarray:
    """NT-level deterministic: each symbol a just above the tokens may become pi(a)."""
    level = _level_above_tokens(g)
    symbols = _symbols_above_tokens(derivation)
    chosen = rng.random(len(symbols)) < RATES["nt_deterministic"]
    next_symbols = [_next_in_level(level, symbol) for symbol in symbols]
    return _expand(g, np.where(chosen, next_symbols, symbols), rng)


def _level_above_tokens(g: Grammar) -> list[int]:
    """The paper's NT_(L-1): all the symbols that can stand just above the tokens."""
    return g.require_levels()[-2]


def _symbols_above_tokens(derivation: Derivation) -> np.ndarray:
    """The paper's s_(L-1): the sequence of symbols that stand just above this string's tokens."""
    ancestors = derivation.ancestors[-2]  # each token's parent
    is_last_child = derivation.boundaries[-2]
    return ancestors[is_last_child]


def _next_in_level(level: list[int], symbol: int) -> int:
    """The paper's fixed permutation pi. Ours shifts the level by one, in a cycle."""
    return level[(level.index(symbol) + 1) % len(level)]


def _expand(g: Grammar, symbols: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Generate the tokens from the symbols just above them: each picks one of its rules."""
    tokens: list[int] = []
    for symbol in symbols:
        rules = g.rules_of[symbol]
        choice = rng.choice(len(rules), p=[rule.prob for rule in rules])
        tokens += rules[choice].rhs
    return np.array(tokens)


def sample_perturbed(g: Grammar, kind: str, gamma: float, rng: np.random.Generator) -> np.ndarray:
    """One training string, which is perturbed with probability gamma."""
    _check_perturbation(kind, gamma)
    if kind == "none" or rng.random() >= gamma:
        return g.sample(1, rng)[0]
    if kind == "t_random":
        return t_random(g, g.sample(1, rng)[0], rng)
    derivation = g.sample_derivations(1, rng)[0]
    if kind == "nt_random":
        return nt_random(g, derivation, rng)
    return nt_deterministic(g, derivation, rng)


# The same data as a grammar. Training uses this form, since a grammar is sampled in fast batches,
# and the parser gives its true next-token distribution.


def perturb(g: Grammar, kind: str, gamma: float = 1.0) -> Grammar:
    """The grammar whose strings are distributed as those of sample_perturbed().

    A new root chooses between g and a noisy copy of it. In the copy, each symbol A of the perturbed
    level is replaced by a new symbol ?A, its gate, which becomes A or sometimes another symbol.
    If g has the rule S -> A B, and the perturbed level is A and B, these rules are added to g's:

        either -> S [1 - gamma] | ~S [gamma]      the new root
        ~S     -> ?A ?B                           the noisy copy of S -> A B
        ?A     -> A [1 - rate] | ? [rate]         A's gate; B has one too
        ?      -> A | B                           a random symbol of the level

    Under nt_deterministic, A's gate has pi(A) in place of the random symbol.
    """
    _check_perturbation(kind, gamma)
    if kind == "none" or gamma == 0:
        return g
    terminals = list(range(len(g.terminals)))
    nonterminals = range(len(g.terminals), len(g.symbols))
    level = terminals if kind == "t_random" else _level_above_tokens(g)

    names: list[str] = []  # of the new grammar's nonterminals, which are numbered in this order

    def new_symbol(name: str) -> int:
        names.append(name)
        return len(terminals) + len(names) - 1

    # `clean`, `copy` and `gate` each take a symbol of g to its counterpart in the new grammar.
    root = new_symbol("either")
    clean = {t: t for t in terminals}  # the terminals keep their numbers
    clean |= {a: new_symbol(g.symbols[a]) for a in nonterminals}
    copy = {a: new_symbol(f"~{g.symbols[a]}") for a in nonterminals}
    gate = {a: new_symbol(f"?{g.symbols[a]}") for a in level}
    random_symbol = new_symbol("?")
    # What stands for a symbol in the noisy copy: its gate if it has one, or else its copy. A
    # terminal without a gate stands for itself. (Of dicts joined by |, the later one wins.)
    noisy = clean | copy | gate

    rules = [Rule(root, (clean[g.start],), 1 - gamma), Rule(root, (noisy[g.start],), gamma)]
    for lhs, rhs, prob in g.rules:
        rules.append(Rule(clean[lhs], tuple(clean[b] for b in rhs), prob))
    for lhs, rhs, prob in g.rules:
        # Below a gate, the clean rules apply. So the copies of the gated symbols are never reached.
        rules.append(Rule(copy[lhs], tuple(noisy[b] for b in rhs), prob))
    for a in level:
        other = clean[_next_in_level(level, a)] if kind == "nt_deterministic" else random_symbol
        rules.append(Rule(gate[a], (clean[a],), 1 - RATES[kind]))
        rules.append(Rule(gate[a], (other,), RATES[kind]))
    for a in level:
        rules.append(Rule(random_symbol, (clean[a],), 1 / len(level)))

    used = tuple(rule for rule in rules if rule.prob > 0)
    return replace(g, name=f"{g.name}-{kind}{gamma:g}", nonterminals=tuple(names), rules=used)


def _check_perturbation(kind: str, gamma: float) -> None:
    if kind != "none" and kind not in RATES:
        raise InputError(f"there is no perturbation {kind!r}; choose from {', '.join(RATES)}")
    if not 0 <= gamma <= 1:
        raise InputError(f"gamma is a share of the strings, from 0 to 1, not {gamma}")


# The test: three kinds of prompt, each at three temperatures. These are the rows of Figure 12.
# Scoring also needs evaluate.py, and the perfect learner needs earley.py.

PROMPTS = ("none", "corrupted", "clean")  # "none" is the empty prompt
TEMPERATURES = ("0.1", "0.2", "1")  # as text, since they are keys in JSON
_ROWS = [(prompt, temperature) for prompt in PROMPTS for temperature in TEMPERATURES]
_STREAM = 10  # sets this test's random numbers apart from other uses of a seed
_MODEL_SAMPLES = 2000
_LEARNER_SAMPLES = 500
_LEARNER_BATCH = 50  # strings that the perfect learner completes together


class _Attempts(NamedTuple):
    """The completions of a batch of prompts. A string is None if it is unfinished or impossible."""

    strings: list[np.ndarray | None]  # each prompt, followed by its completion
    unfinished: int  # how many had not ended when the model's context was full
    impossible: int = 0  # how many prompts have probability 0 for the perfect learner


# A model or the perfect learner, called as complete(prompts, rng, temperature).
_Completer = Callable[[np.ndarray, np.random.Generator, float], _Attempts]


def corrupt(g: Grammar, prompts: np.ndarray, rho: float, rng: np.random.Generator) -> np.ndarray:
    """Replace each token, with probability rho, by a random terminal."""
    if not 0 <= rho <= 1:
        raise InputError(f"rho is a probability, from 0 to 1, not {rho}")
    if prompts.size and prompts.dtype.kind not in "iu":
        raise InputError("prompts must be token ids, which are integers; g.encode gives them")
    random_terminals = rng.integers(len(g.terminals), size=prompts.shape)
    chosen = rng.random(prompts.shape) < rho
    return np.where(chosen, random_terminals, prompts)


def score(
    model: Model,
    g: Grammar,
    samples: int = _MODEL_SAMPLES,
    cut: int | None = None,
    rho: float = 0.15,
    seed: int = 0,
    setup: Setup = Setup(),
) -> dict[str, Any]:
    """A column of Figure 12, as result["accuracy"][prompt][temperature]. `g` is the clean grammar.

    A prompt x[:c] is the first c = `cut` tokens of a string of g. With F the model's completion,

        accuracy = P(x[:c] + F(corrupt(x[:c], rho)) is in g's language)

    for corrupted prompts. `setup` holds the model's context length, batch size and device.
    """
    model, setup = adapt(model, setup)
    complete = partial(_complete_with_model, model, g, setup)
    return _score_rows(complete, g, samples=samples, cut=cut, rho=rho, seed=seed, setup=setup)


def score_learner(
    data: Grammar,
    g: Grammar,
    samples: int = _LEARNER_SAMPLES,
    cut: int | None = None,
    rho: float = 0.15,
    seed: int = 0,
    setup: Setup = Setup(),
) -> dict[str, Any]:
    """The same for the perfect learner of `data`, the grammar of the training strings.

    It is undefined on a prompt that no string of `data` begins with. Such prompts are counted as
    "impossible", and the accuracy is over the others, which are "scored". With none, it is None.
    """
    if data.terminals != g.terminals:
        raise InputError(
            f"{data.name} and {g.name} have different terminals; pass perturb(g, kind, gamma) and g"
        )
    complete = partial(_complete_with_parser, data, setup)
    return _score_rows(complete, g, samples=samples, cut=cut, rho=rho, seed=seed, setup=setup)


def _score_rows(
    complete: _Completer,
    g: Grammar,
    *,
    samples: int,
    cut: int | None,
    rho: float,
    seed: int,
    setup: Setup,
) -> dict[str, Any]:
    from cfglab.evaluate import checked_cut, sample_prompts

    prompt_rng = np.random.default_rng([seed, _STREAM, 0])
    noise_rng = np.random.default_rng([seed, _STREAM, 1])
    completion_rng = np.random.default_rng([seed, _STREAM, 2])
    cut = checked_cut(g, cut, setup)
    clean = sample_prompts(g, samples, cut, prompt_rng)  # (samples, cut)
    shown = {
        "none": clean[:, :0],  # (samples, 0)
        "corrupted": corrupt(g, clean, rho, noise_rng),
        "clean": clean,
    }

    keys = ("accuracy", "accuracy_interval", "unfinished", "impossible", "scored")
    result: dict[str, Any] = {key: {prompt: {} for prompt in PROMPTS} for key in keys}
    for prompt, temperature in tqdm(_ROWS, desc="rows", delay=2, leave=False, mininterval=1):
        attempts = complete(shown[prompt], completion_rng, float(temperature))
        # A completion is judged after the clean prompt, whichever one was shown.
        length = shown[prompt].shape[1]
        judged = [
            np.concatenate([clean_prompt[:length], string[length:]])
            for clean_prompt, string in zip(clean, attempts.strings, strict=True)
            if string is not None
        ]
        valid = int(parse.accepts(g, judged).sum())
        scored = samples - attempts.impossible
        result["accuracy"][prompt][temperature] = valid / scored if scored else None
        result["accuracy_interval"][prompt][temperature] = wilson(valid, scored) if scored else None
        result["scored"][prompt][temperature] = scored
        result["unfinished"][prompt][temperature] = attempts.unfinished
        result["impossible"][prompt][temperature] = attempts.impossible
    return result | {"samples": samples, "cut": cut, "rho": rho}


def _complete_with_model(
    model: Model,
    g: Grammar,
    setup: Setup,
    prompts: np.ndarray,
    rng: np.random.Generator,
    temperature: float,
) -> _Attempts:
    from cfglab.evaluate import complete

    done = complete(model, g, prompts, rng, temperature, setup)
    strings = [x if ended else None for x, ended in zip(done.strings, done.ended, strict=True)]
    return _Attempts(strings, unfinished=int((~done.ended).sum()))


@np.errstate(under="ignore", divide="ignore")  # a tiny probability may be 0, and log 0 is -inf
def _complete_with_parser(
    data: Grammar, setup: Setup, prompts: np.ndarray, rng: np.random.Generator, temperature: float
) -> _Attempts:
    """The perfect learner: draw each token from the grammar's own next-token distribution."""
    from cfglab import earley

    strings: list[np.ndarray | None] = []
    impossible = 0
    for batch in np.array_split(prompts, math.ceil(len(prompts) / _LEARNER_BATCH)):
        parser = earley.Parser(data, rows=len(batch))
        columns = list(batch.T)  # the batch has a row for each string; it is read column by column
        for tokens in columns:
            parser.read(tokens)
        # parser.next has each string's next-token distribution. That is all zeros after an
        # impossible token, and after the string's end.
        prompt_is_possible = parser.next.any(axis=1)
        impossible += int((~prompt_is_possible).sum())
        while len(columns) < setup.context and parser.next.any():
            tokens = _draw(parser.next, temperature, rng)
            parser.read(tokens)
            columns.append(tokens)
        for row in np.stack(columns, axis=1):
            eos_positions = np.flatnonzero(row == data.eos)
            has_ended = len(eos_positions) > 0
            strings.append(row[: eos_positions[0]] if has_ended else None)
    unfinished = sum(string is None for string in strings) - impossible
    return _Attempts(strings, unfinished, impossible)


def _draw(p: np.ndarray, temperature: float, rng: np.random.Generator) -> np.ndarray:
    """A token for each row, with chances in proportion to p^(1 / temperature); -1 if p is all 0."""
    logits = np.log(p) / temperature
    # Adding Gumbel noise and taking the largest is the same as sampling from softmax(logits).
    tokens = (logits + rng.gumbel(size=p.shape)).argmax(axis=1)
    return np.where(p.any(axis=1), tokens, -1)


# The idea ends here. The rest is the script, which needs run folders, plots and a command line.

_LEARNER_MEAN_LENGTH = 100  # beyond this the perfect learner is slow, and needs --learner_samples


@dataclass(frozen=True)
class RobustConfig:
    runs: tuple[str, ...] = field(
        default=(), metadata={"help": "run folders, before any flag", "positional": True}
    )
    samples: int | None = field(
        default=None,
        metadata={"help": "strings behind each number (default: up to 2000, by cost)", "least": 1},
    )
    cut: int | None = field(
        default=None,
        metadata={"help": "the length of the prompts (default: the grammar's own)", "least": 0},
    )
    rho: float = field(
        default=0.15,
        metadata={"help": "the chance that a corrupted prompt's token is drawn anew", "least": 0},
    )
    learner_samples: int | None = field(
        default=None,
        metadata={
            "help": "strings for the perfect learner (default: 500 on a small grammar, or else 0)",
            "least": 0,
        },
    )
    figure: str | None = field(
        default=None,
        metadata={"help": "a file for the grid of all runs (default: beside their results)"},
    )
    seed: int = field(
        default=0, metadata={"help": "fixes the prompts and the sampling", "least": 0}
    )
    device: str = field(default="auto", metadata={"help": "cpu, cuda, cuda:N or mps"})
    json: bool = field(default=False, metadata={"help": "print JSON in place of the table"})
    checkpoint: str = field(
        default="best", metadata={"help": "best, last, or a snapshot such as step100"}
    )
    out: str | None = field(
        default=None, metadata={"help": "the folder for the result (default: in the run's)"}
    )
    layer_file: str | None = field(
        default=None,
        metadata={
            "help": "the file that defines the run's own layer, for a run trained with --layer"
        },
    )


def main() -> None:
    from cfglab import machine, plots, runs
    from cfglab.cli import notice, read_flags

    config = RobustConfig(**read_flags(RobustConfig, __doc__))
    if config.rho > 1:
        raise InputError("--rho is a probability, so it must be at most 1")
    if config.figure:
        plots.checked_path(config.figure)
    machine.tune_cpu()
    device = machine.pick_device(config.device)
    folders = runs.each_run(config.runs, asdict(config))  # {folder: the flags for that run}
    for folder in folders:
        runs.require_causal(folder, "generating strings")
    _require_same_rules({folder: runs.read_grammar(Path(folder)).digest for folder in folders})

    # Scoring is slow, so the results are printed even if one cannot be saved or a later run fails.
    results = []
    save_errors = []
    try:
        for folder, flags in folders.items():
            analysis = runs.open_analysis("robust", folder, flags, device)
            notice(f"scoring {folder}")
            result = _score_run(analysis.run, folder, config)
            results.append(result)
            try:
                with runs.saving(analysis, result) as out:
                    report([result], out / "robust.png")
            except InputError as error:
                save_errors.append(error)
    finally:
        if results and config.json:
            print(json.dumps(results[0] if len(results) == 1 else results))
        elif results:
            print(_text(results))
    if save_errors:
        raise InputError("; ".join(map(str, save_errors)))
    if len(results) > 1 or config.figure:  # a single run's grid is also saved with its result
        beside_runs = Path(config.runs[0]).resolve().parent
        figure_folder = Path(config.out or beside_runs)
        figure = Path(config.figure or figure_folder / "robust.png")
        report(results, figure)
        notice(f"the grid is {figure}")


def _score_run(run: "Run", name: str, config: RobustConfig) -> dict[str, Any]:
    """The contents of robust.json."""
    from cfglab import evaluate

    g = run.grammar
    kind = run.config.perturb
    gamma = 0.0 if kind == "none" else run.config.gamma
    setup = evaluate.setup_for(run.model)
    samples = config.samples or evaluate.affordable(run.model)  # fewer for a slow model
    learner_samples = config.learner_samples
    if learner_samples is None:
        is_quick = g.levels is not None and g.mean_length < _LEARNER_MEAN_LENGTH
        learner_samples = min(samples, _LEARNER_SAMPLES) if is_quick else 0

    scores = score(run.model, g, samples, config.cut, config.rho, config.seed, setup)
    learner = None
    if learner_samples:
        data = perturb(g, kind, gamma)
        learner = score_learner(
            data, g, learner_samples, config.cut, config.rho, config.seed, setup
        )
    about = {"run": name, "data": g.name, "step": run.step, "perturb": kind, "gamma": gamma}
    return about | {"learner": learner} | scores


def _require_same_rules(digests: dict[str, str]) -> None:
    """`digests` has the hash of each run's rules."""
    run_by_digest = {digest: run for run, digest in digests.items()}  # one run for each grammar
    if len(run_by_digest) > 1:
        raise InputError(
            f"a grid has one grammar, and {' and '.join(run_by_digest.values())} have different "
            "rules; score them apart"
        )


def grids(results: list[dict[str, Any]]) -> dict[str, "Grid"]:
    """Figure 12, with a column for each run: the models' grid, and the perfect learners'."""
    from cfglab.plots import Grid

    # A saved result has a "record" of what it came from, with the hash of the grammar's rules.
    _require_same_rules({r["run"]: r["record"]["grammar"] for r in results if "record" in r})
    # The clean run comes first, and then each perturbation by rising gamma.
    results = sorted(results, key=lambda r: (r["gamma"] > 0, r["perturb"], r["gamma"]))
    rows = [f"{prompt.replace('none', 'no')} prompt, τ = {tau}" for prompt, tau in _ROWS]
    columns = [_column_name(result) for result in results]
    learners = [result["learner"] for result in results]

    tables = {}
    for who, scores_by_run in (("model", results), ("perfect learner", learners)):
        values = np.full((len(rows), len(columns)), np.nan)
        texts = [[""] * len(columns) for _ in rows]
        for i, (prompt, temperature) in enumerate(_ROWS):
            for j, scores in enumerate(scores_by_run):
                # The perfect learner may not have been run, or be undefined on every prompt.
                if scores and scores["accuracy"][prompt][temperature] is not None:
                    accuracy = scores["accuracy"][prompt][temperature]
                    interval = scores["accuracy_interval"][prompt][temperature]
                    values[i, j] = 100 * accuracy
                    texts[i][j] = percent_text(accuracy, interval)
        sample_counts = sorted({scores["samples"] for scores in scores_by_run if scores})
        if sample_counts:
            out_of = " or ".join(f"{count:,}" for count in sample_counts)
            if any(_left_out(scores) for scores in scores_by_run if scores):
                out_of = f"the possible prompts among {out_of}"
            tables[f"{who}, % of {out_of}"] = Grid(values, rows, columns, texts)
    return tables


def _left_out(scores: dict[str, Any]) -> int:
    """How many corrupted prompts the accuracy leaves out. Older results scored every prompt."""
    return scores["impossible"]["corrupted"]["1"] if "scored" in scores else 0


def report(results: list[dict[str, Any]], path: Path) -> str:
    """Draw the grids, and return them as text."""
    from cfglab import plots

    panels = {}
    for name, grid in grids(results).items():
        labels = [_narrow(str(column)) for column in grid.columns]
        panels[name] = plots.Grid(grid.values, grid.rows, labels)
    robustness = [result["accuracy"]["corrupted"]["0.1"] for result in results]
    low = f"{min(robustness):.0%}"
    high = f"{max(robustness):.0%}"
    span = low if low == high else f"{low} to {high}"
    plots.heat_maps(
        path,
        f"{results[0]['data']}: at τ = 0.1, {span} of corrupted prompts get a valid completion",
        panels,
        x="the training data's perturbation, and γ",
        y="",
        unit="valid, %",
        limits=(0, 100),
        across=1,
    )
    return _text(results)


def _text(results: list[dict[str, Any]]) -> str:
    from cfglab import plots

    tables = [plots.table(name, grid) for name, grid in grids(results).items()]
    notes = ["± covers the 95% interval. Valid means: under the clean grammar."]
    for result in results:
        notes += _failure_notes(f"{result['run']}, model", result)
        notes += _failure_notes(f"{result['run']}, perfect learner", result["learner"] or {})
    return "\n\n".join([*tables, "\n".join(notes)])


def _failure_notes(who: str, scores: dict[str, Any]) -> list[str]:
    """The attempts that were not parsed, and what became of them."""
    if "unfinished" not in scores:
        return []
    notes = []
    unfinished = sum(scores["unfinished"][prompt][temperature] for prompt, temperature in _ROWS)
    if unfinished:
        notes.append(
            f"{who}: {unfinished:,} of {len(_ROWS) * scores['samples']:,} completions did not end "
            "within the context, and count as invalid."
        )
    impossible = scores["impossible"]["corrupted"]["1"]  # the same at every temperature
    if impossible:
        fate = "are left out of its score" if _left_out(scores) else "count as invalid"
        notes.append(
            f"{who}: {impossible:,} of {scores['samples']:,} corrupted prompts are impossible in "
            f"its data, and {fate}."
        )
    return notes


def _column_name(result: dict[str, Any]) -> str:
    return f"{result['perturb']} {result['gamma']:g}" if result["gamma"] else "clean"


def _narrow(label: str) -> str:
    """A column's name with one word on each line."""
    words = label.replace("deterministic", "determ.").replace("_", " ").split()
    return "\n".join(words)


if __name__ == "__main__":
    from cfglab.cli import run_script

    run_script(main)
