"""`apufleet-agent serve`: the exporter, the idle monitor, and the way into a fleet."""

import asyncio
import contextlib
import logging
import signal

from apufleet import systemd
from apufleet.heaps import share_heaps
from apufleet.printing.words import state_name
from apufleet.state_dirs import exclusive
from apufleet_agent.daemon.fleet_agent import FleetAgent
from apufleet_agent.daemon.settings import Settings
from apufleet_agent.holds.files import Holds
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.metrics import server
from apufleet_agent.metrics.agent import agent_series
from apufleet_agent.metrics.families import render
from apufleet_agent.metrics.host import host_series
from apufleet_agent.telemetry.sampler import Sampler

log = logging.getLogger(__name__)


async def run(settings: Settings) -> None:
    share_heaps()
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    agent: FleetAgent | None = None
    loop.add_signal_handler(signal.SIGHUP, lambda: agent.reload() if agent else None)
    sampler = Sampler(settings.root)

    def metrics() -> bytes:
        own = agent_series(state_name(monitor.state()[0]), agent.saved_state if agent else None)
        return render([*host_series(sampler.sample()), *own])

    with contextlib.ExitStack() as stack:
        if settings.collectors:
            stack.enter_context(exclusive(settings.state_dir / "agent.lock", "agent"))
        # A plain exporter writes nothing, and has no work to be held off.
        holds = Holds(settings.state_dir) if settings.collectors else None
        monitor = IdleMonitor(sampler, settings.limits, holds, settings.services)
        for gpu in sampler.sample().gpus:
            log.info("found %s at %s", gpu.name, gpu.pci)
        await monitor.poll()
        address = settings.listen and stack.enter_context(server.serving(settings.listen, metrics))
        agent = FleetAgent(settings, monitor, address) if settings.collectors else None
        if address:
            log.info("serving metrics on http://%s/metrics", address)
        # Without waiting for a collector, whose absence must not hold up a boot.
        systemd.notify("READY=1")
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(monitor.run()), group.create_task(settings.services.run())]
            if agent:
                await agent.serve(stopping)
            else:
                log.info("no --collector is given, so this agent only exports metrics")
                await stopping.wait()
            for task in tasks:
                task.cancel()
    log.info("stopped")
