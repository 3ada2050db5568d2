"""Virtual environments that have this one's packages, but no cfglab until a test installs it.

They have no matplotlib either, since a plain install does not bring it.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from conftest import ROOT

SEVEN = ["grammar", "parse", "model", "train", "probe", "attention_stats", "robust"]


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.bin = folder / "bin"
        (self.site,) = folder.glob("lib/*/site-packages")
        for site in filter(lambda path: path.endswith("-packages"), sys.path):
            for package in Path(site).glob("*"):
                link = self.site / package.name
                left_out = "cfglab" in package.name or "matplotlib" in package.name
                if not left_out and not link.exists():
                    link.symlink_to(package)

    def run(self, program, *args, cwd, input=""):
        """What one of the environment's programs prints. A str is split, as a shell would."""
        words = [w for a in args for w in (a.split() if isinstance(a, str) else [a])]
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            [self.bin / program, *words],
            cwd=cwd,
            env=variables,
            input=input,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def install(self, *source):
        pip = "-m pip install --no-deps --no-build-isolation --no-index --no-compile"
        self.run("python", pip, *source, cwd=self.bin)


def fork(folder):
    """A copy of the working tree, as far as a build reads it."""
    shutil.copytree(ROOT / "cfglab", folder / "cfglab")
    for name in ["pyproject.toml", "README.md", "LICENSE", ".gitignore"]:
        shutil.copy(ROOT / name, folder)
    for name in SEVEN:
        shutil.copy(ROOT / f"{name}.py", folder)
    return folder


def add_code(path, code):
    """Edit a script: the code goes after all its definitions, and before it calls main()."""
    definitions, guard, call = path.read_text().partition('\nif __name__ == "__main__":')
    path.write_text(definitions + "\n" + code + guard + call)
