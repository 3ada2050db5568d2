"""Put the results of reproduce.py on one page, with a verdict on each of the papers' claims.

The claims_*.py files say what each section shows, and what it takes for a claim to hold. A section
is written only if every result that it reads is there and up to date. If its results are merely not
there, it keeps the text that it had. Otherwise the page says what is wrong.

    python -m cfglab reproduce --preset smoke --only H
    python -m cfglab reproduce --out docs/results --page_only
"""

import itertools
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import claims_inside as inside
import claims_learning as learning
import claims_robust as robust

from cfglab import files, runs
from cfglab.reproduce import _findings, claims_brackets
from cfglab.reproduce.claims import Claim, Finding, Folders, Part, table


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


SECTIONS = {
    "1": Section("Result 1: accuracy", ("inside",), learning.accuracy),
    "figure4": Section("Figure 4: attention types", ("kinds", "finite"), learning.attention_types),
    "2": Section("Result 2: diversity", ("inside",), learning.diversity),
    "3": Section("Result 3: the distribution", ("inside",), learning.distribution),
    "4": Section("Result 4: the tree in the last layer", ("inside",), inside.full_probe),
    "5": Section("Result 5: ancestors at NT ends", ("inside",), inside.local_probe),
    "masked": Section("Results 4 and 5: a masked LM", ("inside", "masked"), inside.masked_lm),
    "6": Section("Result 6: attention by distance", ("inside", "absolute"), inside.by_distance),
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
    "errors": Section("Our own: where the model errs", ("beyond",), _findings.errors),
    "beliefs": Section("Our own: the exact belief", ("beyond",), _findings.beliefs),
    "patching": Section("Our own: does it use the tree?", ("beyond",), _findings.patching),
}
_RESULTS = {
    ("4", "5"): ("evaluate", "probe"),
    ("masked",): ("probe",),
    ("6", "7", "8", "9"): ("evaluate", "attention_stats"),
    ("errors",): ("errors",),
    ("beliefs",): ("beliefs",),
    ("patching",): ("patching",),
    ("11", "12", "13"): ("robust",),
    ("lstm",): ("dyck", "dyck_sizes", "dyck_generalisation", "dyck_decoders", "dyck_transformer"),
}

# The page opens with the first claim and the first figure of each of these sections.
_HEADLINES = ("figure4", "7", "errors")

_VERDICTS = {True: "shown", False: "differs", None: "not tested at this scale"}
_ANSWERS = {True: "yes", False: "no", None: "undecided"}  # for our own findings
_KEPT = "*This section is kept from an earlier page, since its results are not here."
_SMOKE_WARNING = "**This is a smoke test. Its numbers mean nothing.**"
_OPENING = """\
This page sets small models beside the claims of Allen-Zhu and Li's
[*Physics of Language Models, Part 1*][a], and of Sennhauser and Berwick's
[*Evaluating the Ability of LSTMs to Learn Context-Free Grammars*][b].
`python -m cfglab reproduce --preset {preset}` wrote it."""
_WHAT_WE_TRAIN = """\
A GPT trains on a grammar's strings alone, and never sees their parse trees. An *NT* is a
nonterminal, a node of such a tree, and an *NT end* is its last token. *KL* is how far the model's
next token is from the grammar's, so lower is better."""
_HOW_TO_READ = """\
Each verdict is computed by a threshold. A section says so if one was changed after seeing results.

- **Shown**: our result meets the threshold.
- **Differs**: it does not, though the model has learned its task and the method passes on ideal
  input. The claim may still hold at the first paper's 86 million parameters and 4.9 billion tokens.
- **Not tested at this scale**: these runs cannot decide it. The claim says what it would need.

± covers the 95% interval of one model's score. Unless a section says otherwise, a number with a
range in parentheses is a median over seeds.

- Accuracy is the share of a model's strings that the grammar can derive.
- KL is the divergence between the grammar's and the model's next token, in nats per token.
- An NT is a nonterminal, and an NT end is its last token. NT2 is the level below the root.
- The attention types are `abs` (absolute positions), `rel` (relative), `rot` (rotary), `pos`
  (weights that depend on position alone) and `uni` (uniform weights over a window).
- A token's ancestors are the NTs above it, and a boundary is an NT end. A probe is a linear map
  that guesses those from the model's states. The full probe reads the states of the whole string,
  the tridiagonal one those within one token, and the diagonal one only the token's own.
- B is an attention weight, less the mean weight at the same distance.
- p(a, i) is the chance that the NT a is above position i. A collision is an NT's expansion that
  occurs twice in a sample.
- A bag is a set of tokens, any of which stands for one terminal.
- τ is the temperature, and γ is the share of the training strings that are perturbed. `t_random`
  changes tokens at random. `nt_random` and `nt_deterministic` change the NTs just above them.
  A model is in the clean mode while it writes without such mistakes.
- An LSTM's split leaves some distances or depths out of training: every other one (regular), a
  random half (random), or the high ones (extrapolation). The demand is the number of units needed.
  A character is relevant if it is a bracket that is still open.
- SOAP is an optimiser, and exact targets are the parser's distribution of the next token. Windows
  are how rows are cut from the strings. The modern block and Canon layers learn faster than the
  paper's GPT-2 block.
- `demo` and `mini` are five and four levels of cfg3b; `demo3f` and `mini3f` are those of cfg3f.

cfglab's manual explains the methods: see `inside.md` for Results 2 to 9, `robustness.md` for 10 to
13, `brackets.md` for the LSTMs, and `beyond.md` for our own analyses.

[a]: https://arxiv.org/abs/2305.13673
[b]: https://arxiv.org/abs/1811.02611"""


