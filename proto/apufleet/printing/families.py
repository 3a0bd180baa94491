"""Cases by family, so that hundreds of passes, skips or failures stay readable."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from apufleet import follow_ups, verdicts
from apufleet.printing import words
from apufleet.printing.sections import Section
from apufleet.printing.terminal import Cell
from apufleet.quantities import format_quantity
from apufleet.v1.result_pb2 import (
    VERDICT_PASS,
    VERDICT_SKIP,
    CaseResult,
)

K = TypeVar("K", bound=Hashable)

# Up to this many cases in trouble are all told in full. With more, the first few of a family are.
_FEW_IN_ALL = 10
_FEW_OF_A_FAMILY = 3


class Trouble(NamedTuple):
    """The cases of one family that have one verdict in one place."""

    in_full: list[CaseResult]
    in_brief: list[CaseResult]


def grouped(
    cases: Iterable[CaseResult], key: Callable[[CaseResult], K]
) -> dict[K, list[CaseResult]]:
    groups: dict[K, list[CaseResult]] = {}
    for case in cases:
        groups.setdefault(key(case), []).append(case)
    return groups


def family(case: CaseResult) -> str:
    """The id up to its second '/', or the check where ids are shorter."""
    parts = case.id.split("/")
    return "/".join(parts[:2]) if len(parts) > 2 else case.check


def troubles(cases: Sequence[CaseResult], *, verbose: bool) -> list[Trouble]:
    """The worst verdict first."""
    bad = [case for verdict in words.TROUBLE for case in cases if case.verdict == verdict]
    shown = len(bad) if verbose or len(bad) <= _FEW_IN_ALL else _FEW_OF_A_FAMILY
    groups = grouped(bad, lambda case: (case.verdict, family(case), case.device, case.variant))
    ordered = (sorted(group, key=_is_unanswered) for group in groups.values())
    return [Trouble(group[:shown], group[shown:]) for group in ordered]


def _is_unanswered(case: CaseResult) -> bool:
    return not case.details.keys() & {follow_ups.REPRO, follow_ups.WORKAROUND}


def complaint(case: CaseResult) -> str:
    """The first line of the message, without the op and shapes that usually lead it."""
    headline = case.message.partition("\n")[0]
    return headline.replace(f"{op}: ", "", 1) if (op := case.details.get("op")) else headline


def by_family(cases: Sequence[CaseResult], place: str) -> list[Section]:
    """One check's cases as a row for each family, and each reason for skipping once."""
    rows = [_row(name, group) for name, group in grouped(cases, family).items()]
    header = ["", "family", "passed", "tolerance used", "fp32 error", "cpu's", ""]
    skips = grouped((c for c in cases if c.verdict == VERDICT_SKIP), complaint)
    skipped: list[list[Cell]] = [
        [words.verdict(VERDICT_SKIP), _some(group), reason] for reason, group in skips.items()
    ]
    return [
        Section(cases[0].check, place, header, rows, right=range(2, 6)),
        Section(rows=skipped, notes=[("", "--verbose lists every case")]),
    ]


def _some(cases: Sequence[CaseResult]) -> str:
    """Each family that has such cases, or the only case."""
    return ", ".join(
        f"{name} ({words.counted(len(group), 'case')})" if group[1:] else group[0].id
        for name, group in grouped(cases, family).items()
    )


def _row(name: str, cases: list[CaseResult]) -> list[Cell]:
    passes = [
        {each.name: each.value for each in case.measurements}
        for case in cases
        if case.verdict == VERDICT_PASS
    ]
    used = [numbers["tolerance_used"] for numbers in passes if "tolerance_used" in numbers]
    # Both errors come from one case, since those of different ops cannot be compared.
    errors = [
        (numbers["relative_error"], numbers["cpu_fp32_error"])
        for numbers in passes
        if {"relative_error", "cpu_fp32_error"} <= numbers.keys()
    ]
    others = verdicts.tally(case.verdict for case in cases if case.verdict != VERDICT_PASS)
    return [
        words.verdict(verdicts.worst(case.verdict for case in cases)),
        name.partition("/")[2] or name,
        words.counted(len(passes), "case"),
        format_quantity(max(used), "1") if used else "",
        *([f"{error:.1e}" for error in max(errors)] if errors else ["", ""]),
        words.tally(others),
    ]
