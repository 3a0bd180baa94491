"""What `apufleet up` says: what it watches, and then each test as it ends."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from apufleet.printing import words
from apufleet.printing.findings import coverage_text
from apufleet.printing.schedules import facts
from apufleet.printing.status import print_status
from apufleet.printing.terminal import Cell, Styled, print_line, print_table, print_text, safe
from apufleet.v1.health_pb2 import HEALTH_HEALTHY
from apufleet.v1.host_pb2 import Runtime
from apufleet.v1.job_pb2 import Job
from apufleet.v1.schedule_pb2 import Schedule
from apufleet.verdicts import FINAL_STATES
from apufleet_cli.up.settings import Settings

if TYPE_CHECKING:
    from apufleet import Client

# More than can be unfinished, or can end between two looks.
_RECENT_JOBS = 50


def print_overview(client: "Client", settings: Settings, page: str, advice: Sequence[str]) -> None:
    # Not by the name in the settings, since it may have been renamed.
    for host in client.hosts():
        print_line(Styled(f"Watching {host.name}", "bold"))
        print_table(([each.name, _described(each)] for each in host.runtimes), indent=2)
    if schedules := list(client.schedules()):
        print_line(Styled("Schedules, which wait until it is idle", "bold"))
        print_table(([each.name, _when(each)] for each in schedules), indent=2)
    else:
        print_text("There are no schedules, so nothing is tested unless you submit it.")
    if count := len(settings.receivers()):
        print_text(
            f"Messages go to {words.counted(count, 'receiver')}. `apufleet notify test` sends one."
        )
    else:
        print_text("To get a message when something breaks, add --notify URL.")
    if advice:
        print_line()
    for line in advice:
        print_text(safe(line.strip()), indent=len(line) - len(line.lstrip()))
    print_line()
    print_line("The page, for your account only: ", Styled(page, "bold"))


def _described(runtime: Runtime) -> Styled:
    place = "the CPU" if runtime.device == "cpu" else "the GPU"
    text = f"{runtime.provides or 'torch'} on {place}, from {safe(runtime.source)}"
    if runtime.problem:
        return Styled(f"{text}, cannot be tested: {safe(runtime.problem)}", "yellow")
    return Styled(text, "")


def _when(schedule: Schedule) -> str:
    if schedule.paused:
        return "paused"
    known = facts(schedule)
    return f"next on {known['next'].splitlines()[0]}" if known["next"] else known["fires"]


class Follower:
    """Prints a line for each job that ends, and the status whenever it changes."""

    def __init__(self, client: "Client", first_tests: Sequence[Job]) -> None:
        self._client = client
        # The status would only say that these have yet to run.
        self._awaited = {job.id for job in first_tests}
        self._seen = {job.id for job in self._ended()} - self._awaited
        self._gist: object = None
        self._baselines = client.coverage().judged

    @property
    def is_awaited(self) -> bool:
        """Whether the owner is likely to be waiting for the next line."""
        return bool(self._awaited)

    def print_start(self) -> None:
        if not self._baselines:
            print_text(
                "Its usual speeds will be learnt once it is idle. Until then, an update that "
                "slows it down is not caught."
            )
        if self._awaited:
            print_text("A first, short test is running now.")
        else:
            self._print_status()

    def _ended(self) -> list[Job]:
        return [job for job in self._client.jobs(limit=_RECENT_JOBS) if job.state in FINAL_STATES]

    def catch_up(self) -> None:
        ended = self._ended()
        fresh = [job for job in reversed(ended) if job.id not in self._seen]
        self._seen = {job.id for job in ended}
        for job in fresh:
            what = words.origin(job).strip("()") or " ".join(job.spec.checks)
            start = f"{safe(what)} in {safe(job.spec.runtime)}: "
            _print_news(start, words.standing(job), f" (apufleet show {job.id[:8]})")
        self._awaited -= self._seen
        if not self._awaited:
            self._print_status()
        if fresh and (coverage := self._client.coverage()).judged > self._baselines:
            self._baselines = coverage.judged
            print_text(coverage_text(coverage))

    def _print_status(self) -> None:
        """In full the first time and for what needs mending, and otherwise in a line."""
        status = self._client.status()
        worst = [group.reason for group in status.groups if group.reason.health != HEALTH_HEALTHY]
        gist = [(reason.health, reason.cause) for reason in worst]
        if gist == self._gist:
            return
        if self._gist is None or status.failing or status.degraded:
            print_status(status)
        elif worst:
            _print_news(words.severity(worst[0]), f": {safe(worst[0].cause)}")
        else:
            _print_news(Styled("healthy", words.HEALTH_COLOURS["healthy"]))
        self._gist = gist


def _print_news(*cells: Cell) -> None:
    print_line(time.strftime("%H:%M  "), *cells)
