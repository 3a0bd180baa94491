"""A host's labels, which its agent and operators both set. For each label, the later word holds."""

from collections.abc import Collection, Iterable, Mapping

from sqlalchemy import Connection, delete, insert, select, update

from apufleet.errors import InvalidInput, quoted
from apufleet.names import check_labels
from apufleet_collector.db.schema import hosts, labels


def from_agent(db: Connection, host_id: int, said: Mapping[str, str]) -> None:
    """Apply what has changed among the labels that a locked host's agent gives."""
    before = _agents_own(db, host_id)
    changed = {name: value for name, value in said.items() if before.get(name) != value}
    _write(db, host_id, changed, before.keys() - said.keys())
    db.execute(update(hosts).where(hosts.c.id == host_id), {"own_labels": dict(said)})


def from_operator(
    db: Connection, host_id: int, values: Mapping[str, str], removed: Collection[str]
) -> None:
    """The host must be locked."""
    check_labels(values)
    check_labels(dict.fromkeys(removed, ""))
    for name in values.keys() & removed:
        raise InvalidInput(f"label {quoted(name)} cannot be both set and removed")
    own = _agents_own(db, host_id)
    _write(db, host_id, values, removed)
    check_labels(_stored(db, host_id))
    changes = {"own_labels": own, "relabelled": hosts.c.relabelled + 1}
    db.execute(update(hosts).where(hosts.c.id == host_id).values(changes))


def _agents_own(db: Connection, host_id: int) -> dict[str, str]:
    own = db.scalar(select(hosts.c.own_labels).where(hosts.c.id == host_id))
    # A host from the first release has no others.
    return _stored(db, host_id) if own is None else dict(own)


def _stored(db: Connection, host_id: int) -> dict[str, str]:
    query = select(*labels.c["name", "value"]).where(labels.c.host_id == host_id)
    return dict(db.execute(query).all())


def _write(db: Connection, host_id: int, values: Mapping[str, str], removed: Iterable[str]) -> None:
    if names := [*values, *removed]:
        db.execute(delete(labels).where(labels.c.host_id == host_id, labels.c.name.in_(names)))
    if values:
        rows = [{"name": name, "value": value} for name, value in values.items()]
        db.execute(insert(labels).values(host_id=host_id), rows)
