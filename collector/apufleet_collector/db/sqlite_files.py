"""Looking into a SQLite file, and copying it, without changing a byte of it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from apufleet.errors import Unavailable
from apufleet_collector.db import migrations


def revision(path: Path) -> str | None:
    """Return the revision of the file's schema, or None. One from a newer release is refused."""
    with _opened_unchanged(path, f"cannot use the database {path}") as db:
        query = "SELECT 1 FROM sqlite_master WHERE name = ?"
        if not db.execute(query, [migrations.VERSION_TABLE]).fetchall():
            return None
        found = db.execute(f"SELECT version_num FROM {migrations.VERSION_TABLE}").fetchall()
    return migrations.known([version for (version,) in found], str(path))


def snapshot(path: Path, empty: Path) -> None:
    """Copy one moment of the database into `empty`, and check it. A collector may go on writing."""
    with _opened_unchanged(path, f"cannot copy the database {path} to {empty.parent}") as db:
        db.execute("VACUUM INTO ?", [str(empty)])
    with _opened_unchanged(empty, f"cannot read the copy of {path}") as db:
        if (problem := db.execute("PRAGMA quick_check(1)").fetchall()[0][0]) != "ok":
            raise Unavailable(f"the database {path} is damaged: {problem}")


@contextmanager
def _opened_unchanged(path: Path, failure: str) -> Iterator[sqlite3.Connection]:
    # On closing, "rw" would fold a log into the file, and "ro" would leave a new log behind.
    mode = "ro" if Path(f"{path}-wal").exists() else "rw"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode={mode}", timeout=10, uri=True)) as db:
            yield db
    except sqlite3.Error as error:
        raise Unavailable(f"{failure}: {error}") from None
