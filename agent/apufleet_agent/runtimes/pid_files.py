"""The processes of this agent's workers, written down so that none is forgotten in a restart.

Each is an empty file, which a full disk still has room for, named BOOT_PID_START or, once SIGKILL
has failed to end it, BOOT_PID_START.stuck.
"""

import contextlib
import logging
import os
import re
import signal
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from apufleet_agent.telemetry.processes import read_process_stat
from apufleet_checks import marked

log = logging.getLogger(__name__)

# A process in the kernel's hands takes time to die, freeing gigabytes of GPU memory for example.
KILL_SECONDS = 10
_FILE = re.compile(r"(.*)_([0-9]{1,9})_([0-9]{1,19})(\.stuck)?")


class Process(NamedTuple):
    pid: int
    # In clock ticks since boot, which tells it from a later process with the same pid.
    start: int

    @property
    def alive(self) -> bool:
        return living(self.pid) == self


def living(pid: int, group: int | None = None) -> Process | None:
    """Return the process, unless it is gone, a zombie, or outside the given group."""
    if not (stat := read_process_stat(pid)) or group not in (None, stat.group):
        return None
    # The first thread shows as a zombie while the others are still there.
    return Process(pid, stat.start) if not stat.zombie or stat.threads > 1 else None


def in_group(group: int) -> set[Process]:
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return set()
    return {found for pid in _pids() if (found := living(pid, group))}


def carrying(mark: str) -> set[Process]:
    """Return the processes that have `mark` in their command line, and their descendants."""
    return {found for pid in marked.family(mark) if (found := living(pid))}


def _pids() -> Iterator[int]:
    return (int(name) for name in os.listdir("/proc") if name.isdigit())


class PidFiles:
    """The workers' processes, on disk if given a directory. Making one kills leftovers."""

    def __init__(self, directory: Path | None = None, boot_id: str = "") -> None:
        self._directory = directory
        self._boot_id = boot_id
        # Killed but not yet gone: when, on the monotonic clock, each counts as stuck.
        self._lingering: dict[Process, float] = {}
        self._stuck: set[Process] = set()
        if directory:
            with contextlib.suppress(OSError):
                directory.mkdir(mode=0o700, exist_ok=True)
                for path in sorted(directory.iterdir()):
                    self._inherit(path)

    def add(self, processes: Iterable[Process]) -> None:
        for process in processes:
            self._write(process, "")

    def remove(self, processes: Iterable[Process]) -> None:
        if not self._directory:
            return
        for process in processes:
            for suffix in ("", ".stuck"):
                with contextlib.suppress(OSError):
                    self._path(process, suffix).unlink()

    def give_up_on(self, processes: Iterable[Process]) -> None:
        """Count these processes as stuck, since they have outlived SIGKILL."""
        self._lingering |= dict.fromkeys(processes, 0)
        self.poll()

    def poll(self) -> None:
        for process, stuck_at in list(self._lingering.items()):
            if not process.alive:
                if process in self._stuck:
                    log.info("the stuck worker, pid %d, is gone", process.pid)
                del self._lingering[process]
                self._stuck = self._stuck - {process}
                self.remove([process])
            elif process not in self._stuck and time.monotonic() >= stuck_at:
                log.error("a worker, pid %d, has outlived SIGKILL", process.pid)
                self._stuck = self._stuck | {process}
                self._write(process, ".stuck")

    @property
    def lingering(self) -> bool:
        """Whether a killed worker was still there at the last poll."""
        return bool(self._lingering)

    @property
    def attention(self) -> str:
        """Why the host needs a person, if it does. Safe to read from other threads."""
        if not (pids := ", ".join(str(process.pid) for process in sorted(self._stuck)[:8])):
            return ""
        return f"a killed worker (pid {pids}) is stuck in the kernel; the host may need a reboot"

    def _inherit(self, path: Path) -> None:
        match = _FILE.fullmatch(path.name)
        process = Process(int(match[2]), int(match[3])) if match else None
        if not (match and process and match[1] == self._boot_id and process.alive):
            with contextlib.suppress(OSError):
                path.unlink()
            return
        # A worker leads a group of its own, which has all that it started.
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(process.pid, signal.SIGKILL)
        self._lingering[process] = 0 if match[4] else time.monotonic() + KILL_SECONDS

    def _path(self, process: Process, suffix: str) -> Path:
        assert self._directory
        return self._directory / f"{self._boot_id}_{process.pid}_{process.start}{suffix}"

    def _write(self, process: Process, suffix: str) -> None:
        # If this fails, the process still dies with the agent, unless it is stuck.
        with contextlib.suppress(OSError):
            if self._directory:
                self._path(process, suffix).touch()
