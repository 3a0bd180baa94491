"""Opening a database, and running transactions on it away from the event loop."""

import asyncio
import os
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, Connection, Engine, Insert, Table, create_engine, event, exc
from sqlalchemy.dialects import postgresql, sqlite

from apufleet import state_dirs
from apufleet.errors import Unavailable
from apufleet_collector.db import cache, migrations, sqlite_files, urls

P = ParamSpec("P")
T = TypeVar("T")

_READERS = 4
_POSTGRESQL_WRITERS = 4
# Seconds to wait for a server, or for an outside program that has locked the SQLite file.
_TIMEOUT = 10
# Well within both engines' limits on the parameters of one statement.
_BATCH = 5000


class Database:
    def __init__(self, url: URL) -> None:
        self.name = urls.describe(url)
        # Whether other collectors may be using it too.
        self.shared = url.drivername != "sqlite"
        self.engine = _postgresql_engine(url) if self.shared else _sqlite_engine(url)
        self._cache = cache.empty()
        event.listen(self.engine, "connect", self._reset_cache)
        # Why nothing can be stored, for whoever probes it to say. And whether anything has failed
        # since a probe showed that there is room.
        self.problem, self.has_failed = "", False
        # Set from when the server is given up on until a probe works.
        self._silent = False
        self._connections = weakref.WeakSet[Any]()
        if self.shared:
            # Its own thread and connection, so that a busy collector does not look like an outage.
            self._probing = _postgresql_engine(url).execution_options(isolation_level="AUTOCOMMIT")
            self._prober = ThreadPoolExecutor(1, "probe")
            for engine in (self.engine, self._probing):
                event.listen(engine, "connect", self._note_connection, insert=True)
        self._readers = ThreadPoolExecutor(_READERS, "read")
        self._writers = ThreadPoolExecutor(_POSTGRESQL_WRITERS if self.shared else 1, "write")

    @property
    def is_suspect(self) -> bool:
        return bool(self.problem) or self.has_failed

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Open a transaction that sees one snapshot."""
        with (
            self._failures(),
            self.engine.connect() as connection,
            cache.attached(self._cache) as info,
        ):
            connection.info.update(info)
            if self.shared:
                connection.execution_options(isolation_level="REPEATABLE READ")
            else:
                connection.exec_driver_sql("BEGIN")
            (kept := connection.info)["snapshot"] = {}
            try:
                yield connection
            finally:
                kept.pop("snapshot", None)

    @contextmanager
    def writing(self, *, migrating: bool = False) -> Iterator[Connection]:
        """Open a transaction that is on disk when the block ends."""
        with (
            self._failures(),
            self.engine.connect() as connection,
            cache.attached(self._cache) as info,
            connection.begin(),
        ):
            connection.info.update(info)
            if migrating and not self.shared:
                # Rebuilding a table must not delete the rows that refer to it. This cannot be
                # set within a transaction, and the connection must not be used again.
                connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
                connection.detach()
            if not self.shared:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await _run(self._readers, self.reading, lambda db: work(db, *args, **kwargs))

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await _run(self._writers, self.writing, lambda db: work(db, *args, **kwargs))

    async def probe(
        self, work: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Write even to a server that has been given up on. Each statement may commit by itself."""
        if not self.shared:
            return await self.write(work, *args, **kwargs)

        @contextmanager
        def connected() -> Iterator[Connection]:
            with self._failures(probing=True), self._probing.connect() as connection:
                yield connection
            self._silent = False

        return await _run(self._prober, connected, lambda db: work(db, *args, **kwargs))

    def give_up_waiting(self) -> None:
        """Fail what waits for a frozen server, whose kernel would keep a connection up for ever."""
        self._silent = self.shared
        for connection in list(self._connections):
            with (
                suppress(OSError, self.engine.dialect.loaded_dbapi.Error),
                socket.socket(fileno=os.dup(connection.fileno())) as duplicate,
            ):
                duplicate.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self.shared:
            self._prober.shutdown(cancel_futures=True)
            self._probing.dispose()
        self._readers.shutdown(cancel_futures=True)
        self._writers.shutdown(cancel_futures=True)
        self.engine.dispose()

    def prepare(self) -> None:
        """Bring the schema up to date. A database that is refused is left as it was."""
        try:
            with self.writing(migrating=True) as connection:
                if self.shared:
                    encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
                    if encoding != "UTF8":
                        raise Unavailable(f"the database {self.name} must be UTF8, not {encoding}")
                migrations.upgrade(connection, self.name)
            if not self.shared:
                with self.engine.connect() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        except exc.DBAPIError as error:
            raise self._unavailable(error) from None

    def _reset_cache(self, *_: object) -> None:
        """Empty the cache: a new connection may be to a restored copy or replica with other ids."""
        self._cache = cache.empty()

    def _note_connection(self, connection: Any, _: object) -> None:
        self._connections.add(connection)

    @contextmanager
    def _failures(self, *, probing: bool = False) -> Iterator[None]:
        if self._silent and not probing:
            raise Unavailable(f"cannot use the database {self.name}: it does not answer")
        try:
            yield
        except (exc.IntegrityError, exc.DataError, exc.ProgrammingError):
            # A fault in a statement, which waiting will not cure.
            raise
        except (exc.DBAPIError, exc.TimeoutError) as error:
            self.has_failed = True
            raise self._unavailable(error) from None

    def _unavailable(self, error: exc.SQLAlchemyError) -> Unavailable:
        cause = " ".join(str(getattr(error, "orig", error)).partition("\n")[0].split())
        return Unavailable(f"cannot use the database {self.name}: {cause}")


