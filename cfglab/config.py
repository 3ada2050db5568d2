"""The training settings, and their presets.

The defaults of TrainConfig are the paper's (Appendix A.3). A preset beats a default, and a flag
beats the preset.

    python train.py --help
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Literal

import numpy as np

from cfglab import grammar, limits
from cfglab.cli import InputError, flag
from cfglab.grammar import Grammar

_Preset = Literal["paper", "demo", "laptop", "hard", "gpt2_demo", "gpt2_laptop", "reference"]


@dataclass(frozen=True)
class TrainConfig:
    preset: _Preset = flag(
        "paper",
        "replaces the defaults below: demo learns in a minute, laptop in ten, and hard takes "
        "about an hour; the gpt2 ones and reference are slower, and keep the GPT-2 block and "
        "random windows",
    )
    data: str = flag("cfg3f", "a built-in grammar, or a grammar file")
    out: str | None = flag(None, "the run folder (default: runs/DATA-POS-PRESET-seedSEED)")
    seed: int = flag(0, "fixes the initial weights and every batch", least=0)
    overwrite: bool = flag(False, "delete the run in the folder and start afresh")
    # The model
    objective: Literal["causal", "masked"] = flag(
        "causal", "predict the next token, or masked tokens as the paper's DeBERTa does"
    )
    pos: str = flag("rot", "the type of attention: abs, rel, rot, pos or uni")
    layers: int = flag(12, "blocks with attention", least=1)
    heads: int = flag(12, "attention heads; --pos uni changes the default to 8", least=1)
    dim: int = flag(768, "the model's width; --pos uni changes the paper's to 1024", least=1)
    context: int = flag(512, "the most tokens that the model sees at once", least=2)
    dropout: float = flag(0.0, "the dropout rate", least=0)
    block: Literal["gpt2", "modern"] = flag("gpt2", "the GPT-2 block, or one that learns faster")
    canon: bool = flag(False, "add Canon layers, short causal convolutions, to each block")
    # The data
    batch_size: int = flag(96, "rows in a step, over all processes", least=1)
    windows: Literal["random", "aligned", "packed"] = flag(
        "random", "cut rows anywhere from a stream of strings, one for each string, or from a BOS"
    )
    targets: Literal["sampled", "exact", "informed"] = flag(
        "sampled",
        "learn the next token, or the parser's distribution of it; informed is for --perturb "
        "t_random, and shows the parser the string without its mistakes",
    )
    invalid_penalty: float = flag(
        0.0, "add this times the probability given to impossible tokens to the loss", least=0
    )
    train_tokens: int | None = flag(
        None, "reuse a training set of this size (default: fresh)", least=1
    )
    mean_length: float | None = flag(None, "re-weight the grammar to this mean length", least=0.01)
    implicit: int | None = flag(
        None, "turn each terminal into a bag of tokens, out of this many", least=1
    )
    overlapping: bool = flag(False, "let those bags share tokens")
    nonuniform: bool = flag(False, "weigh a bag's k-th token by k")
    perturb: Literal["none", "t_random", "nt_random", "nt_deterministic"] = flag(
        "none", "put mistakes into the training strings; see robust.py"
    )
    gamma: float = flag(1.0, "the share of strings that --perturb acts on", least=0)
    # The optimiser
    steps: int = flag(100_000, "optimiser steps", least=1)
    optimizer: Literal["adamw", "soap"] = flag("adamw", "what updates the blocks' matrices")
    lr: float = flag(3e-4, "the peak learning rate", least=0)
    weight_decay: float = flag(0.1, "decoupled weight decay, on the weight matrices", least=0)
    warmup: int = flag(0, "steps over which the learning rate rises", least=0)
    cooldown: float = flag(
        1.0, "the last share of the steps, over which the rate falls to 0", least=0
    )
    cooldown_power: float = flag(1.0, "1 falls in a line; 2 spends longer at low rates", least=0)
    # Measuring and saving
    eval_every: int = flag(1000, "steps between held-out evaluations", least=1)
    save_every: int = flag(1000, "steps between checkpoints", least=1)
    snapshots: tuple[int, ...] = flag((), "steps at which to keep the model, for probe.py", least=1)
    held_out: int | None = flag(
        None, "held-out strings (default: up to 200, by their cost)", least=1
    )
    samples: int | None = flag(
        None, "strings to generate at the end (default: up to 2000)", least=1
    )
    # The machine
    device: str = flag("auto", "cpu, cuda, cuda:N or mps")
    precision: Literal["auto", "fastest", "float32", "bfloat16"] = flag(
        "auto", "auto is bfloat16 on a GPU that has it; fastest, on such a CPU too"
    )
    micro_batch: int | None = flag(None, "rows in one forward pass (default: what fits)", least=1)
    compile: bool | None = flag(None, "use torch.compile (default: on CUDA)")
    workers: int | None = flag(
        None,
        "processes that make batches (default: 2 for each GPU that needs the parser)",
        least=0,
    )
    # Added at the end, so that the settings above keep their places
    reach: tuple[int, ...] = flag(
        (),
        "with rel and the modern block: how many tokens each layer sees; the last number serves "
        "all further layers (default: 256)",
        least=1,
    )
    soap_refresh: int = flag(10, "steps between SOAP's refreshes of its bases", least=1)
    soap_bfloat16: bool = flag(False, "where the model runs in bfloat16, let SOAP's products too")
    revision: int = flag(
        2, "1 trains as version 0.1 did; a run that is continued keeps its own", least=1
    )
    init_from: str | None = flag(
        None,
        "start from this run's best weights; its model, and without --preset its other settings, "
        "become the defaults (and --out's is runs/RUN-continued)",
    )
    lengths: tuple[int, ...] = flag(
        (), "LOW HIGH: train only on strings with so many tokens; needs sampled targets", least=0
    )
    depths: tuple[int, ...] = flag(
        (), "LOW HIGH: train only on derivations that are so deep; see extras/limits.py", least=0
    )
    layer: str | None = flag(
        None, "FILE.py:CLASS, an nn.Module of your own to take attention's place, and --pos's"
    )
    penalty_growth: float = flag(
        1.0, "the factor by which --invalid_penalty grows from the first step to the last", least=1
    )

    def __post_init__(self) -> None:
        if self.targets != "sampled" and self.train_tokens:
            raise InputError(
                f"{self.targets} targets would tell the model more than a finite training set "
                "holds; add --targets sampled"
            )
        if self.targets == "informed" and self.perturb != "t_random":
            raise InputError("--targets informed needs --perturb t_random")
        if self.objective == "masked" and (self.targets, self.windows) != ("sampled", "random"):
            raise InputError("the masked LM needs --targets sampled and --windows random")
        if self.invalid_penalty and self.targets != "exact":
            raise InputError("--invalid_penalty needs --targets exact")
        if self.train_tokens and self.train_tokens <= self.context:
            raise InputError(f"--train_tokens must exceed the context of {self.context}")
        if (self.overlapping or self.nonuniform) and not self.implicit:
            raise InputError(
                "--overlapping and --nonuniform need --implicit, such as --implicit 90"
            )
        if self.gamma > 1 or (self.perturb == "none" and self.gamma not in (0, 1)):
            raise InputError("--gamma is a share from 0 to 1, and needs --perturb")
        if self.dropout >= 1:
            raise InputError("--dropout must be below 1")
        if self.cooldown > 1:
            raise InputError("--cooldown is a share of the steps, so it must be at most 1")
        if self.revision == 1 and self.targets == "informed":
            raise InputError("--revision 1 has no informed targets")
        if self.revision > 2:
            raise InputError("--revision is 1 or 2")
        for name, limit in (("lengths", self.lengths), ("depths", self.depths)):
            if limit and (len(limit) != 2 or limit[0] > limit[1]):
                raise InputError(f"--{name} takes two numbers, the lowest and then the highest")
        if self.lengths and self.targets != "sampled":
            raise InputError(
                "the parser's targets are not exact under --lengths; "
                "add --targets sampled, or limit the --depths instead"
            )

    @property
    def is_papers_gpt(self) -> bool:
        """Whether the model is model.py's GPT as it stands, with no part from modern.py."""
        is_gpt2 = self.block == "gpt2" and not self.canon and not self.reach
        return is_gpt2 and self.objective == "causal" and not self.layer


