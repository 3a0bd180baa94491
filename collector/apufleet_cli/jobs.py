"""`apufleet jobs`, `show`, `watch` and `cancel`."""

import time
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import click

from apufleet.choices import split
from apufleet.errors import NotFound, unknown
from apufleet.format_options import format_options, refuse_report, verbose_for
from apufleet.options import SINCE, Command, as_mapping
from apufleet.printing import json_form, words
from apufleet.printing.job_places import JobPlaces
from apufleet.printing.reports import print_report
from apufleet.printing.terminal import (
    Cell,
    Styled,
    columns,
    cut,
    print_heading,
    print_line,
    print_table,
    print_text,
)
from apufleet.v1.job_pb2 import JOB_STATE_RUNNING, Job
from apufleet.verdicts import FINAL_STATES
from apufleet_cli.batches import for_each
from apufleet_cli.completion import job_ids, schedule_names
from apufleet_cli.connection import json_option, with_client
from apufleet_cli.filters import host_filter, typed_label_filter
from apufleet_cli.results import verbose_option, wait_and_exit

if TYPE_CHECKING:
    from apufleet import Client

_LIMIT = 50


@click.command(cls=Command)
@host_filter
@typed_label_filter
@click.option(
    "--schedule", metavar="NAME", shell_complete=schedule_names, help="Only this schedule's jobs."
)
@click.option(
    "--state", multiple=True, metavar="S", help="queued, running, finished, cancelled or expired."
)
@click.option("--verdict", multiple=True, metavar="V", help="pass, warn, fail or error.")
@click.option("--since", type=SINCE, help="Only jobs made since then, as in 2h or 2026-12-24.")
@click.option(
    "--limit",
    type=click.IntRange(0, 10**9),
    metavar="N",
    default=_LIMIT,
    help=f"The most jobs to list: {_LIMIT}. With 0, all of them.",
)
@verbose_for("Give each job's reason in full.")
@json_option
@with_client
def jobs(
    client: "Client",
    host: str | None,
    label: Sequence[tuple[str, str]],
    schedule: str | None,
    state: Sequence[str],
    verdict: Sequence[str],
    since: datetime | None,
    limit: int,
    verbose: bool,
    as_json: bool,
) -> None:
    """List jobs, newest first."""
    found = list(
        client.jobs(
            host=host or "",
            labels=as_mapping(label, "--label"),
            schedule=schedule or "",
            states=split(state),
            verdicts=split(verdict),
            since=since,
            limit=limit + 1 if limit else None,
        )
    )
    if schedule and not found:
        _require_schedule(client, schedule)
    shown = found[: limit or None]
    if as_json:
        click.echo(json_form.dumps(shown))
    elif shown:
        print_jobs(shown, verbose=verbose)
    else:
        filtered = host or label or schedule or state or verdict or since
        print_text("No job matches." if filtered else "No jobs yet.")
    if len(found) > len(shown):
        print_line(f"These are the newest {limit}; --limit 0 lists all.", err=True)


@click.command(cls=Command)
@click.argument("job_id", metavar="ID", shell_complete=job_ids)
@verbose_option
@format_options
@with_client
def show(client: "Client", job_id: str, verbose: bool, form: str | None) -> None:
    """Show a job and its results. The start of its id is enough, and `last` is the newest."""
    print_report(client.job(job_id), form, verbose=verbose)


@click.command(cls=Command)
@click.argument("ids", metavar="[ID]...", nargs=-1, shell_complete=job_ids)
@verbose_option
@format_options
@with_client
def watch(client: "Client", ids: Sequence[str], verbose: bool, form: str | None) -> None:
    """Follow jobs to their end, and exit by their verdict.

    With no ID, print a line for each change to any job, until interrupted.
    """
    if ids:
        wait_and_exit(client, list(ids), form=form, verbose=verbose)
    refuse_report(form, "name the jobs to wait for")
    client.checks()  # Fails here, before the announcement, if the collector is out of reach.
    print_line("Watching every job. Ctrl-C stops.", err=True)
    said: dict[str, tuple[Cell, str]] = {}
    places = JobPlaces()
    for job in client.watch():
        places.add(job)
        state, activity = words.standing(job), words.activity(job)
        if form == "json":
            click.echo(json_form.dumps(job, indent=None))
        elif said.get(job.id) != (state, activity):
            print_heading(
                f"{time.strftime('%T')}  {job.id}  {places.of(job)}  ", state, f"  {activity}"
            )
        said[job.id] = state, activity
        if job.state in FINAL_STATES:
            del said[job.id]


@click.command(cls=Command)
@click.argument("ids", metavar="ID...", nargs=-1, required=True, shell_complete=job_ids)
@json_option
@with_client
def cancel(client: "Client", ids: Sequence[str], as_json: bool) -> None:
    """Cancel jobs. Their results so far are kept."""
    for_each(
        ids, client.cancel, lambda job: f"Cancelled job {job.id} on {job.host}.", as_json=as_json
    )


def print_jobs(found: Sequence[Job], *, verbose: bool) -> None:
    """Without `verbose`, a reason gets one line, and none if the job above has much the same."""
    named = words.in_several_runtimes(found)
    reasons = told = [
        words.activity(job) if job.state == JOB_STATE_RUNNING else words.reason_of(job)
        for job in found
    ]
    if not verbose:
        gists = list(map(words.gist, reasons))
        told = [
            "likewise"
            if at and reason and gists[at] == gists[at - 1]
            else cut(reason, columns() - 4)
            for at, reason in enumerate(reasons)
        ]
    place = ["host", "runtime"] if named else ["host"]
    print_table(
        ([*_row(job, named), reason] for job, reason in zip(found, told, strict=True)),
        ["job", *place, "state", "verdict", "created", "schedule", "checks", ""],
    )
    print_line()
    if told != reasons:
        print_text(Styled("--verbose gives the reasons in full.", "dim"))
    print_text(words.standings(found))


def _require_schedule(client: "Client", name: str) -> None:
    """The jobs of a removed schedule are still listed under its name."""
    names = [each.name for each in client.schedules()]
    if name not in names and not list(client.jobs(schedule=name, limit=1)):
        raise NotFound(unknown("schedule", name, names))


def _row(job: Job, with_runtime: bool) -> list[Cell]:
    return [
        job.id,
        job.host,
        *[job.spec.runtime] * with_runtime,
        words.state(job),
        words.verdict(job.verdict),
        words.age(job.created_at),
        words.origin(job),
        ",".join(job.spec.checks),
    ]
