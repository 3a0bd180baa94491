"""Timing of device work: warmed up, synchronised, and with every sample kept."""

import ctypes
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

from apufleet_checks.allocations import peak_bytes
from apufleet_checks.cases import MIB, Trial

T = TypeVar("T")

# Short calls are timed in batches this long, against which one synchronisation is negligible.
_SAMPLE_SECONDS = 0.02
_MAX_BATCH = 1_000_000
# All of a case's samples on a GPU: enough for the agent's 5 Hz telemetry to see them.
_GPU_SECONDS = 1.1
# Calls this slow are repeated only while the case's share of the timeout lasts.
_SLOW_SECONDS = 0.25
_FEWEST_SAMPLES = 2
# The settings of glibc's mallopt, and the most to which it would raise them by itself.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TRIM_BYTES, _MMAP_BYTES = 64 * MIB, 32 * MIB


@dataclass(frozen=True)
class Timing:
    # The first call also loads or compiles kernels, so it is no sample.
    first: float
    # Seconds for one call.
    samples: list[float]
    # When the samples began and ended, by time.monotonic().
    bounds: tuple[float, float]
    peak_bytes: int

    @property
    def best(self) -> float:
        return min(self.samples)


def time_once(trial: Trial, work: Callable[[], T], calls: int = 1) -> tuple[T, float]:
    """The last result of `calls` calls in a row, and the seconds for each."""
    trial.device.synchronize()
    started = time.perf_counter()
    for _ in range(calls - 1):
        work()
    result = work()
    trial.device.synchronize()
    seconds = time.perf_counter() - started
    trial.beat()
    return result, seconds / calls


def time_calls(
    trial: Trial, work: Callable[[], object], prepare: Callable[[], object] = lambda: None
) -> Timing:
    """Time `work` as the `warmup` and `steps` parameters say. `prepare` precedes each sample."""
    with nullcontext() if trial.plan.on_gpu else _heap_kept():
        return _sample(trial, work, prepare)


@contextmanager
def _heap_kept() -> Iterator[None]:
    """Make malloc keep freed memory, as torch's GPU allocator does.

    By default it returns more or less to the kernel, according to what the process has freed
    before. The page faults can double a call's time, which would thus depend on the earlier cases.
    """
    # musl has no such settings.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
    mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)


def _sample(trial: Trial, work: Callable[[], object], prepare: Callable[[], object]) -> Timing:
    plan = trial.plan
    steps = plan.params["steps"]
    # The other half is for making inputs and verifying outputs.
    share = plan.time_share / 2
    deadline = time.monotonic() + share

    def has_time(calls: int, seconds: float) -> bool:
        return seconds < _SLOW_SECONDS or time.monotonic() + calls * seconds < deadline

    first = fastest = time_once(trial, work)[1]
    for _ in range(plan.params["warmup"]):
        if has_time(1 + _FEWEST_SAMPLES, fastest):
            fastest = min(fastest, time_once(trial, work)[1])
    calls = _batch(trial, work, fastest)
    samples: list[float] = []
    started = time.monotonic()
    while len(samples) < steps and (len(samples) < _FEWEST_SAMPLES or has_time(1, min(samples))):
        prepare()
        samples.append(time_once(trial, work, calls)[1])
    bounds = started, time.monotonic()
    if len(samples) < steps:
        trial.message = f"{len(samples)} of {steps} samples, to stay within the timeout"
    return Timing(first, samples, bounds, peak_bytes(trial.device, work))


def _batch(trial: Trial, work: Callable[[], object], seconds: float) -> int:
    """The calls in one sample, given the time of a single one."""
    calls = min(math.ceil(_SAMPLE_SECONDS / seconds), _MAX_BATCH)
    if not trial.plan.on_gpu:
        return calls
    target: float = max(_SAMPLE_SECONDS, _GPU_SECONDS / trial.plan.params["steps"])
    if seconds < target:
        # A single call's time includes a synchronisation, which a batch pays only once.
        seconds = min(seconds, time_once(trial, work, calls)[1])
    return min(math.ceil(target / seconds), _MAX_BATCH)
