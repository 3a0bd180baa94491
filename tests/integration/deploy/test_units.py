"""The units as systemd reads them, and the example configs as the programs do."""

import re
import shutil
import socket
import subprocess
import tomllib

import pytest

from apufleet_agent.runtimes import cpu_slice
from tests.support import private_ca
from tests.support.fleet import Agent, Collector
from tests.support.programs import BIN, ROOT, program

UNITS = ROOT / "deploy/systemd"


def analyze(*arguments):
    command = [program("systemd-analyze"), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(("role", "most"), [("agent", 31), ("collector", 14)])
def test_systemd_accepts_the_unit_and_finds_it_confined(tmp_path, role, most):
    unit = tmp_path / f"apufleet-{role}.service"
    text = (UNITS / unit.name).read_text().replace("/opt/apufleet/bin", str(BIN))
    unit.write_text(text)
    assert analyze("security", "--offline=true", f"--threshold={most}", unit).returncode == 0
    if role == "agent":
        (drop_ins := tmp_path / f"{unit.name}.d").mkdir()
        shutil.copy(UNITS / "containers.conf", drop_ins)
        shutil.copy(UNITS / "podman/podman.conf", drop_ins)
    verified = analyze("verify", "--recursive-errors=no", unit)
    assert (verified.returncode, verified.stderr) == (0, "")
    unit.write_text(text.replace("ProtectSystem", "ProtectSistem"))
    assert analyze("verify", "--recursive-errors=no", unit).returncode


def test_the_agents_unit_has_nothing_that_would_blind_it():
    keys = set(re.findall(r"(?m)^(\w+)=", (UNITS / "apufleet-agent.service").read_text()))
    blinding = {"PrivateDevices", "ProtectKernelLogs", "ProtectProc", "ProcSubset", "PrivateUsers"}
    assert "DeviceAllow" in keys
    assert not keys & {*blinding, "MemoryDenyWriteExecute"}


def test_the_agent_and_the_units_agree_on_the_slice_and_its_socket():
    agent = (UNITS / "apufleet-agent.service").read_text()
    listener, helper = UNITS / "apufleet-background.socket", UNITS / "apufleet-background@.service"
    path = re.search("ListenStream=(.*)", listener.read_text())[1]
    assert f"Slice={cpu_slice.NAME}\nEnvironment={cpu_slice.SOCKET_VARIABLE}={path}\n" in agent
    assert f" {cpu_slice.NAME} CPUWeight=" in helper.read_text()
    verified = analyze("verify", "--recursive-errors=no", listener, helper)
    assert (verified.returncode, verified.stderr) == (0, "")


def test_slurms_settings_name_the_hooks_and_are_in_the_guide():
    lines = re.findall(r"(?m)^\w.*", (ROOT / "deploy/slurm/slurm.conf").read_text())
    prolog, epilog, *settings = lines
    assert (prolog, epilog) == tuple(
        f"{hook}=/etc/slurm/apufleet/{hook.lower()}.sh" for hook in ("Prolog", "Epilog")
    )
    assert settings == ["PrologFlags=Alloc", "SchedulerParameters=nohold_on_prolog_fail"]
    assert all(line in (ROOT / "docs/guides/draining.md").read_text() for line in settings)


def test_the_shell_scripts_pass_shellcheck():
    patterns = ("install.sh", "slurm/*.sh", "ci/*.sh", "nhc/*.nhc")
    scripts = [path for pattern in patterns for path in (ROOT / "deploy").glob(pattern)]
    assert len(scripts) == 6
    subprocess.run([program("shellcheck"), *scripts], check=True)


def turned_on(role, directory):
    text = re.sub(r"(?m)^#(?=\S)", "", (UNITS / f"{role}.toml").read_text())
    assert len(tomllib.loads(text)) > 8
    (path := directory / f"{role}.toml").write_text(text.replace("/etc/apufleet", str(directory)))
    return path


def test_each_daemon_starts_with_every_example_key_on_and_says_when_it_is_ready(fleet, tmp_path):
    files = private_ca.write(tmp_path, "localhost")
    for option, name in {"cert": "collector.crt", "key": "collector.key", "ca": "ca.crt"}.items():
        files[option].rename(tmp_path / name)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{tmp_path}")
        manager.settimeout(60)
        env = {"NOTIFY_SOCKET": f"@{tmp_path}"}
        # Flags replace the example's addresses, which are still parsed.
        options = ["--config", turned_on("collector", tmp_path), "--db", f"sqlite:///{tmp_path}/db"]
        collector = Collector(tmp_path / "collector", options, env)
        collector.secure = True
        fleet.daemons.append(collector)
        collector.launch()
        assert manager.recv(100) == b"READY=1"
        assert "serving metrics" in collector.log
        collector.wait_until_serving()

        (tmp_path / "join.token").write_text(collector.token())
        config = turned_on("agent", tmp_path)
        # No real engine or model server is asked anything.
        config.write_text(config.read_text().replace('image = "', 'engine = "false"\nimage = "'))
        config.write_text(config.read_text().replace(":8080", f":{collector.http.split(':')[1]}"))
        address = collector.address.replace("127.0.0.1", "localhost")
        agent = Agent(tmp_path / "agent", ["--config", config, "--collector", address], env)
        fleet.daemons.append(agent)
        agent.launch()
        assert manager.recv(100) == b"READY=1"
        agent.wait_for_log("connected to the collector at .* as halo-1")
    with collector.client() as client:
        assert dict(client.host("halo-1").labels) == {"rack": "r1"}
