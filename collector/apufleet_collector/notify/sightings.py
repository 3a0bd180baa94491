"""Reads what is wrong with hosts now: their health, findings, resets and absences."""

import itertools
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import Column, ColumnElement, Connection, Select, func, select

from apufleet.policy.health import Facts, assess
from apufleet.v1.health_pb2 import HEALTH_FAILING, HEALTH_STALE, HEALTH_UNTESTED, HealthReason
from apufleet_collector.db import interning
from apufleet_collector.db.schema import (
    AnyRow,
    findings,
    hosts,
    kernel_events,
    labels,
    stack_history,
)
from apufleet_collector.findings import synopses, workarounds
from apufleet_collector.findings.synopses import Check
from apufleet_collector.findings.workarounds import Answer
from apufleet_collector.hosts import inventory
from apufleet_collector.hosts.kernel_events import RESETS
from apufleet_collector.maintenance.future_times import SKEW
from apufleet_collector.notify import troubles as kinds
from apufleet_collector.notify.troubles import MEMORY, Sighting, Trouble
from apufleet_collector.views import health_facts

# The job that a reset has struck takes a moment to report its failure.
_RESET_WAIT = timedelta(seconds=10)
# Hosts that lose their network together were last heard from up to this far apart.
_OFFLINE_WAIT = timedelta(seconds=45)
# A new or upgraded host has as long to fall idle as a schedule gives it.
_FIRST_TEST_WAIT = timedelta(days=1)
_DETAIL_LENGTH = 500
# By the kind of finding. The others are kinds of slowdown.
_KINDS = {
    "new_failure": kinds.FAILING,
    "improvement": kinds.FASTER,
    "backend_gone": kinds.BACKEND_GONE,
}
# The step in its host's history of stacks on which an event happened.
_STEP = (
    select(func.max(stack_history.c.id))
    .where(stack_history.c.host_id == kernel_events.c.host_id)
    .where(stack_history.c.seen_at <= kernel_events.c.occurred_at)
    .scalar_subquery()
    .label("step")
)
_SLEEPS = select(labels.c.host_id).where(
    labels.c.name == "sleeps", func.lower(labels.c.value) == "true"
)


class Watch(NamedTuple):
    """The circumstances in which a collector looks at its hosts."""

    # When the first receiver was added.
    turned_on: datetime
    # Since when this collector has been running and able to use the database.
    since: datetime
    # As --notify-after.
    after: timedelta
    # How long any trouble waits, for others of its cause.
    wait: timedelta


class _Host(NamedTuple):
    row: AnyRow
    facts: Facts
    reasons: Sequence[HealthReason]
    # The subjects of its troubles that have not ended, as far as people know.
    lasting: Collection[str]


def read(
    db: Connection,
    watch: Watch,
    host_ids: Sequence[int] | None,
    lasting: Mapping[int, Collection[str]],
    opened: Collection[int],
    now: datetime,
) -> tuple[list[Sighting], list[Sighting]]:
    """Return the troubles that are there, and those of `opened` findings that have since ended."""

    def rows(query: Select[*tuple[Any, ...]], host: Column[int]) -> Sequence[AnyRow]:
        return db.execute(query if host_ids is None else query.where(host.in_(host_ids))).all()

    # Health is read first, so that no failure is seen without the finding that came with it.
    facts = {host_id: own.facts for host_id, own in health_facts.read(db, now, host_ids)}
    wanted: ColumnElement[bool] = findings.c.ended_at.is_(None)
    if opened:
        wanted |= findings.c.id.in_(opened) & (findings.c.state == "resolved")
    by_host = defaultdict(list)
    for row in rows(select(findings).where(wanted).order_by(findings.c.id), findings.c.host_id):
        by_host[row.host_id].append(row)
    answers = workarounds.answers(db, itertools.chain(*by_host.values()))
    resets = _resets(db, host_ids, max(now - MEMORY, watch.turned_on - watch.after), now)
    presence = select(*hosts.c["id", "last_seen_at", "cordon_reason"]).add_columns(
        inventory.online(now).label("online"), hosts.c.id.in_(_SLEEPS).label("sleeps")
    )
    present: list[Sighting] = []
    past: list[Sighting] = []
    for row in rows(presence, hosts.c.id):
        if row.id not in facts:
            continue
        reasons = assess(facts[row.id], now.timestamp()).reasons
        host = _Host(row, facts[row.id], reasons, lasting.get(row.id, ()))
        own = {each.trouble.subject: each for each in _failures(host, watch, now)}
        trials = {each.name for each in host.facts.runtimes if each.trial}
        counted_on = [each for each in by_host[row.id] if each.runtime not in trials]
        for finding in counted_on:
            for check in (checks := synopses.of(db, finding).checks):
                sighting = _of_finding(host, finding, check, checks[0], watch)
                if finding.ended_at:
                    past.append(sighting)
                elif counted := _counted(host, sighting, check, own, finding.id in opened):
                    own[counted.trouble.subject] = counted
        present += [*own.values(), *_absences(host, list(own.values()), watch, now)]
        present += _cures(host, counted_on, answers, watch, now)
        if reset := resets.get(row.id):
            culprit = f" (process {reset.process})" if reset.process else ""
            trouble = _trouble(host, kinds.RESET, reset.occurred_at, reset.message + culprit)
            # A reset after an update is news, since the update may have been meant to end them.
            trouble = replace(trouble, subject=_digest(kinds.RESET, reset.step))
            present.append(Sighting(trouble, max(watch.wait, _RESET_WAIT)))
    return present, past


