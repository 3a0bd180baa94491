"""What the agent's sampling during a run does to a benchmark's best time.

The sampling runs in a process of its own, as it does beside a worker, and is stopped and continued
between rounds. It is all that the agent reads during a job, the watch for other work included.
"""

import asyncio
import multiprocessing
import os
import shutil
import signal
import statistics
import time

from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.idleness.thresholds import Thresholds
from apufleet_agent.jobs.run_telemetry import Meter
from apufleet_agent.simulation import SimulatedHost
from apufleet_agent.telemetry.sampler import Sampler
from tests.benchmarks.figures import cpu_seconds
from tests.support.waiting import wait_for

PAIRS = 40
PARAMS = {"sizes": "512", "dtypes": "fp32", "steps": "20"}


def sample(root, count):
    async def forever():
        monitor = IdleMonitor(Sampler(root), Thresholds())
        meter = Meter(monitor)

        def note():
            meter.note()
            count.value = telemetry.samples if (telemetry := meter.whole()) else 0

        with monitor.job(on_gpu=True, listener=note):
            await monitor.run()

    asyncio.run(forever())


def run(fleet, report):
    # Here, so that the sampling process imports no torch.
    from tests.support.trials import cases_of, measured, plan_for, run_case

    host = SimulatedHost(fleet.directory / "root")
    shutil.rmtree(host.root / "proc")
    (host.root / "proc").symlink_to("/proc")
    case_id = next(iter(cases_of("matmul", plan_for("matmul", PARAMS))))
    context = multiprocessing.get_context("spawn")
    count = context.RawValue("i")
    (agent := context.Process(target=sample, args=(host.root, count))).start()
    best, seconds = {True: [], False: []}, 0
    try:
        wait_for(lambda: count.value, "the first sample")
        run_case(case_id, PARAMS)
        samples, cpu = count.value, cpu_seconds(agent.pid)
        for pair in range(PAIRS):
            # Each goes first in turn, so that drift favours neither.
            for sampling in (True, False) if pair % 2 else (False, True):
                os.kill(agent.pid, signal.SIGCONT if sampling else signal.SIGSTOP)
                started = time.monotonic()
                best[sampling].append(measured(run_case(case_id, PARAMS))["best_time"])
                seconds += (time.monotonic() - started) * sampling
        samples, cpu = count.value - samples, cpu_seconds(agent.pid) - cpu
    finally:
        agent.kill()
        agent.join()
    report.add("samples a second while sampling", samples / seconds, "Hz", at_least=4.5)
    report.add("the sampling's share of a core", 100 * cpu / seconds, "%")
    for name, sampling in (("with", True), ("without", False)):
        report.add(f"{case_id}: best time {name} sampling", min(best[sampling]) * 1000, "ms")
    ratio = statistics.median(on / off for on, off in zip(best[True], best[False], strict=True))
    name = f"best times with and without differ by, median of {PAIRS} pairs"
    report.add(name, 100 * abs(ratio - 1), "%", at_most=1)
