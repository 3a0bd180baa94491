"""Reads that may never return, as those from a sick GPU may not.

A source has at most one read outstanding. So a blocked one holds one thread, keeps nobody waiting
after its deadline, and comes back by itself when its read returns.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

log = logging.getLogger(__name__)

# A healthy read takes about a millisecond, and one from a dead SMU at least two seconds. A sample
# can take two rounds, and must still fit in one second.
DEADLINE = 0.4
# Sources are read in turn by one thread, which is cheapest, unless that takes longer than this.
_PATIENCE = 0.05
# A dead SMU makes the kernel spin through each read, so repeated slow failures earn a rest.
_FIRST_REST, _LONGEST_REST = 5, 60


class Source(Generic[T]):
    def __init__(self, read: Callable[[], T | None]) -> None:
        self.last_good: T | None = None
        self._read = read
        self._value: T | None = None
        self._outstanding = threading.Lock()
        self._slow_failures = 0
        self._rest_until = 0.0

    @property
    def value(self) -> T | None:
        """What the last `read_together` got: None if the read failed or is overdue."""
        return None if self._outstanding.locked() else self._value

    def claim(self) -> bool:
        return time.monotonic() >= self._rest_until and self._outstanding.acquire(blocking=False)

    def run(self) -> None:
        """Make the read that was claimed."""
        started = time.monotonic()
        try:
            value = self._read()
        except Exception:
            log.exception("cannot read a source of telemetry")
            value = None
        ended = time.monotonic()
        slow_failure = value is None and ended - started > DEADLINE
        self._slow_failures = self._slow_failures + 1 if slow_failure else 0
        if self._slow_failures > 1:
            rest = _FIRST_REST * 2 ** min(self._slow_failures - 2, 8)
            self._rest_until = ended + min(rest, _LONGEST_REST)
        self._value = value
        if value is not None:
            self.last_good = value
        self._outstanding.release()

    def wait(self, until: float) -> bool:
        if finished := self._outstanding.acquire(timeout=max(until - time.monotonic(), 0)):
            self._outstanding.release()
        return finished


def read_together(sources: Iterable[Source[Any]]) -> None:
    """Read the sources, and return within DEADLINE whatever they do."""
    claimed = [source for source in sources if source.claim()]
    if not claimed:
        return
    waiting, started = deque(claimed), time.monotonic()
    _start_reader(waiting)
    if not claimed[-1].wait(started + _PATIENCE):
        for _ in range(len(waiting)):
            _start_reader(waiting)
    for source in claimed:
        source.wait(started + DEADLINE)


def _start_reader(waiting: deque[Source[Any]]) -> None:
    def read() -> None:
        while True:
            try:
                source = waiting.popleft()
            except IndexError:
                return
            source.run()

    # A daemon, so that a read blocked for ever does not keep the process from exiting.
    threading.Thread(target=read, name="telemetry", daemon=True).start()
