"""A real agent that tests a running server, on a built host that shows that server's work."""

import contextlib
import threading
import time

from apufleet.v1 import job_pb2
from apufleet_agent.simulation import GIB, SimulatedHost
from apufleet_agent.telemetry.files import read_text
from apufleet_agent.telemetry.processes import read_process_stat
from apufleet_checks import marked
from tests.support.waiting import wait_for

# The built host's figures for a tick of a real process. So much would make any host busy.
_ENGINE_SECONDS, _MEMORY = 0.02, GIB // 64


class Visited(contextlib.ExitStack):
    def __init__(self, fleet, directory, config, pid=None):
        """The server `pid` and its children become GPU clients, which work whenever they do."""
        super().__init__()
        self.host = SimulatedHost(directory / "root")
        if pid:
            self._done, self._ticks = threading.Event(), {}
            self._mirror(pid)
            (thread := threading.Thread(target=self._keep_mirroring, args=(pid,))).start()
            self.callback(thread.join)
            self.callback(self._done.set)
        # Idle polls cost a real server a tick now and then.
        idle = 'aftermath = "0"\nafterglow = "0.3s"\ncompute_engine = "30%"\nmemory_growth = "1GiB"'
        (path := directory / "agent.toml").write_text(f'device = "cpu"\n[idle]\n{idle}\n{config}')
        self.collector = fleet.collector()
        arguments = ("--config", path, "--settle", "0.5s")
        self.agent = fleet.agent("a", self.collector, *arguments, root=self.host.root, python=None)
        self.client = self.enter_context(self.collector.client())

    def _keep_mirroring(self, server):
        while not self._done.wait(0.05):
            self._mirror(server)

    def _mirror(self, server):
        stats = {pid: read_process_stat(pid) for pid in marked.with_descendants([server])}
        ticks = {pid: stat.ticks for pid, stat in stats.items() if stat}
        for pid in self._ticks.keys() - ticks.keys():
            self.host.remove_process(pid)
        for pid, used in ticks.items() - self._ticks.items():
            name = read_text(f"/proc/{pid}/comm")
            memory, seconds = used * _MEMORY, used * _ENGINE_SECONDS
            self.host.add_process(pid, name, gtt=memory, kfd=True, compute=seconds)
        self._ticks = ticks

    def submit(self, *checks, **params):
        (job,) = self.client.submit(list(checks), hosts=["a"], params=params)
        return job

    def reaches(self, job, case):
        wait_for(lambda: case in self.client.job(job).progress.case_id, case)

    def seconds_to_yield(self, job):
        started = time.monotonic()
        wait_for(lambda: self.client.job(job).attempts[-1].outcome, "a yield", timeout=20)
        attempt = self.client.job(job).attempts[-1]
        assert attempt.outcome == job_pb2.ATTEMPT_OUTCOME_YIELDED, attempt
        return time.monotonic() - started, attempt.reason

    def stays_free(self, seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            assert "at rest" in (reason := self.client.host("a").state_reason), reason
            time.sleep(0.05)
