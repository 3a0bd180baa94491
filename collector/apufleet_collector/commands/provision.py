"""`apufleet-collector provision`."""

import re
from contextlib import closing
from datetime import datetime
from pathlib import Path

import click

from apufleet.errors import InvalidInput, Unavailable, quoted
from apufleet.moments import seconds_until
from apufleet.options import END, Command, Parsed, UserPath
from apufleet_collector.commands import options

_DNS_LABEL = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"


def _secret_name(text: str) -> str:
    if len(text) > 253 or not re.fullmatch(rf"{_DNS_LABEL}(\.{_DNS_LABEL})*", text):
        raise InvalidInput(f"{quoted(text)} is not a DNS name in lower case, as a Secret's must be")
    return text


@click.command(cls=Command)
@click.option(
    "--role",
    type=click.Choice(["agent", "viewer", "submitter"], case_sensitive=False),
    required=True,
    help="For agent, a join token.",
)
@click.option("--name", required=True, help="Who holds the token, such as prometheus.")
@click.option("--expires", type=END, help="After this long, or on this date. By default, never.")
@click.option(
    "--into",
    type=UserPath(file_okay=False),
    metavar="DIR",
    help="Write DIR/token and DIR/ca.crt, with mode 0600. A token there that still works is kept.",
)
@click.option(
    "--kubernetes-secret",
    type=Parsed("NAME", _secret_name),
    help="Print a Secret with those two keys, for kubectl apply.",
)
@options.state_dir
@options.db
def provision(
    role: str,
    name: str,
    expires: datetime | float | None,
    into: Path | None,
    kubernetes_secret: str | None,
    state_dir: Path,
    db: str | None,
) -> None:
    """Give a program a token and the CA's certificate, straight from the database."""
    if bool(into) == bool(kubernetes_secret):
        raise InvalidInput("give either --into or --kubernetes-secret")
    with options.extra():
        from apufleet_collector.access import provisioning
        from apufleet_collector.db.database import Database
        from apufleet_collector.maintenance import backups
    url = options.database_url(state_dir, db)
    if not (found := backups.revision(url)):
        raise Unavailable(provisioning.NOT_STARTED)
    backups.refuse_older(url, found)
    lifetime = None if expires is None else seconds_until(expires)
    request = provisioning.token_request("join" if role == "agent" else role, name, lifetime)
    with closing(Database(url)) as database:
        if kubernetes_secret:
            click.echo(provisioning.as_kubernetes_secret(database, request, kubernetes_secret))
        elif into:
            made = provisioning.into_directory(database, request, into)
            click.echo(f"{'Wrote a new' if made else 'Kept the'} {role} token in {into}.", err=True)
