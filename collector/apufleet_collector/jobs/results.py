"""Case results and their measurements, as rows and back."""

import math
import struct
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

from sqlalchemy import BindParameter, Connection, bindparam, func, null, select

from apufleet import case_fields
from apufleet.v1.result_pb2 import CaseResult, Measurement, Tally, Telemetry
from apufleet.verdicts import WORST_FIRST
from apufleet_collector.db import bulk, interning
from apufleet_collector.db.columns import BETTER, CONDITIONS, VERDICTS
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import (
    AnyRow,
    attempts,
    case_rows,
    case_texts,
    cases,
    measurements,
    quantities,
)
from apufleet_collector.jobs import shared_texts

_CASE = cases.c.id == case_rows.c.case_id
_COUNTING = (attempts.c.job_id == bindparam("job"), ~attempts.c.superseded)
_TALLY = (
    select(case_rows.c.verdict, func.count())
    .join_from(attempts, case_rows)
    .where(*_COUNTING)
    .group_by(case_rows.c.verdict)
)
_FINISHED = (
    select(*cases.c["check_name", "name", "device", "variant"])
    .add_columns(*case_rows.c["attempt_id", "verdict", "ended_check", "message_number"])
    # Enough of it for case_fields.
    .add_columns(func.substr(case_rows.c.message, 1, 64).label("message"), null().label("details"))
    .select_from(attempts.join(case_rows).join(cases, _CASE))
    .where(*_COUNTING)
    .order_by(attempts.c.number, case_rows.c.position)
)
_OF_ATTEMPTS = (
    select(*cases.c["check_name", "name", "device", "variant"])
    .add_columns(*case_rows.c["attempt_id", "verdict", "ended_check", "details"])
    .add_columns(*case_rows.c["message", "message_number"])
    .select_from(case_rows.join(cases, _CASE))
    .where(case_rows.c.attempt_id.in_(bindparam("attempts", expanding=True)))
    .order_by(*case_rows.primary_key)
)
_CASE_COLUMNS = (
    *("attempt_id", "position", "case_id", "seconds", "ended_check", "verdict"),
    *shared_texts.Stored._fields,
    *("conditions", "definition", "telemetry", "series_id"),
)
_TEXT_COLUMNS = ("attempt_id", *shared_texts.Text._fields)
_TEXTS = select(*case_texts.c[_TEXT_COLUMNS]).where(
    case_texts.c.attempt_id.in_(bindparam("attempts", expanding=True))
)
_WHOLE = (
    select(attempts.c.number, case_rows, cases)
    .select_from(attempts.join(case_rows).join(cases, _CASE))
    .order_by(attempts.c.number, case_rows.c.position)
)
_NUMBER_COLUMNS = ("attempt_id", "position", "ordinal", "value", "samples", "quantity_id")
# Cases whose measurements are quicker to look up one by one.
_FEW = 500

# An attempt's id, its results, and by position the series of those that are timings.
Attempted: TypeAlias = tuple[int, Sequence[CaseResult], Mapping[int, int]]


def store(db: Connection, reports: Sequence[Attempted]) -> None:
    """Store the results of attempts."""
    placed = [
        (attempt_id, position, case, series_ids.get(position))
        for attempt_id, results, series_ids in reports
        for position, case in enumerate(results)
    ]
    case_ids = case_keys(db, [(c.check, c.id, c.device, c.variant) for _, _, c, _ in placed])
    stored: list[shared_texts.Stored] = []
    texts = []
    for attempt_id, results, _ in reports:
        own, shared = shared_texts.split(results)
        stored += own
        texts += [(attempt_id, *text) for text in shared]
    rows = (
        (
            attempt_id,
            position,
            case_id,
            case.seconds,
            case.ended_check,
            VERDICTS.word(case.verdict),
            *own,
            CONDITIONS.word(case.conditions),
            case.definition or None,
            case.telemetry.SerializeToString() or None,
            series_id,
        )
        for (attempt_id, position, case, series_id), case_id, own in zip(
            placed, case_ids, stored, strict=True
        )
    )
    bulk.insert(db, case_texts, _TEXT_COLUMNS, texts)
    bulk.insert(db, case_rows, _CASE_COLUMNS, rows)
    _store_measurements(db, placed)


def case_keys(db: Connection, named: Sequence[tuple[str, str, str, str]]) -> list[int]:
    """Return the keys in `cases` for these checks, ids, devices and variants."""
    return interning.row_ids(db, cases, ("check_name", "name", "device", "variant"), named)


def load(
    db: Connection, job_id: int, *, superseded: bool = False, measured: bool = True
) -> list[CaseResult]:
    """Return a job's results in the order in which they ran: the current or the superseded."""
    chosen = _WHOLE.where(attempts.c.job_id == job_id, attempts.c.superseded == superseded)
    return _messages(db, db.execute(chosen).all(), measured)


def of_attempt(db: Connection, attempt_id: int, only: Collection[int] | None) -> list[CaseResult]:
    """Return an attempt's results in order: all, or only those with these keys in `cases`."""
    query = _WHOLE.where(attempts.c.id == attempt_id)
    if only is not None:
        # Written into the statement, since there may be more than it can have parameters.
        keys: BindParameter[list[int]] = bindparam(
            None, list(only), expanding=True, literal_execute=True
        )
        query = query.where(case_rows.c.case_id.in_(keys))
    return _messages(db, db.execute(query).all(), measured=True)


