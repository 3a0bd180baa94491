"""The stream to the collector: dialled by the agent, and dialled again for as long as it takes."""

import asyncio
import contextlib
import itertools
import logging
import random
import time
from collections.abc import Callable, Iterator, Sequence

import grpc

from apufleet import report_parts, trust
from apufleet.errors import ApufleetError
from apufleet.names import Address, check_name
from apufleet.v1.agent_pb2 import (
    AgentStatus,
    AttemptKey,
    AttemptProgress,
    ConnectRequest,
    ConnectResponse,
    Cordon,
    Hello,
    OfferReply,
    Welcome,
)
from apufleet.v1.agent_pb2_grpc import AgentServiceStub
from apufleet.v1.event_pb2 import EventKind
from apufleet.v1.host_pb2 import Host
from apufleet.v1.standing_pb2 import HealthRecord
from apufleet_agent.daemon.credentials import Credentials
from apufleet_agent.jobs.runner import JobRunner
from apufleet_agent.reports.kernel_events import EventQueue, Waiting
from apufleet_agent.telemetry.kernel_log import KINDS
from apufleet_agent.timeouts import set_within

log = logging.getLogger(__name__)

_FIRST_RETRY = 0.5
# Spreads a large fleet's return after a restart, and still has everyone back within a minute.
_LONGEST_RETRY = 30
# A connection that lasts this long, or delivers a report, was a success,
# so the waits start short again.
_STABLE_SECONDS = 10
_WELCOME_SECONDS = 30
_PROGRESS_INTERVAL = 0.25
_CHANNEL_OPTIONS = (
    # Notices a connection that has died silently.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.enable_http_proxy", 0),
    # Despite its name, this bounds one attempt to connect.
    ("grpc.min_reconnect_backoff_ms", 10_000),
    # Otherwise a new channel inherits the old one's own backoff.
    ("grpc.use_local_subchannel_pool", 1),
)
# How a collector ends the stream over a message that it cannot handle, or that is too large.
_REJECTIONS = (
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)

Call = grpc.aio.StreamStreamCall[ConnectRequest, ConnectResponse]


def retry_delay(failures: int, chance: float) -> float:
    """Seconds to wait after this many failures in a row, given a random number from 0 to 1."""
    ceiling: float = min(_FIRST_RETRY * 2 ** min(failures, 16), _LONGEST_RETRY)
    return ceiling * (0.1 + 0.9 * chance)


