"""Writing hosts: who is connected, under which epoch, and what each says about itself."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select, update

from apufleet.errors import ApufleetError, Conflict
from apufleet.v1.agent_pb2 import Hello
from apufleet.v1.host_pb2 import Host
from apufleet_collector.readiness import Status
from apufleet_collector.store import documents, interning, triggers
from apufleet_collector.store.database import batches, insert_missing
from apufleet_collector.store.hosts import online
from apufleet_collector.store.schema import hosts, labels, runtimes
from apufleet_collector.store.words import RUNTIME_KINDS

JUST_CONNECTED = Status("its agent has only just connected")

# FOR NO KEY UPDATE, which does not hold up a submission that refers to the host.
_LOCK = select(hosts.c.epoch).where(hosts.c.id == bindparam("host")).with_for_update(key_share=True)


class Replaced(ApufleetError):
    """The host has connected again, so this stream speaks for it no longer."""

    def __init__(self) -> None:
        super().__init__("a newer stream from this host has replaced this one")


@dataclass(frozen=True, order=True)
class Seat:
    """One connection of one host."""

    host_id: int
    epoch: int


@dataclass(frozen=True)
class Sighting:
    at: datetime
    connected: bool
    status: Status


def lock(db: Connection, host_id: int) -> int:
    """Lock the host's row, as every change to its jobs does first. Returns its epoch."""
    epoch: int = db.execute(_LOCK, {"host": host_id}).scalar_one()
    return epoch


def lock_many(db: Connection, host_ids: Iterable[int]) -> None:
    """Rows are locked in one order everywhere, so call this once in a transaction."""
    query = select(hosts.c.id).order_by(hosts.c.id).with_for_update(key_share=True)
    for batch in batches(sorted(host_ids)):
        db.execute(query.where(hosts.c.id.in_(batch))).all()


def lock_seat(db: Connection, seat: Seat) -> None:
    if lock(db, seat.host_id) != seat.epoch:
        raise Replaced


def admit(db: Connection, hello: Hello, address: str, now: datetime) -> Seat:
    """Register the host or take its row over, and raise its epoch. The row stays locked."""
    name = hello.host.name
    values = {
        "agent_id": hello.agent_id,
        "connected": True,
        **vars(JUST_CONNECTED),
        "last_seen_at": now,
        "address": address,
        "catalogue_id": interning.catalogue_id(db, hello.catalogue),
        **_description(hello.host),
    }
    query = select(hosts, online(now).label("online")).where(hosts.c.name == name)
    query = query.with_for_update(key_share=True)
    if not (row := db.execute(query).first()):
        first = {"name": name, "epoch": 0, "first_seen_at": now, "stacks": {}}
        db.execute(insert_missing(db, hosts), values | first)
        row = db.execute(query).one()
    if row.online and row.agent_id != hello.agent_id:
        raise Conflict(
            f"another agent, at {row.address}, is connected as {name}; "
            "give this one a --name of its own"
        )
    db.execute(update(hosts).where(hosts.c.id == row.id), values | {"epoch": row.epoch + 1})
    _replace_parts(db, row.id, hello.host)
    triggers.notice(db, row.id, hello.host, now, joined=row.epoch == 0)
    return Seat(row.id, row.epoch + 1)


def describe(db: Connection, seat: Seat, host: Host, now: datetime) -> None:
    lock_seat(db, seat)
    db.execute(update(hosts).where(hosts.c.id == seat.host_id), _description(host))
    _replace_parts(db, seat.host_id, host)
    triggers.notice(db, seat.host_id, host, now, joined=False)


def record(db: Connection, sightings: dict[Seat, Sighting]) -> set[Seat]:
    """Store a batch of heartbeats and departures. Returns the seats that have been replaced."""
    seats = sorted(sightings)  # Rows are locked in one order everywhere.
    db.execute(
        update(hosts).where(hosts.c.id == bindparam("host"), hosts.c.epoch == bindparam("seat")),
        [
            {
                "host": seat.host_id,
                "seat": seat.epoch,
                "last_seen_at": sightings[seat].at,
                "connected": sightings[seat].connected,
                **vars(sightings[seat].status),
            }
            for seat in seats
        ],
    )
    return set(seats) - set(_current(db, [seat.host_id for seat in seats]))


def disconnect_all(db: Connection) -> None:
    """For a collector that starts and knows that it is the only one."""
    db.execute(update(hosts).where(hosts.c.connected).values(connected=False))


def _current(db: Connection, host_ids: list[int]) -> Iterable[Seat]:
    for batch in batches(host_ids):
        for row in db.execute(select(hosts.c.id, hosts.c.epoch).where(hosts.c.id.in_(batch))):
            yield Seat(row.id, row.epoch)


def _description(host: Host) -> dict[str, Any]:
    return {
        "metrics_address": host.metrics_address,
        "agent_version": host.agent_version,
        "simulated": host.simulated,
        "gpus": [documents.dump(gpu) for gpu in host.gpus],
    }


def _replace_parts(db: Connection, host_id: int, host: Host) -> None:
    stacks = interning.fingerprint_ids(db, (runtime.fingerprint for runtime in host.runtimes))
    label_rows = [{"name": name, "value": value} for name, value in host.labels.items()]
    runtime_rows = [
        {
            "position": position,
            "name": runtime.name,
            "kind": RUNTIME_KINDS.word(runtime.kind),
            "source": runtime.source,
            "device": runtime.device,
            "fingerprint_id": stacks.get(runtime.fingerprint.digest),
            "problem": runtime.problem,
        }
        for position, runtime in enumerate(host.runtimes)
    ]
    for table, rows in ((labels, label_rows), (runtimes, runtime_rows)):
        db.execute(delete(table).where(table.c.host_id == host_id))
        if rows:
            db.execute(insert(table).values(host_id=host_id), rows)
