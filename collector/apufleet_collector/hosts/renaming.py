"""Giving a host another name, and knowing its agent by the old one until that has learnt it."""

from datetime import datetime

from sqlalchemy import Connection, select, update

from apufleet.errors import Conflict, Denied
from apufleet.names import check_name
from apufleet.v1.access_pb2 import RenameHostRequest
from apufleet_collector.db import locks
from apufleet_collector.db.database import insert_missing
from apufleet_collector.db.schema import former_names, hosts, quarantines, tokens
from apufleet_collector.hosts import connections, inventory


def rename(db: Connection, request: RenameHostRequest, now: datetime) -> str:
    """Return the name under which a replaced host now waits to be deleted, if there is one."""
    locks.hold(db, locks.Lock.SUBMISSION)
    old, new = request.name, check_name("host", request.new_name)
    host = inventory.find(db, old)
    other = db.scalar(select(hosts.c.id).where(hosts.c.name == new))
    if other == host.id:
        return ""
    connections.lock_many(db, filter(None, (host.id, other)))
    replaced = ""
    if other:
        if not request.replace:
            raise Conflict(
                f"there is a host {new} already. If it is {old} under its new name, --replace "
                f"deletes it and gives its agent the history of {old}"
            )
        if inventory.get(db, old, now).online:
            raise Conflict(f"{old} is online, so {new} is another machine")
        _set_name(db, other, replaced := f"replaced-{other}-{now:%Y%m%d%H%M%S}")
    # The credential of the machine that is to have the name stays, and the other ends.
    ending = update(tokens).where(tokens.c.host == (old if other else new))
    db.execute(ending.values(host=None, revoked=True, ends_at=now))
    db.execute(update(tokens).where(tokens.c.host == old).values(host=new, name=new))
    db.execute(update(quarantines).where(quarantines.c.host == old).values(host=new))
    db.execute(insert_missing(db, former_names), {"name": old, "host_id": host.id})
    _set_name(db, host.id, new)
    return replaced


def present_name(db: Connection, said: str, agent_id: str, enrolled: str | None) -> str:
    """Return the host that an agent speaks for. `enrolled` is that of its credential, if any."""
    query = select(*hosts.c["name", "agent_id"]).join_from(former_names, hosts)
    renamed = db.execute(query.where(former_names.c.name == said)).all()
    if enrolled is None:
        return next((str(each.name) for each in renamed if each.agent_id == agent_id), said)
    if enrolled not in (said, *(each.name for each in renamed)):
        raise Denied(f"this credential speaks for {enrolled}, and not for {said}")
    return enrolled


def _set_name(db: Connection, host_id: int, name: str) -> None:
    """A new epoch ends its stream, at any collector, and the agent connects again."""
    values = {"name": name, "epoch": hosts.c.epoch + 1, "connected": False, "digest": None}
    db.execute(update(hosts).where(hosts.c.id == host_id).values(values))
