"""Keeps agents told of what the collector knows of their hosts' health.

Each collector reads this from the database, for all its agents together, so they need not confer.
"""

import asyncio
import logging
import time
import weakref
from collections.abc import Mapping
from datetime import UTC, datetime

from apufleet.errors import Unavailable
from apufleet_collector.db.database import Database
from apufleet_collector.rpc.agents.stream import AgentStream
from apufleet_collector.views import health_records

# Seconds between polls for changes.
_PERIOD = 0.5
# Seconds between fresh judgements with no change, since other hosts' results age.
_AT_LEAST_EVERY = 600
# A poll is followed by a rest this many times as long, within what an agent waits for an answer.
_REST = 20
_LONGEST_REST = 30
# Seconds by which the clock must be set for all records to be sent again.
_CLOCK_STEP = 60
# Records that are in memory at once.
_AT_ONCE = 100

log = logging.getLogger(__name__)


class _Sender:
    def __init__(self, database: Database, streams: Mapping[str, AgentStream]) -> None:
        self._database, self._streams = database, streams
        self._seen: int | None = None
        self._judged_at = 0.0
        self._booted = time.time() - time.monotonic()
        self._revisions: Mapping[int, int] = {}
        # By stream: its count of news and its host's revision, when its record was last read.
        self._sent = weakref.WeakKeyDictionary[AgentStream, tuple[int, int]]()

    async def poll(self) -> None:
        # Agents judge ages by the time in their record.
        before, self._booted = self._booted, time.time() - time.monotonic()
        if abs(self._booted - before) > _CLOCK_STEP:
            self._sent.clear()
        revision = await self._database.read(health_records.revision)
        if revision != self._seen or time.monotonic() - self._judged_at > _AT_LEAST_EVERY:
            self._revisions = await self._database.read(health_records.revisions, datetime.now(UTC))
            self._seen, self._judged_at = revision, time.monotonic()
        due = [each for each in self._streams.values() if self._sent.get(each) != self._mark(each)]
        for start in range(0, len(due), _AT_ONCE):
            await self._send(due[start : start + _AT_ONCE])

    def _mark(self, stream: AgentStream) -> tuple[int, int]:
        return stream.news, self._revisions[stream.host_epoch.host_id]

    async def _send(self, streams: list[AgentStream]) -> None:
        marks = {stream: self._mark(stream) for stream in streams}
        judging = {stream.host_epoch.host_id: stream.judges_health for stream in streams}
        records = await self._database.read(
            lambda db: health_records.read(db, judging, datetime.now(UTC))
        )
        for stream, mark in marks.items():
            self._sent[stream] = mark
            if record := records.get(stream.host_epoch.host_id):
                stream.tell(record, mark[0])


async def run(database: Database, streams: Mapping[str, AgentStream]) -> None:
    sender, failing = _Sender(database, streams), False
    while True:
        began = time.monotonic()
        try:
            if streams:
                await sender.poll()
            failing = False
        except Exception as error:
            if not failing and not isinstance(error, Unavailable):
                log.exception("cannot tell agents of their health")
            failing = True
        await asyncio.sleep(min(max(_REST * (time.monotonic() - began), _PERIOD), _LONGEST_REST))
