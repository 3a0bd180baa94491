"""One attempt at a job, from its offer to its report: its record, and all that may end it early."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping

from apufleet import known_issues, specs
from apufleet.case_ids import STRESS
from apufleet.quantities import format_duration
from apufleet.specs import timeout_seconds
from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptReport, Offer
from apufleet.v1.job_pb2 import Attempt, AttemptOutcome, Progress
from apufleet.v1.result_pb2 import (
    CONDITIONS_DISTURBED,
    VERDICT_ERROR,
    VERDICT_FAIL,
    CaseResult,
    Verdict,
)
from apufleet.verdicts import tally
from apufleet_agent.config.installation import BARE, Installation
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.jobs.executor import Executor
from apufleet_agent.jobs.preemption import Preemption, uses_gpu
from apufleet_agent.jobs.run_telemetry import UNTIMED, Meter, Timing
from apufleet_agent.jobs.session import Announcement
from apufleet_agent.jobs.worker_failures import WorkerFailure, untested
from apufleet_agent.reports import harm, kernel_events, limits
from apufleet_agent.reports.journal import Journal
from apufleet_agent.runtimes import pauses
from apufleet_agent.runtimes.launchers import RunningServer
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.runtimes.worker import Killed, Starved
from apufleet_agent.timeouts import set_within

log = logging.getLogger(__name__)

# The two clocks are read one after the other, so they never differ by exactly the same amount.
_SUSPEND_SECONDS = 1
_GUARD_INTERVAL = 0.1
# However short the timeout, since a busy host holds up any process for a moment.
_HARMLESS_PAUSE = 1


def seconds_suspended() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()


class AttemptRun:
    def __init__(
        self,
        offer: Offer,
        runtimes: Mapping[str, Runtime],
        monitor: IdleMonitor,
        journal: Journal,
        on_progress: Callable[[], None],
        suspended: Callable[[], float] = seconds_suspended,
        installation: Installation = BARE,
    ) -> None:
        self.key = offer.key
        self.offer = offer
        self.journal = journal
        self.progress = Progress()
        self.preemption = Preemption(offer, monitor)
        self._monitor = monitor
        self._runtime = runtimes.get(offer.spec.runtime or next(iter(runtimes), ""))
        self._meter = Meter(monitor)
        self._installation = installation
        self._executor = Executor(self, runtimes, monitor.sampler, installation)
        self._on_progress = on_progress
        self._suspended = suspended
        self._suspended_before = suspended()
        self._started = time.monotonic()
        self._clock = pauses.AwakeClock()
        # Its pauses up to the present case.
        self._paused_before = 0.0
        self._longest_pause = min(
            max(timeout_seconds(offer.spec) / 4, _HARMLESS_PAUSE), pauses.LONGEST
        )
        self._tracebacks: set[str] = set()
        self._log_before = self._log_at_first_case = monitor.sampler.kernel_log.read()
        self._verdicts: Counter[Verdict.ValueType] = Counter()
        # The latest case to be announced, and whether its result has been recorded.
        self._case: CaseResult | None = None
        self._has_result = False
        self._ending = Attempt(outcome=job_pb2.ATTEMPT_OUTCOME_COMPLETED)
        self._stopped = asyncio.Event()
        self._closing = asyncio.Event()

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    async def run(self, on_worker_gone: Callable[[], None] = lambda: None) -> AttemptReport:
        """Run the attempt. On return, the report is on disk and the worker is gone, or stuck."""
        if reason := await self.preemption.reason_not_to_start():
            self.stop(job_pb2.ATTEMPT_OUTCOME_YIELDED, reason)
        self.journal.add(AttemptReport(attempt=Attempt(host_state=self.preemption.state)))
        async with self._watched():
            await self._work_until_stopped()
        self._ending.seconds, telemetry = self._elapsed, self._meter.whole()
        on_worker_gone()
        await self._watch_aftermath()
        log_after = self._monitor.sampler.kernel_log.read()
        self._ending.kernel_events.extend(kernel_events.between(self._log_before, log_after))
        self._ending.MergeFrom(Attempt(telemetry=telemetry))
        self.journal.add(AttemptReport(attempt=self._ending))
        await self.journal.flush()
        return self.journal.report

    def stop(self, outcome: AttemptOutcome.ValueType, reason: str) -> None:
        """End the attempt early. The first reason is kept, and no later result is recorded."""
        if not self._stopped.is_set():
            self._ending = Attempt(outcome=outcome, reason=reason)
            self._stopped.set()

    def hurry(self) -> None:
        """Do not wait for the aftermath, since the agent is stopping."""
        self._closing.set()

    def count_earlier(self, cases: list[CaseResult]) -> None:
        self._verdicts.update(case.verdict for case in cases)

    async def about_to_run(self, case: CaseResult, announced: Announcement) -> bool:
        self._check_room(case, announced.total - announced.done)
        digest = self.journal.report.attempt.fingerprint.digest
        if not self.is_stopped and (withheld := self.preemption.withheld(case, digest)):
            case.MergeFrom(withheld)
            return False
        self._guard()
        if pause := self.preemption.begin_case(made_progress=bool(self.journal.report.cases)):
            self.stop(job_pb2.ATTEMPT_OUTCOME_YIELDED, pause)
        if self._stopped.is_set():
            # The work is about to be cancelled, and must not begin anything meanwhile.
            await asyncio.Future()
        self._paused_before = self._clock.paused()
        # Harm during a stage that does not touch the GPU is put down to the case before.
        if not announced.harmless:
            if self._case is None:
                self._log_at_first_case = self._monitor.sampler.kernel_log.read()
            self._case, self._has_result = case, False
        self.progress.case_id, self.progress.device = case.id, case.device
        self.progress.cases_done, self.progress.cases = announced.done, announced.total
        self.progress.compiling = announced.compiling
        self._on_progress()
        await self.journal.about_to_run(case, self._elapsed, self._meter.whole())
        self._meter.begin_case()
        return True

    async def finish(self, case: CaseResult, timing: Timing = UNTIMED) -> None:
        on_rocm = "hip" in self.journal.report.attempt.fingerprint.components
        self._meter.end_case(case, timing, on_rocm)
        if case.definition or any(measurement.better for measurement in case.measurements):
            paused = self._long_pause()
            conditions = await self.preemption.conditions()
            case.conditions = CONDITIONS_DISTURBED if paused else conditions
        self.record(case)

    def record(self, case: CaseResult) -> None:
        # Whatever ran across a suspend, or into someone's work, is run again.
        self._guard()
        # The time limits inside a worker know nothing of pauses.
        if case.verdict in (VERDICT_FAIL, VERDICT_ERROR) and (reason := self._long_pause()):
            self.stop(job_pb2.ATTEMPT_OUTCOME_LOST, reason)
        if not self._stopped.is_set():
            self._has_result = self._has_result or case is self._case
            self._add(case)
            self._check_room(case, 0)

    def record_failure(self, failure: WorkerFailure, case: CaseResult) -> None:
        self._guard()
        # This was judged by a clock that leaves pauses out.
        self._paused_before = self._clock.paused()
        if not self._stopped.is_set() and not self._ending.reason:
            self._ending = Attempt(outcome=failure.outcome, reason=f"{case.id}: {failure.message}")

    def give_up(self, part: str, message: str) -> None:
        """Record an error as a case, so that what did pass cannot make the job a pass."""
        if reason := self._long_pause():
            self.stop(job_pb2.ATTEMPT_OUTCOME_LOST, reason)
        else:
            self._add(untested(part, message))

    @contextlib.asynccontextmanager
    async def _watched(self) -> AsyncIterator[None]:
        monitor, runtime = self._monitor, self._runtime
        if runtime and isinstance(runtime.launcher, RunningServer):
            # A server may use the GPU whatever device the job names.
            async with monitor.visiting(runtime.name, runtime.launcher):
                with monitor.job(True, self._after_poll):
                    yield
        else:
            with monitor.job(uses_gpu(self.offer), self._after_poll):
                yield

    async def _work_until_stopped(self) -> None:
        await self._monitor.poll()
        self._paused_before = self._clock.paused()
        work = asyncio.create_task(self._work_until_killed())
        work.add_done_callback(lambda _: self._stopped.set())
        try:
            while not self._stopped.is_set():
                await set_within(self._stopped, _GUARD_INTERVAL)
                self._guard()
        finally:
            work.cancel()
            await asyncio.wait([work])
            await self._executor.end_session()
        if not work.cancelled() and (error := work.exception()):
            log.error("attempt at job %s broke down", self.key.job_id, exc_info=error)
            self._add(untested("apufleet", f"internal error in the agent: {error!r}"))

    async def _work_until_killed(self) -> None:
        try:
            await self._executor.run()
        except Killed as error:
            self._guard()
            place = self.progress.case_id and f"{self.progress.case_id}: "
            self.stop(job_pb2.ATTEMPT_OUTCOME_LOST, f"{place}{error}")
        except Starved as error:
            self._guard()
            self.stop(job_pb2.ATTEMPT_OUTCOME_YIELDED, str(error))

    async def _watch_aftermath(self) -> None:
        """Wait for harm: the driver takes seconds to notice a hung queue, even a dead worker's."""
        worth_waiting = self._log_before is not None and self._case is not None
        worth_waiting &= uses_gpu(self.offer) or self.preemption.unattended
        until = time.monotonic() + self._monitor.limits.aftermath * worth_waiting
        while not self._note_harm() and time.monotonic() < until and not self._closing.is_set():
            await set_within(self._closing, _GUARD_INTERVAL)

    def _note_harm(self) -> bool:
        """Return whether the log shows harm, which outranks other endings and is never resumed."""
        if self._ending.HasField("harm") or self._case is None or self.preemption.allows_reset:
            return self._ending.HasField("harm")
        if what := harm.logged(self._log_at_first_case, self._monitor.sampler.kernel_log.read()):
            ending = harm.ending(what, self._case, self._has_result)
            ending.attempt.seconds = self._ending.seconds
            self._ending = ending.attempt
            self._stopped.set()
            self._add(ending.cases[0])
        return bool(what)

    def _after_poll(self) -> None:
        self._meter.note()
        self._guard()

    def _guard(self) -> None:
        if self._stopped.is_set() or self._note_harm():
            return
        limit = self.offer.limit.ToNanoseconds() / 1e9
        awake = self._elapsed - self._clock.paused()
        if self._suspended() - self._suspended_before > _SUSPEND_SECONDS:
            self.stop(job_pb2.ATTEMPT_OUTCOME_YIELDED, "the host was suspended")
        elif reason := self.preemption.reason_to_yield():
            if self._monitor.judgement.too_hot:
                self._spoil_burn_in()
            self.stop(job_pb2.ATTEMPT_OUTCOME_YIELDED, reason)
        elif 0 < limit < awake and self.offer.spec.open_ended and self.journal.report.cases:
            reason = f"still finishing cases after {format_duration(limit)}, so it goes on afresh"
            self.stop(job_pb2.ATTEMPT_OUTCOME_YIELDED, reason)
        elif 0 < limit < awake:
            reason = f"the attempt ran past its limit of {format_duration(limit)}"
            self._add(untested("job", reason))
            self.stop(job_pb2.ATTEMPT_OUTCOME_TIMED_OUT, reason)

    def _spoil_burn_in(self) -> None:
        """Give a burn-in that has begun an error, so that it cannot pass after cooling down."""
        case, spec, own = self._case, self.offer.spec, f"{STRESS}/overheated"
        if case is None or spec.HasField("follow_up"):
            return
        steps = specs.steps(spec, self._installation.catalogue())
        is_news = all(each.id != own for each in self.offer.finished)
        if is_news and any(step.check == STRESS for step in steps):
            spoilt = CaseResult(check=STRESS, id=own, device=case.device, variant=case.variant)
            spoilt.verdict, spoilt.message = VERDICT_ERROR, f"the GPU got too hot in {case.id}"
            self._add(spoilt)

    def _long_pause(self) -> str:
        """Say why the time that the present case has taken is no evidence, if it is none."""
        if (paused := self._clock.paused() - self._paused_before) > self._longest_pause:
            return f"the agent did not get to run for {format_duration(round(paused))}"
        return ""

    def _check_room(self, case: CaseResult, to_come: int) -> None:
        if self._verdicts.total() + to_come > limits.MAX_CASES:
            reason = f"a job can have at most {limits.MAX_CASES:,} cases"
        elif len(case.id) > limits.MAX_ID:
            reason = f"a case's id can have at most {limits.MAX_ID:,} characters"
        elif self.journal.report_bytes > limits.MAX_BYTES:
            reason = f"a report can take at most {limits.MAX_BYTES >> 20} MiB"
        elif self.journal.size > limits.MAX_JOURNAL_BYTES:
            reason = f"an attempt can spool at most {limits.MAX_JOURNAL_BYTES >> 20} MiB"
        else:
            return
        if not self._stopped.is_set():
            self.give_up("job", f"{reason}, and {case.check} goes past that; the job ends here")
            self.stop(job_pb2.ATTEMPT_OUTCOME_COMPLETED, reason)

    def _add(self, case: CaseResult) -> None:
        case.attempt = self.key.number
        stack = self.journal.report.attempt.fingerprint
        case = known_issues.apply(case, self.offer.known_issues, stack)
        traceback = case.details.get("traceback", "")
        is_new = traceback and traceback not in self._tracebacks
        room = limits.NEW_TRACEBACK_BYTES if is_new else limits.DETAIL_BYTES
        if self.journal.report_bytes + case.ByteSize() <= room:
            self._tracebacks.add(traceback)
        else:
            case = limits.brief(
                case, f"the rest: the report is over {limits.DETAIL_BYTES >> 20} MiB"
            )
        self.journal.add(AttemptReport(cases=[case]))
        self._verdicts[case.verdict] += 1
        self.progress.tally.CopyFrom(tally(self._verdicts.elements()))
        self._on_progress()

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._started
