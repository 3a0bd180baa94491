"""`apufleet readmit`, `rename` and `retire`."""

from typing import TYPE_CHECKING

import click

from apufleet.options import Command
from apufleet.printing.terminal import print_text
from apufleet_cli.completion import host_names
from apufleet_cli.connection import with_client

if TYPE_CHECKING:
    from apufleet import Client

_yes = click.option("--yes", is_flag=True, help="Do not ask.")


def _confirm_deletion(host: str) -> None:
    if not click.confirm(f"Delete {host} and all its results?", err=True):
        raise click.exceptions.Exit(2)


@click.command(cls=Command)
@click.argument("host", shell_complete=host_names)
@with_client
def readmit(client: "Client", host: str) -> None:
    """Let a reinstalled host take its name again. Its history is kept."""
    client.readmit(host)
    print_text(f"The next agent that joins as {host} with a join token gets the name.")


@click.command(cls=Command)
@click.argument("host", shell_complete=host_names)
@click.argument("name")
@click.option(
    "--replace", is_flag=True, help="Delete the host that its agent has already made as NAME."
)
@_yes
@with_client
def rename(client: "Client", host: str, name: str, replace: bool, yes: bool) -> None:
    """Give a host another name. Its history is kept, and its agent follows by itself."""
    if replace and not yes and name in {each.name for each in client.hosts()}:
        _confirm_deletion(name)
    client.rename_host(host, name, replace=replace)
    print_text(f"{host} is now {name}.")


@click.command(cls=Command)
@click.argument("host", shell_complete=host_names)
@_yes
@with_client
def retire(client: "Client", host: str, yes: bool) -> None:
    """Delete a host for good, with its jobs, results and findings."""
    name = client.host(host).name
    if not yes:
        _confirm_deletion(name)
    client.remove_host(name)
    print_text(f"Deleted {name}.")
