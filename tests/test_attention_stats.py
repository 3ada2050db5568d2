"""Results 6 to 9 against the paper's formulas, written as loops."""

import itertools
import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from conftest import DEVICE, random_model, script

import attention_stats
import grammar
from evaluate import Setup
from model import ATTENTION

G = grammar.from_text("""
    S -> A B | B A A
    A -> C D | D
    B -> D C | C C C
    C -> E F | F E
    D -> F F | E
    E -> a | b a
    F -> c b | b
""")


def test_each_statistic_is_the_papers_formula(monkeypatch):
    monkeypatch.setattr(attention_stats, "_GROUPS", 3)  # so that one group has two strings
    model, setup = random_model(context=48, heads=2), Setup(48, device=DEVICE)
    stats = attention_stats.measure(model.attention_weights, G, 4, 0, setup)
    pool = [
        (d, a.cpu().numpy())
        for d, a in attention_stats._patterns(model.attention_weights, G, 4, 0, setup)
    ]
    pairs = [(d, A, j, i) for d, A in pool for j in range(len(d.tokens)) for i in range(j + 1)]
    sets = {name: defaultdict(list) for name in vars(stats)}
    for _, A, j, i in pairs:
        sets["by_distance"][j - i,].append(A[:, :, j, i])
        sets["beyond"][j - i,].append(A[:, :, j, : i + 1].sum(2))

    def end(d, level, i):
        return 0 <= i < len(d.tokens) and d.boundaries[level - 1, i]

    def deepest(d, i):
        return next((level for level in (2, 3, 4) if end(d, level, i)), None)

    for d, A, j, i in pairs:
        B = A[:, :, j, i] - np.mean(sets["by_distance"][j - i,], 0)
        for delta in range(-2, 3):
            if level := deepest(d, i + delta):
                sets["to_ends"][level - 2, delta + 2].append(B)
        for level, d1, d2 in itertools.product((2, 3, 4), (-1, 0, 1), (-1, 0, 1)):
            if end(d, level, i + d1) and end(d, level, j + d2):
                sets["ends_to_ends"][level - 2, d1 + 1, d2 + 1].append(B)
        if (level := deepest(d, i)) and (other := deepest(d, j)):
            r = d.indices[level - 1, j] - d.indices[level - 1, i]
            sets["adjacent_ends"][other - 2, level - 2, r].append(B)
    for name, found in vars(stats).items():
        for index in np.ndindex(found.shape[2:]):
            values = sets[name].get(index, [np.full((2, 2), np.nan)])
            np.testing.assert_allclose(found[(..., *index)], np.mean(values, 0), atol=1e-6)


def test_attention_by_distance_alone_has_no_boundary_effect():
    def by_distance(ids):
        i = torch.arange(ids.size(1))
        return [(0.3 * 0.7 ** (i[:, None] - i)).tril()[None, None]]

    stats = attention_stats.measure(by_distance, G, 20)
    assert stats.by_distance[0, 0, 3] == pytest.approx(0.3 * 0.7**3)
    for values in (stats.to_ends, stats.ends_to_ends, stats.adjacent_ends):
        assert np.nanmax(abs(values)) < 1e-7


def test_a_planted_peak_is_certain_and_one_from_noise_is_not():
    g = grammar.from_text("S -> A A | A A A\nA -> B B C | B C\nB -> a | b\nC -> c")

    def to_ends(ids):  # c is the last token of every A
        return [(ids == 2).float().expand(ids.size(1), -1).tril()[None, None]]

    def noise(ids):
        return [torch.rand(1, 1, ids.size(1), ids.size(1)).tril()]

    torch.manual_seed(0)
    groups = [attention_stats._grouped_sums(a, g, 100, 0, Setup(16)) for a in (to_ends, noise)]
    planted, chance = (attention_stats._bootstrap(x, 0)["to_ends_peaks"] for x in groups)
    assert planted[0] == planted[1] >= 0.5 and chance[0] == 0 < chance[1]


@pytest.mark.parametrize("pos", ATTENTION)
def test_every_kind_with_strings_that_overrun_the_context(pos):
    model = random_model(pos=pos, context=10)
    stats = attention_stats.measure(model.attention_weights, G, 5, 0, Setup(10, device=DEVICE))
    assert stats.beyond.shape == (2, 4, 9) and np.isfinite(stats.to_ends).all()
    assert ((stats.beyond[..., 0] > 0.2) & (stats.beyond[..., 0] < 1 + 1e-6)).all()


def test_the_script(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run[0], tmp_path / "run")
    printed = json.loads(script("attention_stats", folder, "--samples 9 --json").stdout)
    assert printed == json.loads((folder / "attention_stats.json").read_text())
    assert [*printed["to_ends"]] == ["2", "3", "4"]
    assert [*printed["to_ends"]["3"]] == ["-2", "-1", "0", "1", "2"]
    by_head = np.array(printed["by_head"]["to_ends"])
    assert printed["to_ends"]["3"]["0"] == pytest.approx(by_head[:, :, 1, 2].mean(), abs=1e-7)
    assert len([*folder.glob("attention_*.png")]) == 11
