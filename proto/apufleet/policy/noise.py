"""How far two timings of one case may differ by chance. Pure functions.

A step is the logarithm of the ratio of two speeds, so -0.03 is about 3 % slower. Two runs say less
than the series from which a collector makes its findings, and so the margins here are wider.
"""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import median, quantiles

from apufleet.v1.result_pb2 import BETTER_LOWER, CaseResult

# The measurement that carries a timing's samples, in seconds.
SAMPLED = "best_time"
# A run has about a hundred timings, and none of them should stray this far by chance.
_DEVIATIONS = 4.5
# The least margin of a case with no history, which narrows as it gains one. Heat alone has been
# seen to move a gfx1151's matrix products by a tenth and more.
_FIRST_MARGIN, _LEAST_MARGIN = 0.2, 0.07
# A loss of 28 %. Neither a case's odd jumps nor a lucky run excuse more.
MOST_FOR_JUMPS = 0.33
# A loss of 45 %. No history excuses more, or a halving that comes and goes would pass for noise.
_MOST_MARGIN = 0.6
_USUAL_SCATTER = _MOST_MARGIN / _DEVIATIONS
# A loss of 70 %, for a run whose timings all jump about, as on a CPU that is shared.
_NOISY_MARGIN = 1.2
# Fewer cases say too little of a run's scatter. More add little, and take long.
_FEWEST_CASES, _MOST_CASES = 8, 200
# The most scatter that is put down to noise where samples are even.
_CALM_SCATTER = 0.07
# One run may be this much noisier than the earlier ones were.
_NOISIER = 1.5
# For normal noise: from the median size of a step, and from the lowest quartile of the distances
# between steps, to their standard deviation. The second is Rousseeuw and Croux's Qn.
_MEDIAN_TO_DEVIATION, _QUARTILE_TO_DEVIATION = 1.4826, 2.2219


def step(old: CaseResult, new: CaseResult) -> float:
    """Return the step between two timed results, which is negative if the new one is slower."""
    was, now = old.measurements[0], new.measurements[0]
    return math.log(was.value / now.value if now.better == BETTER_LOWER else now.value / was.value)


def scatter(pairs: Sequence[tuple[CaseResult, CaseResult]]) -> float:
    """Estimate the noise between two runs from how unlike the steps of their timings are."""
    if len(pairs) < _FEWEST_CASES:
        return 0
    sample = pairs[:: math.ceil(len(pairs) / _MOST_CASES)]
    steps = [step(*pair) for pair in sample]
    distances = sorted(abs(one - other) for one, other in combinations(steps, 2))
    # An update can slow every case by another amount. Noise shows in uneven samples too, or in
    # steps that go both ways.
    uneven = quantiles((_within(*pair) for pair in sample), n=4)[-1]
    down, *_, up = quantiles(steps, n=6)
    most = min(max(_CALM_SCATTER, _DEVIATIONS * uneven, 2 * min(-down, up)), _USUAL_SCATTER)
    # Only uneven samples show more than that, and not where the whole run has moved.
    if abs(median(steps)) < _MOST_MARGIN / 2:
        most = max(most, _DEVIATIONS * uneven)
    return min(_QUARTILE_TO_DEVIATION * distances[len(distances) // 4], most)


def bounded(of_run: float, steps: Sequence[float]) -> float:
    """Limit `scatter` by all the cases' earlier steps. What exceeds those is change, not noise."""
    if len(steps) < _FEWEST_CASES:
        return of_run
    return min(of_run, _NOISIER * _MEDIAN_TO_DEVIATION * median(map(abs, steps)))


def margin(old: CaseResult, new: CaseResult, steps: Sequence[float], of_run: float) -> float:
    """Return the largest step that noise explains.

    `steps` are the case's earlier ones, each between two runs on one stack. `of_run` is `scatter`.
    """
    # A fault that came and went has left two steps, which are not noise.
    sizes = sorted(map(abs, steps))
    own = _MEDIAN_TO_DEVIATION * min(median(sizes), sizes[-3]) if len(sizes) > 2 else 0
    least = max(_FIRST_MARGIN / math.sqrt(1 + len(steps)), _LEAST_MARGIN)
    # Some timings have two levels, as by where a process's memory happens to lie.
    if len(sizes) > 2 and sizes[-3] < MOST_FOR_JUMPS:
        least = max(least, min(_NOISIER * sizes[-3], MOST_FOR_JUMPS))
    # A best sample that stands far from the rest of its own run may have been luck.
    luck = _unevenness(old if step(old, new) < 0 else new)
    most = max(_MOST_MARGIN, luck, min(_DEVIATIONS * of_run, _NOISY_MARGIN))
    return min(max(least, _DEVIATIONS * max(own, _within(old, new), of_run)), most)


def widened(usual: float, old: CaseResult, others: Sequence[CaseResult]) -> float:
    """Widen the margin for a loss by as much as `old` beat other timings on its own stack."""
    return max(usual, min(usual + lead(old, others), MOST_FOR_JUMPS))


def lead(timing: CaseResult, others: Sequence[CaseResult]) -> float:
    """Return the median step to a timing from others."""
    return median(step(each, timing) for each in others) if others else 0


def _within(old: CaseResult, new: CaseResult) -> float:
    return math.hypot(_unevenness(old), _unevenness(new))


def _unevenness(case: CaseResult) -> float:
    """Return how far a timing's usual sample is from its best one."""
    sampled = (each.samples for each in case.measurements if each.name == SAMPLED)
    samples = [each for each in next(sampled, ()) if 0 < each < math.inf]
    return math.log(median(samples)) - math.log(min(samples)) if samples else 0
