"""Keeps the table `troubles` up to date, and turns what is due into messages.

The two steps that write hold one lock and read again under it, so any number of collectors may
take them, and each trouble is told once.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from sqlalchemy import Connection, bindparam, delete, func, insert, select

from apufleet_collector.db import locks
from apufleet_collector.db.schema import attempts, findings, hosts, news, receivers, troubles
from apufleet_collector.findings.speed import ENDINGS
from apufleet_collector.notify import grouping, outbox, sightings, wording
from apufleet_collector.notify import troubles as rules
from apufleet_collector.notify.sightings import Watch
from apufleet_collector.notify.troubles import Trouble

# A lone host has no other to wait for, only the rest of its own news.
_WAIT_ALONE = timedelta(seconds=2)
_WAIT_IN_A_FLEET = timedelta(seconds=10)
_DELETE = delete(troubles).where(
    troubles.c.host_id == bindparam("host"), troubles.c.subject == bindparam("which")
)

_Key = tuple[int, str]


class Tracker:
    def __init__(self, page: str, after: timedelta, since: datetime) -> None:
        self._page, self._after = page, after
        # Since when this collector has been there for agents. It blames no host for before that.
        self.since = since

    def with_news(self, db: Connection) -> list[int]:
        return list(db.scalars(select(news.c.host_id).distinct()))

    def changed(self, db: Connection, now: datetime) -> list[int]:
        """List the hosts whose troubles are not as stored, whatever has changed them."""
        return list({host_id for (host_id, _), _ in self._changes(db, None, (), now)})

    def update(self, db: Connection, host_ids: Sequence[int], now: datetime) -> None:
        """Store these hosts' troubles as they are now, and use up their news."""
        locks.hold(db, locks.Lock.NOTIFICATIONS)
        taken = delete(news).where(news.c.host_id.in_(host_ids)).returning(news.c.finding_id)
        opened = set(filter(None, db.scalars(taken)))
        _store(db, dict(self._changes(db, host_ids, opened, now)))

    def falls_due(self, db: Connection, after: datetime, now: datetime) -> bool:
        query = select(troubles.c.due_at).where(troubles.c.due_at > after, troubles.c.due_at <= now)
        return db.execute(query.limit(1)).first() is not None

    def plan(self, db: Connection, now: datetime) -> grouping.Plan:
        if not (watch := self._watch(db)):
            return grouping.Plan([], [])
        known = list(_stored(db, None).values())
        if now - self.since < self._after:
            # These may be about to connect again, or to catch up.
            known = [each for each in known if each.announced or each.kind not in rules.ABSENCES]
        at_work = set(db.scalars(select(attempts.c.host_id).where(attempts.c.outcome.is_(None))))
        return grouping.plan(known, at_work.union(self.with_news(db)), watch.turned_on, now)

    def tell(self, db: Connection, now: datetime) -> None:
        """Put what is due into each receiver's queue, and mark it as told."""
        locks.hold(db, locks.Lock.NOTIFICATIONS)
        messages, covered = self.plan(db, now)
        marked = [replace(each, announced=True, due_at=None) for each in covered]
        for groups in messages:
            outbox.add(db, wording.message(db, groups, self._page, now), now)
            marked += [rules.told(each, now) for group in groups for each in group.troubles]
        _store(db, {_key(each): each for each in marked})

    def _watch(self, db: Connection) -> Watch | None:
        if not (turned_on := db.scalar(select(func.min(receivers.c.added_at)))):
            return None
        alone = len(db.scalars(select(hosts.c.id).limit(2)).all()) < 2
        return Watch(turned_on, self.since, self._after, _WAIT_ALONE if alone else _WAIT_IN_A_FLEET)

    def _changes(
        self, db: Connection, host_ids: Sequence[int] | None, opened: Iterable[int], now: datetime
    ) -> Iterator[tuple[_Key, Trouble | None]]:
        if not (watch := self._watch(db)):
            return
        before, lasting = _stored(db, host_ids), defaultdict(set)
        for each in before.values():
            if each.announced or not each.ended_at:
                lasting[each.host_id].add(each.subject)
        present, past = sightings.read(db, watch, host_ids, lasting, set(opened), now)
        there = {_key(each.trouble) for each in present}
        after = dict(before)
        # A finding that grows by another check is still one cause.
        causes = {(it.finding_id, it.kind): it.cause for it in before.values() if it.finding_id}
        for sighting in [*(each for each in past if _key(each.trouble) not in there), *present]:
            found, key = sighting.trouble, _key(sighting.trouble)
            if found.finding_id and (cause := causes.get((found.finding_id, found.kind))):
                found = replace(found, cause=cause)
            after[key] = rules.seen(after.get(key), sighting._replace(trouble=found), now)
        for key, trouble in after.items():
            kept: Trouble | None = trouble
            if key not in there:
                silent = not trouble.ended_at and _ends_silently(db, trouble)
                kept = rules.unseen(trouble, None if silent else watch.wait, now)
            if kept != before.get(key):
                yield key, kept


def _ends_silently(db: Connection, trouble: Trouble) -> bool:
    """Resets and workarounds only cease, and a speed that is now the baseline has not changed."""
    if trouble.kind not in (rules.SLOWER, rules.FASTER, rules.BACKEND_GONE, rules.BROKEN):
        return trouble.kind in (rules.RESET, rules.WORKAROUND)
    query = select(*findings.c["state", "note"]).where(findings.c.id == trouble.finding_id)
    row = db.execute(query).first()
    return not row or row.state != "resolved" or row.note == ENDINGS["adopted"]


def _key(trouble: Trouble) -> _Key:
    return trouble.host_id, trouble.subject


def _stored(db: Connection, host_ids: Sequence[int] | None) -> dict[_Key, Trouble]:
    query = select(troubles)
    if host_ids is not None:
        query = query.where(troubles.c.host_id.in_(host_ids))
    return {(row.host_id, row.subject): Trouble(*row) for row in db.execute(query)}


def _store(db: Connection, changes: dict[_Key, Trouble | None]) -> None:
    if changes:
        db.execute(_DELETE, [{"host": host_id, "which": subject} for host_id, subject in changes])
    if rows := [vars(each) for each in changes.values() if each]:
        db.execute(insert(troubles), rows)
