"""The API's enums as the short words that the tables hold."""

from typing import Any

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


STATES = Words(JobState, "JOB_STATE_")
VERDICTS = Words(Verdict, "VERDICT_")
OUTCOMES = Words(AttemptOutcome, "ATTEMPT_OUTCOME_")
BETTER = Words(Better, "BETTER_")
RUNTIME_KINDS = Words(RuntimeKind, "RUNTIME_KIND_")
HOST_STATES = Words(HostState, "HOST_STATE_")
CONDITIONS = Words(Conditions, "CONDITIONS_")

UNFINISHED = ("queued", "running")
