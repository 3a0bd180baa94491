"""A forked process for work that may crash or hang. Its parent must not have opened the GPU."""

import contextlib
import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from apufleet_checks.lifeline import FROM_OUTSIDE
from apufleet_checks.untestable import Untestable

# Shows progress, and may name the step that begins.
Tell = Callable[..., None]

_POLL_SECONDS = 0.1


class Died(Exception):
    """The child crashed or hung."""

    def __init__(self, how: str, step: str, hung: bool = False) -> None:
        super().__init__(how)
        # The last that it told of.
        self.step = step
        self.hung = hung


class Child:
    """It serves call after call, and is started again when it has died."""

    def __init__(self, work: Callable[[Any, Tell], Any], beat: Callable[[], None]) -> None:
        self._work, self._beat = work, beat
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, argument: object, patience: float, deadline: float = float("inf")) -> Any:
        """Raise Died if it crashes or is silent for `patience`, or TimeoutError at the deadline."""
        process, pipe = self._running = self._running or self._start()
        pipe.send(argument)
        step, silent = "", 0.0
        while time.monotonic() < deadline:
            self._beat()
            try:
                if pipe.poll(_POLL_SECONDS):
                    is_answer, said = pipe.recv()
                    if is_answer:
                        return said
                    step, silent = said or step, 0
                # Counted, since the clock would also count a pause of this process.
                elif (silent := silent + _POLL_SECONDS) > patience:
                    self.close()
                    raise Died("hangs", step, hung=True)
            except (EOFError, OSError):
                self.close()
                if (status := process.exitcode or 0) >= 0:
                    raise Died(f"ends the process with status {status}", step) from None
                if -status in FROM_OUTSIDE:
                    raise Untestable("its process was killed, perhaps for lack of memory") from None
                raise Died(f"crashes with {signal.Signals(-status).name}", step) from None
        self.close()
        raise TimeoutError

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            # One that is dying keeps its own status.
            process.join(_POLL_SECONDS)
            process.kill()
            # With no beat, so that one that is stuck in the kernel ends the whole worker.
            process.join()
            pipe.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=self._serve, args=(theirs, ours))
        process.start()
        theirs.close()
        return process, ours

    def _serve(self, pipe: Connection, other_end: Connection) -> None:
        other_end.close()
        told = 0.0

        def tell(step: str = "") -> None:
            nonlocal told
            if step or time.monotonic() - told > _POLL_SECONDS:
                pipe.send((False, step))
                told = time.monotonic()

        with contextlib.suppress(EOFError, BrokenPipeError):
            while True:
                pipe.send((True, self._work(pipe.recv(), tell)))
