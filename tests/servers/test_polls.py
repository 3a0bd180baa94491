"""`make servers`: the probes that the doctor advises, against llama-server and Ollama."""

import asyncio
import contextlib
import hashlib
import os
import signal
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from apufleet_agent.service_probes import readings
from apufleet_agent.service_probes.polling import load_services
from apufleet_agent.telemetry.model_servers import find_servers
from tests.support.waiting import wait_for

# Several seconds of work for the large model.
LONG_PROMPT = {"prompt": "ab" * 2000, "n_predict": 1}
LONG_ANSWER = {"prompt": "ab", "n_predict": 200, "ignore_eos": True}
TOO_BUSY = (1, "is too busy to answer")


class Polls:
    """The agent's polls of one server, as frequent as during a job."""

    def __init__(self, server):
        self._server, self._ended = server, threading.Event()
        self._services = load_services((Path("agent.toml"), tomllib.loads(server.advised)))
        self._services.eager = True
        self._thread = threading.Thread(target=asyncio.run, args=[self._run()])
        self._thread.start()

    async def _run(self):
        task = asyncio.create_task(self._services.run())
        await asyncio.to_thread(self._ended.wait)
        task.cancel()

    def close(self):
        self._ended.set()
        self._thread.join()

    def __call__(self):
        """The next reading."""
        (last,) = self._services.readings
        wait_for(lambda: self._services.readings[0] is not last, "a poll")
        (reading,) = self._services.readings
        return reading.requests, reading.problem

    def until(self, *reading):
        wait_for(lambda: self() == reading, reading)

    def during(self, path, body):
        seen = []
        with ThreadPoolExecutor(1) as pool:
            request = pool.submit(self._server.call, path, body)
            wait_for(lambda: seen.append(self()) or request.done(), "the answer", 200)
            request.result()
        return seen


@pytest.fixture
def poll():
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(contextlib.closing(Polls(server)))


def assert_work_without_a_gap(seen):
    counts = "".join("?" if n is None else "1" if n else "0" for n, _ in seen)
    assert set(counts.strip("0")) == {"1"}, seen


def states(router):
    return {each["id"]: each["status"]["value"] for each in router.call("/models")["data"]}


def load(router, name):
    router.call("/models/load", {"model": name})
    wait_for(lambda: states(router)[name] in ("loaded", "sleeping"))


@pytest.mark.parametrize("router", [False, True], ids=["single", "router"])
def test_a_prompt_and_an_answer_are_both_work(llama_server, models, poll, router):
    server = llama_server(*(("--models-dir", models) if router else ("-m", models / "large.gguf")))
    if router:
        load(server, "large")
    polls = poll(server)
    polls.until(0, "")
    seen = polls.during("/completion", {"model": "large", **LONG_PROMPT})
    assert TOO_BUSY in seen
    assert_work_without_a_gap(seen)
    assert (1, "") in polls.during("/completion", {"model": "large", **LONG_ANSWER})
    polls.until(0, "")


def test_a_hung_server_is_work_only_for_a_while(llama_server, models, poll, monkeypatch):
    server = llama_server("-m", models / "small.gguf")
    polls = poll(server)
    polls.until(0, "")
    server.signal(signal.SIGSTOP)
    polls.until(*TOO_BUSY)
    monkeypatch.setattr(readings, "LONGEST_SILENCE", 3)
    polls.until(None, "does not answer in time")
    server.signal(signal.SIGCONT)
    polls.until(0, "")


def test_an_agent_is_busy_during_a_prompt_and_names_a_server_that_has_gone(
    llama_server, models, fleet, tmp_path
):
    server = llama_server("-m", models / "large.gguf")
    (config := tmp_path / "agent.toml").write_text(server.advised)
    collector = fleet.collector()
    agent = fleet.agent("a", collector, "--config", config, "--settle", "1s")

    def says(reason):
        wait_for(lambda: f'"{reason}"' in collector.cli("hosts", "--json").stdout, reason)

    says("nothing else is at work")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.call, "/completion", {**LONG_PROMPT, "prompt": "ab" * 4000})
        try:
            says("llama-server is too busy to answer")
        finally:
            server.signal(signal.SIGKILL)
    says("nothing else is at work; llama-server is not running")
    agent.wait_for_log("the server llama-server is not running")


def test_polls_of_a_hung_model_do_not_pile_up_in_its_router(llama_server, models, poll):
    router = llama_server("--models-dir", models)
    load(router, "small")
    polls, pid = poll(router), router.process.pid
    polls.until(0, "")
    before = len(os.listdir(f"/proc/{pid}/fd"))
    router.signal(signal.SIGSTOP)
    os.kill(pid, signal.SIGCONT)
    polls.until(*TOO_BUSY)
    assert {polls() for _ in range(8)} == {TOO_BUSY}
    assert len(os.listdir(f"/proc/{pid}/fd")) <= before + 3


def test_polls_of_a_router_load_no_model(llama_server, models, poll):
    router = llama_server("--models-dir", models)
    polls = poll(router)
    load(router, "small")
    polls.until(0, "")
    router.call("/models/unload", {"model": "small"})
    wait_for(lambda: polls() and states(router)["small"] == "unloaded")
    polls.until(0, "")
    assert set(states(router).values()) == {"unloaded"}


def test_polls_of_a_router_let_a_model_fall_asleep_and_stay_so(
    llama_server, models, poll, monkeypatch
):
    monkeypatch.setattr(readings, "STAMP_SECONDS", 1)
    router = llama_server("--models-dir", models, "--sleep-idle-seconds", 5)
    polls = poll(router)
    polls.until(0, "")
    load(router, "small")
    polls.until(1, "")
    polls.until(None, "is not asked about a model that polling would keep awake")
    polls.until(0, "")
    for _ in range(10):
        polls.until(0, "")
        assert states(router) == {"small": "sleeping", "large": "unloaded"}
    router.call("/completion", {"model": "small", "prompt": "ab", "n_predict": 1})
    polls.until(1, "")


def test_a_server_started_with_no_model_is_a_router(llama_server, poll):
    router = llama_server()
    assert [each.is_router for each in find_servers(Path("/")) if each.port == router.port] == [
        True
    ]
    poll(router).until(0, "")


def test_ollama_shows_each_request_and_still_unloads_its_model(ollama, models, poll, monkeypatch):
    monkeypatch.setattr(readings, "STAMP_SECONDS", 1)
    model = (models / "small.gguf").read_bytes()
    digest = f"sha256:{hashlib.sha256(model).hexdigest()}"
    ollama.call(f"/api/blobs/{digest}", model)
    ollama.call("/api/create", {"model": "m", "files": {"m.gguf": digest}, "stream": False})
    request = {"model": "m", "prompt": "ab" * 100, "raw": True, "stream": False}
    request["options"] = {"num_predict": 5, "num_thread": 1}
    polls = poll(ollama)
    polls.until(0, "")
    for keep_alive in (-1, -1, "5m", "5m", "3s"):
        ollama.call("/api/generate", {**request, "keep_alive": keep_alive})
        polls.until(1, "")
        wait_for(lambda: polls()[0] != 1)
        # A request that has not ended would not show, so a loaded model is never said to have none.
        assert polls() == (None, "") or keep_alive == "3s"
    polls.until(0, "")
    assert ollama.call("/api/ps") == {"models": []}
