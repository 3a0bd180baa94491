"""Bad build or bad machine, and what an agent of the first release is told, on both engines."""

from apufleet.v1.finding_pb2 import SUSPECT_BUILD
from apufleet_collector.findings import triage
from apufleet_collector.views import fleet, health_records
from tests.support.scripted_agent import case


def run(store, host, stack, *cases):
    host_epoch = store.connect(host, stack=stack)
    store.submit(host)
    return host_epoch.host_id, store.run(host_epoch, *cases, stack=stack).id


def blaming_the_build(store):
    """The hosts whose failure is the build's, on which their findings must agree."""
    shared = {each.place[0] for each in store.read(fleet.failures) if each.shared}
    findings = store.read(triage.unended)
    assert shared == {each.host for each in findings if each.attribution.suspect == SUSPECT_BUILD}
    return shared


def test_each_failing_host_is_told_its_job_and_the_cases_that_its_build_shares(store):
    ran, revisions = {}, set()
    for host, x, y in (("a", "fail", "pass"), ("b", "fail", "fail"), ("c", "skip", "pass")):
        ran[host] = run(store, host, "6.17", case("probe/x", x), case("probe/y", y))
        with store.database.reading() as db:
            revisions.add(health_records.revision(db))
    told = store.read(health_records.read, {host_id: False for host_id, _ in ran.values()})
    assert {
        host: [(each.check, each.job_id, each.shared_cases) for each in told[key].failing.checks]
        for host, (key, _) in ran.items()
    } == {"a": [("probe", ran["a"][1], ["probe/x"])], "b": [("probe", ran["b"][1], [])], "c": []}
    assert len(revisions) == 3
    assert blaming_the_build(store) == {"a"}


def test_a_hosts_record_changes_when_another_comes_to_share_its_failure(store):
    first, _ = run(store, "a", "new", case("probe/x", "fail"))
    other, _ = run(store, "b", "old", case("probe/x"))
    before = store.read(health_records.revisions)
    run(store, "c", "new", case("probe/x", "fail"))
    after = store.read(health_records.revisions)
    assert (before[first] == after[first], before[other] == after[other]) == (False, True)


def test_the_last_host_of_a_rollback_is_not_blamed(store):
    for host in "abc":
        run(store, host, "new", case("probe/x", "fail"))
    for host in "ab":
        run(store, host, "old", case("probe/x"))
    assert blaming_the_build(store) == {"c"}


def test_hosts_that_have_moved_on_still_speak_for_their_old_build(store):
    for host, verdict in (("a", "fail"), ("b", "fail"), ("c", "pass"), ("d", "pass")):
        run(store, host, "old", case("probe/x", verdict))
    for host in "bcd":
        run(store, host, "new", case("probe/x"))
    assert blaming_the_build(store) == set()


def test_a_fault_that_two_builds_have_is_no_hosts_own(store):
    for host, stack in zip("abcd", ("one", "one", "two", "two"), strict=True):
        run(store, host, stack, case("probe/x", "fail"))
    assert blaming_the_build(store) == set("abcd")
