"""Real collectors and agents, as processes on free loopback ports."""

import os
import re
import signal
import ssl
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request

import pytest

from tests.support import hurried
from tests.support.fork_server import Forked
from tests.support.programs import BIN
from tests.support.waiting import wait_for

# Set by conftest.py. Benchmarks and chaos runs start every process afresh.
FORK = False


def _spawn(program, arguments, env, stdout, stderr, wrapper=()):
    arguments, whole_env = list(map(str, arguments)), {**os.environ, **env}
    # Other variables, such as PYTHONPATH and LD_PRELOAD, act when an interpreter starts.
    if FORK and not wrapper and all(name.startswith(("APUFLEET_", "COLUMNS")) for name in env):
        return Forked(program, arguments, whole_env, stdout, stderr)
    command = [*wrapper, BIN / program, *arguments]
    return subprocess.Popen(
        command, env=whole_env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
    )


def run(program, *arguments, env=None, timeout=150):
    """Run one of the three commands to its end."""
    with tempfile.TemporaryFile("a+") as stdout, tempfile.TemporaryFile("a+") as stderr:
        process = _spawn(program, arguments, {"COLUMNS": "160", **(env or {})}, stdout, stderr)
        try:
            status = process.wait(timeout)
        finally:
            process.send_signal(signal.SIGKILL)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(process.args, status, stdout.read(), stderr.read())


class Daemon:
    program = ""
    # A command to run it under, such as setpriv.
    wrapper = ()

    def __init__(self, directory, arguments, env=None):
        directory.mkdir(parents=True, exist_ok=True)
        self.state_dir = directory / "state"
        self.log_path = directory / "log"
        self.arguments = [*arguments, "--state-dir", self.state_dir]
        self.env = env or {}
        self.process = None

    def start(self, *more):
        with self.log_path.open("ab") as log:
            self._log_start = log.tell()
            arguments = ["serve", *self.arguments, *more]
            self.process = _spawn(self.program, arguments, self.env, log, log, self.wrapper)

    @property
    def log(self):
        """What it has logged since it last started."""
        return self.log_path.read_bytes()[self._log_start :].decode(errors="replace")

    def wait_for_log(self, pattern):
        def logged():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"{self.program} exited:\n{self.log}"
            return match

        return wait_for(logged, f"{self.program} to log {pattern!r}")

    def stop(self, how=signal.SIGTERM):
        if self.process.poll() is None:
            self.process.send_signal(how)
        return self.process.wait(30)

    def kill(self):
        self.stop(signal.SIGKILL)

    def metrics(self):
        with urllib.request.urlopen(f"http://{self.http}/metrics", timeout=10) as response:
            return response.read().decode()


class Collector(Daemon):
    program = "apufleet-collector"
    address = "127.0.0.1:0"
    secure = False
    # For a collector that is not the one which made its database's admin token.
    token_file = None

    def start(self, *more):
        self.launch(*more)
        self.wait_until_serving()

    def launch(self, *more):
        """A restart keeps the gRPC port, so that agents find it again."""
        plain = [] if self.secure else ["--insecure"]
        super().start(*plain, "--listen", self.address, "--http", "127.0.0.1:0", *more)

    def wait_until_serving(self):
        self.address = self.wait_for_log(r"serving gRPC on (\S+)")[1]
        self.url, self.http = self.wait_for_log(r"serving metrics on (https?://([^/\s]+))").groups()

    @property
    def admin_token(self):
        return (self.token_file or self.state_dir / "admin.token").read_text().strip()

    def client(self, token=None):
        from apufleet import Client

        if self.secure:
            return Client(self.address, token=token or self.admin_token)
        return Client(self.address, insecure=True)

    def token(self, role="join", **options):
        with self.client() as client:
            return client.create_token(role, **options).secret

    def cli(self, *arguments, **options):
        access = ["--token", self.admin_token] if self.secure else ["--insecure"]
        return run("apufleet", *arguments, "--collector", self.address, *access, **options)

    def get(self, path, token=None, headers=None):
        """The status and the text. The token is the admin's unless one is given."""
        headers, context = dict(headers or {}), None
        if self.secure:
            context = ssl.create_default_context(cafile=self.state_dir / "ca.crt")
            if token := self.admin_token if token is None else token:
                headers["Authorization"] = f"Bearer {token}"
        request = urllib.request.Request(self.url + path, headers=headers)
        try:
            with urllib.request.urlopen(request, timeout=30, context=context) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metrics(self):
        status, text = self.get("/metrics")
        assert status == 200, text
        return text


class Agent(Daemon):
    program = "apufleet-agent"

    def start(self, *more):
        self.launch(*more)
        self.http = self.wait_for_log(r"serving metrics on http://([^/\s]+)")[1]

    def launch(self, *more):
        super().start("--listen", "127.0.0.1:0", *more)


class Fleet:
    def __init__(self, directory):
        self.directory = directory
        self.daemons = []

    def collector(self, *arguments, name="collector", secure=False, hurry=False):
        collector = Collector(self.directory / name, arguments)
        collector.wrapper = hurried.wrapper(self.directory / name) if hurry else ()
        collector.secure = secure
        return self._start(collector)

    def agent(self, name, collector, *arguments, root=None, python=sys.executable, env=None):
        """An agent on the CPU of an idle host, connected unless `collector` is None.

        It is in a hurry if its collector is.
        """
        if root is None:
            root = self.directory / "empty-root"
            (root / "proc").mkdir(parents=True, exist_ok=True)
            (root / "proc/stat").write_text("cpu  1 0 0 1000 0 0 0 0 0 0\n")
        link = []
        if collector:
            access = ["--token", collector.token()] if collector.secure else ["--insecure"]
            link = ["--collector", collector.address, *access]
        runtime = ["--python", python, "--device", "cpu"] if python else []
        arguments = ["--name", name, "--root", root, *link, *runtime, *arguments]
        env = {"APUFLEET_SETTLE": "0", **(env or {})}
        agent = Agent(self.directory / name, arguments, env)
        if collector and collector.wrapper:
            agent.wrapper = hurried.wrapper(self.directory / name)
        self._start(agent)
        if collector:
            agent.wait_for_log("connected to")
        return agent

    def _start(self, daemon):
        self.daemons.append(daemon)
        daemon.start()
        return daemon

    def close(self):
        for daemon in reversed(self.daemons):
            daemon.kill()
            # pytest shows this only for a test that failed.
            print(f"--- {daemon.log_path}\n{daemon.log_path.read_text(errors='replace')}")


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    fleet.close()
