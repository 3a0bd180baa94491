"""One job with all its results, and for a burn-in the speeds and sensors of its host's peers."""

from datetime import datetime

from sqlalchemy import Connection, select

from apufleet import stacks
from apufleet.case_ids import LAST_LOAD, LOAD, STRESS
from apufleet.v1.job_pb2 import Job
from apufleet.v1.result_pb2 import Telemetry
from apufleet_collector.analysis import baselines, outliers
from apufleet_collector.db.schema import (
    attempts,
    case_rows,
    cases,
    hosts,
    jobs,
    series,
    standings,
    workloads,
)
from apufleet_collector.findings import context
from apufleet_collector.jobs import listing

_PEERS = (
    select(*workloads.c["name", "device", "better"], series.c.peer_level)
    .select_from(jobs.join(attempts).join(case_rows))
    .join(series, series.c.id == case_rows.c.series_id)
    .join(workloads)
    .where(series.c.peer_level.is_not(None))
)
# By then a machine is as hot as it will get: a part of a burn-in of one hour.
_SETTLED_SECONDS = 300
_LATEST = attempts.alias()
_LOADS = (
    select(hosts.c.name, attempts.c.fingerprint_id, case_rows.c.telemetry)
    .select_from(standings.join(hosts))
    .join(_LATEST, _LATEST.c.id == standings.c.attempt_id)
    .join(attempts, attempts.c.job_id == _LATEST.c.job_id)
    .join(case_rows, case_rows.c.attempt_id == attempts.c.id)
    .join(cases, cases.c.id == case_rows.c.case_id)
    .where(standings.c.check_name == STRESS, standings.c.routine, cases.c.name == LAST_LOAD)
    .where(case_rows.c.verdict.in_(("pass", "warn")), case_rows.c.telemetry.is_not(None))
    .order_by(attempts.c.id)
)


def get(db: Connection, prefix: str, now: datetime) -> Job:
    job = listing.get(db, prefix, now)
    if any(case.check == STRESS for case in job.cases):
        peers = {
            (row.name, row.device): baselines.value_of(row.peer_level, row.better == "higher")
            for row in db.execute(_PEERS.where(jobs.c.public_id == job.id))
        }
        for case in job.cases:
            case.peer_value = peers.get((case.id, case.device), 0)
        job.peer_loads.extend(_peer_loads(db, job))
    return job


def _peer_loads(db: Connection, job: Job) -> list[Telemetry]:
    """Leave out a burn-in that was much shorter than this one, and so may have stayed cooler."""
    cohort = outliers.cohort(stacks.of_job(job).components)
    own = next((case for case in job.cases if case.id.startswith(LOAD)), None)
    if not (cohort and own):
        return []
    query = _LOADS.where(
        hosts.c.name != job.host,
        standings.c.runtime == job.spec.runtime,
        cases.c.device == own.device,
        case_rows.c.seconds >= min(own.seconds / 2, _SETTLED_SECONDS),
    )
    rows = db.execute(query).all()
    known = context.stacks(db, (row.fingerprint_id for row in rows))
    alike = (row for row in rows if outliers.cohort(known[row.fingerprint_id]) == cohort)
    return list({row.name: Telemetry.FromString(row.telemetry) for row in alike}.values())
