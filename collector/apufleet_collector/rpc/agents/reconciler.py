"""The periodic round: write what was batched, then act on what time and other collectors did."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

from sqlalchemy import Connection

from apufleet.errors import InvalidInput, Unavailable
from apufleet_collector.db.database import Database
from apufleet_collector.dispatch import offers
from apufleet_collector.findings import reruns, workarounds
from apufleet_collector.hosts import connections
from apufleet_collector.maintenance import future_times
from apufleet_collector.rpc.agents.stream import AgentStream
from apufleet_collector.rpc.signals import Signals
from apufleet_collector.schedules import scheduler

# All in seconds. The period bounds the delay of progress and of other collectors' changes.
_PERIOD = 0.25
# After a round comes a rest this many times as long, within the period, however urgent the next.
_REST = 3
# Hosts whose overdue work or reruns one round sees to, so that it soon looks for offers again.
_HOSTS_A_ROUND = 25
# With the heartbeat, this stays under half of inventory.STALE_AFTER.
_HEARTBEAT_CHECK = 10
# Between looks for what a restored database or a wrong clock has left.
_AUDIT = 2
# Seconds between looks for passes from the future. By the first, NTP has had time to set the clock.
_UNDATING = 3600

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self,
        database: Database,
        signals: Signals,
        streams: Mapping[str, AgentStream],
        sees_later_clock: Callable[[], bool] = bool,
    ) -> None:
        self._sees_later_clock = sees_later_clock
        self._database = database
        self._signals = signals
        self._streams = streams
        self._last_check = time.monotonic()
        self._flushing = asyncio.Lock()
        self._last_audit = -math.inf
        self._last_undating = time.monotonic()
        self._unreadable: set[int] = set()

    async def run(self) -> None:
        failing, began = False, time.monotonic()
        while True:
            rest = min(_REST * (time.monotonic() - began), _PERIOD)
            await asyncio.sleep(rest)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PERIOD - rest):
                    await self._signals.urgent.wait()
            self._signals.urgent.clear()
            began = time.monotonic()
            try:
                await self.round()
                failing = False
            except Exception as error:
                if not failing and not isinstance(error, Unavailable):
                    log.exception("cannot keep up jobs and schedules")
                failing = True

    async def round(self) -> None:
        self.check_heartbeats(time.monotonic())
        # A full disk may have room to set hosts offline, whose streams its errors have ended.
        if not self._database.is_suspect:
            await self.flush()
        await self._audit()
        await self._fire()
        # A stream that opens during the read may know of a newer cordon than the read does.
        streams = list(self._streams.values())
        due = await self._database.read(offers.due, datetime.now(UTC))
        for stream in streams:
            stream.cordon(due.cordons.get(stream.host_epoch.host_id))
        if due.offers or due.cancels:
            by_id = self._by_id()
            for host_id in by_id.keys() & due.offers:
                by_id[host_id].wake()
            for host_id in by_id.keys() & due.cancels.keys():
                by_id[host_id].cancel(due.cancels[host_id])
        for work, host_ids in (
            (offers.end_overdue, due.overdue),
            (reruns.queue, due.reruns),
            (workarounds.queue, due.workarounds),
        ):
            if host_ids:
                await self._database.write(_for_each, work, sorted(host_ids)[:_HOSTS_A_ROUND])
                self._signals.urgent.set()
        self._signals.jobs_changed()

    def check_heartbeats(self, clock: float) -> None:
        """Now and then, queue the heartbeats that have come, and end streams that are silent."""
        if clock - self._last_check < _HEARTBEAT_CHECK:
            return
        for stream in self._streams.values():
            stream.check_heartbeat()
        self._last_check = clock

    async def flush(self) -> None:
        """One at a time, so that an earlier heartbeat cannot overwrite a departure."""
        async with self._flushing:
            await self._flush()

    async def _flush(self) -> None:
        signals = self._signals
        if heartbeats := signals.heartbeats:
            signals.heartbeats = {}
            try:
                replaced = await self._database.write(connections.record, heartbeats)
            except BaseException:
                # A departure is noted only once, so it must wait for the next round.
                signals.heartbeats = heartbeats | signals.heartbeats
                raise
            if replaced:
                for stream in self._streams.values():
                    if stream.host_epoch in replaced:
                        stream.end(connections.Replaced())
        if progress := signals.progress:
            signals.progress = {}
            await self._database.write(offers.note_progress, progress)

    async def _audit(self) -> None:
        if time.monotonic() - self._last_audit < _AUDIT:
            return
        # The time is taken late, or a row that was written meanwhile would seem to be ahead.
        if not self._sees_later_clock() and await self._database.read(
            lambda db: future_times.are_stored(db, datetime.now(UTC))
        ):
            await self._database.write(lambda db: future_times.bring_back(db, datetime.now(UTC)))
        if time.monotonic() - self._last_undating > _UNDATING and not self._sees_later_clock():
            await self._database.write(lambda db: future_times.undate_passes(db, datetime.now(UTC)))
            self._last_undating = time.monotonic()
        stored = await self._database.read(offers.open_attempts)
        for stream in self._streams.values():
            stream.compare(stored.get(stream.host_epoch.host_id))
        self._last_audit = time.monotonic()

    async def _fire(self) -> None:
        for schedule_id in await self._database.read(scheduler.due, datetime.now(UTC)):
            try:
                await self._database.write(scheduler.fire, schedule_id, datetime.now(UTC))
            except InvalidInput as error:
                # Such as a zone that only another collector knows. The rest must still run.
                if schedule_id not in self._unreadable:
                    self._unreadable.add(schedule_id)
                    log.error("cannot fire schedule number %d: %s", schedule_id, error)

    def _by_id(self) -> dict[int, AgentStream]:
        return {stream.host_epoch.host_id: stream for stream in self._streams.values()}


def _for_each(
    db: Connection, work: Callable[[Connection, int, datetime], None], host_ids: Sequence[int]
) -> None:
    """Do the work for each host. The ids must be sorted, as hosts are always locked in order."""
    for host_id in host_ids:
        work(db, host_id, datetime.now(UTC))
