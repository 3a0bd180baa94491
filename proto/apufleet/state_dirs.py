"""A daemon's state directory: private, and used by one process at a time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from apufleet.errors import Unavailable


@contextmanager
def exclusive(lock: Path, holder: str) -> Iterator[None]:
    """Hold the lock file, creating its directory. The kernel releases it if the process dies."""
    try:
        lock.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise Unavailable(f"cannot use the directory {lock.parent}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Unavailable(
                f"another {holder} is using {lock.parent}; stop it, or give this one "
                "a --state-dir of its own"
            ) from None
        yield
    finally:
        os.close(descriptor)
