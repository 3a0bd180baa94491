"""`apufleet label`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from apufleet.choices import split
from apufleet.errors import InvalidInput
from apufleet.options import PAIR, Command, as_mapping, parse_pair
from apufleet.printing import json_form, words
from apufleet.printing.terminal import print_table
from apufleet_cli.completion import host_names
from apufleet_cli.connection import json_option, with_client

if TYPE_CHECKING:
    from apufleet import Client


@click.command(cls=Command)
@click.argument("given", metavar="[HOST]... [K=V]...", nargs=-1, shell_complete=host_names)
@click.option("--remove", metavar="KEY", multiple=True, help="A label to remove.")
@click.option(
    "--label", "having", type=PAIR, multiple=True, help="The hosts with all these labels."
)
@click.option("--all", "everywhere", is_flag=True, help="Every host, online or not.")
@json_option
@with_client
def label(
    client: "Client",
    given: Sequence[str],
    remove: Sequence[str],
    having: Sequence[tuple[str, str]],
    everywhere: bool,
    as_json: bool,
) -> None:
    """Set or remove labels of hosts.

    \b
    apufleet label halo-1 halo-2 canary=yes
    apufleet label --label canary=yes --remove canary
    """
    names = split([each for each in given if "=" not in each])
    values = as_mapping([parse_pair(each) for each in given if "=" in each], "the labels")
    if sum(map(bool, (names, having, everywhere))) != 1:
        raise InvalidInput("choose the hosts in one way: by name, by --label or with --all")
    if not (values or remove):
        raise InvalidInput("give a label to set, as K=V, or one to --remove")
    chosen = as_mapping(having, "--label")
    hosts = client.label(names, labels=chosen, all=everywhere, set=values, remove=split(remove))
    if as_json:
        click.echo(json_form.dumps(hosts))
    else:
        print_table([host.name, words.pairs(host.labels) or "no labels"] for host in hosts)
