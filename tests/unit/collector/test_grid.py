"""Which passes the fleet page shows as outdated."""

from apufleet.policy.health import Assessment
from apufleet.stacks import build_of
from apufleet.v1.health_pb2 import HEALTH_HEALTHY
from apufleet_collector.views import fleet, health
from apufleet_collector.web import grid
from tests.support.health_model import BASIC, Host, result
from tests.support.scripted_agent import fingerprint


def outdated(store, host):
    with store.database.reading() as db:
        table = grid.build(fleet.read(db, store.now), health.of_hosts(db, store.now), [], {})
        builds = fleet.on_other_builds(db, [host.epoch.host_id])
        grid.fill(table.rows.items, fleet.verdicts(db), {}, builds, [])
    return table.rows.items[0].outdated


def test_a_pass_on_an_older_build_is_outdated_until_its_check_tests_something(store):
    host = Host(store)
    host.run()
    assert outdated(store, host) == {}
    host.connect("b")
    host.end(host.start("quick"), *map(result, BASIC), empty=["matmul"])
    assert host.health() == "healthy"
    old, new = (build_of(fingerprint(stack).components) for stack in "ab")
    assert outdated(store, host) == {"matmul": f"it ran on build {old}, and the build is now {new}"}
    host.run("matmul")
    assert outdated(store, host) == {}


def test_nor_does_a_part_of_the_check_renew_it(store):
    host = Host(store)
    host.run("matmul")
    host.connect("b")
    host.run("matmul", cases=["matmul/square"])
    assert "the build is now" in outdated(store, host)["matmul"]
    host.end(host.start("matmul"), result("matmul/square"), outcome="cancelled")
    assert "the build is now" in outdated(store, host)["matmul"]
    host.run("matmul", params={"sizes": "8"})
    assert outdated(store, host) == {}


def test_a_stale_pass_gives_the_hosts_reason(store):
    host = Host(store)
    host.run()
    store.wait(9 * 86400)
    why = "the basic cases in runtime default last ran over 8d ago"
    assert outdated(store, host) == {"probe": why, "numerics": why}


def test_a_pass_in_one_runtime_does_not_hide_an_outdated_one_in_another(store):
    Host(store)
    [host] = store.read(fleet.read)
    row = grid.Row(host, Assessment(HEALTH_HEALTHY, []), set())
    fresh, old = (
        fleet.CheckVerdict(host.name, runtime, "matmul", "gpu", "pass", store.now, "job", None)
        for runtime in ("nightly", "stable")
    )
    grid.fill([row], [fresh, old], {}, {old.place: ("", "b")}, [])
    assert row.cells == {"matmul": old}
    assert row.outdated == {"matmul": "it ran on an unknown build, and the build is now b"}
