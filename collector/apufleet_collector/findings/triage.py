"""Reading findings, and an operator's answers to them."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from sqlalchemy import Connection, func, select, update

from apufleet.errors import Conflict, InvalidInput
from apufleet.printing.words import counted
from apufleet.v1 import finding_pb2 as api
from apufleet.v1.finding_pb2 import Coverage, Finding, FindingCase
from apufleet_collector.analysis import baselines
from apufleet_collector.db import columns, pagination
from apufleet_collector.db.columns import FINDING_KINDS, FINDING_STATES
from apufleet_collector.db.schema import AnyRow, findings, hosts, series
from apufleet_collector.findings import speed, synopses, time_series, workarounds
from apufleet_collector.findings.attribution import PeerEvidence
from apufleet_collector.findings.synopses import Case, Synopsis
from apufleet_collector.findings.updates import FindingUpdates
from apufleet_collector.hosts import connections, inventory

UNENDED = ("open", "acknowledged")
MAX_NOTE = 500
_CASES_LISTED = 3
_WITH_HOST = select(findings, hosts.c.name.label("host")).join_from(findings, hosts)


def page(
    db: Connection, request: api.ListFindingsRequest, now: datetime
) -> api.ListFindingsResponse:
    states = FINDING_STATES.chosen("state of a finding", request.states) or UNENDED
    query = _WITH_HOST.where(findings.c.state.in_(states))
    query = query.where(*inventory.chosen(db, findings.c.host_id, request.host, request.labels))
    if request.kinds:
        kinds = FINDING_KINDS.chosen("kind of finding", request.kinds)
        query = query.where(findings.c.kind.in_(kinds))
    rows, token = pagination.FINDINGS.fetch(db, query, request)
    return api.ListFindingsResponse(
        findings=_messages(db, rows, now, _CASES_LISTED),
        next_page_token=token,
        coverage=None if request.page_token else coverage(db, request.host, request.labels),
    )


def unended(db: Connection, now: datetime) -> list[Finding]:
    """List the open and acknowledged findings, newest first, each with its worst case alone."""
    query = _WITH_HOST.where(findings.c.state.in_(UNENDED)).order_by(findings.c.id.desc())
    return _messages(db, db.execute(query).all(), now, 1)


def of_speed(db: Connection, host_ids: Sequence[int] | None) -> list[tuple[AnyRow, Synopsis, str]]:
    """List the unended findings of a slowdown or a lost back end, with their summaries."""
    query = select(findings).where(findings.c.ended_at.is_(None)).order_by(findings.c.id)
    query = query.where(findings.c.kind.not_in(("new_failure", "improvement")))
    if host_ids is not None:
        query = query.where(findings.c.host_id.in_(host_ids))
    rows = db.execute(query).all()
    return [(row, synopsis := synopses.of(db, row), _summary(row, synopsis)) for row in rows]


def get(db: Connection, prefix: str, now: datetime) -> Finding:
    return _whole(db, pagination.find_by_prefix(db, findings, "finding", prefix).id, now)


def coverage(db: Connection, host: str = "", labels: Mapping[str, str] | None = None) -> Coverage:
    query = select(series.c.status, func.count()).group_by(series.c.status)
    query = query.where(*inventory.chosen(db, series.c.host_id, host, labels or {}))
    counts = dict(db.execute(query).all())
    learning = counts.pop("learning", 0)
    return Coverage(
        judged=sum(counts.values()),
        learning=learning,
        suspected=counts.get("suspected", 0),
        runs_needed=baselines.RUNS_NEEDED,
    )


def acknowledge(db: Connection, request: api.AcknowledgeFindingRequest, now: datetime) -> Finding:
    row = _locked(db, request.id, request.note)
    if row.state not in UNENDED:
        raise Conflict(f"finding {row.public_id} is already {row.state}")
    values = {"state": "acknowledged", "note": request.note.strip() or row.note}
    db.execute(update(findings).where(findings.c.id == row.id), values)
    return _whole(db, row.id, now)


def accept(db: Connection, request: api.AcceptFindingRequest, now: datetime) -> Finding:
    row = _locked(db, request.id, request.note)
    if row.state == "resolved":
        raise Conflict(f"finding {row.public_id} is already resolved")
    values = {"state": "accepted", "note": request.note.strip() or row.note}
    if row.state in UNENDED:
        _adopt(db, row, now)
        values["ended_at"] = now
    db.execute(update(findings).where(findings.c.id == row.id), values)
    return _whole(db, row.id, now)


def _locked(db: Connection, prefix: str, note: str) -> AnyRow:
    if len(note) > MAX_NOTE or not note.strip().isprintable():
        raise InvalidInput(f"a note must be one line of at most {MAX_NOTE} printable characters")
    found = pagination.find_by_prefix(db, findings, "finding", prefix)
    connections.lock(db, found.host_id)
    return db.execute(select(findings).where(findings.c.id == found.id)).one()


def _adopt(db: Connection, finding: AnyRow, now: datetime) -> None:
    """Start the finding's series again from their present level."""
    updates = FindingUpdates(db, finding.host_id, now)
    for row in db.execute(select(series).where(series.c.host_id == finding.host_id)).all():
        own = updates.following(speed.own_subject(row.id))
        odd = updates.following(speed.peer_subject(row.id))
        if all(case.finding_id != finding.id for case in own + odd):
            continue
        values = {"accepted_level": row.level}
        if finding.kind != "outlier":
            values |= time_series.track_columns(baselines.adopt(time_series.load_track(row)))
            values["first_fingerprint_id"] = row.fingerprint_id
            others = [case for case in own if case.finding_id != finding.id]
            updates.recover(others, f"accepted with finding {finding.public_id}")
        db.execute(update(series).where(series.c.id == row.id), values)
    updates.close()


