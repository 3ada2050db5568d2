import random
import re
from collections import Counter

import numpy as np
import pytest

from cfglab import brackets
from cfglab.brackets import encode
from cfglab.grammar import InputError


def text_of(ids):
    return "".join(brackets.CHARACTERS[i] for i in ids)


@pytest.mark.parametrize("length, keep_types", [(6, True), (12, False)])
def test_the_sampler_matches_rejection(length, keep_types):
    plain = brackets.sample_by_rejection(8000, length, random.Random(0))  # quicker than numpy's
    fast = brackets.sample(8000, length, np.random.default_rng(0))
    table = {} if keep_types else str.maketrans("{}", "[]")
    a, b = (Counter(text_of(x).translate(table) for x in xs) for xs in (plain, fast))
    kinds = len(a | b)
    assert kinds == (5 * 2**3 if keep_types else 132)  # Catalan's numbers
    chi_square = sum((a[x] - b[x]) ** 2 / (a[x] + b[x]) for x in a | b)
    assert chi_square < kinds + 3.5 * (2 * kinds) ** 0.5


def test_the_five_shapes_of_six_characters_have_their_closed_form():
    r = np.linspace(0.4, 0.8, 801)
    b, c = np.meshgrid(r, r)  # s(l) is 1 wherever a pair can open
    shapes = {
        "[[[]]]": b**2 * (1 - b) * (1 - c) ** 3,
        "[[][]]": b * (1 - b) ** 2 * c * (1 - c) ** 2,
        "[[]][]": b * (1 - b) ** 2 * c * (1 - c) ** 2,
        "[][[]]": b * (1 - b) ** 2 * c * (1 - c) ** 2,
        "[][][]": (1 - b) ** 3 * c**2 * (1 - c),
    }
    total = sum(p.mean() for p in shapes.values())
    ids = brackets.sample(50_000, 6, np.random.default_rng(0))
    found = Counter(text_of(x) for x in ids - ids % 2)
    for shape, p in shapes.items():
        assert found[shape] / len(ids) == pytest.approx(p.mean() / total, abs=0.006)


def test_the_damping_falls_over_the_last_third():
    assert [brackets._damping(i, 90) for i in (0, 60, 75, 90)] == [1, 1, 0.5, 0]


def test_one_search_draws_what_a_search_of_each_row_would():
    rng = np.random.default_rng(0)
    weights = rng.random((7, 5)) * (rng.random((7, 5)) < 0.7)
    weights[3] = 0
    rows = rng.choice([0, 1, 2, 4, 5, 6], 500)
    found = brackets._draw_columns(weights, rows, np.random.default_rng(1))
    for row, u, column in zip(rows, np.random.default_rng(1).random(500), found, strict=True):
        assert column == np.searchsorted(weights[row].cumsum() / weights[row].sum(), u)


@pytest.mark.parametrize("label", [brackets.label, brackets.label_one_by_one])
def test_labels_of_one_sentence(label):
    corpus = label(encode("{[{}][]}[]"))
    assert corpus.distance.tolist() == [[0, 0, 0, 2, 4, 0, 2, 8, 0, 2]]
    assert corpus.depth.tolist() == [[0, 0, 0, 1, 2, 0, 1, 3, 0, 1]]
    assert label(corpus.ids, "sentence").depth.tolist() == [[0, 0, 0, 3, 3, 0, 2, 3, 0, 1]]


def test_a_clauses_depth_is_the_rounds_that_it_takes_to_delete_its_innermost_pairs():
    corpus = brackets.label(brackets.sample(40, 40, np.random.default_rng(0)))
    for row, end in np.argwhere(corpus.distance):
        start = end + 1 - corpus.distance[row, end]
        clause, rounds = text_of(corpus.ids[row, start : end + 1]), 0
        while clause:
            clause, rounds = re.sub(r"\[\]|\{\}", "", clause), rounds + 1
        assert corpus.depth[row, end] == rounds


@pytest.mark.parametrize("depth_from", ["clause", "sentence"])
def test_the_fast_labels_match_the_plain_ones(depth_from):
    ids = brackets.sample(2100, 30, np.random.default_rng(0))  # more than one batch
    plain = brackets.label_one_by_one(ids, depth_from)
    np.testing.assert_array_equal(brackets.label(ids, depth_from), plain)


def test_labels_past_255_do_not_wrap_round():
    corpus = brackets.label(encode("[" * 300 + "]" * 300))
    assert (corpus.distance[0, -1], corpus.depth[0, -1]) == (600, 300)


