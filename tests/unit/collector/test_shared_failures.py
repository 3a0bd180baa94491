"""What hosts are told of their failures, on both engines."""

from apufleet_collector.findings import shared_failures
from tests.support.scripted_agent import case


def test_each_failing_host_is_told_its_job_and_the_cases_that_its_build_shares(store):
    jobs, revisions = {}, set()
    for host, x, y in (("a", "fail", "pass"), ("b", "fail", "fail"), ("c", "skip", "pass")):
        host_epoch = store.connect(host)
        store.submit(host)
        cases = case("probe/x", x), case("probe/y", y)
        jobs[host] = store.run(host_epoch, *cases, stack={"kernel": "6.17"}).id
        with store.database.reading() as db:
            revisions.add(shared_failures.revision(db))
    told = {
        host: [(failure.check, failure.job, cases) for failure, cases in found]
        for host, found in store.read(shared_failures.by_host).items()
    }
    assert told == {"a": [("probe", jobs["a"], ("probe/x",))], "b": [("probe", jobs["b"], ())]}
    assert len(revisions) == 3
