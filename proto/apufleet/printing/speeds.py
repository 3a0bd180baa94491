"""The main speeds of one job, and those of several jobs side by side."""

import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from apufleet import case_ids
from apufleet.printing import benchmarks, changes, host_names, words
from apufleet.printing.families import grouped
from apufleet.printing.job_places import JobPlaces
from apufleet.printing.sections import Section
from apufleet.printing.terminal import Cell, Styled, columns
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import BETTER_LOWER, VERDICT_PASS, VERDICT_WARN, CaseResult, Measurement

# The rows of a summary, which its checks share.
_ROWS = 12
_FEWEST_A_CHECK = 2
# More jobs than this get a median and a range in place of a column each.
_MOST_COLUMNS = 6
_NAME_WIDTH = 14
_NOT_CLEAN = "*"


class _Timing(NamedTuple):
    place: str
    runtime: str
    case: CaseResult


def of_job(job: Job) -> list[Section]:
    """A table for each device."""
    timed = list(filter(_is_timed, job.cases))
    chosen = _chosen(timed)
    found = []
    for place, cases in grouped((c for c in timed if c.id in chosen), words.place).items():
        rows: list[list[Cell]] = [[c.id, _figure(c), benchmarks.remark(c, job)] for c in cases]
        found.append(Section("Speed", place, rows=rows, right=[1], notes=benchmarks.legend(cases)))
    return found + _left_out(timed, chosen)


def of_jobs(jobs: Sequence[Job], *, verbose: bool) -> list[Section]:
    """A column for each of a few jobs. For many: the median, the range and the slowest.

    A job is named by its host, or by its id if the host has several in that runtime.
    """
    place = JobPlaces(jobs).of
    shared = Counter(map(place, jobs))
    timings = [
        _Timing(place(job) if shared[place(job)] == 1 else job.id[:8], job.spec.runtime, case)
        for job in jobs
        for case in filter(_is_timed, job.cases)
    ]
    cases = [each.case for each in timings]
    chosen = {case.id for case in cases} if verbose else _chosen(cases)
    shown = [each for each in timings if each.case.id in chosen]
    if len({each.place for each in shown}) <= _MOST_COLUMNS:
        # torch and llama.cpp run different checks, and would leave each other's column empty.
        checks = _split(shown, lambda each: each.case.check)
        runtimes = {own[0].case.check: frozenset(it.runtime for it in own) for own in checks}
        by_place = _split(shown, lambda each: (words.place(each.case), runtimes[each.case.check]))
        found = [_side_by_side(group) for group in by_place]
    else:
        # The median of two runtimes' speeds would be neither's.
        named = len({each.runtime for each in shown}) > 1
        by_place = _split(shown, lambda each: (words.place(each.case), each.runtime))
        found = [_spread(group, named) for group in by_place]
    return found + _left_out(cases, chosen)


def _is_timed(case: CaseResult) -> bool:
    worked = case.verdict in (VERDICT_PASS, VERDICT_WARN)
    return worked and bool(case.definition and case.measurements)


