"""Finding a row by the start of its public id, as people type it."""

import re
from collections.abc import Sequence

from sqlalchemy import Connection, Table, select

from apufleet.errors import InvalidInput, NotFound, quoted
from apufleet_collector.db.schema import AnyRow

_MATCHES_SHOWN = 5


def find(db: Connection, table: Table, noun: str, prefix: str) -> AnyRow:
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
