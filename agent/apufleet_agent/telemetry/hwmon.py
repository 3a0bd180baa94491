"""A GPU's plain sensor files: those under device/hwmon, and the *_busy_percent beside them.

See the kernel's Documentation/gpu/amdgpu/thermal.rst. The voltages are left out, since an APU's
are hard-coded zeros.
"""

import re
import time
from dataclasses import dataclass

from apufleet_agent.telemetry.files import list_dir, read_int, read_text
from apufleet_agent.telemetry.gpus import Gpu
from apufleet_agent.telemetry.sensors import Quantity, Readings, plausible
from apufleet_agent.telemetry.sources import DEADLINE

# By file: the reading, and how many of the file's units make the base unit. The labels of
# amdgpu's channels are fixed. Of two files for one reading, the first that answers is taken.
_Files = dict[str, tuple[tuple[Quantity, str], float]]
_IN_HWMON: _Files = {
    "temp1_input": ((Quantity.TEMPERATURE, "gfx"), 1e3),
    "temp2_input": ((Quantity.TEMPERATURE, "hotspot"), 1e3),
    "temp3_input": ((Quantity.TEMPERATURE, "memory"), 1e3),
    # Up to 0.9 W low on kernels before mid-2026, which misplace the fraction.
    "power1_average": ((Quantity.POWER, "socket"), 1e6),
    "power1_input": ((Quantity.POWER, "socket"), 1e6),
    "freq1_input": ((Quantity.CLOCK, "gfx"), 1),
    "freq2_input": ((Quantity.CLOCK, "memory"), 1),
}
_IN_DEVICE: _Files = {
    "gpu_busy_percent": ((Quantity.ACTIVITY, "gfx"), 100),
    "vcn_busy_percent": ((Quantity.ACTIVITY, "video"), 100),
    "mem_busy_percent": ((Quantity.ACTIVITY, "memory"), 100),
}
_WORD = re.compile(r"[a-z_-]{1,40}")


@dataclass(frozen=True)
class Hwmon:
    readings: Readings
    performance_level: str


def read_hwmon(gpu: Gpu) -> Hwmon | None:
    """Read the sensor files. These reads go to the GPU's power controller, and may block."""
    device, started = str(gpu.directory), time.monotonic()
    places = [(f"{device}/hwmon/{name}", _IN_HWMON) for name in list_dir(f"{device}/hwmon")[:1]]
    readings: Readings = {}
    for directory, files in (*places, (device, _IN_DEVICE)):
        for name, (key, units) in files.items():
            if key in readings or (raw := read_int(f"{directory}/{name}")) is None:
                continue
            if plausible(key[0], raw / units):
                readings[key] = raw / units
    # Slow failures mean a dead power controller, which is asked nothing more.
    if not readings and time.monotonic() - started > DEADLINE:
        return None
    level = read_performance_level(gpu)
    return Hwmon(readings, level) if readings or level else None


def read_performance_level(gpu: Gpu) -> str:
    level = read_text(f"{gpu.directory}/power_dpm_force_performance_level")
    return level if _WORD.fullmatch(level) else ""
