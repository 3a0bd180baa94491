"""Completes the standings that 0.1.0 stored, from the results behind them.

Its rows do not say which cases ran, and forgot a failure at the next skip. So the attempts that
matter are counted again, and what retention has removed of them shows no pass.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import Connection, delete, select

from apufleet.policy import standings as rules
from apufleet.policy.check_runs import CheckRun, Place
from apufleet.policy.standings import Key
from apufleet.stacks import build_of
from apufleet.v1 import standing_pb2 as states
from apufleet.v1.result_pb2 import VERDICT_FAIL
from apufleet.v1.standing_pb2 import Run
from apufleet_collector.analysis.scorecards import Scorecard, case_set, members
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import (
    AnyRow,
    attempts,
    case_rows,
    cases,
    finding_cases,
    findings,
    fingerprints,
    jobs,
    standings,
)
from apufleet_collector.findings import attempt_runs, check_status, context, standing_rows
from apufleet_collector.findings.standing_rows import StandingRow, broken, digest_of
from apufleet_collector.findings.updates import FindingUpdates
from apufleet_collector.hosts import connections

_STATES = {
    "fail": states.CASE_STATE_FAILED,
    "error": states.CASE_STATE_ERROR,
    "warn": states.CASE_STATE_WARNED,
}
# Enough to reach past a few partial runs to the last whole one.
_LATEST_JOBS = 5
_OLD = standings.c.standing.is_(None)


def pending(db: Connection) -> Sequence[int]:
    """List the hosts that have rows to complete."""
    return db.scalars(select(standings.c.host_id).where(_OLD).distinct()).all()


def complete_host(db: Connection, host_id: int, now: datetime) -> None:
    connections.lock(db, host_id)
    own = standings.c.host_id == host_id
    stored = db.execute(select(standings).where(own, _OLD)).all()
    # These stood for a runtime that could not start, which its checks' own rows now show.
    db.execute(delete(standings).where(own, _OLD, standings.c.device == ""))
    old = {(row := StandingRow.of(each)).place: (row, each) for each in stored if each.device}
    passes = {place: Scorecard(row.card.passes) for place, (row, _) in old.items()}
    for row, _ in old.values():
        row.card.passes = []
    # The failures that stored attempts show, and so can also show the end of.
    seen: defaultdict[Place, set[Key]] = defaultdict(set)
    for attempt_id in _telling_attempts(db, host_id, stored, list(passes.values())):
        for shown in attempt_runs.stored(db, [attempt_id]):
            for run in (each for each in shown.runs if each.place in old):
                row = old[run.place][0]
                _drop_mended(db, row, run, attempt_id, passes[run.place])
                row.add(db, shown, run)
                seen[run.place] |= rules.keys(rules.groups(row.standing, *rules.WRONG))
                if run.harmed:
                    seen[run.place].add((run.harmed[0], f"{run.place.check}/aftermath"))
    for row, each in old.values():
        _keep_troubles(db, row, each, seen[row.place])
        row.card.passes, row.standing.runs = passes[row.place].passes, 1
        _open_findings(db, row, now)
    standing_rows.write(db, [row for row, _ in old.values()])


def _drop_mended(
    db: Connection, row: StandingRow, run: CheckRun, attempt_id: int, old: Scorecard
) -> None:
    """Leave out failures that have passed since, as retention may have removed that pass."""
    failed = [(case.device, case.id) for case in run.cases if case.verdict == VERDICT_FAIL]
    mended = {
        key
        for key, case_id in row.keys(db, failed).items()
        if (passed := old.last_pass(case_id)) and passed.attempt_id > attempt_id
    }
    if mended:
        # As earlier results, they show only that the check still has them.
        run.earlier += [case for case in run.cases if (case.device, case.id) in mended]
        run.cases = [case for case in run.cases if (case.device, case.id) not in mended]


def _telling_attempts(
    db: Connection, host_id: int, stored: Sequence[AnyRow], cards: Sequence[Scorecard]
) -> list[int]:
    """List, oldest first, the attempts that may hold the last word on some case of a host."""
    own = attempts.c.host_id == host_id
    ended = select(*jobs.c["id", "public_id", "spec", "verdict"]).order_by(jobs.c.id.desc())
    history = db.execute(ended.where(jobs.c.host_id == host_id, jobs.c.offers > 0)).all()
    named = {row.job for row in stored}
    job_ids = {job.id for job in history if job.public_id in named}
    job_ids |= {job.id for job in history[:_LATEST_JOBS]}
    # The last of each kind that ran, since a whole run shows which cases have been removed.
    kinds = {
        _kind(job, "checks", "devices", "params"): job.id
        for job in reversed(history)
        if job.verdict in ("pass", "warn", "fail") and "cases" not in job.spec
    }
    job_ids |= set(kinds.values())
    failed = {job.id: _kind(job) for job in history if job.verdict == "fail"}
    query = select(attempts.c.job_id, case_rows.c.case_id).join_from(attempts, case_rows)
    last_failures = {
        (failed[job_id], case_id): job_id
        for batch in batches(sorted(failed))
        for job_id, case_id in db.execute(
            query.where(attempts.c.job_id.in_(batch), case_rows.c.verdict == "fail").order_by(
                attempts.c.id
            )
        )
    }
    job_ids |= set(last_failures.values())
    found = {each.attempt_id for card in cards for each in card.passes}
    for batch in batches(list(found)):
        job_ids |= set(db.scalars(select(attempts.c.job_id).where(attempts.c.id.in_(batch))))
    return sorted(
        attempt_id
        for batch in batches(list(job_ids))
        for attempt_id in db.scalars(select(attempts.c.id).where(own, attempts.c.job_id.in_(batch)))
    )


def _kind(job: AnyRow, *more: str) -> str:
    """Return what jobs share if their results go to the same standings, and these fields too."""
    return json.dumps(
        [job.spec.get(name) for name in ("runtime", "env", "variants", *more)], sort_keys=True
    )


def _keep_troubles(db: Connection, row: StandingRow, stored: AnyRow, seen: set[Key]) -> None:
    """Keep what the old row held against the host, where no stored attempt shows it any more."""
    stack = db.execute(
        select(fingerprints).where(fingerprints.c.id == stored.fingerprint_id)
    ).first()
    run = Run(job_id=stored.job, time=stored.checked_at.timestamp())
    if stack:
        run.build, run.fingerprint_digest = build_of(stack.components), stack.digest
    standing = row.standing
    if not standing.HasField("latest"):
        standing.latest.CopyFrom(run)
    shown = rules.keys(standing.troubles)
    for word, state in _STATES.items():
        by_device = defaultdict(list)
        for key in _named(db, members(row.card.troubles.get(word, b""))):
            if key not in seen and (word == "fail" or key not in shown):
                by_device[key[0]].append(key[1])
        for device, ids in by_device.items():
            standing.troubles.add(state=state, ids=ids, device=device, run=run)
            if word == "fail":
                keys = row.keys(db, [(device, case_id) for case_id in ids])
                row.card.note_build(run.build, b"", case_set(keys.values()))
    row.card.troubles = {}


def _open_findings(db: Connection, row: StandingRow, now: datetime) -> None:
    """Open a finding for each standing failure that has none, unless someone has accepted it."""
    answered = db.execute(
        select(findings.c.device, finding_cases.c.name)
        .join_from(findings, finding_cases)
        .where(findings.c.host_id == row.host_id, finding_cases.c.standing == digest_of(row.place))
        .where(findings.c.state != "resolved", ~finding_cases.c.recovered)
    )
    failing = broken(row.standing)
    by_job = defaultdict(list)
    for key in failing.keys() - set(map(tuple, answered)):
        by_job[failing[key].run.job_id].append(key)
    updates = FindingUpdates(db, row.host_id, now)
    for keys in by_job.values():
        bad = context.ref_of_run(db, failing[keys[0]].run)
        check_status.open_findings(db, row, keys, bad, updates, row.card, {})
    updates.close(row.place.runtime)


def _named(db: Connection, case_ids: Sequence[int]) -> list[Key]:
    query = select(cases.c.device, cases.c.name).order_by(cases.c.id)
    return [
        (row.device, row.name)
        for batch in batches(case_ids)
        for row in db.execute(query.where(cases.c.id.in_(batch)))
    ]
