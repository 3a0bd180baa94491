"""From the verdicts of cases to the verdict of a job, and on to an exit status."""

from collections import Counter
from collections.abc import Iterable, Sequence

from apufleet import case_fields
from apufleet.case_ids import HOT, STRESS
from apufleet.errors import Exit
from apufleet.v1 import job_pb2
from apufleet.v1.result_pb2 import (
    VERDICT_ERROR,
    VERDICT_FAIL,
    VERDICT_PASS,
    VERDICT_SKIP,
    VERDICT_WARN,
    CaseResult,
    Tally,
    Verdict,
)

FINAL_STATES = frozenset(
    (job_pb2.JOB_STATE_FINISHED, job_pb2.JOB_STATE_CANCELLED, job_pb2.JOB_STATE_EXPIRED)
)
WORST_FIRST = (VERDICT_FAIL, VERDICT_ERROR, VERDICT_WARN, VERDICT_PASS, VERDICT_SKIP)
QUARANTINED = case_fields.QUARANTINED
# The detail that names the known upstream fault which a case has met.
KNOWN_FAULT = "known_fault"
# A job's reason is shown in tables; the whole message stays with the case.
_REASON_LENGTH = 300


def verdict_name(verdict: Verdict.ValueType) -> str:
    """A word such as "pass", or nothing where there is no verdict yet."""
    return Verdict.Name(verdict).removeprefix("VERDICT_").lower() if verdict in WORST_FIRST else ""


def worst(verdicts: Iterable[Verdict.ValueType]) -> Verdict.ValueType:
    """The verdict of a check: the worst of its cases', and an error if it has none."""
    present = set(verdicts)
    return next((verdict for verdict in WORST_FIRST if verdict in present), VERDICT_ERROR)


def judge(cases: Sequence[CaseResult]) -> tuple[Verdict.ValueType, str]:
    """The verdict of a job that ran to its end, and the main reason for it."""
    if not cases:
        return VERDICT_ERROR, "nothing was tested: no case matched"
    verdict = worst(case.verdict for case in cases)
    if verdict not in (VERDICT_FAIL, VERDICT_ERROR) and (case := _cut_short(cases)):
        what = "burn-in" if case.check == STRESS else case.check
        return VERDICT_ERROR, f"the {what} is not complete: {case.id}: {case.message}"
    if verdict == VERDICT_PASS:
        return verdict, ""
    alike = [case for case in cases if case.verdict == verdict] or cases
    # Among warnings a known fault leads, since it means wrong answers. Among failures it is last.
    leads = verdict == VERDICT_WARN
    first, *others = sorted(alike, key=lambda case: (KNOWN_FAULT in case.details) != leads)
    headline = first.message.partition("\n")[0][:_REASON_LENGTH]
    reason = f"{first.id}: {headline}" + (f" (and {len(others)} more)" if others else "")
    if all(map(_was_left_out, cases)):
        return VERDICT_ERROR, f"nothing was tested: {reason}"
    return verdict, reason


def _cut_short(cases: Sequence[CaseResult]) -> CaseResult | None:
    """Find a result which shows that a burn-in or a soak did less than was asked."""
    lasting = [case for case in cases if case.check in (STRESS, "soak")]
    passed = {(case.id, case.device) for case in cases if lasting and case.verdict == VERDICT_PASS}
    # A soak that is withheld from its start is skipped like any other check.
    began = {case.device for case in lasting if case.check == "soak" and not _was_left_out(case)}
    for case in (each for each in lasting if each.check == STRESS or each.device in began):
        ran_cold = case.id.startswith(HOT) and (case.id.removeprefix(HOT), case.device) in passed
        is_cut = case_fields.of(case).withheld or "not_run" in case.details
        if is_cut or (ran_cold and case_fields.lacks_memory(case)):
            return case
    return None


def _was_left_out(case: CaseResult) -> bool:
    return case.verdict == VERDICT_SKIP or bool(case_fields.of(case).withheld)


def tally(verdicts: Iterable[Verdict.ValueType]) -> Tally:
    count = Counter(verdicts)
    return Tally(
        passed=count[VERDICT_PASS],
        warned=count[VERDICT_WARN],
        failed=count[VERDICT_FAIL],
        skipped=count[VERDICT_SKIP],
        errored=count[VERDICT_ERROR],
    )


def exit_status(verdicts: Iterable[Verdict.ValueType]) -> Exit:
    """The status for a command that waited for jobs with these verdicts."""
    present = set(verdicts)
    if VERDICT_FAIL in present:
        return Exit.FAILED
    return Exit.OK if present and present <= {VERDICT_PASS, VERDICT_WARN} else Exit.UNTESTED
