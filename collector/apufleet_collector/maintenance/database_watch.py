"""Finds out whether the database can store anything, by writing to it every few seconds."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from sqlalchemy import Connection, update
from sqlalchemy.exc import SQLAlchemyError

from apufleet.errors import Unavailable
from apufleet_collector.db.database import Database, insert_missing
from apufleet_collector.db.schema import probe
from apufleet_collector.hosts import inventory

# Seconds between probes: while they work, and while they fail.
_PERIOD, _RETRY = 5, 1
# A probe that takes more seconds than this has failed.
_PATIENCE = 10
# After a failure, since a full disk may have room for a few bytes but not for a report.
_FILLER_BYTES = 1 << 20

log = logging.getLogger(__name__)


def write_probe(db: Connection, now: datetime, filler_bytes: int = 0) -> None:
    if filler_bytes and db.dialect.name == "postgresql":
        # Each table has free space of its own there, so only a new one shows that files can grow.
        table, rows = f"probe_{secrets.token_hex(4)}", filler_bytes // 1000
        db.exec_driver_sql(
            f"DO $$ BEGIN CREATE TABLE {table} AS SELECT repeat('x', 1000) "
            f"FROM generate_series(1, {rows}); DROP TABLE {table}; END $$"
        )
        filler_bytes = 0
    values = {
        "offline_before": now - inventory.STALE_AFTER,
        "filler": secrets.token_bytes(filler_bytes),
    }
    if not db.execute(update(probe), values).rowcount:
        db.execute(insert_missing(db, probe), {"id": 1, **values})


async def run(database: Database, on_change: Callable[[bool], Awaitable[None]]) -> None:
    """Keep `database.problem` up to date, and call `on_change` with whether the database works."""

    async def note(problem: str) -> None:
        before, database.problem = database.problem, problem
        if bool(problem) != bool(before):
            await on_change(not problem)
            if problem:
                log.error("%s", problem)
            else:
                log.info("the database is working again")

    while True:
        filler = _FILLER_BYTES if database.problem or database.has_failed else 0
        database.has_failed = False
        writing = asyncio.ensure_future(database.probe(write_probe, datetime.now(UTC), filler))
        try:
            if not await _ends_in_time(writing):
                await note(f"the database {database.name} has not answered for {_PATIENCE} s")
                database.give_up_waiting()
            await writing
        except Unavailable as error:
            await note(str(error))
        except SQLAlchemyError as error:
            # Such as a table that is missing, while someone restores a dump.
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            await note(f"cannot use the database {database.name}: {cause}")
        else:
            await note("")
        finally:
            writing.cancel()
        await _rest(database)


async def _ends_in_time(work: asyncio.Future[None]) -> bool:
    """Count the waits, since the time may have passed while the collector itself was stopped."""
    for _ in range(10):
        if (await asyncio.wait([work], timeout=_PATIENCE / 10))[0]:
            return True
    return False


async def _rest(database: Database) -> None:
    await asyncio.sleep(_RETRY)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PERIOD - _RETRY):
            # Any thread may set the flag.
            while not (database.problem or database.has_failed):  # noqa: ASYNC110
                await asyncio.sleep(_RETRY / 4)
