"""Ending jobs and bringing their rows into line with their attempts."""

import functools
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, select, update

from apufleet import verdicts
from apufleet.errors import Conflict, Denied
from apufleet.policy import job_state
from apufleet.v1.agent_pb2 import AttemptReport
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import Tally
from apufleet_collector.db.columns import OUTCOMES, UNFINISHED, VERDICTS
from apufleet_collector.db.schema import AnyRow, attempts, jobs
from apufleet_collector.hosts import connections
from apufleet_collector.jobs import listing, results

_JOB = select(jobs).where(jobs.c.id == bindparam("job"))
_CHANGE = update(jobs).where(jobs.c.id == bindparam("job")).values(revision=jobs.c.revision + 1)
_TRIED = (
    select(*attempts.c["id", "number", "outcome", "reason", "harm", "fingerprint_id", "superseded"])
    .where(attempts.c.job_id == bindparam("job"))
    .order_by(attempts.c.number)
)


class Reported(NamedTuple):
    """A report that has just been stored, with its job's state from before it."""

    job_id: int
    state: str
    offers: int
    report: AttemptReport


def change(db: Connection, job_id: int, **values: Any) -> None:
    db.execute(_CHANGE, {"job": job_id, **values})


def update_state(db: Connection, job_id: int, now: datetime, waiting_note: str = "") -> str:
    """Recompute a job's verdict, tally and state, and return the state. Lock its host first."""
    job = row(db, job_id)
    tried = db.execute(_TRIED, {"job": job_id}).all()
    first = job_state.first_counting([attempt.fingerprint_id for attempt in tried])
    for index, attempt in enumerate(tried):
        if attempt.superseded != (index < first):
            query = update(attempts).where(attempts.c.id == attempt.id)
            db.execute(query.values(superseded=index < first))
    tally = results.tally(db, job_id) if tried else Tally()
    after = job_state.decide(
        job_state.Resolution(job.state, VERDICTS.value(job.verdict), job.reason),
        [
            job_state.Attempted(each.number, each.outcome, each.reason, _harm(each))
            for each in tried
        ],
        bool(tally.failed),
        functools.cache(lambda: results.load(db, job_id, measured=False)),
    )
    change(
        db,
        job_id,
        state=after.state,
        verdict=VERDICTS.word(after.verdict),
        reason=waiting_note if waiting_note and after.state == "queued" else after.reason,
        ended_at=None if after.state in UNFINISHED else job.ended_at or now,
        progress=job.progress if after.state == "running" else None,
        **{field.name: getattr(tally, field.name) for field in tally.DESCRIPTOR.fields},
    )
    return after.state


def update_reported(db: Connection, reported: Sequence[Reported], now: datetime) -> None:
    """Do as `update_state` for each job, but with no reads if the report is the job's only one."""
    changes = []
    for job_id, state, offers, report in reported:
        attempt, cases = report.attempt, report.cases
        if state != "running" or offers != 1 or attempt.reason or attempt.HasField("harm"):
            update_state(db, job_id, now)
            continue
        tally = verdicts.tally(case.verdict for case in cases)
        after = job_state.decide(
            job_state.Resolution(state, VERDICTS.value(None), ""),
            [job_state.Attempted(1, OUTCOMES.word(attempt.outcome), "", None)],
            bool(tally.failed),
            functools.partial(list, cases),
        )
        changes.append(
            {
                "job": job_id,
                "state": after.state,
                "verdict": VERDICTS.word(after.verdict),
                "reason": after.reason,
                "ended_at": None if after.state in UNFINISHED else now,
                "progress": None,
                **{field.name: getattr(tally, field.name) for field in tally.DESCRIPTOR.fields},
            }
        )
    if changes:
        db.execute(_CHANGE, changes)


def end(db: Connection, job_id: int, state: str, reason: str, now: datetime) -> None:
    """Cancel or expire an unfinished job. Its host must be locked."""
    change(db, job_id, state=state, reason=reason)
    update_state(db, job_id, now)


def cancel(db: Connection, prefix: str, now: datetime, only_of: str = "") -> Job:
    """End the job at once. An attempt stays open, and holds the host, until it is reported."""
    job_id = listing.find(db, prefix)
    connections.lock(db, row(db, job_id).host_id)
    job = row(db, job_id)
    if only_of and job.created_by != only_of:
        raise Denied(f"job {job.public_id} is not {only_of}'s, so only an admin can cancel it")
    if job.state in UNFINISHED:
        end(db, job_id, "cancelled", f"cancelled while {job.state}", now)
    elif job.state != "cancelled":
        raise Conflict(f"job {job.public_id} has already {job.state}")
    return listing.summaries(db, [job_id], now)[0]


def expire(db: Connection, host_id: int, now: datetime) -> None:
    """End the host's jobs that are still waiting at their deadline."""
    connections.lock(db, host_id)
    late = db.scalars(
        select(jobs.c.id).where(
            jobs.c.host_id == host_id, jobs.c.state == "queued", jobs.c.deadline <= now
        )
    ).all()
    expire_jobs(db, late, "its deadline", now)


def expire_jobs(db: Connection, job_ids: Sequence[int], when: str, now: datetime) -> None:
    """End queued jobs of locked hosts, keeping the reason for which each was waiting."""
    for job_id, why in listing.reasons_of(db, job_ids, now).items():
        end(db, job_id, "expired", f"still waiting at {when}: {why}", now)


def row(db: Connection, job_id: int) -> AnyRow:
    return db.execute(_JOB, {"job": job_id}).one()


def _harm(attempt: AnyRow) -> str | None:
    if attempt.harm is None:
        return None
    said = [attempt.harm.get("case_id"), attempt.harm.get("reason", "the host came to harm")]
    return ": ".join(filter(None, said))


def give_up_turn(db: Connection, attempt: AnyRow, now: datetime) -> None:
    """Send a scheduled job to the back of the line for max_hosts, as its attempt did no case."""
    if attempt.schedule_id is not None:
        change(db, attempt.job_id, served_at=now)
