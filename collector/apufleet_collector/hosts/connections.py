"""Writing hosts: who is connected, under which epoch, and what each says about itself."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select, update

from apufleet.errors import ApufleetError
from apufleet.v1.agent_pb2 import Hello
from apufleet.v1.host_pb2 import Host
from apufleet_collector.db import bulk, columns, interning
from apufleet_collector.db.columns import RUNTIME_KINDS
from apufleet_collector.db.database import batches, insert_missing
from apufleet_collector.db.schema import hosts, runtimes
from apufleet_collector.hosts import labelling, news, rivals, stack_changes
from apufleet_collector.hosts.inventory import online, online_params
from apufleet_collector.hosts.rivals import Machine, Rivalry
from apufleet_collector.policy.eligibility import AgentState

JUST_CONNECTED = AgentState("its agent has only just connected")

# FOR NO KEY UPDATE, which does not hold up a submission that refers to the host.
_LOCK = select(hosts.c.epoch).where(hosts.c.id == bindparam("host")).with_for_update(key_share=True)
_LOCK_MANY = (
    select(hosts.c.id, hosts.c.epoch)
    .where(hosts.c.id.in_(bindparam("hosts", expanding=True)))
    .order_by(hosts.c.id)
    .with_for_update(key_share=True)
)
_LOCK_FREE = (
    select(hosts.c.name)
    .where(hosts.c.name.in_(bindparam("names", expanding=True)))
    .with_for_update(key_share=True, skip_locked=True)
)
_BY_NAME = (
    select(*hosts.c["id", "epoch", "agent_id", "instance", "address", "digest", "rivalry"])
    .add_columns(hosts.c.last_seen_at, online().label("online"))
    .where(hosts.c.name == bindparam("host"))
    .with_for_update(key_share=True)
)
_RUNTIME_NAMES = select(runtimes.c.name).where(runtimes.c.host_id == bindparam("host"))
_UPDATE = update(hosts).where(hosts.c.id == bindparam("host"))


class Replaced(ApufleetError):
    """The host has connected again, so this stream no longer speaks for it."""

    def __init__(self) -> None:
        super().__init__("a newer stream from this host has replaced this one")


@dataclass(frozen=True, order=True)
class HostEpoch:
    """One connection of one host."""

    host_id: int
    epoch: int


@dataclass(frozen=True)
class Heartbeat:
    at: datetime
    connected: bool
    status: AgentState


def lock(db: Connection, host_id: int) -> int:
    """Lock the host's row, as every change to its jobs does first. Returns its epoch."""
    epoch: int = db.execute(_LOCK, {"host": host_id}).scalar_one()
    return epoch


def lock_many(db: Connection, host_ids: Iterable[int]) -> dict[int, int]:
    """Lock hosts' rows and return their epochs. Call it once: all rows are locked in one order."""
    return {
        host_id: epoch
        for batch in batches(sorted(host_ids))
        for host_id, epoch in db.execute(_LOCK_MANY, {"hosts": batch}).all()
    }


def lock_free(db: Connection, names: Collection[str]) -> set[str]:
    """Lock the hosts that need no waiting, and return their names. On SQLite that is all."""
    if db.dialect.name != "postgresql":
        return set(names)
    return set(db.scalars(_LOCK_FREE, {"names": list(names)}))


def lock_epoch(db: Connection, host_epoch: HostEpoch) -> None:
    if lock(db, host_epoch.host_id) != host_epoch.epoch:
        raise Replaced


def admit(db: Connection, hello: Hello, address: str, now: datetime) -> HostEpoch:
    """Register the host or take its row over, and raise its epoch. The row stays locked."""
    name = hello.host.name
    values = {
        "agent_id": hello.agent_id,
        "instance": hello.instance,
        "connected": True,
        **_columns(JUST_CONNECTED),
        "last_seen_at": now,
        "address": address,
        "catalogue_id": interning.catalogue_id(db, hello.catalogue),
    }
    asked = {"host": name, **online_params(now)}
    if not (row := db.execute(_BY_NAME, asked).first()):
        first = {"name": name, "epoch": 0, "first_seen_at": now, "stacks": {}, "attention": ""}
        db.execute(insert_missing(db, hosts), values | first | _description(hello.host))
        row = db.execute(_BY_NAME, asked).one()
    values["rivalry"] = rivals.admit(
        name,
        Machine(row.agent_id, row.instance, row.address),
        row.last_seen_at if row.online and row.epoch else None,
        Machine(hello.agent_id, hello.instance, address),
        Rivalry.load(row.rivalry, now),
        now,
    ).dump()
    bulk.update(db, hosts, ("id",), [values | {"id": row.id, "epoch": row.epoch + 1}])
    # Skipping an unchanged description saves most writes when a whole fleet reconnects.
    if row.digest != _digest(hello.host):
        _describe(db, row.id, hello.host, now, joined=row.epoch == 0)
    return HostEpoch(row.id, row.epoch + 1)


