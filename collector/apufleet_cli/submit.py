"""`apufleet submit`."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import click

from apufleet.choices import split
from apufleet.errors import InvalidInput
from apufleet.format_options import format_options, refuse_report
from apufleet.job_options import job_options
from apufleet.options import END, PAIR, Command, as_mapping
from apufleet.printing import words
from apufleet.printing.terminal import print_line
from apufleet.v1.job_pb2 import JobSpec
from apufleet_cli.completion import check_names, host_names
from apufleet_cli.connection import with_client
from apufleet_cli.results import print_queued, verbose_option, wait_and_exit

if TYPE_CHECKING:
    from apufleet import Client


@click.command(cls=Command)
@click.argument("names", metavar="NAME...", nargs=-1, required=True, shell_complete=check_names)
@click.option(
    "--host",
    metavar="NAME",
    multiple=True,
    shell_complete=host_names,
    help="Run on these hosts, or on those that match, as in 'halo-*'.",
)
@click.option("--label", type=PAIR, multiple=True, help="Run on the hosts with all these labels.")
@click.option("--all", "everywhere", is_flag=True, help="Run on every host, online or not.")
@click.option("--now", is_flag=True, help="Run first, even on a busy host; not on a held one.")
@click.option("--deadline", type=END, help="Expire if still waiting after this long, or by then.")
@click.option("--wait", is_flag=True, help="Show progress and results; exit by the verdict.")
@click.option("--request-id", metavar="TEXT", help="A repeat with this id queues nothing new.")
@job_options
@verbose_option
@format_options
@with_client
def submit(
    client: "Client",
    spec: JobSpec,
    host: Sequence[str],
    label: Sequence[tuple[str, str]],
    everywhere: bool,
    now: bool,
    deadline: datetime | float | None,
    wait: bool,
    request_id: str | None,
    verbose: bool,
    form: str | None,
) -> None:
    """Queue checks or suites, as one job on each chosen host, or in each of its runtimes.

    \b
    apufleet submit quick --all --wait
    apufleet submit correctness --host halo-1 --runtime all
    apufleet submit matmul --host halo-1 --param sizes=2048,4096
    """
    if sum(map(bool, (host, label, everywhere))) != 1:
        raise InvalidInput("choose the hosts with exactly one of --host, --label and --all")
    if not wait:
        refuse_report(form, "add --wait")
    jobs = client.submit(
        spec,
        hosts=split(host),
        labels=as_mapping(label, "--label"),
        all=everywhere,
        now=now,
        deadline=deadline,
        request_id=request_id or "",
    )
    if wait:
        queued = f"job {jobs[0].id}" if len(jobs) == 1 else words.counted(len(jobs), "job")
        print_line(f"Submitted {queued}.", err=True)
        wait_and_exit(client, jobs, form=form, verbose=verbose)
    print_queued(jobs, form)
