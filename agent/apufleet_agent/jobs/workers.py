"""A worker process, seen from the agent. apufleet_checks.worker describes the protocol."""

import asyncio
import contextlib
import functools
import json
import logging
import math
import os
import secrets
import signal
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import apufleet_checks
from apufleet.quantities import format_duration
from apufleet_agent.jobs.launchers import CannotStart, Launcher
from apufleet_checks.channel import MARKER

log = logging.getLogger(__name__)

# In each worker's command line, by which this agent knows its own in a container.
TOKEN = f"apufleet-worker-{secrets.token_hex(8)}"
CACHE_LIMIT = 2 << 30
_BOOTSTRAP = "apufleet_checks.bootstrap"
# Whatever a worker prints, the agent keeps no more than these.
_STDERR_TAIL = 4096
_MAX_EVENT = 1 << 20
_MAX_PENDING_EVENTS = 16
# A process in the kernel's hands takes time to die, freeing gigabytes of GPU memory for example.
_KILL_SECONDS = 10
# For the last output, in case a stray descendant keeps the pipes open.
_DRAIN_SECONDS = 1
# A broken stack does not raise these. People, init systems and the OOM killer do.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

Event = dict[str, Any]


class Exited(Exception):
    """The worker ended while an event was awaited."""


class Killed(Exception):
    """Someone else ended the worker, which says nothing about the stack."""


class Stalled(Exception):
    """The worker has shown no progress for too long."""


class OutOfTime(Exception):
    """The worker is making progress, but its time is up."""


@functools.cache
def _sources() -> dict[str, str]:
    """Read once, so that upgrading apufleet under a running agent cannot mix two versions."""
    package = Path(apufleet_checks.__file__).parent
    return {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path.read_text(encoding="utf-8")
        for path in package.rglob("*.py")
    }


