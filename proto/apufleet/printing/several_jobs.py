"""The results of several jobs at once, for people."""

from collections.abc import Sequence

from apufleet.printing import words
from apufleet.printing.cases import print_in_full
from apufleet.printing.job_places import JobPlaces
from apufleet.printing.jobs import print_job
from apufleet.printing.terminal import Cell, Styled, print_line, print_table, print_text
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL

# Up to this many jobs are printed in full. More get a table, and a sample of their failures.
FEW_JOBS = 3
_FAILED_JOBS_SHOWN = 10
_FAILURES_SHOWN = 3


def print_results(jobs: Sequence[Job], *, verbose: bool = False, in_full: bool = False) -> None:
    """`in_full` prints every job, however many there are."""
    if len(jobs) == 1:
        print_job(jobs[0], verbose=verbose)
        for line in never_ran(jobs):
            print_line()
            print_text(line)
        return
    if verbose or in_full or len(jobs) <= FEW_JOBS:
        for job in jobs:
            print_job(job, verbose=verbose)
            print_line()
    else:
        print_failures(jobs)
    print_summary(jobs)


def print_failures(jobs: Sequence[Job]) -> None:
    bad, place = (VERDICT_FAIL, VERDICT_ERROR), JobPlaces(jobs).of
    failed = [job for job in jobs if any(case.verdict in bad for case in job.cases)]
    for job in sorted(failed, key=lambda job: job.verdict != VERDICT_FAIL)[:_FAILED_JOBS_SHOWN]:
        cases = [case for verdict in bad for case in job.cases if case.verdict == verdict]
        print_line(Styled(f"Job {job.id} on {place(job)}", "bold"), f": {words.tally(job.tally)}")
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
    place = JobPlaces(jobs).of
    rows: list[list[Cell]] = [
        [job.id, place(job), words.standing(job), words.activity(job)] for job in jobs
    ]
    print_table(rows, ["job", "host", "result", ""])
    print_line()
    for line in never_ran(jobs):
        print_text(line)
    print_text(words.standings(jobs))


def never_ran(jobs: Sequence[Job]) -> list[Styled]:
    """A line for each reason."""
    hosts: dict[str, list[str]] = {}
    place = JobPlaces(jobs).of
    for job in jobs:
        if not job.attempts:
            hosts.setdefault(job.reason, []).append(place(job))
    return [
        Styled(f"Never ran on: {', '.join(names)}" + f" ({reason})" * bool(reason), "yellow")
        for reason, names in hosts.items()
    ]
