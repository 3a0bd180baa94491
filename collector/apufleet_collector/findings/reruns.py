"""Jobs that run cases again, to confirm or dismiss a suspicion, or to learn a baseline."""

from datetime import datetime, timedelta

from sqlalchemy import Connection, delete, exists, func, insert, select

from apufleet import specs
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.schedule_pb2 import Schedule
from apufleet_collector.db import columns, locks
from apufleet_collector.db.columns import UNFINISHED
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import AnyRow, hosts, jobs, reruns, schedules, series, workloads
from apufleet_collector.hosts import connections
from apufleet_collector.jobs import submission
from apufleet_collector.jobs.submission import new_job_id

# By then a weekly schedule has run the case anyway.
_DEADLINE = timedelta(days=7)
_BUSY = exists().where(
    jobs.c.host_id == reruns.c.host_id, jobs.c.state.in_(UNFINISHED), jobs.c.rerun
)
_DUE = select(reruns.c.host_id).where(~_BUSY).distinct()


def due(db: Connection) -> list[int]:
    """Return the hosts that have a suspected series, and no rerun waiting."""
    return list(db.scalars(_DUE))


def learns_baselines(db: Connection, job_id: int) -> bool:
    """Whether the job's schedule, or the one that it follows up, wants reruns for a baseline."""
    origin = schedules.c.id == func.coalesce(jobs.c.schedule_id, jobs.c.rerun_schedule_id)
    body = db.scalar(select(schedules.c.body).join(jobs, origin).where(jobs.c.id == job_id))
    return bool(body and Schedule.FromString(body).learn_baselines)


def queue(db: Connection, host_id: int, now: datetime) -> None:
    """Queue one rerun for the host's suspected series from one job. Any others wait for it."""
    locks.hold(db, locks.Lock.SUBMISSION)
    connections.lock(db, host_id)
    rows = db.execute(
        select(series.c.id, series.c.job_id, *workloads.c["name", "device"])
        .select_from(reruns.join(series).join(workloads))
        .where(reruns.c.host_id == host_id, ~_BUSY)
        .order_by(series.c.id)
    ).all()
    if not rows:
        return
    rows = [row for row in rows if row.job_id == rows[0].job_id]
    for batch in batches([row.id for row in rows]):
        db.execute(delete(reruns).where(reruns.c.series_id.in_(batch)))
    if origin := db.execute(select(jobs).where(jobs.c.id == rows[0].job_id)).first():
        queue_after(db, origin, _narrowed(origin, rows), now)


def queue_after(db: Connection, origin: AnyRow, spec: JobSpec, now: datetime) -> str:
    """Queue a job that keeps to another's schedule, and return its id. The host must be locked."""
    own = hosts.c.id == origin.host_id
    host = db.execute(select(*hosts.c["id", "catalogue_id"]).where(own)).one()
    runnable, _ = submission.resolve_for_hosts(db, spec, [host])
    if not (job := runnable.get(host.id, {}).get(origin.runtime)):
        # The runtime or the check has gone.
        return ""
    schedule = select(schedules.c.id).where(
        schedules.c.id == (origin.schedule_id or origin.rerun_schedule_id)
    )
    db.execute(
        insert(jobs),
        {
            **job,
            "public_id": (job_id := new_job_id()),
            "host_id": host.id,
            "state": "queued",
            "run_now": False,
            "rerun": True,
            "rerun_schedule_id": db.scalar(schedule),
            "forced": origin.forced,
            "served_at": now,
            "created_at": now,
            "deadline": now + _DEADLINE,
        },
    )
    return job_id


def _narrowed(origin: AnyRow, suspects: list[AnyRow]) -> JobSpec:
    """Return the job's spec, narrowed to the suspected cases and devices."""
    spec = specs.narrowed(columns.load(origin.spec, JobSpec()), (row.name for row in suspects))
    spec.devices[:] = sorted({row.device for row in suspects})
    return spec
