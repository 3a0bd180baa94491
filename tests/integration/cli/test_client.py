"""The Python client against a real collector."""

import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import apufleet.client
from apufleet import Client, Conflict, InvalidInput, NotFound, Unavailable
from apufleet.v1.job_pb2 import JOB_STATE_CANCELLED, JOB_STATE_QUEUED, JobSpec
from apufleet.v1.result_pb2 import VERDICT_PASS
from tests.support.waiting import wait_for


@pytest.fixture
def collector(fleet):
    """Its one host, `off`, is offline, so jobs stay queued."""
    collector = fleet.collector()
    fleet.agent("off", collector).stop()
    return collector


@pytest.fixture
def client(collector):
    with collector.client() as client:
        yield client


def test_a_job_runs_from_plain_values(fleet, light):
    fleet.agent("up", collector := fleet.collector(), python=light)
    updates = []
    with collector.client() as client:
        params = {"sizes": [16, 32], "dtypes": "fp32"}
        (job,) = client.submit("matmul", hosts="up", params=params, timeout="5m", now=True)
        job = client.wait(job, on_update=updates.append)
        assert client.wait([job.id[:6], job.id]) == [job, job]
        assert client.wait([]) == []
        with pytest.raises(Conflict):
            client.cancel(job)
    assert job.verdict == updates[-1].verdict == VERDICT_PASS
    assert [case.id for case in job.cases] == ["matmul/fp32/16", "matmul/fp32/32"]


def test_lists_follow_pages_and_refusals_are_typed(client, monkeypatch):
    monkeypatch.setattr(apufleet.client.Client, "_page_size", 2)
    ids = [client.submit(JobSpec(checks=["probe"]), all=True)[0].id for _ in range(5)]
    assert [job.id for job in client.jobs(states="queued")] == ids[::-1]
    assert len(list(client.jobs(limit=3))) == 3
    with pytest.raises(NotFound, match="did you mean 'off'"):
        client.host("of")
    with pytest.raises(InvalidInput, match="did you mean 'probe'"):
        client.submit("prob", all=True)
    with pytest.raises(TimeoutError):
        client.wait(ids, timeout=0.2)


def test_wait_rides_out_a_restart(collector, client, caplog):
    (job,) = client.submit("probe", all=True)
    updates = []
    with ThreadPoolExecutor() as pool, caplog.at_level(logging.WARNING):
        waiting = pool.submit(client.wait, job, on_update=updates.append, timeout=120)
        wait_for(lambda: updates)
        collector.stop()
        wait_for(lambda: "lost the collector" in caplog.text)
        collector.start()
        wait_for(lambda: "connected to the collector again" in caplog.text)
        client.cancel(job)
        assert waiting.result().state == JOB_STATE_CANCELLED


def test_watching_everything_misses_no_ending_in_an_outage(collector, client):
    (job,) = client.submit("probe", all=True)
    changes = client.watch(timeout=120)
    assert next(changes).state == JOB_STATE_QUEUED
    collector.kill()
    collector.start()
    with collector.client() as other:
        other.cancel(job)
    assert JOB_STATE_CANCELLED in (change.state for change in changes)


def test_patience_ends(collector):
    with Client(collector.address, insecure=True, patience=0) as client:
        changes = client.watch(client.submit("probe", all=True))
        next(changes)
        collector.kill()
        with pytest.raises(Unavailable):
            list(changes)


def test_a_port_that_says_nothing_is_unreachable_and_no_proxy_is_asked(monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        socket.create_server(("127.0.0.1", 0)) as proxy,
    ):
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "")
        client = Client(f"127.0.0.1:{mute.getsockname()[1]}", insecure=True)
        with client, pytest.raises(Unavailable, match="nothing there answers in this way"):
            client.checks()
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
