"""The step of building a wheel that turns flat imports into a package's. __init__.py says why.

pip wheel --no-deps .
"""

import runpy
from pathlib import Path

from setuptools.command.build_py import build_py

# The package cannot be imported before it is built, so its __init__.py is run by its path.
_INIT = runpy.run_path(str(Path(__file__).parent.parent / "__init__.py"))


class BuildPackage(build_py):
    def build_module(self, module: str, module_file: str, package: str) -> tuple[str, bool]:
        """Copy one file into the wheel, with its imports changed."""
        target, _ = super().build_module(module, module_file, package)
        source = Path(module_file).read_text(encoding="utf-8")
        source = _INIT["_with_package_imports"](source, package="cfglab")
        if module == "__init__":
            source = source.replace("_IS_BUILT = False", "_IS_BUILT = True")
            source += _for_type_checkers(runpy.run_path(module_file)["_MODULES"])
            Path(target).with_name("py.typed").touch()  # or mypy ignores the annotations
        Path(target).write_text(source, encoding="utf-8")
        return target, True


def _for_type_checkers(modules: list[str]) -> str:
    """Lines that name the modules which __getattr__ imports on first use."""
    imports = [f"    from . import {name} as {name}\n" for name in modules]
    return "\n\nif TYPE_CHECKING:\n" + "".join(imports)
