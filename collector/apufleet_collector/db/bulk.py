"""Writing many rows as tuples, since SQLAlchemy's work on each costs more than the engine's."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
from sqlalchemy import JSON, Connection, Dialect, LargeBinary, Table, exc

from apufleet_collector.db.schema import Time

Values = Sequence[Any]

# From this many rows, one UPDATE with a join costs PostgreSQL less than one for each.
_JOIN_FROM = 8


def insert(db: Connection, table: Table, columns: tuple[str, ...], rows: Iterable[Values]) -> None:
    """Insert rows of values for `columns`. Other columns do not get their defaults."""
    if not (ready := _for_driver(db.dialect, table, columns, rows)):
        return
    target = f"{table.name} ({', '.join(_quoted(db, columns))})"
    if db.dialect.name != "postgresql":
        db.exec_driver_sql(f"INSERT INTO {target} VALUES ({', '.join('?' * len(columns))})", ready)
        return
    statement, failure = f"COPY {target} FROM STDIN", db.dialect.loaded_dbapi.Error
    driver: Any = db.connection.driver_connection
    try:
        with driver.cursor() as cursor, cursor.copy(statement) as copy:
            for row in ready:
                copy.write_row(row)
    except failure as error:
        raise exc.DBAPIError.instance(statement, None, error, failure, dialect=db.dialect) from None


def update(
    db: Connection, table: Table, keys: Sequence[str], rows: Sequence[dict[str, Any]]
) -> None:
    """Update rows by the columns in `keys`, setting the others. All rows name the same columns."""
    if not rows:
        return
    changed = [name for name in rows[0] if name not in keys]
    if db.dialect.name == "postgresql" and len(rows) >= _JOIN_FROM:
        _update_by_join(db, table, keys, changed, rows)
        return
    columns = (*changed, *keys)
    placeholder = "%s" if db.dialect.name == "postgresql" else "?"
    setting = ", ".join(f"{name} = {placeholder}" for name in _quoted(db, changed))
    matching = " AND ".join(f"{name} = {placeholder}" for name in _quoted(db, keys))
    db.exec_driver_sql(
        f"UPDATE {table.name} SET {setting} WHERE {matching}",
        _for_driver(db.dialect, table, columns, ([row[name] for name in columns] for row in rows)),
    )


def _update_by_join(
    db: Connection,
    table: Table,
    keys: Sequence[str],
    changed: Sequence[str],
    rows: Sequence[dict[str, Any]],
) -> None:
    """Update from one JSON array of rows, which the server reads as the table's own types."""
    if binary := [name for name in changed if isinstance(table.c[name].type, LargeBinary)]:
        rows = [
            row | {name: f"\\x{row[name].hex()}" for name in binary if row[name] is not None}
            for row in rows
        ]
    setting = ", ".join(f"{name} = given.{name}" for name in _quoted(db, changed))
    matching = " AND ".join(f"{table.name}.{name} = given.{name}" for name in _quoted(db, keys))
    db.exec_driver_sql(
        f"UPDATE {table.name} SET {setting} "
        f"FROM json_populate_recordset(NULL::{table.name}, %s::json) AS given WHERE {matching}",
        (msgspec.json.encode(rows).decode(),),
    )


def _quoted(db: Connection, columns: Iterable[str]) -> Iterable[str]:
    return map(db.dialect.identifier_preparer.quote, columns)


def _for_driver(
    dialect: Dialect, table: Table, columns: tuple[str, ...], rows: Iterable[Values]
) -> list[tuple[Any, ...]]:
    if not (converters := _converters(dialect, table, columns)):
        return list(map(tuple, rows))
    ready = []
    for row in map(list, rows):
        for index, convert in converters:
            if row[index] is not None:
                row[index] = convert(row[index])
        ready.append(tuple(row))
    return ready


@functools.lru_cache(maxsize=64)
def _converters(
    dialect: Dialect, table: Table, columns: tuple[str, ...]
) -> list[tuple[int, Callable[[Any], Any]]]:
    """List by position the columns to convert. Both drivers take the other types as they are."""
    found: list[tuple[int, Callable[[Any], Any]]] = []
    for index, name in enumerate(columns):
        kind = table.c[name].type
        convert = kind.dialect_impl(dialect).bind_processor(dialect)
        if convert and isinstance(kind, Time):
            # Rows that are written together mostly share their times.
            found.append((index, functools.lru_cache(maxsize=8)(convert)))
        elif convert and isinstance(kind, JSON):
            found.append((index, convert))
    return found
