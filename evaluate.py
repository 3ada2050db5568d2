"""Results 1 to 3: does the model write the language? Generate, then parse (section 3).

Accuracy is the share of completions that are valid, from an empty prompt and from the first `cut`
tokens of a fresh string. Entropy shows that the model has not just learned a few strings. KL
compares its next-token distribution with the true one. The functions take any callable from a
(batch, length) tensor of ids, each row beginning with BOS, to (batch, length, vocabulary) logits.

    python evaluate.py runs/demo-rot-demo-seed0 --samples 2000
    python evaluate.py runs/cfg3b-*
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import batches
import diversity
import implicit
import machine
import parse
import runs
from cli import InputError, flag, notice, progress, read_flags, run_script
from config import MAY_CHANGE
from generate import generate
from grammar import Grammar
from intervals import mean_interval, spread, spread_text, wilson
from model import GPT

Model = Callable[[Tensor], Tensor]
MOST_SAMPLES = 2000  # strings behind a figure, where the model is quick enough


@dataclass(frozen=True)
class EvaluateConfig:
    runs: tuple[str, ...] = flag(
        (), "run folders, before any flag; several are compared", positional=True
    )
    samples: int | None = flag(None, "strings behind each number (default: up to 2000, by cost)", 1)
    cut: int | None = flag(None, "the length of the prompts (default: the grammar's own)", 0)
    diversity: bool = flag(True, "add Appendix B's tests, if the grammar is layered")
    temperature: tuple[float, ...] = flag((), "temperatures to try beside 1; 0 is greedy", 0)
    seed: int = flag(0, "fixes the prompts and the sampling", 0)
    device: str = flag("auto", "cpu, cuda, cuda:N or mps")
    json: bool = flag(False, "print JSON in place of the table")


@dataclass(frozen=True)
class Setup:
    """How to call a model: its longest input, how many rows at once, and where."""

    context: int = 512
    batch_size: int = 64
    device: torch.device | str = "cpu"


@dataclass(frozen=True)
class Completions:
    strings: list[np.ndarray]  # prompts included, without BOS and EOS
    ended: np.ndarray  # a string that did not end within the context is invalid
    valid: np.ndarray
    log_prob: np.ndarray  # of the generated tokens and EOS, under the distribution sampled from

    def summary(self) -> dict[str, Any]:
        valid, n = int(self.valid.sum()), len(self.valid)
        return {
            "accuracy": valid / n,
            "accuracy_interval": wilson(valid, n),
            "samples": n,
            "unfinished": int((~self.ended).sum()),
        }


@dataclass(frozen=True)
class Divergence:
    """Means over each string's tokens and its end, in nats: one number for each string."""

    kl: np.ndarray  # KL(truth || model); the mean over strings is section 3's figure
    loss: np.ndarray  # the model's cross-entropy against the truth


def complete(
    model: Model,
    g: Grammar,
    prompts: np.ndarray,
    rng: np.random.Generator,
    temperature: float = 1.0,
    setup: Setup = Setup(),
) -> Completions:
    """Finish each of the (n, cut) prompts, and parse the results."""
    generator = torch.Generator(setup.device).manual_seed(int(rng.integers(2**62)))
    ids = torch.tensor(np.insert(prompts, 0, g.bos, axis=1), dtype=torch.long, device=setup.device)
    strings, ended, log_probs = [], [], []
    with progress(total=len(ids), desc="generating") as bar:
        for batch in ids.split(setup.batch_size):
            rows, log_prob = generate(model, batch, g.eos, setup.context, temperature, generator)
            ended += [bool(row[-1] == g.eos) for row in rows]
            strings += [row[1 : -1 if row[-1] == g.eos else None].numpy() for row in rows]
            log_probs.append(log_prob.numpy())
            bar.update(len(batch))
    valid = parse.accepts(g, strings) & ended
    return Completions(strings, np.array(ended), valid, np.concatenate(log_probs))


def checked_cut(g: Grammar, cut: int | None, setup: Setup) -> int:
    """The prompts' length. It is the grammar's own, or less if many strings are shorter."""
    if cut is None:
        lengths = [len(x) for x in g.sample(1000, np.random.default_rng(0))]
        cut = min(g.cut, int(np.percentile(lengths, 35)))
    if cut >= setup.context:
        raise InputError(
            f"a cut of {cut} leaves no room in a context of {setup.context}; lower --cut"
        )
    return cut


