"""The agent as a member of a fleet: its runtimes, its job runner and its stream."""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from apufleet import __version__, specs
from apufleet.errors import InvalidInput, Unavailable
from apufleet.names import Address
from apufleet.printing.words import outcome_name, state_name
from apufleet.stacks import build_of
from apufleet.state_dirs import write_atomically
from apufleet.v1 import host_pb2, job_pb2
from apufleet.v1.agent_pb2 import AttemptKey, AttemptReport, Offer
from apufleet.v1.health_pb2 import HealthReason
from apufleet.v1.standing_pb2 import HealthRecord
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.daemon import renames
from apufleet_agent.daemon.settings import Settings
from apufleet_agent.doctor.hazards import known_to_hang
from apufleet_agent.health import faults, state, state_socket
from apufleet_agent.health.own_record import OwnRecord
from apufleet_agent.health.state import RuntimeStatus, SavedState
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.jobs.runner import JobRunner
from apufleet_agent.reports.kernel_events import EventQueue
from apufleet_agent.reports.spool import Spool
from apufleet_agent.runtimes.launchers import CannotStart
from apufleet_agent.runtimes.pid_files import PidFiles
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.runtimes.worker import Killed
from apufleet_agent.telemetry.files import MARKER, read_boot_id, read_text
from apufleet_agent.telemetry.kernel_log import KernelEvents
from apufleet_agent.timeouts import set_within

log = logging.getLogger(__name__)

# How soon an upgrade shows. A refresh costs a few stat calls, or one question to the engine.
_REFRESH_SECONDS = 60
# How long the first connection waits for fingerprints, and the last one for a final report.
_PATIENCE_SECONDS = 5
_STATE_SECONDS = 1


