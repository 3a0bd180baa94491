"""What alerts and dashboards need to know of every host, in few queries whatever their number."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from apufleet.stacks import build_of
from apufleet_collector.analysis.scorecards import Scorecard
from apufleet_collector.db.schema import (
    finding_cases,
    findings,
    hosts,
    runtimes,
    stack_history,
    standings,
)
from apufleet_collector.findings import context

# Host, runtime, check and device.
Place = tuple[str, str, str, str]


class Stack(NamedTuple):
    build: str
    components: Mapping[str, str]
    # None while it is the first on record.
    changed_at: datetime | None


def joined(db: Connection) -> dict[str, datetime]:
    return {row[0]: row[1] for row in db.execute(select(hosts.c.name, hosts.c.first_seen_at))}


def stacks(db: Connection) -> dict[tuple[str, str], Stack]:
    """By host and runtime, for those whose stack has been read."""
    own = stack_history.c["host_id", "runtime"]
    latest = select(*own, func.max(stack_history.c.seen_at)).group_by(*own).having(func.count() > 1)
    changed = {(row[0], row[1]): row[2] for row in db.execute(latest).all()}
    rows = db.execute(
        select(hosts.c.id, hosts.c.name, runtimes.c.name, runtimes.c.fingerprint_id)
        .join_from(runtimes, hosts)
        .where(runtimes.c.fingerprint_id.is_not(None))
    ).all()
    found = context.stacks(db, (row[3] for row in rows))
    builds = {key: build_of(stack) for key, stack in found.items()}
    return {
        (host, runtime): Stack(builds[key], found[key], changed.get((host_id, runtime)))
        for host_id, host, runtime, key in rows
    }


def builds_of_findings(db: Connection) -> dict[str, str]:
    """By the id of a finding that has not ended: the build on which it began."""
    query = select(findings.c.public_id, findings.c.bad_fingerprint_id)
    rows = db.execute(query.where(findings.c.ended_at.is_(None))).all()
    builds = {
        key: build_of(stack) for key, stack in context.stacks(db, (r[1] for r in rows)).items()
    }
    return {public_id: builds[key] for public_id, key in rows}


def acknowledged(db: Connection) -> set[Place]:
    """The failing checks in which every failing case belongs to an acknowledged finding."""
    answered = (findings.c.state == "acknowledged") & (findings.c.kind == "new_failure")
    known: defaultdict[tuple[int, str], set[int]] = defaultdict(set)
    for host_id, digest, case_id in db.execute(
        select(findings.c.host_id, finding_cases.c.standing, finding_cases.c.case_id)
        .join_from(findings, finding_cases)
        .where(answered, ~finding_cases.c.recovered)
    ):
        known[host_id, digest].add(case_id)
    rows = db.execute(
        select(hosts.c.name, *standings.c["runtime", "check_name", "device"])
        .add_columns(*standings.c["host_id", "digest", "scorecard"])
        .join_from(standings, hosts)
        .where(standings.c.verdict == "fail", standings.c.routine)
        .where(standings.c.host_id.in_(select(findings.c.host_id).where(answered)))
    )
    covered: dict[Place, bool] = {}
    for row in rows:
        place = (row.name, row.runtime, row.check_name, row.device)
        failing = set(Scorecard.unpack(row.scorecard).failing())
        covered[place] = covered.get(place, True) and failing <= known[row.host_id, row.digest]
    return {place for place, whole in covered.items() if whole}
