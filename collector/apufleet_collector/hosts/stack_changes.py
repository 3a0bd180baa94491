"""Each runtime's history of fingerprints, and the triggers that a change leaves for schedules.

The scheduler makes a trigger's jobs later: one may be running, and making jobs takes a lock that
must come before the host's.
"""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, insert, select, update

from apufleet import specs, stacks
from apufleet.v1.history_pb2 import StackChange
from apufleet.v1.host_pb2 import Host
from apufleet.v1.schedule_pb2 import Schedule
from apufleet_collector.db.database import insert_missing
from apufleet_collector.db.schema import fingerprints, hosts, schedules, stack_history, triggers

JOIN, STACK, TICK = "join", "stack", "tick"


class Step(NamedTuple):
    time: datetime
    runtime: str
    components: Mapping[str, str]
    # None for the first stack on record.
    changes: Sequence[StackChange] | None


def notice(
    db: Connection, host_id: int, host: Host, had: Collection[str], now: datetime, *, joined: bool
) -> None:
    """Record the stacks that are new on a locked host, and leave triggers for schedules.

    Each runtime is compared with the last stack on which it worked. `had` names those that the
    host had until now: for one that has been added, the first stack to work is a change too.
    """
    this = hosts.c.id == host_id
    added = {each.name: "" for each in host.runtimes if not joined and each.name not in had}
    before = added | db.execute(select(hosts.c.stacks).where(this)).scalar_one()
    digests = _digests(host)
    new = {name: digest for name, digest in digests.items() if before.get(name) != digest}
    if new or added:
        db.execute(update(hosts).where(this), {"stacks": before | new})
    for name in filter(None, new):
        stack = select(fingerprints.c.id).where(fingerprints.c.digest == new[name])
        entry = {"host_id": host_id, "runtime": name, "seen_at": now}
        db.execute(insert(stack_history).values(**entry, fingerprint_id=stack.scalar_subquery()))
    changed = new.keys() & before.keys()
    if not joined and not changed:
        return
    for row in db.execute(select(schedules).where(~schedules.c.paused)).all():
        schedule = Schedule.FromString(row.body)
        if any(host.labels.get(key) != value for key, value in schedule.labels.items()):
            continue
        if joined and schedule.on_join:
            add_trigger(db, row.id, host_id, JOIN, now)
        if schedule.on_stack_change:
            for name in _concerned(schedule.spec.runtime, host, changed):
                add_trigger(db, row.id, host_id, STACK, now, name)


def add_trigger(
    db: Connection, schedule_id: int, host_id: int, cause: str, now: datetime, runtime: str = ""
) -> None:
    row = {"schedule_id": schedule_id, "host_id": host_id, "cause": cause, "created_at": now}
    db.execute(insert_missing(db, triggers), row | {"runtime": runtime})


def of_host(db: Connection, host_id: int) -> list[Step]:
    """Return the steps in a host's history of stacks, newest first."""
    own = stack_history.alias("own")
    earlier = select(fingerprints.c.components).join_from(own, fingerprints)
    earlier = earlier.where(own.c.host_id == host_id, own.c.runtime == stack_history.c.runtime)
    earlier = earlier.where(own.c.id < stack_history.c.id).order_by(own.c.id.desc()).limit(1)
    before = earlier.correlate(stack_history).scalar_subquery().label("before")
    rows = db.execute(
        select(stack_history.c.seen_at, stack_history.c.runtime, fingerprints.c.components, before)
        .join_from(stack_history, fingerprints)
        .where(stack_history.c.host_id == host_id)
        .order_by(stack_history.c.id.desc())
    )
    return [
        Step(
            r.seen_at,
            r.runtime,
            r.components,
            r.before and stacks.differences(r.before, r.components),
        )
        for r in rows
    ]


def _concerned(asked: str, host: Host, changed: set[str]) -> set[str]:
    """Name the changed runtimes that a schedule may run in. The scheduler sees if it does."""
    if not asked:
        # Another runtime may have become the first.
        return {name or host.runtimes[0].name for name in changed}
    return changed - {""} if specs.means_all(asked, host.runtimes) else changed & {asked}


def _digests(host: Host) -> dict[str, str]:
    """Return the digests of working runtimes, by name. The first is under "" too."""
    named = [(each.name, each) for each in host.runtimes] + [("", r) for r in host.runtimes[:1]]
    return {
        name: runtime.fingerprint.digest
        for name, runtime in named
        if runtime.fingerprint.digest and not runtime.problem
    }
