import os
import shutil
import subprocess
import sys

from conftest import ROOT, TINY


def test_the_installed_package_trains_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "*venv")
    )
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", site, source], check=True, capture_output=True)
    assert {p.name for p in site.iterdir() if not p.name.endswith("-info")} == {"bin", "cfglab"}

    def cfglab(line):
        env = os.environ | {"PYTHONPATH": str(site)}
        words = [site / "bin/cfglab", *line.split()]
        return subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert "accuracy" in cfglab(f"train --preset demo {TINY} --steps 2").stdout
    (tmp_path / "mine.py").write_text("import sys, grammar; print(grammar.load(sys.argv[1]).cut)")
    assert cfglab("mine.py cfg3f").stdout == "50\n"
    assert cfglab("fly").stderr.startswith("error: there is no script fly")