def _messages(db: Connection, rows: Sequence[AnyRow], measured: bool) -> list[CaseResult]:
    found = {
        (row.attempt_id, row.position): CaseResult(
            check=row.check_name,
            id=row.name,
            device=row.device,
            variant=row.variant,
            verdict=VERDICTS.value(row.verdict),
            message=message,
            seconds=row.seconds,
            details=details,
            ended_check=row.ended_check,
            attempt=row.number,
            conditions=CONDITIONS.value(row.conditions),
            definition=row.definition,
            telemetry=row.telemetry and Telemetry.FromString(row.telemetry),
        )
        for row, (message, details) in zip(rows, _texts(db, rows), strict=True)
    }
    for case in found.values():
        case.withheld, case.role = case_fields.of(case)
    if not found or not measured:
        return list(found.values())
    positions = {position for _, position in found}
    few = [measurements.c.position.in_(positions)] if len(positions) <= _FEW else []
    for row in db.execute(
        select(measurements, quantities)
        .select_from(measurements.join(quantities, quantities.c.id == measurements.c.quantity_id))
        .where(measurements.c.attempt_id.in_({attempt_id for attempt_id, _ in found}), *few)
        .order_by(*measurements.primary_key)
    ):
        if (row.attempt_id, row.position) not in found:
            continue
        found[row.attempt_id, row.position].measurements.append(
            Measurement(
                name=row.name,
                value=row.value,
                unit=row.unit,
                better=BETTER.value(row.better),
                samples=[sample for (sample,) in struct.iter_unpack("<d", row.samples or b"")],
            )
        )
    return list(found.values())


def tally(db: Connection, job_id: int) -> Tally:
    """Count the verdicts of a job's current results, without reading the cases."""
    count = dict(db.execute(_TALLY, {"job": job_id}).all())
    return Tally(
        passed=count.get("pass", 0),
        warned=count.get("warn", 0),
        failed=count.get("fail", 0),
        skipped=count.get("skip", 0),
        errored=count.get("error", 0),
    )


def finished(db: Connection, job_id: int) -> list[CaseResult]:
    """Return as much of a job's current results as an agent needs in order to resume."""
    found = _in_brief(db, db.execute(_FINISHED, {"job": job_id}).all())
    for case in found:
        case.ClearField("message")
    return found


def not_yet_stored(
    db: Connection, job_id: int, fingerprint_id: int | None, reported: Sequence[CaseResult]
) -> list[CaseResult]:
    """Leave out what another attempt has found on this stack, unless it is worse this time.

    An attempt whose report comes late has been run again meanwhile.
    """
    query = _FINISHED.where(attempts.c.fingerprint_id == fingerprint_id)
    known = {
        (row.name, row.device, row.variant): WORST_FIRST.index(VERDICTS.value(row.verdict))
        for row in db.execute(query, {"job": job_id})
    }
    return [
        case
        for case in reported
        if WORST_FIRST.index(case.verdict)
        < known.get((case.id, case.device, case.variant), math.inf)
    ]


def of_attempts(db: Connection, attempt_ids: Sequence[int]) -> list[CaseResult]:
    """Return as much of some attempts' results as a standing needs."""
    return _in_brief(db, db.execute(_OF_ATTEMPTS, {"attempts": attempt_ids}).all())


def _texts(db: Connection, rows: Sequence[AnyRow]) -> Iterator[tuple[str, dict[str, str] | None]]:
    """Yield each row's message and details, whole."""
    sharing = {row.attempt_id for row in rows if row.details or row.message_number is not None}
    stored = defaultdict(list)
    for batch in batches(list(sharing)):
        for attempt_id, *text in db.execute(_TEXTS, {"attempts": batch}):
            stored[attempt_id].append(shared_texts.Text(*text))
    by_attempt = {attempt_id: shared_texts.whole(own) for attempt_id, own in stored.items()}
    for row in rows:
        texts = by_attempt.get(row.attempt_id, {})
        message = row.message if row.message_number is None else texts[row.message_number]
        yield message, row.details and shared_texts.details(row.details, texts, row.name, message)


def _in_brief(db: Connection, rows: Sequence[AnyRow]) -> list[CaseResult]:
    found = [
        CaseResult(
            check=row.check_name,
            id=row.name,
            device=row.device,
            variant=row.variant,
            verdict=VERDICTS.value(row.verdict),
            message=message,
            details=details,
            ended_check=row.ended_check,
        )
        for row, (message, details) in zip(rows, _texts(db, rows), strict=True)
    ]
    for case in found:
        case.withheld, case.role = case_fields.of(case)
    return found


def _store_measurements(
    db: Connection, placed: Sequence[tuple[int, int, CaseResult, int | None]]
) -> None:
    # Each field is read in this one pass: keeping the messages would cost more than keeping these.
    numbers, kinds = [], []
    for attempt_id, position, case, _ in placed:
        for ordinal, number in enumerate(case.measurements):
            samples = number.samples
            packed = struct.pack(f"<{len(samples)}d", *samples[:]) if samples else None
            numbers.append((attempt_id, position, ordinal, number.value, packed))
            kinds.append((number.name, number.unit, BETTER.word(number.better)))
    ids = interning.row_ids(db, quantities, ("name", "unit", "better"), kinds)
    rows = ((*number, key) for number, key in zip(numbers, ids, strict=True))
    bulk.insert(db, measurements, _NUMBER_COLUMNS, rows)
