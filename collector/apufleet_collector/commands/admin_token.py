"""`apufleet-collector admin-token`."""

from contextlib import closing
from pathlib import Path

import click

from apufleet.options import Command
from apufleet_collector.commands import options


@click.command("admin-token", cls=Command)
@options.state_dir
@options.db
def admin_token(state_dir: Path, db: str | None) -> None:
    """Print a new admin token, straight from the database. Collectors may be running."""
    with options.extra():
        from apufleet_collector.access import setup
        from apufleet_collector.db.database import Database
        from apufleet_collector.maintenance import backups
    url = options.database_url(state_dir, db)
    found = backups.revision(url)
    backups.refuse_older(url, found)
    with closing(Database(url)) as database:
        if not found:
            database.prepare()
        click.echo(setup.new_admin_token(database, state_dir).reveal())
