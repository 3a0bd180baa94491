"""Each stack that a host's runtimes have had, from when it was first seen."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, insert, select

from apufleet import stacks
from apufleet.v1.history_pb2 import StackChange
from apufleet_collector.db.schema import fingerprints, stack_history


class Step(NamedTuple):
    time: datetime
    runtime: str
    components: Mapping[str, str]
    # None for the first stack on record.
    changes: Sequence[StackChange] | None


def record(db: Connection, host_id: int, digests: Mapping[str, str], now: datetime) -> None:
    """By runtime. The fingerprints must be stored already."""
    for runtime, digest in digests.items():
        stack = select(fingerprints.c.id).where(fingerprints.c.digest == digest).scalar_subquery()
        row = {"host_id": host_id, "runtime": runtime, "seen_at": now, "fingerprint_id": stack}
        db.execute(insert(stack_history).values(row))


def of_host(db: Connection, host_id: int, most: int) -> list[Step]:
    """Newest first."""
    own = stack_history.alias("own")
    earlier = select(fingerprints.c.components).join_from(own, fingerprints)
    earlier = earlier.where(own.c.host_id == host_id, own.c.runtime == stack_history.c.runtime)
    earlier = earlier.where(own.c.id < stack_history.c.id).order_by(own.c.id.desc()).limit(1)
    before = earlier.correlate(stack_history).scalar_subquery().label("before")
    rows = db.execute(
        select(stack_history.c.seen_at, stack_history.c.runtime, fingerprints.c.components, before)
        .join_from(stack_history, fingerprints)
        .where(stack_history.c.host_id == host_id)
        .order_by(stack_history.c.id.desc())
        .limit(most)
    )
    return [
        Step(
            r.seen_at,
            r.runtime,
            r.components,
            r.before and stacks.differences(r.before, r.components),
        )
        for r in rows
    ]
