"""Two sets of results, case by case: which pair up, what changed, and what to beware of."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from apufleet import case_ids
from apufleet.v1 import result_pb2
from apufleet.v1.comparison_pb2 import CaseComparison, CompareResponse
from apufleet.v1.result_pb2 import BETTER_LOWER, VERDICT_PASS, VERDICT_WARN, CaseResult
from apufleet.verdicts import tally

Pair = tuple[CaseResult | None, CaseResult | None]

# The cleanest first.
_CONDITIONS = {
    result_pb2.CONDITIONS_CLEAN: "on an idle host",
    result_pb2.CONDITIONS_RESIDENT: "beside a loaded model",
    result_pb2.CONDITIONS_UNWATCHED: "while other work could go unseen",
    result_pb2.CONDITIONS_DISTURBED: "while other work was using the host",
}
_CONTENDED = (result_pb2.CONDITIONS_UNWATCHED, result_pb2.CONDITIONS_DISTURBED)
# The whole message stays with the job.
_MESSAGE_LENGTH = 1000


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
    listed, unchanged = [], []
    for old, new in _pairs(before, after):
        if old and new and _is_the_same(old, new):
            unchanged.append(old.verdict)
        else:
            listed.append(_comparison(old, new))
    return CompareResponse(cases=listed, unchanged=tally(unchanged))


def _is_the_same(old: CaseResult, new: CaseResult) -> bool:
    untimed = not (old.definition or new.definition)
    return untimed and old.verdict == new.verdict and _fused(old) == _fused(new)


def _fused(case: CaseResult) -> str:
    """Return the attention back ends that work. One can be lost with no change of verdict."""
    return case.details.get("fused", "")[:_MESSAGE_LENGTH]


def _step(case: CaseResult) -> tuple[str, str]:
    # A stage that fails before a GPU is open has plain "gpu" for its device.
    return case.check, case.device.partition(":")[0]


def _variant(case: CaseResult) -> str:
    return "" if case.variant == "default" else case.variant


def _is_timed(case: CaseResult) -> bool:
    """Whether the case has a timing. The speed of a wrong answer is not worth comparing."""
    right = case.verdict in (VERDICT_PASS, VERDICT_WARN)
    return bool(right and case.definition and case.measurements and case.measurements[0].value > 0)


def _is_cleaner(older: CaseResult, newer: CaseResult) -> bool:
    order = list(_CONDITIONS)
    return (
        _is_timed(older)
        and _is_timed(newer)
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
        yield from _take(old, new, lambda case: (case.device, _variant(case)))
        # What is left pairs up across devices or variants, where there is only one way to do so.
        yield from _take(old, new, _variant)
        yield from _take(old, new, lambda case: case.device)
        yield from _take(old, new, lambda _: None)
        yield from ((case, None) for case in old)
        yield from ((None, case) for case in new)


def _take(
    old: list[CaseResult], new: list[CaseResult], key: Callable[[CaseResult], object]
) -> Iterator[Pair]:
    """Remove and pair the cases that are alone with their key on each side."""
    for value in dict.fromkeys(map(key, old)):
        left, right = ([case for case in side if key(case) == value] for side in (old, new))
        if len(left) == len(right) == 1:
            old.remove(left[0])
            new.remove(right[0])
            yield left[0], right[0]


def _comparison(old: CaseResult | None, new: CaseResult | None) -> CaseComparison:
    found = CaseComparison(
        case_id=next(case.id for case in (old, new) if case),
        before=old and _brief(old),
        after=new and _brief(new),
    )
    if not old or not new:
        return found
    caveats = []
    if _fused(old) and _fused(new) and _fused(old) != _fused(new):
        caveats.append(f"fused attention back ends: {_fused(old)} -> {_fused(new)}")
    if old.device != new.device:
        caveats.append(f"before ran on {old.device} and after on {new.device}")
    if _variant(old) != _variant(new):
        names = [case.variant or "default" for case in (old, new)]
        caveats.append(f"before ran as variant {names[0]} and after as {names[1]}")
    if _is_timed(old) and _is_timed(new):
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
