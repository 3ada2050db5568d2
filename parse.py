"""Exact answers about strings: membership, probability and the true next-token distribution.

This is the paper's dynamic programme (section 5.3), with weights. The strings of a batch lie end
to end, and each symbol has a chart: a sparse matrix whose entry (i, j) is the probability that the
symbol derives the tokens between positions i and j. A rule is then a product of charts
(charts.py). A recursive grammar has no order in which to fill them, so it goes to earley.py.

    python grammar.py --data cfg3f --samples 3 | python parse.py --data cfg3f
"""

import io
import itertools
import json
import operator
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import charts
import earley
import grammar
import plots
import trees
from charts import COUNTS, LOGS, PLAIN, Chart, Numbers
from cli import InputError, flag, progress, read_flags, run_script
from grammar import Grammar

Strings = Sequence[np.ndarray | Sequence[int]]
_GAP = np.array([-1])
_CHUNK_TOKENS = 25_000  # small enough for the charts to stay in the CPU's cache


def checked_strings(g: Grammar, xs: Strings) -> list[np.ndarray]:
    """The strings as arrays of token ids. Text, floats and a lone string are refused.

    Any integer will do as an id. One that is no terminal, such as the -1 of `g.encode` or a model's
    BOS, makes its string invalid, which is an answer and not a fault.
    """
    if isinstance(xs, str | bytes):
        raise InputError("expected a list of strings of token ids, not text; use [g.encode(text)]")
    try:
        numbered = enumerate(xs)
    except TypeError:
        raise InputError(f"expected a list of strings, not {type(xs).__name__}") from None
    return [_checked_string(g, x, number) for number, x in numbered]


def _checked_string(g: Grammar, x: Any, number: int) -> np.ndarray:
    if isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.kind == "i":
        return x.astype(int, copy=False)  # the usual case, and the one that must be quick
    if hasattr(x, "tolist"):  # another array, or a tensor on any device
        x = x.tolist()
    if isinstance(x, int):
        raise InputError("expected a list of strings, not a single string; put it in a list: [x]")
    if isinstance(x, bytes) or not isinstance(x, Sequence):
        raise InputError(f"string {number} is of type {type(x).__name__}, not a list of token ids")
    kinds = {str} if isinstance(x, str) else set(map(type, x))
    for kind in kinds:
        if issubclass(kind, str):
            raise InputError(f"string {number} is text; g.encode(text) gives its ids in {g.name}")
        if kind is bool or not hasattr(kind, "__index__"):
            raise InputError(f"string {number} holds a {kind.__name__}, but token ids are integers")
    try:
        return np.fromiter(map(operator.index, x), dtype=int, count=len(x))
    except (TypeError, OverflowError):
        raise InputError(f"string {number} holds something that is not a token id") from None


def accepts(g: Grammar, xs: Strings) -> np.ndarray:
    """Whether each string is in the language."""
    return log_prob(g, xs) > -np.inf


def log_prob(g: Grammar, xs: Strings) -> np.ndarray:
    """The natural log of each string's probability, over all its parses; -inf if it has none."""
    return np.array(list(_in_chunks(_log_prob, g, checked_strings(g, xs))), dtype=float)


def next_token(g: Grammar, xs: Strings) -> list[np.ndarray]:
    """For each string, a (len + 1, terminals + 1) table whose row i is P(next token | x[:i]).

    The last column is "the string ends here". Rows after an impossible token are zero.
    """
    return list(_in_chunks(_next_token, g, checked_strings(g, xs)))


def best_parse(g: Grammar, xs: Strings) -> list[trees.Tree | None]:
    """Each string's most probable tree, or None. Ties go to the rules that come first."""
    xs = checked_strings(g, xs)
    spans = _in_chunks(_spans, g, xs)
    return [trees.best(g, found, len(x)) for x, found in zip(xs, spans, strict=True)]


def count_parses(g: Grammar, xs: Strings, exact: bool = True) -> list[int | float]:
    """How many trees each string has, or inf. Unless `exact`, a huge count may be rounded."""
    xs = checked_strings(g, xs)
    quick = np.full(len(xs), np.inf) if g.bottom_up is None else list(_in_chunks(_count, g, xs))
    if g.bottom_up and not exact:
        return list(quick)
    hard = [x for x, n in zip(xs, quick, strict=True) if not n < 2**53]  # floats are exact to there
    spans = _in_chunks(_spans, g, hard)
    slow = (trees.count(g, found, len(x)) for x, found in zip(hard, spans, strict=True))
    return [int(n) if n < 2**53 else next(slow) for n in quick]


