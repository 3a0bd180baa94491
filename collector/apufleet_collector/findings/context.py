"""The context of a report, as its analysis needs it, and of the runs that it is compared with."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select

from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.result_pb2 import CaseResult, Telemetry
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
    # Whether a schedule, rather than a person's experiment, is behind it.
    scheduled: bool
    host_state: str | None
    ref: RunRef

    def variant(self, case: CaseResult) -> str:
        """Return all the variables that the job set for the case, by --env or by --variant."""
        if not self.spec.env and not case.variant:
            return ""
        env = dict(self.spec.env)
        for variant in self.spec.variants:
            if case.variant == ",".join(f"{k}={v}" for k, v in sorted(variant.env.items())):
                env |= variant.env
                break
        else:
            env |= dict(pair.partition("=")[::2] for pair in case.variant.split(",") if "=" in pair)
        return ",".join(f"{name}={value}" for name, value in sorted(env.items()))


def ref_of(db: Connection, attempt_id: int) -> RunRef | None:
    """Return a reference to an attempt, or None if retention has removed it."""
    row = db.execute(_RUN, {"attempt": attempt_id}).first()
    return row and ref(row)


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
