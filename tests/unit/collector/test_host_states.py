"""Dispatch by a host's state, cordons, and harm, on both engines."""

import pytest

from apufleet.errors import InvalidInput, NotFound
from apufleet.v1 import fleet_pb2 as api
from apufleet.v1.host_pb2 import HOST_STATE_RESIDENT
from apufleet.v1.result_pb2 import CONDITIONS_UNWATCHED
from apufleet_collector.db.columns import HOST_STATES, STATES, VERDICTS
from apufleet_collector.dispatch import offers
from apufleet_collector.hosts import cordons, inventory
from apufleet_collector.jobs import listing, quarantines
from tests.support.scripted_agent import case, schedule


def cordon(store, cordoned, reason=""):
    request = api.CordonHostsRequest(hosts={"all": True}, cordoned=cordoned, reason=reason)
    return store.write(cordons.change, request)


def state(store):
    host = store.read(inventory.get, "halo")
    return HOST_STATES.word(host.state), host.state_reason


@pytest.fixture
def host_epoch(store):
    return store.connect()


def test_only_a_job_with_now_starts_on_a_busy_host(store, host_epoch):
    store.see(host_epoch, state="busy", state_reason="ollama is at work", wait_reason="busy")
    [job] = store.submit(deadline={"seconds": 30})
    assert state(store) == ("busy", "ollama is at work")
    assert (store.offer(host_epoch), store.read(offers.due).offers) == (None, [])
    [urgent] = store.submit(now=True)
    assert store.read(offers.due).offers == [host_epoch.host_id]
    assert store.run(host_epoch).id == urgent.id
    store.live(30, host_epoch)
    assert store.job(job.id).reason.endswith("deadline: halo is busy: ollama is at work")
    store.wait(60)
    assert state(store)[0] == "unknown"


def test_a_withheld_runtime_stops_its_gpu_jobs_and_none_behind_them(store, host_epoch):
    store.see(host_epoch, state="resident", withheld_runtimes={"default": "it hangs"})
    [gpu], [cpu] = store.submit(spec={"devices": ["cpu", "gpu:0"]}), store.submit()
    assert gpu.reason == "halo withholds GPU work in runtime default: it hangs"
    assert cpu.reason == "next on halo"
    assert store.run(host_epoch).id == cpu.id
    assert (store.offer(host_epoch), store.read(offers.due).offers) == (None, [])
    store.see(host_epoch, withheld_runtimes={"other": "it hangs"})
    assert store.run(host_epoch).id == gpu.id


def test_a_cordon_stops_only_scheduled_jobs(store, host_epoch):
    store.apply(schedule(cron="@hourly", priority=9))
    store.live(3600, host_epoch)
    with pytest.raises(InvalidInput, match="one line"):
        cordon(store, True, "a\x1b[2J")
    assert cordon(store, True, "new BIOS")[0].cordoned
    assert state(store) == ("held", "cordoned: new BIOS")
    assert store.jobs()[0].reason == "halo is cordoned: new BIOS"
    [job] = store.submit()
    assert store.run(host_epoch).id == job.id
    assert store.offer(host_epoch) is None
    assert not cordon(store, False)[0].cordoned
    assert store.run(host_epoch).schedule == "nightly"


def test_a_job_that_yields_often_resumes_rightly_and_lists_briefly(store, host_epoch):
    store.submit()
    names = [f"probe/{number}" for number in range(listing.ATTEMPTS_LISTED + 3)]
    for done, name in enumerate(names):
        offer = store.start(host_epoch)
        assert [each.id for each in offer.finished] == names[:done]
        timed = case(name, conditions=CONDITIONS_UNWATCHED)
        store.report(
            host_epoch, offer.key, timed, outcome="yielded", host_state=HOST_STATE_RESIDENT
        )
    [listed] = store.jobs()
    job = store.job(listed.id)
    assert [each.number for each in listed.attempts] == list(range(4, len(names) + 1))
    assert (len(job.attempts), job.tally.passed) == (len(names), len(names))
    assert (job.cases[0].conditions, job.attempts[0].host_state) == (
        CONDITIONS_UNWATCHED,
        HOST_STATE_RESIDENT,
    )


def test_harm_ends_the_job_and_quarantines_the_case_on_that_stack(store, host_epoch):
    harm = {"case_id": "probe/a", "reason": "the GPU was reset"}
    other = store.connect("other")
    for who, stack in ((host_epoch, "a"), (other, "a"), (host_epoch, None), (host_epoch, "b")):
        store.submit("halo" if who is host_epoch else "other")
        job = store.run(who, case("probe/a"), outcome="yielded", harm=harm, stack=stack)
        assert (STATES.word(job.state), VERDICTS.word(job.verdict)) == ("finished", "fail")
        assert (job.reason, job.attempts[0].harm.case_id) == (
            "probe/a: the GPU was reset",
            "probe/a",
        )
    with store.database.writing() as db:
        newer, older = quarantines.page(db, api.ListQuarantinesRequest()).quarantines
        assert (newer.job_id, older.host, older.fingerprint_digest) == (job.id, "halo", "a")
        assert quarantines.clear(db, newer.id[:8].upper()) == newer
        with pytest.raises(NotFound):
            quarantines.clear(db, newer.id)
    store.submit("other")
    [sent] = store.start(other).quarantined
    assert (sent.case_id, sent.fingerprint_digest) == ("probe/a", "a")
