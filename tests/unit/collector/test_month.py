"""A small version of `make chaos`'s simulated month, and proof that each rule can be broken."""

from datetime import timedelta

import pytest

from apufleet_collector.jobs import queue, results
from apufleet_collector.policy import eligibility
from apufleet_collector.policy.timetable import Timetable
from apufleet_collector.schedules import scheduled_jobs
from tests.unit.collector.simulation import Simulation, Site, assert_all_were_served, march

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def test_twelve_days_with_both_changes_of_the_clock(database):
    # Berlin's nights are too short for all of its hosts, so only fairness serves them all.
    sites = [
        Site("berlin", "Europe/Berlin", size=24, max_hosts=1, first_day=0),
        Site("sydney", "Australia/Sydney", size=24, max_hosts=5, first_day=3),
    ]
    outages = [(1.45, 1.6), (4.2, 6.5), (8.5, 8.55)]
    fleet = Simulation(database, sites, march(28), outages).run(days=12)
    assert_all_were_served(fleet, times=2)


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
@pytest.mark.slow
def test_each_rule_catches_its_planted_fault(database, monkeypatch, rule):
    for fault in FAULTS[rule]:
        monkeypatch.setattr(*fault)
    site = Site("berlin", "Europe/Berlin", size=24, max_hosts=1, first_day=0)
    broken = Simulation(database, [site], march(28)).run(days=5, until=rule).violations
    assert rule in broken if rule else not broken
