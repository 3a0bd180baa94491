"""Real workers on a built host whose sensors change while they run."""

import asyncio
import threading

import pytest

from apufleet.v1 import job_pb2, result_pb2
from apufleet.v1.agent_pb2 import AttemptKey, Offer
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.idleness.thresholds import Thresholds
from apufleet_agent.jobs.attempt import AttemptRun
from apufleet_agent.reports.spool import Spool
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.simulation import SimulatedHost
from apufleet_agent.telemetry.sampler import Sampler
from tests.support.light_runtime import LightPython
from tests.support.local_runs import run_locally
from tests.support.planted import PlantedPython

PARAMS = {"sizes": "8,16", "dtypes": "fp32", "steps": "10"}
# So that ten timed calls outlast several samples.
SLOW = "before('mm', lambda: time.sleep(0.08), lambda a, *_: len(a) == 8)\n"


def test_a_local_run_under_contention_is_measured_and_marked(tmp_path):
    host, done = SimulatedHost(tmp_path / "root"), threading.Event()

    def contend():
        ticks = 1000
        while not done.wait(0.02):
            host.set_cpu_ticks(busy=(ticks := ticks + 64), idle=1_000_000)
            host.gpu.set_load(busy=0, celsius=70, watts=80, megahertz=600, thermal_ticks=ticks)

    (thread := threading.Thread(target=contend)).start()
    try:
        params = [f"--param={key}={value}" for key, value in (PARAMS | {"sizes": "8"}).items()]
        python = PlantedPython(tmp_path / "stack", SLOW)
        arguments = ("matmul", "--device", "cpu", "--case", "fp32/8", *params)
        _, job = run_locally(tmp_path, *arguments, python=python, root=host.root)
    finally:
        done.set()
        thread.join()
    case, whole = job["cases"][0], job["attempts"][0]["telemetry"]
    assert case["conditions"] == "CONDITIONS_DISTURBED"
    assert 0 < case["telemetry"]["samples"] < whole["samples"]
    assert case["telemetry"]["socket_power_watts"] == {"minimum": 80, "mean": 80, "maximum": 80}
    assert [each["reason"] for each in case["telemetry"]["throttling"]] == ["thm_gfx"]
    assert whole["cpu_busy_ratio"]["maximum"] == 1
    found = {each["name"]: each["value"] for each in case["measurements"]}
    assert list(found)[-1] == "efficiency"
    assert found["efficiency"] == pytest.approx(2 * 8**3 / found["median_time"] / 80)


def test_telemetry_survives_a_yield_and_the_spool(tmp_path):
    host = SimulatedHost(tmp_path / "root")
    python = LightPython(
        tmp_path / "stack", SLOW + "before('mm', hang, lambda a, *_: len(a) == 16)"
    )
    config = RuntimeConfig(python=str(python), device="cpu")
    runtimes = {"default": Runtime("default", config, host.root, tmp_path, "owner")}
    spec = job_pb2.JobSpec(checks=["matmul"], params=PARAMS, cases=["fp32/8", "fp32/16"])
    offer = Offer(key=AttemptKey(job_id="a1", number=1), spec=spec, now=True)
    monitor = IdleMonitor(Sampler(host.root), Thresholds(aftermath=0))

    def overheat():
        if python.reached():
            host.gpu.set_load(busy=0, celsius=104, watts=9, megahertz=600)

    async def attempt():
        monitor.listeners.append(overheat)
        watching = asyncio.create_task(monitor.run())
        journal = Spool(tmp_path / "spool", "boot").begin(offer.key)
        try:
            return await AttemptRun(offer, runtimes, monitor, journal, lambda: None).run()
        finally:
            watching.cancel()

    report = asyncio.run(attempt())
    assert report.attempt.outcome == job_pb2.ATTEMPT_OUTCOME_YIELDED
    assert report.attempt.telemetry.temperature_celsius.minimum == 41
    assert report.cases[0].telemetry.temperature_celsius.maximum == 41
    assert report.cases[0].conditions != result_pb2.CONDITIONS_UNSPECIFIED
    (recovered,) = Spool(tmp_path / "spool", "boot").journals.values()
    assert recovered.report == report
