"""What jobs did not test: the cases that were skipped or cut down, by reason."""

from collections.abc import Callable, Sequence

from apufleet import case_fields
from apufleet.case_ids import STRESS
from apufleet.printing import case_names, host_names, words
from apufleet.printing.families import complaint
from apufleet.printing.job_places import JobPlaces
from apufleet.printing.terminal import Styled, clipped, columns, print_line, print_text
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_PASS, VERDICT_SKIP, CaseResult

_REASON_LINES = 2
# How the message of a case starts that passed without some of its problems.
_IN_PART = "in part, without "

Found = list[tuple[str, CaseResult]]


def print_skips(jobs: Sequence[Job], most: int) -> None:
    """At most so many reasons are given. The cases of the others are still named."""
    _print_reasons("Skipped", jobs, lambda case: case.verdict == VERDICT_SKIP, most)
    _print_reasons("Passed, but cut down", jobs, _is_cut_down, most)


def _is_cut_down(case: CaseResult) -> bool:
    # A burn-in is meant to fill what fits.
    if case.check == STRESS:
        return False
    in_part = case.message.startswith(_IN_PART) or case_fields.is_cut_down(case)
    return case.verdict == VERDICT_PASS and in_part


def _print_reasons(
    title: str, jobs: Sequence[Job], wanted: Callable[[CaseResult], bool], most: int
) -> None:
    place = JobPlaces(jobs).of
    by_reason: dict[str, Found] = {}
    for job in jobs:
        for case in filter(wanted, job.cases):
            by_reason.setdefault(words.gist(complaint(case)), []).append((place(job), case))
    if not by_reason:
        return
    # What could run another time matters more than what the stack does not support.
    groups = sorted(
        by_reason.values(),
        key=lambda found: (not case_fields.is_left_out(found[0][1]), -len(found)),
    )
    shown = groups if len(groups) <= most + 1 else groups[:most]
    print_line()
    print_line(Styled(title, "bold"))
    for found in shown:
        first = found[0][1]
        alike = all(complaint(case) == complaint(first) for _, case in found)
        reason = " ".join(first.message.split()) or "no reason given"
        _print_group(found, len(jobs), reason if alike else f"such as: {reason}")
    if rest := groups[len(shown) :]:
        found = [each for group in rest for each in group]
        _print_group(found, len(jobs), f"for {len(rest):,} other reasons, which --verbose gives")


def _print_group(found: Found, jobs: int, reason: str) -> None:
    room = columns() - 4
    cases = [case for _, case in found]
    places = list(dict.fromkeys(place for place, _ in found))
    where = f" on {host_names.some(places, room // 2)}" if len(places) < jobs else ""
    names = case_names.named(cases, room if len(cases) < 4 else 2 * room - 20) + where
    reason = clipped(reason, room, _REASON_LINES)
    if len(f"{names}: {reason}") <= room + 2:
        print_text(f"{names}: {reason}", 2)
    else:
        print_text(f"{names}:", 2)
        print_text(reason, 4)
