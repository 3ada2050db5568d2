"""The manual's Python runs, and its commands use flags that exist."""

import re
from importlib import import_module

import pytest
from conftest import ROOT

from config import TrainConfig, read_flags

TEXT = "\n".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL), ids=len)
def test_python_examples_run(code, capsys):
    exec(code, {})
    assert capsys.readouterr().out


def test_documented_commands_parse():
    commands = re.findall(r"\b(grammar|parse|train|evaluate|bench)\.py (--(?!help)[^`#|\n]*)", TEXT)
    assert len(commands) > 8
    for name, flags in commands:
        settings = getattr(import_module(name), f"{name.title()}Config", TrainConfig)
        positional = ["run"] if name == "evaluate" and "runs/" not in flags else []
        assert read_flags(settings, None, positional + flags.split())
