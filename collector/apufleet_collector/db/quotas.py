"""Limits on what can pile up from one request or report to the next."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from sqlalchemy import Connection, bindparam, func, select

from apufleet.errors import InvalidInput
from apufleet_collector.db.schema import AnyRow, hosts, jobs, series, standings, tokens

MAX_QUEUED_A_HOST = 2000
MAX_QUEUED = 100_000
MAX_TOKENS = 10_000
# These two bound /metrics and the fleet's pages, against a check that names each run anew.
MAX_SERIES_A_HOST = 10_000
MAX_STANDINGS_A_HOST = 2000

_QUEUED = select(func.count()).where(jobs.c.state == "queued")
_QUEUED_BY_HOST = _QUEUED.add_columns(jobs.c.host_id).group_by(jobs.c.host_id)
_ANALYSED = (
    select(
        *(
            select(func.count()).where(table.c.host_id == hosts.c.id).scalar_subquery()
            for table in (series, standings)
        )
    )
    .select_from(hosts)
    .where(hosts.c.id.in_(bindparam("hosts", expanding=True)))
)


def check_queues(db: Connection, targets: Sequence[AnyRow], more: Mapping[int, int]) -> None:
    """Refuse this many more jobs, by host id, if a queue is full. Hold the submission lock."""
    queued, total = db.execute(_QUEUED).scalar_one(), sum(more.values())
    if queued + total > MAX_QUEUED:
        raise InvalidInput(
            f"{queued:,} jobs are queued, and {total:,} more would pass the limit of "
            f"{MAX_QUEUED:,}; wait, or cancel some"
        )
    if queued + max(more.values()) > MAX_QUEUED_A_HOST:
        waiting = {host_id: count for count, host_id in db.execute(_QUEUED_BY_HOST)}
        for host in targets:
            if waiting.get(host.id, 0) + more[host.id] > MAX_QUEUED_A_HOST:
                raise InvalidInput(
                    f"{host.name} has reached the limit of {MAX_QUEUED_A_HOST:,} queued jobs; "
                    "wait, or cancel some"
                )


def check_tokens(db: Connection, now: datetime) -> None:
    live = ~tokens.c.revoked & (tokens.c.ends_at.is_(None) | (tokens.c.ends_at > now))
    count = db.execute(select(func.count()).where(tokens.c.role != "agent", live)).scalar_one()
    if count >= MAX_TOKENS:
        raise InvalidInput(f"there can be at most {MAX_TOKENS:,} live tokens; revoke some")


def check_analysis(db: Connection, host_ids: Sequence[int]) -> None:
    """Raise, and so undo the transaction, if analysis left one of these hosts too many rows."""
    for series_count, standings_count in db.execute(_ANALYSED, {"hosts": host_ids}).all():
        if series_count > MAX_SERIES_A_HOST:
            raise InvalidInput(f"a host can have at most {MAX_SERIES_A_HOST:,} series of timings")
        if standings_count > MAX_STANDINGS_A_HOST:
            raise InvalidInput(
                f"a host can have at most {MAX_STANDINGS_A_HOST:,} standing verdicts"
            )
