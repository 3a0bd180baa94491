"""Submitting a spec: resolving it against what each host can run, and queuing the jobs."""

import functools
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Connection, insert, select

from apufleet import specs
from apufleet.errors import Conflict, InvalidInput, quoted
from apufleet.quantities import MAX_SECONDS
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.fleet_pb2 import SubmitJobsRequest
from apufleet.v1.job_pb2 import Job, JobSpec
from apufleet_collector.db import columns, interning, locks, quotas
from apufleet_collector.db.schema import AnyRow, jobs, submissions
from apufleet_collector.hosts import inventory
from apufleet_collector.jobs import listing

# Twice the most that case patterns can take. A spec is stored once for each host.
MAX_SPEC_BYTES = 128 * 1024
MAX_REQUEST_ID = 128
_HOSTS_SHOWN = 5

# The columns that a spec decides, for each of a host's jobs, by runtime.
HostJobs = dict[str, dict[str, Any]]


def submit(db: Connection, request: SubmitJobsRequest, now: datetime, by: str = "") -> list[Job]:
    """Queue and return the hosts' jobs, by name. A repeated request gets the first's jobs."""
    check_size(request.spec)
    # One at a time: a repeat finds the first request, and jobs appear in the order of their keys.
    locks.hold(db, locks.Lock.SUBMISSION)
    digest = interning.digest(request.SerializeToString(deterministic=True))
    first = earlier(db, request.request_id, digest)
    submission_id = first.id if first else _queue(db, request, digest, now, by)
    job_ids = db.scalars(select(jobs.c.id).where(jobs.c.submission_id == submission_id)).all()
    return listing.summaries(db, job_ids, now)


def earlier(db: Connection, request_id: str, digest: str) -> AnyRow | None:
    """Return the submission that this request repeats, if any."""
    if len(request_id) > MAX_REQUEST_ID:
        raise InvalidInput(f"request_id can have at most {MAX_REQUEST_ID} characters")
    query = select(submissions).where(submissions.c.request_id == request_id)
    if not request_id or not (row := db.execute(query).first()):
        return None
    if row.request_digest != digest:
        raise Conflict(f"request_id {quoted(request_id)} was already used for a different request")
    return row


def check_size(spec: JobSpec) -> None:
    if spec.ByteSize() > MAX_SPEC_BYTES:
        raise InvalidInput(f"a job's spec can take at most {MAX_SPEC_BYTES // 1024} KiB")


def resolve_for_hosts(
    db: Connection, spec: JobSpec, targets: Sequence[AnyRow]
) -> tuple[dict[int, HostJobs], dict[int, str]]:
    """Return, by host id, the jobs where the spec can run, and why it cannot elsewhere."""
    catalogue = functools.cache(functools.partial(inventory.catalogue, db))
    runtimes = inventory.runtimes_of(db, [host.id for host in targets])
    runnable, refused = {}, {}
    for host in targets:
        known = catalogue(host.catalogue_id)
        try:
            resolved = specs.resolve_each(spec, known, runtimes[host.id])
            runnable[host.id] = {each.runtime: _columns(each, known) for each in resolved}
        except InvalidInput as error:
            refused[host.id] = str(error)
    return runnable, refused


def summarise(refused: Mapping[int, str], targets: Sequence[AnyRow]) -> list[str]:
    """Return one line for each cause of refusal, naming its hosts unless it is all of them."""
    by_cause: dict[str, list[str]] = defaultdict(list)
    for host in targets:
        if host.id in refused:
            by_cause[refused[host.id]].append(host.name)
    lines = []
    for cause, names in by_cause.items():
        more = f" and {len(names) - _HOSTS_SHOWN} more" if len(names) > _HOSTS_SHOWN else ""
        where = f"on {', '.join(names[:_HOSTS_SHOWN])}{more}: "
        lines.append(cause if len(names) == len(targets) else where + cause)
    return lines


def new_job_id() -> str:
    return secrets.token_hex(8)


def _columns(resolved: JobSpec, catalogue: Catalogue) -> dict[str, Any]:
    # Seconds and nanoseconds of opposite signs have no JSON form.
    resolved.timeout.FromNanoseconds(resolved.timeout.ToNanoseconds())
    return {
        "spec": columns.dump(resolved),
        "runtime": resolved.runtime,
        "limit_seconds": specs.time_limit(resolved, catalogue),
        "gpu_runtime": resolved.runtime if set(resolved.devices) - {"cpu"} else None,
    }


def _queue(db: Connection, request: SubmitJobsRequest, digest: str, now: datetime, by: str) -> int:
    shared: dict[str, Any] = {
        "state": "queued",
        "run_now": request.now,
        "created_at": now,
        "created_by": by or None,
        "deadline": _deadline(request, now),
    }
    targets = inventory.selected(db, request.hosts)
    runnable, refused = resolve_for_hosts(db, request.spec, targets)
    if refused:
        raise InvalidInput(summarise(refused, targets)[0])
    quotas.check_queues(db, targets, {key: len(own) for key, own in runnable.items()})
    submission_id: int = db.execute(
        insert(submissions).returning(submissions.c.id),
        {"request_id": request.request_id or None, "request_digest": digest, "created_at": now},
    ).scalar_one()
    shared["submission_id"] = submission_id
    rows = [
        {"public_id": new_job_id(), "host_id": key, **job, **shared}
        for key, own in runnable.items()
        for job in own.values()
    ]
    db.execute(insert(jobs), rows)
    return submission_id


def _deadline(request: SubmitJobsRequest, now: datetime) -> datetime | None:
    if not request.HasField("deadline"):
        return None
    seconds = request.deadline.ToNanoseconds() / 1e9
    if not 0 < seconds <= MAX_SECONDS:
        raise InvalidInput("the deadline must be more than 0 s and at most ten years")
    return now + timedelta(seconds=seconds)
