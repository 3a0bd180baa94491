"""The status of each check on each host, and the findings that a changed verdict makes."""

import functools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, insert, select

from apufleet import case_fields, case_ids, known_issues
from apufleet.v1.result_pb2 import (
    CASE_ROLE_BACKEND_LIST,
    CASE_ROLE_FIRST_USE,
    VERDICT_ERROR,
    VERDICT_FAIL,
    VERDICT_PASS,
    VERDICT_WARN,
    CaseResult,
)
from apufleet_collector.analysis.scorecards import Scorecard
from apufleet_collector.db import bulk, interning
from apufleet_collector.db.columns import VERDICTS
from apufleet_collector.db.schema import AnyRow, attempts, case_results, hosts, standings
from apufleet_collector.findings import context
from apufleet_collector.findings.context import ReportContext
from apufleet_collector.findings.updates import Detection, FindingUpdates
from apufleet_collector.hosts import inventory

_MESSAGE_LENGTH = 500
_ROWS = select(*standings.c["host_id", "digest", "runtime", "device", "scorecard"]).where(
    standings.c.host_id.in_(bindparam("hosts", expanding=True)),
    standings.c.digest.in_(bindparam("keys", expanding=True)) | (standings.c.device == ""),
)
_DELETE = delete(standings).where(
    standings.c.host_id == bindparam("host"), standings.c.digest == bindparam("key")
)
_CASES_OF_JOB = (
    select(case_results.c.case_id)
    .join_from(attempts, case_results)
    .where(attempts.c.job_id == bindparam("job"), ~attempts.c.superseded)
)


class Report(NamedTuple):
    run: ReportContext
    # By their keys in `cases`.
    cases: Mapping[int, CaseResult]
    updates: FindingUpdates
    # Whether this attempt took its job to the end.
    finished: bool


class _Place(NamedTuple):
    runtime: str
    check_name: str
    device: str
    variant: str


def record(db: Connection, reports: Sequence[Report]) -> None:
    """Update each check's status and findings from reports, no two of which share a host."""
    grouped = [_by_place(report) for report in reports]
    asked = {
        "hosts": [report.run.host_id for report in reports],
        "keys": list({_key(place) for groups in grouped for place in groups}),
    }
    by_host: dict[int, dict[str, AnyRow]] = defaultdict(dict)
    for found in db.execute(_ROWS, asked).all():
        by_host[found.host_id][found.digest] = found
    new, changed, gone = [], [], []
    for report, groups in zip(reports, grouped, strict=True):
        host_id, stored = report.run.host_id, by_host[report.run.host_id]
        for place, cases in groups.items():
            row = stored.pop(_key(place), None)
            card = Scorecard.unpack(row.scorecard) if row else Scorecard()
            values = _advance(db, report, place, card, cases)
            if row:
                changed.append(values)
            else:
                new.append(values | place._asdict())
        # A row with no device records a runtime that could not start, and now it has started.
        if any(place.device for place in groups):
            gone += [
                {"host": host_id, "key": key}
                for key, left in stored.items()
                if not left.device and left.runtime == report.run.spec.runtime
            ]
    bulk.update(db, standings, ("host_id", "digest"), changed)
    for statement, rows in ((insert(standings), new), (_DELETE, gone)):
        if rows:
            db.execute(statement, rows)


def _by_place(report: Report) -> dict[_Place, dict[int, CaseResult]]:
    groups: dict[tuple[str, str, str], dict[int, CaseResult]] = defaultdict(dict)
    run = report.run
    for case_id, case in report.cases.items():
        groups[case.check, case.device.partition(":")[0], run.variant(case)][case_id] = case
    return {_Place(run.spec.runtime, *rest): cases for rest, cases in groups.items()}


@functools.lru_cache(maxsize=64)
def _key(place: _Place) -> str:
    return interning.digest(json.dumps(place).encode())


def _advance(
    db: Connection, report: Report, place: _Place, card: Scorecard, cases: dict[int, CaseResult]
) -> dict[str, Any]:
    """Add the cases to a check's scorecard, and return the new columns of its `standings` row."""
    run, key = report.run, _key(place)
    _follow(db, run, key, card, cases, report.updates)
    verdicts = {case_id: VERDICTS.word(case.verdict) or "" for case_id, case in cases.items()}
    stages = [case_id for case_id, case in cases.items() if case_ids.is_stage(case.id)]
    worked = [case_id for case_id, case in cases.items() if _worked(case)]
    card.record(run.attempt_id, run.ref.fingerprint_id, verdicts, worked, stages)
    ended = card.troubles and report.finished
    if ended and _is_whole(db, run, place.check_name, place.device, cases):
        card.keep_troubles_of(db.scalars(_CASES_OF_JOB, {"job": run.job_id}))
    return {
        "host_id": run.host_id,
        "digest": key,
        "verdict": card.verdict,
        "job": run.ref.job,
        "fingerprint_id": run.ref.fingerprint_id,
        "checked_at": run.ref.time,
        "scorecard": card.pack(),
        "routine": run.scheduled or not (run.spec.env or run.spec.variants) or not place.variant,
    }


