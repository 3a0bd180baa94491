"""Opening, extending and resolving one host's findings. The host must be locked."""

import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, insert, select, update

from apufleet_collector.analysis import causes
from apufleet_collector.db import bulk, columns
from apufleet_collector.db.schema import AnyRow, finding_cases, findings
from apufleet_collector.findings import context, synopses
from apufleet_collector.findings.context import RunRef
from apufleet_collector.hosts import news

# Cases that are confirmed a little later than others still belong to the same event.
_SAME_EVENT = timedelta(days=2)
_UNENDED = (findings.c.host_id == bindparam("host"), findings.c.ended_at.is_(None))
_FOLLOWED = (
    select(*finding_cases.c["finding_id", "subject", "name", "expected", "standing"])
    .add_columns(*findings.c["host_id", "kind", "device"])
    .join_from(findings, finding_cases)
    .where(findings.c.host_id.in_(bindparam("hosts", expanding=True)))
    .where(findings.c.ended_at.is_(None), ~finding_cases.c.recovered)
)
_ONE = (
    finding_cases.c.finding_id == bindparam("finding"),
    finding_cases.c.subject == bindparam("which"),
)
_LEFT = exists().where(finding_cases.c.finding_id == findings.c.id, ~finding_cases.c.recovered)
_UPDATE = update(finding_cases).where(*_ONE)
_BLANK = dict.fromkeys(finding_cases.c.keys()) | {"unit": "", "message": "", "recovered": False}


class Detection(NamedTuple):
    """A case that has just been confirmed to have changed."""

    kind: str
    device: str
    # None for an outlier, a case that has never passed, and a good run that is no longer stored.
    good: RunRef | None
    bad: RunRef
    # The values for its row in `finding_cases`.
    columns: Mapping[str, Any]
    # For an outlier: what its peers run.
    usual_stack: Mapping[str, str] | None = None


class FindingUpdates:
    """Gathers what one report does to the findings, and writes it at `close`."""

    def __init__(
        self, db: Connection, host_id: int, now: datetime, followed: Iterable[AnyRow] | None = None
    ) -> None:
        self._db, self._host_id, self._now = db, host_id, now
        self.followed: defaultdict[str, list[AnyRow]] = defaultdict(list)
        for row in db.execute(_FOLLOWED, {"hosts": [host_id]}) if followed is None else followed:
            self.followed[row.subject].append(row)
        self._detections: list[Detection] = []
        self._values: list[dict[str, Any]] = []
        self._recovered: list[dict[str, Any]] = []
        self._notes: dict[int, str] = {}

    def following(self, subject: str) -> list[AnyRow]:
        return self.followed.get(subject, [])

    def add(self, detection: Detection) -> None:
        self._detections.append(detection)

    def update(self, row: AnyRow, value: float, change: float) -> None:
        self._values.append({**_key(row), "value": value, "change": change})

    def recover(self, rows: Iterable[AnyRow], note: str) -> None:
        for row in rows:
            self._recovered.append({**_key(row), "recovered": True})
            self._notes[row.finding_id] = note

    def close(self, runtime: str = "") -> None:
        """Write it all. New findings are of this runtime."""
        for rows in (self._values, self._recovered):
            if rows:
                self._db.execute(_UPDATE, rows)
        for finding_id, note in self._notes.items():
            self._db.execute(
                update(findings).where(findings.c.id == finding_id, ~_LEFT),
                {"state": "resolved", "ended_at": self._now, "note": note},
            )
        if self._notes:
            news.note(self._db, self._host_id)
        events = defaultdict(list)
        for detection in sorted(self._detections, key=_worst_first):
            good = detection.good and detection.good.fingerprint_id
            events[detection.kind, detection.device, good, detection.bad.fingerprint_id].append(
                detection
            )
        changed = {row["finding"] for row in (*self._values, *self._recovered)}
        for (kind, device, good, bad), detections in events.items():
            identity: dict[str, Any] = {"kind": kind, "runtime": runtime, "device": device}
            identity |= {"good_fingerprint_id": good, "bad_fingerprint_id": bad}
            changed.add(self._file(identity, detections))
        synopses.renew(self._db, changed)

    def _file(self, identity: Mapping[str, Any], detections: list[Detection]) -> int:
        """Add the cases to a finding of their event, and return its key."""
        lead = detections[0]
        followed = (self.following(each.columns["subject"]) for each in detections)
        about_them = {row.finding_id for rows in followed for row in rows}
        same = (findings.c[name] == value for name, value in identity.items())
        for row in self._db.execute(
            select(findings).where(*_UNENDED, *same).order_by(findings.c.id.desc()),
            {"host": self._host_id},
        ).all():
            recent = row.state == "open" and self._now - row.opened_at < _SAME_EVENT
            same_event = recent or row.cause.get("first_bad_job_id") == lead.bad.job
            # A second fall of a case is not part of the finding about its first.
            if same_event and row.id not in about_them:
                finding_id, messages = row.id, row.messages or []
                self._db.execute(
                    delete(finding_cases).where(*_ONE),
                    [{"finding": row.id, "which": each.columns["subject"]} for each in detections],
                )
                break
        else:
            finding_id, messages = self._open(identity, lead), []
        rows = {each.columns["subject"]: _BLANK | dict(each.columns) for each in detections}
        counts = Counter(row["message"] for row in rows.values())
        if more := [text for text, n in counts.items() if text and n > 1 and text not in messages]:
            messages = messages + more
            self._db.execute(
                update(findings).where(findings.c.id == finding_id), {"messages": messages}
            )
        numbers = {text: number for number, text in enumerate(messages)}
        for row_values in rows.values():
            row_values["finding_id"] = finding_id
            if (number := numbers.get(row_values["message"])) is not None:
                row_values |= {"message": "", "message_number": number}
        # In the order of their key, which fills its pages.
        ordered = (rows[subject].values() for subject in sorted(rows))
        bulk.insert(self._db, finding_cases, tuple(_BLANK), map(tuple, ordered))
        news.note(self._db, self._host_id, finding_id)
        return int(finding_id)

    def _open(self, identity: Mapping[str, Any], lead: Detection) -> int:
        good, bad = identity["good_fingerprint_id"], identity["bad_fingerprint_id"]
        stacks = context.stacks(self._db, [good, bad])
        cause = causes.explain(
            lead.usual_stack or stacks[good],
            stacks[bad],
            lead.good and lead.good.telemetry,
            # Throttling cannot explain a gain.
            None if lead.kind == "improvement" else lead.bad.telemetry,
        )
        cause.last_good_job_id = lead.good.job if lead.good else ""
        cause.first_bad_job_id = lead.bad.job
        finding_id: int = self._db.execute(
            insert(findings).returning(findings.c.id),
            {
                **identity,
                "public_id": secrets.token_hex(6),
                "host_id": self._host_id,
                "state": "open",
                "cause": columns.dump(cause),
                "began_at": lead.bad.time,
                "opened_at": self._now,
            },
        ).scalar_one()
        return finding_id


def of_hosts(db: Connection, host_ids: Sequence[int], now: datetime) -> list[FindingUpdates]:
    """Return a FindingUpdates for each of these distinct hosts, in one query."""
    followed = defaultdict(list)
    for row in db.execute(_FOLLOWED, {"hosts": host_ids}):
        followed[row.host_id].append(row)
    return [FindingUpdates(db, host_id, now, followed[host_id]) for host_id in host_ids]


def _key(row: AnyRow) -> dict[str, Any]:
    return {"finding": row.finding_id, "which": row.subject}


def _worst_first(detection: Detection) -> float:
    return -abs(float(detection.columns.get("change", 0)))
