"""Waiting for jobs, and reporting on them."""

import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import click

from apufleet.errors import Unavailable
from apufleet.format_options import verbose_for
from apufleet.printing import json_form, words
from apufleet.printing.job_places import JobPlaces
from apufleet.printing.progress import ProgressView
from apufleet.printing.reports import print_report
from apufleet.printing.several_jobs import FEW_JOBS, never_ran, print_results
from apufleet.printing.terminal import print_line, print_table
from apufleet.v1.job_pb2 import JOB_STATE_QUEUED, Job
from apufleet.verdicts import exit_status

if TYPE_CHECKING:
    from apufleet import Client

# The collector's reasons for waiting that --now overrides.
_NOT_IDLE = re.compile(r" is (busy|unknown|not free):")
_ADVICE = "Jobs wait until their host is idle. To run at once, with timings marked: submit --now"

verbose_option = verbose_for("Print every case, all details and the whole stack.")


def wait_and_exit(
    client: "Client", awaited: Sequence[str | Job], *, form: str | None, verbose: bool
) -> NoReturn:
    """Show progress until the jobs end, print their results, and exit by their verdicts."""
    jobs = wait(client, awaited)
    if form in (None, "table"):
        print_results(jobs, verbose=verbose)
    else:
        print_report(jobs, form, verbose=verbose)
        for line in never_ran(jobs):
            print_line(line, err=True)
    sys.exit(exit_status(job.verdict for job in jobs))


def wait(client: "Client", awaited: Sequence[str | Job]) -> list[Job]:
    """Show progress until the jobs end, and return them."""
    ids = [each if isinstance(each, str) else each.id for each in awaited]
    view, advised = ProgressView(each for each in awaited if isinstance(each, Job)), False

    def update(job: Job) -> None:
        nonlocal advised
        view.update(job)
        waits = job.state == JOB_STATE_QUEUED and not job.now and not job.schedule
        if waits and not advised and _NOT_IDLE.search(job.reason):
            advised = True
            view.note(_ADVICE)

    try:
        with view:
            jobs = client.wait(ids, on_update=update)
    except (KeyboardInterrupt, Unavailable):
        _say_jobs_go_on(ids)
        raise
    return list({job.id: job for job in jobs}.values())


def print_queued(jobs: Sequence[Job], form: str | None) -> None:
    if form == "json":
        click.echo(json_form.dumps(jobs))
    else:
        place = JobPlaces(jobs).of
        rows = [[job.id, place(job), words.state(job), job.reason] for job in jobs]
        print_table(rows, ["job", "host", "state", ""])


def _say_jobs_go_on(ids: Sequence[str]) -> None:
    named = " ".join(ids) if len(ids) <= FEW_JOBS else "ID..."
    print_line(err=True)
    print_line("Stopped waiting. Nothing was cancelled: unfinished jobs go on.", err=True)
    if len(ids) > FEW_JOBS:
        print_line("  list:    apufleet jobs --state queued,running", err=True)
    print_line(f"  follow:  apufleet watch {named}", err=True)
    print_line(f"  stop:    apufleet cancel {named}", err=True)
