"""The manual's Python runs, and its commands use flags that exist."""

import ast
import re
import shlex
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
from conftest import ROOT

from cfglab import grammar, runs
from cfglab.cli import read_flags
from cfglab.config import train_config
from cfglab.model import ATTENTION

TOUR = ROOT / "docs/tour.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = sorted(ROOT.glob("[a-z]*.py"))
EXTRAS = sorted(ROOT.glob("extras/[a-z]*.py"))
SCRIPTS = {  # each one's module, by its name
    path.stem: f"extras.{path.stem}" if path in EXTRAS else path.stem
    for path in SOURCES + EXTRAS
    if "run_script(main)" in path.read_text()
}


def examples(page):
    """Each block of Python, and its output: the other blocks, up to the next Python or heading."""
    found = []
    for after in page.read_text().split("```python\n")[1:]:
        code, rest = after.split("```", 1)
        section = rest.split("\n## ")[0]
        found.append((code, "".join(re.findall(r"```(?:text)?\n(.*?)```", section, re.DOTALL))))
    return found


@pytest.mark.parametrize(
    "code, shown",
    [
        pytest.param(*example, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, example in enumerate(examples(page))
        if page != TOUR
    ],
)
def test_an_example_prints_what_the_manual_shows(code, shown, capsys):
    with patch.dict(ATTENTION):  # a recipe adds to it
        exec(code, {})
    assert_same_output(capsys.readouterr().out, shown, exact="probe.measure" not in code)


def test_the_tour(capsys):
    names = {}
    for step, (code, shown) in enumerate(examples(TOUR), 1):
        exec(code, names)
        printed = capsys.readouterr().out
        if "decode(written" in code:  # its sample may be another string
            printed, shown = printed.split("\n", 1)[1], shown.split("\n", 1)[1]
        assert_same_output(printed, shown, exact=step < 6)
    assert step == 10


def assert_same_output(printed, shown, exact):
    """What comes from training may differ between CPUs: by 10 points, or by 0.05."""
    if exact:
        assert printed.split() == shown.split()
        return
    number = r"\d+\.\d*%?"
    assert re.sub(rf"{number}|\s", "", printed) == re.sub(rf"{number}|\s", "", shown)
    for ours, theirs in zip(re.findall(number, printed), re.findall(number, shown), strict=True):
        tolerance = 10 if theirs.endswith("%") else 0.05
        assert float(ours.strip("%")) == pytest.approx(float(theirs.strip("%")), abs=tolerance)


def settings_of(script):
    return getattr(import_module(SCRIPTS[script]), f"{script.title().replace('_', '')}Config")


def test_the_commands_in_the_manual_and_in_docstrings_parse(monkeypatch):
    monkeypatch.setitem(ATTENTION, "alibi", None)  # which a recipe adds
    monkeypatch.chdir(ROOT)  # a command may name a file in examples/
    docstrings = [ast.get_docstring(ast.parse(path.read_text())) for path in SOURCES + EXTRAS]
    launcher = r"(?:python|node=\d) (?=\w+\.py)|python -m extras\.|(?:^ *|-m )cfglab (?=\w+ )"
    pattern = re.compile(rf"(?:{launcher})(\w+)(?:\.py)?((?: (?!--help|>)[^\s`#|]+)+)", re.M)
    commands = pattern.findall("\n".join([*map(Path.read_text, PAGES), *docstrings]))
    assert {name for name, _ in commands} == set(SCRIPTS)  # each script is shown at least once
    for name, flags in commands:
        given = read_flags(settings_of(name), None, shlex.split(flags))
        if name == "train":  # these must agree with each other, and make a model
            config = train_config(given)
            runs.model_config(config, grammar.load("mini"), layer_file=config.layer)
        else:
            settings_of(name)(**given)


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_explains_every_flag(script, capsys):
    with pytest.raises(SystemExit):
        read_flags(settings_of(script), None, ["--help"])
    shown = "".join(capsys.readouterr().out.split())
    for field in fields(settings_of(script)):
        assert field.name in shown and "".join(field.metadata["help"].split()) in shown


def test_the_readme_maps_every_file():
    named = re.findall(r"`([\w*]+\.py)`", (ROOT / "README.md").read_text())
    assert {path for name in named for path in ROOT.glob(name)} == {*SOURCES}


def test_links_lead_to_files_and_headings_that_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        prose = "".join(page.read_text().split("```")[::2])
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            assert (target := page.parent / name if name else page).exists(), (page, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
