"""The context of a report, as its analysis needs it, and of the runs that it is compared with."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select

from apufleet.policy import check_runs
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.result_pb2 import CaseResult, Telemetry
from apufleet.v1.standing_pb2 import Run
from apufleet_collector.db import cache
from apufleet_collector.db.database import batches
from apufleet_collector.db.schema import AnyRow, attempts, fingerprints, jobs

_RUN = (
    select(jobs.c.public_id, attempts.c.fingerprint_id, attempts.c.ended_at)
    .join_from(attempts, jobs)
    .where(attempts.c.id == bindparam("attempt"))
)


class RunRef(NamedTuple):
    """A reference to one run of a case."""

    job: str
    fingerprint_id: int | None
    time: datetime
    telemetry: Telemetry | None = None


class ReportContext(NamedTuple):
    """The attempt that is being reported, with its job and host."""

    host_id: int
    attempt_id: int
    job_id: int
    spec: JobSpec
    host_state: str | None
    ref: RunRef

    def variant(self, case: CaseResult) -> str:
        """Return all the variables that the job set for the case, by --env or by --variant."""
        return check_runs.variant_of(self.spec, case.variant)


def ref_of(db: Connection, attempt_id: int) -> RunRef | None:
    """Return a reference to an attempt, or None if retention has removed it."""
    row = db.execute(_RUN, {"attempt": attempt_id}).first()
    return row and ref(row)


def ref_of_run(db: Connection, run: Run) -> RunRef:
    stack = select(fingerprints.c.id).where(fingerprints.c.digest == run.fingerprint_digest)
    return RunRef(run.job_id, db.scalar(stack), datetime.fromtimestamp(run.time, UTC))


def ref(row: AnyRow, telemetry: bytes | None = None) -> RunRef:
    sensors = None if telemetry is None else Telemetry.FromString(telemetry)
    return RunRef(row.public_id, row.fingerprint_id, row.ended_at, sensors)


def stacks(db: Connection, ids: Iterable[int | None]) -> dict[int | None, dict[str, str]]:
    """Return the components of these fingerprints, by id. None, a stack not read, has none."""
    known = cache.get(db, "stacks")
    found = {key: known.get(key, {}) for key in set(ids)}
    query = select(fingerprints.c.id, fingerprints.c.components)
    for batch in batches([key for key, stack in found.items() if key and not stack]):
        read = dict(db.execute(query.where(fingerprints.c.id.in_(batch))).all())
        cache.put(db, "stacks", read)
        found |= read
    return found
