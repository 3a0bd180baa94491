"""A scripted agent and a real collector."""

import signal
import sqlite3

import grpc
import pytest
from grpc import StatusCode

from apufleet import specs
from apufleet.v1 import job_pb2, result_pb2
from apufleet.v1.agent_pb2 import AttemptKey, AttemptProgress, OfferReply
from tests.support.scripted_agent import CATALOGUE, case, hello, report
from tests.support.waiting import wait_for


@pytest.fixture
def collector(fleet):
    return fleet.collector()


def test_a_job_runs_is_watched_and_outlives_the_collector(fleet, script, database_url):
    collector = fleet.collector("--db", database_url)
    operator = script.operator(collector)
    agent = script.agent(collector, "halo", ready=False)
    agent.status(False, "too hot")
    [job] = operator.submit("halo")
    watch = (update.job for update in operator.call("WatchJobs", ids=[job.id[:8]]))
    assert any(seen.reason == "halo is not ready: too hot" for seen in watch)

    agent.status()
    offer = agent.accept()
    assert (offer.key.job_id, offer.key.number, offer.spec) == (job.id, 1, job.spec)
    assert offer.limit.seconds == specs.time_limit(job.spec, CATALOGUE)
    progress = job_pb2.Progress(check="matmul", case_id="matmul/1", steps=2)
    agent.send(progress=AttemptProgress(key=offer.key, progress=progress))
    assert any(seen.progress == progress for seen in watch)
    assert operator.host("halo").running_job_id == job.id
    assert 'apufleet_jobs{state="running"} 1.0' in collector.metrics()
    assert 'apufleet_hosts{state="online"} 1.0' in collector.metrics()

    number = result_pb2.Measurement(name="throughput", value=1e12, unit="FLOP/s")
    assert not agent.report(offer.key, case("matmul/1", measurements=[number])).refusal
    *_, last = watch
    assert (last.state, last.verdict) == (job_pb2.JOB_STATE_FINISHED, result_pb2.VERDICT_PASS)
    assert not last.cases
    assert not last.HasField("progress")
    before = operator.job(job.id)
    assert list(before.cases[0].measurements) == [number]

    collector.kill()
    collector.start()
    assert script.operator(collector).job(job.id) == before


def test_no_offer_comes_until_the_spool_is_reported(collector, script):
    operator = script.operator(collector)
    agent = script.agent(collector, "halo")
    [first], [second] = operator.submit(), operator.submit()
    key = agent.accept().key
    agent.report(key, case("probe/a"))
    agent.close()

    # As if the ack had been lost on the way.
    agent = script.agent(collector, "halo", attempts=[key])
    assert agent.expect("cancel") == key
    agent.sync()
    assert operator.job(second.id).state == job_pb2.JOB_STATE_QUEUED
    assert not agent.report(key, case("probe/a")).refusal
    assert agent.expect("offer").key.job_id == second.id
    assert len(operator.job(first.id).cases) == 1


def test_a_declined_job_waits_for_the_next_status(collector, script):
    operator = script.operator(collector)
    agent = script.agent(collector, "halo")
    [job] = operator.submit()
    for number in (1, 2):
        key = agent.expect("offer").key
        assert key.number == number
        agent.send(offer_reply=OfferReply(key=key, reason="disk full"))
        agent.sync()
        waiting = operator.job(job.id)
        assert (waiting.state, len(waiting.attempts)) == (job_pb2.JOB_STATE_QUEUED, 0)
        assert "disk full" in waiting.reason
        agent.status()
    assert agent.expect("offer").key.number == 3


def test_a_cancel_is_sent_at_once_and_again_after_a_restart(collector, script):
    operator = script.operator(collector)
    agent = script.agent(collector, "halo")
    [job] = operator.submit()
    key = agent.accept().key
    assert operator.call("CancelJob", id=job.id).job.state == job_pb2.JOB_STATE_CANCELLED
    assert agent.expect("cancel") == key

    collector.kill()
    collector.start()
    agent = script.agent(collector, "halo", attempts=[key], ready=False)
    assert agent.expect("cancel") == key
    agent.report(key, case("probe/a"), outcome="cancelled")
    job = script.operator(collector).job(job.id)
    assert (job.state, job.tally.passed) == (job_pb2.JOB_STATE_CANCELLED, 1)


def test_a_name_belongs_to_one_live_agent(collector, script):
    operator = script.operator(collector)
    first = script.agent(collector, "halo")
    with pytest.raises(grpc.RpcError) as refusal:
        script.agent(collector, "halo", agent_id="another machine")
    assert refusal.value.code() == StatusCode.ALREADY_EXISTS

    second = script.agent(collector, "halo")
    assert second.welcome.epoch == first.welcome.epoch + 1
    assert first.ending().code() == StatusCode.ABORTED
    changed = hello("halo", labels={"rack": "7"}).host
    second.send(host=changed)
    second.send()  # From a newer agent, with a body that this collector does not know.
    second.sync()
    host = operator.host("halo")
    assert (host.online, host.address, host.labels) == (True, "127.0.0.1", {"rack": "7"})

    second.close()
    wait_for(lambda: not operator.host("halo").online, "the host to go offline", timeout=30)
    script.agent(collector, "halo", agent_id="another machine")


