"""Attempts' results, stored and analysed in the transaction that acknowledges them."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, bindparam, select

from apufleet.errors import quoted
from apufleet.policy.check_runs import CheckRun
from apufleet.v1.agent_pb2 import AttemptKey, AttemptReport
from apufleet.v1.job_pb2 import Attempt, JobSpec
from apufleet.v1.result_pb2 import VERDICT_FAIL
from apufleet_collector.db import bulk, columns, interning, quotas
from apufleet_collector.db.columns import HOST_STATES, OUTCOMES
from apufleet_collector.db.schema import AnyRow, attempts, jobs
from apufleet_collector.findings import attempt_runs, check_status, speed, updates, workarounds
from apufleet_collector.findings.context import ReportContext, RunRef
from apufleet_collector.hosts import connections
from apufleet_collector.jobs import quarantines, results, transitions

_OF_JOBS = (
    select(*attempts.c["id", "job_id", "host_id", "number", "reported", "host_state"])
    .add_columns(*jobs.c["public_id", "state", "offers", "schedule_id"])
    .add_columns(jobs.c.spec)
    .join_from(attempts, jobs)
    .where(jobs.c.public_id.in_(bindparam("jobs", expanding=True)))
    .where(attempts.c.number.in_(bindparam("numbers", expanding=True)))
)


def store_report(
    db: Connection, host_id: int, report: AttemptReport, now: datetime, *, analyse: bool = True
) -> str:
    """Store a report once, from a stream of any epoch. Returns why it is refused, or ""."""
    return store_reports(db, [(host_id, report)], now, analyse=analyse)[0]


def store_reports(
    db: Connection,
    reports: Sequence[tuple[int, AttemptReport]],
    now: datetime,
    *,
    analyse: bool = True,
) -> list[str]:
    """Do as `store_report` for distinct hosts, in about as many statements as for one."""
    connections.lock_many(db, [host_id for host_id, _ in reports])
    asked = {
        "jobs": [report.key.job_id for _, report in reports],
        "numbers": list({report.key.number for _, report in reports}),
    }
    found = {(r.host_id, r.public_id, r.number): r for r in db.execute(_OF_JOBS, asked).all()}
    refusals, fresh = [], []
    for host_id, report in reports:
        attempt = found.get((host_id, report.key.job_id, report.key.number))
        unknown = f"this host has no attempt {report.key.number} at job {quoted(report.key.job_id)}"
        refusals.append("" if attempt else unknown)
        if attempt and not attempt.reported:
            fresh.append((attempt, report))
    stacks = interning.fingerprint_ids(db, (report.attempt.fingerprint for _, report in fresh))
    closed = [_closing_columns(attempt, report.attempt, stacks, now) for attempt, report in fresh]
    bulk.update(db, attempts, ("id",), closed)
    with_cases, reported = [], []
    for (attempt, report), closing in zip(fresh, closed, strict=True):
        quarantines.record(db, attempt.host_id, attempt.public_id, report.attempt, now)
        if not report.cases:
            transitions.give_up_turn(db, attempt, now)
            transitions.update_state(db, attempt.job_id, now)
            continue
        run = ReportContext(
            host_id=attempt.host_id,
            attempt_id=attempt.id,
            job_id=attempt.job_id,
            spec=columns.load(attempt.spec, JobSpec()),
            host_state=closing["host_state"],
            ref=RunRef(attempt.public_id, closing["fingerprint_id"], now),
        )
        cases = list(report.cases)
        if attempt.offers > 1:
            cases = results.not_yet_stored(db, attempt.job_id, closing["fingerprint_id"], cases)
        with_cases.append((run, cases))
        reported.append(transitions.Reported(run.job_id, attempt.state, attempt.offers, report))
    timed = speed.assign(db, with_cases) if analyse and with_cases else [{} for _ in with_cases]
    results.store(
        db,
        [
            (run.attempt_id, cases, {position: each.row.id for position, each in own.items()})
            for (run, cases), own in zip(with_cases, timed, strict=True)
        ],
    )
    transitions.update_reported(db, reported, now)
    if analyse and fresh:
        judged = {run.host_id: (run, own) for (run, _), own in zip(with_cases, timed, strict=True)}
        _analyse(db, fresh, judged, now)
    return refusals


def was_harmless(db: Connection, host_id: int, key: AttemptKey) -> bool:
    """Whether an attempt's stored report tells of no harm."""
    query = select(attempts.c.harm).join_from(attempts, jobs).where(attempts.c.reported)
    query = query.where(jobs.c.public_id == key.job_id, attempts.c.number == key.number)
    found = db.execute(query.where(attempts.c.host_id == host_id)).first()
    return found is not None and not found.harm


def _has_failure(run: CheckRun) -> bool:
    return any(case.verdict == VERDICT_FAIL for case in run.cases)


def _closing_columns(
    attempt: AnyRow, sent: Attempt, stacks: Mapping[str, int], now: datetime
) -> dict[str, Any]:
    return {
        "id": attempt.id,
        "outcome": OUTCOMES.word(sent.outcome),
        "reason": sent.reason,
        "accepted": True,
        "reported": True,
        "ended_at": now,
        "seconds": sent.seconds,
        "fingerprint_id": stacks.get(sent.fingerprint.digest),
        "environments": [columns.dump(each) for each in sent.environments] or None,
        "software": dict(sent.software) or None,
        "kernel_events": [columns.dump(each) for each in sent.kernel_events] or None,
        "host_state": HOST_STATES.word(sent.host_state) or attempt.host_state,
        "harm": columns.dump(sent.harm) if sent.HasField("harm") else None,
        "telemetry": sent.telemetry.SerializeToString() or None,
    }


def _analyse(
    db: Connection,
    reports: Sequence[tuple[AnyRow, AttemptReport]],
    timed: Mapping[int, tuple[ReportContext, Mapping[int, speed.Timing]]],
    now: datetime,
) -> None:
    """Update standings and findings from stored reports of distinct, locked hosts."""
    host_ids = [attempt.host_id for attempt, _ in reports]
    by_host = dict(zip(host_ids, updates.of_hosts(db, host_ids, now), strict=True))
    if timed:
        speed.judge(db, ((run, own, by_host[host_id]) for host_id, (run, own) in timed.items()))
    shown = attempt_runs.of_reports(db, {attempt.id: report for attempt, report in reports})
    check_status.record(db, shown, by_host)
    for each in shown:
        by_host[each.host_id].close(each.runtime)
    for _, report in reports:
        workarounds.record(db, report)
    failing = (each for each in shown if any(map(_has_failure, each.runs)))
    if failed_on := [each.host_id for each in failing]:
        workarounds.look_again(db, failed_on)
    quotas.check_analysis(db, host_ids)
