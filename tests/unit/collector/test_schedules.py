"""Schedules in the store, on both engines. The clock starts on a Tuesday at midnight, UTC."""

from datetime import UTC, timedelta

import pytest

from apufleet.errors import Conflict, InvalidInput, NotFound
from apufleet.v1 import fleet_pb2 as api
from apufleet.v1.agent_pb2 import OfferReply
from apufleet_collector.db.columns import STATES, VERDICTS
from apufleet_collector.dispatch import offers
from apufleet_collector.hosts import connections
from apufleet_collector.schedules import definitions, scheduler
from tests.support.scripted_agent import case, hello, schedule

HOUR = 3600
BUSY = {"state": "busy", "state_reason": "ollama is at work", "wait_reason": "busy"}


def hourly(name="hourly", **fields):
    return schedule(name, every={"seconds": HOUR}, **fields)


def states(store, **filters):
    return [STATES.word(job.state) for job in store.jobs(**filters)]


def listed(store):
    return store.read(definitions.page, api.ListSchedulesRequest()).schedules


def pause(store, paused):
    return store.write(definitions.pause, api.PauseScheduleRequest(name="hourly", paused=paused))


def describe(store, host_epoch, **runtime):
    store.write(connections.describe, host_epoch, hello("halo", **runtime).host)
    store.fire()


@pytest.fixture
def host_epoch(store):
    return store.connect()


def test_apply_says_what_it_changes_and_a_dry_run_changes_nothing(store, host_epoch):
    store.apply(hourly("kept"), hourly("edited"), hourly("gone"))
    before = listed(store)
    wanted = [hourly("new", labels={"rack": "9"}), hourly("kept"), hourly("edited", priority=2)]
    dry = store.apply(*wanted, prune=True, dry_run=True)
    assert listed(store) == before
    assert store.apply(*wanted, prune=True) == dry
    assert [(api.ScheduleAction.Name(c.action)[16:], *c.fields) for c in dry] == [
        ("UPDATED", "priority"),
        ("DELETED",),
        ("UNCHANGED",),
        ("CREATED",),
    ]
    assert "selects no host yet" in dry[3].warnings[0]
    assert [(each.name, each.hosts) for each in listed(store)] == [
        ("edited", 1),
        ("kept", 1),
        ("new", 0),
    ]
    times = [time.ToDatetime(UTC) - store.now for time in listed(store)[0].next_times]
    assert times == [timedelta(hours=hours) for hours in (1, 2, 3)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cron": "0 0 30 2 *"}, "cron: .* never fires"),
        ({"deadline": {"seconds": -1}}, "deadline: "),
        ({"labels": {"a b": ""}}, "labels: "),
        ({"spec": {"checks": ["quik"]}}, "checks: .*did you mean 'quick'"),
        ({"spec": {"checks": ["quick"], "params": {"sizes": "0"}}}, "params: "),
        ({"spec": {"checks": ["quick"], "runtime": "rocm"}}, "runtime: unknown runtime"),
        ({"spec": {"checks": ["x"], "devices": ["tpu"]}, "labels": {"no": "host"}}, "devices: "),
        ({"name": "good"}, "name: it is given twice"),
    ],
)
def test_one_wrong_schedule_stops_all(store, host_epoch, fields, message):
    with pytest.raises(InvalidInput, match=f"^schedule (nightly|good): {message}"):
        store.apply(hourly("good"), schedule(**fields))
    assert not listed(store)


def test_a_host_that_cannot_run_it_gets_an_error(store, host_epoch):
    store.connect("odd", runtime="other")
    [change] = store.apply(hourly(spec={"checks": ["quick"], "runtime": "default"}))
    assert "on odd: unknown runtime" in change.warnings[0]
    store.live(HOUR, host_epoch)
    good, bad = store.jobs(schedule="hourly")
    assert (STATES.word(good.state), good.schedule) == ("queued", "hourly")
    assert (STATES.word(bad.state), VERDICTS.word(bad.verdict)) == ("finished", "error")
    assert "unknown runtime 'default'" in bad.reason


