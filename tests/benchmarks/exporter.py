"""The cost of a scrape beside node_exporter's, and of an agent at rest on a crowded host.

Both exporters read one built sysfs tree and this machine's real /proc, over a kept-alive
connection. The firmware's table changes before every scrape, as a real one does.
"""

import contextlib
import http.client
import os
import random
import shutil
import socket
import statistics
import struct
import subprocess
import time

from apufleet_agent.simulation import SimulatedHost
from tests.benchmarks.figures import cpu_seconds, peak_mebibytes
from tests.support.programs import free_port, program
from tests.support.waiting import wait_for

ROUNDS, SCRAPES = 7, 100
INTERVAL, INTERVALS = 15, 5
# Undoes the short settling time of the tests' agents, which makes them look twenty times as often.
AS_SHIPPED = {"APUFLEET_SETTLE": ""}


class Target:
    def __init__(self, pid, address):
        self.pid = pid
        self.connection = http.client.HTTPConnection(address, timeout=10)
        self.costs = []

    def scrape(self):
        self.connection.request("GET", "/metrics")
        return self.connection.getresponse().read().decode()

    def series(self, *marks):
        lines = (line for line in self.scrape().splitlines() if not line.startswith("#"))
        return sum(any(mark in line for mark in marks) for line in lines)

    @property
    def milliseconds(self):
        return statistics.median(self.costs) * 1000


def stir(host):
    busy = random.randrange(100)
    more = {"npu_busy": busy, "thermal_ticks": random.randrange(10**6)}
    host.gpu.set_load(busy, 40 + busy // 2, 10 + busy, 600 + random.randrange(2300), **more)
    table = bytearray((host.gpu.directory / "gpu_metrics").read_bytes())
    for offset, low, high in ((62, 0, 100), (136, 10, 5000), (190, 600, 5100)):
        struct.pack_into("<16H", table, offset, *(random.randint(low, high) for _ in range(16)))
    host.gpu.write("gpu_metrics", bytes(table))
    host.gpu.set_memory(random.randrange(1 << 28), random.randrange(1 << 36))


@contextlib.contextmanager
def node_exporter(root, *flags):
    port = free_port()
    command = [
        program("prometheus-node-exporter"),
        f"--web.listen-address=127.0.0.1:{port}",
        f"--path.sysfs={root}/sys",
        # Debian turns this on, and it would ask the system bus.
        "--no-collector.systemd",
        *flags,
    ]

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(listening, "node_exporter")
            yield Target(process.pid, f"127.0.0.1:{port}")
        finally:
            process.kill()


@contextlib.contextmanager
def crowd(count):
    """Real processes with twenty descriptors each, which end when their stdin closes."""
    stdin, hold = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, stdin, descriptor) for descriptor in (0, *range(100, 117))]
    cat, pids = shutil.which("cat"), []
    try:
        pids.extend(os.posix_spawn(cat, ["cat"], {}, file_actions=actions) for _ in range(count))
        yield
    finally:
        os.close(hold)
        os.close(stdin)
        for pid in pids:
            os.waitpid(pid, 0)


def compare(fleet, report, host, collector):
    agent = fleet.agent("scraped", collector, root=host.root, env=AS_SHIPPED)
    ours = Target(agent.process.pid, agent.http)
    only_gpu = ("--collector.disable-defaults", "--collector.drm", "--collector.hwmon")
    with node_exporter(host.root, *only_gpu) as narrow, node_exporter(host.root) as default:
        our_series = ours.series(f'pci="{host.gpu.pci}"')
        their_series = narrow.series("node_drm_", "node_hwmon_")
        for _ in range(ROUNDS):
            for target in (ours, narrow, default):
                before = cpu_seconds(target.pid)
                for _ in range(SCRAPES):
                    stir(host)
                    target.scrape()
                target.costs.append((cpu_seconds(target.pid) - before) / SCRAPES)
    agent.stop()
    report.add("GPU series", our_series, at_least=100)
    report.add("  node_exporter's drm and hwmon series", their_series)
    report.add("CPU a scrape", ours.milliseconds, "ms")
    report.add("  node_exporter, drm and hwmon only", narrow.milliseconds, "ms")
    report.add("  node_exporter, defaults", default.milliseconds, "ms")
    each = (ours.milliseconds / our_series) / (narrow.milliseconds / their_series)
    report.add("CPU a GPU series, to drm and hwmon's", each, at_most=0.5)
    report.add(
        "CPU a scrape, to the default's", ours.milliseconds / default.milliseconds, at_most=0.5
    )


def at_rest(fleet, report, host, collector, processes, **targets):
    with crowd(processes):
        agent = fleet.agent(f"among-{processes}", collector, root=host.root, env=AS_SHIPPED)
        target = Target(agent.process.pid, agent.http)
        # The first walk of every process's descriptors is spread over several scrapes.
        for _ in range(processes // 300):
            target.scrape()
        started, before, slowest = time.monotonic(), cpu_seconds(target.pid), 0
        for _ in range(INTERVALS):
            time.sleep(INTERVAL)
            stir(host)
            asked = time.monotonic()
            target.scrape()
            slowest = max(slowest, time.monotonic() - asked)
        share = (cpu_seconds(target.pid) - before) / (time.monotonic() - started) * 100
        memory = peak_mebibytes(target.pid)
        agent.stop()
    place = f"{processes:,} processes, scraped every {INTERVAL} s"
    report.add(f"{place}: share of a core", share, "%", at_most=targets.get("share"))
    report.add(f"{place}: peak memory", memory, "MiB", at_most=targets.get("memory"))
    report.add(f"{place}: slowest scrape", slowest * 1000, "ms")


def run(fleet, report):
    random.seed(0)
    host = SimulatedHost(fleet.directory / "root")
    shutil.rmtree(host.root / "proc")
    (host.root / "proc").symlink_to("/proc")
    collector = fleet.collector(secure=True)
    compare(fleet, report, host, collector)
    at_rest(fleet, report, host, collector, 1000, share=0.5, memory=60)
    at_rest(fleet, report, host, collector, 10_000)
