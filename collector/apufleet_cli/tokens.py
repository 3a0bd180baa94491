"""`apufleet tokens create`, `list` and `revoke`."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from apufleet.errors import InvalidInput
from apufleet.moments import parse_end
from apufleet.options import Group, Parsed
from apufleet.printing import json_form, words
from apufleet.printing.terminal import print_line, print_table, print_text
from apufleet.tokens import Secret
from apufleet.v1.access_pb2 import Role, Token
from apufleet_cli.batches import for_each
from apufleet_cli.completion import host_names
from apufleet_cli.connection import json_option, with_client

if TYPE_CHECKING:
    from apufleet import Client

# A join token is pasted into many places, and is needed only once in each.
_JOIN_LIFETIME = "24h"


def _lifetime(text: str) -> str:
    if text.strip().lower() == "never":
        return "never"
    parse_end(text)
    return text


@click.group(cls=Group, default="list")
def tokens() -> None:
    """Tokens for hosts to join with, and for people and programs."""


@tokens.command()
@click.option(
    "--role",
    type=click.Choice(["agent", "viewer", "submitter", "admin"], case_sensitive=False),
    default="agent",
    show_default=True,
    help="For agent, a join token that each host trades for a credential of its own.",
)
@click.option("--name", default="", help="Who holds it. Jobs and changes are recorded under this.")
@click.option(
    "--expires",
    type=Parsed("DURATION|DATE|never", _lifetime),
    help=f"By default {_JOIN_LIFETIME} for a join token, and never for the others.",
)
@json_option
@with_client
def create(client: "Client", role: str, name: str, expires: str | None, as_json: bool) -> None:
    """Print a new token. It cannot be shown again."""
    joins = role == "agent"
    lifetime = expires or (_JOIN_LIFETIME if joins else "never")
    made = client.create_token(
        "join" if joins else role, name=name, lifetime=None if lifetime == "never" else lifetime
    )
    click.echo(json_form.dumps(made) if as_json else made.secret)
    if not as_json:
        print_line(f"Token {made.token.id} ({_role(made.token)}) {_life(made.token)}.", err=True)
    if joins and not as_json:
        where = f"THIS-HOST:{client.address.port}" if client.address.is_loopback else client.address
        print_line("Put it in a FILE that only you can read. Then, on each host:", err=True)
        print_line(f"  apufleet-agent serve --collector {where} --token-file FILE", err=True)


@tokens.command("list")
@click.option("--agents", is_flag=True, help="Also the hosts' own credentials.")
@click.option("--ended", is_flag=True, help="Also those that have expired or been revoked.")
@json_option
@with_client
def list_(client: "Client", agents: bool, ended: bool, as_json: bool) -> None:
    """List tokens, oldest first."""
    found = list(client.tokens(ended=ended, agents=agents))
    if as_json:
        click.echo(json_form.dumps(found))
    elif found:
        rows = [
            [t.id, t.name, _role(t), t.created_by, words.age(t.created_at), _life(t)] for t in found
        ]
        print_table(rows, ["id", "name", "role", "made by", "made", "life"])
    else:
        print_text("There are no tokens.")


@tokens.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--of-host", multiple=True, shell_complete=host_names, help="This host's credential.")
@json_option
@with_client
def revoke(client: "Client", ids: Sequence[str], of_host: Sequence[str], as_json: bool) -> None:
    """End tokens and their open streams. The start of an id is enough."""
    if bool(ids) == bool(of_host):
        raise InvalidInput("give either the ids of tokens or --of-host")

    def one(typed: str) -> Token:
        if of_host:
            return client.revoke_token(host=typed)
        return client.revoke_token(Secret.parse(typed).id if "." in typed else typed)

    for_each(ids or of_host, one, lambda t: f"Revoked {t.id} ({t.name}).", as_json=as_json)


def _role(token: Token) -> str:
    return (
        Role.Name(token.role).removeprefix("ROLE_").lower() if token.role in Role.values() else "?"
    )


def _life(token: Token) -> str:
    if not token.HasField("ends_at"):
        return "never expires"
    over = token.ends_at.ToDatetime(UTC) <= datetime.now(UTC)
    verb = "was revoked" if token.revoked else "expired" if over else "expires"
    return f"{verb} {words.moment(token.ends_at)}"
