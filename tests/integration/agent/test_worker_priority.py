"""Which jobs make the agent ask for a low CPU weight."""

import select
import socket

import pytest

from apufleet_agent.runtimes import cpu_slice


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
