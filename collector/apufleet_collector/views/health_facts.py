"""Reads all that hosts' health is judged from."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import Column, Connection, Select, select

from apufleet import specs
from apufleet.policy import health_reasons
from apufleet.policy import standings as rules
from apufleet.policy.check_runs import BRIEF, WHOLE, Place, basic_checks, kind_of
from apufleet.policy.health import AHEAD, Facts, RuntimeFacts
from apufleet.stacks import build_of
from apufleet.v1.health_pb2 import HEALTH_DEGRADED, HEALTH_HEALTHY, HealthReason
from apufleet.v1.standing_pb2 import Standing
from apufleet_collector.db import cache, columns
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import AnyRow, hosts, kernel_events, labels, runtimes, standings
from apufleet_collector.findings import context, standing_rows, triage
from apufleet_collector.findings.shared_failures import FailureEvidence
from apufleet_collector.findings.synopses import Synopsis
from apufleet_collector.hosts import inventory, rivals
from apufleet_collector.views.requirements import Asked, Requirements

_HOSTS = select(
    *hosts.c["id", "name", "catalogue_id", "first_seen_at", "attention", "reasons", "had_gpu"],
    *hosts.c["last_seen_at", "address", "rivalry"],
)
_RUNTIMES = select(
    *runtimes.c[
        "host_id",
        "name",
        "device",
        "fingerprint_id",
        "problem",
        "device_named",
        "provides",
        "trial",
    ]
).order_by(runtimes.c.host_id, runtimes.c.position)
_PROVIDED = select(*hosts.c["name", "catalogue_id"], runtimes.c.provides).join_from(hosts, runtimes)
_ROWS = select(
    *standings.c["host_id", "digest", "runtime", "check_name", "device", "variant", "verdict"]
).where(standings.c.device != "")
_STANDINGS = _ROWS.add_columns(standings.c.standing)
_COUNTING = (
    _ROWS.add_columns(*standings.c["job", "fingerprint_id", "checked_at"])
    .add_columns(*hosts.c["name", "catalogue_id"], runtimes.c.provides)
    .join_from(standings, hosts)
    .join(runtimes, (runtimes.c.host_id == hosts.c.id) & (runtimes.c.name == standings.c.runtime))
    # A row with no job says only that the check has no brief case.
    .where(standings.c.job != "")
)
_FAULTS = (
    select(*kernel_events.c["host_id", "kind", "pci", "message", "occurred_at"])
    .join_from(kernel_events, hosts)
    .where(kernel_events.c.kind.in_(health_reasons.FINAL_FAULTS), hosts.c.reasons.is_(None))
    .order_by(kernel_events.c.occurred_at)
)
_SLOWER = {"outlier": "slower than its peers"}


class _Host(NamedTuple):
    row: AnyRow
    runtimes: Sequence[RuntimeFacts]
    checks: frozenset[str]
    basic_checks: Sequence[str]
    asked: Asked


class HostFacts(NamedTuple):
    facts: Facts
    # The part of `facts.reported` that its agent does not know by itself.
    findings: Sequence[HealthReason]


def read(
    db: Connection, now: datetime, host_ids: Sequence[int] | None = None
) -> Iterator[tuple[int, HostFacts]]:
    """Yield the facts of these hosts or of all, by id, in order of name."""
    found, evidence = _hosts(db, host_ids), FailureEvidence.of(db, now)
    stored = defaultdict(list)
    for row in _rows(db, _STANDINGS, standings.c.host_id, host_ids):
        stored[row[0]].append(row)
    findings = defaultdict(list)
    for batch in [None] if host_ids is None else batches(host_ids):
        for row, synopsis, summary in triage.of_speed(db, batch):
            host, case = found[row.host_id], synopsis.worst[0]
            if not _lacks(host, row.runtime, case.name.partition("/")[0]):
                findings[row.host_id].append(_of_finding(host.row.name, row, synopsis, summary))
    faults = {row.host_id: row for row in _rows(db, _FAULTS, kernel_events.c.host_id, host_ids)}

    def standing(row: AnyRow) -> Standing:
        unpacked = standing_rows.unpack(row)
        if row.verdict == "fail":
            unpacked.shared = evidence.is_shared(row.host_id, row.digest)
        return unpacked

    for host_id, host in found.items():
        own = [standing(row) for row in stored[host_id] if _is_asked(row, host)]
        reported = [columns.load(each, HealthReason()) for each in host.row.reasons or ()]
        # An agent of the first release sends the kernel's events, but does not say what lasts.
        if (fault := faults.get(host_id)) and not _has_passed_since(own, fault.occurred_at, now):
            reported.append(
                health_reasons.fault(host.row.name, fault.kind, fault.pci, fault.message)
            )
            reported[-1].time.FromDatetime(fault.occurred_at)
        if host.row.rivalry:
            reported += rivals.warnings(host.row.address, host.row.rivalry, now)
        facts = Facts(
            host=host.row.name,
            runtimes=host.runtimes,
            checks=host.checks,
            basic_checks=host.basic_checks,
            standings=own,
            requirements=host.asked.requirements,
            reported=[*reported, *findings[host_id]],
            attention=host.row.attention,
            had_gpu=bool(host.row.had_gpu),
        )
        yield host_id, HostFacts(facts, findings[host_id])


def counting(db: Connection, host_ids: Sequence[int] | None) -> list[AnyRow]:
    """List the rows of `standings` that count towards health, each with its host's `name`."""
    if host_ids is None:
        return cache.for_snapshot(db, "counting", lambda: _counting(db, _COUNTING, None))
    return _counting(db, _COUNTING, host_ids)


