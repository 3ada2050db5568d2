"""Calling a language model: sampling from it, and checking that it can be measured.

A model is any callable from a (batch, length) tensor of ids, each row beginning with BOS, to
(batch, length, vocabulary) logits. It is given the whole prefix for each new token, unless it has
a method `new_caches(capacity)` that gives one or more key-value caches, as in model.py. Then it is
called as `model(new_ids, caches)`. A cache holds `.length` tokens, and `.keep(rows)` drops the
other rows. A model from the transformers library is taken as it is: `adapt` gives it this form.

    rows, log_prob = generate(model, torch.full((100, 1), g.bos), g.eos, context=512)

The script prints a run's samples, and marks the first impossible token of each:

    python -m cfglab generate runs/demo-rot-demo-seed0 --prompt "3 1"
"""

import copy
import functools
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfglab.grammar import Grammar, InputError

Model = Callable[[Tensor], Tensor]
_TRIAL_LENGTH = 12  # tokens on which the checks try a model


@dataclass(frozen=True)
class Setup:
    """How to call a model: its longest input, how many rows at once, and where.

    A model that has a shorter context, or weights on another device, is called with its own.
    """

    context: int = 512
    batch_size: int = 64
    device: torch.device | str = "cpu"


@torch.no_grad()
def generate(
    model: Model,
    prompts: Tensor,
    eos: int,
    context: int,
    temperature: float = 1.0,
    generator: torch.Generator | None = None,
) -> tuple[list[Tensor], Tensor]:
    """Continue (batch, length) prompts until EOS, or until the model has read `context` tokens.

    Returns, on the CPU, each row with its prompt and its EOS, and the log probability with which
    its new tokens were drawn.
    """
    model, setup = adapt(model, Setup(context))
    context = setup.context
    _check_request(prompts, context, temperature)
    _refuse_masked_lm(model)
    caches = _checked_caches(model, prompts, context)

    batch, prompt_length = prompts.shape
    ids = prompts.new_zeros(batch, context + 1)  # the last token is drawn, but never read
    ids[:, :prompt_length] = prompts
    lengths = prompts.new_full((batch,), context + 1)
    log_prob = torch.zeros(batch, device=ids.device)
    active = torch.arange(batch, device=ids.device)  # the rows that have not ended

    for t in range(prompt_length, context + 1):
        logits = _next_logits(model, ids[active, :t], caches)  # (active, vocabulary)
        log_p = _log_softmax(logits, temperature)
        token = torch.multinomial(log_p.exp(), 1, generator=generator)  # (active, 1)
        ids[active, t] = token[:, 0]
        log_prob[active] += log_p.gather(1, token)[:, 0]

        ended = token[:, 0] == eos
        if ended.any():
            lengths[active[ended]] = t + 1
            if ended.all():
                break
            kept = _rows_to_keep(ended)
            active = active[kept]
            for cache in caches:
                cache.keep(kept)

    rows = [row[:length] for row, length in zip(ids.cpu(), lengths.tolist(), strict=True)]
    return rows, log_prob.cpu()


def _next_logits(model: Callable[..., Tensor], prefixes: Tensor, caches: list[Any]) -> Tensor:
    if caches:
        new_ids = prefixes[:, caches[0].length :]
        return model(new_ids, caches)[:, -1].float()
    return model(prefixes)[:, -1].float()


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    """log softmax(logits / temperature). At temperature 0, the largest logit takes everything."""
    largest = logits.amax(dim=1, keepdim=True)
    if not largest.isfinite().all():
        raise InputError("the model's logits are NaN or infinite; its training may have diverged")
    logits = logits - largest  # so that the division cannot give +inf
    return (logits / max(temperature, 1e-20)).log_softmax(dim=1)


def _rows_to_keep(ended: Tensor) -> Tensor:
    """The rows that have not ended, in an order that moves as few of the caches' rows as it can.

    A row keeps its place, unless it is beyond the new batch size. Those rows fill the gaps:

    row     0  1  2  3  4
    ended   .  x  .  x  .     gives 0 4 2
    """
    going = (~ended).nonzero()[:, 0]
    count = len(going)
    kept = torch.arange(count, device=ended.device)
    is_gap = ended[:count]
    kept[is_gap] = going[going >= count]
    return kept


