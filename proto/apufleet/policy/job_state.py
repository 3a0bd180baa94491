"""Where a job stands, given its attempts and their results. Pure functions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from apufleet import verdicts
from apufleet.v1.result_pb2 import (
    VERDICT_ERROR,
    VERDICT_FAIL,
    VERDICT_UNSPECIFIED,
    CaseResult,
    Verdict,
)

# Enough to ride out a few restarts, and few enough that a worker which the OOM killer always
# picks does not go on for ever.
MAX_RETRIES = 5
RAN_TO_ITS_END = ("completed", "timed_out", "crashed")
# An attempt that is cancelled while its job is not has been ended from outside, like a lost one.
USES_A_RETRY = ("lost", "cancelled")


class Attempted(NamedTuple):
    number: int
    outcome: str | None
    reason: str
    # What harm came of it, if any.
    harm: str | None


class Resolution(NamedTuple):
    state: str
    verdict: Verdict.ValueType
    reason: str


def first_counting(stacks: Sequence[object]) -> int:
    """The index of the attempt at which the job last started again on another stack.

    None stands for an attempt that ended before it read its fingerprint, and changes nothing.
    """
    first, current = 0, None
    for index, stack in enumerate(stacks):
        if stack is not None and stack != current:
            first, current = index, stack
    return first


def decide(
    before: Resolution,
    attempts: Sequence[Attempted],
    failed: bool,
    cases: Callable[[], Sequence[CaseResult]],
) -> Resolution:
    """Decide a job's state, verdict and reason after a change to its attempts.

    `cases` returns the job's current results. It is called only if the job ends, since a job may
    yield hundreds of times first. `failed` says whether any of those results is a failure.
    """
    harm = next((each.harm for each in attempts if each.harm is not None), None)
    so_far = VERDICT_FAIL if failed else VERDICT_UNSPECIFIED
    last = attempts[-1] if attempts else None

    def cut_short(state: str, why: str) -> Resolution:
        if failed:
            return Resolution(state, *verdicts.judge(cases()))
        if harm is not None:
            return Resolution(state, VERDICT_FAIL, harm)
        return Resolution(state, VERDICT_ERROR, why)

    if before.state in ("cancelled", "expired"):
        return cut_short(before.state, before.reason)
    if last is None:
        return Resolution("queued", so_far, "")
    if last.outcome is None:
        return Resolution("running", so_far, "")
    if harm is not None:
        return cut_short("finished", harm)
    if last.outcome in RAN_TO_ITS_END:
        # Such as a runtime that has gone: what earlier attempts left untested stays untested.
        if last.reason and not any(case.attempt == last.number for case in cases()):
            return cut_short("finished", last.reason)
        return Resolution("finished", *verdicts.judge(cases()))
    detail = f": {last.reason}" if last.reason else ""
    losses = sum(attempt.outcome in USES_A_RETRY for attempt in attempts)
    if losses > MAX_RETRIES:
        return cut_short("finished", f"gave up after {losses} lost attempts{detail}")
    if before.state == "finished":
        return cut_short("finished", before.reason)
    ending = "yielded" if last.outcome == "yielded" else "was lost"
    return Resolution("queued", so_far, f"attempt {last.number} {ending}{detail}")
