"""One series against its own history, judged a run at a time.

A speed here is the logarithm of a throughput, or minus that of a time. So more is always better,
and a difference of 0.03 is about 3 %.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple, TypeAlias

from apufleet_collector.analysis import onsets

Status: TypeAlias = Literal["learning", "steady", "suspected", "slower", "faster"]
Change: TypeAlias = Literal["regression", "improvement", "drift"]
Ending: TypeAlias = Literal["recovered", "adopted"]

# Fewer runs than this say too little about their own spread.
RUNS_NEEDED = 5
# A suspicion and its two reruns. Two slow spikes in a row happen; three almost never do.
CONFIRMING_RUNS = 3
# Smaller changes are within what cooling and the room's temperature do to a healthy host.
MINIMUM_EFFECT = 0.03
# The baseline is the median of this many first runs, and then stays, or it would follow a drift.
_ANCHOR_RUNS = 40
_WINDOW = 60
# The minimum effect rises by this much for each point of spread above that of a quiet host.
_STEP_SPREADS = 3.7
_QUIET_SPREAD = 0.0115
_DRIFT_RUNS = 15
_DRIFT_SPREADS = 2.0
# An improvement that has lasted this long is the new baseline, so that its loss is a regression.
_LASTING = 10
_TAIL = 20
_MAD_TO_DEVIATION = 1.4826


class Track(NamedTuple):
    status: Status = "learning"
    # Runs since the baseline began.
    runs: int = 0
    baseline: float | None = None
    # The latest runs that belong with the baseline.
    usual: tuple[float, ...] = ()
    # The latest runs since a change was confirmed.
    changed: tuple[float, ...] = ()

    @property
    def latest(self) -> tuple[float, ...]:
        return (self.changed or self.usual)[-CONFIRMING_RUNS:]

    @property
    def level(self) -> float:
        return median(self.latest)


class Judgement(NamedTuple):
    track: Track
    # Whether another run soon would settle a question.
    wants_rerun: bool = False
    # A change that this run confirms, and the level that it left.
    change: Change | None = None
    onset: onsets.Onset | None = None
    left: float | None = None
    # Why the change that was confirmed earlier is over.
    ending: Ending | None = None


def speed(value: float, higher_is_better: bool) -> float:
    return math.log(value) if higher_is_better else -math.log(value)


def value_of(speed: float, higher_is_better: bool) -> float:
    return math.exp(speed if higher_is_better else -speed)


def judge(track: Track, run: float) -> Judgement:
    if track.baseline is None:
        return Judgement(_begin((*track.usual, run)))
    if track.changed:
        return _while_changed(track, track.baseline, run)
    return _while_steady(track, track.baseline, run)


def adopt(track: Track) -> Track:
    """Restart the baseline from the runs since the change, so that no run goes unjudged."""
    if not track.changed or track.baseline is None:
        return track
    # A few older runs, moved to the new level, stand in for the spread.
    shift = track.level - track.baseline
    settled = track.changed[-_LASTING:] if track.status == "faster" else track.latest
    return _begin((*(each + shift for each in track.usual[-RUNS_NEEDED:]), *settled))


def minimum_effect(runs: Sequence[float]) -> float:
    """Return the smallest step that counts as a change after these runs."""
    return MINIMUM_EFFECT + _STEP_SPREADS * max(_spread(runs) - _QUIET_SPREAD, 0)


def _begin(runs: tuple[float, ...]) -> Track:
    if len(runs) < RUNS_NEEDED:
        return Track("learning", len(runs), None, runs)
    return Track("steady", len(runs), median(runs), runs)


def _while_steady(track: Track, baseline: float, run: float) -> Judgement:
    runs, count = (*track.usual, run)[-_WINDOW:], track.runs + 1
    # The latest runs stay out of the baseline until it is clear that they belong to it.
    before = runs[: max(len(runs) - CONFIRMING_RUNS, RUNS_NEEDED)]
    if count <= _ANCHOR_RUNS + CONFIRMING_RUNS:
        baseline = median(before)
    steady = Track("steady", count, baseline, runs)
    if abs(run - baseline) < MINIMUM_EFFECT / 2:
        return Judgement(steady)
    effect, sign = minimum_effect(before), math.copysign(1, run - baseline)
    gaps = [sign * (each - baseline) for each in runs]
    streak = _streak(gaps[len(before) :], effect / 2)

    drifted = _has_drifted(gaps, baseline - median(runs[:_DRIFT_RUNS]), count, sign)
    stepped = streak == CONFIRMING_RUNS and _is_step(gaps[-streak:], effect)
    if stepped or (drifted and track.status == "suspected"):
        onset = onsets.locate(runs, CONFIRMING_RUNS, len(runs) - RUNS_NEEDED)
        span = onset.spans[0]
        status: Status = "faster" if sign > 0 else "slower"
        changed = runs[-min(span, _LASTING - CONFIRMING_RUNS) :]
        change: Change = "improvement" if sign > 0 else "drift" if onset.gradual else "regression"
        after = Track(status, count, baseline, runs[:-span], changed)
        return Judgement(after, change=change, onset=onset, left=baseline)
    if drifted or (0 < streak < CONFIRMING_RUNS and max(gaps[-streak:]) > effect):
        return Judgement(steady._replace(status="suspected"), wants_rerun=True)
    return Judgement(steady)


def _while_changed(track: Track, baseline: float, run: float) -> Judgement:
    runs = (*track.changed, run)[-_TAIL:]
    track = track._replace(changed=runs)
    effect = minimum_effect(track.usual)
    sign = -1 if track.status == "slower" else 1
    gaps = [sign * (each - baseline) for each in runs]
    # A run is back if it is nearer the baseline than the new level. A small change takes more runs
    # to tell, or noise would end it and begin it again.
    size = max(median(gaps[: max(len(gaps) // 2, CONFIRMING_RUNS)]), MINIMUM_EFFECT)
    line = min(0.4 * size, 0.6 * effect)
    needed = min(max(math.ceil((8 * _spread(track.usual) / size) ** 2), CONFIRMING_RUNS), _TAIL - 5)
    back = _streak([-gap for gap in gaps], -line)
    if back >= needed or (CONFIRMING_RUNS < needed < len(gaps) and median(gaps[-needed:]) < line):
        return _replayed(Track("steady", track.runs, baseline, track.usual), runs, "recovered")
    # A further fall has a cause of its own, and must not hide behind the first change.
    level = median(runs[:-CONFIRMING_RUNS][-_LASTING:])
    drops = [level - each for each in runs[CONFIRMING_RUNS:][-CONFIRMING_RUNS:]]
    falling = _streak(drops, 2 * effect)
    if falling == CONFIRMING_RUNS and track.status == "faster":
        return _replayed(adopt(track._replace(changed=runs[:-falling])), runs, "adopted")
    if falling == CONFIRMING_RUNS:
        fallen, onset = track._replace(changed=runs[-falling:]), onsets.Onset(False, (falling,))
        return Judgement(fallen, change="regression", onset=onset, left=level)
    if falling or (back and needed == CONFIRMING_RUNS):
        return Judgement(track, wants_rerun=True)
    if track.status == "faster" and len(runs) >= _LASTING:
        return Judgement(adopt(track), ending="adopted")
    return Judgement(track)


def _replayed(track: Track, runs: Sequence[float], ending: Ending) -> Judgement:
    """Judge the last runs again, since the runs that end one change may start another."""
    judgement = Judgement(track)
    for each in runs[-CONFIRMING_RUNS:]:
        judgement = judge(judgement.track, each)
    return judgement._replace(ending=ending)


def _streak(gaps: Sequence[float], least: float) -> int:
    """Count the consecutive gaps at the end that are above `least`."""
    return next((count for count, gap in enumerate(reversed(gaps)) if gap <= least), len(gaps))


def _is_step(gaps: Sequence[float], effect: float) -> bool:
    """Tell a step from spikes. Runs at a new level agree; others count only if all are far."""
    agree = max(gaps) - min(gaps) < 1.5 * effect
    return min(gaps) > effect or (agree and sum(gaps) / len(gaps) > effect)


def _has_drifted(gaps: Sequence[float], lead: float, count: int, sign: float) -> bool:
    """Whether the median of many runs has moved, which noise hides from any three of them.

    `lead` is how far the baseline lies from the first runs, which it has left if a drift began
    before the baseline was fixed.
    """
    if count < 2 * _DRIFT_RUNS:
        return False
    moved = median(gaps[-_DRIFT_RUNS:]) + (sign * lead if count <= _WINDOW else 0)
    if moved <= MINIMUM_EFFECT:
        return False
    # From one run to the next, so that the drift itself does not count as noise.
    steps = [later - earlier for earlier, later in pairwise(gaps)]
    return moved > _DRIFT_SPREADS * _spread(steps) / math.sqrt(2)


def _spread(runs: Sequence[float]) -> float:
    """Return a standard deviation that ignores spikes, and errs high while there are few runs."""
    centre = median(runs)
    gaps = [abs(each - centre) for each in runs]
    # The median gap alone would do, but from 30 runs it is off by a fifth.
    cut = 4 * _MAD_TO_DEVIATION * median(gaps)
    kept = [gap for gap in gaps if gap <= cut]
    deviation = math.sqrt(sum(gap * gap for gap in kept) / max(len(kept) - 1, 1))
    return deviation * (1 + (7 / len(runs)) ** 2)
