"""The fields of a result that stored rows and older agents give only through their text."""

import re
from typing import NamedTuple

from apufleet import case_ids
from apufleet.v1 import result_pb2
from apufleet.v1.result_pb2 import VERDICT_SKIP, VERDICT_WARN, CaseResult, CaseRole, Withheld

# How the message of a withheld case starts. Agents must go on writing these, since the database
# has no column for the field.
QUARANTINED = "not run: it is quarantined on this stack"
HAZARDOUS = "not run unattended while"
# The detail that lists the doctor's cases whose rules could not be applied.
NOT_EXAMINED = "not_examined"

_OFF_DEVICE = ("probe/versions", "probe/settings", "probe/host", "numerics/fp32-gemm")
_NO_MEMORY = r"needs [\d,]+ MiB of \w+ memory|out of memory: "
_LEFT_OUT = re.compile(
    rf"{_NO_MEMORY}|{HAZARDOUS}|by a smaller batch, one step would take|one call would take"
)
_DECLINED = re.compile(r"torch declines|this \S+ cannot load the model")
_IN_PART = re.compile(r"in part, without (\d+)[^:]*: (.*)")
_CUT_DOWN = re.compile(
    rf"scaled down from |all that fit in a budget|in part, without [^:]*: (?:{_NO_MEMORY})"
)


class Fields(NamedTuple):
    withheld: Withheld.ValueType
    role: CaseRole.ValueType


def of(case: CaseResult) -> Fields:
    """Return a result's `withheld` and `role`, taking one that is unset from its message or id."""
    withheld, role = result_pb2.WITHHELD_UNSPECIFIED, result_pb2.CASE_ROLE_UNSPECIFIED
    if case.verdict == VERDICT_WARN and case.message.startswith(QUARANTINED):
        withheld = result_pb2.WITHHELD_QUARANTINED
    elif case.verdict == VERDICT_SKIP and case.message.startswith(HAZARDOUS):
        withheld = result_pb2.WITHHELD_HAZARDOUS
    case_id = case.id
    if case_id in ("probe/device", "probe/kernel") or case_id.endswith(
        ("/import-torch", "/open-device")
    ):
        role = result_pb2.CASE_ROLE_FIRST_USE
    elif case_id == "attention/support":
        role = result_pb2.CASE_ROLE_BACKEND_LIST
    return Fields(case.withheld or withheld, case.role or role)


def is_left_out(case: CaseResult) -> bool:
    """Whether a skipped case could run another time, with more memory or time or no users."""
    return bool(case.withheld or _LEFT_OUT.match(case.message))


def lacks_memory(case: CaseResult) -> bool:
    return case.verdict == VERDICT_SKIP and bool(re.match(_NO_MEMORY, case.message))


def is_declined(case: CaseResult) -> bool:
    """Whether a case is skipped since the stack has no such op, or refuses its model."""
    return bool(_DECLINED.match(case.message))


def skipped_part(case: CaseResult) -> tuple[int, CaseResult]:
    """Return how many of its problems a case that ran has skipped, and the first as a result."""
    found = _IN_PART.search(case.message)
    return (int(found[1]), CaseResult(message=found[2])) if found else (0, CaseResult())


def is_on_device(case: CaseResult) -> bool:
    """Whether a result comes of a case that opens the device. A stage is no case."""
    case_id = case.id
    off = case.off_device or case_id in _OFF_DEVICE or case_id.startswith(case_ids.DOCTOR)
    return not (off or case_ids.is_stage(case_id))


def is_cut_down(case: CaseResult) -> bool:
    """Whether a case did only part of its work, for lack of memory."""
    return bool(_CUT_DOWN.search(case.message))
