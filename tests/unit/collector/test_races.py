"""Transactions that start at the same moment, as those of several collectors would."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from sqlalchemy import insert, select, text
from sqlalchemy.exc import IntegrityError

from apufleet.errors import Conflict
from apufleet_collector.db.schema import jobs
from apufleet_collector.dispatch import offers
from apufleet_collector.jobs import transitions
from apufleet_collector.jobs.submission import submit
from apufleet_collector.policy.eligibility import AgentState
from apufleet_collector.schedules import scheduler
from tests.support.scripted_agent import case, schedule, submission
from tests.support.waiting import wait_for

on_postgresql = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)


def at_once(work, items):
    barrier = threading.Barrier(len(items))

    def run(item):
        barrier.wait()
        return work(item)

    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(run, items))


def overlapped(store, first, second):
    """Run `first`, and commit it only once `second` is waiting for one of its locks."""

    def blocked():
        with store.database.reading() as db:
            return db.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted"))

    with ThreadPoolExecutor(1) as thread:
        with store.database.writing() as db:
            won = first[0](db, *first[1:], store.now)
            rival = thread.submit(store.write, *second)
            wait_for(lambda: rival.done() or blocked(), "the rival to block")
        return won, rival.result()


@on_postgresql
def test_two_dispatchers_cannot_double_book_a_host(store):
    host_epoch = store.connect()
    [first], [_] = store.submit(), store.submit()
    won, lost = overlapped(
        store, (offers.offer, host_epoch, AgentState()), (offers.offer, host_epoch, AgentState())
    )
    assert (won.key.job_id, lost) == (first.id, None)


@on_postgresql
def test_a_job_that_is_being_cancelled_is_not_offered(store):
    host_epoch = store.connect()
    [job] = store.submit()
    assert (
        overlapped(store, (transitions.cancel, job.id), (offers.offer, host_epoch, AgentState()))[1]
        is None
    )


@on_postgresql
def test_a_retry_that_overtakes_its_request_queues_nothing_more(store):
    store.connect()
    request = (submit, submission(request_id="once"))
    first, second = overlapped(store, request, request)
    assert first == second


def test_one_of_several_new_agents_gets_a_name(store):
    def connect(agent_id):
        try:
            return store.connect(agent_id=agent_id)
        except Conflict:
            return None

    assert len(list(filter(None, at_once(connect, "abcd")))) == 1


def test_hosts_can_report_the_same_new_cases_in_any_order(store):
    host_epochs = [store.connect(name) for name in "abcd"]
    store.submit()
    cases = [case(f"probe/{number}") for number in range(200)]
    done = at_once(
        lambda host_epoch: store.run(host_epoch, *cases[:: (-1) ** host_epoch.host_id], stack="b"),
        host_epochs,
    )
    assert [job.tally.passed for job in done] == [200] * 4


@on_postgresql
def test_two_collectors_fire_a_tick_once(store):
    store.connect()
    store.apply(schedule(cron="@hourly"))
    store.wait(3600)
    [due] = store.read(scheduler.due)
    overlapped(store, (scheduler.fire, due), (scheduler.fire, due))
    assert len(store.jobs()) == 1


@on_postgresql
def test_two_collectors_cannot_both_take_the_last_slot(store):
    first, second = host_epochs = [store.connect(name) for name in "ab"]
    store.apply(schedule(cron="@hourly", max_hosts=1))
    # As stored, the first in line is busy, so the second sees no reason to wait for it.
    store.see(first, wait_reason="busy")
    store.live(3600, *host_epochs)
    won, lost = overlapped(
        store, (offers.offer, first, AgentState()), (offers.offer, second, AgentState())
    )
    assert (won.schedule, lost) == ("nightly", None)


@pytest.mark.parametrize(
    "twin", [{"tick": None}, {"state": "finished", "ended_at": datetime(2030, 1, 2, tzinfo=UTC)}]
)
def test_the_database_refuses_a_second_job_for_a_tick_or_beside_an_unfinished_one(store, twin):
    host_epoch = store.connect()
    store.apply(schedule(cron="@hourly"))
    store.live(3600, host_epoch)
    with store.database.reading() as db:
        row = db.execute(select(jobs)).one()._asdict()
    with pytest.raises(IntegrityError), store.database.writing() as db:
        db.execute(insert(jobs), row | {"id": 99, "public_id": "twin", **twin})
