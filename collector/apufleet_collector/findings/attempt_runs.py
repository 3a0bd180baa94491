"""What a closed attempt shows of each check, from its report or from its stored rows."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select

from apufleet import known_issues
from apufleet.policy import check_runs
from apufleet.policy.check_runs import CheckRun
from apufleet.policy.job_state import USES_A_RETRY
from apufleet.v1.agent_pb2 import AttemptKey, AttemptReport
from apufleet.v1.host_pb2 import Fingerprint
from apufleet.v1.job_pb2 import Attempt, Harm, JobSpec, WorkerEnvironment
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_WARN, CaseResult
from apufleet_collector.db import columns
from apufleet_collector.db.columns import OUTCOMES
from apufleet_collector.db.schema import AnyRow, attempts, fingerprints, hosts, jobs
from apufleet_collector.findings.context import RunRef
from apufleet_collector.hosts import inventory
from apufleet_collector.jobs import quarantines, results
from apufleet_collector.jobs.known_issues import for_offer

_ATTEMPTS = (
    select(*attempts.c["id", "host_id", "job_id", "number", "outcome", "reason", "harm"])
    .add_columns(*attempts.c["started_at", "ended_at", "seconds", "fingerprint_id", "environments"])
    .add_columns(*jobs.c["public_id", "spec", "state", "offers", "schedule_id"])
    .add_columns(jobs.c.rerun_schedule_id, hosts.c.catalogue_id)
    .select_from(attempts.join(jobs).join(hosts, hosts.c.id == attempts.c.host_id))
    .where(attempts.c.id.in_(bindparam("attempts", expanding=True)))
    .order_by(attempts.c.id)
)
_BEFORE = (
    select(attempts.c.id, attempts.c.fingerprint_id)
    .where(attempts.c.job_id == bindparam("job"), attempts.c.number < bindparam("number"))
    .where(attempts.c.fingerprint_id.is_not(None))
    .order_by(attempts.c.number.desc())
)
_STACK = select(fingerprints).where(fingerprints.c.id == bindparam("stack"))


class AttemptRuns(NamedTuple):
    host_id: int
    attempt_id: int
    runtime: str
    # Whether a schedule, rather than a person's experiment, is behind it.
    scheduled: bool
    ref: RunRef
    runs: Sequence[CheckRun]


def of_reports(db: Connection, reports: Mapping[int, AttemptReport]) -> list[AttemptRuns]:
    """Split reports, by attempt id, that have just been stored."""
    rows = db.execute(_ATTEMPTS, {"attempts": list(reports)}).all()
    return [_split(db, row, reports[row.id]) for row in rows]


def stored(db: Connection, attempt_ids: Sequence[int]) -> list[AttemptRuns]:
    """Split stored attempts, oldest first. Their rows do not say which cases are brief."""
    rows = db.execute(_ATTEMPTS, {"attempts": attempt_ids}).all()
    return [_split(db, row, _report(db, row)) for row in rows if row.outcome]


def _report(db: Connection, row: AnyRow) -> AttemptReport:
    attempt = Attempt(outcome=OUTCOMES.value(row.outcome), reason=row.reason)
    attempt.environments.extend(
        columns.load(each, WorkerEnvironment()) for each in row.environments or ()
    )
    if row.harm is not None:
        attempt.harm.CopyFrom(columns.load(row.harm, Harm()))
    if stack := db.execute(_STACK, {"stack": row.fingerprint_id}).first():
        attempt.fingerprint.CopyFrom(Fingerprint(digest=stack.digest, components=stack.components))
    key = AttemptKey(job_id=row.public_id, number=row.number)
    return AttemptReport(key=key, attempt=attempt, cases=results.of_attempts(db, [row.id]))


def _split(db: Connection, row: AnyRow, report: AttemptReport) -> AttemptRuns:
    spec = columns.load(row.spec, JobSpec())
    # A report may have waited for days on a host that was cut off.
    ran = timedelta(seconds=row.seconds or 0)
    time = min(row.ended_at, row.started_at + ran) if ran else row.ended_at
    last = row.state == "finished" and row.number == row.offers and row.harm is None
    runs = check_runs.split(
        spec,
        inventory.catalogue(db, row.catalogue_id),
        report,
        results.of_attempts(db, _same_stack_before(db, row)) if row.number > 1 else [],
        time.timestamp(),
        _gave_up(row) if last and row.outcome in USES_A_RETRY else "",
    )
    # The agent has applied the known issues that there were when it began.
    stack = report.attempt.fingerprint
    if wrong := [run for run in runs if any(map(_is_wrong, run.cases))]:
        issues = for_offer(db)
        for run in wrong:
            run.cases = [known_issues.reapply(case, issues, stack) for case in run.cases]
            if run.harmed:
                run.quarantine = quarantines.id_of(db, run.harmed[1], stack.digest)
    scheduled = bool(row.schedule_id or row.rerun_schedule_id)
    ref = RunRef(row.public_id, row.fingerprint_id, row.ended_at)
    return AttemptRuns(row.host_id, row.id, spec.runtime, scheduled, ref, runs)


def _is_wrong(case: CaseResult) -> bool:
    verdict = case.verdict
    return verdict == VERDICT_FAIL or (verdict == VERDICT_WARN and known_issues.is_known(case))


def _gave_up(row: AnyRow) -> str:
    return f"job {row.public_id[:8]} was given up: {row.reason or 'its attempts were lost'}"


def _same_stack_before(db: Connection, row: AnyRow) -> list[int]:
    """List the job's earlier attempts, back to where it last started again on another stack."""
    found, stack = [], row.fingerprint_id
    for attempt_id, other in db.execute(_BEFORE, {"job": row.job_id, "number": row.number}):
        if other != (stack := stack or other):
            break
        found.append(attempt_id)
    return found
