"""The options by which lists are narrowed to some hosts."""

import click

from apufleet.options import PAIR
from apufleet_cli.completion import host_names

host_filter = click.option(
    "--host",
    metavar="NAME",
    shell_complete=host_names,
    help="Only this host, or those that match, as in 'halo-*'.",
)
label_filter = click.option(
    "--label", type=PAIR, multiple=True, help="Only hosts that have all of these labels."
)
