"""The API's enums as the short words that the tables hold."""

from collections.abc import Iterable
from typing import Any

from apufleet.errors import InvalidInput
from apufleet.v1.access_pb2 import Role
from apufleet.v1.finding_pb2 import FindingKind, FindingState, Suspect
from apufleet.v1.history_pb2 import SeriesStatus
from apufleet.v1.host_pb2 import HostState, RuntimeKind
from apufleet.v1.job_pb2 import AttemptOutcome, JobState
from apufleet.v1.result_pb2 import Better, Conditions, Verdict


class Words:
    """JOB_STATE_QUEUED is "queued". An unspecified or unknown value is NULL."""

    def __init__(self, enum: Any, prefix: str) -> None:
        self._words = {
            value: str(name).removeprefix(prefix).lower() for name, value in enum.items() if value
        }
        self._values = {word: value for value, word in self._words.items()}

    def word(self, value: int) -> str | None:
        return self._words.get(value)

    def value(self, word: str | None) -> Any:
        return self._values.get(word or "", 0)

    def chosen(self, kind: str, values: Iterable[int]) -> list[str]:
        """The words for a request's filter."""
        for value in set(values) - self._words.keys():
            raise InvalidInput(f"{value} is not a {kind}")
        return [self._words[value] for value in set(values)]


STATES = Words(JobState, "JOB_STATE_")
VERDICTS = Words(Verdict, "VERDICT_")
OUTCOMES = Words(AttemptOutcome, "ATTEMPT_OUTCOME_")
BETTER = Words(Better, "BETTER_")
RUNTIME_KINDS = Words(RuntimeKind, "RUNTIME_KIND_")
HOST_STATES = Words(HostState, "HOST_STATE_")
CONDITIONS = Words(Conditions, "CONDITIONS_")
FINDING_KINDS = Words(FindingKind, "FINDING_KIND_")
FINDING_STATES = Words(FindingState, "FINDING_STATE_")
SUSPECTS = Words(Suspect, "SUSPECT_")
ROLES = Words(Role, "ROLE_")
SERIES_STATUSES = Words(SeriesStatus, "SERIES_STATUS_")

UNFINISHED = ("queued", "running")
