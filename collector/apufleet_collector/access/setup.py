"""What a collector needs before it can speak TLS: a CA, an admin token and a certificate."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sqlalchemy import Connection, insert, select

from apufleet.errors import InvalidInput, Unavailable
from apufleet.state_dirs import write_private
from apufleet.tokens import ADMIN_FILE, OWN_NAME, Secret
from apufleet_collector.access import certificates, tokens
from apufleet_collector.access.certificates import Pair
from apufleet_collector.db import locks
from apufleet_collector.db.database import Database
from apufleet_collector.db.schema import authority
from apufleet_collector.settings import Settings

_RENEWAL = timedelta(days=365)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tls:
    # The first is the default. A client that asks for the name in another is served that one.
    pairs: Sequence[Pair]
    # What new tokens pin.
    pin: str
    # Returns the present one.
    for_http: Callable[[], Pair]


def prepare(database: Database, settings: Settings) -> Tls:
    now, directory = datetime.now(UTC), settings.state_dir
    given = settings.certificate and certificates.load(*settings.certificate, now)
    with database.writing() as db:
        own = _authority(db, directory, now)
    write_file(directory / "ca.crt", own.chain)
    _restore_admin_token(directory, certificates.pin(own.chain, own=True))
    if why := certificates.why_invalid(own.chain, now):
        log.error(
            "clients whose clock agrees with this one will refuse the CA: %s. If the CA was made "
            "under a wrong clock, replace it as docs/reference/security.md says",
            why,
        )
    if given:
        if why := certificates.why_invalid(given[0].chain, now):
            log.error("clients may refuse the certificate of --tls-cert: %s", why)
        # The admin token, and tokens from before, pin the collectors' own CA.
        return Tls([given[0], certificates.issue(own, [OWN_NAME])], given[1], lambda: given[0])
    local = certificates.local_names([settings.listen.host, settings.http.host])
    names = [OWN_NAME, *settings.tls_names, *local]
    pin = certificates.pin(own.chain, own=True)
    return Tls([certificates.issue(own, names)], pin, _renewing(own, names))


def _renewing(own: Pair, names: Sequence[str]) -> Callable[[], Pair]:
    """Return a source of a certificate, which is issued anew once it is old or the clock is set."""
    issued = datetime.now(UTC)
    pair = certificates.issue(own, names, issued)

    def present() -> Pair:
        nonlocal issued, pair
        now = datetime.now(UTC)
        if not -certificates.BACKDATED / 2 < now - issued < _RENEWAL:
            issued, pair = now, certificates.issue(own, names, now)
        return pair

    return present


def new_admin_token(database: Database, directory: Path) -> Secret:
    """Make an admin token for someone who can open the database and has lost the first."""
    now = datetime.now(UTC)
    with database.writing() as db:
        first = not stored_authority(db)
        own = _authority(db, directory, now)
        return Secret.read(directory / ADMIN_FILE) if first else _admin_token(db, own, now)


def stored_authority(db: Connection) -> Pair | None:
    """Return the collectors' own CA, or None before the first start with TLS."""
    row = db.execute(select(authority)).first()
    return Pair(row.private_key.encode(), row.certificate.encode()) if row else None


def write_file(path: Path, content: bytes) -> None:
    try:
        write_private(path, content)
    except OSError as error:
        raise Unavailable(f"cannot write {path}: {error.strerror}") from None


def _authority(db: Connection, directory: Path, now: datetime) -> Pair:
    """Return the CA. If there is none, make it and the first admin token."""
    locks.hold(db, locks.Lock.MIGRATION)
    if own := stored_authority(db):
        return own
    own = certificates.make_authority()
    texts = {"certificate": own.chain.decode(), "private_key": own.key.decode()}
    db.execute(insert(authority), {"id": 1, **texts})
    _set_aside(directory / ADMIN_FILE)
    # Before the commit, so that no crash leaves a fleet whose only admin token was never seen.
    write_file(directory / ADMIN_FILE, f"{_admin_token(db, own, now).reveal()}\n".encode())
    log.info("made a CA, and an admin token in %s", directory / ADMIN_FILE)
    return own


def _set_aside(path: Path) -> None:
    """Rename another database's admin token, since a wrong --db must not destroy the only one."""
    with contextlib.suppress(InvalidInput, OSError):
        kept = path.rename(path.with_name(f"{path.name}.{Secret.read(path).id}"))
        log.warning("%s was for another database, and is kept as %s", path, kept.name)


def _restore_admin_token(directory: Path, pin: str) -> None:
    """Put back this database's admin token, if another took its place."""
    path = directory / ADMIN_FILE
    with contextlib.suppress(InvalidInput, OSError):
        if Secret.read(path).pin == pin:
            return
        for kept in directory.glob(f"{ADMIN_FILE}.*"):
            if Secret.read(kept).pin == pin:
                _set_aside(path)
                kept.rename(path)
                return
        log.warning("%s is for another CA; `apufleet-collector admin-token` prints a new one", path)


def _admin_token(db: Connection, own: Pair, now: datetime) -> Secret:
    secret = Secret.make(certificates.pin(own.chain, own=True))
    tokens.add(db, secret.id, secret.hash, name="admin", role="admin", by="collector", now=now)
    return secret
