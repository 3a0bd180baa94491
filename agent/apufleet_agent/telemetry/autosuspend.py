"""When a discrete card's sensors can be read without keeping it from powering down.

amdgpu powers a card down after power/autosuspend_delay_ms without use, 5 s by default. Every read
that amdgpu_pm.c serves is such a use: gpu_metrics, hwmon, *_busy_percent, pp_dpm_* and the
performance level. Up to Linux 6.12 it also wakes the card, and since then it fails instead. The
files in power/, mem_info_* and fdinfo leave the card alone.
"""

import math

from apufleet_agent.telemetry.files import read_int, read_text
from apufleet_agent.telemetry.gpus import Gpu

# For the kernel's timer to fire, and the card to begin suspending.
_MARGIN_SECONDS = 2
# Work could go unseen for as long as the delay, so a longer one is not waited for.
_LONGEST_DELAY_SECONDS = 30
# An idle card may read a few percent.
_WORKING = 0.1
_ASLEEP = ("suspending", "suspended", "resuming")


def is_asleep(gpu: Gpu) -> bool:
    """Whether a discrete card has powered down, or is on its way down or up."""
    return not gpu.integrated and read_text(f"{gpu.directory}/power/runtime_status") in _ASLEEP


class Pacing:
    """Leaves a quiet card unread for longer than its delay.

    If it is still awake then, someone else keeps it so, and it is read again.
    """

    def __init__(self) -> None:
        self._rest_until = -math.inf
        self._use: object = None

    def is_due(self, now: float, use: object) -> bool:
        """`use` is what shows of the card's use without its sensors. Any change ends the rest."""
        before, self._use = self._use, use
        return now >= self._rest_until or use != before

    def note_reading(self, gpu: Gpu, now: float, busy: float | None) -> None:
        working = busy is not None and busy >= _WORKING
        delay = None if working else _delay(gpu)
        self._rest_until = -math.inf if delay is None else now + delay + _MARGIN_SECONDS

    def end_rest(self) -> None:
        self._rest_until = -math.inf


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
