"""Stored results one case at a time, with their context, a page of attempts at a time."""

from collections.abc import Sequence
from datetime import UTC
from typing import Any

from sqlalchemy import Connection, Select, select

from apufleet import case_ids
from apufleet.errors import InvalidInput
from apufleet.specs import check_patterns
from apufleet.v1.comparison_pb2 import ListResultsRequest, ListResultsResponse
from apufleet.v1.host_pb2 import Fingerprint
from apufleet_collector.db import pagination
from apufleet_collector.db.schema import attempts, cases, fingerprints, hosts, jobs
from apufleet_collector.hosts import inventory
from apufleet_collector.jobs import listing, results

# A page ends at the first of these that it reaches, so that a filter that matches little
# cannot hold a transaction for long, and long tracebacks cannot outgrow a message.
MAX_ATTEMPTS = 200
MAX_BYTES = 3 << 20


def page(db: Connection, request: ListResultsRequest) -> ListResultsResponse:
    """Return a page of results. Superseded ones are included, each with its own stack."""
    check_patterns(request.cases)
    size = min(request.page_size or pagination.MAX_SIZE, pagination.MAX_SIZE)
    rows = db.execute(_attempts(db, request).limit(MAX_ATTEMPTS + 1)).all()
    wanted = _matching(db, request.cases) if request.cases else None
    response = ListResultsResponse()
    if wanted == []:
        return response
    taken = weight = 0
    for row in rows[:MAX_ATTEMPTS]:
        stack = Fingerprint(digest=row.digest, components=row.components) if row.digest else None
        for case in results.of_attempt(db, row.id, wanted):
            weight += response.results.add(
                time=row.ended_at,
                host=row.name,
                job_id=row.public_id,
                runtime=row.spec.get("runtime"),
                env=row.spec.get("env"),
                fingerprint=stack,
                case=case,
            ).ByteSize()
        taken += 1
        if len(response.results) >= size or weight >= MAX_BYTES:
            break
    response.next_page_token = pagination.RESULTS.next_token(rows, taken)
    return response


def _attempts(db: Connection, request: ListResultsRequest) -> Select[*tuple[Any, ...]]:
    query = (
        select(*attempts.c["id", "ended_at"], hosts.c.name)
        .add_columns(*jobs.c["public_id", "spec"], *fingerprints.c["digest", "components"])
        .select_from(
            attempts.join(jobs).join(hosts, hosts.c.id == jobs.c.host_id).outerjoin(fingerprints)
        )
        .where(attempts.c.reported)
        .order_by(attempts.c.id)
    )
    query = query.where(*inventory.chosen(db, jobs.c.host_id, request.host, request.labels))
    if request.job_id:
        query = query.where(attempts.c.job_id == listing.find(db, request.job_id))
    if request.HasField("since"):
        try:
            query = query.where(attempts.c.ended_at >= request.since.ToDatetime(UTC))
        except (ValueError, OverflowError):
            raise InvalidInput("since is not a time in the years 1 to 9999") from None
    if request.page_token:
        query = query.where(attempts.c.id > pagination.RESULTS.last_key(request.page_token))
    return query


def _matching(db: Connection, patterns: Sequence[str]) -> list[int]:
    """Return the keys of the cases that match. A fleet has a few thousand in all."""
    known = db.execute(select(cases.c.id, cases.c.name))
    return [key for key, name in known if case_ids.matches(name, patterns)]
