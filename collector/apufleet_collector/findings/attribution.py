"""What the other hosts show of a finding's worst case. It is read afresh each time."""

from collections import Counter
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, Text, bindparam, cast, exists, func, select

from apufleet.v1.finding_pb2 import Attribution, Cause
from apufleet_collector.analysis import causes, outliers
from apufleet_collector.db.schema import AnyRow, finding_cases, findings, series
from apufleet_collector.findings import context
from apufleet_collector.findings.peers import RECENT
from apufleet_collector.findings.shared_failures import FailureEvidence
from apufleet_collector.findings.synopses import Case, Synopsis

_TRAITS = (
    *series.c["fingerprint_id", "first_fingerprint_id", "status"],
    (series.c.peer_level - series.c.level > outliers.MINIMUM_EFFECT).label("behind"),
)
# A fleet has few kinds of peer result, and a row for each host takes ten times as long to read.
_ALIKE = (
    select(*_TRAITS, func.aggregate_strings(cast(series.c.host_id, Text), " "))
    .where(series.c.workload_id == bindparam("workload"), series.c.level.is_not(None))
    .where(series.c.updated_at > bindparam("since"))
    .group_by(*_TRAITS[:-1], "behind")
)


class _PeerResult(NamedTuple):
    stack: int | None
    # The stack that its baseline is from. None where a verdict needs no baseline.
    first_stack: int | None
    affected: bool


class PeerEvidence:
    """Attributes findings to build or machine. It reads the fleet once for each case."""

    def __init__(self, db: Connection, now: datetime) -> None:
        self._db, self._since = db, now - RECENT
        self._read: dict[object, tuple[dict[int, _PeerResult], Counter[_PeerResult]]] = {}
        self._answers: dict[object, Attribution] = {}
        self._failures = FailureEvidence.of(db, now)

    def attribute(self, finding: AnyRow, synopsis: Synopsis, cause: Cause) -> Attribution:
        if finding.kind == "new_failure":
            return self._failures.attribute(finding.host_id, synopsis.failing)
        case = synopsis.worst[0]
        topic = (finding.kind, case.workload_id or case.subject)
        if topic not in self._read:
            is_timed = case.workload_id
            by_host = self._of_speed(finding.kind, case) if is_timed else self._of_backend(case)
            self._read[topic] = by_host, Counter(by_host.values())
        by_host, counts = self._read[topic]
        own = by_host.get(finding.host_id)
        question = (topic, own, finding.bad_fingerprint_id, cause.summary)
        if question not in self._answers:
            others = counts - Counter([own] if own else [])
            # A host that has since accepted the change, or undone it, did show it.
            for host_id in self._past(finding, case, cause):
                others -= Counter([by_host[host_id]] if host_id in by_host else [])
                others[_PeerResult(finding.bad_fingerprint_id, None, True)] += 1
            self._answers[question] = causes.attribute(
                self._groups(finding, cause, others),
                "that took the same change" if cause.changes else "on the same build",
                of_speed=bool(case.workload_id),
            )
        return self._answers[question]

    def _past(self, finding: AnyRow, case: Case, cause: Cause) -> set[int]:
        """Return the other hosts whose finding on this case, after the same change, has ended."""
        if not cause.changes:
            return set()
        column = "workload_id" if case.workload_id else "subject"
        kinds = (
            ("regression", "drift") if finding.kind in ("regression", "drift") else [finding.kind]
        )
        # Not a join, for which a planner may read every finding's cases.
        has_it = exists().where(finding_cases.c.finding_id == findings.c.id)
        rows = self._db.execute(
            select(findings.c.host_id, findings.c.bad_fingerprint_id)
            .where(findings.c.state.in_(("resolved", "accepted")), findings.c.kind.in_(kinds))
            .where(findings.c.ended_at > self._since, findings.c.host_id != finding.host_id)
            .where(has_it.where(finding_cases.c[column] == getattr(case, column)))
        ).all()
        stacks = context.stacks(self._db, (row.bad_fingerprint_id for row in rows))
        return {
            row.host_id for row in rows if causes.took(cause, {}, stacks[row.bad_fingerprint_id])
        }

    def _groups(
        self, finding: AnyRow, cause: Cause, others: Counter[_PeerResult]
    ) -> list[causes.Peers]:
        ids = [key for each in others for key in (each.stack, each.first_stack)]
        stacks = context.stacks(self._db, [finding.bad_fingerprint_id, *ids])
        bad = stacks[finding.bad_fingerprint_id]
        groups = []
        for result, hosts in others.items():
            stack = stacks[result.stack]
            if finding.kind == "outlier" and outliers.cohort(stack) != outliers.cohort(bad):
                continue
            same = causes.took(cause, bad, stack)
            # A host whose baseline began on the new build could not have seen the change.
            began_there = bool(cause.changes) and causes.took(
                cause, bad, stacks[result.first_stack]
            )
            if result.affected or not (same and result.first_stack and began_there):
                groups.append(causes.Peers(same, result.affected, hosts))
        return groups

    def _of_speed(self, kind: str, case: Case) -> dict[int, _PeerResult]:
        asked = {"workload": case.workload_id, "since": self._since}
        changed = "faster" if kind == "improvement" else "slower"
        found: dict[int, _PeerResult] = {}
        for row in self._db.execute(_ALIKE, asked).all():
            stack, first, status, behind, hosts = tuple(row)
            if kind == "outlier":
                result = _PeerResult(stack, None, bool(behind))
            elif status in ("learning", "suspected"):
                # Such a series has no verdict yet.
                continue
            else:
                result = _PeerResult(stack, first, status == changed)
            found |= dict.fromkeys(map(int, str(hosts).split()), result)
        return found

    def _of_backend(self, case: Case) -> dict[int, _PeerResult]:
        backend = case.subject.split(" ", 2)[2]
        return {
            row.host_id: _PeerResult(row.fingerprint_id, None, backend in card.lost_backends)
            for row, card in self._failures.scorecards(case.standing or "").values()
            if row.recent and (backend in card.lost_backends or backend in card.backends)
        }
