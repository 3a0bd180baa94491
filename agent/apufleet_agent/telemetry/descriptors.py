"""Which processes have a GPU open, found without walking every descriptor each time.

Since Linux 6.2, the size of /proc/PID/fd is the number of open descriptors. So one stat() shows
whether a process may have opened something, and only then are its descriptors read. Each process
is also walked again now and then, for older kernels and for one descriptor swapped for another.
"""

import errno
import os
import time
from collections.abc import Collection
from pathlib import Path

from apufleet_agent.telemetry.files import read_bytes, read_int

# A file in a capture's /proc, with the number of processes that were hidden when it was taken.
HIDDEN_IN_CAPTURE = "apufleet-hidden"
# The processes are listed only so often that it takes this share of a core, however many there are
# and however often the host is sampled: at rest, and when a newcomer must be seen at once.
_CPU_SHARE, _EAGER_CPU_SHARE = 0.001, 0.04
_LONGEST_INTERVAL = 30.0
# An unchanged process is walked again after this many seconds, doubling up to the longest.
_FIRST_REVISIT, _LONGEST_REVISIT = 8.0, 900.0
# Walking stops after this long, and goes on at the next sample.
_SLICE = 0.15


class DescriptorIndex:
    def __init__(self, root: Path) -> None:
        # By pid, the descriptors that may be DRM clients.
        self.descriptors: dict[int, list[str]] = {}
        self._proc = f"{root}/proc"
        # By pid: a mark of its fd directory, when to walk it again, and the wait before that.
        self._seen: dict[int, tuple[int, float, float]] = {}
        self._denied: set[int] = set()
        self._pending: dict[int, int] = {}
        self._listed_at = -_LONGEST_INTERVAL
        self._listing_cost = 0.0
        self._unlisted = 0

    @property
    def hidden(self) -> int:
        """Processes whose descriptors are unknown, by permissions or for want of time so far."""
        unwalked = sum(pid not in self._seen for pid in self._pending)
        return len(self._denied) + unwalked + self._unlisted

    def update(self, suspects: Collection[int] = (), eager: bool = False) -> bool:
        """Update the index, and return whether /proc can be read.

        `suspects` are checked even between listings.
        """
        now = time.monotonic()
        interval = self._listing_cost / (_EAGER_CPU_SHARE if eager else _CPU_SHARE)
        if now >= self._listed_at + min(interval, _LONGEST_INTERVAL):
            cpu_before = time.thread_time()
            if not self._list(now):
                return False
            self._listed_at, self._listing_cost = now, time.thread_time() - cpu_before
        for pid in suspects:
            self._check(pid, now)
            if pid in self._pending:
                self._walk(pid, self._pending.pop(pid), now)
        while self._pending and time.monotonic() < now + _SLICE:
            self._walk(*self._pending.popitem(), now)
        return True

    def _list(self, now: float) -> bool:
        try:
            names = os.listdir(self._proc)
        except OSError:
            return False
        pids = {int(name) for name in names if name.isascii() and name.isdigit()}
        # With hidepid, other users' processes are not even listed.
        self._unlisted = int("self" in names and 1 not in pids)
        if HIDDEN_IN_CAPTURE in names:
            self._unlisted = max(read_int(f"{self._proc}/{HIDDEN_IN_CAPTURE}") or 1, 1)
        for pid in self._seen.keys() - pids:
            del self._seen[pid]
            self.descriptors.pop(pid, None)
        self._denied &= pids
        for pid in pids:
            self._check(pid, now)
        return True

    def _check(self, pid: int, now: float) -> None:
        for name in ("fd", "fdinfo"):
            try:
                status = os.stat(f"{self._proc}/{pid}/{name}")
            except OSError:
                continue
            # The inode tells a new process from an old one with the same pid.
            mark = hash((status.st_ino, status.st_size, status.st_mtime_ns))
            break
        else:
            mark = 0
        seen = self._seen.get(pid)
        if not seen or seen[0] != mark or now >= seen[1]:
            self._pending[pid] = mark

    def _walk(self, pid: int, mark: int, now: float) -> None:
        seen = self._seen.get(pid)
        wait = min(seen[2] * 2, _LONGEST_REVISIT) if seen else _FIRST_REVISIT
        if not seen and len(self._pending) > 100:
            # A crowd at once is the agent's own start, and those processes are not young.
            wait = _LONGEST_REVISIT
        # The pid spreads revisits out, so that they do not all fall in one sample.
        self._seen[pid] = (mark, now + wait * (0.5 + pid % 101 / 200), wait)
        self._denied.discard(pid)
        self.descriptors.pop(pid, None)
        try:
            if found := _drm_descriptors(f"{self._proc}/{pid}"):
                self.descriptors[pid] = found
        except PermissionError:
            self._denied.add(pid)
        except OSError:
            pass


def _drm_descriptors(process: str) -> list[str]:
    try:
        names = os.listdir(f"{process}/fd")
    except FileNotFoundError:
        # A capture has no links, only fdinfo.
        names = os.listdir(f"{process}/fdinfo")
        return [name for name in names if _mentions_drm(process, name)]
    found = []
    for name in names:
        try:
            if "/dev/dri/" in os.readlink(f"{process}/fd/{name}"):
                found.append(name)
        except PermissionError:
            raise
        except OSError as error:
            if error.errno == errno.EINVAL and _mentions_drm(process, name):
                found.append(name)
    return found


def _mentions_drm(process: str, descriptor: str) -> bool:
    return b"drm-driver" in (read_bytes(f"{process}/fdinfo/{descriptor}") or b"")
