"""A daemon's state directory: private, and used by one process at a time."""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from apufleet.errors import Unavailable

# Where the systemd units keep their state.
SERVICE_AGENT = Path("/var/lib/apufleet-agent")
SERVICE_COLLECTOR = Path("/var/lib/apufleet-collector")
_ABANDONED_SECONDS = 3600


class InUse(Unavailable):
    """Another process holds a state directory."""


def default_state_dir(program: str) -> Path:
    base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(base, "apufleet", program)


def write_private(path: Path, content: bytes) -> None:
    """Replace a file with one of mode 0600, which is whole and on disk when this returns."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(path, content, mode=0o600)


def write_atomically(
    path: Path, content: bytes, *, mode: int | None = None, sync: bool = True
) -> None:
    """Replace a file in one step. With `sync`, it is on disk when this returns.

    Without a `mode`, the umask decides it.
    """
    # Only a writer that was killed leaves one that old.
    for left in path.parent.glob(".*.new"):
        with suppress(OSError):
            if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                left.unlink()
    fresh = path.with_name(f".{os.urandom(8).hex()}.new")
    descriptor = os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode or 0o666)
    try:
        with open(descriptor, "wb") as file:
            if mode:
                os.fchmod(descriptor, mode)
            file.write(content)
            file.flush()
            if sync:
                os.fsync(descriptor)
        os.replace(fresh, path)
    except OSError:
        os.unlink(fresh)
        raise
    if sync:
        sync_to_disk(path.parent)


def sync_to_disk(path: Path) -> None:
    """Put a file's content, or a directory's entries, on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def exclusive(lock: Path, holder: str) -> Iterator[int]:
    """Hold the lock file, creating its directory. The kernel releases it if the process dies.

    It yields the descriptor, through which a child can hold the lock too.
    """
    try:
        lock.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise Unavailable(f"cannot use the directory {lock.parent}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InUse(
                f"another {holder} is using {lock.parent}; stop it, or give this one "
                "a --state-dir of its own"
            ) from None
        yield descriptor
    finally:
        os.close(descriptor)


def make_drop_box(directory: Path) -> None:
    """Make a directory like /tmp in a state directory, which others can then cross but not list."""
    state_dir = directory.parent
    state_dir.mkdir(mode=0o711, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        directory.mkdir(mode=0o700)
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        # Only their owners can change these, and others find out when they try to use them.
        with suppress(PermissionError):
            os.fchmod(descriptor, 0o1777)
        with suppress(PermissionError):
            state_dir.chmod(stat.S_IMODE(state_dir.stat().st_mode) | 0o011)
    finally:
        os.close(descriptor)
