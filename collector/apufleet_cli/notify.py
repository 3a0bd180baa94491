"""`apufleet notify`."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from apufleet.options import Group
from apufleet.printing.receivers import print_tests
from apufleet_cli.connection import json_option, with_client

if TYPE_CHECKING:
    from apufleet import Client


@click.group(cls=Group)
def notify() -> None:
    """Try the receivers of notifications."""


def _or_from_here(command: Callable[..., None]) -> Callable[..., None]:
    """Hand any URLs to the collector's program, which has Apprise, and connect to nothing."""

    @click.argument("urls", nargs=-1, metavar="[URL]...")
    @functools.wraps(command)
    def choose(urls: Sequence[str], **options: Any) -> None:
        if not urls:
            command(**options)
            return
        arguments = [sys.executable, "-P", "-m", "apufleet_collector", "notify-test"]
        arguments += [f"--notify={url}" for url in urls] + ["--json"] * options["as_json"]
        # The config file of this program is not that one's.
        os.environ.pop("APUFLEET_CONFIG", None)
        os.execv(sys.executable, arguments)

    return choose


@notify.command()
@json_option
@_or_from_here
@with_client
def test(client: "Client", as_json: bool) -> None:
    """Send a test message to each of the collector's receivers, or from here to each URL.

    Exits with 1 if any was not delivered.
    """
    sys.exit(print_tests(client.test_receivers(), as_json=as_json))
