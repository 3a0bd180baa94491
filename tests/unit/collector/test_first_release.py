"""Standings as 0.1.0 left them, completed from the results behind them."""

import pytest
from sqlalchemy import update

from apufleet.v1.fleet_pb2 import CreateKnownIssueRequest
from apufleet_collector.db.schema import standings
from apufleet_collector.findings import first_release, known_failures
from tests.support.health_model import BASIC, Host, result

DEEP = "numerics/deep"
pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def migrated(host):
    for _ in range(6):
        host.run("quick")
    with host.store.database.writing() as db:
        db.execute(update(standings).values(standing=None))
    host.store.write(first_release.complete_host, host.epoch.host_id)
    host.lose_state()
    return host.health()


def test_a_failure_is_found_behind_an_experiment_and_later_skips(store):
    (host := Host(store)).run("correctness", {DEEP: "fail"})
    host.run("numerics", all_cases="fail", cases=[DEEP], env={"HSA_ENABLE_SDMA": "0"})
    host.run("correctness", {DEEP: "no memory"})
    assert migrated(host).startswith("failing")


def test_a_failure_that_has_ended_stays_so(store):
    host, passes = Host(store), list(map(result, BASIC))
    gone = [result(each, "fail", brief=False) for each in ("probe/doctor/x", "numerics/old")]
    host.end(host.start("correctness"), *passes, *gone)
    job = host.run("correctness", {DEEP: "fail", "numerics/sum": "fail"})
    request = CreateKnownIssueRequest(cases=[DEEP], reason="reported", job_id=job)
    store.write(known_failures.create, request)
    assert migrated(host) == "healthy known_issue"
