"""The queued jobs: which one a host runs next, which hosts have one, and why the rest wait."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime

from sqlalchemy import Connection, bindparam, or_, select

from apufleet_collector.db import locks
from apufleet_collector.db.schema import AnyRow, attempts, hosts, jobs
from apufleet_collector.hosts.inventory import online, online_params
from apufleet_collector.jobs import schedule_limits
from apufleet_collector.policy.eligibility import (
    AgentState,
    Candidate,
    ScheduleLimits,
    obstacles,
    precedence,
)

_OPEN = attempts.c.outcome.is_(None)
_IN_TIME = or_(jobs.c.deadline.is_(None), jobs.c.deadline > bindparam("now"))
_QUEUED = (
    select(
        *jobs.c["id", "public_id", "host_id", "run_now", "gpu_runtime", "forced", "rerun"],
        schedule_limits.OF_JOB.label("schedule_id"),
        *hosts.c["name", "cordon_reason", "not_ready_reason", "state", "state_reason"],
        *hosts.c["wait_reason", "withheld_runtimes"],
    )
    .join_from(jobs, hosts)
    .where(jobs.c.state == "queued")
)
_OF_HOST = _QUEUED.where(jobs.c.host_id == bindparam("host"), _IN_TIME)
# Narrows the fleet's queue cheaply; eligibility.obstacles decides.
_ON_FREE_HOSTS = _QUEUED.where(
    online(),
    _IN_TIME,
    hosts.c.not_ready_reason.is_(None),
    jobs.c.run_now | (hosts.c.wait_reason == ""),
    hosts.c.id.not_in(select(attempts.c.host_id).where(_OPEN)),
).order_by(jobs.c.served_at, jobs.c.id)
_STARTABLE = _ON_FREE_HOSTS.where(
    schedule_limits.OF_JOB.is_(None)
    | jobs.c.forced
    | schedule_limits.OF_JOB.in_(bindparam("open", expanding=True))
)
_AHEAD = _ON_FREE_HOSTS.where(bindparam("schedule") == schedule_limits.OF_JOB)
_HOLDER = jobs.alias("holder")
_OCCUPANT = (
    select(_HOLDER.c.public_id)
    .join_from(attempts, _HOLDER)
    .where(attempts.c.host_id == hosts.c.id, _OPEN)
    .scalar_subquery()
)
_EXPLAINED = _QUEUED.add_columns(online().label("online"), _OCCUPANT.label("occupant")).where(
    jobs.c.host_id.in_(bindparam("hosts", expanding=True))
)
_SERVED_AT = select(jobs.c.served_at).where(jobs.c.id == bindparam("job")).scalar_subquery()
_RIVALS = _AHEAD.where(
    (jobs.c.served_at < _SERVED_AT.correlate(None))
    | ((jobs.c.served_at == _SERVED_AT.correlate(None)) & (jobs.c.id < bindparam("job")))
)


def next_job(db: Connection, host_id: int, status: AgentState, now: datetime) -> Candidate | None:
    """Choose the next job of a locked, free host. Its slot is held until the transaction ends."""
    rows = db.execute(_OF_HOST, {"host": host_id, "now": now}).all()
    by_id = schedule_limits.read(db, {row.schedule_id for row in rows} - {None}, now)
    for job in sorted((_candidate(row, by_id, status) for row in rows), key=precedence):
        if not obstacles(job) and _takes_slot(db, job, now):
            return job
    return None


def hosts_with_work(db: Connection, now: datetime) -> list[int]:
    """Return the hosts that could be offered a job. A free slot goes to the longest unserved."""
    by_id = schedule_limits.read(db, None, now)
    startable = [
        key for key, limits in by_id.items() if not (limits.paused or limits.shut or limits.full)
    ]
    # By schedule. A host takes one slot, however many of its runtimes are waiting.
    taken: defaultdict[int | None, set[int]] = defaultdict(set)
    found = {}
    for row in db.execute(_STARTABLE, {"open": startable, **_times(now)}).all():
        limits = by_id.get(row.schedule_id)
        if limits and 0 < limits.max_hosts <= limits.running + len(taken[row.schedule_id]):
            continue
        if not obstacles(_candidate(row, by_id)):
            taken[row.schedule_id].add(row.host_id)
            found[row.host_id] = True
    return list(found)


def reasons(db: Connection, host_ids: Collection[int], now: datetime) -> dict[int, str]:
    """Explain, by job, why each queued job of these hosts waits. It changes too often to store."""
    if not host_ids:
        return {}
    rows = db.execute(_EXPLAINED, {"hosts": list(host_ids), **online_params(now)}).all()
    by_id = schedule_limits.read(db, {row.schedule_id for row in rows} - {None}, now)
    found = {}
    heads: dict[int, str] = {}
    pairs = [(_candidate(row, by_id), row) for row in rows]
    for job, row in sorted(pairs, key=lambda pair: precedence(pair[0])):
        if not row.online:
            found[job.id] = f"{job.host} is offline"
        elif row.occupant:
            # The host's status now tells of that job alone.
            others = obstacles(job._replace(status=AgentState()))
            found[job.id] = "; ".join([f"behind job {row.occupant}", *others])
        elif in_the_way := obstacles(job):
            found[job.id] = "; ".join(in_the_way)
        elif (head := heads.setdefault(job.host_id, job.public_id)) != job.public_id:
            found[job.id] = f"behind job {head}"
        else:
            found[job.id] = f"next on {job.host}"
    return found


def _takes_slot(db: Connection, job: Candidate, now: datetime) -> bool:
    """Whether max_hosts leaves room, after the hosts that could start and have waited longer."""
    if job.schedule_id is None or not job.limits or not job.limits.max_hosts:
        return True
    locks.hold(db, locks.Lock.SLOTS)
    # Counted again, now that no other collector can be taking one.
    by_id = schedule_limits.read(db, [job.schedule_id], now)
    free = job.limits.max_hosts - by_id[job.schedule_id].running
    rows = db.execute(_RIVALS, {"schedule": job.schedule_id, "job": job.id, **_times(now)}).all()
    ahead = {job.host_id}
    for row in rows:
        if len(ahead) > free:
            break
        if not obstacles(_candidate(row, by_id)):
            ahead.add(row.host_id)
    return len(ahead) <= free


def _times(now: datetime) -> dict[str, datetime]:
    return {"now": now, **online_params(now)}


def _candidate(
    row: AnyRow, by_id: Mapping[int, ScheduleLimits], status: AgentState | None = None
) -> Candidate:
    stored = AgentState(
        row.not_ready_reason, row.state, row.state_reason, row.wait_reason, row.withheld_runtimes
    )
    return Candidate(
        id=row.id,
        public_id=row.public_id,
        host_id=row.host_id,
        host=row.name,
        status=status or stored,
        cordon_reason=row.cordon_reason,
        run_now=row.run_now,
        gpu_runtime=row.gpu_runtime,
        schedule_id=row.schedule_id,
        limits=by_id.get(row.schedule_id),
        forced=row.forced,
        rerun=row.rerun,
    )
