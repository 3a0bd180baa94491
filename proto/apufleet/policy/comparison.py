"""Two sets of results, case by case: which pair up, what changed, and what to beware of."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from apufleet import case_fields, case_ids, known_issues, stacks
from apufleet.policy import noise
from apufleet.v1 import comparison_pb2, result_pb2
from apufleet.v1.comparison_pb2 import CaseComparison, CompareResponse, Difference, Subject
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import (
    BETTER_LOWER,
    VERDICT_FAIL,
    VERDICT_PASS,
    VERDICT_WARN,
    CaseResult,
)
from apufleet.verdicts import KNOWN_FAULT, tally

T = TypeVar("T")
Pair = tuple[CaseResult | None, CaseResult | None]
# The largest step between two timings that noise explains.
Margin = Callable[[CaseResult, CaseResult], float]

# The cleanest first.
_CONDITIONS = {
    result_pb2.CONDITIONS_CLEAN: "on an idle host",
    result_pb2.CONDITIONS_RESIDENT: "beside a loaded model",
    result_pb2.CONDITIONS_UNWATCHED: "while other work could go unseen",
    result_pb2.CONDITIONS_DISTURBED: "while other work was using the host",
}
_CONTENDED = (result_pb2.CONDITIONS_UNWATCHED, result_pb2.CONDITIONS_DISTURBED)
_NO_DIFFERENCE = comparison_pb2.DIFFERENCE_UNSPECIFIED
# The whole message stays with the job.
_MESSAGE_LENGTH = 1000
# Far beyond any real figure, and near enough that the ratio of any two is finite.
_LEAST, _MOST = 1e-100, 1e100


class Side(NamedTuple):
    """One of the two sets of results, and the stack that it ran on."""

    subject: Subject
    components: Mapping[str, str]
    cases: Sequence[CaseResult]


def with_variables(components: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """Add a job's own variables, which are as much a part of what it ran on as its runtime's."""
    merged = {**components, **{f"env.{name}": value for name, value in env.items()}}
    return {name: value for name, value in merged.items() if value}


def side_of(jobs: Sequence[Job]) -> Side:
    """Make a side of one runtime's jobs, which come newest first. Only the latest stack counts."""

    def stack(job: Job) -> dict[str, str]:
        return with_variables(stacks.of_job(job).components, job.spec.env)

    first = jobs[0]
    alike = [job for job in jobs if stack(job) == stack(first)]
    job_id = first.id if len(alike) == 1 else ""
    subject = Subject(job_id=job_id, host=first.host, runtime=first.spec.runtime)
    return Side(subject, stack(first), latest(job.cases for job in alike))


def compare_sides(before: Side, after: Side, patterns: Sequence[str] = ()) -> CompareResponse:
    """Compare the stacks, and the cases that match one of the patterns if there are any."""
    old, new = (
        [case for case in side.cases if case_ids.matches(case.id, patterns)]
        for side in (before, after)
    )
    response = compare(old, new)
    response.before.CopyFrom(before.subject)
    response.after.CopyFrom(after.subject)
    response.stack_changes.extend(stacks.differences(before.components, after.components))
    return response


def latest(runs: Iterable[Sequence[CaseResult]]) -> list[CaseResult]:
    """Return the latest result of each case, from runs that come newest first.

    An older timing stands in for a contended one, but never for a failure or a different verdict.
    """
    chosen: dict[tuple[str, str, str], CaseResult] = {}
    checks_run: set[tuple[str, str]] = set()
    for run in runs:
        for case in run:
            if case_ids.is_stage(case.id) and _step(case) in checks_run:
                continue
            newer = chosen.setdefault((case.id, case.device, _variant(case)), case)
            if _is_cleaner(case, newer):
                chosen[case.id, case.device, _variant(case)] = case
        checks_run.update(map(_step, run))
    return list(chosen.values())


def compare(before: Sequence[CaseResult], after: Sequence[CaseResult]) -> CompareResponse:
    """Pair up two sets of results, and fill in the response's `cases` and `unchanged`."""
    pairs = list(_pairs(before, after))
    return compare_pairs(pairs, functools.partial(noise.margin, steps=(), of_run=scatter(pairs)))


