"""Finds out whether the database can store anything, by writing to it every few seconds."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from sqlalchemy import Connection, select, update
from sqlalchemy.exc import SQLAlchemyError

from apufleet.errors import Unavailable
from apufleet_collector.db.database import Database, insert_missing
from apufleet_collector.db.schema import probe
from apufleet_collector.hosts import inventory
from apufleet_collector.maintenance.future_times import SKEW

# Seconds between probes: while they work, and while they fail.
_PERIOD, _RETRY = 5, 1
# A probe that takes more seconds than this has failed.
_PATIENCE = 10
# After a failure, since a full disk may have room for a few bytes but not for a report.
_FILLER_BYTES = 1 << 20

log = logging.getLogger(__name__)


def _write_probe(db: Connection, now: datetime, filler_bytes: int) -> bool:
    """Return whether the probe before was by a clock that is ahead of this one."""
    if filler_bytes and db.dialect.name == "postgresql":
        # Each table has free space of its own there, so only a new one shows that files can grow.
        table, rows = f"probe_{secrets.token_hex(4)}", filler_bytes // 1000
        db.exec_driver_sql(
            f"DO $$ BEGIN CREATE TABLE {table} AS SELECT repeat('x', 1000) "
            f"FROM generate_series(1, {rows}); DROP TABLE {table}; END $$"
        )
        filler_bytes = 0
    before = db.scalar(select(probe.c.offline_before))
    values = {
        "offline_before": now - inventory.STALE_AFTER,
        "filler": secrets.token_bytes(filler_bytes),
    }
    if not db.execute(update(probe), values).rowcount:
        db.execute(insert_missing(db, probe), {"id": 1, **values})
    return before is not None and before + inventory.STALE_AFTER > now + SKEW


class DatabaseWatch:
    def __init__(self, database: Database) -> None:
        self._database = database
        # When a probe last found another's from a later clock, on the monotonic clock.
        self._later_seen = -math.inf

    def sees_later_clock(self) -> bool:
        """Whether another collector is running whose clock is ahead of this one's."""
        return self._database.shared and time.monotonic() - self._later_seen < 2.5 * _PERIOD

    async def probe(self, filler_bytes: int = 0) -> bool:
        is_behind = await self._database.probe(_write_probe, datetime.now(UTC), filler_bytes)
        if is_behind:
            if self._database.shared and not self.sees_later_clock():
                log.warning("a collector's clock is, or was, over a minute ahead of this one's")
            self._later_seen = time.monotonic()
        return is_behind

    async def run(self, on_change: Callable[[bool], Awaitable[None]]) -> None:
        """Keep `database.problem` up to date, and tell `on_change` whether the database works."""
        database = self._database

        async def note(problem: str) -> None:
            before, database.problem = database.problem, problem
            if bool(problem) != bool(before):
                await on_change(not problem)
                if problem:
                    log.error("%s", problem)
                else:
                    log.info("the database is working again")

        while True:
            await _rest(database)
            suspect = database.is_suspect
            writing = asyncio.ensure_future(self.probe(_FILLER_BYTES * suspect))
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
                database.has_failed &= not suspect
                await note("")
            finally:
                writing.cancel()


async def _ends_in_time(work: asyncio.Future[bool]) -> bool:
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
            while not database.is_suspect:  # noqa: ASYNC110
                await asyncio.sleep(_RETRY / 4)
