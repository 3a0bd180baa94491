"""False failures: `llm` on a healthy llama.cpp, a hundred times."""

from tests.support.local_runs import run_locally, verdicts_of
from tests.support.planted_llama import llama_folder

RUNS = 100


def run(fleet, report):
    troubles = count = 0
    for seed in range(RUNS):
        options = ("--llama-cpp", llama_folder(), "--seed", seed)
        _, job = run_locally(fleet.directory, "llm", *options, python=None)
        bad = [name for name, verdict in verdicts_of(job).items() if verdict != "pass"]
        troubles, count = troubles + len(bad), count + len(job["cases"])
        print(f"  seed {seed}: {job['reason'] if bad else 'passed'}", flush=True)
    report.add(f"cases in {RUNS} runs", count)
    report.add("cases that did not pass", troubles, at_most=0)