def test_a_stream_must_open_with_a_sound_hello(collector, script):
    bad_pattern = hello("halo")
    bad_pattern.catalogue.variables.add(name="X", pattern="(")
    for body, cause in [
        ({"status": {"ready": True}}, "open with Hello"),
        ({"hello": hello("two words")}, "host name"),
        ({"hello": hello("halo", labels={"a": "\0"})}, "printable"),
        ({"hello": hello("halo", runtime="")}, "runtime name"),
        ({"hello": hello("halo", agent_id="")}, "agent_id"),
        ({"hello": bad_pattern}, "pattern"),
    ]:
        stream = script.stream(collector)
        stream.send(**body)
        error = stream.ending()
        assert error.code() == StatusCode.INVALID_ARGUMENT
        assert cause in error.details()
    assert not script.operator(collector).call("ListHosts").hosts


def test_an_unfit_report_is_repaired_not_refused(fleet, script, database_url):
    collector = fleet.collector("--db", database_url)
    operator = script.operator(collector)
    agent = script.agent(collector, "halo")
    [job] = operator.submit()
    key = agent.accept().key
    agent.status(False, "nul\0")
    for other in (key, AttemptKey(job_id="\0", number=2**32 - 1)):
        agent.send(progress=AttemptProgress(key=other, progress={"check": "nul\0"}))
        agent.send(offer_reply=OfferReply(key=other, reason="nul\0"))
    assert agent.report(AttemptKey(job_id="\0", number=2**32 - 1)).refusal

    nan, inf = float("nan"), float("inf")
    numbers = [{"name": "bad", "value": nan}, {"name": "ok", "value": 2, "samples": [1, inf, 3]}]
    unfit = case("probe/\0", "fail", message="x" * (8 << 20), details={"\0": "\0"}, seconds=inf)
    unfit.MergeFrom(result_pb2.CaseResult(measurements=numbers))
    assert not agent.report(key, unfit, case("probe/b", "unspecified"), stack="s" * 9999).refusal
    first, second = operator.job(job.id).cases
    assert first.id == "probe/\ufffd"
    assert first.details == {"\ufffd": "\ufffd", "not_finite.bad": "nan"}
    assert [(m.name, list(m.samples)) for m in first.measurements] == [("ok", [1, 3])]
    assert (len(first.message), first.seconds) == (1 << 20, 0)
    assert second.verdict == result_pb2.VERDICT_ERROR
    assert "Traceback" not in collector.log


def test_a_report_that_the_database_fails_to_store_gets_no_ack(collector, script):
    operator = script.operator(collector)
    agent = script.agent(collector, "halo")
    [job] = operator.submit()
    key = agent.accept().key
    agent.sync()
    outside = sqlite3.connect(collector.state_dir / "collector.db", isolation_level=None)
    outside.execute("ALTER TABLE case_rows RENAME TO hidden")
    agent.send(report=report(key, case("probe/a")))
    assert agent.ending().code() == StatusCode.UNAVAILABLE

    outside.execute("ALTER TABLE hidden RENAME TO case_rows")
    outside.close()
    assert not script.agent(collector, "halo", attempts=[key]).report(key, case("probe/a")).refusal
    assert operator.job(job.id).tally.passed == 1


def test_a_job_for_an_offline_host_waits_until_it_returns_or_the_deadline(collector, script):
    operator = script.operator(collector)
    script.agent(collector, "halo").close()
    wait_for(lambda: not operator.host("halo").online, timeout=30)
    [patient], [hasty] = operator.submit(), operator.submit(deadline={"nanos": 1000})
    assert patient.reason == "halo is offline"
    *_, last = operator.call("WatchJobs", ids=[hasty.id])
    assert last.job.state == job_pb2.JOB_STATE_EXPIRED
    assert last.job.reason == "still waiting at its deadline: halo is offline"
    assert script.agent(collector, "halo").expect("offer").key.job_id == patient.id


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_hosts_are_offline_after_the_collector_has_stopped(collector, script, how):
    agent = script.agent(collector, "halo")
    watch = script.operator(collector).call("WatchJobs")
    watch.initial_metadata()
    assert collector.stop(how) == (-how if how == signal.SIGKILL else 0)
    assert agent.ending().code() == watch.code() == StatusCode.UNAVAILABLE
    assert "Traceback" not in collector.log
    collector.start()
    assert not script.operator(collector).host("halo").online
