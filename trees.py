"""Parse trees: the best one, how many there are, and how far a string is from having any.

A parser says which symbols derive which spans of a string. From the root down, those spans join
into a forest that holds every parse, with shared parts stored once. Adding over the forest counts
the parses; minimising over it finds the best. parse.py is the door to all of this.

    python grammar.py --data demo --samples 1 | python parse.py --data demo --tree
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cli import InputError
from grammar import Derivation, Grammar


class Node(NamedTuple):
    symbol: int
    depth: int  # 0 at the root
    start: int
    end: int  # the node covers tokens[start:end]


Tree = list[Node]  # in pre-order. Being flat, it can be of any depth
Spans = Mapping[tuple[int, int], Sequence[int]]  # (symbol, start): where it can end
_Item = tuple[tuple[int, ...], int, int]  # these symbols derive tokens[i:j]
_Way = tuple[tuple[int, ...], tuple[_Item, ...]]  # the rule applied, if any, and what is left
_MAX_WAYS = 5_000_000


def _ways(g: Grammar, spans: Spans) -> Callable[[_Item], list[_Way]]:
    """A function that lists the ways to derive an item: the forest, made as it is walked."""
    known: dict[tuple[tuple[int, ...], int], set[int]] = {}
    listed = 0

    def ends(symbols: tuple[int, ...], i: int) -> set[int]:
        found = {i}
        for k, b in enumerate(symbols, 1):
            if (key := (symbols[:k], i)) not in known:
                known[key] = {j for middle in found for j in spans.get((b, middle), ())}
            if not (found := known[key]):
                break
        return found

    def ways(item: _Item) -> list[_Way]:
        nonlocal listed
        symbols, i, j = item
        if len(symbols) > 1:  # choose where the last symbol begins
            first, last = symbols[:-1], symbols[-1:]
            middles = [
                k for k in ends(first, i) if k <= j and j in (known.get((last, k)) or ends(last, k))
            ]
            if (listed := listed + len(middles)) > _MAX_WAYS:
                raise InputError(
                    f"a string's parses have over {_MAX_WAYS:,} parts, which is the limit"
                )
            return [((), ((first, i, k), (last, k, j))) for k in middles]
        if symbols and symbols[0] >= g.start:  # choose a rule
            rules = enumerate(g.rules_of[symbols[0]])
            return [((n,), ((r.rhs, i, j),)) for n, r in rules if j in ends(r.rhs, i)]
        return [((), ())]  # a terminal, or nothing

    return ways


def count(g: Grammar, spans: Spans, length: int) -> int | float:
    """The number of parses. It is inf if some part of a parse can contain itself."""
    ways, root = _ways(g, spans), ((g.start,), 0, length)
    stack: list[_Item] = [root]
    counts: dict[_Item, int] = {}
    begun: dict[_Item, list[_Way]] = {}  # the items that wait for their parts
    while stack:
        if (item := stack.pop()) in begun:
            counts[item] = sum(math.prod(map(counts.__getitem__, ps)) for _, ps in begun.pop(item))
        elif item not in counts:
            begun[item] = ways(item)
            missing = [p for _, parts in begun[item] for p in parts if p not in counts]
            if not begun.keys().isdisjoint(missing):
                return math.inf
            stack += [item, *missing]
    return counts[root]


def best(g: Grammar, spans: Spans, length: int) -> Tree | None:
    """The most probable parse. Of equals, the one whose rules, in pre-order, come first."""
    ways, forest = _ways(g, spans), dict[_Item, list[_Way]]()
    todo: list[_Item] = [((g.start,), 0, length)]
    while todo:
        if (item := todo.pop()) not in forest:
            forest[item] = ways(item)
            todo += [part for _, parts in forest[item] for part in parts]
    found: dict[_Item, tuple[float, tuple[int, ...]]] = {}  # -log probability, and the rules
    order = sorted(forest, key=lambda item: item[1] - item[2])[::-1]  # short spans first
    for _ in order:  # parts mostly come before their wholes, so two or three rounds settle it
        before = dict(found)
        for item in order:
            options = []
            for rule, parts in forest[item]:
                if all(p in found for p in parts):
                    own = -math.log(g.rules_of[item[0][0]][rule[0]].prob) if rule else 0.0
                    options.append((own + sum(found[p][0] for p in parts), rule, parts))
            if options:
                least = min(cost for cost, _, _ in options)
                tied = (o[1:] for o in options if o[0] < least + 1e-9)
                found[item] = least, min(sum((found[p][1] for p in ps), r) for r, ps in tied)
        if found and found == before:
            return _tree(g, found[(g.start,), 0, length][1])
    return None


def _tree(g: Grammar, choices: Sequence[int]) -> Tree:
    """Expand the leftmost symbol again and again, each time by the next of the chosen rules."""
    nodes: list[list[int]] = []
    stack, rules, position = [(g.start, 0)], iter(choices), 0
    while stack:
        symbol, depth = stack.pop()
        if symbol < 0:  # node number `depth` has all its children
            nodes[depth].append(position)
            continue
        stack.append((-1, len(nodes)))
        nodes.append([symbol, depth, position])
        if symbol < g.start:
            position += 1
        else:
            stack += [(b, depth + 1) for b in reversed(g.rules_of[symbol][next(rules)].rhs)]
    return [Node(*node) for node in nodes]


def distance(g: Grammar, x: np.ndarray) -> int | None:
    """The fewest substitutions that make x valid, under a layered grammar.

    cost[a][i, w] is the fewest that turn the w tokens from i on into something that a derives.
    """
    levels, n = g.require_levels(), len(x)
    if n > math.prod(
        max(len(r.rhs) for a in level for r in g.rules_of[a]) for level in levels[:-1]
    ):
        return None
    if n > 2000:
        raise InputError(f"a string has {n:,} tokens; the limit for distances is 2,000")

    def join(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        both = np.full((n + 1, min(left.shape[1] + right.shape[1] - 1, n + 1)), np.inf, np.float32)
        for w in np.flatnonzero(left[0] < np.inf):
            part = both[: n + 1 - w, w : w + right.shape[1]]
            np.minimum(part, left[: n + 1 - w, w, None] + right[w:, : part.shape[1]], out=part)
        return both

    cost = {t: np.full((n + 1, 2), np.inf, np.float32) for t in levels[-1]}
    for t in levels[-1]:
        cost[t][:n, 1] = x != t
    for a in g.bottom_up or ():
        options = [functools.reduce(join, [cost[b] for b in rule.rhs]) for rule in g.rules_of[a]]
        cost[a] = np.full((n + 1, max(o.shape[1] for o in options)), np.inf, np.float32)
        for option in options:
            np.minimum(part := cost[a][:, : option.shape[1]], option, out=part)
    least = cost[g.start][0, n : n + 1].min(initial=np.inf)
    return int(least) if least < np.inf else None


def to_derivation(tree: Tree) -> Derivation:
    """The ancestors and boundaries of a tree whose leaves all lie on one level."""
    symbols, depths, starts, ends = np.array(tree).T
    order = depths.argsort(kind="stable")  # level by level, each from left to right
    nodes = order.repeat((ends - starts)[order]).reshape(-1, ends[0])  # (levels, length)
    boundaries = np.diff(nodes, append=-1) != 0
    indices = boundaries.cumsum(1) - boundaries
    return Derivation(symbols[nodes[-1]], symbols[nodes], indices, boundaries)


def from_derivation(d: Derivation) -> Tree:
    nodes = []
    for depth, boundaries in enumerate(d.boundaries):
        ends = (np.flatnonzero(boundaries) + 1).tolist()
        starts = [0, *ends[:-1]]
        symbols = d.ancestors[depth, starts].tolist()
        nodes += [Node(a, depth, i, j) for a, i, j in zip(symbols, starts, ends, strict=True)]
    return sorted(nodes, key=lambda node: (node.start, node.depth))


def named(g: Grammar, tree: Tree) -> list[tuple[str, int, int, int]]:
    """The nodes, with their symbols' names in place of their numbers."""
    return [(g.symbols[a], depth, start, end) for a, depth, start, end in tree]


def to_text(g: Grammar, tree: Tree) -> str:
    """An outline, with a line for each symbol. Terminals follow their parent where they can."""
    lines: list[str] = []
    parent = 0  # the depth of the symbol that begins the last line
    for symbol, depth, _, _ in tree:
        if symbol >= g.start:
            lines.append("  " * depth + f"{g.symbols[symbol]}:")
            parent = depth
        elif depth == parent + 1:
            lines[-1] += " " + g.decode([symbol])
        else:
            lines.append("  " * depth + g.decode([symbol]))
            parent = depth - 1
    return "\n".join(lines)
