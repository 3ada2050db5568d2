"""The first paper's experiments at three scales, as flags of train.py. reproduce.py runs them.

To add a run to the report, or to change a size, edit a Scale. A finished run whose
settings then differ is refused, until its folder is deleted.

    python reproduce.py --preset laptop --print
"""

import itertools
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import robust
from cli import read_flags
from config import TrainConfig, train_config
from model import ATTENTION


class RobustGrid(NamedTuple):
    """A clean run, and one for each perturbation at each gamma."""

    flags: str
    gammas: list[float]
    samples: int


@dataclass(frozen=True)
class Scale:
    """The runs of one preset. A string holds flags of train.py, unless its comment says not."""

    inside: list[str]  # Results 2 to 9; the verdicts are on the first
    masked: list[str]
    compared: str  # what Figure 4, Appendix H and the sweeps of sizes share
    grammars: list[str]  # Figure 4's, by name, with the hardest last
    seeds: int  # for each of its cells
    widths: dict[str, int]  # of the kinds that need their own there, to be of equal size
    uniform: list[tuple[str, int, int]]  # Appendix H's kinds, heads and widths
    implicit: list[str]  # Result 10; each is trained without bags, and with the eight kinds of them
    robust: list[RobustGrid]  # Results 11 to 13; the verdicts are on the first
    families: list[str]  # Appendix G.2
    finite: list[str]  # Appendix A.3's control, with a finite training set
    sizes: list[tuple[int, int, int]]  # layers, heads and widths, for Figures 30 and 31
    dyck_sweeps: str  # flags of dyck.py, for its sweeps alone
    script_flags: dict[str, str]  # and of each other script, unless a job gives its own


_CFG3 = [f"cfg3{x}" for x in ("b", "i", "h", "g", "e1", "e2", "f")]
_FAMILIES = [f"cfg{family}{x}" for family in "890" for x in "abcde"]
_KINDS = ("rot", "rel", "abs", "pos", "uni")
_SNAPSHOTS = "--snapshots 200 600 2000 6000 20000 60000"  # for Figure 21
_PAPER = Scale(
    inside=[f"--data {g} --pos {pos} {_SNAPSHOTS}" for g in _CFG3 for pos in _KINDS]
    + [f"--data cfg9{x} --pos rot --held_out 50" for x in "abcde"],
    masked=[f"--data {g} --objective masked" for g in _CFG3],
    compared="",
    grammars=_CFG3,
    seeds=1,
    widths={},
    uniform=[("abs", 12, 768), ("uni", 8, 840), ("uni", 8, 1024)]
    + [("abs", 12, 936), ("abs", 8, 936), ("abs", 8, 1024)],
    implicit=[f"--data cfg3i --pos {pos}" for pos in ("rel", "rot", "abs", "pos", "uni")],
    robust=[RobustGrid("--data cfg3b --pos rel", [n / 10 for n in range(1, 11)], 2000)]
    + [RobustGrid(f"--data {g} --pos rel", [0.1, 0.5, 1], 2000) for g in ("cfg3i", "cfg3h")],
    families=[f"--data {g} --pos {pos} --held_out 50" for g in _FAMILIES for pos in ATTENTION],
    finite=[f"--data cfg3f --pos {pos} --train_tokens 100000000" for pos in ATTENTION],
    sizes=[(2, 4, 64), (4, 4, 64), (6, 4, 128), (6, 8, 256), (8, 8, 512), (12, 12, 768)],
    dyck_sweeps="--seeds 100 --steps 16000",
    script_flags={"evaluate": "--samples 20000", "probe": "--preset paper"},
)

_SMALL = "--preset gpt2_demo --samples 500"
_UNI = f"{_SMALL} --pos uni --dim 72"  # the kind with the cheapest steps
_DEEP = f"{_UNI} --layers 6 --context 288 --batch_size 4 --lr 0.005 --held_out 50"
_LONG = "--data cfg3b --context 384 --batch_size 4 --layers 4 --heads 2 --lr 0.005"
_LAPTOP = Scale(
    inside=["--preset gpt2_laptop"],
    masked=[f"{_SMALL} {_LONG} --objective masked"],
    compared=_SMALL,
    grammars=["demo", "demo3f"],
    seeds=2,
    widths={"rel": 60, "pos": 72, "uni": 72},
    uniform=[("abs", 4, 64), ("uni", 8, 72), ("uni", 8, 88)]
    + [("abs", 4, 80), ("abs", 8, 80), ("abs", 8, 88)],
    implicit=[f"{_UNI} --data mini --context 48 --batch_size 16 --steps 2000 --invalid_penalty 3"],
    robust=[RobustGrid(_UNI, [0.1, 0.5, 1], 500), RobustGrid("--preset laptop", [0.5], 300)],
    families=[
        f"{_DEEP} --data cfg8a --invalid_penalty 3 --steps 16000",
        f"{_DEEP} --data cfg9b --invalid_penalty 3 --steps 16000",
        f"{_DEEP} --data cfg0a --targets sampled --steps 7000",  # it is slow to parse
    ],
    finite=[],
    sizes=[],
    dyck_sweeps="",
    script_flags={"evaluate": "--samples 1000", "probe": "--steps 1000 --no-all_snapshots"},
)

