"""Runtimes that are a running server: a real llama-server, and stand-ins for the rest."""

import asyncio
import importlib
import json
import signal
from pathlib import Path

import pytest

from apufleet.v1 import health_pb2, job_pb2, result_pb2
from apufleet_agent.config.installation import BARE
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.doctor.servers import runtime_advice
from apufleet_agent.runtimes.launchers import RunningServer
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.runtimes.worker import SHARED_TOKEN, Worker
from apufleet_checks import steps, targets
from apufleet_checks.cases import Plan, Trial, Untestable
from apufleet_checks.llm import models
from apufleet_checks.llm.servers import ollama_store
from apufleet_checks.targets import Inventory
from tests.support.local_runs import cases_of, run_locally, verdicts_of
from tests.support.planted_llama import llama_folder
from tests.support.programs import free_port
from tests.support.stand_in_servers import LikeOllama, LikeVllm, asking
from tests.support.visited import Visited
from tests.support.waiting import wait_for

ANSWERS, PARALLEL, UNCHANGED = (f"llm/resident/{n}" for n in ("answers", "parallel", "unchanged"))
GENERATE, ON_OLLAMA = "llm-speed/resident/generate", "llm/moe-f16/parallel"


@pytest.fixture
def resident(start_server, tmp_path):
    """Starts the owner's llama-server, each time on the same port."""
    models.write(models.MODELS["dense-f16"], path := tmp_path / "chat.gguf")
    port, started = free_port(), []

    def resident(*more, **variables):
        for earlier in started:
            earlier.signal(signal.SIGKILL)
            earlier.process.wait()
        command = [llama_folder() / "llama-server", "-m", path, "--port", port, "--offline"]
        command += ["-c", 2048, "-np", 2, "-t", 1, "--device", "none", "--no-warmup", *more]
        started.append(start_server(port, "/health", command, **variables))
        return started[-1]

    return resident


def run_on(tmp_path, kind, url, *arguments):
    return run_locally(tmp_path, f"--{kind}", url, *arguments, python=None)[1]


@pytest.fixture
def outcome(tmp_path):
    """Runs one case in this process, which is far cheaper, and gives its verdict and message."""

    def outcome(case_id, device="cpu", chips=None, **config):
        launcher = RunningServer(RuntimeConfig(**config), tmp_path)
        launch = launcher.launch("", {}, tmp_path, f"{SHARED_TOKEN}-0")
        target = targets.load({"target": {**launch.target, **asyncio.run(launcher.settings())}})
        target.use_cache(tmp_path, 0)
        params = {"rounds": 1, "prompt": 32, "generate": 8, "steps": 2, "threads": 1}
        plan = Plan(params, device != "cpu", 1, host={"chips": chips or {}}, target=target)
        check, _, name = case_id.partition("/")
        module = importlib.import_module(BARE.code_of(check, launcher.config.provides)["module"])
        try:
            (opened,) = target.open_devices(device, plan, lambda: None)
        except Untestable as error:
            return f"ERROR {error}"
        (case,) = (each for each in module.cases(plan) if each.name == name)
        outcome.trial = Trial(plan, case_id, opened, lambda: None)
        return " ".join(steps._verdict_of(case, outcome.trial, opened))

    return outcome


def test_a_resident_passes_and_a_wrong_rope_warns_three_times(tmp_path, resident, outcome):
    server = resident(GGML_VK_DISABLE_F16="1", SECRET="hidden")
    job = run_on(tmp_path, "server", f"localhost:{server.port}/v1/")
    # This model has random weights and no stored answer, so two cases can tell nothing.
    others = {name: v for name, v in verdicts_of(job).items() if name[:3] == "llm" and v != "pass"}
    assert others == {PARALLEL: "skip", UNCHANGED: "skip"}
    assert "clock=server" in cases_of(job)[GENERATE]["definition"]
    components = job["attempts"][0]["fingerprint"]["components"]
    assert (components["model"], components["env.GGML_VK_DISABLE_F16"]) == ("chat.gguf", "1")
    assert "hidden" not in json.dumps(job)
    assert f'  server = "{server.url}"' in runtime_advice(Path("/"))
    assert outcome(ANSWERS, "gpu", server=server.url).startswith("ERROR the server runs on the CPU")
    verdicts = [outcome(UNCHANGED, server=server.url)[:4] for _ in range(3)]
    resident("--rope-freq-scale", "0.5", "--sleep-idle-seconds", 2)
    verdicts += [outcome(UNCHANGED, server=server.url)[:4] for _ in range(4)]
    assert verdicts == ["SKIP"] + ["PASS"] * 2 + ["WARN"] * 3 + ["PASS"]
    wait_for(lambda: server.call("/props")["is_sleeping"], "sleep")
    assert "is asleep" in outcome(ANSWERS, server=server.url)
    assert server.call("/props")["is_sleeping"]


@pytest.mark.parametrize(
    ("fault", "case", "words"),
    [
        ("swapped", PARALLEL, "FAIL a request got a number that only another request had"),
        ("nan", ANSWERS, "FAIL the log-probabilities of token 1 are not finite"),
        ("crash", PARALLEL, "FAIL crashed"),
        ("cached", "llm-speed/resident/prompt", "ERROR the server timed at most 1 of 32"),
    ],
)
def test_planted_faults_of_a_resident(outcome, fault, case, words):
    with LikeVllm(fault) as server:
        assert outcome(case, server=server.url).startswith(words)


