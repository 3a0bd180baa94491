"""Tokens and the agents' credentials. Only the hash of a secret is stored."""

import hmac
import re
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, insert, or_, select, update

from apufleet.errors import Conflict, Denied, InvalidInput, NotFound, Unauthenticated, unknown
from apufleet.names import check_name, refuse_pattern
from apufleet.quantities import MAX_SECONDS
from apufleet.tokens import Secret
from apufleet.v1 import access_pb2 as api
from apufleet.v1.agent_pb2 import EnrollRequest
from apufleet_collector.db import pagination, quotas
from apufleet_collector.db.columns import ROLES
from apufleet_collector.db.database import insert_missing
from apufleet_collector.db.schema import AnyRow, hosts, tokens

_BY_ID = select(tokens).where(tokens.c.public_id == bindparam("token"))
_ENDED = select(tokens.c.public_id).where(
    tokens.c.ends_at > bindparam("since"), tokens.c.revoked | (tokens.c.ends_at <= bindparam("now"))
)


class Caller(NamedTuple):
    name: str
    role: str
    token_id: str = ""
    # For an agent: the one host that it speaks for.
    host: str | None = None

    @property
    def owner(self) -> str:
        """Whose its jobs are. Tokens share them by name, unless they were given none."""
        nameless = self.name == self.role == "submitter"
        return f"{self.name}-{self.token_id}" if nameless else self.name


# Everyone, under --insecure.
ANONYMOUS = Caller("anonymous", "admin")


class Spent(Conflict):
    """The credential predates its host's readmission. The agent answers by making another."""


def identify(db: Connection, secret: Secret, now: datetime) -> Caller:
    row = db.execute(_BY_ID, {"token": secret.id}).first()
    if not row or not hmac.compare_digest(row.secret_hash, secret.hash):
        raise Unauthenticated(f"token {secret.id} is not known to this collector")
    if row.revoked:
        raise Unauthenticated(f"token {secret.id} has been revoked")
    if row.ends_at and row.ends_at <= now:
        raise Unauthenticated(f"token {secret.id} expired at {row.ends_at:%Y-%m-%d %H:%M %Z}")
    return Caller(row.name, row.role, row.public_id, row.host)


def ended(db: Connection, since: datetime, now: datetime) -> list[str]:
    return list(db.scalars(_ENDED, {"since": since, "now": now}))


def add(
    db: Connection, token_id: str, secret_hash: str, *, by: str, now: datetime, **columns: Any
) -> None:
    made = {"created_at": now, "created_by": by}
    db.execute(
        insert(tokens), {"public_id": token_id, "secret_hash": secret_hash, **made, **columns}
    )


def create(
    db: Connection, request: api.CreateTokenRequest, pin: str, by: str, now: datetime
) -> api.CreateTokenResponse:
    role = ROLES.word(request.role)
    if role in (None, "agent"):
        raise InvalidInput("the role must be join, viewer, submitter or admin; agents use join")
    ends_at = None
    if request.HasField("lifetime"):
        if not 0 < request.lifetime.ToNanoseconds() / 1e9 <= MAX_SECONDS:
            raise InvalidInput("a token's lifetime must be more than 0 s and at most ten years")
        ends_at = now + request.lifetime.ToTimedelta()
    quotas.check_tokens(db, now)
    name, secret = check_name("token", request.name or str(role)), Secret.make(pin)
    add(db, secret.id, secret.hash, name=name, role=role, ends_at=ends_at, by=by, now=now)
    token = _message(db.execute(_BY_ID, {"token": secret.id}).one())
    return api.CreateTokenResponse(token=token, secret=secret.reveal())


def enroll(db: Connection, request: EnrollRequest, by: str, now: datetime) -> None:
    host = check_name("host", request.host)
    if not re.fullmatch("[0-9a-f]{16} [0-9a-f]{64}", f"{request.token_id} {request.secret_hash}"):
        raise InvalidInput("token_id and secret_hash must have 16 and 64 hexadecimal digits")
    wanted = {"public_id": request.token_id, "secret_hash": request.secret_hash, "host": host}
    made = {"name": host, "role": "agent", "created_at": now, "created_by": by}
    # The unique columns decide a race between two machines.
    db.execute(insert_missing(db, tokens), wanted | made)
    holder = db.execute(select(tokens).where(tokens.c.host == host)).first()
    if not holder:
        raise Spent("this credential cannot be used again")
    if (holder.public_id, holder.secret_hash) != (request.token_id, request.secret_hash):
        raise Conflict(
            f"another machine has joined as {host}; give this one a --name of its own or, if it "
            f"is that one reinstalled or renamed, run `apufleet readmit {host}`"
        )
    if holder.revoked:
        raise Denied(
            f"the credential of {host} was revoked; `apufleet readmit {host}` lets it back"
        )


def page(db: Connection, request: api.ListTokensRequest, now: datetime) -> api.ListTokensResponse:
    query = select(tokens)
    if not request.agents:
        query = query.where(tokens.c.role != "agent")
    if not request.ended:
        query = query.where(
            ~tokens.c.revoked, or_(tokens.c.ends_at.is_(None), tokens.c.ends_at > now)
        )
    rows, token = pagination.TOKENS.fetch(db, query, request)
    return api.ListTokensResponse(tokens=map(_message, rows), next_page_token=token)


def revoke(db: Connection, request: api.RevokeTokenRequest, now: datetime) -> api.Token:
    if bool(request.id) == bool(request.host):
        raise InvalidInput("give either a token's id or a host")
    if "." in request.id:
        raise InvalidInput("give the token's id, which is its second part, and not the whole token")
    row = (
        pagination.find_by_prefix(db, tokens, "token", request.id)
        if request.id
        else _of_host(db, request.host)
    )
    _revoke(db, row, now)
    return _message(db.execute(_BY_ID, {"token": row.public_id}).one())


def readmit(db: Connection, host: str, now: datetime) -> None:
    """Free a host's name for a new credential. A known host whose name is free is no error."""
    known = db.scalar(select(hosts.c.id).where(hosts.c.name == host))
    if not known or db.scalar(select(tokens.c.id).where(tokens.c.host == host)):
        row = _of_host(db, host)
        _revoke(db, row, now)
        db.execute(update(tokens).where(tokens.c.id == row.id), {"host": None})


def revoke_host(db: Connection, host: str, now: datetime) -> None:
    """Revoke a host's credential, if any, so that a join token left on it cannot bring it back."""
    for row in db.execute(select(tokens).where(tokens.c.host == host)).all():
        _revoke(db, row, now)


def _revoke(db: Connection, row: AnyRow, now: datetime) -> None:
    if not row.revoked:
        ending = {"revoked": True, "ends_at": min(row.ends_at or now, now)}
        db.execute(update(tokens).where(tokens.c.id == row.id), ending)


def _of_host(db: Connection, host: str) -> AnyRow:
    refuse_pattern(host)
    if row := db.execute(select(tokens).where(tokens.c.host == host)).first():
        return row
    names = db.scalars(select(tokens.c.host).where(tokens.c.host.is_not(None))).all()
    raise NotFound(unknown("enrolled host", host, names))


def _message(row: AnyRow) -> api.Token:
    return api.Token(
        id=row.public_id,
        name=row.name,
        role=ROLES.value(row.role),
        host=row.host,
        created_at=row.created_at,
        created_by=row.created_by,
        ends_at=row.ends_at,
        revoked=row.revoked,
    )
