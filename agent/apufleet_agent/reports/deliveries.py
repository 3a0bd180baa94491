"""What becomes of a report that a collector keeps failing to commit.

A collector offers nothing until it has each report that the agent lists, and a failure ends the
stream. So one bad report would otherwise stop its host for good.
"""

from dataclasses import dataclass

# Times that a collector says that the report is at fault, before the next smaller form is tried.
_REJECTIONS = 3
# Connections in a row that end with it unacknowledged for any reason: about two minutes' worth.
_FAILURES = 10
_REST_SECONDS = 3600
# With the rests, that is a week: enough for someone to mend a database or free its disk.
_MOST_FAILURES = _FAILURES + 7 * 24


@dataclass(frozen=True)
class Delivery:
    failures: int = 0
    rejections: int = 0
    # On the monotonic clock. Until then it is neither listed nor sent, and the host takes work.
    rests_until: float = 0

    def after_failure(self, rejected: bool, now: float) -> "Delivery":
        failures = self.failures + 1
        rest = _REST_SECONDS if failures >= _FAILURES else 0
        return Delivery(failures, self.rejections + rejected, now + rest)

    @property
    def verdicts_only(self) -> bool:
        return self.rejections >= _REJECTIONS

    @property
    def hopeless(self) -> bool:
        return self.rejections >= 2 * _REJECTIONS or self.failures >= _MOST_FAILURES
