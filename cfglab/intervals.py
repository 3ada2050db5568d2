"""How sure a number is: 95% intervals over strings, and the spread over seeds.

>>> percent_text(0.9, wilson(90, 100))
'90.0 ±7.4'
"""

import math
from collections.abc import Iterable

import numpy as np

Interval = tuple[float, float]
Spread = dict[str, float]  # "median", "low" and "high"
_Z = 1.959964  # 95% of a normal distribution lies within so many standard deviations


def wilson(hits: float, n: float) -> Interval:
    """The interval of a rate: every p that hits / n is within Z standard errors of.

    Its ends solve (hits / n - p)^2 = Z^2 p (1 - p) / n. Unlike rate ± error, it holds up near 0
    and 1.
    """
    centre = hits + _Z**2 / 2
    half_width = _Z * math.sqrt(hits * (n - hits) / n + _Z**2 / 4)
    low = (centre - half_width) / (n + _Z**2)
    high = (centre + half_width) / (n + _Z**2)
    return max(0.0, low), min(1.0, high)


def mean_interval(values: np.ndarray) -> Interval | None:
    """The interval of a mean, by the normal approximation; None for a single value."""
    if len(values) < 2:
        return None
    mean = values.mean()
    standard_error = values.std(ddof=1) / math.sqrt(len(values))
    return float(mean - _Z * standard_error), float(mean + _Z * standard_error)


def percent_text(rate: float, interval: Interval) -> str:
    """A rate, with the distance to its interval's further end."""
    margin = max(abs(end - rate) for end in interval)
    return f"{100 * rate:.1f} ±{100 * margin:.1f}"


def spread(values: Iterable[float]) -> Spread:
    """The median and the range of one number over several seeds."""
    numbers = [float(value) for value in values]
    return {"median": float(np.median(numbers)), "low": min(numbers), "high": max(numbers)}


def spread_text(s: Spread, style: str, scale: float = 1) -> str:
    """The median, and the range in parentheses unless the seeds agree."""
    median, low, high = (format(scale * s[key], style) for key in ("median", "low", "high"))
    return median if low == high else f"{median} ({low} to {high})"
