"""A llama-server that a case starts on one of its own models, and forces texts through."""

import contextlib
import http.client
import json
import re
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from apufleet_checks.cases import Failure, Untestable
from apufleet_checks.llm import endings
from apufleet_checks.llm.llama_cpp import CPU, Device, LlamaCpp, Running

# Newer builds take settings from this file, and cannot be told not to.
SYSTEM_CONFIG = "/etc/llama.cpp/config.ini"
_POLL_SECONDS = 0.01
# Someone else can take a free port before the server does.
_PORTS_TRIED = 3
# A server closes its connections as it dies, and a launcher takes a while to follow.
_DYING_SECONDS = 5
_MAX_SAID = 300
# Tried only at the start of a word, since some builds log whole answers as one.
_BUFFER = re.compile(r"(?<!\S)(\S+) model buffer size = +([\d.]+) MiB")
# The embedding table stays in host memory, and is far less than this share of any model here.
_LEAST_ON_GPU = 0.75


class Forced(NamedTuple):
    """What a server answered when it was made to write a text."""

    ids: list[int]
    # For each position, the log-probability of each token, before the text was forced.
    log_probabilities: list[dict[int, float]]


class _PortTaken(Exception):
    pass


class OwnServer:
    def __init__(self, running: Running, port: int, beat: Callable[[], None]) -> None:
        self._program, self._progress = running
        self._port, self._beat = port, beat

    @property
    def log(self) -> str:
        return self._program.log

    def force(self, texts: Sequence[tuple[Sequence[int], str]], tokens: int) -> list[Forced]:
        """Send these prompts at once, each with the letters that its answer must have.

        A grammar forces the letters. The probabilities of all `tokens` are still reported as the
        model gave them, so one request tests the prompt's batches and then single steps.
        """
        bodies = [request(prompt, letters, tokens) for prompt, letters in texts]
        try:
            answers = self._call("/completion", bodies)
        except (OSError, http.client.HTTPException) as error:
            self._require_alive(_DYING_SECONDS)
            raise Failure(f"llama-server dropped a request: {error}") from None
        self._beat()
        return [_read(status, body) for status, body in answers]

    def wait_until_ready(self, model: Path) -> None:
        started = time.monotonic()
        while True:
            self._require_alive(min(_POLL_SECONDS + (time.monotonic() - started) / 50, 0.2))
            self._progress.look()
            with contextlib.suppress(OSError, http.client.HTTPException):
                # It answers 503 while it loads. The model's folder, which is this worker's own,
                # tells it from a stranger on its port.
                ((status, body),) = self._call("/props", [None])
                if status == HTTPStatus.OK and model.parent.name.encode() in body:
                    return
                if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND):
                    self._require_alive(_DYING_SECONDS)
                    raise Untestable(
                        f"llama-server answers {status}: a wrapper script or {SYSTEM_CONFIG} "
                        "gives it an API key or prefix"
                    )

    def _call(self, path: str, bodies: Sequence[Any]) -> list[tuple[int, bytes]]:
        """Wait with no limit of its own: the agent ends a worker that shows no progress."""
        pool = ThreadPoolExecutor(len(bodies))
        calls = [pool.submit(self._request, path, body) for body in bodies]
        pool.shutdown(wait=False)
        while wait(calls, _POLL_SECONDS * 5).not_done:
            self._require_alive(0)
            self._progress.look()
        return [call.result() for call in calls]

    def _request(self, path: str, body: Any) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def _require_alive(self, seconds: float) -> None:
        if self._program.has_ended(seconds):
            status, log = self._program.status(), self.log
            if "couldn't bind" in log:
                raise _PortTaken
            raise endings.explain(self._program.name, status, log)


def request(prompt: Sequence[int], letters: str, tokens: int) -> dict[str, object]:
    return {
        "prompt": list(prompt),
        "n_predict": len(letters),
        "temperature": 0,
        "n_probs": tokens,
        "cache_prompt": False,
        "grammar": f'root ::= "{letters}"',
    }


def flags_for(device: Device) -> list[object]:
    # More threads spin on a busy host.
    return ["-t", 1, "--no-warmup", "--device", device.flag, "-ngl", 0 if device is CPU else 99]


@contextlib.contextmanager
def start(
    build: LlamaCpp,
    model: Path,
    device: Device,
    flags: Sequence[object],
    beat: Callable[[], None],
) -> Iterator[OwnServer]:
    """Give a server that has loaded the model onto the device."""
    for _ in range(_PORTS_TRIED):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [build.path("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", port]
        # The sizes of buffers are logged from level 4.
        command += ["-lv", 4, *flags_for(device), *flags]
        # A GPU's shaders are compiled as they are first used, which shows in nothing but CPU time.
        with build.running(command, beat, counts_cpu=device is not CPU) as running:
            server = OwnServer(running, port, beat)
            with contextlib.suppress(_PortTaken):
                server.wait_until_ready(model)
                yield server
                return
    raise Untestable("llama-server cannot listen on 127.0.0.1")


def require_on(device: Device, log: str) -> None:
    """Raise unless the weights are on a GPU. The log says "offloaded" even where they are not."""
    # A first pass, which sees what would fit, prints zeros.
    sizes = {name: float(size) for name, size in _BUFFER.findall(log)}
    if device is CPU or sizes.get(device.flag, 0) > _LEAST_ON_GPU * sum(sizes.values()):
        return
    if not sizes:
        raise Untestable(f"llama.cpp's log does not show that {device.flag} was used")
    places = ", ".join(f"{size:g} MiB in {name}" for name, size in sizes.items() if size)
    raise Untestable(f"llama.cpp fell back from {device.flag} to the CPU: the weights are {places}")


def _read(status: int, body: bytes) -> Forced:
    said = body[:_MAX_SAID].decode(errors="replace")
    if status != HTTPStatus.OK:
        kind = Failure if status == HTTPStatus.INTERNAL_SERVER_ERROR else Untestable
        raise kind(f"llama-server answered {status}: {said}")
    try:
        positions = json.loads(body)["completion_probabilities"]
        return Forced(
            [each["id"] for each in positions],
            [{top["id"]: top["logprob"] for top in each["top_logprobs"]} for each in positions],
        )
    except (ValueError, KeyError, TypeError):
        raise Untestable(f"llama-server gave no log-probabilities: {said}") from None
