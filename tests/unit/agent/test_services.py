"""Probes, against real HTTP servers on loopback."""

import asyncio
import json
import socket
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

from apufleet.errors import InvalidInput
from apufleet_agent.service_probes import llama_router, polling, readings
from apufleet_agent.service_probes.fetching import LATE, MAX_BYTES, BadStatus
from apufleet_agent.service_probes.llama_router import Router
from apufleet_agent.service_probes.polling import ask, load_services
from apufleet_agent.service_probes.readings import LONGEST_SILENCE, STAMP_SECONDS, History, Reading

LLAMA = b"""# TYPE llamacpp:requests_processing gauge
llamacpp:requests_processing 2
llamacpp:requests_processing_total 90
llamacpp:requests_deferred 1
"""
VLLM = b"""vllm:num_requests_running{engine="0",model_name="a } b"} 3.0
vllm:num_requests_running{engine="1",model_name="c"} 1.0 1700000000
vllm:num_requests_waiting{engine="0"} 0.0
"""
QUEUE = json.dumps({"queue_running": [[1, "id", {}]], "queue_pending": [[2], [3]]}).encode()
OK = b"HTTP/1.1 200 OK\r\n"
BAD_REQUEST = b"HTTP/1.1 400 Bad Request\r\n\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def whole(body):
    return OK + b"Content-Length: %d\r\n\r\n" % len(body) + body


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            serving.seen.append((self.path, self.headers["Authorization"]))
            if serving.hangs:
                serving.hanging.set()
                done.wait()
            try:
                self.wfile.write(serving.by_path.get(self.path) or serving.answer)
                while serving.trickles and not done.wait(0.01):
                    self.wfile.write(b"#")
            except OSError:
                serving.hung_up.set()

    done = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as serving:
        serving.seen, serving.trickles, serving.hung_up = [], False, threading.Event()
        serving.by_path, serving.hangs, serving.hanging = {}, False, threading.Event()
        serving.url = f"http://localhost:{serving.server_port}"
        threading.Thread(target=serving.serve_forever, args=[0.01]).start()
        yield serving
        done.set()
        serving.shutdown()


def load(path=Path("agent.toml"), **table):
    return load_services((path, {"probes": {"x": table}}))


def read(timeout=30, **table):
    (probe,) = load(**table).probes
    return asyncio.run(ask(probe, timeout, Router(probe, timeout)))


@pytest.mark.parametrize(
    ("recipe", "body", "path", "process", "requests"),
    [
        ("llama-server", LLAMA, "/metrics", "llama-server", 3),
        ("vllm", VLLM, "/metrics", "VLLM::EngineCor", 4),
        ("ComfyUI", QUEUE, "/queue", "python", 3),
    ],
)
def test_recipes(server, monkeypatch, recipe, body, path, process, requests):
    monkeypatch.setenv("http_proxy", server.url)
    server.answer = whole(body)
    assert read(recipe=recipe, url=server.url) == Reading("x", process, requests)
    assert server.seen == [(path, None)]


def test_fields_a_token_and_a_chunked_answer(server, tmp_path):
    body = b'{"a": {"busy": true, "n": 2.5}, "slots": [{"on": true}, {"on": false}]}'
    server.answer = CHUNKED + b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    table = {"fields": ["a.busy", "a.n", "slots.on"], "process": "p", "token-file": "key"}
    assert read(path=tmp_path / "a.toml", url=f"{server.url}/s?v=1", **table).requests == 4.5
    assert server.seen == [("/s?v=1", "Bearer secret")]


