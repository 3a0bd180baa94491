"""Which processes are ours, and how much CPU time they have used.

Ours are the agent's descendants, and for a container, whose worker is the engine's child, the
process that carries our token and all that share its cgroup. Behind a launcher, only its
descendants count. This looks at the real /proc whatever the root, since our processes are there.
"""

import os
import time
from collections.abc import Collection, Iterable

from apufleet_agent.runtimes.worker import SHARED_TOKEN, TOKEN
from apufleet_agent.telemetry.files import read_bytes
from apufleet_agent.telemetry.processes import read_process_stat

# A new process may not yet have called exec, or joined its cgroup.
_YOUNG_SECONDS = 2
# The kernel's PROC_PID_INIT_INO.
_HOST_NAMESPACE = f"pid:[{0xEFFFFFFC}]"


def shares_host_pids() -> bool:
    """Whether we are in the host's pid namespace, outside which KFD's pids mean nothing."""
    try:
        return os.readlink("/proc/self/ns/pid") == _HOST_NAMESPACE
    except OSError:
        return True


class Ownership:
    def __init__(self) -> None:
        self.pids = {os.getpid()}
        self.departed: set[int] = set()
        self._own_cgroup = _cgroup(os.getpid())
        self._cgroups: set[bytes] = set()
        # By pid, when each of the others was first seen.
        self._others: dict[int, float] | None = None
        self._total = 0

    def update(self, in_job: bool, clients: Collection[int]) -> int | None:
        """Find our processes.

        Return their ticks since the last call, or None if an exit has hidden some.
        """
        now = time.monotonic()
        if in_job:
            self._survey(now)
            # Checked each time, since taking our own worker for an intruder would stop every job.
            self._adopt(pid for pid in clients if pid not in self.pids)
        else:
            self._others = None
            self._cgroups.clear()
        stats = {pid: stat for pid in self.pids if (stat := read_process_stat(pid))}
        # KFD lists a process for a while after it has gone. With a stat, its pid is a new one's.
        gone = (self.pids - stats.keys()) | {
            pid for pid in self.departed if not read_process_stat(pid)
        }
        self.pids, self.departed = set(stats), gone.intersection(clients)
        before = self._total
        self._total = sum(stat.ticks + stat.children_ticks for stat in stats.values())
        return self._total - before if self._total >= before else None

    def _survey(self, now: float) -> None:
        present = {int(name) for name in os.listdir("/proc") if name.isdigit()} - self.pids
        if self._others is None:
            # A job's first poll comes before its first worker, so none of these is ours.
            self._others = dict.fromkeys(present, now - _YOUNG_SECONDS)
        self._others = {pid: self._others.get(pid, now) for pid in present}
        self._adopt(pid for pid, seen in self._others.items() if now - seen < _YOUNG_SECONDS)

    def _adopt(self, candidates: Iterable[int]) -> None:
        # In order, so that parents mostly come before their children.
        for pid in sorted(candidates):
            if not (stat := read_process_stat(pid)):
                continue
            if stat.parent in self.pids or (self._cgroups and _cgroup(pid) in self._cgroups):
                self.pids.add(pid)
            elif TOKEN.encode() in (line := read_bytes(f"/proc/{pid}/cmdline") or b""):
                self.pids.add(pid)
                # Without a cgroup of its own, as under some engines, its descendants must do.
                if SHARED_TOKEN.encode() not in line:
                    self._cgroups |= {_cgroup(pid)} - {self._own_cgroup, b"0::/\n", b""}


def _cgroup(pid: int) -> bytes:
    return read_bytes(f"/proc/{pid}/cgroup") or b""
