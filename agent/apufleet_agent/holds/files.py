"""Holds, which keep a host free of workers: their files, and the agent's side of them.

    STATE/holds/*.hold    one hold each; any user may add one
    STATE/worker.lock     locked by the agent while a worker may exist
    STATE/watcher.lock    locked by an agent that heeds these holds

The agent locks worker.lock and then looks for holds. A holder adds its file and then waits for
worker.lock to be free. Whichever comes second sees the other.
"""

import contextlib
import fcntl
import functools
import itertools
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from apufleet.errors import Unavailable
from apufleet.printing.terminal import safe
from apufleet.state_dirs import make_drop_box
from apufleet_agent.telemetry.files import read_boot_id

DIRECTORY = "holds"
WORKER_LOCK = "worker.lock"
WATCHER_LOCK = "watcher.lock"
SUFFIX = ".hold"
MAX_TEXT = 256
# Bounds the cost of one scan of the directory to a few milliseconds.
MAX_ENTRIES = 512
_MAX_BYTES = 4096
# The year 3000, which any platform can print.
_LAST_TIME = 32503680000
# Anything may be there: a link must not be followed, and a FIFO or a lease must not block.
_CAREFULLY = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_TEXT)]


class Claim(msgspec.Struct, frozen=True):
    """What a hold's file says."""

    name: _Text
    # Given by the holder, since looking up a user can block on the network.
    user: _Text
    # Unix time. With none, the hold lasts while its file is locked.
    until: Annotated[float, msgspec.Meta(ge=0, le=_LAST_TIME)] | None = None
    # The same moment on CLOCK_BOOTTIME, which nobody sets. It prevails for as long as this boot.
    boot_id: str = ""
    boot_until: Annotated[float, msgspec.Meta(ge=0, le=_LAST_TIME)] = 0


def timed_claim(name: str, user: str, seconds: float) -> Claim:
    return Claim(name, user, time.time() + seconds, _boot_id(), _uptime() + seconds)


@dataclass(frozen=True)
class Hold:
    name: str
    description: str
    # The owner of the file, which a holder cannot make up.
    uid: int | None = None
    until: float | None = None
    file: str = ""


class Holds:
    """The agent's side of holds.

    Making one opens the state directory to holders, or raises Unavailable.
    """

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._working: int | None = None
        try:
            make_drop_box(state_dir / DIRECTORY)
        except OSError as error:
            raise Unavailable(f"cannot use the directory {state_dir}: {error.strerror}") from None
        self._watching = _lock(state_dir / WATCHER_LOCK)

    def active(self) -> list[Hold]:
        """Return the holds, without blocking or raising. Unreadable holds count as one."""
        if self._watching is None:
            self._watching = _lock(self._state_dir / WATCHER_LOCK)
        return active_holds(self._state_dir)

    def begin_work(self) -> bool:
        """Whether a worker may start. If so, new holders wait until `end_work`."""
        if self._working is not None:
            return not self.active()
        self._working = _lock(self._state_dir / WORKER_LOCK)
        if self._working is not None and self.active():
            self.end_work()
        return self._working is not None

    def end_work(self) -> None:
        if self._working is not None:
            os.close(self._working)
            self._working = None

    def close(self) -> None:
        self.end_work()
        if self._watching is not None:
            os.close(self._watching)
            self._watching = None


def active_holds(state_dir: Path) -> list[Hold]:
    """Return the holds in force, for the agent or for any other reader."""
    try:
        with opened_directory(state_dir) as directory:
            holds = read_holds(directory)
    except FileNotFoundError:
        return []
    except OSError as error:
        return [Hold(DIRECTORY, f"the holds in {state_dir} cannot be read: {error.strerror}")]
    # For a moment, a hold that is being extended has two files.
    latest = {hold.file if hold.until is None else (hold.uid, hold.name): hold for hold in holds}
    return list(latest.values())


@contextlib.contextmanager
def opened_directory(state_dir: Path) -> Iterator[int]:
    directory = os.open(state_dir / DIRECTORY, _CAREFULLY | os.O_DIRECTORY)
    try:
        yield directory
    finally:
        os.close(directory)


def read_holds(directory: int) -> list[Hold]:
    """Return the holds by name and end, and remove the files of ended ones if we may."""
    holds: dict[str, Hold | None] = {}
    # A file that has vanished may have been replaced by one that the listing missed.
    for _ in range(3):
        with os.scandir(directory) as entries:
            files = [entry.name for entry in itertools.islice(entries, MAX_ENTRIES + 1)]
        vanished = False
        for file in files:
            try:
                if file.endswith(SUFFIX) and file not in holds:
                    holds[file] = _read(directory, file)
            except FileNotFoundError:
                vanished = True
        if not vanished:
            break
    found = sorted(
        filter(None, holds.values()), key=lambda hold: (hold.name, hold.until or 0, hold.file)
    )
    if len(files) > MAX_ENTRIES:
        crowded = f"the holds directory has over {MAX_ENTRIES} entries, too many to read"
        found.append(Hold(DIRECTORY, crowded))
    return found


def is_locked(path: Path) -> bool:
    try:
        descriptor = os.open(path, _CAREFULLY)
    except FileNotFoundError:
        return False
    try:
        return _has_owner(descriptor)
    finally:
        os.close(descriptor)


def _read(directory: int, file: str) -> Hold | None:
    if not stat.S_ISREG(os.stat(file, dir_fd=directory, follow_symlinks=False).st_mode):
        return None
    try:
        descriptor = os.open(file, _CAREFULLY, dir_fd=directory)
    except (PermissionError, BlockingIOError):
        return None
    try:
        claim = _by_the_clock_now(msgspec.json.decode(os.read(descriptor, _MAX_BYTES), type=Claim))
        if _has_owner(descriptor) if claim.until is None else time.time() < claim.until:
            return Hold(
                claim.name, _describe(claim), os.fstat(descriptor).st_uid, claim.until, file
            )
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    finally:
        os.close(descriptor)
    with contextlib.suppress(OSError):
        os.unlink(file, dir_fd=directory)
    return None


def _by_the_clock_now(claim: Claim) -> Claim:
    """Move a claim's end by as much as the wall clock has been set since it was made."""
    if claim.until is None or not claim.boot_id or claim.boot_id != _boot_id():
        return claim
    until = min(time.time() + claim.boot_until - _uptime(), _LAST_TIME)
    return claim if abs(until - claim.until) < 1 else msgspec.structs.replace(claim, until=until)


@functools.cache
def _boot_id() -> str:
    return read_boot_id(Path("/"))


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _describe(claim: Claim) -> str:
    text = safe(f"{claim.user} holds it for {claim.name}")
    if claim.until is None:
        return text
    return f"{text} until {time.strftime('%Y-%m-%d %H:%M %Z', time.localtime(claim.until))}"


def _has_owner(descriptor: int) -> bool:
    """Whether a file is locked. A shared lock tests it, so no tester passes for the owner."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _lock(path: Path) -> int | None:
    """Take a lock that every user can test. Return its descriptor, or None if it fails."""
    try:
        descriptor = os.open(path, _CAREFULLY | os.O_CREAT, 0o644)
    except OSError:
        return None
    try:
        if not os.fstat(descriptor).st_mode & stat.S_IROTH:
            os.fchmod(descriptor, 0o644)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor
