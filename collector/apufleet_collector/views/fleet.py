"""The whole fleet at one moment, for its page and its metrics."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from apufleet import case_ids
from apufleet.policy import standings as rules
from apufleet.stacks import build_of
from apufleet.v1.standing_pb2 import CASE_STATE_FAILED
from apufleet.verdicts import WORST_FIRST
from apufleet_collector.analysis import baselines
from apufleet_collector.db.columns import VERDICTS
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import (
    AnyRow,
    findings,
    hosts,
    labels,
    runtimes,
    series,
    stack_history,
    standings,
    workloads,
)
from apufleet_collector.findings import context, standing_rows, synopses
from apufleet_collector.findings.peers import RECENT
from apufleet_collector.findings.shared_failures import FailureEvidence
from apufleet_collector.hosts import inventory
from apufleet_collector.views import health_facts

_COLUMNS = hosts.c[
    "id", "name", "state", "state_reason", "cordon_reason", "attention", "last_seen_at",
    "address", "metrics_address",
]  # fmt: skip
# Host, runtime, check and device.
Place = tuple[str, str, str, str]
# For passes that are from another build: that build, and the present one.
OtherBuilds = Mapping[Place, tuple[str, str]]


class HostSummary(NamedTuple):
    name: str
    labels: Mapping[str, str]
    online: bool
    state: str
    reason: str
    attention: str
    last_seen_at: datetime
    address: str
    metrics_address: str


class CheckVerdict(NamedTuple):
    host: str
    runtime: str
    check: str
    device: str
    verdict: str
    checked_at: datetime
    # The job that explains the verdict.
    job: str
    fingerprint_id: int | None

    @property
    def place(self) -> Place:
        return self.host, self.runtime, self.check, self.device

    @property
    def rank(self) -> int:
        """A sort key that puts the worst verdict first."""
        return WORST_FIRST.index(VERDICTS.value(self.verdict))


class Failure(NamedTuple):
    place: Place
    build: str
    # Whether its build is to blame.
    shared: bool
    # Whether all its failing cases belong to acknowledged findings.
    acknowledged: bool


class Headline(NamedTuple):
    host: str
    # A row of `workloads`.
    workload: AnyRow
    value: float
    # Speed over that of the host's own baseline, and over its peers' median.
    baseline_ratio: float | None
    peer_ratio: float | None


class Stack(NamedTuple):
    build: str
    components: Mapping[str, str]
    # None while it is the first on record.
    changed_at: datetime | None


def read(db: Connection, now: datetime) -> list[HostSummary]:
    """Return every host, in order of name."""
    by_host: defaultdict[int, dict[str, str]] = defaultdict(dict)
    for host_id, name, value in db.execute(select(*labels.c["host_id", "name", "value"])).all():
        by_host[host_id][name] = value
    query = select(*_COLUMNS, inventory.online(now).label("online")).order_by(hosts.c.name)
    return [
        HostSummary(
            row.name,
            by_host[row.id],
            row.online,
            *inventory.state_of(row),
            row.attention,
            row.last_seen_at,
            row.address,
            row.metrics_address,
        )
        for row in db.execute(query).all()
    ]


def joined(db: Connection) -> dict[str, datetime]:
    return dict(db.execute(select(hosts.c.name, hosts.c.first_seen_at)).all())


def stacks(db: Connection) -> dict[tuple[str, str], Stack]:
    """Return the stacks that have been read, by host and runtime."""
    own = stack_history.c["host_id", "runtime"]
    latest = select(*own, func.max(stack_history.c.seen_at).label("changed_at"))
    latest = latest.group_by(*own).having(func.count() > 1)
    changed = {(row.host_id, row.runtime): row.changed_at for row in db.execute(latest).all()}
    rows = db.execute(
        select(hosts.c.id, hosts.c.name, runtimes.c.name, runtimes.c.fingerprint_id)
        .join_from(runtimes, hosts)
        .where(runtimes.c.fingerprint_id.is_not(None))
    ).all()
    found = context.stacks(db, (row.fingerprint_id for row in rows))
    builds = {key: build_of(stack) for key, stack in found.items()}
    return {
        (host, runtime): Stack(builds[key], found[key], changed.get((host_id, runtime)))
        for host_id, host, runtime, key in rows
    }


def verdicts(db: Connection, host_ids: Sequence[int] | None = None) -> list[CheckVerdict]:
    """Return each check's worst verdict among the variants that count towards its host's health."""
    found: dict[Place, CheckVerdict] = {}
    for row in health_facts.counting(db, host_ids):
        each = CheckVerdict(
            row.name, row.runtime, row.check_name, row.device, row.verdict, row.checked_at, row.job,
            row.fingerprint_id,
        )  # fmt: skip
        other = found.setdefault(each.place, each)
        if other is not each:
            found[each.place] = min(
                each, other, key=lambda it: (it.rank, -it.checked_at.timestamp())
            )
    return list(found.values())


def on_other_builds(db: Connection, host_ids: Sequence[int]) -> OtherBuilds:
    """Find the passes that ran on another build than their runtime has now."""
    rows = health_facts.passing(db, host_ids)
    stacks = context.stacks(db, (row.present for row in rows))
    builds = {key: build_of(stack) for key, stack in stacks.items()}
    found = {}
    for row in rows:
        # Not the row's own fingerprint, which a run that tests nothing renews.
        tested, present = rules.build_tested(standing_rows.unpack(row)), builds[row.present]
        if present and tested != present:
            found[row.name, row.runtime, row.check_name, row.device] = tested, present
    return found


def failures(db: Connection, now: datetime) -> list[Failure]:
    """List the checks that fail now. One that fails under several variants is listed for each."""
    answered = (findings.c.state == "acknowledged") & (findings.c.kind == "new_failure")
    known: defaultdict[tuple[int, str], list[bytes]] = defaultdict(list)
    for row in db.execute(select(findings).where(answered)).all():
        for digest, cases in synopses.of(db, row).failing.items():
            known[row.host_id, digest].append(cases)
    evidence, found = FailureEvidence.of(db, now), []
    for row in (each for each in health_facts.counting(db, None) if each.verdict == "fail"):
        _, card = evidence.scorecards(row.digest)[row.host_id]
        builds = list(card.broken)
        if len(builds) != 1:
            # Only the standing, which takes far longer to read, says which is the latest.
            own = (standings.c.host_id == row.host_id, standings.c.digest == row.digest)
            stored = db.execute(select(standings).where(*own)).one()
            failed = rules.groups(standing_rows.unpack(stored), CASE_STATE_FAILED)
            builds = [failed[-1].run.build]
        found.append(
            Failure(
                (row.name, row.runtime, row.check_name, row.device),
                builds[0],
                evidence.is_shared(row.host_id, row.digest),
                card.fails_only(known[row.host_id, row.digest]),
            )
        )
    return found


def slowed(db: Connection) -> dict[tuple[str, str, str], str]:
    """Return the id of a finding that says a benchmark is slow, by host, runtime and benchmark."""
    query = (
        select(hosts.c.name, *findings.c["id", "public_id", "runtime", "synopsis"])
        .join_from(findings, hosts)
        .where(findings.c.ended_at.is_(None))
        .where(findings.c.kind.in_(("regression", "drift", "outlier")))
    )
    return {
        (row.name, row.runtime, check.first_case.partition("/")[0]): row.public_id
        for row in db.execute(query).all()
        for check in synopses.of(db, row).checks
        if check.left
    }


def builds_of_findings(db: Connection) -> dict[str, str]:
    """Return the build on which each unended finding began, by the finding's id."""
    query = select(findings.c.public_id, findings.c.bad_fingerprint_id)
    rows = db.execute(query.where(findings.c.ended_at.is_(None))).all()
    found = context.stacks(db, (row.bad_fingerprint_id for row in rows))
    builds = {key: build_of(stack) for key, stack in found.items()}
    return {public_id: builds[key] for public_id, key in rows}


