"""`apufleet-agent run`: a job on this host, with no daemon and no collector."""

import asyncio
import secrets
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from apufleet import specs, verdicts
from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptKey, AttemptReport, Offer
from apufleet.v1.job_pb2 import Job, JobSpec
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL
from apufleet_agent.config.installation import Installation
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.idleness.thresholds import load_thresholds
from apufleet_agent.jobs.attempt import AttemptRun
from apufleet_agent.reports.journal import Journal
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.telemetry.sampler import Sampler

_RETRIES = 5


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
        # It yields to nobody, but its timings are marked, and it stops for heat.
        self._monitor = IdleMonitor(Sampler(root), load_thresholds(config, settle=0))
        self._digest = ""

    async def run(self, show: Callable[[Job], None]) -> Job:
        """An interrupt cancels the job, and what it found so far is still returned."""
        job = self._job
        await self._monitor.poll()
        watching = asyncio.create_task(self._monitor.run())
        try:
            while job.state == job_pb2.JOB_STATE_RUNNING:
                await self._attempt(show)
                self._settle()
        finally:
            watching.cancel()
        job.ended_at.GetCurrentTime()
        job.ClearField("progress")
        job.tally.CopyFrom(verdicts.tally(case.verdict for case in job.cases))
        return job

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
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(
                number, run.stop, job_pb2.ATTEMPT_OUTCOME_CANCELLED, "interrupted"
            )
        self._absorb(await run.run())

    def _absorb(self, report: AttemptReport) -> None:
        job = self._job
        job.attempts[-1].MergeFrom(report.attempt)
        job.attempts[-1].ended_at.GetCurrentTime()
        if (digest := report.attempt.fingerprint.digest) and digest != self._digest:
            job.superseded_cases.extend(job.cases)
            del job.cases[:]
            self._digest = digest
        job.cases.extend(report.cases)

    def _settle(self) -> None:
        job = self._job
        last = job.attempts[-1]
        losses = sum(attempt.outcome == job_pb2.ATTEMPT_OUTCOME_LOST for attempt in job.attempts)
        lost = last.outcome == job_pb2.ATTEMPT_OUTCOME_LOST
        too_hot = (
            last.outcome == job_pb2.ATTEMPT_OUTCOME_YIELDED and self._monitor.judgement.too_hot
        )
        yielded = last.outcome == job_pb2.ATTEMPT_OUTCOME_YIELDED and not too_hot
        if yielded or (lost and losses <= _RETRIES):
            return
        cancelled = last.outcome == job_pb2.ATTEMPT_OUTCOME_CANCELLED
        job.state = job_pb2.JOB_STATE_CANCELLED if cancelled else job_pb2.JOB_STATE_FINISHED
        job.verdict, job.reason = verdicts.judge(job.cases)
        if (lost or cancelled or too_hot) and job.verdict != VERDICT_FAIL:
            job.verdict = VERDICT_ERROR
            job.reason = f"lost {losses} times; {last.reason}" if lost else last.reason