def scatter(pairs: Iterable[Pair]) -> float:
    """Estimate the noise between two runs from the pairs that timed the same work."""
    return noise.scatter(
        [
            (old, new)
            for old, new in pairs
            if old and new and is_timed(old) and is_timed(new) and _is_same_work(old, new)
        ]
    )


def compare_pairs(pairs: Iterable[Pair], margin: Margin) -> CompareResponse:
    """Compare results that are already paired."""
    listed, unchanged = [], []
    for old, new in pairs:
        if old and new and _is_the_same(old, new):
            unchanged.append(old.verdict)
            continue
        listed.append(found := _comparison(old, new))
        if old and new and found.HasField("change"):
            step, most = noise.step(old, new), margin(old, new)
            found.noise = 1 - math.exp(-most)
            if abs(step) > most and _is_same_work(old, new) and not found.difference:
                found.difference = _speed_difference(old, new, step)
    return CompareResponse(cases=listed, unchanged=tally(unchanged))


def key_of(case: CaseResult) -> tuple[str, str, str]:
    """Return what tells a result from the others of its job."""
    return case.id, case.device, case.variant


def is_tested(case: CaseResult) -> bool:
    """Whether a result comes of running the case."""
    ran = case.verdict in (VERDICT_PASS, VERDICT_WARN, VERDICT_FAIL)
    return ran and not case_fields.of(case).withheld


def is_timed(case: CaseResult) -> bool:
    """Whether the case has a timing. The speed of a wrong answer is not worth comparing."""
    if case.verdict not in (VERDICT_PASS, VERDICT_WARN) or not case.measurements:
        return False
    return bool(case.definition) and _LEAST < case.measurements[0].value < _MOST


def essentials(case: CaseResult) -> CaseResult:
    """Return a copy with only what a later comparison reads."""
    kept = _brief(case)
    kept.ClearField("telemetry")
    kept.measurements.extend(each for each in case.measurements[1:] if each.name == noise.SAMPLED)
    for name in case.details.keys() & {"fused", KNOWN_FAULT, case_fields.NOT_EXAMINED}:
        kept.details[name] = case.details[name]
    return kept


def take_pairs(old: list[T], new: list[T], key: Callable[[T], object]) -> Iterator[tuple[T, T]]:
    """Remove and pair the items that are alone with their key on each side."""
    for value in dict.fromkeys(map(key, old)):
        left, right = ([item for item in side if key(item) == value] for side in (old, new))
        if len(left) == len(right) == 1:
            old.remove(left[0])
            new.remove(right[0])
            yield left[0], right[0]


def _verdict_difference(old: CaseResult, new: CaseResult) -> Difference.ValueType:
    was, now = (case.verdict if is_tested(case) else None for case in (old, new))
    if was == now:
        fused = _fused(old) and _fused(new) and _fused(old) != _fused(new)
        return comparison_pb2.DIFFERENCE_BACK_ENDS if fused else _NO_DIFFERENCE
    if now is None:
        return comparison_pb2.DIFFERENCE_NOT_TESTED
    # Only --strict decides whether a known fault fails or warns.
    if KNOWN_FAULT in old.details and KNOWN_FAULT in new.details:
        return _NO_DIFFERENCE
    if now == VERDICT_FAIL:
        return comparison_pb2.DIFFERENCE_BROKE
    if was == VERDICT_FAIL:
        if case_fields.is_cut_down(new):
            return _NO_DIFFERENCE
        if KNOWN_FAULT not in new.details and not known_issues.is_known(new):
            return comparison_pb2.DIFFERENCE_RECOVERED
    if now == VERDICT_WARN:
        return comparison_pb2.DIFFERENCE_WARNS
    return comparison_pb2.DIFFERENCE_WARNING_GONE if was else comparison_pb2.DIFFERENCE_NOW_TESTED


def _is_same_work(old: CaseResult, new: CaseResult) -> bool:
    return (old.definition, _step(old)) == (new.definition, _step(new))


def _speed_difference(old: CaseResult, new: CaseResult, step: float) -> Difference.ValueType:
    # Other work only ever slows a run, so it cannot explain the faster side.
    if (new if step < 0 else old).conditions == result_pb2.CONDITIONS_DISTURBED:
        return comparison_pb2.DIFFERENCE_DISTURBED
    return comparison_pb2.DIFFERENCE_SLOWER if step < 0 else comparison_pb2.DIFFERENCE_FASTER


