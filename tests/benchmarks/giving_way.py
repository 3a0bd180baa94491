"""How soon the worker is gone after each signal, and how soon a waiting job starts."""

import statistics
import time

from apufleet.v1 import host_pb2
from tests.support.crowding import Crowded
from tests.support.processes import is_running
from tests.support.waiting import wait_for

STARTS = 5
# As Crowded gives it to the agent.
SETTLE = 0.5


def seconds_until(condition):
    started = time.monotonic()
    while not condition():
        assert time.monotonic() < started + 30
        time.sleep(0.002)
    return time.monotonic() - started


def run(fleet, report):
    with Crowded(fleet, fleet.directory, real_torch=True) as it:
        job = it.submit()
        for name, (showing, _) in it.signals().items():
            worker, started = it.at_gate(), time.monotonic()
            with showing:
                seconds_until(lambda: not is_running(worker))  # noqa: B023
                seconds = time.monotonic() - started
            report.add(f"worker gone after {name}", seconds * 1000, "ms", at_most=1000)
        it.finish(job)

        spool, delays = it.agent.state_dir / "spool", []
        for _ in range(STARTS):
            wait_for(lambda: not any(spool.iterdir()), "an empty spool")
            it.host.gpu.set_load(busy=97, celsius=78, watts=118, megahertz=2850)
            wait_for(lambda: it.client.host("a").state == host_pb2.HOST_STATE_BUSY, "busy")
            job = it.submit()
            it.host.gpu.set_load(busy=0, celsius=50, watts=9, megahertz=600)
            # The agent writes the start to its spool as it accepts.
            delays.append(seconds_until(lambda: any(spool.iterdir())) - SETTLE)
            it.client.wait(job)
        name = "job started after the settling time"
        report.add(f"{name}, median of {STARTS}", statistics.median(delays) * 1000, "ms")
        report.add(f"{name}, at worst", max(delays) * 1000, "ms", at_most=1000)
