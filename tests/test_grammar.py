from collections import Counter

import numpy as np
import pytest
from conftest import language, random_grammar, refusal, script
from hypothesis import given
from hypothesis import strategies as st

import grammar
import parse
from config import InputError


# Appendix A.1's percentiles (25, 50, 75, 95) and Figure 4's entropies.
@pytest.mark.parametrize(
    "name, percentiles, entropy",
    [
        ("cfg3b", [251, 278, 308, 342], 169),
        ("cfg3i", [276, 307, 340, 386], 185),
        ("cfg3h", [202, 238, 270, 300], 204),
        ("cfg3g", [212, 258, 294, 341], 268),
        ("cfg3f", [191, 247, 302, 364], 268),
    ],
)
def test_the_papers_lengths_and_entropies(name, percentiles, entropy):
    g = grammar.load(name)
    xs = g.sample(20_000, np.random.default_rng(0))
    lengths = [len(x) for x in xs]
    assert np.percentile(lengths, [25, 50, 75, 95]) == pytest.approx(percentiles, rel=0.02)
    assert np.mean(lengths) == pytest.approx(g.mean_length, rel=0.01)
    assert -parse.log_prob(g, xs[:5000]).mean() / np.log(2) == pytest.approx(entropy, rel=0.02)
    assert g.derivation_entropy == pytest.approx(entropy, rel=0.02)
    assert (g.terminals, len(g.levels), g.cut) == (("1", "2", "3"), 7, 50)


def test_demo_is_the_part_of_cfg3b_under_16():
    demo, full = grammar.load("demo"), grammar.load("cfg3b")
    assert set(demo.to_text().splitlines()) < set(full.to_text().splitlines())
    assert (demo.nonterminals[0], len(demo.levels), demo.cut) == ("16", 5, 15)


@pytest.mark.parametrize("seed", range(5))
def test_samples_have_the_brute_force_frequencies(seed):
    g, n = random_grammar(seed), 20_000
    truth = language(g)
    counts = Counter(tuple(x) for x in g.sample(n, np.random.default_rng(0)))
    assert counts.keys() <= truth.keys()
    for x, p in truth.items():
        assert abs(counts[x] - n * p) < 5 * (n * p) ** 0.5 + 3


def test_labels_spell_out_a_derivation():
    g = grammar.load("cfg3f")
    rules = {(lhs, rhs) for lhs, rhs, _ in g.rules}
    plain = g.sample(5, np.random.default_rng(0))
    for d, x in zip(g.sample_derivations(5, np.random.default_rng(0)), plain, strict=True):
        assert d.tokens.tolist() == x.tolist() == d.ancestors[-1].tolist()
        for level in range(7):
            p = d.indices[level].tolist()
            ends = [i == len(x) - 1 or p[i] != p[i + 1] for i in range(len(x))]
            assert d.boundaries[level].tolist() == ends
            assert p == [sum(ends[:i]) for i in range(len(x))]
        for level in range(6):
            for index in set(d.indices[level]):
                under = d.indices[level] == index
                (lhs,) = set(d.ancestors[level, under])
                assert (
                    lhs,
                    tuple(d.ancestors[level + 1, under & d.boundaries[level + 1]]),
                ) in rules


def test_a_recursive_grammar_samples_but_has_no_levels():
    g = grammar.from_text("S -> 'a' S [0.9] | 'a' [0.1]")
    assert g.mean_length == pytest.approx(10)
    assert np.mean([len(x) for x in g.sample(5000, np.random.default_rng(0))]) == pytest.approx(
        10, rel=0.05
    )
    with pytest.raises(InputError, match="not layered"):
        g.sample_derivations(1, np.random.default_rng(0))


@pytest.mark.parametrize("text", ["S -> S S [0.6] | 'a' [0.4]", "S -> S 'a'"])
def test_endless_sampling_is_refused(text):
    with pytest.raises(InputError, match="mean length is inf"):
        grammar.from_text(text).sample(1, np.random.default_rng(0))


def test_notation():
    text = "# c\r\nA->'#'|\"'s\" '|' # c\r\n\r\n%start S\r\nS -> A 'A' [3] | [.5] | ε [5e-1]\r\n"
    g = grammar.from_text(text)
    expected = {"": 0.25, "# A": 0.375, "'s | A": 0.375}
    assert {g.decode(x): p for x, p in language(g).items()} == expected
    assert grammar.from_text(g.to_text()) == g
    assert grammar.from_text("S -> a b# c").terminals == ("a", "b")


def test_text_and_ids():
    g = grammar.from_text("S -> 'x10' 'x2' ' '")
    assert g.terminals == (" ", "x2", "x10")
    assert g.decode([2, 1, 0, g.bos]) == "x10 x2 ␣ <bos>"
    assert g.encode("x10 x2 ␣ y").tolist() == [2, 1, 0, -1]
    assert grammar.load("demo").encode("312 1").tolist() == [2, 0, 1, 0]


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "g: there are no rules"),
        ("\nS -> NP 'runs'", "g:2: NP is used but has no rule"),
        ("S -> a [1]\nS -> b", "g:2: give a weight to all"),
        ("S -> a [-1]", "g:1: a weight is a number"),
        ("S -> a [nan]", "g:1: a weight is a number"),
        ("S -> a [0]", "S has no rule with a weight above 0"),
        ("S -> 'a", "g:1: did not expect '"),
        ("S a b", "g:1: expected a rule"),
        ("%start T\nS -> a", "start symbol T has no rule"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(InputError, match=message):
        grammar.from_text(text, "g")


WORDS = ["S", "A", "a", "'a'", "''", "'", "->", "|", "[1]", "[0]", "[", "#", "ε", "%start"]


@given(st.lists(st.sampled_from([*WORDS, "\n", "\nA ->"])))
def test_any_text_gives_a_grammar_or_a_clean_error(words):
    try:
        g = grammar.from_text(" ".join(["S ->", *words]))
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert grammar.from_text(g.to_text()).symbols == g.symbols


def test_script(tmp_path):
    shown = script("grammar", "--data cfg3b").stdout
    assert "7 levels" in shown and grammar.from_text(shown).rules == grammar.load("cfg3b").rules

    g, lines = (
        grammar.load("demo"),
        script("grammar", "--data demo --samples 3").stdout.splitlines(),
    )
    assert parse.accepts(g, [g.encode(line) for line in lines]).tolist() == [True] * 3

    script("grammar", "--data demo --samples 3 --labels", tmp_path / "labels.npz")
    saved = np.load(tmp_path / "labels.npz")
    assert saved["ancestors"].shape == saved["boundaries"].shape == (3, 5, saved["lengths"].max())
    for line, tokens, n in zip(lines, saved["tokens"], saved["lengths"], strict=True):
        assert " ".join(saved["symbols"][tokens[:n]]) == line and (tokens[n:] == -1).all()

    assert "cfg3x is neither a file nor a built-in" in refusal("grammar", "--data cfg3x")
    assert "--samples" in refusal("grammar", "--samples -1")
