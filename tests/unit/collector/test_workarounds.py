"""The search for a workaround in a fleet: once for each failure and build, and for nothing else."""

import pytest

from apufleet.errors import InvalidInput
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.job_pb2 import FollowUp
from apufleet_collector.findings import triage, workarounds
from tests.support.health_model import CATALOGUE, Host, result
from tests.support.scripted_agent import case
from tests.unit.collector.test_notifications import Reader

SUM = "numerics/sum"
CURE = f"{SUM} passes with this:\ntorch.backends.cudnn.enabled = False"
FOLLOWING = Catalogue(follows_up=True)
FOLLOWING.MergeFrom(CATALOGUE)


def fail(store, host, **spec):
    """Return the searches that wait afterwards."""
    host.run(fates={SUM: "fail"}, **spec)
    return waiting(store)


def waiting(store):
    with store.database.writing() as db:
        for host_id in workarounds.due(db):
            workarounds.queue(db, host_id, store.now)
        assert not workarounds.due(db)
    return store.jobs(states=["JOB_STATE_QUEUED"])


def answer(host, verdict="pass", message=CURE, **attempt):
    host.end(host.resume(), case("workarounds/answer", verdict, message=message), **attempt)


def told(store):
    return {each.host: each.workaround for each in store.read(triage.unended)}


def test_one_search_serves_every_host_of_a_build_and_changes_no_verdict(store):
    first, second = (Host(store, name, catalogue=FOLLOWING) for name in "ab")
    [job] = fail(store, first, seed=7)
    assert (job.spec.follow_up.case_id, job.spec.seed, job.now, job.rerun) == (SUM, 7, False, True)
    assert [each.id for each in fail(store, second)] == [job.id]
    assert told(store) == dict.fromkeys("ab", f"job {job.id} is to look for one")
    before = first.reasons()
    answer(first)
    assert told(store) == dict.fromkeys("ab", CURE)
    assert first.reasons() == before
    assert not fail(store, second)
    second.connect("newer")
    assert len(fail(store, second)) == 1
    answer(second, "warn", "no switch cures it")
    assert told(store) == {"a": CURE, "b": "no switch cures it"}
    assert not fail(store, second)


@pytest.mark.parametrize("ending", [{"verdict": "skip"}, {"stack": "upgraded meanwhile"}])
def test_a_search_that_decides_nothing_is_made_again_but_not_for_ever(store, ending):
    host = Host(store, catalogue=FOLLOWING)
    for _ in range(3):
        assert len(fail(store, host)) == 1
        answer(host, **ending)
        assert not waiting(store)
    assert not fail(store, host)


def test_none_is_made_for_a_case_that_did_harm_or_on_an_agent_that_is_too_old(store):
    host, old = Host(store, catalogue=FOLLOWING), Host(store, "old", stack="older")
    harm = {"outcome": "crashed", "harm": {"case_id": SUM, "reason": "the GPU was reset"}}
    host.end(host.start("quick"), result(SUM, "fail"), **harm)
    assert not fail(store, old)
    assert told(store) == {"halo": "", "old": ""}
    asked = FollowUp(kind=FollowUp.KIND_REPRO, case_id=SUM)
    with pytest.raises(InvalidInput, match="too old"):
        store.submit("old", spec={"checks": ["numerics"], "follow_up": asked})


def test_a_cure_is_told_once_for_all_hosts_and_not_again_each_night(store):
    reader, hosts = Reader(store), [Host(store, name, catalogue=FOLLOWING) for name in "ab"]
    for host in hosts:
        fail(store, host)
    assert reader.after() == ["2 hosts are failing numerics"]
    answer(hosts[0])
    assert reader.after() == ["2 hosts have a workaround for a failure"]
    for host in hosts:
        host.run(fates={SUM: "fail"})
        reader.look()
        waiting(store)
    assert not reader.after(10, 3600)
