"""The grammar and the strings that a run's settings ask for, before any mistakes are put in."""

import numpy as np

from cfglab import grammar, implicit, limits
from cfglab.config import TrainConfig
from cfglab.grammar import Grammar


def clean_grammar(config: TrainConfig) -> Grammar:
    """The grammar that a run saves, and to which its accuracy and its analyses refer."""
    g = grammar.load(config.data)
    if config.mean_length:
        g = g.with_mean_length(config.mean_length)
    g = g.finite
    if config.implicit:
        g = implicit.with_bags(g, config.implicit, config.overlapping, config.nonuniform)
    return g


def limited_grammar(g: Grammar, config: TrainConfig) -> Grammar:
    """The grammar of the held-out strings: the clean one, held to any --depths."""
    return limits.with_depths(g, *config.depths) if config.depths else g


def sample_strings(
    g: Grammar, config: TrainConfig, n: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """n strings, held to any --lengths."""
    if config.lengths:
        return limits.sample_with_lengths(g, n, rng, *config.lengths)
    return g.sample(n, rng)


def mean_string_length(g: Grammar, config: TrainConfig) -> float:
    """The mean length of sample_strings' strings. Under --lengths it is an estimate."""
    if config.lengths:
        return limits.mean_with_lengths(g, *config.lengths)
    return g.finite.mean_length


def context_needed(g: Grammar, config: TrainConfig) -> int:
    """The context that holds 99% of the held-out strings, each with its BOS."""
    strings = sample_strings(limited_grammar(g, config), config, 1000, np.random.default_rng(0))
    return int(np.quantile([len(x) for x in strings], 0.99, method="lower")) + 1
