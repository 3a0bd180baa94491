"""A simulated month of 200 hosts. `make chaos` runs it, and `make test` a smaller one."""

import pytest

from tests.unit.collector.simulation import Simulation, Site, assert_all_were_served, march


@pytest.mark.timeout(600)
@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_month_of_200_hosts(database):
    # Berlin's nights are too short for all of its hosts, so only fairness serves them all.
    sites = [
        Site("berlin", "Europe/Berlin", size=100, max_hosts=4, first_day=0),
        Site("sydney", "Australia/Sydney", size=100, max_hosts=20, first_day=3),
    ]
    outages = [(3.45, 3.6), (8.2, 11.5), (19.5, 19.55)]
    month = Simulation(database, sites, march(14), outages).run(days=31)
    assert_all_were_served(month, times=10)
