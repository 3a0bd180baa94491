"""What the agent asks of a container engine, and what it makes of a failure to start."""

import asyncio
import sys
from pathlib import Path

import pytest

from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.runtimes import cpu_slice, privileges
from apufleet_agent.runtimes.launchers import CannotStart, Container, Interpreter
from apufleet_agent.runtimes.pid_files import PidFiles
from apufleet_agent.runtimes.worker import Worker
from apufleet_agent.runtimes.worker_output import cause_in


@pytest.mark.parametrize(
    ("stderr", "cause"),
    [
        ("docker: no kfd\n\nRun 'docker run --help' for more information\n", "docker: no kfd"),
        ("docker: no daemon.\nSee 'docker run --help'.", "docker: no daemon."),
        ("unknown flag: --x\n\nUsage:  docker run [OPTIONS] IMAGE\n", "unknown flag: --x"),
        ("Error: 1 error:\n * no such host", "Error: 1 error:; * no such host"),
        ("pyenv: no python3\n\nNote: see the manual", "pyenv: no python3; Note: see the manual"),
        ('Traceback (most recent call last):\n  File "a", line 1\n    b()\nE: c', "E: c"),
        ("Usage: nothing else", "Usage: nothing else"),
        ("", ""),
    ],
)
def test_the_cause_is_kept_wherever_it_stands(stderr, cause):
    assert cause_in(stderr) == cause


def test_a_long_cause_keeps_both_ends():
    cause = cause_in("first\n" + "noise\n" * 500 + "last")
    assert (cause[:5], cause[-4:], len(cause) < 700) == ("first", "last", True)


@pytest.mark.parametrize(
    ("engine", "said", "confined", "socket", "advised"),
    [
        ("/usr/bin/podman", "", True, "", True),
        ("docker", "Emulate Docker CLI using podman.", True, "", True),
        ("podman", "", True, "unix:///run/podman.sock", False),
        ("podman", "", False, "", False),
        ("docker", "", True, "", False),
    ],
)
def test_only_a_confined_local_podman_is_pointed_to_a_socket(
    monkeypatch, engine, said, confined, socket, advised
):
    monkeypatch.setattr(privileges, "children_are_confined", lambda: confined)
    monkeypatch.setenv("CONTAINER_HOST", socket)
    monkeypatch.delenv("CONTAINER_CONNECTION", raising=False)
    container = Container(RuntimeConfig(image="rocm", engine=engine), "me")
    assert ("CONTAINER_HOST" in container.likely_cause(CannotStart(said))) == advised


@pytest.mark.parametrize(("socket", "ours"), [("/run/a.sock", ["apufleet.slice"]), ("", [])])
def test_the_services_containers_join_its_slice_unless_told_otherwise(monkeypatch, socket, ours):
    monkeypatch.setenv(cpu_slice.SOCKET_VARIABLE, socket)
    config = RuntimeConfig(image="rocm", engine="docker", arguments=("--cgroup-parent=mine",))
    command = Container(config, "me").launch("", {}, None).command
    parents = [word.partition("=")[2] for word in command if word.startswith("--cgroup-parent")]
    assert parents == [*ours, "mine"]


def test_a_worker_that_cannot_write_its_cache_is_logged(caplog):
    async def start():
        launcher = Interpreter(RuntimeConfig(python=sys.executable))
        worker = Worker(launcher, {}, Path("/dev/null/cache"), PidFiles())
        await worker.start(60)
        await worker.kill()

    asyncio.run(start())
    assert "cannot write to /dev/null/cache" in caplog.text
