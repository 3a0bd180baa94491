"""The one unfinished job that a host's runtime may have of a schedule: making and revising it.

Callers hold the submission lock and the hosts' rows.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, insert, select

from apufleet.v1.schedule_pb2 import Schedule
from apufleet_collector.db import columns
from apufleet_collector.db.database import batches, insert_missing
from apufleet_collector.db.schema import AnyRow, hosts, jobs
from apufleet_collector.hosts import inventory
from apufleet_collector.jobs import listing, submission, transitions
from apufleet_collector.jobs.submission import new_job_id

_NEVER = datetime(1970, 1, 1, tzinfo=UTC)
_COLUMNS = jobs.c[
    *("id", "host_id", "runtime", "state", "verdict"),
    *("created_at", "deadline", "ended_at", "served_at", "lapses", "tick"),
]
_TALLY = jobs.c["passed", "warned", "failed", "skipped", "errored"]


class Target(NamedTuple):
    host_id: int
    # As the schedule has it, if the host cannot run the schedule.
    runtime: str


# The columns that a schedule's spec decides, for each job that it calls for.
Plan = Mapping[Target, Mapping[str, Any]]


def plan(db: Connection, schedule: Schedule, selected: Sequence[AnyRow], now: datetime) -> Plan:
    """Work out these hosts' jobs. A host that cannot run it gets one, which is an error at once."""
    runnable, refused = submission.resolve_for_hosts(db, schedule.spec, selected)
    errors = {key: _refusal(schedule, cause, now) for key, cause in refused.items()}
    return {
        Target(host.id, job["runtime"]): job
        for host in selected
        for job in (runnable[host.id].values() if host.id in runnable else [errors[host.id]])
    }


def targets(
    db: Connection, schedule: Schedule, selected: Sequence[AnyRow], now: datetime
) -> list[Target]:
    """List the keys of `plan`, at the cost of planning only one host of each kind."""
    runtimes, alike = inventory.runtimes_of(db, [host.id for host in selected]), defaultdict(list)
    for host in selected:
        kinds = ((each.name, each.provides) for each in runtimes[host.id])
        alike[host.catalogue_id, *kinds].append(host)
    groups = {group[0].id: group for group in alike.values()}
    planned = plan(db, schedule, [group[0] for group in groups.values()], now)
    return [Target(host.id, runtime) for first, runtime in planned for host in groups[first]]


def is_refusal(planned: Mapping[str, Any]) -> bool:
    return "verdict" in planned


def unfinished(db: Connection, schedule_id: int) -> dict[Target, AnyRow]:
    """Return the schedule's unfinished jobs, in order of host id."""
    query = select(*_COLUMNS, *_TALLY).where(
        jobs.c.schedule_id == schedule_id, jobs.c.ended_at.is_(None)
    )
    found = db.execute(query.order_by(jobs.c.host_id, jobs.c.id))
    return {Target(job.host_id, job.runtime): job for job in found}


def latest(db: Connection, schedule_id: int, wanted: Iterable[Target]) -> dict[Target, AnyRow]:
    """Return the schedule's latest job for each. The cost does not grow with the history."""
    host_ids = defaultdict(list)
    for target in wanted:
        host_ids[target.runtime].append(target.host_id)
    own = jobs.alias("own")
    newest = select(own.c.id).where(own.c.schedule_id == schedule_id, own.c.host_id == hosts.c.id)
    newest = newest.where(own.c.runtime == bindparam("runtime"))
    newest = newest.order_by(own.c.id.desc()).limit(1).correlate(hosts)
    query = select(*_COLUMNS, *_TALLY).join_from(hosts, jobs, jobs.c.id == newest.scalar_subquery())
    return {
        Target(job.host_id, runtime): job
        for runtime, ids in host_ids.items()
        for batch in batches(ids)
        for job in db.execute(query.where(hosts.c.id.in_(batch)), {"runtime": runtime})
    }


def deadline(schedule: Schedule, start: datetime) -> datetime | None:
    return start + schedule.deadline.ToTimedelta() if schedule.HasField("deadline") else None


def make(db: Connection, stored: AnyRow, planned: Plan, now: datetime, **columns: Any) -> None:
    if not planned:
        return
    schedule = Schedule.FromString(stored.body)
    before = latest(db, stored.id, planned)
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
    served = {target: _served_at(before.get(target)) for target in planned}
    places = {target.host_id: place for place, target in enumerate(planned)}
    # A host runs its jobs in this order, so one with time for only some starves no runtime.
    ordered = sorted(planned, key=lambda target: (places[target.host_id], served[target]))
    rows = [
        waiting
        | {"public_id": new_job_id(), "host_id": target.host_id, "served_at": served[target]}
        | dict(planned[target])
        for target in ordered
    ]
    # After a clock has gone back, a tick may come again that has had its jobs.
    db.execute(insert_missing(db, jobs) if "tick" in columns else insert(jobs), rows)


def revise(
    db: Connection,
    schedule_id: int,
    schedule: Schedule,
    fields: Sequence[str],
    selected: Sequence[AnyRow],
    now: datetime,
) -> None:
    """Update the unfinished jobs after a change of these fields. One under way keeps its spec."""
    host_ids = {host.id for host in selected}
    fresh = {}
    for target, job in unfinished(db, schedule_id).items():
        if target.host_id not in host_ids:
            why = f"schedule {schedule.name} no longer selects this host"
            transitions.end(db, job.id, "cancelled", why, now)
            continue
        if "deadline" in fields:
            transitions.change(db, job.id, deadline=deadline(schedule, job.created_at))
        if "spec" in fields and listing.untouched(job):
            fresh[target] = job
    waiting = {target.host_id for target in fresh}
    planned = plan(db, schedule, [host for host in selected if host.id in waiting], now)
    for target, job in fresh.items():
        if target in planned:
            transitions.change(db, job.id, **planned[target])
        elif other := _free_target(db, schedule_id, job, planned):
            # That runtime may yet get a job of its own for this tick.
            transitions.change(db, job.id, **planned[other], tick=None)
        else:
            why = f"schedule {schedule.name} no longer runs in runtime {target.runtime}"
            transitions.end(db, job.id, "cancelled", why, now)


def _free_target(db: Connection, schedule_id: int, job: AnyRow, planned: Plan) -> Target | None:
    """Find another runtime for a waiting job: one whose own jobs are all older, and have ended."""
    own = [target for target in planned if target.host_id == job.host_id]
    taken = {
        target
        for target, last in latest(db, schedule_id, own).items()
        if not last.ended_at or last.id > job.id or last.created_at >= job.created_at
    }
    return next((target for target in own if target not in taken), None)


def _served_at(before: AnyRow | None) -> datetime:
    """Return a runtime's place in line. It keeps it if its last job never got going."""
    if before is None:
        return _NEVER
    served = before.state == "finished" or any(getattr(before, each.name) for each in _TALLY)
    at: datetime = before.ended_at if served else before.served_at
    return at


def _refusal(schedule: Schedule, cause: str, now: datetime) -> dict[str, Any]:
    return {
        "spec": columns.dump(schedule.spec),
        "runtime": schedule.spec.runtime,
        "limit_seconds": 0.0,
        "gpu_runtime": None,
        "state": "finished",
        "verdict": "error",
        "reason": f"this host cannot run schedule {schedule.name}: {cause}",
        "ended_at": now,
    }
