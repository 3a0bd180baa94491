"""Collectors and agents as child processes, which end when the command that started them does."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from apufleet.errors import Unavailable
from apufleet.printing.terminal import safe_lines
from apufleet_cli import sweeper

LOOPBACK = "127.0.0.1"
_START_SECONDS = 120
_LOG_LINES = 15
# The user's settings are for their real fleet, and what systemd says is for this process. Under an
# INVOCATION_ID, Podman would keep a toolbox in our service, to be killed with it.
_NOT_INHERITED = ("APUFLEET_", "NOTIFY_SOCKET", "INVOCATION_ID")


@dataclass(frozen=True)
class Daemon:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def wait_for(self, pattern: str) -> re.Match[str]:
        """Wait until it logs a whole line that has the pattern."""
        give_up = time.monotonic() + _START_SECONDS
        while not (match := re.search(f"{pattern}.*\n", self.log.read_text(errors="replace"))):
            self.require_running()
            if time.monotonic() > give_up:
                raise self.failure("did not start")
            time.sleep(0.05)
        return match

    def require_running(self) -> None:
        if self.process.poll() is not None:
            raise self.failure(f"exited with status {self.process.returncode}")

    def failure(self, what: str) -> Unavailable:
        lines = safe_lines(self.log.read_text(errors="replace"))[-_LOG_LINES:]
        return Unavailable("\n  ".join([f"the {self.name} {what}. Its log ends:", *lines]))


class Daemons:
    """A context manager. Nothing that it starts outlives it, or this process."""

    def __init__(self, directory: Path | None = None, locks: Sequence[int] = ()) -> None:
        """The logs go into `directory`, or else a temporary one that goes when the daemons do.

        The descriptors in `locks` stay open until the daemons have gone, even after a SIGKILL.
        """
        self._kept, self._locks = directory, locks

    def __enter__(self) -> Self:
        self.directory = self._kept or Path(tempfile.mkdtemp(prefix="apufleet-demo-"))
        self._started: list[Daemon] = []
        gone, self._alive = os.pipe()
        temporary = [] if self._kept else [self.directory]
        self._sweeper = subprocess.Popen(
            [sys.executable, "-I", sweeper.__file__, str(gone), *temporary],
            stdin=subprocess.PIPE,
            pass_fds=[gone, *self._locks],
            process_group=0,
        )
        os.close(gone)
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._alive)
        self._sweeper.communicate()
        for daemon in self._started:
            daemon.process.wait()

    def start(
        self, name: str, module: str, *arguments: object, env: Mapping[str, str] | None = None
    ) -> Daemon:
        log = self.directory / f"{name}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                command(module, *arguments),
                env={**inherited(), **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[self._alive],
                process_group=self._sweeper.pid,
            )
        self._started.append(Daemon(name, process, log))
        return self._started[-1]


def command(module: str, *arguments: object) -> list[str]:
    """The command line of one of our programs, from the same installation as this one."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def inherited() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if not key.startswith(_NOT_INHERITED)}


def is_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True
