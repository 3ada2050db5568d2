"""Run one of the project's scripts: `cfglab train ...` is `python train.py ...`.

cfglab SCRIPT [flags]      a script of the root folder or of extras/
cfglab SCRIPT --help       what it does, and its flags
cfglab FILE.py [flags]     your own script, in which `import grammar` means cfglab's grammar.py,
                           unless you have a file of that name
"""

import os
import runpy
import sys
import tempfile
import textwrap
from pathlib import Path

_FOLDER = Path(__file__).resolve().parent
_PREFIX = f"{__package__}." if __package__ else ""  # `python . train` in a clone has no package


def main() -> None:
    scripts = _scripts()
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    del sys.argv[0]
    if name in ("", "-h", "--help"):
        print(__doc__)
        print(textwrap.fill(f"The scripts: {', '.join(scripts)}", width=96))
    elif name in scripts:
        runpy.run_module(scripts[name], run_name="__main__", alter_sys=True)
    elif name.endswith(".py") and Path(name).is_file():
        _run_with_bare_names(Path(name))
    else:
        sys.exit(f"error: there is no script {name}; choose from {', '.join(scripts)}")


def _scripts() -> dict[str, str]:
    """The module of each file that has a command line, by the file's name."""
    scripts = {}
    for folder, prefix in ((_FOLDER, _PREFIX), (_FOLDER / "extras", f"{_PREFIX}extras.")):
        for path in sorted(folder.glob("[a-z]*.py")):
            if b"run_script(main)" in path.read_bytes():
                scripts[path.stem] = prefix + path.stem
    return scripts


def _run_with_bare_names(script: Path) -> None:
    """Run a user's script, in which `grammar` is another name for the module `cfglab.grammar`.

    Each such name is a small file in a temporary folder on sys.path. An import hook would not reach
    the workers that the script spawns, but they do inherit sys.path.
    """
    beside_script = script.resolve().parent
    python_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    users_folders = {beside_script, *(Path(entry).resolve() for entry in python_path if entry)}
    users_folders.discard(_FOLDER)  # the script may lie in the clone
    names = ["extras", *(path.stem for path in _FOLDER.glob("[a-z]*.py"))]

    with tempfile.TemporaryDirectory() as aliases:
        for name in names:
            if _PREFIX and not any(_has_module(folder, name) for folder in users_folders):
                alias = f"import sys, {_PREFIX}{name} as module\nsys.modules[__name__] = module\n"
                Path(aliases, f"{name}.py").write_text(alias, encoding="utf-8")
        sys.path[:0] = [aliases, str(beside_script)]
        runpy.run_path(str(script), run_name="__main__")


def _has_module(folder: Path, name: str) -> bool:
    """A subfolder counts only if it holds code: runs/ seldom does."""
    return (folder / f"{name}.py").exists() or any((folder / name).glob("*.py"))


if __name__ == "__main__":
    main()