def distance(g: Grammar, xs: Strings) -> list[int | None]:
    """The fewest substitutions that make each string valid; None if none of its length is."""
    return [trees.distance(g, x) for x in checked_strings(g, xs)]


def symbol_ends(g: Grammar, xs: Strings) -> list[np.ndarray]:
    """For each string, a (len, symbols) table: P(an `a` ends with token i | x[: i + 1])."""
    g.require_levels()
    return list(_in_chunks(_symbol_ends, g, checked_strings(g, xs)))


def _inside(g: Grammar, tokens: np.ndarray, numbers: Numbers) -> dict[tuple[int, ...], Chart]:
    """inside[symbols][i, j] = P(the symbols derive tokens[i:j]), from the terminals up.

    It holds each single symbol, and each beginning of a right-hand side.
    """

    def points(start: np.ndarray, width: int) -> Chart:
        return Chart(start, start + width, np.full(len(start), numbers.of(1)), len(tokens))

    inside: dict[tuple[int, ...], Chart] = {(): points(np.arange(len(tokens)), 0)}
    inside |= {(t,): points((tokens == t).nonzero()[0], 1) for t in range(g.start)}
    for a in g.bottom_up or ():
        for _, rhs, _ in g.rules_of[a]:
            for k in range(2, len(rhs) + 1):
                if rhs[:k] not in inside:
                    before, last = inside[rhs[: k - 1]], inside[rhs[k - 1],]
                    inside[rhs[:k]] = charts.product(before, last, numbers)
        options = [(prob, inside[rhs]) for _, rhs, prob in g.rules_of[a]]
        inside[a,] = charts.weighted_sum(options, numbers)
    return inside


def _expect(g: Grammar, inside: dict, edges: np.ndarray, numbers: Numbers) -> np.ndarray:
    """expect[a, i] = P(a string begins as this one does up to i, and an a starts at i)."""
    plus, times = numbers.plus, numbers.times
    expect = np.full((len(g.symbols), edges[-1]), numbers.zero)
    expect[g.start, edges[:-1]] = numbers.of(1)
    for a in reversed(g.bottom_up or ()):
        for (*before, b), prob in _beginnings(g, a).items():
            if before:  # b starts where the symbols before it end
                chart = inside[tuple(before)]
                weight = times(expect[a].take(chart.start), chart.weight)
                plus.at(expect[b], chart.end, times(weight, numbers.of(prob), out=weight))
            else:
                plus(expect[b], times(expect[a], numbers.of(prob)), out=expect[b])
    return expect


def _beginnings(g: Grammar, a: int) -> dict[tuple[int, ...], float]:
    """For each way in which a's right-hand side can begin, the probability that it does."""
    found: dict[tuple[int, ...], float] = defaultdict(float)
    for _, rhs, prob in g.rules_of[a]:
        for k in range(len(rhs)):
            found[rhs[: k + 1]] += prob
    return found


def _whole(root: Chart, edges: np.ndarray, numbers: Numbers) -> np.ndarray:
    """By position, the probability that the tokens before it are a whole string."""
    weights, mine = np.full(root.size, numbers.zero), np.isin(root.start, edges, kind="table")
    weights[root.end[mine]] = root.weight[mine]
    return weights


def _log_prob(g: Grammar, tokens: np.ndarray, edges: np.ndarray, numbers: Numbers) -> np.ndarray:
    if g.bottom_up is None:
        return earley.parse(g, tokens, edges, numbers is LOGS).log_probs
    whole = _whole(_inside(g, tokens, numbers)[g.start,], edges, numbers)
    return numbers.log(whole[edges[1:] - 1])


@np.errstate(over="ignore")
def _count(g: Grammar, tokens: np.ndarray, edges: np.ndarray, numbers: Numbers) -> np.ndarray:
    return _whole(_inside(g, tokens, COUNTS)[g.start,], edges, COUNTS)[edges[1:] - 1]


def _next_token(g: Grammar, tokens: np.ndarray, edges: np.ndarray, numbers: Numbers) -> list:
    if g.bottom_up is None:
        table = earley.parse(g, tokens, edges, numbers is LOGS).tables
    else:
        inside = _inside(g, tokens, numbers)
        table = _expect(g, inside, edges, numbers)[: g.eos + 1]
        table[g.eos] = _whole(inside[g.start,], edges, numbers)
        table = _given_prefix(table, g.eos + 1, numbers)
    return [table[i:j] for i, j in itertools.pairwise(edges.tolist())]


