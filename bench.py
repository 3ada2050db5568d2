"""Speed beside the peers. Each ratio is measured in one run, so run it on an idle machine.

It needs the peers: pip install ".[bench]"

    python bench.py
    python bench.py --only step generate --device cuda
"""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import grammar
import machine
import notation
import optim
import parse
import runs
import train
from batches import Batch, batches
from cli import InputError, flag, notice, progress, read_flags, run_script
from config import TrainConfig, train_config
from generate import generate
from grammar import Grammar
from machine import Machine
from model import GPT, ModelConfig


@dataclass(frozen=True)
class BenchConfig:
    only: tuple[str, ...] = flag(
        (), "some of: parser, data, step, generate (default: those four), verdicts, peak"
    )
    data: str = flag("cfg3f", "the grammar, for `parser` and `verdicts`")
    samples: int = flag(2000, "how many of its strings they take", 1)
    strings: str | None = flag(None, "a file of strings to take in place of samples")
    layers: int = flag(2, "blocks in the compared models; the paper has 12", 1)
    dim: int = flag(768, "their width, in heads of 64", 64)
    batch_size: int = flag(4, "rows of 512 tokens in a training step", 1)
    repeats: int = flag(5, "timings of each side, of which the median counts", 1)
    tflops: float = flag(989.0, "the GPU's peak rate, for `--only peak`; this is an H100's", 1)
    device: str = flag("auto", "cpu, cuda, cuda:N or mps")
    json: bool = flag(False, "print a JSON object for each row")


class _Row(NamedTuple):
    task: str
    ms: float
    against: str
    against_ms: float


def _race(repeats: int, *sides: Callable[[], object]) -> list[float]:
    """Each side's median milliseconds. They take turns, so a busy moment hurts all alike."""
    times = np.zeros((repeats + 1, len(sides)))
    for turn in progress(times):
        for i, side in enumerate(sides):
            began = time.perf_counter()
            side()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            turn[i] = time.perf_counter() - began
    return list(1000 * np.median(times[1:], axis=0))  # the first turn warms up


def _strings(config: BenchConfig) -> tuple[Grammar, list[np.ndarray]]:
    g = grammar.load(config.data)
    if config.strings:
        return g, [g.encode(line) for line in notation.read_text(Path(config.strings)).splitlines()]
    return g, g.sample(config.samples, np.random.default_rng(0))


def _parser_rows(config: BenchConfig, here: Machine) -> Iterator[_Row]:
    """Whole next-token tables. The peer is so slow that it gets ten strings, and we get all."""
    from genlm.grammar import CFG, EOS, EarleyLM, Float

    g, xs = _strings(config)
    few, symbols = xs[:10], [*g.terminals, *(f"<{a}>" for a in g.nonterminals)]
    rules = CFG(Float, symbols[g.start], set(g.terminals))
    for lhs, rhs, prob in g.rules:
        rules.add(prob, symbols[lhs], *(symbols[b] for b in rhs))
    peer = EarleyLM(rules)

    def peer_table(x: np.ndarray) -> list[list[float]]:
        peer.clear_cache()
        words = tuple(symbols[t] for t in x)
        rows = (peer.p_next(words[:i]) for i in range(len(x) + 1))
        return [[row[word] for word in (*g.terminals, EOS)] for row in rows]

    if (gap := abs(parse.next_token(g, [xs[0][:10]])[0] - peer_table(xs[0][:10])).max()) > 1e-7:
        notice(f"warning: genlm-grammar's table differs from ours, by up to {gap:.2g}")
    ours, theirs = _race(
        config.repeats, lambda: parse.next_token(g, xs), lambda: [*map(peer_table, few)]
    )
    share = sum(len(x) + 1 for x in few) / sum(len(x) + 1 for x in xs)
    task = f"next-token table, a string of {g.name}"
    yield _Row(task, ours / len(xs), "genlm-grammar", theirs / share / len(xs))


def _verdict_rows(config: BenchConfig, here: Machine) -> Iterator[_Row]:
    """Valid or not. NLTK fills its chart, and is not asked for trees."""
    import nltk

    g, xs = _strings(config)
    symbols = [*g.terminals, *map(nltk.Nonterminal, g.nonterminals)]
    rules = [nltk.Production(symbols[a], [symbols[b] for b in rhs]) for a, rhs, _ in g.rules]
    peer, xs = nltk.LeftCornerChartParser(nltk.CFG(symbols[g.start], rules)), xs[:100]

    def peer_accepts(x: np.ndarray) -> bool:
        whole = {"start": 0, "end": len(x), "lhs": symbols[g.start], "is_complete": True}
        return -1 not in x and any(
            True for _ in peer.chart_parse(g.decode(x).split()).select(**whole)
        )

    assert [*map(peer_accepts, xs[:5])] == [*parse.accepts(g, xs[:5])]
    ms = _race(config.repeats, lambda: parse.accepts(g, xs), lambda: [*map(peer_accepts, xs)])
    task = f"verdict, a string of {g.name}"
    yield _Row(task, ms[0] / len(xs), "NLTK's left-corner parser", ms[1] / len(xs))


