"""The firmware's table in /sys/class/drm/cardN/device/gpu_metrics.

The layouts are the kernel's `struct gpu_metrics_vX_Y`, in kgd_pp_interface.h. The driver fills the
table with 0xFF before it writes what it knows, so all ones at a field's width means absent.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from apufleet_agent.telemetry.files import read_bytes
from apufleet_agent.telemetry.gpus import Gpu
from apufleet_agent.telemetry.sensors import Quantity, Readings, plausible


class Run(NamedTuple):
    """Adjacent fields of one quantity. Each is multiplied by `times` and divided by `over`."""

    offset: int
    quantity: Quantity
    # Their names, with "-" for one to pass over; or their number, if they are only numbered.
    parts: str | int
    times: int = 1
    over: int = 1
    code: str = "H"
    zero_is_absent: bool = False


_MEGA = 10**6

# Left out: average_apu_power, which repeats the socket's; average_sys_power, which is junk; and
# the two STAPM limits, which the driver never fills.
_V3_0 = (
    Run(4, Quantity.TEMPERATURE, "gfx soc", over=100),
    Run(8, Quantity.CORE_TEMPERATURE, 16, over=100),
    Run(40, Quantity.TEMPERATURE, "skin", over=100),
    Run(42, Quantity.ACTIVITY, "gfx", over=100),
    # The kernel's header says percent, but the driver itself divides this by 100 again.
    Run(44, Quantity.ACTIVITY, "video", over=10_000),
    Run(46, Quantity.NPU_ACTIVITY, 8, over=100),
    Run(62, Quantity.CORE_ACTIVITY, 16, over=100),
    Run(94, Quantity.DRAM_TRAFFIC, "read write", _MEGA),
    Run(98, Quantity.NPU_TRAFFIC, "read write", _MEGA),
    Run(112, Quantity.POWER, "socket", over=1000, code="I"),
    Run(116, Quantity.POWER, "npu", over=1000),
    Run(124, Quantity.POWER, "gfx - cores", over=1000, code="I"),
    Run(128, Quantity.POWER, "dgpu", over=1000, code="I", zero_is_absent=True),
    Run(136, Quantity.CORE_POWER, 16, over=1000),
    Run(174, Quantity.CLOCK, "gfx soc vpe npu fabric video memory npu_controller", _MEGA),
    Run(190, Quantity.CORE_CLOCK, 16, _MEGA),
    Run(222, Quantity.CLOCK_LIMIT, "cores gfx", _MEGA),
    Run(228, Quantity.THROTTLE, "prochot spl fppt sppt thm_core thm_gfx thm_soc", code="I"),
)
# The units of activity and power depend on the chip here, so those come from hwmon. Some chips
# fill only the average clocks and others only the current ones, which come later and so win.
_V2 = (
    Run(4, Quantity.TEMPERATURE, "gfx soc", over=100),
    Run(8, Quantity.CORE_TEMPERATURE, 8, over=100),
    Run(24, Quantity.TEMPERATURE, "l3_0 l3_1", over=100),
    Run(64, Quantity.CLOCK, "gfx soc memory fabric video video_decode", _MEGA, zero_is_absent=True),
    Run(76, Quantity.CLOCK, "gfx soc memory fabric video video_decode", _MEGA, zero_is_absent=True),
    Run(88, Quantity.CORE_CLOCK, 8, _MEGA, zero_is_absent=True),
    Run(104, Quantity.CLOCK, "l3_0 l3_1", _MEGA, zero_is_absent=True),
)
# The throttle bits are left out: they are set on idle cards.
_V1_3 = (
    Run(4, Quantity.TEMPERATURE, "gfx hotspot memory vr_gfx vr_soc vr_memory"),
    Run(16, Quantity.ACTIVITY, "gfx memory video", over=100),
    Run(22, Quantity.POWER, "socket"),
    Run(54, Quantity.CLOCK, "gfx soc memory", _MEGA),
)
# By format and content revision: the least size, and the fields. Later v2 tables only add fields
# at the end, and their size depends on padding.
_LAYOUTS = {
    (3, 0): (260, _V3_0),
    (2, 1): (120, _V2),
    (2, 2): (128, _V2),
    (2, 3): (152, _V2),
    (2, 4): (164, _V2),
    (1, 3): (120, _V1_3),
}
_OF_A_CORE = (Quantity.CORE_CLOCK, Quantity.CORE_ACTIVITY, Quantity.CORE_POWER)
# Up to this SMU firmware, v3_0 gives GPU activity in hundredths of a percent.
_LAST_SMC_IN_HUNDREDTHS = 0x5D4600


class _Field(NamedTuple):
    key: tuple[Quantity, str]
    times: int
    over: int
    absent: tuple[int, ...]


def _compile(run: Run) -> tuple[struct.Struct, list[_Field]]:
    parts = run.parts.split() if isinstance(run.parts, str) else list(map(str, range(run.parts)))
    width = struct.calcsize(run.code)
    codes = "".join(f"{width}x" if part == "-" else run.code for part in parts)
    absent = (256**width - 1, 0) if run.zero_is_absent else (256**width - 1,)
    fields = [_Field((run.quantity, p), run.times, run.over, absent) for p in parts if p != "-"]
    return struct.Struct(f"<{run.offset}x{codes}"), fields


_COMPILED = {version: list(map(_compile, runs)) for version, (_, runs) in _LAYOUTS.items()}


@dataclass(frozen=True)
class Table:
    # Such as "v3_0".
    version: str
    # Whether this release knows the version. If not, there are no readings.
    known: bool
    readings: Readings


def read_gpu_metrics(gpu: Gpu) -> Table | None:
    """Read the table. Each call is a round trip to the GPU's power controller, and may block."""
    table = parse_gpu_metrics(read_bytes(f"{gpu.directory}/gpu_metrics") or b"")
    if table and table.version == "v3_0" and _has_old_smc(gpu):
        table.readings.pop((Quantity.ACTIVITY, "gfx"), None)
    return table


def parse_gpu_metrics(data: bytes) -> Table | None:
    """Parse the table. Return None if it is cut short, or its header is torn."""
    if len(data) < 4:
        return None
    size, *revisions = struct.unpack_from("<HBB", data)
    version = (revisions[0], revisions[1])
    least, _ = _LAYOUTS.get(version, (4, ()))
    if 0xFF in version or not least <= size <= len(data):
        return None
    readings: Readings = {}
    for layout, fields in _COMPILED.get(version, ()):
        for (key, times, over, absent), raw in zip(fields, layout.unpack_from(data), strict=True):
            if raw not in absent and plausible(key[0], value := raw * times / over):
                readings[key] = value
    if version == (3, 0):
        _drop_empty_slots(readings)
    return Table(f"v{version[0]}_{version[1]}", version in _LAYOUTS, readings)


def _drop_empty_slots(readings: Readings) -> None:
    """Drop the slots of absent cores, where a part with fewer than 16 leaves zeros."""
    for slot in map(str, range(16)):
        if not readings.get((Quantity.CORE_CLOCK, slot)):
            readings.pop((Quantity.CORE_CLOCK, slot), None)
            if not any(readings.get((quantity, slot)) for quantity in _OF_A_CORE):
                for quantity in (*_OF_A_CORE, Quantity.CORE_TEMPERATURE):
                    readings.pop((quantity, slot), None)


def _has_old_smc(gpu: Gpu) -> bool:
    try:
        return 0 < int(gpu.firmware.get("smc", ""), 16) <= _LAST_SMC_IN_HUNDREDTHS
    except ValueError:
        return False
