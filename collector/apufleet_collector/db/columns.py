"""Enums and protobuf messages as the values of columns."""

from collections.abc import Iterable
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from apufleet.errors import InvalidInput
from apufleet.v1.access_pb2 import Role
from apufleet.v1.finding_pb2 import FindingKind, FindingState, Suspect
from apufleet.v1.history_pb2 import SeriesStatus
from apufleet.v1.host_pb2 import HostState, RuntimeKind
from apufleet.v1.job_pb2 import AttemptOutcome, JobState
from apufleet.v1.result_pb2 import Better, Conditions, Verdict

M = TypeVar("M", bound=Message)


class EnumColumn:
    """An enum stored as text: JOB_STATE_QUEUED is "queued", and unspecified or unknown is NULL."""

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
        """Return the stored forms of the values in a request's filter, refusing an unknown one."""
        if unknown := set(values) - self._words.keys():
            raise InvalidInput(f"{min(unknown)} is not a {kind}")
        return [self._words[value] for value in set(values)]


STATES = EnumColumn(JobState, "JOB_STATE_")
VERDICTS = EnumColumn(Verdict, "VERDICT_")
OUTCOMES = EnumColumn(AttemptOutcome, "ATTEMPT_OUTCOME_")
BETTER = EnumColumn(Better, "BETTER_")
RUNTIME_KINDS = EnumColumn(RuntimeKind, "RUNTIME_KIND_")
HOST_STATES = EnumColumn(HostState, "HOST_STATE_")
CONDITIONS = EnumColumn(Conditions, "CONDITIONS_")
FINDING_KINDS = EnumColumn(FindingKind, "FINDING_KIND_")
FINDING_STATES = EnumColumn(FindingState, "FINDING_STATE_")
SUSPECTS = EnumColumn(Suspect, "SUSPECT_")
ROLES = EnumColumn(Role, "ROLE_")
SERIES_STATUSES = EnumColumn(SeriesStatus, "SERIES_STATUS_")

UNFINISHED = ("queued", "running")


def dump(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def load(document: dict[str, Any], into: M) -> M:
    # During an upgrade, a newer collector may be writing to the same database.
    return json_format.ParseDict(document, into, ignore_unknown_fields=True)
