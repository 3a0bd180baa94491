"""Kernel events: storing each once, and listing them."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from sqlalchemy import Connection, bindparam, select, update

from apufleet.errors import InvalidInput, unknown
from apufleet.v1.agent_pb2 import AgedEvent
from apufleet.v1.event_pb2 import KernelEvent
from apufleet.v1.fleet_pb2 import ListEventsRequest, ListEventsResponse
from apufleet_collector.db import pagination
from apufleet_collector.db.database import insert_missing
from apufleet_collector.db.schema import hosts, kernel_events
from apufleet_collector.hosts import inventory, news

# The kinds in which the driver reset the GPU or a part of it, or could not.
RESETS = (
    *("reset", "reset_failed", "ring_reset", "ring_reset_failed"),
    *("vram_lost", "wedged", "resume_failed"),
)
# The columns that are fields of KernelEvent too.
_FIELDS = ("boot_id", "sequence", "seconds_since_boot", "kind", "pci", "message", "process", "pid")


def store(db: Connection, host_id: int, events: Sequence[AgedEvent], now: datetime) -> None:
    """Store a host's events. One that is already there changes only by gaining a culprit."""
    if not events:
        return
    db.execute(
        insert_missing(db, kernel_events),
        [
            {
                "host_id": host_id,
                "occurred_at": now - timedelta(microseconds=each.age.ToMicroseconds()),
                **{name: getattr(each.event, name) for name in _FIELDS},
            }
            for each in events
        ],
    )
    if any(each.event.kind in RESETS for each in events):
        news.note(db, host_id)
    if blamed := [each.event for each in events if each.event.pid]:
        db.execute(
            update(kernel_events).where(
                kernel_events.c.host_id == host_id,
                kernel_events.c.boot_id == bindparam("boot"),
                kernel_events.c.sequence == bindparam("record"),
                kernel_events.c.pid == 0,
            ),
            [
                {"boot": it.boot_id, "record": it.sequence, "process": it.process, "pid": it.pid}
                for it in blamed
            ],
        )


def page(db: Connection, request: ListEventsRequest) -> ListEventsResponse:
    columns = kernel_events.c
    query = select(kernel_events, hosts.c.name).join_from(kernel_events, hosts)
    query = query.where(*inventory.chosen(db, columns.host_id, request.host, request.labels))
    if request.kinds:
        query = query.where(columns.kind.in_(_checked_kinds(db, set(request.kinds))))
    if request.HasField("since"):
        try:
            query = query.where(columns.occurred_at >= request.since.ToDatetime(UTC))
        except (ValueError, OverflowError):
            raise InvalidInput("since is not a time in the years 1 to 9999") from None
    rows, token = pagination.EVENTS.fetch(db, query, request)
    found = [
        KernelEvent(
            host=row.name, time=row.occurred_at, **{name: getattr(row, name) for name in _FIELDS}
        )
        for row in rows
    ]
    return ListEventsResponse(events=found, next_page_token=token)


def _checked_kinds(db: Connection, wanted: set[str]) -> set[str]:
    """Refuse an unknown kind, since a misspelt one would look like one that never happened."""
    known = {kind.name for kind in inventory.checks(db, "").event_kinds}
    if not wanted <= known:
        known.update(db.scalars(select(kernel_events.c.kind).distinct()))
    if misspelt := wanted - known:
        why = "" if known else "; no agent has said yet which kinds there are"
        raise InvalidInput(unknown("kind", min(misspelt), known) + why)
    return wanted
