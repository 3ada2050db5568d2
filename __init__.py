"""This folder as a package: `from cfglab import grammar, parse, evaluate`. See docs/library.md.

The files import each other by bare names, so that each can be run or copied out as it is. A library
must not do that, since your project may have a model.py too. So in the package, those lines change:

    import parse                     ->    from cfglab import parse
    from grammar import Grammar      ->    from cfglab.grammar import Grammar

A wheel holds the changed files, which extras/_build.py writes. It is an ordinary package, which
editors and type checkers can follow: no trick at run time would tell them whose `grammar` is meant.
An editable install is not built, so there the same change is made as each file is imported.

Nothing here runs when the files are used flatly, as by `python train.py`.
"""

import re
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING

_IS_BUILT = False  # True in a wheel
_MODULES = sorted(["extras", *(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))])


def _with_package_imports(source: str, package: str) -> str:
    """The source with the change above. Every line keeps its number, for tracebacks."""
    ours = "|".join(_MODULES)
    plain_import = rf"^( *)(import (?:{ours})\b)"
    from_import = rf"^( *)from ((?:{ours})(?:\.\w+)? import )"
    source = re.sub(plain_import, rf"\1from {package} \2", source, flags=re.MULTILINE)
    return re.sub(from_import, rf"\1from {package}.\2", source, flags=re.MULTILINE)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Compile the changed source. __pycache__ is left alone, as it serves the flat imports."""
        source = _with_package_imports(self.get_source(fullname) or "", package=__name__)
        return compile(source, self.path, "exec", dont_inherit=True)


class _Finder:
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find this package's files as Python would, and have _Loader read them."""
        if not fullname.startswith(f"{__name__}."):
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(fullname, spec.loader.path)
        return spec


if not _IS_BUILT:
    sys.meta_path.insert(0, _Finder())

if not TYPE_CHECKING:  # a type checker would take every misspelt name for a module

    def __getattr__(name: str) -> ModuleType:
        """`cfglab.grammar` imports its file on first use, so only what needs torch waits for it."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return _MODULES
