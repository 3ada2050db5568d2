"""The manual's Python runs, and its commands use flags that exist."""

import re
from importlib import import_module
from unittest.mock import patch

import pytest
from conftest import ROOT

from cli import read_flags
from model import ATTENTION

TEXT = "\n".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL), ids=len)
def test_python_examples_run(code, capsys):
    with patch.dict(ATTENTION):  # a recipe adds to it
        exec(code, {})
    assert capsys.readouterr().out


def test_documented_commands_parse():
    commands = re.findall(r"(?:python|node=\d) (\w+)\.py ((?!--help)[^`#|\n]+)", TEXT)
    assert len(commands) > 8
    for name, flags in commands:
        settings = getattr(import_module(name), f"{name.title().replace('_', '')}Config")
        if flags.strip():
            assert read_flags(settings, None, flags.split())


def test_links_lead_to_files_and_headings_that_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        prose = "".join(page.read_text().split("```")[::2])
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            assert (target := page.parent / name if name else page).exists(), (page, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
