"""Keeps a report within a collector's limits (docs/reference/limits.md), whatever a worker says."""

import math

from apufleet.v1.agent_pb2 import AttemptReport
from apufleet.v1.job_pb2 import Attempt
from apufleet.v1.result_pb2 import CaseResult

# In a job, over all its attempts.
MAX_CASES = 20_000
MAX_ID = 1024
# Cases that would take a report past this are cut down to their verdicts.
DETAIL_BYTES = 8 << 20
# The same, for a case with a traceback that the report does not have yet.
NEW_TRACEBACK_BYTES = 10 << 20
# At either of these the attempt ends. The collector stores 16 MiB of a report whole.
MAX_BYTES = 15 << 20
MAX_JOURNAL_BYTES = 64 << 20
_BRIEF_TEXT = 200


def mend(case: CaseResult) -> None:
    """Leave out numbers that are not finite, since not measured is never zero."""
    if not math.isfinite(case.seconds):
        case.seconds = 0
    for index, number in reversed(list(enumerate(case.measurements))):
        if not math.isfinite(number.value):
            case.details[f"not_finite.{number.name}"] = str(number.value)
            del case.measurements[index]
            if index == 0:
                # The next number must not pass for the benchmark's main one.
                case.definition = ""
        elif not all(map(math.isfinite, number.samples)):
            number.samples[:] = list(filter(math.isfinite, number.samples))


def brief(case: CaseResult, why: str) -> CaseResult:
    """Cut a result down to what a job needs to be judged and resumed."""
    return CaseResult(
        check=case.check,
        id=case.id,
        device=case.device,
        variant=case.variant,
        verdict=case.verdict,
        message=case.message[:_BRIEF_TEXT],
        seconds=case.seconds,
        ended_check=case.ended_check,
        attempt=case.attempt,
        withheld=case.withheld,
        role=case.role,
        brief=case.brief,
        off_device=case.off_device,
        details={"left_out": why},
    )


def brief_report(report: AttemptReport) -> AttemptReport:
    """Cut a report down to its verdicts, for a collector that fails on the whole of it."""
    told = report.attempt
    attempt = Attempt(
        number=told.number,
        outcome=told.outcome,
        reason=told.reason,
        seconds=told.seconds,
        host_state=told.host_state,
        fingerprint=told.fingerprint if told.HasField("fingerprint") else None,
        harm=told.harm if told.HasField("harm") else None,
    )
    why = "all but the verdict: the collector failed on the whole report, which the host has kept"
    cases = [brief(case, why) for case in report.cases]
    return AttemptReport(
        key=report.key, attempt=attempt, cases=cases, empty_steps=report.empty_steps
    )
