"""Exact answers about strings: membership, probability and the true next-token distribution.

This is the paper's dynamic programme (sections 4 and 5.3), with probabilities in place of yes and
no. One pass goes up the grammar, and finds which symbols derive which spans of a string. A second
goes down, and finds which symbols can follow each prefix. The file opens with both in plain form.
The functions after them give the same numbers for many strings at once, and far faster.

    python grammar.py --data cfg3f --samples 3 | python parse.py --data cfg3f
"""

import itertools
import json
import operator
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from cfglab import charts, grammar
from cfglab.grammar import Grammar, InputError
from cfglab.grammars import notation

if TYPE_CHECKING:
    from cfglab.trees import Tree

_String = np.ndarray | Sequence[int]  # token ids
Strings = Sequence[_String]


# The dynamic programme, for one string and a grammar without recursion.
# Positions lie between the tokens, so a string of n tokens has the positions 0 to n.


def inside_probabilities(g: Grammar, x: _String) -> np.ndarray:
    """inside[a, i, j] = P(the symbol a derives x[i:j]). The paper's DP(i, j, a) is inside > 0.

    A rule a -> b c with probability p adds, for each position k where b may end and c begin,

        inside[a, i, j] += p * inside[b, i, k] * inside[c, k, j]

    The sum over k is a product of matrices, and a longer rule is a longer product.
    """
    x = checked_strings(g, [x])[0]  # as an array of ids
    positions = len(x) + 1
    inside = np.zeros((len(g.symbols), positions, positions))
    for i, token in enumerate(x):
        if 0 <= token < len(g.terminals):  # nothing derives an unknown token
            inside[token, i, i + 1] = 1

    for a in _bottom_up(g):
        for rule in g.rules_of[a]:
            # so_far[i, k] = P(the rule's symbols so far derive x[i:k]). With none yet, k must be i.
            so_far = np.eye(positions)
            for b in rule.rhs:
                so_far = so_far @ inside[b]
            inside[a] += rule.prob * so_far
    return inside


def prefix_probabilities(g: Grammar, inside: np.ndarray) -> np.ndarray:
    """prefix[a, j] = P(a string begins with x[:j], and the symbol a starts at position j).

    The paper's DP_2(j, a) is prefix > 0. Dividing by P(a string begins with x[:j]) gives its
    DP'_2(j, a), the probability that a follows this prefix.

    In a rule a -> b c with probability p, b starts where a starts, and c starts where b ends:

        prefix[b, i] += p * prefix[a, i]
        prefix[c, j] += p * prefix[a, i] * inside[b, i, j]      for each i
    """
    positions = inside.shape[1]
    prefix = np.zeros((len(g.symbols), positions))
    prefix[g.start, 0] = 1

    for a in reversed(_bottom_up(g)):
        for rule in g.rules_of[a]:
            # so_far[j] = P(a string begins with x[:j], and this rule's next symbol starts at j)
            so_far = rule.prob * prefix[a]
            for b in rule.rhs:
                prefix[b] += so_far
                so_far = so_far @ inside[b]
    return prefix


def plain_next_token(g: Grammar, x: _String) -> np.ndarray:
    """A (len + 1, terminals + 1) table whose row j is P(next token | x[:j]).

    A string that begins with x[:j] either goes on with a terminal or ends. The last column is
    for the end.
    """
    inside = inside_probabilities(g, x)
    prefix = prefix_probabilities(g, inside)
    goes_on = prefix[: len(g.terminals)].T  # (positions, terminals)
    ends = inside[g.start, 0]  # (positions,): x[:j] is a whole string
    joint = np.column_stack([goes_on, ends])
    total = joint.sum(axis=1, keepdims=True)  # P(a string begins with x[:j])
    return joint / np.where(total > 0, total, 1)  # an impossible prefix keeps its row of zeros


def plain_symbols_above(g: Grammar, x: _String) -> np.ndarray:
    """A (len + 1, symbols) table whose row j is P(the symbol a is above the next token | x[:j]).

    Such an a starts at some i <= j, and is unfinished at j: what it derives begins with x[i:j], and
    goes on. In a rule a -> b c with probability p, either b is unfinished, or b has ended and c is:

        unfinished[a] += p * (unfinished[b] + inside[b] @ unfinished[c])

    The sum over i is then prefix[a] @ unfinished[a].
    """
    g.require_levels()
    inside = inside_probabilities(g, x)
    prefix = prefix_probabilities(g, inside)
    positions = inside.shape[1]
    unfinished = np.zeros_like(inside)
    unfinished[: len(g.terminals)] = np.eye(positions)  # a terminal is unfinished until it is read

    for a in _bottom_up(g):
        for rule in g.rules_of[a]:
            so_far = np.eye(positions)
            for b in rule.rhs:
                unfinished[a] += rule.prob * so_far @ unfinished[b]
                so_far = so_far @ inside[b]

    joint = np.einsum("ai,aij->ja", prefix, unfinished)  # (positions, symbols)
    total = joint[:, g.start] + inside[g.start, 0]  # the string goes on, or it ends
    return joint / np.where(total > 0, total, 1)[:, None]