class Worker(asyncio.SubprocessProtocol):
    def __init__(self, launcher: Launcher, env: Mapping[str, str], cache: Path | None) -> None:
        self._launcher = launcher
        self._launch = launcher.launch(f"# {TOKEN}\n{_sources()[_BOOTSTRAP]}", env, cache)
        self._unset = [name for name, value in {**launcher.config.env, **env}.items() if not value]
        self._transport: asyncio.SubprocessTransport | None = None
        self._started = False
        self._partial_line = b""
        self._stderr = b""
        self._events: deque[Event] = deque(maxlen=_MAX_PENDING_EVENTS)
        self._last_heard = time.monotonic()
        self._changed = asyncio.Event()
        self._drained = asyncio.Event()
        self.exited = asyncio.Event()

    async def start(
        self, seconds: float, journal: Path | None = None, background: bool = False
    ) -> dict[str, str]:
        """Start it in a process group of its own, and return the variables that it got."""
        program = self._launch.command[0]
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *self._launch.command, env=self._launch.env, start_new_session=True
            )
        except OSError as error:
            raise CannotStart(f"cannot run {program}: {error.strerror}") from None
        self.send(
            modules=_sources(),
            unset=self._unset,
            cache=self._launch.cache,
            cache_limit=CACHE_LIMIT,
            background=background,
            journal=str(journal) if journal and not self._launch.container else "",
        )
        variables: dict[str, str] = (await self.answer("started", seconds))["variables"]
        self._started = True
        return variables

    async def answer(self, name: str, seconds: float) -> Event:
        """An event that needs no torch, so that its absence is the runtime's fault."""
        program = self._launch.command[0]
        try:
            deadline = time.monotonic() + seconds
            while (event := await self.receive(deadline))["event"] != name:
                pass
        except OutOfTime:
            raise CannotStart(f"{program} gave no answer in {format_duration(seconds)}") from None
        except Exited:
            last_words = self._last_words or "is it a Python interpreter?"
            raise CannotStart(f"{program} {self.fate} at its start: {last_words}") from None
        return event

    def send(self, **command: object) -> None:
        self._last_heard = time.monotonic()
        stdin = self._transport and self._transport.get_pipe_transport(0)
        if isinstance(stdin, asyncio.WriteTransport) and not stdin.is_closing():
            stdin.write(json.dumps(command).encode() + b"\n")

    async def receive(self, deadline: float, stall_limit: float = math.inf) -> Event:
        """The next event other than a beat. `deadline` is on the monotonic clock."""
        while not self._events:
            if self.exited.is_set():
                await _set_within(self._drained, _DRAIN_SECONDS)
                if self._events:
                    break
                if self._engine_failed and self._started:
                    raise Killed(f"the container engine failed: {self._last_words}")
                if self.killed:
                    raise Killed(f"the worker {self.fate}, from someone else or the OOM killer")
                raise Exited
            now, stalled_at = time.monotonic(), self._last_heard + stall_limit
            # A worker that is silent at its deadline has yet to show whether it is slow or hung.
            can_stall = stall_limit < math.inf
            if (self._last_heard if can_stall else now) >= deadline:
                raise OutOfTime
            if now >= stalled_at:
                raise Stalled
            self._changed.clear()
            await _set_within(self._changed, (stalled_at if can_stall else deadline) - now)
        return self._events.popleft()

    async def leave(self, seconds: float) -> bool:
        """Ask it to exit as a user's program would, and return whether it did in time."""
        self.send(command="exit")
        left = await _set_within(self.exited, seconds)
        if left:
            await _set_within(self._drained, _DRAIN_SECONDS)
        return left

    async def kill(self) -> bool:
        """End it and all that it started. False means that it is stuck in the kernel."""
        if not self._transport:
            return True
        left_cleanly = self.status == 0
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
        deadline = time.monotonic() + _KILL_SECONDS
        while self.alive and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        if self.exited.is_set():
            await _set_within(self._drained, _DRAIN_SECONDS)
            self._transport.close()
        return not self.alive

    @property
    def alive(self) -> bool:
        """Whether any process of its group is left."""
        if not self._transport:
            return False
        return not self.exited.is_set() or _group_alive(self._transport.get_pid())

    @property
    def status(self) -> int | None:
        return self._transport.get_returncode() if self._transport else None

    @property
    def signal(self) -> signal.Signals | None:
        """What ended it. The worker's parent, a shell or an engine reports signal N as 128 + N."""
        status = self.status or 0
        number = -status if status < 0 else status - 128
        return signal.Signals(number) if number in set(signal.Signals) else None

    @property
    def killed(self) -> bool:
        return self.signal in _FROM_OUTSIDE

    @property
    def fate(self) -> str:
        return f"died of {self.signal.name}" if self.signal else f"exited with status {self.status}"

    @property
    def stderr(self) -> str:
        return self._stderr.decode(errors="replace").replace("\0", "\ufffd").strip()

    @property
    def _last_words(self) -> str:
        return self.stderr.rpartition("\n")[2]

    @property
    def _engine_failed(self) -> bool:
        # Docker and Podman keep this status for their own failures.
        return bool(self._launch.container) and self.status == 125

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self._stderr = (self._stderr + data)[-_STDERR_TAIL:]
            return
        *lines, rest = (self._partial_line + data).split(b"\n")
        self._partial_line = rest[:_MAX_EVENT]
        for line in filter(None, lines):
            if (event := _parse(line)) is None:
                self.pipe_data_received(2, line + b"\n")
                continue
            self._last_heard = time.monotonic()
            if event["event"] != "beat":
                self._events.append(event)
            self._changed.set()

    def process_exited(self) -> None:
        self.exited.set()
        self._changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._drained.set()


def _parse(line: bytes) -> Event | None:
    with contextlib.suppress(ValueError):
        if line.startswith(MARKER) and isinstance(event := json.loads(line[len(MARKER) :]), dict):
            return event if "event" in event else None
    return None


def _group_alive(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return False
    # A zombie also answers to that, for ever if the container's first process reaps none.
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            fields = path.read_bytes().rpartition(b")")[2].split()
            state, its_group, threads = fields[0], int(fields[2]), int(fields[17])
            if its_group == group and (state != b"Z" or threads > 1):
                return True
    return False


async def _set_within(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
