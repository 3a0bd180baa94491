"""Keeps the standing of each check on each host, and the findings that its changes make."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import Connection, bindparam, select

from apufleet import case_fields, case_ids, verdicts
from apufleet.policy import standings as rules
from apufleet.policy.check_runs import CheckRun
from apufleet.policy.standings import Key
from apufleet.v1.result_pb2 import CASE_ROLE_BACKEND_LIST, CaseResult
from apufleet.v1.standing_pb2 import CASE_STATE_KNOWN_ISSUE
from apufleet_collector.analysis.scorecards import Passes, Scorecard
from apufleet_collector.db.schema import attempts, standings
from apufleet_collector.findings import attempt_runs, context, standing_rows
from apufleet_collector.findings.attempt_runs import AttemptRuns
from apufleet_collector.findings.context import RunRef
from apufleet_collector.findings.standing_rows import StandingRow, broken, digest_of
from apufleet_collector.findings.updates import Detection, FindingUpdates

_MESSAGE_LENGTH = 500
_ROWS = select(standings).where(
    standings.c.host_id.in_(bindparam("hosts", expanding=True)),
    standings.c.digest.in_(bindparam("keys", expanding=True)),
)
_LATER = select(attempts.c.id).where(
    attempts.c.host_id == bindparam("host"), attempts.c.id > bindparam("attempt")
)


def record(
    db: Connection, attempts: Sequence[AttemptRuns], updates: Mapping[int, FindingUpdates]
) -> None:
    """Update standings and findings from attempts of distinct, locked hosts."""
    asked = {
        "hosts": [shown.host_id for shown in attempts],
        "keys": list({digest_of(run.place) for shown in attempts for run in shown.runs}),
    }
    stored = {(row.host_id, row.digest): row for row in db.execute(_ROWS, asked).all()}
    changed = []
    for shown in attempts:
        by_place = defaultdict(list)
        for run in shown.runs:
            by_place[run.place].append(run)
        later: list[AttemptRuns] = []
        for place, runs in by_place.items():
            found = stored.get((shown.host_id, digest_of(place)))
            row = StandingRow.of(found) if found else StandingRow.new(shown.host_id, place)
            if late := row.attempt_id > shown.attempt_id:
                asked_later = {"host": shown.host_id, "attempt": shown.attempt_id}
                later = later or attempt_runs.stored(db, db.scalars(_LATER, asked_later).all())
            _advance(db, row, shown, runs, later if late else [], updates[shown.host_id])
            changed.append(row)
    standing_rows.write(db, changed)


def record_stored(db: Connection, host_id: int, attempt_ids: Sequence[int], now: datetime) -> None:
    """Do as `record` for attempts that have no report."""
    for shown in attempt_runs.stored(db, attempt_ids):
        updates = FindingUpdates(db, host_id, now)
        record(db, [shown], {host_id: updates})
        updates.close(shown.runtime)


def open_findings(
    db: Connection,
    row: StandingRow,
    cases: Collection[Key],
    bad: RunRef,
    updates: FindingUpdates,
    before: Scorecard,
    messages: Mapping[Key, str],
) -> None:
    """Open findings for cases that have begun to fail. `before` knows when each last passed."""
    digest, now = digest_of(row.place), broken(row.standing)
    refs: dict[int, RunRef] = {}
    for key, case_id in row.keys(db, sorted(cases)).items():
        good = before.last_pass(case_id)
        if case_ids.is_stage(key[1]) and before.passes:
            # A stage never passes by name, so any earlier pass shows that it used to work.
            good = before.passes[-1]
        # What has never worked is a finding only if it is wrong, and not in an experiment.
        if not (good or (row.routine and now[key].state in rules.WRONG)):
            continue
        if good and good.attempt_id not in refs:
            refs[good.attempt_id] = _ref(db, good, bad)
        columns = {
            "subject": f"case {digest[:8]} {case_id}",
            "case_id": case_id,
            "message": _headline(messages.get(key, now[key].message)),
        }
        if not updates.following(str(columns["subject"])):
            last_good = refs[good.attempt_id] if good else None
            updates.add(Detection("new_failure", key[0], last_good, bad, _of(row, key[1], columns)))


def resolve_findings(
    row: StandingRow, updates: FindingUpdates, results: Sequence[CaseResult] = ()
) -> None:
    """Mark as recovered each case of a finding that no longer stands failed."""
    digest = digest_of(row.place)
    followed = [
        each
        for cases in updates.followed.values()
        for each in cases
        if each.standing == digest and each.kind == "new_failure"
    ]
    if not followed:
        return
    now, ran = broken(row.standing), {(case.device, case.id): case for case in results}
    known = rules.keys(rules.groups(row.standing, CASE_STATE_KNOWN_ISSUE))
    for each in followed:
        if (key := (each.device, each.name)) in now:
            continue
        if key in known:
            note = "it is marked as a known issue"
        elif key in ran:
            fault = verdicts.KNOWN_FAULT in ran[key].details
            note = "it is a known upstream fault" if fault else "it passes again"
        elif case_ids.is_stage(each.name):
            note = "it runs again"
        else:
            doctors = each.name.startswith(case_ids.DOCTOR)
            note = "the doctor no longer finds it" if doctors else "the check no longer has it"
        updates.recover([each], note)


def _advance(
    db: Connection,
    row: StandingRow,
    shown: AttemptRuns,
    runs: Sequence[CheckRun],
    later: Sequence[AttemptRuns],
    updates: FindingUpdates,
) -> None:
    """Count an attempt's runs of one check. If it is reported late, later attempts go over it."""
    was, card, count = broken(row.standing), msgspec.structs.replace(row.card), row.standing.runs
    if shown.scheduled and not row.routine:
        # What failed in an experiment may have no finding yet.
        was = {}
    results = [case for run in runs for case in run.cases]
    for run in runs:
        row.add(db, shown, run)
    for each in later:
        for run in each.runs:
            if run.place == row.place:
                row.add(db, each, run)
    row.standing.runs = count + len(runs)
    resolve_findings(row, updates, results)
    if begun := broken(row.standing).keys() - was.keys():
        messages = {(case.device, case.id): case.message for case in results}
        open_findings(db, row, begun, shown.ref, updates, card, messages)
    for case in [] if later else results:
        if "fused" in case.details and case_fields.of(case).role == CASE_ROLE_BACKEND_LIST:
            _follow_backends(db, row, shown, case, updates)


