"""Tells a worker that gets no CPU time from one that hangs, by the scheduler's own counts."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from apufleet_agent.telemetry.files import read_bytes


class ThreadTimes(NamedTuple):
    """Seconds that a thread has spent on a CPU, and ready to run but waiting for one."""

    ran: float = 0
    waited: float = 0


def read(pids: Iterable[int]) -> dict[int, ThreadTimes]:
    """Return the times of these processes' threads, by thread id."""
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                if fields := (read_bytes(f"/proc/{pid}/task/{thread}/schedstat") or b"").split():
                    found[int(thread)] = ThreadTimes(int(fields[0]) / 1e9, int(fields[1]) / 1e9)
    return found


def starved(
    before: Mapping[int, ThreadTimes], after: Mapping[int, ThreadTimes], seconds: float
) -> bool:
    """Whether others' work kept these threads off the CPU for most of `seconds`.

    A hung worker sleeps or spins, and does not wait. Threads that wait only for each other have a
    whole core between them.
    """
    pairs = [(before.get(thread, ThreadTimes()), now) for thread, now in after.items()]
    ran = sum(now.ran - then.ran for then, now in pairs)
    waited = sum(now.waited - then.waited for then, now in pairs)
    return ran < seconds / 2 < waited
