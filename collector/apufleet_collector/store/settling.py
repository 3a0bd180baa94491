"""Ending jobs and bringing their rows into line with their attempts."""

from datetime import datetime
from typing import Any

from sqlalchemy import Connection, select, update

from apufleet import verdicts
from apufleet.errors import Conflict
from apufleet.v1.job_pb2 import Job
from apufleet_collector import standing
from apufleet_collector.store import jobs as job_reading
from apufleet_collector.store import presence, results
from apufleet_collector.store.schema import AnyRow, attempts, jobs
from apufleet_collector.store.words import UNFINISHED, VERDICTS


def change(db: Connection, job_id: int, **values: Any) -> None:
    db.execute(
        update(jobs).where(jobs.c.id == job_id).values(revision=jobs.c.revision + 1, **values)
    )


def settle(db: Connection, job_id: int, now: datetime, waiting_note: str = "") -> None:
    """Work out the job's state, verdict and tally afresh. Its host must be locked."""
    job = _row(db, job_id)
    tried = db.execute(
        select(attempts).where(attempts.c.job_id == job_id).order_by(attempts.c.number)
    ).all()
    first = standing.first_counting([attempt.fingerprint_id for attempt in tried])
    for index, attempt in enumerate(tried):
        if attempt.superseded != (index < first):
            query = update(attempts).where(attempts.c.id == attempt.id)
            db.execute(query.values(superseded=index < first))
    cases = results.load(db, job_id, measured=False)
    after = standing.decide(
        standing.Standing(job.state, VERDICTS.value(job.verdict), job.reason),
        [standing.Attempted(each.number, each.outcome, each.reason) for each in tried],
        cases,
    )
    tally = verdicts.tally(case.verdict for case in cases)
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


def cancel(db: Connection, prefix: str, now: datetime) -> Job:
    """End the job at once. An attempt stays open, and holds the host, until it is reported."""
    job_id = job_reading.find(db, prefix)
    presence.lock(db, _row(db, job_id).host_id)
    job = _row(db, job_id)
    if job.state in UNFINISHED:
        change(db, job_id, state="cancelled", reason=f"cancelled while {job.state}")
        settle(db, job_id, now)
    elif job.state != "cancelled":
        raise Conflict(f"job {job.public_id} has already {job.state}")
    return job_reading.summaries(db, [job_id], now)[0]


def expire(db: Connection, host_id: int, now: datetime) -> None:
    """End the host's jobs that are still waiting at their deadline."""
    presence.lock(db, host_id)
    late = db.scalars(
        select(jobs.c.id).where(
            jobs.c.host_id == host_id, jobs.c.state == "queued", jobs.c.deadline <= now
        )
    ).all()
    for job_id, job in zip(sorted(late), job_reading.summaries(db, late, now), strict=True):
        change(db, job_id, state="expired", reason=f"still waiting at its deadline: {job.reason}")
        settle(db, job_id, now)


def _row(db: Connection, job_id: int) -> AnyRow:
    return db.execute(select(jobs).where(jobs.c.id == job_id)).one()
