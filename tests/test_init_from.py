"""Runs that start from another's weights, and the run that comes with cfglab."""

import shutil
from pathlib import Path

import pytest
import torch
from release.pins import call

from cfglab import optim, runs, train
from cfglab.cli import InputError

SHORT = "--steps 2 --eval_every 1 --samples 2"


@pytest.fixture(autouse=True)
def source(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(tiny_run[0], "source"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def logits(folder, text):
    run = runs.load(folder)
    row = [run.grammar.bos, *run.grammar.encode(text)]
    return run.model(torch.tensor([row]))[0, -1].tolist()


def test_a_run_takes_the_weights_and_settings_and_records_their_origin(source):
    before = contents(source)
    call("train", f"--init_from source/ {SHORT} --lr 0 --context 90")
    old, new = runs.load(source), runs.load("runs/source-continued")
    assert logits(new.folder, "1 2 3") == pytest.approx(logits(source, "1 2 3"), abs=1e-6)
    assert (new.config.data, new.config.batch_size, new.config.context) == ("demo", 4, 90)
    assert runs.read_origin(new.folder) == {
        "folder": "source",
        "step": old.step,
        "identity": old.identity,
        "grammar": old.grammar.digest,
        "first_batch": 6,
    }
    assert contents(source) == before


def test_a_preset_gives_all_but_the_model():
    flags = {"init_from": "source", "preset": "laptop", "perturb": "t_random"}
    config = runs.config_for(Path("new"), flags)
    assert (config.dim, config.block, config.canon, config.context) == (16, "gpt2", False, 80)
    assert (config.data, config.optimizer, config.targets) == ("cfg3b", "soap", "sampled")


def test_another_grammar_with_the_same_terminals(source):
    Path("other.txt").write_text("S -> '3' '1' '2' | '2' '2'")
    call("train", f"--init_from source {SHORT} --lr 0 --data other.txt --out new")
    assert runs.read_grammar("new").name == "other"
    assert logits("new", "3 1") == pytest.approx(logits(source, "3 1"), abs=1e-6)


def test_it_sees_new_strings_and_continues_without_its_source(source, monkeypatch):
    flags = f"--init_from source {SHORT} --perturb nt_random --optimizer soap --device cpu"
    first_batches = []
    batches = train.batches

    def noting_batches(g, config, first, **options):
        first_batches.append(first)
        return batches(g, config, first, **options)

    monkeypatch.setattr(train, "batches", noting_batches)
    call("train", f"{flags} --out whole")
    assert first_batches == [6]

    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(optim, "schedule", lambda config, step: 1 / (1 - step))  # dies in step 2
        call("train", f"{flags} --out killed")
    shutil.rmtree(source)
    with pytest.raises(InputError, match="source is not a run folder"):
        call("train", f"{flags} --out killed --overwrite")
    call("train", f"{flags} --out killed")
    whole, killed = (torch.load(f"{name}/last.pt")["model"] for name in ("whole", "killed"))
    torch.testing.assert_close(killed, whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--dim 32", "source has --dim 16, so its weights do not fit --dim 32"),
        ("--data english", "needs the same terminals"),
        ("--out ./source/ --overwrite", "is the run that --init_from names"),
    ],
)
def test_what_does_not_fit_is_refused(source, flags, message):
    before = contents(source)
    with pytest.raises(InputError, match=message):
        call("train", f"--init_from source {flags}")
    assert contents(source) == before


@pytest.mark.parametrize("place", ["installed/reference", "reference"])
def test_the_reference_run_is_found_by_name_and_never_written(source, place, monkeypatch, capsys):
    shipped = Path(shutil.copytree(source, place)).resolve()
    (shipped / "last.pt").unlink()
    monkeypatch.setattr(runs, "_REFERENCE", shipped)
    before = contents(shipped)

    assert runs.load("reference").identity == runs.load(source).identity
    runs.require_causal("reference", "this test")
    assert len(runs.each_run(["reference", str(shipped)], {})) == 1
    with runs.saving(runs.open_analysis("new", "reference", {}), {}):
        pass
    assert f"saved {Path('runs/reference/new.json')}" in capsys.readouterr().err
    assert runs.out_of_date("reference", "new") is None
    call("train", f"--init_from reference {SHORT}")
    assert runs.read_origin("runs/reference-continued")["folder"] == "reference"

    for out in ("reference", shipped, shipped / "inside"):
        with pytest.raises(InputError, match="is never changed"):
            call("train", f"--preset demo --overwrite --out {out}")
    with pytest.raises(InputError, match="is never changed"):
        runs.open_analysis("new", "reference", {"out": shipped})
    assert contents(shipped) == before


def test_a_run_of_ones_own_may_be_called_reference(source):
    source.rename("reference")
    assert runs.load("reference").folder == Path("reference")
