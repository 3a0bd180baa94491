"""The hosts-by-checks grid: filtered, with the worst hosts first, a page at a time."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from apufleet.policy.health import Assessment, name_of
from apufleet.v1.finding_pb2 import FINDING_KIND_IMPROVEMENT, Finding
from apufleet.v1.health_pb2 import HEALTH_STALE, HEALTH_UNTESTED, Health, HealthReason
from apufleet_collector.views.fleet import CheckVerdict, HostSummary, OtherBuilds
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
    # By check: why the pass in its cell no longer counts, if it does not.
    outdated: dict[str, str] = field(default_factory=dict)


def why_outdated(reasons: Iterable[HealthReason], cell: CheckVerdict, builds: OtherBuilds) -> str:
    """Say why a pass no longer counts, or nothing. A reason that names no check discounts all."""
    if cell.verdict != "pass":
        return ""
    if cell.place in builds:
        tested, present = builds[cell.place]
        on = f"build {tested}" if tested else "an unknown build"
        return f"it ran on {on}, and the build is now {present}"
    causes = (
        each.cause
        for each in reasons
        if each.health in (HEALTH_UNTESTED, HEALTH_STALE) and each.runtime == cell.runtime
        if cell.check in each.checks or not each.checks
    )
    return next(causes, "")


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
    builds: OtherBuilds,
    order: Sequence[str],
) -> list[str]:
    """Put these hosts' verdicts into their cells, and return the columns' checks, in `order`."""
    by_name = {row.host.name: row for row in rows}
    for each in sorted(verdicts, key=lambda each: each.rank):
        row = by_name[each.host]
        shown = row.cells.setdefault(each.check, each)
        why = why_outdated(row.judged.reasons, each, builds)
        # A pass in one runtime must not hide an outdated one in another.
        if why and shown.verdict == "pass" and each.check not in row.outdated:
            row.cells[each.check], row.outdated[each.check] = each, why
        if finding := slowed.get((each.host, each.runtime, each.check)):
            row.slower[each.check] = finding
    present = {check for row in rows for check in row.cells}
    return [check for check in order if check in present] + sorted(present - set(order))


def _worst_first(row: Row) -> tuple[int, bool, bool, str]:
    return row.judged.health, row.host.online, not row.judged.reasons, row.host.name