class CollectorStream:
    def __init__(
        self,
        addresses: Sequence[Address],
        credentials: Credentials,
        agent_id: str,
        describe: Callable[[], Host],
        runner: JobRunner,
        events: EventQueue,
        on_record: Callable[[HealthRecord], None] = lambda _: None,
        instance: str = "",
        on_harm_disproved: Callable[[AttemptKey], None] = lambda _: None,
        on_renamed: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.connected = False
        self._on_record, self._on_renamed = on_record, on_renamed
        self._on_harm_disproved = on_harm_disproved
        # In an order of its own, which spreads a fleet over its collectors.
        self._addresses = random.sample(addresses, len(addresses))
        self.address = self._addresses[0]
        self._credentials = credentials
        self._agent_id = agent_id
        self._instance = instance
        self._describe = describe
        self._runner = runner
        self._events = events
        # The outbox of the latest connection, if it was welcomed.
        self._outbox: _Outbox | None = None

    async def run(self) -> None:
        failures, causes = 0, dict.fromkeys(self._addresses, "")
        for address in itertools.cycle(self._addresses):
            self.address, began = address, time.monotonic()
            cause = await self._connect()
            if self.connected or cause != causes[self.address]:
                state = "lost" if self.connected else "cannot use"
                log.warning("%s the collector at %s: %s; retrying", state, self.address, cause)
            delivered = self._outbox and self._outbox.delivered
            if self.connected and (delivered or time.monotonic() - began > _STABLE_SECONDS):
                failures = 0
            self.connected, causes[self.address] = False, cause
            # The waits grow with each whole round, so the next collector is tried promptly.
            rounds = failures // len(self._addresses)
            await asyncio.sleep(retry_delay(rounds, random.random()) / len(self._addresses))
            failures += 1

    async def _connect(self) -> str:
        """Return why the connection ended."""
        try:
            code, cause = await self._connect_once()
            if code != grpc.StatusCode.UNAUTHENTICATED or self.connected:
                return cause
            if await self._credentials.enrol(self.address, _CHANNEL_OPTIONS):
                return (await self._connect_once())[1]
            return f"{cause}; give --token-file to join again"
        except ApufleetError as error:
            return str(error).removeprefix(f"cannot reach the collector at {self.address}: ")

    async def _connect_once(self) -> tuple[grpc.StatusCode | None, str]:
        self._outbox = None
        code, cause = await self._call()
        if name := self._in_hand():
            self._runner.spool.note_failure(name, cause, rejected=code in _REJECTIONS)
        return code, cause

    def _in_hand(self) -> str | None:
        """Name the report that the collector was handling: the first unacknowledged, as sent."""
        sent = self._outbox.reported if self._outbox else ()
        return next((name for name in self._runner.spool.journals if name in sent), None)

    async def _call(self) -> tuple[grpc.StatusCode | None, str]:
        async with await self._credentials.channel(self.address, _CHANNEL_OPTIONS) as channel:
            call = AgentServiceStub(channel).Connect()
            try:
                await self._converse(call)
            except TimeoutError:
                return None, "it did not answer"
            except (grpc.aio.AioRpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
                # The last two are how a write finds that the call has ended.
                pass
            # gRPC's own words, with the code INTERNAL, for a write on a broken connection.
            if call.done() and await call.details() == "Internal error from Core":
                return None, "the connection broke"
            if not call.done():
                return None, "it closed the stream"
            return await call.code(), trust.explain(await call.details()) or "it closed the stream"

    async def _converse(self, call: Call) -> None:
        host = self._describe()
        hello = Hello(
            host=host,
            agent_id=self._agent_id,
            instance=self._instance,
            judges_health=True,
            sends_report_parts=True,
            catalogue=self._runner.installation.catalogue(),
            attempts=[journal.report.key for journal in self._runner.spool.due().values()],
        )
        hello.catalogue.event_kinds.extend(
            EventKind(name=name, summary=summary) for name, summary in KINDS.items()
        )
        async with asyncio.timeout(_WELCOME_SECONDS):
            # A refusal of the token can come before the Hello has gone, and the read then has it.
            with contextlib.suppress(asyncio.InvalidStateError):
                await call.write(ConnectRequest(hello=hello))
            first = await call.read()
        if not isinstance(first, ConnectResponse):
            return
        self._credentials.welcomed(self.address)
        if (name := first.welcome.name) not in ("", host.name):
            self._credentials.rename(check_name("host", name))
            self._on_renamed(name)
        self.connected = True
        # The collector sends a cordon again if there still is one.
        self._runner.set_cordon(Cordon())
        log.info("connected to the collector at %s as %s", self.address, name or host.name)
        outbox = _Outbox(self._runner, self._events, self._describe, host, first.welcome)
        self._outbox = outbox
        tasks = [
            asyncio.create_task(self._receive(call, outbox)),
            asyncio.create_task(self._send(call, outbox)),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome

    async def _receive(self, call: Call, outbox: "_Outbox") -> None:
        while isinstance(message := await call.read(), ConnectResponse):
            match message.WhichOneof("body"):
                case "offer":
                    outbox.replies.append(self._runner.handle_offer(message.offer))
                case "cancel":
                    self._runner.cancel(message.cancel)
                case "cordon":
                    self._runner.set_cordon(message.cordon)
                case "health_record":
                    self._on_record(message.health_record)
                case "report_ack":
                    if message.report_ack.harm_disproved:
                        self._on_harm_disproved(message.report_ack.key)
                    self._runner.acknowledge(message.report_ack)
                    outbox.delivered = True
                case "event_ack":
                    self._events.forget(outbox.events_sent)
                    outbox.events_sent = ()
            self._runner.changed.set()

    async def _send(self, call: Call, outbox: "_Outbox") -> None:
        while True:
            self._runner.changed.clear()
            for request in outbox.due():
                await call.write(request)
            await set_within(self._runner.changed, outbox.seconds_to_next())


class _Outbox:
    """What one connection has yet to send. Nothing queues up behind a slow network."""

    def __init__(
        self,
        runner: JobRunner,
        events: EventQueue,
        describe: Callable[[], Host],
        host: Host,
        welcome: Welcome,
    ) -> None:
        self.replies: list[OfferReply] = []
        self.reported: set[str] = set()
        self.delivered = False
        self.events_sent: Sequence[Waiting] = ()
        self._events = events
        self._runner = runner
        self._describe = describe
        self._host = host
        self._heartbeat = max(welcome.heartbeat.ToNanoseconds() / 1e9, 0.1)
        self._in_parts = welcome.takes_report_parts
        self._status: AgentStatus | None = None
        self._progress: AttemptProgress | None = None
        self._status_due = self._progress_due = 0.0
        # A report that has failed before, and until when to wait for its answer.
        self._awaited, self._awaited_until = "", 0.0

    def due(self) -> Iterator[ConnectRequest]:
        if self._seconds_to_wait() > 0:
            return
        while self.replies:
            self._status = None
            yield ConnectRequest(offer_reply=self.replies.pop(0))
        if (host := self._describe()) != self._host:
            self._host = host
            yield ConnectRequest(host=host)
        spool = self._runner.spool
        self.reported &= spool.journals.keys()
        for name, journal in spool.due().items():
            running = self._runner.running and self._runner.running.key == journal.report.key
            if journal.ended and not running and name in spool.journals.keys() - self.reported:
                self.reported.add(name)
                self._status = None
                if self._in_parts:
                    yield from report_parts.requests(spool.report(name))
                else:
                    yield ConnectRequest(report=spool.report(name))
                if spool.has_failed(name):
                    # A write that crosses the collector's error would hide its status code.
                    self._awaited, self._awaited_until = name, time.monotonic() + self._heartbeat
                    return
        if not self.events_sent and (waiting := self._events.waiting):
            self.events_sent = waiting
            yield ConnectRequest(events=self._events.batch(waiting))
        if (progress := self._new_progress()) and time.monotonic() >= self._progress_due:
            self._progress, self._progress_due = progress, time.monotonic() + _PROGRESS_INTERVAL
            yield ConnectRequest(progress=progress)
        status = self._runner.status()
        if status != self._status or time.monotonic() >= self._status_due:
            self._status, self._status_due = status, time.monotonic() + self._heartbeat
            yield ConnectRequest(status=status)

    def seconds_to_next(self) -> float:
        if (waiting := self._seconds_to_wait()) > 0:
            return waiting
        due = (
            min(self._status_due, self._progress_due) if self._new_progress() else self._status_due
        )
        return due - time.monotonic()

    def _seconds_to_wait(self) -> float:
        unanswered = self._awaited in self._runner.spool.journals
        return self._awaited_until - time.monotonic() if unanswered else 0

    def _new_progress(self) -> AttemptProgress | None:
        if not (running := self._runner.running):
            return None
        progress = AttemptProgress(key=running.key, progress=running.progress)
        return None if progress == self._progress else progress
