"""Submitting, finding, listing and watching, in the store, on both engines."""

import pytest

from apufleet.errors import Conflict, InvalidInput, NotFound
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.fleet_pb2 import ListHostsRequest, ListJobsRequest
from apufleet_collector.db import schema
from apufleet_collector.hosts import inventory
from apufleet_collector.jobs import listing
from tests.support.scripted_agent import case


def listed(store, **request):
    return [job.id for job in store.read(listing.page, ListJobsRequest(**request)).jobs]


def test_hosts_are_selected_by_name_label_or_all(store):
    with pytest.raises(NotFound, match="no agent has connected yet"):
        store.submit()
    store.connect("b", labels={"rack": "1", "role": "train"})
    store.connect("a", labels={"rack": "1"})
    store.connect("halo-c", labels={"rack": "2"})
    everywhere = store.submit()
    assert [job.host for job in everywhere] == ["a", "b", "halo-c"]
    assert len({job.spec.seed for job in everywhere}) == 3
    assert [job.host for job in store.submit("b", "a", "b")] == ["a", "b"]
    assert [job.host for job in store.submit(labels={"rack": "1", "role": "train"})] == ["b"]
    assert store.read(inventory.get, "b").queued_jobs == 3
    with pytest.raises(NotFound, match="did you mean 'halo-c'"):
        store.submit("a", "halo-x")
    with pytest.raises(NotFound, match="did you mean 'role=train'"):
        store.submit(labels={"role": "trian"})
    with pytest.raises(NotFound, match="no one host has all"):
        store.submit(labels={"rack": "2", "role": "train"})
    with pytest.raises(InvalidInput, match="exactly one"):
        store.submit("a", labels={"rack": "1"})


def test_jobs_are_listed_by_their_hosts_labels(store):
    store.connect("a", labels={"rack": "1"})
    store.connect("b", labels={"rack": "2"})
    _, on_b = store.submit()
    assert listed(store, labels={"rack": "2"}) == [on_b.id]
    assert listed(store, labels={"rack": "2"}, host="a") == []


def test_a_spec_that_one_host_refuses_queues_nothing(store):
    store.connect("a", runtime="nightly")
    store.connect("b")
    with pytest.raises(InvalidInput, match=r"^on b: unknown runtime 'nightly'"):
        store.submit(spec={"runtime": "nightly"})
    with pytest.raises(InvalidInput, match=r"^unknown check .* 'matmul'"):
        store.submit(spec={"checks": ["matmull"]})
    assert listed(store) == []
    assert [job.spec.runtime for job in store.submit()] == ["nightly", "default"]


def test_a_request_id_makes_a_retry_harmless(store):
    store.connect("a")
    [job] = store.submit(request_id="once")
    store.connect("b")
    assert store.submit(request_id="once") == [job]
    with pytest.raises(Conflict, match="different request"):
        store.submit(request_id="once", now=True)
    assert listed(store) == [job.id]


def test_an_id_may_be_any_unique_prefix(store):
    store.connect()
    for public_id in ("aaf0000000000000", "aaff000000000000", "ab00000000000000"):
        [job] = store.submit()
        with store.database.writing() as db:
            renaming = schema.jobs.update().where(schema.jobs.c.public_id == job.id)
            db.execute(renaming.values(public_id=public_id))
    assert store.job("AAFF").id == "aaff000000000000"
    with pytest.raises(InvalidInput, match=r"matches aaf0000000000000, aaff000000000000$"):
        store.job("aa")
    for prefix in ("ac", "%", "a_"):
        with pytest.raises(NotFound):
            store.job(prefix)


def test_pages_of_jobs_do_not_shift_and_can_be_filtered(store):
    host_epoch = store.connect("a")
    store.connect("b")
    ids = [job.id for _ in range(2) for job in store.submit()][::-1]
    failed = store.run(host_epoch, case("probe/a", "fail"))
    assert listed(store, host="b") == ids[::2]
    assert listed(store, states=["JOB_STATE_QUEUED"]) == ids[:3]
    assert listed(store, verdicts=["VERDICT_FAIL", "VERDICT_WARN"]) == [failed.id]

    first = store.read(listing.page, ListJobsRequest(page_size=2))
    store.submit()
    last = store.read(listing.page, ListJobsRequest(page_size=2, page_token=first.next_page_token))
    assert [job.id for job in [*first.jobs, *last.jobs]] == ids
    assert not last.next_page_token
    assert not last.jobs[-1].cases
    assert not last.jobs[-1].attempts[0].fingerprint.components
    with pytest.raises(InvalidInput, match="page_token"):
        store.read(inventory.page, ListHostsRequest(page_token=first.next_page_token))


def test_pages_of_hosts_are_in_order_of_name(store):
    for name in ("b", "a-2", "C", "a1"):
        store.connect(name, labels={"lower": str(name.islower())})
    request = ListHostsRequest(labels={"lower": "True"}, page_size=2)
    first = store.read(inventory.page, request)
    request.page_token = first.next_page_token
    last = store.read(inventory.page, request)
    assert [host.name for host in [*first.hosts, *last.hosts]] == ["a-2", "a1", "b"]
    assert first.hosts[0].runtimes[0].fingerprint.components == {"kernel": "kernel-a"}


def test_a_host_whose_collector_died_goes_stale_and_can_be_taken_over(store):
    store.connect()
    store.wait(59)
    with pytest.raises(Conflict, match="another agent"):
        store.connect(agent_id="new")
    store.wait(1)
    assert not store.read(inventory.get, "halo").online
    assert store.connect(agent_id="new").epoch == 2


def test_the_catalogue_of_the_fleet_is_that_of_all_its_hosts(store):
    store.connect("old")
    store.connect("new", catalogue=Catalogue(checks=[{"name": "probe"}, {"name": "soak"}]))
    with store.database.reading() as db:
        assert [check.name for check in inventory.checks(db, "").checks] == [
            "probe",
            "soak",
            "matmul",
        ]
        assert [check.name for check in inventory.checks(db, "old").checks] == ["probe", "matmul"]


def test_a_watch_of_everything_sees_each_change_once(store):
    host_epoch = store.connect()
    store.submit()
    store.run(host_epoch)
    [waiting] = store.submit()
    with store.database.reading() as db:
        watch = listing.start_watch(db, [])
    changed, watch = store.read(listing.changes, watch)
    assert changed == [waiting]
    assert store.read(listing.changes, watch) == ([], watch)

    [brief] = store.submit()
    store.run(host_epoch)
    store.run(host_epoch)
    changed, watch = store.read(listing.changes, watch)
    assert [job.id for job in changed if job.HasField("ended_at")] == [waiting.id, brief.id]
    assert store.read(listing.changes, watch) == ([], watch)
    assert not watch.over