# Sampling ends here. Every score and analysis first passes its model through `adapt`.


def adapt(model: Any, setup: Setup = Setup(), output: str = "logits") -> tuple[Any, Setup]:
    """The model as a function of ids alone, and the setup held to its context and its device.

    A transformers model becomes a function that gives its `output`: "logits", "hidden_states" or
    "attentions". Any other model is such a function already.
    """
    if not callable(model):
        raise InputError(
            f"the model comes first, and cannot be a {type(model).__name__}; "
            "for a run's, pass runs.load(folder).model"
        )
    if hasattr(model, "get_input_embeddings"):  # as every transformers model has
        model = _Transformers(model, output)
    context = _config_field(model, "context")
    if context:
        setup = replace(setup, context=min(setup.context, context))
    owner = _owner(model)
    weights = list(owner.parameters()) if isinstance(owner, nn.Module) else []
    if weights:
        setup = replace(setup, device=weights[0].device)
    return model, setup


class _Transformers(nn.Module):
    """A model of the transformers library, called as this file's models are.

    It works on a copy that shares the weights, so the caller's model keeps its mode and settings.
    """

    def __init__(self, model: Any, output: str) -> None:
        super().__init__()
        not_copied = {id(tensor): tensor for tensor in [*model.parameters(), *model.buffers()]}
        self.model = copy.deepcopy(model, memo=not_copied).eval()
        if output == "attentions":  # the fused forms of attention never store its weights
            self.model.config._attn_implementation = "eager"
        self.output = output
        self.config = SimpleNamespace(
            vocab_size=_config_field(model, "vocab_size"),
            context=_config_field(model, "max_position_embeddings"),
            bos_token_id=_config_field(model, "bos_token_id"),
            eos_token_id=_config_field(model, "eos_token_id"),
        )

    def forward(self, ids: Tensor, caches: list["_TransformersCache"] | None = None) -> Any:
        outputs = self.model(
            input_ids=ids,
            use_cache=bool(caches),
            output_hidden_states=self.output == "hidden_states",
            output_attentions=self.output == "attentions",
            return_dict=True,
            **(caches[0].by_name if caches else {}),
        )
        if caches:
            caches[0].update(outputs, new_tokens=ids.size(1))
        return outputs.get(self.output)

    def new_caches(self, capacity: int) -> list["_TransformersCache"]:
        return [_TransformersCache()]


@dataclass
class _TransformersCache:
    """The library's own cache, which the model returns and takes back under the same name.

    That name depends on the model and the version. If the model returns no cache, `length` stays
    0, and so it is given the whole prefix each time.
    """

    by_name: dict[str, Any] = field(default_factory=dict)
    length: int = 0

    def update(self, outputs: dict[str, Any], new_tokens: int) -> None:
        self.by_name = {name: x for name, x in outputs.items() if hasattr(x, "reorder_cache")}
        if self.by_name:
            self.length += new_tokens

    def keep(self, rows: Tensor) -> None:
        for cache in self.by_name.values():
            cache.reorder_cache(rows)


# Each check below refuses what would give a plausible, wrong number.


@torch.no_grad()
def check_model(model: Model, g: Grammar, setup: Setup = Setup(), *, causal: bool = True) -> None:
    """Refuse a model whose logits are not over g's tokens or, if `causal`, that looks ahead."""
    model, setup = adapt(model, setup)
    check_vocabulary(model, g)
    ids = _trial_ids(g, setup)
    logits = model(ids)
    if not isinstance(logits, Tensor) or logits.dim() != 3 or logits.shape[:2] != ids.shape:
        raise InputError(
            "a model must turn (batch, length) ids into a (batch, length, vocabulary) tensor; "
            "wrap it in a function that returns its logits"
        )
    # BOS and MASK are never the right prediction, so a model may leave their logits out.
    if not g.eos < logits.size(2) <= g.vocab_size:
        raise InputError(_vocabulary_fault(logits.size(2), g))
    sums_to_one = (logits.float().sum(dim=2) - 1).abs().max() < 0.01
    if sums_to_one and logits.min() >= 0:
        raise InputError("the model gives probabilities; pass its logits, from before the softmax")
    if causal:
        _refuse_masked_lm(model)
        _refuse_looking_ahead(model, g, ids, logits)
    elif _config_field(model, "causal"):
        raise InputError("this needs a masked LM, and the model predicts the next token")


