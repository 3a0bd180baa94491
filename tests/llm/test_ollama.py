"""`llm` and `llm-speed` on a real Ollama, which must be left as it was."""

import hashlib
import os
import signal
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from apufleet.v1 import health_pb2, job_pb2, result_pb2
from apufleet_checks import marked
from apufleet_checks.llm import models
from tests.support.local_runs import cases_of, run_locally, verdicts_of
from tests.support.stand_in_servers import StandIn, asking
from tests.support.visited import Visited
from tests.support.waiting import wait_for

ONE, PARALLEL = "llm/dense-f16/plain", "llm/dense-f16/parallel"
OWNERS = "chat:latest"


def run_on(tmp_path, url, *arguments):
    return run_locally(tmp_path, "--ollama", url, *arguments, python=None)[1]


def add_owners(ollama, tmp_path, loaded=True):
    models.write(replace(models.SPEED_MODELS["small"], layers=2), path := tmp_path / "chat.gguf")
    digest = f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"
    ollama.call(f"/api/blobs/{digest}", path.read_bytes())
    creation = {"model": OWNERS, "files": {"chat.gguf": digest}, "stream": False}
    ollama.call("/api/create", creation | {"parameters": {"num_thread": 1}})
    if loaded:
        ollama.call("/api/generate", {"model": OWNERS, "keep_alive": "1h", "options": OPTIONS})


OPTIONS = {"num_ctx": 3072}


def state_of(ollama, home):
    """The files of its store, and the loaded models with their contexts."""
    # Unlike rglob, it passes over a folder that Ollama has just removed.
    files = {name for _, _, names in os.walk(home / ".ollama/models") for name in names}
    return files, {m["name"]: m["context_length"] for m in ollama.call("/api/ps")["models"]}


def runners(ollama):
    return marked.with_descendants([ollama.process.pid]) - {ollama.process.pid}


@pytest.mark.parametrize("cache", ["f16", "q8_0", "q4_0"])
def test_a_healthy_ollama_passes_beside_a_resident(tmp_path, start_ollama, cache):
    settings = {"OLLAMA_FLASH_ATTENTION": "1", "OLLAMA_KV_CACHE_TYPE": cache}
    ollama = start_ollama(OLLAMA_NUM_PARALLEL="4", **settings)
    add_owners(ollama, tmp_path)
    before, listed = state_of(ollama, tmp_path), ollama.call("/api/ps")
    job = run_on(tmp_path, ollama.url)
    verdicts = {name: v for name, v in verdicts_of(job).items() if name.startswith("llm")}
    assert (set(verdicts.values()), len(verdicts)) == ({"pass"}, 19), job["cases"]
    assert job["attempts"][0]["fingerprint"]["components"]["env.OLLAMA_KV_CACHE_TYPE"] == cache
    assert (state_of(ollama, tmp_path), ollama.call("/api/ps")) == (before, listed)


def test_repeated_runs_pass_on_one_stack_and_the_cpu_is_no_gpu(tmp_path, ollama):
    jobs = [run_on(tmp_path, ollama.url, "quick") for _ in range(int(os.getenv("RUNS", "3")))]
    assert {v for job in jobs for n, v in verdicts_of(job).items() if "llm" in n} == {"pass"}
    add_owners(ollama, tmp_path)
    jobs.append(run_on(tmp_path, ollama.url, "llm", "--case", ONE, "--device", "gpu"))
    assert "fell back to the CPU" in cases_of(jobs[-1])[ONE]["message"]
    assert len({job["attempts"][0]["fingerprint"]["digest"] for job in jobs}) == 1


class WrongRope(StandIn):
    """Passes requests on to Ollama, but has it load each model with another rope base."""

    def __init__(self, ollama, directory):
        super().__init__()
        self._ollama, self._path = ollama, directory / "damaged.gguf"

    def answer(self, path, body):
        if path.startswith("/api/blobs"):
            return 201, {}
        if path == "/api/create":
            name = body["model"].removeprefix("apufleet-").partition(":")[0]
            models.write(models.MODELS[name], self._path)
            right, wrong = (b"freq_base\6\0\0\0" + each for each in (b"\0@\x1cF", b"\0\xe0+F"))
            data = self._path.read_bytes().replace(right, wrong, 1)
            body["files"] = {"model.gguf": f"sha256:{hashlib.sha256(data).hexdigest()}"}
            self._ollama.call(f"/api/blobs/{body['files']['model.gguf']}", data)
        return 200, {} if path == "/api/delete" else self._ollama.call(path, body)


def test_a_wrong_rope_fails_dense_and_mixture_models(tmp_path, ollama):
    with WrongRope(ollama, tmp_path) as proxy:
        job = run_on(tmp_path, proxy.url, "llm", "--case", "llm/[dm]*-[fq][14][6_]*/plain")
    assert (set(verdicts_of(job).values()), len(job["cases"])) == ({"fail"}, 5), job["cases"]


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGSEGV, "crashed"), (signal.SIGSTOP, "hung")]
)
def test_a_runner_that_crashes_or_hangs_fails(tmp_path, ollama, number, words):
    def damage():
        wait_for(lambda: ollama.call("/api/ps")["models"], "a model")
        (runner,) = runners(ollama)
        wait_for(lambda: marked.cpu_seconds({runner}) > 0.5, "its requests")
        os.kill(runner, number)

    (thread := threading.Thread(target=damage)).start()
    arguments = ("--case", PARALLEL, "--param", "rounds=50", "--timeout", "30s")
    job = run_on(tmp_path, ollama.url, "llm", *arguments)
    thread.join()
    assert verdicts_of(job) == {PARALLEL: "fail"}, job["cases"]
    assert job["cases"][0]["message"].startswith(words)
    assert state_of(ollama, tmp_path) == (set(), {})


