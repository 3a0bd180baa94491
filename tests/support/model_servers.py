"""Real model servers on free loopback ports."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from apufleet_agent.doctor.servers import advice
from apufleet_agent.telemetry.model_servers import find_servers
from tests.support.planted_llama import llama_folder
from tests.support.programs import free_port, real_program
from tests.support.waiting import wait_for


class Server:
    def __init__(self, port, process):
        self.port, self.process = port, process
        self.url = f"http://127.0.0.1:{port}"

    def call(self, path, body=None):
        data = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 200)) as client:
            client.request("POST" if body else "GET", path, data)
            response = client.getresponse()
            text = response.read()
        if response.status >= 300:
            raise OSError(f"{response.status}: {text}")
        return json.loads(text or "null")

    def is_up(self, path):
        assert self.process.poll() is None
        with contextlib.suppress(OSError):
            return self.call(path)

    def signal(self, number):
        """To the server and to those that it has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    @property
    def advised(self):
        """The config that the doctor prints for this server, and for no other on the host."""
        (own,) = [each for each in find_servers(Path("/")) if each.pid == self.process.pid]
        assert own.port == self.port
        return "\n".join(line for line in advice([own], []) if line.startswith(" "))


@pytest.fixture
def start_server(tmp_path):
    servers = []

    def start(port, ready, command, **variables):
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **variables}
        process = subprocess.Popen(list(map(str, command)), env=env, start_new_session=True)
        servers.append(server := Server(port, process))
        wait_for(lambda: server.is_up(ready), f"{command[0]} to start")
        return server

    yield start
    for server in servers:
        # Ollama's runners are in groups of their own, so it must end them itself.
        server.signal(signal.SIGCONT)
        server.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.process.wait(20)
        server.signal(signal.SIGKILL)
        server.process.wait()


@pytest.fixture
def llama_server(start_server):
    def llama_server(*arguments):
        port, program = free_port(), llama_folder() / "llama-server"
        place = ["--host", "127.0.0.1", "--port", port, "--offline", "--metrics"]
        # A whole prompt is one batch, on one thread.
        work = ["-c", 8192, "-b", 8192, "-np", 1, "-t", 1, "--device", "none", "--no-warmup"]
        return start_server(port, "/health", [program, *place, *work, *arguments])

    return llama_server


@pytest.fixture
def start_ollama(start_server):
    def start_ollama(**variables):
        port, program = free_port(), real_program("servers", "ollama/bin/ollama")
        variables |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        return start_server(port, "/api/version", [program, "serve"], **variables)

    return start_ollama


@pytest.fixture
def ollama(start_ollama):
    return start_ollama()
