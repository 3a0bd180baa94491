"""What pruning and retiring delete, and above all what they leave."""

import asyncio
from datetime import UTC, datetime, timedelta

import click
import pytest

from apufleet.errors import Conflict, NotFound, Unauthenticated
from apufleet.v1.access_pb2 import CreateTokenRequest, RevokeTokenRequest
from apufleet.v1.finding_pb2 import ListFindingsRequest
from apufleet_collector.access import tokens
from apufleet_collector.findings import triage
from apufleet_collector.jobs import transitions
from apufleet_collector.main import main
from apufleet_collector.maintenance import pruning, retention
from tests.support import histories
from tests.support.histories import GEMM, counts
from tests.support.scripted_agent import MIXED, case, llama, timing

DAY = 86400
# For what does not depend on the engine.
sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
AGE = timedelta(days=400)


@pytest.fixture(autouse=True)
def no_rests(monkeypatch):
    monkeypatch.setattr(pruning, "_REST", 0)


def prune(store, collectors=1):
    async def together():
        each = (
            pruning.prune(store.database, store.now - AGE, store.now) for _ in range(collectors)
        )
        return await asyncio.gather(*each)

    first, *others = asyncio.run(together())
    return sum(others, first)


def run(store, host_epoch, *cases, **attempt):
    store.submit("halo")
    return store.run(host_epoch, *cases, **attempt).id


def kept(store, **filters):
    return [job.id for job in store.jobs(**filters)]


def test_the_age_is_long_by_default_and_minutes_are_not_taken_for_months():
    def age(*words):
        return main.commands["serve"].make_context("serve", list(words)).params["prune_after"]

    assert (age(), age("--prune-after", "never")) == (AGE, None)
    with pytest.raises(click.BadParameter, match="at least 7d, or never"):
        age("--prune-after", "12m")


def test_each_runtime_keeps_its_latest_job_while_the_host_has_it(store):
    host_epoch = store.connect(catalogue=MIXED, others=[llama()])
    for _ in range(2):
        jobs = [job.id for job in store.submit(spec={"runtime": "all"})]
        for job_id in jobs:
            store.write(transitions.cancel, job_id)
    store.see(host_epoch, connected=False)
    store.wait(401 * DAY)
    prune(store)
    assert kept(store) == jobs
    store.connect(catalogue=MIXED, runtime="vulkan")
    prune(store)
    assert kept(store) == jobs[1:]


def test_old_history_goes_but_not_what_anything_points_to(store, monkeypatch):
    monkeypatch.setattr(retention, "_PIECE", 5)
    histories.fill(store)
    expiring = CreateTokenRequest(role="ROLE_JOIN", lifetime={"seconds": 60})
    store.write(tokens.create, expiring, "", "admin")
    store.write(tokens.revoke, RevokeTokenRequest(host="halo"))
    [regression] = store.read(triage.page, ListFindingsRequest(host="halo")).findings
    *_, latest, queued = kept(store, host="halo")
    before, others = counts(store.database), kept(store, host="other")

    store.wait(399 * DAY)
    assert not prune(store)
    store.wait(2 * DAY)
    gone = prune(store, collectors=3)

    cause = regression.cause
    cited = [cause.last_good_job_id, cause.first_bad_job_id]
    assert kept(store, host="halo") == [*cited, latest, queued]
    # The last pass and last timing, the failure, and the one that is running.
    assert kept(store, host="other") == others[-3:]
    assert store.job(latest).cases[1].measurements[0].value == 20e12
    assert store.read(triage.get, regression.id).summary == regression.summary
    after = counts(store.database)
    assert gone == {"jobs": 21, "submissions": 21, "kernel_events": 1, "changes": 1, "tokens": 1}
    assert after["jobs"] == before["jobs"] - 21
    assert after["measurements"] < before["measurements"]
    assert after["series"] == before["series"]
    with pytest.raises(Unauthenticated, match="revoked"):
        store.read(tokens.identify, histories.CREDENTIAL)
    assert not prune(store)


