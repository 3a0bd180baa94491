"""The results of several jobs at once, for people."""

from collections.abc import Sequence

from apufleet import verdicts
from apufleet.printing import (
    host_names,
    incidents,
    published,
    sensors,
    since_last_run,
    skips,
    speeds,
    troubles,
    words,
)
from apufleet.printing.job_places import JobPlaces
from apufleet.printing.jobs import print_job
from apufleet.printing.sections import print_section
from apufleet.printing.terminal import Cell, Styled, columns, print_line, print_table, print_text
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_PASS

# The ids of up to this many jobs fit a command on one line.
FEW_JOBS = 3
# Of more jobs than this, only the worst get a row, and the hosts of the others are named.
_ROWS = 8
_WORST_ROWS = 4
_SKIP_REASONS = 3


def print_results(jobs: Sequence[Job], *, verbose: bool = False) -> None:
    """One summary of them all. With `verbose`, each job comes by itself first."""
    if len(jobs) == 1:
        print_job(jobs[0], verbose=verbose)
        for line in never_ran(jobs):
            print_text(line)
        return
    if verbose:
        for number, job in enumerate(jobs):
            if number:
                print_line()
            print_job(job, verbose=True)
    else:
        print_text(Styled(_title(jobs), "bold"))
        print_failures(jobs)
    for section in speeds.of_jobs(jobs, verbose=verbose):
        print_section(section)
    if not verbose:
        for section in published.of_jobs(jobs):
            print_section(section)
        skips.print_skips(jobs, _SKIP_REASONS)
    if warning := sensors.contention([case for job in jobs for case in job.cases]):
        print_line()
        print_text(Styled(f"Warning: {warning}", "yellow"))
    if not verbose:
        since_last_run.print_changes(jobs, verbose=False)
    print_line()
    _print_summary(jobs, verbose)


def print_failures(jobs: Sequence[Job]) -> None:
    """Each failure, error and warning once, with the hosts and cases that share it."""
    troubles.print_alike(jobs)
    incidents.print_kernel_events(jobs)


def _print_summary(jobs: Sequence[Job], verbose: bool) -> None:
    """How each job stands. With `verbose`, each has a row with its reason."""
    place = JobPlaces(jobs).of
    listed, others = list(jobs), list[Job]()
    if len(jobs) > _ROWS and not verbose:
        rank = {verdict: at for at, verdict in enumerate(verdicts.WORST_FIRST)}
        ordered = sorted(jobs, key=lambda job: rank.get(job.verdict, len(rank)))
        listed = [job for job in ordered[:_WORST_ROWS] if job.verdict != VERDICT_PASS]
        others = ordered[len(listed) :]
    say = words.activity if verbose else words.tally_of
    rows: list[list[Cell]] = [[job.id, place(job), words.standing(job), say(job)] for job in listed]
    print_table(rows, ["job", "host", "result", "" if verbose else "cases"])
    by_standing: dict[Styled, list[str]] = {}
    for job in others:
        by_standing.setdefault(words.standing(job), []).append(place(job))
    shown = set(map(words.standing, listed))
    print_table(
        [each, "also " * (each in shown) + f"on {host_names.some(names, columns() - 20)}"]
        for each, names in by_standing.items()
    )
    print_line()
    if not verbose:
        stored = any(map(words.is_stored, jobs))
        hint = "--verbose shows every job and case" + ", as does `apufleet show JOB -v`" * stored
        print_text(Styled(f"{hint}.", "dim"))
    for line in [*incidents.of_several(jobs), *never_ran(jobs)]:
        print_text(line)
    print_text(Styled(words.standings(jobs), "bold"))


def never_ran(jobs: Sequence[Job]) -> list[Styled]:
    """A line for each reason."""

    def say(job: Job) -> str:
        return "Never ran on: {}" + f" ({job.reason})" * bool(job.reason)

    return incidents.by_reason([job for job in jobs if not job.attempts], jobs, say, "yellow")


def _title(jobs: Sequence[Job]) -> str:
    """Such as "quick on 4 hosts: 2 pass, 2 fail"."""
    checks = " ".join(dict.fromkeys(name for job in jobs for name in job.spec.checks)) or "Jobs"
    where = words.counted(len({job.host for job in jobs}), "host")
    if words.in_several_runtimes(jobs):
        where += f" in {words.counted(len({job.spec.runtime for job in jobs}), 'runtime')}"
    return f"{checks} on {where}: {words.standings(jobs).partition(': ')[2]}"
