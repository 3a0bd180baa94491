"""When a discrete card's sensors can be read without keeping it from powering down.

amdgpu powers a card down after power/autosuspend_delay_ms without use, 5 s by default. Every read
that amdgpu_pm.c serves is such a use: gpu_metrics, hwmon, *_busy_percent, pp_dpm_* and the
performance level. Up to Linux 6.12 it also wakes the card, and since then it fails instead. The
files in power/, mem_info_* and fdinfo leave the card alone.
"""

import math
from collections.abc import Set

from apufleet_agent.telemetry.files import read_int, read_text
from apufleet_agent.telemetry.gpus import Gpu

# For the kernel's timer to fire, and the card to begin suspending.
_MARGIN_SECONDS = 2
# Work could go unseen for as long as the delay, so a longer one is not waited for.
_LONGEST_DELAY_SECONDS = 30
# An idle card may read a few percent.
_WORKING = 0.1
# Powering down or up takes a second or two.
_LONGEST_CHANGE_SECONDS = 10
# What has been missing from a card's readings for this long is no longer waited for.
_LASTING_LACK_SECONDS = 10
_CHANGING = ("suspending", "resuming")
_ASLEEP = ("suspended", *_CHANGING)


def is_asleep(gpu: Gpu) -> bool:
    """Whether a discrete card has powered down, or is on its way down or up."""
    return not gpu.integrated and _status(gpu) in _ASLEEP


class PowerState:
    """Tells a card that is asleep from one that hangs on its way down or up. Neither is read."""

    def __init__(self) -> None:
        self.asleep = self.stuck = False
        self._changing_since = math.inf

    @property
    def is_awake(self) -> bool:
        return not (self.asleep or self.stuck)

    def update(self, gpu: Gpu, now: float) -> None:
        status = _status(gpu)
        self._changing_since = min(self._changing_since, now) if status in _CHANGING else math.inf
        self.stuck = now - self._changing_since > _LONGEST_CHANGE_SECONDS
        self.asleep = status in _ASLEEP and not self.stuck


class Pacing:
    """Leaves a quiet card unread for longer than its delay, after a whole reading.

    If it is still awake then, someone else keeps it so, and it is read again.
    """

    def __init__(self, expected: Set[object]) -> None:
        self._rest_until = -math.inf
        self._use: object = None
        # A whole reading has these parts, and all that any before it had.
        self._expected = set(expected)
        self._lacking_since: dict[object, float] = {}

    def is_due(self, now: float, use: object) -> bool:
        """`use` is what shows of the card's use without its sensors. Any change ends the rest."""
        before, self._use = self._use, use
        return now >= self._rest_until or use != before

    def note_reading(self, gpu: Gpu, now: float, busy: float | None, parts: Set[object]) -> None:
        self._expected |= parts
        self._lacking_since = {
            part: self._lacking_since.get(part, now) for part in self._expected - parts
        }
        whole = bool(parts) and all(
            now - since >= _LASTING_LACK_SECONDS for since in self._lacking_since.values()
        )
        working = busy is not None and busy >= _WORKING
        delay = _delay(gpu) if whole and not working else None
        self._rest_until = -math.inf if delay is None else now + delay + _MARGIN_SECONDS

    def note_sleep(self) -> None:
        self._rest_until = -math.inf
        self._lacking_since = {}


def _status(gpu: Gpu) -> str:
    return read_text(f"{gpu.directory}/power/runtime_status")


def _delay(gpu: Gpu) -> float | None:
    """Seconds without use after which the card powers down. None if it is not waited for."""
    power = f"{gpu.directory}/power"
    if read_text(f"{power}/control") != "auto":
        return None
    # A negative delay means never, and the read fails where the driver uses none.
    delay = read_int(f"{power}/autosuspend_delay_ms")
    return (
        delay / 1000 if delay is not None and 0 <= delay <= _LONGEST_DELAY_SECONDS * 1000 else None
    )
