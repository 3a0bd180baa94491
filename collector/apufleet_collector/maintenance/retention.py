"""Deleting old data, and all of a host that is removed, in pieces that each take milliseconds.

Finding a piece needs only a reader. Deleting one locks its hosts and looks again, so any number of
collectors may do so at once, and a deletion that is interrupted can be begun again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Table,
    delete,
    exists,
    literal,
    select,
    true,
    update,
)

from apufleet.errors import Conflict
from apufleet_collector.access.tokens import revoke_host
from apufleet_collector.db import locks
from apufleet_collector.db.database import insert_missing
from apufleet_collector.db.schema import (
    AnyRow,
    attempts,
    case_rows,
    changes,
    finding_cases,
    findings,
    hosts,
    jobs,
    kernel_events,
    quarantines,
    retention_clock,
    runtimes,
    series,
    standings,
    submissions,
    tokens,
)
from apufleet_collector.findings import standing_rows
from apufleet_collector.hosts import connections, inventory

# How much faster than real time the retention clock may run, to make up for a collector's downtime.
CATCH_UP = 4
# Before apufleet existed, so a time from a clock that was not set.
UNSET = datetime(2025, 1, 1, tzinfo=UTC)
# For one transaction: rows, and rows together with those that go with them.
_PIECE = 100
_PIECE_WEIGHT = 1000

_JOB_WEIGHT = 1 + jobs.c.passed + jobs.c.warned + jobs.c.failed + jobs.c.skipped + jobs.c.errored
# Where a host has too many rows for one cascading delete, with the weight of a row.
_LARGE_TABLES = ((jobs, _JOB_WEIGHT), (kernel_events, literal(1)), (findings, literal(1)))


@dataclass(frozen=True, eq=False)
class Rule:
    table: Table
    # A time that rises with the key. None where rows are kept by others, and not by their age.
    made: Column[Any] | None
    ended: Column[Any]
    # Given the hosts of a piece: which of its rows nothing needs.
    unneeded: Callable[[Connection, set[int]], ColumnElement[bool]] = lambda db, hosts: true()
    weight: ColumnElement[int] = literal(1)  # noqa: RUF009


def _unneeded_jobs(db: Connection, hosts: set[int]) -> ColumnElement[bool]:
    unended = select(findings.c.cause).where(
        findings.c.host_id.in_(hosts), findings.c.ended_at.is_(None)
    )
    cited = {
        cause.get(field, "")
        for cause in db.scalars(unended)
        for field in ("last_good_job_id", "first_bad_job_id")
    }
    # A row names one job, and its cases may have failed in several.
    failing = select(standings).where(standings.c.host_id.in_(hosts), standings.c.verdict == "fail")
    cited |= {
        group.run.job_id
        for row in db.execute(failing)
        for group in standing_rows.unpack(row).troubles
    }
    later = jobs.alias("later")
    newer = exists().where(later.c.host_id == jobs.c.host_id, later.c.id > jobs.c.id)
    # Each runtime keeps its own latest jobs, for as long as the host has it.
    present = exists().where(
        runtimes.c.host_id == jobs.c.host_id, runtimes.c.name == jobs.c.runtime
    )
    newer = newer.where((later.c.runtime == jobs.c.runtime) | ~present.correlate(jobs))
    of_host = exists().where(standings.c.host_id == jobs.c.host_id)
    return (
        jobs.c.public_id.not_in(cited)
        & jobs.c.public_id.not_in(select(quarantines.c.job))
        & ~of_host.where(standings.c.job == jobs.c.public_id)
        # A cancelled job's attempt may still be running.
        & ~exists().where(attempts.c.job_id == jobs.c.id, attempts.c.outcome.is_(None))
        & ((jobs.c.state != "finished") | newer.where(later.c.state == "finished"))
        & newer
    )


def _unneeded_series(db: Connection, hosts: set[int]) -> ColumnElement[bool]:
    followed = exists().where(
        findings.c.host_id == series.c.host_id,
        findings.c.ended_at.is_(None),
        finding_cases.c.finding_id == findings.c.id,
        finding_cases.c.workload_id == series.c.workload_id,
    )
    return ~followed & ~exists().where(case_rows.c.series_id == series.c.id)


# In an order in which each frees what comes after it.
RULES = (
    Rule(findings, findings.c.opened_at, findings.c.ended_at),
    Rule(jobs, jobs.c.created_at, jobs.c.ended_at, _unneeded_jobs, _JOB_WEIGHT),
    Rule(series, None, series.c.updated_at, _unneeded_series),
    Rule(
        submissions,
        submissions.c.created_at,
        submissions.c.created_at,
        lambda db, hosts: ~exists().where(jobs.c.submission_id == submissions.c.id),
    ),
    Rule(kernel_events, kernel_events.c.occurred_at, kernel_events.c.occurred_at),
    Rule(changes, changes.c.made_at, changes.c.made_at),
    # A revoked credential keeps its host's name from being taken.
    Rule(tokens, tokens.c.created_at, tokens.c.ends_at, lambda db, hosts: tokens.c.host.is_(None)),
)


def advance_clock(db: Connection, now: datetime, ran: timedelta) -> datetime:
    """Return the time by which to judge age. It nears `now` only while a collector really runs."""
    if now < UNSET:
        return now
    db.execute(insert_missing(db, retention_clock), {"id": 1, "reached": now})
    reached: datetime = db.execute(select(retention_clock.c.reached).with_for_update()).scalar_one()
    trusted = min(now, reached + CATCH_UP * ran)
    if trusted > reached:
        db.execute(update(retention_clock), {"reached": trusted})
    return trusted


def last_old(db: Connection, rule: Rule, cutoff: datetime, now: datetime) -> int:
    """Return the highest key that may go. Rows after a recent row are recent, whatever they say."""
    key = rule.table.c.id
    query = select(key).order_by(key.desc()).limit(1)
    if rule.made is not None:
        recent = select(key).where(rule.made.between(cutoff, now)).order_by(key).limit(1)
        if first_recent := db.scalar(recent):
            query = query.where(key < first_recent)
        query = query.where(rule.made.between(UNSET, cutoff))
    return db.scalar(query) or 0


def next_piece(
    db: Connection, rule: Rule, cutoff: datetime, after: int, last: int
) -> tuple[list[int], int]:
    """Return the next few keys that may go, and the key from which to look further."""
    key = rule.table.c.id
    rows = _piece(db, rule.table, rule.weight, key > after, key <= last, rule.ended < cutoff)
    if not rows:
        return [], last
    hosts = {row.host_id for row in rows}
    chosen = key.in_([row.id for row in rows])
    return list(db.scalars(select(key).where(chosen, rule.unneeded(db, hosts)))), rows[-1].id


def remove(db: Connection, rule: Rule, keys: Sequence[int]) -> int:
    """Delete those of the rows that are still unneeded, and return how many went."""
    chosen, hosts = rule.table.c.id.in_(keys), set()
    if "host_id" in rule.table.c:
        hosts = set(db.scalars(select(rule.table.c.host_id).where(chosen)))
        connections.lock_many(db, hosts)
    # Locked in order, or two collectors could each wait for the other's rows.
    query = select(rule.table.c.id).where(chosen, rule.unneeded(db, hosts))
    going = db.scalars(query.order_by(rule.table.c.id).with_for_update()).all()
    return db.execute(delete(rule.table).where(rule.table.c.id.in_(going))).rowcount


def begin_retirement(db: Connection, name: str, now: datetime) -> None:
    """Revoke an offline host's credential, so that it cannot come back to half a history."""
    _lock_offline(db, name, now)
    revoke_host(db, name, now)


