"""`apufleet events`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from apufleet.options import DURATION, Command
from apufleet.printing import json_form, words
from apufleet.printing.terminal import Cell, print_line, print_table, print_text
from apufleet.v1.event_pb2 import KernelEvent
from apufleet_cli.completion import host_names
from apufleet_cli.connection import json_option, with_client

if TYPE_CHECKING:
    from apufleet import Client

_LIMIT = 50


@click.command(cls=Command)
@click.option("--host", metavar="NAME", shell_complete=host_names, help="Only this host's events.")
@click.option("--kind", multiple=True, metavar="K", help="Such as reset, page_fault, mes or smu.")
@click.option("--since", type=DURATION, help="Only events that began within this long, as in 2h.")
@click.option(
    "--limit",
    type=click.IntRange(0, 10**9),
    metavar="N",
    default=_LIMIT,
    help=f"The most events to list: {_LIMIT}. With 0, all of them.",
)
@json_option
@with_client
def events(
    client: "Client",
    host: str | None,
    kind: Sequence[str],
    since: float | None,
    limit: int,
    as_json: bool,
) -> None:
    """List GPU incidents from the hosts' kernel logs, newest first."""
    kinds = [word.strip().lower() for value in kind for word in value.split(",")]
    most = limit + 1 if limit else None
    found = list(client.events(host=host or "", kinds=kinds, since=since, limit=most))
    shown = found[: limit or None]
    if as_json:
        click.echo(json_form.dumps(shown))
    elif shown:
        print_table(map(_row, shown), ["when", "host", "gpu", "kind", "process", "message"])
    else:
        filtered = host or kind or since is not None
        print_text("No event matches." if filtered else "No host has reported a kernel event.")
    if len(found) > len(shown):
        print_line(f"These are the newest {limit}; --limit 0 lists all.", err=True)


def _row(event: KernelEvent) -> list[Cell]:
    culprit = words.culprit(event)
    return [words.age(event.time), event.host, event.pci, event.kind, culprit, event.message]
