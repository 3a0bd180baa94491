"""Alembic migrations, applied when a collector starts. A released one is never edited."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from apufleet import __version__
from apufleet.errors import Unavailable, quoted
from apufleet_collector.store import locks

# Not Alembic's default name, which another program in the same database may be using.
VERSION_TABLE = "apufleet_schema"


def upgrade(db: Connection, name: str) -> None:
    """Apply what is missing, within the caller's transaction."""
    locks.hold(db, locks.Lock.MIGRATION)
    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    context = MigrationContext.configure(db, opts={"version_table": VERSION_TABLE})
    for revision in sorted(set(context.get_current_heads()) - known):
        raise Unavailable(
            f"the database {name} has schema {quoted(revision)}, from a release newer than "
            f"{__version__}; upgrade this collector"
        )
    command.upgrade(config, "head")
