"""Tells a program that is compiling shaders or otherwise at work from one that hangs."""

import contextlib
import os
import sys
import time
from collections.abc import Callable

from apufleet_checks import marked
from apufleet_checks.llm.programs import Program

# The shortest stall limit is half a second.
_LOOK_SECONDS = 0.2
# A hung program may spin, so its CPU time counts only for so long after its last other sign.
_BUSY_SECONDS = 600
# Of a core. A server that is merely waiting takes far less.
_BUSY_SHARE = 0.1
_LOG_SHOWN = 2000


class Progress:
    """Beats when a program writes output or adds to its shader cache. The agent judges silence."""

    def __init__(
        self, program: Program, beat: Callable[[], None], shaders: str, counts_cpu: bool
    ) -> None:
        """With `counts_cpu`, it may have long work that shows in nothing but its CPU time."""
        self._program, self._beat = program, beat
        self._shaders, self._counts_cpu = shaders, counts_cpu
        self._looked = self._changed = time.monotonic()
        self._cached = 0
        self._cpu = 0.0

    def look(self) -> None:
        """Cheap enough to call in a loop."""
        now = time.monotonic()
        if (seconds := now - self._looked) < _LOOK_SECONDS:
            return
        self._looked = now
        wrote, cached = self._program.has_written(), _latest_change(self._shaders)
        if wrote or cached != self._cached:
            if wrote:
                # The end of the worker's stderr goes with the report of a hang.
                print(self._program.log[-_LOG_SHOWN:], file=sys.stderr, flush=True)
            self._cached, self._changed = cached, now
            self._beat()
        elif self._counts_cpu and now - self._changed < _BUSY_SECONDS:
            pids = marked.family(str(self._program.directory))
            before, self._cpu = self._cpu, marked.cpu_seconds(pids)
            if self._cpu - before > _BUSY_SHARE * seconds:
                self._beat()


def _latest_change(directory: str) -> int:
    """Mesa keeps its shaders two levels down, so a new one changes a folder that is seen here."""
    times = [0]
    with contextlib.suppress(OSError):
        for cache in os.scandir(directory):
            if cache.is_dir():
                times += (entry.stat().st_mtime_ns for entry in os.scandir(cache))
    return max(times)
