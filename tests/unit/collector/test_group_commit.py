"""Writes that share a transaction must come out as they would have alone."""

import asyncio

import pytest
from sqlalchemy import select

from apufleet.errors import Unavailable
from apufleet.v1.agent_pb2 import AttemptKey
from apufleet.v1.job_pb2 import JOB_STATE_FINISHED, JOB_STATE_QUEUED, JOB_STATE_RUNNING
from apufleet_collector.db.schema import attempts, hosts, series, standings
from apufleet_collector.dispatch import offers, reports
from apufleet_collector.findings import reruns
from apufleet_collector.hosts import connections, cordons
from apufleet_collector.rpc.agents.group_commit import Grouper
from tests.support.scripted_agent import case, report, timing

BUILD = {"board": "halo"}
# More than it takes for PostgreSQL's updates to become one join.
HOSTS = 10


def results(number):
    return [
        timing("matmul/a", 50 if number == 0 else 100 + number, telemetry={"samples": number + 1}),
        case("probe/b", "fail" if number == 1 else "pass", message="é\t\\N\n", details={"k": '"'}),
    ]


def started(store, host_epochs):
    store.submit(*(f"h{host_epoch.host_id - 1}" for host_epoch in host_epochs))
    return [store.start(host_epoch).key for host_epoch in host_epochs]


def test_a_group_of_reports_is_stored_and_analysed_like_single_ones(store):
    host_epochs = [store.connect(f"h{number}") for number in range(HOSTS)]
    keys = started(store, host_epochs)
    told = {"stack": BUILD, "environments": [{"variables": {"A": "\\é"}}]}
    sent = [
        (host_epoch.host_id, report(key, *results(number), **told, telemetry={"samples": 7}))
        for number, (host_epoch, key) in enumerate(zip(host_epochs, keys, strict=True))
    ]
    sent[2][1].attempt.outcome = "ATTEMPT_OUTCOME_YIELDED"
    # One host names another's attempt, and one has been stored already.
    sent[3][1].key.CopyFrom(keys[4])
    assert not store.write(reports.store_report, *sent[5])
    refusals = store.write(reports.store_reports, sent)
    assert [number for number, refusal in enumerate(refusals) if refusal] == [3]
    jobs = [store.job(key.job_id) for key in keys]
    assert [job.state for job in jobs[1:4]] == [
        JOB_STATE_FINISHED,
        JOB_STATE_QUEUED,
        JOB_STATE_RUNNING,
    ]
    assert jobs[1].reason == "probe/b: é\t\\N"
    for number in set(range(HOSTS)) - {3}:
        [attempt] = jobs[number].attempts
        assert attempt.environments == sent[number][1].attempt.environments
        assert (attempt.telemetry.samples, attempt.ended_at.ToDatetime().year) == (7, 2030)
        assert not attempt.HasField("harm")
        for each in jobs[number].cases:
            each.ClearField("attempt")
        assert jobs[number].cases == results(number)
    with store.database.reading() as db:
        assert db.scalars(select(series.c.runs)).all() == [1] * (HOSTS - 1)
        failing = select(standings.c.host_id).where(standings.c.verdict == "fail")
        assert db.scalars(failing).all() == [host_epochs[1].host_id]
        assert (
            len(db.scalars(select(attempts.c.id).where(attempts.c.harm.is_(None))).all()) == HOSTS
        )
        # The slow host came first, so only the rest of its own group could show it up.
        assert reruns.due(db) == [host_epochs[0].host_id]


def cordon_all(calls):
    def work(db, host_ids, now):
        calls.append(list(host_ids))
        for host_id in host_ids:
            connections.lock(db, host_id)
            db.execute(hosts.update().where(hosts.c.id == host_id).values(cordon_reason="x"))
        return [-host_id for host_id in host_ids]

    return work


def test_one_hosts_fault_is_no_others(store):
    ids = [store.connect(f"h{number}").host_id for number in range(3)]
    calls = []

    async def write():
        grouper = Grouper(store.database, cordon_all(calls))
        items = {"h0": ids[0], "h1": 999, "h2": ids[2]}
        writes = (grouper.write(name, item) for name, item in items.items())
        return await asyncio.gather(*writes, return_exceptions=True)

    first, second, third = asyncio.run(write())
    assert calls[0] == [ids[0], 999, ids[2]]
    assert (first, third) == (-ids[0], -ids[2])
    assert isinstance(second, Exception)
    with store.database.reading() as db:
        assert cordons.reasons(db).keys() == {ids[0], ids[2]}


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_locked_host_holds_up_no_other(store):
    held, free = (store.connect(name).host_id for name in ("held", "free"))

    async def write():
        grouper = Grouper(store.database, cordon_all([]))
        with store.database.writing() as db:
            connections.lock(db, held)
            waiting = asyncio.create_task(grouper.write("held", held))
            assert await asyncio.wait_for(asyncio.create_task(grouper.write("free", free)), 30)
            assert not waiting.done()
        assert await waiting == -held

    asyncio.run(write())


def test_a_replaced_stream_gets_no_offer_in_a_group(store):
    old, other = store.connect("h0"), store.connect("h1")
    store.connect("h0")
    store.submit("h0", "h1")
    with pytest.raises(connections.Replaced):
        store.write(
            offers.offers, [(host_epoch, store.statuses[host_epoch]) for host_epoch in (other, old)]
        )
    assert store.offer(other).key == AttemptKey(job_id=store.jobs(host="h1")[0].id, number=1)


def test_work_that_may_have_been_committed_is_not_repeated(store):
    ids = [store.connect(name).host_id for name in "ab"]
    calls = []

    def work(db, host_ids, now):
        calls.append(host_ids)
        raise Unavailable("the reply to the commit was lost")

    async def write():
        grouper = Grouper(store.database, work, repeatable=False)
        return await asyncio.gather(*map(grouper.write, "ab", ids), return_exceptions=True)

    assert [type(each) for each in asyncio.run(write())] == [Unavailable] * 2
    assert calls == [ids]


def test_ids_are_looked_up_again_after_the_database_went_back_in_time(store):
    host_epoch = store.connect()
    store.submit()
    store.run(host_epoch, case("probe/a"))
    with store.database.writing() as db:
        for table in ("jobs", "standings", "cases"):
            db.exec_driver_sql(f"DELETE FROM {table}")
    store.database.engine.dispose()
    store.submit()
    assert [each.id for each in store.run(host_epoch, case("probe/a")).cases] == ["probe/a"]
