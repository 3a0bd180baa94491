"""`apufleet quarantine list` and `clear`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from apufleet.options import Group
from apufleet.printing import json_form, words
from apufleet.printing.terminal import print_table, print_text
from apufleet.v1.quarantine_pb2 import Quarantine
from apufleet_cli.batches import for_each
from apufleet_cli.completion import quarantine_ids
from apufleet_cli.connection import json_option, with_client

if TYPE_CHECKING:
    from apufleet import Client


@click.group(cls=Group, default="list")
def quarantine() -> None:
    """Cases that are kept from running because they harmed a host."""


@quarantine.command("list")
@json_option
@with_client
def list_(client: "Client", as_json: bool) -> None:
    """List quarantined cases, newest first."""
    found = list(client.quarantines())
    if as_json:
        click.echo(json_form.dumps(found))
    elif found:
        rows = [[each.id, words.age(each.created_at), _story(each)] for each in found]
        print_table(rows, ["id", "since", "case, cause and origin"])
    else:
        print_text("No case is quarantined.")


@quarantine.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True, shell_complete=quarantine_ids)
@json_option
@with_client
def clear(client: "Client", ids: Sequence[str], as_json: bool) -> None:
    """Let quarantined cases run again. The start of an id is enough."""
    for_each(
        ids,
        client.clear_quarantine,
        lambda each: f"Cleared {each.id}: {_case(each)} may run again.",
        as_json=as_json,
    )


def _case(each: Quarantine) -> str:
    return f"{each.case_id} on stack {each.fingerprint_digest}"


def _story(each: Quarantine) -> str:
    return f"{_case(each)}\n{each.reason}\njob {each.job_id} on {each.host}"