def remove_some(db: Connection, name: str, now: datetime) -> bool:
    """Delete one piece of a retired host's data. Returns whether the host itself is now gone."""
    host_id = _lock_offline(db, name, now)
    for table, weight in _LARGE_TABLES:
        if rows := _piece(db, table, weight, table.c.host_id == host_id):
            db.execute(delete(table).where(table.c.id.in_([row.id for row in rows])))
            return False
    db.execute(delete(hosts).where(hosts.c.id == host_id))
    return True


def _lock_offline(db: Connection, name: str, now: datetime) -> int:
    locks.hold(db, locks.Lock.SUBMISSION)
    host_id: int = inventory.find(db, name).id
    connections.lock(db, host_id)
    if inventory.get(db, name, now).online:
        raise Conflict(f"{name} is online; stop its agent first")
    return host_id


def _piece(
    db: Connection, table: Table, weight: ColumnElement[int], *conditions: ColumnElement[bool]
) -> list[AnyRow]:
    """Return the first rows that meet the conditions: as many as are quick to delete, or one."""
    host = table.c.get("host_id", literal(0))
    query = select(table.c.id, host.label("host_id"), weight.label("weight")).where(*conditions)
    rows: list[AnyRow] = []
    total = 0
    for row in db.execute(query.order_by(table.c.id).limit(_PIECE)).all():
        total += row.weight
        if rows and total > _PIECE_WEIGHT:
            break
        rows.append(row)
    return rows
