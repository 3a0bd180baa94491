"""A real agent and a real collector, each interrupted while a job is running."""

import os
import signal

import pytest

from apufleet.v1 import job_pb2
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_PASS
from apufleet_agent.health import state
from apufleet_agent.simulation import SimulatedHost
from tests.support.light_runtime import LightPython
from tests.support.processes import is_running, stat
from tests.support.waiting import wait_for

COMPLETED, LOST = job_pb2.ATTEMPT_OUTCOME_COMPLETED, job_pb2.ATTEMPT_OUTCOME_LOST
CASES = ["matmul/fp32/8", "matmul/fp32/16", "matmul/fp32/32"]


class Midway:
    """A job that has finished its first case, and waits at a gate in its second."""

    def __init__(self, fleet, tmp_path):
        self.host = SimulatedHost(tmp_path / "root")
        fault = "before('mm', wait_for_gate, lambda a, *_: len(a) == 16)"
        self.python = LightPython(tmp_path / "stack", fault)
        self.collector = fleet.collector()
        self.agent = fleet.agent("a", self.collector, root=self.host.root, python=self.python)
        self.client = self.collector.client()
        params = {"sizes": "8,16,32", "dtypes": "fp32", "steps": "1"}
        (self.job,) = self.client.submit(["matmul"], hosts=["a"], params=params, now=True)
        self.worker = wait_for(self.python.reached, "the gate")

    def finish(self):
        self.python.open_gate()
        return self.client.wait(self.job, timeout=90)

    @property
    def spooled(self):
        return list((self.agent.state_dir / "spool").glob("*.jsonl"))


@pytest.fixture
def midway(fleet, tmp_path):
    midway = Midway(fleet, tmp_path)
    with midway.client:
        yield midway


def outcomes(job):
    return [attempt.outcome for attempt in job.attempts]


def test_progress_is_streamed_and_jobs_run_one_at_a_time(midway):
    client = midway.client
    (second,) = client.submit(["probe"], hosts=["a"], cases=["kernel"], now=True)
    wait_for(lambda: client.job(midway.job).progress.case_id == CASES[1], "progress")
    progress = client.job(midway.job).progress
    assert (progress.cases_done, progress.cases, progress.tally.passed) == (1, 3, 1)
    assert client.job(second).state == job_pb2.JOB_STATE_QUEUED
    assert midway.finish().verdict == client.wait(second, timeout=90).verdict == VERDICT_PASS
    wait_for(lambda: not midway.spooled, "an empty spool")


def test_a_worker_killed_from_outside_is_lost_and_the_job_resumes(midway):
    os.kill(midway.worker, signal.SIGKILL)
    job = midway.finish()
    assert (job.verdict, outcomes(job)) == (VERDICT_PASS, [LOST, COMPLETED])
    assert [(case.id, case.attempt) for case in job.cases] == list(
        zip(CASES, [1, 2, 2], strict=True)
    )


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_an_agent_restart_is_a_loss_and_keeps_the_finished_case(midway, how):
    assert midway.agent.stop(how) == (0 if how == signal.SIGTERM else -how)
    wait_for(lambda: not is_running(midway.worker), "the worker to die")
    midway.agent.start()
    job = midway.finish()
    assert (job.verdict, outcomes(job)) == (VERDICT_PASS, [LOST, COMPLETED])
    assert [case.attempt for case in job.cases] == [1, 2, 2]


def test_a_new_stack_starts_the_job_again(midway):
    midway.host.write("proc/sys/kernel/osrelease", "7.1.0")
    os.kill(midway.worker, signal.SIGKILL)
    job = midway.finish()
    assert [case.attempt for case in job.cases] == [2, 2, 2]
    assert [case.id for case in job.superseded_cases] == CASES[:1]
    runtimes = lambda: midway.client.host("a").runtimes  # noqa: E731
    wait_for(lambda: runtimes()[0].fingerprint.components["kernel"] == "7.1.0", "the new kernel")


def test_an_unclean_reboot_fails_the_running_case_and_is_not_retried(midway):
    # In a power cut, neither sees the other go.
    midway.agent.process.send_signal(signal.SIGSTOP)
    os.killpg(os.getpgid(midway.worker), signal.SIGKILL)
    midway.agent.kill()
    midway.host.reboot()
    midway.agent.start()
    job = midway.finish()
    assert (job.verdict, outcomes(job)) == (VERDICT_FAIL, [job_pb2.ATTEMPT_OUTCOME_CRASHED])
    assert job.reason.startswith(f"{CASES[1]}: the host went down")
    assert [each.case_id for each in midway.client.quarantines()] == CASES[1:2]
    [check] = wait_for(lambda: state.load(midway.agent.state_dir).checks, "a verdict for health")
    assert check.failing == {CASES[1]}


def test_a_reboot_some_time_after_the_agent_was_killed_is_only_a_loss(midway):
    parent = int(stat(midway.worker)[1])
    midway.agent.kill()
    wait_for(lambda: not is_running(parent), "the worker to end")
    midway.host.reboot()
    midway.agent.start()
    assert outcomes(midway.finish()) == [LOST, COMPLETED]


def test_a_result_carries_the_kernel_events_of_its_run(midway):
    midway.host.log(3600, "[gfxhub] page fault (src_id:0 ring:24 vmid:8 pasid:1)")
    assert [event.kind for event in midway.finish().attempts[0].kernel_events] == ["page_fault"]


def test_a_result_waits_on_disk_for_the_collector(midway):
    midway.collector.kill()
    midway.python.open_gate()
    midway.agent.wait_for_log("completed after 3 cases")
    midway.agent.kill()
    assert len(midway.spooled) == 1
    midway.collector.start()
    midway.agent.start()
    job = midway.finish()
    assert (job.verdict, outcomes(job), len(job.cases)) == (VERDICT_PASS, [COMPLETED], 3)
    wait_for(lambda: not midway.spooled, "an empty spool")


def test_a_job_rides_out_a_collector_restart(midway):
    midway.collector.kill()
    midway.collector.start()
    midway.agent.wait_for_log(r"(?s)lost the collector.*connected to")
    assert is_running(midway.worker)
    assert outcomes(midway.finish()) == [COMPLETED]


def test_a_cancel_kills_the_worker_and_keeps_the_finished_case(midway):
    midway.client.cancel(midway.job)
    wait_for(lambda: midway.client.job(midway.job).cases, "the report")
    job = midway.client.job(midway.job)
    assert not is_running(midway.worker)
    assert (job.state, [case.id for case in job.cases]) == (job_pb2.JOB_STATE_CANCELLED, CASES[:1])
