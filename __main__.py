"""Run one of the project's scripts: `cfglab train ...` is `python train.py ...`.

cfglab SCRIPT [flags]      SCRIPT is one of: {scripts}
cfglab FILE.py [flags]     your own script, which can then `import grammar, parse, ...`
"""

import runpy
import sys
from pathlib import Path

_SCRIPTS = (
    "grammar",
    "parse",
    "train",
    "evaluate",
    "probe",
    "attention_stats",
    "robust",
    "dyck",
    "reproduce",
    "bench",
    "ingredients",
)


def main() -> None:
    folder = Path(__file__).parent
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in ("", "-h", "--help"):
        print(__doc__.format(scripts=", ".join(_SCRIPTS)))
        return
    path = folder / f"{name}.py" if name in _SCRIPTS else Path(name)
    if path.suffix != ".py" or not path.is_file():
        sys.exit(f"error: there is no script {name}; choose from {', '.join(_SCRIPTS)}")
    # Only in this process: installed at the top level, `parse` would clash with PyPI's.
    sys.path[:0] = [str(folder), str(path.parent)]
    del sys.argv[0]
    runpy.run_path(str(path), run_name="__main__")


if __name__ == "__main__":
    main()
