"""The command line of parse.py: it reads strings, asks the parser, and prints its answers.

parse.py hands over its own module as `parse`, so that a copy of that file answers for itself.
"""

import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from cfglab import grammar, plots, trees
from cfglab.cli import flag, progress, read_flags, run_script
from cfglab.grammar import Grammar, InputError
from cfglab.grammars import notation

_LINES_AT_ONCE = 1000
_TABLE_ENTRIES_AT_ONCE = 10_000_000


@dataclass(frozen=True)
class ParseConfig:
    file: str | None = flag(None, "one string a line (default: stdin)", positional=True)
    data: str = flag("cfg3f", "a built-in grammar, or a grammar file")
    json: bool = flag(False, "print a JSON object for each line")
    next_token: bool = flag(False, "add each string's next-token table")
    tree: bool = flag(False, "add each valid string's best parse")
    distance: bool = flag(False, "add the fewest substitutions that make each string valid")
    figure: str | None = flag(None, "draw the first valid string's best parse in this PNG file")


class _Answer(NamedTuple):
    line: str
    verdict: dict[str, Any]  # what --json prints, but for the tree
    tree: trees.Tree | None


def run(parse: ModuleType) -> None:
    run_script(lambda: _main(parse))


def _main(parse: ModuleType) -> None:
    config = ParseConfig(**read_flags(ParseConfig, parse.__doc__))
    if config.file == "-":
        config = replace(config, file=None)
    g = grammar.load(config.data)
    figure = plots.checked_path(config.figure) if config.figure else None
    if config.distance:
        g.require_levels()
    if hasattr(sys, "set_int_max_str_digits"):  # a count may have thousands of digits
        sys.set_int_max_str_digits(0)

    answers = progress(_answer_file(parse, g, config), unit=" lines", disable=sys.stdout.isatty())
    for number, answer in enumerate(answers, start=1):
        print(_as_json(g, answer, config) if config.json else _as_text(g, answer))
        if figure and answer.verdict["valid"]:
            with_tree = replace(config, tree=True)
            (drawn,) = _answer_until_refused(parse, g, [answer.line], with_tree, number)
            assert drawn.tree is not None
            _draw_tree(g, drawn.tree, figure)
            figure = None  # only the first valid string is drawn
    if figure:
        raise InputError(f"no string is valid, so {figure} is not drawn")


# Reading and answering


def _answer_file(parse: ModuleType, g: Grammar, config: ParseConfig) -> Iterator[_Answer]:
    """Each line's answer. Lines are parsed many at a time, unless someone is typing them."""
    with notation.open_text(config.file or sys.stdin.fileno()) as file:
        at_once = 1 if file.isatty() else _LINES_AT_ONCE
        every_line_counts = file.isatty() or parse.accepts(g, [[]])[0]
        strings = file if every_line_counts else _without_blank_end(file)
        first_number = 1
        while lines := list(itertools.islice(strings, at_once)):
            yield from _answer_until_refused(parse, g, lines, config, first_number)
            first_number += len(lines)


def _without_blank_end(lines: Iterable[str]) -> Iterator[str]:
    """Blank lines between strings stay, so that the n-th answer is that of the n-th line."""
    held_back = []
    for line in lines:
        held_back.append(line)
        if line.strip():
            yield from held_back
            held_back.clear()


def _answer_until_refused(
    parse: ModuleType, g: Grammar, lines: list[str], config: ParseConfig, first_number: int
) -> Iterator[_Answer]:
    """_answer, up to the first line that is beyond the parser's limits. The error names that line.

    `first_number` is the line number of lines[0].
    """
    done = 0
    try:
        for answer in _answer(parse, g, lines, config):
            yield answer
            done += 1
    except InputError as error:
        if len(lines) == 1:
            raise InputError(f"{config.file or 'stdin'}:{first_number}: {error}") from None
        # One line has failed the whole batch. Answer the rest one at a time, to find out which.
        for i in range(done, len(lines)):
            yield from _answer_until_refused(parse, g, [lines[i]], config, first_number + i)