def passing(db: Connection, host_ids: Sequence[int]) -> list[AnyRow]:
    """List those that pass, with `standing` and with `present`, their runtime's fingerprint."""
    query = _COUNTING.add_columns(standings.c.standing, runtimes.c.fingerprint_id.label("present"))
    return _counting(db, query.where(standings.c.verdict == "pass"), host_ids)


def _counting(
    db: Connection, query: Select[*tuple[Any, ...]], host_ids: Sequence[int] | None
) -> list[AnyRow]:
    rows = _rows(db, query, standings.c.host_id, host_ids)
    checks = functools.cache(functools.partial(_runnable, db))
    varied = _hosts(db, list({row.host_id for row in rows if row.variant}))
    return [
        row
        for row in rows
        if row.check_name in checks(row.catalogue_id, row.provides)
        and (not row.variant or _is_asked(row, varied[row.host_id]))
    ]


def runnable(db: Connection, host_ids: Sequence[int], runtime: str = "") -> dict[str, set[str]]:
    """Return, by host name, the checks that the named runtime can run, or else any of them."""
    checks = functools.cache(functools.partial(_runnable, db))
    found: defaultdict[str, set[str]] = defaultdict(set)
    query = _PROVIDED.where(runtimes.c.name == runtime) if runtime else _PROVIDED
    for host, catalogue_id, provides in _rows(db, query, hosts.c.id, host_ids):
        found[host] |= checks(catalogue_id, provides)
    return found


def _runnable(db: Connection, catalogue_id: int, provides: str) -> set[str]:
    checks = inventory.catalogue(db, catalogue_id).checks
    return {check.name for check in checks if specs.can_run(check, provides)}


def _lacks(host: _Host, runtime: str, check: str) -> bool:
    return any(each.name == runtime and check in each.lacks for each in host.runtimes)


def _has_passed_since(own: Sequence[Standing], time: datetime, now: datetime) -> bool:
    """Whether `quick` or a whole check has passed on the GPU since then."""
    return any(
        ended.selection in (WHOLE, BRIEF)
        and time.timestamp() < ended.full.time <= now.timestamp() + AHEAD
        for each in own
        if each.device == "gpu" and rules.verdict(each) in ("pass", "warn")
        for ended in each.completions
    )


