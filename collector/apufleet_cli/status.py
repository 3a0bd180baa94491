"""`apufleet status`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from apufleet.choices import choose, split
from apufleet.options import Command, as_mapping
from apufleet.printing import json_form
from apufleet.printing.status import CONDITIONS, exit_status, print_status
from apufleet_cli.connection import json_option, with_client
from apufleet_cli.filters import host_filter, typed_label_filter
from apufleet_cli.hosts import print_no_hosts

if TYPE_CHECKING:
    from apufleet import Client


@click.command(cls=Command)
@host_filter
@typed_label_filter
@click.option(
    "--fail-on",
    multiple=True,
    metavar="WHAT",
    help="Exit with 1 for these too: untested, stale, degraded, warning or offline.",
)
@click.option("--verbose", "-v", is_flag=True, help="Every cause, host and command in full.")
@json_option
@with_client
def status(
    client: "Client",
    host: str | None,
    label: Sequence[tuple[str, str]],
    fail_on: Sequence[str],
    verbose: bool,
    as_json: bool,
) -> None:
    """Say which hosts are bad, and why, on one screen.

    Exits with 1 if any host is failing, and else with 3 if any is untested or stale, if there
    are no hosts, or if the collector cannot store results.
    """
    conditions = [choose("condition", typed, CONDITIONS) for typed in split(fail_on)]
    found = client.status(labels := as_mapping(label, "--label"), host=host or "")
    if as_json:
        click.echo(json_form.dumps(found))
    elif found.hosts:
        print_status(found, verbose=verbose)
    else:
        print_no_hosts(client, labels)
    sys.exit(exit_status(found, conditions))
