"""What the board says: the ACPI power profile and the CPU's temperature."""

import time
from dataclasses import dataclass
from pathlib import Path

from apufleet_agent.telemetry.files import list_dir, read_int, read_text
from apufleet_agent.telemetry.sensors import Quantity, plausible

_SEARCH_SECONDS = 60


@dataclass(frozen=True)
class Platform:
    # Many boards have none.
    profile: str
    # Strix Halo's gpu_metrics has zeros for the cores, so this is k10temp's Tctl, in °C.
    cpu_temperature: float | None


class PlatformReader:
    def __init__(self, root: Path) -> None:
        self._profile = f"{root}/sys/firmware/acpi/platform_profile"
        self._hwmon = f"{root}/sys/class/hwmon"
        self._k10temp = ""
        self._search_at = 0.0

    def read(self) -> Platform:
        # Numbers are given out as drivers load, so only the name identifies a sensor.
        moved = self._k10temp and read_text(f"{self._k10temp}/name") != "k10temp"
        if moved or (not self._k10temp and time.monotonic() >= self._search_at):
            found = (f"{self._hwmon}/{name}" for name in list_dir(self._hwmon))
            self._k10temp = next((at for at in found if read_text(f"{at}/name") == "k10temp"), "")
            self._search_at = time.monotonic() + _SEARCH_SECONDS
        celsius = (read_int(f"{self._k10temp}/temp1_input") or 0) / 1000 if self._k10temp else 0
        return Platform(
            read_text(self._profile, 64),
            celsius if plausible(Quantity.TEMPERATURE, celsius) else None,
        )
