"""The commands of the README and the quick start, as they stand there, in a fresh home."""

import os
import re
import subprocess
import sys
import tarfile

import pytest

from tests.support.manual import blocks
from tests.support.planted_llama import llama_folder
from tests.support.programs import BIN, ROOT, free_port
from tests.support.waiting import wait_for

# test_demo.py and test_install.py do these.
COVERED_ELSEWHERE = ("make ", "python3 -m venv")


def commands(page):
    lines = [line for block in blocks(page) for line in block.splitlines()]
    return [line for line in lines if not line.startswith(COVERED_ELSEWHERE)]


class Shell:
    """The programs stand where the README installs them, and keep to free loopback ports."""

    def __init__(self, home):
        self.home, self.daemons = home, []
        address = f"127.0.0.1:{free_port()}"
        root = home / "root"
        (root / "proc").mkdir(parents=True)
        (root / "proc/stat").write_text("cpu  1 0 0 1000 0 0 0 0 0 0\n")
        (root / "proc/meminfo").write_text("MemTotal: 33554432 kB\nMemAvailable: 16777216 kB\n")
        (root / "proc/sys/kernel").mkdir(parents=True)
        (root / "proc/sys/kernel/osrelease").write_text("6.18.9\n")
        settings = {
            "apufleet": f"APUFLEET_COLLECTOR={address}",
            "apufleet-agent": f"APUFLEET_LISTEN=127.0.0.1:0 APUFLEET_ROOT={root}",
            "apufleet-collector": f"APUFLEET_LISTEN={address} APUFLEET_HTTP=127.0.0.1:0",
        }
        for name, variables in settings.items():
            moved = f'"${{@/#localhost/{address}}}"'
            self._script(f"apufleet/bin/{name}", f"{variables} exec {BIN / name} {moved}")
        self._script("rocm-venv/bin/python", f'exec {sys.executable} "$@"')
        (home / "llama.cpp/build").mkdir(parents=True)
        (home / "llama.cpp/build/bin").symlink_to(llama_folder())
        (home / "deploy").symlink_to(ROOT / "deploy")
        path = f"{home}/apufleet/bin:{os.defpath}"
        self._options = {
            "cwd": home,
            "env": {"HOME": str(home), "PATH": path, "OMP_NUM_THREADS": "1"},
            "stdin": subprocess.DEVNULL,
            "stderr": subprocess.STDOUT,
            "umask": 0o022,
        }

    def type(self, line):
        if not re.match(r"\S+ serve", line):
            done = subprocess.run(["bash", "-c", line], stdout=subprocess.PIPE, **self._options)
            assert done.returncode == 0, f"{line}\n{done.stdout.decode()}"
            return done.stdout.decode()
        log = self.home / f"{len(self.daemons)}.log"
        with log.open("w") as output:
            daemon = subprocess.Popen(
                ["bash", "-c", f"exec {line}"], stdout=output, **self._options
            )
        self.daemons.append(daemon)
        ready = "connected to" if "agent" in line else "serving metrics"
        wait_for(lambda: ready in log.read_text() or daemon.poll() is not None, line)
        assert daemon.poll() is None, log.read_text()
        return log.read_text()

    def _script(self, name, line):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/bash\n{line}\n")
        path.chmod(0o755)


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    for daemon in reversed(shell.daemons):
        daemon.kill()
        daemon.wait()


def test_the_readme(shell):
    # The whole suites have tests of their own.
    lines = [line.replace(" run --", " run quick --") for line in commands("README.md")]
    said = "".join(map(shell.type, lines))
    assert "numerics" in said
    assert tarfile.is_tarfile(shell.home / "capture.tar.gz")


def test_the_quick_start(shell):
    said = {line: shell.type(line) for line in commands("docs/guides/quick-start.md")}
    assert "with TLS" in said["apufleet-collector serve"]
    assert (shell.home / "join.token").stat().st_mode & 0o777 == 0o600
    assert "--token-file" in next(text for line, text in said.items() if "> join.token" in line)
    assert not re.search(r"--token\s", "".join(said.values()))
    assert re.search(r"\bpass\b", said["apufleet jobs"])
    assert said["apufleet status"].startswith("1 host: 1 healthy")
    assert "little history" in said["apufleet findings"]
    assert "matmul/fp32" in said["apufleet history matmul"]
