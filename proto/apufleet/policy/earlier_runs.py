"""A run on one host against the runs before it, and which of those are worth keeping.

Each case is compared with its own latest result. So a short, narrow or broken run in between hides
nothing. One that was already failing or slow is compared with its last good result too, so that a
second bad run does not hide the first. Pure functions.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from statistics import median
from typing import NamedTuple

from apufleet import case_fields, case_ids, stacks
from apufleet.case_ids import is_occasional
from apufleet.policy import check_runs, comparison, noise
from apufleet.policy.comparison import Margin, is_tested, is_timed, key_of
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.comparison_pb2 import DIFFERENCE_SLOWER, EarlierRun, RunComparison
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import (
    CONDITIONS_DISTURBED,
    VERDICT_ERROR,
    VERDICT_FAIL,
    VERDICT_PASS,
    CaseResult,
)

# A case's id and device, and the variables that its job set.
_Key = tuple[str, str, str]
_Params = tuple[tuple[str, str], ...]
# Older timings say little of a case's noise today.
_TIMINGS_USED = 12
# These tell of the moment's load, or only that the doctor found nothing or could not look.
_REMARKS = ("probe/host", f"{case_ids.DOCTOR}no-findings", f"{case_ids.DOCTOR}not-examined")


@dataclass(eq=False)
class Run:
    job: Job
    # What tells its runtime from the host's others.
    runtime: str
    # Runtimes of one family stand in for each other until each has results, so that an upgrade
    # into a new folder is compared with the old one.
    family: str
    # The runtime's path, image or URL.
    location: str
    catalogue: Catalogue

    @functools.cached_property
    def cases(self) -> Mapping[_Key, CaseResult]:
        variables = functools.cache(functools.partial(check_runs.variant_of, self.job.spec))
        return {(case.id, case.device, variables(case.variant)): case for case in self.job.cases}

    @functools.cached_property
    def stack(self) -> tuple[str, str]:
        return self.location, stacks.of_job(self.job).digest

    @functools.cached_property
    def devices(self) -> str:
        """The kinds of device that it ran on, such as "gpu"."""
        used = {check_runs.kind_of(case.device) for case in self.job.cases if case.device}
        return ", ".join(sorted(used))

    def params(self, case: CaseResult) -> _Params:
        """Return the parameters of a case's check that the job changed."""
        return self._params.get((case.check, check_runs.kind_of(case.device)), ())

    @functools.cached_property
    def _params(self) -> Mapping[tuple[str, str], _Params]:
        tasks = check_runs.tasks(self.job.spec, self.catalogue)
        return {(t.place.check, t.place.device): tuple(sorted(t.params.items())) for t in tasks}

    def result(self, key: _Key, like: CaseResult) -> CaseResult | None:
        """Return a case's result. A stage or a doctor's rule that gave no trouble has passed."""
        if found := self.cases.get(key):
            return found
        if is_occasional(like.id) and self._got_past(key, like.check):
            return CaseResult(check=like.check, id=like.id, device=key[1], verdict=VERDICT_PASS)
        return None

    def _got_past(self, key: _Key, check: str) -> bool:
        case_id, device, variables = key
        here = [
            case
            for (_, on, under), case in self.cases.items()
            if under == variables and (not device or check_runs.covers(device, on))
        ]
        if case_id.startswith(case_ids.DOCTOR):
            rules = [case for case in here if case.id.startswith(case_ids.DOCTOR)]
            gaps = (case.details.get(case_fields.NOT_EXAMINED, "").split(", ") for case in rules)
            return bool(rules) and not self.job.spec.cases and all(case_id not in g for g in gaps)
        # These stages, and finding the interpreter, are the same for every check.
        opens = case_id.endswith("/open-device")
        shared = opens or case_id.endswith("/import-torch") or not device
        return any(
            is_tested(case)
            and not is_occasional(case.id)
            and (shared or case.check == check)
            and (case_fields.is_on_device(case) or not opens)
            for case in here
        )


class _Match(NamedTuple):
    run: Run
    case: CaseResult


# An earlier result, and the present one.
_Pair = tuple[_Match, CaseResult]


def compare(run: Run, newest_first: Sequence[Run]) -> RunComparison:
    """Say what has changed in a run since the host's earlier ones."""

    @functools.cache
    def told_slower(then: Run) -> set[tuple[str, str, str]]:
        found = _compare(then, newest_first[newest_first.index(then) + 1 :], lambda _: True)
        return set(map(key_of, slower(found)))

    return _compare(run, newest_first, lambda match: key_of(match.case) in told_slower(match.run))


