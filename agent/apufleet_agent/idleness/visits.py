"""Watches for a user's requests while a job sends its own to the same server."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from apufleet_agent.idleness.borrowing import Borrowing
from apufleet_agent.idleness.observations import Service
from apufleet_agent.runtimes import server_stack
from apufleet_agent.runtimes.launchers import CannotStart, RunningServer
from apufleet_agent.service_probes import users
from apufleet_agent.service_probes.answers import parse_json, values_at
from apufleet_agent.service_probes.config import Probe
from apufleet_agent.service_probes.fetching import BadAnswer, fetch
from apufleet_agent.service_probes.polling import EAGER_INTERVAL
from apufleet_agent.service_probes.readings import History, Reading
from apufleet_agent.telemetry.connections import read_connections
from apufleet_agent.telemetry.files import read_text
from apufleet_checks.llm.servers import ledger

# llama-server answers between batches, which may be ours.
_PATIENCE = 60
# A poll's count may be this old, and so include requests of ours that have ended.
_COUNT_SECONDS = 2
# A server takes a moment to drop the requests of a worker that was killed.
_DRAIN_SECONDS = 5


class Visit:
    def __init__(self, name: str, server: RunningServer, pid: int) -> None:
        self.name, self.port = name, server.url.port
        self.borrowing = Borrowing(pid, only_new=server.is_ollama)
        self._server = server
        self._process = read_text(f"/proc/{pid}/comm")
        self._sees_clients = server_stack.shares_network(pid)
        self._started = time.monotonic()
        # That of an earlier job says nothing of this one.
        self._old_ledger = server.ledger
        self._has_slots = False
        self._used: set[str] = set()
        self._own_requests: deque[tuple[float, int]] = deque()
        self._history = History()
        # The users' requests by the server's own account, and by its connections. None is unknown.
        self._told: float | None = None
        self._connected: int | None = None

    def service(self, polled: Sequence[Reading]) -> Service:
        """Return what the server does for its users. `polled` are the owner's polls of it."""
        self._read_ledger()
        ours = max(count for _, count in self._own_requests)
        counts = [
            max(each.requests - ours, 0)
            for each in polled
            if each.requests is not None and not each.problem and each.stamps is None
        ]
        if self._told is not None:
            counts.append(self._told)
        # Slots are exact, whereas a scrape that waits behind our batch looks like a request.
        if self._connected is not None and not (self._has_slots and self._told is not None):
            counts += [self._connected] if self._connected or self._sees_clients else []
        return Service(self.name, self._process, max(counts, default=None))

    async def watch(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch_connections())
            while True:
                await self.ask()
                await asyncio.sleep(EAGER_INTERVAL)

    async def ask(self, patience: float = _PATIENCE) -> None:
        self._read_ledger()
        requests, stamps = None, None
        with contextlib.suppress(BadAnswer, OSError, CannotStart):
            if self._server.is_ollama:
                listing = await self._get("/api/ps", patience)
                # Again, since a model is noted before it is used.
                self._read_ledger()
                stamps = users.in_loaded_models(listing, self._used)
            elif self._has_slots:
                requests, stamps = users.in_slots(await self._get("/slots", patience))
        reading = Reading(self.name, self._process, requests, stamps=stamps)
        self._told = self._history.add(reading, time.monotonic()).requests

    async def drain(self) -> None:
        """Wait until none of our requests is left, or it would count as a user's."""
        until = time.monotonic() + _DRAIN_SECONDS
        with contextlib.suppress(BadAnswer, OSError, CannotStart):
            while self._has_slots and (left := until - time.monotonic()) > 0:
                slots = await self._get("/slots", left)
                if sum(map(bool, values_at(slots, "is_processing"))) == users.in_slots(slots)[0]:
                    return
                await asyncio.sleep(EAGER_INTERVAL / 4)

    async def _watch_connections(self) -> None:
        last: set[int] = set()
        while (connections := await asyncio.to_thread(read_connections)) is not None:
            slow = users.slow_requests(connections, self.port, time.monotonic() - self._started)
            # Twice, since our end of a connection may close while the list is made.
            self._connected, last = len(slow & last), slow
            await asyncio.sleep(EAGER_INTERVAL)
        self._connected = None

    async def _get(self, path: str, seconds: float) -> object:
        url = self._server.url
        probe = Probe(self.name, url, self._process, (), (), "", may_be_router=False)
        probe = replace(probe, token=self._server.token())
        return parse_json(await fetch(probe, url.target + path, time.monotonic() + seconds))

    def _read_ledger(self) -> None:
        path, now = self._server.ledger, time.monotonic()
        entries = ledger.read(None if path == self._old_ledger else path)
        self._has_slots |= entries.has_slots
        self._used |= set(entries.used)
        # An owner's model is served by one of the runners that were there before.
        self.borrowing.only_new = self._server.is_ollama and not self._used
        self._own_requests.append((now, entries.requests))
        while self._own_requests[0][0] < now - _COUNT_SECONDS:
            self._own_requests.popleft()
