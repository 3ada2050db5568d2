"""Write a run as a folder that transformers loads, with its tokenizer and without custom code.

With the GPT-2 block, our abs model is transformers' GPT-2, and our rot model is its GPT-NeoX.
Only the names and the layouts of the weights differ. No other run has such a twin.

    cfglab export runs/demo-rot-gpt2_demo-seed0 exported

    model = AutoModelForCausalLM.from_pretrained("exported")
    tokenizer = AutoTokenizer.from_pretrained("exported")
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from cfglab.grammar import Grammar, InputError
from cfglab.model import GPT, ModelConfig

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast


def to_transformers(model: GPT, g: Grammar) -> PreTrainedModel:
    """A copy of the model as transformers' own, on the CPU and in evaluation mode."""
    from transformers import GenerationConfig

    _require_twin(model.config)
    twin = _gpt2(model, g) if model.config.pos == "abs" else _gpt_neox(model, g)
    twin.generation_config = GenerationConfig(
        **_special_ids(g),
        max_length=model.config.context,
        do_sample=True,  # a grammar is a distribution, so the likeliest string says little
        top_k=0,  # off; the default would keep 50 tokens
    )
    return twin.eval()


def _require_twin(config: ModelConfig) -> None:
    parts_without_twin = {
        "a layer of its own": getattr(config, "own_layer", None) is not None,
        "a masked objective": not getattr(config, "causal", True),
        f"{config.pos} attention": config.pos not in ("abs", "rot"),
        "the modern block": getattr(config, "block", "gpt2") != "gpt2",
        "Canon layers": getattr(config, "canon", False),
    }
    for part, is_used in parts_without_twin.items():
        if is_used:
            raise _no_twin(part)


def _no_twin(part: str) -> InputError:
    return InputError(
        f"transformers has no model like this one, which has {part}; export takes a run trained "
        "with --pos abs or rot, --block gpt2 and --no-canon, as in --preset gpt2_demo"
    )


def _gpt2(model: GPT, g: Grammar) -> PreTrainedModel:
    from transformers import GPT2Config, GPT2LMHeadModel

    ours = model.config
    config = GPT2Config(
        **_special_ids(g),
        vocab_size=ours.vocab_size,
        n_positions=ours.context,
        n_embd=ours.dim,
        n_layer=ours.layers,
        n_head=ours.heads,
        embd_pdrop=ours.dropout,
        attn_pdrop=ours.dropout,
        resid_pdrop=ours.dropout,
    )
    names = {"tokens": "wte", "positions": "wpe", "norm": "ln_f"}
    for i in range(ours.layers):
        names |= {
            f"blocks.{i}.norms.attention": f"h.{i}.ln_1",
            f"blocks.{i}.attention.qkv": f"h.{i}.attn.c_attn",
            f"blocks.{i}.attention.out": f"h.{i}.attn.c_proj",
            f"blocks.{i}.norms.mlp": f"h.{i}.ln_2",
            f"blocks.{i}.up": f"h.{i}.mlp.c_fc",
            f"blocks.{i}.down": f"h.{i}.mlp.c_proj",
        }
    weights = _renamed(model, names)
    for our_name, their_name in names.items():
        if isinstance(model.get_submodule(our_name), nn.Linear):  # GPT-2 keeps these as (in, out)
            weights[f"{their_name}.weight"] = weights[f"{their_name}.weight"].T

    twin = GPT2LMHeadModel(config)
    twin.base_model.load_state_dict(weights)  # the head is tied to the embeddings, as ours is
    return twin


