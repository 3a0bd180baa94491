"""The `llm` check on a real llama.cpp, healthy and with planted faults."""

import os
import signal
from pathlib import Path

import pytest

from apufleet.v1 import health_pb2, job_pb2
from apufleet_checks import marked
from tests.support.engine import Engine
from tests.support.local_runs import cases_of, run_locally, verdicts_of
from tests.support.planted_llama import detached_launcher, llama_folder, planted
from tests.support.processes import ancestors, is_running
from tests.support.waiting import wait_for

ONE = "llm/dense-f16/flash"
RADEON = "Radeon 8060S Graphics (RADV GFX1151)"


def run_llm(tmp_path, folder, *arguments):
    return run_locally(tmp_path, "llm", "--llama-cpp", folder, *arguments, python=None)


def left_behind(directory):
    """Our programs have their scratch folder, below the state directory, in their arguments."""
    return marked.family(f"{directory}/cache/") | set(directory.glob("cache/*/apufleet-worker-*"))


def test_a_healthy_build_passes_the_default_suites_with_no_torch(tmp_path):
    env = {"LLAMA_ARG_ROPE_FREQ_BASE": "11000"}
    status, job = run_locally(tmp_path, "--llama-cpp", llama_folder().parent, python=None, env=env)
    checks = {case["check"] for case in job["cases"]}
    assert (status, checks) == (0, {"probe", "llm", "llm-speed"}), job["reason"]
    assert {v for name, v in verdicts_of(job).items() if name.startswith("llm")} == {"pass"}
    found = cases_of(job)
    assert "-fa off" in found["llm/moe-f16/no-flash"]["details"]["flags"]
    assert "q8_0" in found["llm/dense-f16/q8_0-cache"]["details"]["flags"]
    assert "torch" not in job["attempts"][0]["fingerprint"]["components"]
    assert not left_behind(tmp_path / "state")


@pytest.mark.parametrize(
    ("fault", "setup", "words"),
    [
        ("rope", "flash", "log-probabilities"),
        ("weights", "flash", "log-probabilities"),
        ("coarse cache", "flash", "log-probabilities"),
        ("stale micro-batch", "micro-batches", "log-probabilities"),
        ("swapped slots", "parallel", "got the answer to another"),
        ("crash", "flash", "crashed: llama-server died of SIGSEGV"),
    ],
)
def test_planted_damage_fails_dense_and_mixture_models(tmp_path, fault, setup, words):
    names = [f"llm/{model}/{setup}" for model in ("dense-f16", "moe-f16")]
    chosen = [word for name in names for word in ("--case", name)]
    status, job = run_llm(tmp_path, planted(tmp_path / "bin", fault), *chosen)
    assert (status, verdicts_of(job)) == (1, dict.fromkeys(names, "fail")), str(job["cases"])
    for case in job["cases"]:
        assert words in case["message"]
        assert f"--llama-cpp {tmp_path}/bin --case {case['id']}" in case["details"]["rerun"]


def test_a_server_that_loses_its_port_to_another_workers_is_started_again(tmp_path):
    _, job = run_llm(tmp_path, folder := planted(tmp_path / "bin", "port taken"), "--case", ONE)
    assert (verdicts_of(job), (folder / "lost").exists()) == ({ONE: "pass"}, True), job["reason"]


@pytest.mark.parametrize(
    ("fault", "name", "verdict"),
    [
        ("hang", ONE, "fail"),
        pytest.param("hang", "llm/moe-f16/flash", "fail", marks=pytest.mark.slow),
        ("compiling", ONE, "pass"),
    ],
)
def test_a_hang_fails_and_compiling_shaders_does_not(tmp_path, fault, name, verdict):
    # Half of the timeout is the stall limit, and the compiling takes longer than that.
    folder = planted(tmp_path / "bin", fault)
    _, job = run_llm(tmp_path, folder, "--case", name, "--timeout", "9s")
    assert verdicts_of(job) == {name: verdict}
    assert cases_of(job)[name].get("message", "").startswith("hung") == (fault == "hang")
    assert not left_behind(tmp_path / "state")


