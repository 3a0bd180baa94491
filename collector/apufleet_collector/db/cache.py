"""What a collector remembers of rows that never change, so as not to read them for each report."""

from collections import ChainMap, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from sqlalchemy import Connection

Memos: TypeAlias = defaultdict[str, dict[Any, Any]]

# Entries on one topic. A fleet has a few thousand cases and stacks; beyond this, start again.
_MOST = 50_000


def empty() -> Memos:
    return defaultdict(dict)


def get(db: Connection, topic: str) -> Mapping[Any, Any]:
    known: Memos = db.info["known"]
    learned: Memos = db.info["learned"]
    return ChainMap(learned[topic], known[topic]) if learned.get(topic) else known[topic]


def put(db: Connection, topic: str, entries: Mapping[Any, Any]) -> None:
    db.info["learned"][topic].update(entries)


@contextmanager
def attached(known: Memos) -> Iterator[dict[Hashable, Memos]]:
    """For Connection.info. What is learned is kept only if the block, and so the commit, ends."""
    learned = empty()
    yield {"known": known, "learned": learned}
    for topic, entries in learned.items():
        if len(known[topic]) + len(entries) > _MOST:
            # Replaced and not cleared, since another thread may be reading it.
            known[topic] = {}
        known[topic].update(entries)
