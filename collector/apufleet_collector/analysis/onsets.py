"""When a confirmed change began, and whether it came at once or little by little."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

# A slope over fewer runs cannot be told from a step and some noise.
_SHORTEST_RAMP = 8
# A fit that is worse by this many typical errors is about fifty times less likely.
_DOUBT = 4
_LEAST_ERROR = 0.002


class Onset(NamedTuple):
    gradual: bool
    # How many of the latest runs have the change: the best guess, then any other that fits.
    spans: tuple[int, ...]


def locate(runs: Sequence[float], shortest: int, longest: int) -> Onset:
    """Fit a step or a ramp to the runs, by least absolute error so that a spike cannot skew it."""
    spans = range(shortest, max(longest, shortest) + 1)
    steps = {span: _error(runs[:-span]) + _error(runs[-span:]) for span in spans}
    ramps = {span: _ramp_error(runs, span) for span in spans if span >= _SHORTEST_RAMP}
    best = min(steps.values())
    noise = max(median(abs(b - a) for a, b in pairwise(runs)), _LEAST_ERROR)
    # A step has a cause that can be named, so it gets the benefit of a little doubt.
    if ramps and min(ramps.values()) < best - noise:
        return Onset(True, (min(ramps, key=ramps.__getitem__),))
    plausible = (span for span in spans if steps[span] <= best + _DOUBT * noise)
    return Onset(False, tuple(sorted(plausible, key=steps.__getitem__)))


def _error(runs: Sequence[float]) -> float:
    level = median(runs)
    return sum(abs(each - level) for each in runs)


def _ramp_error(runs: Sequence[float], span: int) -> float:
    """Return the error of a fit that is level, then a straight line over the last `span` runs."""
    level = median(runs[:-span])
    rises = list(enumerate((each - level for each in runs[-span:]), start=1))
    slope = median(rise / at for at, rise in rises[span // 3 :])
    return _error(runs[:-span]) + sum(abs(rise - slope * at) for at, rise in rises)
