"""The history of benchmark cases: a chart for each series, or a table of many."""

from collections import Counter
from collections.abc import Sequence

from apufleet import stacks
from apufleet.printing import changes, charts, host_names, words
from apufleet.printing.terminal import (
    GAP,
    Cell,
    Styled,
    columns,
    print_heading,
    print_line,
    print_table,
    print_text,
    width,
)
from apufleet.v1 import history_pb2
from apufleet.v1.history_pb2 import Point, Series
from apufleet.v1.host_pb2 import HOST_STATE_RESIDENT
from apufleet.v1.result_pb2 import BETTER_LOWER

# On a wider terminal the eye would lose the row.
_WIDEST_CHART = 120
_FEWEST_RUNS = 8
_SPARKLINE_RUNS = 20
_STATUSES = {
    history_pb2.SERIES_STATUS_LEARNING: Styled("too little history", "dim"),
    history_pb2.SERIES_STATUS_STEADY: Styled("steady", "green"),
    history_pb2.SERIES_STATUS_SUSPECTED: Styled("awaits a rerun", "yellow"),
    history_pb2.SERIES_STATUS_SLOWER: Styled("slower", "red"),
    history_pb2.SERIES_STATUS_FASTER: Styled("faster", "green"),
}


def print_chart(series: Series) -> None:
    print_heading(Styled(series.case_id, "bold"), " on ", Styled(series.host, "bold"))
    print_text(Styled(", ".join(filter(None, setting(series))), "dim"), 2)
    standing = status(series)
    print_text(Styled(series.summary or standing.text, standing.style), 2)
    if not series.points:
        return
    print_text(_figures(series), 2)
    print_line()
    for line in charts.chart(series, min(columns(), _WIDEST_CHART) - 2):
        print_line("  ", *line)
    print_line()
    key: list[list[Cell]] = [
        [Styled(letter, "cyan"), _stack_change(series.points[at])]
        for at, letter in charts.lettered(series.points).items()
    ]
    if any(map(charts.is_contended, series.points)):
        meaning = "timed under contention, and kept out of the baseline"
        key.append([Styled(charts.CONTENDED, "yellow"), meaning])
    print_table(key, indent=2)
    if key:
        print_line()


def print_overview(found: Sequence[Series], *, verbose: bool = False) -> None:
    """A table for each case or, of one host, for each check.

    Without `verbose`, a row has only as many of the latest runs as fit.
    """
    one_host = len({series.host for series in found}) == 1
    tables: dict[tuple[str, str], list[Series]] = {}
    for series in found:
        subject = series.case_id.partition("/")[0] if one_host else series.case_id
        tables.setdefault((subject, series.device), []).append(series)
    whole = True
    for (subject, device), group in tables.items():
        print_heading(
            Styled(subject, "bold"), f" on {group[0].host}," * one_host or " on", f" {device}"
        )
        whole &= _print_table(group, one_host, verbose)
        print_line()
    recent = [point for series in found for point in series.points[-_SPARKLINE_RUNS:]]
    key = ["| a stack change"] * any(point.stack_changes for point in recent)
    key += [f"{charts.CONTENDED} a run under contention"] * any(map(charts.is_contended, recent))
    key += [f"--verbose shows the latest {_SPARKLINE_RUNS} runs"] * (not whole)
    if key:
        print_text(Styled("; ".join(key), "dim"))
    print_text(_count(found))


def _print_table(group: Sequence[Series], one_host: bool, verbose: bool) -> bool:
    """Return whether there was room for all the runs."""
    names = [(s.case_id.partition("/")[2] or s.case_id) if one_host else s.host for s in group]
    settings: dict[str, list[list[str]]] = {}
    for name, series in zip(names, group, strict=True):
        settings.setdefault(name, []).append(setting(series))
    header = ["case" if one_host else "host", "latest", "vs baseline", "status", "runs", "setting"]
    rows: list[list[Cell]] = []
    for name, series in zip(names, group, strict=True):
        latest = _latest(series)
        figure = changes.quantity(latest.value, series.unit) if latest else ""
        # Only the parts of the setting in which series of one host and case differ are given.
        telling = zip(setting(series), zip(*settings[name], strict=True), strict=True)
        differing = ", ".join(part for part, all_ in telling if part and len(set(all_)) > 1)
        rows.append([name, figure, _against_baseline(series), status(series), "", differing])
    used = sum(
        len(GAP) + max(map(width, [title, *cells]))
        for title, cells in zip(header[:4], zip(*rows, strict=True), strict=False)
        if any(map(width, cells))
    )
    room = max(columns() - used - 2, _FEWEST_RUNS)
    whole = True
    for row, series in zip(rows, group, strict=True):
        points = series.points[-_SPARKLINE_RUNS:]
        while not verbose and len(charts.sparkline(points)) > room:
            points, whole = points[1:], False
        row[4] = charts.sparkline(points)
    print_table(rows, header, indent=2, right=[1, 2])
    return whole


def _count(found: Sequence[Series]) -> str:
    """Such as "12 series: 2 slower (on halo-3), 10 steady"."""
    parts = []
    for value, count in sorted(Counter(each.status for each in found).items(), reverse=True):
        hosts = list(dict.fromkeys(each.host for each in found if each.status == value))
        is_slower = value == history_pb2.SERIES_STATUS_SLOWER
        said = _STATUSES.get(value, Styled("unknown")).text
        said = {"too little history": f"with {said}", "awaits a rerun": "to be rerun"}.get(
            said, said
        )
        parts.append(f"{count:,} {said}" + f" (on {host_names.some(hosts, 40)})" * is_slower)
    return f"{len(found):,} series: {', '.join(parts)}"


def setting(series: Series) -> list[str]:
    resident = "beside a loaded model" if series.host_state == HOST_STATE_RESIDENT else ""
    return [f"runtime {series.runtime}", series.variant, series.definition, resident]


def status(series: Series) -> Styled:
    return _STATUSES.get(series.status, Styled(""))


def _latest(series: Series) -> Point | None:
    """The latest run that counts."""
    return next((each for each in reversed(series.points) if not charts.is_contended(each)), None)


def _against_baseline(series: Series) -> Styled:
    latest = _latest(series)
    if not latest or latest.value <= 0 or series.baseline <= 0:
        return Styled("")
    ratio = latest.value / series.baseline
    change = (1 / ratio if series.better == BETTER_LOWER else ratio) - 1
    text, style = changes.speed(change)
    return Styled(text, style if abs(change) >= series.minimum_effect else "")


def _figures(series: Series) -> str:
    direction = "lower" if series.better == BETTER_LOWER else "higher"
    runs = words.counted(len(series.points), "run")
    parts = [f"{words.title(series.measurement)} on {series.device}, {direction} is better: {runs}"]
    if latest := _latest(series):
        parts.append(f"latest {changes.quantity(latest.value, series.unit)}")
    if series.HasField("baseline"):
        parts.append(f"baseline {changes.quantity(series.baseline, series.unit)}")
    if series.HasField("minimum_effect"):
        parts.append(f"a finding needs {changes.quantity(series.minimum_effect, '1')}")
    return ", ".join(parts)


def _stack_change(point: Point) -> str:
    return f"{words.moment(point.time)}, job {point.job_id}: {stacks.describe(point.stack_changes)}"
