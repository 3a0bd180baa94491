"""A simulated month of 200 hosts, and proof that each of its rules can be broken."""

from datetime import timedelta

import pytest
from sqlalchemy import text

from apufleet_collector.jobs import queue, results
from apufleet_collector.policy import eligibility
from apufleet_collector.policy.timetable import Timetable
from apufleet_collector.schedules import scheduled_jobs
from tests.unit.collector.simulation import Simulation, Site, march

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.mark.timeout(600)
def test_a_month_of_200_hosts(database):
    # Berlin's nights are too short for all of its hosts, so only fairness serves them all.
    sites = [
        Site("berlin", "Europe/Berlin", size=100, max_hosts=4, first_day=0),
        Site("sydney", "Australia/Sydney", size=100, max_hosts=20, first_day=3),
    ]
    outages = [(3.45, 3.6), (8.2, 11.5), (19.5, 19.55)]
    month = Simulation(database, sites, march(14), outages).run(days=31)
    print(dict(month.seen), [(site.name, site.longest_wait, site.patience) for site in sites])

    assert {rule: cases[:3] for rule, cases in month.violations.items()} == {}
    for host in month.hosts:
        assert bool(month.completed[host.name]) == (host.kind != "swamped"), host.name
    assert min(month.seen[kind] for kind in ("yielded", "declined", "full")) > 10
    with database.reading() as db:
        reasons = db.scalars(text("SELECT reason FROM jobs WHERE state = 'expired'")).all()
        verdicts = db.scalars(text("SELECT verdict FROM jobs WHERE state = 'finished'")).all()
    for cause in ("is offline", "is busy: a user is at work", "outside the window", "max_hosts"):
        assert any(cause in reason for reason in reasons), cause
    assert set(verdicts) == {"pass"}


_next_tick = Timetable.next_tick
FAULTS = {
    None: [],
    "double run": [(results, "finished", lambda db, job_id: [])],
    "two jobs for a tick": [(Timetable, "next_tick", lambda _, at: at + timedelta(hours=12))],
    "missed tick": [(Timetable, "next_tick", lambda own, at: _next_tick(own, at + timedelta(1)))],
    "start on a busy host": [(eligibility, "_of_host", lambda job: "")],
    "outside the window": [(Timetable, "window", lambda _, at: None)],
    "over max_hosts": [
        (eligibility.ScheduleLimits, "full", False),
        (queue, "_takes_slot", lambda *_: True),
    ],
    "starved": [(scheduled_jobs, "_served_at", lambda before: march(1))],
}


@pytest.mark.parametrize("rule", FAULTS)
def test_each_rule_catches_its_planted_fault(database, monkeypatch, rule):
    for fault in FAULTS[rule]:
        monkeypatch.setattr(*fault)
    site = Site("berlin", "Europe/Berlin", size=24, max_hosts=1, first_day=0)
    broken = Simulation(database, [site], march(28)).run(days=5).violations
    assert rule in broken if rule else not broken
