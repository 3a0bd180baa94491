"""Schedules as they are stored and listed, with how well each covers its hosts."""

from collections import Counter, defaultdict
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from apufleet.errors import InvalidInput, NotFound, quoted, unknown
from apufleet.v1 import fleet_pb2 as api
from apufleet.v1.schedule_pb2 import Schedule
from apufleet_collector.db import locks, pagination
from apufleet_collector.db.columns import UNFINISHED
from apufleet_collector.db.schema import AnyRow, hosts, jobs, schedules, triggers
from apufleet_collector.hosts import connections, inventory
from apufleet_collector.jobs import schedule_limits, transitions
from apufleet_collector.schedules import scheduled_jobs, validation

# Each round of the reconciler reads all of them.
MAX_SCHEDULES = 1000
NEXT_TIMES = 3
NO_JOB = "no job yet"
# Of a host's runtimes, the first of these speaks for it.
_OUTCOMES = ("fail", "error", "expired", "cancelled", NO_JOB, "running", "queued", "warn", "pass")
_TIMING = frozenset(("cron", "every", "time_zone", "paused"))
# After a change to one of these, a host has time to catch up before it is stale.
_ASKED = _TIMING | {"spec", "labels"}


def find(db: Connection, name: str) -> AnyRow:
    if row := db.execute(select(schedules).where(schedules.c.name == name)).first():
        return row
    raise NotFound(unknown("schedule", name, db.scalars(select(schedules.c.name))))


def page(
    db: Connection, request: api.ListSchedulesRequest, now: datetime
) -> api.ListSchedulesResponse:
    rows, token = pagination.SCHEDULES.fetch(db, select(schedules), request)
    found = [_shown(db, _stored(row), row, now) for row in rows]
    return api.ListSchedulesResponse(schedules=found, next_page_token=token)


def by_outcome(db: Connection, schedule: Schedule, now: datetime) -> dict[str, list[str]]:
    """Group the names of a schedule's hosts by their latest job's verdict, or else its state."""
    targets = inventory.labelled(db, schedule.labels, now)
    planned = scheduled_jobs.targets(db, schedule, targets, now)
    latest = scheduled_jobs.latest(db, find(db, schedule.name).id, planned)
    outcomes = defaultdict(set)
    for target in planned:
        job = latest.get(target)
        word = NO_JOB if job is None else job.verdict if job.state == "finished" else job.state
        outcomes[target.host_id].add(word)
    found = defaultdict(list)
    for host in targets:
        found[min(outcomes[host.id], key=_OUTCOMES.index)].append(host.name)
    return found


def apply(
    db: Connection, request: api.ApplySchedulesRequest, now: datetime
) -> list[api.ScheduleChange]:
    """Apply all of the schedules or none, and return the changes in order of name."""
    locks.hold(db, locks.Lock.SUBMISSION)
    rows = {row.name: row for row in db.execute(select(schedules))}
    listed = Counter(schedule.name for schedule in request.schedules)
    pruned = rows.keys() - listed.keys() if request.prune else set()
    if len((rows.keys() | listed.keys()) - pruned) > MAX_SCHEDULES:
        raise InvalidInput(f"there can be at most {MAX_SCHEDULES} schedules")
    if unlisted := set(request.unpause) - listed.keys():
        raise InvalidInput(
            f"unpause names {quoted(min(unlisted))}, which is not among the schedules"
        )

    changes = {}
    for given in request.schedules:
        warnings = validation.check(db, given, now)
        if listed[given.name] > 1:
            raise InvalidInput(f"schedule {given.name}: name: it is given twice")
        if given.paused and given.name in request.unpause:
            raise InvalidInput(f"schedule {given.name}: paused: it is also named in unpause")
        row, wanted = rows.get(given.name), Schedule.FromString(_body(given))
        stays_paused = bool(row and row.paused and given.name not in request.unpause)
        wanted.paused = given.paused or stays_paused
        changes[given.name] = change = _change(db, row, wanted, now)
        change.warnings.extend(warnings)
    for name in pruned:
        shown = _shown(db, _stored(rows[name]), rows[name], now)
        changes[name] = api.ScheduleChange(schedule=shown, action=api.SCHEDULE_ACTION_DELETED)

    ordered = [changes[name] for name in sorted(changes)]
    if not request.dry_run:
        if any(change.fields for change in ordered) or pruned:
            _lock_hosts(db)
        for change in ordered:
            _carry_out(db, rows.get(change.schedule.name), change, now)
    return ordered


def pause(db: Connection, request: api.PauseScheduleRequest, now: datetime) -> Schedule:
    locks.hold(db, locks.Lock.SUBMISSION)
    row = find(db, request.name)
    wanted = _stored(row)
    wanted.paused = request.paused
    shown = _shown(db, wanted, row, now)
    db.execute(update(schedules).where(schedules.c.id == row.id), _columns(shown, row, now))
    return shown


