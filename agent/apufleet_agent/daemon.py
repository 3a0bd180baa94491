"""`apufleet-agent serve`: the exporter, and with a collector, the link and the job runner."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest

from apufleet import __version__
from apufleet.errors import Unavailable
from apufleet.names import Address
from apufleet.state_dirs import exclusive
from apufleet.v1 import host_pb2
from apufleet_agent import exporter
from apufleet_agent.config import RuntimeConfig
from apufleet_agent.jobs.desk import Desk
from apufleet_agent.jobs.launchers import CannotStart
from apufleet_agent.jobs.runtimes import Runtime
from apufleet_agent.jobs.spool import Spool
from apufleet_agent.jobs.workers import Killed
from apufleet_agent.metrics import HostMetrics
from apufleet_agent.simulation import MARKER
from apufleet_agent.telemetry.files import read_text
from apufleet_agent.telemetry.gpus import find_gpus
from apufleet_agent.telemetry.sampler import Sampler

log = logging.getLogger(__name__)

# How soon an upgrade shows. Looking costs a few stat calls, or one question to the engine.
_REFRESH_SECONDS = 60
# How long the first connection waits for fingerprints, and the last one for a final report.
_PATIENCE_SECONDS = 5


@dataclass(frozen=True)
class Settings:
    name: str
    labels: Mapping[str, str]
    collector: Address | None
    listen: Address
    state_dir: Path
    root: Path
    runtimes: Mapping[str, RuntimeConfig]


async def serve(settings: Settings) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    sampler = Sampler(settings.root)
    registry = CollectorRegistry()
    registry.register(HostMetrics(sampler))
    with contextlib.ExitStack() as stack:
        if settings.collector:
            stack.enter_context(exclusive(settings.state_dir / "agent.lock", "agent"))
        address = stack.enter_context(
            exporter.serving(settings.listen, lambda: generate_latest(registry))
        )
        gpus = ", ".join(f"{gpu.name} at {gpu.pci}" for gpu in find_gpus(settings.root))
        log.info("found %s", gpus or "no amdgpu device, so there are no GPU metrics")
        log.info("serving metrics on http://%s/metrics", address)
        if settings.collector:
            await _Member(settings, sampler, address).serve(settings.collector, stopping)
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
        self._desk = Desk(self._runtimes, sampler, Spool(state / "spool", boot_id))
        self._gpus = find_gpus(root)
        self._simulated = (root / MARKER).exists()
        self._refreshed = asyncio.Event()

    async def serve(self, collector: Address, stopping: asyncio.Event) -> None:
        # gRPC takes a third of the agent's memory, which a plain exporter can do without.
        from apufleet_agent.link import Link

        link = Link(collector, self._id, self._describe, self._desk)

        async def connect() -> None:
            for runtime in self._runtimes.values():
                with contextlib.suppress(CannotStart):
                    await runtime.launcher.remove_leftovers()
            tasks.append(group.create_task(self._keep_fresh()))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._refreshed.wait(), _PATIENCE_SECONDS)
            await link.run()

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(connect())]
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
                self._gpus = await asyncio.to_thread(find_gpus, self._settings.root)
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
