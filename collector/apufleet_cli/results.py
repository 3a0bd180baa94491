"""Waiting for jobs, and reporting on several at once."""

import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import click

from apufleet.errors import Unavailable
from apufleet.printing import json_form, words
from apufleet.printing.cases import print_in_full
from apufleet.printing.jobs import print_job
from apufleet.printing.progress import ProgressView
from apufleet.printing.reports import print_report
from apufleet.printing.terminal import Cell, Styled, print_line, print_table, print_text
from apufleet.v1.job_pb2 import JOB_STATE_QUEUED, Job
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL
from apufleet.verdicts import exit_status

if TYPE_CHECKING:
    from apufleet import Client

# Up to this many jobs are printed in full. More get a table, and a sample of their failures.
_FEW_JOBS = 3
_FAILED_JOBS_SHOWN = 10
_FAILURES_SHOWN = 3
# The collector's reasons for waiting that --now overrides.
_NOT_IDLE = re.compile(r" is (busy|unknown|not free):")
_ADVICE = "Jobs wait until their host is idle. To run at once, with timings marked: submit --now"

verbose_option = click.option(
    "-v", "--verbose", is_flag=True, help="Print every case, all details and the whole stack."
)


def wait_and_exit(client: "Client", ids: list[str], *, form: str | None, verbose: bool) -> NoReturn:
    """Show progress until the jobs end, print their results, and exit by their verdicts."""
    view, advised = ProgressView(), False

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
    jobs = list({job.id: job for job in jobs}.values())
    if form in (None, "table"):
        print_results(jobs, verbose=verbose)
    else:
        print_report(jobs, form, verbose=verbose)
        for line in _never_ran(jobs):
            print_line(line, err=True)
    sys.exit(exit_status(job.verdict for job in jobs))


def print_queued(jobs: Sequence[Job], form: str | None) -> None:
    if form == "json":
        click.echo(json_form.dumps(jobs))
    else:
        rows = [[job.id, job.host, words.state(job), job.reason] for job in jobs]
        print_table(rows, ["job", "host", "state", ""])


def print_results(jobs: Sequence[Job], *, verbose: bool = False) -> None:
    if len(jobs) == 1:
        print_job(jobs[0], verbose=verbose)
        for line in _never_ran(jobs):
            print_line()
            print_text(line)
        return
    if verbose or len(jobs) <= _FEW_JOBS:
        for job in jobs:
            print_job(job, verbose=verbose)
            print_line()
    else:
        print_failures(jobs)
    print_summary(jobs)


def print_failures(jobs: Sequence[Job]) -> None:
    bad = (VERDICT_FAIL, VERDICT_ERROR)
    failed = [job for job in jobs if any(case.verdict in bad for case in job.cases)]
    for job in sorted(failed, key=lambda job: job.verdict != VERDICT_FAIL)[:_FAILED_JOBS_SHOWN]:
        cases = [case for verdict in bad for case in job.cases if case.verdict == verdict]
        print_line(Styled(f"Job {job.id} on {job.host}", "bold"), f": {words.tally(job.tally)}")
        for case in cases[:_FAILURES_SHOWN]:
            print_in_full(case, words.fingerprint(job))
        print_line()
        if len(cases) > _FAILURES_SHOWN:
            print_text(f"For {len(cases) - _FAILURES_SHOWN} more: apufleet show {job.id}")
            print_line()
    if len(failed) > _FAILED_JOBS_SHOWN:
        others = words.counted(len(failed) - _FAILED_JOBS_SHOWN, "more job")
        print_text(f"For the failures of {others}: apufleet show ID")
        print_line()


def print_summary(jobs: Sequence[Job]) -> None:
    rows: list[list[Cell]] = [
        [job.id, job.host, words.standing(job), words.activity(job)] for job in jobs
    ]
    print_table(rows, ["job", "host", "result", ""])
    print_line()
    for line in _never_ran(jobs):
        print_text(line)
    print_text(words.standings(jobs))


def _never_ran(jobs: Sequence[Job]) -> list[Styled]:
    """A line for each reason."""
    hosts: dict[str, list[str]] = {}
    for job in jobs:
        if not job.attempts:
            hosts.setdefault(job.reason, []).append(job.host)
    return [
        Styled(f"Never ran on: {', '.join(names)}" + f" ({reason})" * bool(reason), "yellow")
        for reason, names in hosts.items()
    ]


def _say_jobs_go_on(ids: Sequence[str]) -> None:
    named = " ".join(ids) if len(ids) <= _FEW_JOBS else "ID..."
    print_line(err=True)
    print_line("Stopped waiting. Nothing was cancelled: unfinished jobs go on.", err=True)
    if len(ids) > _FEW_JOBS:
        print_line("  list:    apufleet jobs --state queued,running", err=True)
    print_line(f"  follow:  apufleet watch {named}", err=True)
    print_line(f"  stop:    apufleet cancel {named}", err=True)