def write(
    out: Path,
    preset: str,
    folders: Folders,
    out_of_date: Mapping[Path, str] | None = None,
    *,
    renew: Collection[str] = tuple(SECTIONS),
) -> Path:
    """Write out/report.md and out/figures. `folders` lists each group's runs.

    `out_of_date` says why a JSON file must not be shown, where only the caller can know: it was
    made with other flags, say. A section outside `renew` may keep its text. A fault in a section is
    raised, and leaves `out` as it was.
    """
    path = out / "report.md"
    old_page = path.read_text(encoding="utf-8") if path.exists() else ""
    fresh: dict[str, list[Part]] = {}  # the sections that have their results
    others: dict[str, str] = {}  # the text of the rest

    with tempfile.TemporaryDirectory() as scratch:
        for name, section in SECTIONS.items():
            found = {group: folders.get(group, []) for group in section.groups}
            problems = _problems(section, found, out_of_date or {})
            if any(found.values()) and not problems:
                fresh[name] = section.write(found, Path(scratch))
                continue
            command = f"`python -m cfglab reproduce --preset {preset} --only {name}`"
            begun = _was_begun(section, found)
            only_missing = not begun or all(problem.endswith(runs._MISSING) for problem in problems)
            kept = _kept_text(old_page, preset, section.heading, command)
            if only_missing and kept and name not in renew:
                others[name] = kept
            elif not begun:
                others[name] = f"Not run yet: {command}."
            else:
                others[name] = _incomplete_text(problems, command)

        figures = [part for parts in fresh.values() for part in parts if isinstance(part, Path)]
        _replace_figures(out, figures, old_page, keep=_figures_on("\n".join(others.values())))

    if preset == "smoke":
        fresh = {name: list(map(_without_verdict, parts)) for name, parts in fresh.items()}
    texts = others | {name: _section_text(parts, out) for name, parts in fresh.items()}
    page = [
        "# Results",
        _SMOKE_WARNING if preset == "smoke" else "",
        _OPENING.format(preset=preset),
        "## What was found",
        *_summary(fresh, out),
        table("section", list(_VERDICTS.values()), [_counts(n, texts[n]) for n in SECTIONS]),
        _folded("How to read this page", _HOW_TO_READ),
        *(f"## {section.heading}\n\n{texts[name]}" for name, section in SECTIONS.items()),
    ]
    files.write_text(path, "\n\n".join(block for block in page if block) + "\n")
    return path


# Whether a section can be shown


def _was_begun(section: Section, found: Folders) -> bool:
    """Whether any of its own runs was. The main model, which many share, does not count."""
    own_groups = [group for group in section.groups if group != "inside"] or ["inside"]
    return any(folder.exists() for group in own_groups for folder in found[group])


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


def _kept_text(old_page: str, preset: str, heading: str, command: str) -> str:
    """What a page of the same preset showed in this section; empty if it showed no results."""
    _, _, rest = old_page.partition(f"\n## {heading}\n\n")
    text = rest.split("\n## ")[0].strip()
    if f"--preset {preset}`" not in old_page or text.startswith(("Not run", "**Incomplete")):
        return ""
    if not text or text.startswith(_KEPT):
        return text
    note = f"{_KEPT} To renew it, run {command}."
    if re.search(r"\*\*(held|did not hold)\*\*", text):  # a page of version 0.1
        note += ' It has older rules, under which "did not hold" may only mean too little training.'
    return f"{note}*\n\n{text}"


# The page


