"""`apufleet-collector notify-test`."""

import asyncio
import sys

import click

from apufleet.errors import InvalidInput
from apufleet.options import Command
from apufleet_collector.commands import options


@click.command(cls=Command)
@options.notify
@click.option("--dry-run", is_flag=True, help="Only check that each URL is well formed.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
def notify_test(notify: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Send a test message to each URL, with no collector running.

    Exits with 1 if any was not delivered.
    """
    with options.extra():
        from apufleet.printing.receivers import print_tests
        from apufleet_collector.notify.receivers import from_urls, send_tests

        if not (receivers := from_urls(notify)):
            raise InvalidInput("give a URL by --notify, APUFLEET_NOTIFY or the config file")
    if not dry_run:
        sys.exit(print_tests(asyncio.run(send_tests(receivers)), as_json=as_json))
