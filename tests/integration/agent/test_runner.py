"""Offers and attempts with real workers, but no collector, so that odd orders can be forced."""

import asyncio
import shutil

import pytest

from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptKey, AttemptReport, Offer, ReportAck
from apufleet.v1.job_pb2 import JobSpec
from apufleet.v1.result_pb2 import VERDICT_ERROR, VERDICT_FAIL, CaseResult
from apufleet_agent.config.runtimes import RuntimeConfig
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.idleness.thresholds import Thresholds
from apufleet_agent.jobs.attempt import AttemptRun
from apufleet_agent.jobs.runner import JobRunner
from apufleet_agent.reports.journal import Journal
from apufleet_agent.reports.spool import Spool
from apufleet_agent.runtimes.runtime import Runtime
from apufleet_agent.telemetry.sampler import Sampler
from tests.support.light_runtime import LightPython
from tests.support.processes import is_running


def offer(job_id="a1", checks=("matmul",), **fields):
    spec = JobSpec(checks=checks, params={"sizes": "16", "dtypes": "fp32"})
    return Offer(key=AttemptKey(job_id=job_id, number=1), spec=spec, now=True, **fields)


def runtimes(tmp_path, python):
    config = RuntimeConfig(python=str(python), device="cpu")
    return {"default": Runtime("default", config, tmp_path, tmp_path, "owner")}


def monitor(root):
    return IdleMonitor(Sampler(root), Thresholds(aftermath=0))


def attempt(tmp_path, python, offered, **options):
    run = AttemptRun(
        offered,
        runtimes(tmp_path, python),
        monitor(tmp_path),
        Journal(offered.key),
        lambda: None,
        **options,
    )
    return asyncio.run(run.run())


def test_a_repeated_offer_runs_once_and_another_is_declined(tmp_path):
    async def scenario():
        runner = JobRunner(
            runtimes(tmp_path, "/bin/false"), monitor(tmp_path), Spool(tmp_path / "s", "")
        )
        assert runner.handle_offer(offer()).accepted
        running = runner.running
        assert runner.handle_offer(offer()).accepted
        assert runner.running is running
        declined = runner.handle_offer(offer("b2"))
        assert (declined.accepted, declined.reason) == (False, "job a1 is running")
        while runner.running:
            runner.changed.clear()
            await runner.changed.wait()
        assert runner.handle_offer(offer()).accepted
        assert runner.running is None
        assert runner.status().ready
        # Only a collector that has lost the report to a restore offers it after that.
        runner.acknowledge(ReportAck(key=offer().key))
        assert runner.handle_offer(offer()).accepted
        assert runner.running
        await runner.close()

    asyncio.run(scenario())


def test_an_offer_that_cannot_be_written_down_is_declined(tmp_path):
    async def scenario():
        runner = JobRunner({}, monitor(tmp_path), Spool(tmp_path / "spool", ""))
        shutil.rmtree(tmp_path / "spool")
        assert "cannot write its spool" in runner.handle_offer(offer()).reason
        assert not runner.status().ready

    asyncio.run(scenario())


def test_a_suspend_is_a_yield_even_if_the_worker_crashes_on_waking(tmp_path):
    python = LightPython(tmp_path / "stack", "before('mm', lambda: (mark(), segfault()))")
    report = attempt(tmp_path, python, offer(), suspended=lambda: 3600 * bool(python.reached()))
    assert (report.attempt.outcome, list(report.cases)) == (job_pb2.ATTEMPT_OUTCOME_YIELDED, [])


def test_the_agent_enforces_the_limit_of_an_attempt_by_itself(tmp_path):
    python = LightPython(tmp_path / "stack", "before('mm', hang)")
    report = attempt(tmp_path, python, offer(limit={"seconds": 4}))
    assert report.attempt.outcome == job_pb2.ATTEMPT_OUTCOME_TIMED_OUT
    assert [case.verdict for case in report.cases] == [VERDICT_ERROR]
    assert not python.reached() or not is_running(python.reached())


def test_the_agent_yields_at_the_end_of_a_window_by_itself(tmp_path):
    python = LightPython(tmp_path / "stack", "before('mm', hang)")
    report = attempt(tmp_path, python, offer(window={"seconds": 3}))
    assert (report.attempt.outcome, list(report.cases)) == (job_pb2.ATTEMPT_OUTCOME_YIELDED, [])
    assert report.attempt.reason == "the schedule's window has closed"


def test_a_check_that_an_earlier_attempt_ended_is_not_resumed(tmp_path):
    python = LightPython(tmp_path / "stack")
    digest = asyncio.run(runtimes(tmp_path, python)["default"].refresh()).fingerprint.digest
    crashed = CaseResult(
        check="transfer", id="transfer/create", device="cpu", verdict=VERDICT_FAIL, ended_check=True
    )
    offered = offer(checks=["transfer", "matmul"], finished=[crashed], fingerprint_digest=digest)
    assert [case.id for case in attempt(tmp_path, python, offered).cases] == ["matmul/fp32/16"]


@pytest.mark.parametrize(("reports", "mebibytes"), [(100, 0), (2, 1)])
def test_a_full_spool_declines_work_until_a_report_is_taken(
    tmp_path, monkeypatch, reports, mebibytes
):
    monkeypatch.setattr("apufleet_agent.reports.spool.MAX_BYTES", 2 << 20)
    runner = JobRunner({}, monitor(tmp_path), Spool(tmp_path / "spool", ""))
    for number in range(reports):
        assert runner.status().ready
        ending = {"outcome": job_pb2.ATTEMPT_OUTCOME_LOST, "reason": "x" * (mebibytes << 20)}
        runner.spool.begin(offer(str(number)).key).add(AttemptReport(attempt=ending))
    assert f"spool is full: {reports} reports" in runner.handle_offer(offer()).reason
    runner.acknowledge(ReportAck(key=offer("0").key))
    assert runner.status().ready
