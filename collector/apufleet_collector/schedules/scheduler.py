"""Turning ticks, changes of hosts and operators' requests into jobs.

Any collector may try at any time: under the submission lock, the first finds the work and the
others find it done.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from sqlalchemy import Connection, bindparam, delete, exists, insert, select, update

from apufleet.errors import NotFound
from apufleet.v1.fleet_pb2 import RunScheduleRequest
from apufleet.v1.job_pb2 import Job
from apufleet.v1.schedule_pb2 import Schedule
from apufleet_collector.db import interning, locks
from apufleet_collector.db.schema import (
    AnyRow,
    attempts,
    case_rows,
    fingerprints,
    hosts,
    jobs,
    schedules,
    submissions,
    triggers,
)
from apufleet_collector.hosts import connections, inventory, stack_changes
from apufleet_collector.jobs import listing, schedule_limits, submission, transitions
from apufleet_collector.schedules import definitions, scheduled_jobs
from apufleet_collector.schedules.scheduled_jobs import Target

# A tick that is fired later than this was missed, and its deadline counts from the firing.
_PUNCTUAL = timedelta(seconds=5)
# A part-done job outlives ticks while it moves, since a host's gaps may be rarer than they are.
_PATIENCE = timedelta(days=2)

_RUNNING = exists().where(
    jobs.c.schedule_id == triggers.c.schedule_id,
    jobs.c.host_id == triggers.c.host_id,
    (triggers.c.runtime == "") | (jobs.c.runtime == triggers.c.runtime),
    jobs.c.ended_at.is_(None),
    jobs.c.state == "running",
)
_READY_TRIGGERS = (
    select(triggers)
    .join_from(triggers, hosts)
    .join(schedules, schedules.c.id == triggers.c.schedule_id)
    .where(inventory.online(), ~schedules.c.paused, ~_RUNNING)
)
_DUE = (
    select(schedules.c.id)
    .where(schedules.c.next_tick <= bindparam("now"))
    .union(_READY_TRIGGERS.with_only_columns(triggers.c.schedule_id))
)
_DROP = delete(triggers).where(*(key == bindparam(f"{key.name}_") for key in triggers.primary_key))


def due(db: Connection, now: datetime) -> Sequence[int]:
    """Return the schedules that have something to fire."""
    return db.scalars(_DUE, {"now": now, **inventory.online_params(now)}).all()


def fire(db: Connection, schedule_id: int, now: datetime) -> None:
    locks.hold(db, locks.Lock.SUBMISSION)
    stored = db.execute(select(schedules).where(schedules.c.id == schedule_id)).first()
    if stored and stored.next_tick and stored.next_tick <= now:
        _tick(db, stored, now)
    elif stored:
        _fire_triggers(db, stored, now)


def run_now(db: Connection, request: RunScheduleRequest, now: datetime, by: str = "") -> list[Job]:
    """Fire a schedule on request, and return its jobs. A repeated request gets the first's jobs."""
    locks.hold(db, locks.Lock.SUBMISSION)
    digest = interning.digest(b"run " + request.SerializeToString(deterministic=True))
    if first := submission.earlier(db, request.request_id, digest):
        return _by_host(db, first.job_ids, now)
    stored = definitions.find(db, request.name)
    schedule = Schedule.FromString(stored.body)
    targets, waiting = _lock_all(db, stored, now)
    if not targets:
        raise NotFound(
            f"schedule {stored.name} selects no host: {inventory.why_none(db, schedule.labels)}"
        )
    deadline = scheduled_jobs.deadline(schedule, now)
    planned = scheduled_jobs.plan(db, schedule, targets, now)
    for job in (waiting[target] for target in planned if target in waiting):
        transitions.change(db, job.id, forced=True, deadline=deadline)
    free = {target: job for target, job in planned.items() if target not in waiting}
    scheduled_jobs.make(db, stored, free, now, forced=True, lapses=True, created_by=by or None)
    serving = scheduled_jobs.latest(db, stored.id, planned)
    job_ids = [job.id for job in serving.values()]
    request_row = {"request_id": request.request_id or None, "request_digest": digest}
    db.execute(insert(submissions), {**request_row, "created_at": now, "job_ids": job_ids})
    return _by_host(db, job_ids, now)


def _tick(db: Connection, stored: AnyRow, now: datetime) -> None:
    """Fire the latest tick. Any before it were missed, and this one stands for them."""
    timetable = schedule_limits.timetable(stored.body)
    tick = timetable.last_tick(now, stored.next_tick) or stored.next_tick
    db.execute(
        update(schedules).where(schedules.c.id == stored.id),
        {"last_tick": tick, "next_tick": timetable.next_tick(now)},
    )
    targets, waiting = _lock_all(db, stored, now)
    since = min(stored.last_tick or now, now - _PATIENCE)
    lapsed = {
        target: job.id
        for target, job in waiting.items()
        if job.lapses and not job.deadline and (listing.untouched(job) or _stalled(db, job, since))
        # After a clock has gone back, this may be the very tick that made the job.
        if not (job.tick and job.tick >= tick)
    }
    transitions.expire_jobs(db, list(lapsed.values()), "the next tick", now)
    schedule = Schedule.FromString(stored.body)
    planned = scheduled_jobs.plan(db, schedule, targets, now)
    free = [target for target in planned if target in lapsed or target not in waiting]

    # One expired job shows that a host is away. The ticks after it wait as one trigger.
    away = {host.id: host.last_seen_at for host in targets if not host.online}
    last = scheduled_jobs.latest(db, stored.id, (each for each in free if each.host_id in away))
    owed = {
        job.host_id
        for job in last.values()
        if job.state == "expired" and job.ended_at > away[job.host_id]
    }
    db.execute(
        delete(triggers).where(
            triggers.c.schedule_id == stored.id, triggers.c.cause == stack_changes.TICK
        )
    )
    for host_id in owed:
        stack_changes.add_trigger(db, stored.id, host_id, stack_changes.TICK, now)

    start = tick if now - tick <= _PUNCTUAL else now
    deadline = scheduled_jobs.deadline(schedule, start)
    present = {target: planned[target] for target in free if target.host_id not in owed}
    scheduled_jobs.make(db, stored, present, now, tick=tick, lapses=True, deadline=deadline)