def note_rival(db: Connection, name: str, rivalry: Rivalry) -> None:
    db.execute(update(hosts).where(hosts.c.name == name), {"rivalry": rivalry.dump()})


def describe(db: Connection, host_epoch: HostEpoch, host: Host, now: datetime) -> None:
    lock_epoch(db, host_epoch)
    _describe(db, host_epoch.host_id, host, now, joined=False)


def record(db: Connection, heartbeats: dict[HostEpoch, Heartbeat]) -> set[HostEpoch]:
    """Store a batch of heartbeats and departures. Returns the epochs that have been replaced."""
    epochs = lock_many(db, {host_epoch.host_id for host_epoch in heartbeats})
    replaced = {each for each in heartbeats if epochs.get(each.host_id) != each.epoch}
    rows = [
        {"id": each.host_id, "last_seen_at": beat.at, "connected": beat.connected}
        | _columns(beat.status)
        for each, beat in heartbeats.items()
        if each not in replaced
    ]
    _note_faults(db, [row for row in rows if _is_faulty(row)])
    for heard in (True, False):
        bulk.update(db, hosts, ("id",), [row for row in rows if ("attention" in row) == heard])
    return replaced


def disconnect_all(db: Connection) -> None:
    """Set every host offline. This is for a collector that starts and is the only one."""
    db.execute(update(hosts).where(hosts.c.connected).values(connected=False))


def _is_faulty(row: Mapping[str, Any]) -> bool:
    """Whether a host's agent says that it is failing."""
    healths = (each.get("health") for each in row.get("reasons") or ())
    return bool(row.get("attention")) or "HEALTH_FAILING" in healths


def _note_faults(db: Connection, faulty: Sequence[Mapping[str, Any]]) -> None:
    """Leave news of those that are not stored as faulty yet."""
    for batch in batches([row["id"] for row in faulty]):
        query = select(*hosts.c["id", "attention", "reasons"]).where(hosts.c.id.in_(batch))
        for stored in db.execute(query).all():
            if not _is_faulty(stored._asdict()):
                news.note(db, stored.id)


def _columns(status: AgentState) -> dict[str, Any]:
    """What an agent has said against its host stands until it says otherwise."""
    kept = ("attention", "reasons") if status is JUST_CONNECTED else ()
    return {name: value for name, value in vars(status).items() if name not in kept}


def _describe(db: Connection, host_id: int, host: Host, now: datetime, *, joined: bool) -> None:
    values = {"digest": _digest(host), **_description(host), **_gpu_history(host)}
    db.execute(_UPDATE, {"host": host_id, **values})
    had = set() if joined else set(db.scalars(_RUNTIME_NAMES, {"host": host_id}))
    _replace_parts(db, host_id, host)
    stack_changes.notice(db, host_id, host, had, now, joined=joined)


def _gpu_history(host: Host) -> dict[str, bool]:
    """A GPU is remembered until the host shows none and every runtime is told to use the CPU."""
    devices = {(each.device, each.device_named) for each in host.runtimes}
    if host.gpus or ("gpu", False) in devices:
        return {"had_gpu": True}
    return {"had_gpu": False} if devices == {("cpu", True)} else {}


def _digest(host: Host) -> str:
    return interning.digest(host.SerializeToString(deterministic=True))


def _description(host: Host) -> dict[str, Any]:
    return {
        "metrics_address": host.metrics_address,
        "agent_version": host.agent_version,
        "simulated": host.simulated,
        "gpus": [columns.dump(gpu) for gpu in host.gpus],
    }


def _replace_parts(db: Connection, host_id: int, host: Host) -> None:
    stacks = interning.fingerprint_ids(db, (runtime.fingerprint for runtime in host.runtimes))
    labelling.from_agent(db, host_id, host.labels)
    runtime_rows = [
        {
            "position": position,
            "name": runtime.name,
            "kind": RUNTIME_KINDS.word(runtime.kind),
            "source": runtime.source,
            "device": runtime.device,
            "fingerprint_id": stacks.get(runtime.fingerprint.digest),
            "problem": runtime.problem,
            "device_named": runtime.device_named,
            "provides": runtime.provides,
            "trial": runtime.trial,
        }
        for position, runtime in enumerate(host.runtimes)
    ]
    db.execute(delete(runtimes).where(runtimes.c.host_id == host_id))
    if runtime_rows:
        db.execute(insert(runtimes).values(host_id=host_id), runtime_rows)