_TINY = "--preset gpt2_demo --layers 1 --dim 32 --steps 20 --held_out 4 --samples 4"
_SMOKE = Scale(
    inside=[f"{_TINY} --block modern --canon --steps 150"],
    masked=[f"{_TINY} --objective masked"],
    compared=_TINY,
    grammars=["demo"],
    seeds=1,
    widths={},
    uniform=[("abs", 4, 32), ("uni", 8, 32)],
    implicit=[_TINY],
    robust=[RobustGrid(_TINY, [0.5], 4)],
    families=[f"{_TINY} --data cfg8a"],
    finite=[f"{_TINY} --targets sampled --train_tokens 1000"],
    sizes=[(1, 2, 32)],
    dyck_sweeps="--seeds 2 --hidden 4 10",
    script_flags={
        "evaluate": "--samples 50",
        "probe": "--steps 5 --samples 10",
        "attention_stats": "--samples 10",
        "dyck": "--sentences 400 --steps 10 --test_sentences 50",
    },
)
SCALES = {"smoke": _SMOKE, "laptop": _LAPTOP, "paper": _PAPER}


class Job(NamedTuple):
    group: str  # its experiment, by which the report finds it
    flags: str  # of train.py
    scripts: tuple[str, ...] = ("evaluate",)  # that follow, with any flags of their own

    @property
    def config(self) -> TrainConfig:
        return train_config(read_flags(TrainConfig, None, shlex.split(self.flags)))

    @property
    def name(self) -> str:
        """It depends on the run alone, so experiments that need the same run share its folder."""
        c = self.config
        parts = [
            Path(c.data).stem,
            "masked" if c.objective == "masked" else c.pos,
            f"{c.layers}x{c.heads}x{c.dim}",
            f"{c.steps}steps",
            f"{c.perturb}{c.gamma:g}" if c.perturb != "none" else "",
            f"implicit{c.implicit}" if c.implicit else "",
            "finite" if c.train_tokens else "",
            "overlapping" if c.overlapping else "",
            "nonuniform" if c.nonuniform else "",
            f"seed{c.seed}",
        ]
        return "-".join(filter(None, parts))


def jobs(s: Scale, treebank: str | None = None) -> list[Job]:
    """Every model, the slowest first."""
    found = [Job("inside", flags, ("evaluate", "probe", "attention_stats")) for flags in s.inside]
    found += [Job("masked", flags, ("probe",)) for flags in s.masked]
    for flags, gammas, samples in s.robust:
        noise = [f"--perturb {kind} --gamma {x:g}" for kind in robust.RATES for x in gammas]
        script = f"robust --samples {samples}"
        found += [Job("robust", f"{flags} {more}", (script,)) for more in ["", *noise]]
    for flags in s.implicit:
        bags = itertools.product((90, 300), ("", "--overlapping"), ("", "--nonuniform"))
        found.append(Job("implicit", flags))
        found += [Job("implicit", f"{flags} --implicit {n} {a} {b}") for n, a, b in bags]
    for g, pos, seed in itertools.product(s.grammars, ATTENTION, range(s.seeds)):
        width = f"--dim {s.widths[pos]}" if pos in s.widths else ""
        found.append(Job("kinds", f"{s.compared} --data {g} --pos {pos} {width} --seed {seed}"))
    for pos, heads, dim in s.uniform:
        shape = f"--pos {pos} --heads {heads} --dim {dim}"
        found.append(Job("uniform", f"{s.compared} --data {s.grammars[-1]} {shape}"))
    found += [Job("finite", flags) for flags in s.finite]
    few = ("evaluate --samples 1000",)  # a string of cfg0e takes most of a second to parse
    found += [Job("families", flags, few) for flags in s.families]
    for data in ["cfg3f", shlex.quote(treebank)] if treebank else ["cfg3f"]:
        shapes = ("--layers {} --heads {} --dim {}".format(*size) for size in s.sizes)
        found += [Job("sizes", f"{s.compared} --data {data} {shape}") for shape in shapes]
    return found
