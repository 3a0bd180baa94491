"""Backing up, restoring and moving a database. A backup of either engine is a SQLite file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from sqlalchemy import URL

from apufleet import state_dirs
from apufleet.errors import Conflict, InvalidInput, Unavailable
from apufleet_collector.db import migrations, sqlite_files, urls
from apufleet_collector.db.database import Database
from apufleet_collector.hosts import connections
from apufleet_collector.maintenance import copying

_COMPANIONS = ("-wal", "-shm", "-journal")


def revision(url: URL) -> str | None:
    """Return the schema's revision without writing. One from a newer release is refused."""
    if url.drivername == "sqlite":
        if not (path := Path(str(url.database))).is_file():
            raise InvalidInput(
                f"there is no database at {path}; give --state-dir or --db or, for the service, "
                "run this with sudo -u apufleet-collector"
            )
        return sqlite_files.revision(path)
    with closing(Database(url)) as database, database.reading() as db:
        return migrations.revision(db, database.name)


def refuse_older(url: URL, found: str | None) -> None:
    """Refuse an older schema. A command must not migrate under collectors that may be older."""
    if found not in (None, migrations.head()):
        raise Unavailable(
            f"the database {urls.describe(url)} has schema {found}, from an older release; "
            "run this command from that release, or upgrade the collectors first"
        )


def back_up(url: URL, path: Path, *, overwrite: bool = False) -> None:
    found, path = _existing(url), path.parent.resolve() / path.name
    in_use = any(Path(f"{path}{suffix}").exists() for suffix in (".lock", *_COMPANIONS))
    own = [f"{url.database}{suffix}" for suffix in ("", ".lock", *_COMPANIONS)]
    if in_use or str(path) in own:
        raise InvalidInput(f"{path} belongs to a collector's database; choose another file")
    if not overwrite and os.path.lexists(path):
        raise Conflict(f"{path} already exists; choose another file, or give --overwrite")
    with _atomic_file(path, overwrite) as fresh:
        if url.drivername == "sqlite":
            sqlite_files.snapshot(Path(str(url.database)), fresh)
            return
        refuse_older(url, found)
        with (
            closing(Database(url)) as source,
            closing(Database(urls.sqlite(fresh))) as target,
            source.reading() as reading,
            target.writing() as writing,
        ):
            # Not prepare(), whose WAL mode would want further files beside the backup.
            migrations.upgrade(writing, target.name)
            copying.copy(reading, writing, target.name)


def restore(backup: Path, url: URL) -> None:
    """Restore a backup into an empty database or, for SQLite, a file that is not there."""
    source = urls.sqlite(backup)
    _existing(source)
    if url.drivername != "sqlite":
        _into_postgresql(source, url)
        return
    path = Path(str(url.database))
    with state_dirs.exclusive(Path(f"{path}.lock"), "collector"):
        # SQLite would replay a log that was left behind into the restored file.
        files = (f"{path}{end}" for end in ("", *_COMPANIONS))
        if there := next(filter(os.path.lexists, files), None):
            raise Conflict(f"{there} already exists; move {path.name}* aside first")
        with _atomic_file(path, overwrite=False) as fresh:
            sqlite_files.snapshot(Path(str(source.database)), fresh)


def move(source: URL, target: URL) -> dict[str, int]:
    """Copy SQLite to PostgreSQL, and count the rows by table. The source stays, as a way back."""
    if source.drivername != "sqlite" or target.drivername == "sqlite":
        raise InvalidInput("a move is from SQLite to PostgreSQL; otherwise use backup and restore")
    _existing(source)
    with ExitStack() as stack:
        try:
            stack.enter_context(state_dirs.exclusive(Path(f"{source.database}.lock"), "collector"))
        except Unavailable as error:
            if not isinstance(error.__context__, BlockingIOError):
                raise
            raise Unavailable(f"a collector is using {source.database}; stop it first") from None
        return _into_postgresql(source, target)


def _existing(url: URL) -> str:
    if not (found := revision(url)):
        raise InvalidInput(f"{urls.describe(url)} is not a database of apufleet's")
    return found


def _into_postgresql(source: URL, url: URL) -> dict[str, int]:
    revision(url)
    with closing(Database(url)) as target:
        # Before the migration too, so that a database which is refused is left as it was.
        with target.reading() as db:
            copying.require_empty(db, target.name)
        with _up_to_date(source) as origin:
            target.prepare()
            with origin.reading() as reading, target.writing() as writing:
                counts = copying.copy(reading, writing, target.name)
                connections.disconnect_all(writing)
                writing.exec_driver_sql(f"ANALYZE {', '.join(counts)}")
    return counts


@contextmanager
def _up_to_date(url: URL) -> Iterator[Database]:
    """Open the file itself or, if its schema is older, a copy that has been migrated."""
    if revision(url) == migrations.head():
        with closing(Database(url)) as database:
            yield database
        return
    with tempfile.TemporaryDirectory(prefix="apufleet-") as scratch:
        sqlite_files.snapshot(Path(str(url.database)), copy := Path(scratch, "copy.db"))
        with closing(Database(urls.sqlite(copy))) as database:
            database.prepare()
            yield database


@contextmanager
def _atomic_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty file of mode 0600, which takes its name only when it is whole and on disk."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".unfinished-") as scratch:
            (fresh := Path(scratch, path.name)).touch(0o600)
            yield fresh
            _sync(fresh)
            if overwrite:
                os.replace(fresh, path)
            else:
                _name_if_free(fresh, path)
        _sync(path.parent)
    except FileExistsError:
        raise Conflict(f"{path} already exists") from None
    except OSError as error:
        raise Unavailable(f"cannot write {path}: {error.strerror}") from None


def _name_if_free(fresh: Path, path: Path) -> None:
    try:
        # Unlike a rename, this fails if the name has been taken meanwhile.
        os.link(fresh, path)
    except OSError:
        # Either the name is taken, or there are no hard links, as on a memory stick.
        if os.path.lexists(path):
            raise FileExistsError from None
        os.rename(fresh, path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
