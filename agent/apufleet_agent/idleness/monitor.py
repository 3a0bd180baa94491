"""Keeps the judgement of the host up to date: slowly at rest, and quickly during a job."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace

from apufleet.printing.words import state_name
from apufleet.v1 import host_pb2
from apufleet.v1.host_pb2 import HostState
from apufleet_agent.holds.files import Holds
from apufleet_agent.idleness.observations import Service
from apufleet_agent.idleness.observer import Observer
from apufleet_agent.idleness.states import Judgement, advance
from apufleet_agent.idleness.thresholds import Thresholds
from apufleet_agent.idleness.visits import Visit
from apufleet_agent.runtimes import server_stack
from apufleet_agent.runtimes.launchers import RunningServer
from apufleet_agent.service_probes.polling import TIMEOUT, Services
from apufleet_agent.telemetry.cpu import CpuTimes
from apufleet_agent.telemetry.sampler import Sample, Sampler
from apufleet_agent.timeouts import set_within

# Seconds between polls. At rest they are a tenth of the settling time, within these bounds.
_IN_JOB, _SHORTEST, _LONGEST = 0.1, 0.2, 4


class IdleMonitor:
    def __init__(
        self,
        sampler: Sampler,
        limits: Thresholds,
        holds: Holds | None = None,
        services: Services | None = None,
    ) -> None:
        self.sampler = sampler
        self.limits = limits
        self.holds = holds
        self.judgement = Judgement()
        # Why the host is held or cordoned. Empty if it is not.
        self.hold = self.cordon = ""
        # Called after each poll.
        self.listeners: list[Callable[[], None]] = []
        self._observer = Observer(sampler, limits.afterglow)
        self._services = services
        self._job: bool | None = None
        self._visit: Visit | None = None
        self._polling = asyncio.Lock()
        self._woken = asyncio.Event()

    @property
    def seen(self) -> tuple[Sample | None, CpuTimes | None]:
        """The readings of the latest poll."""
        return self._observer.seen

    def state(self, with_cordon: bool = True) -> tuple[HostState.ValueType, str]:
        if held := self.hold or (with_cordon and self.cordon):
            return host_pb2.HOST_STATE_HELD, held
        return self.judgement.state, self.judgement.reason

    @contextlib.contextmanager
    def job(self, on_gpu: bool, listener: Callable[[], None]) -> Iterator[None]:
        """Poll quickly, and call `listener`, for as long as a worker of ours may exist."""
        self._set_job(on_gpu)
        self.listeners.append(listener)
        try:
            yield
        finally:
            self.listeners.remove(listener)
            self._set_job(None)

    @contextlib.asynccontextmanager
    async def visiting(self, name: str, server: RunningServer) -> AsyncIterator[None]:
        """Count a server's work as ours, and only its users' requests as theirs."""
        visit = Visit(name, server, await server_stack.locate(server.url.port, server.is_ollama))
        await visit.ask(TIMEOUT)
        async with self._polling:
            self._visit, self._observer.borrowing = visit, visit.borrowing
        watching = asyncio.create_task(visit.watch())
        try:
            yield
            await visit.drain()
            await self.poll()
        finally:
            watching.cancel()
            async with self._polling:
                self._visit = self._observer.borrowing = None
                if self._services:
                    self._services.start_afresh(visit.port)

    def wait_reason(self) -> str:
        """Why unattended work may not start."""
        judgement = self.judgement
        if not judgement.is_free:
            return f"the host is {state_name(judgement.state)}: {judgement.reason}"
        # Our own load hides a ROCm client's, so the sensors must be seen without it in between.
        seen_until = judgement.history[-1].time
        if judgement.unwatched and seen_until <= judgement.own_job_at + self.limits.afterglow:
            return f"waiting to see whether {judgement.unwatched[0]} is at work"
        return ""

    def note_holds(self) -> None:
        active = self.holds.active() if self.holds else []
        self.hold = active[0].description if active else ""

    async def poll_cards(self) -> bool:
        """Poll with new readings of any discrete card that is awake. Return whether it polled."""
        sample = self.seen[0]
        if not sample or all(gpu.integrated for gpu in sample.gpus):
            return False
        await self.poll(fresh=True)
        return True

    async def poll(self, fresh: bool = False) -> None:
        async with self._polling:
            services = self._read_services()
            observation = await asyncio.to_thread(
                self._observer.observe, services, self._job is not None, bool(self._job), fresh
            )
            if self._visit and services[0].requests is None:
                observation = replace(observation, blind_to=self._visit.name)
            self.judgement = advance(self.judgement, observation, self.limits)
        self._tell()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            await self.poll()
            due = time.monotonic() + self._pause()
            # A hold's end is cheap to notice, and someone may be waiting for it.
            while (left := due - time.monotonic()) > 0 and not self._woken.is_set():
                await set_within(self._woken, min(left, _SHORTEST) if self.hold else left)
                if self.hold:
                    self._tell()

    def _read_services(self) -> list[Service]:
        """A server that is being visited comes first, in place of the owner's polls of it."""
        readings, visit = self._services.readings if self._services else (), self._visit
        same = self._services.names_at(visit.port) if self._services and visit else set()
        first = [visit.service([r for r in readings if r.name in same])] if visit else []
        others = (r for r in readings if r.name not in same)
        return first + [Service(r.name, r.process, r.requests, r.problem) for r in others]

    def _tell(self) -> None:
        self.note_holds()
        for listener in list(self.listeners):
            listener()

    def _set_job(self, on_gpu: bool | None) -> None:
        self._job = on_gpu
        if self._services:
            self._services.eager = on_gpu is not None
        self._woken.set()

    def _pause(self) -> float:
        if self._job is not None:
            return _IN_JOB
        usual = min(max(self.limits.settle / 10, _SHORTEST), _LONGEST)
        # So that a waiting job starts the moment that the settling time is over.
        settles_in = self.judgement.quiet_since + self.limits.settle - time.monotonic()
        return min(usual, max(settles_in, _IN_JOB) if 0 < settles_in < math.inf else usual)
