"""`apufleet demo`, with all its real processes."""

import contextlib
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import pytest

from apufleet.names import COLLECTOR_PORT
from apufleet_cli.demo import torches
from tests.support.fleet import run
from tests.support.light_runtime import LightPython
from tests.support.programs import BIN
from tests.support.waiting import wait_for

# Beside an AMD GPU, a CPU torch cannot test this host, and the demo must not claim a pass.
STATUS = 3 if torches.has_amd_gpu() and not torches.look(sys.executable).is_rocm else 0


def parents():
    """The parent of each live process."""
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent = stat.read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                found[int(stat.parent.name)] = int(parent)
    return found


def descendants(pid):
    table, found = parents(), {pid}
    while more := {child for child, parent in table.items() if parent in found} - found:
        found |= more
    return found - {pid}


class Demo:
    def __init__(self, directory, terminal=False, env=None, python=sys.executable):
        self.directory = directory
        self.output = ""
        self._read, write = pty.openpty() if terminal else os.pipe()
        # Run in the background, we would ignore SIGINT, and the child would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.process = subprocess.Popen(
            [BIN / "apufleet", "demo", "--python", str(python)],
            env={**os.environ, "TMPDIR": str(directory), "NO_COLOR": "1", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=write,
            stderr=write,
        )
        os.close(write)
        self._reader = threading.Thread(target=self._collect, daemon=True)
        self._reader.start()

    def _collect(self):
        with contextlib.suppress(OSError):
            while chunk := os.read(self._read, 65536):
                self.output += chunk.decode(errors="replace")
        os.close(self._read)

    def wait_for(self, pattern):
        def printed():
            ended = not self._reader.is_alive()
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return wait_for(printed, pattern, timeout=150)

    def end(self, how=None):
        """Its exit status, once all that it started and wrote has gone."""
        children = descendants(self.process.pid)
        assert len(children) >= 4
        if how:
            self.process.send_signal(how)
        status = self.process.wait(150)
        wait_for(lambda: not children & parents().keys(), "the demo's processes to end")
        assert not list(self.directory.glob("apufleet-demo-*"))
        self._reader.join(30)
        assert "Traceback" not in self.output
        return status


@pytest.fixture
def start(tmp_path):
    demos = []
    yield lambda **options: demos.append(Demo(tmp_path, **options)) or demos[-1]
    for demo in demos:
        demo.process.kill()
        demo.process.wait()
        print(demo.output)


def test_on_a_pipe_it_runs_and_exits_despite_settings_and_a_taken_port(start):
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(socket.create_server(("127.0.0.1", COLLECTOR_PORT)))
        demo = start(env={"APUFLEET_DB": "nonsense", "APUFLEET_NAME": "not a name"})
        demo.wait_for("Running the suite")
        assert demo.end() == STATUS
    assert len(re.findall(r"sim-halo-\d +untested +\w+ +gfx1151 \(simulated\)", demo.output)) == 2
    assert len(re.findall(r"[0-9a-f]{16} +sim-halo-\d +(pass|warn)", demo.output)) == 2
    assert STATUS or "FLOP/s" in demo.output
    story = demo.output.partition("Giving way")[2]
    assert re.search(r"(?s)has given way.*busy: .*\d +yielded .*\d +completed ", story)
    assert re.search(r"on sim-halo-1: (pass|warn)", story)


def test_on_a_terminal_it_stays_up_and_its_advice_works(start, light):
    demo = start(terminal=True, python=light)
    demo.wait_for("until you press Ctrl-C")
    url = demo.wait_for(r"sim-halo-1 +(http://\S+)")[1]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        assert b"apu_socket_power_watts{" in response.read()
    advice = re.findall(r"^  ((?:export|apufleet) .*?)\r$", demo.output, re.MULTILINE)
    assert any("submit" in line for line in advice)
    subprocess.run(["sh", "-ec", "\n".join(advice)], check=True)
    assert demo.end(signal.SIGINT) == (3 if torches.has_amd_gpu() else 0)


@pytest.mark.parametrize(
    ("how", "status"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGKILL, -9)]
)
def test_a_signal_during_the_checks_leaves_nothing_behind(start, tmp_path, how, status):
    demo = start(python=LightPython(tmp_path / "stack", "before('randn', wait_for_gate)"))
    demo.wait_for(": running")
    assert demo.end(how) == status


def test_a_missing_interpreter_is_named(tmp_path):
    result = run("apufleet", "demo", env={"APUFLEET_PYTHON": str(tmp_path / "python")})
    assert result.returncode == 2
    assert f"{tmp_path}/python is not a program" in result.stderr
