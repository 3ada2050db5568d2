import json
import re
import shlex
import shutil
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import extras
import pytest
from conftest import refusal, script

from cfglab import checkpoints, grammar, plots, runs
from cfglab.brackets import dyck
from cfglab.cli import InputError, read_flags
from cfglab.config import MAY_CHANGE
from cfglab.reproduce import command as reproduce
from cfglab.reproduce import experiments, report

SMOKE = experiments.SCALES["smoke"]
ABS, UNI = (job for job in experiments.jobs(SMOKE) if job.group == "uniform")
APPENDIX_H = "--preset smoke --only H --out"


@pytest.mark.parametrize("scale", experiments.SCALES.values(), ids=experiments.SCALES)
def test_every_command_parses_and_jobs_that_share_a_folder_agree(scale):
    jobs, configs, analyses = experiments.jobs(scale, "my trees"), {}, {}
    for job in jobs:
        folder = job.name
        config = {k: v for k, v in vars(job.config).items() if k not in MAY_CHANGE}
        assert configs.setdefault(folder, config) == config
        for name, *flags in map(str.split, job.scripts):
            assert analyses.setdefault((folder, name), flags) == flags
    chains = reproduce.commands(jobs, scale, Path("nowhere"), lstm=True)
    for name, *flags in (words for chain in chains.values() for words in chain):
        module = import_module(f"extras.{name}" if name in dir(extras) else name)
        settings = getattr(module, f"{name.title().replace('_', '')}Config")
        assert read_flags(settings, None, flags)


def test_the_papers_scale_states_its_cost_and_prints_torchrun_commands(tmp_path):
    done = script("reproduce", "--preset paper --only H --print --out", tmp_path)
    assert done.stderr.startswith("GPTs left to train: 6, on about 29,491 million tokens")
    lines = [shlex.split(line) for line in done.stdout.splitlines()]
    assert [words[0] for words in lines] == ["torchrun"] * 6 and not [*tmp_path.iterdir()]
    assert "there is no result 14" in refusal("reproduce", "--only 14")


def test_runs_that_continue_a_clean_one_wait_for_it(tmp_path):
    laptop = experiments.SCALES["laptop"]
    clean, *perturbed = (job for job in experiments.jobs(laptop) if job.group == "robust")
    source = tmp_path / clean.name

    (chain,) = reproduce.commands([clean, *perturbed], laptop, tmp_path, lstm=False).values()
    first, *later = (words for words in chain if words[0] == "train")
    assert first[-2:] == ["--out", str(source)]
    assert [words[-2:] for words in later] == [["--init_from", str(source)]] * 9

    source.mkdir()
    (source / "train.json").write_text("{}")
    with pytest.raises(InputError, match="holds only results; delete that folder"):
        reproduce.commands(perturbed, laptop, tmp_path, lstm=False)

    (source / "best.pt").touch()
    assert len(reproduce.commands(perturbed, laptop, tmp_path, lstm=False)) == 9


def test_a_failed_command_ends_its_own_chain_alone(tmp_path):
    def write(name):
        return ["python", "-c", f"open({str(tmp_path / name)!r}, 'w')"]

    chains = {
        tmp_path / "bad": [["python", "-c", "1 / 0"], write("a")],
        tmp_path / "good": [write("b")],
    }
    (log,) = reproduce._run_all(chains, 1)
    assert "ZeroDivisionError" in log.read_text()
    assert (tmp_path / "b").exists() and not (tmp_path / "a").exists()


@pytest.fixture(scope="module")
def appendix_h(tmp_path_factory):
    """The output folder of a real run of one section."""
    out = tmp_path_factory.mktemp("reproduced")
    assert script("reproduce", APPENDIX_H, out).stdout.strip() == str(out / "report.md")
    return out


@pytest.fixture
def root(appendix_h, tmp_path):
    """A copy of its runs, to change."""
    return shutil.copytree(appendix_h, tmp_path / "out") / "runs/smoke"


def left(root, scale=SMOKE, jobs=(ABS, UNI), lstm=False):
    """The scripts that reproduce.py would run, by folder."""
    chains = reproduce.commands(list(jobs), scale, root, lstm)
    return {folder.name: [words[0] for words in chain] for folder, chain in chains.items()}


@pytest.fixture
def main(root, monkeypatch):
    """Call reproduce.py in this process, on the copy. Returns its page."""

    def call(only):
        out = root.parent.parent
        flags = ["--preset", "smoke", "--only", only, "--out", str(out)]
        monkeypatch.setattr(sys, "argv", ["reproduce.py", *flags])
        reproduce.main()
        return (out / "report.md").read_text("utf-8")

    return call


