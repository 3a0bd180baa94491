"""Submissions and schedules that cover each runtime of a host, on both engines."""

import pytest
from sqlalchemy import exc, text

from apufleet.errors import InvalidInput
from apufleet.v1.fleet_pb2 import RunScheduleRequest
from apufleet_collector.db import quotas
from apufleet_collector.db.columns import STATES
from apufleet_collector.dispatch import offers
from apufleet_collector.hosts import connections
from apufleet_collector.schedules import definitions, scheduler
from tests.support.scripted_agent import MIXED, case, hello, llama, schedule

HOUR = 3600
ALL = {"checks": ["quick"], "runtime": "all"}


def connect(store, name="halo"):
    return store.connect(name, catalogue=MIXED, others=[llama()])


def hourly(spec=ALL, **fields):
    return schedule(every={"seconds": HOUR}, spec=spec, **fields)


def describe(store, host_epoch, *others, **first):
    store.wait(1)
    store.write(connections.describe, host_epoch, hello("halo", others=others, **first).host)
    store.fire()


def listed(store):
    return [f"{job.spec.runtime} {STATES.word(job.state)}" for job in store.jobs()]


def waiting(store):
    return [(job.schedule, job.spec.runtime) for job in store.jobs(states=[1])]


def test_a_submission_has_one_job_for_each_runtime_that_has_work(store, monkeypatch):
    connect(store, "b")
    store.connect("a", catalogue=MIXED)
    jobs = store.submit(spec=ALL, request_id="once")
    places = [(job.host, job.spec.runtime) for job in jobs]
    assert places == [("a", "default"), ("b", "default"), ("b", "vulkan")]
    assert store.submit(spec=ALL, request_id="once") == jobs
    with pytest.raises(exc.IntegrityError), store.database.writing() as db:
        db.execute(text("UPDATE jobs SET runtime = 'default'"))
    with pytest.raises(InvalidInput, match="on a: llm needs llama"):
        store.submit(spec=ALL | {"checks": ["llm"]})
    monkeypatch.setattr(quotas, "MAX_QUEUED_A_HOST", 3)
    with pytest.raises(InvalidInput, match="b has reached the limit"):
        store.submit(spec=ALL)


def test_each_runtime_lapses_or_carries_on_by_itself(store):
    host_epoch = connect(store)
    store.apply(wanted := hourly())
    store.live(HOUR, host_epoch)
    store.run(host_epoch, case("probe/a"), outcome="yielded")
    store.live(HOUR, host_epoch)
    assert listed(store) == ["default queued", "vulkan expired", "vulkan queued"]
    store.run(host_epoch, case("matmul/a"))
    assert store.read(definitions.by_outcome, wanted) == {"queued": ["halo"]}
    fired = store.write(scheduler.run_now, RunScheduleRequest(name="nightly"))
    assert [job.id for job in fired] == [job.id for job in store.jobs()[2:]]
    assert waiting(store) == [("nightly", "vulkan"), ("nightly", "default")]
    store.run(host_epoch, case("llm/a", "fail"), stack="v")
    store.run(host_epoch, case("probe/a"))
    assert store.read(definitions.by_outcome, wanted) == {"fail": ["halo"]}


def test_a_host_that_was_away_gets_one_job_for_each_runtime(store):
    connect(store)
    store.apply(hourly())
    for _ in range(4):
        store.live(HOUR)
    connect(store)
    store.fire()
    assert listed(store) == ["default expired", "vulkan expired", "default queued", "vulkan queued"]


def test_max_hosts_counts_hosts_and_starves_no_runtime(store):
    host_epochs = [connect(store, name) for name in "abc"]
    store.apply(hourly(max_hosts=2))
    served = []
    for _ in range(3):
        store.live(HOUR, *host_epochs)
        woken = store.read(offers.due).offers
        started = [(each, offer) for each in host_epochs[::-1] if (offer := store.offer(each))]
        assert sorted(woken) == sorted(each.host_id for each, _ in started)
        assert len(started) == 2
        for host_epoch, offer in started:
            store.report(host_epoch, offer.key, case("probe/a"))
            served.append((host_epoch.host_id, offer.spec.runtime))
    a, b, c = (each.host_id for each in host_epochs)
    turns = [(b, "default"), (a, "default"), (b, "vulkan"), (a, "vulkan"), (c, "default")]
    assert served == [*turns, (a, "default")]


@pytest.mark.parametrize(
    ("before", "after", "jobs"),
    [
        (ALL, ALL | {"checks": ["llm"]}, ["default cancelled", "vulkan queued"]),
        (ALL, {"checks": ["quick"]}, ["default queued", "vulkan cancelled"]),
        ({"checks": ["quick"]}, {"checks": ["llm"]}, ["vulkan queued"]),
        ({"checks": ["quick"]}, ALL, ["default queued"]),
    ],
)
def test_an_update_moves_or_cancels_the_jobs_of_runtimes_left_out(store, before, after, jobs):
    host_epoch = connect(store)
    store.apply(hourly(before))
    store.live(HOUR, host_epoch)
    store.apply(hourly(after))
    assert listed(store) == jobs
    assert [job.spec.checks for job in store.jobs(states=[1])] == [after["checks"]]


def test_a_mistake_is_blamed_on_its_own_field(store):
    connect(store)
    with pytest.raises(InvalidInput, match="nightly: params: "):
        store.apply(hourly(ALL | {"checks": ["matmul", "llm"], "params": {"sizes": "0"}}))


def test_a_change_fires_only_for_its_own_runtime(store):
    host_epoch = connect(store)
    named = {"checks": ["quick"], "runtime": "vulkan"}
    asked = {"all": ALL, "first": {"checks": ["quick"]}, "llm": {"checks": ["llm"]}, "named": named}
    store.apply(*(schedule(name, spec=spec, on_stack_change=True) for name, spec in asked.items()))

    def fired(*others, **first):
        describe(store, host_epoch, *others, **first)
        found = sorted(waiting(store))
        for _ in found:
            store.run(host_epoch, case("probe/a"))
        return found

    assert fired(llama(stack="w")) == [("all", "vulkan"), ("llm", "vulkan"), ("named", "vulkan")]
    assert fired(llama(stack="w"), stack="b") == [("all", "default"), ("first", "default")]
    # A new runtime gets its job once it works.
    assert fired(llama(stack="w"), llama("hip", None), stack="b") == []
    assert fired(llama(stack="w"), llama("hip", "h"), stack="b") == [("all", "hip")]


def test_a_join_fires_for_each_runtime_and_a_change_need_not_wait_for_another(store):
    store.apply(schedule(spec=ALL, on_join=True, on_stack_change=True))
    host_epoch = connect(store)
    store.fire()
    store.run(host_epoch, case("probe/a"))
    key = store.start(host_epoch).key
    describe(store, host_epoch, llama(stack="w"), stack="b")
    assert listed(store) == ["default finished", "vulkan running", "default queued"]
    store.report(host_epoch, key, case("llm/a"), stack="w")
    store.fire()
    assert waiting(store) == [("nightly", "default")]