def _gpt_neox(model: GPT, g: Grammar) -> PreTrainedModel:
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    ours = model.config
    D = ours.dim // ours.heads
    turning_share = 2 * (D // 8) / D  # a quarter of a head's channels, rounded down to whole pairs
    config = GPTNeoXConfig(
        **_special_ids(g),
        vocab_size=ours.vocab_size,
        max_position_embeddings=ours.context,
        hidden_size=ours.dim,
        intermediate_size=4 * ours.dim,
        num_hidden_layers=ours.layers,
        num_attention_heads=ours.heads,
        hidden_dropout=ours.dropout,
        attention_dropout=ours.dropout,
        hidden_act="gelu_new",  # the tanh form
        rotary_pct=turning_share,
        use_parallel_residual=False,
        tie_word_embeddings=True,
    )
    config.rotary_pct = turning_share  # transformers 5 saves it under a name that 4 does not read
    names = {"tokens": "embed_in", "norm": "final_layer_norm"}
    for i in range(ours.layers):
        names |= {
            f"blocks.{i}.norms.attention": f"layers.{i}.input_layernorm",
            f"blocks.{i}.attention.qkv": f"layers.{i}.attention.query_key_value",
            f"blocks.{i}.attention.out": f"layers.{i}.attention.dense",
            f"blocks.{i}.norms.mlp": f"layers.{i}.post_attention_layernorm",
            f"blocks.{i}.up": f"layers.{i}.mlp.dense_h_to_4h",
            f"blocks.{i}.down": f"layers.{i}.mlp.dense_4h_to_h",
        }
    weights = _renamed(model, names)
    for name, weight in weights.items():
        if "query_key_value" in name:
            # Our rows are all the queries, then the keys, then the values. Theirs go head by head:
            #     q1 q2 k1 k2 v1 v2    to    q1 k1 v1 q2 k2 v2
            by_part = weight.unflatten(0, (3, ours.heads, D))
            weights[name] = by_part.transpose(0, 1).flatten(0, 2)

    twin = GPTNeoXForCausalLM(config)
    twin.base_model.load_state_dict(weights)
    return twin


def _renamed(model: GPT, names: dict[str, str]) -> dict[str, Tensor]:
    """The weights and biases of these layers, under the layers' new names."""
    weights: dict[str, Tensor] = {}
    for our_name, their_name in names.items():
        weights |= model.get_submodule(our_name).state_dict(prefix=f"{their_name}.")
    return weights


def _special_ids(g: Grammar) -> dict[str, int]:
    """MASK serves as padding: no string holds it, so masking the padding never hides an EOS."""
    return {"bos_token_id": g.bos, "eos_token_id": g.eos, "pad_token_id": g.mask}


def tokenizer_for(g: Grammar) -> PreTrainedTokenizerFast:
    """A tokenizer that gives BOS, and then g.encode(text). A word that g lacks is an error."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = [g.decode([token]) for token in range(g.vocab_size)]
    terminals = words[: g.eos]
    eos, bos, mask = words[g.eos :]
    vocabulary = {word: token for token, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=g.decode([-1])))

    splits: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.WhitespaceSplit()]
    if all(len(word) == 1 for word in terminals):  # then the spaces may be left out
        splits.append(pre_tokenizers.Split(Regex("."), behavior="isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, g.bos)]
    )

    # transformers finds a special token even inside a word, and would cut a terminal a<eos>b up.
    is_inside_a_word = any(special in word for special in (eos, bos, mask) for word in terminals)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=bos,
        eos_token=eos,
        pad_token=mask,
        split_special_tokens=is_inside_a_word,  # True has them read like any other word
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
    )


def save(model: GPT, g: Grammar, folder: str | Path) -> None:
    """Write the model and its tokenizer into a folder that is new or empty."""
    folder = Path(folder)
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty; choose a new folder, or delete that one")
    twin = to_transformers(model, g)
    tokenizer = tokenizer_for(g)
    tokenizer.model_max_length = model.config.context
    twin.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    # transformers 5 saves the tokenizer's class under a new name. The old one loads in 4 and in 5.
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    path.write_text(json.dumps(settings, indent=2))


# The idea ends here. What follows is the command line.


@dataclass(frozen=True)
class ExportConfig:
    run: str = field(metadata={"help": "a run folder", "positional": True})
    folder: str = field(metadata={"help": "a new or empty folder to write", "positional": True})
    checkpoint: str = field(
        default="best", metadata={"help": "best, last, or a snapshot such as step100"}
    )


def main() -> None:
    from cfglab import runs
    from cfglab.cli import read_flags

    config = ExportConfig(**read_flags(ExportConfig, __doc__))
    if runs.read_config(config.run).layer:  # or loading would ask for the layer's file, in vain
        raise _no_twin("a layer of its own")
    run = runs.load(config.run, checkpoint=config.checkpoint)
    _require_twin(run.model.config)  # before the wait for transformers
    if not find_spec("transformers"):
        raise InputError("export needs `pip install transformers`")
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    save(run.model, run.grammar, config.folder)
    twin = AutoModelForCausalLM.from_pretrained(config.folder)
    gap = _largest_gap(run.model, twin, run.grammar)
    print(f"{config.folder}: {type(twin).__name__}, from step {run.step:,} of {config.run}")
    print(f"read back, its logits are within {gap:.1e} of ours")


@torch.no_grad()
def _largest_gap(model: GPT, twin: PreTrainedModel, g: Grammar) -> float:
    """Between the logits of the two models, on a string of the grammar."""
    (string,) = g.sample(1, np.random.default_rng(0))
    ids = torch.tensor([[g.bos, *string]])[:, : model.config.context]
    return float((model(ids) - twin(ids).logits).abs().max())


if __name__ == "__main__":
    from cfglab.cli import run_script

    run_script(main)
