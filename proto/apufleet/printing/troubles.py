"""Failures, errors and warnings, each told once for all the hosts and cases that share it."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from apufleet import follow_ups, verdicts
from apufleet.printing import case_names, host_names, words
from apufleet.printing.cases import details
from apufleet.printing.families import complaint, family
from apufleet.printing.job_places import JobPlaces
from apufleet.printing.terminal import (
    Cell,
    Styled,
    clipped,
    columns,
    print_heading,
    print_line,
    print_table,
    print_text,
    safe_lines,
)
from apufleet.specs import is_followable
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_FAIL, CaseResult

_IN_FULL = 3
_IN_BRIEF = 5
_MESSAGE_LINES = 6
_DETAIL_LINES = 4
_WRONG_RESULT = "wrong result"
# A wrong result's message has the op, shapes and values of its case, so no two are the same.
_WRONG = re.compile(r"^wrong \w+|elements wrong|is imprecise throughout|product is wrong")
_ANSWERS = (follow_ups.WORKAROUND, follow_ups.REPRO, follow_ups.HOLDS, follow_ups.FILES)
_ADVICE = (follow_ups.REPRO, follow_ups.WORKAROUND, "hint")
# These repeat the message, or have a line of their own.
_UNTOLD = (
    *("op", "wrong", "right", "traceback", "rerun", "not_run", "signal", verdicts.KNOWN_FAULT),
    *(*_ANSWERS, follow_ups.SCRIPT),
)
FOLLOW_UP = "Add --workarounds to a rerun to find a cure, or --repro DIR for a bug report."
# Where Python's own dump starts in the stderr of a crash. The stack's last words come before it.
_DUMP = re.compile(r"^(Fatal Python error|Timeout \(|Thread 0x|Current thread 0x)", re.MULTILINE)


class Occurrence(NamedTuple):
    """`place` is the host, with the runtime if the host has jobs in several."""

    place: str
    case: CaseResult


def alike(jobs: Sequence[Job]) -> list[list[Occurrence]]:
    """Group the cases that went wrong in one way on much the same hosts, the worst first."""
    place = JobPlaces(jobs).of
    kinds: dict[tuple[int, str], list[Occurrence]] = {}
    for job in jobs:
        for case in job.cases:
            if case.verdict in words.TROUBLE:
                kind = (case.verdict, _symptom(case))
                kinds.setdefault(kind, []).append(Occurrence(place(job), case))
    groups = [group for found in kinds.values() for group in _by_hosts(found)]
    return sorted(groups, key=_urgency)


def print_alike(jobs: Sequence[Job]) -> None:
    """The first few in full, some more in brief, and then the names of the rest."""
    groups = alike(jobs)
    shown = enumerate(groups[: _IN_FULL + _IN_BRIEF])
    to_follow = [_print_group(group, len(jobs), in_full=at < _IN_FULL) for at, group in shown]
    if any(to_follow) and any(is_followable(it.spec) for it in jobs if it.verdict == VERDICT_FAIL):
        print_text(Styled(FOLLOW_UP, "dim"), 2)
    for verdict in words.TROUBLE:
        rest = [each for each in groups[_IN_FULL + _IN_BRIEF :] if each[0].case.verdict == verdict]
        if found := [each for group in rest for each in group]:
            others = words.counted(len(rest), "other message")
            print_line()
            print_heading(words.shout(verdict), f" with {others}, which --verbose shows")
            _print_facts([*_hosts(found, len(jobs)), _cases(found, 2), *_not_run(found)])


def _symptom(case: CaseResult) -> str:
    if known := case.details.get(verdicts.KNOWN_FAULT) or case.details.get("known_issue"):
        return known
    said = complaint(case)
    return _WRONG_RESULT if "wrong" in case.details or _WRONG.search(said) else words.gist(said)


def _by_hosts(found: Sequence[Occurrence]) -> Iterator[list[Occurrence]]:
    """Keep apart what other hosts show: one host's wrong softmax is not all hosts' wrong GEMM.

    A family joins a group if more than half of the group's hosts show it, and no others.
    """
    families: dict[str, list[Occurrence]] = {}
    for each in found:
        families.setdefault(family(each.case), []).append(each)
    groups: list[tuple[set[str], list[list[Occurrence]]]] = []
    for members in sorted(families.values(), key=lambda members: -len(_places(members))):
        places = set(_places(members))
        fitting = (g for hosts, g in groups if places <= hosts and 2 * len(places) > len(hosts))
        if (group := next(fitting, None)) is None:
            groups.append((places, [members]))
        else:
            group.append(members)
    for _, group in groups:
        # Two families with wrong results may well be two faults, and there is room for both.
        if len(group) == len({complaint(members[0].case) for members in group}) == 2 and (
            _symptom(group[0][0].case) == _WRONG_RESULT
        ):
            yield from group
        else:
            yield [each for members in group for each in members]


def _urgency(group: Sequence[Occurrence]) -> tuple[int, int]:
    return words.TROUBLE.index(group[0].case.verdict), -len(_places(group))


def _places(found: Sequence[Occurrence]) -> list[str]:
    return list(dict.fromkeys(each.place for each in found))


def _print_group(group: Sequence[Occurrence], jobs: int, *, in_full: bool) -> bool:
    """Return whether it has a rerun that could be followed up."""
    # Advice says the most, so a case that has some speaks for the others.
    place, case = max(group, key=lambda each: [key in each.case.details for key in _ADVICE])
    room = columns() - 2
    print_line()
    print_heading(words.shout(case.verdict), " ", Styled(case.id, "bold"), words.place(case))
    lead = "Known fault: " * (verdicts.KNOWN_FAULT in case.details)
    if case.message:
        print_text(clipped(lead + case.message, room, _MESSAGE_LINES if in_full else 2), 2)
    facts = _hosts(group, jobs)
    if case_names.count(each.case for each in group) > 1:
        facts.append(_cases(group, 3 if in_full else 1))
    if len(settings := dict.fromkeys(words.place(each.case) for each in group)) > 1:
        facts.append(("seen", ";".join(settings).strip()))
    facts += _not_run(group)
    if in_full:
        facts += [(key, _gist_of(key, text)) for key, text in details(case) if key not in _UNTOLD]
    _print_facts(facts)
    for key in (each for each in _ANSWERS if each in case.details):
        first, *lines = safe_lines(case.details[key]) or [""]
        _print_facts([(key, first)])
        # A line that is to be copied is not wrapped.
        for line in lines:
            print_line(f"    {line}")
    if rerun := case.details.get("rerun"):
        label = f"  rerun on {place}:" if jobs > 1 and len(place) < room // 2 else "  rerun:"
        print_line(Styled(label, "dim"), " ", rerun)
    return bool(rerun) and follow_ups.can_follow(case) and not case.details.keys() & _ANSWERS


def _hosts(found: Sequence[Occurrence], jobs: int) -> list[tuple[str, str]]:
    if jobs == 1:
        return []
    places = _places(found)
    names = host_names.some(places, 2 * columns() - 60)
    return [("hosts", f"{names} ({len(places):,} of {words.counted(jobs, 'job')})")]


def _cases(found: Sequence[Occurrence], lines: int) -> tuple[str, str]:
    cases = [each.case for each in found]
    are_wrong = all(_symptom(case) == _WRONG_RESULT for case in cases)
    count = f"{case_names.count(cases):,} {'with wrong results' if are_wrong else 'in all'}"
    return "cases", f"{count}: {case_names.named(cases, lines * (columns() - 20) - len(count))}"


def _not_run(found: Sequence[Occurrence]) -> list[tuple[str, str]]:
    """What was given up after these cases."""
    left = {
        case.check: case.details["not_run"].replace("this check", case.check)
        for _, case in reversed(found)
        if "not_run" in case.details
    }
    return [("not run", "; ".join(reversed(left.values())))]


def _gist_of(key: str, text: str) -> str:
    """Of a program's output, the end. Of any other detail, the start."""
    room = columns() - 14
    if key not in ("stderr", "log"):
        return clipped(text, room, _DETAIL_LINES)
    lines = [line for line in safe_lines(_DUMP.split(text)[0]) if line.strip()]
    return "\n".join(["..."] * (len(lines) > 2) + [clipped(line, room, 2) for line in lines[-2:]])


def _print_facts(facts: Sequence[tuple[str, str]]) -> None:
    rows: list[list[Cell]] = [[Styled(f"{key}:", "dim"), text] for key, text in facts if text]
    print_table(rows, indent=2)
