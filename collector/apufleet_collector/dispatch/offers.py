"""Offering attempts to hosts, and ending silent ones. Each function locks the host first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Connection, bindparam, delete, insert, select, update

from apufleet.v1.agent_pb2 import AttemptKey, AttemptProgress, Hello, Offer, OfferReply
from apufleet.v1.job_pb2 import JobSpec
from apufleet_collector.db import columns
from apufleet_collector.db.columns import UNFINISHED
from apufleet_collector.db.schema import AnyRow, attempts, fingerprints, jobs
from apufleet_collector.findings import check_status, reruns, workarounds
from apufleet_collector.hosts import connections, cordons
from apufleet_collector.hosts.connections import HostEpoch
from apufleet_collector.jobs import known_issues, quarantines, queue, results, transitions
from apufleet_collector.policy.eligibility import AgentState

# Beyond an attempt's limit: time for an agent to stop its worker, reconnect and report.
GRACE = timedelta(minutes=5)

_OPEN = attempts.c.outcome.is_(None)
_ON_HOST = (
    select(attempts, *jobs.c["public_id", "state", "schedule_id", "rerun_schedule_id", "spec"])
    .join_from(attempts, jobs)
    .where(attempts.c.host_id == bindparam("host"))
)
_OPEN_ON_HOST = _ON_HOST.where(_OPEN)
_BY_KEY = _ON_HOST.where(
    jobs.c.public_id == bindparam("job"), attempts.c.number == bindparam("nth")
)
_WITH_QUEUE = select(jobs.c.host_id).where(
    jobs.c.host_id.in_(bindparam("hosts", expanding=True)), jobs.c.state == "queued"
)
_UPDATE = update(attempts).where(attempts.c.id == bindparam("attempt"))
_STACK = (
    select(fingerprints.c.digest)
    .select_from(attempts.join(fingerprints))
    .where(attempts.c.job_id == bindparam("job"), ~attempts.c.superseded)
    .limit(1)
)
# A subquery, so that no planner starts from the ever-growing list of cancelled jobs.
_CANCELLED = (
    select(jobs.c.public_id)
    .where(jobs.c.id == attempts.c.job_id, jobs.c.state == "cancelled")
    .scalar_subquery()
)
_STOPPING = select(attempts.c.host_id, attempts.c.number, _CANCELLED).where(
    _OPEN, _CANCELLED.is_not(None)
)
_JOB_ID = select(jobs.c.public_id).where(jobs.c.id == attempts.c.job_id).scalar_subquery()
_ALL_OPEN = select(attempts.c.host_id, attempts.c.number, _JOB_ID).where(_OPEN)
_LATE = (
    select(jobs.c.host_id)
    .where(jobs.c.state == "queued", jobs.c.deadline <= bindparam("now"))
    .union(select(attempts.c.host_id).where(_OPEN, attempts.c.due_at <= bindparam("now")))
)


@dataclass(frozen=True)
class Due:
    """The work that the reconciler has to do, by host id, whichever collector caused it."""

    offers: Sequence[int]
    cancels: Mapping[int, AttemptKey]
    overdue: Sequence[int]
    cordons: Mapping[int, str]
    reruns: Sequence[int]
    workarounds: Sequence[int]


class Admission(NamedTuple):
    host_epoch: HostEpoch
    # The attempts that the agent has and should stop.
    unwanted: Sequence[AttemptKey]
    cordon_reason: str | None


def connect(db: Connection, hello: Hello, address: str, now: datetime) -> Admission:
    """Admit an agent and reconcile its attempts."""
    host_epoch = connections.admit(db, hello, address, now)
    if attempt := _open_attempt(db, host_epoch.host_id):
        if AttemptKey(job_id=attempt.public_id, number=attempt.number) in hello.attempts:
            _update(db, attempt, accepted=True)
        elif attempt.accepted:
            _lose(db, attempt, "the agent came back with no record of it", now)
        else:
            _withdraw(db, attempt, "", now)
    unwanted = [
        key
        for key in hello.attempts
        if not (listed := _attempt(db, host_epoch.host_id, key)) or listed.state not in UNFINISHED
    ]
    return Admission(host_epoch, unwanted, cordons.reason(db, host_epoch.host_id))


def offers(
    db: Connection, asking: Sequence[tuple[HostEpoch, AgentState]], now: datetime
) -> list[Offer | None]:
    """Do as `offer` for several hosts. One query finds the few that have a job waiting."""
    host_ids = [host_epoch.host_id for host_epoch, _ in asking]
    epochs = connections.lock_many(db, host_ids)
    if any(epochs.get(host_epoch.host_id) != host_epoch.epoch for host_epoch, _ in asking):
        raise connections.Replaced
    queued = set(db.scalars(_WITH_QUEUE, {"hosts": host_ids}))
    return [
        _offer(db, host_id, status, now) if host_id in queued else None
        for host_id, (_, status) in zip(host_ids, asking, strict=True)
    ]


def offer(db: Connection, host_epoch: HostEpoch, status: AgentState, now: datetime) -> Offer | None:
    """Open an attempt at the host's next job, if it has one and is free.

    The status comes from the stream, and may be a reconciler round newer than the stored one.
    """
    return offers(db, [(host_epoch, status)], now)[0]


def _offer(db: Connection, host_id: int, status: AgentState, now: datetime) -> Offer | None:
    if _open_attempt(db, host_id) or not (chosen := queue.next_job(db, host_id, status, now)):
        return None
    job = transitions.row(db, chosen.id)
    limit = timedelta(seconds=job.limit_seconds)
    made = Offer(
        key=AttemptKey(job_id=job.public_id, number=job.offers + 1),
        spec=columns.load(job.spec, JobSpec()),
        now=job.run_now,
        known_issues=known_issues.for_offer(db),
        schedule=job.schedule,
        rerun=job.rerun,
        quarantined=quarantines.for_offer(db),
    )
    made.limit.FromTimedelta(limit)
    if chosen.limits and chosen.limits.closes_at and not job.forced:
        made.window.FromTimedelta(chosen.limits.closes_at - now)
        limit = min(limit, chosen.limits.closes_at - now)
    if job.offers:
        made.fingerprint_digest = db.scalar(_STACK, {"job": job.id}) or ""
        made.finished.extend(results.finished(db, job.id))
    db.execute(
        insert(attempts),
        {
            "job_id": job.id,
            "number": made.key.number,
            "host_id": host_id,
            "started_at": now,
            "due_at": now + limit + GRACE,
            "host_state": status.state,
        },
    )
    transitions.change(db, job.id, state="running", reason="", offers=made.key.number)
    return made


def answer(db: Connection, host_epoch: HostEpoch, reply: OfferReply, now: datetime) -> None:
    connections.lock_epoch(db, host_epoch)
    attempt = _attempt(db, host_epoch.host_id, reply.key)
    if not attempt or attempt.outcome or attempt.accepted:
        return
    if reply.accepted:
        _update(db, attempt, accepted=True)
    else:
        _withdraw(db, attempt, f"the host declined it: {reply.reason or 'no reason given'}", now)


def take_back(db: Connection, host_epoch: HostEpoch, key: AttemptKey, now: datetime) -> None:
    """Withdraw an attempt that was accepted and never begun, at the cost of no retry."""
    connections.lock_epoch(db, host_epoch)
    if (attempt := _attempt(db, host_epoch.host_id, key)) and not attempt.outcome:
        _withdraw(db, attempt, "", now)


def note_progress(db: Connection, by_host: Mapping[int, AttemptProgress]) -> None:
    """Store the latest progress of running attempts, given by host id."""
    # Without this, it could deadlock on the jobs' rows with a group of reports.
    connections.lock_many(db, by_host)
    db.execute(
        update(jobs)
        .where(jobs.c.public_id == bindparam("job"), jobs.c.host_id == bindparam("host"))
        .where(jobs.c.state == "running", jobs.c.offers == bindparam("number", type_=BigInteger))
        .values(revision=jobs.c.revision + 1),
        [
            {
                "job": item.key.job_id,
                "host": host_id,
                "number": item.key.number,
                "progress": columns.dump(item.progress),
            }
            for host_id, item in sorted(by_host.items())
        ],
    )


def due(db: Connection, now: datetime) -> Due:
    """Find what needs doing in the fleet. The cost follows the unfinished jobs, not the history."""
    return Due(
        offers=queue.hosts_with_work(db, now),
        cancels={
            host_id: AttemptKey(job_id=public_id, number=number)
            for host_id, number, public_id in db.execute(_STOPPING)
        },
        overdue=db.scalars(_LATE, {"now": now}).all(),
        cordons=cordons.reasons(db),
        reruns=reruns.due(db),
        workarounds=workarounds.due(db),
    )


def open_attempts(db: Connection) -> dict[int, tuple[str, int]]:
    """Return each open attempt's job and number, by host id."""
    return {host_id: (job, number) for host_id, number, job in db.execute(_ALL_OPEN)}


