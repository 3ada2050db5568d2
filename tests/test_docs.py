"""The manual's Python runs, and its commands use flags that exist."""

import ast
import re
from dataclasses import fields
from importlib import import_module
from unittest.mock import patch

import pytest
from conftest import ROOT

from cli import read_flags
from model import ATTENTION

TEXT = "\n".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
SOURCES = sorted(ROOT.glob("[a-z]*.py"))


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL), ids=len)
def test_python_examples_run(code, capsys):
    with patch.dict(ATTENTION):  # a recipe adds to it
        exec(code, {})
    assert capsys.readouterr().out


def settings_of(script):
    return getattr(import_module(script), f"{script.title().replace('_', '')}Config")


def test_the_commands_in_the_manual_and_in_docstrings_parse():
    docstrings = [ast.get_docstring(ast.parse(path.read_text())) for path in SOURCES]
    pattern = r"(?:python|node=\d) (\w+)\.py((?: (?!--help|>)[^\s`#|]+)+)"
    commands = re.findall(pattern, "\n".join([TEXT, *docstrings]))
    assert len(commands) > 80
    for name, flags in commands:
        assert read_flags(settings_of(name), None, flags.split())


@pytest.mark.parametrize("script", [p.stem for p in SOURCES if "run_script(main)" in p.read_text()])
def test_help_explains_every_flag(script, capsys):
    with pytest.raises(SystemExit):
        read_flags(settings_of(script), None, ["--help"])
    shown = "".join(capsys.readouterr().out.split())
    for field in fields(settings_of(script)):
        assert len(text := field.metadata["help"]) > 10 and "".join(text.split()) in shown
    assert f'"{script}"' in (ROOT / "__main__.py").read_text()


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
