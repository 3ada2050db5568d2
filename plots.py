"""The few kinds of figure and table that the scripts show. Figures need matplotlib."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from importlib.util import find_spec
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from cli import InputError, notice

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a user's symbol such as $x$ stays text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 10,
}
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_P = ParamSpec("_P")

Curves = Mapping[str, tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]]


class Grid(NamedTuple):
    """A heat map's numbers, of which NaN stays blank. An empty label is left out."""

    values: Any  # (rows, columns)
    rows: Sequence[object]
    columns: Sequence[object]
    texts: Sequence[Sequence[str]] | None = None  # to show in the cells, in place of the values


def checked_path(name: str | Path) -> Path:
    """A user's name for a figure, refused before any work if it cannot be written."""
    path = Path(name)
    if path.suffix.lower() not in (".png", ".pdf", ".svg") or not path.parent.is_dir():
        raise InputError(f"{path}: a figure is a .png, .pdf or .svg file, in a folder that exists")
    return path


def _optional(draw: Callable[_P, None]) -> Callable[_P, None]:
    @wraps(draw)
    def drawn_if_possible(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if find_spec("matplotlib"):
            draw(*args, **kwargs)
        else:
            notice("a figure is not drawn: that needs `pip install matplotlib`")

    return drawn_if_possible


@contextmanager
def _figure(path: Path, title: str, width: float, height: float) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        dpi = min(130, 5000 / max(width, height))
        figure = Figure(figsize=(max(width, 6.4), height), dpi=dpi, layout="constrained")
        figure.suptitle(title, wrap=True)
        yield figure
        figure.savefig(path)


def _panels(figure: Any, names: Sequence[str], across: int) -> list[Any]:
    down = math.ceil(len(names) / across)
    return [figure.add_subplot(down, across, i, title=name) for i, name in enumerate(names, 1)]


@_optional
def lines(
    path: Path,
    title: str,
    panels: Mapping[str, Curves],
    x: str | None,
    y: str,
    log_x: bool = False,
    log_y: bool = False,
    paired: bool = False,
) -> None:
    """A panel for each name, with a line for each named pair of (xs, ys).

    x and y are labels; without x, a panel's name is. Paired lines share colours, two by two.
    """
    across = min(len(panels), 3 if len(panels) != 4 else 2)
    height = 0.6 + 3.2 * math.ceil(len(panels) / across)
    with _figure(path, title, 4.6 * across, height) as figure:
        for axes, curves in zip(_panels(figure, [*panels], across), panels.values(), strict=True):
            for i, (name, (xs, ys)) in enumerate(curves.items()):
                colour, dashes = divmod(i, 2) if paired else (i, i // len(_COLOURS))
                style = ["-", "--", ":", "-."][dashes % 4] + ("o" if len(xs) < 60 else "")
                axes.plot(xs, ys, style, color=_COLOURS[colour % len(_COLOURS)], ms=3, label=name)
            panel = axes.get_title()
            axes.set(xlabel=x or panel, ylabel=y, title=panel if x else "")
            axes.set(xscale="log" if log_x else "linear", yscale="log" if log_y else "linear")
            for axis in compress([axes.xaxis, axes.yaxis], [log_x, log_y]):
                low, high = axis.get_view_interval()  # a log axis's own labels are math text
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("{x:g}" if high < 30 * low else "")
            axes.grid(alpha=0.25)
            if len(curves) > 1:
                axes.legend(frameon=False, fontsize=8)


@_optional
def heat_maps(
    path: Path,
    title: str,
    panels: Mapping[str, Grid],
    x: str,
    y: str,
    unit: str,
    style: str = ".1f",
    limits: tuple[float, float] | None = None,
    across: int = 3,
) -> None:
    """Heat maps on one colour scale, labelled `unit`. Cells show numbers unless style is ""."""
    grids = [np.array(grid.values, float) for grid in panels.values()]
    known = np.concatenate([grid[np.isfinite(grid)] for grid in grids] + [np.zeros(1)])
    reach = float(abs(known).max()) or 1.0
    low, high = limits or (-reach if known.min() < 0 else 0, reach)
    rows, columns = np.max([grid.shape for grid in grids], 0)
    label = max(len(str(row)) for grid in panels.values() for row in grid.rows)
    longest = max(
        [len(t) for grid in panels.values() for row in grid.texts or () for t in row] + [6]
    )
    cell = 0.1 + 0.065 * longest
    width = 0.7 + 0.08 * label + (cell * columns if style else np.clip(0.25 * columns, 1.5, 5))
    height = 1.0 + (0.27 * rows if style else np.clip(0.17 * rows, 1.3, 5))
    across = min(across, len(panels))
    size = (across * width + 1.2, math.ceil(len(panels) / across) * height + 0.7)
    with _figure(path, title, *size) as figure:
        every = _panels(figure, [*panels], across)
        for axes, values, grid in zip(every, grids, panels.values(), strict=True):
            look = {"cmap": "RdBu_r" if low < 0 else "viridis", "vmin": low, "vmax": high}
            image = axes.imshow(values, aspect="auto", interpolation="nearest", **look)
            for axis, labels in ((axes.xaxis, grid.columns), (axes.yaxis, grid.rows)):
                shown = {i: str(label) for i, label in enumerate(labels) if label != ""}
                axis.set_ticks([*shown], [*shown.values()], fontsize=8)
            axes.set(xlabel=x, ylabel=y)
            for i, j in np.argwhere(np.isfinite(values)) if style else ():
                text = grid.texts[i][j] if grid.texts else format(values[i, j], style)
                light = np.dot(image.to_rgba(values[i, j])[:3], (0.3, 0.6, 0.1)) > 0.5
                axes.text(j, i, text, ha="center", va="center", size=7.5, c="k" if light else "w")
        figure.colorbar(image, ax=every, label=unit, aspect=30, fraction=0.3 / size[0])


def table(corner: str, grid: Grid, style: str = ".1f") -> str:
    """A Grid as text, with `corner` above its rows' labels."""
    if (texts := grid.texts) is None:
        texts = [["" if np.isnan(v) else format(v, style) for v in row] for row in grid.values]
    rows = [[corner, *map(str, grid.columns)]]
    rows += [[str(label), *row] for label, row in zip(grid.rows, texts, strict=True)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = (
        row[0].ljust(first) + "".join(map(str.rjust, row[1:], [w + 2 for w in widths]))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def markdown(corner: str, grid: Grid, align: str = "--:") -> str:
    """A Grid's texts as a Markdown table."""
    rows = [[corner, *grid.columns]]
    rows += [[label, *row] for label, row in zip(grid.rows, grid.texts or (), strict=True)]
    cells = ([str(cell).replace("|", r"\|") for cell in row] for row in rows)
    head, *body = (f"| {' | '.join(row)} |" for row in cells)
    return "\n".join([head, "|---|" + f"{align}|" * len(grid.columns), *body])


def sparse_labels(n: int, every: int, first: int = 0) -> list[object]:
    """Labels for a long axis that counts from `first`: only the multiples of `every`."""
    return [i if i % every == 0 else "" for i in range(first, first + n)]


@_optional
def tree(
    path: Path,
    title: str,
    nodes: Sequence[tuple[str, int, int, int]],
    attention: np.ndarray | None = None,
) -> None:
    """A parse, from (name, depth, start, end) in pre-order: each symbol spans its tokens.

    A (length, length) attention pattern is drawn beneath it, with the keys under their tokens.
    """
    n, depth = max(nodes[0][3], 1), max(node[1] for node in nodes) + 1
    longest = max((len(name) for name, _, start, end in nodes if end - start == 1), default=1)
    width, height = 1.5 + n * (0.04 + 0.06 * longest), 0.3 * depth
    below = [] if attention is None else [min(0.5 * width, 9) + 1]
    with _figure(path, title, width, height + sum(below) + 0.9) as figure:
        top, *rest = figure.subplots(
            1 + len(below), sharex=True, squeeze=False, height_ratios=[height, *below]
        )[:, 0]
        for name, d, start, end in nodes:
            colour = _COLOURS[d % 6]
            top.barh(d, end - start, 0.85, start + 0.5, color=colour, alpha=0.4, ec="w")
            top.text((start + end + 1) / 2, d, name, ha="center", va="center", size=7)
        top.set(xlim=(0.5, n + 0.5), ylim=(depth - 0.5, -0.5), ylabel="level")
        top.set_yticks(range(depth), range(1, depth + 1), fontsize=8)
        top.xaxis.get_major_locator().set_params(integer=True)
        if attention is None:
            top.set(xlabel="position")
        else:
            box = (0.5, len(attention) + 0.5, len(attention) + 0.5, 0.5)
            image = rest[0].imshow(attention**0.5, "Greys", extent=box, aspect="auto")
            for end in {end for _, d, _, end in nodes if d == 2}:
                rest[0].axvline(end, color=_COLOURS[2], lw=0.6, ls=":")
            rest[0].set(xlabel="position of the key", ylabel="position of the query")
            figure.colorbar(image, label="square root of the weight; dotted: level 3's ends")
