"""Finds the processes of one worker or program, in whichever container they run."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path


def family(mark: str) -> set[int]:
    """Return the pids that have `mark` in their command line, and those of their descendants."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    word = os.fsencode(mark)
    return with_descendants(pid for pid in pids if word in _read(Path(f"/proc/{pid}/cmdline")))


def with_descendants(pids: Iterable[int]) -> set[int]:
    ahead, found = list(pids), set()
    while ahead:
        if (pid := ahead.pop()) not in found:
            found.add(pid)
            with contextlib.suppress(OSError):
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    ahead += map(int, _read(thread / "children").split())
    return found


def cpu_seconds(pids: set[int]) -> float:
    fields = (_read(Path(f"/proc/{pid}/stat")).rpartition(b")")[2].split() for pid in pids)
    # utime and stime, as in proc_pid_stat(5).
    return sum(int(ticks) for each in fields for ticks in each[11:13]) / os.sysconf("SC_CLK_TCK")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
