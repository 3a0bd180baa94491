"""The time of `quick` and of `llm` on the CPU device, with llama.cpp and no torch."""

import json
import statistics
import subprocess
import sys
import time

from tests.support.planted_llama import llama_folder

RUNS = 5


def once(directory, *arguments):
    """Return the seconds that `apufleet-agent run` takes, and its cases."""
    command = [sys.executable, "-m", "apufleet_agent", "run", *arguments, "--device", "cpu"]
    command += ["--json", "--llama-cpp", llama_folder(), "--state-dir", directory]
    started = time.monotonic()
    done = subprocess.run(command, capture_output=True)
    seconds, job = time.monotonic() - started, json.loads(done.stdout)
    assert done.returncode == 0, job["reason"]
    return seconds, job["cases"]


def run(fleet, report):
    for name, limit in (("quick", 5), ("llm", 20)):
        seconds, cases = zip(*(once(fleet.directory, name) for _ in range(RUNS)), strict=True)
        report.add(f"{name} with llama.cpp: cases", len(cases[0]))
        median = statistics.median(seconds)
        report.add(f"{name} with llama.cpp: median of {RUNS} runs", median, "s", at_most=limit)
