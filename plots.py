"""The few kinds of figure that the scripts draw. Without matplotlib, each is skipped."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from config import notice

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a user's symbol such as $x$ stays text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
}
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]

Curves = Mapping[str, tuple[Sequence[float], Sequence[float]]]


def _can_draw(path: Path) -> bool:
    if not (found := find_spec("matplotlib") is not None):
        notice(f"{path.name} is not drawn: that needs `pip install matplotlib`")
    return found


@contextmanager
def _figure(path: Path, title: str, width: float, height: float) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, height), dpi=130, layout="constrained")
        figure.suptitle(title, wrap=True)
        yield figure
        figure.savefig(path)


def lines(path: Path, title: str, curves: Curves, x: str, y: str, log_y: bool = False) -> None:
    """One line for each named pair of (xs, ys). `x` and `y` label the axes."""
    if not _can_draw(path):
        return
    with _figure(path, title, 6.4, 3.8) as figure:
        axes = figure.subplots()
        axes.set_prop_cycle(color=_COLOURS)
        for name, (xs, ys) in curves.items():
            axes.plot(xs, ys, marker="o", markersize=3, label=name)
        axes.set(xlabel=x, ylabel=y, yscale="log" if log_y else "linear")
        if log_y:  # the default labels of a log axis are math text
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("{x:g}" if _ratio(axes.get_ylim()) < 10 else "")
        axes.grid(alpha=0.25)
        if len(curves) > 1:
            axes.legend(frameon=False)


def _ratio(limits: tuple[float, float]) -> float:
    return limits[1] / limits[0]
