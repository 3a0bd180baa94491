"""/metrics of a real agent, as Prometheus and its tools see it."""

import json
import os
import subprocess
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from apufleet import __version__
from apufleet_agent.simulation import GIB, SimulatedHost
from tests.support.programs import free_port, program
from tests.support.scrapes import Scrape
from tests.support.waiting import wait_for

GOLDEN = Path(__file__).with_name("golden_metrics.txt")


@pytest.fixture
def host(tmp_path):
    host = SimulatedHost(tmp_path / "root")
    host.gpu.set_load(busy=97, celsius=78, watts=118, megahertz=2850, npu_busy=5)
    host.gpu.set_memory(vram=GIB // 4, gtt=61 * GIB)
    host.set_available(58 * GIB, GPUReclaim=2 * GIB)
    host.add_process(100, "python", gtt=60 * GIB, kfd=True)
    host.add_process(200, b'odd "\\\xff\n', gtt=GIB, gfx=12.5)
    host.log(50, "ring gfx_0.0.0 timeout, signaled seq=1, emitted seq=3", "GPU reset begin!")
    return host


def test_the_golden_scrape(fleet, host):
    """UPDATE_GOLDEN=1 writes the file anew."""
    text = fleet.agent("a", None, root=host.root).metrics().replace(__version__, "VERSION")
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(text)
    assert text == GOLDEN.read_text()


def test_the_agents_own_metrics_outlive_a_restart_and_pass_promtool(fleet, host, light):
    collector = fleet.collector()
    agent = fleet.agent("a", collector, root=host.root, python=light)
    with collector.client() as client:
        client.wait(client.submit(["transfer"], all=True, cases=["create"], now=True))
    found = Scrape(agent.metrics())
    assert found.value("apufleet_collector_connected") == 1
    assert found.value("apufleet_attempts_total", outcome="completed") == 1
    checked = subprocess.run(
        [program("promtool"), "check", "metrics"], input=found.text, text=True, capture_output=True
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
    collector.kill()
    agent.kill()
    agent.start()
    again = Scrape(agent.metrics())
    assert again.value("apufleet_collector_connected") == 0
    assert again.value("apufleet_check_verdict", check="transfer", verdict="pass") == 1
    name = "apufleet_check_last_run_timestamp_seconds"
    # The collector's record, with its own time, may or may not have come before the kill.
    assert abs(again.value(name) - found.value(name)) < 1 < found.value(name)


def test_a_gpu_that_blocks_from_the_start_takes_neither_scrapes_nor_jobs_nor_exit(
    fleet, host, light
):
    for name in ("gpu_metrics", "power_dpm_force_performance_level"):
        (host.gpu.directory / name).unlink()
        os.mkfifo(host.gpu.directory / name)
    collector = fleet.collector()
    agent = fleet.agent("a", collector, root=host.root, python=light)
    threads = Path(f"/proc/{agent.process.pid}/task")
    before = len(os.listdir(threads))
    with ThreadPoolExecutor(8) as pool:
        for text in pool.map(lambda _: agent.metrics(), range(100)):
            assert Scrape(text).down == {"gpu_metrics", "hwmon"}
    wait_for(lambda: len(os.listdir(threads)) <= before + 2, "threads to end")
    with collector.client() as client:
        (job,) = client.wait(client.submit(["transfer"], all=True, cases=["create"], now=True))
    assert job.tally.passed == 1
    assert agent.stop() == 0


def test_a_real_prometheus_scrapes_it(fleet, host, tmp_path):
    agent = fleet.agent("a", None, root=host.root)
    job = {"job_name": "a", "scrape_interval": "1s", "static_configs": [{"targets": [agent.http]}]}
    (config := tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), f"--config.file={config}", f"--web.listen-address={address}"]

    def query(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        try:
            with urllib.request.urlopen(url, timeout=10) as response:
                return json.load(response)["data"]["result"]
        except OSError:
            return []

    with subprocess.Popen([*command, f"--storage.tsdb.path={tmp_path / 'tsdb'}"]) as prometheus:
        try:
            (power,) = wait_for(lambda: query("apu_socket_power_watts"), "a first scrape")
            names = {found["metric"]["process"] for found in query("apu_client_memory_bytes")}
            (count,) = query('count({__name__=~"apu_.*"})')
        finally:
            prometheus.kill()
    assert (power["metric"]["pci"], power["value"][1]) == (host.gpu.pci, "118")
    assert names == {"python", 'odd "\\\\xff\n'}
    assert int(count["value"][1]) >= 100
