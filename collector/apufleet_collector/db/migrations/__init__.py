"""Alembic migrations, applied when a collector starts. A released one is never edited."""

from collections.abc import Sequence
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from apufleet import __version__
from apufleet.errors import Unavailable, quoted
from apufleet_collector.db import locks

# Not Alembic's default name, which another program in the same database may be using.
VERSION_TABLE = "apufleet_schema"
_SCRIPTS = Path(__file__).parent


def upgrade(db: Connection, name: str, to: str = "head") -> None:
    """Apply the missing migrations, within the caller's transaction."""
    locks.hold(db, locks.Lock.MIGRATION)
    revision(db, name)
    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", str(_SCRIPTS).replace("%", "%%"))
    command.upgrade(config, to)


def head() -> str:
    """Return the revision of this release's schema."""
    return str(ScriptDirectory(_SCRIPTS).get_current_head())


def revision(db: Connection, name: str) -> str | None:
    """Return the revision of the database's schema, or None if it has no schema yet."""
    context = MigrationContext.configure(db, opts={"version_table": VERSION_TABLE})
    return known(context.get_current_heads(), name)


def known(stored: Sequence[str], name: str) -> str | None:
    """Return the revision in a database's version table, refusing one from a newer release."""
    ours = {script.revision for script in ScriptDirectory(_SCRIPTS).walk_revisions()}
    if newer := set(stored) - ours:
        raise Unavailable(
            f"the database {name} has schema {quoted(min(newer))}, from a release newer than "
            f"{__version__}; upgrade this collector"
        )
    return stored[0] if stored else None
