"""Results 1 to 3: does the model write the language? Generate, then parse (section 3).

Accuracy is the share of completions that are valid, from an empty prompt and from the first `cut`
tokens of a fresh string. Entropy shows that the model has not just learned a few strings. KL
compares its next-token distribution with the true one. A model is any callable from a
(batch, length) tensor of ids, each row beginning with BOS, to (batch, length, vocabulary) logits.

    python evaluate.py runs/demo-rot-demo-seed0 --samples 2000
    python evaluate.py runs/cfg3b-*
"""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import parse
from generate import Model, Setup, adapt, check_model, generate
from grammar import Grammar, InputError
from intervals import mean_interval, spread, spread_text, wilson

if TYPE_CHECKING:
    from model import GPT
    from runs import Run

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
    import batches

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


def main() -> None:
    import machine
    import runs
    from cli import read_flags

    config = EvaluateConfig(**read_flags(EvaluateConfig, __doc__))
    machine.tune_cpu()
    device = machine.pick_device(config.device)
    folders = runs.each_run(config.runs, asdict(config))
    for folder in folders:
        runs.require_causal(folder, "generating strings")

    scored = []  # each result, with the settings of its run's training
    unsaved = []  # a result that cannot be saved is still printed, and the error comes last
    try:
        for folder, flags in folders.items():
            analysis = runs.open_analysis("evaluate", folder, flags, device)
            run = analysis.run
            result, strings = _score_run(run, folder, config)
            scored.append((result, asdict(run.config)))
            try:
                with runs.saving(analysis, result) as out:
                    _write_files(run, result, strings, out)
            except InputError as error:
                unsaved.append(error)
    finally:
        if scored:
            print(_output(scored, as_json=config.json))
    if unsaved:
        raise InputError("; ".join(map(str, unsaved)))


def _score_run(
    run: "Run", name: str, config: EvaluateConfig
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The contents of evaluate.json and of samples.txt."""
    import diversity
    import implicit
    from cli import notice

    g, model = run.grammar, run.model
    samples = config.samples or affordable(model)
    if not config.samples and samples < MOST_SAMPLES:
        notice(f"only {samples:,} strings, since this model is slow here; --samples sets more")
    scores, strings = score(
        model,
        g,
        samples,
        cut=config.cut,
        temperatures=config.temperature,
        seed=config.seed,
        setup=setup_for(model),
    )
    result = {
        "run": name,
        "data": g.name,
        "pos": model.config.pos,
        "step": run.step,
        "parameters": model.parameter_count,
        **scores,
    }
    if run.config.implicit:
        result["embeddings"] = implicit.grouping(_embeddings(run), implicit.bags_of(g))
    if config.diversity and g.levels:
        valid = [x for x, ok in zip(strings, parse.accepts(g, strings), strict=True) if ok]
        if diversity.applies(g, valid):
            rng = np.random.default_rng([config.seed, _DIVERSITY_STREAM])
            result |= diversity.compare(g, valid, rng)
    return result, strings


def _embeddings(run: "Run") -> np.ndarray:
    """The terminals' rows of the embedding table."""
    return run.model.tokens.weight[: run.grammar.eos].numpy(force=True)


def _write_files(run: "Run", result: dict[str, Any], strings: list[np.ndarray], out: Path) -> None:
    import diversity
    import implicit

    lines = "".join(run.grammar.decode(x) + "\n" for x in strings)
    (out / "samples.txt").write_bytes(lines.encode())
    if "embeddings" in result:
        implicit.report(_embeddings(run), implicit.bags_of(run.grammar), out)
    if "diversity" in result:
        diversity.report(result, out)


def _output(scored: list[tuple[dict[str, Any], dict[str, Any]]], *, as_json: bool) -> str:
    results = [result for result, _ in scored]
    if as_json:
        return json.dumps(results[0] if len(results) == 1 else results)
    if len(scored) == 1:
        return _one_run_text(*scored[0])

    # Only runs on the same rules can be compared, whatever their grammars are called.
    by_rules = defaultdict(list)
    for result, training in scored:
        by_rules[result["record"]["grammar"]].append((result, training))
    tables = []
    for digest, group in by_rules.items():
        name = group[0][0]["data"]
        heading = f"{name}, rules {digest}\n" if len(by_rules) > 1 else ""
        tables.append(heading + _comparison_text(group))
    return "\n\n".join(tables)


def _one_run_text(result: dict[str, Any], training: dict[str, Any]) -> str:
    import diversity
    import implicit

    rows = {_label(test): rate_text(test) for test in result["completions"]}
    rows["KL, nats per token"] = _mean_text(result, "kl", ".6f")
    rows["the model's entropy, bits"] = _mean_text(result, "entropy_bits", ".1f")
    rows["the grammar's entropy, bits"] = _mean_text(result, "true_entropy_bits", ".1f")
    lines = ["{run}: {data}, {pos}, {parameters:,} parameters, step {step:,}".format(**result)]
    lines += [f"  {label:<36} {text}" for label, text in rows.items()]
    lines += _caveats(result, training)
    if "embeddings" in result:
        lines += ["", implicit.finding(result["embeddings"])]
    if "diversity" in result:
        lines += ["", diversity.to_text(result)]
    return "\n".join(lines)


def _comparison_text(scored: list[tuple[dict[str, Any], dict[str, Any]]]) -> str:
    """A line for each run, and the spread over each group of runs that differ only in the seed."""
    from config import MAY_CHANGE

    groups = defaultdict(list)
    for result, training in scored:
        recipe = {k: v for k, v in training.items() if k not in ("seed", "samples", *MAY_CHANGE)}
        groups[repr(recipe), result["record"]["finished"]].append((result, training))

    width = max(len(result["run"]) for result, _ in scored)
    lines = [f"{'run':<{width}}  pos  parameters        KL  entropy (true)  accuracy at cut 0"]
    for group in groups.values():
        for result, training in group:
            entropy = f"{result['entropy_bits']:.1f} ({result['true_entropy_bits']:.1f})"
            lines.append(
                f"{result['run']:<{width}}  {result['pos']}  {result['parameters']:>10,}"
                f"  {result['kl']:.6f}  {entropy:>14}  {rate_text(result)}"
            )
            lines += [f"  {_label(test)}: {rate_text(test)}" for test in result["completions"][1:]]
            lines += _caveats(result, training)
        if len(group) > 1:
            accuracy = spread_text(spread(result["accuracy"] for result, _ in group), ".2%")
            kl = spread_text(spread(result["kl"] for result, _ in group), ".6f")
            lines.append(f"  over {len(group)} seeds: median accuracy {accuracy}, median KL {kl}")
    return "\n".join(lines)


def _caveats(result: dict[str, Any], training: dict[str, Any]) -> list[str]:
    lines = []
    if result["kl_truncated"]:
        lines.append(
            f"  {result['kl_truncated']:,} of the grammar's {result['samples']:,} strings overran "
            "the context; KL covers what fits"
        )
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
    from cli import run_script

    run_script(main)
