"""Recursive grammars, against closed forms, brute force, the chart parser and NLTK."""

import itertools
import json
import math
import sys
import tracemalloc

import nltk
import numpy as np
import pytest
from conftest import language, random_grammar, script
from hypothesis import given
from hypothesis import strategies as st

from cfglab import earley, evaluate, grammar, parse, plots, runs, train, trees
from cfglab.grammar import InputError

RNG = np.random.default_rng


def batch_of(xs, numbers=parse.PLAIN):
    tokens = np.concatenate([[*x, -1] for x in xs]).astype(int)
    return parse.Batch(tokens, np.cumsum([0] + [len(x) + 1 for x in xs]), numbers)


def recursive_grammar(seed, shortest=0):
    """Any symbol may stand anywhere, so it has recursion of every sort, and cycles."""
    rng, lines = RNG(seed), []
    for lhs in "SAB":
        sides = [rng.choice(["'a'", "'b'", *"SAB"], rng.integers(shortest, 4)) for _ in range(3)]
        options = [" ".join(side) for side in sides] + ["'a'", "'b' 'a'"]
        lines.append(f"{lhs} -> " + " | ".join(f"{o} [{rng.uniform(0.1, 1)}]" for o in options))
    return grammar.from_text("\n".join(lines))


def tail_grammar(seed):
    """Mostly right recursion, through unary rules and empty symbols, and often ambiguous."""
    rng, lines = RNG(seed), []
    shapes = ["{t} {N}"] * 6 + ["{t} {t} {N}", "{N}", "", "O {N}", "{t} {N} O", "{t} {N} E"]
    shapes += ["{N} {t}", "{t} {N} {N}"]
    for lhs in "SAB":
        sides = [
            shape.format(t=rng.choice(["'a'", "'b'"]), N=rng.choice([*"SAB"]))
            for shape in rng.choice(shapes, 3)
        ]
        options = [*sides, rng.choice(["'a'", "'b'", "'a' 'b'"])]
        lines.append(f"{lhs} -> " + " | ".join(f"{o} [{rng.uniform(0.3, 1)}]" for o in options))
    return grammar.from_text("\n".join([*lines, "O -> 'b' | ''", "E -> ''"]))


def slow_inside(g, x, any_ending=False):
    """P(x), or P(a string begins with x), by applying every rule to every span again and again."""
    n = len(x) + 1
    inside = np.zeros((len(g.symbols), n, n))
    inside[list(x), range(n - 1), range(1, n)] = 1
    inside[: g.start, -1, -1] = any_ending  # every token leads from the last position to itself
    for _ in range(5000):
        new = inside * (np.arange(len(g.symbols)) < g.start)[:, None, None]
        for a, rhs, p in g.rules:
            new[a] += p * np.linalg.multi_dot([np.eye(n), np.eye(n), *inside[list(rhs)]])
        if np.allclose(new, inside, rtol=1e-13, atol=0):
            return new[g.start, 0, -1]
        inside = new


@given(st.integers(0, 10**6), st.lists(st.lists(st.integers(-1, 2), max_size=5), max_size=4))
def test_it_agrees_with_the_chart_parser_and_brute_force(seed, others):
    g = random_grammar(seed)
    strings, xs = language(g), [tuple(x) for x in g.sample(3, RNG(seed)) + others]
    batch = batch_of(xs, parse.LOGS if seed % 2 else parse.PLAIN)
    assert np.exp(earley.log_probs(g, batch)) == pytest.approx([strings.get(x, 0) for x in xs])
    tables = np.concatenate(earley.next_token_tables(g, batch))
    np.testing.assert_allclose(tables, np.concatenate(parse.next_token(g, xs)), rtol=1e-9)


@pytest.mark.parametrize("name", ["cfg3f", "cfg9e", "cfg0b"])
def test_it_agrees_with_the_chart_parser_on_the_papers_grammars(name):
    g = grammar.load(name)
    xs = sorted(g.sample(20, RNG(0)), key=len)[:2]
    tables = np.concatenate(earley.next_token_tables(g, batch_of(xs)))
    np.testing.assert_allclose(tables, np.concatenate(parse.next_token(g, xs)))


