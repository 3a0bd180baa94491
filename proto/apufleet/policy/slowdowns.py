"""Whether repeated timings show a loss of speed beyond a limit. Pure functions.

A level is the logarithm of a speed. Other work only ever slows a run, so each end of an interval
sets one side's fast runs against the other's median, and a few slow spikes can confirm nothing.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from apufleet.errors import InvalidInput
from apufleet.v1.qualification_pb2 import DECISION_GO, DECISION_NO_GO, DECISION_UNDECIDED, Decision

DEFAULT_LIMIT = 0.1
# Runs of each side that a speed needs to be cleared, and of the candidate for it to be refused.
RUNS_TO_CLEAR, RUNS_TO_REFUSE = 3, 5
_DEVIATIONS = 3
_LEAST_NOISE = 0.005
# For normal noise: from the median step between two runs to the deviation of one.
_STEP_TO_DEVIATION = 1.048


class Interval(NamedTuple):
    """Steps from the reference's level to the candidate's."""

    change: float
    low: float
    high: float


def check_limit(limit: float) -> float:
    if not 0 < limit < 1:
        raise InvalidInput("the most slowdown must be above 0 and below 100 %")
    return limit


def noise(series: Iterable[Sequence[float]]) -> float:
    """Estimate the deviation of one run from all of a host's series of levels."""
    steps = [abs(one - other) for levels in series for one, other in pairwise(levels)]
    return max(_STEP_TO_DEVIATION * median(steps or [0]), _LEAST_NOISE)


def interval(before: Sequence[float], after: Sequence[float], deviation: float) -> Interval:
    margin = _DEVIATIONS * deviation * math.sqrt((1 / len(before) + 1 / len(after)) / 2)
    return Interval(
        median(after) - median(before),
        median(after) - _fast(before) - margin,
        _fast(after) - median(before) + margin,
    )


def decide(found: Interval, limit: float) -> Decision.ValueType:
    """No-go if all of the interval is beyond the limit, and go if none of it is."""
    worst = math.log(1 - limit)
    if found.high < worst:
        return DECISION_NO_GO
    return DECISION_GO if found.low >= worst else DECISION_UNDECIDED


def decide_after(found: Interval, limit: float, before: int, after: int) -> Decision.ValueType:
    """As `decide`, if each side has had enough runs for that answer."""
    decision = decide(found, limit)
    if decision == DECISION_NO_GO and after >= RUNS_TO_REFUSE:
        return decision
    is_clear = decision == DECISION_GO and min(before, after) >= RUNS_TO_CLEAR
    return DECISION_GO if is_clear else DECISION_UNDECIDED


def _fast(levels: Sequence[float]) -> float:
    """The best of up to five runs, the second best of up to ten, and so on."""
    return sorted(levels, reverse=True)[(len(levels) - 1) // 5]
