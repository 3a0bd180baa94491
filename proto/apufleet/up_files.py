"""Where `apufleet up` keeps its state, and how other programs learn that it is running."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from apufleet.state_dirs import default_state_dir, write_private

_RUNNING = "running.json"


class Running(NamedTuple):
    pid: int
    # The collector's gRPC address.
    address: str
    page: str


def directory() -> Path:
    return default_state_dir("up").absolute()


def collector_dir() -> Path:
    """Not the collector's default, which may hold a fleet that `up` must not schedule work on."""
    return directory() / "collector"


def spare_agent_dir() -> Path:
    """For an account whose usual agent directory belongs to another collector."""
    return directory() / "agent"


@contextmanager
def announced(running: Running) -> Iterator[None]:
    """The file counts only while it is locked, so one that a SIGKILL leaves behind does not."""
    path = directory() / _RUNNING
    write_private(path, json.dumps(running._asdict()).encode())
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def running() -> Running | None:
    """This user's `apufleet up`, once it is ready."""
    try:
        with (directory() / _RUNNING).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                fields = json.load(file)
                return Running(*(fields[name] for name in Running._fields))
    except OSError:
        pass
    return None
