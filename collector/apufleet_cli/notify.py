"""`apufleet notify`."""

import functools
import json
import os
import subprocess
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
    @click.option("--notify", multiple=True, metavar="URL", help="A URL, given as to a collector.")
    @functools.wraps(command)
    def choose(urls: Sequence[str], notify: Sequence[str], **options: Any) -> None:
        typed = click.get_current_context().get_parameter_source("notify")
        if not urls or typed == click.core.ParameterSource.COMMANDLINE:
            urls = (*urls, *notify)
        if not urls:
            command(**options)
            return
        # As a config, since other users can read a command line.
        config = f"notify = {json.dumps(list(urls), ensure_ascii=False)}".encode()
        program = [sys.executable, "-P", "-m", "apufleet_collector", "notify-test"]
        arguments = ["--config=/dev/stdin", *["--json"] * options["as_json"]]
        env = {name: value for name, value in os.environ.items() if name != "APUFLEET_NOTIFY"}
        done = subprocess.run([*program, *arguments], input=config, env=env, check=False)
        sys.exit(done.returncode)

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
