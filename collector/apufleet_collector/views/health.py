"""Each host's health, by the rule that the agents apply too."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from sqlalchemy import Connection, select

from apufleet.errors import NotFound, quoted
from apufleet.policy import health
from apufleet.policy.health import Assessment
from apufleet.printing.findings import rank
from apufleet.v1.fleet_pb2 import ListHostsRequest, ListHostsResponse
from apufleet.v1.health_pb2 import GetStatusRequest, GetStatusResponse, HealthGroup, HealthReason
from apufleet.v1.host_pb2 import Host
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import hosts
from apufleet_collector.hosts import inventory
from apufleet_collector.views import health_facts


def of_hosts(
    db: Connection, now: datetime, host_ids: Sequence[int] | None = None, runtime: str = ""
) -> dict[str, Assessment]:
    """Judge hosts, in order of name. With a runtime: only those that have it, and by it alone."""
    found = {}
    for _, (facts, _) in health_facts.read(db, now, host_ids):
        own = health.by_runtimes(facts, [runtime] if runtime else [])
        if own.runtimes or not runtime:
            found[facts.host] = health.assess(own, now.timestamp())
    return found


def status(db: Connection, request: GetStatusRequest, now: datetime) -> GetStatusResponse:
    chosen = inventory.labelled(db, request.labels, now)
    if request.labels and not chosen:
        raise NotFound(inventory.why_none(db, request.labels))
    if request.host:
        named = set(
            db.scalars(select(hosts.c.id).where(inventory.named(db, hosts.c.id, request.host)))
        )
        if not (chosen := [row for row in chosen if row.id in named]):
            raise NotFound(f"no host that matches {quoted(request.host)} has those labels")
    narrowed = request.labels or request.host
    judged = of_hosts(db, now, [row.id for row in chosen] if narrowed else None)
    response = GetStatusResponse(
        hosts=len(judged),
        offline_hosts=[row.name for row in chosen if not row.online],
        groups=sorted(_groups(judged), key=lambda each: (each.reason.health, -len(each.hosts))),
    )
    for value, count in Counter(each.health for each in judged.values()).items():
        setattr(response, health.name_of(value), count)
    return response


def _groups(judged: Mapping[str, Assessment]) -> Iterator[HealthGroup]:
    """Yield a group for each cause, with the reason of the host that has it worst."""
    by_cause: defaultdict[tuple[int, str], list[tuple[str, HealthReason]]] = defaultdict(list)
    for name, (_, reasons) in judged.items():
        for reason in reasons:
            by_cause[reason.health, reason.cause].append((name, reason))
    for alike in by_cause.values():
        worst, reason = min(alike, key=lambda it: rank(it[1].change, it[1].case_count, it[0]))
        names = dict.fromkeys(name for name, _ in alike)
        commands = {each.command.replace(f" --host {name} ", " ") for name, each in alike}
        yield HealthGroup(
            reason=reason, hosts=list(names), worst_host=worst, one_command=len(commands) == 1
        )


def host(db: Connection, name: str, now: datetime) -> Host:
    found = inventory.get(db, name, now)
    fill_in(db, [found], now)
    return found


def host_page(db: Connection, request: ListHostsRequest, now: datetime) -> ListHostsResponse:
    page = inventory.page(db, request, now)
    if request.labels or request.page_token or page.next_page_token:
        fill_in(db, page.hosts, now)
    else:
        # The whole fleet is read faster than the same hosts by their ids.
        _set_health(page.hosts, of_hosts(db, now))
    return page


def fill_in(db: Connection, described: Sequence[Host], now: datetime) -> None:
    """Set the health of these hosts, and its reasons."""
    host_ids = [
        host_id
        for names in batches([each.name for each in described])
        for host_id in db.scalars(select(hosts.c.id).where(hosts.c.name.in_(names)))
    ]
    _set_health(described, of_hosts(db, now, host_ids))


def _set_health(described: Sequence[Host], judged: Mapping[str, Assessment]) -> None:
    for each in described:
        if own := judged.get(each.name):
            each.health = own.health
            each.health_reasons.extend(own.reasons)
