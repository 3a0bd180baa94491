"""Compare, ListStacks and ListResults in the store."""

import pytest

from apufleet.errors import InvalidInput
from apufleet.v1.comparison_pb2 import CompareRequest, ListResultsRequest, ListStacksRequest
from apufleet_collector.views import comparisons, exports, stacks
from tests.support.scripted_agent import case
from tests.support.timed_cases import timed


def ask(store, function, request):
    with store.database.reading() as db:
        return function(db, request)


def run(store, host_epoch, host, *cases, spec=None, **attempt):
    store.wait(60)
    store.submit(host, spec=spec, now=True)
    return store.run(host_epoch, *cases, **attempt)


def test_a_host_stands_for_its_plain_jobs_on_its_latest_stack(store, monkeypatch):
    monkeypatch.setattr(comparisons, "JOBS_READ", 2)
    a, b = store.connect("a"), store.connect("b")
    reference = run(store, a, "a", timed("matmul/x", 100), timed("matmul/old", 1), case("probe/p"))
    hosts = CompareRequest(before={"host": "a"}, after={"host": "b"})
    with pytest.raises(InvalidInput, match="runtime default on b has no recent results"):
        ask(store, comparisons.compare, hosts)
    run(store, b, "b", timed("matmul/old", 1))
    run(store, b, "b", timed("matmul/x", 50), stack="b", spec={"checks": ["matmul"]})
    for _ in range(3):
        run(store, b, "b", case("probe/p"), stack="b", spec={"checks": ["probe"]})
    env = {"env": {"HSA_ENABLE_SDMA": "0"}}
    tried = run(store, b, "b", timed("matmul/x", 200), stack="b", spec=env)

    found = ask(store, comparisons.compare, hosts)
    assert [(each.case_id, each.change, each.HasField("after")) for each in found.cases] == [
        ("matmul/x", -0.5, True),
        ("matmul/old", 0, False),
    ]
    assert (found.after.runtime, found.unchanged.passed) == ("default", 1)
    assert [each.after for each in found.stack_changes] == ["kernel-b"]

    sides = {"before": {"job_id": reference.id[:8]}, "after": {"job_id": tried.id}}
    found = ask(store, comparisons.compare, CompareRequest(**sides, cases=["x"]))
    assert [each.change for each in found.cases] == [1]
    assert [each.component for each in found.stack_changes] == ["kernel", "env.HSA_ENABLE_SDMA"]

    (queued,) = store.submit("a")
    for side, why in [
        ({}, "exactly one"),
        ({"job_id": queued.id}, "no results to compare: it is queued"),
        ({"job_id": tried.id, "runtime": "default"}, "only together with a host"),
        ({"host": "a", "runtime": "defualt"}, "did you mean 'default'"),
    ]:
        with pytest.raises(InvalidInput, match=why):
            ask(store, comparisons.compare, CompareRequest(before={"host": "a"}, after=side))


def test_stacks_are_grouped_with_the_most_common_first(store):
    for name, stack in {"a": "new", "b": "old", "c": "old", "d": ""}.items():
        store.connect(name, stack=stack, labels={"rack": "1" if name < "c" else "2"})

    def groups(**fields):
        found = ask(store, stacks.group, ListStacksRequest(**fields)).stacks
        return [(each.fingerprint.digest, "".join(m.host for m in each.members)) for each in found]

    assert groups() == [("old", "bc"), ("new", "a"), ("", "d")]
    assert groups(components=["kernel"], labels={"rack": "1"}) == [("", "a"), ("", "b")]
    with pytest.raises(InvalidInput, match="did you mean 'kernel'"):
        groups(components=["kernal"])
    with pytest.raises(InvalidInput, match="unknown runtime"):
        groups(runtime="nightly")


def test_pages_of_results_hold_whole_attempts_each_with_its_own_stack(store, monkeypatch):
    a, b = store.connect("a"), store.connect("b")
    run(store, a, "a", case("probe/1"), case("probe/2"), outcome="yielded")
    restarted = store.run(a, case("probe/1"), stack="b")
    run(store, b, "b", case("matmul/3"))

    def paged(**fields):
        request, found = ListResultsRequest(**fields), []
        while True:
            page = ask(store, exports.page, request)
            found.append([each.case.id[-1] + each.fingerprint.digest for each in page.results])
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    assert paged(page_size=1) == [["1a", "2a"], ["1b"], ["3a"]]
    assert paged(job_id=restarted.id) == [["1a", "2a", "1b"]]
    assert paged(host="b") == paged(since=store.now) == [["3a"]]
    monkeypatch.setattr(exports, "MAX_ATTEMPTS", 2)
    assert paged(cases=["matmul"]) == [[], ["3a"]]
    with pytest.raises(InvalidInput, match="since"):
        paged(since={"seconds": 2**62})
