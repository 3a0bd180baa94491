"""Following the kernel's log: the device /dev/kmsg, or a file or FIFO of the same records."""

import contextlib
import errno
import os
import stat
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from apufleet_agent.telemetry import incident_kinds, kmsg
from apufleet_agent.telemetry.files import parse_int, read_boot_id, read_text
from apufleet_agent.telemetry.incidents import Grouper, Incident, is_gpu_record

__all__ = ["KINDS", "Incident", "KernelEvents", "KernelLog", "gpu_records"]

KINDS: Mapping[str, str] = {name: kind.description for name, kind in incident_kinds.KINDS.items()}

_CHUNK = 2 * kmsg.MAX_RECORD
# One pass takes at most this many bytes, where a read counts as at least _LEAST. The next pass
# goes on from there. A kernel's whole buffer is usually 256 KiB.
_BUDGET = 2 << 20
_LEAST = 64
# Each refusal can leave a line in the audit log.
_REFUSED_RETRY_SECONDS = 5
# How many records of a file are recognised if they come again in its replacement.
_REMEMBERED = 4096
_ARCHIVED_PASSES = 16


@dataclass(frozen=True)
class KernelEvents:
    # Incidents by (pci or "", kind), as far back in this boot as the log went when it was opened.
    counts: Mapping[tuple[str, str], int]
    # The latest of them, oldest first.
    recent: Sequence[Incident]
    boot_id: str = ""
    # The sequence number and the time of the first record that was read.
    origin: tuple[int, float] = (0, 0.0)
    # As in Grouper.
    recoveries: Mapping[tuple[str, str], int] = field(default_factory=dict)


class KernelLog:
    def __init__(self, root: Path) -> None:
        # Why `read` last gave None.
        self.problem = ""
        self._root = root
        self._path = str(root / "dev/kmsg")
        self._lock = threading.Lock()
        self._stream: _Stream | None = None
        self._retry_at = 0.0
        self._events: KernelEvents | None = None
        self._start("")

    def read(self) -> KernelEvents | None:
        """Take in what is new, without blocking. With no news, the same object is returned."""
        with self._lock:
            if time.monotonic() < self._retry_at:
                return None
            try:
                self._drain()
            except OSError as error:
                self._close()
                self.problem = _explain(self._path, error)
                if isinstance(error, PermissionError):
                    self._retry_at = time.monotonic() + _REFUSED_RETRY_SECONDS
                return None
            self.problem = ""
            if self._events is None:
                counts, recent = dict(self._grouper.counts), tuple(self._grouper.recent.values())
                origin, recoveries = self._origin or (0, 0), dict(self._grouper.recoveries)
                self._events = KernelEvents(counts, recent, self._boot_id, origin, recoveries)
            return self._events

    @property
    def behind(self) -> bool:
        """Whether the last read stopped before the end of a very long log."""
        stream = self._stream
        return stream is None or stream.behind

    def now(self) -> float:
        """The present on the clock of `Incident.seconds_since_boot`."""
        if (stream := self._stream) and stream.is_device:
            return max(time.monotonic(), self._newest)
        whole = read_text(self._root / "proc/uptime").partition(" ")[0].partition(".")[0]
        return max(parse_int(whole) or 0, self._newest)

    def close(self) -> None:
        with self._lock:
            self._close()

    def _close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def _start(self, boot_id: str) -> None:
        self._boot_id = boot_id
        self._grouper = Grouper()
        self._events = None
        self._origin: tuple[int, float] | None = None
        self._newest = 0.0
        # The hash and the sequence number of the latest records, and the highest number let go.
        self._seen: dict[int, int] = {}
        self._forgotten = -1

    def _drain(self) -> None:
        if self._stream and self._stream.replaced():
            self._close()
        if not self._stream:
            self._stream = _Stream(self._path)
            boot_id = read_boot_id(self._root)
            if boot_id != self._boot_id:
                self._start(boot_id)
        for record in self._stream.records():
            self._origin = self._origin or (record.sequence, record.seconds)
            self._newest = record.seconds
            if is_gpu_record(record) and self._is_new(record):
                self._grouper.add(record)
                self._events = None

    def _is_new(self, record: kmsg.Record) -> bool:
        """Whether a record is unseen. A log that is opened again starts with its oldest."""
        mark = hash((record.sequence, record.seconds, record.text))
        if mark in self._seen or record.sequence < self._forgotten:
            return False
        self._seen[mark] = record.sequence
        if len(self._seen) > _REMEMBERED:
            self._forgotten = self._seen.pop(next(iter(self._seen)))
        return True


def gpu_records(root: Path) -> bytes:
    """The records that bear on the GPU, as the kernel gave them. Empty if they cannot be read."""
    found: list[bytes] = []
    with contextlib.suppress(OSError), contextlib.closing(_Stream(str(root / "dev/kmsg"))) as log:
        for _ in range(_ARCHIVED_PASSES):
            found += (record.raw for record in log.records() if is_gpu_record(record))
    return b"".join(found)


class _Stream:
    """One opening of the log."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        self._status = os.fstat(self._descriptor)
        self.is_device = stat.S_ISCHR(self._status.st_mode)
        self._rest = self._last_chunk = b""
        self._offset = 0
        self.behind = True

    def close(self) -> None:
        os.close(self._descriptor)

    def replaced(self) -> bool:
        if self.is_device:
            return False
        if not os.path.samestat(os.stat(self._path), self._status):
            return True
        # A file that was emptied may have grown past its old size again.
        size = len(self._last_chunk)
        return (
            stat.S_ISREG(self._status.st_mode)
            and os.pread(self._descriptor, size, self._offset - size) != self._last_chunk
        )

    def records(self) -> Iterator[kmsg.Record]:
        budget = _BUDGET
        while budget > 0:
            try:
                chunk = os.read(self._descriptor, _CHUNK)
            except BrokenPipeError:
                # Records were overwritten, and the next read gives the oldest that is left.
                budget -= _LEAST
                continue
            except BlockingIOError:
                chunk = b""
            else:
                if not chunk and self.is_device:
                    # Container engines mask a device with /dev/null.
                    raise OSError(errno.ENODEV, "it is some other device than the kernel's log")
            self.behind = bool(chunk)
            if chunk:
                self._offset += len(chunk)
                self._last_chunk = (self._last_chunk + chunk)[-kmsg.MAX_RECORD :]
            elif not self._rest:
                return
            whole, self._rest = kmsg.split(self._rest + chunk, more=len(chunk) == _CHUNK)
            yield from kmsg.parse(whole)
            if not chunk:
                return
            budget -= max(len(chunk), _LEAST)


def _explain(path: str, error: OSError) -> str:
    if isinstance(error, PermissionError):
        return (
            f"no permission to read {path}; with kernel.dmesg_restrict=1 that takes CAP_SYSLOG, "
            "and systemd's ProtectKernelLogs= and PrivateDevices= forbid it"
        )
    if isinstance(error, FileNotFoundError):
        return f"{path} does not exist; a container has to be given that device"
    return f"cannot read {path}: {error.strerror}"