def _is_the_same(old: CaseResult, new: CaseResult) -> bool:
    untimed = not (old.definition or new.definition)
    alike = (old.verdict, _step(old), _fused(old)) == (new.verdict, _step(new), _fused(new))
    return untimed and alike


def _fused(case: CaseResult) -> str:
    """Return the attention back ends that work. One can be lost with no change of verdict."""
    return case.details.get("fused", "")[:_MESSAGE_LENGTH]


def _step(case: CaseResult) -> tuple[str, str]:
    # A stage that fails before a GPU is open has plain "gpu" for its device.
    return case.check, case.device.partition(":")[0]


def _variant(case: CaseResult) -> str:
    return "" if case.variant == "default" else case.variant


def _is_cleaner(older: CaseResult, newer: CaseResult) -> bool:
    order = list(_CONDITIONS)
    return (
        is_timed(older)
        and is_timed(newer)
        and (older.verdict, older.definition) == (newer.verdict, newer.definition)
        and {older.conditions, newer.conditions} <= _CONDITIONS.keys()
        and order.index(older.conditions) < order.index(newer.conditions)
    )


def _pairs(before: Sequence[CaseResult], after: Sequence[CaseResult]) -> Iterator[Pair]:
    by_id: dict[str, tuple[list[CaseResult], list[CaseResult]]] = defaultdict(lambda: ([], []))
    for side, cases in enumerate((before, after)):
        for case in cases:
            by_id[case.id][side].append(case)
    for old, new in by_id.values():
        yield from take_pairs(old, new, lambda case: (case.device, _variant(case)))
        # What is left pairs up across devices or variants, where there is only one way to do so.
        yield from take_pairs(old, new, _variant)
        yield from take_pairs(old, new, lambda case: case.device)
        yield from take_pairs(old, new, lambda _: None)
        yield from ((case, None) for case in old)
        yield from ((None, case) for case in new)


def _comparison(old: CaseResult | None, new: CaseResult | None) -> CaseComparison:
    found = CaseComparison(
        case_id=next(case.id for case in (old, new) if case),
        before=old and _brief(old),
        after=new and _brief(new),
    )
    if not old or not new:
        return found
    found.difference = _verdict_difference(old, new)
    caveats = []
    if _fused(old) and _fused(new) and _fused(old) != _fused(new):
        caveats.append(f"fused attention back ends: {_fused(old)} -> {_fused(new)}")
    if old.device != new.device:
        caveats.append(f"before ran on {old.device} and after on {new.device}")
    if _variant(old) != _variant(new):
        names = [case.variant or "default" for case in (old, new)]
        caveats.append(f"before ran as variant {names[0]} and after as {names[1]}")
    if is_timed(old) and is_timed(new):
        was, now = old.measurements[0], new.measurements[0]
        if (was.name, was.unit) == (now.name, now.unit):
            lower = now.better == BETTER_LOWER
            found.change = (was.value / now.value if lower else now.value / was.value) - 1
        else:
            caveats.append(f"before measured {was.name} and after {now.name}")
        caveats += _timing_caveats(old, new)
    found.caveat = "; ".join(caveats)
    return found


def _timing_caveats(old: CaseResult, new: CaseResult) -> Iterator[str]:
    if old.definition != new.definition:
        yield f"the definitions differ: {old.definition} -> {new.definition}"
    if old.conditions == new.conditions:
        if old.conditions in _CONTENDED:
            yield f"both were timed {_CONDITIONS[old.conditions]}"
        return
    for name, case in (("before", old), ("after", new)):
        if case.conditions in _CONDITIONS and case.conditions != result_pb2.CONDITIONS_CLEAN:
            yield f"{name} was timed {_CONDITIONS[case.conditions]}"


def _brief(case: CaseResult) -> CaseResult:
    brief = CaseResult()
    brief.CopyFrom(case)
    brief.message = case.message[:_MESSAGE_LENGTH]
    brief.details.clear()
    del brief.measurements[1:]
    return brief
