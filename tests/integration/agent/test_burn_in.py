"""The `stress` check on real torch and real llama.cpp."""

from types import SimpleNamespace

import pytest

from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_PASS
from apufleet_agent.simulation import SimulatedHost
from apufleet_checks import stress
from tests.support.fleet import run
from tests.support.local_runs import cases_of, run_locally, verdicts_of
from tests.support.planted import AFTER_MM, PlantedPython
from tests.support.planted_llama import llama_folder
from tests.support.waiting import wait_for

SHORT = ("burn-in", "--param", "duration=6s", "--param", "span=16MiB")


def chosen(*patterns):
    return [word for each in patterns for word in ("--case", each)]


def test_the_memory_the_load_and_a_benchmark_cold_and_hot(tmp_path):
    cases = chosen("matmul/fp32/128", "stress/memory", "load/12", "hot/matmul/fp32/128")
    status, job = run_locally(tmp_path, *SHORT, *cases, root="/")
    hot, load = "stress/hot/matmul/fp32/128", "stress/load/12"
    names = ["matmul/fp32/128", "stress/memory/cold", load, hot, "stress/memory/hot"]
    assert (status, verdicts_of(job)) == (0, dict.fromkeys(names, "pass"))
    found = cases_of(job)
    assert found[hot]["definition"] == found["matmul/fp32/128"]["definition"]
    assert found[load]["seconds"] > 0.5


def test_a_fault_that_comes_only_under_load_fails_it(tmp_path):
    fault = "import itertools; calls = itertools.count()\n" + AFTER_MM % "out += next(calls) > 20"
    python = PlantedPython(tmp_path / "stack", fault)
    status, job = run_locally(tmp_path, *SHORT, *chosen("load/01"), python=python)
    assert (status, job["reason"][:21]) == (1, "stress/load/01: soak/")


def test_memory_that_could_not_be_filled_is_no_pass(tmp_path):
    fault = """
def full(): raise torch.OutOfMemoryError("HIP out of memory")
before("empty", full, lambda *sizes: sizes and isinstance(sizes[0], int) and sizes[0] >= 1 << 21)
"""
    python = PlantedPython(tmp_path / "stack", fault)
    status, job = run_locally(tmp_path, "stress", *chosen("memory/cold"), python=python, root="/")
    assert "out of memory" in job["reason"]
    assert (status, verdicts_of(job)) == (3, {"stress/memory/cold": "error"})


def test_with_no_torch_the_budget_on_record_is_the_hosts_and_not_the_gpus(tmp_path):
    host = SimulatedHost(tmp_path / "root")
    for pool in ("vram", "gtt"):
        host.gpu.write(f"mem_info_{pool}_total", 512 << 20)
        host.gpu.write(f"mem_info_{pool}_used", 0)
    options = ["--llama-cpp", llama_folder(), "--device", "cpu", *chosen("memory/cold")]
    _, job = run_locally(tmp_path, *SHORT, *options, python=None, root=host.root)
    assert int(job["attempts"][0]["environments"][0]["memory_budget"]) > 512 << 20


def test_llama_cpp_is_burnt_in_too(tmp_path):
    options = ["--llama-cpp", llama_folder(), *chosen("load/01", "hot/*/prompt", "memory/cold")]
    status, job = run_locally(tmp_path, *SHORT, *options, python=None, root="/")
    assert (status, list(cases_of(job))) == (
        0,
        ["stress/memory/cold", "stress/load/01", "stress/hot/llm-speed/small/prompt"],
    )
    assert job["cases"][0]["message"].startswith("16 MiB kept their patterns")


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["hold", "heat"])
def test_it_is_resumed_after_a_break_but_cannot_pass_after_overheating(fleet, tmp_path, cause):
    host, collector = SimulatedHost(tmp_path / "root"), fleet.collector()
    python = PlantedPython(tmp_path / "stack", "before('softmax', wait_for_gate)")
    agent = fleet.agent("a", collector, root=host.root, python=python)
    with collector.client() as client:
        [job] = client.submit(
            "stress", hosts="a", now=True, params={"duration": "2s"}, cases="load"
        )
        wait_for(python.reached, "the load")
        if cause == "heat":
            host.gpu.set_load(busy=99, celsius=104, watts=120, megahertz=2800)
        else:
            run("apufleet-agent", "hold", "--state-dir", agent.state_dir, "--", "true")
        wait_for(lambda: client.job(job).attempts[0].outcome, "the break")
        host.gpu.set_load(busy=0, celsius=50, watts=9, megahertz=600)
        python.open_gate()
        job = client.wait(job, timeout=140)
    assert (len(job.cases), len(job.attempts)) == (12 + (cause == "heat"), 2)
    assert job.verdict == (VERDICT_ERROR if cause == "heat" else VERDICT_PASS)
    assert ("too hot" in job.reason) == (cause == "heat")


def test_a_soak_case_that_is_skipped_does_not_lengthen_the_load(monkeypatch):
    now = [0.0]

    def half_of_it(_, borrowed, turn):
        now[0] += borrowed / 2 + 0.01
        return True

    monkeypatch.setattr(stress.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(stress, "_borrow", lambda plan, check, duration: [duration])
    monkeypatch.setattr(stress, "_run", half_of_it)
    plan = SimpleNamespace(params={"duration": 1200})
    stress._Load(plan)._heat(SimpleNamespace(plan=plan, device=SimpleNamespace(name="cpu")), 100)
    assert now[0] == pytest.approx(100, abs=0.1)
