"""Schedules, cordons and waiting, through the `apufleet` command."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import scripted_agent as scripted
from tests.support.fleet import Fleet
from tests.support.light_runtime import LightPython
from tests.support.waiting import wait_for

EXAMPLE = Path(__file__).parents[3] / "deploy/schedules.toml"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Host `free` is idle, and `taken` is busy."""
    directory = tmp_path_factory.mktemp("fleet")
    fleet = Fleet(directory)
    try:
        collector, root = fleet.collector(), directory / "busy"
        subprocess.run(
            [sys.executable, "-m", "apufleet_agent.simulation", root, "--busy"], check=True
        )
        fleet.agent("free", collector, "--label", "rack=a", python=LightPython(directory / "stack"))
        fleet.agent("taken", collector, root=root, env={"APUFLEET_SETTLE": "2s"})
        yield collector
    finally:
        fleet.close()


@pytest.fixture
def collector(shared):
    yield shared
    with shared.client() as client:
        client.apply_schedules([], prune=True)


def said(result, status=0):
    assert result.returncode == status, result.stderr
    return result.stderr if status == 2 else result.stdout


def names(collector):
    with collector.client() as client:
        return [each.name for each in client.schedules()]


def test_a_schedule_can_ask_more_of_a_hosts_health(collector):
    options = ["--on-join", "--required", "--max-age", "2d", "-l", "rack=a"]
    assert re.search(
        r"max age +2 ?d", said(collector.cli("schedules", "add", "s", "soak", *options))
    )
    assert "schedule s's checks" in said(collector.cli("status", "-l", "rack=a"), 3)


def test_the_example_applies_once_and_prunes_on_request(collector, tmp_path):
    assert said(collector.cli("schedules", "apply", EXAMPLE, "--dry-run")).count("created") == 3
    assert not names(collector)
    said(collector.cli("schedules", "apply", EXAMPLE))
    assert said(collector.cli("schedules", "apply", EXAMPLE)).count("unchanged") == 3
    assert re.search(r"next +\w{3} \S+ 22:00 UTC", said(collector.cli("schedules")))
    file = tmp_path / "s.toml"
    file.write_text("")
    assert "nothing was changed" in said(collector.cli("schedules", "apply", file, "--prune"), 2)
    assert len(names(collector)) == 3
    file.write_text("[schedules.after-changes]\nchecks = 'probe'\non_join = true")
    changes = json.loads(said(collector.cli("schedules", "apply", file, "--prune", "--json")))
    actions = [each["action"].removeprefix("SCHEDULE_ACTION_") for each in changes]
    assert actions == ["UPDATED", "DELETED", "DELETED"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("check = 'probe'\ncron = '0 0 30 2 *'", r"line 7: schedules.b.cron: .*never fires"),
        ("check = 'probe'\nwindow = '10-6'", r"line 7: schedules.b.window: .*HH:MM"),
        ("check = 'probe'\nmax_age = '0s'", r"line 7: schedules.b.max_age: .*more than 0"),
        ("check = 'prboe'", r"line \d: schedules.b.*did you mean 'probe'"),
    ],
)
def test_the_collectors_refusal_is_placed_and_nothing_applied(collector, tmp_path, lines, message):
    file = tmp_path / "s.toml"
    good = "[schedules.a]\ncheck = 'probe'\non_join = true"
    file.write_text(f"{good}\n[schedules.b]\non_join = true\n{lines}")
    assert re.search(f"s.toml: {message}", said(collector.cli("schedules", "apply", file), 2))
    assert not names(collector)


def test_a_schedules_life(collector):
    add = ("schedules", "add", "n", "probe", "--label", "rack=a", "--time-zone", "asia/tokyo")
    assert re.search(
        r"next +\w+ \S+-01-01 00:00 JST", said(collector.cli(*add, "--cron", "@yearly"))
    )
    assert "--replace" in said(collector.cli(*add, "--every", "2h"), 2)
    assert json.loads(said(collector.cli("schedules", "pause", "n", "--json")))["paused"]
    assert "Resumed n: next" in said(collector.cli("schedules", "resume", "n"))
    (job,) = json.loads(said(collector.cli("schedules", "run", "n", "--wait", "--json")))
    assert (job["host"], job["schedule"], job["state"]) == ("free", "n", "JOB_STATE_FINISHED")
    said(collector.cli("schedules", "remove", "n"))
    assert not names(collector)
    assert job["id"] in said(collector.cli("jobs", "--schedule", "n"))
    assert "unknown schedule" in said(collector.cli("jobs", "--schedule", "m"), 2)


def test_cordons(collector):
    assert "one way" in said(collector.cli("cordon"), 2)
    assert "Cordoned free." in said(
        collector.cli("cordon", "--label", "rack=a", "--reason", "BIOS")
    )
    assert re.search(r"free .*held: .*BIOS", said(collector.cli("hosts")))
    (host,) = json.loads(said(collector.cli("uncordon", "free", "--json")))
    assert not host["cordoned"]


def test_a_busy_host_is_waited_for_until_the_deadline(collector):
    wait_for(lambda: re.search(r"taken .*busy: \w", said(collector.cli("hosts"))))
    result = collector.cli("submit", "probe", "--host", "taken", "--deadline", "2s", "--wait")
    assert re.search(r"Never ran on: taken \(.*busy", said(result, 3))
    assert re.search(r"taken: queued, .*busy", result.stderr)
    assert result.stderr.count("--now") == 1


def test_harm_is_shown_and_its_quarantine_cleared(fleet, script):
    collector = fleet.collector()
    agent = script.agent(collector, "h")
    (job,) = script.operator(collector).submit("h")
    harm = {"case_id": "matmul/big", "reason": "GPU reset"}
    agent.report(agent.accept().key, scripted.case("probe/a"), outcome="crashed", harm=harm)
    assert re.search(
        r"harm +GPU reset; quarantined matmul/big", said(collector.cli("show", job.id))
    )
    listed = said(collector.cli("quarantine"))
    assert f"job {job.id} on h" in listed
    found = re.search(r"(\w+) .* ago +matmul/big on stack a", listed)
    assert "may run again" in said(collector.cli("quarantine", "clear", found[1][:6]))
    assert json.loads(said(collector.cli("quarantine", "--json"))) == []