@contextmanager
def opened(url: URL) -> Iterator[Database]:
    """Open and migrate the database. A SQLite file is locked against a second collector."""
    with ExitStack() as stack:
        if url.drivername == "sqlite":
            stack.enter_context(state_dirs.exclusive(Path(f"{url.database}.lock"), "collector"))
            # It holds the CA's key. SQLite gives its other files the same mode.
            with suppress(OSError):
                os.close(os.open(str(url.database), os.O_CREAT | os.O_EXCL, 0o600))
            # Before SQLite can fold a killed collector's log into a file that is then refused.
            sqlite_files.revision(Path(str(url.database)))
        database = Database(url)
        stack.callback(database.close)
        database.prepare()
        yield database


def insert_missing(db: Connection, table: Table) -> Insert:
    """Return an INSERT that skips rows which are already there."""
    if db.dialect.name == "postgresql":
        return postgresql.insert(table).on_conflict_do_nothing()
    return sqlite.insert(table).on_conflict_do_nothing()


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Split the items into slices that each fit in one IN clause."""
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


async def _run(
    threads: ThreadPoolExecutor,
    transaction: Callable[[], AbstractContextManager[Connection]],
    work: Callable[[Connection], T],
) -> T:
    def run() -> T:
        with transaction() as connection:
            return work(connection)

    return await asyncio.get_running_loop().run_in_executor(threads, run)


def _sqlite_engine(url: URL) -> Engine:
    engine = create_engine(url, pool_size=_READERS + 2, connect_args={"timeout": _TIMEOUT})

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # The driver's own BEGIN comes too late for a read followed by a write.
        connection.isolation_level = None
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA synchronous = FULL")

    return engine


def _postgresql_engine(url: URL) -> Engine:
    # Without tcp_user_timeout, a server that vanishes holds a thread for many minutes.
    defaults = {
        "application_name": "apufleet-collector",
        "client_encoding": "utf8",
        "connect_timeout": _TIMEOUT,
        "keepalives_idle": _TIMEOUT,
        "tcp_user_timeout": 3 * _TIMEOUT * 1000,
    }
    try:
        engine = create_engine(
            url,
            pool_size=_READERS + _POSTGRESQL_WRITERS + 1,
            pool_pre_ping=True,
            isolation_level="READ COMMITTED",
            connect_args={key: value for key, value in defaults.items() if key not in url.query},
        )
    except ImportError:
        raise Unavailable(
            "PostgreSQL needs the extra apufleet[postgres]; in a clone: pip install '.[postgres]'"
        ) from None
    except exc.ArgumentError:
        raise Unavailable("the hosts and ports in --db cannot be read") from None

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # A collector that is frozen in a transaction would hold its locks against the others.
        connection.execute(f"SET idle_in_transaction_session_timeout = '{6 * _TIMEOUT}s'")
        connection.commit()

    return engine
