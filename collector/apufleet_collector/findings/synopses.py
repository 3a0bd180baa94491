"""A finding's cases in brief, kept in its own row so that no list reads a thousand for each."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, bindparam, select

from apufleet_collector.analysis.scorecards import case_set
from apufleet_collector.db import bulk
from apufleet_collector.db.schema import AnyRow, finding_cases, findings, workloads

_WORST_KEPT = 3


class Case(NamedTuple):
    """A row of `finding_cases`, with its message whole."""

    subject: str
    name: str
    variant: str
    workload_id: int | None
    expected: float | None
    value: float | None
    unit: str
    change: float | None
    standing: str | None
    case_id: int | None
    message: str
    recovered: bool


class Check(NamedTuple):
    """The cases of one check."""

    first_case: str
    cases: int
    # Those that have not recovered.
    left: int
    # The greatest, in either direction.
    change: float


class Synopsis(msgspec.Struct, array_like=True):
    cases: int
    worst: list[Case]
    checks: list[Check]
    # By the digest of their row in `standings`: the cases that still fail, as a scorecard has them.
    failing: dict[str, bytes]


_DECODER = msgspec.msgpack.Decoder(Synopsis)
_MESSAGES = select(findings.c.messages).where(findings.c.id == bindparam("finding"))
_CASES = (
    select(*finding_cases.c[Case._fields], finding_cases.c.message_number, workloads.c.check_name)
    .select_from(finding_cases.outerjoin(workloads))
    .where(finding_cases.c.finding_id == bindparam("finding"))
)


def of(db: Connection, finding: AnyRow) -> Synopsis:
    """Return the synopsis in a row of `findings`. One from an earlier release may have none."""
    return _DECODER.decode(finding.synopsis) if finding.synopsis else _make(db, finding.id)


def cases(db: Connection, finding_id: int) -> list[Case]:
    """Return all of a finding's cases, the worst first."""
    return [case for case, _ in _read(db, finding_id)]


def renew(db: Connection, finding_ids: Iterable[int]) -> None:
    """Call this after any change to the cases of these findings."""
    rows = [{"id": key, "synopsis": msgspec.msgpack.encode(_make(db, key))} for key in finding_ids]
    bulk.update(db, findings, ("id",), rows)


def missing(db: Connection) -> Sequence[int]:
    unended = select(findings.c.id).where(findings.c.ended_at.is_(None))
    return db.scalars(unended.where(findings.c.synopsis.is_(None))).all()


def _read(db: Connection, finding_id: int) -> list[tuple[Case, str | None]]:
    asked = {"finding": finding_id}
    messages, found = db.scalar(_MESSAGES, asked), []
    for *values, message, recovered, number, check in db.execute(_CASES, asked).all():
        whole = message if number is None else messages[number]
        found.append((Case._make([*values, whole, recovered]), check))
    return sorted(found, key=lambda it: (it[0].recovered, -abs(it[0].change or 0), it[0].subject))


def _make(db: Connection, finding_id: int) -> Synopsis:
    found = _read(db, finding_id)
    by_check, failing = defaultdict(list), defaultdict(list)
    for case, check in found:
        by_check[case.standing, check].append(case)
        if case.standing and case.case_id and not case.recovered:
            failing[case.standing].append(case.case_id)
    return Synopsis(
        cases=len(found),
        worst=[case for case, _ in found[:_WORST_KEPT]],
        checks=sorted(map(_check, by_check.values())),
        failing={digest: case_set(keys) for digest, keys in failing.items()},
    )


def _check(own: Collection[Case]) -> Check:
    return Check(
        first_case=min(case.name for case in own),
        cases=len(own),
        left=sum(not case.recovered for case in own),
        change=max(abs(case.change or 0) for case in own),
    )
