"""The series on which alerts rest, on both engines."""

from datetime import UTC, datetime

import pytest

from apufleet.stacks import build_of
from apufleet.v1.finding_pb2 import AcknowledgeFindingRequest
from apufleet_collector.findings import triage
from apufleet_collector.web.metrics import exposition
from tests.support.scrapes import Scrape
from tests.support.scripted_agent import case, timing

OLD, NEW = {"kernel": "6.17", "torch": "2.9"}, {"kernel": "6.18", "torch": "2.9"}


@pytest.fixture
def store(store):
    store.now = datetime.now(UTC)
    return store


def scrape(store):
    return Scrape(exposition(store.database, []))


def run(store, host, *cases, stack=OLD, times=1):
    host_epoch = store.connect(host, stack=stack)
    for _ in range(times):
        store.wait(1)
        store.submit(host)
        store.run(host_epoch, *cases, stack=stack)


def failures(store, label):
    return {s.labels["host"]: s.labels[label] for s in scrape(store).all("apufleet_failure")}


def test_presence_and_attention(store):
    store.see(store.connect("stuck"), state="busy", attention="a worker outlived SIGKILL")
    store.see(store.connect("laptop", labels={"sleeps": "true"}), connected=False)
    found = scrape(store)
    assert found.by("apufleet_host_online", "sleeps") == {"false": 1, "true": 0}
    assert found.by("apufleet_host_status", "state") == {"busy": 1, "offline": 1}
    assert found.by("apufleet_host_needs_attention", "host") == {"stuck": 1}
    joined = found.value("apufleet_host_joined_timestamp_seconds", host="laptop")
    assert joined == int(store.now.timestamp())


def test_a_stack_and_when_it_changed(store):
    store.connect(stack=OLD)
    assert not scrape(store).all("apufleet_stack_change_timestamp_seconds")
    store.wait(10)
    store.connect(stack=(odd := NEW | {"rocm": '7"\\\n' + "x" * 500}))
    found = scrape(store)
    [info] = found.all("apufleet_stack_info", build=build_of(odd), kernel="6.18")
    assert info.labels["rocm"] == odd["rocm"][:100]
    assert found.value("apufleet_stack_change_timestamp_seconds") == int(store.now.timestamp())


def test_a_failure_is_the_hosts_until_its_build_shares_it(store):
    run(store, "good", case("probe/a"))
    run(store, "bad", case("probe/a", "fail"))
    run(store, "first", case("probe/a", "fail"), stack=NEW)
    assert failures(store, "scope") == {"bad": "host", "first": "host"}
    run(store, "second", case("probe/a", "fail"), stack=NEW)
    assert failures(store, "scope") == {"bad": "host", "first": "build", "second": "build"}
    assert failures(store, "build")["second"] == build_of(NEW)
    run(store, "bad", case("probe/a"))
    assert "bad" not in failures(store, "scope")


def test_an_acknowledgement_covers_only_its_own_cases(store):
    run(store, "halo", case("probe/a"))
    run(store, "halo", case("probe/a", "fail"))
    assert failures(store, "state") == {"halo": "open"}
    [finding] = store.read(triage.unended)
    store.write(triage.acknowledge, AcknowledgeFindingRequest(id=finding.id))
    assert failures(store, "state") == {"halo": "acknowledged"}
    run(store, "halo", case("probe/a", "fail"), case("probe/b", "fail"))
    assert failures(store, "state") == {"halo": "open"}


def test_an_error_beside_an_acknowledged_failure_does_not_open_it(store):
    run(store, "halo", case("probe/a", "fail"))
    run(store, "halo", case("probe/import-torch", "error"))
    [finding] = store.read(triage.unended)
    store.write(triage.acknowledge, AcknowledgeFindingRequest(id=finding.id))
    assert failures(store, "state") == {"halo": "acknowledged"}


def test_a_finding_names_the_build_on_which_it_began(store):
    run(store, "halo", timing("matmul/bf16/4096", 30e12), times=5)
    run(store, "halo", timing("matmul/bf16/4096", 20e12), stack=NEW, times=3)
    assert scrape(store).by("apufleet_findings", "build", kind="regression") == {build_of(NEW): 1}
