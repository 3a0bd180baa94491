"""The work of an attempt that follows up one failing case, in place of testing."""

import asyncio
import dataclasses
import shutil
from collections.abc import Mapping
from typing import Any

from apufleet import case_ids, follow_ups, specs, verdicts
from apufleet.specs import Step
from apufleet.v1.job_pb2 import FollowUp, JobSpec
from apufleet.v1.result_pb2 import (
    VERDICT_ERROR,
    VERDICT_FAIL,
    VERDICT_PASS,
    VERDICT_SKIP,
    VERDICT_WARN,
    CaseResult,
    Verdict,
)
from apufleet_agent.config.installation import Installation
from apufleet_agent.jobs import host_info, workarounds
from apufleet_agent.jobs.run_telemetry import UNTIMED, Timing
from apufleet_agent.jobs.session import Announcement, Recorder, WorkerSession
from apufleet_agent.jobs.worker_failures import WorkerFailure
from apufleet_agent.runtimes.launchers import CannotStart
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.telemetry.sampler import Sampler
from apufleet_checks import switches
from apufleet_checks.switches import Switch

# Some faults strike once in many calls, and others once in many processes.
_RUNS_A_WORKER = 5
# Seconds of a worker's runs after which no further one begins.
_ROUND_SECONDS = 10
# The share of the job's timeout for shrinking a failure, or for learning how often it comes.
_SHARE = 0.2
# The bounds of that, in seconds.
_LEAST, _MOST = 5, 240