@pytest.mark.parametrize("seed", range(15))
def test_recursive_grammars_against_brute_force(seed):
    g, xs = recursive_grammar(seed), [(), (0,), (1,), (1, 0), (0, 1, 0), (1, 0, 0, 1)]
    logs = parse.log_prob(g, xs)
    assert np.exp(logs) == pytest.approx([slow_inside(g, x) for x in xs], rel=1e-8, abs=0)
    assert [n > 0 for n in parse.count_parses(g, xs)] == list(logs > -np.inf)
    for x, logp, table, tree in zip(
        xs, logs, parse.next_token(g, xs), parse.best_parse(g, xs), strict=True
    ):
        if logp > -np.inf:
            assert table.sum(1) == pytest.approx(1)
            assert tuple(node.symbol for node in tree if node.symbol < g.start) == x


@pytest.fixture(params=["dense", "term by term"])
def either_closure(request, monkeypatch):
    """Small grammars, and the same ones treated as if they had thousands of nonterminals."""
    if request.param != "dense":
        monkeypatch.setattr(earley, "_MAX_DENSE", 0)
    earley._compile.cache_clear()
    yield
    earley._compile.cache_clear()


@pytest.mark.parametrize("seed", range(8))
def test_tables_under_recursion_against_brute_force(seed, either_closure):
    g = tail_grammar(seed) if seed % 4 else recursive_grammar(seed)
    x = [*max(g.sample(5, RNG(seed)), key=len)[:6]]
    joint = [slow_inside(g, [*x, t], any_ending=True) for t in range(g.eos)] + [slow_inside(g, x)]
    np.testing.assert_allclose(parse.next_token(g, [x])[0][-1], joint / np.sum(joint), rtol=1e-8)
    assert np.exp(parse.log_prob(g, [x])[0]) == pytest.approx(joint[-1], rel=1e-8, abs=0)


def check_the_shortcut(seed):
    """Asked for every span, the parser takes no shortcut. Returns how many it takes otherwise."""
    g = tail_grammar(seed)
    xs = [x[:12] for x in sorted(g.sample(12, RNG(seed)), key=len)[-3:]]
    batch = batch_of(xs)
    full = earley._read_batch(g, batch, tables=True, spans=True)
    np.testing.assert_allclose(np.concatenate(parse.next_token(g, xs)), full.tables, rtol=1e-10)
    with_every_span = trees.forests(g, full.spans, batch.edges)
    shortcuts = 0
    for whole, shortened in zip(with_every_span, earley.forests(g, batch), strict=True):
        assert shortened.count() == whole.count()
        assert shortened.best() == whole.best()
        shortcuts += len(shortened._tails)
    return shortcuts


def test_the_shortcut_changes_no_table_count_or_tree():
    assert sum(check_the_shortcut(seed) > 0 for seed in range(30)) >= 15


