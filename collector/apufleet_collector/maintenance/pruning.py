"""Deleting old history once an hour, and a retired host's at once, between the agents' writes."""

import asyncio
import logging
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

from apufleet.errors import Unavailable
from apufleet_collector.db.database import Database
from apufleet_collector.maintenance import retention

# Seconds.
_PERIOD = 3600
_FIRST_PERIOD = 60
# After each piece, the writer is left alone for this many times as long as the piece took.
_REST = 3
_WORTH_A_WARNING = timedelta(days=30)

log = logging.getLogger(__name__)


async def run(database: Database, age: timedelta | None) -> None:
    """Prune hourly. With no age, only advance the retention clock, in case one is set later."""
    since, period, warned = time.monotonic(), _FIRST_PERIOD, False
    while True:
        began, now = time.monotonic(), datetime.now(UTC)
        ran, since = timedelta(seconds=began - since), began
        try:
            trusted = await database.write(retention.advance_clock, now, ran)
            if age and now - trusted > _WORTH_A_WARNING and not warned:
                warned = True
                log.warning(
                    "the clock has jumped, or no collector ran for long: "
                    "history is pruned as if it were %s",
                    f"{trusted:%Y-%m-%d}",
                )
            if age and (gone := await prune(database, trusted - age, now)):
                log.info("pruned %s", ", ".join(f"{count} {name}" for name, count in gone.items()))
        except Exception as error:
            log.error("cannot prune: %s", error, exc_info=not isinstance(error, Unavailable))
        await asyncio.sleep(period)
        period = _PERIOD


async def prune(database: Database, cutoff: datetime, now: datetime) -> Counter[str]:
    """Delete what ended before the cutoff and nothing needs. Returns the rows, by table."""
    gone = Counter[str]()
    for rule in retention.RULES:
        after, last = 0, await database.read(retention.last_old, rule, cutoff, now)
        while after < last:
            began = time.monotonic()
            keys, after = await database.read(retention.next_piece, rule, cutoff, after, last)
            if keys:
                gone[rule.table.name] += await database.write(retention.remove, rule, keys)
            await asyncio.sleep(_REST * (time.monotonic() - began))
    return +gone


async def retire(database: Database, host: str) -> None:
    """Delete a host, with no rests since an operator waits. Other writes run between the pieces."""
    while not await database.write(retention.remove_some, host, datetime.now(UTC)):
        pass
