"""A real agent with a worker that will not die, with SIGTERM, and with a wrong clock."""

import contextlib
import ctypes
import glob
import os
import signal
import time

import pytest

from apufleet.v1 import job_pb2
from apufleet.v1.result_pb2 import VERDICT_PASS
from tests.support.fleet import run
from tests.support.light_runtime import write_config
from tests.support.processes import is_running
from tests.support.programs import missing
from tests.support.waiting import wait_for

COMPLETED, LOST = job_pb2.ATTEMPT_OUTCOME_COMPLETED, job_pb2.ATTEMPT_OUTCOME_LOST
CHECK = """
import os, time
from apufleet_checks.cases import Case

def wait(trial):
    os.symlink(str(os.getpid()), f"{os.environ['HERE']}/reached-{os.getpid()}")
    while not os.path.exists(f"{os.environ['HERE']}/gate"):
        trial.beat()
        time.sleep(0.01)

def cases(plan):
    return [Case("first", lambda trial: None), Case("wait", wait)]
"""
_PTRACE_SEIZE, _PTRACE_DETACH, _PTRACE_O_TRACEEXIT = 0x4206, 17, 0x40


class Midway:
    """A job that waits at a gate in its second case."""

    def __init__(self, fleet, directory, env=None):
        self.directory = directory
        self.collector = fleet.collector(secure=True)
        config = write_config(directory, CHECK, HERE=directory)
        self.agent = fleet.agent("a", self.collector, "--config", config, python=None, env=env)
        self.client = self.collector.client()
        [self.job] = self.client.submit("site", hosts="a", timeout="10m")
        [reached] = wait_for(lambda: list(directory.glob("reached-*")), "the gate")
        self.worker = int(os.readlink(reached))

    def finish(self, job=None):
        (self.directory / "gate").touch()
        job = self.client.wait(job or self.job, timeout=90)
        assert job.verdict == VERDICT_PASS
        return [attempt.outcome for attempt in job.attempts]

    def local(self, *command):
        return run("apufleet-agent", *command, "--state-dir", self.agent.state_dir)


@contextlib.contextmanager
def unkillable(pid):
    """A tracer holds a process at the start of its exit, as a driver would, deaf to SIGKILL."""
    ptrace, word = ctypes.CDLL(None).ptrace, ctypes.c_ulong
    if ptrace(_PTRACE_SEIZE, pid, word(0), word(_PTRACE_O_TRACEEXIT)):
        pytest.skip("this machine does not allow ptrace")
    try:
        yield
    finally:
        ptrace(_PTRACE_DETACH, pid, word(0), word(0))


def test_a_stuck_worker_marks_the_host_until_it_is_gone(fleet, tmp_path):
    impatient = "from apufleet_agent.runtimes import pid_files\npid_files.KILL_SECONDS = 1\n"
    (tmp_path / "sitecustomize.py").write_text(impatient)
    midway = Midway(fleet, tmp_path, {"PYTHONPATH": str(tmp_path)})
    client, agent = midway.client, midway.agent
    [waiting] = client.submit("site", hosts="a", now=True)

    def is_marked():
        wait_for(lambda: f"pid {midway.worker}" in client.host("a").attention, "the mark")
        wait_for(lambda: "stuck in the kernel" in client.job(waiting).reason, "the reason")
        return "apufleet_needs_attention 1" in agent.metrics() and not client.job(waiting).attempts

    with unkillable(midway.worker):
        client.cancel(midway.job)
        assert is_marked()
        assert agent.stop() == 0
        agent.start()
        agent.wait_for_log("connected to")
        assert is_marked()
        listed = midway.collector.cli("hosts").stdout
        assert "needs attention" in listed
        assert "a killed worker" in listed
        assert "needs attention" in midway.local("status").stdout
    assert midway.finish(waiting) == [COMPLETED]
    assert not client.host("a").attention
    assert "apufleet_needs_attention 0" in agent.metrics()


def test_sigterm_ends_collector_and_agent_cleanly_during_a_job(fleet, tmp_path):
    midway = Midway(fleet, tmp_path)
    assert midway.collector.stop(signal.SIGTERM) == 0
    assert is_running(midway.worker)
    assert midway.agent.stop(signal.SIGTERM) == 0
    assert not is_running(midway.worker)
    assert not list((midway.agent.state_dir / "workers").iterdir())
    for daemon in (midway.collector, midway.agent):
        assert daemon.log.endswith("stopped\n")
        assert "Traceback" not in daemon.log
        daemon.start()
    assert midway.finish() == [LOST, COMPLETED]
    assert [case.attempt for case in midway.client.job(midway.job).cases] == [1, 2]


def test_a_clock_that_is_hours_wrong_and_jumps_changes_nothing(fleet, tmp_path):
    libraries = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1") or missing("no libfaketime")
    (offset := tmp_path / "offset").write_text("-9h")
    env = {
        "LD_PRELOAD": libraries[0],
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
    midway = Midway(fleet, tmp_path, env)

    def jump(hours):
        (fresh := tmp_path / "offset.new").write_text(f"{hours:+}h")
        fresh.replace(offset)

    for hours in (30, -30, 9):
        jump(hours)
        assert "apufleet_job_running 1" in midway.agent.metrics()
    assert midway.finish() == [COMPLETED]
    job = midway.client.job(midway.job)
    assert 0 < job.attempts[0].seconds < 180
    assert abs(job.ended_at.ToSeconds() - time.time()) < 180
    last_run = "apufleet_check_last_run_timestamp_seconds{"
    [line] = [line for line in midway.agent.metrics().splitlines() if line.startswith(last_run)]
    assert round((float(line.split()[-1]) - time.time()) / 3600) == 9

    # By the agent's wall clock, this hold ran out eight hours ago.
    assert midway.local("hold", "test", "--for", "1h").returncode == 0
    wait_for(lambda: "holds it" in midway.client.host("a").state_reason, "the hold")
    assert "lost the collector" not in midway.agent.log
