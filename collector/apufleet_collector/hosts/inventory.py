"""Reading hosts: by name, by label, and with what they can run."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, bindparam, func, select

from apufleet import choices
from apufleet.errors import InvalidInput, NotFound, quoted, unknown
from apufleet.names import check_labels, is_pattern, matching_hosts, refuse_pattern, unknown_host
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.fleet_pb2 import HostSelector, ListHostsRequest, ListHostsResponse
from apufleet.v1.host_pb2 import Fingerprint, Gpu, Host, Runtime
from apufleet_collector.db import cache, columns, pagination
from apufleet_collector.db.columns import HOST_STATES, RUNTIME_KINDS, UNFINISHED
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import (
    AnyRow,
    catalogues,
    fingerprints,
    hosts,
    jobs,
    labels,
    probe,
    runtimes,
)
from apufleet_collector.policy.eligibility import cordon_text

# A collector that was killed could not set its hosts offline. A live one refreshes
# last_seen_at at least twice within this time.
STALE_AFTER = timedelta(seconds=60)
_RUNTIMES = (
    select(*runtimes.c["host_id", "name", "kind", "source", "device", "problem", "fingerprint_id"])
    .add_columns(*runtimes.c["device_named", "provides", "trial"])
    .where(runtimes.c.host_id.in_(bindparam("hosts", expanding=True)))
    .order_by(runtimes.c.host_id, runtimes.c.position)
)
_STACKS = select(fingerprints).where(fingerprints.c.id.in_(bindparam("stacks", expanding=True)))
_LABELS = select(labels).where(labels.c.host_id.in_(bindparam("hosts", expanding=True)))
_WORK = (
    select(jobs.c.host_id, jobs.c.state, func.count(), func.min(jobs.c.public_id))
    .where(jobs.c.host_id.in_(bindparam("hosts", expanding=True)), jobs.c.state.in_(UNFINISHED))
    .group_by(jobs.c.host_id, jobs.c.state)
)
_BRIEF = select(hosts.c.id, hosts.c.name, hosts.c.catalogue_id).order_by(hosts.c.name)
_SHOWN = hosts.c[
    *("id", "name", "agent_version", "gpus", "metrics_address", "address", "simulated"),
    *("state", "state_reason", "attention", "cordon_reason", "last_seen_at"),
]


def online(now: datetime | None = None) -> ColumnElement[bool]:
    """Return the condition that a host is online. Without `now`, it takes `online_params`."""
    seen = now - STALE_AFTER if now else bindparam("seen", type_=hosts.c.last_seen_at.type)
    probed = select(probe.c.offline_before).scalar_subquery()
    return hosts.c.connected & ((hosts.c.last_seen_at > seen) | (hosts.c.last_seen_at > probed))


def online_params(now: datetime) -> dict[str, datetime]:
    return {"seen": now - STALE_AFTER}


def find(db: Connection, name: str) -> AnyRow:
    if row := db.execute(select(hosts).where(hosts.c.name == name)).first():
        return row
    raise _unknown_host(db, name)


def named(db: Connection, host_id: ColumnElement[Any], typed: str) -> ColumnElement[bool]:
    """Return the condition for a request's `host`: names and patterns, with commas between."""
    ids = [row.id for row in _by_name(db, choices.split([typed]))]
    if len(ids) == 1:
        return host_id == int(ids[0])
    # Written into the statement, since there may be more than it can have parameters.
    return host_id.in_(bindparam(None, ids, expanding=True, literal_execute=True))


def chosen(
    db: Connection, host_id: ColumnElement[Any], typed: str, wanted: Mapping[str, str]
) -> list[ColumnElement[bool]]:
    """Return the conditions for a request's `host` and `labels`. Each must select some host."""
    conditions = [named(db, host_id, typed)] if typed else []
    if wanted:
        having = select(hosts.c.id).where(*_having(wanted)).correlate(None)
        if not db.execute(having.limit(1)).first():
            raise NotFound(why_none(db, wanted))
        conditions.append(host_id.in_(having))
    return conditions


def get(db: Connection, name: str, now: datetime) -> Host:
    rows = db.execute(_shown_hosts(now).where(hosts.c.name == name)).all()
    if not rows:
        raise _unknown_host(db, name)
    return _messages(db, rows)[0]


