"""The figures of `llm-speed` against those of a plain llama-bench, in turns."""

import json
import statistics
import subprocess

from apufleet_checks.llm import models
from tests.benchmarks.llm_suites import once
from tests.support.planted_llama import llama_folder

ROUNDS = 40
PHASES = ("prompt", "generate")


def ours(directory):
    return [case["measurements"][0]["value"] for case in once(directory, "llm-speed")[1]]


def theirs(model):
    command = [llama_folder() / "llama-bench", "-m", model, "-p", "32", "-n", "8", "-t", "1"]
    command += ["-fa", "1", "-mmp", "0", "-o", "json"]
    results = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return [result["samples_ts"] for result in results]


def run(fleet, report):
    models.write(models.SPEED_MODELS["small"], model := fleet.directory / "small.gguf")
    own, plain = [], []
    for turn in range(ROUNDS):
        # Each goes first as often as the other.
        plain += [theirs(model)] if turn % 2 else []
        own.append(ours(fleet.directory))
        plain += [] if turn % 2 else [theirs(model)]
    for index, phase in enumerate(PHASES):
        # The median of the pairs, since a neighbour can slow any one turn.
        pairs = [(mine[index], other[index]) for mine, other in zip(own, plain, strict=True)]
        report.add(f"{phase}: our figure", statistics.median(mine for mine, _ in pairs), "t/s")
        to_best, to_mean = (
            100 * (statistics.median(mine / of(samples) for mine, samples in pairs) - 1)
            for of in (max, statistics.mean)
        )
        report.add(f"{phase}: apart from llama-bench's best sample", abs(to_best), "%", at_most=3)
        report.add(f"{phase}: above llama-bench's mean", to_mean, "%")
