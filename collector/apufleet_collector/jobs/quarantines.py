"""Cases that harmed a host: recording them, telling agents of them, and clearing them."""

import json
import secrets
from datetime import datetime

from sqlalchemy import Connection, delete, select

from apufleet.v1.agent_pb2 import QuarantinedCase
from apufleet.v1.fleet_pb2 import ListQuarantinesRequest, ListQuarantinesResponse
from apufleet.v1.job_pb2 import Attempt
from apufleet.v1.quarantine_pb2 import Quarantine
from apufleet_collector.db import interning, pagination
from apufleet_collector.db.database import insert_missing
from apufleet_collector.db.schema import AnyRow, hosts, quarantines

_ALL = select(quarantines).order_by(quarantines.c.id.desc())


def record(db: Connection, host_id: int, job_id: str, attempt: Attempt, now: datetime) -> None:
    """Quarantine the case that the attempt blames, unless it already is on that stack."""
    case, stack = attempt.harm.case_id, attempt.fingerprint.digest
    if not case or not stack:
        return
    db.execute(
        insert_missing(db, quarantines),
        {
            "public_id": secrets.token_hex(6),
            "digest": _digest(case, stack),
            "case_name": case,
            "fingerprint_digest": stack,
            "reason": attempt.harm.reason,
            "host": db.scalar(select(hosts.c.name).where(hosts.c.id == host_id)),
            "job": job_id,
            "created_at": now,
        },
    )


def id_of(db: Connection, case: str, stack: str) -> str:
    """Return the id of a case's quarantine on a stack, or nothing if there is none."""
    own = quarantines.c.digest == _digest(case, stack)
    return db.scalar(select(quarantines.c.public_id).where(own)) or ""


def for_offer(db: Connection) -> list[QuarantinedCase]:
    """Return every quarantine, since the host's stack may have changed since it last said."""
    return [
        QuarantinedCase(
            case_id=row.case_name,
            fingerprint_digest=row.fingerprint_digest,
            reason=f"{row.reason} (on {row.host}; quarantine {row.public_id})",
        )
        for row in db.execute(_ALL)
    ]


def page(db: Connection, request: ListQuarantinesRequest) -> ListQuarantinesResponse:
    rows, token = pagination.QUARANTINES.fetch(db, select(quarantines), request)
    return ListQuarantinesResponse(quarantines=map(_message, rows), next_page_token=token)


def clear(db: Connection, prefix: str) -> Quarantine:
    row = pagination.find_by_prefix(db, quarantines, "quarantine", prefix)
    db.execute(delete(quarantines).where(quarantines.c.id == row.id))
    return _message(row)


def _digest(case: str, stack: str) -> str:
    return interning.digest(json.dumps([case, stack]).encode())


def _message(row: AnyRow) -> Quarantine:
    return Quarantine(
        id=row.public_id,
        case_id=row.case_name,
        fingerprint_digest=row.fingerprint_digest,
        reason=row.reason,
        host=row.host,
        job_id=row.job,
        created_at=row.created_at,
    )
