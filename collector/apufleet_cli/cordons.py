"""`apufleet cordon` and `uncordon`."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from apufleet.choices import split
from apufleet.errors import InvalidInput
from apufleet.options import PAIR, Command, as_mapping, prevailing
from apufleet.printing import json_form
from apufleet.printing.terminal import print_text
from apufleet.v1.host_pb2 import Host
from apufleet_cli.completion import host_names
from apufleet_cli.connection import json_option, with_client

if TYPE_CHECKING:
    from apufleet import Client


def _with_hosts(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets the names, --label or --all as `chosen`, the keywords for Client."""

    @click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=host_names)
    @click.option("--label", type=PAIR, multiple=True, help="The hosts with all these labels.")
    @click.option("--all", "everywhere", is_flag=True, help="Every host, online or not.")
    @functools.wraps(command)
    def choose(
        names: Sequence[str], label: Sequence[tuple[str, str]], everywhere: bool, **options: Any
    ) -> None:
        match prevailing("names", "label", "everywhere"):
            case ["names"]:
                command(chosen={"hosts": split(names)}, **options)
            case ["label"]:
                command(chosen={"labels": as_mapping(label, "--label")}, **options)
            case ["everywhere"]:
                command(chosen={"all": everywhere}, **options)
            case _:
                raise InvalidInput("choose the hosts in one way: by name, by --label or with --all")

    return choose


@click.command(cls=Command)
@_with_hosts
@click.option("--reason", metavar="TEXT", help="Why, for `apufleet hosts` to show.")
@json_option
@with_client
def cordon(client: "Client", chosen: dict[str, Any], reason: str | None, as_json: bool) -> None:
    """Stop scheduled work on hosts. Submitted jobs still run.

    So you can cordon a host, upgrade it, check it with `submit`, and uncordon it.
    """
    hosts = client.cordon(**chosen, reason=reason or "")
    _tell(hosts, "Cordoned {}. Scheduled work stops; submitted jobs still run.", as_json)


@click.command(cls=Command)
@_with_hosts
@json_option
@with_client
def uncordon(client: "Client", chosen: dict[str, Any], as_json: bool) -> None:
    """Let scheduled work run on hosts again."""
    _tell(client.uncordon(**chosen), "Uncordoned {}.", as_json)


def _tell(hosts: Sequence[Host], sentence: str, as_json: bool) -> None:
    if as_json:
        click.echo(json_form.dumps(hosts))
    else:
        print_text(sentence.format(", ".join(host.name for host in hosts) or "no host"))
