"""Harm to the GPU or the host during an attempt, and the result that it leaves."""

from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptReport
from apufleet.v1.job_pb2 import Attempt, Harm
from apufleet.v1.result_pb2 import VERDICT_FAIL, CaseResult
from apufleet_agent.telemetry.kernel_log import KernelEvents

POWER_LOSS = "the host went down without shutting down"
_HARMFUL = {
    "reset": "the GPU was reset",
    "ring_timeout": "a ring of the GPU timed out",
    "mes": "the GPU's scheduler, MES, failed",
    "queue_preemption": "a compute queue could not be stopped",
}


def logged(before: KernelEvents | None, now: KernelEvents | None) -> str:
    """Name the harm that began between two reads of the kernel log, leaving out older storms."""
    if before is None or now is None or now is before:
        return ""
    known = {incident.sequence for incident in before.recent}
    new = (each.kind for each in now.recent if not (each.sequence in known or each.is_passing))
    return next((_HARMFUL[kind] for kind in new if kind in _HARMFUL), "")


def ending(what: str, case: CaseResult, has_result: bool) -> AttemptReport:
    """End an attempt for harm. `case` was running, or else ran last and `has_result`."""
    when = f"just after {case.id}" if has_result else f"during {case.id}"
    failed = CaseResult()
    failed.CopyFrom(case)
    if has_result:
        failed = CaseResult(check=case.check, id=f"{case.check}/aftermath", device=case.device)
        failed.variant = case.variant
    found = f"; the case itself said: {failed.message}" if failed.verdict == VERDICT_FAIL else ""
    failed.verdict, failed.ended_check = VERDICT_FAIL, True
    failed.message = f"{what} {when}, so the job ends here{found}"
    del failed.measurements[:]
    attempt = Attempt(
        outcome=job_pb2.ATTEMPT_OUTCOME_CRASHED,
        reason=f"{what} {when}",
        harm=Harm(case_id=case.id, reason=f"{what} {when}"),
    )
    return AttemptReport(attempt=attempt, cases=[failed])
