"""Two jobs, hosts or runtimes side by side: the stacks, then verdicts, then speeds."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence

from apufleet import case_ids
from apufleet.errors import Exit
from apufleet.policy import slowdowns
from apufleet.printing import changes, words
from apufleet.printing.terminal import Cell, Styled, print_line, print_table, print_text
from apufleet.v1.comparison_pb2 import (
    DIFFERENCE_DISTURBED,
    DIFFERENCE_FASTER,
    DIFFERENCE_RECOVERED,
    DIFFERENCE_SLOWER,
    CaseComparison,
    CompareResponse,
    Subject,
)
from apufleet.v1.qualification_pb2 import DECISION_NO_GO, DECISION_UNDECIDED
from apufleet.v1.result_pb2 import (
    VERDICT_ERROR,
    VERDICT_FAIL,
    VERDICT_PASS,
    VERDICT_WARN,
    CaseResult,
)

_WORKING = (VERDICT_PASS, VERDICT_WARN)
_MOVED = (DIFFERENCE_SLOWER, DIFFERENCE_FASTER)
# Of each table, unless all rows are asked for.
_ROWS_SHOWN = 40
# Speeds that are within their noise only fill the table up to this.
_SPEEDS_SHOWN = 10


def exit_status(response: CompareResponse, max_slowdown: float | None = None) -> Exit:
    slower, unclear = _beyond_limit(response, max_slowdown)
    if slower or any(_turned(case, VERDICT_FAIL) for case in response.cases):
        return Exit.FAILED
    untested = any(_turned(case, VERDICT_ERROR) for case in response.cases)
    untested |= bool(max_slowdown and (unclear or _is_mostly_unmatched(response)))
    return Exit.UNTESTED if untested or not _in_common(response) else Exit.OK


def print_comparison(
    response: CompareResponse, *, verbose: bool = False, max_slowdown: float | None = None
) -> None:
    sides = (("before", response.before), ("after", response.after))
    print_table([Styled(name, "bold"), _subject(subject)] for name, subject in sides)
    print_line()
    if response.stack_changes:
        print_line(Styled("Stack", "bold"))
        print_table(changes.stack_rows(response.stack_changes), indent=2)
    else:
        print_text("The stacks are the same in all that is recorded.")
    changed = [case for case in response.cases if _verdict_matters(case, verbose)]
    changed.sort(key=lambda case: [not _turned(case, to) for to in (VERDICT_FAIL, VERDICT_ERROR)])
    _print_rows(
        "Verdicts",
        [_verdict_row(case) for case in changed],
        ["case", "on", "before", "after", ""],
        verbose,
    )
    _print_speeds([case for case in response.cases if case.HasField("change")], verbose)
    print_line()
    for sentence in _summary(response):
        print_text(sentence)
    slower, unclear = _beyond_limit(response, max_slowdown)
    for count, how, style in ((slower, "lost", "red"), (unclear, "may have lost", "magenta")):
        if count and max_slowdown:
            limit = f"{100 * max_slowdown:g} %"
            print_text(Styled(f"{words.counted(count, 'speed')} {how} more than {limit}.", style))


def _beyond_limit(response: CompareResponse, limit: float | None) -> tuple[int, int]:
    """Count the speeds that surely lose more than the limit, and those that seem to."""
    found: Counter[int] = Counter()
    for case in (each for each in response.cases if limit and each.HasField("change")):
        step = math.log(_ratio(case))
        # One timing a side has a wide margin, which is held only against a loss that shows.
        margin = -math.log(max(1 - case.noise, 1e-15))
        is_sound = case.difference == DIFFERENCE_SLOWER
        interval = slowdowns.Interval(step, step, step + margin if is_sound else math.inf)
        is_alike = case.before.definition == case.after.definition
        found[slowdowns.decide(interval, limit or 0) if is_alike else DECISION_UNDECIDED] += 1
    return found[DECISION_NO_GO], found[DECISION_UNDECIDED]


def _is_mostly_unmatched(response: CompareResponse) -> bool:
    alone = Counter(bool(case.before.id) for case in response.cases if not _on_both(case))
    return max(alone.values(), default=0) > _in_common(response) > 0


def _turned(case: CaseComparison, verdict: int) -> bool:
    """Whether it worked before and has this verdict after. A stage that works has no result."""
    stage = case_ids.is_stage(case.case_id) and not case.HasField("before")
    return case.after.verdict == verdict and (stage or case.before.verdict in _WORKING)


def _on_both(case: CaseComparison) -> bool:
    return case.HasField("before") and case.HasField("after")


def _in_common(response: CompareResponse) -> int:
    alike: int = sum(count for _, count in response.unchanged.ListFields())
    return alike + sum(map(_on_both, response.cases))


def _verdict_matters(case: CaseComparison, verbose: bool) -> bool:
    """A case that only one side ran is merely counted, unless it went wrong there."""
    verdicts = {case.before.verdict, case.after.verdict}
    if _on_both(case):
        return len(verdicts) > 1 or bool(case.caveat and not case.HasField("change"))
    return verbose or bool(verdicts & {VERDICT_FAIL, VERDICT_ERROR})


def _subject(subject: Subject) -> str:
    place = f"{subject.host}, runtime {subject.runtime}"
    return f"job {subject.job_id} on {place}" if subject.job_id else f"{place}: latest results"


def _place(case: CaseComparison) -> str:
    ran = [side for side in (case.before, case.after) if side.id]
    return " -> ".join(dict.fromkeys(f"{side.device} {side.variant}".strip() for side in ran))


def _verdict_row(case: CaseComparison) -> list[Cell]:
    verdicts = [
        words.verdict(side.verdict) if side.id else Styled("not run", "dim")
        for side in (case.before, case.after)
    ]
    wrong = [side for side in (case.after, case.before) if side.id and side.verdict != VERDICT_PASS]
    why = wrong[0].message.partition("\n")[0] if wrong else case.caveat
    return [case.case_id, _place(case), *verdicts, why]


def _print_speeds(timed: Sequence[CaseComparison], verbose: bool) -> None:
    # Those beyond their noise come first, and then those that moved the most.
    ranked = sorted(timed, key=lambda c: (not _has_moved(c), -abs(math.log(_ratio(c)))))
    room = min(max(sum(map(_has_moved, timed)), _SPEEDS_SHOWN), _ROWS_SHOWN)
    kept = sorted(ranked[: None if verbose else room], key=lambda case: case.change)
    caveats = dict.fromkeys(case.caveat for case in kept if case.caveat)
    marks = {caveat: f"[{number}]" for number, caveat in enumerate(caveats, start=1)}
    places = {_place(case) for case in timed}
    rows: list[list[Cell]] = [
        [
            case.case_id + f" on {_place(case)}" * (len(places) > 1),
            _figure(case.before),
            _figure(case.after),
            _change(case),
            "*" * (case.difference in _MOVED) + marks.get(case.caveat, ""),
        ]
        for case in kept
    ]
    title = f"Speed on {min(places)}" if len(places) == 1 else "Speed"
    _print_rows(title, rows, ["case", "before", "after", "change", ""], verbose, [1, 2, 3])
    _tell_left_out(len(timed) - len(kept))
    print_table(([mark, Styled(caveat, "yellow")] for caveat, mark in marks.items()), indent=2)


def _has_moved(case: CaseComparison) -> bool:
    """Whether its speed may have moved beyond its noise. An older collector does not tell."""
    return case.difference in _MOVED or not case.HasField("noise")


def _change(case: CaseComparison) -> Styled:
    text, style = changes.speed(case.change)
    return Styled(text, style * _has_moved(case))


def _ratio(case: CaseComparison) -> float:
    # Adding 1 rounds an absurdly small ratio to 0.
    return max(1 + case.change, 1e-15)


def _figure(case: CaseResult) -> str:
    return changes.quantity(case.measurements[0].value, case.measurements[0].unit)


def _print_rows(
    title: str,
    rows: Sequence[list[Cell]],
    header: Sequence[str],
    verbose: bool,
    right: Sequence[int] = (),
) -> None:
    if rows:
        shown = rows[: None if verbose else _ROWS_SHOWN]
        print_line()
        print_line(Styled(title, "bold"))
        print_table(shown, header, indent=2, right=right)
        _tell_left_out(len(rows) - len(shown))


def _tell_left_out(count: int) -> None:
    if count:
        print_text(Styled(f"and {count} more; --verbose lists all", "dim"), 2)


def _summary(response: CompareResponse) -> list[Cell]:
    cases = response.cases
    said: list[Cell] = []
    for verdict, outcome, style in (
        (VERDICT_FAIL, "failed after", "red"),
        (VERDICT_ERROR, "could not be tested after", "magenta"),
    ):
        if count := sum(_turned(case, verdict) for case in cases):
            said.append(
                Styled(f"{words.counted(count, 'case')} worked before and {outcome}.", style)
            )
    if not (common := _in_common(response)):
        said.append(Styled("Nothing was compared: the two have no case in common.", "magenta"))
    else:
        paired = [case for case in cases if _on_both(case)]
        same = common - sum(case.before.verdict != case.after.verdict for case in paired)
        failing = response.unchanged.failed + sum(
            case.before.verdict == case.after.verdict == VERDICT_FAIL for case in paired
        )
        both = f", {failing} failing on both sides" if failing else ""
        said.append(f"The verdict is the same in {same} of {words.counted(common, 'case')}{both}.")
    alone = Counter("before" if case.before.id else "after" for case in cases if not _on_both(case))
    said += [f"{words.counted(count, 'case')} ran only {side}." for side, count in alone.items()]
    if _is_mostly_unmatched(response):
        text = "Most cases are unmatched, so this comparison says little."
        said.append(Styled(text, "magenta"))
    if recovered := sum(case.difference == DIFFERENCE_RECOVERED for case in cases):
        said.append(Styled(f"{words.counted(recovered, 'case')} recovered.", "green"))
    timed = [case for case in cases if case.HasField("change")]
    return said + _mean(timed) + _beyond_noise([case for case in timed if case.HasField("noise")])


def _beyond_noise(timed: Sequence[CaseComparison]) -> list[Cell]:
    count = Counter(case.difference for case in timed)
    slower, faster = (count[each] for each in _MOVED)
    said: list[Cell] = []
    if unclear := count[DIFFERENCE_DISTURBED]:
        speeds = words.counted(unclear, "speed")
        said.append(Styled(f"{speeds} moved, but other work was using the host.", "yellow"))
    if slower or faster:
        text = f"Beyond their noise, and marked *: {slower} slower, {faster} faster."
        said.append(Styled(text, "red" if slower else "green"))
    elif any(not case.caveat for case in timed):
        said.append(f"No {'other ' * bool(unclear)}speed moved beyond its noise.")
    return said


def _mean(timed: Sequence[CaseComparison]) -> list[Cell]:
    """Over the cases that are strictly comparable, if any are."""
    if not timed:
        return []
    sound = [case for case in timed if not case.caveat]
    text, style = changes.speed(statistics.geometric_mean(map(_ratio, sound or timed)) - 1)
    scope = words.counted(len(sound or timed), "timed case")
    if len(sound) < len(timed):
        scope += (
            f", leaving out {len(timed) - len(sound)} with caveats" if sound else " with caveats"
        )
    if not any(map(_has_moved, timed)):
        return [f"After is {text}, by the geometric mean of {scope}, which may be noise."]
    return [Styled(f"After is {text}, by the geometric mean of {scope}.", style)]