@pytest.mark.parametrize(
    ("recipe", "answer", "problem"),
    [
        ("llama-server", b"HTTP/1.1 501 No\r\n\r\n", "needs --metrics"),
        ("llama-server", b"HTTP/1.1 302 Found\r\nLocation: /b\r\n\r\n", "redirects"),
        ("llama-server", whole(VLLM), "without the gauge llamacpp:requests_processing"),
        ("llama-server", whole(LLAMA.replace(b" 2", b" NaN")), "not a count"),
        ("llama-server", whole(LLAMA.replace(b" 2", b" -1")), "not a count"),
        ("llama-server", whole(LLAMA)[:-5], "breaks off"),
        ("llama-server", b"", "breaks off"),
        ("llama-server", b"SSH-2.0\r\n\r\n", "not HTTP"),
        ("llama-server", OK + b"\r\n" + b"#" * (MAX_BYTES + 1), "more than 4 MiB"),
        ("llama-server", OK + b"Content-Length: 99999999\r\n\r\n", "more than 4 MiB"),
        ("llama-server", CHUNKED + b"-1\r\n" + b"#" * (2 * MAX_BYTES), "more than 4 MiB"),
        ("llama-server", CHUNKED + b"9\r\n#", "breaks off"),
        ("vllm", BAD_REQUEST, "status 400"),
        ("ollama", whole(b"{}"), "without the field models.expires_at"),
        ("comfyui", whole(b"[" * 100_000), "not JSON"),
        ("comfyui", whole(b"{}"), "without the field queue_running"),
        ("comfyui", whole(b'{"queue_running": "1"}'), "not a count"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_answer_is_no_count(server, recipe, answer, problem):
    server.answer = answer
    reading = read(recipe=recipe, url=server.url)
    assert reading.requests is None
    assert problem in reading.problem
    assert len(server.seen) == 1


@pytest.mark.parametrize("start", [OK + b"Header: ", OK + b"\r\n"], ids=["head", "body"])
def test_an_answer_that_trickles_runs_out_of_time(server, start):
    server.answer, server.trickles = start, True
    reading = read(0.2, recipe="vllm", url=server.url)
    assert (reading.requests, reading.problem) == (None, "does not answer in time")
    assert reading.silent
    assert server.hung_up.wait(30)


def test_a_server_that_is_not_running_has_no_requests():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        reading = read(recipe="vllm", url=f"127.0.0.1:{reserved.getsockname()[1]}")
    assert reading == ABSENT


ANSWER = Reading("x", "VLLM::EngineCor", 0)
ABSENT = replace(ANSWER, problem="is not running", absent=True)
SILENT = replace(ANSWER, requests=None, problem="does not answer in time", silent=True)


def test_silence_is_work_only_for_a_while_after_an_answer():
    history = History()
    assert history.add(SILENT, 0) == SILENT
    assert history.add(ANSWER, 10) == ANSWER
    for now in (11, 10 + LONGEST_SILENCE):
        at_work = history.add(SILENT, now)
        assert (at_work.requests, at_work.problem) == (1, "is too busy to answer")
    assert history.add(SILENT, 11 + LONGEST_SILENCE) == SILENT
    history.add(ANSWER, 1000)
    assert history.add(SILENT, 1001).requests == 1
    assert history.add(ABSENT, 1002) == ABSENT
    assert history.add(SILENT, 1003) == SILENT


@pytest.mark.parametrize(
    ("answer", "late", "renews"),
    [
        (ANSWER, False, True),
        (ANSWER, True, False),
        (replace(ANSWER, requests=2), True, True),
        (replace(ANSWER, requests=None, problem="answers with HTTP status 500"), False, False),
        (replace(ANSWER, requests=None, stamps=frozenset("a")), False, True),
    ],
)
def test_only_work_or_a_timely_good_answer_excuses_more_silence(answer, late, renews):
    history = History()
    history.add(ANSWER, 0)
    history.add(answer, LONGEST_SILENCE, late)
    assert bool(history.add(SILENT, LONGEST_SILENCE + 1).requests) == renews


def test_a_server_that_is_always_slow_is_not_at_work_and_does_not_fill_the_log(monkeypatch, caplog):
    monkeypatch.setattr(polling, "INTERVAL", 0)
    monkeypatch.setattr(polling, "TIMEOUT", 0.001)
    caplog.set_level("INFO")
    probes, seen = load(recipe="vllm"), []

    async def slow(*_):
        before = probes.readings[0]
        while probes.readings[0] is before or not probes.readings[0].silent:  # noqa: ASYNC110
            await asyncio.sleep(0)
        seen.append(probes.readings[0].requests)
        return ANSWER

    async def scenario():
        task = asyncio.create_task(probes.run())
        async with asyncio.timeout(30):
            while len(seen) < 4:  # noqa: ASYNC110
                await asyncio.sleep(0)
        task.cancel()

    monkeypatch.setattr(polling, "ask", slow)
    asyncio.run(scenario())
    assert set(seen) == {None}
    assert caplog.text.count("the server x") == 2


def test_ollama_is_at_work_when_it_puts_off_an_expiry(server):
    history = History()

    def requests(now, *expiries):
        models = [{"name": "m", "expires_at": each} for each in expiries]
        server.answer = whole(json.dumps({"models": models}).encode())
        return history.add(read(recipe="ollama", url=server.url), now).requests

    assert requests(0, "12:05", "12:06") is None
    assert requests(2, "12:06") is None
    assert requests(4, "12:10") == 1
    assert requests(4 + STAMP_SECONDS, "12:10") == 1
    assert requests(5 + STAMP_SECONDS, "12:10") is None
    assert requests(300) == 0
    assert requests(302, "12:15") == 1
    assert {path for path, _ in server.seen} == {"/api/ps"}


def model(name, state, sleep=None):
    arguments = ["llama-server", *(["--sleep-idle-seconds", sleep] if sleep else [])]
    return {"id": name, "status": {"value": state, "args": arguments}}


@pytest.mark.parametrize(
    ("models", "asked", "requests", "problem"),
    [
        ([], [], 0, ""),
        ([model("a", "unloaded"), model("b", "sleeping", "60")], [], 0, ""),
        ([model("a/b:c d", "loaded"), model("e", "loaded", "-1")], ["a%2Fb%3Ac+d", "e"], 6, ""),
        ([model("a", "loaded", "60")], [], None, "would keep awake"),
        ([model("a", "loaded", "60"), model("b", "loaded")], ["b"], 3, ""),
        ([model("a", "loading")], [], None, "loading a model"),
        ([{"id": "a"}], [], None, "without the field data.status.value"),
    ],
)
def test_a_router_is_asked_only_about_models_that_stay_awake(
    server, models, asked, requests, problem
):
    server.answer = whole(LLAMA)
    listing = whole(json.dumps({"data": models}).encode())
    server.by_path = {"/metrics": BAD_REQUEST, "/models": listing}
    reading = read(recipe="llama-server", url=server.url)
    assert reading.requests == requests
    assert problem in reading.problem
    paths = sorted(path for path, _ in server.seen[2:])
    assert paths == [f"/metrics?model={name}&autoload=false" for name in asked]


@pytest.fixture
def router(monkeypatch):
    """Polls a router at a time. Each model gives a count, an error or nothing, or is in a state."""
    (probe,) = load(recipe="llama-server").probes
    polled, clock, models = Router(probe, 0.001), SimpleNamespace(), {}

    def listed(name, does):
        if does == "awake":
            return model(name, "loaded", "60")
        return model(name, does if does in ("loading", "sleeping") else "loaded")

    async def fetch(_, target, __):
        if target == "/models":
            return json.dumps({"data": [listed(*each) for each in models.items()]}).encode()
        poll.asked.append(name := parse_qs(urlsplit(target).query)["model"][0])
        while models[name] == "silent":  # noqa: ASYNC110
            await asyncio.sleep(0)
        if models[name] == "error":
            raise BadStatus(501)
        return b"llamacpp:requests_processing %d\nllamacpp:requests_deferred 0" % models[name]

    def poll(now, **changes):
        clock.monotonic = lambda: now
        models.update(changes)
        runner.run(asyncio.sleep(0))
        reading = runner.run(polled.read(now + 60))
        return reading.requests, reading.problem

    poll.asked = []
    monkeypatch.setattr(llama_router, "fetch", fetch)
    monkeypatch.setattr(llama_router, "time", clock)
    with asyncio.Runner() as runner:
        yield poll


TOO_BUSY = (1, "is too busy to answer")


@pytest.mark.parametrize(
    ("bad", "problem"), [("error", "status 501"), ("silent", LATE), ("loading", "is loading")]
)
def test_a_bad_model_hides_neither_the_requests_nor_the_silence_of_another(router, bad, problem):
    assert router(0, a=bad, b=2) == (2, "")
    requests, said = router(1, b=0)
    assert (requests, problem in said) == (None, True)
    assert router(2, b="silent") == TOO_BUSY
    assert router(2 + LONGEST_SILENCE) == (None, problem + " a model" if bad == "loading" else LATE)
    assert router(3 + LONGEST_SILENCE, b=3) == (3, "")


def test_a_hung_model_is_asked_once_and_anothers_answers_do_not_excuse_it(router):
    assert router(0, a=0, b=0) == (0, "")
    assert [router(now, a="silent") for now in (1, LONGEST_SILENCE)] == [TOO_BUSY] * 2
    assert router.asked.count("a") == 2
    assert router(1 + LONGEST_SILENCE) == (None, LATE)


def test_a_model_that_is_loaded_or_woken_counts_as_a_request(router):
    assert router(0, a="sleeping") == (0, "")
    assert router(2, a="awake") == (1, "")
    assert router(3 + STAMP_SECONDS)[0] is None
    assert router(1000, b="loading") == (1, "is loading a model")
    assert router(1002, b=3) == (3, "")
    assert "a" not in router.asked


def test_a_silent_server_is_at_work_and_then_hung_and_is_asked_only_once(
    server, monkeypatch, caplog
):
    monkeypatch.setattr(polling, "INTERVAL", 0.01)
    monkeypatch.setattr(polling, "TIMEOUT", 0.02)
    caplog.set_level("INFO")
    probes = load(recipe="vllm", url=server.url)
    server.answer = whole(VLLM)

    async def until(condition):
        async with asyncio.timeout(30):
            while not condition(probes.readings[0]):  # noqa: ASYNC110
                await asyncio.sleep(0.005)

    async def scenario():
        task = asyncio.create_task(probes.run())
        await until(lambda reading: reading.requests == 4)
        server.hangs = True
        await until(lambda _: server.hanging.is_set())
        await until(lambda reading: reading.problem == "is too busy to answer")
        asked = len(server.seen)
        monkeypatch.setattr(readings, "LONGEST_SILENCE", 0.1)
        await until(lambda reading: reading.requests is None)
        assert len(server.seen) == asked
        task.cancel()

    asyncio.run(scenario())
    assert "the server x does not answer in time" in caplog.text


def test_eagerness_ends_the_pause_and_readings_go_stale(server, monkeypatch):
    monkeypatch.setattr(polling, "INTERVAL", 3600)
    probes = load(recipe="llama-server", url=server.url)

    async def until(requests):
        server.answer = whole(LLAMA.replace(b" 2", b" %d" % (requests - 1)))
        async with asyncio.timeout(60):
            while probes.readings[0].requests != requests:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def scenario():
        polling = asyncio.create_task(probes.run())
        await until(3)
        probes.eager = True
        await until(4)
        await until(5)
        polling.cancel()

    assert probes.readings[0].problem == "has not answered yet"
    asyncio.run(scenario())
    (stale,) = probes.readings_at(time.monotonic() + polling.STALE_AFTER + 1)
    assert (stale.requests, stale.problem) == (None, "has not been asked lately")


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({}, "needs a url"),
        ({"recipe": "vlm"}, "did you mean 'vllm'"),
        ({"recipe": "vllm", "uri": ""}, "did you mean 'url'"),
        ({"recipe": "vllm", "url": "http://gpu.invalid"}, "url: must name this host"),
        ({"recipe": "vllm", "url": "http://192.0.2.1"}, "url: must name this host"),
        ({"recipe": "vllm", "url": "https://localhost"}, "url: must start with http://"),
        ({"recipe": "vllm", "url": "localhost:99999"}, "url: is not of the form"),
        ({"recipe": "vllm", "url": "http://a:b@localhost"}, "use token_file"),
        ({"recipe": "vllm", "token_file": "absent"}, "token_file: .*No such file"),
        ({"recipe": "vllm", "gauges": ["a{b}"]}, "gauges: .* not a metric's name"),
        ({"url": "localhost", "gauges": "a", "fields": "b"}, "either gauges"),
        ({"url": "localhost", "gauges": "a"}, "needs process"),
    ],
)
def test_a_wrong_table_is_refused_with_its_place(table, cause):
    with pytest.raises(InvalidInput, match=rf"^agent\.toml: probes\.x: .*{cause}"):
        load(**table)
