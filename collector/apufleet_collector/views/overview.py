"""The whole fleet's latest verdicts and headline timings, in few queries whatever its size."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, select

from apufleet import case_ids
from apufleet_collector.analysis import baselines
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import AnyRow, hosts, runtimes, series, standings, workloads
from apufleet_collector.findings.peers import RECENT

_WORST_FIRST = ("fail", "error", "warn", "pass", "skip")


class Verdict(NamedTuple):
    host: str
    runtime: str
    check: str
    device: str
    verdict: str
    checked_at: datetime
    job: str
    fingerprint_id: int | None


class Headline(NamedTuple):
    host: str
    # A row of `workloads`.
    workload: AnyRow
    value: float
    # Speed over that of the host's own baseline, and over its peers' median.
    baseline_ratio: float | None
    peer_ratio: float | None


def verdicts(db: Connection, host_ids: Sequence[int] | None = None) -> list[Verdict]:
    """For each check, the worst among the variants that are routine, in runtimes that exist."""
    query = (
        select(hosts.c.name, *standings.c["runtime", "check_name", "device", "verdict"])
        .add_columns(*standings.c["checked_at", "job", "fingerprint_id"])
        .join_from(standings, hosts)
        .join(
            runtimes, (runtimes.c.host_id == hosts.c.id) & (runtimes.c.name == standings.c.runtime)
        )
        .where(standings.c.routine)
    )
    if host_ids is not None:
        query = query.where(standings.c.host_id.in_(host_ids))
    found: dict[tuple[str, ...], Verdict] = {}
    for row in map(Verdict._make, db.execute(query).all()):
        other = found.setdefault(row[:4], row)
        if other is row:
            continue
        older, newer = sorted((row, other), key=lambda each: each.checked_at)
        # A variant that no schedule runs any more must not fail the check for ever.
        if newer.checked_at - older.checked_at > RECENT:
            found[row[:4]] = newer
        else:
            found[row[:4]] = min(newer, older, key=lambda each: _WORST_FIRST.index(each.verdict))
    return list(found.values())


def headlines(
    db: Connection, patterns: Sequence[str], most: int, now: datetime
) -> Iterator[Headline]:
    """At most `most` for each host: of idle runs of matching cases, the latest first."""
    chosen = {
        row.id: row
        for row in db.execute(select(workloads).where(workloads.c.host_state == "idle"))
        if case_ids.matches(row.name, patterns)
    }
    places = {key: (w.runtime, w.device, w.name, w.variant) for key, w in chosen.items()}
    query = select(series.c.job_id, hosts.c.name, *series.c["workload_id", "level", "baseline"])
    query = query.add_columns(series.c.peer_level).join_from(series, hosts)
    query = query.where(series.c.level.is_not(None), series.c.updated_at > now - RECENT)
    rows = [
        tuple(row)
        for batch in batches(list(chosen))
        for row in db.execute(query.where(series.c.workload_id.in_(batch))).all()
    ]
    rows.sort(key=lambda row: (-row[0], row[2]))
    seen, taken = set(), Counter[str]()
    for _, host, key, level, baseline, peers in rows:
        # Other parameters make another series under the same labels.
        if taken[host] < most and (host, places[key]) not in seen:
            seen.add((host, places[key]))
            taken[host] += 1
            yield Headline(
                host,
                chosen[key],
                baselines.value_of(level, chosen[key].better == "higher"),
                None if baseline is None else math.exp(level - baseline),
                None if peers is None else math.exp(level - peers),
            )