def _answer(
    parse: ModuleType, g: Grammar, lines: list[str], config: ParseConfig
) -> Iterator[_Answer]:
    """All that the flags ask about each line."""
    xs = [g.encode(line) for line in lines]
    log_probs = parse.log_prob(g, xs)
    counts = parse.count_parses(g, xs) if config.json else None
    parses = parse.best_parse(g, xs) if config.tree else None
    # An invalid string needs its table too, which shows where it goes wrong.
    is_invalid = log_probs == -np.inf
    needs_table = is_invalid | config.next_token  # with --next_token, all of them
    tables = _tables(parse, g, list(itertools.compress(xs, needs_table)))

    for i, x in enumerate(xs):
        table = next(tables) if needs_table[i] else np.zeros(0)
        if is_invalid[i]:
            verdict = _why_invalid(g, lines[i], x, parse.first_error(x, table))
        else:
            verdict = {"valid": True, "log_prob": float(log_probs[i])}
        if counts:
            verdict["parses"] = "infinite" if counts[i] == np.inf else counts[i]
        if config.distance:
            verdict["distance"] = trees.distance(g, x) if is_invalid[i] else 0
        if config.next_token:
            verdict["next_token"] = table.tolist()
        yield _Answer(lines[i], verdict, parses[i] if parses else None)


def _tables(parse: ModuleType, g: Grammar, xs: list[np.ndarray]) -> Iterator[np.ndarray]:
    """The next-token tables, a few at a time, since a grammar may have thousands of words."""
    rows = 1 + max(map(len, xs), default=0)
    at_once = max(1, _TABLE_ENTRIES_AT_ONCE // (rows * g.vocab_size))
    for first in range(0, len(xs), at_once):
        yield from parse.next_token(g, xs[first : first + at_once])


def _why_invalid(g: Grammar, line: str, x: np.ndarray, index: int) -> dict[str, Any]:
    if index == len(x):
        reason = "the string ends too early"
    elif x[index] < 0:
        reason = f"{g.split(line)[index]} is not in the grammar"
    else:
        reason = f"{g.decode([x[index]])} cannot come here"
    return {"valid": False, "log_prob": None, "position": index + 1, "reason": reason}


# Showing


def _as_json(g: Grammar, answer: _Answer, config: ParseConfig) -> str:
    _, verdict, tree = answer
    if config.tree:
        verdict = verdict | {"tree": trees.named(g, tree) if tree else None}
    return json.dumps(verdict, ensure_ascii=False)


def _as_text(g: Grammar, answer: _Answer) -> str:
    _, verdict, tree = answer
    if verdict["valid"]:
        lines = [f"valid    ln P = {verdict['log_prob']:.6f}"]
    else:
        lines = [f"invalid  at token {verdict['position']}: {verdict['reason']}"]
        if verdict.get("distance"):
            lines[0] += f"; substitutions needed: {verdict['distance']}"
        elif "distance" in verdict:
            lines[0] += "; no valid string has its length"
    for row in verdict.get("next_token", ()):
        possible = np.flatnonzero(row)
        words = g.decode(possible).split()
        options = [f"{word}: {row[t]:.4f}" for word, t in zip(words, possible, strict=True)]
        lines.append("    " + "  ".join(options))
    if tree:
        lines.append(trees.to_text(g, tree))
    return "\n".join(lines)


def _draw_tree(g: Grammar, tree: trees.Tree, path: Path) -> None:
    spelled_terminals = g.decode(range(len(g.terminals))).split()  # so that a space shows
    names = spelled_terminals + list(g.nonterminals)
    nodes = [(names[symbol], depth, start, end) for symbol, depth, start, end in tree]
    plots.tree(path, f"The best parse in {g.name}", nodes)
