"""How sure a number is: 95% intervals over strings, and the spread over seeds.

percent_text(0.9, wilson(90, 100))  # "90.0 ±7.4"
"""

import math
from collections.abc import Iterable

import numpy as np

Interval = tuple[float, float]
Spread = dict[str, float]  # "median", "low" and "high"
_Z = 1.959964  # 95% of a normal distribution lies within so many standard deviations


def wilson(hits: float, n: float) -> Interval:
    """The interval of a rate. Unlike rate ± error, it holds up near 0 and 1."""
    centre, half = hits + _Z**2 / 2, _Z * math.sqrt(hits * (n - hits) / n + _Z**2 / 4)
    return max(0.0, (centre - half) / (n + _Z**2)), min(1.0, (centre + half) / (n + _Z**2))


def mean_interval(values: np.ndarray) -> Interval | None:
    """The interval of a mean, by the normal approximation; None for a single value."""
    if len(values) < 2:
        return None
    half = _Z * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - half), float(values.mean() + half)


def percent_text(rate: float, interval: Interval) -> str:
    """A rate, with the distance to its interval's further end."""
    return f"{100 * rate:.1f} ±{100 * max(abs(end - rate) for end in interval):.1f}"


def spread(values: Iterable[float]) -> Spread:
    seeds = [float(v) for v in values]
    return {"median": float(np.median(seeds)), "low": min(seeds), "high": max(seeds)}


def spread_text(s: Spread, style: str, scale: float = 1) -> str:
    """The median, and the range in parentheses unless the seeds agree."""
    median, low, high = (format(scale * s[key], style) for key in ("median", "low", "high"))
    return median if low == high else f"{median} ({low} to {high})"