def _is_asked(row: AnyRow, host: _Host) -> bool:
    """A variant counts only while a schedule runs it. Otherwise it is an experiment."""
    return not row.variant or Place(*row[2:6]) in host.asked.places


def _hosts(db: Connection, host_ids: Sequence[int] | None) -> dict[int, _Host]:
    labelled: defaultdict[int, dict[str, str]] = defaultdict(dict)
    for host_id, name, value in _rows(db, select(labels), labels.c.host_id, host_ids):
        labelled[host_id][name] = value
    described = _rows(db, _RUNTIMES, runtimes.c.host_id, host_ids)
    stacks = context.stacks(db, (row.fingerprint_id for row in described))
    builds = {key: build_of(stack) for key, stack in stacks.items()}
    rows = sorted(_rows(db, _HOSTS, hosts.c.id, host_ids), key=lambda row: row.name)
    catalogue_of = {row.id: row.catalogue_id for row in rows}
    catalogues = {key: inventory.catalogue(db, key) for key in set(catalogue_of.values())}
    lacking = functools.cache(lambda key, provides: specs.lacking(catalogues[key], provides))
    own, kinds = defaultdict(list), defaultdict(list)
    for host_id, name, device, stack, problem, named, provides, trial in described:
        # An agent of the first release does not say, but takes the CPU beside a GPU only if told.
        is_named = named or "gfx_target" in stacks[stack]
        lacks = lacking(catalogue_of[host_id], provides)
        own[host_id].append(
            RuntimeFacts(name, device, builds[stack], problem, is_named, lacks, trial=bool(trial))
        )
        kinds[host_id].append((name, device, provides, bool(trial)))
    checks = {
        key: (frozenset(check.name for check in each.checks), basic_checks(each))
        for key, each in catalogues.items()
    }
    requirements, found = Requirements(db), {}
    for row in rows:
        kind = tuple(kinds[row.id])
        # A time from a clock that was ahead must not put off what is due.
        is_ahead = (row.first_seen_at - row.last_seen_at).total_seconds() > AHEAD
        joined = datetime.min.replace(tzinfo=UTC) if is_ahead else row.first_seen_at
        asked = requirements.of(labelled[row.id], row.catalogue_id, kind, joined)
        found[row.id] = _Host(row, own[row.id], *checks[row.catalogue_id], asked)
    return found


def _rows(
    db: Connection,
    query: Select[*tuple[Any, ...]],
    host: Column[int],
    host_ids: Sequence[int] | None,
) -> Sequence[AnyRow]:
    if host_ids is None:
        return db.execute(query).all()
    narrowed = (query.where(host.in_(batch)) for batch in batches(host_ids))
    return [row for each in narrowed for row in db.execute(each).all()]


def _of_finding(host: str, row: AnyRow, synopsis: Synopsis, summary: str) -> HealthReason:
    case = synopsis.worst[0]
    where, check = health_reasons.where(row.runtime), case.name.partition("/")[0]
    options = health_reasons.options(row.runtime, kind_of(row.device), case.variant, {})
    accept = f"`apufleet findings accept {row.public_id}`"
    reason = HealthReason(
        health=HEALTH_DEGRADED,
        kind="slow",
        cause=f"it is {_SLOWER.get(row.kind, 'slower than it was')} {where}",
        detail=f"{summary}; it ends with three runs at the usual speed, or with {accept}",
        command=health_reasons.submit(host, [check, *options]),
        runtime=row.runtime,
        case_count=synopsis.cases,
        change=case.change or 0,
        finding_id=row.public_id,
        time=row.began_at,
    )
    if row.kind == "backend_gone":
        reason.health, reason.kind = HEALTH_HEALTHY, row.kind
        reason.detail = summary
        reason.cause = f"a fused attention back end has gone {where}"
    return reason