def test_a_stream_is_timed_and_a_model_that_repeats_no_number_warns(outcome):
    with LikeVllm("no echo") as server:
        assert outcome(GENERATE, server=server.url).startswith("PASS")
        assert 0.3 < outcome.trial.measurements[0]["value"] * server.TOKEN_SECONDS < 1.5
        for server.fault, verdict in (("no echo", "WARN"), ("", "PASS"), ("no echo", "WARN")):
            assert outcome(PARALLEL, server=server.url).startswith(verdict)
    assert "nothing listens" in outcome(ANSWERS, server=server.url)


def test_a_token_is_sent_and_never_shown(tmp_path, outcome):
    (key := tmp_path / "key").write_text("sesame\n")
    with LikeVllm(token="sesame") as server:
        assert outcome(ANSWERS, server=server.url, token_file=str(key)).startswith("PASS")
        key.write_text("letmein")
        assert "Bearer [token]; name a" in outcome(ANSWERS, server=server.url, token_file=str(key))


def test_llama_swap_is_asked_only_for_what_is_running(outcome):
    with LikeVllm() as server:
        server.running = []
        assert "has no model loaded" in outcome(ANSWERS, server=server.url)
        server.running = ["coder"]
        assert "has coder and not chat" in outcome(ANSWERS, server=server.url, model="chat")
        assert outcome(ANSWERS, server=server.url).startswith("PASS")
    assert {body["model"] for body in server.bodies("/v1/completions")} == {"coder"}


def test_a_server_that_is_merely_busy_keeps_its_stack(tmp_path, monkeypatch):
    answers = [Inventory({"server": "vllm"}), Inventory({}, problem="is late", busy=True)]

    async def answer(worker, name, seconds):
        return answers.pop(0)._asdict() if name == "inventory" else {"variables": {}}

    monkeypatch.setattr(Worker, "answer", answer)
    with LikeVllm() as server:
        runtime = Runtime("chat", RuntimeConfig(server=server.url), tmp_path, tmp_path, "test")
        first, second = (asyncio.run(runtime.refresh()) for _ in range(2))
    assert (first, answers) == (second, [])


@pytest.mark.parametrize(
    ("fault", "everywhere", "words"),
    [
        ("", False, "PASS"),
        ("wrong", False, "it passes on the CPU, so the GPU"),
        ("crash", True, "it fails on the CPU too"),
        ("swapped", False, "FAIL a request got the answer to another"),
        ("fallback", False, "ERROR Ollama fell back to the CPU"),
        ("hang", False, "hung"),
    ],
)
def test_ollama_on_a_gpu_says_what_is_to_blame_and_is_left_as_it_was(
    tmp_path, outcome, fault, everywhere, words
):
    with LikeOllama(fault) as server:
        server.everywhere, server.most_loaded = everywhere, 1
        server.load("chat:latest", 4096)
        before = dict(server.loaded)
        if fault == "hang":
            arguments = ("llm", "--case", ON_OLLAMA, "--device", "gpu", "--timeout", "4s")
            (case,) = run_on(tmp_path, "ollama", server.url, *arguments)["cases"]
            assert (case["verdict"], case["message"][:4]) == ("VERDICT_FAIL", words)
        else:
            assert words in outcome(ON_OLLAMA, "gpu", ollama=server.url)
    assert (server.blobs, server.stored, server.loaded) == (set(), {}, before)


@pytest.mark.parametrize(("speed", "words"), [(400, "PASS"), (4000, "ERROR measured")])
def test_ollama_cannot_generate_faster_than_the_bus(outcome, monkeypatch, speed, words):
    # Half a gigabyte of zeros is not worth sending.
    monkeypatch.setattr(ollama_store, "upload", lambda *_: None)
    chips = {"0000:c5:00.0": {"gfx_target": "gfx1151", "memory_clock_hertz": 10**9}}
    with LikeOllama() as server:
        server.tokens_a_second = speed
        case = "llm-speed/llama-7b-4-layers/generate"
        assert outcome(case, "gpu", chips, ollama=server.url).startswith(words)


def test_our_requests_do_not_make_a_job_yield_and_a_users_does(tmp_path, fleet, resident):
    server = resident("--metrics")
    config = f'[runtimes.chat]\nserver = "{server.url}"\n{server.advised}'
    with Visited(fleet, tmp_path, config, server.process.pid) as it:
        job = it.submit("quick", "llm-speed", prompt="256", generate="200")
        job = it.client.wait(job, timeout=90)
        assert [each.outcome for each in job.attempts] == [job_pb2.ATTEMPT_OUTCOME_COMPLETED]
        timed = {case.conditions for case in job.cases if case.definition}
        assert timed == {result_pb2.CONDITIONS_RESIDENT}
        it.stays_free(1)
        assert it.client.host("a").health == health_pb2.HEALTH_HEALTHY
        it.reaches(job := it.submit("llm", rounds="1000"), PARALLEL)
        request = {"prompt": "hello", "n_predict": 1000, "ignore_eos": True, "n_probs": 100}
        with asking(server.url, "/completion", request):
            seconds, reason = it.seconds_to_yield(job)
        assert (reason, seconds < 3) == ("chat has requests", True)


def test_a_request_shows_in_its_connection_where_the_server_has_no_count(tmp_path, fleet):
    with (
        LikeVllm() as server,
        Visited(fleet, tmp_path, f'[runtimes.chat]\nserver = "{server.url}"') as it,
    ):
        # Each of these takes longer than a user's request needs to show.
        job = it.submit("llm-speed", generate="45", steps="12")
        wait_for(lambda: [b["max_tokens"] for b in server.bodies("/v1/comp")].count(45) > 1)
        assert [each.outcome for each in it.client.job(job).attempts] == [0]
        with asking(server.url, "/v1/completions", {"prompt": "a user's"}):
            seconds, reason = it.seconds_to_yield(job)
        assert (reason, seconds < 3) == ("chat has requests", True)
