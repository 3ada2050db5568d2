"""Put the experiments' results on one page, each beside the paper's figure and its control.

A section is shown only if every result that it reads is there and up to date. The page judges
nothing. To say what your runs show, write runs/PRESET/commentary.md: its first part opens the page,
and a part under `## 11` closes the section that `--only 11` names.

    python -m cfglab reproduce --out docs/results --page_only
"""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cfglab import files
from cfglab.cli import InputError
from cfglab.reproduce import attention, beyond, learning, levels, lstm, probes, robustness
from cfglab.reproduce.plan import Step
from cfglab.reproduce.tables import Found, Part


class Section(NamedTuple):
    heading: str
    write: Callable[[Found, Path], list[Part]]
    script: str  # whose results it reads
    groups: tuple[str, ...]  # of experiments.py. It needs the first, and can do without the others.

    def reads(self, step: Step) -> bool:
        return step.group in self.groups and step.command[0] in ("train", self.script)


_PROBED = ("inside", "short_fit")
_STATS = "attention_stats"
SECTIONS = {
    "1": Section("Result 1: accuracy", learning.accuracy, "evaluate", ("inside",)),
    "figure4": Section(
        "Figure 4: attention types", learning.attention_types, "evaluate", ("kinds", "finite")
    ),
    "2": Section("Result 2: diversity", learning.diversity, "evaluate", ("inside",)),
    "3": Section("Result 3: the distribution", learning.distribution, "evaluate", ("inside",)),
    "4": Section("Result 4: the tree in the last layer", probes.full_probe, "probe", _PROBED),
    "5": Section("Result 5: ancestors at NT ends", probes.local_probe, "probe", _PROBED),
    "masked": Section("Results 4 and 5: a masked LM", probes.masked_lm, "probe", ("masked",)),
    "6": Section(
        "Result 6: attention by distance", attention.by_distance, _STATS, ("inside", "absolute")
    ),
    "7": Section("Result 7: attention to NT ends", attention.to_ends, _STATS, ("inside",)),
    "8": Section("Result 8: from NT ends to NT ends", attention.ends_to_ends, _STATS, ("inside",)),
    "9": Section("Result 9: adjacent NT ends", attention.adjacent_ends, _STATS, ("inside",)),
    "10": Section("Result 10: implicit grammars", learning.implicit, "evaluate", ("implicit",)),
    "11": Section(
        "Result 11: perturbed data and robustness",
        robustness.robustness,
        "robust",
        ("robust", "control"),
    ),
    "12": Section("Result 12: the mode switch", robustness.mode_switch, "robust", ("robust",)),
    "13": Section("Result 13: low temperatures", robustness.temperature, "robust", ("robust",)),
    "G": Section(
        "Appendix G: other grammars", learning.other_grammars, "evaluate", ("families", "sizes")
    ),
    "H": Section(
        "Appendix H: uniform attention", learning.uniform_attention, "evaluate", ("uniform",)
    ),
    "lstm": Section("The LSTM study: brackets", lstm.study, "dyck", ("lstm",)),
    "levels": Section("Our own: what a level costs", levels.level_cost, "train", ("levels",)),
    "errors": Section("Our own: where the model errs", beyond.errors, "errors", ("beyond",)),
    "beliefs": Section("Our own: the exact belief", beyond.beliefs, "beliefs", ("beyond",)),
    "patching": Section("Our own: does it use the tree?", beyond.patching, "patching", ("beyond",)),
}

_SMOKE_WARNING = "**This is a smoke test. Its numbers mean nothing.**"
_HOW_TO_READ = """\
## How to read the tables

`cfglab reproduce --preset {preset}` made them, beside the figures of
[Allen-Zhu and Li](https://arxiv.org/abs/2305.13673) and
[Sennhauser and Berwick](https://arxiv.org/abs/1811.02611).
± is one model's 95% interval. A range in parentheses, after a median, is over seeds.

- *Accuracy* is the share of generated strings that are valid. *KL* is the next token's divergence
  from the grammar, in nats.
- An *NT* is a nonterminal, and an *NT end* its last token. NT2 is the level below the root.
- Attention is absolute (abs), relative (rel), rotary (rot), positional (pos) or uniform (uni).
- mini and demo are four and five levels of cfg3b; mini3f, demo3f and six3f, four to six
  of cfg3f."""
