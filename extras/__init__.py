"""What the papers lack: further analyses, bridges to other tools, and parts of the benchmark.

A file with a command line runs as `cfglab NAME`, or in a clone as `python -m extras.NAME`.
"""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

_MODULES = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))

if not TYPE_CHECKING:  # as in the root's __init__.py

    def __getattr__(name: str) -> ModuleType:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return _MODULES
