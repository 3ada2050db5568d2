"""Put the results of reproduce.py on one page, with a verdict on each of the papers' claims.

The claims_*.py files say what each section shows, and what it takes for a claim to hold. A section
is shown only if every result that it reads is there and up to date. If not, the page says why.

    python reproduce.py --preset smoke --only H
"""

import itertools
import os
import platform
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

import claims_brackets
import claims_inside as inside
import claims_learning as learning
import claims_robust as robust
import runs
from claims import Claim, Folders, Part, table


class Section(NamedTuple):
    heading: str
    groups: tuple[str, ...]  # of experiments.py, whose runs it reads
    write: Callable[[Folders, Path], list[Part]]

    @property
    def results(self) -> tuple[str, ...]:
        """The JSON files that it reads in each run's folder."""
        for names, results in _RESULTS.items():
            if self in [SECTIONS[name] for name in names]:
                return results
        return ("evaluate",)


_PROBED = ("inside", "masked")
SECTIONS = {
    "1": Section("Result 1: accuracy", ("inside", "kinds", "finite"), learning.accuracy),
    "2": Section("Result 2: diversity", ("inside",), learning.diversity),
    "3": Section("Result 3: the distribution", ("inside",), learning.distribution),
    "4": Section("Result 4: the tree in the last layer", _PROBED, inside.full_probe),
    "5": Section("Result 5: ancestors at NT ends", _PROBED, inside.local_probe),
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
_RESULTS = {
    ("4", "5"): ("probe",),
    ("6", "7", "8", "9"): ("attention_stats",),
    ("11", "12", "13"): ("robust",),
    ("lstm",): ("dyck", "dyck_sizes", "dyck_generalisation", "dyck_decoders", "dyck_transformer"),
}

_VERDICTS = {True: "held", False: "did not hold", None: "no verdict"}
_SMOKE_WARNING = "**This is a smoke test. Its numbers mean nothing.**"
_OPENING = """\
`python reproduce.py --preset {preset}` wrote this page, on {machine}, with torch {torch}.
The papers are Allen-Zhu and Li's [*Physics of Language Models, Part 1*][a], and Sennhauser and
Berwick's [*Evaluating the Ability of LSTMs to Learn Context-Free Grammars*][b].

Each verdict is computed, by a threshold that was fixed before the run; the LSTM study names two
exceptions. A claim that did not hold here may well hold at its paper's scale, which for the first
paper is 86 million parameters and 4.9 billion tokens. ± covers the 95% interval of one model's
score. Unless a section says otherwise, a number with a range in parentheses is a median over seeds.

- Accuracy is the share of a model's strings that the grammar can derive.
- KL is the divergence between the grammar's and the model's next token, in nats per token.
- An NT is a nonterminal, and an NT end is its last token. NT2 is the level below the root.
- The attention types are `abs` (absolute positions), `rel` (relative), `rot` (rotary), `pos`
  (weights that depend on position alone) and `uni` (uniform weights over a window).
- τ is the temperature, and γ is the share of the training strings that are perturbed.
- `demo`, `demo3f` and `mini` are the lower five or four levels of the paper's grammars.

cfglab's manual explains the methods.

[a]: https://arxiv.org/abs/2305.13673
[b]: https://arxiv.org/abs/1811.02611"""


def write(
    out: Path, preset: str, folders: Folders, out_of_date: Mapping[Path, str] | None = None
) -> Path:
    """Write out/report.md and out/figures. `folders` lists each group's runs.

    `out_of_date` says why a JSON file must not be shown, where only the caller can know: it was
    made with other flags, say. A fault in a section is raised, and leaves `out` as it was.
    """
    overview = []  # a row for each section
    body: list[Part] = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, section in SECTIONS.items():
            found = {group: folders.get(group, []) for group in section.groups}
            command = f"`python reproduce.py --preset {preset} --only {name}`"
            body.append(f"## {section.heading}")

            if not any(folder.exists() for group in found.values() for folder in group):
                overview.append([f"{section.heading} (not run)", "", "", ""])
                body.append(f"Not run yet: {command}.")
            elif problems := _problems(section, found, out_of_date or {}):
                overview.append([f"{section.heading} (**incomplete**)", "", "", ""])
                body.append(_incomplete_text(problems, command))
            else:
                claims, rest = _claims_and_rest(section.write(found, Path(scratch)))
                if preset == "smoke":
                    claims = [claim._replace(held=None) for claim in claims]
                overview.append([section.heading, *_counts(claims)])
                body += [*claims, *rest]
        _replace_figures(out, [part for part in body if isinstance(part, Path)])

    page = [
        "# Results",
        _SMOKE_WARNING if preset == "smoke" else "",
        _OPENING.format(preset=preset, machine=_machine(), torch=torch.__version__),
        table("section", list(_VERDICTS.values()), overview),
        *(_markdown(part, out) for part in body),
    ]
    path = out / "report.md"
    runs.write_text(path, "\n\n".join(block for block in page if block) + "\n")
    return path


# Whether a section can be shown


def _problems(section: Section, found: Folders, out_of_date: Mapping[Path, str]) -> list[str]:
    """A line for each result that is missing or out of date, or cannot be compared."""
    problems = []
    for group, folders in found.items():
        for folder, name in itertools.product(folders, section.results):
            path = folder / f"{name}.json"
            reason = out_of_date.get(path) or _unusable(folder, name, is_run=group != "lstm")
            if reason:
                problems.append(f"`{folder.name}/{path.name}`: {reason}")
    if problems:
        return list(dict.fromkeys(problems))  # two groups may share a run
    run_folders = [folder for group in found if group != "lstm" for folder in found[group]]
    return _differing_rules(run_folders)


def _unusable(folder: Path, name: str, is_run: bool) -> str | None:
    """Why a result must not be shown. One that merely lacks a record is taken as it is."""
    reason = runs.out_of_date(folder, name)
    if reason and reason != runs.NO_RECORD:
        return reason
    if is_run and not runs.is_finished(folder):
        return "its run is unfinished"
    return None


def _differing_rules(folders: list[Path]) -> list[str]:
    """The sections pool and compare runs by their grammar's name, so one name needs one grammar."""
    by_name: dict[str, dict[str, Path]] = defaultdict(dict)  # a run for each hash of the rules
    for folder in folders:
        g = runs.read_grammar(folder)
        by_name[g.name].setdefault(g.digest, folder)
    problems = []
    for name, versions in by_name.items():
        first, *others = versions.values()
        for other in others:
            problems.append(f"`{first.name}` and `{other.name}`: their rules for `{name}` differ")
    return problems


def _incomplete_text(problems: list[str], command: str) -> str:
    most_listed = 5
    lines = [f"- {problem}" for problem in problems[:most_listed]]
    if len(problems) > most_listed:
        lines.append(f"- and {len(problems) - most_listed} more")
    opening = f"**Incomplete.** These results cannot be shown. To mend that, run {command}."
    return opening + "\n\n" + "\n".join(lines)


# The page


def _claims_and_rest(parts: list[Part]) -> tuple[list[Claim], list[Part]]:
    claims = [part for part in parts if isinstance(part, Claim)]
    rest: list[Part] = [part for part in parts if not isinstance(part, Claim)]
    return claims, rest


def _counts(claims: list[Claim]) -> list[str]:
    """How many claims have each verdict."""
    verdicts = [claim.held for claim in claims]
    return [str(verdicts.count(verdict)) for verdict in _VERDICTS]


def _markdown(part: Part, out: Path) -> str:
    if isinstance(part, Claim):
        return (
            f"{part.text}: **{_VERDICTS[part.held]}**.\n\n"
            f"- The paper: {part.paper}.\n"
            f"- Ours: {part.ours}.\n"
            f"- It holds if {part.holds_if}."
        )
    if isinstance(part, str):
        return part
    if not (out / "figures" / part.name).exists():
        return f"*The figure `{part.name}` is missing. An analysis needs matplotlib to draw it.*"
    return f"![{part.stem.replace('_', ' ')}](figures/{part.name})"


def _replace_figures(out: Path, figures: list[Path]) -> None:
    """Copy these into out/figures, in place of those that the page there shows."""
    folder = out / "figures"
    folder.mkdir(parents=True, exist_ok=True)
    old_page = out / "report.md"
    if old_page.exists():
        shown = re.findall(r"\]\(figures/([^/\n]+)\)", old_page.read_text(encoding="utf-8"))
        for name in shown:
            (folder / name).unlink(missing_ok=True)
    for figure in figures:
        if figure.exists():
            shutil.copy(figure, folder)


def _machine() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    processor = platform.machine()
    cpuinfo = Path("/proc/cpuinfo")  # on Linux, it has a better name
    if cpuinfo.exists() and (match := re.search(r"model name\s*: (.*)", cpuinfo.read_text())):
        processor = match[1].strip()
    return f"{os.cpu_count()} CPU cores ({processor})"