def _symbol_ends(g: Grammar, tokens: np.ndarray, edges: np.ndarray, numbers: Numbers) -> list:
    inside = _inside(g, tokens, numbers)
    expect = _expect(g, inside, edges, numbers)
    table = np.full_like(expect, numbers.zero)
    for a, row in enumerate(table):  # a ends here if it began earlier, and derived what is between
        chart = inside[a,]
        numbers.plus.at(row, chart.end, numbers.times(expect[a].take(chart.start), chart.weight))
    table = _given_prefix(table, g.start, numbers)
    return [table[i + 1 : j] for i, j in itertools.pairwise(edges.tolist())]


def _given_prefix(table: np.ndarray, cases: int, numbers: Numbers) -> np.ndarray:
    """Divide by the prefix's probability, which the first `cases` rows share out, and transpose."""
    if numbers is LOGS:
        table = np.exp(table - table.max(0).clip(min=-1e300))  # the clip keeps dead rows at zero
    totals = table[:cases].sum(0)
    return (table / np.where(totals > 0, totals, 1)).T


def _spans(g: Grammar, tokens: np.ndarray, edges: np.ndarray, numbers: Numbers) -> Iterator[dict]:
    """For each string, where each (symbol, start) can end."""
    if g.bottom_up is None:
        spans = earley.parse(g, tokens, edges, numbers is LOGS, spans=True).spans
    else:
        single = [(s[0], c) for s, c in _inside(g, tokens, numbers).items() if len(s) == 1]
        spans = np.concatenate([np.stack([0 * c.end + a, c.start, c.end], 1) for a, c in single])
    spans = spans[spans[:, 1].argsort(kind="stable")]

    def by_start(part: np.ndarray, first: int) -> dict:
        found = defaultdict(list)
        for a, i, j in (part - [0, first, first]).tolist():
            found[a, i].append(j)
        return found

    return map(by_start, np.split(spans, spans[:, 1].searchsorted(edges[1:-1])), edges)


