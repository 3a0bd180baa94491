"""Known issues: creating, listing and removing them, and counting the hosts that they cover."""

import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime

from sqlalchemy import Connection, delete, insert, select, update

from apufleet.errors import InvalidInput, quoted, unknown
from apufleet.known_issues import covers
from apufleet.specs import check_patterns, find_runtime
from apufleet.v1.fleet_pb2 import (
    CreateKnownIssueRequest,
    ListKnownIssuesRequest,
    ListKnownIssuesResponse,
)
from apufleet.v1.host_pb2 import Fingerprint
from apufleet.v1.known_issue_pb2 import KnownIssue
from apufleet_collector.db import locks, pagination
from apufleet_collector.db.schema import AnyRow, attempts, fingerprints, known_issues, runtimes
from apufleet_collector.hosts import inventory
from apufleet_collector.jobs import listing

# Every offer carries all of them.
MAX_ISSUES = 1000
MAX_PATTERNS = 32
MAX_TEXT = 500

_ALL = select(known_issues).order_by(known_issues.c.id)


def create(db: Connection, request: CreateKnownIssueRequest, now: datetime) -> KnownIssue:
    if not 0 < len(request.cases) <= MAX_PATTERNS:
        raise InvalidInput(f"a known issue needs 1 to {MAX_PATTERNS} case patterns")
    check_patterns(request.cases)
    reason = _one_line("the reason", request.reason.strip())
    stack = _named_stack(db, request)
    identity = {
        "cases": sorted(set(request.cases)),
        "stack": dict(stack.components),
        "fingerprint_digest": stack.digest,
    }
    locks.hold(db, locks.Lock.KNOWN_ISSUES)
    rows = db.execute(_ALL).all()
    same = [row for row in rows if all(getattr(row, key) == identity[key] for key in identity)]
    public_id = same[0].public_id if same else secrets.token_hex(4)
    this = known_issues.c.public_id == public_id
    if same:
        db.execute(update(known_issues).where(this), {"reason": reason})
    elif len(rows) >= MAX_ISSUES:
        raise InvalidInput(f"there are already {MAX_ISSUES} known issues; remove some first")
    else:
        new = {"public_id": public_id, "reason": reason, "created_at": now}
        db.execute(insert(known_issues), {**identity, **new})
    return _with_hosts(db, db.execute(_ALL.where(this)).all())[0]


def page(db: Connection, request: ListKnownIssuesRequest) -> ListKnownIssuesResponse:
    rows, token = pagination.KNOWN_ISSUES.fetch(db, select(known_issues), request)
    return ListKnownIssuesResponse(known_issues=_with_hosts(db, rows), next_page_token=token)


def remove(db: Connection, prefix: str) -> KnownIssue:
    row = pagination.find_by_prefix(db, known_issues, "known issue", prefix)
    db.execute(delete(known_issues).where(known_issues.c.id == row.id))
    return _with_hosts(db, [row])[0]


def for_offer(db: Connection) -> list[KnownIssue]:
    """Return every known issue, since the host's stack may have changed since it last said."""
    issues = [_message(row) for row in db.execute(_ALL)]
    for issue in issues:
        if issue.fingerprint_digest:
            issue.stack.clear()
    return issues


def _named_stack(db: Connection, request: CreateKnownIssueRequest) -> Fingerprint:
    """Return the stack that the request names. One named by components has no digest."""
    if sum(map(bool, (request.job_id, request.host, request.stack))) != 1:
        raise InvalidInput("name the stack by exactly one of a job, a host and its components")
    if request.runtime and not request.host:
        raise InvalidInput("a runtime names a stack only together with a host")
    if request.job_id:
        return _stack_of_job(db, request.job_id)
    if request.stack:
        _check_components(db, request.stack)
        return Fingerprint(components=request.stack)
    host = inventory.find(db, request.host)
    runtime = find_runtime(request.runtime, inventory.runtimes_of(db, [host.id])[host.id])
    if not runtime.fingerprint.digest:
        why = runtime.problem or "its agent has not read it yet"
        raise InvalidInput(f"the stack of runtime {runtime.name} on {host.name} is unknown: {why}")
    return runtime.fingerprint


def _stack_of_job(db: Connection, prefix: str) -> Fingerprint:
    row = db.execute(
        select(fingerprints)
        .select_from(attempts.join(fingerprints))
        .where(attempts.c.job_id == listing.find(db, prefix))
        .order_by(attempts.c.number.desc())
        .limit(1)
    ).first()
    if not row:
        raise InvalidInput(f"job {quoted(prefix)} has not run, so it names no stack")
    return Fingerprint(digest=row.digest, components=row.components)


def _check_components(db: Connection, stack: Mapping[str, str]) -> None:
    """Refuse an unknown component, since a misspelt name makes an issue that never applies."""
    known = {name for found in db.scalars(select(fingerprints.c.components)) for name in found}
    for name, value in sorted(stack.items()):
        if name not in known:
            why = "" if known else "; no host has reported its stack yet"
            raise InvalidInput(unknown("component", name, known) + why)
        _one_line(f"the value of {quoted(name)}", value)


def _one_line(what: str, text: str) -> str:
    if not 0 < len(text) <= MAX_TEXT or not text.isprintable():
        raise InvalidInput(f"{what} must be one line of 1 to {MAX_TEXT} printable characters")
    return text


def _with_hosts(db: Connection, rows: Sequence[AnyRow]) -> list[KnownIssue]:
    hosts_of: dict[int, set[int]] = defaultdict(set)
    for stack_id, host_id in db.execute(select(runtimes.c.fingerprint_id, runtimes.c.host_id)):
        hosts_of[stack_id].add(host_id)
    stacks = inventory.stacks_in_use(db)
    issues = [_message(row) for row in rows]
    for issue in issues:
        covered = [key for key, stack in stacks.items() if covers(issue, stack)]
        issue.hosts = len({host_id for key in covered for host_id in hosts_of[key]})
    return issues


def _message(row: AnyRow) -> KnownIssue:
    return KnownIssue(
        id=row.public_id,
        cases=row.cases,
        reason=row.reason,
        stack=row.stack,
        fingerprint_digest=row.fingerprint_digest,
        created_at=row.created_at,
    )
