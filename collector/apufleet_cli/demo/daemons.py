"""The demo's child processes, in a temporary directory that goes when they do."""

import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from apufleet.errors import Unavailable
from apufleet.printing.terminal import safe_lines
from apufleet_cli.demo import sweeper

_START_SECONDS = 120
_LOG_LINES = 15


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
        return Unavailable("\n  ".join([f"the demo's {self.name} {what}. Its log ends:", *lines]))


class Daemons:
    """A context manager. Nothing that it starts outlives it, or this process."""

    def __enter__(self) -> Self:
        self.directory = Path(tempfile.mkdtemp(prefix="apufleet-demo-"))
        self._started: list[Daemon] = []
        gone, self._alive = os.pipe()
        self._sweeper = subprocess.Popen(
            [sys.executable, "-I", sweeper.__file__, self.directory, str(gone)],
            stdin=subprocess.PIPE,
            pass_fds=[gone],
            process_group=0,
        )
        os.close(gone)
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._alive)
        self._sweeper.communicate()
        for daemon in self._started:
            daemon.process.wait()

    def start(self, name: str, module: str, *arguments: object) -> Daemon:
        log = self.directory / f"{name}.log"
        # The user's settings are for their real fleet.
        env = {key: value for key, value in os.environ.items() if not key.startswith("APUFLEET_")}
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, arguments)],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[self._alive],
                process_group=self._sweeper.pid,
            )
        self._started.append(Daemon(name, process, log))
        return self._started[-1]
