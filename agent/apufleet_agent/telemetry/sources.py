"""Reads that may never return, as those from a sick GPU may not.

Each source has one thread and at most one read outstanding, so a blocked source costs one thread
and no waiting, and comes back by itself when its read returns.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

log = logging.getLogger(__name__)

# A healthy read takes about a millisecond, and one from a dead SMU at least two seconds.
DEADLINE = 0.5


class Reading(Generic[T]):
    def __init__(self) -> None:
        self._deadline = time.monotonic() + DEADLINE
        self._value: T | None = None
        self.finished = threading.Event()

    def finish(self, value: T | None) -> None:
        self._value = value
        self.finished.set()

    def value(self) -> T | None:
        """None if the read failed or has missed its deadline."""
        self.finished.wait(self._deadline - time.monotonic())
        return self._value


class Source(Generic[T]):
    def __init__(self, name: str, read: Callable[[], T | None]) -> None:
        self.name = name
        self._read = read
        self._lock = threading.Lock()
        self._latest: Reading[T] | None = None
        self._requests: queue.SimpleQueue[Reading[T] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=f"read {name}", daemon=True).start()

    def start(self) -> Reading[T]:
        """Begin a read, or join the one that is outstanding."""
        with self._lock:
            if self._latest is None or self._latest.finished.is_set():
                self._latest = Reading()
                self._requests.put(self._latest)
            return self._latest

    def close(self) -> None:
        self._requests.put(None)

    def _serve(self) -> None:
        while reading := self._requests.get():
            try:
                reading.finish(self._read())
            except Exception:
                log.exception("cannot read %s", self.name)
                reading.finish(None)
