"""A worker process, seen from the agent. apufleet_checks.worker describes the protocol."""

import asyncio
import contextlib
import functools
import json
import logging
import math
import os
import secrets
import shutil
import signal
import socket
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import apufleet_checks
from apufleet.quantities import format_duration
from apufleet_agent.runtimes import cpu_slice, cpu_waits, pauses, privileges
from apufleet_agent.runtimes.launchers import CannotStart, Launcher, RunningServer
from apufleet_agent.runtimes.pid_files import (
    KILL_SECONDS,
    PidFiles,
    Process,
    carrying,
    in_group,
    living,
)
from apufleet_agent.runtimes.worker_output import Event, Lines, cause_in
from apufleet_agent.timeouts import set_within
from apufleet_checks import lifeline, priority
from apufleet_checks.catalogue import TORCH

log = logging.getLogger(__name__)

# In each worker's command line, by which this agent knows its own in a container.
TOKEN = f"apufleet-worker-{secrets.token_hex(8)}"
# Starts the mark of a worker whose programs may share a cgroup with the user's, as in a toolbox.
SHARED_TOKEN = f"{TOKEN}-shared"
CACHE_LIMIT = 2 << 30
_BOOTSTRAP = "apufleet_checks.bootstrap"
_NOT_FOR_TORCH = "apufleet_checks.llm"
# A worker waits for an answer after every few events.
_MAX_PENDING_EVENTS = 16
# For the last output, in case a stray descendant keeps the pipes open.
_DRAIN_SECONDS = 1
_SUPERVISOR_SECONDS = 0.5
# How long a background worker may go short of CPU time before it gives way.
_STARVED_SECONDS = 10


class Exited(Exception):
    """The worker ended while an event was awaited."""


class Garbled(Exception):
    """The worker has broken the protocol, so nothing more that it says can be believed."""


class Killed(Exception):
    """Someone else ended the worker or kept it from running, which says nothing about the stack."""


class Starved(Exception):
    """Others' work keeps a background worker off the CPU, which says nothing about the stack."""


class Stalled(Exception):
    """The worker has shown no progress for too long."""


class OutOfTime(Exception):
    """The worker is making progress, but its time is up."""


@functools.cache
def _sources() -> dict[str, str]:
    """Read the checks' sources, once, so that an upgrade under an agent cannot mix versions."""
    package = Path(apufleet_checks.__file__).parent
    return {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path.read_text(encoding="utf-8")
        for path in package.rglob("*.py")
    }


