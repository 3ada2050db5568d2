"""Random layered grammars, and the paper's families of them (Appendices A.1 and G.2).

These have the paper's shapes, but are not its draws. Only random.Random(seed).random() is used,
which Python keeps the same in every version, so a seed gives one grammar everywhere.

    python grammar.py --sizes 1 3 3 3 3 --degrees 2 3 --lengths 2 3 --seed 1
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from notation import InputError, PlainRule, Symbol

_T = TypeVar("_T")


@dataclass(frozen=True)
class Shape:
    sizes: tuple[int, ...]  # symbols on each level, from the root to the terminals
    degrees: tuple[int, ...] = (2,)  # each symbol's number of rules is one of these
    lengths: tuple[int, ...] = (2, 3)  # and each rule's length one of these
    seed: int = 0
    distinct: bool = False  # no symbol stands twice in a row
    one_unary: bool = False  # one rule on each level has length 1


_DEGREES = {"a": (2,), "b": (2,), "c": (2, 3), "d": (3,), "e": (3, 4)}
_CFG9_SEEDS = {"a": 0, "b": 0, "c": 5, "d": 53, "e": 118}  # the first whose parses are 95% unique
_CFG0_WIDEST = {"a": 4, "b": 4, "c": 6, "d": 11, "e": 11}
SHAPES = {
    "cfg3e1": Shape((1, 3, 9, 27, 81, 27, 9), (3,)),
    "cfg3e2": Shape((1, 3, 9, 27, 27, 9, 4), (3,)),
    **{
        f"cfg8{x}": Shape((1, 3, 3, 3, 3, 3, 4 if x in "de" else 3), d, (1, 2, 3), 0, x == "a")
        for x, d in _DEGREES.items()
    },
    **{
        f"cfg9{x}": Shape((1, 4, 4, 4, 4, 4, 4), d, (2, 3), _CFG9_SEEDS[x], x == "a", True)
        for x, d in _DEGREES.items()
    },
    **{
        f"cfg0{x}": Shape(
            tuple(min(n, _CFG0_WIDEST[x]) for n in range(1, 12)), d, (1, 2), 0, x == "a"
        )
        for x, d in _DEGREES.items()
    },
}


def draw(shape: Shape) -> list[PlainRule]:
    """Uniform rules that use every symbol, with no right-hand side twice on a level."""
    if len(shape.sizes) < 2 or shape.sizes[0] != 1:
        raise InputError("--sizes begins with 1, for the root, and ends with the terminals")
    if sum(shape.sizes) * max(shape.degrees) * max(shape.lengths) > 100_000:
        raise InputError("that grammar would be too large; lower --sizes, --degrees or --lengths")
    rng, numbers = random.Random(shape.seed), itertools.count(1)
    levels = [  # numbered from the terminals up, as the paper's are
        [Symbol(str(next(numbers)), height == 0) for _ in range(size)]
        for height, size in enumerate(reversed(shape.sizes))
    ][::-1]
    rules = []
    for number, (upper, lower) in enumerate(itertools.pairwise(levels), 1):
        for _ in range(20):
            heads = [a.name for a in upper for _ in range(_pick(shape.degrees, rng))]
            if sides := _sides(shape, len(heads), lower, rng):
                rules += [PlainRule(a, rhs, 1.0) for a, rhs in zip(heads, sides, strict=True)]
                break
        else:
            raise InputError(
                f"found no different rules for level {number} that use all of level {number + 1}; "
                "change --sizes, --degrees or --lengths"
            )
    return rules


def _sides(
    shape: Shape, count: int, symbols: list[Symbol], rng: random.Random
) -> list[tuple[Symbol, ...]] | None:
    sides: dict[tuple[Symbol, ...], None] = {}
    unused = sorted(symbols, key=lambda _: rng.random())  # these are dealt out first
    for _ in range(20 * count + 100):
        length = 1 if shape.one_unary and not sides else _pick(shape.lengths, rng)
        rhs = tuple(unused.pop() if unused else _pick(symbols, rng) for _ in range(length))
        if shape.distinct and any(a == b for a, b in itertools.pairwise(rhs)):
            continue
        sides[rhs] = None
        if len(sides) == count:
            complete = len({b for rhs in sides for b in rhs}) == len(symbols)
            return sorted(sides, key=lambda _: rng.random()) if complete else None
    return None


def _pick(options: Sequence[_T], rng: random.Random) -> _T:
    return options[int(rng.random() * len(options))]
