"""The package, installed from a wheel or used from the working tree, in a user's own project."""

import ast
import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, TINY, WITH_PACKAGE
from release import pins

NAMES = {"extras", *(path.stem for path in ROOT.glob("[a-z]*.py"))}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel installed. A tiny run stands in for the reference run."""
    folder = tmp_path_factory.mktemp("wheel")
    source, site = folder / "any-name", folder / "site"
    left_out = shutil.ignore_patterns(".*", "build", "runs", "reference", "*.egg-info", "*venv")
    shutil.copytree(ROOT, source, ignore=left_out)
    shutil.copytree(pins.FOLDERS / "finished", source / "reference")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run(
        [*install, "--no-compile", "--target", site, source], check=True, capture_output=True
    )
    return site


@pytest.fixture
def with_wheel(site):
    return os.environ | {"PYTHONPATH": str(site)}


@pytest.fixture(params=["wheel", "working tree"])
def either_way(request, with_wheel):
    return with_wheel if request.param == "wheel" else WITH_PACKAGE


@pytest.fixture
def project(tmp_path):
    """A user's folder, with files that are named as ours are."""
    for name in ("model", "config", "train", "notation"):
        (tmp_path / f"{name}.py").write_text("whose = 'mine'")
    return tmp_path


def run(line, folder, env):
    words = [sys.executable, *line.split()]
    done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_holds_one_package_and_its_data(site):
    assert {p.name for p in site.iterdir() if not p.name.endswith("-info")} == {"bin", "cfglab"}
    assert {*os.listdir(site / "cfglab/grammars")} == {*os.listdir(ROOT / "grammars")}
    assert {*os.listdir(site / "cfglab/reference")} == {*os.listdir(pins.FOLDERS / "finished")}


def imports(path):
    """What each import statement of a file names, wherever it stands."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_the_wheel_is_an_ordinary_typed_package(site):
    """A bare `grammar` would be the user's own module to a type checker, or else Any."""
    package = site / "cfglab"
    for path in package.rglob("*.py"):
        assert not NAMES & {name.split(".")[0] for name in imports(path)}, path
    assert "cfglab.grammar.Grammar" in imports(package / "parse.py")
    assert {f"..{name}" for name in NAMES} <= {*imports(package / "__init__.py")}
    assert (package / "py.typed").exists()


def test_an_example_imports_nothing_flatly():
    for path in ROOT.glob("examples/*.py"):
        assert not NAMES & {name.split(".")[0] for name in imports(path)}, path


def test_the_command_trains_beside_the_users_files(site, project, with_wheel):
    printed = run(f"-m cfglab train --preset demo {TINY} --steps 2", project, with_wheel)
    assert "accuracy" in printed
    done = subprocess.run([site / "bin/cfglab", "fly"], env=with_wheel, capture_output=True)
    assert done.returncode == 1 and done.stderr.startswith(b"error: there is no script fly")
    assert b" train, " in done.stderr and b" export" in done.stderr
    assert b"gpu_check" not in done.stderr  # which has no command line


TRAINER = """
import sys
import torch
import cfglab
from cfglab import config
from cfglab import model
from cfglab import evaluate, grammar, parse

def truth(grammars):  # runs in the worker
    (g,) = grammars
    return torch.tensor(parse.next_token(g, [g.encode("")])[0])

if __name__ == "__main__":
    g = grammar.from_text("S -> 'a' S [0.25] | 'b' [0.75]")  # for which parse imports earley
    (rows,) = torch.utils.data.DataLoader(
        [g], collate_fn=truth, num_workers=1, multiprocessing_context="spawn"
    )
    gpt = cfglab.model.GPT(cfglab.model.ModelConfig(g.vocab_size, layers=1, heads=1, dim=8))
    ids = torch.tensor([[g.bos, 0, 1]])
    compiled = torch.compile(gpt, backend="eager", fullgraph=True)
    print(rows.tolist(), torch.allclose(compiled(ids), gpt(ids)), model.whose, config.whose)
    print(sorted(set(dir(cfglab)) & set(sys.modules)))
"""


def test_a_users_trainer_with_a_spawned_worker_and_the_compiler(project, with_wheel):
    (project / "trainer.py").write_text(TRAINER)
    printed = run("trainer.py", project, with_wheel)
    assert printed == "[[0.25, 0.75, 0.0]] True mine mine\n['config', 'model']\n"


FLAT_SCRIPT = """
import multiprocessing, sys
from importlib.util import find_spec
import cfglab, grammar, model, notation, parse, trees.mine
from cfglab.grammars import nanogpt

def cut(name):  # runs in the worker, which imports this file again
    return grammar.load(name).cut

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(cut, sys.argv[1:]), model.whose, notation.whose, trees.mine.whose)
    print(grammar is cfglab.grammar, parse is cfglab.parse, nanogpt is cfglab.extras.nanogpt)
    print(find_spec("runs").origin is not None, hasattr(cfglab, "gramar"), "torch" in sys.modules)
"""


def test_a_script_has_its_own_files_first_and_then_ours_by_bare_names(project, either_way):
    (project / "runs").mkdir()  # holds no code, so it must not hide our runs.py
    (project / "trees").mkdir()
    (project / "trees/mine.py").write_text("whose = 'mine'")
    (project / "script.py").write_text(FLAT_SCRIPT)
    printed = run("-m cfglab ../script.py cfg3f", project / "runs", either_way)
    assert printed == "[50] mine mine mine\nTrue True True\nTrue False False\n"
