"""The job runner: it takes offers one at a time, and spools their reports for the collector.

It knows nothing of connections: a job runs to its end whether or not the stream is up.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence

from apufleet.printing import words
from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import (
    AgentStatus,
    AttemptKey,
    AttemptReport,
    Cordon,
    Offer,
    OfferReply,
    ReportAck,
)
from apufleet.v1.health_pb2 import HealthReason
from apufleet_agent.config.installation import BARE, Installation
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.jobs.attempt import AttemptRun
from apufleet_agent.jobs.preemption import heeds_cordon, uses_gpu
from apufleet_agent.reports.spool import Spool, name_of
from apufleet_agent.runtimes.pid_files import PidFiles
from apufleet_agent.runtimes.runtime import Runtime

log = logging.getLogger(__name__)

# How often a spool that could not be written is tried again.
_SPOOL_RETRY_SECONDS = 2


class JobRunner:
    def __init__(
        self,
        runtimes: Mapping[str, Runtime],
        monitor: IdleMonitor,
        spool: Spool,
        on_end: Callable[[Offer, AttemptReport], None] = lambda *_: None,
        installation: Installation = BARE,
        pid_files: PidFiles | None = None,
    ) -> None:
        self.pid_files = pid_files or PidFiles()
        self.spool = spool
        self.installation = installation
        self._on_end = on_end
        self.running: AttemptRun | None = None
        # Set whenever there may be something new to tell the collector.
        self.changed = asyncio.Event()
        self._runtimes = runtimes
        self.monitor = monitor
        # By runtime: the doctor's evidence that its stack hangs the GPU.
        self.hangs: Mapping[str, str] = {}
        # What only this agent knows of the host's health.
        self.reasons: Sequence[HealthReason] = ()
        self._task: asyncio.Task[None] | None = None
        self._problem = ""
        self._closing = False

    def status(self) -> AgentStatus:
        self.pid_files.poll()
        if self.pid_files.lingering and self.monitor.holds:
            # Whoever waits to hold the host must wait for that worker too.
            self.monitor.holds.begin_work()
        elif not self.running:
            self._end_work()
        judgement = self.monitor.judgement
        if self._closing:
            reason = "the agent is stopping"
        elif self.running:
            reason = f"job {self.running.key.job_id[:8]} is running"
        elif self.pid_files.lingering:
            reason = self.pid_files.attention or "a killed worker has not yet gone"
        elif self.monitor.hold:
            reason = f"the host is held: {self.monitor.hold}"
        elif judgement.too_hot:
            reason = "the host is too hot"
        else:
            reason = self._problem or self.spool.overflow
        state, state_reason = self.monitor.state(with_cordon=False)
        hangs = self.hangs if judgement.is_shared else {}
        return AgentStatus(
            ready=not reason,
            reason=reason,
            attention=self.pid_files.attention,
            reasons=self.reasons,
            state=state,
            state_reason=state_reason,
            wait_reason=self.monitor.wait_reason(),
            withheld_runtimes={
                name: f"its stack is known to hang, and someone uses the GPU: {evidence}"
                for name, evidence in hangs.items()
            },
        )

    def handle_offer(self, offer: Offer) -> OfferReply:
        # One that was acknowledged is offered again only from a restored backup, which lacks it.
        if name_of(offer.key) in self.spool.journals:
            return OfferReply(key=offer.key, accepted=True)
        self.monitor.note_holds()
        if reason := self._objection(offer):
            return OfferReply(key=offer.key, reason=reason)
        if self.monitor.holds and not self.monitor.holds.begin_work():
            return OfferReply(key=offer.key, reason="the host is held")
        try:
            journal = self.spool.begin(offer.key, offer)
        except OSError as error:
            self._end_work()
            self._problem = f"the agent cannot write its spool: {error.strerror}"
            log.error("declined job %s: %s", offer.key.job_id, self._problem)
            asyncio.get_running_loop().call_later(_SPOOL_RETRY_SECONDS, self._try_spool)
            return OfferReply(key=offer.key, reason=self._problem)
        log.info("running job %s: %s", offer.key.job_id, " ".join(offer.spec.checks))
        self.running = AttemptRun(
            offer,
            self._runtimes,
            self.monitor,
            journal,
            self.changed.set,
            installation=self.installation,
        )
        self._task = asyncio.create_task(self._run(offer, self.running))
        return OfferReply(key=offer.key, accepted=True)

    def _objection(self, offer: Offer) -> str:
        status = self.status()
        if status.reason or offer.now:
            return status.reason
        withheld = status.withheld_runtimes.get(offer.spec.runtime, "") if uses_gpu(offer) else ""
        cordon = self.monitor.cordon if heeds_cordon(offer) else ""
        return cordon or status.wait_reason or withheld

    def _end_work(self) -> None:
        """Unblock whoever is waiting to hold the host, unless a worker is still there."""
        if self.monitor.holds and not self.pid_files.lingering:
            self.monitor.holds.end_work()

    def set_cordon(self, cordon: Cordon) -> None:
        detail = f": {cordon.reason}" if cordon.reason else ""
        self.monitor.cordon = f"cordoned{detail}" if cordon.cordoned else ""

    def cancel(self, key: AttemptKey) -> None:
        if self.running and self.running.key == key:
            self.running.stop(job_pb2.ATTEMPT_OUTCOME_CANCELLED, "the job was cancelled")

    def acknowledge(self, ack: ReportAck) -> None:
        self.spool.forget(ack.key, ack.refusal)

    async def close(self) -> None:
        self._closing = True
        if self.running and self._task:
            self.running.stop(job_pb2.ATTEMPT_OUTCOME_LOST, "the agent was stopped")
            self.running.hurry()
            await self._task

    async def _run(self, offer: Offer, attempt: AttemptRun) -> None:
        try:
            report = await attempt.run(self._end_work)
        except Exception as error:
            # An attempt that never ended would keep the collector from offering another.
            log.exception("attempt at job %s broke down", offer.key.job_id)
            why = f"internal error in the agent: {error!r}"
            lost = job_pb2.Attempt(outcome=job_pb2.ATTEMPT_OUTCOME_LOST, reason=why)
            attempt.journal.add(AttemptReport(attempt=lost))
            report = attempt.journal.report
        finally:
            self.running = None
            self.changed.set()
        self._on_end(offer, report)
        log.info(
            "job %s: %s after %d cases%s",
            attempt.key.job_id,
            words.outcome(report.attempt),
            len(report.cases),
            report.attempt.reason and f": {report.attempt.reason}",
        )

    def _try_spool(self) -> None:
        if not self.spool.is_writable():
            asyncio.get_running_loop().call_later(_SPOOL_RETRY_SECONDS, self._try_spool)
            return
        log.info("the spool can be written again")
        self._problem = ""
        self.changed.set()
