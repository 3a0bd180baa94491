"""The collector's end of one agent's stream."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from apufleet.errors import ApufleetError, InvalidInput, Unavailable
from apufleet.v1.agent_pb2 import (
    AgentStatus,
    AttemptKey,
    AttemptProgress,
    AttemptReport,
    ConnectRequest,
    ConnectResponse,
    Cordon,
    EventAck,
    EventBatch,
    Hello,
    OfferReply,
    ReportAck,
    Welcome,
)
from apufleet_collector.db import columns
from apufleet_collector.db.columns import HOST_STATES
from apufleet_collector.db.database import Database
from apufleet_collector.dispatch import offers, reports
from apufleet_collector.hosts import connections
from apufleet_collector.hosts.connections import Heartbeat, HostEpoch
from apufleet_collector.policy.eligibility import AgentState
from apufleet_collector.rpc import validation
from apufleet_collector.rpc.agents import receiving
from apufleet_collector.rpc.agents.group_commit import Groups
from apufleet_collector.rpc.agents.inbox import Inbox
from apufleet_collector.rpc.signals import Signals
from apufleet_collector.rpc.status_codes import Context

# Seconds. Heartbeats are most of what an idle fleet costs.
HEARTBEAT = 15
# An agent that keeps declining while it says that it is ready gets offers ever more slowly.
_DECLINE_PAUSES = (0, 0.5, 1, 2, 5, 15, 30)
# Checks of heartbeats, after which a stream is ended though its connection lives on.
_SILENCE = 5
# The same while a whole report may be on its way, which takes minutes over a slow link.
_LONG_SILENCE = 60
# Failures and errors, whose tracebacks make a report large.
_MANY_TROUBLES = 50

log = logging.getLogger(__name__)


class AgentStream:
    def __init__(
        self,
        database: Database,
        groups: Groups,
        signals: Signals,
        context: Context,
        inbox: Inbox,
        hello: Hello,
        host_epoch: HostEpoch,
    ) -> None:
        self.name = hello.host.name
        self.host_epoch = host_epoch
        self._heard_at = datetime.now(UTC)
        self._database = database
        self._groups = groups
        self._signals = signals
        self._context = context
        self._inbox = inbox
        self._sends_whole_reports = not hello.sends_report_parts
        # Whether a large report may be next: out of the spool, or of the running attempt.
        self._has_spool, self._has_troubles = bool(hello.attempts), False
        self._status = connections.JUST_CONNECTED
        # Taken from the agent's own last status, which a decline does not change.
        self._willingness = self._status.willingness
        self._changed_since_offer = False
        self._offered_scheduled = False
        # The cordon's reason as it is, and as the agent last heard it. None is no cordon.
        self._cordon: str | None = None
        self._cordon_sent: str | None = None
        # Whether the agent takes HealthRecords. If not, it takes FailingChecks.
        self.judges_health = hello.judges_health
        self._has_failures = hello.has_failures
        # Rises when the agent says something that its next record must count.
        self.news = 0
        self._record: tuple[int, ConnectResponse] | None = None
        self._unreported = {_pair(key) for key in hello.attempts}
        # The attempt that was offered on this stream, until it is declined or reported.
        self._offered: tuple[str, int] | None = None
        # Statuses in a row that deny that it is running. None until it is accepted.
        self._denials: int | None = None
        self._begun = self._disagreed = False
        # By attempt: whether its cancel has been sent on this stream.
        self._cancels: dict[tuple[str, int], bool] = {}
        self._declines = 0
        self._no_offer_before = 0.0
        self._woken = asyncio.Event()
        # Keeps a reply, a report and an offer from overtaking each other.
        self._turn = asyncio.Lock()
        self._ending: asyncio.Future[ApufleetError] = asyncio.get_running_loop().create_future()

    def wake(self) -> None:
        """Make the stream look for a job for its host."""
        self._woken.set()

    def cancel(self, key: AttemptKey) -> None:
        # It may have been reported since the database was read.
        is_held = _pair(key) == self._offered or _pair(key) in self._unreported
        if is_held and not self._cancels.setdefault(_pair(key), False):
            self._woken.set()

    def cordon(self, reason: str | None) -> None:
        if reason != self._cordon:
            self._cordon = reason
            self._woken.set()

    def tell(self, record: ConnectResponse, news: int) -> None:
        """Send what was read of the host's health, unless there has been news since the reading."""
        if self.judges_health or record.failing.checks or self._has_failures:
            self._record, self._has_failures = (news, record), True
            self._woken.set()

    def end(self, why: ApufleetError) -> None:
        if not self._ending.done():
            self._ending.set_result(why)

    def heartbeat(self, *, connected: bool = True) -> Heartbeat:
        return Heartbeat(self._heard_at, connected, self._status)

    def check_heartbeat(self) -> None:
        """Note that the agent is there, or end its stream. Only waiting for it is its silence."""
        silence = self._inbox.count_silence()
        patient = self._sends_whole_reports and bool(self._offered or self._unreported)
        if silence >= (_LONG_SILENCE if patient else _SILENCE):
            self.end(Unavailable("no heartbeat came"))
        # By then, pings have ended a connection that is dead.
        elif silence <= 1 or silence > _SILENCE:
            if silence != 1:
                self._heard_at = datetime.now(UTC)
            self._signals.heartbeats[self.host_epoch] = self.heartbeat()

    def compare(self, stored: tuple[str, int] | None) -> None:
        """End the stream if, twice in a row, the database has another attempt open than the agent.

        The agent then connects again and lists its attempts, which settles any difference.
        """
        agreed = stored == self._offered or stored in self._unreported or self._turn.locked()
        if self._disagreed and not agreed:
            self.end(Unavailable("the database and the agent differ on what is running"))
        self._disagreed = not agreed

    async def run(self, unwanted: Iterable[AttemptKey]) -> None:
        """Serve the stream until the agent closes it, or raise the reason for ending it."""
        welcome = Welcome(epoch=self.host_epoch.epoch, takes_report_parts=True, name=self.name)
        welcome.heartbeat.FromSeconds(HEARTBEAT)
        await self._context.write(ConnectResponse(welcome=welcome))
        for key in unwanted:
            self.cancel(key)
        tasks = [asyncio.create_task(self._receive()), asyncio.create_task(self._send())]
        either: list[asyncio.Future[Any]] = [*tasks, self._ending]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self._inbox.end_turn()
            endings = await asyncio.gather(*tasks, return_exceptions=True)
        if self._ending.done():
            raise self._ending.result()
        for ending in endings:
            if isinstance(ending, Exception):
                raise ending

    async def _receive(self) -> None:
        while True:
            in_turn = self._sends_whole_reports and (self._has_spool or self._has_troubles)
            if (request := await self._inbox.read(in_turn=in_turn)) is None:
                return
            self._heard_at = datetime.now(UTC)
            if isinstance(request, bytes):
                async with self._inbox.unpacked(request) as report, self._turn:
                    await self._on_report(report)
                del report
            else:
                async with self._turn:
                    await self._handle(request)
            # It may be large, and the next message is a heartbeat away.
            del request

    async def _handle(self, request: ConnectRequest) -> None:
        match request.WhichOneof("body"):
            case "status":
                await self._note_denial(request.status)
                self._on_status(request.status)
            case "progress":
                self._on_progress(request.progress)
            case "offer_reply":
                await self._on_reply(request.offer_reply)
            case "report":
                await self._on_report(request.report)
            case "events":
                await self._on_events(request.events)
            case "host":
                # A host keeps its name for the life of the stream.
                request.host.name = self.name
                validation.check_host(request.host)
                await self._database.write(
                    connections.describe, self.host_epoch, request.host, self._heard_at
                )
                self.news += 1
                self._signals.urgent.set()
            case "hello":
                raise InvalidInput("Hello may be sent only once")

    async def _note_denial(self, status: AgentStatus) -> None:
        """Settle it if an agent that has accepted an attempt is ready for another."""
        if self._denials is None or self._offered is None:
            return
        self._denials += 1
        if not status.ready:
            self._denials, self._begun = 0, True
        elif self._sends_whole_reports and not self._begun:
            # The first release accepts, and does not run, what it ran before a restore.
            key = AttemptKey(job_id=self._offered[0], number=self._offered[1])
            await self._groups.replies.write(
                self.name, lambda db, now: offers.take_back(db, self.host_epoch, key, now)
            )
            self._offered = self._denials = None
            self.wake()
        elif self._denials > 1:
            # One such status may overtake the report.
            raise Unavailable("the agent has accepted a job, and is not running it")

    def _on_status(self, status: AgentStatus) -> None:
        validation.repair_status(status)
        self._has_spool = False
        said = AgentState(
            not_ready_reason=None if status.ready else status.reason or "no reason given",
            state=HOST_STATES.word(status.state),
            state_reason=status.state_reason,
            wait_reason=status.wait_reason,
            withheld_runtimes=dict(status.withheld_runtimes),
            attention=status.attention,
            reasons=list(map(columns.dump, status.reasons)) if self.judges_health else None,
        )
        if said.willingness != self._willingness:
            # The host has changed, which explains any decline so far.
            self._willingness, self._changed_since_offer = said.willingness, True
            self._declines, self._no_offer_before = 0, 0.0
        self._set_status(said)

    def _on_progress(self, progress: AttemptProgress) -> None:
        validation.repair(progress)
        tally = progress.progress.tally
        self._has_troubles = tally.failed + tally.errored >= _MANY_TROUBLES
        self._signals.progress[self.host_epoch.host_id] = progress

    async def _on_reply(self, reply: OfferReply) -> None:
        validation.repair(reply)
        if _pair(reply.key) == self._offered and self._denials is None:
            # An agent that has begun says so at once, so then a single status is enough.
            self._offered, self._denials = (self._offered, 1) if reply.accepted else (None, None)
        if reply.accepted:
            self._declines = 0
        else:
            why = reply.reason or "it declined a job"
            self._set_status(dataclasses.replace(self._status, not_ready_reason=why))
            if not self._changed_since_offer:
                pause = _DECLINE_PAUSES[min(self._declines, len(_DECLINE_PAUSES) - 1)]
                self._no_offer_before = time.monotonic() + pause
                self._declines += 1
        await self._groups.replies.write(
            self.name, lambda db, now: offers.answer(db, self.host_epoch, reply, now)
        )
        if not reply.accepted:
            self._pass_on_slot()
        self._signals.jobs_changed()

    async def _on_report(self, report: AttemptReport) -> None:
        ack = ReportAck(key=report.key)
        # If the database fails, the stream ends without an ack and the agent sends it again.
        ack.refusal = await receiving.report(
            self._database, self._groups, self.host_epoch.host_id, self.name, report
        )
        if ack.refusal:
            log.warning("refused a report from %s: %s", self.name, ack.refusal)
        elif report.attempt.HasField("harm"):
            host_id = self.host_epoch.host_id
            ack.harm_disproved = await self._database.read(reports.was_harmless, host_id, ack.key)
        self.news += 1
        self._unreported.discard(_pair(report.key))
        if _pair(report.key) == self._offered:
            self._offered = self._denials = None
        self._has_troubles = False
        self._cancels.pop(_pair(report.key), None)
        self._pass_on_slot()
        self._signals.jobs_changed()
        await self._context.write(ConnectResponse(report_ack=ack))
        self.wake()

    async def _on_events(self, batch: EventBatch) -> None:
        await receiving.events(
            self._database, self.host_epoch.host_id, self.name, batch, self._heard_at
        )
        await self._context.write(ConnectResponse(event_ack=EventAck()))

    def _set_status(self, status: AgentState) -> None:
        before, self._status = self._status, status
        if status != before:
            self._signals.heartbeats[self.host_epoch] = self.heartbeat()
        # A change of text alone, such as a countdown, costs no query of the queue.
        if status.willingness != before.willingness:
            self.wake()

    def _pass_on_slot(self) -> None:
        """Hurry the reconciler, since another host may be waiting under max_hosts."""
        if self._offered_scheduled:
            self._signals.urgent.set()

    async def _send(self) -> None:
        while True:
            await self._woken.wait()
            async with self._turn:
                self._woken.clear()
                if self._cordon != self._cordon_sent:
                    self._cordon_sent = reason = self._cordon
                    cordon = Cordon(cordoned=reason is not None, reason=reason or "")
                    await self._context.write(ConnectResponse(cordon=cordon))
                record, self._record = self._record, None
                if record and record[0] == self.news:
                    await self._context.write(record[1])
                for job_id, number in [key for key, sent in self._cancels.items() if not sent]:
                    self._cancels[job_id, number] = True
                    key = AttemptKey(job_id=job_id, number=number)
                    await self._context.write(ConnectResponse(cancel=key))
                free = self._status.not_ready_reason is None and not self._unreported
                if free and time.monotonic() >= self._no_offer_before:
                    await self._offer()

    async def _offer(self) -> None:
        if offer := await self._groups.offers.write(self.name, (self.host_epoch, self._status)):
            self._offered, self._denials, self._begun = _pair(offer.key), None, False
            self._changed_since_offer, self._offered_scheduled = False, bool(offer.schedule)
            self._signals.jobs_changed()
            # The database allowed it, so a cordon has been lifted since the reconciler's round.
            if (offer.schedule or offer.rerun) and self._cordon_sent is not None:
                self._cordon = self._cordon_sent = None
                await self._context.write(ConnectResponse(cordon=Cordon()))
            await self._context.write(ConnectResponse(offer=offer))


def _pair(key: AttemptKey) -> tuple[str, int]:
    return key.job_id, key.number
