"""No report blocks its agent or harms the collector, over real gRPC."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import grpc
import pytest

from apufleet.v1 import agent_pb2, job_pb2, result_pb2
from apufleet.v1.finding_pb2 import ListFindingsRequest
from apufleet.v1.history_pb2 import ListSeriesRequest
from apufleet_collector.db import quotas
from tests.support.scripted_agent import case, hello, report, timing

NAN, INF = float("nan"), float("inf")


def start(agent, operator):
    agent.status()
    operator.submit()
    return agent.accept().key


def test_absurd_reports_are_stored_and_everything_can_still_be_read(fleet, script, database_url):
    collector = fleet.collector("--db", database_url)
    operator, agent = script.operator(collector), script.agent(collector, "halo")

    def send(*cases, **attempt):
        key = start(agent, operator)
        assert not agent.report(key, *cases, **attempt).refusal
        return operator.job(key.job_id)

    sensors = {
        "clock_hertz": {"mean": NAN},
        "gtt_bytes": {"maximum": 1e308},
        "busy_ratio": {"mean": 0.5},
        "throttling": [{"reason": "\0" * 999, "ratio": 1}, {"ratio": INF}],
    }
    name, long = 'matmul/"\n\\\0' + "x" * 9999, "é\0" * 9999
    hours_ago = {"seconds": int(datetime.now(UTC).timestamp()) - 9 * 3600}
    for value in [1e29] * 9 + [1e-29] * 3 + [NAN, -1, 0, 1e308]:
        odd = timing(name, value, telemetry=sensors, definition=long, variant=long, seconds=-1)
        job = send(odd, telemetry=sensors, started_at=hours_ago, ended_at={"seconds": 1 << 62})
    [attempt] = job.attempts
    for time in (attempt.started_at, attempt.ended_at):
        assert abs(time.ToDatetime(UTC) - datetime.now(UTC)) < timedelta(hours=1)
    assert [field.name for field, _ in attempt.telemetry.ListFields()] == [
        "busy_ratio",
        "throttling",
    ]

    logs = send(*(case(f"probe/{n}", "fail", message="x" * (1 << 20)) for n in range(40)))
    assert (logs.tally.failed, logs.cases[0].message[-4:]) == (40, "x...")

    flood = [case(f"check{n}/a") for n in range(quotas.MAX_STANDINGS_A_HOST + 1)]
    plain = send(*flood)
    assert plain.tally.passed == len(flood)
    assert "without analysis: a host can have at most 2,000" in plain.attempts[0].reason

    assert len(operator.stub.ListFindings(ListFindingsRequest()).findings) == 2
    assert operator.stub.ListSeries(ListSeriesRequest()).series
    metrics = collector.metrics()
    assert "apufleet_findings{" in metrics
    assert "check7" not in metrics
    assert "Traceback" not in collector.log


def test_a_message_that_does_not_parse_is_refused_with_its_cause(fleet, script):
    collector = fleet.collector()
    operator, agent = script.operator(collector), script.agent(collector, "halo")
    key = start(agent, operator)
    agent.sync()
    agent.close()
    greeting = {"hello": hello("halo", attempts=[key])}
    garbled = {"report": report(key, case("probe/a", message="####"))}
    for requests in ([{"hello": hello("####")}], [greeting, garbled]):
        wire = [agent_pb2.ConnectRequest(**each).SerializeToString() for each in requests]
        with grpc.insecure_channel(collector.address) as channel:
            connect = channel.stream_stream("/apufleet.v1.AgentService/Connect")
            with pytest.raises(grpc.RpcError, match=r"does not parse: .*UTF-8") as refusal:
                list(connect((each.replace(b"####", b"\xffok\xfe") for each in wire), timeout=60))
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT

    agent = script.agent(collector, "halo", attempts=[key])
    assert not agent.report(key, case("probe/a")).refusal
    assert operator.job(key.job_id).verdict == result_pb2.VERDICT_PASS
    assert "Traceback" not in collector.log


def test_failures_to_analyse_or_store(fleet, script):
    collector = fleet.collector()
    operator, agent = script.operator(collector), script.agent(collector, "halo")
    assert not agent.report(start(agent, operator), case("probe/a")).refusal
    with closing(sqlite3.connect(collector.state_dir / "collector.db")) as outside:
        outside.executescript("UPDATE standings SET scorecard = x'00'")
        key = start(agent, operator)
        assert not agent.report(key, case("probe/a", "fail")).refusal
        job = operator.job(key.job_id)
        assert job.verdict == result_pb2.VERDICT_FAIL
        assert "stored without analysis" in job.attempts[0].reason

        for table in ("cases", "kernel_events"):
            fail = "BEGIN SELECT RAISE(ABORT, 'planted'); END"
            outside.executescript(f"CREATE TRIGGER no_{table} BEFORE INSERT ON {table} {fail}")
    key = start(agent, operator)
    assert "could not be stored" in agent.report(key, case("probe/new")).refusal
    job = operator.job(key.job_id)
    assert (job.state, job.verdict) == (job_pb2.JOB_STATE_FINISHED, result_pb2.VERDICT_ERROR)
    agent.send(events={"events": [{"event": {"kind": "reset"}}]})
    agent.expect("event_ack")
    assert "planted" in collector.log
    assert start(agent, operator)