def page(db: Connection, request: ListHostsRequest, now: datetime) -> ListHostsResponse:
    query = _shown_hosts(now).where(*_having(request.labels))
    rows, token = pagination.HOSTS.fetch(db, query, request)
    response = ListHostsResponse(next_page_token=token)
    _messages(db, rows, response.hosts.add)
    return response


def several(db: Connection, host_ids: Sequence[int], now: datetime) -> list[Host]:
    """Return these hosts, in order of name."""
    found = [
        host
        for batch in batches(host_ids)
        for host in _messages(db, db.execute(_shown_hosts(now).where(hosts.c.id.in_(batch))).all())
    ]
    return sorted(found, key=lambda host: host.name)


def labelled(db: Connection, wanted: Mapping[str, str], now: datetime) -> Sequence[AnyRow]:
    """Return the hosts that have all of these labels, in order of name. There may be none."""
    query = select(*hosts.c["id", "name", "catalogue_id", "last_seen_at"])
    query = query.add_columns(online(now).label("online"))
    return db.execute(query.where(*_having(wanted)).order_by(hosts.c.name)).all()


def count(db: Connection, now: datetime) -> tuple[int, int]:
    """Count the hosts that are online, and those that are offline."""
    up, total = db.execute(
        select(func.count().filter(online(now)), func.count()).select_from(hosts)
    ).one()
    return up, total - up


def selected(db: Connection, selector: HostSelector) -> Sequence[AnyRow]:
    """Return the selected hosts in order of name, or raise if there are none."""
    if [bool(selector.names), bool(selector.labels), selector.all].count(True) != 1:
        raise InvalidInput("select hosts by exactly one of names, labels and all")
    if selector.names:
        return _by_name(db, selector.names)
    if found := db.execute(_BRIEF.where(*_having(selector.labels))).all():
        return found
    raise NotFound(why_none(db, selector.labels))


def catalogue(db: Connection, catalogue_id: int) -> Catalogue:
    """Return a stored catalogue. Callers share the message, so do not change it."""
    found: Catalogue | None = cache.get(db, "catalogue bodies").get(catalogue_id)
    if found is None:
        query = select(catalogues.c.body).where(catalogues.c.id == catalogue_id)
        found = Catalogue.FromString(db.execute(query).scalar_one())
        cache.put(db, "catalogue bodies", {catalogue_id: found})
    return found


def checks(db: Connection, typed: str) -> Catalogue:
    """Return the catalogues of these hosts or of all, merged, with each name's newest entry."""
    merged = Catalogue()
    in_use = select(hosts.c.catalogue_id).distinct().order_by(hosts.c.catalogue_id.desc())
    if typed:
        in_use = in_use.where(named(db, hosts.c.id, typed))
    for catalogue_id in db.scalars(in_use).all():
        other = catalogue(db, catalogue_id)
        for field in ("checks", "suites", "variables", "event_kinds"):
            entries = getattr(merged, field)
            known = {entry.name for entry in entries}
            entries.extend(entry for entry in getattr(other, field) if entry.name not in known)
    return merged


def runtime_names(db: Connection) -> list[str]:
    return sorted(db.scalars(select(runtimes.c.name).distinct()))


def on_trial(db: Connection) -> set[tuple[str, str]]:
    """Return the trial runtimes, each as its host's name and its own."""
    query = select(hosts.c.name, runtimes.c.name).join_from(hosts, runtimes)
    return set(map(tuple, db.execute(query.where(runtimes.c.trial))))


