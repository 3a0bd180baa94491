"""Finding rows: a page at a time, or one by the start of its id.

Pagination is by keyset: a token holds the key of the last row, so pages never shift.
"""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sqlalchemy import Column, Connection, Select, Table, select, tuple_

from apufleet.errors import InvalidInput, NotFound, quoted
from apufleet_collector.db import schema
from apufleet_collector.db.schema import AnyRow

DEFAULT_SIZE = 100
MAX_SIZE = 1000
_MATCHES_SHOWN = 5


class ListRequest(Protocol):
    page_size: int
    page_token: str


@dataclass(frozen=True, eq=False)
class Pages:
    """One list of the API: its name in tokens, and the order of its rows."""

    kind: str
    # A unique id or name.
    key: Column[Any]
    descending: bool = False
    # Sorts before the key, for rows that are not stored in the order in which they are listed.
    time: Column[Any] | None = None

    def fetch(
        self,
        db: Connection,
        query: Select[*tuple[Any, ...]],
        request: ListRequest,
        most: int = MAX_SIZE,
    ) -> tuple[Sequence[AnyRow], str]:
        """Return the requested page of an unordered query, and the token of the next page."""
        size = min(request.page_size or DEFAULT_SIZE, MAX_SIZE, most)
        if request.page_token:
            position: Any = self.key
            last: Any = self.last_key(request.page_token)
            if self.time is not None:
                time = select(self.time).where(self.key == last).correlate(None).scalar_subquery()
                position, last = tuple_(self.time, self.key), tuple_(time, last)
            query = query.where(position < last if self.descending else position > last)
        columns = [self.key] if self.time is None else [self.time, self.key]
        query = query.order_by(*(each.desc() if self.descending else each for each in columns))
        rows = db.execute(query.limit(size + 1)).all()
        return rows[:size], self.next_token(rows, size)

    def last_key(self, token: str) -> int | str:
        """Return the key of the last row on the page that gave out this token."""
        try:
            text = base64.b64decode(token, b"-_", validate=True).decode()
        except ValueError:
            text = ""
        numeric = self.key.name == "id"
        pattern = "[0-9]{1,18}" if numeric else "[A-Za-z0-9._-]{1,253}"
        if match := re.fullmatch(f"{self.kind}:({pattern})", text):
            return int(match[1]) if numeric else match[1]
        raise InvalidInput(f"page_token is not a next_page_token from a list of {self.kind}")

    def next_token(self, rows: Sequence[AnyRow], shown: int) -> str:
        """Return the token for what follows the first `shown` rows, or "" if nothing does."""
        if len(rows) <= shown:
            return ""
        text = f"{self.kind}:{getattr(rows[shown - 1], self.key.name)}"
        return base64.urlsafe_b64encode(text.encode()).decode()


HOSTS = Pages("hosts", schema.hosts.c.name)
SCHEDULES = Pages("schedules", schema.schedules.c.name)
KNOWN_ISSUES = Pages("known issues", schema.known_issues.c.id)
RESULTS = Pages("results", schema.attempts.c.id)
SERIES = Pages("series", schema.series.c.id)
TOKENS = Pages("tokens", schema.tokens.c.id)
CHANGES = Pages("changes", schema.changes.c.id, descending=True)
FINDINGS = Pages("findings", schema.findings.c.id, descending=True)
JOBS = Pages("jobs", schema.jobs.c.id, descending=True)
QUARANTINES = Pages("quarantines", schema.quarantines.c.id, descending=True)
EVENTS = Pages(
    "events", schema.kernel_events.c.id, descending=True, time=schema.kernel_events.c.occurred_at
)


def find_by_prefix(db: Connection, table: Table, noun: str, prefix: str) -> AnyRow:
    """Return the one row whose public id starts with `prefix`. Errors call it a `noun`."""
    start = prefix.strip().lower()
    if not start:
        raise InvalidInput(f"give a {noun}'s id, or the start of it")
    matches: Sequence[AnyRow] = []
    if re.fullmatch(r"[0-9a-f]{1,16}", start):
        matches = db.execute(
            select(table)
            .where(table.c.public_id >= start, table.c.public_id < start + "g")
            .order_by(table.c.public_id)
            .limit(_MATCHES_SHOWN + 1)
        ).all()
    if not matches:
        raise NotFound(f"no {noun} has an id that starts with {quoted(prefix)}")
    if len(matches) > 1:
        shown = ", ".join(match.public_id for match in matches[:_MATCHES_SHOWN])
        more = " and more" if len(matches) > _MATCHES_SHOWN else ""
        raise InvalidInput(f"{noun} id {quoted(prefix)} is ambiguous: it matches {shown}{more}")
    return matches[0]
