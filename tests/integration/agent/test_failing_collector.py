"""The agent's link and spool against a collector that fails on a report, over real gRPC."""

import asyncio

import grpc
import pytest
from grpc import StatusCode

from apufleet.names import Address
from apufleet.v1 import agent_pb2_grpc, job_pb2
from apufleet.v1.agent_pb2 import AttemptKey, AttemptReport, ConnectResponse, ReportAck
from apufleet.v1.host_pb2 import Host
from apufleet.v1.result_pb2 import VERDICT_FAIL
from apufleet_agent.daemon import stream
from apufleet_agent.daemon.credentials import Credentials
from apufleet_agent.daemon.settings import Access
from apufleet_agent.idleness.monitor import IdleMonitor
from apufleet_agent.idleness.thresholds import Thresholds
from apufleet_agent.jobs.runner import JobRunner
from apufleet_agent.reports.kernel_events import EventQueue
from apufleet_agent.reports.spool import Spool
from apufleet_agent.telemetry.sampler import Sampler


class Failing(agent_pb2_grpc.AgentServiceServicer):
    def __init__(self, code, dislikes):
        self.code, self.dislikes = code, dislikes
        self.stored = {}
        # Set once a stream has reported all that it listed, and so could be offered work.
        self.free = asyncio.Event()

    async def Connect(self, requests, context):
        listed = {key.job_id for key in (await context.read()).hello.attempts}
        await context.write(ConnectResponse(welcome={"heartbeat": {"seconds": 15}}))
        while listed:
            if (request := await context.read()).HasField("report"):
                report = request.report
                if self.dislikes(report):
                    await context.abort(self.code, "it failed")
                self.stored[report.key.job_id] = report
                listed.remove(report.key.job_id)
                await context.write(ConnectResponse(report_ack=ReportAck(key=report.key)))
        self.free.set()
        await asyncio.Future()


@pytest.fixture
def deliver(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "retry_delay", lambda *_: 0)
    spool = Spool(tmp_path / "spool", "")
    for job_id in ("bad", "good"):
        case = {"id": "a/b", "verdict": VERDICT_FAIL, "details": {job_id: "text"}}
        ending = {"outcome": job_pb2.ATTEMPT_OUTCOME_COMPLETED}
        spool.begin(AttemptKey(job_id=job_id, number=1)).add(
            AttemptReport(attempt=ending, cases=[case])
        )

    async def scenario(code, dislikes):
        server, collector, sampler = grpc.aio.server(), Failing(code, dislikes), Sampler(tmp_path)
        agent_pb2_grpc.add_AgentServiceServicer_to_server(collector, server)
        address = Address("127.0.0.1", server.add_insecure_port("127.0.0.1:0"))
        await server.start()
        credentials = Credentials(Access(insecure=True), "a", tmp_path)
        runner = JobRunner({}, IdleMonitor(sampler, Thresholds()), spool)
        events = EventQueue(sampler.kernel_log, tmp_path / "events.json", "")
        task = asyncio.create_task(
            stream.CollectorStream([address], credentials, "id", Host, runner, events).run()
        )
        async with asyncio.timeout(60):
            await collector.free.wait()
            while "good-1" in spool.journals:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        await server.stop(0)
        assert dict(collector.stored["good"].cases[0].details) == {"good": "text"}
        return collector.stored.get("bad"), [path.name for path in (tmp_path / "spool").iterdir()]

    return lambda *arguments: asyncio.run(scenario(*arguments))


def test_a_rejected_report_is_sent_again_as_verdicts_alone(deliver):
    stored, files = deliver(StatusCode.INTERNAL, lambda report: "bad" in report.cases[0].details)
    assert (stored.cases[0].verdict, files) == (VERDICT_FAIL, ["bad-1.refused"])


def test_one_that_is_rejected_in_any_form_is_set_aside(deliver):
    outcome = deliver(StatusCode.RESOURCE_EXHAUSTED, lambda report: report.key.job_id == "bad")
    assert outcome == (None, ["bad-1.refused"])


def test_one_that_meets_only_outages_rests_and_is_kept(deliver):
    outcome = deliver(StatusCode.UNAVAILABLE, lambda report: report.key.job_id == "bad")
    assert outcome == (None, ["bad-1.jsonl"])
