"""Brings back the times that a clock which was ahead has left, and that would hold work up.

Only what says when to act next is changed, and passes lose their time, so that they do not turn
recent when it comes. History stays as it was stamped, since the present clock may be the wrong one.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import Column, ColumnElement, Connection, select, true, update

from apufleet.errors import InvalidInput
from apufleet.policy.standings import undated
from apufleet_collector.db import locks
from apufleet_collector.db.schema import (
    AnyRow,
    attempts,
    hosts,
    jobs,
    receivers,
    schedules,
    standings,
    troubles,
)
from apufleet_collector.findings import standing_rows
from apufleet_collector.findings.standing_rows import StandingRow
from apufleet_collector.hosts import connections
from apufleet_collector.jobs import schedule_limits
from apufleet_collector.maintenance.retention import UNSET

# Collectors' clocks may differ by this much.
SKEW = timedelta(minutes=1)
# A clock that is only set to another time zone is never so far off, and costs no host its pass.
_FAR = timedelta(days=1)

log = logging.getLogger(__name__)


class _Stamp(NamedTuple):
    """A column that holds a time that has been, and those that were reckoned from it."""

    column: Column[Any]
    following: Sequence[Column[Any]] = ()
    among: ColumnElement[bool] = true()


_QUEUED = jobs.c.state == "queued"
_STAMPS = (
    _Stamp(schedules.c.last_tick),
    _Stamp(schedules.c.since),
    _Stamp(hosts.c.last_seen_at, among=hosts.c.connected),
    _Stamp(attempts.c.started_at, [attempts.c.due_at], attempts.c.outcome.is_(None)),
    _Stamp(jobs.c.served_at, among=_QUEUED),
    _Stamp(receivers.c.added_at),
    _Stamp(troubles.c.ended_at, [troubles.c.due_at]),
    _Stamp(troubles.c.began_at),
    _Stamp(troubles.c.told_at),
)


def are_stored(db: Connection, now: datetime) -> bool:
    if now < UNSET:
        return False
    return bool(_far_ticks(db, now)) or any(_ahead(db, stamp, now) for stamp in _STAMPS)


def bring_back(db: Connection, now: datetime) -> None:
    locks.hold(db, locks.Lock.SUBMISSION)
    locks.hold(db, locks.Lock.NOTIFICATIONS)
    connections.lock_many(db, db.scalars(select(hosts.c.id)).all())
    log.warning("a clock has gone back; times after %s are brought back", f"{now:%F %R %Z}")
    for schedule_id, tick in _far_ticks(db, now).items():
        db.execute(update(schedules).where(schedules.c.id == schedule_id), {"next_tick": tick})
    for stamp in _STAMPS:
        table = stamp.column.table
        for row in _ahead(db, stamp, now):
            stored = row._mapping
            error = stored[stamp.column] - now
            values = {
                each.name: stored[each] and stored[each] - error
                for each in (stamp.column, *stamp.following)
            }
            own = (key == stored[key] for key in table.primary_key)
            db.execute(update(table).where(*own), values)


def undate_passes(db: Connection, now: datetime) -> None:
    """Call this only once the clock has had time to be set, since it cannot be undone."""
    if now < UNSET or not _undated_rows(db, now):
        return
    connections.lock_many(db, db.scalars(select(hosts.c.id)).all())
    standing_rows.write(db, _undated_rows(db, now))


def _ahead(db: Connection, stamp: _Stamp, now: datetime) -> Sequence[AnyRow]:
    query = select(*stamp.column.table.primary_key, stamp.column, *stamp.following)
    return db.execute(query.where(stamp.among, stamp.column > now + SKEW)).all()


def _undated_rows(db: Connection, now: datetime) -> list[StandingRow]:
    """Return those that change. Each is read, since a later run renews `checked_at`."""
    found = []
    # One that has no `standing` is from the first release, and yet to be worked out.
    for row in db.execute(select(standings).where(standings.c.standing.is_not(None))):
        stored = standing_rows.unpack(row)
        if (changed := undated(stored, (now + _FAR).timestamp())) != stored:
            found.append(replace(StandingRow.of(row), standing=changed))
    return found


def _far_ticks(db: Connection, now: datetime) -> dict[int, datetime | None]:
    """Return the right next tick of each schedule that would skip one."""
    found = {}
    for row in db.execute(select(schedules).where(schedules.c.next_tick > now + SKEW)):
        try:
            timetable = schedule_limits.timetable(row.body)
        except InvalidInput:
            # Such as a zone that only another collector knows.
            continue
        if row.next_tick > (timetable.next_tick(now + SKEW) or row.next_tick):
            found[row.id] = timetable.next_tick(now)
    return found
