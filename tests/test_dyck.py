import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import refusal, script

import bracket_models
import bracket_results
import brackets
import claims_brackets
import dyck
from claims import Claim

RNG = np.random.default_rng(0)
SHORT, CORPUS = (brackets.label(brackets.sample(400, n, RNG)) for n in (16, 32))


@pytest.mark.parametrize("kind", [bracket_models.LSTM, bracket_models.Transformer])
def test_a_bracket_cannot_reach_its_own_guess(kind):
    torch.manual_seed(0)
    model, ids = kind(32), torch.from_numpy(CORPUS.ids[:4]).long()
    for p in model.parameters():
        torch.nn.init.normal_(p, std=0.3)
    before = bracket_models.guesses(model, ids)
    for i in (1, 7, 30):
        changed = torch.cat([ids[:, :i], ids[:, i:] ^ 1], 1)  # the other type, from i on
        after = bracket_models.guesses(model, changed)
        assert torch.equal(after[:, : i + 1], before[:, : i + 1])
        assert (after[:, i + 1] != before[:, i + 1]).all()


def test_brackets_outside_the_sample_give_no_gradient_in_either_phase():
    logits, seen = [], []

    class Spy(bracket_models.LSTM):
        def forward(self, ids):
            logits.append(out := super().forward(ids))
            out.retain_grad()
            return out

    def counts(part):
        seen.append(part)
        return part.distance == 4

    bracket_models.fit(Spy(4), SHORT, CORPUS, counts, 8, np.random.default_rng(0))
    shapes = [part.ids.shape for part in seen]
    assert shapes[0] == (16, 16) and shapes[-1] == (32, 32) and shapes == sorted(shapes)
    for part, out in zip(seen, logits, strict=True):
        assert ((out.grad != 0).numpy() == (part.distance[:, 1:] == 4)).all()


def test_an_lstm_learns_and_its_state_is_decoded():
    torch.manual_seed(0)
    model, rng = bracket_models.LSTM(16), np.random.default_rng(0)
    train, test = CORPUS.take(slice(300)), CORPUS.take(slice(300, None))
    assert bracket_models.mistakes(model, test).mean() > 0.15  # of all characters
    bracket_models.fit(model, SHORT, train, lambda part: part.distance > 0, 400, rng)
    assert bracket_models.mistakes(model, test).mean() < 0.04
    ids = torch.from_numpy(test.ids).long()
    assert torch.allclose(model.output(model.states(ids)[..., :16])[..., 0], model(ids), atol=1e-4)
    depth = bracket_models.decode_depth(model, train.ids, test.ids)
    assert depth["error"] < 0.8 * depth["error_of_constant"]
    past = bracket_models.decode_past(
        model, bracket_models.Decoder(32), train.ids, test.ids, 80, rng
    )
    assert past["relevant"][0] < 0.02 and past["relevant"][3] < past["irrelevant"][3]
    assert past["irrelevant"][-1] > 0.35


def test_memory_demand_and_its_growth():
    errors = {
        2: {2: 0.0, 4: 0.2, 6: 0.01},
        4: {2: 0.0, 4: 0.05, 6: 0.3},
        8: {2: 0.0, 4: 0.0, 6: 0.0},
    }
    assert bracket_results.demand(errors) == {2: 2, 4: 4, 6: 8}
    fits = bracket_results.growth({2: 2, 4: 4, 6: 8})
    assert fits == pytest.approx({"exponential": 1, "power_law": 0.978}, abs=0.001)
    assert bracket_results.growth({2: 4, 4: 16, 6: 36})["power_law"] == pytest.approx(1)


def test_growth_is_not_fitted_where_the_smallest_size_is_enough():
    def trial(units):  # it is right up to depth 5 + units: a straight line, after a floor
        counts = {"wrong": [0] * (6 + units) + [999] * (20 - units), "brackets": [0] + [999] * 25}
        about = {"hidden": units, "seed": 0, "steps": 1, "sentences": 1, "test_sentences": 1}
        return about | {"error": 0.1, "by_depth": counts, "by_distance": counts}

    fits = bracket_results.sizes([trial(units) for units in range(1, 16)])["growth_with_depth"]
    assert fits == bracket_results.growth({5 + units: units for units in range(2, 16)})
    assert fits["power_law"] > fits["exponential"]


def test_the_default_plan_is_the_papers():
    trials = dyck.plan("generalisation", dyck.DyckConfig())
    assert len({(t.split, t.measure) for t in trials if t.split != "none"}) == 6
    assert len({t.seed for t in trials}) == 10
    assert {t.hidden for t in dyck.plan("sizes", dyck.DyckConfig())} == set(range(2, 51, 2))
    (trial,) = dyck.plan("one", dyck.DyckConfig(hidden=(50,)))
    assert (trial.sentences, trial.test_sentences) == (1_000_000, 500_000)


def test_every_experiment_reaches_the_report_even_if_nothing_is_learned(tmp_path):
    flags = "--sentences 40 --steps 2 --hidden 2 --out"
    script("dyck", flags, tmp_path)
    assert "too few sizes" in script("dyck", "--experiment all --seeds 1", flags, tmp_path).stdout
    parts = claims_brackets.study({"lstm": [tmp_path]}, tmp_path)
    verdicts = [part.held for part in parts if isinstance(part, Claim)]
    assert len(verdicts) == 11 and not any(verdicts[:8])
    assert all(
        part.exists()
        for part in parts
        if isinstance(part, Path) and part.stem not in ("dyck_memory",)
    )


def test_one_model_and_a_sweep_that_continues(tmp_path):
    flags = "--sentences 300 --steps 150 --out"
    assert "50 units get" in script("dyck", "--hidden 50 --seed 0", flags, tmp_path).stdout
    saved = json.loads((tmp_path / "dyck.json").read_text())
    assert saved["parameters"] == 11_400 + 4 * 5 + 51 and saved["test_sentences"] == 150
    assert (
        0 < saved["error_interval"][0] < saved["error"] < 0.2 and (tmp_path / "dyck.png").exists()
    )
    done = script("dyck", "--experiment sizes --hidden 4 50 --seeds 1 --json", flags, tmp_path)
    assert "resuming, with 1 of 2 trials done" in done.stderr
    assert json.loads(done.stdout)["error"]["50"]["median"] == saved["error"]
    assert "add --experiment sizes" in refusal("dyck", "--hidden 4 6")