def test_a_tick_without_idle_time_expires_with_the_reason(store, host_epoch):
    store.apply(hourly())
    store.see(host_epoch, **BUSY)
    store.live(HOUR, host_epoch)
    assert store.jobs()[0].deadline.ToDatetime(UTC) == store.now + timedelta(hours=1)
    store.live(HOUR, host_epoch)
    assert states(store) == ["expired", "queued"]
    assert store.jobs()[0].reason.endswith("next tick: halo is busy: ollama is at work")


@pytest.mark.parametrize("deadline", [None, {"seconds": 600}])
def test_missed_ticks_become_one_job(store, host_epoch, deadline):
    store.apply(hourly(deadline=deadline))
    store.live(50.5 * HOUR, host_epoch)
    assert states(store) == ["queued"]
    for _ in range(30):
        store.live(HOUR)
    assert states(store) == ["expired"]
    assert store.jobs()[0].reason.endswith("halo is offline")
    store.wait(900)
    host_epoch = store.connect()
    store.fire()
    store.run(host_epoch, case("probe/a"))
    store.live(1, host_epoch)
    assert states(store) == ["expired", "finished"]


def test_a_job_under_way_outlives_ticks_but_not_its_deadline(store, host_epoch):
    store.apply(hourly(deadline={"seconds": 4 * HOUR}))
    store.live(HOUR, host_epoch)
    store.run(host_epoch, case("probe/a"), outcome="yielded")
    store.live(4 * HOUR, host_epoch)
    assert states(store) == ["expired", "queued"]
    store.apply(hourly())
    offer = store.start(host_epoch)
    store.live(HOUR - 1800, host_epoch)
    store.report(host_epoch, offer.key, case("probe/a"), outcome="yielded")
    store.live(9 * HOUR + 1799, host_epoch)
    offer = store.start(host_epoch)
    store.live(1, host_epoch)
    assert states(store) == ["expired", "running"]
    assert [each.id for each in offer.finished] == ["probe/a"]


def test_a_job_under_way_expires_once_it_has_stopped_moving(store, host_epoch):
    store.apply(hourly())
    store.live(HOUR, host_epoch)
    store.run(host_epoch, case("probe/a"), outcome="yielded")
    store.live(47 * HOUR, host_epoch)
    store.run(host_epoch, outcome="yielded")
    assert states(store) == ["queued"]
    store.live(2 * HOUR, host_epoch)
    assert (states(store)[0], states(store)[-1]) == ("expired", "queued")


def test_windows_and_pauses_hold_jobs_but_not_those_that_an_operator_fires(store, host_epoch):
    store.apply(hourly(windows=["Tue 02:30-03:00"], time_zone="Europe/Berlin"))
    store.live(HOUR, host_epoch)
    assert store.offer(host_epoch) is None
    assert store.jobs()[0].reason.endswith("which opens Tue 2030-01-01 01:30 UTC")
    store.live(2400, host_epoch)
    offer = store.start(host_epoch)
    assert (offer.schedule, offer.window.seconds) == ("hourly", 1200)
    store.report(host_epoch, offer.key, outcome="yielded")
    assert not pause(store, True).next_times
    assert store.offer(host_epoch) is None
    assert store.jobs()[0].reason.startswith("schedule hourly is paused")

    store.live(5 * HOUR, host_epoch)
    request = api.RunScheduleRequest(name="hourly", request_id="once")
    [job] = store.write(scheduler.run_now, request)
    offer = store.start(host_epoch)
    assert (job.id, offer.HasField("window")) == (offer.key.job_id, False)
    store.report(host_epoch, offer.key, case("probe/a"))
    assert [again.id for again in store.write(scheduler.run_now, request)] == [job.id]
    with pytest.raises(Conflict):
        store.submit(request_id="once")
    assert store.apply(hourly())[0].schedule.paused
    assert not store.apply(hourly(), unpause=["hourly"])[0].schedule.paused
    store.fire()
    assert states(store) == ["finished"]