def _summary(fresh: dict[str, list[Part]], out: Path) -> list[str]:
    """The headlines with their figures, and then each claim that differs."""
    blocks = [_WHAT_WE_TRAIN]
    for name in _HEADLINES:
        claims = [part for part in fresh.get(name, []) if isinstance(part, Claim)]
        figures = [part for part in fresh.get(name, []) if isinstance(part, Path)]
        if claims and claims[0].held:
            blocks.append(f"{claims[0].text}. {_link(name)}")
            blocks += [_markdown(figure, out) for figure in figures[:1]]

    differing = [line for name, parts in fresh.items() for line in _differing(name, parts)]
    if differing:
        blocks += [
            "The papers make these claims, and our models do not bear them out:",
            "\n".join(differing),
        ]
    return blocks


def _differing(name: str, parts: list[Part]) -> list[str]:
    """A line for each of a section's claims that differs, or one for them all if they are many."""
    most_listed = 3
    claims = [part for part in parts if type(part) is Claim]
    texts = [claim.text for claim in claims if claim.held is False]
    if len(texts) > most_listed:
        others = f"{len(texts) - 1} more of that section's {len(claims)} claims differ too"
        return [f"- {texts[0]}. {_link(name)} {others}."]
    return [f"- {text}. {_link(name)}" for text in texts]


def _link(name: str) -> str:
    heading = SECTIONS[name].heading
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"([{heading.split(':')[0]}](#{anchor}))"


def _counts(name: str, text: str) -> list[str]:
    """A section's row of the overview: how many of its claims have each verdict."""
    label = SECTIONS[name].heading
    remarks = {"Not run": " (not run)", "**Incomplete": " (**incomplete**)", _KEPT: " (kept)"}
    label += "".join(remark for start, remark in remarks.items() if text.startswith(start))
    counts = [text.count(f": **{verdict}**.") for verdict in _VERDICTS.values()]
    return [label, *(str(count) if any(counts) else "" for count in counts)]


def _without_verdict(part: Part) -> Part:
    return part._replace(held=None) if isinstance(part, Claim) else part


def _section_text(parts: list[Part], out: Path) -> str:
    """The claims, the first figure, the first table, and our findings. The rest is folded."""
    claims = [part for part in parts if type(part) is Claim]
    findings = [part for part in parts if isinstance(part, Finding)]
    figures = [part for part in parts if isinstance(part, Path)]
    tables = [part for part in parts if isinstance(part, str) and part.startswith("|")]
    shown: list[Part] = [*claims, *figures[:1], *tables[:1]]
    if findings:
        shown += ["Our own tests, which the paper does not make:", *findings]

    text = "\n\n".join(_markdown(part, out) for part in shown)
    rest = [_markdown(part, out) for part in parts if part and part not in shown]
    if len(rest) > 1:
        return text + "\n\n" + _folded("The runs, and more results", "\n\n".join(rest))
    return "\n\n".join([text, *rest])


def _folded(title: str, text: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{text}\n\n</details>"


def _markdown(part: Part, out: Path) -> str:
    if isinstance(part, Finding):
        return (
            f"- {part.text}: **{_ANSWERS[part.held]}**. Ours: {part.ours}. Yes if {part.holds_if}."
        )
    if isinstance(part, Claim):
        return (
            f"{part.text}: **{_VERDICTS[part.held]}**.\n\n"
            f"- The paper: {part.paper}.\n"
            f"- Ours: {part.ours}.\n"
            f"- It is shown if {part.holds_if}."
        )
    if isinstance(part, str):
        return part
    if not (out / "figures" / part.name).exists():
        return f"*The figure `{part.name}` is missing. An analysis needs matplotlib to draw it.*"
    return f"![{part.stem.replace('_', ' ')}](figures/{part.name})"


def _figures_on(page: str) -> set[str]:
    return set(re.findall(r"\]\(figures/([^/\n]+)\)", page))


def _replace_figures(out: Path, figures: list[Path], old_page: str, keep: set[str]) -> None:
    """Copy these into out/figures, in place of those that the old page shows."""
    folder = out / "figures"
    folder.mkdir(parents=True, exist_ok=True)
    # Where a folder's JSON files alone were kept, the page has the only copy of a figure.
    only_copies = {
        figure.name
        for figure in figures
        if any(figure.parent.glob("*.json")) and not runs.is_started(figure.parent)
    }
    for name in _figures_on(old_page) - keep - only_copies:
        (folder / name).unlink(missing_ok=True)
    for figure in figures:
        if figure.exists():
            shutil.copy(figure, folder)