def _bottom_up(g: Grammar) -> list[int]:
    """The nonterminals, each after all the symbols of its rules."""
    if g.bottom_up is None:
        raise InputError(f"{g.name} is recursive; use parse.log_prob or parse.next_token")
    return g.bottom_up


# The same answers, for many strings and any grammar.


def accepts(g: Grammar, xs: Strings) -> np.ndarray:
    """Whether each string is in the language."""
    return log_prob(g, xs) > -np.inf


def log_prob(g: Grammar, xs: Strings) -> np.ndarray:
    """The natural log of each string's probability, over all its parses; -inf if it has none."""
    xs = checked_strings(g, xs)
    parser = _parser_for(g)
    return np.fromiter(charts.in_batches(parser.log_probs, g, xs), dtype=float)


def next_token(g: Grammar, xs: Strings) -> list[np.ndarray]:
    """For each string, a (len + 1, terminals + 1) table whose row i is P(next token | x[:i]).

    The last column is "the string ends here". Rows after an impossible token are zero.
    """
    xs = checked_strings(g, xs)
    parser = _parser_for(g)
    return list(charts.in_batches(parser.next_token_tables, g, xs))


def _parser_for(g: Grammar) -> ModuleType:
    """The module that parses under g. The two have functions of the same names.

    charts.py makes the two passes above with sparse matrices. A recursive grammar has no order
    from the bottom up, so earley.py reads its strings from left to right.
    """
    if g.bottom_up is not None:
        return charts
    from cfglab import earley

    return earley


def first_error(x: _String, table: np.ndarray) -> int | None:
    """The index of the first token that cannot be right, given the string's next-token table.

    It is len(x) if the string stops too early, and None if the string is valid.
    """
    x = _as_ids(x, "the string")
    if len(table) != len(x) + 1:
        raise InputError(f"a table of {len(table)} rows is not that of {len(x)} tokens")
    eos = table.shape[1] - 1
    for i, token in enumerate(x):
        if not 0 <= token < eos or table[i, token] == 0:
            return i
    return None if table[-1, eos] > 0 else len(x)


def symbol_ends(g: Grammar, xs: Strings) -> list[np.ndarray]:
    """For each string, a (len, symbols) table of where symbols end, judged without looking ahead.

    table[i, a] = P(token i is the last one under an ancestor a | x[: i + 1])
    """
    g.require_levels()
    xs = checked_strings(g, xs)
    return list(charts.in_batches(charts.symbol_end_tables, g, xs))


def symbols_above(g: Grammar, xs: Strings) -> list[np.ndarray]:
    """For each string, a (len + 1, symbols) table: the exact belief about the tree, by prefix.

    table[i, a] = P(a is the next token or one of its ancestors | x[:i])

    No symbol is above EOS. So in each row, a level's symbols add up to P(the string goes on), and
    a string that must end has a last row of zeros. Rows after an impossible token are zero too.
    """
    g.require_levels()
    xs = checked_strings(g, xs)
    return list(charts.in_batches(charts.symbols_above_tables, g, xs))


def best_parse(g: Grammar, xs: Strings, *, auxiliary: bool = False) -> list["Tree | None"]:
    """Each string's most probable tree, or None. Ties go to the rules that come first.

    The symbols that stand for a grammar file's operators are left out, unless `auxiliary`.
    """
    from cfglab import trees

    xs = checked_strings(g, xs)
    return [
        trees.best(g, spans, len(x), tails=tails, auxiliary=auxiliary)
        for x, (spans, tails) in zip(xs, _spans_and_tails(g, xs), strict=True)
    ]


def _spans_and_tails(g: Grammar, xs: list[np.ndarray]) -> Iterator[tuple[dict, dict]]:
    """For each string, what trees.py builds its parses from.

    `spans` says which symbols derive which parts of the string. Earley's parser skips some of
    them, and its `tails` say how to bring those back.
    """
    parser = _parser_for(g)
    return charts.in_batches(parser.spans_and_tails, g, xs)