def test_priority_orders_a_hosts_jobs(store, host_epoch):
    store.apply(hourly("a", priority=-1), hourly("b"), hourly("c", priority=1))
    store.live(HOUR, host_epoch)
    store.submit()
    assert [store.run(host_epoch).schedule for _ in range(4)] == ["c", "", "b", "a"]


def test_max_hosts_goes_round_even_if_each_tick_has_time_for_one(store):
    host_epochs = [store.connect(name) for name in "abc"]
    store.apply(hourly(max_hosts=1))
    served = []
    for _ in range(6):
        store.live(HOUR, *host_epochs)
        [woken] = store.read(offers.due).offers
        [(host_epoch, offer)] = [
            (host_epoch, offer) for host_epoch in host_epochs if (offer := store.offer(host_epoch))
        ]
        assert (host_epoch.host_id, store.read(offers.due).offers) == (woken, [])
        assert sum("max_hosts of 1" in job.reason for job in store.jobs(states=[1])) == 2
        store.report(host_epoch, offer.key, case("probe/a"))
        served.append(host_epoch)
    assert served == host_epochs * 2


def test_a_host_that_cannot_use_its_turn_passes_it_on(store):
    busy, declining, last = host_epochs = [store.connect(name) for name in "abc"]
    store.apply(hourly(max_hosts=1))
    store.see(busy, **BUSY)
    store.live(HOUR, *host_epochs)
    for _ in range(2):
        assert store.read(offers.due).offers == [declining.host_id]
        store.write(offers.answer, declining, OfferReply(key=store.offer(declining).key))
    assert store.read(offers.due).offers == [last.host_id]


def test_an_update_revises_waiting_jobs_and_refires_nothing(store):
    host_epochs = [store.connect(name, labels={"in": str(name != "c")}) for name in "abc"]
    store.apply(hourly())
    store.live(HOUR, *host_epochs)
    store.run(host_epochs[0], case("probe/a"), outcome="yielded")
    store.wait(-1)
    store.apply(
        schedule("hourly", cron="@hourly", labels={"in": "True"}, spec={"checks": ["probe"]})
    )
    store.live(2, *host_epochs)
    assert states(store) == ["queued", "queued", "cancelled"]
    assert [job.spec.checks[0] for job in store.jobs()[:2]] == ["quick", "probe"]

    key = store.start(host_epochs[1]).key
    store.write(definitions.remove, "hourly")
    assert states(store, schedule="hourly") == ["cancelled"] * 3
    assert store.read(offers.due).cancels == {host_epochs[1].host_id: key}
    with pytest.raises(NotFound):
        pause(store, True)


def test_only_a_first_join_and_a_real_change_fire(store):
    store.apply(schedule("join", on_join=True), schedule("stack", on_stack_change=True))
    store.apply(schedule("elsewhere", on_join=True, labels={"rack": "9"}))
    store.connect(stack=None)
    host_epoch = store.connect()
    for runtime in ({"stack": "x", "problem": "broken"}, {"stack": None}, {"stack": "a"}):
        describe(store, host_epoch, **runtime)
    assert [job.schedule for job in store.jobs()] == ["join"]
    store.run(host_epoch)
    store.wait(1)
    describe(store, host_epoch, stack="b")
    describe(store, host_epoch, stack="c")
    assert store.run(host_epoch, stack="c").schedule == "stack"
    store.wait(1)
    store.connect(stack="d")
    store.fire()
    assert states(store, schedule="stack") == ["finished", "queued"]


@pytest.mark.parametrize(("ran_on", "more"), [("a", ["queued"]), ("b", [])])
def test_a_change_during_a_job_is_checked_once(store, host_epoch, ran_on, more):
    store.apply(hourly(on_stack_change=True))
    store.live(HOUR, host_epoch)
    key = store.start(host_epoch).key
    describe(store, host_epoch, stack="b")
    store.report(host_epoch, key, case("probe/a"), stack=ran_on)
    store.fire()
    assert states(store) == ["finished", *more]
    store.live(HOUR, host_epoch)
    assert states(store) == ["finished", "queued"]