def slower(found: RunComparison) -> list[CaseResult]:
    """List the timings that are called slower, in brief."""
    cases = (case for each in (*found.earlier, *found.still_worse) for case in each.cases)
    return [case.after for case in cases if case.difference == DIFFERENCE_SLOWER]


def _compare(
    run: Run, newest_first: Sequence[Run], was_slower: Callable[[_Match], bool]
) -> RunComparison:
    """`was_slower` is whether an earlier run called its own timing slower."""
    family = [each for each in newest_first if each.family == run.family]
    own = [each for each in family if each.runtime == run.runtime]
    # Another runtime that never started, such as a mistyped one, is nothing to compare with.
    related = [each for each in family if each in own or stacks.of_job(each.job).components]
    histories = [
        (case, list(_matches(run, key, case, own)) or list(_matches(run, key, case, related)))
        for key, case in {**dict(_mended(run, own or related)), **run.cases}.items()
        if case.id not in _REMARKS
    ]
    known = [(case, matches) for case, matches in histories if matches]
    latest = [(_choose(case, matches), case) for case, matches in known]
    steps = {id(case): list(_steps(case, matches)) for case, matches in known}
    scatter = comparison.scatter((match.case, case) for match, case in latest)
    scatter = noise.bounded(scatter, [each for of_case in steps.values() for each in of_case])

    timings = {id(case): _timings(case, matches)[:_TIMINGS_USED] for case, matches in known}

    def margin(old: CaseResult, case: CaseResult) -> float:
        usual = noise.margin(old, case, steps[id(case)], scatter)
        match = next((each for each in timings[id(case)] if each.case is old), None)
        others = _earlier_on_its_stack(old, timings[id(case)])
        if (step := noise.step(old, case)) < 0:
            return noise.widened(usual, old, others)
        # A loss that was put down to noise is not undone by a gain.
        if step > usual and match and others and not was_slower(match):
            return usual + max(-noise.lead(old, others), 0)
        return usual

    good = [(found, case) for case, matches in known if (found := _good(case, matches, margin))]
    earlier = _by_stack(run, latest, related, margin)
    # With no case in common, as when the GPU has gone, the stacks can still be compared.
    if related and not earlier:
        last = _against(run, (own or related)[0], [], margin)
        earlier = [last] if last.stack_changes else []
    return RunComparison(
        earlier=earlier,
        new_cases=len(histories) - len(known),
        still_worse=(each for each in _by_stack(run, good, related, margin) if each.cases),
    )


def by_worth(newest_first: Sequence[Run]) -> list[Run]:
    """Order runs by how much a later comparison would miss them, the most first.

    That is by how often their cases have run since. Among equals, a usual run beats an experiment.
    """
    since: Counter[object] = Counter()
    ranks = {}
    for run in newest_first:
        keys = [
            (run.runtime, key, run.params(case), case.conditions == CONDITIONS_DISTURBED)
            for key, case in run.cases.items()
            if is_tested(case)
        ]
        spec = run.job.spec
        repeats = min(map(since.__getitem__, keys), default=len(newest_first))
        ranks[run] = repeats, bool(spec.cases or spec.params or spec.env or spec.variants)
        since.update(keys)
    return sorted(newest_first, key=ranks.__getitem__)


def _mended(run: Run, earlier: Sequence[Run]) -> Iterator[tuple[_Key, CaseResult]]:
    """Yield a pass for each stage or doctor's rule that gave trouble last time, and now has not."""
    troubles = {
        key: case
        for each in earlier
        for key, case in each.cases.items()
        if case.verdict != VERDICT_PASS and is_occasional(case.id) and is_tested(case)
    }
    for key, case in troubles.items():
        last = next(filter(None, (each.result(key, case) for each in earlier)))
        if last.verdict != VERDICT_PASS and (now := run.result(key, case)):
            yield key, now


def _matches(run: Run, key: _Key, case: CaseResult, earlier: Sequence[Run]) -> Iterator[_Match]:
    """Yield a case's earlier results, from runs that asked the same of it."""
    for each in earlier:
        if not (result := each.result(key, case)):
            continue
        # A definition has all that sways a timing, whatever else the job chose.
        same = bool(case.definition) and case.definition == result.definition
        if same or is_occasional(case.id) or each.params(result) == run.params(case):
            yield _Match(each, result)


def _choose(case: CaseResult, matches: Sequence[_Match]) -> _Match:
    """Choose the latest result that tested the case. One that was not tested takes the latest."""
    tested = [each for each in matches if is_tested(each.case)]
    if not (tested and is_tested(case)):
        return matches[0]
    latest = tested[0]
    if is_timed(latest.case) and latest.case.conditions == CONDITIONS_DISTURBED:
        alike = (each for each in _timings(case, tested) if each.case.verdict == case.verdict)
        return next(alike, latest)
    return latest