def count_parses(g: Grammar, xs: Strings, exact: bool = True) -> list[int | float]:
    """How many trees each string has, or inf. Unless `exact`, a huge count may be rounded."""
    xs = checked_strings(g, xs)
    if g.bottom_up is None:
        return list(_exact_counts(g, xs))
    rounded = list(charts.in_batches(charts.parse_counts, g, xs))
    if not exact:
        return rounded
    limit = 2**53  # a float holds every integer below this; larger counts are made again, as ints
    huge = [x for x, count in zip(xs, rounded, strict=True) if count >= limit]
    recounted = _exact_counts(g, huge)  # an iterator, in the order in which they are needed below
    return [int(count) if count < limit else next(recounted) for count in rounded]


def _exact_counts(g: Grammar, xs: list[np.ndarray]) -> Iterator[int | float]:
    from cfglab import trees

    for x, (spans, tails) in zip(xs, _spans_and_tails(g, xs), strict=True):
        yield trees.count(g, spans, len(x), tails=tails)


def distance(g: Grammar, xs: Strings) -> list[int | None]:
    """The fewest substitutions that make each string valid; None if no valid one has its length."""
    from cfglab import trees

    return [trees.distance(g, x) for x in checked_strings(g, xs)]


def max_length(g: Grammar) -> int:
    """The longest string that the parser takes."""
    return charts.max_length(g)


def checked_strings(g: Grammar, xs: Strings) -> list[np.ndarray]:
    """The strings as arrays of token ids. Text, floats and a lone string are refused.

    Any integer will do as an id. One that is no terminal, such as the -1 of `g.encode` or a model's
    BOS, raises no error: its string is just not in the language.
    """
    if isinstance(xs, str | bytes):
        raise InputError(f"{g.name}'s strings are token ids, not text; use [g.encode(text)]")
    try:
        numbered = enumerate(xs)
    except TypeError:
        raise InputError(f"expected a list of strings, not {type(xs).__name__}") from None
    int_type = np.dtype(int)
    strings = []
    for i, x in numbered:
        # The usual case, and what g.sample gives, needs no conversion.
        if type(x) is np.ndarray and x.dtype is int_type and x.ndim == 1:
            strings.append(x)
        else:
            strings.append(_as_ids(x, f"string {i}"))
    return strings


def _as_ids(x: Any, name: str) -> np.ndarray:
    """One string as an array of ints. An error calls it by `name`."""
    if isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.kind in "iu":
        return x.astype(int)
    if hasattr(x, "tolist"):  # another array, or a tensor on any device
        x = x.tolist()
    if isinstance(x, int):
        raise InputError(f"{name} is a single id; if you have one string, put it in a list: [x]")
    if isinstance(x, bytes) or not isinstance(x, Sequence):
        raise InputError(f"{name} is of type {type(x).__name__}, not a list of token ids")
    kinds = {str} if isinstance(x, str) else set(map(type, x))
    for kind in kinds:
        if issubclass(kind, str):
            raise InputError(f"{name} is text; g.encode(text) gives its token ids")
        if kind is bool or not hasattr(kind, "__index__"):
            raise InputError(f"{name} holds a {kind.__name__}, but token ids are integers")
    try:
        return np.fromiter(map(operator.index, x), dtype=int, count=len(x))
    except (TypeError, OverflowError):
        raise InputError(f"{name} holds something that is not a token id") from None


# The idea ends here. The rest is the command line.

_LINES_AT_ONCE = 1000


@dataclass(frozen=True)
class ParseConfig:
    file: str | None = field(
        default=None, metadata={"help": "one string a line (default: stdin)", "positional": True}
    )
    data: str = field(default="cfg3f", metadata={"help": "a built-in grammar, or a grammar file"})
    json: bool = field(default=False, metadata={"help": "print a JSON object for each line"})
    next_token: bool = field(default=False, metadata={"help": "add each string's next-token table"})
    tree: bool = field(default=False, metadata={"help": "add each valid string's best parse"})
    distance: bool = field(
        default=False, metadata={"help": "add the fewest substitutions that make each string valid"}
    )
    figure: str | None = field(
        default=None, metadata={"help": "draw the first valid string's best parse in this PNG file"}
    )


_Answer = tuple[dict[str, Any], "Tree | None"]  # what --json prints, and the tree if it is wanted


