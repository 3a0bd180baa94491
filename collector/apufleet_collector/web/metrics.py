"""The collector's /metrics, read from the database at each scrape."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from prometheus_client.utils import floatToGoString
from sqlalchemy import Connection

from apufleet import __version__
from apufleet.errors import Unavailable
from apufleet.policy.health import name_of
from apufleet_collector.db.columns import FINDING_KINDS, FINDING_STATES, SUSPECTS
from apufleet_collector.db.database import Database
from apufleet_collector.findings import triage
from apufleet_collector.hosts import inventory
from apufleet_collector.jobs import listing
from apufleet_collector.notify import outbox
from apufleet_collector.views import fleet, health
from apufleet_collector.web.metric_families import FAMILIES, HEADLINES_A_HOST, VERSIONS

Series = tuple[str, tuple[str, ...], float | None]

# Characters of a version. A host may send thousands.
_LONGEST_VERSION = 100
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


def exposition(database: Database, headlines: Sequence[str]) -> str:
    """Write Prometheus's text format by hand, as prometheus_client takes a second for a fleet."""
    try:
        with database.reading() as db:
            found = list(_read(db, headlines, datetime.now(UTC)))
    except Unavailable:
        return outage()
    return _text([("apufleet_database_up", (), not database.problem), *found])


def outage() -> str:
    """Return the metrics for when the database is down."""
    return _text([("apufleet_database_up", (), 0)])


def _text(found: Sequence[Series]) -> str:
    escaped = functools.cache(lambda text: text.translate(_ESCAPES))
    patterns = {name: _pattern(name, family.labels) for name, family in FAMILIES.items()}
    lines: dict[str, list[str]] = {name: [] for name in FAMILIES}
    for name, values, value in [("apufleet_collector_info", (__version__,), 1), *found]:
        if value is not None:
            number = floatToGoString(value)  # type: ignore[no-untyped-call]
            lines[name].append(patterns[name].format(number, *map(escaped, values)))
    return "".join(
        f"# HELP {name} {FAMILIES[name].help}\n# TYPE {name} gauge\n{''.join(samples)}"
        for name, samples in lines.items()
        if samples
    )


def _pattern(name: str, labels: Sequence[str]) -> str:
    """Return a sample's line for str.format, which takes the value and then those of the labels."""
    pairs = ",".join(f'{label}="{{{labels.index(label) + 1}}}"' for label in sorted(labels))
    return name + ("{{" + pairs + "}}" if labels else "") + " {0}\n"


def _read(db: Connection, headlines: Sequence[str], now: datetime) -> Iterator[Series]:
    for state, count in zip(("online", "offline"), inventory.count(db, now), strict=True):
        yield "apufleet_hosts", (state,), count
    for state, count in listing.count_unfinished(db).items():
        yield "apufleet_jobs", (state,), count
    for receiver in outbox.states(db):
        yield "apufleet_notifications_waiting", (receiver.name,), receiver.waiting
        yield "apufleet_notification_failures", (receiver.name,), receiver.failures
        yield "apufleet_notifications_dropped", (receiver.name,), receiver.dropped
    yield from _hosts(db, now)
    # Alerts rest on failures and findings, so those of trial runtimes are left out.
    trials = inventory.on_trial(db)
    yield from _verdicts(db, now, trials)
    for line in fleet.headlines(db, headlines, HEADLINES_A_HOST, now):
        work = line.workload
        case = (line.host, work.runtime, work.device, work.name, work.variant)
        yield "apufleet_benchmark_value", (*case, work.unit), line.value
        yield "apufleet_benchmark_baseline_ratio", case, line.baseline_ratio
        yield "apufleet_benchmark_peer_ratio", case, line.peer_ratio
    builds = fleet.builds_of_findings(db)
    counts = Counter(
        (
            finding.host,
            FINDING_KINDS.word(finding.kind) or "",
            FINDING_STATES.word(finding.state) or "",
            SUSPECTS.word(finding.attribution.suspect) or "unclear",
            builds.get(finding.id, ""),
        )
        for finding in triage.unended(db, now)
        if (finding.host, finding.runtime) not in trials
    )
    for labels, count in counts.items():
        yield "apufleet_findings", labels, count


def _hosts(db: Connection, now: datetime) -> Iterator[Series]:
    for host in fleet.read(db, now):
        sleeps = "true" if host.labels.get("sleeps", "").lower() == "true" else "false"
        yield "apufleet_host_online", (host.name, sleeps), host.online
        yield "apufleet_host_status", (host.name, host.state if host.online else "offline"), 1
        if host.attention:
            yield "apufleet_host_needs_attention", (host.name,), 1
    for name, time in fleet.joined(db).items():
        yield "apufleet_host_joined_timestamp_seconds", (name,), int(time.timestamp())
    for place, stack in fleet.stacks(db).items():
        versions = (stack.components.get(name, "")[:_LONGEST_VERSION] for name in VERSIONS)
        yield "apufleet_stack_info", (*place, stack.build, *versions), 1
        if stack.changed_at:
            yield (
                "apufleet_stack_change_timestamp_seconds",
                place,
                int(stack.changed_at.timestamp()),
            )


def _verdicts(db: Connection, now: datetime, trials: set[tuple[str, str]]) -> Iterator[Series]:
    for host, judged in health.of_hosts(db, now).items():
        yield "apufleet_host_health", (host, name_of(judged.health)), 1
        reasons = ((name_of(each.health), each.kind, each.runtime) for each in judged.reasons)
        for labels in dict.fromkeys(reasons):
            yield "apufleet_host_health_reason", (host, *labels), 1
    for each in fleet.verdicts(db):
        yield "apufleet_verdict", (*each.place, each.verdict), 1
        yield "apufleet_verdict_timestamp_seconds", each.place, int(each.checked_at.timestamp())
    by_place = defaultdict(list)
    for failure in fleet.failures(db, now):
        if failure.place[:2] not in trials:
            by_place[failure.place].append(failure)
    for place, variants in by_place.items():
        worst = max(variants, key=lambda each: (not each.shared, each.build))
        scope = "build" if worst.shared else "host"
        state = "acknowledged" if all(each.acknowledged for each in variants) else "open"
        yield "apufleet_failure", (*place, worst.build, scope, state), 1
