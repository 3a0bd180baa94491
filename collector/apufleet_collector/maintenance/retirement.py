"""Deleting a host for good, a piece at a time. One that is interrupted can be begun again."""

from datetime import datetime

from sqlalchemy import Connection, delete, literal

from apufleet.errors import Conflict
from apufleet_collector.access import tokens
from apufleet_collector.db import locks
from apufleet_collector.db.schema import findings, hosts, jobs, kernel_events
from apufleet_collector.hosts import connections, inventory
from apufleet_collector.maintenance import retention

_PLENTIFUL = ((jobs, retention.JOB_WEIGHT), (kernel_events, literal(1)), (findings, literal(1)))


def begin(db: Connection, name: str, now: datetime) -> None:
    """Revoke its credential first, so that it cannot come back to half a history."""
    _lock_offline(db, name, now)
    tokens.end_of_host(db, name, now)


def remove_some(db: Connection, name: str, now: datetime) -> bool:
    """Returns whether that was the last of it."""
    host_id = _lock_offline(db, name, now)
    for table, weight in _PLENTIFUL:
        if rows := retention.piece(db, table, weight, table.c.host_id == host_id):
            db.execute(delete(table).where(table.c.id.in_([row.id for row in rows])))
            return False
    db.execute(delete(hosts).where(hosts.c.id == host_id))
    return True


def _lock_offline(db: Connection, name: str, now: datetime) -> int:
    locks.hold(db, locks.Lock.SUBMISSION)
    host_id: int = inventory.find(db, name).id
    connections.lock(db, host_id)
    if inventory.get(db, name, now).online:
        raise Conflict(f"{name} is online; stop its agent first")
    return host_id
