"""The options by which lists are narrowed to some hosts."""

import contextlib
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from apufleet.errors import ApufleetError, NotFound
from apufleet.options import PAIR
from apufleet.printing import words
from apufleet.printing.terminal import print_line
from apufleet_cli.completion import host_names

if TYPE_CHECKING:
    from apufleet import Client

host_filter = click.option(
    "--host",
    metavar="NAME",
    shell_complete=host_names,
    help="Only this host, or those that match, as in 'halo-*'.",
)
_label = functools.partial(
    click.option,
    "--label",
    type=PAIR,
    multiple=True,
    help="Only hosts that have all of these labels.",
)
label_filter = _label()


def _if_typed(ctx: click.Context, _: click.Parameter, labels: object) -> object:
    return labels if ctx.get_parameter_source("label") is ParameterSource.COMMANDLINE else ()


# For lists of results, which a config's labels, there to choose hosts for jobs, must not cut short.
typed_label_filter = _label(callback=_if_typed)


def on_hosts(host: str, labels: Mapping[str, str]) -> str:
    """Such as " on halo-* with rack=a", to go in a sentence. Empty for the whole fleet."""
    if labels:
        return f" on {host or 'hosts'} with {words.pairs(labels)}"
    return f" on {host}" if host else ""


def suggest_labels(client: "Client", labels: Mapping[str, str]) -> None:
    """If no host has these labels, say why, for a command that does not fail on that."""
    if not labels:
        return
    # A collector of 0.1.0 cannot say.
    with contextlib.suppress(ApufleetError):
        try:
            list(client.jobs(labels=labels, limit=1))
        except NotFound as error:
            print_line(f"Note: {error}", err=True)
