"""The package, installed from a wheel or as editable, in a user's own project."""

import os

import pytest
from conftest import ROOT, TINY
from environments import SEVEN, Environment, add_code, fork

pytestmark = pytest.mark.skipif(os.name != "posix", reason="its environments are made of links")


@pytest.fixture(scope="module")
def with_wheel(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("wheel"))
    environment.install(ROOT)
    return environment


@pytest.fixture
def project(tmp_path):
    """A user's folder, with files that are named as ours are."""
    folder = tmp_path / "project"
    folder.mkdir()
    for name in ("model", "config", "grammar", "train"):
        (folder / f"{name}.py").write_text("whose = 'mine'")
    return folder


def contents(folder):
    paths = [path for path in folder.rglob("*") if "__pycache__" not in path.parts]
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()
    }


def test_the_wheel_is_one_package_with_the_seven_byte_for_byte_and_all_data(with_wheel):
    installed = [path.name for path in with_wheel.site.iterdir() if not path.is_symlink()]
    assert [name for name in installed if not name.endswith(".dist-info")] == ["cfglab"]

    found = contents(with_wheel.site / "cfglab")
    expected = contents(ROOT / "cfglab")
    for name in SEVEN:
        del expected[f"{name}.pyi"]
        expected[f"{name}.py"] = (ROOT / f"{name}.py").read_bytes()
    assert found.keys() == expected.keys()
    assert [name for name in found if found[name] != expected[name]] == []
    assert not any(name.endswith(".pyi") for name in found)
    assert {"py.typed", "reference/best.pt", "grammars/english.cfg", "extras/view.html"} <= {*found}


USERS_SCRIPT = """
import config, model
import cfglab
from cfglab import parse, runs

run = runs.load("reference")
print(isinstance(run.model, cfglab.model.GPT), cfglab.config.TrainConfig().data)
english = cfglab.grammar.load("english")
print(parse.accepts(english, [english.encode("the dog sleeps")]))
print(model.whose, config.whose, hasattr(cfglab, "gramar"))
"""


def test_a_users_script_has_its_own_model_and_config_beside_ours(with_wheel, project):
    (project / "script.py").write_text(USERS_SCRIPT)
    printed = with_wheel.run("python", "script.py", cwd=project)
    assert printed.splitlines() == ["True cfg3f", "[ True]", "mine mine False"]


def test_torchrun_trains_beside_the_users_files(with_wheel, project):
    torchrun = "-m torch.distributed.run --standalone --nproc_per_node=1"
    train = f"-m cfglab train {TINY} --steps 2 --out run"
    assert "accuracy" in with_wheel.run("python", torchrun, train, cwd=project)
    assert (project / "run/train.json").exists()


def test_an_editable_install_runs_the_forks_own_code(tmp_path, project):
    environment = Environment(tmp_path / "venv")
    source = fork(tmp_path / "any-name")
    environment.install("--editable", source)

    # One of the seven and one file of the package, both edited after the install.
    add_code(source / "parse.py", "log_prob = lambda g, xs: np.full(len(xs), -7.0)")
    add_code(source / "cfglab/trees.py", "to_text = lambda g, tree: 'an edited tree'")
    for *command, folder in [("cfglab", "parse", project), ("python", "parse.py", source)]:
        flags = "--data english --tree"
        printed = environment.run(*command, flags, cwd=folder, input="the dog sleeps")
        assert printed.splitlines() == ["valid    ln P = -7.000000", "an edited tree"]
