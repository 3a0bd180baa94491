"""Runs one attempt at a job from its offer to its report, with as many workers as that takes."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from apufleet import known_issues, specs
from apufleet.errors import InvalidInput
from apufleet.quantities import format_duration
from apufleet.specs import Step
from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptReport, Offer
from apufleet.v1.job_pb2 import Attempt, AttemptOutcome, Progress, WorkerEnvironment
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL, CaseResult, Verdict
from apufleet.verdicts import tally
from apufleet_agent import events
from apufleet_agent.doctor import probing
from apufleet_agent.doctor.facts import Host, Stack
from apufleet_agent.doctor.hosts import read_host
from apufleet_agent.installation import BARE, Installation
from apufleet_agent.jobs import conditions, leaks
from apufleet_agent.jobs.journals import Journal
from apufleet_agent.jobs.launchers import CannotStart
from apufleet_agent.jobs.mishaps import Mishap, rerun_command
from apufleet_agent.jobs.runtimes import Runtime
from apufleet_agent.jobs.sittings import Sitting, start_limit
from apufleet_agent.jobs.workers import Killed, Worker
from apufleet_agent.telemetry.sampler import Sampler
from apufleet_checks.patterns import matches

log = logging.getLogger(__name__)

# The two clocks are read one after the other, so they never differ by exactly the same amount.
_SUSPEND_SECONDS = 1
_GUARD_INTERVAL = 0.25


def seconds_suspended() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()


class AttemptRun:
    def __init__(
        self,
        offer: Offer,
        runtimes: Mapping[str, Runtime],
        sampler: Sampler,
        journal: Journal,
        on_progress: Callable[[], None],
        suspended: Callable[[], float] = seconds_suspended,
        installation: Installation = BARE,
    ) -> None:
        self.key = offer.key
        self.progress = Progress()
        # A worker that SIGKILL did not end.
        self.stuck: Worker | None = None
        self._offer = offer
        self._installation = installation
        self._runtimes = runtimes
        self._sampler = sampler
        self._journal = journal
        self._on_progress = on_progress
        self._suspended = suspended
        self._suspended_before = suspended()
        self._started = time.monotonic()
        self._sitting: Sitting | None = None
        # Read only if the job includes the doctor's cases.
        self._patient: Host | None = None
        self._verdicts: Counter[Verdict.ValueType] = Counter()
        self._ending = Attempt(outcome=job_pb2.ATTEMPT_OUTCOME_COMPLETED)
        self._stopped = asyncio.Event()

    async def run(self) -> AttemptReport:
        """When this returns, the report is on disk and the worker is gone, or else `stuck`."""
        log_before = self._sampler.kernel_log.read()
        work = asyncio.create_task(self._work_until_killed())
        work.add_done_callback(lambda _: self._stopped.set())
        try:
            while not self._stopped.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stopped.wait(), _GUARD_INTERVAL)
                self._guard()
        finally:
            work.cancel()
            await asyncio.wait([work])
            await self._end_sitting()
        if not work.cancelled() and (error := work.exception()):
            log.error("attempt at job %s broke down", self.key.job_id, exc_info=error)
            self._give_up("apufleet", f"internal error in the agent: {error!r}")
        self._ending.seconds = self._elapsed
        log_after = self._sampler.kernel_log.read()
        self._ending.kernel_events.extend(events.between(log_before, log_after))
        self._journal.add(AttemptReport(attempt=self._ending))
        await self._journal.flush()
        return self._journal.report

    def stop(self, outcome: AttemptOutcome.ValueType, reason: str) -> None:
        """End the attempt early. The first reason stands, and no later result is recorded."""
        if not self._stopped.is_set():
            self._ending = Attempt(outcome=outcome, reason=reason)
            self._stopped.set()

    async def about_to_run(self, case: CaseResult, done: int, total: int) -> None:
        self.progress.case_id, self.progress.device = case.id, case.device
        self.progress.cases_done, self.progress.cases = done, total
        self._on_progress()
        await self._journal.about_to_run(case, self._elapsed)

    def record(self, case: CaseResult) -> None:
        # Whatever ran across a suspend is run again.
        self._guard()
        if not self._stopped.is_set():
            self._add(case)

    def suffer(self, mishap: Mishap, case: CaseResult) -> None:
        self._guard()
        if not self._stopped.is_set() and not self._ending.reason:
            self._ending = Attempt(outcome=mishap.outcome, reason=f"{case.id}: {mishap.message}")

    async def _work_until_killed(self) -> None:
        try:
            await self._work()
        except Killed as error:
            self._guard()
            place = self.progress.case_id and f"{self.progress.case_id}: "
            self.stop(job_pb2.ATTEMPT_OUTCOME_LOST, f"{place}{error}")

    async def _work(self) -> None:
        described = self._installation.catalogue()
        try:
            known = [runtime.description for runtime in self._runtimes.values()]
            spec = specs.resolve(self._offer.spec, described, known)
        except InvalidInput as error:
            # The agent or its config has changed since the job was submitted.
            return self._give_up("job", str(error))
        runtime = self._runtimes[spec.runtime]
        stack = await runtime.refresh(max(specs.timeout_seconds(spec), start_limit(spec)))
        steps = specs.steps(spec, described)
        probes = [step for step in steps if step.check == "probe"]
        if probes and probing.is_wanted(spec.cases):
            self._patient = await asyncio.to_thread(read_host, self._sampler)
        if stack.problem:
            self._give_up("runtime", stack.problem)
            # Many hosts have no torch, and their firmware and memory settings still matter.
            for step in probes:
                self._diagnose(spec, step, None, _of_step(self._offer.finished, step))
            return None
        self._journal.add(AttemptReport(attempt=Attempt(fingerprint=stack.fingerprint)))
        same_stack = stack.fingerprint.digest == self._offer.fingerprint_digest
        earlier = self._offer.finished if same_stack else ()
        self._verdicts.update(case.verdict for case in earlier)
        host: dict[str, Any] = {}
        if probes:
            host = await asyncio.to_thread(conditions.at_rest, self._sampler)
        self.progress.steps = len(steps)
        for index, step in enumerate(steps):
            self.progress.steps_done, self.progress.check = index, step.check
            finished = _of_step(earlier, step)
            if self._stopped.is_set():
                break
            if any(case.ended_check for case in finished):
                continue
            if leaks.is_wanted(step, spec.cases, finished):
                await self._run_watching_gtt(spec, runtime, step, finished)
            else:
                await self._run_step(spec, runtime, step, finished, host)
        return await self._end_sitting(politely=True)

    async def _run_watching_gtt(
        self, spec: job_pb2.JobSpec, runtime: Runtime, step: Step, finished: Sequence[CaseResult]
    ) -> None:
        """Where GTT can be measured, the step has a worker to itself."""
        before = await asyncio.to_thread(self._sampler.sample)
        if not (reason := leaks.why_unmeasurable(step, before)):
            await self._end_sitting(politely=True)
            before = await asyncio.to_thread(self._sampler.sample)
        recorded = len(self._journal.report.cases)
        await self._run_step(spec, runtime, step, finished, {})
        if not reason and not leaks.used_gpu(self._journal.report.cases[recorded:]):
            reason = "no other case of this check ran on the GPU"
        if reason:
            case = leaks.skipped(reason)
        else:
            await self._end_sitting(politely=True)
            ledger = self._installation.ledger(leaks.FILE)
            key = f"{runtime.name} {step.device} {specs.variant_name(step.env)}"
            case = await leaks.judge(self._sampler, before, ledger, key)
        case.check, case.id = step.check, leaks.CASE
        case.device, case.variant = step.device, step.variant
        if case.verdict == VERDICT_FAIL:
            case.details["rerun"] = rerun_command(
                spec, step, case, runtime, self._installation, whole_check=True
            )
        self.record(case)

    async def _run_step(
        self,
        spec: job_pb2.JobSpec,
        runtime: Runtime,
        step: Step,
        finished: Sequence[CaseResult],
        host: Mapping[str, Any],
    ) -> None:
        # ROCm reads its variables once, as it starts.
        if self._sitting and self._sitting.env != step.env:
            await self._end_sitting(politely=True)
        if self.stuck:
            return self._cannot_run(step, "an earlier worker is stuck in the kernel")
        stack = None
        try:
            if not self._sitting:
                self._sitting = Sitting(spec, runtime, step.env, self, self._installation)
                variables = await self._sitting.start(self._sampler, self._journal.path)
                self._note_environment(step, variables)
            if self._patient and step.check == "probe":
                fit, stack = await self._sitting.examine(
                    step, finished, host, self._patient, self._sampler.root
                )
            else:
                fit = await self._sitting.run(step, finished, host)
        except CannotStart as error:
            fit = False
            self._cannot_run(step, runtime.explain(error))
        self._diagnose(spec, step, stack, finished)
        return None if fit else await self._end_sitting()

    def _diagnose(
        self,
        spec: job_pb2.JobSpec,
        step: Step,
        stack: Stack | None,
        finished: Sequence[CaseResult],
    ) -> None:
        if self._patient and step.check == "probe":
            for case in probing.cases(self._patient, stack, step, spec.cases, finished):
                self.record(case)

    async def _end_sitting(self, politely: bool = False) -> None:
        if sitting := self._sitting:
            if politely:
                await sitting.leave()
            if not await sitting.worker.kill():
                self.stuck = sitting.worker
            self._sitting = None

    def _note_environment(self, step: Step, variables: Mapping[str, str]) -> None:
        if all(
            known.variant != step.variant for known in self._journal.report.attempt.environments
        ):
            environment = WorkerEnvironment(variant=step.variant, variables=variables)
            self._journal.add(AttemptReport(attempt=Attempt(environments=[environment])))

    def _cannot_run(self, step: Step, message: str) -> None:
        case = _untested(step.check, message)
        case.device, case.variant = step.device, step.variant
        self.record(case)

    def _give_up(self, part: str, message: str) -> None:
        """Recorded as a case, so that what did pass cannot make the job a pass."""
        self._add(_untested(part, message))

    def _add(self, case: CaseResult) -> None:
        case.attempt = self.key.number
        stack = self._journal.report.attempt.fingerprint
        case = known_issues.apply(case, self._offer.known_issues, stack, matches)
        self._journal.add(AttemptReport(cases=[case]))
        self._verdicts[case.verdict] += 1
        self.progress.tally.CopyFrom(tally(self._verdicts.elements()))
        self._on_progress()

    def _guard(self) -> None:
        limit = self._offer.limit.ToNanoseconds() / 1e9
        if self._suspended() - self._suspended_before > _SUSPEND_SECONDS:
            self.stop(job_pb2.ATTEMPT_OUTCOME_YIELDED, "the host was suspended")
        elif 0 < limit < self._elapsed and not self._stopped.is_set():
            reason = f"the attempt ran past its limit of {format_duration(limit)}"
            self._give_up("job", reason)
            self.stop(job_pb2.ATTEMPT_OUTCOME_TIMED_OUT, reason)

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._started


def _untested(check: str, message: str) -> CaseResult:
    return CaseResult(
        check=check, id=f"{check}/start", verdict=VERDICT_ERROR, message=message, ended_check=True
    )


def _of_step(cases: Sequence[CaseResult], step: Step) -> list[CaseResult]:
    return [
        case
        for case in cases
        if (case.check, case.variant) == (step.check, step.variant)
        and step.device in (case.device, case.device.partition(":")[0])
    ]
