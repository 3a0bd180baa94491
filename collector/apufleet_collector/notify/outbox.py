"""The receivers that collectors have, and each one's queue of messages."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import (
    ColumnElement,
    Connection,
    delete,
    exists,
    func,
    insert,
    literal,
    select,
    update,
)

from apufleet.printing.words import counted
from apufleet.v1 import notification_pb2
from apufleet_collector.db import locks
from apufleet_collector.db.database import insert_missing
from apufleet_collector.db.schema import news, outbox, receivers, troubles
from apufleet_collector.notify.receivers import PARTLY, REFUSALS, Message

# A collector that dies while it sends keeps the others from that receiver for this long.
LEASE = timedelta(seconds=30)
_FIRST_PAUSE = timedelta(seconds=5)
_LONGEST_PAUSE = timedelta(minutes=1)
# A try that is further ahead was set by a clock that has since gone back.
_FURTHEST = timedelta(minutes=10)
# After so many failed tries, a message that is refused makes way for those behind it.
_TRIES_IF_REFUSED = 5
# Beyond either, a receiver's oldest message is given up.
_MOST_WAITING = 50
_OLDEST = timedelta(days=3)
# A message that is later than this says when it was written.
_LATE = timedelta(minutes=5)
_WORKING = {"failures": 0, "error": "", "failing_since": None}


def register(
    db: Connection, names: Sequence[str], unseen_since: datetime | None, now: datetime
) -> None:
    """Note that a collector has these receivers. Remove any others not seen since that time."""
    locks.hold(db, locks.Lock.NOTIFICATIONS)
    for name in names:
        times = dict.fromkeys(("added_at", "seen_at", "next_try_at"), now)
        db.execute(insert_missing(db, receivers), {"name": name, **times})
    own = receivers.c.name.in_(names)
    db.execute(update(receivers).where(own), {"seen_at": now})
    if unseen_since:
        db.execute(delete(receivers).where(~own, receivers.c.seen_at < unseen_since))
    for table in (news, troubles):
        db.execute(delete(table).where(~exists().select_from(receivers)))


def add(db: Connection, message: Message, now: datetime) -> None:
    for name in db.scalars(select(receivers.c.name)).all():
        db.execute(insert(outbox), {"receiver": name, "created_at": now, **message._asdict()})


def is_due(db: Connection, name: str, now: datetime) -> bool:
    return db.execute(select(receivers.c.name).where(_due(name, now))).first() is not None


def claim(db: Connection, name: str, now: datetime) -> tuple[int, Message] | None:
    """Take the receiver for one lease, if it is due, and return its oldest message with its id."""
    taking = update(receivers).where(_due(name, now)).returning(receivers.c.dropped)
    if (dropped := db.scalar(taking, {"next_try_at": now + LEASE})) is None:
        return None
    waiting = select(outbox).where(outbox.c.receiver == name).order_by(outbox.c.id)
    if not (row := db.execute(waiting.limit(1)).first()):
        return None
    notes = []
    if now - row.created_at > _LATE:
        notes.append(f"This was delayed: it is from {row.created_at.astimezone():%a %H:%M %Z}.")
    if dropped:
        notes.append(
            f"{counted(dropped, 'earlier message')} never reached you: see apufleet status"
        )
    return row.id, Message(row.tone, row.title, "\n".join([*notes, row.body]))


def extend(db: Connection, name: str, error: str, now: datetime) -> None:
    """Renew the lease of a receiver that is slow to answer, and show it as failing meanwhile."""
    failing = _failing(error, now) | {"next_try_at": now + LEASE}
    db.execute(update(receivers).where(receivers.c.name == name).values(failing))


def settle(db: Connection, name: str, message_id: int, error: str, now: datetime) -> bool:
    """Record how a try ended, and end the lease. Returns whether the last try ended otherwise."""
    own = receivers.c.name == name
    if not (
        row := db.execute(select(receivers).where(own).with_for_update(key_share=True)).first()
    ):
        return False
    values = _failing(error, now) | {"failures": row.failures + 1}
    if not error:
        values = dict(_WORKING)
    if error in ("", PARTLY):
        db.execute(delete(outbox).where(outbox.c.id == message_id))
        values |= {"dropped": 0, "delivered_at": now, "next_try_at": now}
    else:
        refused = REFUSALS.fullmatch(error) and row.failures + 1 >= _TRIES_IF_REFUSED
        values["dropped"] = row.dropped + _give_up(db, name, message_id if refused else None, now)
        values["next_try_at"] = now + min(_FIRST_PAUSE * 2 ** min(row.failures, 16), _LONGEST_PAUSE)
    db.execute(update(receivers).where(own).values(values))
    return error != (row.error if row.failures else "")


def forget_errors(db: Connection, names: Sequence[str]) -> None:
    """For receivers whose URL may have been corrected, and that have no message to show it by."""
    idle = ~exists().where(outbox.c.receiver == receivers.c.name)
    db.execute(update(receivers).where(receivers.c.name.in_(names), idle), _WORKING)


def release(db: Connection, names: Sequence[str], now: datetime) -> None:
    """End the lease or the pause of receivers that no other collector can be sending to."""
    db.execute(update(receivers).where(receivers.c.name.in_(names)), {"next_try_at": now})


def states(db: Connection) -> list[notification_pb2.Receiver]:
    waiting = select(func.count()).where(outbox.c.receiver == receivers.c.name).scalar_subquery()
    shown = receivers.c["name", "error", "failing_since", "delivered_at", "dropped", "failures"]
    rows = db.execute(select(*shown, waiting.label("waiting")).order_by(receivers.c.name))
    return [notification_pb2.Receiver(**row._asdict()) for row in rows]


def _due(name: str, now: datetime) -> ColumnElement[bool]:
    next_try = receivers.c.next_try_at
    free = (next_try <= now) | (next_try > now + _FURTHEST)
    return (receivers.c.name == name) & free & exists().where(outbox.c.receiver == name)


def _failing(error: str, now: datetime) -> dict[str, object]:
    since = receivers.c.failing_since
    return {"error": error, "failing_since": func.coalesce(since, literal(now, since.type))}


def _give_up(db: Connection, name: str, refused: int | None, now: datetime) -> int:
    """Delete what is too old, too much or refused. The newest stays, to tell of the others."""
    waiting = select(*outbox.c["id", "created_at"]).where(outbox.c.receiver == name)
    rows = db.execute(waiting.order_by(outbox.c.id.desc())).all()
    going = [
        row.id
        for place, row in enumerate(rows)
        if place and (place >= _MOST_WAITING or row.id == refused or now - row.created_at > _OLDEST)
    ]
    return db.execute(delete(outbox).where(outbox.c.id.in_(going))).rowcount
