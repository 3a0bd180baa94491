"""Seeded runs of a benchmark on one host, and what `run` says of each beside those before it."""

import math
import random

from apufleet.policy import earlier_runs
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.comparison_pb2 import DIFFERENCE_FASTER, DIFFERENCE_SLOWER
from apufleet.v1.job_pb2 import Job
from tests.support.timed_cases import timed

CASES = 60


def make(draw, noise, shared=0.0, speeds=lambda _: 1):
    """`noise` is each case's own from run to run, and `shared` moves all of them together."""
    together, cases = draw.gauss(0, shared), []
    for number in range(CASES):
        seconds = math.exp(together + draw.gauss(0, noise)) / speeds(number)
        samples = [seconds * (1 + abs(draw.gauss(0, 0.01))) for _ in range(10)]
        cases.append(timed(f"m/{number}", 1 / min(samples)))
        cases[-1].measurements.add(name="best_time", value=min(samples), samples=samples)
    return earlier_runs.Run(Job(cases=cases), "r", "r", "r", Catalogue())


def moved(seed, earlier, noise, shared=0.0, speeds=lambda _: 1):
    """The numbers of the cases that are called slower or faster after so many earlier runs."""
    draw = random.Random(seed)
    history = [make(draw, noise, shared) for _ in range(earlier)]
    (found,) = earlier_runs.compare(make(draw, noise, shared, speeds), history).earlier
    kinds = (DIFFERENCE_SLOWER, DIFFERENCE_FASTER)
    return {int(case.case_id[2:]) for case in found.cases if case.difference in kinds}
