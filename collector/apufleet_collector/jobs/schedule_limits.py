"""What each stored schedule allows at a moment: its pause, its window and its free slots."""

import functools
from collections.abc import Collection
from datetime import UTC, datetime

from sqlalchemy import Connection, bindparam, func, select

from apufleet.errors import InvalidInput
from apufleet.v1.schedule_pb2 import Schedule
from apufleet_collector.db.schema import AnyRow, attempts, jobs, schedules
from apufleet_collector.policy.eligibility import ScheduleLimits
from apufleet_collector.policy.timetable import Timetable

# The schedule that governs a job: its own, or that of the job which it reruns.
OF_JOB = func.coalesce(jobs.c.schedule_id, jobs.c.rerun_schedule_id)
_ALL = select(schedules.c.id, schedules.c.body, schedules.c.paused)
_SOME = _ALL.where(schedules.c.id.in_(bindparam("ids", expanding=True)))
# By attempts, since a cancelled job uses its host until the worker has gone. A subquery, so that
# no planner starts from the schedule's whole history.
_RUNNING = select(select(OF_JOB).where(jobs.c.id == attempts.c.job_id).scalar_subquery()).where(
    attempts.c.outcome.is_(None)
)


@functools.lru_cache(maxsize=1024)
def timetable(body: bytes) -> Timetable:
    return Timetable.of(Schedule.FromString(body))


def read(db: Connection, ids: Collection[int] | None, now: datetime) -> dict[int, ScheduleLimits]:
    """Return the limits of these schedules, or of all for None, by id."""
    if ids is not None and not ids:
        return {}
    rows = db.execute(_ALL) if ids is None else db.execute(_SOME, {"ids": list(ids)})
    found = {row.id: _limits(row, now) for row in rows}
    if any(limits.max_hosts for limits in found.values()):
        running = db.scalars(_RUNNING.select_from(attempts)).all()
        return {key: limits._replace(running=running.count(key)) for key, limits in found.items()}
    return found


def _limits(row: AnyRow, now: datetime) -> ScheduleLimits:
    schedule = Schedule.FromString(row.body)
    shut, closes_at = "", None
    try:
        window = timetable(row.body).window(now)
    except InvalidInput as error:
        # Such as a zone that another collector knew. It must not stop other schedules.
        shut, window = f"this collector cannot read schedule {schedule.name}: {error}", None
    if window and window.start > now:
        opens = f"{window.start.astimezone(UTC):%a %Y-%m-%d %H:%M} UTC"
        shut = f"outside the window of schedule {schedule.name}, which opens {opens}"
    elif window:
        closes_at = window.end
    return ScheduleLimits(
        schedule.name, schedule.priority, row.paused, shut, closes_at, schedule.max_hosts, 0
    )
