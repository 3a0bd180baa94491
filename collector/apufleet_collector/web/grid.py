"""The hosts-by-checks grid: filtered, with the worst hosts first, a page at a time."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from apufleet.policy.health import Assessment, name_of
from apufleet.v1.finding_pb2 import FINDING_KIND_IMPROVEMENT, Finding
from apufleet.v1.health_pb2 import HEALTH_STALE, HEALTH_UNTESTED, Health, HealthReason
from apufleet_collector.views.fleet import CheckVerdict, HostSummary
from apufleet_collector.web import paging, search

PAGE_SIZE = 100
# Values of ?show=. A host has one health, and may have either of the others besides.
HEALTHS = tuple(name_of(each) for each in Health.values() if each)
BESIDES = {"offline": "offline", "findings": "with findings"}
STATES = ("idle", "resident", "busy", "held", "unknown", "offline")


@dataclass
class Row:
    host: HostSummary
    judged: Assessment
    # The values of ?show= that list it.
    groups: set[str]
    # By check: the worst among its runtimes and devices.
    cells: dict[str, CheckVerdict] = field(default_factory=dict)
    # By benchmark: the finding that says that it is slow.
    slower: dict[str, str] = field(default_factory=dict)


def is_outdated(reasons: Iterable[HealthReason], cell: CheckVerdict) -> bool:
    """Whether it is a pass that a reason discounts. One that names no check discounts them all."""
    return cell.verdict == "pass" and any(
        each.runtime == cell.runtime and (cell.check in each.checks or not each.checks)
        for each in reasons
        if each.health in (HEALTH_UNTESTED, HEALTH_STALE)
    )


@dataclass(frozen=True)
class Grid:
    rows: paging.Page[Row]
    # The hosts that pass every filter but ?show=, and how many of them each value of it lists.
    hosts: int
    counts: Counter[str]


def build(
    hosts: Sequence[HostSummary],
    judged: Mapping[str, Assessment],
    findings: Iterable[Finding],
    filters: Mapping[str, str],
) -> Grid:
    """Choose one page of rows by the query string. `judged` has the chosen runtime's hosts."""
    state, show, runtime = (filters.get(key, "") for key in ("state", "show", "runtime"))
    troubled = {
        each.host
        for each in findings
        if each.kind != FINDING_KIND_IMPROVEMENT and runtime in ("", each.runtime)
    }
    rows = []
    for host in search.matching(hosts, filters.get("q", "")):
        if host.name in judged and state in ("", host.state, "" if host.online else "offline"):
            own = judged[host.name]
            facts = {"offline": not host.online, "findings": host.name in troubled}
            rows.append(Row(host, own, {name_of(own.health), *filter(facts.get, facts)}))
    chosen = sorted((row for row in rows if show in ("", *row.groups)), key=_worst_first)
    return Grid(
        rows=paging.cut(chosen, PAGE_SIZE, filters.get("page")),
        hosts=len(rows),
        counts=Counter(group for row in rows for group in row.groups),
    )


def fill(
    rows: Sequence[Row],
    verdicts: Iterable[CheckVerdict],
    slowed: Mapping[tuple[str, str, str], str],
    order: Sequence[str],
) -> list[str]:
    """Put these hosts' verdicts into their cells, and return the columns' checks, in `order`."""
    by_name = {row.host.name: row for row in rows}
    for each in sorted(verdicts, key=lambda each: each.rank):
        by_name[each.host].cells.setdefault(each.check, each)
        if finding := slowed.get((each.host, each.runtime, each.check)):
            by_name[each.host].slower[each.check] = finding
    present = {check for row in rows for check in row.cells}
    return [check for check in order if check in present] + sorted(present - set(order))


def _worst_first(row: Row) -> tuple[int, bool, bool, str]:
    return row.judged.health, row.host.online, not row.judged.reasons, row.host.name
