"""The measurements that every timed case has. Importing this does not import torch."""

import statistics
from collections.abc import Sequence

from apufleet_checks.cases import Trial


def record_throughput(trial: Trial, work: float, unit: str, samples: Sequence[float]) -> None:
    """`samples` are the seconds for `work`. The best leads, since contention only slows a run."""
    trial.measure("throughput", work / min(samples), unit, "higher")
    record_times(trial, samples)


def record_times(trial: Trial, samples: Sequence[float]) -> None:
    trial.measure("best_time", min(samples), "s", "lower", samples)
    trial.measure("median_time", statistics.median(samples), "s", "lower")
