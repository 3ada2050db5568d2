"""Each piece in the manual's table works in a folder that holds only its files."""

import ast
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

ROWS = re.findall(r"^\| (.*?) \| (.*?) \| (\d+) \|", (ROOT / "docs/recipes.md").read_text(), re.M)
FILES = {piece: re.findall(r"`(\w+\.py)`", files) for piece, files, _ in ROWS}

GRAMMAR = """
import numpy as np, grammar
g = grammar.from_text("S -> A B | B A\\nA -> x y\\nB -> y y x")
rng = np.random.default_rng(0)
"""
# For each piece: the most files that it may need, a use of it, and what that prints.
USES = {
    "the model": (
        1,
        "import torch, model\n"
        "gpt = model.GPT(model.ModelConfig(6, 'rel', layers=1, heads=2, dim=16))\n"
        "print(tuple(gpt(torch.tensor([[4, 0, 1]])).shape))",
        "(1, 3, 6)",
    ),
    "SOAP": (
        1,
        "import torch, optim\n"
        "w = torch.zeros(1, 1, requires_grad=True)\n"
        "w.sum().backward()\n"
        "optim.Soap([w], lr=0.5).step()\n"
        "print(round(w.item(), 3))",
        "-0.5",
    ),
    "grammars and sampling": (
        3,
        GRAMMAR + "print(sorted({g.decode(d.tokens) for d in g.sample_derivations(20, rng)}))",
        "['x y y y x', 'y y x x y']",
    ),
    "the exact parser": (
        5,
        GRAMMAR + "import parse\nprint(parse.next_token(g, [g.encode('x')])[0].tolist())",
        "[[0.5, 0.5, 0.0], [0.0, 1.0, 0.0]]",
    ),
    "scoring a model": (
        7,
        GRAMMAR + "import torch, evaluate\n"
        "result, _ = evaluate.score(lambda ids: torch.zeros(*ids.shape, 5), g, samples=20)\n"
        "print(round(result['kl'], 3))",
        "1.494",  # ln 5, less the ln 2 of one choice in six places
    ),
    "the probe": (
        7,
        GRAMMAR + "import torch, probe\n"
        "settings = probe.Settings(steps=30, samples=20)\n"
        "(scores,) = probe.measure(lambda ids: torch.eye(5)[ids], g, ['diagonal'], settings)\n"
        "print(scores['diagonal']['ancestors_at_ends'][2].value, probe.ceiling(g)[2].value)",
        "1.0 1.0",
    ),
    "the attention statistics": (
        7,
        GRAMMAR + "import torch, attention_stats\n"
        "itself = lambda ids: [torch.eye(ids.size(1))[None, None]]\n"
        "stats = attention_stats.measure(itself, g, samples=5)\n"
        "print(stats.by_distance[0, 0, :2].tolist())",
        "[1.0, 0.0]",
    ),
    "the perturbations": (
        7,
        GRAMMAR + "import parse, robust\n"
        "noisy = robust.perturb(g, 't_random')\n"
        "strings = [robust.sample_perturbed(g, 't_random', 1, rng) for _ in range(50)]\n"
        "print(parse.accepts(noisy, strings).all(), parse.accepts(g, strings).all())",
        "True False",
    ),
}


def test_the_table_counts_its_files():
    assert {piece: int(count) for piece, _, count in ROWS} == {p: len(FILES[p]) for p in USES}


@pytest.mark.parametrize("piece", USES)
def test_a_piece_works_alone(piece, tmp_path):
    most, code, expected = USES[piece]
    assert len(FILES[piece]) <= most
    for name in FILES[piece]:
        shutil.copy(ROOT / name, tmp_path)
    line = [sys.executable, "-E", "-c", code]  # -E leaves PYTHONPATH out
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == expected, done.stderr


IDEAS = """model grammar notation branching parse charts earley trees probe attention_stats robust
evaluate generate intervals diversity implicit families treebank brackets bracket_models""".split()  # noqa: SIM905
# So is each of the extras, but for the check of the whole trainer on a GPU.
IDEAS += sorted({f"extras/{p.stem}" for p in ROOT.glob("extras/[a-z]*.py")} - {"extras/gpu_check"})


@pytest.mark.parametrize("idea", IDEAS)
def test_an_idea_imports_only_ideas(idea):
    imported = set()
    for statement in ast.parse((ROOT / f"{idea}.py").read_text()).body:
        if isinstance(statement, ast.Import):
            imported |= {alias.name for alias in statement.names}
        elif isinstance(statement, ast.ImportFrom):
            imported.add(statement.module)
    assert {name for name in imported if (ROOT / f"{name}.py").exists()} <= set(IDEAS)