def _timings(case: CaseResult, matches: Sequence[_Match]) -> list[_Match]:
    return [
        each
        for each in matches
        if each.case.definition == case.definition and is_timed(each.case)
        if each.case.conditions != CONDITIONS_DISTURBED
    ]


def _earlier_on_its_stack(timing: CaseResult, timings: Sequence[_Match]) -> list[CaseResult]:
    older = list(dropwhile(lambda each: each.case is not timing, timings))
    return [each.case for each in older[1:] if each.run.stack == older[0].run.stack]


def _steps(case: CaseResult, matches: Sequence[_Match]) -> Iterator[float]:
    for later, earlier in pairwise(
        _timings(case, matches)[:_TIMINGS_USED] if is_timed(case) else ()
    ):
        if later.run.stack == earlier.run.stack:
            yield noise.step(earlier.case, later.case)


def _good(case: CaseResult, matches: Sequence[_Match], margin: Margin) -> _Match | None:
    """Find the last good result of a case that had already broken or slowed, and still is so."""
    if case.verdict == VERDICT_FAIL:
        tested = [each for each in matches if is_tested(each.case)]
        worked = next((each for each in tested if each.case.verdict != VERDICT_FAIL), None)
        return worked if worked and worked is not tested[0] else None
    if case.verdict == VERDICT_ERROR:
        ran = next((each for each in matches if is_tested(each.case)), None)
        return ran if ran is not matches[0] else None
    if not is_timed(case) or case.conditions == CONDITIONS_DISTURBED:
        return None
    timings = _timings(case, matches)[:_TIMINGS_USED]

    def beats(good: _Match, later: CaseResult) -> bool:
        return noise.step(good.case, later) < -margin(good.case, case)

    for at, good in reversed(list(enumerate(timings))[1:]):
        # One timing that beat its own stack's previous one may have been luck.
        witnesses = [each for each in timings[at : at + 2] if each.run.stack == good.run.stack]
        # So may a stack's first timing, unless an update lies between or the loss is large.
        is_alone = not witnesses[1:] and good.run.stack == timings[at - 1].run.stack
        if is_alone and noise.step(good.case, case) > -noise.MOST_FOR_JUMPS:
            continue
        # A loss that came in small steps counts once it is large, in this run and the last.
        is_large = all(
            noise.step(good.case, each) < -noise.MOST_FOR_JUMPS for each in (case, timings[0].case)
        )
        since = timings[: 1 if is_large and not is_alone else at]
        if all(beats(each, case) for each in witnesses) and all(
            beats(good, each.case) for each in since
        ):
            return good
    return None


def _by_stack(
    run: Run, pairs: Sequence[_Pair], newest_first: Sequence[Run], margin: Margin
) -> list[EarlierRun]:
    """Compare the pairs, apart for each stack that their earlier results ran on."""
    groups: defaultdict[tuple[str, str], list[_Pair]] = defaultdict(list)
    for pair in pairs:
        groups[pair[0].run.stack].append(pair)
    latest = {
        min({match.run for match, _ in group}, key=newest_first.index): group
        for group in groups.values()
    }
    return [_against(run, each, latest[each], margin) for each in newest_first if each in latest]


def _against(run: Run, latest: Run, pairs: Sequence[_Pair], margin: Margin) -> EarlierRun:
    compared = comparison.compare_pairs(((match.case, case) for match, case in pairs), margin)
    before, after = (dict(stacks.of_job(each.job).components) for each in (latest, run))
    # A runtime that could not start has no stack to tell.
    changes = stacks.differences(before, after) if before and after else []
    differing = (case for case in compared.cases if case.difference)
    with_speeds = [case for case in compared.cases if case.HasField("change")]
    timed = [case for case in with_speeds if case.before.definition == case.after.definition]
    was, now = ({"location": each.location, "device": each.devices} for each in (latest, run))
    if pairs or not (latest.devices and run.devices):
        del was["device"], now["device"]
    return EarlierRun(
        job_id=latest.job.id,
        time=latest.job.ended_at,
        seed=latest.job.spec.seed,
        runs=len({latest, *(match.run for match, _ in pairs)}),
        stack_changes=[*stacks.differences(was, now), *changes],
        stack_unknown=not (before and after),
        cases=sorted(differing, key=lambda case: (case.difference, -abs(case.change))),
        compared=len(pairs),
        timed=len(timed),
        noise=median(case.noise for case in timed) if timed else 0,
        redefined=len(with_speeds) - len(timed),
    )
