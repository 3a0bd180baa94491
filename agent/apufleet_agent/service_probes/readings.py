"""What a poll says of a server, alone and beside the polls before it."""

import math
from dataclasses import dataclass, replace

from apufleet_agent.service_probes.fetching import LATE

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
    # Values that a request renews, where a count could miss it.
    stamps: frozenset[str] | None = None


class History:
    """Finds the work that shows only from one poll of a server to the next."""

    def __init__(self) -> None:
        self._answered_at = self._stamped_at = -math.inf
        self._stamps: frozenset[str] | None = None

    def add(self, reading: Reading, now: float, late: bool = False) -> Reading:
        """Return the reading, with such work counted as one request.

        A `late` one has ended a silence. Only work or a timely, good answer excuses the next
        silence, or a server that is always slow would always be at work.
        """
        stamped = False
        if reading.stamps is not None:
            if self._stamps is not None and reading.stamps - self._stamps:
                self._answered_at = self._stamped_at = now
            self._stamps = reading.stamps
            stamped = now - self._stamped_at <= STAMP_SECONDS
        if reading.absent:
            self._answered_at = -math.inf
        elif reading.requests or not (late or reading.problem):
            self._answered_at = now
        if reading.silent and now - self._answered_at <= LONGEST_SILENCE:
            problem = "is too busy to answer" if reading.problem == LATE else reading.problem
            return replace(reading, requests=1, problem=problem)
        if stamped and not reading.requests:
            return replace(reading, requests=1, problem="")
        return reading