@pytest.mark.parametrize(
    ("planting", "verdict", "words"),
    [
        ({"fault": ""}, "pass", ""),
        ({"fault": "rope", "on_cpu": False}, "fail", "it passes on the CPU, so the GPU"),
        ({"fault": "crash", "on_cpu": False}, "fail", "it passes on the CPU, so the GPU"),
        ({"fault": "rope"}, "fail", "it fails on the CPU too"),
        ({"fault": "system config"}, "error", "the settings in /etc/llama.cpp/config.ini may"),
        ({"fault": "api key"}, "error", "gives it an API key"),
        ({"fault": "fallback"}, "error", "fell back from Vulkan0 to the CPU"),
        ({"fault": "", "gpu": "llvmpipe (LLVM 20.1.8, 256 bits)"}, "error", "which is the CPU"),
        ({"fault": "", "gpu": ""}, "error", "llama.cpp sees no GPU"),
    ],
)
def test_on_a_gpu_it_says_what_is_to_blame_and_never_takes_the_cpu(
    tmp_path, planting, verdict, words
):
    folder = planted(tmp_path / "bin", **{"gpu": RADEON, **planting})
    _, job = run_llm(tmp_path, folder, "--case", ONE, "--device", "gpu")
    ((_, found),), (case,) = verdicts_of(job).items(), job["cases"]
    assert (found, words in case.get("message", "")) == (verdict, True), case


def test_the_users_own_settings_for_llama_cpp_are_left_out(tmp_path):
    (config := tmp_path / "config/llama.cpp/config.ini").parent.mkdir(parents=True)
    config.write_text("rope-freq-base = 11000\n")
    options = ["--llama-cpp", planted(tmp_path / "bin", ""), "--case", ONE]
    env = {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    _, job = run_locally(tmp_path, "llm", *options, python=None, env=env)
    assert (verdicts_of(job), config.exists()) == ({ONE: "pass"}, True)


@pytest.fixture(params=["host", "launcher", "image"])
def place(request, tmp_path):
    """The lines of a runtime that say where its programs run."""
    engine = Engine(tmp_path / "engine")
    engine.add_image("llama", "sha256:1", PATH="/usr/bin", LLAMA_ARG_ROPE_FREQ_BASE="11000")
    yield {
        "host": "",
        "launcher": f'launcher = ["{detached_launcher(tmp_path)}"]',
        "image": f'engine = "{engine.path}"\nimage = "llama"',
    }[request.param]
    containers = engine.containers()
    engine.close()
    assert not containers


def test_through_a_collector_nothing_outlives_a_cancel_or_the_agent(tmp_path, fleet, place):
    folder, config = planted(tmp_path / "bin", "hang"), tmp_path / "agent.toml"
    config.write_text(
        f'device = "cpu"\n[runtimes.good]\nllama_cpp = "{llama_folder()}"\n{place}\n'
        f'[runtimes.bad]\nllama_cpp = "{folder}"\n{place}\n'
    )
    collector = fleet.collector()
    agent = fleet.agent("halo", collector, "--config", config, python=None)

    def hang(client):
        (folder / "asked").unlink(missing_ok=True)
        (job,) = client.submit(job_pb2.JobSpec(checks=["llm"], runtime="bad"), hosts=["halo"])
        return job, int(wait_for(lambda: _text(folder / "asked"), "the server to be asked"))

    done = collector.cli("submit", "llm", "--case", ONE, "--host", "halo", "--wait")
    assert done.returncode == 0, done.stdout
    with collector.client() as client:
        job, server = hang(client)
        assert (agent.process.pid in ancestors(server)) == (not place)
        client.cancel(job.id)
        wait_for(lambda: not left_behind(agent.state_dir), "the programs to go")
        assert not is_running(server)
        _, server = hang(client)
        agent.kill()
        wait_for(lambda: not marked.family(f"{agent.state_dir}/cache/"), "the programs to go")


def test_a_server_that_someone_kills_is_no_failure(tmp_path, fleet):
    folder, collector = planted(tmp_path / "bin", "hang"), fleet.collector()
    fleet.agent("halo", collector, "--llama-cpp", folder, "--device", "cpu", python=None)
    with collector.client() as client:
        (job,) = client.submit(job_pb2.JobSpec(checks=["llm"]), hosts=["halo"])
        os.kill(int(wait_for(lambda: _text(folder / "asked"), "a request")), signal.SIGKILL)
        outcome = wait_for(lambda: client.job(job.id).attempts[0].outcome, "the attempt to end")
        assert (outcome, client.job(job.id).tally.failed) == (job_pb2.ATTEMPT_OUTCOME_LOST, 0)


def test_quick_makes_a_host_with_no_torch_healthy(fleet):
    collector = fleet.collector()
    fleet.agent("halo", collector, "--llama-cpp", llama_folder(), "--device", "cpu", python=None)
    done = collector.cli("submit", "quick", "llm-speed", "--host", "halo", "--wait")
    assert (done.returncode, "llm-speed" in done.stdout) == (0, True), done.stdout
    with collector.client() as client:
        assert client.host("halo").health == health_pb2.HEALTH_HEALTHY
    refused = collector.cli("submit", "numerics", "--host", "halo")
    assert "numerics needs torch, and runtime default provides llama.cpp" in refused.stderr


def _text(path: Path):
    return path.exists() and path.read_text()
