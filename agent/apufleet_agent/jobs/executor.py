"""The work of an attempt: its steps in order, with as many workers as they take."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from apufleet import specs
from apufleet.errors import InvalidInput
from apufleet.policy.check_runs import covers
from apufleet.specs import Step
from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptReport
from apufleet.v1.job_pb2 import Attempt, WorkerEnvironment
from apufleet.v1.result_pb2 import VERDICT_FAIL, CaseResult
from apufleet_agent.config.installation import Installation
from apufleet_agent.doctor import as_cases
from apufleet_agent.doctor.facts import Host, Stack
from apufleet_agent.doctor.host_facts import read_host
from apufleet_agent.jobs import gtt_leaks, host_info
from apufleet_agent.jobs.follow_up import FollowingUp
from apufleet_agent.jobs.session import Recorder, WorkerSession, start_limit
from apufleet_agent.jobs.worker_failures import rerun_command, shows_device_unusable, untested
from apufleet_agent.runtimes import host_packages
from apufleet_agent.runtimes.launchers import CannotStart
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.telemetry.sampler import Sampler
from apufleet_checks.cgroups import within_cgroup


class Executor:
    def __init__(
        self,
        attempt: Recorder,
        runtimes: Mapping[str, Runtime],
        sampler: Sampler,
        installation: Installation,
    ) -> None:
        # Whether a worker has outlived SIGKILL.
        self._stuck = False
        self._attempt = attempt
        self._runtimes = runtimes
        self._sampler = sampler
        self._installation = installation
        self._session: WorkerSession | None = None
        self._following: FollowingUp | None = None
        # Read only if the job includes the doctor's cases.
        self._host_facts: Host | None = None
        # The checks that are given up if the present step finds its device unusable.
        self._dependents: list[str] = []

    async def run(self) -> None:
        described = self._installation.catalogue()
        try:
            known = [runtime.description for runtime in self._runtimes.values()]
            spec = specs.resolve(self._attempt.offer.spec, described, known)
        except InvalidInput as error:
            # The agent or its config has changed since the job was submitted.
            return self._attempt.give_up("job", str(error))
        runtime = self._runtimes[spec.runtime]
        stack = await runtime.refresh(max(specs.timeout_seconds(spec), start_limit(spec)))
        steps = specs.steps(spec, described)
        examining = [step for step in steps if self._examines_host(step)]
        if examining and as_cases.is_wanted(spec.cases) and not spec.HasField("follow_up"):
            self._host_facts = await asyncio.to_thread(read_host, self._sampler)
        if stack.problem:
            self._attempt.give_up("runtime", stack.problem)
            # Many hosts have no torch, and their firmware and memory settings still matter.
            for step in examining:
                self._diagnose(spec, step, None, _of_step(self._attempt.offer.finished, step))
            return None
        software = await asyncio.to_thread(host_packages.read, self._sampler.root)
        about = Attempt(fingerprint=stack.fingerprint, software=software)
        self._attempt.journal.add(AttemptReport(attempt=about))
        same_stack = stack.fingerprint.digest == self._attempt.offer.fingerprint_digest
        earlier = list(self._attempt.offer.finished) if same_stack else []
        self._attempt.count_earlier(earlier)
        if spec.HasField("follow_up"):
            self._following = FollowingUp(
                self._attempt, spec, runtime, self._sampler, self._installation
            )
            return await self._following.run(earlier)
        host = await asyncio.to_thread(host_info.hardware, self._sampler)
        if examining:
            host |= await asyncio.to_thread(host_info.at_rest, self._sampler)
        self._attempt.progress.steps = len(steps)
        for index, step in enumerate(steps):
            self._attempt.progress.steps_done, self._attempt.progress.check = index, step.check
            finished = _of_step(earlier, step)
            if self._attempt.is_stopped:
                break
            if any(case.ended_check for case in finished):
                continue
            # If the first check on a device finds it unusable, the others are left out.
            first, *others = (
                s for s in steps if (s.device, s.variant) == (step.device, step.variant)
            )
            so_far = _of_step([*earlier, *self._attempt.journal.report.cases], first)
            if any(shows_device_unusable(first, case) for case in so_far):
                continue
            self._dependents = [each.check for each in others if step is first]
            watches_gtt = self._installation.check(step.check).watches_gtt
            if watches_gtt and gtt_leaks.is_wanted(step, spec.cases, finished):
                await self._run_watching_gtt(spec, runtime, step, finished, host)
            else:
                await self._run_step(spec, runtime, step, finished, host)
        return await self.end_session(politely=True)

    async def _run_watching_gtt(
        self,
        spec: job_pb2.JobSpec,
        runtime: Runtime,
        step: Step,
        finished: Sequence[CaseResult],
        host: Mapping[str, Any],
    ) -> None:
        """Run a step and judge the GTT left behind. Where that can be measured, it runs alone."""
        before = await asyncio.to_thread(self._sampler.sample)
        if not (reason := gtt_leaks.why_unmeasurable(step, before)):
            await self.end_session(politely=True)
            before = await asyncio.to_thread(self._sampler.sample)
        recorded = len(self._attempt.journal.report.cases)
        await self._run_step(spec, runtime, step, finished, host)
        if not reason and not gtt_leaks.used_gpu(self._attempt.journal.report.cases[recorded:]):
            reason = "no other case of this check ran on the GPU"
            reason += " since the job resumed" if finished else ""
        if reason:
            case = gtt_leaks.skipped(reason)
        else:
            await self.end_session(politely=True)
            state_file = self._installation.state_file(gtt_leaks.FILE)
            key = f"{runtime.name} {step.device} {specs.variant_name(step.env)}"
            case = await gtt_leaks.judge(self._sampler, before, state_file, key)
        case.check, case.id = step.check, gtt_leaks.case_id(step)
        case.device, case.variant = step.device, step.variant
        if case.verdict == VERDICT_FAIL:
            case.details["rerun"] = rerun_command(
                spec, step, case, runtime, self._installation, whole_check=True
            )
        self._attempt.record(case)

    async def _run_step(
        self,
        spec: job_pb2.JobSpec,
        runtime: Runtime,
        step: Step,
        finished: Sequence[CaseResult],
        host: Mapping[str, Any],
    ) -> None:
        # ROCm reads its variables once, as it starts.
        if self._session and self._session.env != step.env:
            await self.end_session(politely=True)
        if self._stuck:
            return self._cannot_run(step, "an earlier worker is stuck in the kernel")
        stack = None
        try:
            if not self._session:
                self._session = WorkerSession(
                    spec, runtime, step.env, self._attempt, self._installation
                )
                preemption, journal = self._attempt.preemption, self._attempt.journal
                free = await asyncio.to_thread(host_info.memory_budget, self._sampler)
                budget = preemption.capped(free)
                variables = await self._session.start(
                    budget,
                    journal.path,
                    background=preemption.unattended and runtime.low_priority,
                )
                self._note_environment(spec, step, variables, budget)
            if self._host_facts and self._examines_host(step):
                fit, stack = await self._session.examine(
                    step, finished, host, self._host_facts, self._sampler.root, self._dependents
                )
            else:
                fit = await self._session.run(step, finished, host, self._dependents)
        except CannotStart as error:
            fit = False
            self._cannot_run(step, runtime.explain(error))
        self._diagnose(spec, step, stack, finished)
        journal = self._attempt.journal
        brief = step.brief and not (spec.cases or self._attempt.is_stopped)
        if fit and brief and not (finished or _of_step(journal.report.cases, step)):
            empty = CaseResult(check=step.check, device=step.device, variant=step.variant)
            journal.add(AttemptReport(empty_steps=[empty]))
        return None if fit else await self.end_session()

    def _examines_host(self, step: Step) -> bool:
        return self._installation.check(step.check).examines_host

    def _diagnose(
        self,
        spec: job_pb2.JobSpec,
        step: Step,
        stack: Stack | None,
        finished: Sequence[CaseResult],
    ) -> None:
        if self._host_facts and self._examines_host(step):
            host, provides = self._host_facts, spec.provides or specs.TORCH
            for case in as_cases.cases(host, stack, step, spec.cases, finished, provides):
                self._attempt.record(case)

    async def end_session(self, politely: bool = False) -> None:
        if session := self._session or (self._following and self._following.session):
            if politely:
                await session.leave()
            self._stuck |= not await session.worker.kill()
            self._session = None

    def _note_environment(
        self,
        spec: job_pb2.JobSpec,
        step: Step,
        variables: Mapping[str, str],
        budget: Mapping[str, Any],
    ) -> None:
        if all(
            known.variant != step.variant
            for known in self._attempt.journal.report.attempt.environments
        ):
            environment = WorkerEnvironment(variant=step.variant, variables=variables)
            # With no torch, or on the CPU, a burn-in fills host memory, within the cgroup's limit.
            has_torch = spec.provides in ("", specs.TORCH)
            sizes = filter(None, (budget["gpu_budget"] if has_torch else 0, budget["host_budget"]))
            size, on_host = int(min(sizes, default=0)), step.device == "cpu" or not has_torch
            environment.memory_budget = within_cgroup(size) if on_host else size
            self._attempt.journal.add(AttemptReport(attempt=Attempt(environments=[environment])))

    def _cannot_run(self, step: Step, message: str) -> None:
        case = untested(step.check, message)
        case.device, case.variant = step.device, step.variant
        self._attempt.record(case)


def _of_step(cases: Sequence[CaseResult], step: Step) -> list[CaseResult]:
    return [
        case
        for case in cases
        if (case.check, case.variant) == (step.check, step.variant)
        and covers(step.device, case.device)
    ]