def edit(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def test_a_part_of_the_smoke_run_is_reported_and_not_run_twice(appendix_h, root, capsys):
    page = (appendix_h / "report.md").read_text("utf-8")
    assert re.findall(r"^## Result (\d+): ", page, re.MULTILINE) == [str(n) for n in range(1, 14)]
    assert "Its numbers mean nothing" in page and "| demo, uni | 1 | 8 | 32 |" in page
    assert page.count("**not tested at this scale**") == 1 and "**shown**" not in page
    # Figure 4 and Result 6 share these runs, and lack their others.
    assert page.count("**Incomplete.**") == 2
    assert page.count("Not run yet") == len(report.SECTIONS) - 3
    assert left(root) == {} and capsys.readouterr().err == ""


def test_an_analysis_with_other_flags_is_redone(root, main, monkeypatch, capsys):
    assert left(root, replace(SMOKE, script_flags={})) == {
        ABS.name: ["evaluate"],
        UNI.name: ["evaluate"],
    }
    assert "again: it was made with --samples 50, not unset" in capsys.readouterr().err

    edit(root / ABS.name / "evaluate.json", lambda r: r["record"]["settings"].update(seed=1))
    trained = (root / ABS.name / "best.pt").stat().st_mtime_ns
    assert "| demo, abs |" in main("H")
    assert "again: it was made with --seed 1, not 0" in capsys.readouterr().err
    assert left(root) == {} and (root / ABS.name / "best.pt").stat().st_mtime_ns == trained


def test_a_result_from_before_a_switch_counts_as_made_without_it(root):
    folder = root / ABS.name
    assert runs.out_of_date(folder, "evaluate", {"new_switch": False}) is None
    assert "--new_switch unset, not True" in runs.out_of_date(
        folder, "evaluate", {"new_switch": True}
    )


def test_an_analysis_of_a_replaced_or_unfinished_run_is_redone(root, capsys):
    best = root / ABS.name / "best.pt"
    checkpoint = checkpoints.read(best)
    next(iter(checkpoint["model"].values())).add_(1)
    checkpoints.write(best, checkpoint)
    (root / UNI.name / "train.json").unlink()
    assert left(root) == {ABS.name: ["evaluate"], UNI.name: ["train", "evaluate"]}
    notices = capsys.readouterr().err
    assert "again: best.pt has changed" in notices and "again: its run is unfinished" in notices


def test_a_result_without_a_record_is_used_unless_its_step_gives_it_away(root, main, capsys):
    edit(root / ABS.name / "evaluate.json", lambda result: result.pop("record"))
    assert "| demo, abs |" in main("H")
    assert "do not record their checkpoint and flags: 1." in capsys.readouterr().err
    edit(root / ABS.name / "evaluate.json", lambda result: result.update(step=2))
    assert left(root) == {ABS.name: ["evaluate"]}


def test_training_is_refused_and_not_redone_when_its_settings_or_rules_differ(root, tmp_path):
    with pytest.raises(InputError, match=r"holds a run with --lr 0.01 \(not 0.5\)"):
        left(root, jobs=[ABS._replace(flags=f"{ABS.flags} --lr 0.5")])

    file = tmp_path / "demo.cfg"  # it has the same name, and so the same run folder
    job = ABS._replace(flags=f"{ABS.flags} --data {shlex.quote(str(file))}")
    file.write_text(grammar.load("demo").to_text())
    assert left(root, jobs=[job]) == {}
    file.write_text("S -> 'a' 'b' | 'b' 'a'")
    with pytest.raises(InputError, match="other rules than .*demo.cfg has now; delete it"):
        left(root, jobs=[job])


def test_the_report_hides_what_is_out_of_date_even_outside_only(root, main, monkeypatch):
    """The commands succeed here without writing anything, which must not pass for success."""
    monkeypatch.setattr(reproduce.subprocess, "call", lambda *args, **options: 0)
    edit(root / ABS.name / "config.json", lambda saved: saved["config"].update(lr=0.5))
    edit(root / UNI.name / "evaluate.json", lambda r: r["record"]["settings"].update(samples=7))
    with pytest.raises(InputError, match="every command ran, but .* it is missing"):
        main("2")
    page = (root.parent.parent / "report.md").read_text("utf-8")
    assert "its run has --lr 0.5 (not 0.01)" in page and "--samples 7, not 50" in page
    assert "| demo, abs |" not in page


def test_a_bracket_experiment_with_other_settings_is_redone(tmp_path, monkeypatch, capsys):
    flags = "--sentences 20 --steps 1 --hidden 2"
    scale = replace(SMOKE, script_flags={"dyck": flags}, dyck_sweeps="--seeds 1")
    (chain,) = reproduce.commands([], scale, tmp_path, lstm=True).values()
    for drawing in ("lines", "heat_maps"):
        monkeypatch.setattr(plots, drawing, lambda *args, **options: None)
    for words in chain:
        monkeypatch.setattr(sys, "argv", words)
        dyck.main()
    assert left(tmp_path, scale, jobs=[], lstm=True) == {}

    for change in ("--seeds 2", "--seeds 1 --hidden 3", "--seeds 1 --steps 2"):
        capsys.readouterr()
        changed = replace(scale, dyck_sweeps=change)
        assert left(tmp_path, changed, jobs=[], lstm=True) == {"dyck": ["dyck"]}
        assert capsys.readouterr().err.count("will be made again") == 4  # all but the one model
    (tmp_path / "dyck/dyck_sizes.json").unlink()
    assert left(tmp_path, scale, jobs=[], lstm=True) == {"dyck": ["dyck"]}
