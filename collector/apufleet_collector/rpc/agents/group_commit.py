"""Group commit: what many hosts have waiting shares one transaction, and so one sync to disk."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from sqlalchemy import Connection

from apufleet.errors import Unavailable
from apufleet_collector.db.database import Database
from apufleet_collector.dispatch import offers, reports
from apufleet_collector.hosts import connections

Item = TypeVar("Item")
Answer = TypeVar("Answer")
T = TypeVar("T")
Step: TypeAlias = Callable[[Connection, datetime], T]

# Enough to spread the cost of a transaction, and few enough that it ends within about 0.1 s.
_MOST = 64
# Bytes of reports, for the same reason.
_HEAVIEST = 256 << 10


class _Waiting(NamedTuple):
    host: str
    item: Any
    weight: int
    answer: asyncio.Future[Any]


class Grouper(Generic[Item, Answer]):
    """Writes items in groups, with no delay: a group is what came during the previous write.

    `work` gets items of different hosts, and answers each. It locks no other host. It is
    `repeatable` if a second try gives the same answers after a first that did commit.
    """

    def __init__(
        self,
        database: Database,
        work: Callable[[Connection, Sequence[Item], datetime], Sequence[Answer]],
        writers: int = 1,
        *,
        repeatable: bool = True,
    ) -> None:
        self._database = database
        self._work = work
        self._waiting: deque[_Waiting] = deque()
        self._writers = writers
        self._repeatable = repeatable
        self._draining = 0
        self._tasks: set[asyncio.Task[None]] = set()

    async def write(self, host: str, item: Item, weight: int = 0) -> Answer:
        """Queue the item, and return its answer once it is committed."""
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(host, item, weight, answer))
        # A further writer is worth its transaction only once a queue has formed.
        if self._draining < self._writers and len(self._waiting) > self._draining * _MOST // 2:
            self._draining += 1
            self._keep(asyncio.create_task(self._drain()))
        return await answer

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _drain(self) -> None:
        try:
            while group := self._next_group():
                await self._write_group(group)
        finally:
            self._draining -= 1

    def _next_group(self) -> list[_Waiting]:
        group: dict[str, _Waiting] = {}
        weight = 0
        while self._waiting and len(group) < _MOST and weight < _HEAVIEST:
            if self._waiting[0].host in group:
                break
            if not (each := self._waiting.popleft()).answer.done():
                group[each.host] = each
                weight += each.weight
        return list(group.values())

    async def _write_group(self, group: list[_Waiting]) -> None:
        try:
            answers = await self._database.write(self._together, group)
        except Exception as error:
            answers = {}
            # When the database fails, the commit may have happened all the same.
            in_doubt = isinstance(error, Unavailable) and not self._repeatable
            if in_doubt or len(group) == 1:
                for each in group:
                    if not each.answer.done():
                        each.answer.set_exception(error)
        for each in group:
            if each.answer.done():
                continue
            if each.host in answers:
                each.answer.set_result(answers[each.host])
            else:
                # Retried alone, so that one host's error or lock holds up no other.
                self._keep(asyncio.create_task(self._write_alone(each)))

    def _together(self, db: Connection, group: list[_Waiting]) -> dict[str, Answer]:
        # A group never waits for a host, so the order in which it takes them cannot deadlock.
        free = connections.lock_free(db, [each.host for each in group])
        items = {each.host: each.item for each in group if each.host in free}
        answers = self._work(db, list(items.values()), datetime.now(UTC)) if items else []
        return dict(zip(items, answers, strict=True))

    async def _write_alone(self, each: _Waiting) -> None:
        try:
            [answer] = await self._database.write(
                lambda db: self._work(db, [each.item], datetime.now(UTC))
            )
        except Exception as error:
            if not each.answer.done():
                each.answer.set_exception(error)
        else:
            if not each.answer.done():
                each.answer.set_result(answer)


class Groups:
    """The writes that agents cause. Each kind has its own queue, so none starves another."""

    def __init__(self, database: Database) -> None:
        # The server then stores one group while the collector analyses the next.
        self.reports = Grouper(database, reports.store_reports, 2 if database.shared else 1)
        # An error ends the stream, and the next connection withdraws an offer that was never sent.
        self.offers = Grouper(database, offers.offers, repeatable=False)
        self.admissions: Grouper[Step[offers.Admission], offers.Admission] = Grouper(
            database, _in_turn
        )
        self.replies: Grouper[Step[None], None] = Grouper(database, _in_turn)


def _in_turn(db: Connection, steps: Sequence[Step[T]], now: datetime) -> list[T]:
    return [step(db, now) for step in steps]
