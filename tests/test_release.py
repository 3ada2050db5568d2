"""What release 0.1.0 saved still opens and continues, and what was written against it still runs.

release/pins.py recorded the pins, and says how to renew the presets' losses. No other may change.
"""

import importlib
import json
import shutil

import pytest
from conftest import script
from release import pins

import runs

SAVED = pins.read("folders")
ROUNDING = 2e-5  # of one forward pass
DRIFT = 1e-3  # of a few optimiser steps on another CPU; other batches move the logits by far more


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copy(name):
    shutil.copytree(pins.FOLDERS / name, name)


def assert_logits(folder, checkpoint, pinned, tolerance):
    found = pins.logits(folder, checkpoint)
    assert found["step"] == pinned["step"]
    assert found["logits"] == pytest.approx(pinned["logits"], abs=tolerance)


def assert_files_unchanged(name, folder):
    for path in (pins.FOLDERS / name).rglob("*.*"):
        assert (folder / path.relative_to(pins.FOLDERS)).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", pins.STOPPED)
def test_a_stopped_run_loads_and_continues_as_it_would_have(name):
    copy(name)
    assert SAVED[name]["last"]["step"] == pins.STOPPED_AT
    for checkpoint in ("best", "last"):
        assert_logits(name, checkpoint, SAVED[name][checkpoint], ROUNDING)
    if name == "modern_rel":
        script("train", pins.STOPPED[name], "--out", name)
    else:
        pins.call("train", f"{pins.STOPPED[name]} --out {name}")
    for line, pinned in zip(pins.log(name), SAVED[name]["log"], strict=True):
        assert {key: line[key] for key in pinned} == pytest.approx(pinned, abs=DRIFT / 5)
    assert_logits(name, "last", SAVED[name]["end"], DRIFT)


def test_a_finished_run_opens_and_is_left_as_it_is(tmp_path):
    copy("finished")
    for checkpoint, pinned in SAVED["finished"].items():
        assert_logits("finished", checkpoint, pinned, 5 * ROUNDING)  # its logits are larger
    assert runs.snapshots(tmp_path / "finished") == [100]
    printed = pins.call("train", f"{pins.FINISHED} --out finished")
    assert f"{runs.read_json(tmp_path / 'finished/train.json')['accuracy']:.2%}" in printed
    assert_files_unchanged("finished", tmp_path)


def test_a_saved_dyck_trial_is_not_trained_again(tmp_path):
    copy("dyck")
    (trial,) = (tmp_path / "dyck/trials").iterdir()
    saved = json.loads(trial.read_text())
    trial.write_text(json.dumps(saved | {"error": 0.123}))  # training would not find this
    printed = json.loads(pins.call("dyck", f"{pins.DYCK} --steps 20 --json --out dyck"))
    assert printed["error"] == 0.123 and printed["error_interval"] == saved["error_interval"]
    assert [*(tmp_path / "dyck/trials").iterdir()] == [trial]


def accepts_the_same_calls(old, new):
    """Parameters keep their names, places and defaults. Any new one is optional."""
    by_name = {parameter[0]: parameter for parameter in new}
    for place, (name, kind, *default) in enumerate(old):
        if name not in by_name or (default and by_name[name][2:] != default):
            return False
        if kind != "keyword_only" and by_name[name][1] != kind:
            return False
        if "positional" in kind and new.index(by_name[name]) != place:
            return False
    added = [by_name[name] for name in by_name.keys() - {parameter[0] for parameter in old}]
    return all(default or kind.startswith("var_") for _, kind, *default in added)


def what_broke(path, pinned):
    module, *classes, name = path.split(".")
    owner = importlib.import_module(module)
    for cls in classes:
        owner = getattr(owner, cls, None)
    if not hasattr(owner, name):  # a field with no default is only an annotation on its class
        bases = getattr(owner, "__mro__", ())
        is_field = any(name in getattr(base, "__annotations__", ()) for base in bases)
        return None if is_field and pinned["kind"] == "value" else "is gone"
    value = getattr(owner, name)
    if pinned["kind"] == "callable":
        if not accepts_the_same_calls(pinned["parameters"], found := pins.parameters(value)):
            return f"took {pinned['parameters']} and takes {found}"
    elif lost := [key for key in pinned.get("keys", ()) if key not in value]:
        return f"has lost the keys {lost}"
    return None


def test_public_names_and_signatures_remain():
    faults = {path: what_broke(path, pinned) for path, pinned in pins.read("names").items()}
    broken = [f"{path} {fault}" for path, fault in faults.items() if fault]
    assert not broken, "\n".join(broken)


def test_the_check_of_names_sees_a_changed_signature():
    old = pins.parameters(lambda a, b=1: None)
    for kept in (lambda a, b=1, c=2: None, lambda a=0, b=1, *, c=2: None):
        assert accepts_the_same_calls(old, pins.parameters(kept))
    for broken in (
        lambda a, b=2: None,
        lambda x, b=1: None,
        lambda a, c=2, b=1: None,
        lambda a, *, b=1: None,
        lambda a, b=1, *, c: None,
    ):
        assert not accepts_the_same_calls(old, pins.parameters(broken))


@pytest.mark.parametrize("name", pins.SCRIPTS)
def test_flag_names_and_choices_remain(name):
    found = pins.flags_of(name)
    for flag, choices in pins.read("flags")[name].items():
        assert flag in found and set(choices) <= set(found[flag]), flag


@pytest.mark.parametrize("name", pins.read("keys"))
def test_json_keys_remain(name):
    assert not set(pins.read("keys")[name]) - pins.key_paths(pins.outputs(name))


@pytest.mark.parametrize(
    "file, flags, preset",
    [("losses", "", preset) for preset in pins.read("losses")]
    + [("losses_revision_1", "--revision 1", preset) for preset in pins.read("losses_revision_1")],
)
def test_first_losses(file, flags, preset):
    found = pins.first_losses(preset, flags)
    for key, pinned in pins.read(file)[preset].items():
        assert found[key] == pytest.approx(pinned, abs=DRIFT / 5)
