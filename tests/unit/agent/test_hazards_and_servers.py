"""What the doctor knows to hang, and the servers that it offers probes for."""

import tomllib
from pathlib import Path

import pytest

from apufleet_agent.doctor.hazards import known_to_hang
from apufleet_agent.doctor.servers import advice
from apufleet_agent.service_probes.config import load_probes
from apufleet_agent.simulation import SimulatedHost
from apufleet_agent.telemetry.model_servers import find_servers
from apufleet_agent.telemetry.sampler import Sampler
from tests.support.fleet import run
from tests.unit.agent.test_doctor_rules import CWSR_OFF, DKMS, GFX1103, NO_CWSR, host_with

NEW = {"torch": "2.13.0+rocm7.2", "hip": "7.2.1"}
OLD = {"torch": "2.9.1+rocm7.1", "hip": "7.1.0"}


@pytest.mark.parametrize(
    ("host", "components", "evidence"),
    [
        ({}, NEW, ""),
        ({}, {}, ""),
        ({"limit": 8}, NEW, ""),
        ({"gpu": False}, OLD, ""),
        ({"mes": "0x00000083"}, NEW, "MES firmware 0x83"),
        ({"mes": "0x00000083", "node": GFX1103}, OLD, ""),
        ({"node": NO_CWSR, "kernel": "6.14.0"}, NEW, "wave save fix"),
        ({"node": NO_CWSR, "kernel": "6.14.0", "files": CWSR_OFF}, OLD, ""),
        ({"node": NO_CWSR, "kernel": "6.19.0"}, NEW, ""),
        ({"node": NO_CWSR, "kernel": "6.19.0", "files": DKMS}, NEW, "amdgpu-dkms"),
        ({"files": {"opt/rocm/.info/version": "7.1.1"}}, NEW, ""),
        ({}, OLD, "ROCm 7.1 predates"),
    ],
)
def test_known_to_hang(tmp_path, host, components, evidence):
    host_with(tmp_path, **host)
    found = known_to_hang(Sampler(tmp_path), components)
    assert evidence in found if evidence else found == ""


@pytest.fixture
def host(tmp_path):
    built = SimulatedHost(tmp_path / "root")
    for pid, name, line in [
        (10, "llama-server", "llama-server -m a.gguf --api-key hunter2"),
        (11, "vllm", "/v/bin/python /v/bin/vllm serve m --port=8001"),
        (12, "python3", "python3 /opt/ComfyUI/main.py"),
        (13, "python3", "python3 /opt/shop/main.py"),
        (14, "llama-server", "llama-server --port 40123"),
        (15, "ollama", "/usr/bin/ollama runner --port 40124"),
        (16, "ollama", "ollama run serve"),
        (17, "ollama", "/usr/bin/ollama serve"),
        (18, "llama-server", "llama-server --models-dir m --metrics --port 8082"),
    ]:
        built.write(f"proc/{pid}/comm", name)
        built.write(f"proc/{pid}/cmdline", line.replace(" ", "\0").encode() + b"\0")
    built.write("proc/14/status", "PPid:\t10")
    built.write("proc/17/environ", b"HOME=/\0OLLAMA_HOST=0.0.0.0:11500\0")
    built.open_file(10, 3, "socket:[777]")
    listener = "   0: 0100007F:2382 00000000:0000 0A 00000000:00000000 00:00000000 00000000  1000"
    built.write("proc/net/tcp", f"  sl  local_address\n{listener}        0 777 1 0 100")
    return built


def test_the_config_that_it_prints_loads_and_ends_the_advice(host):
    servers = find_servers(host.root)
    lines = list(advice(servers, []))
    config = tomllib.loads("\n".join(line for line in lines if line.startswith(" ")))
    probes = load_probes(Path("agent.toml"), config)
    assert [(probe.name, probe.url.port, probe.process) for probe in probes] == [
        ("llama-server", 9090, "llama-server"),
        ("vllm", 8001, "VLLM::EngineCor"),
        ("comfyui", 8188, "python3"),
        ("ollama", 11500, "ollama"),
        ("llama-server-8082", 8082, "llama-server"),
    ]
    text = "\n".join(lines)
    assert "needs --metrics, which its command line lacks" in text
    assert "can wake" in text
    assert "It is a router" in text
    assert "token_file" in text
    assert "hunter2" not in text
    assert not list(advice(servers, probes))


@pytest.mark.parametrize(
    ("options", "environment", "is_router"),
    [
        ("--metrics --spec-default", b"HOME=/\0LLAMA_ARG_MODELS_DIR=m\0", True),
        ("--metrics", b"HOME=/\0LLAMA_ARG_MODEL=a.gguf\0", False),
        ("--metrics", None, False),
        ("--models-dir m -m a.gguf", b"", False),
        ("--hf_repo a/b", b"", False),
        ("--gpt-oss-20b-default", b"", False),
    ],
)
def test_a_llama_server_with_no_model_is_a_router(host, options, environment, is_router):
    host.write("proc/10/cmdline", f"llama-server {options}".replace(" ", "\0").encode())
    if environment is not None:
        host.write("proc/10/environ", environment)
    assert ("It is a router" in "".join(advice(find_servers(host.root)[:1], []))) == is_router


def test_the_doctor_offers_only_what_is_not_configured(host, tmp_path):
    (config := tmp_path / "a.toml").write_text(
        '[probes.v]\nrecipe = "vllm"\nurl = "localhost:8001"'
    )
    arguments = ["--root", host.root, "--config", config, "--python", tmp_path / "absent"]
    printed = run("apufleet-agent", "doctor", *arguments).stdout
    assert "[probes.llama-server]" in printed
    assert printed.splitlines()[-1].startswith("ERROR: no problems")
    assert "[probes.vllm]" not in printed
