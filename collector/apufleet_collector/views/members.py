"""Every host in brief, for the views of the whole fleet."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, select

from apufleet_collector.db.schema import finding_cases, findings, hosts, labels, workloads
from apufleet_collector.hosts import inventory

_COLUMNS = hosts.c[
    "id", "name", "state", "state_reason", "cordon_reason", "attention", "last_seen_at",
    "address", "metrics_address",
]  # fmt: skip


class Member(NamedTuple):
    name: str
    labels: Mapping[str, str]
    online: bool
    state: str
    reason: str
    attention: str
    last_seen_at: datetime
    address: str
    metrics_address: str


def read(db: Connection, now: datetime) -> list[Member]:
    """In order of name."""
    by_host: defaultdict[int, dict[str, str]] = defaultdict(dict)
    for row in db.execute(select(*labels.c["host_id", "name", "value"])).all():
        by_host[row[0]][row[1]] = row[2]
    query = select(*_COLUMNS, inventory.online(now).label("online")).order_by(hosts.c.name)
    return [
        Member(
            row.name,
            by_host[row.id],
            row.online,
            *inventory.state_of(row),
            row.attention,
            row.last_seen_at,
            row.address,
            row.metrics_address,
        )
        for row in db.execute(query).all()
    ]


def slowed(db: Connection) -> dict[tuple[str, str, str], str]:
    """By host, runtime and benchmark: a finding that says that it is slow there."""
    query = (
        select(hosts.c.name, findings.c.runtime, workloads.c.check_name, findings.c.public_id)
        .select_from(findings.join(hosts).join(finding_cases).join(workloads))
        .where(findings.c.ended_at.is_(None), findings.c.kind != "improvement")
        .where(~finding_cases.c.recovered)
    )
    return {(row[0], row[1], row[2]): row[3] for row in db.execute(query.distinct())}
