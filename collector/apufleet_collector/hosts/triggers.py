"""Noting that a host has joined or changed its stack, for the schedules that fire on that.

The jobs are made later, in `firing`: one may be running, and making jobs takes a lock that must
come before the host's.
"""

from datetime import datetime

from sqlalchemy import Connection, select, update

from apufleet.v1.host_pb2 import Host
from apufleet.v1.schedule_pb2 import Schedule
from apufleet_collector.db.database import insert_missing
from apufleet_collector.db.schema import hosts, schedules, triggers
from apufleet_collector.hosts import stack_history

JOIN, STACK, TICK = "join", "stack", "tick"


def notice(db: Connection, host_id: int, host: Host, now: datetime, *, joined: bool) -> None:
    """Compare a locked host with the last stack on which each of its runtimes worked."""
    this = hosts.c.id == host_id
    before = db.execute(select(hosts.c.stacks).where(this)).scalar_one()
    stacks = _stacks(host)
    if before | stacks != before:
        db.execute(update(hosts).where(this), {"stacks": before | stacks})
        new = {
            name: digest for name, digest in stacks.items() if name and before.get(name) != digest
        }
        stack_history.record(db, host_id, new, now)
    changed = {name for name, digest in stacks.items() if before.get(name, digest) != digest}
    if not joined and not changed:
        return
    for row in db.execute(select(schedules).where(~schedules.c.paused)).all():
        schedule = Schedule.FromString(row.body)
        if any(host.labels.get(key) != value for key, value in schedule.labels.items()):
            continue
        if joined and schedule.on_join:
            add(db, row.id, host_id, JOIN, now)
        if schedule.on_stack_change and schedule.spec.runtime in changed:
            add(db, row.id, host_id, STACK, now)


def add(db: Connection, schedule_id: int, host_id: int, cause: str, now: datetime) -> None:
    row = {"schedule_id": schedule_id, "host_id": host_id, "cause": cause, "created_at": now}
    db.execute(insert_missing(db, triggers), row)


def _stacks(host: Host) -> dict[str, str]:
    """Digests by runtime. As in a spec, the empty name stands for the default."""
    named = [(each.name, each) for each in host.runtimes] + [("", r) for r in host.runtimes[:1]]
    return {
        name: runtime.fingerprint.digest
        for name, runtime in named
        if runtime.fingerprint.digest and not runtime.problem
    }
