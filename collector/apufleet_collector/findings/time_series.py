"""Each series of timings: its stored track, and its history for the API."""

import math
import struct
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, select

from apufleet import case_ids, specs, stacks
from apufleet.v1.history_pb2 import ListSeriesRequest, ListSeriesResponse, Series
from apufleet_collector.analysis import baselines
from apufleet_collector.analysis.baselines import Track
from apufleet_collector.db import pagination
from apufleet_collector.db.columns import BETTER, CONDITIONS, HOST_STATES, SERIES_STATUSES
from apufleet_collector.db.schema import (
    AnyRow,
    attempts,
    case_rows,
    fingerprints,
    hosts,
    jobs,
    measurements,
    series,
    workloads,
)
from apufleet_collector.findings import context
from apufleet_collector.hosts import inventory

DEFAULT_POINTS = 60
MAX_POINTS = 1000
# A page has fewer series if they would have more points than this in all.
_PAGE_POINTS = 3000
_RUNS = (
    select(*case_rows.c["attempt_id", "position", "conditions"])
    .where(case_rows.c.series_id == bindparam("series"))
    .order_by(case_rows.c.attempt_id.desc())
    .limit(bindparam("points"))
    .subquery()
)
_VALUE = select(measurements.c.value).where(
    measurements.c.attempt_id == _RUNS.c.attempt_id,
    measurements.c.position == _RUNS.c.position,
    measurements.c.ordinal == 0,
)
# Subqueries, so that no planner reads all of `jobs` for a join.
_JOB = select(jobs.c.public_id).where(jobs.c.id == attempts.c.job_id)
_DIGEST = select(fingerprints.c.digest).where(fingerprints.c.id == attempts.c.fingerprint_id)
_POINTS = (
    select(_RUNS.c.conditions, *attempts.c["ended_at", "fingerprint_id"])
    .add_columns(_VALUE.label("value"), _JOB.label("job"), _DIGEST.label("digest"))
    .join_from(_RUNS, attempts, attempts.c.id == _RUNS.c.attempt_id)
    .order_by(_RUNS.c.attempt_id)
)


def load_track(row: Any) -> Track:
    """Read a track from anything that has the columns of `series` as attributes."""
    return Track(row.status, row.runs, row.baseline, _unpack(row.usual), _unpack(row.changed))


def track_columns(track: Track) -> dict[str, Any]:
    return {
        "status": track.status,
        "runs": track.runs,
        "baseline": track.baseline,
        "level": track.level if track.runs else None,
        "usual": struct.pack(f"<{len(track.usual)}f", *track.usual),
        "changed": struct.pack(f"<{len(track.changed)}f", *track.changed),
    }


def page(db: Connection, request: ListSeriesRequest) -> ListSeriesResponse:
    points = min(request.points or DEFAULT_POINTS, MAX_POINTS)
    query = select(series, hosts.c.name.label("host"), *workloads.c[tuple(workloads.c.keys()[2:])])
    query = query.select_from(series.join(workloads).join(hosts))
    query = query.where(*inventory.chosen(db, series.c.host_id, request.host, request.labels))
    if request.cases or request.runtime or request.device:
        query = query.where(series.c.workload_id.in_(_workloads(db, request)))
    rows, token = pagination.SERIES.fetch(db, query, request, most=_PAGE_POINTS // points)
    return ListSeriesResponse(series=_messages(db, rows, points), next_page_token=token)


def _unpack(packed: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(packed) // 4}f", packed)


def _workloads(db: Connection, request: ListSeriesRequest) -> list[int]:
    specs.check_patterns(request.cases)
    devices = specs.parse_devices(request.device) if request.device else []
    return [
        row.id
        for row in db.execute(select(*workloads.c["id", "name", "runtime", "device"]))
        if request.runtime in ("", row.runtime)
        and (not devices or row.device in devices or row.device.partition(":")[0] in devices)
        and case_ids.matches(row.name, request.cases)
    ]


def _messages(db: Connection, rows: Sequence[AnyRow], count: int) -> list[Series]:
    points = [db.execute(_POINTS, {"series": row.id, "points": count}).all() for row in rows]
    components = context.stacks(db, (point.fingerprint_id for own in points for point in own))
    found = [_series(row) for row in rows]
    for message, own in zip(found, points, strict=True):
        stack = None
        for conditions, time, stack_id, value, job, digest in map(tuple, own):
            point = message.points.add(
                job_id=job,
                value=value,
                conditions=CONDITIONS.value(conditions),
                fingerprint_digest=digest,
            )
            point.time.seconds, point.time.nanos = int(time.timestamp()), time.microsecond * 1000
            if stack and stack_id and stack != stack_id:
                point.stack_changes.extend(
                    stacks.differences(components[stack], components[stack_id])
                )
            stack = stack_id or stack
    return found


def _series(row: AnyRow) -> Series:
    track = load_track(row)
    message = Series(
        host=row.host,
        case_id=row.name,
        runtime=row.runtime,
        device=row.device,
        variant=row.variant,
        definition=row.definition,
        host_state=HOST_STATES.value(row.host_state),
        measurement=row.measurement,
        unit=row.unit,
        better=BETTER.value(row.better),
        status=SERIES_STATUSES.value(row.status),
        summary=_summary(track),
    )
    if track.baseline is not None:
        message.baseline = baselines.value_of(track.baseline, row.better == "higher")
        message.minimum_effect = -math.expm1(-baselines.minimum_effect(track.usual))
    return message


def _summary(track: Track) -> str:
    if track.baseline is None:
        return f"too little history: {track.runs} of {baselines.RUNS_NEEDED} clean runs"
    if track.status == "suspected":
        return "the latest run looks different, and a rerun is to decide"
    if track.status == "steady":
        return "steady"
    size = f"{abs(math.expm1(track.level - track.baseline)):.0%}".replace("%", " %")
    return f"{size} {track.status} than its baseline"
