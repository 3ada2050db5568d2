"""A grammar's strings as the three files from which nanoGPT trains and samples.

train.bin and val.bin are streams of 16-bit token ids, BOS x EOS BOS x EOS ..., from which nanoGPT
cuts random windows, as the paper does. meta.pkl holds the vocabulary. The ids are our own, so the
trained model can be scored as it is.

    python grammar.py --data cfg3f --nanogpt nanoGPT/data/cfg3f
"""

import math
import pickle
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from cfglab import files
from cfglab.grammar import Grammar, InputError

_FILES = ("train.bin", "val.bin", "meta.pkl")
_LARGEST_VOCABULARY = 2**16
_TOKENS_AT_ONCE = 500_000


def save(g: Grammar, folder: str | Path, tokens: int, seed: int = 0) -> None:
    """Write `tokens` tokens to train on, and a tenth as many, drawn apart, to validate on."""
    folder = Path(folder)
    if g.vocab_size > _LARGEST_VOCABULARY:
        raise InputError(
            f"{g.name} has {g.vocab_size:,} tokens with EOS, BOS and MASK, and nanoGPT's 16-bit "
            f"files hold {_LARGEST_VOCABULARY:,}; use fewer terminals, or batches.GrammarDataset"
        )
    for name in _FILES:
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists; delete it, or choose another folder")

    folder.mkdir(parents=True, exist_ok=True)
    train_rng, val_rng = np.random.default_rng(seed).spawn(2)
    contents: dict[str, Iterable[bytes]] = {
        "train.bin": _stream(g, tokens, train_rng),
        "val.bin": _stream(g, math.ceil(tokens / 10), val_rng),
        "meta.pkl": [pickle.dumps(_vocabulary(g))],
    }
    with ExitStack() as stack:  # the files appear only once all three are whole
        for name, chunks in contents.items():
            file = stack.enter_context(files.replacing(folder / name))
            file.writelines(chunks)
            file.flush()


def _stream(g: Grammar, tokens: int, rng: np.random.Generator) -> Iterator[bytes]:
    """Whole strings, up to the first that brings the file to so many tokens."""
    written = 0
    with tqdm(total=tokens, unit="token", unit_scale=True, leave=False, delay=2) as bar:
        for string in _endless_strings(g, rng):
            yield np.concatenate([[g.bos], string, [g.eos]]).astype(np.uint16).tobytes()
            written += len(string) + 2
            if written >= tokens:
                return
            bar.update(len(string) + 2)


def _endless_strings(g: Grammar, rng: np.random.Generator) -> Iterator[np.ndarray]:
    strings_at_once = math.ceil(_TOKENS_AT_ONCE / (g.finite.mean_length + 2))
    while True:
        yield from g.sample(strings_at_once, rng)


def _vocabulary(g: Grammar) -> dict[str, Any]:
    """nanoGPT's sample.py joins the tokens' texts with nothing between, and prompts with a newline.

    So BOS is a newline, and if any terminal has several characters, each ends in a space.
    """
    itos = {token: g.decode([token]) for token in range(g.vocab_size)}
    if any(len(itos[token]) > 1 for token in range(g.eos)):
        itos |= {token: itos[token] + " " for token in range(g.eos)}
    itos[g.bos] = "\n"
    stoi = {text: token for token, text in itos.items()}
    return {"vocab_size": g.vocab_size, "itos": itos, "stoi": stoi}