# What may differ when a run is continued. None of it changes the weights, beyond rounding.
MAY_CHANGE = (
    "out",
    "overwrite",
    "device",
    "micro_batch",
    "compile",
    "workers",
    "eval_every",
    "save_every",
    "snapshots",
    "samples",
)

# How every small preset is optimised.
_SOAP_ON_EXACT_TARGETS: dict[str, Any] = {
    "targets": "exact",
    "optimizer": "soap",
    "warmup": 40,
    "cooldown": 0.9,
    "cooldown_power": 2.0,
}
# The quick recipe changes the model and the rows too. docs/training.md explains each part.
_QUICK_RECIPE: dict[str, Any] = {
    **_SOAP_ON_EXACT_TARGETS,
    "block": "modern",
    "canon": True,
    "windows": "aligned",
    "lr": 0.008,
    "compile": False,
}

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "demo": {
        **_QUICK_RECIPE,
        "data": "demo",
        "layers": 3,
        "heads": 4,
        "dim": 64,
        "context": 128,
        "batch_size": 16,
        "steps": 1000,
        "eval_every": 50,
        "save_every": 250,
    },
    "laptop": {
        **_QUICK_RECIPE,
        "data": "cfg3b",
        "layers": 3,
        "heads": 3,
        "dim": 96,
        "batch_size": 6,
        "invalid_penalty": 3.0,
        "steps": 5800,
        "eval_every": 725,
        "save_every": 725,
        "snapshots": (100, 400, 1600),
    },
    "hard": {
        **_QUICK_RECIPE,
        "data": "cfg3f",
        "layers": 4,
        "heads": 3,
        "dim": 96,
        "reach": (64, 128, 256),
        "windows": "packed",
        "batch_size": 8,
        "invalid_penalty": 1.0,
        "weight_decay": 0.15,
        "precision": "fastest",
        "compile": True,
        "soap_refresh": 20,
        "soap_bfloat16": True,
        "steps": 12_000,
        "held_out": 200,
        "samples": 2000,
    },
    "gpt2_demo": {
        **_SOAP_ON_EXACT_TARGETS,
        "data": "demo",
        "layers": 3,
        "heads": 4,
        "dim": 64,
        "context": 96,
        "batch_size": 8,
        "lr": 0.01,
        "compile": False,
        "steps": 3000,
        "eval_every": 300,
        "save_every": 600,
    },
    "gpt2_laptop": {
        **_SOAP_ON_EXACT_TARGETS,
        "data": "cfg3b",
        "layers": 6,
        "heads": 3,
        "dim": 96,
        "context": 384,
        "batch_size": 6,
        "invalid_penalty": 3.0,
        "lr": 0.004,
        "compile": True,
        "steps": 14_000,
        "eval_every": 250,
        "snapshots": (250, 1000, 4000),
        "held_out": 100,
        "samples": 200,
    },
}
PRESETS["reference"] = {  # of the model in the folder reference/
    **PRESETS["gpt2_laptop"],
    "seed": 1,
    "invalid_penalty": 2.0,
    "penalty_growth": 12.0,
    "weight_decay": 0.15,
    "precision": "fastest",
    "soap_refresh": 20,
    "soap_bfloat16": True,
    "steps": 18_000,
    "eval_every": 1000,
    "snapshots": (25, 50, 100, 200, 400, 800, 1600, 3200, 6400, 12_800),
    "samples": 2000,
}


