"""The perfect learner of a grammar: it draws each token from the true next-token distribution.

robust.py scores it beside a model, to show how much of the model's behaviour is exact inference.

    attempts = learner.complete(g, prompts, rng, temperature=0.1, context=512)
"""

import math
from typing import NamedTuple

import numpy as np

from cfglab import earley
from cfglab.grammar import Grammar

_BATCH_SIZE = 50  # strings that are completed together


class Attempts(NamedTuple):
    """The completions of a batch of prompts. A string is None if it is unfinished or impossible."""

    strings: list[np.ndarray | None]  # each prompt, followed by its completion
    unfinished: int  # how many had not ended when the model's context was full
    impossible: int = 0  # how many prompts have probability 0 for the perfect learner


@np.errstate(under="ignore", divide="ignore")  # a tiny probability may be 0, and log 0 is -inf
def complete(
    data: Grammar, prompts: np.ndarray, rng: np.random.Generator, temperature: float, context: int
) -> Attempts:
    """Finish each of the (n, cut) prompts, within as many tokens as a model with this context."""
    strings: list[np.ndarray | None] = []
    impossible = 0
    for batch in np.array_split(prompts, math.ceil(len(prompts) / _BATCH_SIZE)):
        parser = earley.Parser(data, rows=len(batch))
        columns = list(batch.T)  # the batch has a row for each string; it is read column by column
        for tokens in columns:
            parser.read(tokens)
        # parser.next has each string's next-token distribution. That is all zeros after an
        # impossible token, and after the string's end.
        prompt_is_possible = parser.next.any(axis=1)
        impossible += int((~prompt_is_possible).sum())
        while len(columns) < context and parser.next.any():
            tokens = _draw(parser.next, temperature, rng)
            parser.read(tokens)
            columns.append(tokens)
        for row in np.stack(columns, axis=1):
            eos_positions = np.flatnonzero(row == data.eos)
            has_ended = len(eos_positions) > 0
            strings.append(row[: eos_positions[0]] if has_ended else None)
    unfinished = sum(string is None for string in strings) - impossible
    return Attempts(strings, unfinished, impossible)


def _draw(p: np.ndarray, temperature: float, rng: np.random.Generator) -> np.ndarray:
    """A token for each row, with chances in proportion to p^(1 / temperature); -1 if p is all 0."""
    logits = np.log(p) / temperature
    # Adding Gumbel noise and taking the largest is the same as sampling from softmax(logits).
    tokens = (logits + rng.gumbel(size=p.shape)).argmax(axis=1)
    return np.where(p.any(axis=1), tokens, -1)
