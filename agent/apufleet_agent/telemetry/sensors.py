"""A GPU's readings, whichever file they came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum


class Quantity(StrEnum):
    """What a sensor measures, in its base unit: a ratio, °C, W, Hz, bytes a second, or ticks."""

    ACTIVITY = "activity"
    TEMPERATURE = "temperature"
    POWER = "power"
    CLOCK = "clock"
    CLOCK_LIMIT = "clock limit"
    DRAM_TRAFFIC = "DRAM traffic"
    NPU_TRAFFIC = "NPU traffic"
    THROTTLE = "throttle"
    # The parts of these are numbers: the NPU's columns, and the firmware's slots for CPU cores.
    NPU_ACTIVITY = "NPU activity"
    CORE_ACTIVITY = "core activity"
    CORE_TEMPERATURE = "core temperature"
    CORE_POWER = "core power"
    CORE_CLOCK = "core clock"


# By quantity and part, such as (Quantity.CLOCK, "gfx"). What was not measured is absent.
Readings = dict[tuple[Quantity, str], float]

# Only a torn or corrupt read gives a value outside these.
_BOUNDS = {
    Quantity.ACTIVITY: 1,
    Quantity.NPU_ACTIVITY: 1,
    Quantity.CORE_ACTIVITY: 1,
    Quantity.TEMPERATURE: 200,
    Quantity.CORE_TEMPERATURE: 200,
    Quantity.POWER: 5000,
    Quantity.CLOCK: 20e9,
    Quantity.CLOCK_LIMIT: 20e9,
    Quantity.CORE_CLOCK: 20e9,
}
# Firmware reports a missing one of these as 0. For the others, 0 is a real value.
_NEVER_ZERO = (Quantity.TEMPERATURE, Quantity.CORE_TEMPERATURE, Quantity.CLOCK_LIMIT)


def plausible(quantity: Quantity, value: float) -> bool:
    return 0 < value <= _BOUNDS.get(quantity, value) or (value == 0 and quantity not in _NEVER_ZERO)


@dataclass(frozen=True)
class Sensors:
    readings: Mapping[tuple[Quantity, str], float]

    def parts(self, quantity: Quantity) -> dict[str, float]:
        return {part: value for (kind, part), value in self.readings.items() if kind is quantity}

    @property
    def busy(self) -> float | None:
        return self.readings.get((Quantity.ACTIVITY, "gfx"))

    @property
    def temperature(self) -> float | None:
        return self.readings.get((Quantity.TEMPERATURE, "gfx"))

    @property
    def socket_power(self) -> float | None:
        return self.readings.get((Quantity.POWER, "socket"))

    @property
    def clock(self) -> float | None:
        return self.readings.get((Quantity.CLOCK, "gfx"))
