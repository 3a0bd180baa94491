"""Which jobs get a low CPU weight, and what becomes of one that it starves."""

import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from apufleet.v1.job_pb2 import ATTEMPT_OUTCOME_YIELDED
from apufleet_agent.runtimes import cpu_slice, cpu_waits
from tests.support.waiting import wait_for


@pytest.mark.parametrize("priority", ["low", "usual"])
def test_only_an_unattended_job_at_low_priority_does(fleet, light, tmp_path, priority):
    path = str(tmp_path / "s")
    with socket.create_server(path, family=socket.AF_UNIX) as unit:
        collector = fleet.collector()
        env = {cpu_slice.SOCKET_VARIABLE: path}
        fleet.agent("a", collector, "--worker-priority", priority, python=light, env=env)
        with collector.client() as client:
            client.wait(client.submit(["transfer"], hosts=["a"], now=priority == "low")[0])
            assert not select.select([unit], [], [], 0)[0]
            if priority == "low":
                # Not waited for, since it is slow on a machine full of tests.
                client.submit(["transfer"], hosts=["a"])
                assert select.select([unit], [], [], 60)[0]


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel counts no waits")
def test_a_worker_that_gets_no_cpu_time_yields_and_is_not_called_hung(fleet, tmp_path):
    (config := tmp_path / "agent.toml").write_text('[idle]\naftermath = "0"\n')
    collector = fleet.collector()
    options = ["--config", config, "--worker-priority", "low"]
    agent = fleet.agent("a", collector, *options)
    core = max(os.sched_getaffinity(0))
    # The simulated host's /proc does not show the rival, so the agent sees no load to yield to.
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
    try:
        for thread in [rival.pid, *os.listdir(f"/proc/{agent.process.pid}/task")]:
            os.sched_setaffinity(int(thread), {core})
        with collector.client() as client:
            (job,) = client.submit(["transfer"], hosts=["a"], timeout=30)

            def ended():
                return [each for each in client.job(job.id).attempts if each.outcome]

            first = wait_for(ended, "an attempt to end", 90)[0]
    finally:
        rival.kill()
        rival.wait()
    assert first.outcome == ATTEMPT_OUTCOME_YIELDED
    assert "no CPU time" in first.reason


@pytest.mark.parametrize(
    ("after", "starved"),
    [
        pytest.param({1: (5.2, 14.8)}, True, id="kept waiting"),
        pytest.param({1: (5, 5), 2: (0.1, 9)}, True, id="a new compiler is kept waiting"),
        pytest.param({1: (5, 5)}, False, id="hung asleep"),
        pytest.param({1: (15, 5)}, False, id="hung spinning"),
        pytest.param({1: (8, 12), 2: (3, 7), 3: (4, 6)}, False, id="spinning on too few cores"),
        pytest.param({}, False, id="no counts"),
    ],
)
def test_starving_is_told_from_hanging(after, starved):
    times = {thread: cpu_waits.ThreadTimes(*each) for thread, each in after.items()}
    assert cpu_waits.starved({1: cpu_waits.ThreadTimes(5, 5)}, times, 10) == starved
