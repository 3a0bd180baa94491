"""Notes, in the transaction that changes a host, that there may be something to tell of it."""

from sqlalchemy import Connection, bindparam, exists, insert, select

from apufleet_collector.db.schema import news, receivers

_NOTE = insert(news).from_select(
    ["host_id", "finding_id"],
    select(
        bindparam("host", type_=news.c.host_id.type),
        bindparam("finding", type_=news.c.finding_id.type),
    ).where(exists().select_from(receivers)),
)


def note(db: Connection, host_id: int, finding_id: int | None = None) -> None:
    """Name a finding that has opened or grown. Nothing is stored while there is no receiver."""
    db.execute(_NOTE, {"host": host_id, "finding": finding_id})
