import pytest

from apufleet.errors import InvalidInput, NotFound
from apufleet.v1.fleet_pb2 import CreateKnownIssueRequest, ListKnownIssuesRequest
from apufleet_collector.dispatch import offers
from apufleet_collector.jobs import known_issues
from tests.support.scripted_agent import case, fingerprint, hello


def create(store, **fields):
    fields = {"cases": ["matmul/*"], "reason": "reported", **fields}
    return store.write(known_issues.create, CreateKnownIssueRequest(**fields))


def page(store, **fields):
    with store.database.reading() as db:
        return known_issues.page(db, ListKnownIssuesRequest(**fields))


def remove(store, prefix):
    with store.database.writing() as db:
        return known_issues.remove(db, prefix)


def test_a_job_a_host_or_components_name_the_stack(store):
    host_epoch = store.connect()
    store.submit()
    job = store.run(host_epoch, case("matmul/a", "fail"), stack="b")
    issues = [
        create(store, job_id=job.id[:6]),
        create(store, host="halo", runtime="default"),
        create(store, stack={"kernel": "kernel-a"}),
    ]
    assert [(m.fingerprint_digest, m.stack["kernel"], m.hosts) for m in issues] == [
        ("b", "kernel-b", 0),
        ("a", "kernel-a", 1),
        ("", "kernel-a", 1),
    ]
    store.submit()
    offered = store.start(host_epoch).known_issues
    assert [(m.id, m.fingerprint_digest, dict(m.stack)) for m in offered] == [
        (issues[0].id, "b", {}),
        (issues[1].id, "a", {}),
        (issues[2].id, "", {"kernel": "kernel-a"}),
    ]


def test_the_count_of_hosts_follows_upgrades(store):
    store.connect("one")
    store.connect("two")
    assert create(store, host="one").hosts == 2
    upgraded = hello("two")
    upgraded.host.runtimes[0].fingerprint.CopyFrom(fingerprint("b"))
    store.write(offers.connect, upgraded, "::1")
    assert page(store).known_issues[0].hosts == 1


def test_marking_again_replaces_the_reason(store):
    store.connect()
    first = create(store, host="halo")
    assert create(store, host="halo", reason="fixed upstream").id == first.id
    assert [each.reason for each in page(store).known_issues] == ["fixed upstream"]


def test_pages_removal_and_the_limit(store, monkeypatch):
    monkeypatch.setattr(known_issues, "MAX_ISSUES", 3)
    store.connect()
    ids = [create(store, host="halo", cases=[name]).id for name in "abc"]
    with pytest.raises(InvalidInput, match="already 3 known issues"):
        create(store, host="halo")
    first = page(store, page_size=2)
    assert remove(store, ids[0][:7]).id == ids[0]
    second = page(store, page_token=first.next_page_token)
    assert [each.id for each in [*first.known_issues, *second.known_issues]] == ids
    for gone in (ids[0], "%"):
        with pytest.raises(NotFound):
            remove(store, gone)


def test_bad_marks_are_refused(store):
    store.connect()
    (queued,) = store.submit()
    refusals = {
        "exactly one": {},
        "exactly one of": {"host": "halo", "stack": {"kernel": "x"}},
        "the reason must": {"host": "halo", "reason": " "},
        "one line": {"host": "halo", "reason": "a\nb"},
        "case patterns": {"host": "halo", "cases": []},
        "case pattern ''": {"host": "halo", "cases": [""]},
        "did you mean 'halo'": {"host": "hallo"},
        "unknown runtime": {"host": "halo", "runtime": "rocm"},
        "only together with a host": {"job_id": queued.id, "runtime": "default"},
        "has not run": {"job_id": queued.id},
        "did you mean 'kernel'": {"stack": {"kernal": "6"}},
        "the value of 'kernel'": {"stack": {"kernel": ""}},
    }
    for message, fields in refusals.items():
        with pytest.raises(InvalidInput, match=message):
            create(store, **fields)
    assert not page(store).known_issues
