"""A benchmark's table. Columns that do not fit a line continue in a further table."""

from collections.abc import Iterator, Sequence

from apufleet.printing import words
from apufleet.printing.sections import INDENT, Section
from apufleet.printing.terminal import Cell, width
from apufleet.quantities import format_quantity
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import VERDICT_PASS, CaseResult, Measurement

# By title: the measurement that a column shows, and the one beside it in brackets.
_COLUMNS = {
    "best (median)": ("best_time", "median_time"),
    "first call": ("first_time", ""),
    "of peak": ("peak_share", ""),
    "memory (of pool)": ("peak_memory", "pool_share"),
    "parameters": ("parameters", ""),
    "efficiency": ("efficiency", ""),
}
_MAIN = ("throughput", "latency")
_SHOWN = {*_MAIN, *(name for names in _COLUMNS.values() for name in names)}
# In a definition, these say how a case was timed and not what work it did.
_OF_TIMING = ("steps", "warmup", "threads", "heap")
_HEAT = ("prochot", "thm_")
_HOT = ("[throttled]", "timed while the chip was slowing itself for heat")
_UNMATCHED = ("gpu/cpu", "no ratio, since no case did the same work on both in like conditions")
_LEAST_SHARE = 0.001
_GAP = 2

Column = tuple[str, list[str]]


def is_benchmark(cases: Sequence[CaseResult]) -> bool:
    return any(case.definition for case in cases)


def sections(
    cases: Sequence[CaseResult], others: Sequence[CaseResult], place: str, room: int, verbose: bool
) -> list[Section]:
    """One check on one device. `others` may hold the same cases on the CPU."""
    on_cpu = {
        case.id: case
        for case in others
        if (case.device, case.check, case.variant) == ("cpu", cases[0].check, cases[0].variant)
        and cases[0].device != "cpu"
    }
    ratios = [_ratio(case, on_cpu.get(case.id)) for case in cases]
    mains = {main.name for case in cases if (main := main_measurement(case))}
    columns: list[Column] = [
        (
            mains.pop() if len(mains) == 1 else "speed",
            [_quantity(main_measurement(case)) for case in cases],
        ),
        ("gpu/cpu", ratios),
        *((title, [_pair(case, *names) for case in cases]) for title, names in _COLUMNS.items()),
    ]
    names = [case.id.partition("/")[2] or case.id for case in cases]
    room -= INDENT + len("error") + _GAP + max(map(width, ["case", *names]))
    marked = max(width(marks(case)) for case in cases)
    first, *more = _parts([each for each in columns if any(each[1])], room, marked)
    notes = legend(cases) + [_UNMATCHED] * bool(on_cpu and not any(ratios))
    rows: list[list[Cell]] = [
        [words.verdict(case.verdict), names[at], *_cells(first, at), _note(case, verbose)]
        for at, case in enumerate(cases)
    ]
    header = ["", "case", *_titles(first), ""] if first else []
    found = [Section(cases[0].check, place, header, rows, range(2, 2 + len(first)), notes)]
    for part in more:
        rows = [[name, *_cells(part, at), ""] for at, name in enumerate(names)]
        rows = [row for row in rows if any(row[1:])]
        header = ["case", *_titles(part), ""]
        found.append(Section(header=header, rows=rows, right=range(1, 1 + len(part))))
    return found


def remark(case: CaseResult, job: Job) -> str:
    """What a summary says beside a speed."""
    twin = (case.id, "cpu", case.variant)
    on_cpu = next((c for c in job.cases if (c.id, c.device, c.variant) == twin), None)
    ratio = _ratio(case, on_cpu) if case.device != "cpu" else ""
    share = _quantity(_find(case, "peak_share"))
    parts = [share and f"{share} of peak", ratio and f"{ratio} the CPU"]
    return f"{', '.join(filter(None, parts))} {marks(case)}".strip()


def legend(cases: Sequence[CaseResult]) -> list[tuple[str, str]]:
    """The marks that these timings have, each with its meaning."""
    found = words.marks(case for case in cases if case.measurements)
    return found + [_HOT] * any(map(_was_hot, cases))


def _parts(columns: Sequence[Column], room: int, marked: int) -> Iterator[list[Column]]:
    """The first part leaves room for the marks, so that they stay beside the figures."""
    part: list[Column] = []
    used = marked and _GAP + marked
    for title, cells in columns:
        wide = _GAP + max(map(width, [title, *cells]))
        if part and used + wide > room:
            yield part
            part, used = [], 0
        part.append((title, cells))
        used += wide
    yield part


def _titles(part: Sequence[Column]) -> list[str]:
    return [title for title, _ in part]


def _cells(part: Sequence[Column], row: int) -> list[str]:
    return [cells[row] for _, cells in part]


def _find(case: CaseResult, *names: str) -> Measurement | None:
    return next((each for each in case.measurements if each.name in names), None)


def main_measurement(case: CaseResult) -> Measurement | None:
    return _find(case, *_MAIN)


def _quantity(measurement: Measurement | None) -> str:
    if not measurement:
        return ""
    if measurement.unit == "1" and 0 < measurement.value < _LEAST_SHARE:
        return f"<{format_quantity(_LEAST_SHARE, '1')}"
    return format_quantity(measurement.value, measurement.unit)


def _pair(case: CaseResult, name: str, beside: str) -> str:
    second = _quantity(_find(case, beside))
    return f"{_quantity(_find(case, name))} {second and f'({second})'}".strip()


def _ratio(case: CaseResult, on_cpu: CaseResult | None) -> str:
    """How many times as fast as the CPU."""
    if not on_cpu or work(case) != work(on_cpu) or words.mark(case) != words.mark(on_cpu):
        return ""
    ours, base = main_measurement(case), main_measurement(on_cpu)
    if not ours or not base or ours.unit != base.unit or min(ours.value, base.value) <= 0:
        return ""
    ratio = base.value / ours.value if ours.unit == "s" else ours.value / base.value
    return f"{ratio:.0f}x" if ratio >= 100 else f"{ratio:.3g}x"


def work(case: CaseResult) -> list[str]:
    """The words of its definition that say what it did, and not how it was timed."""
    return [word for word in case.definition.split() if word.partition("=")[0] not in _OF_TIMING]


def _was_hot(case: CaseResult) -> bool:
    """Power limits are left out, since any full load meets one."""
    return any(each.reason.startswith(_HEAT) for each in case.telemetry.throttling)


def marks(case: CaseResult) -> str:
    """Such as "[disturbed] [throttled]"."""
    mark = words.mark(case) if case.measurements else ""
    return f"{mark} {_HOT[0] * _was_hot(case)}".strip()


def _note(case: CaseResult, verbose: bool) -> str:
    reason = words.headline(case) if verbose or case.verdict != VERDICT_PASS else ""
    others = words.measured([each for each in case.measurements if each.name not in _SHOWN])
    return f"{marks(case)} {'; '.join(filter(None, [reason, others]))}".strip()