def _resets(
    db: Connection, host_ids: Sequence[int] | None, since: datetime, now: datetime
) -> dict[int, AnyRow]:
    """Return each host's first reset on the last of its stacks that has had one."""
    query = select(*kernel_events.c["id", "host_id"], _STEP)
    query = query.where(kernel_events.c.kind.in_(RESETS), kernel_events.c.occurred_at > since)
    query = query.where(kernel_events.c.occurred_at < now + SKEW)
    if host_ids is not None:
        query = query.where(kernel_events.c.host_id.in_(host_ids))
    every = query.subquery()
    first = select(func.min(every.c.id).label("id"), every.c.step)
    firsts = first.group_by(every.c.host_id, every.c.step).subquery()
    query = select(kernel_events, firsts.c.step).join(firsts, firsts.c.id == kernel_events.c.id)
    return {row.host_id: row for row in db.execute(query.order_by(kernel_events.c.occurred_at))}


def _failures(host: _Host, watch: Watch, now: datetime) -> Iterator[Sighting]:
    for reason in host.reasons:
        if reason.kind == kinds.SHARED_NAME:
            yield Sighting(_trouble(host, reason.kind, now, reason.detail), watch.wait)
        if reason.health != HEALTH_FAILING:
            continue
        began = reason.time.ToDatetime(UTC) if 0 < reason.time.seconds < now.timestamp() else now
        if reason.kind in (kinds.FAULT, kinds.STUCK):
            yield Sighting(_trouble(host, reason.kind, began, reason.detail), watch.wait)
        else:
            place = reason.runtime, "".join(reason.checks[:1])
            yield Sighting(_trouble(host, kinds.FAILING, began, reason.detail, *place), watch.wait)


def _cures(
    host: _Host, own: Sequence[AnyRow], answers: Mapping[str, Answer], watch: Watch, now: datetime
) -> Iterator[Sighting]:
    """Yield the workarounds of a host's failures. One cure is one cause, whatever the build."""
    for finding in (each for each in own if not each.ended_at):
        if (answer := answers.get(finding.workaround)) and answer.is_cure:
            cause = _digest(kinds.WORKAROUND, answer.text.partition("\n")[2])
            trouble = _trouble(host, kinds.WORKAROUND, now, answer.text, finding.runtime)
            yield Sighting(replace(trouble, subject=cause, cause=cause, certain=True), watch.wait)


