"""Finding rows: a page at a time, or one by the start of its id.

Pagination is by keyset: a token holds the key of the last row, so pages never shift.
"""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, Table, select

from apufleet.errors import InvalidInput, NotFound, quoted
from apufleet_collector.db.schema import AnyRow

DEFAULT_SIZE = 100
MAX_SIZE = 1000
_MATCHES_SHOWN = 5


@dataclass(frozen=True)
class Pages:
    kind: str
    column: str
    key_pattern: str

    def size(self, asked: int) -> int:
        return min(asked or DEFAULT_SIZE, MAX_SIZE)

    def key(self, token: str) -> str:
        try:
            text = base64.b64decode(token, b"-_", validate=True).decode()
        except ValueError:
            text = ""
        if match := re.fullmatch(f"{self.kind}:({self.key_pattern})", text):
            return match[1]
        raise InvalidInput(f"page_token is not a next_page_token from a list of {self.kind}")

    def cut(self, rows: Sequence[AnyRow], size: int) -> tuple[Sequence[AnyRow], str]:
        """The page and the next token, from a query for one row more than `size`."""
        if len(rows) <= size:
            return rows, ""
        text = f"{self.kind}:{getattr(rows[size - 1], self.column)}"
        return rows[:size], base64.urlsafe_b64encode(text.encode()).decode()


HOSTS = Pages("hosts", "name", r"[A-Za-z0-9._-]{1,253}")
JOBS = Pages("jobs", "id", r"[0-9]{1,18}")
EVENTS = Pages("events", "id", r"[0-9]{1,18}")
KNOWN_ISSUES = Pages("known issues", "id", r"[0-9]{1,18}")
SCHEDULES = Pages("schedules", "name", r"[A-Za-z0-9._-]{1,253}")
QUARANTINES = Pages("quarantines", "id", r"[0-9]{1,18}")
FINDINGS = Pages("findings", "id", r"[0-9]{1,18}")
SERIES = Pages("series", "id", r"[0-9]{1,18}")
TOKENS = Pages("tokens", "id", r"[0-9]{1,18}")
CHANGES = Pages("changes", "id", r"[0-9]{1,18}")


def find_by_prefix(db: Connection, table: Table, noun: str, prefix: str) -> AnyRow:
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
