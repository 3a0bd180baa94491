"""One job with all its results, and for a burn-in the speeds of its host's peers."""

from datetime import datetime

from sqlalchemy import Connection, select

from apufleet.case_ids import STRESS
from apufleet.v1.job_pb2 import Job
from apufleet_collector.analysis import baselines
from apufleet_collector.db.schema import attempts, case_rows, jobs, series, workloads
from apufleet_collector.jobs import listing

_PEERS = (
    select(*workloads.c["name", "device", "better"], series.c.peer_level)
    .select_from(jobs.join(attempts).join(case_rows))
    .join(series, series.c.id == case_rows.c.series_id)
    .join(workloads)
    .where(series.c.peer_level.is_not(None))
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
    return job
