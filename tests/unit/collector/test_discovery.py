"""Which targets and labels Prometheus is given. Nothing here opens a connection."""

from datetime import UTC, datetime

import pytest

from apufleet_collector.views.fleet import HostSummary
from apufleet_collector.web.discovery import groups

COLLECTOR, ELSEWHERE = "192.0.2.1", "192.0.2.2"
LOCALLY, REMOTELY = ("127.0.0.1", "127.0.0.1"), (ELSEWHERE, COLLECTOR)


def summary(name="halo", peer="192.0.2.7", metrics="0.0.0.0:21151", online=True, labels=None):
    return HostSummary(name, labels or {}, online, "idle", "", "", datetime.now(UTC), peer, metrics)


def targets(*hosts, ends=REMOTELY):
    return {each["labels"]["host"]: each["targets"] for each in groups(hosts, *ends)}


@pytest.mark.parametrize(
    ("peer", "metrics", "ends", "target"),
    [
        ("192.0.2.7", "0.0.0.0:21151", REMOTELY, "192.0.2.7:21151"),
        ("::ffff:192.0.2.7", "0.0.0.0:9000", REMOTELY, "192.0.2.7:9000"),
        ("2001:db8::7", "[::]:21151", REMOTELY, "[2001:db8::7]:21151"),
        ("2001:db8::7", "0.0.0.0:21151", REMOTELY, None),
        ("192.0.2.7", "198.51.100.7:21151", REMOTELY, "198.51.100.7:21151"),
        ("192.0.2.7", "Halo.example.org:21151", REMOTELY, "halo.example.org:21151"),
        ("127.0.0.1", "0.0.0.0:21151", REMOTELY, f"{COLLECTOR}:21151"),
        ("::1", "0.0.0.0:21151", ("::1", "::1"), "127.0.0.1:21151"),
        ("127.0.0.1", "127.0.0.1:21151", LOCALLY, "127.0.0.1:21151"),
        (COLLECTOR, "127.0.0.1:21151", (COLLECTOR, COLLECTOR), "127.0.0.1:21151"),
        ("127.0.0.1", "127.0.0.1:21151", REMOTELY, None),
        ("192.0.2.7", "127.0.0.1:21151", LOCALLY, None),
        ("192.0.2.7", "localhost:21151", LOCALLY, None),
        ("192.0.2.7", "[::ffff:127.0.0.1]:21151", LOCALLY, None),
        ("192.0.2.7", "[fe80::7]:21151", REMOTELY, None),
        ("fe80::7%eth0", "[::]:21151", REMOTELY, None),
        ("192.0.2.7", "192.0.2.7:21151/other", REMOTELY, None),
        ("192.0.2.7", "user@192.0.2.7:21151", REMOTELY, None),
        ("192.0.2.7", "192.0.2.7:0", REMOTELY, None),
        ("192.0.2.7", "", REMOTELY, None),
    ],
)
def test_where_an_agent_is_scraped(peer, metrics, ends, target):
    found = targets(summary(peer=peer, metrics=metrics), ends=ends)
    assert found == ({"halo": [target]} if target else {})


def test_an_offline_host_stays_until_another_has_its_address():
    gone = summary("gone", online=False)
    assert list(targets(gone)) == ["gone"]
    assert list(targets(gone, summary("new"))) == ["new"]


def test_a_host_cannot_take_the_address_of_another():
    other = summary("other", peer="192.0.2.8", metrics="192.0.2.7:21151")
    assert list(targets(other, summary())) == ["halo"]


def test_hosts_behind_one_address_are_left_out_unless_their_ports_differ():
    assert list(targets(summary("a"), summary("b"), summary("c", metrics=":9000"))) == ["c"]


def test_no_label_of_a_host_means_anything_to_prometheus():
    names = ("job", "instance", "host", "__metrics_path__", "a_b", "a.b", "example.org/rack")
    [group] = groups([summary(labels={name: name for name in names})], *REMOTELY)
    assert group["labels"] == {
        "host": "halo",
        "label_job": "job",
        "label_instance": "instance",
        "label_host": "host",
        "label___metrics_path__": "__metrics_path__",
        "label_a_b": "a_b",
        "label_example_org_rack": "example.org/rack",
    }