def _in_chunks(answer: Callable, g: Grammar, xs: Strings) -> Iterator[Any]:
    """Answer a chunk of strings at a time, so that memory does not grow with their number."""
    ends = np.cumsum([0] + [len(x) + 1 for x in xs])
    if (longest := np.diff(ends).max(initial=1) - 1) > (most := max_length(g)):
        raise InputError(f"a string has {longest:,} tokens; the limit under {g.name} is {most:,}")
    done, budget, numbers = 0, charts.MAX_SPANS // len(g.symbols), PLAIN
    budget = min(budget, _CHUNK_TOKENS if g.bottom_up else charts.MAX_SPANS // len(g.rules) + 1)
    while done < len(xs):
        stop = max(done + 1, int(np.searchsorted(ends, ends[done] + budget, "right")) - 1)
        # A -1 after each string matches no terminal, so no span reaches into the next string.
        tokens = np.concatenate([part for x in xs[done:stop] for part in (x, _GAP)]).astype(int)
        try:
            with np.errstate(under="raise" if numbers is PLAIN else "ignore", divide="ignore"):
                answers = answer(g, tokens, ends[done : stop + 1] - ends[done], numbers)
        except FloatingPointError:
            numbers = LOGS
        except MemoryError:  # dense charts
            if stop == done + 1:
                raise InputError(
                    f"a string of {len(xs[done]):,} tokens has too many partial parses under "
                    f"{g.name} (the limit is {charts.MAX_SPANS:,})"
                ) from None
            budget = len(tokens) // 4
        else:
            yield from answers
            done = stop


def max_length(g: Grammar) -> int:
    """The longest string that the parser takes."""
    return min(100_000 if g.bottom_up else 10_000, 50_000_000 // len(g.symbols))


def first_error(x: np.ndarray | Sequence[int], table: np.ndarray) -> int | None:
    """The index of the first token that cannot be right, given the string's next-token table.

    It is len(x) if the string stops too early, and None if the string is valid.
    """
    end = table.shape[1] - 1
    for i, token in enumerate(x):
        if not 0 <= token < end or table[i, token] == 0:
            return i
    return None if table[-1, end] > 0 else len(x)


@dataclass(frozen=True)
class ParseConfig:
    file: str | None = flag(None, "one string a line (default: stdin)", positional=True)
    data: str = flag("cfg3f", "a built-in grammar, or a grammar file")
    json: bool = flag(False, "print a JSON object for each line")
    next_token: bool = flag(False, "add each string's next-token table")
    tree: bool = flag(False, "add each valid string's best parse")
    distance: bool = flag(False, "add the fewest substitutions that make each string valid")
    figure: str | None = flag(None, "draw the first valid string's best parse in this PNG file")


def _verdict(g: Grammar, line: str, x: np.ndarray, logp: float, table: np.ndarray) -> dict:
    if logp > -np.inf or (i := first_error(x, table)) is None:
        return {"valid": True, "log_prob": float(logp)}
    if i == len(x):
        reason = "the string ends too early"
    else:
        fault = "is not in the grammar" if x[i] < 0 else "cannot come here"
        reason = f"{g.split(line)[i]} {fault}"
    return {"valid": False, "log_prob": None, "position": i + 1, "reason": reason}


def _verdicts(g: Grammar, lines: list[str], config: ParseConfig) -> Iterator[tuple[dict, Any]]:
    """Each line's answers as JSON would hold them, and its tree if one is asked for."""
    xs = [g.encode(line) for line in lines]
    logs, nothing = log_prob(g, xs), [None] * len(xs)
    shown = [config.next_token or logp == -np.inf for logp in logs]
    tables = _in_chunks(_next_token, g, list(itertools.compress(xs, shown)))
    counts = count_parses(g, xs) if config.json else nothing
    parses = best_parse(g, xs) if config.tree else nothing
    for i, (line, x) in enumerate(zip(lines, xs, strict=True)):
        table = next(tables) if shown[i] else np.zeros((0, 0))
        verdict = _verdict(g, line, x, logs[i], table)
        verdict["parses"] = "infinite" if counts[i] == np.inf else counts[i]
        if config.distance:
            verdict["distance"] = 0 if verdict["valid"] else distance(g, [x])[0]
        if config.next_token:
            verdict["next_token"] = table.tolist()
        if config.tree:
            verdict["tree"] = (tree := parses[i]) and trees.named(g, tree)
        yield verdict, parses[i]


def _numbered_verdicts(
    g: Grammar, lines: list[str], first: int, config: ParseConfig
) -> Iterator[tuple[dict, Any]]:
    """If a line is beyond the parser's limits, those before it are answered, and it is named."""
    done = 0
    with suppress(InputError):
        for answer in _verdicts(g, lines, config):
            yield answer
            done += 1
    for number, line in enumerate(lines[done:], first + done):  # one at a time, to find it
        try:
            yield from _verdicts(g, [line], config)
        except InputError as error:
            raise InputError(f"{config.file or 'stdin'}:{number}: {error}") from None


def _as_text(g: Grammar, verdict: dict[str, Any], tree: trees.Tree | None) -> str:
    if verdict["valid"]:
        lines = [f"valid    ln P = {verdict['log_prob']:.6f}"]
    else:
        lines = [f"invalid  at token {verdict['position']}: {verdict['reason']}"]
        if (n := verdict.get("distance", 0)) != 0:
            lines[0] += f"; substitutions needed: {n}" if n else "; no valid string has its length"
    for row in verdict.get("next_token", ()):
        options = zip([*g.terminals, "<eos>"], row, strict=True)
        lines.append("    " + "  ".join(f"{word}: {p:.4f}" for word, p in options if p))
    return "\n".join(lines + ([trees.to_text(g, tree)] if tree else []))


def _read_lines(file: str | None) -> Iterator[list[str]]:
    """A thousand lines at a time, or one from a terminal. What is not UTF-8 is read as Latin-1."""
    with open(file or sys.stdin.fileno(), "rb") as raw:
        encoding = "utf-16" if raw.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
        while lines := list(itertools.islice(text, 1 if text.isatty() else 1000)):
            yield [re.sub("[\udc80-\udcff]", lambda c: chr(ord(c[0]) - 0xDC00), x) for x in lines]


def main() -> None:
    config = ParseConfig(**read_flags(ParseConfig, __doc__))
    config = replace(config, file=None) if config.file == "-" else config
    g = grammar.load(config.data)
    figure = plots.checked_path(config.figure) if config.figure else None
    if config.distance:
        g.require_levels()
    if hasattr(sys, "set_int_max_str_digits"):  # a count may have thousands of digits
        sys.set_int_max_str_digits(0)
    number = 0
    with progress(unit=" lines", disable=sys.stdout.isatty()) as bar:
        for lines in _read_lines(config.file):
            answers = _numbered_verdicts(g, lines, number + 1, config)
            for line, (verdict, tree) in zip(lines, answers, strict=True):
                number += 1
                if config.json:
                    print(json.dumps(verdict, ensure_ascii=False))
                else:
                    print(_as_text(g, verdict, tree))
                if figure and verdict["valid"]:
                    ((_, tree),) = _numbered_verdicts(g, [line], number, replace(config, tree=True))
                    plots.tree(figure, f"The best parse in {g.name}", trees.named(g, tree))
                    figure = None
            bar.update(len(lines))
    if figure:
        raise InputError(f"no string is valid, so {figure} is not drawn")


if __name__ == "__main__":
    run_script(main)
