"""Keeps agents told which of their failures the whole build shares.

Each collector works this out from the database, once for all its agents, so they need not confer.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from datetime import UTC, datetime

from apufleet.errors import Unavailable
from apufleet_collector.db.database import Database
from apufleet_collector.findings import shared_failures
from apufleet_collector.rpc.agents.stream import AgentStream

# Seconds between polls for new results, and between fresh judgements if none is seen.
_PERIOD = 0.5
_AT_LEAST_EVERY = 60
# A poll is followed by a rest this many times as long, within what an agent waits for an answer.
_REST = 20
_LONGEST_REST = 30

log = logging.getLogger(__name__)


async def run(database: Database, streams: Mapping[str, AgentStream]) -> None:
    known: dict[str, list[shared_failures.SharedFailure]] = {}
    seen, judged_at, failing = None, 0.0, False
    while True:
        began = time.monotonic()
        try:
            revision = await database.read(shared_failures.revision) if streams else None
            if revision and (revision != seen or began - judged_at > _AT_LEAST_EVERY):
                known = await database.read(shared_failures.by_host, datetime.now(UTC))
                seen, judged_at = revision, began
            if revision:
                for name, stream in streams.items():
                    stream.notify(known.get(name, ()))
            failing = False
        except Exception as error:
            if not failing and not isinstance(error, Unavailable):
                log.exception("cannot tell which failures are shared")
            failing = True
        await asyncio.sleep(min(max(_REST * (time.monotonic() - began), _PERIOD), _LONGEST_REST))
