"""Results 1 to 3: does the model write the language? Generate, then parse (section 3).

Accuracy is the share of completions that are valid, from an empty prompt and from the first `cut`
tokens of a fresh string. Entropy shows that the model has not just learned a few strings. KL
compares its next-token distribution with the true one. A model is any callable from a
(batch, length) tensor of ids, each row beginning with BOS, to (batch, length, vocabulary) logits.

    python -m cfglab evaluate runs/demo-rot-demo-seed0 --samples 2000
    python -m cfglab evaluate runs/cfg3b-*
    python -m cfglab evaluate runs/demo-rot-demo-seed0 --data demo3f
"""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from cfglab import grammar, parse
from cfglab.generate import Model, Setup, adapt, check_model, check_vocabulary, generate
from cfglab.grammar import Grammar, InputError
from cfglab.intervals import mean_interval, spread, spread_text, wilson

if TYPE_CHECKING:
    from cfglab.model import GPT
    from cfglab.runs import Analysis, Run

MOST_SAMPLES = 2000  # strings for each score, if the model is quick enough
# Each use of a seed has its own stream of random numbers.
_SCORE_STREAM = 2
_DIVERSITY_STREAM = 9
_progress = partial(tqdm, delay=2, leave=False, mininterval=1)


# Accuracy


@dataclass(frozen=True)
class Completions:
    """The model's strings, one for each prompt."""

    strings: list[np.ndarray]  # prompts included, without BOS and EOS
    ended: np.ndarray  # a string that did not end within the context is invalid
    valid: np.ndarray
    log_prob: np.ndarray  # of the generated tokens and EOS, under the distribution sampled from

    def summary(self) -> dict[str, Any]:
        hits = int(self.valid.sum())
        samples = len(self.valid)
        return {
            "accuracy": hits / samples,
            "accuracy_interval": wilson(hits, samples),
            "samples": samples,
            "unfinished": int((~self.ended).sum()),
        }


def complete(
    model: Model,
    g: Grammar,
    prompts: np.ndarray,
    rng: np.random.Generator,
    temperature: float = 1.0,
    setup: Setup = Setup(),
) -> Completions:
    """Finish each of the (n, cut) prompts, and parse the results."""
    model, setup = adapt(model, setup)
    prompts = _checked_prompts(g, prompts)
    check_model(model, g, setup)
    torch_seed = int(rng.integers(2**62))
    generator = torch.Generator(setup.device).manual_seed(torch_seed)
    with_bos = np.insert(prompts, 0, g.bos, axis=1)
    ids = torch.tensor(with_bos, dtype=torch.long, device=setup.device)

    rows = []
    log_probs = []
    with _progress(total=len(ids), desc="generating") as bar:
        for batch in ids.split(setup.batch_size):
            done, log_prob = generate(model, batch, g.eos, setup.context, temperature, generator)
            rows += [row.numpy(force=True) for row in done]
            log_probs.append(log_prob.numpy(force=True))
            bar.update(len(batch))

    ended = np.array([row[-1] == g.eos for row in rows])
    strings = [row[1:-1] if row[-1] == g.eos else row[1:] for row in rows]
    valid = parse.accepts(g, strings) & ended
    return Completions(strings, ended, valid, np.concatenate(log_probs))


def sample_prompts(g: Grammar, n: int, cut: int, rng: np.random.Generator) -> np.ndarray:
    """The first `cut` tokens of n fresh strings, passing over any that are shorter: (n, cut)."""
    if n < 1 or cut < 0:
        raise InputError(f"samples must be 1 or more and the cut 0 or more, not {n} and {cut}")
    share = np.mean([len(x) >= cut for x in g.sample(1000, rng)])
    if share < 0.5:
        raise InputError(f"only {share:.0%} of {g.name}'s strings have {cut} tokens; lower --cut")
    prompts: list[np.ndarray] = []
    while len(prompts) < n:
        prompts += [x[:cut] for x in g.sample(n - len(prompts), rng) if len(x) >= cut]
    return np.stack(prompts)


