"""The apufleet-collector command."""

import click

from apufleet.options import Program
from apufleet_collector.commands import options
from apufleet_collector.commands.admin_token import admin_token
from apufleet_collector.commands.backup import backup, move, restore
from apufleet_collector.commands.notify_test import notify_test
from apufleet_collector.commands.provision import provision
from apufleet_collector.commands.serve import serve


@click.group(
    "apufleet-collector",
    cls=Program,
    commands=[serve, admin_token, provision, backup, restore, move, notify_test],
)
def main() -> None:
    """Queue jobs for a fleet of agents, and keep their results."""
    options.act_as_the_service()
