"""The demo's second part: a scheduled check that gives way to a user, and resumes."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from apufleet.errors import Unavailable
from apufleet.printing import attempts, words
from apufleet.printing.several_jobs import print_failures
from apufleet.printing.terminal import Styled, print_line, print_table, print_text
from apufleet.v1.host_pb2 import HOST_STATE_BUSY
from apufleet.v1.job_pb2 import JOB_STATE_QUEUED, Job, JobSpec
from apufleet.v1.schedule_pb2 import Schedule
from apufleet.verdicts import FINAL_STATES
from apufleet_cli.demo.fleet import SETTLE, SHARED_HOST, SHARED_LABELS, Fleet

if TYPE_CHECKING:
    from apufleet import Client

# Soak lasts as long on any CPU, which leaves time for the user to arrive in the middle of it.
_NIGHTLY = Schedule(
    name="nightly",
    spec=JobSpec(checks=["soak"], params={"duration": "4s"}),
    labels=SHARED_LABELS,
    cron="0 2 * * *",
)
_STEP_SECONDS = 120
_POLL_SECONDS = 0.05


def show_giving_way(client: "Client", fleet: Fleet) -> Job:
    print_line()
    print_line(Styled("Giving way", "bold"))
    print_text(f"Scheduling a nightly `soak` on {SHARED_HOST}, and firing it now.")
    client.apply_schedules([_NIGHTLY])
    (queued,) = client.run_schedule(_NIGHTLY.name)

    def until(what: str, reached: Callable[[Job], object]) -> Job:
        give_up = time.monotonic() + _STEP_SECONDS
        while (job := client.job(queued)).state not in FINAL_STATES and not reached(job):
            fleet.require_running()
            if time.monotonic() > give_up:
                raise Unavailable(f"the demo's job did not {what}: {words.activity(job)}")
            time.sleep(_POLL_SECONDS)
        return job

    job = until("start", lambda job: job.progress.cases_done)
    if job.state not in FINAL_STATES:
        print_text("The host is idle, so the check runs. Now a made-up user starts a ROCm program.")
        fleet.simulate("--arrive")
        job = until("give way", lambda job: job.state == JOB_STATE_QUEUED and _is_busy(client))
        if job.state not in FINAL_STATES:
            host = client.host(SHARED_HOST)
            kept = words.counted(len(job.cases), "finished case")
            print_text(f"The check has given way, and keeps its {kept}. The host is")
            print_text(words.host_state(host.state, host.state_reason), indent=2)
            print_text(f"The user leaves. After {SETTLE} of quiet (by default 2m), the rest runs.")
        fleet.simulate("--leave")
    job = until("finish", lambda _: False)
    print_table(attempts.rows(job, verbose=False), ["attempt", "outcome", "time", ""], indent=2)
    print_failures([job])
    print_line(f"Job {job.id} on {job.host}: ", words.standing(job), f", {words.activity(job)}")
    return job


def _is_busy(client: "Client") -> bool:
    return client.host(SHARED_HOST).state == HOST_STATE_BUSY
