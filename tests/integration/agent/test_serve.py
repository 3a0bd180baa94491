import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from apufleet.v1.result_pb2 import VERDICT_ERROR
from apufleet_agent.simulation import GIB, SimulatedHost
from tests.support.fleet import run


def series(agent):
    return {
        (
            sample.name,
            *(value for key, value in sample.labels.items() if key != "pci"),
        ): sample.value
        for family in text_string_to_metric_families(agent.metrics())
        for sample in family.samples
    }


def test_metrics_follow_the_host(fleet, tmp_path):
    host = SimulatedHost(tmp_path / "root")
    agent = fleet.agent("a", None, root=host.root)
    host.gpu.set_load(busy=97, celsius=78, watts=118, megahertz=2850)
    host.gpu.set_memory(vram=GIB // 4, gtt=60 * GIB)
    host.set_available(host.ram - 64 * GIB)
    found = series(agent)
    assert found["apu_gpu_busy_ratio",] == 0.97
    assert found["apu_temperature_celsius", "gfx"] == 78
    assert found["apu_socket_power_watts",] == 118
    assert found["apu_clock_hertz", "gfx"] == 2.85e9
    assert found["apu_gpu_memory_used_bytes", "gtt"] == 60 * GIB
    assert found["apu_memory_pool_used_bytes",] == 64.25 * GIB
    assert agent.stop() == 0


def test_a_host_without_amdgpu_starts_and_says_so(fleet):
    agent = fleet.agent("a", None)
    assert "no amdgpu device" in agent.log
    found = series(agent)
    assert found["apufleet_source_up", "amdgpu"] == 0
    assert not [name for name, *_ in found if name.startswith("apu_")]


def test_the_collector_learns_labels_runtimes_and_fingerprint(fleet, tmp_path):
    (config := tmp_path / "agent.toml").write_text(
        '[labels]\nrack = "r1"\n[runtimes.gone]\npython = "/no/such/python"'
    )
    collector = fleet.collector()
    fleet.agent("a", collector, "--config", config, root=SimulatedHost(tmp_path / "root").root)
    with collector.client() as client:
        host = client.host("a")
        (job,) = client.wait(client.submit(["probe"], all=True, runtime="gone", now=True))
    assert (dict(host.labels), host.simulated) == ({"rack": "r1"}, True)
    assert [gpu.gfx_target for gpu in host.gpus] == ["gfx1151"]
    default, gone = host.runtimes
    assert {"torch", "kernel", "firmware.mes"} <= set(default.fingerprint.components)
    assert gone.problem == "cannot run /no/such/python: No such file or directory"
    assert job.verdict == VERDICT_ERROR
    assert gone.problem in job.reason


def test_a_second_agent_cannot_share_a_state_directory(fleet):
    collector = fleet.collector()
    agent = fleet.agent("a", collector)
    done = run("apufleet-agent", "serve", *agent.arguments, "--listen", "127.0.0.1:0")
    assert done.returncode == 3
    assert "another agent is using" in done.stderr


def test_a_port_in_use_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run("apufleet-agent", "serve", "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    assert done.returncode == 3
    assert "Address already in use; choose another with --listen" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--collector", "127.0.0.1:1"], "needs --insecure"),
        (["--name", "my host"], "host name 'my host'"),
        (["--label", "rack"], "KEY=VALUE"),
        (["--device", "gpu,cpu"], "several devices"),
    ],
)
def test_a_mistake_is_refused(arguments, message):
    done = run("apufleet-agent", "serve", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
