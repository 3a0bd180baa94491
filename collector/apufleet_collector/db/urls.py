"""Database URLs. They may hold a password, so no message repeats one."""

from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from apufleet.errors import InvalidInput

_FORMS = "--db takes postgresql://USER:PASSWORD@HOST:PORT/NAME or sqlite:///PATH"
_POSTGRESQL = ("postgresql", "postgres", "postgresql+psycopg")


def parse(text: str) -> URL:
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        raise InvalidInput(_FORMS) from None
    if url.drivername in _POSTGRESQL:
        # The rest of such a password would be taken for the host, and be printed.
        if "@" in f"{url.host}{url.database}" or ("@" in text and url.username is None):
            raise InvalidInput("in the password of --db, write '@' as %40 and '/' as %2F")
        return url.set(drivername="postgresql+psycopg")
    if url.drivername != "sqlite" or url.host or url.query:
        raise InvalidInput(_FORMS)
    if not url.database or url.database == ":memory:":
        raise InvalidInput("--db needs a file, as in sqlite:////var/lib/apufleet/collector.db")
    return sqlite(Path(url.database).expanduser())


def sqlite(path: Path) -> URL:
    # Resolved, so that every name for one file leads to one lock.
    return URL.create("sqlite", database=str(path.resolve()))


def describe(url: URL) -> str:
    """Return the database's name for messages, without its password."""
    if url.drivername == "sqlite":
        return str(url.database)
    return str(URL.create("postgresql", url.username, None, url.host, url.port, url.database))
