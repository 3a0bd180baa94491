"""The host's sensors over a run, and over the stretches of it that a benchmark timed.

A trace reads nothing itself. It is handed samples, so a sick GPU leaves gaps and holds nobody up.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from apufleet.v1.result_pb2 import Range, Telemetry
from apufleet_agent.telemetry.cpu import CpuTimes, busy_share
from apufleet_agent.telemetry.sampler import Sample
from apufleet_agent.telemetry.sensors import Quantity

PERIOD = 0.2
# Ten minutes, which timed work plans for. A longer stretch is summed up from its last ten.
KEPT = 3000
# Stands for no GPU: its readings are those of the CPU alone.
NO_GPU = ""


class _Reading(NamedTuple):
    # By the names of Telemetry's fields.
    values: Mapping[str, float]
    # By reason: whether its counter has risen since the reading before. Absent if unknown.
    throttled: Mapping[str, bool]


@dataclass
class _Extent:
    minimum: float = math.inf
    maximum: float = -math.inf
    total: float = 0
    count: int = 0

    def add(self, value: float) -> None:
        self.minimum, self.maximum = min(self.minimum, value), max(self.maximum, value)
        self.total += value
        self.count += 1

    def message(self) -> Range:
        # Rounding can put the mean of equal values just beside them.
        mean = min(max(self.total / self.count, self.minimum), self.maximum)
        return Range(minimum=self.minimum, mean=mean, maximum=self.maximum)


class _Summary:
    def __init__(self) -> None:
        self._samples = 0
        self._extents: defaultdict[str, _Extent] = defaultdict(_Extent)
        self._watched: Counter[str] = Counter()
        self._throttled: Counter[str] = Counter()

    def add(self, reading: _Reading) -> None:
        self._samples += 1
        for name, value in reading.values.items():
            self._extents[name].add(value)
        self._watched.update(reading.throttled.keys())
        self._throttled.update(reason for reason, rose in reading.throttled.items() if rose)

    def message(self) -> Telemetry | None:
        if not self._extents:
            return None
        telemetry = Telemetry(samples=self._samples)
        for name, extent in self._extents.items():
            getattr(telemetry, name).CopyFrom(extent.message())
        for reason, count in sorted(self._throttled.items()):
            telemetry.throttling.add(reason=reason, ratio=count / self._watched[reason])
        return telemetry


class Trace:
    """A run's readings. GPUs are named by PCI address, and times are on the monotonic clock."""

    def __init__(self) -> None:
        self._whole: defaultdict[str, _Summary] = defaultdict(_Summary)
        self._recent: deque[tuple[float, dict[str, _Reading]]] = deque(maxlen=KEPT)
        self._last: Sample | None = None
        self._last_cpu: CpuTimes | None = None
        self._due = -math.inf

    def add(self, sample: Sample, cpu: CpuTimes | None) -> None:
        """Add a sample. Of those that come faster, one in each PERIOD is kept."""
        if sample.time < self._due or sample is self._last:
            return
        # On a grid, or else the rate would fall to a fraction of the caller's.
        on_time = sample.time < self._due + PERIOD
        self._due = (self._due if on_time else sample.time) + PERIOD
        load = busy_share(self._last_cpu, cpu)
        names = (NO_GPU, *(gpu.pci for gpu in sample.gpus))
        readings = {pci: _reading(pci, self._last, sample, load) for pci in names}
        for pci, reading in readings.items():
            self._whole[pci].add(reading)
        self._recent.append((sample.time, readings))
        self._last, self._last_cpu = sample, cpu

    def whole(self, pci: str) -> Telemetry | None:
        """Sum up the whole run, or return None if nothing could be read."""
        return self._whole[pci if pci in self._whole else NO_GPU].message()

    def between(self, start: float, end: float, pci: str) -> Telemetry | None:
        """Sum up a stretch of time, or return None if nothing was read in it."""
        summary = _Summary()
        for time, readings in self._recent:
            if start <= time <= end:
                summary.add(readings.get(pci, readings[NO_GPU]))
        return summary.message()

    def forget_stretches(self) -> None:
        """Drop the single readings, since nobody will ask for a stretch that began before now."""
        self._recent.clear()


def _reading(pci: str, before: Sample | None, now: Sample, cpu_busy: float | None) -> _Reading:
    values = {"cpu_busy_ratio": cpu_busy}
    if memory := now.memory.get(pci):
        values["gtt_bytes"] = memory.gtt_used
    if sensors := now.sensors.get(pci):
        values |= {
            "temperature_celsius": sensors.temperature,
            "socket_power_watts": sensors.socket_power,
            "clock_hertz": sensors.clock,
            "busy_ratio": sensors.busy,
        }
    earlier, ticks = _throttle_ticks(before, pci), _throttle_ticks(now, pci)
    return _Reading(
        {name: value for name, value in values.items() if value is not None},
        # A counter that has fallen was reset, or has wrapped.
        {why: count > earlier[why] for why, count in ticks.items() if why in earlier},
    )


def _throttle_ticks(sample: Sample | None, pci: str) -> dict[str, float]:
    sensors = sample.sensors.get(pci) if sample else None
    return sensors.parts(Quantity.THROTTLE) if sensors else {}
