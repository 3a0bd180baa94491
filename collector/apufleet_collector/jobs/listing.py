"""Reading jobs: one in full, a page of them, or those that have changed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, func, select

from apufleet.v1.fleet_pb2 import ListJobsRequest, ListJobsResponse
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import Tally
from apufleet_collector.db import columns, pagination
from apufleet_collector.db.columns import HOST_STATES, OUTCOMES, STATES, UNFINISHED, VERDICTS
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import AnyRow, attempts, fingerprints, hosts, jobs, schedules
from apufleet_collector.hosts import inventory
from apufleet_collector.jobs import queue, results

# Columns of attempts that lists leave out.
_BULKY = ("environments", "software", "kernel_events", "telemetry")
# Lists and watches give only the latest attempts, since a job may yield hundreds of times.
ATTEMPTS_LISTED = 20


@dataclass(frozen=True)
class Watch:
    """The jobs that a client watches, and what it has been sent of each."""

    # By job: its revision and reason when last sent, or None before that.
    sent: Mapping[int, tuple[int, str] | None]
    # Jobs after this one join the watch. None for a watch of named jobs.
    newest: int | None

    @property
    def over(self) -> bool:
        return not self.sent and self.newest is None


def find(db: Connection, prefix: str) -> int:
    """Return the key of the one job whose id starts with `prefix`."""
    return int(pagination.find_by_prefix(db, jobs, "job", prefix).id)


def get(db: Connection, prefix: str, now: datetime) -> Job:
    job_id = find(db, prefix)
    [job] = _messages(db, [job_id], now, in_full=True)
    job.cases.extend(results.load(db, job_id))
    job.superseded_cases.extend(results.load(db, job_id, superseded=True))
    return job


def summaries(db: Connection, job_ids: Iterable[int], now: datetime) -> list[Job]:
    """Return jobs without their cases, oldest first."""
    return [job for batch in batches(sorted(job_ids)) for job in _messages(db, batch, now)]


def page(
    db: Connection, request: ListJobsRequest, now: datetime, among: Sequence[str] | None = None
) -> ListJobsResponse:
    """Return a page of jobs, newest first. With `among`, only those of the hosts that it names."""
    query = select(jobs.c.id)
    query = query.where(*inventory.chosen(db, jobs.c.host_id, request.host, request.labels))
    if request.schedule:
        query = query.where(jobs.c.schedule == request.schedule)
    if among is not None:
        query = query.where(jobs.c.host_id.in_(select(hosts.c.id).where(hosts.c.name.in_(among))))
    if request.states:
        query = query.where(jobs.c.state.in_(STATES.chosen("state of a job", request.states)))
    if request.verdicts:
        query = query.where(jobs.c.verdict.in_(VERDICTS.chosen("verdict", request.verdicts)))
    rows, token = pagination.JOBS.fetch(db, query, request)
    found = summaries(db, [row.id for row in rows], now)
    return ListJobsResponse(jobs=reversed(found), next_page_token=token)


def reasons_of(db: Connection, job_ids: Sequence[int], now: datetime) -> dict[int, str]:
    """Return Job.reason alone, by job."""
    query = select(*jobs.c["id", "host_id", "state", "reason"])
    found: dict[int, str] = {}
    for batch in batches(job_ids):
        found |= _reasons(db, db.execute(query.where(jobs.c.id.in_(batch))).all(), now)
    return found


def untouched(job: AnyRow) -> bool:
    """Whether the job is queued with no case done."""
    done = any(getattr(job, field.name) for field in Tally.DESCRIPTOR.fields)
    return job.state == "queued" and not done


def count_unfinished(db: Connection) -> dict[str, int]:
    query = select(jobs.c.state, func.count()).where(jobs.c.state.in_(UNFINISHED))
    counts = dict(db.execute(query.group_by(jobs.c.state)).all())
    return {state: counts.get(state, 0) for state in UNFINISHED}


def start_watch(db: Connection, typed: Sequence[str]) -> Watch:
    if typed:
        return Watch(dict.fromkeys(find(db, prefix) for prefix in dict.fromkeys(typed)), None)
    unfinished = db.scalars(select(jobs.c.id).where(jobs.c.state.in_(UNFINISHED)))
    return Watch(dict.fromkeys(unfinished), db.scalar(select(func.max(jobs.c.id))) or 0)


def changes(db: Connection, watch: Watch, now: datetime) -> tuple[list[Job], Watch]:
    """Return the jobs to send, and the watch once they are sent. A job that has ended leaves it."""
    job_ids, newest = list(watch.sent), watch.newest
    if newest is not None:
        job_ids += db.scalars(select(jobs.c.id).where(jobs.c.id > newest))
        newest = max([newest, *job_ids])
    query = select(jobs.c.id, jobs.c.host_id, jobs.c.state, jobs.c.reason, jobs.c.revision)
    changed, sent = [], {}
    for batch in batches(job_ids):
        rows = db.execute(query.where(jobs.c.id.in_(batch))).all()
        reasons = _reasons(db, rows, now)
        for row in rows:
            stamp = (row.revision, reasons[row.id])
            if stamp != watch.sent.get(row.id):
                changed.append(row.id)
            if row.state in UNFINISHED:
                sent[row.id] = stamp
    return summaries(db, changed, now), Watch(sent, newest)


def _messages(
    db: Connection, job_ids: Sequence[int], now: datetime, *, in_full: bool = False
) -> list[Job]:
    rows = db.execute(
        select(jobs, hosts.c.name, schedules.c.next_tick)
        .join_from(jobs, hosts)
        .outerjoin(schedules, schedules.c.id == jobs.c.schedule_id)
        .where(jobs.c.id.in_(job_ids))
        .order_by(jobs.c.id)
    ).all()
    reasons = _reasons(db, rows, now)
    found = {row.id: _job(row, reasons[row.id]) for row in rows}
    wanted = [column for column in attempts.c if in_full or column.name not in _BULKY]
    stack = [fingerprints.c.digest, *([fingerprints.c.components] if in_full else [])]
    later = attempts.alias("later")
    oldest = select(later.c.number).where(later.c.job_id == jobs.c.id)
    oldest = oldest.order_by(later.c.number.desc()).offset(ATTEMPTS_LISTED - 1).limit(1)
    shown = [] if in_full else [attempts.c.number >= func.coalesce(oldest.scalar_subquery(), 0)]
    for row in db.execute(
        select(*wanted, *stack)
        .select_from(jobs.join(attempts).outerjoin(fingerprints))
        .where(jobs.c.id.in_(job_ids), *shown)
        .order_by(attempts.c.job_id, attempts.c.number)
    ):
        attempt = found[row.job_id].attempts.add(
            number=row.number,
            outcome=OUTCOMES.value(row.outcome),
            reason=row.reason,
            started_at=row.started_at,
            ended_at=row.ended_at,
            seconds=row.seconds,
            host_state=HOST_STATES.value(row.host_state),
        )
        if row.harm is not None:
            columns.load(row.harm, attempt.harm).SetInParent()
        if row.digest:
            attempt.fingerprint.digest = row.digest
            attempt.fingerprint.components.update(row.components if in_full else {})
        if not in_full:
            continue
        if row.telemetry is not None:
            attempt.telemetry.MergeFromString(row.telemetry)
        attempt.software.update(row.software or {})
        for environment in row.environments or ():
            columns.load(environment, attempt.environments.add())
        for event in row.kernel_events or ():
            columns.load(event, attempt.kernel_events.add())
    return list(found.values())


def _job(row: AnyRow, reason: str) -> Job:
    job = Job(
        id=row.public_id,
        host=row.name,
        state=STATES.value(row.state),
        verdict=VERDICTS.value(row.verdict),
        reason=reason,
        tally=Tally(**{field.name: getattr(row, field.name) for field in Tally.DESCRIPTOR.fields}),
        created_at=row.created_at,
        ended_at=row.ended_at,
        deadline=row.deadline or (row.next_tick if row.lapses and untouched(row) else None),
        now=row.run_now,
        schedule=row.schedule,
        rerun=row.rerun,
        created_by=row.created_by,
    )
    columns.load(row.spec, job.spec)
    if row.progress is not None:
        columns.load(row.progress, job.progress)
    return job


def _reasons(db: Connection, rows: Sequence[AnyRow], now: datetime) -> dict[int, str]:
    """Return each job's reason. A queued job's stored one tells only of its last attempt."""
    waits = queue.reasons(db, {row.host_id for row in rows if row.state == "queued"}, now)
    return {row.id: "; ".join(filter(None, [waits.get(row.id), row.reason])) for row in rows}
