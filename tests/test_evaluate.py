import json
import math
import shutil

import numpy as np
import pytest
import torch
from conftest import TINY, refusal, script

import evaluate
import grammar
import parse
from cli import InputError
from evaluate import Setup
from intervals import wilson


def oracle(g):
    """The parser as a model."""

    def logits(ids):
        return (
            torch.tensor(np.stack(parse.next_token(g, ids[:, 1:].numpy()))).clamp(min=1e-300).log()
        )

    return logits


def constant(*probs):
    return lambda ids: torch.tensor(probs).log().expand(*ids.shape, -1)


def test_the_parser_scores_perfectly():
    g = grammar.load("demo")
    result, strings = evaluate.score(oracle(g), g, 200, temperatures=[0.5], setup=Setup(80, 200))
    tests = [(t["cut"], t["temperature"], t["accuracy"]) for t in result["completions"]]
    assert tests == [(0, 1, 1), (15, 1, 1), (0, 0.5, 1), (15, 0.5, 1)]
    assert result["kl"] == pytest.approx(0, abs=1e-12)
    assert result["entropy_bits"] == pytest.approx(-parse.log_prob(g, strings).mean() / math.log(2))
    assert result["entropy_bits"] == pytest.approx(result["true_entropy_bits"], rel=0.05)


def test_a_model_with_known_scores():
    g = grammar.from_text("S -> a | a a a")
    result, _ = evaluate.score(constant(0.5, 0.25, 0.25), g, 4000, cut=1)  # a, EOS, BOS
    first, second = (t["accuracy_interval"] for t in result["completions"])
    assert first[0] < 0.5 * 0.25 + 0.5**3 * 0.25 < first[1]
    assert second[0] < 0.25 + 0.5**2 * 0.25 < second[1]
    # In bits: 1 where a must come, 2 where the end must, and 1/2 where either may.
    found = evaluate.divergence(constant(0.5, 0.25, 0.25), g, [np.zeros(3, int), np.zeros(1, int)])
    assert found.kl / math.log(2) == pytest.approx([(1 + 0.5 + 1 + 2) / 4, (1 + 0.5) / 2])


def test_a_string_that_does_not_end_is_invalid_and_counted_apart():
    g, rng = grammar.from_text("S -> a a a a"), np.random.default_rng(0)
    found = evaluate.complete(
        constant(0.9, 0.1), g, np.zeros((5, 0), int), rng, 0, Setup(context=4)
    )
    assert [len(x) for x in found.strings] == [4] * 5
    assert (found.summary()["accuracy"], found.summary()["unfinished"]) == (0, 5)
    just_fits = evaluate.complete(oracle(g), g, np.zeros((5, 0), int), rng, 1, Setup(context=5))
    assert just_fits.valid.all()


def test_a_cut_that_is_too_long_is_refused_before_the_model_is_called():
    with pytest.raises(InputError, match="only 0% of demo's strings have 100 tokens"):
        evaluate.score(None, grammar.load("demo"), cut=100)


@pytest.mark.parametrize("hits, n", [(81, 263), (0, 20), (2000, 2000)])
def test_the_rate_is_two_standard_errors_from_each_end_of_its_interval(hits, n):
    low, high = wilson(hits, n)
    assert low <= hits / n <= high and low < high
    for p in (low, high):
        assert (hits / n - p) ** 2 == pytest.approx(1.959964**2 * p * (1 - p) / n, abs=1e-12)


def test_script_on_moved_runs(tiny_run, tmp_path):
    a, b = shutil.copytree(tiny_run[0], tmp_path / "a"), tmp_path / "b"
    printed = json.loads(script("evaluate", a, "--samples 20 --json").stdout)
    assert printed == json.loads((a / "evaluate.json").read_text())
    assert printed["samples"] == len((a / "samples.txt").read_text().splitlines()) == 20
    assert printed["kl"] > 0.3 and printed["entropy_bits"] > 0 and printed["accuracy"] == 0

    script("train", TINY, "--steps 6 --seed 1 --out", b)
    table = script("evaluate", a, b, a / "../a", "--samples 20").stdout
    assert str(b) in table and table.count("cut 15") == 2 and "over 2 seeds" in table
    assert "missing is not a run folder" in refusal("evaluate", a, tmp_path / "missing")
