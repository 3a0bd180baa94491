"""The `stress` check on real torch and real llama.cpp."""

from tests.support.local_runs import cases_of, run_locally, verdicts_of
from tests.support.planted import AFTER_MM, PlantedPython
from tests.support.planted_llama import llama_folder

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


def test_llama_cpp_is_burnt_in_too(tmp_path):
    options = ["--llama-cpp", llama_folder(), *chosen("load/01", "hot/*/prompt")]
    status, job = run_locally(tmp_path, *SHORT, *options, python=None)
    assert (status, list(cases_of(job))) == (
        0,
        ["stress/load/01", "stress/hot/llm-speed/small/prompt"],
    )
