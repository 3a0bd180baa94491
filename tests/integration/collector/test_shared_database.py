"""Collectors on PostgreSQL: several at once, and through an outage."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from apufleet.v1.agent_pb2 import AttemptProgress
from apufleet.v1.job_pb2 import JOB_STATE_CANCELLED
from tests.support.scripted_agent import case, report
from tests.support.waiting import wait_for


def test_two_collectors_start_together_and_serve_one_fleet(fleet, script, postgres):
    url = postgres.new_database().replace("postgresql://", "postgres://")
    with ThreadPoolExecutor(2) as threads:
        near, far = threads.map(lambda name: fleet.collector("--db", url, name=name), "ab")
    agent = script.agent(near, "halo")
    operator = script.operator(far)
    [job], [following] = operator.submit(), operator.submit()
    watch = (update.job for update in operator.call("WatchJobs", ids=[job.id]))
    key = agent.accept().key
    agent.send(progress=AttemptProgress(key=key, progress={"check": "matmul"}))
    assert any(seen.progress.check == "matmul" for seen in watch)
    script.operator(near).call("CancelJob", id=job.id)
    assert [seen.state for seen in watch] == [JOB_STATE_CANCELLED]
    assert agent.expect("cancel") == key
    agent.report(key, outcome="cancelled")
    agent.status()
    key = agent.accept().key
    operator.call("CancelJob", id=following.id)
    assert agent.expect("cancel") == key

    script.agent(far, "halo", attempts=[key])
    agent.status(False, "any change")
    assert agent.ending().code() == StatusCode.ABORTED

    script.agent(near, "other")
    assert near.stop() == 0
    assert [host.online for host in operator.call("ListHosts").hosts] == [True, False]


def test_an_outage_is_unavailable_and_loses_nothing(fleet, script, postgres):
    collector = fleet.collector("--db", postgres.new_database())
    operator = script.operator(collector)
    agent = script.agent(collector, "halo")
    [job] = operator.submit()
    key = agent.accept().key
    agent.sync()

    def serving():
        health = health_pb2_grpc.HealthStub(operator.channel)
        answer = health.Check(health_pb2.HealthCheckRequest(), timeout=60)
        return answer.status == answer.SERVING

    postgres.stop()
    try:
        with pytest.raises(grpc.RpcError) as refusal:
            operator.job(job.id)
        assert refusal.value.code() == StatusCode.UNAVAILABLE
        agent.send(report=report(key, case("probe/a")))
        assert agent.ending().code() == StatusCode.UNAVAILABLE
        wait_for(lambda: not serving(), "the collector to say that it is not serving")
        assert "apufleet_database_up 0.0" in collector.metrics()
        assert "apufleet_hosts" not in collector.metrics()
    finally:
        postgres.start()
    wait_for(serving, "the collector to recover")
    assert not operator.host("halo").online
    script.agent(collector, "halo", attempts=[key]).report(key, case("probe/a"))
    assert operator.job(job.id).tally.passed == 1
    assert "Traceback" not in collector.log
