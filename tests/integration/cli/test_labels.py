"""Narrowing lists by label, against a real collector."""

import json

import pytest

from apufleet.errors import ApufleetError
from apufleet.v1.agent_pb2 import AgedEvent
from apufleet.v1.fleet_pb2 import ListHostsResponse
from apufleet_collector.db import urls
from apufleet_collector.db.database import opened
from apufleet_collector.hosts import kernel_events
from tests.support.fleet import Fleet
from tests.support.scripted_agent import case, timing
from tests.support.stores import Store

LABELS = {"a1": {"rack": "a", "role": "train"}, "a2": {"rack": "a"}, "b1": {"rack": "b"}}
LISTS = ("jobs", "findings", "events", "history", "export")


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labelled")
    with opened(urls.sqlite(directory / "labelled.db")) as database:
        store = Store(database)
        for name, labels in LABELS.items():
            host_epoch = store.connect(name, labels=labels)
            store.submit(name)
            store.run(host_epoch, case("probe/kernel", "fail"), timing("matmul/bf16/4096", 1e12))
            event = AgedEvent(event={"sequence": 1, "kind": "reset", "message": "GPU reset"})
            store.write(kernel_events.store, host_epoch.host_id, [event])
        store.connect("c1", labels={"rack": "c"})
    fleet = Fleet(directory)
    yield fleet.collector("--db", f"sqlite:///{directory}/labelled.db")
    fleet.close()


@pytest.mark.parametrize("command", LISTS)
def test_a_list_has_only_the_hosts_with_all_the_labels(collector, command):
    def hosts(*options, env=None):
        text = collector.cli(command, "--json", *options, env=env).stdout
        found = map(json.loads, text.splitlines()) if command == "export" else json.loads(text)
        return {each["host"] for each in found}

    assert hosts("-l", "rack=a") == {"a1", "a2"}
    assert hosts("-l", "rack=a", "--label", "role=train") == {"a1"}
    assert hosts("-l", "rack=a", "--host", "?1") == {"a1"}
    assert hosts(env={"APUFLEET_LABEL": "rack=a"}) == {"a1", "a2", "b1"}
    mistyped = collector.cli(command, "-l", "role=trian")
    assert (mistyped.returncode, "did you mean 'role=train'?" in mistyped.stderr) == (2, True)


def test_what_is_said_of_a_list_is_about_the_labelled_hosts(collector):
    def said(command):
        return collector.cli(command, "-l", "rack=c").stdout

    assert said("jobs") == "No job matches.\n"
    assert said("findings").startswith("No open findings on hosts with rack=c.")
    assert "`apufleet submit benchmark --label rack=c`" in said("history")
    with collector.client() as client:
        assert client.coverage(labels={"rack": "a"}).learning == 2
        assert {each.host for each in client.results(job="last", labels={"rack": "a"})} == {"a2"}


def test_hosts_suggests_a_label_and_exits_with_0(collector):
    done = collector.cli("hosts", "-l", "role=trian")
    assert (done.returncode, done.stdout) == (0, "No host has role=trian.\n")
    assert "did you mean 'role=train'?" in done.stderr
    assert not collector.cli("hosts", "-l", "role=train", "--health", "stale").stderr


def test_labels_are_not_sent_to_a_collector_that_would_ignore_them(collector, monkeypatch):
    with collector.client() as client:
        # As a collector of 0.1.0 answers.
        monkeypatch.setattr(client, "_call", lambda *_: ListHostsResponse(hosts=[{"name": "a1"}]))
        with pytest.raises(ApufleetError, match="too old"):
            client.jobs(labels={"rack": "a"})
