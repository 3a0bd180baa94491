"""The loops behind notifications: one finds what to tell, and one for each receiver sends."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta

from apufleet.errors import Unavailable
from apufleet_collector.db.database import Database
from apufleet_collector.notify import outbox
from apufleet_collector.notify.receivers import NO_ANSWER, Receiver
from apufleet_collector.notify.tracking import Tracker

# Seconds between polls for news, and for messages to send.
_PERIOD = 0.5
# All hosts are judged at most this often, with a rest this many times as long as that took.
_SWEEP_PERIOD = 5
_SWEEP_REST = 50
# Hosts in one transaction, after which the writer is left alone this many times as long.
_AT_ONCE = 50
_REST = 2
# A longer gap between two rounds is an outage, or a suspend of this machine.
_GAP = timedelta(minutes=2)
# A receiver that no collector has had for the second time is removed, with its messages.
_REGISTER_PERIOD = 600
_FORGOTTEN = timedelta(hours=1)
# Seconds that a stopping collector gives a message on its way, which would else be sent again.
_STOP_GRACE = 1

log = logging.getLogger(__name__)


async def prepare(database: Database, receivers: Sequence[Receiver]) -> None:
    """Register the receivers. Call it before agents are served, so that no news is missed."""
    names, now = [each.name for each in receivers], _now()
    if database.shared:
        await database.write(outbox.register, names, None, now)
    else:
        await database.write(outbox.register, names, datetime.max.replace(tzinfo=UTC), now)
        await database.write(outbox.release, names, now)
    if names:
        await database.write(outbox.forget_errors, names)
        log.info("sending notifications to %s", ", ".join(names))


async def run(
    database: Database, receivers: Sequence[Receiver], page: str, after: timedelta
) -> None:
    """Work until cancelled. `page` is the base of links, and `after` is --notify-after."""
    names, started = [each.name for each in receivers], time.monotonic()

    async def register() -> None:
        # After an outage of all collectors, the others need time to come back.
        settled = time.monotonic() - started > _FORGOTTEN.total_seconds()
        await database.write(
            outbox.register, names, _now() - _FORGOTTEN if settled else None, _now()
        )

    async with asyncio.TaskGroup() as tasks:
        if database.shared:
            tasks.create_task(_repeat(register, _REGISTER_PERIOD))
        if receivers:
            tasks.create_task(_repeat(_Watcher(database, Tracker(page, after, _now())).round))
        for receiver in receivers:
            tasks.create_task(_repeat(_Sender(database, receiver).round))


class _Watcher:
    def __init__(self, database: Database, tracker: Tracker) -> None:
        self._database, self._tracker = database, tracker
        self._last_round = _now()
        self._next_sweep = 0.0

    async def round(self) -> None:
        database, tracker, now = self._database, self._tracker, _now()
        if abs(now - self._last_round) > _GAP:
            tracker.since = now
        changed = set(await database.read(tracker.with_news))
        if sweeping := (began := time.monotonic()) >= self._next_sweep:
            self._next_sweep = began + _SWEEP_PERIOD
            changed.update(await database.read(tracker.changed, now))
            self._next_sweep = began + max(_SWEEP_PERIOD, _SWEEP_REST * (time.monotonic() - began))
        host_ids = sorted(changed)
        for start in range(0, len(host_ids), _AT_ONCE):
            began, batch = time.monotonic(), host_ids[start : start + _AT_ONCE]
            await database.write(lambda db, own: tracker.update(db, own, _now()), batch)
            await asyncio.sleep(_REST * (time.monotonic() - began))
        due = sweeping or await database.read(tracker.falls_due, self._last_round, now)
        if due and any(await database.read(tracker.plan, now)):
            await database.write(lambda db: tracker.tell(db, _now()))
        self._last_round = now


class _Sender:
    def __init__(self, database: Database, receiver: Receiver) -> None:
        self._database, self._receiver, self._name = database, receiver, receiver.name
        # The id of the message that is on its way, and its outcome, until that is recorded.
        self._sending: tuple[int, asyncio.Future[str]] | None = None

    async def round(self) -> None:
        try:
            while self._sending or await self._begin():
                await self._follow(outbox.LEASE.total_seconds() / 3)
        except asyncio.CancelledError:
            if self._sending:
                with contextlib.suppress(Unavailable):
                    await self._follow(_STOP_GRACE, stopping=True)
            raise

    async def _begin(self) -> bool:
        if not await self._database.read(outbox.is_due, self._name, _now()):
            return False
        if claimed := await self._database.write(lambda db: outbox.claim(db, self._name, _now())):
            self._sending = claimed[0], self._receiver.send(claimed[1])
        return bool(claimed)

    async def _follow(self, seconds: float, *, stopping: bool = False) -> None:
        """Wait this long for the outcome, and record it or that there is none yet."""
        assert self._sending
        (message_id, outcome), name = self._sending, self._name
        await asyncio.wait([outcome], timeout=seconds)
        if outcome.done():
            error = outcome.result()
            is_news = await self._database.write(outbox.settle, name, message_id, error, _now())
            self._sending = None
            if is_news and error:
                log.warning("cannot notify %s: %s", name, error)
            elif is_news:
                log.info("notifications reach %s again", name)
        elif stopping:
            await self._database.write(outbox.release, [name], _now())
        else:
            await self._database.write(outbox.extend, name, NO_ANSWER, _now())


async def _repeat(work: Callable[[], Awaitable[None]], period: float = _PERIOD) -> None:
    failing = False
    while True:
        try:
            await work()
            failing = False
        except Exception as error:
            if not failing and not isinstance(error, Unavailable):
                log.exception("cannot work on notifications")
            failing = True
        await asyncio.sleep(period)


def _now() -> datetime:
    return datetime.now(UTC)
