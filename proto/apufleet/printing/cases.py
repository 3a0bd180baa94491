"""A job's cases: a table for each check, and the whole story of those that went wrong."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from apufleet.printing import words
from apufleet.printing.terminal import (
    NARROWEST_TEXT,
    Cell,
    Styled,
    columns,
    print_line,
    print_table,
    print_text,
    safe_lines,
    width,
)
from apufleet.quantities import format_duration, format_quantity
from apufleet.v1.result_pb2 import (
    VERDICT_ERROR,
    VERDICT_FAIL,
    VERDICT_PASS,
    VERDICT_WARN,
    CaseResult,
    Measurement,
)

TROUBLE = (VERDICT_FAIL, VERDICT_ERROR, VERDICT_WARN)
# A correctness check with more cases than this has its passes folded into one row.
_LONGEST_UNFOLDED = 25
_HEADLINE_LENGTH = 160
_INDENT = 2


def print_tables(cases: Sequence[CaseResult], *, verbose: bool) -> None:
    groups: dict[tuple[str, str, str], list[CaseResult]] = {}
    for case in cases:
        groups.setdefault((case.check, case.device, case.variant), []).append(case)
    for (check, *_), group in groups.items():
        print_line()
        print_line(Styled(check, "bold"), _place(group[0]))
        _print_check(group, verbose)


def print_in_full(case: CaseResult) -> None:
    print_line()
    verdict = words.verdict(case.verdict)
    name = Styled(case.id, "bold")
    print_line(Styled(verdict.text.upper(), verdict.style), " ", name, _place(case))
    if case.message:
        print_text(case.message, _INDENT)
    if case.measurements:
        print_text(_inline(case.measurements), _INDENT)
    # Not wrapped: these are commands to copy, and tracebacks. The command to rerun comes last.
    for key, value in sorted(case.details.items(), key=lambda item: (item[0] == "rerun", item)):
        lines = safe_lines(value)
        label = Styled(f"{' ' * _INDENT}{key}:", "dim")
        if len(lines) == 1:
            print_line(label, f" {lines[0]}".rstrip())
            continue
        print_line(label)
        for line in lines:
            print_line(f"{' ' * 2 * _INDENT}{line}".rstrip())


def _place(case: CaseResult) -> str:
    device = f" on {case.device}" if case.device else ""
    return device + (f", variant {case.variant}" if case.variant else "")


def _print_check(cases: list[CaseResult], verbose: bool) -> None:
    is_benchmark = any(each.unit.endswith("/s") for case in cases for each in case.measurements)
    folded = []
    if not verbose and not is_benchmark and len(cases) > _LONGEST_UNFOLDED:
        folded = [case for case in cases if case.verdict == VERDICT_PASS]
        cases = [case for case in cases if case.verdict != VERDICT_PASS]
    names = _measurement_columns(cases)
    rows = [_row(case, names) for case in cases]
    if folded:
        took = format_duration(sum(case.seconds for case in folded))
        count = words.counted(len(folded), "case")
        note = Styled(f"in {took}; --verbose lists them", "dim")
        rows.insert(0, [words.verdict(VERDICT_PASS), count, *[""] * len(names), note])
    header = ["", "case", *map(_title, names), ""] if names else []
    print_table(rows, header, indent=_INDENT, right=range(2, 2 + len(names)))


def _measurement_columns(cases: list[CaseResult]) -> list[str]:
    """The measurements that most cases share, as many as fit. The others go in the last cell."""
    count = Counter(each.name for case in cases for each in case.measurements)
    measured = sum(1 for case in cases if case.measurements)
    shared = [name for name, times in count.items() if times > 1 and 2 * times > measured]
    room = columns() - _INDENT - len("error  ") - max((width(case.id) for case in cases), default=0)
    widths = [
        2 + max(width(_title(name)), *(width(_value(case, name)) for case in cases))
        for name in shared
    ]
    if len(shared) < len(count) or sum(widths) > room or any(case.message for case in cases):
        room -= 2 + NARROWEST_TEXT
    return [name for name, end in zip(shared, accumulate(widths), strict=True) if end <= room]


def _row(case: CaseResult, names: list[str]) -> list[Cell]:
    headline = case.message.partition("\n")[0]
    if case.verdict in TROUBLE and len(headline) > _HEADLINE_LENGTH:
        headline = headline[:_HEADLINE_LENGTH] + "..."
    others = _inline([each for each in case.measurements if each.name not in names])
    note = "; ".join(filter(None, [headline, others]))
    return [words.verdict(case.verdict), case.id, *(_value(case, name) for name in names), note]


def _value(case: CaseResult, name: str) -> str:
    found = (each for each in case.measurements if each.name == name)
    return next((format_quantity(each.value, each.unit) for each in found), "")


def _inline(measurements: Sequence[Measurement]) -> str:
    return ", ".join(
        f"{_title(each.name)} {format_quantity(each.value, each.unit)}" for each in measurements
    )


def _title(name: str) -> str:
    return name.replace("_", " ")
