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
    """The completions of a batch of prompts, by the perfect learner or by a model."""

    strings: list[np.ndarray]  # each prompt, followed by its completion
    ended: np.ndarray  # whether it ended before the context was full
    possible: np.ndarray  # False where the learner's data gives the prompt probability 0


@np.errstate(under="ignore", divide="ignore")  # a tiny probability may be 0, and log 0 is -inf
def complete(
    data: Grammar, prompts: np.ndarray, rng: np.random.Generator, temperature: float, context: int
) -> Attempts:
    """Finish each of the (n, cut) prompts, within as many tokens as a model with this context."""
    strings = []
    ended = []
    possible: list[bool] = []
    for batch in np.array_split(prompts, math.ceil(len(prompts) / _BATCH_SIZE)):
        parser = earley.Parser(data, rows=len(batch))
        columns = list(batch.T)  # the batch has a row for each string; it is read column by column
        for tokens in columns:
            parser.read(tokens)
        # parser.next has each string's next-token distribution. That is all zeros after an
        # impossible token, and after the string's end.
        possible += [row.any() for row in parser.next]
        while len(columns) < context and parser.next.any():
            tokens = _draw(parser.next, temperature, rng)
            parser.read(tokens)
            columns.append(tokens)
        for row in np.stack(columns, axis=1):
            eos_positions = np.flatnonzero(row == data.eos)
            ended.append(len(eos_positions) > 0)
            strings.append(row[: eos_positions.min(initial=len(row))])
    return Attempts(strings, np.array(ended), np.array(possible))


def _draw(p: np.ndarray, temperature: float, rng: np.random.Generator) -> np.ndarray:
    """A token for each row, with chances in proportion to p^(1 / temperature); -1 if p is all 0."""
    logits = np.log(p) / temperature
    # Adding Gumbel noise and taking the largest is the same as sampling from softmax(logits).
    tokens = (logits + rng.gumbel(size=p.shape)).argmax(axis=1)
    return np.where(p.any(axis=1), tokens, -1)
