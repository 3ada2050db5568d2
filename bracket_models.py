"""Models that name a closing bracket's type, and decoders that read an LSTM's state.

This is section 4 of Sennhauser and Berwick. A model maps (batch, length) ids to one logit after
each character: if the next bracket closes, is it curly? dyck.py runs the experiments.

    model = LSTM(hidden=20)
    fit(model, short, corpus, lambda part: part.distance > 0, 3000, np.random.default_rng(0))
    wrong = mistakes(model, test)
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import brackets
from brackets import Corpus
from model import GPT, ModelConfig

REACH = 12  # how many past characters the sequence decoder recalls
TRANSFORMER_WIDTH = 32


class LSTM(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(4, 5)
        self.lstm = nn.LSTM(5, hidden, batch_first=True)
        self.output = nn.Linear(hidden, 1)

    def forward(self, ids: Tensor) -> Tensor:
        return self.output(self.lstm(self.embedding(ids))[0])[..., 0]

    @torch.no_grad()
    def states(self, ids: Tensor) -> Tensor:
        """[h, c] after each character: (batch, length, 2 hidden)."""
        state, found = None, []
        for x in self.embedding(ids).split(1, 1):
            state = self.lstm(x, state)[1]
            found.append(torch.cat(state, 2)[0])
        return torch.stack(found, 1)


class Transformer(nn.Module):
    """The GPT of the quick presets: rotary attention, with Canon layers. It reads a BOS first."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gpt = GPT(
            ModelConfig(5, "rot", 2, 2, dim, brackets.LENGTH, block="modern", canon=True)
        )

    def forward(self, ids: Tensor) -> Tensor:
        logits = self.gpt(F.pad(ids, (1, 0), value=4))[:, 1:]
        return logits[..., 3] - logits[..., 2]


def guesses(model: nn.Module, ids: Tensor) -> Tensor:
    """For each character, the logit that the characters before it give. The first has none."""
    return F.pad(model(ids[:, :-1]), (1, 0))


def fit(
    model: nn.Module,
    short: Corpus,
    corpus: Corpus,
    counts: Callable[[Corpus], np.ndarray],
    steps: int,
    rng: np.random.Generator,
    tick: Callable[[], object] = lambda: None,
) -> None:
    """Learn the brackets that `counts` picks: in short sentences first, and in a growing batch."""

    def loss(done: float) -> Tensor:
        phase, size = short if done < 0.25 else corpus, round(32 * min(0.5 + done, 1))
        part = phase.take(rng.integers(len(phase.ids), size=size))
        ids, weights = torch.from_numpy(part.ids).long(), torch.from_numpy(counts(part)).float()
        total = F.binary_cross_entropy_with_logits(
            guesses(model, ids), ids % 2.0, weights, reduction="sum"
        )
        return total / weights.sum().clamp(min=1)

    _minimise(model, loss, steps, 0.01, tick)


def _minimise(
    model: nn.Module,
    loss: Callable[[float], Tensor],
    steps: int,
    lr: float,
    tick: Callable[[], object],
) -> None:
    """Adam, with clipping and a rate that ends at 0. `loss` is told the share of the steps done."""
    adam = torch.optim.Adam(model.parameters(), lr, (0.9, 0.99), fused=True)
    for step in range(steps):
        loss(step / steps).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.param_groups[0]["lr"] = lr * min((step + 1) / 30, 1, (1 - step / steps) / 0.6)
        adam.step()
        adam.zero_grad()
        tick()


@torch.no_grad()
def mistakes(model: nn.Module, corpus: Corpus) -> np.ndarray:
    """Which characters are closing brackets whose type the model gets wrong."""
    parts = torch.from_numpy(corpus.ids).split(64)
    curly = torch.cat([guesses(model, ids.long()) > 0 for ids in parts]).numpy()
    return (curly != corpus.ids % 2) & (corpus.distance > 0)


def decode_depth(lstm: LSTM, known: np.ndarray, fresh: np.ndarray) -> dict[str, Any]:
    """The scalar decoder: a dense layer from [h, c] to the depth, fitted by least squares."""

    def examples(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        states = lstm.states(torch.from_numpy(ids).long()).flatten(0, 1)
        return F.pad(states, (0, 1), value=1).double().numpy(), brackets.depths(ids).ravel()

    (x, y), (states, depth) = examples(known), examples(fresh)
    guess = states @ np.linalg.lstsq(x, y, rcond=None)[0]
    return {
        "error": float(abs(guess - depth).mean()),
        "error_of_constant": float(abs(np.median(y) - depth).mean()),
        "guessed": [(d, float(guess[depth == d].mean())) for d in np.unique(depth).tolist()],
    }


class Decoder(nn.Module):
    """The sequence decoder: an LSTM that is given a state, and writes the past, last first."""

    def __init__(self, width: int, hidden: int = 64) -> None:
        super().__init__()
        self.lstm, self.output = nn.LSTM(width, hidden, batch_first=True), nn.Linear(hidden, 4)

    def forward(self, states: Tensor) -> Tensor:
        return self.output(self.lstm(states[:, None].expand(-1, REACH, -1))[0])  # (B, REACH, 4)


def decode_past(
    lstm: LSTM,
    decoder: Decoder,
    known: np.ndarray,
    fresh: np.ndarray,
    steps: int,
    rng: np.random.Generator,
    tick: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """From k = 1 on, the error in the k-th last character's type, if it is relevant and if not."""

    def examples(ids: np.ndarray) -> tuple[Tensor, Tensor]:
        text = torch.from_numpy(ids).long()
        states, past = lstm.states(text)[:, REACH - 1 :], text.unfold(1, REACH, 1).flip(2)
        return states.flatten(0, 1), past.flatten(0, 1)

    (x, y), (states, past) = examples(known), examples(fresh)
    mean, scale = x.mean(0), x.std(0) + 1e-3  # c has no bound

    def loss(done: float) -> Tensor:
        rows = rng.integers(len(x), size=256)
        return F.cross_entropy(decoder((x[rows] - mean) / scale).mT, y[rows])

    _minimise(decoder, loss, steps, 0.02, tick)
    with torch.no_grad():
        chances = torch.cat([decoder((s - mean) / scale).softmax(2) for s in states.split(1000)])
    wrong = ((chances[..., 1::2].sum(2) > 0.5) != past % 2).numpy()
    relevant = brackets.relevant(fresh, REACH)[:, REACH - 1 :].reshape(-1, REACH)
    return {
        name: ((wrong & which).sum(0) / which.sum(0).clip(min=1)).tolist()
        for name, which in (("relevant", relevant), ("irrelevant", ~relevant))
    }