def checked_cut(g: Grammar, cut: int | None, setup: Setup) -> int:
    """The prompts' length. By default it is g.cut, or less if over 35% of strings are shorter."""
    if cut is None:
        lengths = [len(x) for x in g.sample(1000, np.random.default_rng(0))]
        cut = min(g.cut, int(np.percentile(lengths, 35)))
    if cut >= setup.context:
        raise InputError(
            f"a cut of {cut} leaves no room in a context of {setup.context}; lower --cut"
        )
    return cut


# KL divergence


@dataclass(frozen=True)
class Divergence:
    """Means over each string's tokens and its end, in nats: one number for each string."""

    kl: np.ndarray  # KL(truth || model); the mean over strings is section 3's figure
    loss: np.ndarray  # the model's cross-entropy against the truth
    truncated: int = 0  # strings too long for the context, of which the means cover what fits


@torch.no_grad()
def divergence(
    model: Model,
    g: Grammar,
    xs: list[np.ndarray],
    setup: Setup = Setup(),
    *,
    tables: Sequence[np.ndarray] | None = None,
) -> Divergence:
    """Compare the model's next token with the truth, after each prefix of each string.

    With the true distribution p and the model's q, KL = sum p log(p / q) = cross-entropy - entropy.
    To score the same strings again and again, parse them once: `tables=parse.next_token(g, xs)`.
    """
    model, setup = adapt(model, setup)
    xs = parse.checked_strings(g, xs)
    shapes = [(len(x) + 1, g.eos + 1) for x in xs]  # a row for each prefix; the terminals and EOS
    if tables is not None and [table.shape for table in tables] != shapes:
        raise InputError("`tables` must be parse.next_token(g, xs), for these whole strings")
    check_model(model, g, setup)
    room = setup.context - 1  # BOS takes one place

    kl = np.zeros(len(xs))
    loss = np.zeros(len(xs))
    for batch in _progress(_batches_by_length(xs, setup), desc="scoring"):
        strings = [xs[i][:room] for i in batch]
        if tables is None:
            truths = parse.next_token(g, strings)
        else:
            truths = [tables[i][: room + 1] for i in batch]
        for i, truth in zip(batch, truths, strict=True):
            _require_in_language(g, i, xs[i], truth)

        predictions = _log_probabilities(model, g, strings, setup)
        for i, truth, prediction in zip(batch, truths, predictions, strict=True):
            p = torch.from_numpy(truth)  # (length + 1, terminals + 1)
            log_q = prediction[: len(p)]  # without the padding
            log_q = log_q.where(p > 0, 0)  # 0 log 0 counts as 0
            cross_entropy = -(p * log_q).sum(dim=1).mean()
            entropy = -torch.xlogy(p, p).sum(dim=1).mean()
            loss[i] = cross_entropy
            kl[i] = cross_entropy - entropy
    return Divergence(kl, loss, truncated=sum(len(x) > room for x in xs))


def _log_probabilities(
    model: Model, g: Grammar, strings: list[np.ndarray], setup: Setup
) -> torch.Tensor:
    """The model's log P(next token), on the CPU: (strings, longest + 1, terminals + 1)."""
    ids = pad_sequence([torch.tensor([g.bos, *x]) for x in strings], batch_first=True)
    logits = model(ids.to(setup.device)).cpu().double()
    # BOS and MASK are dropped after the softmax, so any probability on them raises the KL.
    return logits.log_softmax(dim=2)[:, :, : g.eos + 1]


