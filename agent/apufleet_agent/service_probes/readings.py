"""What a poll says of a server, alone and beside the polls before it."""

import math
from dataclasses import dataclass, replace

# llama-server answers only between the batches of a prompt. At 5 tokens a second, one of
# 2048 tokens takes 410 s.
LONGEST_SILENCE = 600
# A new stamp counts for longer than the 4 s between two looks of the idle monitor.
STAMP_SECONDS = 6


@dataclass(frozen=True)
class Reading:
    name: str
    # The server's GPU client, named as the kernel names it.
    process: str
    # Requests running and waiting. None if that is not known.
    requests: float | None
    # Why the server gave no count. It follows the name in a sentence: "does not answer in time".
    problem: str = ""
    # Whether the server kept the poll waiting, and whether nothing listens.
    silent: bool = False
    absent: bool = False
    # From a server that has no count: values that a request renews.
    stamps: frozenset[str] | None = None


class History:
    """Finds the work that shows only from one poll of a server to the next."""

    def __init__(self) -> None:
        self._answered_at = self._stamped_at = -math.inf
        self._stamps: frozenset[str] | None = None

    def add(self, reading: Reading, now: float) -> Reading:
        """Return the reading, with such work counted as one request."""
        if not reading.silent:
            self._answered_at = -math.inf if reading.absent else now
        elif now - self._answered_at <= LONGEST_SILENCE:
            return replace(reading, requests=1, problem="is too busy to answer")
        if reading.stamps is not None:
            if self._stamps is not None and reading.stamps - self._stamps:
                self._stamped_at = now
            self._stamps = reading.stamps
            if now - self._stamped_at <= STAMP_SECONDS:
                return replace(reading, requests=1)
        return reading
