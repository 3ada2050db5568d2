"""The second paper: does an LSTM learn the rules of brackets? (Sennhauser and Berwick, 2018).

A model reads the start of a sentence, and says whether the next closing bracket is ] or }. An
experiment is a list of trials, one model each. They run side by side, a CPU core to each, and
every finished one is kept, so the same command again continues a sweep.

    python dyck.py --hidden 50 --seed 0               one model
    python dyck.py --experiment sizes                 error and memory demand, for 2 to 50 units
    python dyck.py --experiment generalisation        train on some distances or depths only
    python dyck.py --experiment decoders              what the state holds
    python dyck.py --experiment transformer           attention on the same splits
    python dyck.py --experiment all --seeds 100       as the paper has for generalisation
"""

import itertools
import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

import bracket_models
import bracket_results
import brackets
import machine
import runs
from brackets import LENGTH, MEASURES, SPLITS, Corpus
from cli import InputError, flag, notice, progress, read_flags, run_script
from intervals import mean_interval


@dataclass(frozen=True)
class DyckConfig:
    experiment: Literal["one", "sizes", "generalisation", "decoders", "transformer", "all"] = flag(
        "one", "what to run; all is the four after one"
    )
    out: str = flag("runs/dyck", "the folder for results, figures and finished trials")
    hidden: tuple[int, ...] = flag((), "the LSTMs' units (default: the experiment's own)", 1)
    seed: int = flag(0, "the first seed; it fixes the weights, the batches and a random split", 0)
    seeds: int | None = flag(None, "how many seeds (default: the experiment's own)", 1)
    steps: int | None = flag(
        None, "optimiser steps for each model (default: the experiment's own)", 1
    )
    sentences: int = flag(1_000_000, "the corpus's size; its second half is for testing", 2)
    test_sentences: int | None = flag(
        None, "how much of that half to use (default: the experiment's own)", 1
    )
    json: bool = flag(False, "print JSON in place of the tables")

    @property
    def experiments(self) -> list[str]:
        return list(BUDGETS)[1:] if self.experiment == "all" else [self.experiment]


_MOST_SENTENCES = 20_000_000


class Budget(NamedTuple):
    hidden: tuple[int, ...]
    seeds: int
    steps: int
    test_sentences: int = 10_000


BUDGETS = {
    "one": Budget((50,), 1, 16_000, _MOST_SENTENCES),
    "sizes": Budget(tuple(range(2, 51, 2)), 2, 3000),
    "generalisation": Budget((10, 20, 50), 10, 1200),
    "decoders": Budget((20,), 3, 3000, 2000),
    "transformer": Budget((50,), 2, 1200),
}


@dataclass(frozen=True)
class Trial:
    """All that decides one model's result."""

    model: str  # "lstm" or "transformer"
    hidden: int
    split: str  # one of SPLITS, or "none"
    measure: str  # what the split goes by
    seed: int
    steps: int
    sentences: int
    test_sentences: int
    decoded: bool


class _Data(NamedTuple):
    short: Corpus  # for the first phase of training
    train: Corpus
    test: Corpus