def check_vocabulary(model: object, g: Grammar) -> None:
    """Refuse a model, or a method of one, that says it has other tokens than g.

    A plain function has no config to read, so it passes. check_model also counts its logits.
    """
    if isinstance(g, str):
        raise InputError(f"pass the grammar itself, grammar.load({g!r}), in place of its name")
    size = _config_field(model, "vocab_size")
    if size is not None and size != g.vocab_size:
        raise InputError(_vocabulary_fault(size, g))
    terminals = getattr(_owner(model), "terminals", g.terminals)
    for its, ours in zip(terminals, g.terminals, strict=False):
        if its != ours:
            raise InputError(
                f"the model has the token {its!r} where {g.name} has {ours!r}; "
                "use the grammar that it was trained on"
            )
    for name, our_id in (("bos_token_id", g.bos), ("eos_token_id", g.eos)):
        its_id = _config_field(model, name)
        # Not an error, since a config keeps its library's default ids unless it is given others.
        if isinstance(its_id, int) and its_id != our_id and 0 <= its_id < g.vocab_size:
            _warn_once(
                f"the model's config has {name}={its_id}, but {g.name}'s is {our_id}; "
                "the result is wrong unless the model was trained on the grammar's own ids"
            )


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("cfglab").warning(message)


def _refuse_looking_ahead(model: Model, g: Grammar, ids: Tensor, logits: Tensor) -> None:
    """Change the second half of the ids. The first half of their logits must stay as it is."""
    half = (ids.size(1) + 1) // 2
    changed = ids.clone()
    changed[:, half:] = (ids[:, half:] + 1) % len(g.terminals)
    before = logits[:, :half]
    after = model(changed)[:, :half]
    if _differ(before, after, tolerance=1e-5) and _is_repeatable(model, ids):
        raise InputError(
            "the model looks ahead: its output at one position changes with later tokens; "
            "this needs a causal model"
        )


def _checked_caches(model: Any, prompts: Tensor, context: int) -> list[Any]:
    """Empty caches, if the model has any. A trial checks that they do not change its logits."""
    if not hasattr(model, "new_caches") or not len(prompts):
        return []
    length = min(_TRIAL_LENGTH, context)
    caches = model.new_caches(length)
    if not caches:
        return []
    bos = int(prompts[0, 0])  # every smaller id is in the vocabulary too
    position = torch.arange(length, device=prompts.device)
    ids = (bos + position[None]) % (bos + 1)  # BOS, 0, 1, 2, ...: (1, length)
    full = model(ids)
    stops = range(max(length - 2, 1), length + 1)  # a prompt, and then one token at a time
    cached = torch.stack([_next_logits(model, ids[:, :stop], caches) for stop in stops], dim=1)
    # A GPU's matrix products and 16-bit numbers round far more coarsely.
    precise = full.device.type == "cpu" and full.element_size() >= 4
    tolerance = 1e-3 if precise else 0.05
    if _differ(full[:, -len(stops) :], cached, tolerance) and _is_repeatable(model, ids):
        raise InputError(
            "the model's logits with caches differ from those of a full pass: some layer ignores "
            "its cache. Mend it, or go without caches by passing `lambda ids: model(ids)`"
        )
    return model.new_caches(context)


def _check_request(prompts: Tensor, context: int, temperature: float) -> None:
    is_ids = isinstance(prompts, Tensor) and prompts.dtype in (torch.int64, torch.int32)
    if not is_ids or prompts.dim() != 2 or prompts.size(1) == 0:
        raise InputError("prompts must be a (batch, length) tensor of ids that begin with BOS")
    if prompts.size(1) > context + 1:
        raise InputError(f"prompts of {prompts.size(1)} tokens do not fit a context of {context}")
    if not temperature >= 0:
        raise InputError(f"a temperature is 0 or more, not {temperature}")


def _refuse_masked_lm(model: object) -> None:
    if _config_field(model, "causal") is False:
        raise InputError("this needs a causal model, and a masked LM sees later tokens")


