"""The hosts-by-checks grid: filtered, with the worst hosts first, a page at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from apufleet.v1.finding_pb2 import FINDING_KIND_IMPROVEMENT, Finding
from apufleet_collector.views.fleet import CheckVerdict, HostSummary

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
    rows: Sequence[Row]
    # Hosts that match, on all pages.
    matching: int
    page: int
    pages: int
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
    chosen = sorted((row for row in rows.values() if _matches(row, filters)), key=_worst_first)
    present = {check for row in chosen for check in row.cells}
    pages = max(-(-len(chosen) // PAGE_SIZE), 1)
    asked = filters.get("page", "")[:6]
    page = min(max(int(asked), 1), pages) if asked.isascii() and asked.isdigit() else 1
    return Grid(
        checks=[check for check in order if check in present] + sorted(present - set(order)),
        rows=chosen[(page - 1) * PAGE_SIZE : page * PAGE_SIZE],
        matching=len(chosen),
        page=page,
        pages=pages,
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
    """Whether a row passes the filters. A search term is in a name or label, or is KEY=VALUE."""
    labels = [f"{key}={value}".lower() for key, value in row.host.labels.items()]
    texts = [row.host.name.lower(), *labels]
    return (
        filters.get("show", "") in ("", *row.groups)
        and filters.get("state", "") in ("", row.host.state)
        and (not filters.get("runtime") or bool(row.cells))
        and all(
            term in labels if "=" in term else any(term in text for text in texts)
            for term in filters.get("q", "").lower().split()[:16]
        )
    )