@pytest.mark.parametrize(
    ("rules", "piece", "log2_prob", "parses"),
    [
        ("S -> 'a' S | 'a'", "a", -200, 1),
        ("S -> 'a' T\nT -> S | ''", "a", -200, 1),
        ("S -> W S | W\nW -> 'a' W | 'b'", "aaab", -250, 1),
        ("S -> S W | W\nW -> 'a' W | 'b'", "aaab", -250, 1),
        (
            "S -> 'a' S [1] | 'a' T [1] | '' [2]\nT -> 'a' S [1] | 'a' T [1] | '' [2]",
            "a",
            -201,
            2**200,
        ),
    ],
    ids=range(5),
)
def test_right_recursion_is_linear(rules, piece, log2_prob, parses, monkeypatch):
    """The limits are set to a few steps for each token, which quadratic work would pass."""
    monkeypatch.setattr(earley, "_MAX_WORK", 200 * 5 * earley._ROUND_WORK)
    monkeypatch.setattr(trees, "_MAX_PARTS", 200 * 20)
    g = grammar.from_text(rules)
    x = g.encode(piece * (200 // len(piece)))
    assert parse.log_prob(g, [x])[0] == pytest.approx(log2_prob * math.log(2))
    assert parse.count_parses(g, [x]) == [parses]


def with_peak_megabytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def test_a_large_lexicon_needs_no_table_over_pairs_of_words():
    words = 5000  # such a table would take 25 MB at a byte an entry
    g = grammar.from_text("S -> W S | W\nW -> " + " | ".join(f"w{i}" for i in range(words)))
    (table,), peak = with_peak_megabytes(lambda: parse.next_token(g, [[1, 4999, 7]]))
    np.testing.assert_allclose(table[3], [0.5 / words] * words + [0.5])
    assert peak < 15


def test_thousands_of_nonterminals_need_no_table_over_pairs_of_them():
    """A binary tree of choices, whose 1,024 leaves are each a word, or a word and another S."""
    rules = [f"N{i} -> N{2 * i} | N{2 * i + 1}" for i in range(1, 1024)]
    rules += [f"N{i} -> w{i} | w{i} S" for i in range(1024, 2048)]
    g = grammar.from_text("\n".join(["S -> N1 | S and", *rules]))
    x = g.encode("w1024 w2047 and")
    (logp,), peak = with_peak_megabytes(lambda: parse.log_prob(g, [x]))
    assert math.exp(logp) == pytest.approx(2 * 0.5 * 4096**-2, rel=1e-12, abs=0)
    assert parse.count_parses(g, [x]) == [2]  # either S may take the `and`
    assert peak < 15  # one such table would take 33 MB


def test_a_string_that_would_take_too_long_is_refused_early(monkeypatch):
    monkeypatch.setattr(earley, "_MAX_WORK", 2000 * earley._ROUND_WORK)
    read, positions = earley.Parser.read, []
    monkeypatch.setattr(earley.Parser, "read", lambda *args: positions.append(read(*args)))
    g = grammar.from_text("S -> S S | 'a'")
    with pytest.raises(InputError, match="1,000 tokens .* too much time"):
        parse.accepts(g, [[0] * 1000])
    assert len(positions) < 20
    assert parse.accepts(g, [[0] * 30]).all()


@pytest.mark.parametrize("seed", range(10))
def test_counts_and_best_parses_agree_with_nltk(seed):
    g = recursive_grammar(seed, shortest=2)
    peer = nltk.PCFG.fromstring(g.to_text())
    xs = [x for n in (3, 5) for x in itertools.product((0, 1), repeat=n)][::3]
    found = zip(
        xs, parse.count_parses(g, xs), parse.log_prob(g, xs), parse.best_parse(g, xs), strict=True
    )
    probs = {(str(r.lhs()), tuple(map(str, r.rhs()))): r.prob() for r in peer.productions()}
    for x, count, logp, tree in found:
        every = nltk.ChartParser(peer).parse(g.decode(x).split())
        each = [
            math.prod(probs[str(r.lhs()), tuple(map(str, r.rhs()))] for r in t.productions())
            for t in every
        ]
        assert count == len(each) and math.exp(logp) == pytest.approx(sum(each))
        if tree:
            ours = 1
            for i, (a, depth, _, end) in enumerate(tree):
                rhs = [
                    g.symbols[n.symbol] for n in tree[i:] if n.depth == depth + 1 and n.end <= end
                ]
                ours *= probs[g.symbols[a], tuple(rhs)] if a >= g.start else 1
            assert ours == pytest.approx(max(each))


def test_catalan_numbers():
    g = grammar.from_text("S -> S S [0.4] | 'a' [0.6]")
    assert parse.log_prob(g, [[0] * 200])[0] == pytest.approx(-17.152365395, abs=1e-8)
    assert parse.count_parses(g, [[0] * 41]) == [math.comb(80, 40) // 41]


def test_counts_too_large_for_a_float_are_exact_without_recursion_too():
    g = grammar.from_text("S -> " + "X " * 50 + "\nX -> A | B | C\nA -> a\nB -> a\nC -> a")
    assert parse.count_parses(g, [[0] * 49, [0] * 50, [0] * 51]) == [0, 3**50, 0]


def test_a_unary_cycle():
    g = grammar.from_text("S -> A [0.5] | 'a' [0.5]\nA -> S")
    assert parse.log_prob(g, [[0]]) == pytest.approx(0, abs=1e-12)
    assert parse.count_parses(g, [[0], [0, 0]]) == [math.inf, 0]
    assert parse.best_parse(g, [[0]]) == [[(g.start, 0, 0, 1), (0, 1, 0, 1)]]


@pytest.mark.parametrize("nothing", ["", "''", "ε"])
def test_an_empty_rule(nothing):
    g = grammar.from_text(f"S -> 'a' S 'b' [0.5] | {nothing} [0.5]")
    assert g.terminals == ("a", "b")
    assert np.exp(parse.log_prob(g, [[], [0, 0, 1, 1], [0]])) == pytest.approx([0.5, 0.125, 0])


def test_left_recursion():
    g = grammar.from_text("S -> S 'a' [0.3] | 'b' [0.7]")
    assert parse.next_token(g, [[1]])[0][1] == pytest.approx([0.3, 0, 0.7])


def test_weights_count_as_written_and_tables_assume_an_ending():
    g = grammar.from_text("S -> S S [0.6] | 'a' [0.4]")  # it ends with probability 2/3
    assert np.exp(parse.log_prob(g, [[0], [0, 0]])) == pytest.approx([0.4, 0.6 * 0.4**2])
    assert parse.next_token(g, [[0]])[0][1] == pytest.approx([0.4, 0.6])
    critical = grammar.from_text("S -> S S | 'a'")
    assert parse.next_token(critical, [[0]])[0][1] == pytest.approx([0.5, 0.5], abs=1e-6)


def test_long_strings_do_not_underflow_or_recurse():
    g = grammar.from_text("S -> S W | W\nW -> " + " | ".join(f"w{i}" for i in range(300)))
    x = RNG(0).integers(300, size=1200)
    assert parse.log_prob(g, [x])[0] == pytest.approx(-1200 * math.log(600))
    assert max(node.depth for node in parse.best_parse(g, [x])[0]) == 1201
    with pytest.raises(InputError, match="20,000 tokens; the limit"):
        parse.accepts(g, [[0] * 20_000])


@pytest.mark.skipif(
    np.finfo(np.longdouble).minexp == np.finfo(float).minexp, reason="no wider type"
)
def test_a_reading_that_seemed_hopeless_can_still_win(tmp_path):
    """As a script, parse.py is a second copy of the module that earley.py imports."""
    path = tmp_path / "g.cfg"
    path.write_text("S -> A x | B y\nA -> A a [1] | a [1]\nB -> B a [1e-9] | a [1]")
    answer = json.loads(script("parse", "--json --data", path, input="a" * 51 + "y").stdout)
    assert answer["log_prob"] == pytest.approx(math.log(0.5) + 50 * math.log(1e-9))


def test_the_script_shows_only_the_users_symbols(tmp_path):
    (path := tmp_path / "g.cfg").write_text("S -> S '+' S | '(' S ')' | '1'")
    lines = script("parse", "--json --tree --data", path, input="1+(1)+1\n1+)\n").stdout
    valid, invalid = map(json.loads, lines.splitlines())
    assert valid["parses"] == 2 and {node[0] for node in valid["tree"]} == set("S+()1")
    assert (invalid["parses"], invalid["position"]) == (0, 3)


def test_training_and_scoring_on_a_grammar_of_infinite_mean_length(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "g.cfg").write_text("S -> S S [0.6] | 'a' 'b' [0.4]")
    flags = "--preset quick --data g.cfg --mean_length 4 --layers 1 --dim 32 --context 32 "
    flags += "--steps 100 --held_out 10 --samples 10 --device cpu --out run"
    monkeypatch.setattr(sys, "argv", ["train.py", *flags.split()])
    monkeypatch.setattr(plots, "find_spec", lambda name: None)  # no figures
    train.main()
    (tmp_path / "g.cfg").unlink()
    run = runs.load("run")
    result, _ = evaluate.score(run.model, run.grammar, samples=200)
    assert result["accuracy"] > 0.95 and result["kl"] < 0.02


def test_nested_symbols_that_only_just_end():
    g = grammar.from_text("\n".join(f"E{i} -> E{i} o{i} E{i} | E{i + 1}" for i in range(6)))
    assert np.exp(parse.log_prob(g, [g.encode("E6")])) == pytest.approx(0.5**6, rel=1e-9)
    assert parse.next_token(g, [g.encode("E6")])[0][1, -1] == pytest.approx(0.5**6, rel=1e-9)


def test_a_symbol_that_never_ends():
    g = grammar.from_text("S -> a | a a a | B a\nB -> B B")
    assert parse.count_parses(g, [[0]]) == [1]
    assert np.exp(parse.log_prob(g, [[0]])) == pytest.approx(1 / 3)
    assert np.exp(parse.log_prob(g.finite, [[0]])) == pytest.approx(1 / 2)
    assert {len(x) for x in g.sample(50, RNG(0))} == {1, 3}