def end_overdue(db: Connection, host_id: int, now: datetime) -> None:
    """Declare a silent attempt lost, and expire the jobs that waited too long."""
    connections.lock(db, host_id)
    attempt = _open_attempt(db, host_id)
    if attempt and attempt.due_at <= now:
        _lose(db, attempt, "the host did not report within the time limit", now)
    transitions.expire(db, host_id, now)


def _open_attempt(db: Connection, host_id: int) -> AnyRow | None:
    return db.execute(_OPEN_ON_HOST, {"host": host_id}).first()


def _attempt(db: Connection, host_id: int, key: AttemptKey) -> AnyRow | None:
    return db.execute(_BY_KEY, {"host": host_id, "job": key.job_id, "nth": key.number}).first()


def _update(db: Connection, attempt: AnyRow, **values: Any) -> None:
    db.execute(_UPDATE, {"attempt": attempt.id, **values})


def _lose(db: Connection, attempt: AnyRow, reason: str, now: datetime) -> None:
    _update(db, attempt, outcome="lost", reason=reason, ended_at=now)
    if transitions.update_state(db, attempt.job_id, now) == "finished":
        # The job has been given up, so its checks could not be run.
        check_status.record_stored(db, attempt.host_id, [attempt.id], now)


def _withdraw(db: Connection, attempt: AnyRow, note: str, now: datetime) -> None:
    db.execute(delete(attempts).where(attempts.c.id == attempt.id))
    # One decline is the bad luck of turning busy just then, and should not cost a whole round.
    before = AttemptKey(job_id=attempt.public_id, number=attempt.number - 1)
    if before.number and not _attempt(db, attempt.host_id, before):
        transitions.give_up_turn(db, attempt, now)
    transitions.update_state(db, attempt.job_id, now, note)