def _chosen(timed: Sequence[CaseResult]) -> set[str]:
    """The ids of all the cases if they are few, and else of the most telling of each check."""
    distinct = list({case.id: case for case in timed}.values())
    if len(distinct) <= _ROWS:
        return {case.id for case in distinct}
    checks = grouped(distinct, lambda case: case.check)
    share = max(_ROWS // len(checks), _FEWEST_A_CHECK)
    return {case_id for cases in checks.values() for case_id in _telling_first(cases)[:share]}


def _telling_first(cases: Sequence[CaseResult]) -> list[str]:
    """The headline cases, and then each kind of work in turn, in its plainest and largest form."""

    def is_other(case_id: str) -> bool:
        return not case_ids.matches(case_id, case_ids.HEADLINES)

    ids = sorted(
        (case.id for case in reversed(cases)), key=lambda it: (is_other(it), it.count("/"))
    )
    turns, kinds = {}, Counter[str]()
    for case_id in ids:
        kind = "/".join(case_id.split("/")[:2])
        turns[case_id] = kinds[kind]
        kinds[kind] += 1
    order = {case.id: at for at, case in enumerate(cases)}
    return sorted(ids, key=lambda it: (is_other(it), turns[it], order[it]))


def _left_out(timed: Sequence[CaseResult], chosen: set[str]) -> list[Section]:
    total = len({case.id for case in timed})
    text = f"These are {len(chosen)} of {total:,} timed cases; --verbose shows all."
    return [Section(notes=[("", text)])] if len(chosen) < total else []


def _split(timings: Sequence[_Timing], key: Callable[[_Timing], Hashable]) -> list[list[_Timing]]:
    groups: dict[Hashable, list[_Timing]] = {}
    for each in timings:
        groups.setdefault(key(each), []).append(each)
    return list(groups.values())


def _rows(timings: Sequence[_Timing]) -> Iterator[tuple[str, list[_Timing]]]:
    """Each case with its timings. Those that did different work under one id are kept apart."""
    for same_id in _split(timings, lambda each: each.case.id):
        groups = _split(same_id, lambda it: (*benchmarks.work(it.case), _speed(it.case).unit))
        works = [benchmarks.work(group[0].case) for group in groups]
        for group, work in zip(groups, works, strict=True):
            own = [word for word in work if any(word not in other for other in works)]
            yield " ".join([group[0].case.id, *own]), group


def _side_by_side(timings: Sequence[_Timing]) -> Section:
    places = list(dict.fromkeys(each.place for each in timings))
    short = _short(places)
    rows: list[list[Cell]] = []
    for name, group in _rows(timings):
        cells = {each.place: _marked(each.case) for each in group}
        rows.append([name, *(cells.get(place, Styled("not timed", "dim")) for place in places), ""])
    return Section(
        "Speed",
        words.place(timings[0].case),
        ["case", *(Styled(short[place], "dim") for place in places), ""],
        rows,
        right=range(1, 1 + len(places)),
        notes=_notes(timings),
        splits=True,
    )


def _spread(timings: Sequence[_Timing], named: bool) -> Section:
    places = list(dict.fromkeys(each.place for each in timings))
    short = _short(places)
    rows: list[list[Cell]] = []
    for name, group in _rows(timings):
        first = _speed(group[0].case)
        lower = first.better == BETTER_LOWER or first.unit == "s"
        ordered = sorted(group, key=lambda each: _speed(each.case).value, reverse=lower)
        values = [_speed(each.case).value for each in ordered]
        median, slowest = statistics.median(values), ordered[0]
        who = f"slowest: {short[slowest.place]}" + _NOT_CLEAN * bool(benchmarks.marks(slowest.case))
        if min(values) > 0:
            who += f", {changes.speed((values[0] / median) ** (-1 if lower else 1) - 1).text}"
        if len(group) < len(places):
            who += f" (of {words.counted(len(group), 'host')} that timed it)"
        rows.append([name, changes.quantity(median, first.unit), _range(values, first.unit), who])
    runtime = f", runtime {timings[0].runtime}" * named
    return Section(
        "Speed",
        f"{words.place(timings[0].case)}{runtime}, across {words.counted(len(places), 'host')}",
        ["case", "median", "range", ""],
        rows,
        right=[1, 2],
        notes=_notes(timings),
    )


def _short(places: Sequence[str]) -> dict[str, str]:
    return host_names.shortened(places, max(_NAME_WIDTH, columns() // 6))


def _range(values: Sequence[float], unit: str) -> str:
    """Such as "20.1-30.5 TFLOP/s"."""
    low, high = (changes.quantity(value, unit) for value in (min(values), max(values)))
    number, _, suffix = low.partition(" ")
    return f"{number}-{high}" if high.endswith(f" {suffix}") else f"{low} to {high}"


def _notes(timings: Sequence[_Timing]) -> list[tuple[str, str]]:
    """Each mark, with its meaning and its hosts."""
    notes = []
    for mark, meaning in benchmarks.legend([each.case for each in timings]):
        places = dict.fromkeys(it.place for it in timings if mark in benchmarks.marks(it.case))
        notes.append((_NOT_CLEAN, f"{meaning}: {host_names.some(list(places), columns() - 20)}"))
    return notes


def _speed(case: CaseResult) -> Measurement:
    return benchmarks.main_measurement(case) or case.measurements[0]


def _figure(case: CaseResult) -> str:
    return changes.quantity(_speed(case).value, _speed(case).unit)


def _marked(case: CaseResult) -> str:
    return _figure(case) + _NOT_CLEAN * bool(benchmarks.marks(case))
