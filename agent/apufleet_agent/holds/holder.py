"""The holder's side of a hold: taking one, waiting for the worker to go, and releasing it."""

import contextlib
import fcntl
import os
import pwd
import re
import secrets
import select
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec

from apufleet.errors import Unavailable
from apufleet.quantities import format_duration
from apufleet.state_dirs import make_drop_box
from apufleet_agent.holds import files
from apufleet_agent.holds.files import Claim, Hold
from apufleet_agent.telemetry.processes import read_process_stat

_POLL_SECONDS = 0.01
# Where the kernel has no pidfd.
_KEEPER_POLL_SECONDS = 0.1
_LABEL_WORDS = 3
_LABEL_LENGTH = 60


@contextlib.contextmanager
def explained(state_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "; you must be able to enter it and the directories above it"
        raise Unavailable(
            f"cannot use the holds in {state_dir}: {error.strerror}"
            + (advice if isinstance(error, PermissionError) else "")
        ) from None


def hold_for(state_dir: Path, name: str, seconds: float, patience: float) -> Hold | None:
    """Take a timed hold and wait until no worker exists. Return None if it has run out by then.

    An earlier hold of that name and user is extended, never shortened. It outlasts a failure.
    """
    with _taken(state_dir, files.timed_claim(name, _user(), seconds), patience):
        pass
    with files.opened_directory(state_dir) as directory:
        own = [hold for hold in _named(directory, name) if hold.uid == os.geteuid()]
        for hold in own[:-1]:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(hold.file, dir_fd=directory)
    return own[-1] if own else None


def hold_while_alive(state_dir: Path, name: str, patience: float) -> None:
    """Hold the host for the life of this process, across exec, and wait until no worker exists.

    A second process keeps the lock. A command that inherited it might close it, as ssh and sudo
    would, or hand it on to a daemon that never ends.
    """
    with _taken(state_dir, Claim(name, _user()), patience) as lock:
        holder = os.getpid()
        try:
            ended = os.pidfd_open(holder)
        except (OSError, AttributeError):
            ended = None
        # Twice, so that the command has no child that it did not start.
        if not (child := os.fork()):
            try:
                os.setsid()
                if not os.fork():
                    _keep(lock, holder, ended)
                os._exit(0)
            finally:
                os._exit(1)
        # If our caller ignores SIGCHLD, there is no status to collect.
        with contextlib.suppress(ChildProcessError):
            if os.waitpid(child, 0)[1]:
                raise Unavailable("cannot start the process that keeps the hold")


def release(state_dir: Path, name: str) -> bool:
    """End a hold, and return whether it existed.

    A user with one of that name ends only their own.
    """
    try:
        with files.opened_directory(state_dir) as directory:
            named = _named(directory, name)
            for hold in [hold for hold in named if hold.uid == os.geteuid()] or named:
                try:
                    os.unlink(hold.file, dir_fd=directory)
                except FileNotFoundError:
                    continue
                except PermissionError:
                    raise Unavailable(
                        f"{hold.description}; only that user, the agent's or root can release it"
                    ) from None
    except FileNotFoundError:
        return False
    return bool(named)


def label(command: Sequence[str]) -> str:
    """Name a command by its first plain words. The fleet sees this, and options hold secrets."""
    words = [os.path.basename(command[0]) or "a command"]
    for word in command[1:_LABEL_WORDS]:
        if not re.fullmatch(r"\w[\w./-]*", word):
            break
        words.append(word)
    return " ".join(words)[:_LABEL_LENGTH]


def _named(directory: int, name: str) -> list[Hold]:
    """Return the timed holds of that name, in the order in which they end."""
    return [h for h in files.read_holds(directory) if h.name == name and h.until is not None]


def _user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name[: files.MAX_TEXT]
    except KeyError:
        return f"user {os.geteuid()}"


@contextlib.contextmanager
def _taken(state_dir: Path, claim: Claim, patience: float) -> Iterator[int]:
    """Add a hold, and give its locked file once no worker exists. A failure withdraws it."""
    if not os.path.lexists(state_dir / files.DIRECTORY):
        make_drop_box(state_dir / files.DIRECTORY)
    # Nobody can guess the name and put something in its way.
    file = secrets.token_hex(12)
    with files.opened_directory(state_dir) as directory:
        lock = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with open(lock, "wb", closefd=False) as stream:
                stream.write(msgspec.json.encode(claim))
            os.fchmod(lock, 0o644)
            os.rename(file, file + files.SUFFIX, src_dir_fd=directory, dst_dir_fd=directory)
            file += files.SUFFIX
            _wait_for_worker(state_dir, patience)
            yield lock
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(file, dir_fd=directory)
            raise
        finally:
            os.close(lock)


def _wait_for_worker(state_dir: Path, patience: float) -> None:
    deadline = time.monotonic() + patience
    while files.is_locked(state_dir / files.WORKER_LOCK):
        if time.monotonic() >= deadline:
            raise Unavailable(
                f"the agent's worker is still there after {format_duration(patience)}, so the "
                "hold was not taken. The GPU may be hung: see `apufleet-agent status` and the "
                "agent's log, or wait longer with --patience"
            )
        time.sleep(_POLL_SECONDS)


def _keep(lock: int, holder: int, ended: int | None) -> NoReturn:
    # A signal to a whole service or job leaves the command time to finish, under its hold.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.chdir("/")
    # Whoever reads the command's output must see its end.
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - {lock, ended}:
        with contextlib.suppress(OSError):
            os.close(descriptor)
    if ended is not None:
        poller = select.poll()
        poller.register(ended, select.POLLIN)
        poller.poll()
    else:
        while (stat := read_process_stat(holder)) and not stat.zombie:
            time.sleep(_KEEPER_POLL_SECONDS)
    os._exit(0)
