"""Finding the results of the two sides of a comparison."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence

from sqlalchemy import Connection, select

from apufleet.errors import InvalidInput, NotFound, unknown
from apufleet.policy import comparison
from apufleet.policy.comparison import Side
from apufleet.specs import check_patterns
from apufleet.v1.comparison_pb2 import CompareRequest, CompareResponse, Subject
from apufleet.v1.result_pb2 import CaseResult
from apufleet_collector.db.schema import AnyRow, attempts, fingerprints, hosts, jobs
from apufleet_collector.hosts import inventory
from apufleet_collector.jobs import listing, results

# These bound the work, however long a host's history is: how many of its newest jobs are looked
# at, and of how many the results are read. Repeats of one spec only help to find a clean timing,
# and must not let an hourly check crowd out a weekly benchmark.
JOBS_SEARCHED = 2000
JOBS_READ = 40
REPEATS_READ = 3

_STACK = (
    select(attempts.c.fingerprint_id)
    .where(attempts.c.job_id == jobs.c.id, attempts.c.fingerprint_id.is_not(None))
    .order_by(attempts.c.number.desc())
    .limit(1)
    .scalar_subquery()
)
_CASES = jobs.c.passed + jobs.c.warned + jobs.c.failed + jobs.c.skipped + jobs.c.errored
_JOBS = select(
    *jobs.c["id", "public_id", "state", "spec"], _STACK.label("stack"), _CASES.label("cases")
)


def compare(db: Connection, request: CompareRequest) -> CompareResponse:
    check_patterns(request.cases)
    before, after = _side(db, request.before), _side(db, request.after)
    return comparison.compare_sides(before, after, request.cases)


def _side(db: Connection, subject: Subject) -> Side:
    if bool(subject.job_id) == bool(subject.host):
        raise InvalidInput("name each side of a comparison by exactly one of a job and a host")
    if subject.job_id and subject.runtime:
        raise InvalidInput("a runtime names a side only together with a host")
    return _of_job(db, subject.job_id) if subject.job_id else _of_host(db, subject)


def _of_job(db: Connection, prefix: str) -> Side:
    query = _JOBS.add_columns(hosts.c.name).join_from(jobs, hosts)
    job = db.execute(query.where(jobs.c.id == listing.find(db, prefix))).one()
    if not job.cases:
        raise InvalidInput(f"job {job.public_id} has no results to compare: it is {job.state}")
    return Side(
        Subject(job_id=job.public_id, host=job.name, runtime=job.spec.get("runtime")),
        comparison.with_variables(_components(db, job.stack), job.spec.get("env", {})),
        results.load(db, job.id),
    )


def _of_host(db: Connection, subject: Subject) -> Side:
    host = inventory.find(db, subject.host)
    names = [each.name for each in inventory.runtimes_of(db, [host.id])[host.id]]
    runtime = subject.runtime or next(iter(names), "")
    newest = _JOBS.where(jobs.c.host_id == host.id).order_by(jobs.c.id.desc()).limit(JOBS_SEARCHED)
    plain = [
        job
        for job in db.execute(newest)
        if job.cases
        and job.spec.get("runtime") == runtime
        and not (job.spec.get("env") or job.spec.get("variants"))
        and "follow_up" not in job.spec
    ]
    # A runtime that has been removed can still be compared by its results.
    if not plain and runtime not in names:
        raise NotFound(f"{host.name}: {unknown('runtime', runtime, names)}")
    if not plain:
        raise InvalidInput(
            f"runtime {runtime} on {host.name} has no recent results from a job without "
            f"--env or --variant; try `apufleet submit quick --host {host.name} "
            f"--runtime {runtime} --wait`"
        )
    stack = next((job.stack for job in plain if job.stack), None)
    return Side(
        Subject(host=host.name, runtime=runtime),
        _components(db, stack),
        comparison.latest(_runs(db, [job for job in plain if job.stack == stack])),
    )


def _runs(db: Connection, newest_first: Sequence[AnyRow]) -> Iterator[list[CaseResult]]:
    repeats: Counter[str] = Counter()
    ranked = []
    for job in newest_first:
        asked = [job.spec.get(field) for field in ("checks", "devices", "params", "cases")]
        # One that was cut short does not speak for the cases that it never reached.
        key = json.dumps([asked, job.cases], sort_keys=True)
        repeats[key] += 1
        if repeats[key] <= REPEATS_READ:
            # Narrow jobs, such as reruns, must not crowd out a whole suite either.
            ranked.append((repeats[key], bool(job.spec.get("cases")), -job.id))
    for job_id in sorted((-negated for *_, negated in sorted(ranked)[:JOBS_READ]), reverse=True):
        yield results.load(db, job_id)


def _components(db: Connection, fingerprint_id: int | None) -> dict[str, str]:
    query = select(fingerprints.c.components).where(fingerprints.c.id == fingerprint_id)
    return dict(db.scalar(query) or {})
