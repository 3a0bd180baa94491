"""`apufleet-agent serve`: the exporter, and with a collector, the link and the job runner."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from apufleet import __version__
from apufleet.errors import Unavailable
from apufleet.names import Address
from apufleet.state_dirs import exclusive
from apufleet.v1 import host_pb2, job_pb2
from apufleet.v1.agent_pb2 import AttemptReport, Offer
from apufleet_agent import exporter, standing
from apufleet_agent.config import RuntimeConfig
from apufleet_agent.events import EventQueue
from apufleet_agent.installation import Installation
from apufleet_agent.jobs.desk import Desk, outcome_name
from apufleet_agent.jobs.launchers import CannotStart
from apufleet_agent.jobs.runtimes import Runtime
from apufleet_agent.jobs.spool import Spool
from apufleet_agent.jobs.workers import Killed
from apufleet_agent.metrics.agent import agent_series
from apufleet_agent.metrics.families import render
from apufleet_agent.metrics.host import host_series
from apufleet_agent.simulation import MARKER
from apufleet_agent.standing import Standing
from apufleet_agent.telemetry.files import read_text
from apufleet_agent.telemetry.sampler import Sampler

log = logging.getLogger(__name__)

# How soon an upgrade shows. Looking costs a few stat calls, or one question to the engine.
_REFRESH_SECONDS = 60
# How long the first connection waits for fingerprints, and the last one for a final report.
_PATIENCE_SECONDS = 5
_STANDING_SECONDS = 1


@dataclass(frozen=True)
class Settings:
    name: str
    labels: Mapping[str, str]
    collector: Address | None
    listen: Address
    state_dir: Path
    root: Path
    runtimes: Mapping[str, RuntimeConfig]
    installation: Installation


async def serve(settings: Settings) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    sampler = Sampler(settings.root)
    member: _Member | None = None

    def metrics() -> bytes:
        own = agent_series(member.standing if member else None)
        return render([*host_series(sampler.sample()), *own])

    with contextlib.ExitStack() as stack:
        if settings.collector:
            stack.enter_context(exclusive(settings.state_dir / "agent.lock", "agent"))
        for gpu in sampler.sample().gpus:
            log.info("found %s at %s", gpu.name, gpu.pci)
        address = stack.enter_context(exporter.serving(settings.listen, metrics))
        member = _Member(settings, sampler, address) if settings.collector else None
        log.info("serving metrics on http://%s/metrics", address)
        if member and settings.collector:
            await member.serve(settings.collector, stopping)
        else:
            log.info("no --collector is given, so this agent only exports metrics")
            await stopping.wait()
    log.info("stopped")


class _Member:
    """The agent as a member of a fleet."""

    def __init__(self, settings: Settings, sampler: Sampler, metrics: Address) -> None:
        root, state = settings.root, settings.state_dir
        self._settings = settings
        self._metrics = metrics
        self._id = _agent_id(state / "agent-id")
        self._runtimes = {
            name: Runtime(name, config, root, state / "cache", self._id)
            for name, config in settings.runtimes.items()
        }
        boot_id = read_text(root / "proc/sys/kernel/random/boot_id")
        spool = Spool(state / "spool", boot_id)
        self._desk = Desk(
            self._runtimes, sampler, spool, self._attempt_ended, settings.installation
        )
        self._events = EventQueue(sampler.kernel_log, state / "events.json", boot_id)
        self._sampler = sampler
        self._gpus = sampler.sample().gpus
        self._simulated = (root / MARKER).exists()
        self._refreshed = asyncio.Event()
        self._checks = (standing.load(state) or Standing()).checks
        self._attempts = {outcome_name(each): 0 for each in job_pb2.AttemptOutcome.values() if each}
        self._is_connected: Callable[[], bool] = lambda: False

    @property
    def standing(self) -> Standing:
        """Safe to read from the exporter's threads."""
        running, journals = self._desk.running, list(self._desk.spool.journals.values())
        spooled = [journal for journal in journals if journal.ended]
        return Standing(
            checks=self._checks,
            pid=os.getpid(),
            collector=str(self._settings.collector),
            connected=self._is_connected(),
            running_job=running.key.job_id if running else "",
            spooled_reports=len(spooled),
            spooled_bytes=sum(journal.size for journal in spooled),
            attempts=dict(self._attempts),
        )

    def _attempt_ended(self, offer: Offer, report: AttemptReport) -> None:
        self._attempts[outcome_name(report.attempt.outcome)] += 1
        installation = self._settings.installation
        self._checks = standing.after_attempt(
            self._checks, offer, report, time.time(), installation
        )
        standing.save(self._settings.state_dir, self.standing)

    async def _keep_standing(self) -> None:
        saved = None
        try:
            while True:
                if (current := self.standing) != saved:
                    standing.save(self._settings.state_dir, saved := current)
                await asyncio.sleep(_STANDING_SECONDS)
        finally:
            standing.save(self._settings.state_dir, Standing(checks=self._checks))

    async def serve(self, collector: Address, stopping: asyncio.Event) -> None:
        # gRPC takes a third of the agent's memory, which a plain exporter can do without.
        from apufleet_agent.link import Link

        link = Link(collector, self._id, self._describe, self._desk, self._events)
        self._is_connected = lambda: link.connected

        async def connect() -> None:
            for runtime in self._runtimes.values():
                with contextlib.suppress(CannotStart):
                    await runtime.launcher.remove_leftovers()
            tasks.append(group.create_task(self._keep_fresh()))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._refreshed.wait(), _PATIENCE_SECONDS)
            await link.run()

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(connect()), group.create_task(self._keep_standing())]
            tasks.append(group.create_task(self._events.run(self._desk.changed.set)))
            await stopping.wait()
            await self._desk.close()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    while link.connected and self._desk.spool.journals:  # noqa: ASYNC110
                        await asyncio.sleep(0.02)
            for task in tasks:
                task.cancel()

    async def _keep_fresh(self) -> None:
        while True:
            # During a job, this would disturb its timings.
            if not self._desk.running:
                await asyncio.gather(*map(_refresh, self._runtimes.values()))
                self._gpus = (await asyncio.to_thread(self._sampler.sample)).gpus
                self._refreshed.set()
                self._desk.changed.set()
            await asyncio.sleep(_REFRESH_SECONDS)

    def _describe(self) -> host_pb2.Host:
        return host_pb2.Host(
            name=self._settings.name,
            labels=self._settings.labels,
            agent_version=__version__,
            gpus=[
                host_pb2.Gpu(pci=gpu.pci, gfx_target=gpu.gfx_target, name=gpu.name)
                for gpu in self._gpus
            ],
            runtimes=[runtime.description for runtime in self._runtimes.values()],
            metrics_address=str(self._metrics),
            simulated=self._simulated,
        )


async def _refresh(runtime: Runtime) -> None:
    # The last description stands until the next try.
    with contextlib.suppress(Killed):
        await runtime.refresh()


def _agent_id(path: Path) -> str:
    if known := read_text(path):
        return known
    try:
        with path.open("w") as file:
            file.write(fresh := secrets.token_hex(16))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise Unavailable(f"cannot write {path}: {error.strerror}") from None
    return fresh
