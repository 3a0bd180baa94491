"""A real worker's priorities, as the kernel reports them."""

import asyncio
import json
import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.runtimes import cpu_slice
from apufleet_agent.runtimes.launchers import Interpreter
from apufleet_agent.runtimes.pid_files import PidFiles
from apufleet_agent.runtimes.worker import Worker, _sources
from apufleet_checks import bootstrap, priority
from tests.support.processes import stat
from tests.support.programs import program


@pytest.mark.parametrize("background", [True, False])
def test_only_the_working_half_of_a_background_worker_steps_back(background):
    greeting = {"modules": _sources(), "unset": [], "cache": "", "journal": ""}
    with subprocess.Popen(
        [sys.executable, "-c", Path(bootstrap.__file__).read_text()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        print(json.dumps({**greeting, "background": background}), file=parent.stdin, flush=True)
        assert any("started" in line for line in parent.stdout)
        pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
        (child,) = [pid for pid in pids if (stat(pid) or "  ")[1] == str(parent.pid)]
        own = os.nice(0)
        assert os.getpriority(os.PRIO_PROCESS, parent.pid) == own
        assert os.getpriority(os.PRIO_PROCESS, child) == (19 if background else own)
        assert Path(f"/proc/{child}/oom_score_adj").read_text() == "1000\n"
        io_class = subprocess.check_output([program("ionice"), "-p", str(child)], text=True)
        assert (io_class == "idle\n") == background
        if (session := Path(f"/proc/{child}/autogroup")).exists():
            assert session.read_text().endswith(f" nice {19 if background else 0}\n")


@pytest.mark.parametrize("ending", ["leave", "kill"])
def test_a_worker_has_its_usual_share_again_as_it_ends(tmp_path, monkeypatch, ending):
    hurried = []
    monkeypatch.setattr(priority, "hurry_exit", hurried.append)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(cpu_slice.SOCKET_VARIABLE, "socket")

    async def live(unit):
        worker = Worker(Interpreter(RuntimeConfig(python=sys.executable)), {}, None, PidFiles())
        await worker.start(60, background=True)
        with unit.accept()[0] as connection:
            assert not select.select([connection], [], [], 0)[0]
            await (worker.leave(60) if ending == "leave" else worker.kill())
            assert connection.recv(1, socket.MSG_DONTWAIT) == b""
        await worker.kill()

    with socket.create_server("socket", family=socket.AF_UNIX) as unit:
        asyncio.run(live(unit))
    assert len(hurried) == 1


def test_a_change_that_the_kernel_puts_off_is_tried_again(monkeypatch):
    tries = []

    def busy_at_first(path, _):
        tries.append(path)
        raise BlockingIOError if len(tries) < 3 else FileNotFoundError

    monkeypatch.setattr(priority, "open", busy_at_first, raising=False)
    monkeypatch.setattr(priority, "_IOPRIO_SET", {})
    monkeypatch.setattr(os, "setpriority", lambda *_: None)
    priority.lower()
    assert tries == ["/proc/self/autogroup"] * 3
