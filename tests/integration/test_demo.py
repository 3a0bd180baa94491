"""`apufleet demo`, with all its real processes."""

import contextlib
import html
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
from tests.support.planted_llama import llama_folder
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


@pytest.mark.slow
def test_it_names_both_changes_and_stays_up_on_a_terminal(start):
    demo = start(terminal=True, env={"PATH": f"{llama_folder()}:{os.environ['PATH']}"})
    demo.wait_for("until you press Ctrl-C")
    healthy, _, updated = " ".join(demo.output.split()).partition("2. An update")
    assert len(re.findall(r"sim-halo-\d healthy", healthy)) == 2
    assert STATUS or re.search("FLOP/s llama.cpp on .* tokens/s", healthy)
    assert re.search(r"sim-halo-1 degraded .* sim-halo-2 failing", updated)
    assert re.search(r"sim-halo-1 is (4\d|5\d) % slower", updated)
    assert STATUS or len(demo.output.splitlines()) <= 60
    url = demo.wait_for(r"on the page: (http://\S+)")[1]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        page = html.unescape(response.read().decode())
    for change in ("6.18.9-simulated -> 6.19.0-planted-fault", "1.0 -> 1.1+planted.fault"):
        assert change in updated
        assert change in page
    advice = re.findall(r"^  ((?:export|apufleet) .*?)\r$", demo.output, re.MULTILINE)
    # Exit status 1 says that a host is failing.
    script = "\n".join(f"{line} || [ $? = 1 ]" for line in advice)
    said = subprocess.run(["sh", "-ec", script], check=True, capture_output=True, text=True)
    assert "1 failing" in said.stdout
    assert "FLOP/s" in said.stdout
    assert demo.end(signal.SIGINT) == STATUS


@pytest.mark.slow
def test_it_claims_no_fault_that_was_not_found_despite_settings_and_a_taken_port(start, light):
    # This interpreter does not load the demo's faults.
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(socket.create_server(("127.0.0.1", COLLECTOR_PORT)))
        demo = start(python=light, env={"APUFLEET_DB": "nonsense", "APUFLEET_NAME": "not a name"})
        demo.wait_for("A healthy fleet")
        assert demo.end() == 3
    assert "sim-halo-2 was not found" in demo.output


@pytest.mark.parametrize(
    ("how", "status"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGKILL, -9)]
)
def test_a_signal_during_the_checks_leaves_nothing_behind(start, tmp_path, how, status):
    demo = start(
        python=(python := LightPython(tmp_path / "stack", "before('randn', wait_for_gate)"))
    )
    wait_for(python.reached, "a check to start", timeout=150)
    assert demo.end(how) == status


def test_a_missing_interpreter_is_named(tmp_path):
    result = run("apufleet", "demo", env={"APUFLEET_PYTHON": str(tmp_path / "python")})
    assert result.returncode == 2
    assert f"{tmp_path}/python is not a program" in result.stderr
