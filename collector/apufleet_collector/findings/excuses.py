"""What each host is told of its failures, so that its health command can weigh them."""

import functools
from collections import defaultdict
from datetime import datetime

from sqlalchemy import Connection, func, select

from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import cases, standings
from apufleet_collector.findings import sharing

# A failure, and the ids of its cases if the build shares it.
Excuse = tuple[sharing.Failure, tuple[str, ...]]


def revision(db: Connection) -> tuple[object, ...]:
    """Changes with each result, unless another collector has committed a later one first."""
    return tuple(db.execute(select(func.count(), func.max(standings.c.checked_at))).one())


def by_host(db: Connection, now: datetime) -> dict[str, list[Excuse]]:
    # An agent's own verdicts leave variants out.
    failures = [each for each in sharing.failures(db, now) if not each.variant]
    wanted = set[int]().union(*{each.cases for each in failures if each.shared})
    names = {
        row.id: row.name
        for batch in batches(sorted(wanted))
        for row in db.execute(select(cases.c.id, cases.c.name).where(cases.c.id.in_(batch)))
    }

    @functools.cache
    def named(keys: frozenset[int]) -> tuple[str, ...]:
        return tuple(sorted({names[key] for key in keys if key in names}))

    found = defaultdict(list)
    for each in sorted(failures, key=lambda each: each[:4]):
        found[each.host].append((each, named(each.cases) if each.shared else ()))
    return dict(found)