def _follow_backends(
    db: Connection, row: StandingRow, shown: AttemptRuns, case: CaseResult, updates: FindingUpdates
) -> None:
    """Note the fused back ends that work, and open a finding for each that no longer does."""
    card, digest = row.card, digest_of(row.place)
    names = set(case.details["fused"].split(", ")[:16]) - {"none"}
    working = {f"{case.device[:32]} {name[:32]}" for name in names}
    lost = {
        name: attempt_id
        for name, attempt_id in card.backends.items()
        if name.partition(" ")[0] == case.device and name not in working
    }
    for name in working:
        updates.recover(updates.following(f"backend {digest} {name}"), "it works again")
    kept = {name: at for name, at in card.backends.items() if name not in lost}
    card.backends = kept | dict.fromkeys(working, shown.attempt_id)
    card.lost_backends = (card.lost_backends | lost.keys()) - working
    for name, attempt_id in lost.items():
        columns = {"subject": f"backend {digest} {name}", "message": _headline(case.message)}
        case_id = f"{case.check}/{name.partition(' ')[2]}/available"
        good = _ref(db, Passes(attempt_id, None, b""), shown.ref)
        updates.add(
            Detection("backend_gone", case.device, good, shown.ref, _of(row, case_id, columns))
        )


def _of(row: StandingRow, name: str, columns: Mapping[str, Any]) -> dict[str, Any]:
    return {"name": name, "variant": row.place.variant, "standing": digest_of(row.place), **columns}


def _ref(db: Connection, good: Passes, bad: RunRef) -> RunRef:
    return context.ref_of(db, good.attempt_id) or RunRef("", good.fingerprint_id, bad.time)


def _headline(message: str) -> str:
    return message.partition("\n")[0][:_MESSAGE_LENGTH]