def _batches_by_length(xs: list[np.ndarray], setup: Setup) -> list[np.ndarray]:
    """The strings' indices, in batches of like length, which need little padding."""
    order = np.argsort([len(x) for x in xs], kind="stable")
    size = max(1, setup.batch_size // 8)  # a whole pass takes more memory than a step of generation
    return [order[first : first + size] for first in range(0, len(xs), size)]


# Both together, with the entropy


def score(
    model: Model,
    g: Grammar,
    samples: int = MOST_SAMPLES,
    cut: int | None = None,
    temperatures: Sequence[float] = (),
    seed: int = 0,
    setup: Setup = Setup(),
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Accuracy, entropy and KL (Figure 4); and the model's unprompted strings at temperature 1."""
    model, setup = adapt(model, setup)
    check_vocabulary(model, g)
    prompt_rng = np.random.default_rng([seed, _SCORE_STREAM, 0])
    model_rng = np.random.default_rng([seed, _SCORE_STREAM, 1])
    truth_rng = np.random.default_rng([seed, _SCORE_STREAM, 2])
    cuts = (0, checked_cut(g, cut, setup))
    prompts = {length: sample_prompts(g, samples, length, prompt_rng) for length in cuts}
    completions = {}  # by the cut and the temperature
    for temperature in dict.fromkeys([1.0, *temperatures]):  # in order, without repeats
        for length in prompts:
            completions[length, temperature] = complete(
                model, g, prompts[length], model_rng, temperature, setup
            )
    unprompted = completions[0, 1.0]
    true_strings = g.sample(samples, truth_rng)
    diverged = divergence(model, g, true_strings, setup)

    # The entropy of a distribution is the mean of -log2 P(x) over its own samples.
    per_string = {
        "kl": diverged.kl,
        "entropy_bits": -unprompted.log_prob / math.log(2),
        "true_entropy_bits": -parse.log_prob(g, true_strings) / math.log(2),
    }
    result = unprompted.summary()
    for name, values in per_string.items():
        result[name] = float(values.mean())
        result[f"{name}_interval"] = mean_interval(values)
    result["kl_truncated"] = diverged.truncated
    result["completions"] = [
        {"cut": length, "temperature": temperature} | done.summary()
        for (length, temperature), done in completions.items()
    ]
    return result, unprompted.strings


@torch.no_grad()
def masked_loss(
    model: Model, g: Grammar, xs: list[np.ndarray], rng: np.random.Generator, setup: Setup = Setup()
) -> float:
    """A masked LM's cross-entropy on the targets that training would pick in these strings.

    As in training, a string is cut to the context. This one function needs batches.py.
    """
    from cfglab import batches

    model, setup = adapt(model, setup)
    xs = parse.checked_strings(g, xs)
    if not xs:
        raise InputError("a loss needs at least one string")
    for i, x in enumerate(xs):
        _require_terminals(g, i, x)
    check_model(model, g, setup, causal=False)

    total = 0.0
    targets = 0
    for x in xs:  # one at a time, since such a model would read any padding
        row = [g.bos, *x, g.eos][: setup.context]
        batch = batches.masked(g, np.array([row]), rng)
        logits = model(batch.inputs.to(setup.device))[0].float().cpu()
        total += F.cross_entropy(logits, batch.targets[0], reduction="sum").item()
        targets += batch.tokens
    return total / targets


# Checks on the strings that a caller passes


def _checked_prompts(g: Grammar, prompts: Any) -> np.ndarray:
    """(n, cut) ids of terminals. They need not begin a valid string: robust.py corrupts them."""
    rows = parse.checked_strings(g, prompts)
    if len({len(row) for row in rows}) != 1:
        raise InputError("prompts must be one or more rows of the same length")
    for i, row in enumerate(rows):
        _require_terminals(g, i, row)
    return np.stack(rows)


def _require_terminals(g: Grammar, index: int, x: np.ndarray) -> None:
    if len(x) and not 0 <= x.min() <= x.max() < g.eos:
        raise InputError(
            f"string {index} has a token that is not a terminal of {g.name}; "
            f"their ids are 0 to {g.eos - 1}, without BOS and EOS"
        )


def _require_in_language(g: Grammar, index: int, x: np.ndarray, table: np.ndarray) -> None:
    """`table` is the next-token table of x, or of as much of x as fits the context."""
    is_whole = len(table) == len(x) + 1
    if is_whole:
        possible = table[-1, g.eos] > 0  # the string can end here
    else:
        possible = table[-1].any()  # something can follow this prefix
    if not possible:
        raise InputError(
            f"string {index} is not in the language of {g.name}, so it has no true next tokens; "
            "keep the strings that parse.accepts"
        )


# The batch size and the number of strings that suit a GPT


def setup_for(model: "GPT") -> Setup:
    """As many rows as keep the generation cache within 256 MiB, or half of a GPU's free memory."""
    config = model.config
    device = next(model.parameters()).device
    row_bytes = 2 * config.layers * config.context * config.dim * 4  # keys and values, in float32
    if device.type == "cuda":
        unclaimed, _ = torch.cuda.mem_get_info(device)
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = unclaimed + idle
        rows_that_fit = max(free // 2 // row_bytes, 1)
        # A seed's samples depend on the batch size. Rounding down to a power of two keeps it the
        # same when the free memory changes a little.
        rows = 2 ** int(math.log2(rows_that_fit))
    else:
        rows = max(2**28 // row_bytes, 32)
    return Setup(context=config.context, batch_size=min(rows, 1024), device=device)


def affordable(model: "GPT", most: int = MOST_SAMPLES, operations: float = 2e12) -> int:
    """How many strings, up to `most`, a CPU passes through the model in so many operations."""
    if next(model.parameters()).is_cuda:
        return most
    per_string = 2 * model.parameter_count * model.config.context  # if it fills the context
    strings = max(int(operations / per_string), 4)
    return min(strings, most)


def rate_text(summary: dict[str, Any]) -> str:
    """A summary of Completions, in words."""
    low, high = summary["accuracy_interval"]
    text = f"{summary['accuracy']:.2%} of {summary['samples']:,} strings"
    text += f" (95% interval {low:.2%} to {high:.2%})"
    if summary["unfinished"]:
        text += f"; {summary['unfinished']:,} did not end"
    return text


# The idea ends here. The rest is the script, which needs run folders and a command line.


@dataclass(frozen=True)
class EvaluateConfig:
    runs: tuple[str, ...] = field(
        default=(),
        metadata={"help": "run folders, before any flag; several are compared", "positional": True},
    )
    samples: int | None = field(
        default=None,
        metadata={"help": "strings behind each number (default: up to 2000, by cost)", "least": 1},
    )
    cut: int | None = field(
        default=None,
        metadata={"help": "the length of the prompts (default: the grammar's own)", "least": 0},
    )
    diversity: bool = field(
        default=True, metadata={"help": "add Appendix B's tests, if the grammar is layered"}
    )
    temperature: tuple[float, ...] = field(
        default=(), metadata={"help": "temperatures to try beside 1; 0 is greedy", "least": 0}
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
    figure: str | None = field(
        default=None,
        metadata={"help": "a file for the runs' training curves (default: beside the runs)"},
    )
    # Each of the next four makes another test than the run's own. Unset, each is None, which is
    # also how a result that was saved without it reads.
    data: str | None = field(
        default=None, metadata={"help": "score on this grammar, which needs the run's terminals"}
    )
    context: int | None = field(
        default=None,
        metadata={"help": "the most tokens that the model reads (default: its own)", "least": 2},
    )
    lengths: tuple[int, ...] = field(
        default=None,  # type: ignore[arg-type]
        metadata={"help": "LOW HIGH: test on strings of these lengths", "least": 0},
    )
    depths: tuple[int, ...] = field(
        default=None,  # type: ignore[arg-type]
        metadata={"help": "LOW HIGH: test on strings of these depths", "least": 0},
    )

    def __post_init__(self) -> None:
        for name, ends in _ranges(asdict(self)).items():
            if len(ends) != 2 or ends[0] > ends[1]:
                raise InputError(f"--{name} takes LOW and HIGH, in that order, such as 4 20")


def _ranges(flags: dict[str, Any]) -> dict[str, Sequence[int]]:
    """The ranges that are set, among the flags of this script or of train.py."""
    return {name: flags[name] for name in ("lengths", "depths") if flags.get(name)}


def _ranges_in_words(flags: dict[str, Any]) -> list[str]:
    return [f"{name} {low} to {high}" for name, (low, high) in _ranges(flags).items()]


class _Scored(NamedTuple):
    result: dict[str, Any]
    training: dict[str, Any]  # the run's settings


def main() -> None:
    from cfglab import machine, plots, runs
    from cfglab.cli import notice, read_flags

    config = EvaluateConfig(**read_flags(EvaluateConfig, __doc__))
    if config.figure:
        plots.checked_path(config.figure)
    machine.tune_cpu()
    device = machine.pick_device(config.device)
    folders = runs.each_run(config.runs, asdict(config))
    other_grammar = None if config.data is None else grammar.load(config.data).finite
    for folder in folders:
        runs.require_causal(folder, "generating strings")
        training = runs.read_config(folder)
        if training.layer and not config.layer_file:
            raise InputError(
                f"{folder} has a layer of its own, {training.pos}, and only you "
                "can say which file to run for it; add --layer_file FILE.py"
            )
        if other_grammar:
            _require_same_terminals(other_grammar, runs.read_grammar(folder), folder)

    scored = []
    unsaved = []  # a result that cannot be saved is still printed, and the error comes last
    try:
        for folder, flags in folders.items():
            analysis = runs.open_analysis("evaluate", folder, flags, device)
            run = analysis.run
            g = other_grammar or run.grammar
            analysis = _named_for_test(analysis, g, config)
            result, strings = _score_run(run, folder, g, config)
            scored.append(_Scored(result, asdict(run.config)))
            try:
                with runs.saving(analysis, result) as out:
                    _write_files(run, result, strings, out, analysis.name)
            except InputError as error:
                unsaved.append(error)
    finally:
        if scored:
            print(_output(scored, as_json=config.json))
    if unsaved:
        raise InputError("; ".join(map(str, unsaved)))
    if len(scored) > 1 or config.figure:
        beside_runs = Path(config.runs[0]).resolve().parent
        figure = Path(config.figure or Path(config.out or beside_runs) / "curves.png")
        _draw_curves(scored, figure)
        notice(f"the training curves are {figure}")


def _require_same_terminals(g: Grammar, trained_on: Grammar, folder: str) -> None:
    if g.terminals != trained_on.terminals:
        odd_ones = sorted(set(g.terminals) ^ set(trained_on.terminals))
        fault = f"only one of them has {odd_ones[0]!r}" if odd_ones else "their order differs"
        raise InputError(
            f"{g.name} needs the terminals of {folder}'s {trained_on.name}, but {fault}; "
            "choose another --data"
        )


def _named_for_test(analysis: "Analysis", g: Grammar, config: EvaluateConfig) -> "Analysis":
    """Only the run's own test is evaluate.json. Another is, say, evaluate-lengths40-80.json."""
    parts = [analysis.name]
    if config.data is not None:
        parts += [g.name, g.digest[:6]]  # two grammars may share a name
    if config.context:
        parts.append(f"context{config.context}")
    parts += [f"{flag}{low}-{high}" for flag, (low, high) in _ranges(asdict(config)).items()]
    name = "-".join(parts)
    record = analysis.record | {"analysis": name, "scored_grammar": g.digest}
    return replace(analysis, name=name, record=record)


def _score_run(
    run: "Run", name: str, g: Grammar, config: EvaluateConfig
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The contents of evaluate.json and of samples.txt. A range has no unprompted samples."""
    from cfglab import diversity, implicit, transfer
    from cfglab.cli import notice

    context = config.context or run.model.config.context
    model = transfer.with_context(run.model, context)
    setup = replace(setup_for(model), context=context)
    samples = config.samples or affordable(model)
    if not config.samples and samples < MOST_SAMPLES:
        notice(f"only {samples:,} strings, since this model is slow here; --samples sets more")
    result = {
        "run": name,
        "data": g.name,
        "pos": _type_name(asdict(run.config)),
        "step": run.step,
        "parameters": run.model.parameter_count,
    }

    if config.lengths or config.depths:
        result |= transfer.score_range(
            model,
            g,
            lengths=config.lengths,
            depths=config.depths,
            samples=samples,
            cut=config.cut,
            temperatures=config.temperature,
            seed=config.seed,
            setup=setup,
        )
        return result, []

    scores, strings = score(
        model,
        g,
        samples,
        cut=config.cut,
        temperatures=config.temperature,
        seed=config.seed,
        setup=setup,
    )
    result |= scores
    if run.config.implicit and config.data is None:
        result["embeddings"] = implicit.grouping(_embeddings(run), implicit.bags_of(g))
    if config.diversity and g.levels:
        valid = [x for x, ok in zip(strings, parse.accepts(g, strings), strict=True) if ok]
        if diversity.applies(g, valid):
            rng = np.random.default_rng([config.seed, _DIVERSITY_STREAM])
            result |= diversity.compare(g, valid, rng)
    return result, strings


def _type_name(training: dict[str, Any]) -> str:
    """The type of attention, or the name of the user's layer: GRU for my_layers.py:GRU."""
    if training.get("layer"):
        return training["layer"].rpartition(":")[2]
    return training["pos"]


def _embeddings(run: "Run") -> np.ndarray:
    """The terminals' rows of the embedding table."""
    return run.model.tokens.weight[: run.grammar.eos].numpy(force=True)


def _write_files(
    run: "Run", result: dict[str, Any], strings: list[np.ndarray], out: Path, name: str
) -> None:
    from cfglab import diversity, implicit
    from cfglab.reports import embeddings

    if strings:
        lines = "".join(run.grammar.decode(x) + "\n" for x in strings)
        (out / "samples.txt").write_bytes(lines.encode())
    if "embeddings" in result:
        embeddings.report(_embeddings(run), implicit.bags_of(run.grammar), out)
    if "diversity" in result:
        diversity.report(result, out)
    if name != "evaluate":  # keep them apart from the files of the run's own test
        for file in list(out.iterdir()):
            file.rename(out / f"{name}-{file.name}")


def _output(scored: list[_Scored], *, as_json: bool) -> str:
    results = [result for result, _ in scored]
    if as_json:
        return json.dumps(results[0] if len(results) == 1 else results)
    if len(scored) == 1:
        return _one_run_text(*scored[0])

    # Only scores on the same rules can be compared, whatever their grammars are called.
    by_rules = defaultdict(list)
    for run in scored:
        by_rules[run.result["record"]["scored_grammar"]].append(run)
    tables = []
    for digest, group in by_rules.items():
        first = group[0].result
        heading = [f"{first['data']}, rules {digest}"] if len(by_rules) > 1 else []
        tables.append("\n".join([*heading, *_about_test(first), _comparison_text(group)]))
    return "\n\n".join(tables)


def _one_run_text(result: dict[str, Any], training: dict[str, Any]) -> str:
    from cfglab import diversity
    from cfglab.reports import embeddings

    rows = {_label(test): rate_text(test) for test in result["completions"]}
    rows["KL, nats per token"] = _mean_text(result, "kl", ".6f")
    if "entropy_bits" in result:
        rows["the model's entropy, bits"] = _mean_text(result, "entropy_bits", ".1f")
        rows["the grammar's entropy, bits"] = _mean_text(result, "true_entropy_bits", ".1f")
    lines = ["{run}: {data}, {pos}, {parameters:,} parameters, step {step:,}".format(**result)]
    lines += _about_test(result)
    lines += [f"  {label:<36} {text}" for label, text in rows.items()]
    lines += _caveats(result, training)
    if "embeddings" in result:
        lines += ["", embeddings.finding(result["embeddings"])]
    if "diversity" in result:
        lines += ["", diversity.to_text(result)]
    return "\n".join(lines)


def _about_test(result: dict[str, Any]) -> list[str]:
    """How this test differs from the run's own, and the name that it is saved under."""
    name = result["record"]["analysis"]
    if name == "evaluate":
        return []
    flags = result["record"]["settings"]
    parts = [f"tested on {result['data']}", *_ranges_in_words(flags)]
    if flags["context"]:
        parts.append(f"a context of {flags['context']}")
    return [f"{', '.join(parts)} ({name}.json)"]


def _recipe(training: dict[str, Any]) -> dict[str, Any]:
    """The settings that the seeds of one experiment share."""
    from cfglab.config import MAY_CHANGE

    return {k: v for k, v in training.items() if k not in ("seed", "samples", *MAY_CHANGE)}


def _seeds_together(scored: list[_Scored]) -> list[list[_Scored]]:
    """Groups of runs that differ only in the seed."""
    groups = defaultdict(list)
    for run in scored:
        record = run.result["record"]
        groups[repr(_recipe(run.training)), record["grammar"], record["finished"]].append(run)
    return list(groups.values())


def _comparison_text(scored: list[_Scored]) -> str:
    """A line for each run, and the spread over each group of seeds."""
    run_width = max(len(result["run"]) for result, _ in scored)
    pos_width = max(len("pos"), *(len(result["pos"]) for result, _ in scored))

    def line(run: str, pos: str, parameters: str, kl: str, entropy: str, accuracy: str) -> str:
        cells = [run.ljust(run_width), pos.ljust(pos_width), parameters.rjust(10), kl.rjust(8)]
        if "entropy_bits" in scored[0].result:
            cells.append(entropy.rjust(14))
        return "  ".join([*cells, accuracy])

    cut = scored[0].result["completions"][0]["cut"]
    lines = [line("run", "pos", "parameters", "KL", "entropy (true)", f"accuracy at cut {cut}")]
    for group in _seeds_together(scored):
        for result, training in group:
            entropy = ""
            if "entropy_bits" in result:
                entropy = f"{result['entropy_bits']:.1f} ({result['true_entropy_bits']:.1f})"
            size = f"{result['parameters']:,}"
            kl = f"{result['kl']:.6f}"
            lines.append(line(result["run"], result["pos"], size, kl, entropy, rate_text(result)))
            lines += [f"  {_label(test)}: {rate_text(test)}" for test in result["completions"][1:]]
            lines += _caveats(result, training)
        if len(group) > 1:
            accuracy = spread_text(spread(result["accuracy"] for result, _ in group), ".2%")
            kl = spread_text(spread(result["kl"] for result, _ in group), ".6f")
            lines.append(f"  over {len(group)} seeds: median accuracy {accuracy}, median KL {kl}")
    return "\n".join(lines)


def _draw_curves(scored: list[_Scored], path: Path) -> None:
    from cfglab import runs
    from cfglab.reports import curves

    several_grammars = len({result["record"]["grammar"] for result, _ in scored}) > 1
    settings = []
    for group in _seeds_together(scored):
        result, training = group[0]
        g = runs.read_grammar(result["run"])
        name = f"{g.name} (rules {g.digest[:6]})" if several_grammars else g.name
        held_out = ", ".join([name, *_ranges_in_words(training)])
        logs = [runs.read_log(run.result["run"]) for run in group]
        if all(logs):
            settings.append(curves.Setting(result["pos"], _recipe(training), held_out, logs))
    if settings:
        curves.draw(settings, path)


def _caveats(result: dict[str, Any], training: dict[str, Any]) -> list[str]:
    lines = []
    if result["kl_truncated"]:
        lines.append(
            f"  {result['kl_truncated']:,} of the grammar's {result['samples']:,} strings overran "
            "the context; KL covers what fits"
        )
    if result["record"]["scored_grammar"] != result["record"]["grammar"]:
        lines.append(f"  trained on other rules, those of {training['data']}")
    if _ranges(training):
        trained_at = " and ".join(_ranges_in_words(training))
        lines.append(f"  trained at {trained_at}; the truth is the whole {result['data']}'s")
    if training["perturb"] != "none":
        lines.append(
            f"  trained on perturbed strings; every figure refers to the clean {result['data']}"
        )
    if not result["record"]["finished"]:
        lines.append("  the run is unfinished")
    return lines


def _label(test: dict[str, Any]) -> str:
    return f"accuracy, cut {test['cut']}, temperature {test['temperature']:g}"


def _mean_text(result: dict[str, Any], key: str, style: str) -> str:
    """A mean, and its interval if it has one."""
    text = format(result[key], style)
    if result[f"{key}_interval"]:
        low, high = result[f"{key}_interval"]
        text += f" ({low:{style}} to {high:{style}})"
    return text


if __name__ == "__main__":
    from cfglab.cli import run_script

    run_script(main)