class FollowingUp:
    """It stands between a worker and the attempt, so that no result of the case is recorded."""

    def __init__(
        self,
        attempt: Recorder,
        spec: JobSpec,
        runtime: Runtime,
        sampler: Sampler,
        installation: Installation,
    ) -> None:
        self._attempt, self._runtime, self._sampler = attempt, runtime, sampler
        # With no state, so that no failing seed is kept or run.
        self._installation = dataclasses.replace(installation, state_dir=None)
        self._asked = asked = spec.follow_up
        self._spec = JobSpec()
        self._spec.CopyFrom(spec)
        # Its work has bounds of its own, and must outlast the hang that it may meet.
        self._spec.open_ended = True
        self._is_stage = case_ids.is_stage(asked.case_id)
        self._spec.cases[:] = [] if self._is_stage else [case_ids.pattern_for(asked.case_id)]
        check = asked.case_id.partition("/")[0]
        step = next(it for it in specs.steps(spec, installation.catalogue()) if it.check == check)
        # Any case at all takes a worker through the stages.
        self._step = dataclasses.replace(step, brief=self._is_stage)
        self._seconds = min(max(_SHARE * specs.timeout_seconds(spec), _LEAST), _MOST)
        self._switch = ""
        self._results: list[CaseResult] = []
        self._variables: Mapping[str, str] = {}
        self.session: WorkerSession | None = None

    async def run(self, earlier: list[CaseResult]) -> None:
        """`earlier` has the results of the job's earlier attempts."""
        try:
            if self._asked.kind == FollowUp.KIND_REPRO:
                return await self._make_script()
            return await self._try_switches({it.id.partition("/")[2]: it.verdict for it in earlier})
        except workarounds.Undecided as error:
            return self._answer(VERDICT_SKIP, f"no workaround is known, since {error}")
        except CannotStart as error:
            return self._answer(VERDICT_ERROR, self._runtime.explain(error))

    async def about_to_run(self, case: CaseResult, announced: Announcement) -> bool:
        if not self._switch:
            return await self._attempt.about_to_run(case, announced)
        if withheld := self._attempt.preemption.hazardous(case):
            case.MergeFrom(withheld)
            return False
        # So that any harm quarantines the switch, and not the case.
        own = CaseResult(check=self._check, id=f"{self._check}/{self._switch}", device=case.device)
        may_run = await self._attempt.about_to_run(own, announced)
        case.MergeFrom(CaseResult(verdict=own.verdict, withheld=own.withheld, message=own.message))
        return may_run

    async def finish(self, case: CaseResult, timing: Timing = UNTIMED) -> None:
        self._results.append(case)

    def record_failure(self, failure: WorkerFailure, case: CaseResult) -> None:
        """Do nothing, since a crash or a hang is what was expected."""

    async def _make_script(self) -> None:
        case_id, step = self._asked.case_id, self._step
        with self._runtime.shared_folder(f"repro-{self._attempt.offer.key.job_id}") as folder:
            asked = {
                "case": case_id.partition("/")[2],
                "module": self._installation.code_of(step.check, self._spec.provides)["module"],
                "device": step.device,
                "directory": folder.in_worker,
                "seconds": self._seconds,
            }
            result = await self._in_fresh_worker(step, 1, repro=asked)
            kept = (follow_ups.SCRIPT, follow_ups.HOLDS)
            details = {key: result.details[key] for key in kept if key in result.details}
            if not details:
                shutil.rmtree(folder.on_host, ignore_errors=True)
                where = f" in {result.id}" * (result.verdict == VERDICT_FAIL)
                return self._answer(VERDICT_SKIP, f"there is no script: {result.message}{where}")
            if any(folder.on_host.iterdir()):
                details[follow_ups.FILES] = str(folder.on_host)
        return self._answer(result.verdict, result.message, details)

    async def _try_switches(self, found: dict[str, Verdict.ValueType]) -> None:
        passes, rate = await workarounds.baseline(self._round, self._seconds)
        case_id, provides = self._asked.case_id, self._spec.provides or specs.TORCH
        is_sites = "source" in self._installation.code_of(self._step.check)
        chosen = switches.bearing_on(case_id, provides, self._variables, is_sites)
        for switch in (each for each in chosen if each.name not in found):
            try:
                verdict, message = await workarounds.try_switch(self._round, switch, passes)
            except workarounds.Undecided:
                # A cure that has been confirmed stays one.
                if VERDICT_PASS not in found.values():
                    raise
                break
            found[switch.name] = verdict
            self._record(f"{self._check}/{switch.name}", verdict, message, {})
        self._answer(*workarounds.answer(case_id, chosen, found), {"failed_in": rate})

    async def _round(self, switch: Switch | None) -> CaseResult:
        step = dataclasses.replace(
            self._step, env={**self._step.env, **(switch.env if switch else {})}
        )
        self._switch = switch.name if switch else ""
        try:
            return await self._in_fresh_worker(step, _RUNS_A_WORKER, switch=self._switch)
        except CannotStart as error:
            if not switch:
                raise
            return CaseResult(verdict=VERDICT_ERROR, message=str(error))

    async def _in_fresh_worker(self, step: Step, runs: int, **settings: Any) -> CaseResult:
        """Return the first result that is no plain pass, or else the last."""
        preemption, loop = self._attempt.preemption, asyncio.get_running_loop()
        host = await asyncio.to_thread(host_info.hardware, self._sampler)
        budget = preemption.capped(await asyncio.to_thread(host_info.memory_budget, self._sampler))
        self.session = session = WorkerSession(
            self._spec, self._runtime, step.env, self, self._installation, settings
        )
        background = preemption.unattended and self._runtime.low_priority
        variables = await session.start(budget, self._attempt.journal.path, background)
        self._variables = self._variables or variables
        until = loop.time() + _ROUND_SECONDS
        for _ in range(runs):
            self._results.clear()
            fit = await session.run(step, [], host)
            result = self._outcome("repro" in settings)
            if result.verdict != VERDICT_PASS or not fit or loop.time() > until:
                break
        if not await session.worker.kill():
            raise CannotStart("a worker is stuck in the kernel")
        self.session = None
        return result

    def _outcome(self, as_it_is: bool) -> CaseResult:
        results = self._results or [CaseResult(verdict=VERDICT_SKIP, message="no case has that id")]
        worst = verdicts.worst(each.verdict for each in results)
        found = next(each for each in results if each.verdict == worst)
        if found.verdict == VERDICT_WARN and not (as_it_is or found.withheld):
            found.verdict = VERDICT_FAIL if verdicts.KNOWN_FAULT in found.details else VERDICT_PASS
        return found

    @property
    def _check(self) -> str:
        return follow_ups.CHECKS[self._asked.kind]

    def _answer(
        self, verdict: Verdict.ValueType, message: str, details: Mapping[str, str] = {}
    ) -> None:
        self._record(follow_ups.answer_id(self._asked.kind), verdict, message, details)

    def _record(
        self, case_id: str, verdict: Verdict.ValueType, message: str, details: Mapping[str, str]
    ) -> None:
        case = CaseResult(check=self._check, id=case_id, verdict=verdict, message=message)
        case.MergeFrom(CaseResult(device=self._step.device, details=details, off_device=True))
        self._attempt.record(case)
