"""The one unfinished job that a host may have of a schedule: making it, and revising it.

Callers hold the submission lock and the hosts' rows.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, insert, select

from apufleet.v1.schedule_pb2 import Schedule
from apufleet_collector.db import columns
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import AnyRow, hosts, jobs
from apufleet_collector.jobs import listing, submission, transitions
from apufleet_collector.jobs.submission import new_job_id

_NEVER = datetime(1970, 1, 1, tzinfo=UTC)
_COLUMNS = jobs.c[
    "id", "host_id", "state", "verdict", "created_at", "deadline", "ended_at", "served_at", "lapses"
]
_TALLY = jobs.c["passed", "warned", "failed", "skipped", "errored"]


def unfinished(db: Connection, schedule_id: int) -> dict[int, AnyRow]:
    """Return the schedule's unfinished jobs by host id, in that order."""
    query = select(*_COLUMNS, *_TALLY).where(
        jobs.c.schedule_id == schedule_id, jobs.c.ended_at.is_(None)
    )
    return {job.host_id: job for job in db.execute(query.order_by(jobs.c.host_id))}


def latest(db: Connection, schedule_id: int, host_ids: Sequence[int]) -> dict[int, AnyRow]:
    """Return the schedule's latest job by host id. The cost does not grow with the history."""
    own = jobs.alias("own")
    newest = select(own.c.id).where(own.c.schedule_id == schedule_id, own.c.host_id == hosts.c.id)
    newest = newest.order_by(own.c.id.desc()).limit(1).correlate(hosts)
    query = select(*_COLUMNS, *_TALLY).join_from(hosts, jobs, jobs.c.id == newest.scalar_subquery())
    return {
        job.host_id: job
        for batch in batches(host_ids)
        for job in db.execute(query.where(hosts.c.id.in_(batch)))
    }


def deadline(schedule: Schedule, start: datetime) -> datetime | None:
    return start + schedule.deadline.ToTimedelta() if schedule.HasField("deadline") else None


def make(
    db: Connection, stored: AnyRow, targets: Sequence[AnyRow], now: datetime, **columns: Any
) -> None:
    """Create a job for each host. If the host cannot run it, the job ends at once as an error."""
    if not targets:
        return
    schedule = Schedule.FromString(stored.body)
    runnable, refused = submission.resolve_for_hosts(db, schedule.spec, targets)
    before = latest(db, stored.id, [host.id for host in targets])
    waiting = {
        "schedule_id": stored.id,
        "schedule": stored.name,
        "state": "queued",
        "verdict": None,
        "reason": "",
        "run_now": False,
        "created_at": now,
        "ended_at": None,
        "deadline": deadline(schedule, now),
        **columns,
    }
    rows = [
        waiting
        | {"public_id": new_job_id(), "host_id": host.id}
        | {"served_at": _served_at(before.get(host.id))}
        | (runnable.get(host.id) or _refusal(schedule, refused[host.id], now))
        for host in targets
    ]
    db.execute(insert(jobs), rows)


def revise(
    db: Connection,
    schedule_id: int,
    schedule: Schedule,
    fields: Sequence[str],
    targets: Sequence[AnyRow],
    now: datetime,
) -> None:
    """Update the unfinished jobs after a change of these fields. One under way keeps its spec."""
    selected = {host.id: host for host in targets}
    fresh = {}
    for host_id, job in unfinished(db, schedule_id).items():
        if host_id not in selected:
            why = f"schedule {schedule.name} no longer selects this host"
            transitions.end(db, job.id, "cancelled", why, now)
            continue
        if "deadline" in fields:
            transitions.change(db, job.id, deadline=deadline(schedule, job.created_at))
        if "spec" in fields and listing.untouched(job):
            fresh[host_id] = job.id
    runnable, refused = submission.resolve_for_hosts(
        db, schedule.spec, [selected[host_id] for host_id in fresh]
    )
    for host_id, job_id in fresh.items():
        columns = runnable.get(host_id) or _refusal(schedule, refused[host_id], now)
        transitions.change(db, job_id, **columns)


def _served_at(before: AnyRow | None) -> datetime:
    """Return a host's place in line for max_hosts. It keeps it if its last job never got going."""
    if before is None:
        return _NEVER
    served = before.state == "finished" or any(getattr(before, each.name) for each in _TALLY)
    at: datetime = before.ended_at if served else before.served_at
    return at


def _refusal(schedule: Schedule, cause: str, now: datetime) -> dict[str, Any]:
    return {
        "spec": columns.dump(schedule.spec),
        "limit_seconds": 0.0,
        "gpu_runtime": None,
        "state": "finished",
        "verdict": "error",
        "reason": f"this host cannot run schedule {schedule.name}: {cause}",
        "ended_at": now,
    }
