"""A fleet of one built host, on which a job can be held midway while someone else turns up."""

import contextlib
import http.server
import threading
import time

from apufleet.v1 import job_pb2
from apufleet_agent.simulation import GIB, SimulatedHost
from tests.support.fleet import run
from tests.support.light_runtime import LightPython
from tests.support.planted import PlantedPython
from tests.support.waiting import wait_for

# Beyond any real pid, so that none is taken for the agent's own.
SERVER, NEWCOMER, BROWSER = 9_000_001, 9_000_002, 9_000_003
PARAMS = {"sizes": "8,16,32", "dtypes": "fp32", "steps": "1"}
CASES = ["matmul/fp32/8", "matmul/fp32/16", "matmul/fp32/32"]


class Service(http.server.ThreadingHTTPServer):
    """Stands in for llama-server's /metrics."""

    requests = 0

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = f"busy {self.server.requests}\n".encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass


class Crowded(contextlib.ExitStack):
    def __init__(
        self,
        fleet,
        directory,
        resident=True,
        probe=True,
        idle="",
        real_torch=False,
        gate="wait_for_gate",
        env=None,
    ):
        super().__init__()
        self.host = SimulatedHost(directory / "root")
        self._ticks = 1000
        if resident:
            self.host.add_process(SERVER, "llama-server", gtt=20 * GIB, kfd=True)
            self.host.set_process_use(SERVER)
        config = f'[idle]\naftermath = "0"\nafterglow = "0.3s"\n{idle}\n'
        if probe:
            self.service = self.enter_context(Service(("127.0.0.1", 0), Service.Handler))
            threading.Thread(target=self.service.serve_forever, daemon=True).start()
            self.callback(self.service.shutdown)
            url = f"http://127.0.0.1:{self.service.server_port}/metrics"
            config += f'[probes.chat]\nurl = "{url}"\ngauges = ["busy"]\nprocess = "llama-server"'
        (path := directory / "agent.toml").write_text(config)
        fault = f"before('mm', {gate}, lambda a, *_: len(a) == 16)"
        self.python = (PlantedPython if real_torch else LightPython)(directory / "stack", fault)
        self.collector = fleet.collector()
        arguments = ("--config", path, "--settle", "0.5s")
        self.agent = fleet.agent(
            "a", self.collector, *arguments, root=self.host.root, python=self.python, env=env
        )
        self.client = self.enter_context(self.collector.client())

    def submit(self, **options):
        (job,) = self.client.submit(["matmul"], hosts=["a"], params=PARAMS, **options)
        return job

    def at_gate(self):
        """The pid of a worker that has newly finished the first case."""
        worker = wait_for(self.python.reached, "the gate")
        (self.python.directory / "reached").unlink()
        return worker

    def yields(self, job):
        attempts = self.client.job(job).attempts
        return [each.reason for each in attempts if each.outcome == job_pb2.ATTEMPT_OUTCOME_YIELDED]

    def finish(self, job):
        self.python.open_gate()
        return self.client.wait(job, timeout=90)

    def hold(self, *arguments):
        done = run("apufleet-agent", "hold", "--state-dir", self.agent.state_dir, *arguments)
        assert done.returncode == 0, done.stderr

    @contextlib.contextmanager
    def meanwhile(self, change):
        """Call `change(seconds so far)` every 10 ms."""
        done, started = threading.Event(), time.monotonic()

        def keep_on():
            while not done.wait(0.01):
                change(time.monotonic() - started)

        (thread := threading.Thread(target=keep_on)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    @contextlib.contextmanager
    def _between(self, begin, end):
        begin()
        yield
        end()

    def signals(self):
        """By name: a context during which that signal alone shows, and what the yield will say."""
        host, gpu, between, meanwhile = self.host, self.host.gpu, self._between, self.meanwhile

        def server(**more):
            return lambda: host.add_process(SERVER, "llama-server", kfd=True, **more)

        def load(**more):
            values = {"busy": 0, "celsius": 41, "watts": 9, "megahertz": 600} | more
            return lambda: gpu.set_load(**values)

        def cpu(_):
            self._ticks += 32
            host.set_cpu_ticks(busy=self._ticks, idle=1_000_000)

        def requests(count):
            return lambda: setattr(self.service, "requests", count)

        def browse(seconds):
            host.add_process(BROWSER, "firefox", gfx=1 + seconds)

        def newcomer(pid, **more):
            return between(
                lambda: host.add_process(pid, "python", **more),
                lambda: host.remove_process(pid),
            )

        return {
            "a new ROCm client": (newcomer(NEWCOMER, kfd=True), "python has opened the GPU"),
            # With the same pid, the agent could read its name before it is there.
            "a new Vulkan client": (
                newcomer(NEWCOMER + 1, compute=0.001),
                "python has opened the GPU",
            ),
            "engine time": (meanwhile(browse), "firefox is using the GPU"),
            "memory growth": (between(server(gtt=21 * GIB), server(gtt=20 * GIB)), "taking GPU"),
            "GPU load": (
                between(load(busy=95, watts=110), load()),
                "llama-server is using the GPU",
            ),
            "NPU load": (between(load(npu_busy=70), load()), "the NPU is in use"),
            "CPU load": (meanwhile(cpu), "the CPU is in use"),
            "a client's CPU time": (
                meanwhile(lambda seconds: host.set_process_use(SERVER, round(seconds * 100))),
                "going by its CPU time",
            ),
            "a client's I/O": (
                meanwhile(lambda seconds: host.set_process_use(SERVER, 0, round(seconds * 1e7))),
                "going by its I/O",
            ),
            "low memory": (
                between(lambda: host.set_available(GIB), lambda: host.set_available(100 * GIB)),
                "memory is low",
            ),
            "a probe": (between(requests(1), requests(0)), "chat has requests"),
            "heat": (between(load(celsius=104), load()), "too hot"),
            "a hold": (
                between(
                    lambda: self.hold("ci", "--for", "1h"), lambda: self.hold("--release", "ci")
                ),
                "holds it for ci",
            ),
        }
