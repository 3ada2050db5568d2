"""Testing a model beyond its training: with a longer context, and on longer or deeper strings.

A range of lengths or depths chooses the strings on which the model is tested. It does not change
the truth, which stays the whole grammar's. So the KL is exact, and a model that has learned the
whole grammar scores perfectly on every range.

    python -m cfglab evaluate runs/demo-rot-demo-seed0 --context 160 --lengths 55 80
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cfglab import baselines, evaluate
from cfglab.generate import Model, Setup, borrowed
from cfglab.grammar import Grammar, InputError
from cfglab.intervals import mean_interval
from cfglab.limits import sample_with_lengths, with_depths
from cfglab.model import GPT, PositionAttention, RelativeAttention

_STREAM = 12  # sets this test's random numbers apart from other uses of a seed


def score_range(
    model: Model,
    g: Grammar,
    *,
    lengths: Sequence[int] | None = None,
    depths: Sequence[int] | None = None,
    samples: int = evaluate.MOST_SAMPLES,
    cut: int | None = None,
    temperatures: Sequence[float] = (),
    seed: int = 0,
    setup: Setup = Setup(),
    with_baselines: bool = False,
) -> dict[str, Any]:
    """Accuracy and KL on g's strings within (low, high) lengths and depths, both ends included.

    The KL is from g's own next-token distribution, along such strings. Accuracy is the share of
    completions of their first `cut` tokens that are in g's language, within the range or not.
    By default `cut` is as long as 65% of the strings allow, so it is never below the low length.
    """
    prompt_rng = np.random.default_rng([seed, _STREAM, 0])
    model_rng = np.random.default_rng([seed, _STREAM, 1])
    truth_rng = np.random.default_rng([seed, _STREAM, 2])
    source = with_depths(g, *depths) if depths else g

    def sample(n: int, rng: np.random.Generator) -> list[np.ndarray]:
        return sample_with_lengths(source, n, rng, *lengths) if lengths else source.sample(n, rng)

    typical = sample(200, np.random.default_rng(0))
    if cut is None:
        cut = int(np.percentile([len(x) for x in typical], 35))

    with borrowed(model, g, setup, typical=typical) as (model, g, setup):
        _check_request(typical, samples, cut, setup)
        prompts: list[np.ndarray] = []
        while len(prompts) < samples:
            drawn = sample(samples - len(prompts), prompt_rng)
            prompts += [x[:cut] for x in drawn if len(x) >= cut]
        summaries = {}
        for temperature in dict.fromkeys([1.0, *temperatures]):  # in order, without repeats
            done = evaluate.complete(model, g, np.stack(prompts), model_rng, temperature, setup)
            summaries[temperature] = done.summary()
        true_strings = sample(samples, truth_rng)
        diverged = evaluate.divergence(model, g, true_strings, setup)

    result = {
        **summaries[1.0],
        "kl": float(diverged.kl.mean()),
        "kl_interval": mean_interval(diverged.kl),
        "kl_truncated": diverged.truncated,
        "completions": [
            {"cut": cut, "temperature": temperature} | summary
            for temperature, summary in summaries.items()
        ],
    }
    if with_baselines:
        result["baselines"] = baselines.compare(g, true_strings, diverged.kl, setup.context)
    return result


def _check_request(typical: list[np.ndarray], samples: int, cut: int, setup: Setup) -> None:
    if samples < 1 or cut < 0:
        raise InputError(
            f"samples must be 1 or more and the cut 0 or more, not {samples} and {cut}"
        )
    share = np.mean([len(x) >= cut for x in typical])
    if share < 0.5:
        raise InputError(f"only {share:.0%} of the strings in range have {cut} tokens; lower --cut")
    if cut >= setup.context:
        raise InputError(
            f"prompts of {cut} tokens leave no room in a context of {setup.context}; "
            "raise --context"
        )


# The attentions that learn something for each distance: the weight, and its axis of distances.
_BY_DISTANCE = {RelativeAttention: ("distances.weight", 0), PositionAttention: ("scores", 1)}


def with_context(model: GPT, context: int) -> GPT:
    """A model that can read `context` tokens, and gives the same logits on what fitted before.

    rot and uni learn nothing about positions, so their formulas just go on. rel and pos learn a
    table of distances. As in DeBERTa, a distance beyond the table counts as its last one.
    """
    own_context = model.config.context
    if context <= own_context:
        return model
    with torch.random.fork_rng(devices=[]):  # leaves the caller's random state as it was
        other = type(model)(replace(model.config, context=context))

    weights = model.state_dict()
    device = next(model.parameters()).device
    distances = torch.arange(context, device=device).clamp(max=own_context - 1)
    for prefix, module in model.named_modules(remove_duplicate=False):
        if type(module) in _BY_DISTANCE:
            table, axis = _BY_DISTANCE[type(module)]
            name = f"{prefix}.{table}"
            weights[name] = weights[name].index_select(axis, distances)
    for name, wanted in other.state_dict().items():
        if weights[name].shape != wanted.shape:
            raise InputError(
                f"the model's {name} was learned for {own_context} positions, and has nothing for "
                f"others; with --context {own_context}, longer strings count as unfinished"
            )
    other.load_state_dict(weights)
    return other.to(device).eval()
