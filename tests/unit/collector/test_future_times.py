"""What a clock that was ahead leaves in the database."""

from datetime import UTC, datetime, timedelta

import pytest

from apufleet.v1 import job_pb2
from apufleet_collector.access import certificates
from apufleet_collector.hosts import inventory
from apufleet_collector.maintenance import future_times
from tests.support.health_model import Host
from tests.support.scripted_agent import case, schedule

HOUR, DAY = 3600, 86400


def mend(store):
    assert store.read(future_times.are_stored)
    store.write(future_times.bring_back)
    assert not store.read(future_times.are_stored)


@pytest.mark.parametrize("timing", [{"cron": "0 3 * * *"}, {"every": {"seconds": DAY}}])
@pytest.mark.parametrize("ahead", [3 * DAY, 365 * DAY])
def test_a_schedule_goes_on_and_passes_the_tick_that_it_had_early(store, timing, ahead):
    host = store.connect()
    store.apply(schedule(**timing))
    store.live(ahead, host)
    store.run(host, case("probe/a"))
    store.wait(-ahead)
    mend(store)
    ran = 0
    for _ in range(5):
        store.live(DAY, host)
        if store.jobs(states=[job_pb2.JOB_STATE_QUEUED]):
            ran += bool(store.run(host, case("probe/a")))
    assert ran == (4 if ahead < 5 * DAY else 5)


def test_a_schedule_and_a_host_from_then_are_not_overdue_at_once_but_in_the_usual_time(store):
    store.wait(365 * DAY)
    host = Host(store)
    store.apply(schedule(spec={"checks": ["matmul"]}, cron="@daily"))
    store.wait(-365 * DAY)
    host.run("correctness")
    assert host.health() == "healthy"
    mend(store)
    store.wait(7 * DAY)
    host.run("correctness")
    assert host.health() == "healthy"
    store.wait(2 * DAY)
    host.run("correctness")
    assert ["overdue" in each.cause for each in host.reasons()] == [True]


def test_a_silent_attempt_is_lost_and_its_host_goes_offline_in_the_usual_time(store):
    store.wait(365 * DAY)
    host = store.connect()
    [job] = store.submit()
    store.start(host)
    store.wait(-365 * DAY)
    mend(store)
    store.live(30)
    assert store.job(job.id).state == job_pb2.JOB_STATE_RUNNING
    store.live(2 * HOUR)
    assert store.job(job.id).state == job_pb2.JOB_STATE_QUEUED
    assert not store.read(inventory.get, "halo").online


def test_nothing_is_changed_by_a_right_clock_or_by_one_that_was_never_set(store):
    host = store.connect()
    store.apply(schedule(cron="0 3 1 1 *"))
    store.live(HOUR, host)
    assert not store.read(future_times.are_stored)
    store.now = datetime(1970, 1, 2, tzinfo=UTC)
    assert not store.read(future_times.are_stored)


def test_the_ca_is_valid_by_any_clock_and_a_dated_certificate_names_the_clock():
    authority, now = certificates.make_authority(), datetime.now(UTC)
    for time in (datetime(1970, 1, 2, tzinfo=UTC), now, now + timedelta(days=36500)):
        for pair in (authority, certificates.issue(authority, ["a"])):
            assert not certificates.why_invalid(pair.chain, time)
    early = certificates.issue(authority, ["a"], now + timedelta(days=365))
    assert "clock says" in certificates.why_invalid(early.chain, now)


def test_a_tick_that_comes_again_leaves_its_own_waiting_job(store):
    host = store.connect()
    store.apply(schedule(cron="0 3 * * *"))
    store.live(3 * HOUR + 120, host)
    store.wait(-300)
    mend(store)
    store.live(600, host)
    assert [job.state for job in store.jobs()] == [job_pb2.JOB_STATE_QUEUED]