def plan(experiment: str, c: DyckConfig) -> list[Trial]:
    budget = BUDGETS[experiment]
    models = [("lstm", units) for units in sorted(set(c.hidden or budget.hidden))]
    splits = [("none", "distance")]
    if experiment == "transformer":
        models.append(("transformer", bracket_models.TRANSFORMER_WIDTH))
    if experiment in ("generalisation", "transformer"):
        splits += itertools.product(SPLITS, MEASURES)
    steps, decoded = c.steps or budget.steps, experiment == "decoders"
    tested = min(c.test_sentences or budget.test_sentences, c.sentences // 2)
    return [
        Trial(model, units, split, measure, seed, steps, c.sentences, tested, decoded)
        for seed in range(c.seed, c.seed + (c.seeds or budget.seeds))
        for (model, units), (split, measure) in itertools.product(models, splits)
    ]


@cache
def _data(sentences: int) -> _Data:
    """The corpus is the same for every seed."""
    notice(f"making {sentences:,} sentences")
    rng, half = np.random.default_rng(0), sentences // 2
    corpus = brackets.label(brackets.sample(sentences, LENGTH, rng))
    short = brackets.label(brackets.sample(max(half // 4, 1), LENGTH // 2, rng))
    return _Data(short, corpus.take(slice(-half)), corpus.take(slice(-half, None)))


_MODELS = {"lstm": bracket_models.LSTM, "transformer": bracket_models.Transformer}
_SEEDING = threading.Lock()  # threads share torch's random generator


def _run_trial(t: Trial, data: _Data, tick: Callable = lambda steps=1: None) -> dict[str, Any]:
    """Train one model, calling tick() at each step, and count its mistakes on the test half."""
    with _SEEDING:
        torch.manual_seed(t.seed)
        model: Any = _MODELS[t.model](t.hidden)
        decoder = bracket_models.Decoder(2 * t.hidden) if t.decoded else None
    rng, test = np.random.default_rng([t.seed, 1]), data.test.take(slice(t.test_sentences))
    inside = brackets.in_sample(data.train, t.split, t.measure, np.random.default_rng([t.seed, 2]))

    def counts(part: Corpus) -> np.ndarray:
        return inside[getattr(part, t.measure)]

    bracket_models.fit(model, data.short, data.train, counts, t.steps, rng, tick)
    wrong = bracket_models.mistakes(model, test)
    errors = wrong.sum(1) / (LENGTH // 2)  # a sentence's brackets err together, so it is the unit
    result = asdict(t) | {"parameters": sum(p.numel() for p in model.parameters())}
    result |= {"error": float(errors.mean()), "error_interval": mean_interval(errors)}
    result["in_sample"] = np.flatnonzero(inside).tolist()
    for measure in MEASURES:
        values = getattr(test, measure)
        result[f"by_{measure}"] = {
            name: np.bincount(values[which], minlength=LENGTH + 1).tolist()
            for name, which in (("wrong", wrong), ("brackets", values > 0))
        }
    if decoder:
        known = data.train.ids[:3000]
        result["depth_decoder"] = bracket_models.decode_depth(model, known, test.ids)
        result["past_decoder"] = bracket_models.decode_past(
            model, decoder, known, test.ids, t.steps // 2, rng, partial(tick, 0)
        )
    return result


def _run_trials(trials: list[Trial], folder: Path, name: str) -> list[dict[str, Any]]:
    """Each trial's result, from the folder if it is there."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {t: folder / ("-".join(map(str, asdict(t).values())) + ".json") for t in trials}
    if todo := [t for t in trials if not paths[t].exists()]:
        if len(todo) < len(trials):
            notice(f"resuming, with {len(trials) - len(todo)} of {len(trials)} trials done")
        data, stop, cores = _data(todo[0].sentences), threading.Event(), torch.get_num_threads()
        bar = progress(total=sum(t.steps for t in todo), desc=name, unit="step", smoothing=0)

        def tick(steps: int = 1) -> None:
            if stop.is_set():
                raise KeyboardInterrupt
            bar.update(steps)

        def work(t: Trial) -> None:
            torch.set_num_threads(1)  # so small a model cannot keep two cores busy
            machine.tune_cpu()
            runs.write_json(paths[t], _run_trial(t, data, tick))

        with bar, ThreadPoolExecutor(cores) as pool:
            try:
                for finished in as_completed([pool.submit(work, t) for t in todo]):
                    finished.result()
            finally:
                stop.set()  # after Ctrl-C or a fault, the trials in progress end at their next step
                pool.shutdown(cancel_futures=True)
                torch.set_num_threads(cores)
    return [runs.read_json(paths[t]) for t in trials]


def main() -> None:
    config = DyckConfig(**read_flags(DyckConfig, __doc__))
    if config.experiment == "one" and max(len(config.hidden), config.seeds or 1) > 1:
        raise InputError("for several sizes or seeds, add --experiment sizes")
    if max(config.hidden, default=0) > 2000 or config.sentences > _MOST_SENTENCES:
        raise InputError(f"--hidden is at most 2,000, and --sentences at most {_MOST_SENTENCES:,}")
    folder, results = Path(config.out), {}
    for name in config.experiments:
        trials = _run_trials(plan(name, config), folder / "trials", name)
        summarise, show = bracket_results.EXPERIMENTS[name]
        path = folder / ("dyck.json" if name == "one" else f"dyck_{name}.json")
        runs.write_json(path, result := summarise(trials))
        results[name], text = result, show(result, path.with_suffix(".png"))
        if not config.json:
            print(text, end="\n\n", flush=True)
    if config.json:
        print(json.dumps(results.get(config.experiment, results)))


if __name__ == "__main__":
    run_script(main)
