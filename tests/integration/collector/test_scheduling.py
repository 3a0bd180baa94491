"""Host states, cordons and schedules, between scripted agents and real collectors."""

import grpc
import pytest

from apufleet.v1.agent_pb2 import Cordon, OfferReply
from apufleet.v1.host_pb2 import HOST_STATE_BUSY
from tests.support.scripted_agent import case, hello, schedule
from tests.support.waiting import wait_for

BUSY = {"state": HOST_STATE_BUSY, "state_reason": "ollama is at work", "wait_reason": "busy"}


def test_declines_by_a_host_that_turned_busy_never_delay_the_next_offer(fleet, script):
    collector = fleet.collector()
    operator = script.operator(collector)
    agent = script.agent(collector, "halo", ready=False)
    agent.status(**BUSY)
    [job] = operator.submit()
    wait_for(lambda: operator.job(job.id).reason == "halo is busy: ollama is at work")
    assert operator.host("halo").state == HOST_STATE_BUSY
    # With the pauses for an agent that declines without cause, these would outlast the test.
    for number in range(20):
        agent.status()
        reply = OfferReply(key=agent.expect("offer").key, reason="busy")
        if number % 2:
            agent.status(**BUSY)
        agent.send(offer_reply=reply)
        agent.status(**BUSY)
    agent.sync()


def test_a_schedule_and_a_cordon_work_across_collectors(fleet, script, database_url):
    near = fleet.collector("--db", database_url, name="near")
    shared = database_url.startswith("postgresql")
    far = fleet.collector("--db", database_url, name="far") if shared else near
    operator = script.operator(far)
    with pytest.raises(grpc.RpcError) as refusal:
        operator.call("ApplySchedules", schedules=[schedule(time_zone="Mars")])
    assert refusal.value.details().startswith("schedule nightly: time_zone: ")
    wanted = schedule(on_join=True, on_stack_change=True, max_hosts=1)
    operator.call("ApplySchedules", schedules=[wanted])

    first = script.agent(near, "a")
    offer = first.accept()
    second = script.agent(far, "b")
    wait_for(lambda: any("max_hosts" in job.reason for job in operator.call("ListJobs").jobs))
    second.sync()
    operator.call("CordonHosts", hosts={"names": ["a"]}, cordoned=True, reason="new BIOS")
    assert first.expect("cordon") == Cordon(cordoned=True, reason="new BIOS")
    first.report(offer.key, outcome="yielded")
    second.report(second.accept().key, case("probe/a"))

    first = script.agent(near, "a")
    assert first.expect("cordon").cordoned
    first.sync()
    operator.call("CordonHosts", hosts={"all": True})
    assert first.expect("cordon") == Cordon()
    first.report(first.accept().key, case("probe/a"))

    second.send(host=hello("b", stack="new").host)
    second.status()
    key = second.accept().key
    assert operator.call("PauseSchedule", name="nightly", paused=True).schedule.paused
    assert operator.call("RunSchedule", name="nightly").jobs[1].id == key.job_id
    operator.call("DeleteSchedule", name="nightly")
    assert second.expect("cancel") == key
    assert not operator.call("ListSchedules").schedules


def test_the_collectors_own_clock_fires_ticks_and_harm_can_be_cleared(fleet, script):
    collector = fleet.collector()
    operator = script.operator(collector)
    agent = script.agent(collector, "halo")
    operator.call("ApplySchedules", schedules=[schedule(every={"seconds": 1})])
    agent.report(agent.accept().key, harm={"case_id": "probe/a", "reason": "reset\0"})
    agent.status()
    assert [each.case_id for each in agent.accept().quarantined] == ["probe/a"]
    [found] = operator.call("ListQuarantines").quarantines
    assert operator.call("ClearQuarantine", id=found.id).quarantine == found
    assert not operator.call("ListQuarantines").quarantines
