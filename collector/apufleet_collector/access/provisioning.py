"""A token and the CA's certificate for another program, made straight from the database."""

import base64
import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sqlalchemy import Connection

from apufleet.errors import InvalidInput, Unauthenticated, Unavailable
from apufleet.tokens import Secret
from apufleet.v1.access_pb2 import CreateTokenRequest
from apufleet_collector.access import certificates, setup, tokens
from apufleet_collector.db.columns import ROLES
from apufleet_collector.db.database import Database

NOT_STARTED = "this database has no CA yet; start a collector on it first, without --insecure"
_TOKEN, _CA = "token", "ca.crt"


def token_request(role: str, name: str, lifetime: float | None) -> CreateTokenRequest:
    request = CreateTokenRequest(role=ROLES.value(role), name=name)
    if lifetime is not None:
        request.lifetime.FromTimedelta(timedelta(seconds=lifetime))
    return request


def into_directory(database: Database, request: CreateTokenRequest, directory: Path) -> bool:
    """Write the CA's certificate, and a token unless a valid one is there. Returns whether new."""
    with database.writing() as db:
        ca = _certificate(db)
        # Before the commit, so that no token is left that nobody holds.
        setup.write_file(directory / _CA, ca)
        if _is_valid(db, directory / _TOKEN, request):
            return False
        setup.write_file(directory / _TOKEN, _token(db, request, ca))
    return True


def as_kubernetes_secret(database: Database, request: CreateTokenRequest, name: str) -> str:
    with database.writing() as db:
        ca = _certificate(db)
        files = {_CA: ca, _TOKEN: _token(db, request, ca)}
    data = {key: base64.b64encode(content).decode() for key, content in files.items()}
    return json.dumps(
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}
    )


def _certificate(db: Connection) -> bytes:
    if not (authority := setup.stored_authority(db)):
        raise Unavailable(NOT_STARTED)
    return authority.chain


def _token(db: Connection, request: CreateTokenRequest, ca: bytes) -> bytes:
    """Create a token. It has no newline, which would end up in a header or a variable."""
    pin = certificates.pin(ca, own=True)
    return tokens.create(db, request, pin, "collector", datetime.now(UTC)).secret.encode()


def _is_valid(db: Connection, path: Path, request: CreateTokenRequest) -> bool:
    with suppress(InvalidInput, Unauthenticated):
        holder = tokens.identify(db, Secret.read(path), datetime.now(UTC))
        return (holder.name, holder.role) == (request.name, ROLES.word(request.role))
    return False