def train_config(flags: dict[str, Any], source: TrainConfig | None = None) -> TrainConfig:
    """Lay the given flags over their preset, and the preset over the defaults.

    A few flags move other defaults too, to what suits them. `source` is the config of the run
    that --init_from names. It gives the model, and it stands in for a preset if none is named.
    """
    defaults = dict(PRESETS[flags.get("preset", "paper")])
    if flags.get("layer"):
        flags = flags | {"pos": _layer_name(flags)}  # so tables and folders are named after it
    if source is not None:
        flags = _model_of(source, flags) | flags
        if "preset" not in flags:
            defaults = _recipe_of(source, flags)
    if flags.get("pos") == "uni":
        defaults.setdefault("dim", 1024)
        defaults["heads"] = 8  # with fewer, its long windows are lost
    if flags.get("objective") == "masked":
        defaults.setdefault("lr", 1e-4)  # this rate and this warm-up are Appendix A.3's
        defaults.setdefault("warmup", 2000)
        defaults.update(pos="rel", targets="sampled", windows="random")
    if flags.get("perturb") == "t_random" and flags.get("gamma") != 0:
        defaults["targets"] = "sampled"  # every span is possible, so parsing is slow
    if flags.get("lengths"):
        defaults["targets"] = "sampled"

    chosen = vars(TrainConfig()) | defaults | flags
    if chosen["targets"] != "exact":
        defaults["invalid_penalty"] = 0.0
    is_modern_rel = chosen["block"] == "modern" and chosen["pos"] == "rel"
    if is_modern_rel and chosen["objective"] == "causal" and chosen["revision"] > 1:
        defaults.setdefault("reach", (256,))
    else:
        defaults["reach"] = ()
    return TrainConfig(**defaults | flags)