_MOST_LISTED = 3  # of a group's results that cannot be shown


def write(out: Path, preset: str, steps: list[Step]) -> Path:
    """Write out/report.md and out/figures. A fault in a section leaves them as they were."""
    commentary = _read_commentary(out / "runs" / preset / "commentary.md")
    blocks = ["# Results", _SMOKE_WARNING if preset == "smoke" else "", commentary.get("", "")]
    blocks.append(_HOW_TO_READ.format(preset=preset))
    with tempfile.TemporaryDirectory() as scratch:
        for name, section in SECTIONS.items():
            found, problems = _usable_runs(section, steps)
            blocks.append(f"## {section.heading}")
            if found[section.groups[0]]:
                blocks += map(_markdown, section.write(found, Path(scratch)))
                blocks += [*problems, commentary.get(name, "")]
            else:
                blocks += [problems[0], f"Run `cfglab reproduce --preset {preset} --only {name}`."]
        figures = {figure.name: figure.read_bytes() for figure in Path(scratch).iterdir()}

    path = out / "report.md"
    old_page = earlier_page(out)
    (out / "figures").mkdir(parents=True, exist_ok=True)
    for name, content in figures.items():
        files.write_bytes(out / "figures" / name, content)
    files.write_text(path, "\n\n".join(block for block in blocks if block) + "\n")
    for name in re.findall(r"\]\(figures/([^/\n]+)\)", old_page):
        if name not in figures:  # it would stand beside other numbers than its own
            (out / "figures" / name).unlink(missing_ok=True)
    return path


def earlier_page(out: Path) -> str:
    """The page that write() would replace. Anyone else's report.md is refused."""
    path = out / "report.md"
    if not path.exists():
        return ""
    text = path.read_text(encoding="utf-8", errors="replace")
    if not re.search(r"reproduce(\.py)? --preset \w+` (made them|wrote)", text):
        raise InputError(f"{path} was not written by reproduce; choose another --out")
    return text


def _usable_runs(section: Section, steps: list[Step]) -> tuple[Found, list[str]]:
    """Each group's folders, and a paragraph on each group that lacks a result and so has none."""
    found: Found = {}
    problems = []
    for group in section.groups:
        its_steps = [step for step in steps if step.group == group and section.reads(step)]
        unusable = [step for step in its_steps if step.reason]
        found[group] = [] if unusable else list(dict.fromkeys(step.folder for step in its_steps))
        if unusable:
            problems.append(_problem_text(unusable))
    return found, list(dict.fromkeys(problems))  # two groups may share a run


def _problem_text(unusable: list[Step]) -> str:
    stale = [step for step in unusable if step.result.exists()]
    if stale:
        opening = "**Out of date:**"
        phrases = [f"`{step.folder.name}/{step.result.name}` ({step.reason})" for step in stale]
    else:
        opening = "**Not run yet:**"
        phrases = list(dict.fromkeys(f"`{step.folder.name}`" for step in unusable))
    more = f", and {len(phrases) - _MOST_LISTED} more" if len(phrases) > _MOST_LISTED else ""
    return f"{opening} {', '.join(phrases[:_MOST_LISTED])}{more}."


def _read_commentary(path: Path) -> dict[str, str]:
    """Its parts, by their section's name. That of the opening is empty."""
    if not path.exists():
        return {}
    text = path.read_text(encoding="utf-8", errors="replace")
    opening, *rest = re.split(r"^## (.*)$", text, flags=re.MULTILINE)
    parts = {"": opening.strip()}
    for name, part in zip(map(str.strip, rest[::2]), rest[1::2], strict=True):
        if name not in SECTIONS:
            raise InputError(f"{path}: {name} is no section; choose from {', '.join(SECTIONS)}")
        parts[name] = part.strip()
    return parts


def _markdown(part: Part) -> str:
    if isinstance(part, str):
        return part
    return f"![{part.stem}](figures/{part.name})" if part.exists() else ""  # no matplotlib
