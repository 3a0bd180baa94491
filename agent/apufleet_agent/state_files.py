"""A small file of what earlier jobs found, which the daemon and `run` may share."""

import contextlib
import fcntl
import logging
from collections.abc import Iterator
from pathlib import Path

import msgspec

from apufleet.state_dirs import write_atomically

log = logging.getLogger(__name__)

# Notes by number, such as a seed, under a key that says what they are about.
Entries = dict[str, dict[int, str]]


class StateFile:
    """A file of notes. A failure to read or write it is logged, and never stops a job."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def read(self) -> Entries:
        if not self._path:
            return {}
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=Entries)
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            log.warning("ignoring %s, which is damaged or unreadable: %s", self._path, error)
            return {}

    @contextlib.contextmanager
    def entry(self, key: str) -> Iterator[dict[int, str]]:
        """Lock the file, and give the notes under one key to be changed in place."""
        with contextlib.ExitStack() as stack:
            if self._path:
                # If this fails, so will the write, which is logged.
                with contextlib.suppress(OSError):
                    self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    lock = stack.enter_context(self._path.with_suffix(".lock").open("a"))
                    fcntl.flock(lock, fcntl.LOCK_EX)
            entries = self.read()
            notes = dict(before := entries.pop(key, {}))
            yield notes
            if notes != before:
                self._write({**entries, key: notes} if notes else entries)

    def _write(self, entries: Entries) -> None:
        if not self._path:
            return
        try:
            write_atomically(self._path, msgspec.json.format(msgspec.json.encode(entries)))
        except OSError as error:
            log.warning("cannot write %s: %s", self._path, error.strerror)
