"""Making and removing known issues, with what that does to the failures that already stand."""

import functools
from datetime import datetime

from sqlalchemy import Connection, select

from apufleet import case_ids
from apufleet.known_issues import covers, explained, unexplained
from apufleet.policy import standings as rules
from apufleet.v1.fleet_pb2 import CreateKnownIssueRequest
from apufleet.v1.host_pb2 import Fingerprint
from apufleet.v1.known_issue_pb2 import KnownIssue
from apufleet.v1.standing_pb2 import CASE_STATE_FAILED, CASE_STATE_KNOWN_ISSUE, Cases
from apufleet_collector.db.schema import fingerprints, hosts, standings
from apufleet_collector.findings import check_status, context, standing_rows
from apufleet_collector.findings.standing_rows import StandingRow, broken
from apufleet_collector.findings.updates import FindingUpdates
from apufleet_collector.hosts import connections
from apufleet_collector.jobs import known_issues

_TROUBLED = select(standings).where(standings.c.verdict.in_(("fail", "error", "warn")))


def create(db: Connection, request: CreateKnownIssueRequest, now: datetime) -> KnownIssue:
    issue = known_issues.create(db, request, now)
    _restate(db, now)
    return issue


def remove(db: Connection, prefix: str, now: datetime) -> KnownIssue:
    issue = known_issues.remove(db, prefix)
    _restate(db, now, issue)
    return issue


def _restate(db: Connection, now: datetime, removed: KnownIssue | None = None) -> None:
    """Turn the failures that known issues cover into warnings, and a removed one's back."""
    issues = known_issues.for_offer(db)

    @functools.cache
    def stack_of(digest: str) -> Fingerprint:
        components = select(fingerprints.c.components).where(fingerprints.c.digest == digest)
        return Fingerprint(digest=digest, components=db.scalar(components))

    def applies(issue: KnownIssue, group: Cases, case_id: str) -> bool:
        stack = stack_of(group.run.fingerprint_digest)
        return covers(issue, stack) and case_ids.matches(case_id, issue.cases)

    def change(group: Cases, case_id: str) -> Cases | None:
        issue = next((each for each in issues if applies(each, group, case_id)), None)
        message = group.message if case_id == group.ids[0] else ""
        if group.state == CASE_STATE_FAILED:
            return issue and Cases(state=CASE_STATE_KNOWN_ISSUE, message=explained(message, issue))
        if not issue and removed and applies(removed, group, case_id):
            return Cases(state=CASE_STATE_FAILED, message=unexplained(message))
        return None

    connections.lock_many(db, db.scalars(select(hosts.c.id)).all())
    for row in map(StandingRow.of, db.execute(_TROUBLED).all()):
        before, row.standing = row.standing, rules.restate(row.standing, change)
        was, failing = broken(before), broken(row.standing)
        if was.keys() == failing.keys():
            continue
        standing_rows.write(db, [row])
        updates = FindingUpdates(db, row.host_id, now)
        check_status.resolve_findings(row, updates)
        for key in failing.keys() - was.keys():
            bad = context.ref_of_run(db, failing[key].run)
            check_status.open_findings(db, row, [key], bad, updates, row.card, {})
        updates.close(row.place.runtime)
