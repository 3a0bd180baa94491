"""What a GPU is capable of: the figures that set its theoretical peaks."""

import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apufleet_agent.telemetry.autosuspend import is_asleep
from apufleet_agent.telemetry.files import read_text
from apufleet_agent.telemetry.gpus import Gpu
from apufleet_agent.telemetry.hwmon import read_performance_level
from apufleet_agent.telemetry.sources import Source, read_together

# Such as "2: 1000Mhz *". Rows can be unsorted, and a deep-sleep row starts with "S:".
_LEVEL = re.compile(r"(?mi)^[0-9]{1,2}: +([0-9]{1,5}) ?mhz\b")
# In pp_od_clk_voltage: the highest clock that is set, and the highest that may be.
_CAP = re.compile(r"(?i)OD_SCLK:\s+(?:0: +[0-9]+ ?mhz\s+)?1: +([0-9]{1,5}) ?mhz")
_RANGE = re.compile(r"(?mi)^SCLK: +[0-9]+ ?mhz +([0-9]{1,5}) ?mhz")


@dataclass(frozen=True)
class Chip:
    """A GPU's capabilities. A field is None if it has never been read."""

    compute_units: int | None
    max_clock_megahertz: int | None
    # The controller's clock, as sysfs shows it: 1000 for LPDDR5X-8000.
    memory_clock_megahertz: int | None
    memory_bus_bits: int | None
    performance_level: str | None


def _highest_level(gpu: Gpu, clock: str) -> int | None:
    """Read a clock's top level in MHz. This goes to the GPU's power controller, and may block."""
    text = read_text(gpu.directory / f"pp_dpm_{clock}")
    return max(map(int, _LEVEL.findall(text)), default=0) or None


def read_clock_cap(gpu: Gpu) -> tuple[int, int] | None:
    """Read the cap that was set by hand on the GPU's clock, and the top of its range, in MHz."""
    source = Source(lambda: read_text(gpu.directory / "pp_od_clk_voltage"))
    read_together([source])
    cap, top = _CAP.search(text := source.value or ""), _RANGE.search(text)
    return (int(cap[1]), int(top[1]) if top else 0) if cap else None


class _Reader:
    def __init__(self, gpu: Gpu) -> None:
        self._level = Source(lambda: read_performance_level(gpu) or None)
        self._clock = Source(lambda: _highest_level(gpu, "sclk"))
        self._memory_clock = Source(lambda: _highest_level(gpu, "mclk"))
        self._compute_units: int | None = None

    def read(self, gpu: Gpu) -> Chip:
        sources: list[Source[Any]] = [self._level, self._memory_clock, self._clock]
        # A card that has powered down is woken at most once, so that the figures are known.
        if not (self._level.last_good and is_asleep(gpu)):
            read_together(sources)
        self._compute_units = gpu.compute_units or self._compute_units
        # KFD's figure dates from the driver's start, and misses a limit that was raised since.
        clock = max(gpu.kfd.get("max_engine_clk_fcompute", 0), self._clock.last_good or 0)
        return Chip(
            compute_units=self._compute_units,
            max_clock_megahertz=clock or None,
            memory_clock_megahertz=self._memory_clock.last_good,
            memory_bus_bits=gpu.node.bank.get("width") or None,
            performance_level=self._level.last_good,
        )


_readers: dict[tuple[str, Path], _Reader] = {}
_lock = threading.Lock()


def read_chip(gpu: Gpu) -> Chip:
    """Return the latest figures that could be read, within a deadline.

    A sick GPU blocks or fails here, and that does not make it another chip.
    """
    with _lock:
        if (key := (gpu.pci, gpu.directory)) not in _readers:
            _readers[key] = _Reader(gpu)
        return _readers[key].read(gpu)