def test_a_resident_is_not_pushed_out_where_that_can_be_foreseen(tmp_path, start_ollama):
    ollama = start_ollama(OLLAMA_MAX_LOADED_MODELS="1")
    add_owners(ollama, tmp_path)
    before = runners(ollama)
    job = run_on(tmp_path, ollama.url, "llm", "--case", ONE)
    assert f"it would push {OWNERS} out" in cases_of(job)[ONE]["message"]
    assert runners(ollama) == before


def test_otherwise_it_is_loaded_again_and_spared_from_then_on(tmp_path, start_ollama):
    class Proxy(StandIn):
        def answer(self, path, body):
            if path.startswith("/api/blobs"):
                models.write(models.MODELS["dense-f16"], file := tmp_path / "model.gguf")
                return 201, ollama.call(path, file.read_bytes()) or {}
            return 200, {} if path == "/api/delete" else ollama.call(path, body)

    ollama = start_ollama(OLLAMA_MAX_LOADED_MODELS="1")
    add_owners(ollama, tmp_path)
    (before,) = ollama.call("/api/ps")["models"]
    # Behind it, Ollama's environment cannot be seen.
    with Proxy() as proxy:
        job = run_on(tmp_path, proxy.url, "llm", "--case", ONE, "--case", PARALLEL)
    assert verdicts_of(job) == {ONE: "pass", PARALLEL: "skip"}
    (after,) = ollama.call("/api/ps")["models"]
    assert after | {"expires_at": ""} == before | {"expires_at": ""}
    minutes = [int(each["expires_at"][14:16]) for each in (before, after)]
    assert (minutes[1] - minutes[0]) % 60 in (59, 0, 1)


@pytest.mark.parametrize("loaded", [True, False])
def test_the_owners_model_is_timed_as_it_is_found(tmp_path, ollama, loaded):
    add_owners(ollama, tmp_path, loaded)
    before = state_of(ollama, tmp_path), runners(ollama)
    Path(config := tmp_path / "a.toml").write_text(
        f'[runtimes.default]\nollama = "{ollama.url}"\nmodel = "chat"'
    )
    _, job = run_locally(tmp_path, "llm-speed", "--config", config, python=None)
    assert set(verdicts_of(job).values()) == {"pass"}, job["cases"]
    wait_for(lambda: (state_of(ollama, tmp_path), runners(ollama)) == before, timeout=5)


@pytest.mark.parametrize("polled", [True, False])
def test_a_job_yields_to_a_user_and_not_to_itself(tmp_path, fleet, ollama, polled):
    add_owners(ollama, tmp_path)
    before = state_of(ollama, tmp_path)
    config = f'[runtimes.chat]\nollama = "{ollama.url}"\n'
    config += f'model = "chat"\n{ollama.advised}' * polled
    with Visited(fleet, tmp_path, config, ollama.process.pid) as it:
        job = it.client.wait(it.submit("quick", "llm-speed", generate="64"), timeout=120)
        assert [each.outcome for each in job.attempts] == [job_pb2.ATTEMPT_OUTCOME_COMPLETED]
        timed = {case.conditions for case in job.cases if case.definition}
        assert timed == {result_pb2.CONDITIONS_RESIDENT}
        it.stays_free(3)
        assert it.client.host("a").health == health_pb2.HEALTH_HEALTHY
        it.reaches(job := it.submit("llm", rounds="1000"), PARALLEL)
        wait_for(lambda: len(runners(ollama)) == 2, "our runner")
        request = {"model": OWNERS, "prompt": "a" * 2900, "raw": True, "options": OPTIONS}
        with asking(ollama.url, "/api/generate", request):
            seconds, _ = it.seconds_to_yield(job)
        assert (seconds < 3, state_of(ollama, tmp_path)) == (True, before)


def test_a_request_under_way_shows_in_its_connection_alone(tmp_path, fleet, ollama):
    add_owners(ollama, tmp_path)
    with Visited(fleet, tmp_path, f'[runtimes.chat]\nollama = "{ollama.url}"') as it:
        it.reaches(job := it.submit("llm", rounds="1000"), PARALLEL)
        request = {"model": OWNERS, "prompt": "a" * 2900, "raw": True, "options": OPTIONS}
        with asking(ollama.url, "/api/generate", request):
            seconds, reason = it.seconds_to_yield(job)
    assert (reason, seconds < 3) == ("chat has requests", True)


def test_what_a_cancel_or_a_killed_agent_leaves_is_removed(tmp_path, fleet, ollama):
    collector = fleet.collector()
    agent = fleet.agent("a", collector, "--ollama", ollama.url, "--device", "cpu", python=None)

    def begin(client):
        spec = job_pb2.JobSpec(checks=["llm"], cases=[PARALLEL], params={"rounds": "1000"})
        (job,) = client.submit(spec, hosts=["a"])
        wait_for(lambda: state_of(ollama, tmp_path)[1], "our model to load")
        return job

    with collector.client() as client:
        client.cancel(begin(client).id)
        wait_for(lambda: state_of(ollama, tmp_path) == (set(), {}), "its removal", timeout=10)
        begin(client)
    agent.kill()
    collector.stop()
    assert state_of(ollama, tmp_path)[0]
    agent.start()
    wait_for(lambda: state_of(ollama, tmp_path) == (set(), {}), "its removal", timeout=10)