def _answers(g: Grammar, lines: list[str], config: ParseConfig) -> Iterator[_Answer]:
    """All that the flags ask about each line."""
    xs = [g.encode(line) for line in lines]
    log_probs = log_prob(g, xs)
    counts = count_parses(g, xs) if config.json else None
    parses = best_parse(g, xs) if config.tree else None
    # An invalid string needs its table too, which shows where it goes wrong.
    is_invalid = log_probs == -np.inf
    needs_table = is_invalid | config.next_token  # with --next_token, all of them
    xs_with_table = [x for x, needed in zip(xs, needs_table, strict=True) if needed]
    tables = charts.in_batches(_parser_for(g).next_token_tables, g, xs_with_table)

    for i, x in enumerate(xs):
        table = next(tables) if needs_table[i] else np.zeros(0)
        if log_probs[i] > -np.inf:
            verdict: dict[str, Any] = {"valid": True, "log_prob": float(log_probs[i])}
        else:
            verdict = _why_invalid(g, lines[i], x, table)
        if counts:
            verdict["parses"] = "infinite" if counts[i] == np.inf else counts[i]
        if config.distance:
            verdict["distance"] = 0 if verdict["valid"] else distance(g, [x])[0]
        if config.next_token:
            verdict["next_token"] = table.tolist()
        tree = parses[i] if parses else None
        yield verdict, tree


def _why_invalid(g: Grammar, line: str, x: np.ndarray, table: np.ndarray) -> dict[str, Any]:
    index = first_error(x, table)
    assert index is not None
    if index == len(x):
        reason = "the string ends too early"
    elif x[index] < 0:
        reason = f"{g.split(line)[index]} is not in the grammar"
    else:
        reason = f"{g.decode([x[index]])} cannot come here"
    return {"valid": False, "log_prob": None, "position": index + 1, "reason": reason}


def _answers_until_refused(
    g: Grammar, lines: list[str], config: ParseConfig, first_number: int
) -> Iterator[_Answer]:
    """_answers, up to the first line that is beyond the parser's limits. The error names that line.

    `first_number` is the line number of lines[0].
    """
    done = 0
    try:
        for answer in _answers(g, lines, config):
            yield answer
            done += 1
    except InputError as error:
        if len(lines) == 1:
            raise InputError(f"{config.file or 'stdin'}:{first_number}: {error}") from None
        # One line has failed the whole batch. Answer the rest one at a time, to find out which.
        for i in range(done, len(lines)):
            yield from _answers_until_refused(g, [lines[i]], config, first_number + i)


def _as_json(g: Grammar, verdict: dict[str, Any], tree: "Tree | None", config: ParseConfig) -> str:
    if config.tree:
        from cfglab import trees

        verdict = verdict | {"tree": trees.named(g, tree) if tree else None}
    return json.dumps(verdict, ensure_ascii=False)


def _as_text(g: Grammar, verdict: dict[str, Any], tree: "Tree | None") -> str:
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
        from cfglab import trees

        lines.append(trees.to_text(g, tree))
    return "\n".join(lines)


def _draw_tree(g: Grammar, line: str, number: int, config: ParseConfig, path: Path) -> None:
    from cfglab import plots

    _, tree = next(_answers_until_refused(g, [line], replace(config, tree=True), number))
    assert tree is not None
    spelled_terminals = g.decode(range(len(g.terminals))).split()  # so that a space shows
    names = spelled_terminals + list(g.nonterminals)
    nodes = [(names[symbol], depth, start, end) for symbol, depth, start, end in tree]
    plots.tree(path, f"The best parse in {g.name}", nodes)


def _answered_lines(g: Grammar, config: ParseConfig) -> Iterator[tuple[str, _Answer]]:
    """Each line with its answer. Lines are parsed many at a time, unless someone is typing them."""
    with notation.open_text(config.file or sys.stdin.fileno()) as file:
        at_once = 1 if file.isatty() else _LINES_AT_ONCE
        first_number = 1
        while lines := list(itertools.islice(file, at_once)):
            answers = _answers_until_refused(g, lines, config, first_number)
            yield from zip(lines, answers, strict=True)
            first_number += len(lines)


def main() -> None:
    from cfglab import plots
    from cfglab.cli import progress, read_flags

    config = ParseConfig(**read_flags(ParseConfig, __doc__))
    if config.file == "-":
        config = replace(config, file=None)
    g = grammar.load(config.data)
    figure = plots.checked_path(config.figure) if config.figure else None
    if config.distance:
        g.require_levels()
    if hasattr(sys, "set_int_max_str_digits"):  # a count may have thousands of digits
        sys.set_int_max_str_digits(0)

    answered = progress(_answered_lines(g, config), unit=" lines", disable=sys.stdout.isatty())
    for number, (line, (verdict, tree)) in enumerate(answered, start=1):
        if config.json:
            print(_as_json(g, verdict, tree, config))
        else:
            print(_as_text(g, verdict, tree))
        if figure and verdict["valid"]:
            _draw_tree(g, line, number, config, figure)
            figure = None  # only the first valid string is drawn
    if figure:
        raise InputError(f"no string is valid, so {figure} is not drawn")


if __name__ == "__main__":
    from cfglab.cli import run_script

    run_script(main)
