"""An attempt's telemetry: which GPU and which stretch of time belong to each result."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from apufleet.v1.result_pb2 import BETTER_HIGHER, CaseResult, Measurement, Telemetry
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.telemetry.gpus import Gpu
from apufleet_agent.telemetry.traces import NO_GPU, Trace

_WORK_RATES = ("FLOP/s", "B/s", "samples/s", "tokens/s")


class Timing(NamedTuple):
    """What the worker says of a result, unchecked. Either may be missing."""

    # The start and end of its timed samples, on the worker's monotonic clock.
    bounds: object = None
    # The PCI address of its GPU.
    pci: object = None


UNTIMED = Timing()


class Meter:
    def __init__(self, monitor: IdleMonitor) -> None:
        self._monitor = monitor
        self._trace = Trace()
        self._started = self._case_started = time.monotonic()
        self._gpus: Sequence[Gpu] = ()
        # The GPU of the first case that was seen to run on one.
        self._used = NO_GPU

    def note(self) -> None:
        """Add the idle monitor's latest sample to the trace."""
        sample, cpu = self._monitor.seen
        if sample and sample.time >= self._started:
            self._gpus = sample.gpus or self._gpus
            self._trace.add(sample, cpu)

    def begin_case(self) -> None:
        self._case_started = time.monotonic()
        self._trace.forget_stretches()

    def end_case(self, case: CaseResult, timing: Timing, on_rocm: bool) -> None:
        """Give a timed case its telemetry and, if power was read meanwhile, its efficiency."""
        self.note()
        pci = gpu_of(case.device, timing.pci, self._gpus, on_rocm)
        if case.device != "cpu":
            self._used = self._used or pci
        if not (timing.bounds or (case.definition and case.measurements)):
            return
        span = (self._case_started, time.monotonic())
        if telemetry := self._trace.between(*stretch(timing.bounds, span), pci):
            case.telemetry.CopyFrom(telemetry)
            if found := efficiency(case):
                case.measurements.append(found)

    def whole(self) -> Telemetry | None:
        """Sum up the attempt's telemetry, from the GPU that it used or else the integrated one."""
        return self._trace.whole(self._used or _package(self._gpus))


def gpu_of(device: str, reported: object, gpus: Sequence[Gpu], on_rocm: bool) -> str:
    """Return the PCI address of a case's GPU. Torch's numbering need not be the bus's."""
    if device == "cpu":
        return _package(gpus)
    if isinstance(reported, str) and reported:
        # Torch does not give the function, the digit after the dot.
        slot = reported.partition(".")[0]
        return next((gpu.pci for gpu in gpus if gpu.pci.partition(".")[0] == slot), NO_GPU)
    # Older torch gives no address. Another vendor's card may sit beside AMD's GPU.
    return gpus[0].pci if on_rocm and len(gpus) == 1 else NO_GPU


def _package(gpus: Sequence[Gpu]) -> str:
    return next((gpu.pci for gpu in gpus if gpu.integrated), NO_GPU)


def stretch(bounds: object, span: tuple[float, float]) -> tuple[float, float]:
    """Return the worker's bounds, or the span if they lie outside it, as in a time namespace."""
    match bounds:
        case [int() | float() as start, int() | float() as end]:
            if span[0] <= start <= end <= span[1]:
                return start, end
    return span


def efficiency(case: CaseResult) -> Measurement | None:
    """Compute the work for each joule. Power is a mean, so the rate is the median time's."""
    found = {each.name: each for each in case.measurements}
    if "efficiency" in found or not {"throughput", "best_time", "median_time"} <= found.keys():
        return None
    rate, watts = found["throughput"], case.telemetry.socket_power_watts.mean
    joules = found["median_time"].value * watts
    if rate.unit not in _WORK_RATES or joules <= 0:
        return None
    value = rate.value * found["best_time"].value / joules
    if not 0 < value < math.inf:
        return None
    unit = f"{rate.unit.removesuffix('/s')}/J"
    return Measurement(name="efficiency", value=value, unit=unit, better=BETTER_HIGHER)
