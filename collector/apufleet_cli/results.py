"""Waiting for jobs, and reporting on several at once."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import click

from apufleet.errors import Unavailable
from apufleet.printing import words
from apufleet.printing.cases import print_in_full
from apufleet.printing.jobs import print_job
from apufleet.printing.progress import ProgressView
from apufleet.printing.reports import print_report
from apufleet.printing.terminal import Cell, Styled, print_line, print_table, print_text
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL
from apufleet.verdicts import exit_status

if TYPE_CHECKING:
    from apufleet import Client

# Up to this many jobs are printed in full. More get a table, and a sample of their failures.
_FEW_JOBS = 3
_FAILED_JOBS_SHOWN = 10
_FAILURES_SHOWN = 3

verbose_option = click.option(
    "-v", "--verbose", is_flag=True, help="Print every case, all details and the whole fingerprint."
)


def wait_and_exit(client: "Client", ids: list[str], *, form: str | None, verbose: bool) -> NoReturn:
    """Show progress until the jobs end, print their results, and exit by their verdicts."""
    try:
        with ProgressView() as view:
            jobs = client.wait(ids, on_update=view.update)
    except (KeyboardInterrupt, Unavailable):
        _say_jobs_go_on(ids)
        raise
    jobs = list({job.id: job for job in jobs}.values())
    if form in (None, "table"):
        print_results(jobs, verbose=verbose)
    else:
        print_report(jobs, form, verbose=verbose)
    sys.exit(exit_status(job.verdict for job in jobs))


def print_results(jobs: Sequence[Job], *, verbose: bool = False) -> None:
    if len(jobs) == 1:
        print_job(jobs[0], verbose=verbose)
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
    for job in sorted(failed, key=lambda job: bad[0] != job.verdict)[:_FAILED_JOBS_SHOWN]:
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
    if never := [job.host for job in jobs if not job.attempts]:
        print_text(Styled(f"Never ran on: {', '.join(never)}", "yellow"))
    print_text(words.standings(jobs))


def _say_jobs_go_on(ids: Sequence[str]) -> None:
    named = " ".join(ids) if len(ids) <= _FEW_JOBS else "ID..."
    print_line(err=True)
    print_line("Stopped waiting. Nothing was cancelled: unfinished jobs go on.", err=True)
    if len(ids) > _FEW_JOBS:
        print_line("  list:    apufleet jobs --state queued,running", err=True)
    print_line(f"  follow:  apufleet watch {named}", err=True)
    print_line(f"  stop:    apufleet cancel {named}", err=True)
