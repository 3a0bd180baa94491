"""Copying every row of one database into an empty one, on any pair of engines."""

import hashlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Table, exc, func, insert, inspect, select, text

from apufleet.errors import Conflict, Unavailable
from apufleet_collector.db.schema import AnyRow, metadata

_ROWS_AT_ONCE = 2000


def require_empty(db: Connection, name: str) -> None:
    for table in sorted(metadata.tables.keys() & set(inspect(db).get_table_names())):
        if db.execute(select(1).select_from(metadata.tables[table]).limit(1)).first():
            raise Conflict(f"the database {name} is not empty: its table {table} has rows")


def copy(source: Connection, target: Connection, target_name: str) -> dict[str, int]:
    """Copy and verify all rows, and count them by table. Both sides need the present schema."""
    if target.dialect.name == "postgresql":
        tables = ", ".join(map(target.dialect.identifier_preparer.quote, metadata.tables))
        target.execute(text(f"LOCK TABLE {tables} IN EXCLUSIVE MODE"))
    require_empty(target, target_name)
    counts = {}
    for table in metadata.sorted_tables:
        count = written = 0
        for rows in _rows(source, table):
            target.execute(insert(table), [row._asdict() for row in rows])
            count, written = count + len(rows), written + _checksum(rows)
        if sum(map(_checksum, _rows(target, table))) != written:
            raise Unavailable(f"the copy of table {table.name} differs from the original")
        if table.autoincrement_column is not None:
            _count_on_from(target, table, _last_key(source, table))
        counts[table.name] = count
    return counts


def _rows(db: Connection, table: Table) -> Iterator[Sequence[AnyRow]]:
    try:
        query = select(table).execution_options(yield_per=_ROWS_AT_ONCE)
        yield from db.execute(query).partitions()
    except (exc.DBAPIError, ValueError) as error:
        # Otherwise it would be blamed on the database that is being written.
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        raise Unavailable(f"cannot read table {table.name} on {db.dialect.name}: {cause}") from None


def _checksum(rows: Sequence[AnyRow]) -> int:
    """Return the sum of the rows' hashes, since the engines return rows in orders of their own."""
    texts = (repr([_plain(value) for value in row]).encode() for row in rows)
    return sum(int.from_bytes(hashlib.sha256(each).digest()) for each in texts)


def _plain(value: Any, in_json: bool = False) -> Any:
    """Drop what an engine may change: a time's zone, the order of keys, a number's spelling."""
    if isinstance(value, datetime):
        return value.astimezone(UTC)
    if isinstance(value, dict):
        return {key: _plain(value[key], True) for key in sorted(value)}
    if isinstance(value, list):
        return [_plain(item, True) for item in value]
    if type(value) is float or (in_json and type(value) is int):
        return value + 0.0
    return value


def _last_key(db: Connection, table: Table) -> int:
    """Return the highest key that was ever given out, which may belong to a deleted row."""
    highest = db.scalar(select(func.max(table.autoincrement_column)))
    given = None
    if db.dialect.name == "postgresql":
        query = text("SELECT pg_sequence_last_value(pg_get_serial_sequence(:name, :key)::regclass)")
        given = db.scalar(query, _key(table))
    elif table.dialect_options["sqlite"]["autoincrement"]:
        given = db.scalar(text("SELECT seq FROM sqlite_sequence WHERE name = :name"), _key(table))
    return max(highest or 0, given or 0)


def _count_on_from(db: Connection, table: Table, last: int) -> None:
    if not last:
        return
    values = {**_key(table), "last": last}
    if db.dialect.name == "postgresql":
        db.execute(text("SELECT setval(pg_get_serial_sequence(:name, :key), :last)"), values)
    elif table.dialect_options["sqlite"]["autoincrement"]:
        db.execute(text("DELETE FROM sqlite_sequence WHERE name = :name"), values)
        db.execute(text("INSERT INTO sqlite_sequence VALUES (:name, :last)"), values)


def _key(table: Table) -> dict[str, str]:
    assert table.autoincrement_column is not None
    return {"name": table.name, "key": table.autoincrement_column.name}
