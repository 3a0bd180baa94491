"""`apufleet qualify`."""

import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from apufleet.choices import split
from apufleet.errors import InvalidInput, Unavailable, quoted
from apufleet.format_options import format_options, verbose_for
from apufleet.job_options import DEVICES
from apufleet.options import DURATION, PAIR, Command, Parsed, as_mapping
from apufleet.policy import slowdowns
from apufleet.printing import qualifications
from apufleet.printing.progress import ProgressView
from apufleet.printing.terminal import print_line
from apufleet_cli.completion import check_names, host_names
from apufleet_cli.connection import with_client

if TYPE_CHECKING:
    from apufleet import Client


def _parse_slowdown(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(%?)", text.strip())
    if not found or (not found[2] and float(found[1]) < 1):
        raise InvalidInput(f"{quoted(text)} is not a percentage such as 10% or 0.5%")
    return slowdowns.check_limit(float(found[1]) / 100)


SLOWDOWN = Parsed("PERCENT", _parse_slowdown)


@click.command(cls=Command)
@click.argument("candidate", required=False, default="")
@click.option("--against", metavar="NAME", help="The runtime to compare with, if not the default.")
@click.option(
    "--last-build", is_flag=True, help="Compare each upgraded host with its own last build instead."
)
@click.option(
    "--host",
    metavar="NAME",
    multiple=True,
    shell_complete=host_names,
    help="Compare on these hosts.",
)
@click.option("--label", type=PAIR, multiple=True, help="Or on the hosts with all these labels.")
@click.option("--all", "everywhere", is_flag=True, help="Or on every host.")
@click.option(
    "--checks",
    metavar="NAME",
    multiple=True,
    shell_complete=check_names,
    help="Checks or suites: by default, correctness and benchmark.",
)
@click.option("--max-slowdown", type=SLOWDOWN, help="The loss of any speed to accept: 10%.")
@click.option("--now", is_flag=True, help="Run first, even on a busy host; not on a held one.")
@click.option(
    "--rounds", type=click.IntRange(1, 100), metavar="N", help="The most timings of each speed: 12."
)
@click.option(
    "--deadline", type=DURATION, help="How long each job may wait: 24h, or 15m with --now."
)
@click.option(
    "--id", "name", metavar="TEXT", help="Its id. With that of an interrupted one, go on."
)
@click.option("--device", type=DEVICES, help="Where to run; by default, each runtime's device.")
@click.option("--param", type=PAIR, multiple=True, help="A check's parameter, such as sizes=1024.")
@click.option("--case", metavar="PATTERN", multiple=True, help="Only the cases that match.")
@verbose_for("List every case and speed.")
@format_options
@with_client
def qualify(
    client: "Client",
    candidate: str,
    against: str | None,
    last_build: bool,
    host: Sequence[str],
    label: Sequence[tuple[str, str]],
    everywhere: bool,
    checks: Sequence[str],
    max_slowdown: float | None,
    now: bool,
    rounds: int | None,
    deadline: float | None,
    name: str | None,
    device: Sequence[str] | None,
    param: Sequence[tuple[str, str]],
    case: Sequence[str],
    verbose: bool,
    form: str | None,
) -> None:
    """Say whether a candidate runtime, or an update, may be rolled out.

    \b
    apufleet qualify next --label canary=yes
    apufleet qualify --last-build --host halo-1 --now

    Exits with 0 for go, 1 for no-go, 2 for wrong usage and 3 for undecided.
    """
    from apufleet.client import qualifying

    name = name or qualifying.new_id()
    print_line(f"If this is interrupted, the same command with --id {name} goes on.", err=True)
    try:
        with ProgressView() as view:
            found = client.qualify(
                candidate,
                against=against or "",
                last_build=last_build,
                hosts=split(host),
                labels=as_mapping(label, "--label"),
                all=everywhere,
                checks=split(checks) or qualifying.DEFAULT_CHECKS,
                now=now,
                max_slowdown=max_slowdown or slowdowns.DEFAULT_LIMIT,
                rounds=rounds or qualifying.DEFAULT_ROUNDS,
                deadline=deadline,
                id=name,
                on_update=view.update,
                devices=device or (),
                params=as_mapping(param, "--param"),
                cases=case,
            )
    except (KeyboardInterrupt, Unavailable):
        print_line(f"\nStopped. The present jobs go on; add --id {name} to take them up.", err=True)
        raise
    qualifications.print_report(found, form, verbose=verbose)
    sys.exit(qualifications.EXITS[found.decision])