def _follow(
    db: Connection,
    run: ReportContext,
    key: str,
    card: Scorecard,
    cases: dict[int, CaseResult],
    updates: FindingUpdates,
) -> None:
    """Compare the results with the scorecard from before them."""
    refs: dict[int, context.RunRef | None] = {}

    def add(kind: str, case: CaseResult, good: int, stack: int | None, **columns: Any) -> None:
        if good not in refs:
            refs[good] = context.ref_of(db, good)
        last_good = refs[good] or context.RunRef("", stack, run.ref.time)
        columns = {"name": case.id, "variant": run.variant(case), "standing": key} | columns
        updates.add(Detection(kind, case.device, last_good, run.ref, columns))

    for case_id, case in cases.items():
        subject = f"case {key} {case_id}"
        if _worked(case):
            updates.recover(updates.following(subject), "it passes again")
        elif known_issues.DETAIL in case.details:
            updates.recover(updates.following(subject), "it is marked as a known issue")
        elif _is_broken(case) and not card.fails(case_id):
            # A stage never passes by name, so any earlier pass shows that it used to work.
            stage = case_ids.is_stage(case.id) and card.passes
            good = card.passes[-1] if stage else card.last_pass(case_id)
            if good and not updates.following(subject):
                message = case.message.partition("\n")[0][:_MESSAGE_LENGTH]
                columns = {"subject": subject, "case_id": case_id, "message": message}
                add("new_failure", case, good.attempt_id, good.fingerprint_id, **columns)
        if "fused" in case.details and case_fields.of(case).role == CASE_ROLE_BACKEND_LIST:
            for name, attempt_id in _lost_backends(run, key, card, case, updates).items():
                columns = {
                    "subject": f"backend {key} {name}",
                    "name": f"{case.check}/{name.partition(' ')[2]}/available",
                    "message": case.message.partition("\n")[0][:_MESSAGE_LENGTH],
                }
                add("backend_gone", case, attempt_id, None, **columns)
    if not any(case_ids.is_stage(case.id) for case in cases.values()):
        for rows in list(updates.followed.values()):
            stages = [row for row in rows if row.standing == key and case_ids.is_stage(row.name)]
            updates.recover(stages, "it runs again")


def _worked(case: CaseResult) -> bool:
    if case.verdict != VERDICT_WARN:
        return case.verdict == VERDICT_PASS
    known = known_issues.DETAIL in case.details
    return not (known or case_fields.of(case).withheld or case_ids.is_stage(case.id))


def _is_broken(case: CaseResult) -> bool:
    """Whether a case failed, or found the stack unusable: a torch that is gone or sees no GPU."""
    if case.verdict == VERDICT_ERROR:
        return case_ids.is_stage(case.id) and case_fields.of(case).role == CASE_ROLE_FIRST_USE
    return case.verdict == VERDICT_FAIL


def _lost_backends(
    run: ReportContext, key: str, card: Scorecard, case: CaseResult, updates: FindingUpdates
) -> dict[str, int]:
    """Note the fused back ends that work. Return the lost ones, with their last good attempt."""
    names = set(case.details["fused"].split(", ")[:16]) - {"none"}
    working = {f"{case.device[:32]} {name[:32]}" for name in names}
    lost = {
        name: attempt_id
        for name, attempt_id in card.backends.items()
        if name.partition(" ")[0] == case.device and name not in working
    }
    for name in working:
        updates.recover(updates.following(f"backend {key} {name}"), "it works again")
    kept = {name: at for name, at in card.backends.items() if name not in lost}
    card.backends = kept | dict.fromkeys(working, run.attempt_id)
    card.lost_backends = (card.lost_backends | lost.keys()) - working
    return lost


def _is_whole(
    db: Connection, run: ReportContext, check: str, device: str, cases: dict[int, CaseResult]
) -> bool:
    """Whether the job ran every case that the check has by default."""
    spec = run.spec
    cut_short = any(case.ended_check for case in cases.values())
    if spec.cases or spec.params or cut_short or device not in spec.devices:
        return False
    catalogue_id = db.scalar(select(hosts.c.catalogue_id).where(hosts.c.id == run.host_id))
    suites = inventory.catalogue(db, int(catalogue_id or 0)).suites
    full = (suite for suite in suites if suite.name in spec.checks and not suite.brief)
    return check in spec.checks or any(check in suite.checks for suite in full)
