"""`apufleet findings list`, `show`, `ack` and `accept`."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from apufleet.choices import split
from apufleet.errors import InvalidInput
from apufleet.format_options import verbose_for
from apufleet.options import Group, as_mapping, prevailing
from apufleet.printing import json_form
from apufleet.printing.findings import (
    count_text,
    coverage_text,
    headline,
    print_finding,
    print_findings,
)
from apufleet.printing.terminal import print_line, print_text
from apufleet_cli.batches import for_each
from apufleet_cli.completion import finding_ids
from apufleet_cli.connection import json_option, with_client
from apufleet_cli.filters import host_filter, on_hosts, typed_label_filter

if TYPE_CHECKING:
    from apufleet import Client

_LIMIT = 100
_STATES = ("open", "acknowledged", "resolved", "accepted")

_ids = click.argument("ids", metavar="ID...", nargs=-1, required=True, shell_complete=finding_ids)
_note = click.option("--note", metavar="TEXT", help="One line, to be shown with the finding.")


@click.group(cls=Group, default="list")
def findings() -> None:
    """See what got slower or broke, and what changed.

    With no command it lists them, and takes the options of `findings list`.
    """


@findings.command("list")
@host_filter
@typed_label_filter
@click.option(
    "--kind",
    multiple=True,
    metavar="K",
    help="regression, improvement, drift, outlier, new-failure or backend-gone.",
)
@click.option(
    "--state", multiple=True, metavar="S", help="open, acknowledged, resolved or accepted."
)
@click.option("--all", "every", is_flag=True, help="Those that have ended too.")
@click.option(
    "--limit",
    type=click.IntRange(0, 10**9),
    metavar="N",
    default=_LIMIT,
    help=f"The most findings to list: {_LIMIT}. With 0, all of them.",
)
@verbose_for("List every finding of an event that has many.")
@json_option
@with_client
def list_(
    client: "Client",
    host: str | None,
    label: Sequence[tuple[str, str]],
    kind: Sequence[str],
    state: Sequence[str],
    every: bool,
    limit: int,
    verbose: bool,
    as_json: bool,
) -> None:
    """List confirmed findings that have not ended, newest first."""
    chosen = prevailing("state", "every")
    if len(chosen) > 1:
        raise InvalidInput("give either --state or --all")
    states = _STATES if chosen == ["every"] else split(state)
    most = limit + 1 if limit else None
    host, labels = host or "", as_mapping(label, "--label")
    found = list(
        client.findings(host=host, labels=labels, states=states, kinds=split(kind), limit=most)
    )
    shown = found[: limit or None]
    if as_json:
        click.echo(json_form.dumps(shown))
    else:
        print_findings(shown, verbose=verbose)
        if shown:
            print_text(count_text(shown))
        else:
            nothing = (
                "No finding matches" if kind or state else f"No {'open ' * (not every)}findings"
            )
            print_text(f"{nothing}{on_hosts(host, labels)}.")
        print_text(coverage_text(client.coverage(host, labels=labels)))
    if len(found) > len(shown):
        print_line(f"These are the newest {limit}; --limit 0 lists all.", err=True)


@findings.command()
@click.argument("finding_id", metavar="ID", shell_complete=finding_ids)
@verbose_for("List every case with its message.")
@json_option
@with_client
def show(client: "Client", finding_id: str, verbose: bool, as_json: bool) -> None:
    """Show a finding with its cases. The start of its id is enough."""
    finding = client.finding(finding_id)
    if as_json:
        click.echo(json_form.dumps(finding))
    else:
        print_finding(finding, verbose=verbose)


@findings.command()
@_ids
@_note
@json_option
@with_client
def ack(client: "Client", ids: Sequence[str], note: str | None, as_json: bool) -> None:
    """Say that you know of findings. They still resolve on recovery."""
    for_each(
        ids,
        functools.partial(client.acknowledge_finding, note=note or ""),
        lambda finding: f"Acknowledged {finding.id}: {headline(finding)}",
        as_json=as_json,
    )


@findings.command()
@_ids
@_note
@json_option
@with_client
def accept(client: "Client", ids: Sequence[str], note: str | None, as_json: bool) -> None:
    """End findings, and make the present results the new baseline."""
    for_each(
        ids,
        functools.partial(client.accept_finding, note=note or ""),
        lambda finding: f"Accepted {finding.id} as the new baseline: {headline(finding)}",
        as_json=as_json,
    )
