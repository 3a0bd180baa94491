"""Reading jobs: one in full, a page of them, or those that have changed."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, func, select

from apufleet.errors import InvalidInput, NotFound, quoted
from apufleet.v1.fleet_pb2 import ListJobsRequest, ListJobsResponse
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import Tally
from apufleet_collector.store import documents, pages, results
from apufleet_collector.store import hosts as host_reading
from apufleet_collector.store.database import batches
from apufleet_collector.store.schema import AnyRow, attempts, fingerprints, hosts, jobs
from apufleet_collector.store.words import OUTCOMES, STATES, UNFINISHED, VERDICTS, Words

_MATCHES_SHOWN = 5
# Columns of attempts that lists leave out.
_BULKY = ("environments", "kernel_events")


@dataclass(frozen=True)
class Watch:
    """How far a watcher has come."""

    # By job: its revision and reason when last sent, or None before that.
    sent: Mapping[int, tuple[int, str] | None]
    # Jobs after this one join the watch. None for a watch of named jobs.
    newest: int | None

    @property
    def over(self) -> bool:
        return not self.sent and self.newest is None


def find(db: Connection, prefix: str) -> int:
    """The key of the one job whose id starts with `prefix`."""
    start = prefix.strip().lower()
    if not start:
        raise InvalidInput("give a job's id, or the start of it")
    matches: Sequence[AnyRow] = []
    if re.fullmatch(r"[0-9a-f]{1,16}", start):
        matches = db.execute(
            select(jobs.c.id, jobs.c.public_id)
            .where(jobs.c.public_id >= start, jobs.c.public_id < start + "g")
            .order_by(jobs.c.public_id)
            .limit(_MATCHES_SHOWN + 1)
        ).all()
    if not matches:
        raise NotFound(f"no job has an id that starts with {quoted(prefix)}")
    if len(matches) > 1:
        shown = ", ".join(match.public_id for match in matches[:_MATCHES_SHOWN])
        more = " and more" if len(matches) > _MATCHES_SHOWN else ""
        raise InvalidInput(f"job id {quoted(prefix)} is ambiguous: it matches {shown}{more}")
    return int(matches[0].id)


def get(db: Connection, prefix: str, now: datetime) -> Job:
    job_id = find(db, prefix)
    [job] = _messages(db, [job_id], now, in_full=True)
    job.cases.extend(results.load(db, job_id))
    job.superseded_cases.extend(results.load(db, job_id, superseded=True))
    return job


def summaries(db: Connection, job_ids: Iterable[int], now: datetime) -> list[Job]:
    """Jobs without their cases, oldest first."""
    return [job for batch in batches(sorted(job_ids)) for job in _messages(db, batch, now)]


def page(db: Connection, request: ListJobsRequest, now: datetime) -> ListJobsResponse:
    size = pages.JOBS.size(request.page_size)
    query = select(jobs.c.id).order_by(jobs.c.id.desc()).limit(size + 1)
    if request.host:
        query = query.where(jobs.c.host_id == host_reading.find(db, request.host).id)
    if request.states:
        query = query.where(jobs.c.state.in_(_words("state", STATES, request.states)))
    if request.verdicts:
        query = query.where(jobs.c.verdict.in_(_words("verdict", VERDICTS, request.verdicts)))
    if request.page_token:
        query = query.where(jobs.c.id < int(pages.JOBS.key(request.page_token)))
    rows, token = pages.JOBS.cut(db.execute(query).all(), size)
    found = summaries(db, [row.id for row in rows], now)
    return ListJobsResponse(jobs=reversed(found), next_page_token=token)


def count_unfinished(db: Connection) -> dict[str, int]:
    query = select(jobs.c.state, func.count()).where(jobs.c.state.in_(UNFINISHED))
    counts = {row[0]: row[1] for row in db.execute(query.group_by(jobs.c.state))}
    return {state: counts.get(state, 0) for state in UNFINISHED}


def start_watch(db: Connection, prefixes: Sequence[str]) -> Watch:
    if prefixes:
        return Watch(dict.fromkeys(find(db, prefix) for prefix in dict.fromkeys(prefixes)), None)
    unfinished = db.scalars(select(jobs.c.id).where(jobs.c.state.in_(UNFINISHED)))
    return Watch(dict.fromkeys(unfinished), db.scalar(select(func.max(jobs.c.id))) or 0)


def changes(db: Connection, watch: Watch, now: datetime) -> tuple[list[Job], Watch]:
    """The jobs to send, and the watch once they are sent. A job that has ended leaves it."""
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


def _words(kind: str, words: Words, values: Iterable[int]) -> set[str | None]:
    for value in values:
        if not words.word(value):
            raise InvalidInput(f"{value} is not a {kind} that jobs can be selected by")
    return set(map(words.word, values))


def _messages(
    db: Connection, job_ids: Sequence[int], now: datetime, *, in_full: bool = False
) -> list[Job]:
    rows = db.execute(
        select(jobs, hosts.c.name)
        .join_from(jobs, hosts)
        .where(jobs.c.id.in_(job_ids))
        .order_by(jobs.c.id)
    ).all()
    reasons = _reasons(db, rows, now)
    found = {row.id: _job(row, reasons[row.id]) for row in rows}
    columns = [column for column in attempts.c if in_full or column.name not in _BULKY]
    stack = [fingerprints.c.digest, *([fingerprints.c.components] if in_full else [])]
    for row in db.execute(
        select(*columns, *stack)
        .select_from(attempts.outerjoin(fingerprints))
        .where(attempts.c.job_id.in_(job_ids))
        .order_by(attempts.c.job_id, attempts.c.number)
    ):
        attempt = found[row.job_id].attempts.add(
            number=row.number,
            outcome=OUTCOMES.value(row.outcome),
            reason=row.reason,
            started_at=row.started_at,
            ended_at=row.ended_at,
            seconds=row.seconds,
        )
        if row.digest:
            attempt.fingerprint.digest = row.digest
            attempt.fingerprint.components.update(row.components if in_full else {})
        for environment in (in_full and row.environments) or ():
            documents.load(environment, attempt.environments.add())
        for event in (in_full and row.kernel_events) or ():
            documents.load(event, attempt.kernel_events.add())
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
        deadline=row.deadline,
        now=row.run_now,
    )
    documents.load(row.spec, job.spec)
    if row.progress is not None:
        documents.load(row.progress, job.progress)
    return job


def _reasons(db: Connection, rows: Sequence[AnyRow], now: datetime) -> dict[int, str]:
    """By job. Why one waits depends on its host at this moment, so it is not stored."""
    reasons = {row.id: row.reason for row in rows}
    waiting = [row for row in rows if row.state == "queued"]
    if not waiting:
        return reasons
    occupant = (
        select(jobs.c.public_id)
        .select_from(attempts.join(jobs))
        .where(attempts.c.host_id == hosts.c.id, attempts.c.outcome.is_(None))
    )
    queue = jobs.alias("queue")
    head = (
        select(queue.c.id)
        .where(queue.c.host_id == hosts.c.id, queue.c.state == "queued")
        .order_by(queue.c.run_now.desc(), queue.c.id)
        .limit(1)
    )
    first = jobs.alias("first_job")
    query = select(
        hosts.c.id,
        hosts.c.name,
        hosts.c.not_ready_reason,
        host_reading.online(now).label("online"),
        occupant.scalar_subquery().label("occupant"),
        first.c.id.label("first_id"),
        first.c.public_id.label("first_public_id"),
    ).join_from(hosts, first, first.c.id == head.correlate(hosts).scalar_subquery(), isouter=True)
    wanted = query.where(hosts.c.id.in_({row.host_id for row in waiting}))
    by_id = {host.id: host for host in db.execute(wanted)}
    for row in waiting:
        obstacle = _obstacle(by_id[row.host_id], row.id)
        reasons[row.id] = f"{obstacle}; {row.reason}" if row.reason else obstacle
    return reasons


def _obstacle(host: AnyRow, job_id: int) -> str:
    if not host.online:
        return f"{host.name} is offline"
    if host.occupant:
        return f"behind job {host.occupant}"
    if host.not_ready_reason is not None:
        return f"{host.name} is not ready: {host.not_ready_reason}"
    if host.first_id not in (job_id, None):
        return f"behind job {host.first_public_id}"
    return f"next on {host.name}"
