"""`apufleet-collector backup`, `restore` and `move`."""

import signal
import sys
from pathlib import Path

import click

from apufleet.errors import InvalidInput
from apufleet.options import Command, UserPath
from apufleet.quantities import format_size
from apufleet_collector.commands import options


@click.command(cls=Command)
@click.argument("file", type=UserPath(dir_okay=False))
@options.state_dir
@options.db
@click.option("--overwrite", is_flag=True, help="Replace FILE, once the new backup is whole.")
def backup(file: Path, state_dir: Path, db: str | None, overwrite: bool) -> None:
    """Copy one moment of the database to FILE. Collectors may be running."""
    with options.extra():
        from apufleet_collector.db import urls
        from apufleet_collector.maintenance import backups
    _tidy_up_on_sigterm()
    backups.back_up(url := options.database_url(state_dir, db), file, overwrite=overwrite)
    click.echo(f"Backed up {urls.describe(url)} to {file} ({format_size(file.stat().st_size)}).")


@click.command(cls=Command)
@click.argument("file", type=UserPath(dir_okay=False, exists=True))
@options.state_dir
@options.db
def restore(file: Path, state_dir: Path, db: str | None) -> None:
    """Fill an empty database, of either engine, from the backup FILE."""
    with options.extra():
        from apufleet_collector.db import urls
        from apufleet_collector.maintenance import backups
    _tidy_up_on_sigterm()
    backups.restore(file, url := options.database_url(state_dir, db))
    click.echo(f"Restored {urls.describe(url)} from {file}.")


@click.command(cls=Command)
@options.state_dir
@options.db
@click.option(
    "--to", metavar="URL", required=True, help="An empty database: postgresql://USER@HOST/NAME."
)
def move(state_dir: Path, db: str | None, to: str) -> None:
    """Copy a stopped collector's SQLite database to PostgreSQL, and verify the copy."""
    with options.extra():
        from apufleet_collector.db import urls
        from apufleet_collector.maintenance import backups
    try:
        target = urls.parse(to)
    except InvalidInput as error:
        raise InvalidInput(str(error).replace("--db", "--to")) from None
    _tidy_up_on_sigterm()
    counts = backups.move(source := options.database_url(state_dir, db), target)
    click.echo(f"Copied and verified {sum(counts.values()):,} rows in {len(counts)} tables.")
    click.echo(f"Start the collector with --db {urls.describe(target)}.")
    click.echo(f"{urls.describe(source)} is kept; delete it when you no longer want a way back.")


def _tidy_up_on_sigterm() -> None:
    """Make SIGTERM unwind the stack, since an unfinished copy is large and holds the CA's key."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
