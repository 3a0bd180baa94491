"""A GPU's load and its hwmon sensors, under /sys/class/drm/cardN/device."""

from dataclasses import dataclass

from apufleet_agent.telemetry.files import list_dir, read_int
from apufleet_agent.telemetry.gpus import Gpu


@dataclass(frozen=True)
class Sensors:
    """In base units. None is not measured."""

    busy: float | None
    temperature: float | None
    socket_power: float | None
    clock: float | None


def read_sensors(gpu: Gpu) -> Sensors:
    hwmon = gpu.directory / "hwmon" / next(iter(list_dir(gpu.directory / "hwmon")), "")
    microwatts = read_int(hwmon / "power1_average")
    if microwatts is None:
        microwatts = read_int(hwmon / "power1_input")
    return Sensors(
        busy=_divided(read_int(gpu.directory / "gpu_busy_percent"), 100),
        # Firmware reports a missing sensor as 0.
        temperature=_divided(read_int(hwmon / "temp1_input") or None, 1e3),
        socket_power=_divided(microwatts, 1e6),
        clock=read_int(hwmon / "freq1_input"),
    )


def _divided(value: int | None, by: float) -> float | None:
    return None if value is None else value / by
