"""Chooses and builds the tables of a job's results."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from apufleet.case_ids import STRESS
from apufleet.printing import benchmarks, burn_in, published, sensors, speeds, variants, words
from apufleet.printing.families import by_family, grouped
from apufleet.printing.sections import INDENT, Section
from apufleet.printing.support_matrix import is_cell, support_matrix
from apufleet.printing.terminal import NARROWEST_TEXT, Cell, Styled, width
from apufleet.quantities import format_quantity
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_PASS, CaseResult

# A correctness check with more cases than this is folded into a row for each family.
_LONGEST_UNFOLDED = 25
_VARIANT_ROWS = 12


def of_job(job: Job, room: int, *, verbose: bool) -> list[Section]:
    """`room` is the length of a line."""
    return [*of_results(job, room, verbose), *sensors.of_job(job, verbose=verbose)]


def of_summary(job: Job, room: int) -> list[Section]:
    """The tables that a job was run for: its variants, its speeds, or its only check's passes."""
    if burn_in.is_burn_in(job):
        return [*burn_in.sections(job, verbose=False), *sensors.of_job(job, verbose=False)]
    labels = variants.labels(job)
    if len(labels) > 1 and job.cases:
        groups = grouped(job.cases, lambda case: (case.check, case.device))
        compared = (
            variants.side_by_side(cases, labels, f" on {device}" * bool(device))
            for (_, device), cases in groups.items()
        )
        return [variants.legend(labels), *map(_shortened, compared)]
    if benchmarks.is_benchmark(job.cases) or len({case.check for case in job.cases}) != 1:
        return speeds.of_job(job)
    if any(map(is_cell, job.cases)):
        groups = grouped(job.cases, lambda case: (case.check, case.device))
        return [
            section
            for cases in groups.values()
            for section in support_matrix(cases, words.place(cases[0]), brief=True)
        ]
    if job.verdict != VERDICT_PASS:
        return []
    passes = [case for case in job.cases if case.verdict == VERDICT_PASS]
    return [each for each in of_cases(passes, room, verbose=False) if each.rows]


def _shortened(section: Section) -> Section:
    """Rows that count the cases that are alike stay, and rows with a failure come first."""
    counts = [row for row in section.rows if isinstance(row[0], Styled)]
    rows = [row for row in section.rows if not isinstance(row[0], Styled)]
    if len(rows) <= _VARIANT_ROWS:
        return section
    rows.sort(key=lambda row: not any(isinstance(c, Styled) and c.style == "red" for c in row))
    note = ("", f"and {words.counted(len(rows) - _VARIANT_ROWS, 'more case')}; --verbose shows all")
    return replace(section, rows=rows[:_VARIANT_ROWS] + counts, notes=[*section.notes, note])


def of_results(job: Job, room: int, verbose: bool) -> list[Section]:
    if burn_in.is_burn_in(job):
        others = Job(spec=job.spec, cases=[case for case in job.cases if case.check != STRESS])
        others.attempts.extend(job.attempts)
        return burn_in.sections(job, verbose=True) + of_results(others, room, verbose)
    labels = variants.labels(job)
    if len(labels) < 2 or not job.cases:
        return of_cases(job.cases, room, verbose=verbose) + published.sections(job)
    sections = [variants.legend(labels)]
    for (_, device), cases in grouped(job.cases, lambda case: (case.check, case.device)).items():
        place = f" on {device}" if device else ""
        sections.append(variants.side_by_side(cases, labels, place))
        for variant, group in grouped(cases, lambda case: case.variant).items():
            if verbose or any(map(is_cell, group)):
                own_place = f"{place}, variant {labels.get(variant, '')}"
                sections += _of_check(group, job.cases, own_place, room, verbose)
    return sections + published.sections(job)


def of_cases(cases: Sequence[CaseResult], room: int, *, verbose: bool) -> list[Section]:
    groups = grouped(cases, lambda case: (case.check, case.device, case.variant))
    return [
        section
        for group in groups.values()
        for section in _of_check(group, cases, words.place(group[0]), room, verbose)
    ]


def _of_check(
    cases: list[CaseResult], others: Sequence[CaseResult], place: str, room: int, verbose: bool
) -> list[Section]:
    if benchmarks.is_benchmark(cases):
        return benchmarks.sections(cases, others, place, room, verbose)
    if any(map(is_cell, cases)):
        every_case = [_each_case(cases, place, room)] if verbose else []
        return [*support_matrix(cases, place), *every_case]
    has_rates = any(each.unit.endswith("/s") for case in cases for each in case.measurements)
    if has_rates or len(cases) <= _LONGEST_UNFOLDED:
        return [_each_case(cases, place, room)]
    families, skipped = by_family(cases, place)
    if verbose:
        return [_each_case(cases, place, room), replace(families, place=f"{place}, by family")]
    return [families, skipped]


def _each_case(cases: list[CaseResult], place: str, room: int) -> Section:
    names = _measurement_columns(cases, room)
    header = ["", "case", *map(words.title, names), ""] if names else []
    rows = [_row(case, names) for case in cases]
    return Section(
        cases[0].check,
        place,
        header,
        rows,
        right=range(2, 2 + len(names)),
        notes=words.marks(cases),
    )


def _measurement_columns(cases: list[CaseResult], room: int) -> list[str]:
    """The measurements that most cases share, as many as fit. The others go in the last cell."""
    count = Counter(each.name for case in cases for each in case.measurements)
    measured = sum(1 for case in cases if case.measurements)
    shared = [name for name, times in count.items() if times > 1 and 2 * times > measured]
    room -= INDENT + len("error  ") + max((width(case.id) for case in cases), default=0)
    widths = [
        2 + max(width(words.title(name)), *(width(_value(case, name)) for case in cases))
        for name in shared
    ]
    noted = any(case.message or words.mark(case) for case in cases)
    if len(shared) < len(count) or sum(widths) > room or noted:
        room -= 2 + NARROWEST_TEXT
    return [name for name, end in zip(shared, accumulate(widths), strict=True) if end <= room]


def _row(case: CaseResult, names: list[str]) -> list[Cell]:
    headline = words.headline(case)
    others = words.measured([each for each in case.measurements if each.name not in names])
    note = f"{words.mark(case)} {'; '.join(filter(None, [headline, others]))}".strip()
    return [words.verdict(case.verdict), case.id, *(_value(case, name) for name in names), note]


def _value(case: CaseResult, name: str) -> str:
    found = (each for each in case.measurements if each.name == name)
    return next((format_quantity(each.value, each.unit) for each in found), "")