def sample_prompts(g: Grammar, n: int, cut: int, rng: np.random.Generator) -> np.ndarray:
    """The first `cut` tokens of n fresh strings that have as many: (n, cut)."""
    share = np.mean([len(x) >= cut for x in g.sample(1000, rng)])
    if share < 0.5:
        raise InputError(f"only {share:.0%} of {g.name}'s strings have {cut} tokens; lower --cut")
    prompts: list[np.ndarray] = []
    while len(prompts) < n:
        prompts += [x[:cut] for x in g.sample(n - len(prompts), rng) if len(x) >= cut]
    return np.stack(prompts)


@torch.no_grad()
def divergence(
    model: Model, g: Grammar, xs: list[np.ndarray], setup: Setup = Setup()
) -> Divergence:
    """Compare the model with the truth after each prefix of each string that fits the context."""
    kl, loss = np.zeros(len(xs)), np.zeros(len(xs))
    order = np.argsort([len(x) for x in xs], kind="stable")  # like lengths need little padding
    size = max(1, setup.batch_size // 8)  # a whole pass takes more memory than a step of generation
    for done in progress(range(0, len(xs), size), desc="scoring"):
        chosen = order[done : done + size]
        strings = [xs[i][: setup.context - 1] for i in chosen]
        ids = pad_sequence([torch.tensor([g.bos, *x]) for x in strings], batch_first=True)
        # Mass on BOS or MASK is not given back to the other tokens, so it counts as an error.
        log_q = model(ids.to(setup.device)).cpu().double().log_softmax(2)[:, :, : g.eos + 1]
        for i, row, table in zip(chosen, log_q, parse.next_token(g, strings), strict=True):
            p = torch.from_numpy(table)  # (len + 1, terminals + 1)
            loss[i] = -(p * row[: len(p)].where(p > 0, 0)).sum(1).mean()
            kl[i] = loss[i] + torch.xlogy(p, p).sum(1).mean()
    return Divergence(kl, loss)


@torch.no_grad()
def masked_loss(
    model: Model, g: Grammar, xs: list[np.ndarray], rng: np.random.Generator, setup: Setup = Setup()
) -> float:
    """A masked LM's cross-entropy on the targets that training would pick in these strings."""
    total, count = 0.0, 0
    for x in xs:  # one at a time, since such a model would read any padding
        batch = batches.masked(g, np.array([[g.bos, *x, g.eos][: setup.context]]), rng)
        logits = model(batch.inputs.to(setup.device))[0].float().cpu()
        total += F.cross_entropy(logits, batch.targets[0], reduction="sum").item()
        count += batch.tokens
    return total / count


def score(
    model: Model,
    g: Grammar,
    samples: int = MOST_SAMPLES,
    cut: int | None = None,
    temperatures: Sequence[float] = (),
    seed: int = 0,
    setup: Setup = Setup(),
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """A row of Figure 4, and the strings that its accuracy at cut 0 and temperature 1 counted."""
    cut = checked_cut(g, cut, setup)
    rngs = [np.random.default_rng([seed, 2, i]) for i in range(3)]
    prompts = {c: sample_prompts(g, samples, c, rngs[0]) for c in (0, cut)}
    tests = {
        (c, t): complete(model, g, prompts[c], rngs[1], t, setup)
        for t in dict.fromkeys([1.0, *temperatures])
        for c in prompts
    }
    xs = g.sample(samples, rngs[2])
    result = tests[0, 1.0].summary()
    for name, values in {
        "kl": divergence(model, g, xs, setup).kl,
        "entropy_bits": -tests[0, 1.0].log_prob / math.log(2),
        "true_entropy_bits": -parse.log_prob(g, xs) / math.log(2),
    }.items():
        result |= {name: float(values.mean()), f"{name}_interval": mean_interval(values)}
    result["kl_truncated"] = sum(len(x) >= setup.context for x in xs)
    result["completions"] = [
        {"cut": c, "temperature": t} | v.summary() for (c, t), v in tests.items()
    ]
    return result, tests[0, 1.0].strings


def setup_for(model: GPT) -> Setup:
    """As many rows as keep the generation cache small: a quarter of a GiB on a CPU, 4 on a GPU."""
    c, device = model.config, next(model.parameters()).device
    row = 2 * c.layers * c.context * c.dim * 4
    rows = (2**32 if device.type == "cuda" else 2**28) // row
    return Setup(c.context, min(max(rows, 32), 1024), device)


def affordable(model: GPT, most: int = MOST_SAMPLES, operations: float = 2e12) -> int:
    """How many strings, up to `most`, a CPU passes through the model in so many operations."""
    if next(model.parameters()).is_cuda:
        return most
    each = 2 * model.parameter_count * model.config.context  # at worst, a string fills the context
    return min(max(int(operations / each), 4), most)


def rate_text(summary: dict[str, Any]) -> str:
    low, high = summary["accuracy_interval"]
    text = f"{summary['accuracy']:.2%} of {summary['samples']:,} strings"
    text += f" (95% interval {low:.2%} to {high:.2%})"
    return text + (f"; {summary['unfinished']:,} did not end" if summary["unfinished"] else "")


def _label(test: dict[str, Any]) -> str:
    return f"accuracy, cut {test['cut']}, temperature {test['temperature']:g}"


def _show_one(r: dict[str, Any]) -> None:
    rows = {_label(test): rate_text(test) for test in r["completions"]}
    for key, label, style in [
        ("kl", "KL, nats a token", ".6f"),
        ("entropy_bits", "the model's entropy, bits", ".1f"),
        ("true_entropy_bits", "the grammar's entropy, bits", ".1f"),
    ]:
        ends = [format(end, style) for end in r[f"{key}_interval"] or ()]
        rows[label] = format(r[key], style) + (f" ({' to '.join(ends)})" if ends else "")
    print(
        f"{r['run']}: {r['data']}, {r['pos']}, {r['parameters']:,} parameters, step {r['step']:,}"
    )
    for label, text in rows.items():
        print(f"  {label:<36} {text}")
    if r["kl_truncated"]:
        print(f"  {r['kl_truncated']:,} strings overran the context; KL covers what fits")


def _show_many(results: list[dict[str, Any]], configs: list[dict[str, Any]]) -> None:
    """A line for each run, and the spread for each group of runs that differ only in the seed."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for r, config in zip(results, configs, strict=True):
        same = {k: v for k, v in config.items() if k not in ("seed", "samples", *MAY_CHANGE)}
        groups.setdefault(repr(same), []).append(r)
    width = max(len(r["run"]) for r in results)
    print(f"{'run':<{width}}  pos  parameters        KL  entropy (true)  accuracy at cut 0")
    for group in groups.values():
        for r in group:
            entropy = f"{r['entropy_bits']:.1f} ({r['true_entropy_bits']:.1f})"
            print(
                f"{r['run']:<{width}}  {r['pos']}  {r['parameters']:>10,}  {r['kl']:.6f}"
                f"  {entropy:>14}  {rate_text(r)}"
            )
            for test in r["completions"][1:]:
                print(f"  {_label(test)}: {rate_text(test)}")
        if len(group) > 1:
            accuracy = spread_text(spread(r["accuracy"] for r in group), ".2%")
            kl = spread_text(spread(r["kl"] for r in group), ".6f")
            print(f"  over {len(group)} seeds: median accuracy {accuracy}, median KL {kl}")


def main() -> None:
    config = EvaluateConfig(**read_flags(EvaluateConfig, __doc__))
    machine.tune_cpu()
    device = machine.pick_device(config.device)
    folders = {Path(folder).resolve(): folder for folder in config.runs}.values()  # each once
    for folder in folders:
        runs.require_causal(folder, "generating strings")
    configs = [asdict(runs.read_config(Path(folder))) for folder in folders]
    results = []
    for folder in folders:
        run = runs.load(folder, device)
        g, model = run.grammar, run.model
        samples = config.samples or affordable(model)
        if not config.samples and samples < MOST_SAMPLES:
            notice(f"only {samples:,} strings, since this model is slow here; --samples sets more")
        result, strings = score(
            model, g, samples, config.cut, config.temperature, config.seed, setup_for(model)
        )
        more = ""
        if run.config.perturb != "none":
            more += f"  trained on perturbed strings; every figure refers to the clean {g.name}\n"
        if run.config.implicit:
            embeddings, bags = model.tokens.weight[: g.eos].numpy(force=True), implicit.bags_of(g)
            result["embeddings"] = implicit.grouping(embeddings, bags)
            more += f"\n{implicit.report(embeddings, bags, run.folder)}\n"
        if config.diversity and g.levels:
            valid = [x for x, ok in zip(strings, parse.accepts(g, strings), strict=True) if ok]
            if diversity.applies(g, valid):
                result |= diversity.compare(g, valid, np.random.default_rng([config.seed, 9]))
                more += f"\n{diversity.report(result, run.folder)}\n"
        about = {"run": folder, "data": g.name, "pos": model.config.pos, "step": run.step}
        results.append(about | {"parameters": model.parameter_count} | result)
        runs.write_json(run.folder / "evaluate.json", results[-1])
        runs.write_text(run.folder / "samples.txt", "".join(g.decode(x) + "\n" for x in strings))
    if config.json:
        print(json.dumps(results[0] if len(results) == 1 else results))
    elif len(results) == 1:
        _show_one(results[0])
        print(more, end="")
    else:
        _show_many(results, configs)


if __name__ == "__main__":
    run_script(main)
