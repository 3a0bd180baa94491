"""The progress of jobs, on stderr: live on a terminal, and a few plain lines anywhere else."""

import heapq
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from apufleet.printing import words
from apufleet.printing.job_places import JobPlaces
from apufleet.printing.terminal import Cell, Styled, print_line, safe, width
from apufleet.v1 import job_pb2
from apufleet.v1.job_pb2 import Job
from apufleet.verdicts import FINAL_STATES

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

# A log of more jobs than this gets a count now and then, not a line for each change.
_FEW_JOBS = 10
_SECONDS_BETWEEN_COUNTS = 10
_MOST_ROWS = 20
_BAR = 16


class ProgressView:
    """Use as a context manager, and call `update` with each new state of any job."""

    def __init__(self, expected: Iterable[Job] = (), *, in_turn: bool = False) -> None:
        """`in_turn` says that the jobs run one after another."""
        self._places, self._in_turn = JobPlaces(expected), in_turn
        self._jobs: dict[str, Job] = {}
        self._said: dict[str, tuple[str, str]] = {}
        self._started = self._counted = time.monotonic()
        self._bar = ("━", "─") if "utf" in (sys.stderr.encoding or "").lower() else ("#", "-")
        self._live: Live | None = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            from rich.console import Console
            from rich.live import Live

            self._live = Live(
                console=Console(stderr=True, markup=False, emoji=False, highlight=False),
                get_renderable=self._render,
                transient=True,
                redirect_stdout=False,
            )
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def update(self, job: Job) -> None:
        # The live view reads from another thread, and the caller may go on changing its job.
        kept = Job(id=job.id, host=job.host, state=job.state, verdict=job.verdict)
        kept.MergeFrom(Job(reason=job.reason, tally=job.tally, progress=job.progress))
        kept.spec.runtime = job.spec.runtime
        self._places.add(kept)
        self._jobs[job.id] = kept
        if not self._live:
            self._log(kept)

    def note(self, text: str) -> None:
        """A line that stays, above the live view."""
        if self._live:
            self._live.console.print(safe(text))
        else:
            print_line(text, err=True)

    def _log(self, job: Job) -> None:
        if len(self._jobs) > _FEW_JOBS:
            if time.monotonic() - self._counted >= _SECONDS_BETWEEN_COUNTS:
                self._counted = time.monotonic()
                print_line(_count(list(self._jobs.values())), err=True)
            return
        # The reason for a verdict is told with the results.
        counts = job.state == job_pb2.JOB_STATE_FINISHED and words.tally(job.tally)
        news = (words.standing(job).text, counts or words.activity(job))
        if job.state == job_pb2.JOB_STATE_RUNNING and not job.progress.check:
            return
        waiting = job.state == job_pb2.JOB_STATE_QUEUED
        # A reason that differs only in its figures is no news.
        gist = (news[0], words.gist(job.reason) if waiting else str(job.progress.steps_done))
        said = self._said.get(job.id, ("", ""))
        # Compiling can take many minutes, in which a log would otherwise show nothing.
        due = time.monotonic() - self._counted >= _SECONDS_BETWEEN_COUNTS
        changed = gist != said or (job.progress.compiling and due)
        # Only a lone job is followed from check to check.
        if gist[0] != said[0] or (changed and (waiting or self._in_turn or len(self._jobs) == 1)):
            self._said[job.id] = gist
            if job.progress.compiling:
                self._counted = time.monotonic()
            place = self._places.of(job)
            print_line(f"{place}: " * bool(place), ", ".join(filter(None, news)), err=True)

    def _render(self) -> "RenderableType":
        from rich.console import Group
        from rich.text import Text

        jobs = list(self._jobs.values())
        room = max(min(_MOST_ROWS, self._live.console.height - 3), 1) if self._live else 1
        shown = jobs if len(jobs) <= room else heapq.nsmallest(room, jobs, key=_urgency)
        places = [self._places.of(job) for job in shown]
        widest = max(map(width, places), default=0)
        rows = [_row(*each, widest, self._bar) for each in zip(shown, places, strict=True)]
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        total = _count(jobs) if len(jobs) > 1 else ""
        if len(jobs) == 1:
            total = words.tally(jobs[0].progress.tally)
        rows.append([Styled(f"{minutes}:{seconds:02}  {total}", "dim")])
        return Group(
            *(
                Text.assemble(
                    *(safe(cell) if isinstance(cell, str) else cell for cell in row),
                    no_wrap=True,
                    overflow="ellipsis",
                )
                for row in rows
            )
        )


def _count(jobs: list[Job]) -> str:
    """The standings and, where jobs are too many to list, the commonest reason for waiting."""
    waits = Counter(job.reason for job in jobs if job.state == job_pb2.JOB_STATE_QUEUED)
    del waits[""]
    if len(jobs) <= _FEW_JOBS or not waits:
        return words.standings(jobs)
    reason, count = waits.most_common(1)[0]
    return f"{words.standings(jobs)} ({count}: {reason})"


def _urgency(job: Job) -> tuple[bool, bool]:
    return job.state in FINAL_STATES, job.state != job_pb2.JOB_STATE_RUNNING


def _row(job: Job, place: str, widest: int, bar: tuple[str, str]) -> list[Cell]:
    standing, progress = words.standing(job), job.progress
    row: list[Cell] = [place + " " * (widest - width(place) + 2 * bool(widest))]
    if job.state != job_pb2.JOB_STATE_RUNNING or not progress.steps:
        return [*row, standing._replace(text=f"{standing.text:<9}"), " " + words.activity(job)]
    in_step = progress.cases_done / progress.cases if progress.cases else 0
    filled = round(_BAR * min((progress.steps_done + in_step) / progress.steps, 1))
    full, empty = bar
    row += [Styled(full * filled, "cyan"), Styled(empty * (_BAR - filled), "dim")]
    if progress.tally.failed:
        row.append(Styled(f" {progress.tally.failed} failed", "red"))
    if progress.compiling:
        row.append(Styled(f" {words.compiling(progress)}:", "yellow"))
    return [*row, f" {progress.device} {progress.case_id or progress.check}"]
