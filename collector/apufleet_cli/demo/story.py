"""The demo's three parts: a healthy fleet, an update, and what apufleet says of it."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from apufleet.errors import Unavailable
from apufleet.printing import changes
from apufleet.printing.findings import print_findings
from apufleet.printing.several_jobs import print_failures
from apufleet.printing.terminal import Styled, print_line, print_table, print_text
from apufleet.v1.job_pb2 import Job, JobSpec
from apufleet.v1.schedule_pb2 import Schedule
from apufleet.verdicts import FINAL_STATES
from apufleet_cli.demo import simulated_hosts
from apufleet_cli.demo.fleet import Fleet
from apufleet_cli.demo.planted import PACED_CASE
from apufleet_cli.demo.simulated_hosts import BROKEN, LABELS, SLOWED, UPDATES
from apufleet_cli.hosts import print_hosts

if TYPE_CHECKING:
    from apufleet import Client

_AFTER_UPDATE = Schedule(
    name="after-update", spec=JobSpec(checks=["quick"]), labels=LABELS, on_stack_change=True
)
_POLL_SECONDS = 0.5
# With no job under way for this long, no finding is still to come.
_QUIET_SECONDS = 10


def show_healthy_fleet(client: "Client", fleet: Fleet) -> list[Job]:
    """Test every host, and give one a baseline. Return the jobs."""
    _heading("1. A healthy fleet")
    print_text(f"Running `quick` on every host, and timing {SLOWED} for a baseline.")
    pending = client.submit("quick", all=True, runtime="all", now=True)
    for _ in range(client.coverage().runs_needed - 1):
        pending += client.submit("matmul", hosts=[SLOWED], cases=[PACED_CASE], now=True)
    _wait(fleet, lambda: not _is_working(client))
    jobs = [client.job(job) for job in pending]
    print_line()
    print_hosts(list(client.hosts()))
    _print_speeds([job for job in jobs if job.host not in UPDATES])
    print_failures(jobs)
    return jobs


def show_update(client: "Client", fleet: Fleet) -> None:
    """Update the simulated hosts, and wait until the collector has found both faults."""
    _heading("2. An update, with planted faults")
    print_table(UPDATES.items(), indent=2)
    print_text(
        "apufleet is told nothing. Its agents notice the new stacks, a schedule runs `quick` "
        "once the hosts are idle, and two reruns confirm a slow timing."
    )
    client.apply_schedules([_AFTER_UPDATE])
    simulated_hosts.update(fleet.directory)
    busy_at = time.monotonic()

    def has_found_both() -> bool:
        nonlocal busy_at
        if _is_working(client):
            busy_at = time.monotonic()
            return False
        missing = {SLOWED, BROKEN} - {finding.host for finding in client.findings()}
        if missing and time.monotonic() > busy_at + _QUIET_SECONDS:
            raise Unavailable(f"the fault planted in {' and '.join(sorted(missing))} was not found")
        return not missing

    _wait(fleet, has_found_both)


def show_answer(client: "Client") -> None:
    _heading("3. What apufleet says")
    print_line(Styled("$ apufleet hosts", "cyan"))
    print_hosts(list(client.hosts()))
    print_line()
    print_line(Styled("$ apufleet findings", "cyan"))
    print_findings(list(client.findings()))


def _heading(text: str) -> None:
    print_line()
    print_line(Styled(text, "bold"))


def _is_working(client: "Client") -> bool:
    return any(job.state not in FINAL_STATES for job in client.jobs())


def _wait(fleet: Fleet, reached: Callable[[], bool]) -> None:
    while not reached():
        # The job of an agent that has died would wait for ever.
        fleet.require_running()
        time.sleep(_POLL_SECONDS)


def _print_speeds(jobs: Sequence[Job]) -> None:
    """Print the first matrix product's speed and the first llama.cpp speed of these jobs."""
    rows = []
    for job in jobs:
        timed = (c for c in job.cases if c.check in ("matmul", "llm-speed") and c.measurements)
        if case := next(timed, None):
            figure = case.measurements[0]
            speed = changes.quantity(figure.value, figure.unit)
            rows.append([f"{job.spec.provides} on {case.device}", case.id, speed])
    if rows:
        print_line()
        print_text(f"Measured on {jobs[0].host}:")
        print_table(rows, indent=2)
