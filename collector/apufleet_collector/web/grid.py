"""The hosts-by-checks grid: filtered, with the worst hosts first, a page at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from apufleet.v1.finding_pb2 import FINDING_KIND_IMPROVEMENT, Finding
from apufleet_collector.views.fleet import CheckVerdict, HostSummary
from apufleet_collector.web import paging, search

PAGE_SIZE = 100
# A weekly schedule, and a day for the host to fall idle.
STALE_AFTER = timedelta(days=8)
# By the value of ?show=, in the order in which hosts are sorted.
GROUPS = {
    "failing": "failing",
    "findings": "with findings",
    "untested": "not tested",
    "offline": "offline",
    "stale": "stale",
    "healthy": "healthy",
}
STATES = ("idle", "resident", "busy", "held", "unknown")


@dataclass
class Row:
    host: HostSummary
    # By check: the worst among its runtimes and devices.
    cells: dict[str, CheckVerdict] = field(default_factory=dict)
    # By benchmark: the finding that says that it is slow.
    slower: dict[str, str] = field(default_factory=dict)
    groups: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Grid:
    checks: Sequence[str]
    rows: paging.Page[Row]
    # Over the whole fleet.
    hosts: int
    counts: Counter[str]
    runtimes: Sequence[str]


def build(
    hosts: Sequence[HostSummary],
    verdicts: Iterable[CheckVerdict],
    findings: Iterable[Finding],
    slowed: Mapping[tuple[str, str, str], str],
    order: Sequence[str],
    filters: Mapping[str, str],
    now: datetime,
) -> Grid:
    """Build one page of the grid. `order` is that of the checks; `filters` is the query string."""
    rows, runtimes = {each.name: Row(each) for each in hosts}, set()
    own: defaultdict[str, list[CheckVerdict]] = defaultdict(list)
    for each in verdicts:
        runtimes.add(each.runtime)
        if filters.get("runtime", "") in ("", each.runtime):
            own[each.host].append(each)
    troubled = {each.host for each in findings if each.kind != FINDING_KIND_IMPROVEMENT}
    for name, row in rows.items():
        for each in sorted(own[name], key=lambda each: each.rank):
            row.cells.setdefault(each.check, each)
            if finding := slowed.get((name, each.runtime, each.check)):
                row.slower[each.check] = finding
        row.groups = _groups(row, name in troubled, now)
    found = (rows[each.name] for each in search.matching(hosts, filters.get("q", "")))
    chosen = sorted((row for row in found if _matches(row, filters)), key=_worst_first)
    present = {check for row in chosen for check in row.cells}
    return Grid(
        checks=[check for check in order if check in present] + sorted(present - set(order)),
        rows=paging.cut(chosen, PAGE_SIZE, filters.get("page")),
        hosts=len(rows),
        counts=Counter(group for row in rows.values() for group in row.groups),
        runtimes=sorted(runtimes),
    )


def _groups(row: Row, has_findings: bool, now: datetime) -> set[str]:
    verdicts = {cell.verdict for cell in row.cells.values()}
    latest = max((cell.checked_at for cell in row.cells.values()), default=now)
    facts = {
        "failing": "fail" in verdicts or bool(row.host.attention),
        "findings": has_findings,
        # Not tested is never healthy.
        "untested": "error" in verdicts or not verdicts - {"skip"},
        "offline": not row.host.online,
        "stale": now - latest > STALE_AFTER,
    }
    return {group for group, holds in facts.items() if holds} or {"healthy"}


def _worst_first(row: Row) -> tuple[int, str]:
    return min(map(list(GROUPS).index, row.groups)), row.host.name


def _matches(row: Row, filters: Mapping[str, str]) -> bool:
    return (
        filters.get("show", "") in ("", *row.groups)
        and filters.get("state", "") in ("", row.host.state)
        and (not filters.get("runtime") or bool(row.cells))
    )
