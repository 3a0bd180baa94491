"""A job's variants side by side: the cases in which they differ, and a count of the rest."""

from collections import Counter
from collections.abc import Sequence

from apufleet.printing import words
from apufleet.printing.families import grouped
from apufleet.printing.sections import Section
from apufleet.printing.terminal import Cell, Styled
from apufleet.quantities import format_quantity
from apufleet.specs import variant_name
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import CaseResult, Measurement


def labels(job: Job) -> dict[str, str]:
    """A letter for each variant's name, in the order in which they were asked for."""
    names = [variant_name(variant.env) for variant in job.spec.variants]
    names += [case.variant for case in job.cases if case.variant]
    return {
        name: chr(ord("A") + at) if at < 26 else f"V{at + 1}"
        for at, name in enumerate(dict.fromkeys(names))
    }


def legend(labelled: dict[str, str]) -> Section:
    # With spaces, a long name can be wrapped.
    notes = [(label, name.replace(",", ", ")) for name, label in labelled.items()]
    return Section("variants", notes=notes)


def side_by_side(cases: Sequence[CaseResult], labelled: dict[str, str], place: str) -> Section:
    """One check on one device."""
    rows: list[list[Cell]] = []
    agreed: Counter[Styled] = Counter()
    for case_id, group in grouped(cases, lambda case: case.id).items():
        by_variant = {case.variant: case for case in group}
        found = [by_variant.get(name) for name in labelled]
        # The same answer from another attention back end is a difference too.
        rerouted = len({case.details.get("backend") for case in group} - {None}) > 1
        cells = [_cell(case, found[0], rerouted) for case in found]
        if len(set(cells)) == 1 and not any(map(_speed, group)):
            agreed[cells[0]] += 1
        else:
            rows.append([case_id.partition("/")[2] or case_id, *cells, ""])
    for cell, count in agreed.items():
        rows.append(
            [Styled(f"{words.counted(count, 'case')} alike", "dim"), *[cell] * len(labelled), ""]
        )
    header = ["case", *labelled.values(), ""]
    return Section(cases[0].check, place, header, rows, notes=words.marks(cases), splits=True)


def _speed(case: CaseResult | None) -> Measurement | None:
    """The main measurement, if it is a rate or a time."""
    main = case.measurements[0] if case and case.measurements else None
    return main if main and (main.unit.endswith("/s") or main.unit == "s") else None


def _cell(case: CaseResult | None, first: CaseResult | None, rerouted: bool) -> Styled:
    if not case:
        return Styled("not run", "dim")
    text, style = words.verdict(case.verdict)
    if speed := _speed(case):
        text += f" {format_quantity(speed.value, speed.unit)}"
        base = _speed(first)
        # A ratio of timings taken under different conditions says nothing of the variants.
        alike = first and first is not case and words.mark(first) == words.mark(case)
        if alike and base and base.name == speed.name and base.value > 0:
            text += f" {speed.value / base.value:.2f}x"
    if mark := words.mark(case):
        text += f" {mark}"
    if rerouted and case.details.get("backend"):
        text += f" ({case.details['backend']})"
    return Styled(text, style)
