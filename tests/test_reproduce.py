import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
from conftest import refusal, script

import experiments
import report
import reproduce
from cli import InputError, read_flags
from config import MAY_CHANGE


@pytest.mark.parametrize("scale", experiments.SCALES.values(), ids=experiments.SCALES)
def test_every_command_parses_and_no_two_runs_share_a_folder(scale):
    jobs, configs = experiments.jobs(scale, "my trees"), {}
    for job in jobs:
        config = {k: v for k, v in vars(job.config).items() if k not in MAY_CHANGE}
        assert configs.setdefault(job.name, config) == config
    chains = reproduce.commands(jobs, scale, Path("nowhere"), lstm=True)
    for name, *flags in (words for chain in chains.values() for words in chain):
        settings = getattr(import_module(name), f"{name.title().replace('_', '')}Config")
        assert read_flags(settings, None, flags)


def test_the_papers_scale_states_its_cost_and_prints_torchrun_commands(tmp_path):
    done = script("reproduce", "--preset paper --only H --print --out", tmp_path)
    assert done.stderr.startswith("GPTs left to train: 6, on about 29,491 million tokens")
    lines = [shlex.split(line) for line in done.stdout.splitlines()]
    assert [words[0] for words in lines] == ["torchrun"] * 6 and not [*tmp_path.iterdir()]
    assert "there is no result 14" in refusal("reproduce", "--only 14")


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


def test_a_part_of_the_smoke_run_is_reported_and_not_run_twice(tmp_path):
    flags = "--preset smoke --only H --out"
    page = Path(script("reproduce", flags, tmp_path).stdout.strip()).read_text()
    assert re.findall(r"^## Result (\d+): ", page, re.MULTILINE) == [str(n) for n in range(1, 14)]
    assert "Its numbers mean nothing" in page and "| demo, uni (1, 8, 32) |" in page
    assert page.count("Not run yet") == len(report.SECTIONS) - 1 and "| held |" not in page
    assert script("reproduce", "--print", flags, tmp_path).stdout == ""
    path = next(tmp_path.glob("runs/smoke/*/config.json"))
    path.write_text(path.read_text().replace('"lr": 0.01', '"lr": 0.5'))
    with pytest.raises(InputError, match=r"holds a run with --lr 0.5 \(not 0.01\)"):
        scale = experiments.SCALES["smoke"]
        reproduce.commands(experiments.jobs(scale), scale, path.parent.parent, lstm=False)
