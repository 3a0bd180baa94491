"""The time and memory of whole suites on the CPU device, torch's import included."""

import json
import os
import statistics
import subprocess
import sys
import time
from subprocess import DEVNULL, PIPE

from tests.support.releases import first_release

RUNS = 5


def once(directory, suite, env=None):
    command = [sys.executable, "-m", "apufleet_agent", "run", suite, "--device", "cpu", "--json"]
    command += ["--python", sys.executable, "--state-dir", directory]
    started = time.monotonic()
    with subprocess.Popen(command, stdout=PIPE, stderr=DEVNULL, env=env) as agent:
        job = json.load(agent.stdout)
        # The peak of the largest process among it and all that it waited for: the worker.
        _, status, usage = os.wait4(agent.pid, 0)
    assert status == 0, job["reason"]
    return time.monotonic() - started, usage.ru_maxrss / 1024, len(job["cases"])


def run(fleet, report):
    released = first_release(fleet.directory / "released")
    for suite, limit, ratio in (("quick", 10, 1), ("correctness", 30, 1.35), ("benchmark", 60, 0)):
        ours, theirs = [], []
        for _ in range(RUNS):
            ours.append(once(fleet.directory, suite))
            if ratio:
                theirs.append(once(fleet.directory / "released", suite, released)[0])
        seconds, memory, cases = zip(*ours, strict=True)
        median = statistics.median(seconds)
        report.add(f"{suite}: cases", cases[0])
        report.add(f"{suite}: median of {RUNS} runs", median, "s", at_most=limit)
        if ratio:
            beside = median / statistics.median(theirs)
            report.add(f"{suite}: as a share of release 0.1.0's, in turns", beside, at_most=ratio)
        report.add(f"{suite}: peak memory", max(memory), "MiB", at_most=2048)
