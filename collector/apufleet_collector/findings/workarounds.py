"""Jobs that look for a failure's workaround, once for each case and build, and their answers."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, exists, select, update

from apufleet import follow_ups
from apufleet.errors import InvalidInput
from apufleet.policy import standings as rules
from apufleet.policy.check_runs import kind_of, variant_of
from apufleet.stacks import build_of
from apufleet.v1.agent_pb2 import AttemptReport
from apufleet.v1.job_pb2 import FollowUp
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_PASS, VERDICT_WARN, CaseResult
from apufleet.v1.standing_pb2 import CASE_STATE_FAILED, Run
from apufleet_collector.db import interning, locks
from apufleet_collector.db.columns import UNFINISHED
from apufleet_collector.db.database import batches, insert_missing
from apufleet_collector.db.schema import AnyRow, findings, hosts, jobs, standings, workarounds
from apufleet_collector.findings import reruns, standing_rows, synopses
from apufleet_collector.hosts import connections, inventory, news
from apufleet_collector.jobs import listing

_LONGEST_ANSWER = 2000
# Searches that decide nothing, for one case and build.
_MOST_TRIES = 3
_FAILURES = (findings.c.ended_at.is_(None), findings.c.kind == "new_failure")
_UNASKED = (*_FAILURES, findings.c.looked_up.is_(None))
_SEARCHING = exists().where(jobs.c.public_id == workarounds.c.job, jobs.c.state.in_(UNFINISHED))


class Answer(NamedTuple):
    text: str
    is_cure: bool


def due(db: Connection) -> list[int]:
    """Return the hosts with a finding whose workaround has not been looked up since it failed."""
    return list(db.scalars(select(findings.c.host_id).where(*_UNASKED).distinct()))


def look_again(db: Connection, host_ids: Sequence[int]) -> None:
    """Call this when hosts have failed again, perhaps on another build."""
    asked = (findings.c.host_id.in_(host_ids), findings.c.looked_up)
    db.execute(update(findings).where(*asked, *_FAILURES), {"looked_up": None})


def queue(db: Connection, host_id: int, now: datetime) -> None:
    """Join each of a host's failures to its workaround, and start the search if there is none."""
    locks.hold(db, locks.Lock.SUBMISSION)
    connections.lock(db, host_id)
    for row in db.execute(select(findings).where(findings.c.host_id == host_id, *_UNASKED)).all():
        subject = None
        if failure := _failure(db, row):
            case, run = failure
            named = [case.id, case.variant, kind_of(case.device), run.build]
            subject = interning.digest(json.dumps(named).encode())
            _search(db, subject, host_id, case, run, now)
        values = {"workaround": subject, "looked_up": True}
        db.execute(update(findings).where(findings.c.id == row.id), values)


def record(db: Connection, report: AttemptReport) -> None:
    """Keep the answer in a report, if it has one for the build that was asked about."""
    wanted = follow_ups.answer_id(FollowUp.KIND_WORKAROUNDS)
    if not report.cases or (answer := report.cases[-1]).id != wanted:
        return
    own = update(workarounds).where(workarounds.c.job == report.key.job_id)
    own = own.where(workarounds.c.build == build_of(report.attempt.fingerprint.components))
    # Otherwise it could not be found out, and the next failure asks again.
    cured = {VERDICT_PASS: True, VERDICT_WARN: False}.get(answer.verdict)
    values = {"answer": answer.message[:_LONGEST_ANSWER], "cured": cured}
    for subject in db.scalars(own.values(values).returning(workarounds.c.subject)).all():
        joined = select(findings.c.host_id).where(*_FAILURES, findings.c.workaround == subject)
        for host_id in db.scalars(joined.distinct()).all() if cured else ():
            news.note(db, host_id)


def answers(db: Connection, rows: Iterable[AnyRow]) -> dict[str, Answer]:
    """Return what is known for these rows of `findings`, by their column `workaround`."""
    found, query = {}, select(workarounds, _SEARCHING.label("searching"))
    for batch in batches(list({row.workaround for row in rows if row.workaround})):
        for row in db.execute(query.where(workarounds.c.subject.in_(batch))).all():
            if text := row.answer or f"job {row.job} is to look for one" * bool(row.searching):
                found[row.subject] = Answer(text, bool(row.cured))
    return found


def _failure(db: Connection, finding: AnyRow) -> tuple[CaseResult, Run] | None:
    """Return the first of a finding's cases that can be followed up, and where it last failed."""
    for each in synopses.of(db, finding).worst:
        case = CaseResult(
            id=each.name, device=finding.device, variant=each.variant, verdict=VERDICT_FAIL
        )
        own = (standings.c.host_id == finding.host_id, standings.c.digest == each.standing)
        if follow_ups.can_follow(case) and (
            row := db.execute(select(standings).where(*own)).first()
        ):
            for group in rules.groups(standing_rows.unpack(row), CASE_STATE_FAILED):
                if group.device == case.device and case.id in group.ids:
                    return case, group.run
    return None


def _search(
    db: Connection, subject: str, host_id: int, case: CaseResult, run: Run, now: datetime
) -> None:
    own = workarounds.c.subject == subject
    is_over = workarounds.c.cured.is_not(None) | (workarounds.c.tries >= _MOST_TRIES)
    if db.scalar(select(exists().where(own, is_over | _SEARCHING))):
        return
    origin = db.execute(select(jobs).where(jobs.c.public_id == run.job_id)).first()
    catalogue_id = db.scalar(select(hosts.c.catalogue_id).where(hosts.c.id == host_id))
    if not (origin and inventory.catalogue(db, catalogue_id).follows_up):
        return
    job = listing.get(db, run.job_id, now)
    failed = (
        each
        for each in job.cases
        if (each.id, each.device) == (case.id, case.device)
        if variant_of(job.spec, each.variant) == case.variant
    )
    result = next(filter(follow_ups.can_follow, failed), None)
    if result is None:
        return
    try:
        spec = follow_ups.spec_for(job, result, FollowUp.KIND_WORKAROUNDS)
    except InvalidInput:
        return
    if job_id := reruns.queue_after(db, origin, spec, now):
        values = {"job": job_id, "build": run.build, "answer": ""}
        db.execute(insert_missing(db, workarounds), {"subject": subject, "tries": 0, **values})
        db.execute(update(workarounds).where(own).values(**values, tries=workarounds.c.tries + 1))
