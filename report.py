"""Put the finished runs of reproduce.py into one page, with a verdict on each claim.

The claims_*.py files say what each section shows, and what it takes for a claim to hold.

    python reproduce.py --preset smoke --only H
"""

import os
import platform
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import claims_brackets
import claims_inside as inside
import claims_learning as learning
import claims_robust as robust
import plots
import runs
from claims import Claim, Folders, Part
from plots import Grid


class Section(NamedTuple):
    heading: str
    groups: tuple[str, ...]  # the experiments that it reads
    write: Callable[[Folders, Path], list[Part]]


SECTIONS = {
    "1": Section("Result 1: accuracy", ("inside", "kinds", "finite"), learning.accuracy),
    "2": Section("Result 2: diversity", ("inside",), learning.diversity),
    "3": Section("Result 3: the distribution", ("inside",), learning.distribution),
    "4": Section("Result 4: the tree in the last layer", ("inside", "masked"), inside.full_probe),
    "5": Section("Result 5: ancestors at NT ends", ("inside", "masked"), inside.local_probe),
    "6": Section("Result 6: attention by distance", ("inside",), inside.by_distance),
    "7": Section("Result 7: attention to NT ends", ("inside",), inside.to_ends),
    "8": Section("Result 8: from NT ends to NT ends", ("inside",), inside.ends_to_ends),
    "9": Section("Result 9: adjacent NT ends", ("inside",), inside.adjacent_ends),
    "10": Section("Result 10: implicit grammars", ("implicit",), learning.implicit),
    "11": Section("Result 11: perturbed data and robustness", ("robust",), robust.robustness),
    "12": Section("Result 12: the mode switch", ("robust",), robust.mode_switch),
    "13": Section("Result 13: low temperatures", ("robust",), robust.temperature),
    "G": Section("Appendix G: other grammars", ("families", "sizes"), learning.other_grammars),
    "H": Section("Appendix H: uniform attention", ("uniform",), learning.uniform_attention),
    "lstm": Section("The LSTM study: brackets", ("lstm",), claims_brackets.study),
}
_VERDICTS = {True: "held", False: "**did not hold**", None: "no verdict"}
_OPENING = """# Results

{note}`python reproduce.py --preset {preset}` wrote this page, on {machine}, with torch {torch}.
The papers are Allen-Zhu and Li's [*Physics of Language Models, Part 1*][a], and Sennhauser and
Berwick's [*Evaluating the Ability of LSTMs to Learn Context-Free Grammars*][b].

Each verdict is computed, by a threshold that was fixed before the run; the LSTM study names two
exceptions. A claim that did not hold here may well hold at its paper's scale, which for the first
paper is 86 million parameters and 4.9 billion tokens. ± covers the 95% interval of one model's
score. Unless a section says otherwise, a figure with a range in parentheses is a median over seeds.

KL is in nats a token. NT2 is the level of nonterminals below the root, τ is the temperature, and γ
is the share of the training strings that are perturbed. `demo`, `demo3f` and `mini` are the lower
five or four levels of the paper's grammars. cfglab's manual explains the methods.

[a]: https://arxiv.org/abs/2305.13673
[b]: https://arxiv.org/abs/1811.02611"""


def write(out: Path, preset: str, folders: Folders) -> Path:
    """Write out/report.md and out/figures. `folders` lists each experiment's runs."""
    (figures := out / "figures").mkdir(parents=True, exist_ok=True)
    body, summary = [], []
    for name, section in SECTIONS.items():
        try:
            parts = section.write({g: folders.get(g, []) for g in section.groups}, figures)
        except FileNotFoundError:
            parts = [f"Not run yet: `python reproduce.py --preset {preset} --only {name}`."]
        found = [part for part in parts if isinstance(part, Claim)]
        if preset == "smoke":
            found = [claim._replace(held=None) for claim in found]
        counts = Counter(_VERDICTS[claim.held].strip("*") for claim in found)
        summary.append([", ".join(f"{n} {verdict}" for verdict, n in counts.items()) or "not run"])
        body += [f"## {section.heading}", _claims_table(found) if found else ""]
        body += [_shown(part, figures) for part in parts if not isinstance(part, Claim)]
    note = "**This is a smoke test. Its numbers mean nothing.**\n\n" if preset == "smoke" else ""
    opening = _OPENING.format(note=note, preset=preset, machine=_machine(), torch=torch.__version__)
    overview = Grid(None, [s.heading for s in SECTIONS.values()], ["its claims"], summary)
    page = [opening, plots.markdown("section", overview, ":--"), *body]
    runs.write_text(path := out / "report.md", "\n\n".join(filter(None, page)) + "\n")
    return path


def _claims_table(found: list[Claim]) -> str:
    cells = [[c.paper, c.ours, c.holds_if, _VERDICTS[c.held]] for c in found]
    columns = ["the paper", "ours", "holds if", "at this scale"]
    return plots.markdown("claim", Grid(None, [c.text for c in found], columns, cells), ":--")


def _shown(part: str | Path, figures: Path) -> str:
    """Text as it is, and a figure as a link to its copy. Without matplotlib there are none."""
    if isinstance(part, str):
        return part
    if not part.exists():
        return ""
    if part.parent != figures:
        shutil.copy(part, figures)
    return f"![{part.stem.replace('_', ' ')}](figures/{part.name})"


def _machine() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return f"{os.cpu_count()} CPU cores ({names[0] if names else platform.machine()})"
