"""`apufleet-agent run`: jobs on this host, with no daemon and no collector."""

import asyncio
import secrets
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from apufleet import case_ids, specs, verdicts
from apufleet.policy import check_runs, job_state, noise
from apufleet.policy.comparison import is_timed, key_of
from apufleet.printing.burn_in import is_burn_in
from apufleet.printing.words import counted, outcome_name
from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptKey, AttemptReport, Offer
from apufleet.v1.job_pb2 import Job, JobSpec
from apufleet.v1.result_pb2 import (
    CONDITIONS_DISTURBED,
    VERDICT_ERROR,
    VERDICT_FAIL,
    VERDICT_UNSPECIFIED,
    CaseResult,
)
from apufleet_agent.config.installation import Installation
from apufleet_agent.config.origins import origin_of
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.health.run_record import EndedRun
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.idleness.thresholds import load_thresholds
from apufleet_agent.jobs import kept_runs
from apufleet_agent.jobs.attempt import AttemptRun
from apufleet_agent.reports.journal import Journal
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.telemetry.sampler import Sampler

_INTERRUPTED = "interrupted"
# A speed that seems slower is timed again, since some timings have two levels, from one process to
# the next. The retimings beyond the least number must begin within these seconds.
_LEAST_RETIMINGS, _MOST_RETIMINGS, _RETIMING_SECONDS = 3, 8, 60
# A loss in more cases than these is no chance.
_MOST_RETIMED = 12


def jobs_for(
    spec: JobSpec,
    host: str,
    configs: Mapping[str, RuntimeConfig],
    root: Path,
    state: Path,
    config: tuple[Path, Mapping[str, Any]] | None,
) -> list["LocalJob"]:
    """Make the jobs that a spec calls for, or raise InvalidInput."""
    described = [
        Runtime(name, each, root, state / "cache", "").description for name, each in configs.items()
    ]
    resolved = specs.resolve_each(spec, Installation.load(config, state).catalogue(), described)
    return [LocalJob(each, host, configs, root, state, config) for each in resolved]


async def run_in_turn(
    jobs: Sequence["LocalJob"], show: Callable[[Job], None], warn: Callable[[str], None]
) -> list[Job]:
    """Run and keep each job. An interrupt cancels the unended ones, but not their results."""

    def interrupt() -> None:
        for each in jobs:
            each.interrupt()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, interrupt)
    ended = []
    for each in jobs:
        ended.append(await each.run(show))
        for problem in () if each.job.spec.HasField("follow_up") else each.keep():
            warn(problem)
        if len(jobs) > 1:
            show(ended[-1])
    return ended


