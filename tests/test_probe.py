"""The probe against equations 4.2 and 4.3, planted features and noise; and probe.py itself."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import DEVICE, TINY, random_model, refusal, script

import grammar
import linear_probe
import parse
import probe
import runs
import trees
from evaluate import Setup
from linear_probe import MASKS, Probe, Settings
from model import ATTENTION, GPT, ModelConfig

G = grammar.from_text("""
    S -> A B A | B B | B A
    A -> C D | D D C
    B -> D C | C C C
    C -> a x | b y x
    D -> a y | c x x
""")
QUICK = Settings(steps=100, heads=2, dim=8, samples=100)


@pytest.mark.parametrize("mask_first", [False, True])
@pytest.mark.parametrize("delta", MASKS.values())
def test_the_probe_is_the_equation(delta, mask_first):
    torch.manual_seed(0)
    p = Probe(5, 3, 9, delta, Settings(heads=2, dim=3, mask_first=mask_first))
    for weights in p.parameters():
        torch.nn.init.normal_(weights)
    states, lengths = torch.randn(2, 7, 5), torch.tensor([7, 4])
    found = p(states, torch.arange(7) < lengths[:, None])
    for E, n, answer in zip(states, lengths, found, strict=True):
        for i in range(n):
            G_i, near = 0, [k for k in range(n) if abs(i - k) <= delta]
            for r, P in enumerate(p.positions):
                total = sum((P[i] @ P[k]).exp() for k in (near if mask_first else range(n)))
                for k in near:
                    G_i = G_i + (P[i] @ P[k]).exp() / total * p.f(E[k]).view(2, 3)[r]
            torch.testing.assert_close(answer[i], G_i)


def planted(ids):
    """Two layers: one with each token's labels, and one with those of the token before."""
    states = torch.zeros(*ids.shape, len(G.symbols) + 4)
    strings = [row[1 : row.index(G.eos)] for row in ids.tolist()]
    for row, tree in zip(states, parse.best_parse(G, strings), strict=True):
        d = trees.to_derivation(tree)
        row[1 + np.arange(len(d.tokens)), d.ancestors] = 1
        row[1 : len(d.tokens) + 1, -4:] = torch.tensor(d.boundaries.T)
    return [states, states.roll(1, 1)]


def test_planted_features_are_found_where_the_mask_reaches():
    here, moved = linear_probe.measure(planted, G, settings=QUICK, setup=Setup(40))
    for mask in MASKS:
        assert min(r.value for rates in here[mask].values() for r in rates.values()) > 0.97
    assert (
        moved["diagonal"]["ancestors"][3].value < 0.9 < moved["tridiagonal"]["ancestors"][3].value
    )


def test_nothing_is_found_in_noise():
    torch.manual_seed(0)
    # Every string has the same shape, so that a position says nothing about its ancestor.
    g = grammar.from_text("S -> A A | A B | B A | B B\nA -> a a\nB -> b b")
    (found,) = linear_probe.measure(lambda ids: torch.randn(*ids.shape, 8), g, settings=QUICK)
    guess = linear_probe.majority(g, QUICK)
    assert 0.5 <= guess["ancestors"][2].value < 0.6 and guess["boundaries"][2].value == 0.5
    for mask in MASKS:
        for metric in ("ancestors", "ancestors_at_ends"):
            assert found[mask][metric][2].value == pytest.approx(0.5, abs=0.1)
            assert found[mask][metric][2].positions == {"ancestors": 400}.get(metric, 200)


def test_precision_and_recall_by_hand():
    batch = linear_probe._label(G, G.sample_derivations(9, np.random.default_rng(0)), Setup())
    said = torch.rand(batch.boundaries.shape, generator=torch.manual_seed(0)) < 0.5
    scores = linear_probe._scores([linear_probe._count(batch, batch.ancestors, said, said)])
    guess, truth = said[batch.real][:, 1], batch.boundaries[batch.real][:, 1]
    assert scores["boundary_precision"][3].value == pytest.approx(truth[guess].double().mean())
    assert scores["boundary_recall"][3].value == pytest.approx(guess[truth].double().mean())
    assert scores["boundaries"][3].value == pytest.approx((guess == truth).double().mean())


@pytest.mark.parametrize(
    "name, percentages",  # for NT6 to NT2, from another implementation, on 1,500 strings
    [
        ("cfg3b", [100, 100, 99.6, 99.7, 100]),
        ("cfg3i", [97.2, 98.5, 100, 100, 100]),
        ("cfg3f", [100, 99.2, 99.2, 98.4, 97.5]),
    ],
)
def test_the_ceiling(name, percentages):
    found = linear_probe.ceiling(grammar.load(name), Settings(samples=1500))
    for level, expected in zip(range(6, 1, -1), percentages, strict=True):
        noise = 4 * math.sqrt(expected * (100 - expected) / found[level].positions)
        assert 100 * found[level].value == pytest.approx(expected, abs=0.06 + noise)


