"""Two machines under one name, and one machine that comes back in a way that looks like two."""

import pytest

from apufleet_collector.hosts import connections
from apufleet_collector.hosts.rivals import NameTaken
from apufleet_collector.views import health


def knock(store, **machine):
    """Connect as the service does. None if it is refused."""
    try:
        return store.connect(**machine)
    except NameTaken as error:
        with store.database.writing() as db:
            connections.note_rival(db, "halo", error.rivalry)
        return None


def is_told(store):
    reasons = store.read(health.host, "halo").health_reasons
    return any(each.kind == "shared_name" for each in reasons)


def contest(store):
    first = store.connect()
    assert not knock(store, instance="clone")
    store.live(15, first)
    assert not knock(store, instance="clone")
    return first


def test_a_clone_is_refused_and_told_of_until_it_goes(store):
    first = contest(store)
    assert is_told(store)
    first = knock(store)
    assert first
    assert is_told(store)
    store.live(121, first)
    assert not is_told(store)


def test_the_first_machine_keeps_its_name_through_an_outage_of_the_collector(store):
    store.see(contest(store), connected=False)
    store.wait(100)
    assert not knock(store, instance="clone")
    store.wait(30)
    assert not knock(store, instance="clone")
    assert knock(store)


def test_the_clone_gets_the_name_once_the_first_has_stayed_away(store):
    store.see(contest(store), connected=False)
    assert not knock(store, instance="clone")
    store.wait(41)
    assert knock(store, instance="clone")
    assert not is_told(store)


def test_a_machine_that_has_crashed_is_no_rival_of_its_own_dead_connection(store):
    old = store.connect()
    store.wait(20)
    for _ in range(2):
        assert not knock(store, instance="next boot")
        assert not is_told(store)
        store.wait(10)
    store.see(old, connected=False)
    assert knock(store, instance="next boot")


def test_an_agent_may_replace_its_own_connection_any_number_of_times(store):
    assert all(knock(store) for _ in range(10))


@pytest.mark.parametrize("instance", ["", "a copy of a running machine"])
def test_clones_that_look_alike_stop_evicting_each_other(store, instance):
    results = []
    for address in ["10.0.0.1", "10.0.0.2", "10.0.0.1", "10.0.0.2"]:
        results.append(knock(store, instance=instance, address=address))
        store.wait(2)
    assert list(map(bool, results)) == [True, True, True, False]
    for _ in range(10):
        store.live(30, results[2])
        assert not knock(store, instance=instance, address="10.0.0.2")
    assert is_told(store)


def test_a_stranger_does_not_keep_an_agent_of_the_first_release_from_reconnecting(store):
    store.connect(instance="")
    assert not knock(store, instance="", agent_id="another")
    assert knock(store, instance="")