def test_the_relevant_characters_are_those_on_the_stack():
    ids = brackets.sample(50, 30, np.random.default_rng(0))
    for sentence, relevant in zip(ids, brackets.relevant(ids, 5), strict=True):
        stack = []
        for i, character in enumerate(text_of(sentence)):
            if character in "[{":
                stack.append(i)
            else:
                stack.pop()
            assert relevant[i].tolist() == [i - k in stack for k in range(5)]


@pytest.mark.parametrize(
    "function",
    [brackets.label, brackets.label_one_by_one, brackets.depths, lambda x: brackets.relevant(x, 2)],
)
@pytest.mark.parametrize(
    "ids, cause",
    [
        ("[]", "not text"),
        ([["[", "]"]], "not text"),
        (np.array([[0.0, 2.0]]), "not float64"),
        (np.array([[False, True]]), "not bool"),
        ([[0, 2], [0, 0, 2, 2]], "differ in length"),
        ([[0, 4]], "0 to 3"),
        ([[-2, 0]], "0 to 3"),
        (encode("]["), "] at index 0"),
        (encode("[]]["), "] at index 2"),
        (encode("[{]}"), "] at index 2"),
    ],
)
def test_what_is_not_brackets_is_refused(function, ids, cause):
    with pytest.raises(InputError, match=cause):
        function(ids)


def test_exactly_the_starts_of_balanced_sentences_are_labelled():
    accepted = 0
    for ids in np.ndindex(4, 4, 4, 4):
        try:
            brackets.label([ids])
        except InputError:
            continue
        accepted += 1
        text = text_of(ids)
        for _ in range(2):
            text = text.replace("[]", "").replace("{}", "")
        assert set(text) <= set("[{")
    assert accepted == 2 * 2**2 + 3 * 2**3 + 2**4  # with two, one and no closing brackets


def test_a_refusal_names_the_row():
    ids = encode("[]").repeat(2100, axis=0)
    ids[2050] = encode("[}")
    with pytest.raises(InputError, match="row 2050 is not balanced"):
        brackets.label(ids)


def test_other_wrong_arguments_are_refused():
    rng = np.random.default_rng(0)
    corpus = brackets.label(encode("[]"))
    calls = {
        "even integer": lambda: brackets.sample(3, 7, rng),
        "from 2 on": lambda: brackets.sample_by_rejection(3, 0, rng),
        "count": lambda: brackets.sample(2.5, 8, rng),
        "no split 'regulr'": lambda: brackets.in_sample(corpus, "regulr", "depth", rng),
        "no measure 'length'": lambda: brackets.in_sample(corpus, "regular", "length", rng),
        "clause or sentence": lambda: brackets.label(corpus.ids, "word"),
        "not a bracket": lambda: encode("[x]"),
        "shape": lambda: brackets.label([0, 2]),
    }
    for cause, call in calls.items():
        with pytest.raises(InputError, match=cause):
            call()


def test_the_papers_worked_examples():
    assert brackets.depths(encode("{[{}[[]")).tolist() == [[1, 2, 3, 2, 3, 4, 3]]
    assert brackets.relevant(encode("{[{}]["), 6)[0, -1].tolist() == [1, 0, 0, 0, 0, 1]


def test_the_splits():
    corpus = brackets.label(brackets.sample(3000, 100, np.random.default_rng(0)))

    def chosen(split, measure, seed=0):
        return set(
            np.flatnonzero(brackets.in_sample(corpus, split, measure, np.random.default_rng(seed)))
        )

    closing = corpus.distance > 0  # another implementation has 76% and 81% under the thresholds
    assert (corpus.distance[closing] < 11).mean() == pytest.approx(0.76, abs=0.01)
    from_sentence = brackets.label(corpus.ids, "sentence").depth
    assert (from_sentence[closing] < 13).mean() == pytest.approx(0.81, abs=0.02)
    assert (corpus.depth[closing] < 13).mean() == pytest.approx(0.97, abs=0.01)
    assert chosen("regular", "distance") == set(range(2, 101, 4))
    assert chosen("regular", "depth") == set(range(1, 101, 2))
    assert (max(chosen("extrapolation", "distance")), max(chosen("extrapolation", "depth"))) == (
        10,
        12,
    )
    assert len(half := chosen("random", "distance")) == 25 and half < set(range(2, 101, 2))
    assert half != chosen("random", "distance", seed=1)
