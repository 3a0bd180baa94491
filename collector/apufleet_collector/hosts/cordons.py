"""Stopping and resuming the scheduled work of hosts."""

from datetime import datetime

from sqlalchemy import Connection, select, update

from apufleet.errors import InvalidInput
from apufleet.v1.fleet_pb2 import CordonHostsRequest
from apufleet.v1.host_pb2 import Host
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import hosts
from apufleet_collector.hosts import connections, inventory

MAX_REASON = 500

_ALL = select(hosts.c.id, hosts.c.cordon_reason).where(hosts.c.cordon_reason.is_not(None))


def change(db: Connection, request: CordonHostsRequest, now: datetime) -> list[Host]:
    reason = request.reason.strip()
    if len(reason) > MAX_REASON or not reason.isprintable():
        raise InvalidInput(f"the reason must be one line of at most {MAX_REASON} characters")
    ids = [row.id for row in inventory.selected(db, request.hosts)]
    connections.lock_many(db, ids)
    query = update(hosts).values(cordon_reason=reason if request.cordoned else None)
    for batch in batches(ids):
        db.execute(query.where(hosts.c.id.in_(batch)))
    return inventory.several(db, ids, now)


def reasons(db: Connection) -> dict[int, str]:
    """Return the reason of each cordoned host, by host id."""
    return {row.id: row.cordon_reason for row in db.execute(_ALL)}


def reason(db: Connection, host_id: int) -> str | None:
    found: str | None = db.scalar(select(hosts.c.cordon_reason).where(hosts.c.id == host_id))
    return found