def test_an_interrupted_fit_resumes_to_the_same_scores(tmp_path, monkeypatch):
    model, calls = random_model(vocab_size=G.vocab_size, context=40), []
    settings, setup = replace(QUICK, steps=20), Setup(40)
    monkeypatch.setattr(linear_probe, "_SAVE_SECONDS", 0)

    def hidden(ids):
        calls.append(ids)
        if len(calls) == 12:
            raise KeyboardInterrupt
        return model.cpu().hidden_states(ids)[-1]

    with pytest.raises(KeyboardInterrupt):
        linear_probe.measure(hidden, G, ["full"], settings, setup, tmp_path / "p.pt")
    resumed = linear_probe.measure(hidden, G, ["full"], settings, setup, tmp_path / "p.pt")
    assert len(calls) == 12 + 1 + 10 + 5  # then whitening, the other ten steps, and scoring
    assert resumed == linear_probe.measure(hidden, G, ["full"], settings, setup)


@pytest.mark.parametrize("pos", ATTENTION)
def test_the_untrained_control_sees_more_than_the_current_token(pos):
    model = GPT(ModelConfig(G.vocab_size, pos, 1, 2, 16, 12, block="modern")).to(DEVICE)
    control = probe.untrained(model)
    states = control.hidden_states(torch.tensor([[0, 1], [2, 1]], device=DEVICE))[-1]
    assert not torch.allclose(states[0, 1], states[1, 1], atol=1e-3)
    # Some strings overrun this context.
    settings, setup = replace(QUICK, steps=2, samples=5), Setup(12, device=DEVICE)
    assert len(linear_probe.measure(control.hidden_states, G, ["diagonal"], settings, setup)) == 2


def test_the_script_on_a_masked_lm_with_snapshots(tmp_path):
    flags = "--objective masked --steps 6 --snapshots 2 4 99 --out"
    assert "loss on masked tokens" in script("train", TINY, flags, tmp_path).stdout
    assert runs.snapshots(tmp_path) == [2, 4] and runs.read_log(tmp_path)[0]["kl"] is None
    text = script("probe", tmp_path, "--steps 3 --samples 20 --layer 0").stdout
    for words in ("untrained, diagonal", "majority guess", "ceiling", "boundary recall", "step 4"):
        assert words in text
    saved = json.loads((tmp_path / "probe.json").read_text())
    for key in ("ancestors_at_ends", "untrained_ancestors_at_ends"):
        assert {m: [*v] for m, v in saved[key].items()} == dict.fromkeys(MASKS, ["2", "3", "4"])
    low, high = saved["intervals"]["ancestors_at_ends"]["full"]["3"]
    assert 0 <= low <= saved["ancestors_at_ends"]["full"]["3"] <= high <= 1
    assert ([*saved["layers"]], [*saved["snapshots"]]) == (["0", "1"], ["2", "4", "6"])
    assert len([*tmp_path.glob("probe_*.png")]) == 5 and not [*tmp_path.glob(".*")]
    for name in ("evaluate", "attention_stats"):
        assert "needs a causal model" in refusal(name, tmp_path)
    runs.create(tmp_path, runs.read_config(tmp_path), G)
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "grammar.json"}


def test_what_the_script_refuses(tiny_run, tmp_path):
    assert "--layer is at most 1" in refusal("probe", tiny_run[0], "--layer 2")
    folder = shutil.copytree(tiny_run[0], tmp_path / "run")
    flat = grammar.from_text("S -> A c | b\nA -> a")
    runs.write_json(folder / "grammar.json", vars(replace(flat)))
    assert "is not layered" in refusal("probe", folder)


def test_unbalanced_trees_are_probed_and_ambiguous_ones_get_a_warning(capsys):
    g, settings = grammar.load("cfg9a"), replace(QUICK, steps=30, samples=20)
    tokens = torch.eye(g.vocab_size)
    (found,) = linear_probe.measure(lambda ids: tokens[ids], g, ["diagonal"], settings)
    guess = linear_probe.majority(g, settings)["ancestors_at_ends"][6]
    assert found["diagonal"]["ancestors_at_ends"][6].value > guess.value
    probe._warn_if_ambiguous(g)
    assert "warning" not in capsys.readouterr().err
    probe._warn_if_ambiguous(grammar.load("cfg8c"))
    assert "% of 100 strings of cfg8c have more than one parse" in capsys.readouterr().err
