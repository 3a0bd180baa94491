"""Turns the timing of verified work into a case's measurements and definition."""

import torch

from apufleet_checks.benchmarks import rates
from apufleet_checks.cases import Trial, Untestable
from apufleet_checks.timing import Timing


def begin(trial: Trial, device: int, host: int) -> None:
    """Skip the case unless these many bytes fit, and start counting its peak allocation."""
    trial.require_memory(device=device, host=host)
    trial.device.release_memory()
    trial.device.reset_peak_memory()


def throughput(
    trial: Trial, timing: Timing, work: float, unit: str, peak: float | None, definition: str
) -> None:
    """`peak` is in `unit`."""
    rate = work / timing.best
    if peak and rate > peak:
        raise Untestable(
            f"measured {rate:.4g} {unit}, above this chip's theoretical peak of {peak:.4g} {unit}: "
            "the timing missed part of the work, or the driver reports wrong clocks"
        )
    rates.record_throughput(trial, work, unit, timing.samples)
    _context(trial, timing, definition)
    if peak:
        trial.measure("peak_share", rate / peak, "1")


def latency(trial: Trial, timing: Timing, definition: str) -> None:
    trial.measure("latency", timing.best, "s", "lower")
    rates.record_times(trial, timing.samples)
    _context(trial, timing, definition)


def _context(trial: Trial, timing: Timing, definition: str) -> None:
    trial.measure("first_time", timing.first, "s")
    trial.measure("peak_memory", timing.peak_bytes, "B")
    plan = trial.plan
    if pool := plan.host.get("pool_bytes"):
        trial.measure("pool_share", timing.peak_bytes / pool, "1")
    trial.definition = f"{definition} steps={plan.params['steps']} warmup={plan.params['warmup']}"
    if not plan.on_gpu:
        trial.definition += f" threads={torch.get_num_threads()} heap=kept"
    trial.timed = timing.bounds