class Worker(asyncio.SubprocessProtocol):
    def __init__(
        self,
        launcher: Launcher,
        env: Mapping[str, str],
        cache: Path | None,
        pid_files: PidFiles,
        build: str = "",
    ) -> None:
        """`build` names the stack, for a target that cannot read it as cheaply as torch's."""
        self._build = build
        self._launcher = launcher
        self._pid_files = pid_files
        self._processes: set[Process] = set()
        self._is_torch = launcher.config.provides == TORCH
        self._mark = f"{TOKEN if self._is_torch else SHARED_TOKEN}-{secrets.token_hex(4)}"
        self._launch = launcher.launch(
            f"# {self._mark}\n{_sources()[_BOOTSTRAP]}", env, cache, self._mark
        )
        self._unset = [name for name, value in {**launcher.config.env, **env}.items() if not value]
        self._transport: asyncio.SubprocessTransport | None = None
        self._started = False
        self._background = False
        self._low_weight: socket.socket | None = None
        self._thread_times: Mapping[int, cpu_waits.ThreadTimes] = {}
        self._times_read = time.monotonic()
        self._lines = Lines()
        self._garbled = ""
        self._events: deque[Event] = deque()
        # The time limits of `receive` are by this clock.
        self.clock = pauses.AwakeClock()
        self._last_heard = self.clock.now()
        # Its interpreter's processes, without the programs that it starts.
        self._own_pids: list[int] = []
        # Whether someone held it up while it was to exit.
        self.was_stopped = False
        self._changed = asyncio.Event()
        self._drained = asyncio.Event()
        self.exited = asyncio.Event()

    async def start(
        self, seconds: float, journal: Path | None = None, background: bool = False
    ) -> dict[str, str]:
        """Start the worker in a process group of its own, and return the variables that it got."""
        program = self._launch.command[0]
        command = privileges.unprivileged(self._launch.command)
        target = {**self._launch.target, "build": self._build}
        if isinstance(self._launcher, RunningServer):
            target |= await self._launcher.settings()
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *command, env=self._launch.env, start_new_session=True
            )
        except OSError as error:
            raise CannotStart(f"cannot run {program}: {error.strerror}") from None
        self._background, self._times_read = background, time.monotonic()
        self._low_weight = cpu_slice.lower() if background else None
        self.send(
            modules={
                name: source
                for name, source in _sources().items()
                if not (self._is_torch and name.startswith(_NOT_FOR_TORCH))
            },
            target=target if self._launch.target else None,
            unset=self._unset,
            cache=self._launch.cache,
            cache_limit=CACHE_LIMIT,
            background=background,
            journal=str(journal) if journal and not self._launch.is_contained else "",
        )
        started = await self.answer("started", seconds)
        if started.get("cache_is_closed"):
            log.warning(
                "the worker of %s cannot write to %s, so every job compiles its kernels anew",
                self._launcher.config.source,
                self._launch.cache,
            )
        variables: dict[str, str] = started["variables"]
        self._started = True
        assert self._transport
        # A container's processes are the engine's children, and show only in its pid namespace.
        if self._launch.is_contained:
            self._enrol(await asyncio.to_thread(carrying, self._mark))
        else:
            self._enrol(await asyncio.to_thread(in_group, self._transport.get_pid()))
        self._own_pids = [process.pid for process in self._processes]
        return variables

    async def answer(self, name: str, seconds: float) -> Event:
        """Wait for an event that needs no torch, so that its absence is the runtime's fault."""
        program = self._launch.command[0]
        try:
            deadline = self.clock.now() + seconds
            while (event := await self.receive(deadline))["event"] != name:
                pass
        except OutOfTime:
            raise CannotStart(f"{program} gave no answer in {format_duration(seconds)}") from None
        except Garbled as error:
            raise CannotStart(f"{program} {error}") from None
        except Exited:
            if privileges.was_not_run(self.status, self._last_words):
                raise CannotStart(self._last_words) from None
            last_words = self._last_words or "is it a Python interpreter?"
            raise CannotStart(f"{program} {self.fate} at its start: {last_words}") from None
        return event

    def send(self, **command: object) -> None:
        self._last_heard = self.clock.now()
        stdin = self._transport and self._transport.get_pipe_transport(0)
        if isinstance(stdin, asyncio.WriteTransport) and not stdin.is_closing():
            if stdin.get_write_buffer_size():
                self._garble("sends events without reading the answers")
            else:
                stdin.write(json.dumps(command).encode() + b"\n")

    async def receive(self, deadline: float, stall_limit: float = math.inf) -> Event:
        """Return the next event other than a beat. `deadline` is by `clock`."""
        stopped = 0.0
        while not self._events:
            self._changed.clear()
            if self._garbled:
                raise Garbled(self._garbled)
            if self.exited.is_set():
                await set_within(self._drained, _DRAIN_SECONDS)
                if self._events or self._garbled:
                    continue
                if self._engine_failed and self._started:
                    raise Killed(f"the container engine failed: {self._last_words}")
                if self.killed:
                    raise Killed(f"the worker {self.fate}, from someone else or the OOM killer")
                raise Exited
            await self._check_starved(stall_limit)
            now = self.clock.now()
            # A worker that is silent at its deadline has yet to show whether it is slow or hung.
            can_stall = stall_limit < math.inf
            left = (self._last_heard + stall_limit if can_stall else deadline) - now
            if stopped and (left <= 0 or stopped > pauses.LONGEST):
                raise Killed("someone stopped or froze the worker")
            if (self._last_heard if can_stall else now) >= deadline:
                raise OutOfTime
            if left <= 0:
                raise Stalled
            if await set_within(self._changed, min(left, pauses.TICK)):
                stopped = 0
            elif pauses.any_stopped(self._own_pids):
                stopped += pauses.TICK
        return self._events.popleft()

    async def _check_starved(self, stall_limit: float) -> None:
        """Look several times within the stall limit, so that starving is never taken for a hang."""
        interval = min(stall_limit / 3, _STARVED_SECONDS if self._background else math.inf)
        if (seconds := time.monotonic() - self._times_read) < interval:
            return
        before, self._times_read = self._thread_times, time.monotonic()
        await self._find_programs()
        self._thread_times = cpu_waits.read(process.pid for process in self._remaining())
        if not cpu_waits.starved(before, self._thread_times, seconds):
            return
        if self._background:
            raise Starved("other work leaves the worker no CPU time at its low priority")
        # A person is waiting for this one, so it goes on for as long as it shows progress.
        if self.clock.now() - self._last_heard > 2 * interval:
            raise Killed("other work left the worker no CPU time")

    async def _find_programs(self) -> set[Process]:
        """Enrol the programs that the worker has started, which may be outside its group."""
        found: set[Process] = set()
        if "launcher" in self._launch.target:
            # Reading a hung process's command line can block.
            with contextlib.suppress(TimeoutError):
                found = await asyncio.wait_for(asyncio.to_thread(carrying, self._mark), 1)
        self._enrol(found)
        return found

    async def leave(self, seconds: float) -> bool:
        """Ask the worker to exit as a user's program would, and return whether it did in time."""
        self._hurry()
        self.send(command="exit")
        deadline = self.clock.now() + seconds
        while not await set_within(self.exited, pauses.TICK):
            self.was_stopped |= pauses.any_stopped(self._own_pids)
            if self.clock.now() >= deadline:
                return False
        await set_within(self._drained, _DRAIN_SECONDS)
        return True

    async def kill(self) -> bool:
        """End the worker and all that it started. False means that it is stuck in the kernel."""
        if not self._transport:
            return True
        left_cleanly = self.status == 0
        self._hurry()
        programs = await self._find_programs()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._transport.get_pid(), signal.SIGKILL)
        # This ends a container's worker too, sooner than its engine can.
        if (stdin := self._transport.get_pipe_transport(0)) is not None:
            stdin.close()
        if not left_cleanly:
            try:
                await self._launcher.stop(self._launch)
            except CannotStart as error:
                log.warning("cannot remove container %s: %s", self._launch.container, error)
        if programs:
            # The shell beside a program kills it, unless that has been stopped or killed itself.
            await self._wait_until_gone(_SUPERVISOR_SECONDS)
            for process in (each for each in programs if each.alive):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(process.pid, signal.SIGKILL)
        await self._wait_until_gone(KILL_SECONDS)
        remaining = self._remaining()
        self._pid_files.remove(self._processes - remaining)
        self._pid_files.give_up_on(remaining)
        if scratch := self._launch.target.get("scratch"):
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
        if self.exited.is_set():
            await set_within(self._drained, _DRAIN_SECONDS)
            self._transport.close()
        return not remaining

    async def _wait_until_gone(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.alive and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def _hurry(self) -> None:
        """Give a background worker its usual share of the CPU again, to exit with."""
        if self._low_weight:
            self._low_weight.close()
        if self._background and self._transport and self.status is None:
            priority.hurry_exit(self._transport.get_pid())
        self._background = False

    @property
    def alive(self) -> bool:
        """Whether any process of its group, or of its container, is left."""
        return bool(self._transport and (not self.exited.is_set() or self._remaining()))

    def _remaining(self) -> set[Process]:
        group = in_group(self._transport.get_pid()) if self._transport else set()
        return group | {process for process in self._processes if process.alive}

    def _enrol(self, processes: set[Process]) -> None:
        self._pid_files.add(processes - self._processes)
        self._processes |= processes

    def _garble(self, how: str) -> None:
        self._garbled = self._garbled or how
        self._changed.set()

    @property
    def status(self) -> int | None:
        return self._transport.get_returncode() if self._transport else None

    @property
    def signal(self) -> signal.Signals | None:
        """The signal that ended the worker. A parent, shell or engine reports N as 128 + N."""
        status = self.status or 0
        number = -status if status < 0 else status - 128
        return signal.Signals(number) if number in set(signal.Signals) else None

    @property
    def killed(self) -> bool:
        return self.signal in lifeline.FROM_OUTSIDE

    @property
    def fate(self) -> str:
        return f"died of {self.signal.name}" if self.signal else f"exited with status {self.status}"

    @property
    def stderr(self) -> str:
        return self._lines.stderr

    def recent_stderr(self) -> str:
        return self._lines.recent_stderr()

    @property
    def _last_words(self) -> str:
        return cause_in(self.stderr)

    @property
    def _engine_failed(self) -> bool:
        # Docker and Podman keep this status for their own failures.
        return self._launch.is_contained and self.status == 125

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport
        self._own_pids = [transport.get_pid()]
        if leader := living(transport.get_pid()):
            self._enrol({leader})

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self._lines.take_stderr(data)
            return
        if self._garbled:
            return
        for event in self._lines.take_stdout(data):
            if event is None:
                self._garble("sent an event that is not valid JSON of at most 1 MiB")
            elif len(self._events) >= _MAX_PENDING_EVENTS:
                self._garble("sends events without waiting for the answers")
            if event is None or self._garbled:
                return
            self._last_heard = self.clock.now()
            if event["event"] != "beat":
                self._events.append(event)
            self._changed.set()

    def process_exited(self) -> None:
        self.exited.set()
        self._changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._drained.set()
