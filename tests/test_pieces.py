"""One file is one piece: a copy works in another folder, and an edited copy runs as edited."""

import math
import os
import shutil

import pytest
from conftest import ROOT, TINY
from environments import Environment, add_code

pytestmark = pytest.mark.skipif(os.name != "posix", reason="its environments are made of links")


@pytest.fixture(scope="module")
def without_cfglab(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("bare"))
    look = "from importlib.util import find_spec; print(find_spec('cfglab'))"
    assert environment.run("python", "-", cwd=environment.bin, input=look) == "None\n"
    return environment


@pytest.fixture(scope="module")
def with_cfglab(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("installed"))
    environment.install(ROOT)
    return environment


def copy(folder, *names):
    for name in names:
        shutil.copy(ROOT / f"{name}.py", folder)


USE_MODEL = """
import torch, model
for pos in model.ATTENTION:
    gpt = model.GPT(model.ModelConfig(6, pos=pos, layers=1, heads=2, dim=16))
    logits = gpt(torch.tensor([[4, 0, 1]]))
    logits.sum().backward()
    print(pos, *logits.shape, gpt.edited)
"""


def test_the_model_works_alone(without_cfglab, tmp_path):
    copy(tmp_path, "model")
    add_code(tmp_path / "model.py", "GPT.edited = True")
    printed = without_cfglab.run("python", "-", cwd=tmp_path, input=USE_MODEL)
    types = ["abs", "rel", "rot", "pos", "uni"]
    assert set(printed.splitlines()) == {f"{pos} 1 3 6 True" for pos in types}


USE_GRAMMAR = """
import numpy as np, grammar
for name in ["cfg3b", "cfg3i", "cfg3h", "cfg3g", "cfg3f"]:
    g = grammar.load(name)
    (d,) = g.sample_derivations(1, np.random.default_rng(0))
    print([len(level) for level in g.levels], len(d.ancestors), g.decode(d.tokens))
"""
EDIT_GRAMMAR = "Grammar.decode = lambda self, tokens: 'edited'"


def test_the_grammar_works_alone_and_has_the_papers_five(without_cfglab, tmp_path):
    copy(tmp_path, "grammar")
    add_code(tmp_path / "grammar.py", EDIT_GRAMMAR)
    printed = without_cfglab.run("python", "-", cwd=tmp_path, input=USE_GRAMMAR)
    assert printed == "[1, 3, 3, 3, 3, 3, 3] 7 edited\n" * 5


USE_PARSER = """
import sys, grammar, parse
g = grammar.plain_grammar("S -> A B | B A\\nA -> x y\\nB -> y y x")
xs = [g.encode("x y y y x"), g.encode("x")]
print(parse.log_prob(g, xs).tolist(), parse.count_parses(g, xs))
print(parse.next_token(g, xs)[1].tolist(), parse.plain_next_token(g, xs[1]).tolist())
print(parse.symbols_above(g, xs)[1][1].tolist(), parse.symbol_ends(g, xs)[0][1].tolist())
print({"torch", "tqdm"} & set(sys.modules))
"""
# The sparse first pass, as if every rule had probability 1. Under cfg3b, ln P is then 0.
EDIT_PARSER = "PLAIN = PLAIN._replace(of=lambda prob: 1.0)"


def test_the_parser_works_beside_the_grammar(without_cfglab, tmp_path):
    copy(tmp_path, "grammar", "parse")
    table = [[0.5, 0.5, 0.0], [0.0, 1.0, 0.0]]
    y_in_a = [0.0, 1.0, 0.0, 1.0, 0.0]  # the symbols are x, y, S, A and B
    assert without_cfglab.run("python", "-", cwd=tmp_path, input=USE_PARSER).splitlines() == [
        f"{[math.log(0.5), -math.inf]} [1, 0]",
        f"{table} {table}",
        f"[0.0, 1.0, 1.0, 1.0, 0.0] {y_in_a}",
        "set()",
    ]


@pytest.mark.parametrize("where", ["without_cfglab", "with_cfglab"])
def test_the_two_commands_run_as_edited(where, request, tmp_path):
    run = request.getfixturevalue(where).run
    copy(tmp_path, "grammar", "parse")
    strings = run("python", "grammar.py --data cfg3b --samples 2", cwd=tmp_path)
    add_code(tmp_path / "parse.py", EDIT_PARSER)
    printed = run("python", "parse.py --data cfg3b", cwd=tmp_path, input=strings + "1 2\n\n")
    *valid, invalid = printed.splitlines()
    assert valid == ["valid    ln P = 0.000000"] * 2 and invalid.startswith("invalid")

    add_code(tmp_path / "grammar.py", EDIT_GRAMMAR)
    assert run("python", "grammar.py --data cfg3b --samples 2", cwd=tmp_path) == "edited\n" * 2


# A function of the file's idea says that it runs, and whether the package's twin has been imported.
EDIT_SCRIPT = """
def {idea}(*args, unedited={idea}, **options):
    import sys
    answer = unedited(*args, **options)
    print("edited, and the twin is", sys.modules.get("cfglab.{name}"))
    return answer
"""


@pytest.mark.parametrize(
    ("name", "idea", "flags", "result"),
    [
        ("train", "plain_loop", f"{TINY} --steps 2", "train.json"),
        ("probe", "measure", "--steps 2 --samples 4 --no-all_layers", "probe.json"),
        ("attention_stats", "without_position_bias", "--samples 2", "attention_stats.json"),
        ("robust", "score", "--samples 2 --learner_samples 0", "robust.json"),
    ],
    ids=["train", "probe", "attention_stats", "robust"],
)
def test_a_script_runs_as_edited_beside_the_package(
    name, idea, flags, result, with_cfglab, tiny_run, tmp_path
):
    copy(tmp_path, name)
    add_code(tmp_path / f"{name}.py", EDIT_SCRIPT.format(name=name, idea=idea))
    run = [] if name == "train" else [tiny_run[0]]
    printed = with_cfglab.run("python", f"{name}.py", *run, flags, "--out out", cwd=tmp_path)
    assert "edited, and the twin is None" in printed
    assert (tmp_path / "out" / result).exists()
