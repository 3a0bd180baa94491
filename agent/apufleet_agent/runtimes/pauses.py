"""Time in which the agent or its worker was not let run, and which says nothing of the stack."""

import time
from collections.abc import Iterable

from apufleet_agent.telemetry.files import read_text
from apufleet_agent.telemetry.processes import read_process_stat

# All in seconds. A clock must be read at least this often, and a gap of twice that is a pause.
TICK = 0.25
# A longer pause within one case spoils its timings, and the time limits inside the worker.
LONGEST = 5


class AwakeClock:
    """The monotonic clock, less the time in which this process was stopped, frozen or swapping."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._paused = 0.0

    def now(self) -> float:
        paused = self.paused()
        return self._read_at - paused

    def paused(self) -> float:
        """Return the seconds that it has left out so far."""
        before, self._read_at = self._read_at, time.monotonic()
        if (gap := self._read_at - before) > 2 * TICK:
            self._paused += gap
        return self._paused


def any_stopped(pids: Iterable[int]) -> bool:
    """Whether a signal has stopped one of these, or `docker pause` or its like has frozen it."""
    return any(
        bool((stat := read_process_stat(pid)) and stat.stopped) or _is_frozen(pid) for pid in pids
    )


def _is_frozen(pid: int) -> bool:
    cgroup = (read_text(f"/proc/{pid}/cgroup") or "").rpartition("0::")[2]
    return "frozen 1" in (read_text(f"/sys/fs/cgroup{cgroup}/cgroup.events") or "")