def _stalled(db: Connection, job: AnyRow, since: datetime) -> bool:
    """Whether a part-done job is waiting, and has finished no case since then."""
    progress = exists().where(
        attempts.c.job_id == job.id,
        attempts.c.ended_at > since,
        case_rows.c.attempt_id == attempts.c.id,
    )
    return job.state == "queued" and not db.scalar(select(progress))


def _fire_triggers(db: Connection, stored: AnyRow, now: datetime) -> None:
    """Give a job to each runtime that is owed one and can now have it."""
    ready = _READY_TRIGGERS.where(triggers.c.schedule_id == stored.id)
    seen = inventory.online_params(now)
    locked = {trigger.host_id for trigger in db.execute(ready, seen)}
    connections.lock_many(db, locked)
    # Read again, since a job may have started before its host was locked.
    fired = [trigger for trigger in db.execute(ready, seen).all() if trigger.host_id in locked]
    if not fired:
        return
    keys = triggers.primary_key.columns.keys()
    db.execute(_DROP, [{f"{key}_": getattr(trigger, key) for key in keys} for trigger in fired])

    schedule = Schedule.FromString(stored.body)
    selected = [host for host in inventory.labelled(db, schedule.labels, now) if host.id in locked]
    planned = scheduled_jobs.plan(db, schedule, selected, now)
    owed = _causes(fired, planned)
    last = scheduled_jobs.latest(db, stored.id, owed)
    ticked, changed = {}, {}
    for target, causes in owed.items():
        job, only_tick = last.get(target), causes.keys() == {stack_changes.TICK}
        if job and not job.ended_at:
            # It will run on the new stack, from the start if need be.
            lapses, deadline = job.lapses and only_tick, scheduled_jobs.deadline(schedule, now)
            # The runtime may now provide something else, and so have other checks.
            renewed = planned[target] if listing.untouched(job) else {}
            transitions.change(db, job.id, lapses=lapses, deadline=deadline, **renewed)
        elif only_tick:
            ticked[target] = planned[target]
        elif not (job and _has_checked(db, job, causes)):
            changed[target] = planned[target]
    scheduled_jobs.make(db, stored, ticked, now, tick=stored.last_tick, lapses=True)
    scheduled_jobs.make(db, stored, changed, now)


def _causes(
    fired: Sequence[AnyRow], planned: scheduled_jobs.Plan
) -> dict[Target, dict[str, datetime]]:
    """Return the planned jobs that these triggers call for, with each cause and its time."""
    by_host = defaultdict(list)
    for trigger in sorted(fired, key=lambda trigger: trigger.created_at):
        by_host[trigger.host_id].append(trigger)
    found: dict[Target, dict[str, datetime]] = defaultdict(dict)
    for target, job in planned.items():
        for trigger in by_host[target.host_id]:
            if trigger.runtime in ("", target.runtime) or scheduled_jobs.is_refusal(job):
                found[target][trigger.cause] = trigger.created_at
    return found


def _has_checked(db: Connection, job: AnyRow, owed: Mapping[str, datetime]) -> bool:
    """Whether a job that finished since the change has already run on the new stack."""
    if job.state != "finished" or job.ended_at < max(owed.values()):
        return False
    ran_on = db.scalar(
        select(fingerprints.c.digest)
        .select_from(attempts.join(fingerprints))
        .where(attempts.c.job_id == job.id, ~attempts.c.superseded)
        .limit(1)
    )
    stacks = db.execute(select(hosts.c.stacks).where(hosts.c.id == job.host_id)).scalar_one()
    return ran_on is not None and ran_on == stacks.get(job.runtime)


def _lock_all(
    db: Connection, stored: AnyRow, now: datetime
) -> tuple[Sequence[AnyRow], dict[Target, AnyRow]]:
    """Lock the hosts and expire late jobs. Returns the selected hosts and the unfinished jobs."""
    targets = inventory.labelled(db, Schedule.FromString(stored.body).labels, now)
    busy = {target.host_id for target in scheduled_jobs.unfinished(db, stored.id)}
    connections.lock_many(db, busy | {host.id for host in targets})
    waiting = scheduled_jobs.unfinished(db, stored.id)
    late = [
        job.id
        for job in waiting.values()
        if job.state == "queued" and job.deadline and job.deadline <= now
    ]
    transitions.expire_jobs(db, late, "its deadline", now)
    return targets, scheduled_jobs.unfinished(db, stored.id) if late else waiting


def _by_host(db: Connection, job_ids: Sequence[int], now: datetime) -> list[Job]:
    return sorted(listing.summaries(db, job_ids, now), key=lambda job: job.host)