def _vocabulary_fault(size: int, g: Grammar) -> str:
    return (
        f"the model has a vocabulary of {size}, and {g.name} needs {g.vocab_size} (its terminals, "
        "EOS, BOS and MASK); use the grammar that it was trained on, or slice off any padding"
    )


def _trial_ids(g: Grammar, setup: Setup) -> Tensor:
    """BOS and the beginning of one of g's strings: (1, length)."""
    string = max(g.sample(4, np.random.default_rng(0)), key=len)
    length = min(_TRIAL_LENGTH, setup.context)
    return torch.tensor([[g.bos, *string[: length - 1]]], device=setup.device)


def _differ(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Whether two outputs differ by more than this share of their largest finite value."""
    a, b = a.float(), b.float()
    scale = a.nan_to_num(nan=0, posinf=0, neginf=0).abs().max().item()
    return not torch.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)


def _is_repeatable(model: Model, ids: Tensor) -> bool:
    """Whether two calls agree. If not, comparing outputs proves nothing, and a notice says so."""
    if _differ(model(ids), model(ids), tolerance=1e-6):
        message = "the model's output is random; if it has dropout, call model.eval() first"
        logging.getLogger("cfglab").warning(message)
        return False
    return True


def _owner(model: object) -> object:
    """The model itself, where one of its methods was passed."""
    return getattr(model, "__self__", model)


def _config_field(model: object, name: str) -> Any:
    """A field of the model's config, if it has one, as a GPT does."""
    return getattr(getattr(_owner(model), "config", None), name, None)


# The idea ends here. The rest is the script. extras/samples.py judges and shows its samples.


@dataclass(frozen=True)
class GenerateConfig:
    run: str = field(metadata={"help": "a run folder", "positional": True})
    prompt: str = field(
        default="", metadata={"help": 'the tokens that each sample begins with, such as "3 1"'}
    )
    samples: int | None = field(
        default=None,
        metadata={"help": "strings to write (default: 5, or 1 with --probabilities)", "least": 1},
    )
    temperature: float = field(
        default=1.0, metadata={"help": "divides the logits; 0 is greedy", "least": 0}
    )
    probabilities: bool = field(
        default=False,
        metadata={"help": "show the model's next-token probabilities beside the exact ones"},
    )
    seed: int = field(default=0, metadata={"help": "fixes the sampling", "least": 0})
    device: str = field(default="auto", metadata={"help": "cpu, cuda, cuda:N or mps"})
    checkpoint: str = field(
        default="best", metadata={"help": "best, last, or a snapshot such as step100"}
    )
    layer_file: str | None = field(
        default=None,
        metadata={
            "help": "the file that defines the run's own layer, for a run trained with --layer"
        },
    )


def main() -> None:
    from cfglab import evaluate, machine, runs, samples
    from cfglab.cli import read_flags

    config = GenerateConfig(**read_flags(GenerateConfig, __doc__))
    runs.require_causal(config.run, "generating strings")
    machine.tune_cpu()
    device = machine.pick_device(config.device)
    run = runs.open_analysis("generate", config.run, asdict(config), device).run
    g = run.grammar
    setup = evaluate.setup_for(run.model)

    prompt = samples._read_prompt(g, config.prompt, setup.context)
    count = config.samples or (1 if config.probabilities else 5)
    prompts = np.tile(prompt, (count, 1))
    rng = np.random.default_rng(config.seed)
    done = evaluate.complete(run.model, g, prompts, rng, config.temperature, setup)

    print(f"{config.run}: {g.name}, step {run.step:,}, temperature {config.temperature:g}")
    for number, sample in enumerate(samples.judge(g, done.strings, done.ended), start=1):
        print(f"\nsample {number}: {samples.verdict(g, sample, len(prompt))}")
        print(samples.marked(g, sample))
        if config.probabilities:
            predicted = samples.predictions(run.model, g, sample, setup)
            print("\nthe probabilities of each next token, at temperature 1")
            print(samples.table(g, sample, predicted))
    print(f"\nvalid: {done.valid.sum():,} of {count:,}")


if __name__ == "__main__":
    from cfglab.cli import run_script

    run_script(main)
