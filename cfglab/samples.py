"""Look at what a model writes: where a string first goes wrong, and what the model expected there.

A token is impossible if its true probability is 0: no string of the grammar goes on in that way.
The end is a token too, so a string that stops too early has an impossible EOS. Training and
`cfglab generate` show a run's samples with these functions.

    python -m cfglab generate runs/demo-rot-demo-seed0 --prompt "3 1" --probabilities
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cfglab import parse
from cfglab.generate import Model, Setup, borrowed, check_model
from cfglab.grammar import Grammar

_MOST_LISTED = 4  # tokens in a row of the table, and in a list of those allowed


@dataclass(frozen=True)
class Sample:
    """A model's string, beside the truth."""

    tokens: np.ndarray  # without BOS; the last is EOS, unless the context cut the string off
    exact: np.ndarray  # row i is P(token i | the tokens before it): (tokens, vocabulary)

    @property
    def first_impossible(self) -> int | None:
        """The index of the first token whose true probability is 0."""
        of_written = self.exact[np.arange(len(self.tokens)), self.tokens]
        impossible = np.flatnonzero(of_written == 0)
        return int(impossible[0]) if len(impossible) else None


def judge(g: Grammar, strings: list[np.ndarray], ended: np.ndarray) -> list[Sample]:
    """Parse the strings that evaluate.complete gave."""
    tables = parse.next_token(g.finite, strings)
    samples = []
    for string, has_ended, table in zip(strings, ended, tables, strict=True):
        tokens = np.append(string, g.eos) if has_ended else string
        exact = np.zeros((len(tokens), g.vocab_size))  # BOS and MASK are never possible
        exact[:, : g.eos + 1] = table[: len(tokens)]
        samples.append(Sample(tokens, exact))
    return samples


@torch.no_grad()
def predictions(model: Model, g: Grammar, sample: Sample, setup: Setup = Setup()) -> np.ndarray:
    """The model's counterpart of `sample.exact`, at temperature 1."""
    with borrowed(model, g, setup) as (model, g, setup):
        check_model(model, g, setup)
        ids = torch.tensor([[g.bos, *sample.tokens[:-1]]], device=setup.device)
        return model(ids)[0].float().softmax(dim=1).numpy(force=True)


def verdict(g: Grammar, sample: Sample, prompt_length: int = 0) -> str:
    """Whether the string is valid, and if not, why. Tokens are counted from 1."""
    i = sample.first_impossible
    cut_off = sample.tokens[-1] != g.eos
    if i is None:
        return "possible so far, but cut off by the context" if cut_off else "valid"

    if i < prompt_length:
        fault = f"the prompt itself is impossible, at token {i + 1}"
    elif sample.tokens[i] == g.eos:
        fault = f"it ends too early, at token {i + 1}"
    else:
        fault = f"token {i + 1} is impossible"
    allowed = listed(g, np.flatnonzero(sample.exact[i]))
    text = f"{fault}, where the grammar allows {allowed}"
    return f"{text}; later cut off by the context" if cut_off else text


def marked(g: Grammar, sample: Sample) -> str:
    """The string, with its first impossible token between >> and <<."""
    return " ".join(_marked_words(g, sample))


def choices(g: Grammar, sample: Sample, predicted: np.ndarray) -> list[dict[str, Any]]:
    """For each token written, the model's and the exact probability of the likeliest options.

    It stops at an impossible token, since there are no exact probabilities after that.
    """
    words = _marked_words(g, sample)
    if sample.first_impossible is not None:
        words = words[: sample.first_impossible + 1]
    count = min(_MOST_LISTED, g.eos + 1)

    found = []
    for i, word in enumerate(words):
        interest = np.maximum(predicted[i], sample.exact[i])
        interest[g.bos :] = -1  # BOS and MASK are shown only if they were written
        interest[sample.tokens[i]] = np.inf
        options = [
            {
                "token": g.decode([token]),
                "model": float(predicted[i, token]),
                "exact": float(sample.exact[i, token]),
            }
            for token in sorted(np.argsort(-interest)[:count])
        ]
        found.append({"written": word, "options": options})
    return found


def _marked_words(g: Grammar, sample: Sample) -> list[str]:
    words = [g.decode([token]) for token in sample.tokens]
    i = sample.first_impossible
    if i is not None:
        words[i] = f">>{words[i]}<<"
    return words


def listed(g: Grammar, tokens: np.ndarray) -> str:
    """The first few of these tokens, in words."""
    words = [g.decode([token]) for token in tokens[:_MOST_LISTED]]
    if len(tokens) > _MOST_LISTED:
        words.append(f"{len(tokens) - _MOST_LISTED:,} more")
    return " or ".join(words)
