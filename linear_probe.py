"""Another name for the probe, which is in probe.py."""

from probe import (
    MASKS,
    METRICS,
    PAPER,
    Hidden,
    Probe,
    Rate,
    Scores,
    Settings,
    ceiling,
    majority,
    measure,
    probed_levels,
)

__all__ = [
    "MASKS",
    "METRICS",
    "PAPER",
    "Hidden",
    "Probe",
    "Rate",
    "Scores",
    "Settings",
    "ceiling",
    "majority",
    "measure",
    "probed_levels",
]