def _layer_name(flags: dict[str, Any]) -> str:
    file, _, name = flags["layer"].rpartition(":")
    if not file or not name.isidentifier():
        raise InputError("--layer takes a file and a class in it, such as my_layers.py:GRU")
    if name in ("abs", "rel", "rot", "pos", "uni"):
        raise InputError(f"{name} is a type of attention; give your layer another name")
    if flags.get("pos", name) != name:
        raise InputError("--layer takes the place of --pos; give only one of them")
    return name


def _model_of(source: TrainConfig, flags: dict[str, Any]) -> dict[str, Any]:
    """The settings that a run's weights belong to. Only the context may be given anew."""
    if source.layer and not flags.get("layer"):  # a run's own word never makes a file run
        raise InputError(
            f"{flags['init_from']} has a layer of its own, and only you can say which file to "
            f"run for it; add --layer FILE.py:{source.pos}"
        )
    names = ("objective", "pos", "layers", "heads", "dim", "block", "canon", "reach")
    model = {name: getattr(source, name) for name in names}
    for name, theirs in model.items():
        if flags.get(name, theirs) != theirs:
            raise InputError(
                f"{flags['init_from']} has --{name} {theirs}, so its weights do not fit "
                f"--{name} {flags[name]}; leave that flag out"
            )
    return model | {"context": source.context}


def _recipe_of(source: TrainConfig, flags: dict[str, Any]) -> dict[str, Any]:
    """The settings that a run hands on to one that starts from its weights."""
    left_out = ["out", "overwrite", "snapshots", "revision", "device", "micro_batch", "workers"]
    if "data" in flags:  # these were chosen for the other grammar
        left_out += ["mean_length", "lengths", "depths"]
    if "perturb" in flags:
        left_out += ["gamma"]
    return {name: value for name, value in vars(source).items() if name not in left_out}


def from_saved(saved: dict[str, Any]) -> TrainConfig:
    """The config of a run, from its config.json."""
    settings: dict[str, Any] = {"revision": 1} | saved  # format 1 has no such setting
    for name, value in saved.items():
        if isinstance(value, list):  # JSON has no tuples
            settings[name] = tuple(value)
    return TrainConfig(**settings)


def differences(saved: TrainConfig, wanted: TrainConfig) -> list[str]:
    """The settings that forbid continuing a saved run. runs.py compares the files they name."""
    wanted = replace(wanted, held_out=wanted.held_out or saved.held_out)
    if saved.revision == 1:  # which it keeps, with the form of rel that goes with it
        wanted = replace(wanted, revision=1, reach=saved.reach)
    found = []
    for name, old in vars(saved).items():
        new = getattr(wanted, name)
        if old != new and name not in (*MAY_CHANGE, "data", "layer"):
            found.append(f"--{name} {old} (not {new})")
    return found


def clean_grammar(config: TrainConfig) -> Grammar:
    """The grammar that a run saves, and to which its accuracy and its analyses refer."""
    g = grammar.load(config.data)
    if config.mean_length:
        g = g.with_mean_length(config.mean_length)
    g = g.finite
    if config.implicit:
        from cfglab.implicit import with_bags

        g = with_bags(g, config.implicit, config.overlapping, config.nonuniform)
    return g


def limited_grammar(g: Grammar, config: TrainConfig) -> Grammar:
    """The grammar of the held-out strings: the clean one, held to any --depths."""
    return limits.with_depths(g, *config.depths) if config.depths else g


def training_grammar(g: Grammar, config: TrainConfig) -> Grammar:
    """The grammar of the training strings: that of the held-out ones, unless they are perturbed."""
    g = limited_grammar(g, config)
    if config.perturb == "none":
        return g
    from cfglab.robust import perturb

    perturbed = perturb(g, config.perturb, config.gamma)
    if config.targets == "informed":  # batches.py parses the clean strings, and then perturbs them
        return replace(g, name=perturbed.name)
    return perturbed


def sample_strings(
    g: Grammar, config: TrainConfig, n: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """n strings of either of those grammars, held to any --lengths."""
    if config.lengths:
        return limits.sample_with_lengths(g, n, rng, *config.lengths)
    return g.sample(n, rng)


def mean_string_length(g: Grammar, config: TrainConfig) -> float:
    """The mean length of sample_strings' strings. Under --lengths it is an estimate."""
    if config.lengths:
        return limits.mean_with_lengths(g, *config.lengths)
    return g.finite.mean_length


class Stream(IntEnum):
    """Each use of random numbers has its own stream, as in default_rng([seed, Stream.ROWS])."""

    REVISION_1_BATCHES = 0
    HELD_OUT = 1  # used without the seed
    CORPUS = 3
    FINAL_SAMPLES = 4
    ROWS = 20
    STEP_ORDER = 21
    DATASET = 22
