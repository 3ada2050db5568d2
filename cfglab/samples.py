"""Look at what a model writes: where a string first goes wrong, and what the model expected there.

A token is impossible if its true probability is 0: no string of the grammar goes on in that way.
The end is a token too, so a string that stops too early has an impossible EOS. generate.py shows
a run's samples with these functions.

    python -m cfglab generate runs/demo-rot-demo-seed0 --prompt "3 1" --probabilities
"""

from dataclasses import dataclass

import numpy as np
import torch

from cfglab import parse
from cfglab.generate import Model, Setup, adapt, check_model
from cfglab.grammar import Grammar, InputError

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
    samples = []
    for string, has_ended, table in zip(strings, ended, parse.next_token(g, strings), strict=True):
        tokens = np.append(string, g.eos) if has_ended else string
        exact = np.zeros((len(tokens), g.vocab_size))  # BOS and MASK are never possible
        exact[:, : g.eos + 1] = table[: len(tokens)]
        samples.append(Sample(tokens, exact))
    return samples


@torch.no_grad()
def predictions(model: Model, g: Grammar, sample: Sample, setup: Setup = Setup()) -> np.ndarray:
    """The model's counterpart of `sample.exact`, at temperature 1."""
    model, setup = adapt(model, setup)
    check_model(model, g, setup)
    ids = torch.tensor([[g.bos, *sample.tokens[:-1]]], device=setup.device)
    return model(ids)[0].float().softmax(dim=1).numpy(force=True)


# The idea ends here. The rest reads a prompt, and turns a Sample into text.


def _read_prompt(g: Grammar, text: str, context: int) -> np.ndarray:
    prompt = g.encode(text)
    for word, token in zip(g.split(text), prompt, strict=True):
        if token < 0:
            raise InputError(
                f"the prompt has {word!r}, which is not a terminal of {g.name}; "
                f"use {_listed(g, np.arange(g.eos))}"
            )
    if len(prompt) >= context:
        raise InputError(
            f"a prompt of {len(prompt)} tokens leaves no room in a context of {context}; shorten it"
        )
    return prompt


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
    allowed = _listed(g, np.flatnonzero(sample.exact[i]))
    text = f"{fault}, where the grammar allows {allowed}"
    return f"{text}; later cut off by the context" if cut_off else text


def marked(g: Grammar, sample: Sample) -> str:
    """The string, with its first impossible token between >> and <<."""
    return " ".join(_marked_words(g, sample))


def table(g: Grammar, sample: Sample, predicted: np.ndarray) -> str:
    """A row for each token, with the model's and the exact probability of the likeliest choices.

    It stops at an impossible token, since there are no exact probabilities after that.
    """
    from cfglab import plots

    last = sample.first_impossible
    if last is None:
        last = len(sample.tokens) - 1
    words = _marked_words(g, sample)
    count = min(_MOST_LISTED, g.eos + 1)

    rows = []
    for i in range(last + 1):
        exact = sample.exact[i]
        interest = np.maximum(predicted[i], exact)
        interest[g.bos :] = -1  # BOS and MASK are shown only if they were written
        interest[sample.tokens[i]] = np.inf
        cells = [words[i]]
        for token in sorted(np.argsort(-interest)[:count]):
            exact_text = f"{exact[token]:.3f}" if exact[token] else "0"
            cells += [f"  {g.decode([token])}", f"{predicted[i, token]:.3f}", exact_text]
        rows.append(cells)
    columns = ["written", *["  token", "model", "exact"] * count]
    return plots.table("at", plots.Grid(None, range(1, last + 2), columns, texts=rows))


def _marked_words(g: Grammar, sample: Sample) -> list[str]:
    words = [g.decode([token]) for token in sample.tokens]
    i = sample.first_impossible
    if i is not None:
        words[i] = f">>{words[i]}<<"
    return words


def _listed(g: Grammar, tokens: np.ndarray) -> str:
    words = [g.decode([token]) for token in tokens[:_MOST_LISTED]]
    if len(tokens) > _MOST_LISTED:
        words.append(f"{len(tokens) - _MOST_LISTED:,} more")
    return " or ".join(words)
