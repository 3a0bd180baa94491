"""`apufleet events`."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import click

from apufleet.choices import split
from apufleet.options import SINCE, Command, as_mapping
from apufleet.printing import host_names, json_form, words
from apufleet.printing.terminal import Cell, print_line, print_table, print_text
from apufleet.v1.event_pb2 import KernelEvent
from apufleet_cli.connection import json_option, with_client
from apufleet_cli.filters import host_filter, typed_label_filter

if TYPE_CHECKING:
    from apufleet import Client

_LIMIT = 50


@click.command(cls=Command)
@host_filter
@typed_label_filter
@click.option("--kind", multiple=True, metavar="K", help="Such as reset, page_fault, mes or smu.")
@click.option("--since", type=SINCE, help="Only events since then, as in 2h or 2026-12-24.")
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
    label: Sequence[tuple[str, str]],
    kind: Sequence[str],
    since: datetime | None,
    limit: int,
    as_json: bool,
) -> None:
    """List GPU incidents from the hosts' kernel logs, newest first."""
    kinds = [word.lower() for word in split(kind)]
    most = limit + 1 if limit else None
    labels = as_mapping(label, "--label")
    found = list(
        client.events(host=host or "", labels=labels, kinds=kinds, since=since, limit=most)
    )
    shown = found[: limit or None]
    if as_json:
        click.echo(json_form.dumps(shown))
    elif shown:
        print_table(map(_row, shown), ["when", "host", "gpu", "kind", "process", "message"])
        print_line()
        print_text(_count(shown))
    else:
        filtered = host or label or kind or since
        print_text("No event matches." if filtered else "No host has reported a kernel event.")
    if len(found) > len(shown):
        print_line(f"These are the newest {limit}; --limit 0 lists all.", err=True)


def _count(found: Sequence[KernelEvent]) -> str:
    """Such as "3 events on halo-1, halo-2: 2 reset, 1 page_fault"."""
    hosts = host_names.some([name for name, _ in Counter(e.host for e in found).most_common()], 40)
    kinds = Counter(event.kind for event in found).most_common()
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds)
    return f"{words.counted(len(found), 'event')} on {hosts}: {counts}"


def _row(event: KernelEvent) -> list[Cell]:
    culprit = words.culprit(event)
    return [words.age(event.time), event.host, event.pci, event.kind, culprit, event.message]