def headlines(
    db: Connection, patterns: Sequence[str], most: int, now: datetime
) -> Iterator[Headline]:
    """Yield up to `most` series a host, of idle runs of matching cases, the latest first."""
    chosen = {
        row.id: row
        for row in db.execute(select(workloads).where(workloads.c.host_state == "idle"))
        if case_ids.matches(row.name, patterns)
    }
    places = {key: (w.runtime, w.device, w.name, w.variant) for key, w in chosen.items()}
    query = select(hosts.c.name, *series.c["workload_id", "level", "baseline", "peer_level"])
    query = query.add_columns(series.c.job_id).join_from(series, hosts)
    query = query.where(series.c.level.is_not(None), series.c.updated_at > now - RECENT)
    rows = [
        row
        for batch in batches(list(chosen))
        for row in db.execute(query.where(series.c.workload_id.in_(batch))).all()
    ]
    rows.sort(key=lambda row: (-row.job_id, row.workload_id))
    seen, taken = set(), Counter[str]()
    for host, key, level, baseline, peers, _ in map(tuple, rows):
        # Other parameters make another series under the same labels.
        if taken[host] < most and (host, places[key]) not in seen:
            seen.add((host, places[key]))
            taken[host] += 1
            yield Headline(
                host,
                chosen[key],
                baselines.value_of(level, chosen[key].better == "higher"),
                None if baseline is None else math.exp(level - baseline),
                None if peers is None else math.exp(level - peers),
            )