def _of_finding(host: _Host, finding: AnyRow, check: Check, first: Check, watch: Watch) -> Sighting:
    kind, cause = _KINDS.get(finding.kind, kinds.SLOWER), finding.cause
    name = check.first_case.partition("/")[0]
    trouble = _trouble(host, kind, finding.opened_at, "", finding.runtime, name)
    # Hosts come to one version from different ones, and with different firmware beside it.
    if steps := [(each.get("component"), each.get("after")) for each in cause.get("changes", ())]:
        shared, certain = _digest(kind, steps[0]), True
    elif kind in (kinds.FAILING, kinds.BACKEND_GONE):
        shared, certain = _digest(kind, first.first_case), True
    else:
        shared, certain = _digest(kind, first.first_case.partition("/")[0]), False
    trouble = replace(
        trouble,
        cause=shared,
        certain=certain,
        weight=check.change or check.cases,
        finding_id=finding.id,
    )
    return Sighting(trouble, watch.wait, bool(steps), finding.state == "acknowledged")


def _counted(
    host: _Host, sighting: Sighting, check: Check, own: Mapping[str, Sighting], is_new: bool
) -> Sighting | None:
    """Say what an unended finding counts as. The rule of health alone says what is failing."""
    trouble = sighting.trouble
    if all(each.name != trouble.runtime for each in host.facts.runtimes):
        return None
    if trouble.kind != kinds.FAILING:
        return sighting
    if not check.left:
        return None
    if failing := own.get(trouble.subject):
        return sighting._replace(trouble=replace(trouble, detail=failing.trouble.detail))
    subject = _digest(kinds.BROKEN, trouble.runtime, trouble.check_name)
    if not (is_new or subject in host.lasting):
        return None
    cause = _digest(kinds.BROKEN, trouble.cause)
    return sighting._replace(
        trouble=replace(trouble, kind=kinds.BROKEN, subject=subject, cause=cause)
    )


def _absences(
    host: _Host, own: Sequence[Sighting], watch: Watch, now: datetime
) -> Iterator[Sighting]:
    """Yield that a host is offline or goes untested. A cordon excuses what has yet to begin."""
    row, cordoned = host.row, host.row.cordon_reason is not None
    if not row.online:
        offline = _trouble(host, kinds.OFFLINE, row.last_seen_at, "")
        long = now - max(row.last_seen_at, watch.since) >= watch.after
        if offline.subject in host.lasting or (long and not cordoned and not row.sleeps):
            yield Sighting(offline, min(_OFFLINE_WAIT, watch.after))
    # A crash also leaves the rest of its runtime's cases untested.
    explained = {
        it.trouble.runtime for it in own if it.trouble.kind in (kinds.FAILING, kinds.BROKEN)
    }
    disabled = any(it.trouble.kind in (kinds.FAULT, kinds.STUCK) for it in own)
    gaps = [each for each in host.reasons if each.health in (HEALTH_UNTESTED, HEALTH_STALE)]
    found = {}
    for reason in sorted(gaps, key=lambda each: each.kind != "untested"):
        detail = ": ".join(filter(None, [reason.cause, reason.detail]))
        trouble = _trouble(host, kinds.UNTESTED, now, detail, reason.runtime)
        expected = cordoned or disabled or not row.online
        expected |= reason.health == HEALTH_UNTESTED and reason.runtime in explained
        if trouble.subject in host.lasting or not expected:
            wait = max(watch.after, _FIRST_TEST_WAIT) if reason.kind == "untested" else watch.after
            # Under one subject, so that a move from one to the other is no news.
            kind = kinds.STALE if reason.health == HEALTH_STALE else kinds.UNTESTED
            trouble = replace(trouble, kind=kind, cause=_digest(reason.cause), certain=True)
            # That it cannot be tested is news, even if it was known to be waiting for a test.
            trouble = replace(trouble, weight=float(reason.kind == "not_run"))
            found[trouble.subject] = Sighting(trouble, max(wait, watch.wait))
    yield from found.values()


def _trouble(
    host: _Host, kind: str, began: datetime, detail: str, runtime: str = "", check: str = ""
) -> Trouble:
    subject = _digest(kind, runtime, check)
    return Trouble(
        host_id=host.row.id,
        subject=subject,
        kind=kind,
        runtime=runtime,
        check_name=check,
        cause=subject,
        certain=False,
        detail=detail[:_DETAIL_LENGTH],
        weight=0,
        finding_id=None,
        began_at=began,
    )


def _digest(*parts: object) -> str:
    return interning.digest(json.dumps(parts).encode())
