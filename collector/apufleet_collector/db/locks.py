"""The locks that let several collectors share PostgreSQL. SQLite has one writer and needs none."""

from enum import IntEnum

from sqlalchemy import BigInteger, Connection, func, literal, select


class Lock(IntEnum):
    """Advisory lock keys. They start with "apuf" to keep clear of other programs' keys."""

    MIGRATION = 0x61707566_00000001
    # Making jobs and changing schedules. It is taken before any host's row.
    SUBMISSION = 0x61707566_00000002
    KNOWN_ISSUES = 0x61707566_00000003
    # Starting a job under max_hosts. It is taken after the host's row.
    SLOTS = 0x61707566_00000004
    # Deciding what to tell, and adding or removing receivers.
    NOTIFICATIONS = 0x61707566_00000005


def hold(db: Connection, lock: Lock) -> None:
    """Wait for the lock, and keep it until the transaction ends."""
    if db.dialect.name == "postgresql":
        db.execute(select(func.pg_advisory_xact_lock(literal(int(lock), BigInteger))))