def _whole(db: Connection, finding_id: int, now: datetime) -> Finding:
    rows = db.execute(_WITH_HOST.where(findings.c.id == finding_id)).all()
    return _messages(db, rows, now, None)[0]


def _messages(
    db: Connection, rows: Sequence[AnyRow], now: datetime, listed: int | None
) -> list[Finding]:
    found, evidence = [], PeerEvidence(db, now)
    answers = workarounds.answers(db, rows)
    for row in rows:
        synopsis = synopses.of(db, row)
        finding = Finding(
            id=row.public_id,
            kind=FINDING_KINDS.value(row.kind),
            state=FINDING_STATES.value(row.state),
            host=row.host,
            runtime=row.runtime,
            device=row.device,
            summary=_summary(row, synopsis),
            cases=map(_case, synopsis.worst[:listed] if listed else synopses.cases(db, row.id)),
            case_count=synopsis.cases,
            began_at=row.began_at,
            opened_at=row.opened_at,
            ended_at=row.ended_at,
            note=row.note,
            workaround=answers[row.workaround].text if row.workaround in answers else "",
        )
        columns.load(row.cause, finding.cause)
        if row.state in UNENDED:
            finding.attribution.CopyFrom(evidence.attribute(row, synopsis, finding.cause))
        found.append(finding)
    return found


def _case(row: Case) -> FindingCase:
    return FindingCase(
        case_id=row.name,
        variant=row.variant,
        expected=row.expected or 0,
        value=row.value or 0,
        unit=row.unit,
        change=row.change or 0,
        message=row.message,
        recovered=row.recovered,
    )


def _summary(finding: AnyRow, synopsis: Synopsis) -> str:
    lead, rest = synopsis.worst[0], synopsis.cases - 1
    case = f"{lead.name} ({lead.variant})" if lead.variant else lead.name
    more = f" and {counted(rest, 'more case')}" if rest else ""
    if finding.kind == "new_failure":
        fails, has = ("fail", "have") if more else ("fails", "has")
        if finding.good_fingerprint_id is None and "last_good_job_id" not in finding.cause:
            return f"{case}{more} {fails}, and {has} never passed on this host"
        return f"{case}{more} used to pass and now {fails}"
    if finding.kind == "backend_gone":
        others = f" and {counted(rest, 'other back end')}" if more else ""
        backend = lead.name.split("/")[1]
        return f"fused attention back end {backend}{others} {'have' if more else 'has'} gone"
    how = "faster" if finding.kind == "improvement" else "slower"
    size = f"{abs(lead.change or 0):.0%}".replace("%", " %")
    manner = {"drift": ", little by little,", "outlier": " than its peers"}.get(finding.kind, "")
    return f"{size} {how}{manner} in {case}{more}"