class LocalJob:
    def __init__(
        self,
        spec: JobSpec,
        host: str,
        configs: Mapping[str, RuntimeConfig],
        root: Path,
        state: Path,
        config: tuple[Path, Mapping[str, Any]] | None = None,
    ) -> None:
        """Raise InvalidInput for a job that this host cannot run."""
        self._installation = Installation.load(config, state)
        job_id = secrets.token_hex(8)
        self._runtimes = {
            name: Runtime(name, each, root, state / "cache", job_id)
            for name, each in configs.items()
        }
        described = [runtime.description for runtime in self._runtimes.values()]
        spec = specs.resolve(spec, self._installation.catalogue(), described)
        self._job = Job(id=job_id, host=host, spec=spec, state=job_pb2.JOB_STATE_RUNNING, now=True)
        self._job.created_at.GetCurrentTime()
        # A local job yields to nobody, but its timings are marked, and it stops for heat.
        self._monitor = IdleMonitor(Sampler(root), load_thresholds(config, settle=0))
        self._state = state
        self._origin = origin_of(spec.runtime, configs[spec.runtime], config)
        # As for `serve`, the config's own `device` is that of runtimes that name none.
        usual = str(config[1].get("device", "")) if config else ""
        self._device = configs[spec.runtime].device or (usual if usual in spec.devices else "")
        self._reports: list[tuple[Offer, AttemptReport]] = []
        self._digest = ""
        self._problems: list[str] = []
        self._running: AttemptRun | None = None
        self._interrupted = False

    @property
    def job(self) -> Job:
        return self._job

    def interrupt(self) -> None:
        self._interrupted = True
        if self._running:
            self._running.stop(job_pb2.ATTEMPT_OUTCOME_CANCELLED, _INTERRUPTED)

    async def run(self, show: Callable[[Job], None]) -> Job:
        """Run the job to its end."""
        job = self._job
        await self._monitor.poll()
        watching = asyncio.create_task(self._monitor.run())
        try:
            if self._interrupted:
                job.state, job.verdict = job_pb2.JOB_STATE_CANCELLED, VERDICT_ERROR
                job.reason = _INTERRUPTED
            await self._run_to_end(show)
            until = time.monotonic() + _RETIMING_SECONDS
            for done in range(_MOST_RETIMINGS):
                has_time = done < _LEAST_RETIMINGS or time.monotonic() < until
                if not (has_time and 0 < len(slower := self._slower()) <= _MOST_RETIMED):
                    break
                await self._time_again(slower, show)
        finally:
            watching.cancel()
        job.ended_at.GetCurrentTime()
        job.ClearField("progress")
        job.tally.CopyFrom(verdicts.tally(case.verdict for case in job.cases))
        return job

    def keep(self) -> list[str]:
        """Compare the ended job with the earlier ones and store it. Return any problems."""
        ended = EndedRun(
            self._job,
            self._origin,
            self._runtimes[self._job.spec.runtime],
            self._device,
            self._installation.catalogue(),
            self._reports,
            self._monitor.sampler.kernel_log.read(),
        )
        try:
            return self._problems + kept_runs.keep(self._state, ended)
        except Exception as error:
            # Nothing that an earlier run has left may cost this one its result.
            return [f"This run is not kept, for an internal error: {error!r}"]

    async def _run_to_end(self, show: Callable[[Job], None]) -> None:
        while self._job.state == job_pb2.JOB_STATE_RUNNING:
            await self._attempt(show)
            self._update_state()

    def _slower(self) -> set[tuple[str, str, str]]:
        """Return the cases that are worth timing again. After a burn-in, none would be cold."""
        job, catalogue = self._job, self._installation.catalogue()
        is_whole = self._reports and check_runs.ran_to_its_end(self._reports[-1][1].attempt)
        if (
            self._interrupted
            or not is_whole
            or is_burn_in(job)
            # An error of the job as a whole, such as running out of time.
            or any(not case.device and case.verdict == VERDICT_ERROR for case in job.cases)
            or not any(map(is_timed, job.cases))
        ):
            return set()
        try:
            found = kept_runs.slower(self._state, job, self._origin, catalogue, self._problems)
        except Exception:
            # `keep` meets the same error, and tells of it.
            return set()
        ended = {case.check for case in job.cases if case.ended_check}
        return {key_of(case) for case in found if case.check not in ended}

    async def _time_again(
        self, slower: set[tuple[str, str, str]], show: Callable[[Job], None]
    ) -> None:
        """Resume the job in a fresh worker without these results, and keep the better of each."""
        job, digest, reported = self._job, self._digest, len(self._reports)
        first = {key_of(case): case for case in Job(cases=job.cases).cases}
        del job.cases[:]
        job.cases.extend(case for key, case in first.items() if key not in slower)
        job.state = job_pb2.JOB_STATE_RUNNING
        await self._run_to_end(show)
        if digest != self._digest:
            return
        last = job.attempts[-1]
        last.reason = last.reason or f"to time {counted(len(slower), 'slower speed')} again"
        merged = dict(first)
        for case in Job(cases=job.cases).cases:
            old = first.get(key_of(case))
            if case.verdict == VERDICT_FAIL or (old and _is_better(case, old)):
                merged[key_of(case)] = case
        del job.cases[:]
        job.cases.extend(merged.values())
        # The host's health goes by the reports, and must agree with the job. It takes a stage that
        # a report does not name to have gone well.
        stages = [key for key, case in merged.items() if case_ids.is_stage(case.id)]
        for _, report in self._reports[reported:]:
            keys = dict.fromkeys([*map(key_of, report.cases), *stages])
            del report.cases[:]
            report.cases.extend(merged[key] for key in keys if key in merged)
        # Every case has its result, even if this attempt was cut short.
        if not last.HasField("harm"):
            job.state = job_pb2.JOB_STATE_FINISHED
            job.verdict, job.reason = verdicts.judge(job.cases)

    async def _attempt(self, show: Callable[[Job], None]) -> None:
        job = self._job
        key = AttemptKey(job_id=job.id, number=len(job.attempts) + 1)
        offer = Offer(
            key=key, spec=job.spec, finished=job.cases, fingerprint_digest=self._digest, now=True
        )
        offer.limit.FromSeconds(round(specs.time_limit(job.spec, self._installation.catalogue())))
        job.attempts.add(number=key.number).started_at.GetCurrentTime()

        def on_progress() -> None:
            job.progress.CopyFrom(run.progress)
            show(job)

        run = AttemptRun(
            offer,
            self._runtimes,
            self._monitor,
            Journal(key),
            on_progress,
            installation=self._installation,
        )
        self._running = run
        self._absorb(report := await run.run())
        self._reports.append((offer, report))
        self._running = None

    def _absorb(self, report: AttemptReport) -> None:
        job = self._job
        job.attempts[-1].MergeFrom(report.attempt)
        job.attempts[-1].ended_at.GetCurrentTime()
        if (digest := report.attempt.fingerprint.digest) and digest != self._digest:
            job.superseded_cases.extend(job.cases)
            del job.cases[:]
            self._digest = digest
        job.cases.extend(report.cases)

    def _update_state(self) -> None:
        job, last = self._job, self._job.attempts[-1]
        outcome, state = outcome_name(last.outcome), "running"
        if outcome == "cancelled":
            state = "cancelled"
        elif outcome == "yielded" and self._monitor.judgement.too_hot:
            # A person is waiting, so the job does not wait for the host to cool.
            state = "finished"
        attempts = [
            job_state.Attempted(a.number, outcome_name(a.outcome), a.reason, a.harm.reason or None)
            for a in job.attempts
        ]
        failed = any(case.verdict == VERDICT_FAIL for case in job.cases)
        before = job_state.Resolution(state, VERDICT_UNSPECIFIED, last.reason)
        state, verdict, reason = job_state.decide(before, attempts, failed, lambda: job.cases)
        if state == "queued":
            return
        if outcome == "lost" and verdict != VERDICT_FAIL:
            reason = f"lost {sum(each.outcome == 'lost' for each in attempts)} times; {last.reason}"
        job.state = job_pb2.JobState.Value(f"JOB_STATE_{state.upper()}")
        job.verdict, job.reason = verdict, reason


def _is_better(timing: CaseResult, than: CaseResult) -> bool:
    is_sound = is_timed(timing) and is_timed(than) and timing.conditions != CONDITIONS_DISTURBED
    return is_sound and timing.definition == than.definition and noise.step(than, timing) > 0