def runtimes_of(db: Connection, host_ids: Sequence[int]) -> Mapping[int, list[Runtime]]:
    """Return the runtimes by host id. Equal runtimes share one message, so do not change it."""
    rows = [
        row for batch in batches(host_ids) for row in db.execute(_RUNTIMES, {"hosts": batch}).all()
    ]
    stacks = {
        row.id: Fingerprint(digest=row.digest, components=row.components)
        for batch in batches(list({row.fingerprint_id for row in rows} - {None}))
        for row in db.execute(_STACKS, {"stacks": batch})
    }
    found: dict[int, list[Runtime]] = defaultdict(list)
    built: dict[tuple[Any, ...], Runtime] = {}
    for host_id, *values in map(tuple, rows):
        if (alike := tuple(values)) not in built:
            name, kind, source, device, problem, stack, device_named, provides, trial = alike
            built[alike] = Runtime(
                name=name,
                kind=RUNTIME_KINDS.value(kind),
                source=source,
                device=device,
                fingerprint=stacks.get(stack),
                problem=problem,
                device_named=device_named,
                provides=provides,
                trial=trial,
            )
        found[host_id].append(built[alike])
    return found


def stacks_in_use(db: Connection) -> dict[int, Fingerprint]:
    """Return the fingerprints that some runtime has now, by id."""
    query = select(fingerprints).where(fingerprints.c.id.in_(select(runtimes.c.fingerprint_id)))
    return {r.id: Fingerprint(digest=r.digest, components=r.components) for r in db.execute(query)}


def _by_name(db: Connection, typed: Sequence[str]) -> Sequence[AnyRow]:
    if len(typed) == 1 and not is_pattern(typed[0]):
        return [find(db, typed[0])]
    known = {row.name: row for row in db.execute(_BRIEF)}
    return [known[name] for name in matching_hosts(typed, known)]


def _shown_hosts(now: datetime) -> Select[*tuple[Any, ...]]:
    return select(*_SHOWN, online(now).label("online"))


def _having(wanted: Mapping[str, str]) -> list[ColumnElement[bool]]:
    check_labels(wanted)
    return [
        hosts.c.id.in_(
            select(labels.c.host_id).where(labels.c.name == name, labels.c.value == value)
        )
        for name, value in wanted.items()
    ]


def _messages(
    db: Connection, rows: Sequence[AnyRow], make: Callable[..., Host] = Host
) -> list[Host]:
    ids = [row.id for row in rows]
    runtimes_by_host = runtimes_of(db, ids)
    found, gpus = {}, {}
    for row in rows:
        if (model := str(row.gpus)) not in gpus:
            gpus[model] = [columns.load(gpu, Gpu()) for gpu in row.gpus]
        state, why = state_of(row)
        found[row.id] = host = make(
            name=row.name,
            online=row.online,
            agent_version=row.agent_version,
            gpus=gpus[model],
            runtimes=runtimes_by_host[row.id],
            metrics_address=row.metrics_address,
            address=row.address,
            simulated=row.simulated,
            state=HOST_STATES.value(state),
            state_reason=why,
            attention=row.attention,
            cordoned=row.cordon_reason is not None,
        )
        seen = row.last_seen_at
        host.last_seen_at.seconds = int(seen.timestamp())
        host.last_seen_at.nanos = seen.microsecond * 1000
    for host_id, name, value in map(tuple, db.execute(_LABELS, {"hosts": ids}).all()):
        found[host_id].labels[name] = value
    for host_id, state, number, public_id in db.execute(_WORK, {"hosts": ids}).all():
        if state == "running":
            found[host_id].running_job_id = public_id
        else:
            found[host_id].queued_jobs = number
    return list(found.values())


def state_of(host: AnyRow) -> tuple[str, str]:
    if not host.online:
        return "unknown", "its agent is not connected"
    if host.cordon_reason is not None:
        return "held", cordon_text(host.cordon_reason)
    if host.state is None:
        return "unknown", "its agent has not said yet"
    return host.state, host.state_reason


def _unknown_host(db: Connection, name: str) -> NotFound:
    refuse_pattern(name)
    return NotFound(unknown_host(name, db.scalars(select(hosts.c.name)).all()))


def why_none(db: Connection, wanted: Mapping[str, str]) -> str:
    if not db.execute(select(hosts.c.id).limit(1)).first():
        return "there are no hosts: no agent has connected yet"
    pairs = db.execute(select(labels.c.name, labels.c.value).distinct())
    known = {f"{name}={value}" for name, value in pairs}
    asked = sorted(f"{name}={value}" for name, value in wanted.items())
    for pair in asked:
        if pair not in known:
            return unknown("label", pair, known)
    return f"no one host has all of the labels {', '.join(map(quoted, asked))}"