def _data_rows(config: BenchConfig, here: Machine) -> Iterator[_Row]:
    """Making batches with exact targets, beside training on them, for the two quick presets."""
    for preset in ("demo", "laptop"):
        c = train_config({"preset": preset})
        g = grammar.load(c.data)
        model = GPT(runs.model_config(c, g)).to(here.device)
        data, optimizers = batches(g, c), optim.create(model, c)
        some = _take(data, 20)
        (stepping,) = _race(config.repeats, partial(_train_on, some, model, optimizers, c, here))
        (making,) = _race(config.repeats, partial(_take, data, 480))
        yield _Row(
            f"a batch with exact targets, {preset}",
            making / 480,
            "its training step",
            stepping / 20,
        )


def _step_rows(config: BenchConfig, here: Machine) -> Iterator[_Row]:
    """Forward, backward and the same fused AdamW, uncompiled, on rows of 512 tokens."""
    c = TrainConfig(batch_size=config.batch_size)
    batch = next(batches(grammar.load("cfg3f"), c))

    def stepper(network: nn.Module) -> Callable[[], None]:
        for name, p in network.named_parameters():
            if here.bfloat16 and name.endswith(("q_bias", "v_bias")):  # or DeBERTa's mask overflows
                p.data = p.data.bfloat16()
        adamw = torch.optim.AdamW(network.to(here.device).train().parameters(), fused=True)
        return partial(_train_on, [batch], network, [adamw], c, here)

    for pos, name in (("abs", "GPT-2"), ("rot", "GPT-NeoX"), ("rel", "DeBERTa")):
        ours, theirs = _race(
            config.repeats, stepper(_ours(pos, config)), stepper(_Peer(pos, config))
        )
        yield _Row(f"training step, {pos}", ours, f"transformers' {name}", theirs)
    mixer = _ours("uni", config, context=4096).get_submodule("blocks.0.attention").to(here.device)
    xs = [torch.randn(4096 // T, T, config.dim, device=here.device) for T in (4096, 512)]
    long, short = _race(config.repeats, *(partial(_pass_through, mixer, x) for x in xs))
    yield _Row("uni attention, 1 row of 4,096", long, "8 rows of 512", short)


def _peak_rows(config: BenchConfig, here: Machine) -> Iterator[_Row]:
    """The paper's training step, compiled, beside the time its arithmetic takes at the peak rate.

    Only the scores that the causal mask lets through count as arithmetic.
    """
    g = grammar.load("cfg3f")
    for pos, products in {"abs": 2, "rot": 2, "rel": 4, "pos": 1, "uni": 0}.items():
        c = train_config({"pos": pos})
        model = GPT(runs.model_config(c, g)).to(here.device)
        c = replace(c, micro_batch=train.rows_that_fit(model, here))
        torch.compiler.reset()
        steps = partial(_train_on, _take(batches(g, c), 10), train.for_training(model, c, here))
        (ms,) = _race(config.repeats, partial(steps, optim.create(model, c), c, here))
        # Once for each token: rel projects its table of distances only once for a whole batch.
        linear = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
        weights = sum(m.weight.numel() for name, m in linear.items() if ".to_" not in name)
        each = 6 * weights + 3 * products * c.layers * c.context * c.dim
        tokens = c.batch_size * c.context
        task = f"the paper's step, {pos}: {tokens / ms * 1e4:,.0f} tokens a second"
        yield _Row(task, ms / 10, "its arithmetic at the peak", tokens * each / config.tflops / 1e9)


def _generate_rows(config: BenchConfig, here: Machine) -> Iterator[_Row]:
    """64 strings that end as cfg3f's do; then 64 of one length, where none can be dropped early."""
    g = grammar.load("cfg3f")
    prompts = torch.full((64, 1), g.bos, device=here.device)
    ours = _ours("rot", config).to(here.device).eval()
    peer = _Peer("rot", config).to(here.device).eval()
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 511, "pad_token_id": g.eos}
    sides = {
        ours.head: partial(generate, ours, prompts, g.eos, 512),
        peer.model.get_output_embeddings(): partial(
            peer.model.generate, prompts, attention_mask=torch.ones_like(prompts), **options
        ),
    }
    true_lengths = [len(x) for x in g.sample(20_000, np.random.default_rng(0))]
    for name, lengths in (("cfg3f's lengths", true_lengths), ("250 tokens", [250])):
        steered = [partial(_with_lengths, lengths, head, run) for head, run in sides.items()]
        ms = _race(config.repeats, *steered)
        yield _Row(f"generating 64 strings of {name}, rot", ms[0], "transformers' generate", ms[1])


def _with_lengths(lengths: list[int], head: nn.Module, run: Callable[[], object]) -> None:
    """Generate, with logits that end strings at these lengths, as a trained model's would."""
    counts = np.bincount(lengths)
    chances = iter(counts / counts[::-1].cumsum()[::-1])  # of ending now, having come this far

    def steer(module: nn.Module, inputs: object, logits: Tensor) -> Tensor:
        end = next(chances)
        return logits.new_tensor([1 - end, 0, 0, end, 0, 0]).log().expand_as(logits)

    with head.register_forward_hook(steer):
        run()


def _ours(pos: str, config: BenchConfig, context: int = 512) -> GPT:
    heads = 8 if pos == "uni" else config.dim // 64
    return GPT(ModelConfig(6, pos, config.layers, heads, config.dim, context))


class _Peer(nn.Module):
    """transformers' model for a kind of attention, at our size, without dropout: ids to logits."""

    model: Any

    def __init__(self, pos: str, config: BenchConfig) -> None:
        import transformers as hf

        super().__init__()
        size = {"vocab_size": 6, "hidden_size": config.dim, "num_hidden_layers": config.layers}
        size |= {"num_attention_heads": config.dim // 64, "max_position_embeddings": 512}
        size |= {"bos_token_id": 4, "eos_token_id": 3}
        mlp = {"intermediate_size": 4 * config.dim}
        if pos == "abs":
            self.model = hf.GPT2LMHeadModel(
                hf.GPT2Config(**size, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
            )
        elif pos == "rot":
            self.model = hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**size, **mlp))
        else:
            relative = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
            plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
            self.model = hf.DebertaModel(
                hf.DebertaConfig(**size, **mlp, **relative, **plain, position_biased_input=False)
            )
        self.head = nn.Linear(config.dim, 6) if pos == "rel" else None

    def forward(self, ids: Tensor) -> Tensor:
        if self.head is None:
            return self.model(ids, use_cache=False).logits
        causal = ids.new_ones(len(ids), ids.size(1), ids.size(1)).tril()
        return self.head(self.model.encoder(self.model.embeddings(ids), causal).last_hidden_state)


def _train_on(
    some: list[Batch], network: nn.Module, optimizers: list, c: TrainConfig, here: Machine
) -> None:
    for batch in some:
        train.backward(network, batch, c, here)
        optim.step(optimizers, c, 0)


def _take(data: Iterator[Batch], n: int) -> list[Batch]:
    return [next(data) for _ in range(n)]


def _pass_through(layer: nn.Module, x: Tensor) -> None:
    layer(x).sum().backward()


def main() -> None:
    config = BenchConfig(**read_flags(BenchConfig, __doc__))
    parts = {
        "parser": _parser_rows,
        "data": _data_rows,
        "step": _step_rows,
        "generate": _generate_rows,
        "verdicts": _verdict_rows,
        "peak": _peak_rows,
    }
    peers = {
        "parser": "genlm",
        "verdicts": "nltk",
        "step": "transformers",
        "generate": "transformers",
    }
    chosen = config.only or ("parser", "data", "step", "generate")
    for name in chosen:
        if name not in parts:
            raise InputError(f"there is no benchmark {name}; choose from {', '.join(parts)}")
        if name in peers and not find_spec(peers[name]):
            raise InputError(f'the {name} benchmark needs {peers[name]}: pip install ".[bench]"')
    if config.dim % 64:
        raise InputError("--dim must be a multiple of 64")
    with machine.start(config.device, "auto") as here:
        if "peak" in chosen and here.device.type != "cuda":
            raise InputError("the peak benchmark needs a GPU")
        notice(
            f"torch {torch.__version__} on {here.device.type}, {torch.get_num_threads()} threads"
        )
        if not config.json:
            print("| task | cfglab, ms | against | its ms | ratio |\n|---|--:|---|--:|--:|")
        for name in chosen:
            for row in parts[name](config, here):
                ratio = row.against_ms / row.ms
                if config.json:
                    print(json.dumps(row._asdict() | {"ratio": ratio}), flush=True)
                else:
                    print("| {} | {:.4g} | {} | {:.5g} | {:,.2f} |".format(*row, ratio), flush=True)


if __name__ == "__main__":
    run_script(main)
