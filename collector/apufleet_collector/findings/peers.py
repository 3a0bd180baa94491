"""How fast the other hosts of a host's build are."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select

from apufleet_collector.analysis import causes, outliers
from apufleet_collector.analysis.baselines import CONFIRMING_RUNS
from apufleet_collector.db import cache
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import series
from apufleet_collector.findings import context
from apufleet_collector.findings.context import ReportContext

# A host that has not run a case for this long is no longer evidence about it.
RECENT = timedelta(days=30)
# The median of this many peers moves slowly enough to be cached for a while.
_MANY = 16
_REUSE = timedelta(minutes=10)


class _Peer(NamedTuple):
    id: int
    host_id: int
    workload_id: int
    level: float
    runs: int
    fingerprint_id: int | None


_LEVELS = select(*series.c[_Peer._fields]).where(
    series.c.workload_id.in_(bindparam("workloads", expanding=True)),
    series.c.updated_at > bindparam("since"),
    series.c.level.is_not(None),
)


class Survey(NamedTuple):
    # By workload.
    norms: dict[int, outliers.Norm]
    # Other hosts' slow series, as (id, host id), that were reported before there was a norm.
    suspects: list[tuple[int, int]]


def survey(
    db: Connection, run: ReportContext, levels: dict[int, float], before_reading: Callable[[], None]
) -> Survey:
    """Find the peers' norm for each workload in `levels`, which are this host's own speeds."""
    found, now = Survey({}, []), run.ref.time
    if (cohort := _cohort(db, run)) is None:
        return found
    known = cache.get(db, "norms")
    for key in levels:
        cached_at, norm = known.get((cohort, key), (now, None))
        if norm and abs(now - cached_at) < _REUSE:
            found.norms[key] = norm
    if not (unknown := levels.keys() - found.norms.keys()):
        return found
    before_reading()
    for key, rows in _peers(db, run, unknown, now).items():
        theirs = [row.level for row in rows]
        if norm := outliers.norm(theirs):
            found.norms[key] = norm
            if norm.peers >= _MANY:
                cache.put(db, "norms", {(cohort, key): (now, norm)})
        for index, row in enumerate(rows):
            if not norm or row.runs >= CONFIRMING_RUNS:
                continue
            if norm.peers < _MANY:
                norm_for = outliers.norm([*theirs[:index], *theirs[index + 1 :], levels[key]])
            else:
                norm_for = norm
            if norm_for and outliers.judge([row.level], norm_for) == "suspected":
                found.suspects.append((row.id, row.host_id))
    return found


def usual_stack(db: Connection, run: ReportContext, workload_id: int) -> dict[str, str]:
    rows = _peers(db, run, [workload_id], run.ref.time)[workload_id]
    stacks = context.stacks(db, (row.fingerprint_id for row in rows))
    return causes.usual_stack([stacks[row.fingerprint_id] for row in rows])


def _cohort(db: Connection, run: ReportContext) -> tuple[str, ...] | None:
    stack = run.ref.fingerprint_id
    return outliers.cohort(context.stacks(db, [stack])[stack])


def _peers(
    db: Connection, run: ReportContext, workload_ids: Iterable[int], now: datetime
) -> defaultdict[int, list[_Peer]]:
    found: defaultdict[int, list[_Peer]] = defaultdict(list)
    cohort = _cohort(db, run)
    for batch in batches(list(workload_ids)):
        read = db.execute(_LEVELS, {"workloads": batch, "since": now - RECENT}).all()
        rows = list(map(_Peer._make, read))
        stacks = context.stacks(db, (row.fingerprint_id for row in rows))
        alike = {key for key, stack in stacks.items() if outliers.cohort(stack) == cohort}
        for row in rows:
            if row.fingerprint_id in alike and row.host_id != run.host_id:
                found[row.workload_id].append(row)
    return found