class FleetAgent:
    def __init__(self, settings: Settings, monitor: IdleMonitor, metrics: Address | None) -> None:
        root, state_dir, sampler = settings.root, settings.state_dir, monitor.sampler
        self._settings = settings
        self._metrics = metrics
        self._id = _agent_id(state_dir / "agent-id")
        boot_id = read_boot_id(root)
        self._pid_files = PidFiles(state_dir / "workers", boot_id)
        self._runtimes: dict[str, Runtime] = {}
        self._set_runtimes(settings.runtimes)
        spool = Spool(state_dir / "spool", boot_id)
        self._runner = JobRunner(
            self._runtimes,
            monitor,
            spool,
            self._attempt_ended,
            settings.installation,
            self._pid_files,
        )
        self._events = EventQueue(sampler.kernel_log, state_dir / "events.json", boot_id)
        self._monitor = monitor
        monitor.listeners.append(self._after_poll)
        self._told = self._runner.status()
        self._stale = asyncio.Event()
        self._gpus = sampler.sample().gpus
        self._simulated = (root / MARKER).exists()
        self._refreshed = asyncio.Event()
        saved = state.load(state_dir) or SavedState()
        catalogue = settings.installation.catalogue()
        self._record = OwnRecord(saved, settings.name, catalogue, spool.journals)
        self._stacks: dict[str, RuntimeStatus] = {}
        self._faults = saved.faults if saved.faults.boot_id == boot_id else faults.Faults(boot_id)
        self._on_disk: SavedState | None = saved
        self._log_seen: KernelEvents | None = None
        self._beat = self._log_time = 0.0
        self._attempts = {outcome_name(each): 0 for each in job_pb2.AttemptOutcome.values() if each}
        # gRPC takes a third of the agent's memory, which a plain exporter can do without.
        from apufleet_agent.daemon.credentials import Credentials
        from apufleet_agent.daemon.stream import CollectorStream

        credentials = Credentials(settings.access, settings.name, state_dir)
        self._stream = CollectorStream(
            settings.collectors,
            credentials,
            self._id,
            self._describe,
            self._runner,
            self._events,
            self._record_came,
            _instance(state_dir, boot_id),
            self._harm_disproved,
            self._renamed,
        )
        self._poll_health()

    @property
    def saved_state(self) -> SavedState:
        """The agent's present state. Safe to read from the exporter's threads."""
        running, journals = self._runner.running, list(self._runner.spool.journals.values())
        spooled = [journal for journal in journals if journal.ended]
        host_state, reason = self._monitor.state()
        return msgspec.structs.replace(
            self._lasting_state,
            pid=os.getpid(),
            beat=self._beat,
            log_time=self._log_time,
            state=state_name(host_state),
            state_reason=reason,
            collector=str(self._stream.address),
            connected=self._stream.connected,
            running_job=running.key.job_id if running else "",
            spooled_reports=len(spooled),
            spooled_bytes=sum(journal.size for journal in spooled),
            attempts=dict(self._attempts),
        )

    @property
    def _lasting_state(self) -> SavedState:
        return msgspec.structs.replace(
            self._record.saved,
            runtimes=self._stacks,
            faults=self._faults,
            attention=self._pid_files.attention,
        )

    def reload(self) -> None:
        """Take the runtimes from the config file anew. A running job keeps the one that it has."""
        try:
            self._set_runtimes(self._settings.reread_runtimes())
        except InvalidInput as error:
            log.error("keeping the old runtimes: %s", error)
            return
        log.info("read the runtimes again: %s", ", ".join(self._runtimes))
        self._stale.set()

    def _set_runtimes(self, configs: Mapping[str, RuntimeConfig]) -> None:
        old, cache = dict(self._runtimes), self._settings.state_dir / "cache"
        # In place, since the runner shares the mapping.
        self._runtimes.clear()
        for name, config in configs.items():
            unchanged = name in old and old[name].launcher.config == config
            self._runtimes[name] = (
                old[name]
                if unchanged
                else Runtime(
                    name,
                    config,
                    self._settings.root,
                    cache,
                    self._id,
                    self._pid_files,
                    self._settings.low_priority,
                )
            )

    def _after_poll(self) -> None:
        for journal in self._runner.spool.journals.values():
            journal.catch_up()
        if (status := self._runner.status()) != self._told:
            self._told = status
            self._runner.changed.set()

    def _attempt_ended(self, offer: Offer, report: AttemptReport) -> None:
        self._attempts[outcome_name(report.attempt.outcome)] += 1
        self._record.catch_up(self._runner.spool.journals)
        self._faults = faults.after_attempt(self._faults, offer, report)
        self._poll_health()
        self._save(self.saved_state)

    def _record_came(self, record: HealthRecord) -> None:
        # It knows nothing of a report that is on its way, and another will follow that.
        if not any(journal.ended for journal in self._runner.spool.due().values()):
            self._record.catch_up(self._runner.spool.journals)
            self._record.replace(record)
            self._poll_health()
            self._save(self.saved_state)

    def _harm_disproved(self, key: AttemptKey) -> None:
        self._record.withdraw_power_loss(key.job_id)
        self._poll_health()
        self._save(self.saved_state)

    def _renamed(self, name: str) -> None:
        log.info("the collector has renamed this host to %s", name)
        renames.note(self._settings.state_dir, self._record.saved.host, name)
        self._record.rename(name)
        self._poll_health()
        self._save(self.saved_state)

    def _save(self, current: SavedState) -> None:
        if current != self._on_disk and state.save(self._settings.state_dir, current):
            self._on_disk = current
        elif self._on_disk and self._on_disk.record != current.record:
            state.discard(self._settings.state_dir)
            self._on_disk = None

    def _poll_health(self) -> None:
        self._note_stacks()
        kernel_log, before = self._monitor.sampler.kernel_log, self._faults
        if (events := kernel_log.read()) is None:
            # With no GPU, there is no fault to miss.
            blind = kernel_log.problem if self._gpus else ""
            self._faults = msgspec.structs.replace(before, blind=blind)
        elif events is not self._log_seen:
            self._faults = faults.after_log(before, events)
        self._log_seen = events
        if self._faults != before or time.monotonic() - self._beat >= state.BEAT_SECONDS:
            self._beat, self._log_time = time.monotonic(), kernel_log.now()
        self._record.follow_clock()
        reasons = self._lasting_state.own_reasons(self._record.now(), kernel_log.now())
        # A fault's time comes from two clocks, and so wavers.
        if list(map(_gist, reasons)) != list(map(_gist, self._runner.reasons)):
            self._runner.reasons = reasons
            self._runner.changed.set()

    def _note_stacks(self) -> None:
        described = {name: runtime.description for name, runtime in self._runtimes.items()}
        catalogue = self._settings.installation.catalogue()
        self._stacks = {
            name: RuntimeStatus(
                device=each.device,
                build=build_of(each.fingerprint.components),
                problem=each.problem,
                device_named=each.device_named,
                lacks=specs.lacking(catalogue, each.provides),
                trial=each.trial,
            )
            for name, each in described.items()
        }

    async def _keep_state(self) -> None:
        tried = None
        try:
            while True:
                self._poll_health()
                if (current := self.saved_state) != tried:
                    self._save(tried := current)
                await asyncio.sleep(_STATE_SECONDS)
        finally:
            self._save(self._lasting_state)

    async def serve(self, stopping: asyncio.Event) -> None:
        stream = self._stream

        async def connect() -> None:
            for runtime in self._runtimes.values():
                with contextlib.suppress(CannotStart):
                    await runtime.launcher.remove_leftovers()
            tasks.append(group.create_task(self._keep_fresh()))
            await set_within(self._refreshed, _PATIENCE_SECONDS)
            await stream.run()

        answering = state_socket.serving(self._settings.state_dir, lambda: self.saved_state)
        async with answering, asyncio.TaskGroup() as group:
            tasks = [group.create_task(connect()), group.create_task(self._keep_state())]
            tasks.append(group.create_task(self._events.run(self._runner.changed.set)))
            await stopping.wait()
            await self._runner.close()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    while stream.connected and self._runner.spool.due():  # noqa: ASYNC110
                        await asyncio.sleep(0.02)
            for task in tasks:
                task.cancel()

    async def _keep_fresh(self) -> None:
        # An upgrade should be known by the time that the host has settled after it.
        pause = min(max(self._monitor.limits.settle / 2, 1), _REFRESH_SECONDS)
        while True:
            # During a job, this would disturb its timings. Beside a stuck worker, it may add one.
            if self._runner.running or (self._pid_files.attention and self._refreshed.is_set()):
                await asyncio.sleep(1)
                continue
            self._stale.clear()
            runtimes, sampler = list(self._runtimes.values()), self._monitor.sampler
            await asyncio.gather(*map(_refresh, runtimes))
            self._note_stacks()
            self._gpus = (await asyncio.to_thread(sampler.sample)).gpus
            hangs = {}
            for runtime in runtimes:
                components = runtime.description.fingerprint.components
                if evidence := await asyncio.to_thread(known_to_hang, sampler, components):
                    hangs[runtime.name] = evidence
            self._runner.hangs = hangs
            self._refreshed.set()
            self._runner.changed.set()
            await set_within(self._stale, pause)

    def _describe(self) -> host_pb2.Host:
        return host_pb2.Host(
            name=self._record.saved.host,
            labels=self._settings.labels,
            agent_version=__version__,
            gpus=[
                host_pb2.Gpu(pci=gpu.pci, gfx_target=gpu.gfx_target, name=gpu.name)
                for gpu in self._gpus
            ],
            runtimes=[runtime.description for runtime in self._runtimes.values()],
            metrics_address=str(self._metrics or ""),
            simulated=self._simulated,
        )


async def _refresh(runtime: Runtime) -> None:
    # The last description is kept until the next try.
    with contextlib.suppress(Killed):
        await runtime.refresh()


def _gist(reason: HealthReason) -> tuple[str, str, str]:
    return reason.kind, reason.cause, reason.detail


def _instance(state_dir: Path, boot_id: str) -> str:
    """Name this state directory in this boot. A copy of it, here or on a clone, has another."""
    found = state_dir.stat()
    return f"{boot_id}/{found.st_dev}/{found.st_ino}"


def _agent_id(path: Path) -> str:
    if known := read_text(path):
        return known
    fresh = secrets.token_hex(16)
    try:
        write_atomically(path, fresh.encode())
    except OSError as error:
        raise Unavailable(f"cannot write {path}: {error.strerror}") from None
    return fresh
