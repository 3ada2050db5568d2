"""What a KL stands against: an n-gram model, and learners who know only the lower levels.

A model learns a layered grammar from the bottom up. A learner who knows the lowest levels exactly,
and nothing of those above, is itself a grammar, so its KL on a string is exact. Each baseline is
scored as evaluate.divergence scores a model, with one number for each string.

    ngram_kl(g, strings).mean()
    level_kl(g, strings, level=4).mean()
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cfglab import ngram, parse
from cfglab.cli import progress
from cfglab.grammar import Grammar, InputError, Rule
from cfglab.intervals import mean_interval

NGRAM_TOKENS = 500_000  # from which the n-gram model takes its counts
_TUNING_TOKENS = 40_000  # which choose its order and its smoothing
_STREAM = (0, 30, 1)  # no held-out or scored string comes from these random numbers
_LEVEL_TOKENS = 50_000  # on which compare() scores the learners, whose parser is the slower one
_CELLS_AT_ONCE = 1_000_000  # of the next-token tables

_Tables = Sequence[np.ndarray]


def ngram_kl(
    g: Grammar, xs: parse.Strings, *, tables: _Tables | None = None, context: int | None = None
) -> np.ndarray:
    """The KL of an n-gram model that was fitted on other strings of g.

    `tables` may be parse.next_token(g, xs). With a model's `context`, each KL covers the part of
    the string that the model's does.
    """
    return _kl(fitted_ngram(g).next_token, g, xs, tables, context)


@lru_cache(maxsize=4)
def fitted_ngram(g: Grammar) -> ngram.NGram:
    rng = np.random.default_rng(_STREAM)
    per_string = g.finite.mean_length + 1
    counted = g.sample(int(NGRAM_TOKENS / per_string) + 1, rng)
    tuning = g.sample(int(_TUNING_TOKENS / per_string) + 1, rng)
    return ngram.fit(counted, tuning, g.eos)


def level_kl(
    g: Grammar,
    xs: parse.Strings,
    level: int,
    *,
    tables: _Tables | None = None,
    context: int | None = None,
) -> np.ndarray:
    """The KL of `learner(g, level)`. The other arguments are as for ngram_kl."""
    return _kl(partial(parse.next_token, learner(g, level)), g, xs, tables, context)


def learner(g: Grammar, level: int) -> Grammar:
    """Who knows the rules of this level and those below it. The root is level 1.

    Of the levels above, it knows only how many of each of this level's symbols a string has on
    average. With n of them in all, it writes them in any order:

        S -> S X [1 - 1/n] | X [1/n]
        X -> each symbol of the level, by its share of the n
    """
    levels = g.require_levels()
    if not 1 <= level <= len(levels):
        raise InputError(f"{g.name} has the levels 1 to {len(levels)}, and not {level}")
    if level == 1:
        return g
    symbols = levels[level - 1]
    n = g.mean_counts[symbols].sum()
    known = sorted(a for lower in levels[level - 1 : -1] for a in lower)

    S, X = g.start, g.start + 1
    number = {a: a for a in range(g.start)} | {a: X + 1 + i for i, a in enumerate(known)}
    rules = [Rule(S, (S, X), 1 - 1 / n), Rule(S, (X,), 1 / n)]
    rules += [Rule(X, (number[a],), g.mean_counts[a] / n) for a in symbols]
    for a in known:
        for _, rhs, prob in g.rules_of[a]:
            rules.append(Rule(number[a], tuple(number[b] for b in rhs), prob))
    return replace(
        g,
        name=f"{g.name}-level{level}",
        nonterminals=("S", "X", *(f"N_{g.symbols[a]}" for a in known)),
        rules=tuple(rule for rule in rules if rule.prob > 0),  # n may be 1
    )


def _kl(
    next_token: Callable[[list[np.ndarray]], _Tables],
    g: Grammar,
    xs: parse.Strings,
    tables: _Tables | None,
    context: int | None,
) -> np.ndarray:
    """KL(truth || baseline), as a mean over each string's tokens and its end."""
    room = None if context is None else context - 1  # BOS takes one place
    strings = [x[:room] for x in parse.checked_strings(g, xs)]
    longest = max(map(len, strings), default=0)
    at_once = max(_CELLS_AT_ONCE // ((longest + 1) * (g.eos + 1)), 1)

    kl = []
    for first in progress(range(0, len(strings), at_once), desc="baselines"):
        batch = slice(first, first + at_once)
        truths = parse.next_token(g.finite, strings[batch]) if tables is None else tables[batch]
        for truth in truths:
            if not truth[:context].any(axis=1).all():
                raise InputError(f"a baseline's KL is only for strings of {g.name}")
        for truth, q in zip(truths, next_token(strings[batch]), strict=True):
            p = truth[: len(q)]
            possible = p > 0  # 0 log 0 counts as 0
            kl.append((p[possible] * np.log(p[possible] / q[possible])).sum() / len(p))
    return np.array(kl)


# A model among its baselines


def compare(
    g: Grammar, xs: parse.Strings, model_kl: np.ndarray, context: int | None = None
) -> dict[str, Any]:
    """Every baseline beside a model's `evaluate.divergence(model, g, xs).kl`.

    A "gap" is the model's KL less the baseline's, string by string, so its interval is narrower
    than those of the two. The learners are scored on as many of the first strings as is cheap.
    """
    xs = parse.checked_strings(g, xs)
    if len(model_kl) != len(xs) or not xs:
        raise InputError("compare needs one or more strings, and the model's KL on each of them")
    about_ngram = {"order": len(fitted_ngram(g).orders), "tokens": NGRAM_TOKENS}
    result: dict[str, Any] = {
        "ngram": about_ngram | _beside(ngram_kl(g, xs, context=context), model_kl)
    }
    if g.levels:
        tokens = np.cumsum([len(x) for x in xs])
        count = max(int(tokens.searchsorted(_LEVEL_TOKENS)), 1)
        result |= _ladder(g, xs[:count], model_kl[:count], context)
    return result


def _ladder(
    g: Grammar, xs: list[np.ndarray], model_kl: np.ndarray, context: int | None
) -> dict[str, Any]:
    """The learners from the terminals up, and the two whose KLs lie on either side of the model's.

    The first of those is None if the model is worse than every learner.
    """
    tables = parse.next_token(g, [x[: context and context - 1] for x in xs])
    rungs = []
    for level in range(len(g.require_levels()), 1, -1):
        kl = level_kl(g, xs, level, tables=tables, context=context)
        rungs.append({"level": level} | _beside(kl, model_kl))
    rungs.append({"level": 1} | _beside(np.zeros(len(xs)), model_kl))  # the grammar itself

    by_kl = sorted(rungs, key=lambda rung: -rung["kl"])
    worse = [rung["level"] for rung in by_kl if rung["gap"] < 0 and rung["level"] > 1]
    better = [rung["level"] for rung in by_kl if rung["level"] not in worse]
    return {"levels": rungs, "between": [worse[-1] if worse else None, better[0]]}


def _beside(kl: np.ndarray, model_kl: np.ndarray) -> dict[str, Any]:
    gap = model_kl - kl
    return {
        "kl": float(kl.mean()),
        "kl_interval": mean_interval(kl),
        "gap": float(gap.mean()),
        "gap_interval": mean_interval(gap),
        "samples": len(kl),
    }
