"""The real agent of release 0.1.0, against today's collector."""

import pytest

from apufleet.v1.health_pb2 import HEALTH_FAILING, HEALTH_HEALTHY
from tests.support.planted import PlantedPython
from tests.support.releases import first_release

BREAKABLE = "before('randn', lambda: 1 / 0, lambda *_: os.path.exists(f'{HERE}/gate'))"


@pytest.mark.slow
def test_it_joins_is_judged_and_goes_on_under_a_new_name(fleet, tmp_path):
    collector, python = fleet.collector(secure=True), PlantedPython(tmp_path / "stack", BREAKABLE)
    old = {"PYTHONPATH": first_release(tmp_path / "old")["PYTHONPATH"]}
    fleet.agent("a", collector, python=python, env=old)
    with collector.client() as client:
        assert client.host("a").agent_version == "0.1.0"
        assert collector.cli("submit", "quick", "--host", "a", "--now", "--wait").returncode == 0
        assert client.host("a").health == HEALTH_HEALTHY
        client.rename_host("a", "b")
        python.open_gate()
        assert collector.cli("submit", "quick", "--host", "b", "--now", "--wait").returncode == 1
        assert [(each.name, each.health) for each in client.hosts()] == [("b", HEALTH_FAILING)]
        assert [job.host for job in client.jobs()] == ["b", "b"]