def test_an_ended_finding_and_a_series_with_no_runs_go(store):
    host_epoch = store.connect()
    run(store, host_epoch, case("probe/a"), timing(GEMM, 1e12))
    run(store, host_epoch, case("probe/a", "fail"))
    run(store, host_epoch, case("probe/a"))
    store.wait(401 * DAY)
    latest = run(store, host_epoch, case("probe/a"), timing(GEMM, 1e12, definition="v2"))
    assert prune(store) == {"findings": 1, "jobs": 3, "submissions": 3, "series": 1}
    assert kept(store) == [latest]


def test_a_failure_that_still_stands_and_an_attempt_still_open_keep_their_jobs(store):
    host_epoch = store.connect()
    failed = run(store, host_epoch, case("probe/a", "fail"))
    store.submit(spec={"cases": ["b"]})
    partial = store.run(host_epoch, case("probe/b")).id
    store.submit()
    stopping = store.start(host_epoch).key.job_id
    store.write(transitions.cancel, stopping)
    [waiting] = store.submit()
    store.wait(401 * DAY)
    prune(store)
    assert kept(store) == [failed, partial, stopping, waiting.id]


def test_a_clock_that_jumps_ahead_is_followed_only_as_the_collector_runs(store):
    def advance(now, hours):
        with store.database.writing() as db:
            return retention.advance_clock(db, now, timedelta(hours=hours))

    start, hour = store.now, timedelta(hours=1)
    unset = datetime(1970, 1, 1, tzinfo=UTC)
    assert advance(unset, 0) == unset
    assert advance(start, 0) == start
    assert advance(start + hour, 1) == start + hour
    assert advance(start.replace(year=2099), 0) == start + hour
    assert advance(start.replace(year=2099), 1) == start + hour + retention.CATCH_UP * hour
    assert advance(start - 900 * hour, 1) == start - 900 * hour
    assert advance(start + 3 * hour, 0) == start + 3 * hour


@sqlite_only
def test_the_hourly_round_judges_age_by_that_clock(store):
    """Here the stored clock is years behind the real one, as after a jump."""
    store.now = datetime(2025, 1, 2, tzinfo=UTC)
    host_epoch = store.connect()
    made = [run(store, host_epoch, case("probe/a")) for _ in range(2)]

    async def one_round(reached):
        with store.database.writing() as db:
            retention.advance_clock(db, reached, timedelta(days=9999))
        rounds = asyncio.Event()

        async def sleep(seconds):
            if seconds:
                rounds.set()
                await asyncio.Future()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(asyncio, "sleep", sleep)
            task = asyncio.create_task(pruning.run(store.database, timedelta(days=7)))
            await rounds.wait()
            task.cancel()

    asyncio.run(one_round(store.now))
    assert kept(store) == made
    asyncio.run(one_round(store.now + timedelta(days=8)))
    assert kept(store) == made[1:]


@sqlite_only
@pytest.mark.parametrize("year", [1970, 2027])
def test_what_was_stored_while_the_clock_was_behind_is_not_old(store, year):
    host_epoch, today = store.connect(), store.now
    made = []
    for store.now in (today, today.replace(year=year), today):
        made.append(run(store, host_epoch, case("probe/a")))
    assert not prune(store)
    assert kept(store) == made


def test_a_host_is_retired_a_piece_at_a_time_and_no_other_is_touched(store, monkeypatch):
    monkeypatch.setattr(retention, "_PIECE_WEIGHT", 9)
    histories.fill(store)
    with pytest.raises(Conflict, match="online"):
        store.write(retention.begin_retirement, "halo")
    store.wait(3600)
    others, before = [store.job(each) for each in kept(store, host="other")], counts(store.database)

    store.write(retention.begin_retirement, "halo")
    assert not store.write(retention.remove_some, "halo")
    assert counts(store.database)["jobs"] == before["jobs"] - 3
    while not store.write(retention.remove_some, "halo"):
        pass

    with pytest.raises(NotFound):
        store.write(retention.begin_retirement, "halo")
    with pytest.raises(Unauthenticated, match="revoked"):
        store.read(tokens.identify, histories.CREDENTIAL)
    assert [store.job(each) for each in kept(store)] == others
    assert counts(store.database)["series"] == 1
