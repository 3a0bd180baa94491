"""Case results and their measurements, as rows and back."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from sqlalchemy import Connection, bindparam, func, select

from apufleet import case_fields
from apufleet.v1.result_pb2 import CaseResult, Measurement, Tally, Telemetry
from apufleet_collector.db import bulk, interning
from apufleet_collector.db.columns import BETTER, CONDITIONS, VERDICTS
from apufleet_collector.db.schema import (
    AnyRow,
    attempts,
    case_results,
    cases,
    measurements,
    quantities,
)

_CASE = cases.c.id == case_results.c.case_id
_COUNTING = (attempts.c.job_id == bindparam("job"), ~attempts.c.superseded)
_TALLY = (
    select(case_results.c.verdict, func.count())
    .join_from(attempts, case_results)
    .where(*_COUNTING)
    .group_by(case_results.c.verdict)
)
_FINISHED = (
    select(*cases.c["check_name", "name", "device", "variant"])
    .add_columns(*case_results.c["verdict", "ended_check"])
    # Enough of it for case_fields.
    .add_columns(func.substr(case_results.c.message, 1, 64).label("message"))
    .select_from(attempts.join(case_results).join(cases, _CASE))
    .where(*_COUNTING)
    .order_by(attempts.c.number, case_results.c.position)
)
_OF_ATTEMPTS = (
    select(*cases.c["check_name", "name", "device", "variant"])
    .add_columns(*case_results.c["verdict", "ended_check", "message", "details"])
    .select_from(case_results.join(cases, _CASE))
    .where(case_results.c.attempt_id.in_(bindparam("attempts", expanding=True)))
    .order_by(*case_results.primary_key)
)
_CASE_COLUMNS = (
    *("attempt_id", "position", "case_id", "seconds", "ended_check", "verdict", "message"),
    *("details", "conditions", "definition", "telemetry", "series_id"),
)
_NUMBER_COLUMNS = ("attempt_id", "position", "ordinal", "value", "samples", "quantity_id")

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
    rows = (
        (
            attempt_id,
            position,
            case_id,
            case.seconds,
            case.ended_check,
            VERDICTS.word(case.verdict),
            case.message,
            dict(case.details) if case.details else None,
            CONDITIONS.word(case.conditions),
            case.definition or None,
            case.telemetry.SerializeToString() or None,
            series_id,
        )
        for (attempt_id, position, case, series_id), case_id in zip(placed, case_ids, strict=True)
    )
    bulk.insert(db, case_results, _CASE_COLUMNS, rows)
    _store_measurements(db, placed)


def case_keys(db: Connection, named: Sequence[tuple[str, str, str, str]]) -> list[int]:
    """Return the keys in `cases` for these checks, ids, devices and variants."""
    return interning.row_ids(db, cases, ("check_name", "name", "device", "variant"), named)


def load(
    db: Connection, job_id: int, *, superseded: bool = False, measured: bool = True
) -> list[CaseResult]:
    """Return a job's results in the order in which they ran: the current or the superseded."""
    rows = db.execute(
        select(attempts.c.number, case_results, cases)
        .select_from(attempts.join(case_results).join(cases, _CASE))
        .where(attempts.c.job_id == job_id, attempts.c.superseded == superseded)
        .order_by(attempts.c.number, case_results.c.position)
    )
    found = {
        (row.attempt_id, row.position): CaseResult(
            check=row.check_name,
            id=row.name,
            device=row.device,
            variant=row.variant,
            verdict=VERDICTS.value(row.verdict),
            message=row.message,
            seconds=row.seconds,
            details=row.details,
            ended_check=row.ended_check,
            attempt=row.number,
            conditions=CONDITIONS.value(row.conditions),
            definition=row.definition,
            telemetry=row.telemetry and Telemetry.FromString(row.telemetry),
        )
        for row in rows
    }
    for case in found.values():
        case.withheld, case.role = case_fields.of(case)
    if not found or not measured:
        return list(found.values())
    for row in db.execute(
        select(measurements, quantities)
        .select_from(measurements.join(quantities, quantities.c.id == measurements.c.quantity_id))
        .where(measurements.c.attempt_id.in_({attempt_id for attempt_id, _ in found}))
        .order_by(*measurements.primary_key)
    ):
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
    found = _in_brief(db.execute(_FINISHED, {"job": job_id}))
    for case in found:
        case.ClearField("message")
    return found


def of_attempts(db: Connection, attempt_ids: Sequence[int]) -> list[CaseResult]:
    """Return as much of some attempts' results as a standing needs."""
    rows = db.execute(_OF_ATTEMPTS, {"attempts": attempt_ids}).all()
    found = _in_brief(rows)
    for case, row in zip(found, rows, strict=True):
        case.details.update(row.details or {})
    return found


def _in_brief(rows: Iterable[AnyRow]) -> list[CaseResult]:
    found = [
        CaseResult(
            check=row.check_name,
            id=row.name,
            device=row.device,
            variant=row.variant,
            verdict=VERDICTS.value(row.verdict),
            message=row.message,
            ended_check=row.ended_check,
        )
        for row in rows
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