def remove(db: Connection, name: str, now: datetime) -> Schedule:
    locks.hold(db, locks.Lock.SUBMISSION)
    row = find(db, name)
    _lock_hosts(db)
    _delete(db, row, now)
    return _shown(db, _stored(row), row, now)


def _change(
    db: Connection, row: AnyRow | None, wanted: Schedule, now: datetime
) -> api.ScheduleChange:
    change = api.ScheduleChange(schedule=_shown(db, wanted, row, now))
    if row is None:
        change.action = api.SCHEDULE_ACTION_CREATED
    elif fields := _differences(_stored(row), wanted):
        change.action, change.fields[:] = api.SCHEDULE_ACTION_UPDATED, fields
    else:
        change.action = api.SCHEDULE_ACTION_UNCHANGED
    return change


def _carry_out(
    db: Connection, row: AnyRow | None, change: api.ScheduleChange, now: datetime
) -> None:
    schedule = change.schedule
    if row is None:
        db.execute(insert(schedules), _columns(schedule, None, now))
    elif change.action == api.SCHEDULE_ACTION_DELETED:
        _delete(db, row, now)
    elif change.fields:
        db.execute(update(schedules).where(schedules.c.id == row.id), _columns(schedule, row, now))
        targets = inventory.labelled(db, schedule.labels, now)
        scheduled_jobs.revise(db, row.id, schedule, change.fields, targets, now)


def _delete(db: Connection, row: AnyRow, now: datetime) -> None:
    for job in scheduled_jobs.unfinished(db, row.id).values():
        transitions.end(db, job.id, "cancelled", f"schedule {row.name} was deleted", now)
    reruns = (jobs.c.state.in_(UNFINISHED), jobs.c.rerun_schedule_id == row.id)
    for job_id in db.scalars(select(jobs.c.id).where(*reruns)).all():
        transitions.end(db, job_id, "cancelled", f"schedule {row.name} was deleted", now)
    db.execute(delete(triggers).where(triggers.c.schedule_id == row.id))
    db.execute(delete(schedules).where(schedules.c.id == row.id))


def _lock_hosts(db: Connection) -> None:
    connections.lock_many(db, db.scalars(select(hosts.c.id)).all())


def _columns(schedule: Schedule, row: AnyRow | None, now: datetime) -> dict[str, Any]:
    changed = _differences(_stored(row), schedule) if row else []
    return {
        "name": schedule.name,
        "body": _body(schedule),
        "paused": schedule.paused,
        "next_tick": _next_tick(schedule, row, now),
        "since": now if not row or _ASKED.intersection(changed) else row.since,
    }


def _next_tick(schedule: Schedule, row: AnyRow | None, now: datetime) -> datetime | None:
    if schedule.paused:
        return None
    if row and not _TIMING.intersection(_differences(_stored(row), schedule)):
        # It may be due, and not yet fired.
        kept: datetime | None = row.next_tick
        return kept
    # Another collector's clock may be ahead of this one's.
    after = max(now, row.last_tick) if row and row.last_tick else now
    return schedule_limits.timetable(_body(schedule)).next_tick(after)


def _shown(db: Connection, schedule: Schedule, row: AnyRow | None, now: datetime) -> Schedule:
    """Return the schedule with its output fields, as they will be once it has replaced the row."""
    shown = Schedule(last_time=row.last_tick if row else None)
    shown.MergeFrom(schedule)
    shown.hosts = len(inventory.labelled(db, schedule.labels, now))
    tick = _next_tick(schedule, row, now)
    while tick and len(shown.next_times) < NEXT_TIMES:
        shown.next_times.add().FromDatetime(tick)
        tick = schedule_limits.timetable(_body(schedule)).next_tick(max(tick, now))
    return shown


def _stored(row: AnyRow) -> Schedule:
    schedule = Schedule.FromString(row.body)
    schedule.paused = row.paused
    return schedule


def _body(schedule: Schedule) -> bytes:
    plain = Schedule()
    plain.CopyFrom(schedule)
    for field in ("paused", "next_times", "last_time", "hosts"):
        plain.ClearField(field)
    # Seconds and nanoseconds of opposite signs have no JSON form.
    for duration in (plain.every, plain.deadline, plain.max_age, plain.spec.timeout):
        if duration.nanos:
            duration.FromNanoseconds(duration.ToNanoseconds())
    return plain.SerializeToString(deterministic=True)


def _differences(old: Schedule, new: Schedule) -> list[str]:
    names = [field.name for field in Schedule.DESCRIPTOR.fields]
    return [name for name in names if getattr(old, name) != getattr(new, name)]
