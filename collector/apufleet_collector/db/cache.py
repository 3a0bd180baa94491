"""A cache of rows that never change, so that they are not read again for each report."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar, cast

from sqlalchemy import Connection

T = TypeVar("T")
Cache: TypeAlias = defaultdict[str, dict[Any, Any]]

# Entries on one topic. A fleet has a few thousand cases and stacks; beyond this, start again.
_MOST = 50_000


def empty() -> Cache:
    return defaultdict(dict)


def get(db: Connection, topic: str) -> Mapping[Any, Any]:
    known: Cache = db.info["known"]
    pending: Cache = db.info["pending"]
    return ChainMap(pending[topic], known[topic]) if pending.get(topic) else known[topic]


def put(db: Connection, topic: str, entries: Mapping[Any, Any]) -> None:
    db.info["pending"][topic].update(entries)


def for_snapshot(db: Connection, key: Hashable, make: Callable[[], T]) -> T:
    """Return what `make` does, and the same again for as long as the transaction cannot write."""
    if (made := db.info.get("snapshot")) is None:
        return make()
    if key not in made:
        made[key] = make()
    return cast(T, made[key])


@contextmanager
def attached(known: Cache) -> Iterator[dict[Hashable, Cache]]:
    """Yield the entries for Connection.info. New ones are kept only if the block commits."""
    pending = empty()
    yield {"known": known, "pending": pending}
    for topic, entries in pending.items():
        if len(known[topic]) + len(entries) > _MOST:
            # Replaced and not cleared, since another thread may be reading it.
            known[topic] = {}
        known[topic].update(entries)
