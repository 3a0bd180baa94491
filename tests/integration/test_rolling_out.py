"""`qualify`, trial runtimes, `rename` and `label`, on real agents."""

import json
import re

import pytest

from apufleet.errors import InvalidInput
from apufleet.v1.health_pb2 import HEALTH_HEALTHY
from apufleet.v1.qualification_pb2 import DECISION_GO, DECISION_NO_GO
from apufleet_agent.simulation import SimulatedHost
from tests.support import fleet as commands
from tests.support.light_runtime import LightPython
from tests.support.waiting import wait_for

# Its timings are set and not measured, so that this machine's own noise decides nothing.
PACED = """
import itertools, types
from apufleet_checks import cases
real = cases.Trial.measure
def measure(trial, name, value, *rest):
    real(trial, name, 1e12 * %s if name == "throughput" else value, *rest)
cases.Trial.measure = measure
"""
SMALL = ("--checks", "transfer,matmul", "--param", "sizes=8", "--param", "dtypes=fp32", "--now")


def host(fleet, collector, name, **stacks):
    """An agent with a default runtime, and each of these on trial."""
    config = (
        f'[runtimes.default]\npython = "{LightPython(fleet.directory / f"{name}-0", PACED % 1)}"\n'
    )
    for runtime, fault in stacks.items():
        python = LightPython(fleet.directory / f"{name}-{runtime}", fault)
        config += f'[runtimes.{runtime}]\npython = "{python}"\ntrial = true\n'
    (path := fleet.directory / f"{name}.toml").write_text(config)
    return fleet.agent(name, collector, "--config", path, "--device", "cpu", python=None)


def test_a_candidate_gets_one_answer_and_its_failures_count_against_no_host(fleet):
    collector = fleet.collector()
    broken = PACED % 1 + "before('randn', lambda: 1 / 0)"
    agent = host(fleet, collector, "a", good=PACED % 1.5, slow=PACED % 0.7, broken=broken)
    assert collector.cli("submit", "quick", "--all", "--wait").returncode == 0
    good = collector.cli("qualify", "good", "--all", *SMALL, "--id", "first")
    assert (good.returncode, good.stdout[:30]) == (0, "GO: good against default, on 1"), good.stderr
    assert re.search(r"Faster\n.*matmul/fp32/8 .*\+50 %", good.stdout)
    with collector.client() as client:
        ran = [job.spec.runtime for job in client.jobs()][5::-1]
        assert ran == ["good", "default", "default", "good", "good", "default"]
        again = collector.cli("qualify", "good", "--all", *SMALL, "--id", "first")
        assert (again.stdout, len(list(client.jobs()))) == (good.stdout, 7)
        other = collector.cli("qualify", "slow", "--all", *SMALL, "--id", "first")
        assert (other.returncode, "had other options" in other.stderr) == (2, True)
        asked = {"hosts": "a", "checks": "matmul", "params": {"sizes": 8}, "now": True}
        assert client.qualify("slow", **asked).decision == DECISION_NO_GO
        assert client.qualify("slow", max_slowdown=0.4, **asked).decision == DECISION_GO
        done = collector.cli("qualify", "broken", "--host", "a", *SMALL, "--rounds", "1", "--json")
        assert (done.returncode, json.loads(done.stdout)["remarks"][0]["kind"]) == (1, "broke")
        judged = client.host("a")
        assert (judged.health, judged.health_reasons[0].kind) == (HEALTH_HEALTHY, "trial")
        assert [job.spec.runtime for job in client.submit("probe", all=True, runtime="all")] == [
            "default"
        ]
        assert len(client.submit("probe", all=True, runtime="all", with_trial=True)) == 4
    metrics = collector.metrics()
    assert 'runtime="broken",verdict="fail"' in metrics
    assert not re.search(r"(?m)^apufleet_(failure|findings)\{", metrics)
    health = [
        "apufleet-agent",
        "health",
        "--state-dir",
        agent.state_dir,
        "--root",
        fleet.directory / "empty-root",
    ]
    assert commands.run(*health).returncode == 0
    assert commands.run(*health, "--runtime", "broken").returncode in (1, 2)
    agent.stop()
    away = collector.cli("qualify", "good", "--all", *SMALL, "--deadline", "1s")
    assert (away.returncode, "is expired" in away.stdout) == (3, True)
    assert collector.cli("qualify", "goood", "--all").returncode == 2


@pytest.mark.slow
def test_labelled_hosts_are_compared_against_a_named_runtime_in_idle_time(fleet):
    collector = fleet.collector()
    for name in "ab":
        host(fleet, collector, name, fast=PACED % 2, next=PACED % 1.7)
    host(fleet, collector, "c")
    assert collector.cli("label", "a", "b", "canary=yes").returncode == 0
    asked = ("qualify", "next", *SMALL[:-1], "--against", "fast", "--max-slowdown", "20%")
    done = collector.cli(*asked, "--label", "canary=yes", env={"COLUMNS": "80"})
    assert (done.returncode, done.stdout[:33]) == (0, "GO: next against fast, on 2 hosts")
    assert max(map(len, done.stdout.splitlines())) <= 80
    with collector.client() as client:
        assert len({(job.spec.seed, job.now) for job in client.jobs()}) == 1
    lacking = collector.cli(*asked, "--host", "a,c", "--rounds", "3")
    assert (lacking.returncode, "it has no runtime next" in lacking.stdout) == (3, True)


# Its one case is wrong under seed 7, which is kept once it has failed.
UNLUCKY = """
from apufleet_checks.cases import Case
case = Case("drawn", lambda trial: 1 / (trial.plan.seed - 7), drawn=True)
sys.modules["apufleet_checks.transfer"].cases = lambda _: [case]
"""


def test_a_failing_seed_that_one_side_has_kept_is_tried_on_the_other(fleet):
    collector = fleet.collector()
    host(fleet, collector, "a", old=UNLUCKY, next=UNLUCKY)
    # Which keeps the search for a workaround from taking the host.
    assert collector.cli("cordon", "a").returncode == 0
    with collector.client() as client:
        client.wait(client.submit("transfer", hosts="a", runtime="next", seed=7), timeout=60)
        for against, kind in (("old", "fails_on_both"), ("default", "broke")):
            found = client.qualify("next", against=against, hosts="a", checks="transfer")
            assert found.remarks[0].kind == kind


@pytest.mark.slow
def test_an_upgraded_host_is_compared_with_its_own_last_build(fleet):
    collector = fleet.collector()
    agent = host(fleet, collector, "a")
    asked = {"hosts": "a", "params": {"sizes": 8}, "now": True}
    with collector.client() as client:
        assert (
            client.qualify(last_build=True, checks="matmul", **asked).remarks[0].kind == "not_run"
        )
        for _ in range(3):
            client.wait(client.submit("matmul", **asked), timeout=60)
        stack = fleet.directory / "a-0"

        def upgrade(version):
            (stack / "torch/version.py").write_text(f'__version__ = "{version}"\nhip = cuda = None')
            wait_for(lambda: version in str(client.host("a").runtimes), "the upgrade to show")

        upgrade("2.4.9")
        client.wait(client.submit("probe", hosts="a", now=True), timeout=60)
        asked |= {"last_build": True, "checks": "matmul", "id": "same"}
        agent.stop()
        assert client.qualify(deadline="1s", **asked).remarks[0].kind == "not_run"
        agent.start()
        assert client.qualify(deadline="1s", rounds=1, **asked).hosts[0].after_job_ids
        assert len(list(client.jobs(states=["expired", "finished"]))) == 6
        planted = stack / "sitecustomize.py"
        planted.write_text(planted.read_text().replace("1e12 * 1", "1e12 * 0.5"))
        upgrade("2.5.0")
        found = client.qualify(**asked)
    assert {each.kind for each in found.remarks} == {"slower"}
    assert found.hosts[0].stack_changes[0].after == "2.5.0"


def test_a_harmless_kernel_is_a_go_for_each_runtime_by_its_name(fleet, tmp_path):
    collector, root = fleet.collector(), SimulatedHost(tmp_path / "root")
    python = LightPython(tmp_path / "stack", PACED % 1)
    (config := tmp_path / "a.toml").write_text(f'runtimes.other.python = "{python}"')
    fleet.agent("a", collector, "--config", config, python=python, root=root.root)
    asked = {"hosts": "a", "params": {"sizes": 8}, "now": True}
    with collector.client() as client:
        for _ in range(3):
            client.wait(client.submit("matmul", runtime="other", **asked), timeout=60)
        root.write("proc/sys/kernel/osrelease", "7.1.0")
        wait_for(lambda: str(client.host("a").runtimes).count('"7.1.0"') == 2, "the new kernel")
        with pytest.raises(InvalidInput, match="qualify each by its name"):
            client.qualify(last_build=True, checks="matmul", **asked)
        found = client.qualify("other", last_build=True, checks="matmul", **asked)
    assert (found.decision, found.hosts[0].stack_changes[0].after) == (DECISION_GO, "7.1.0")


@pytest.mark.parametrize("secure", [True, False])
def test_a_renamed_host_keeps_its_history_and_its_agent_follows(fleet, light, secure):
    collector = fleet.collector(secure=secure)
    agent = fleet.agent("a", collector, "--label", "rack=1", "--label", "os=x", python=light)
    assert collector.cli("submit", "quick", "--all", "--wait").returncode == 0
    assert collector.cli("label", "a", "canary=yes", "--remove", "rack").returncode == 0
    assert collector.cli("rename", "a", "b").returncode == 0
    agent.wait_for_log("has renamed this host to b")
    agent.stop()
    agent.start("--label", "site=y")
    agent.wait_for_log("connected to the collector at .* as b")
    with collector.client() as client:
        [only] = client.hosts()
        assert (only.name, only.health) == ("b", HEALTH_HEALTHY)
        assert dict(only.labels) == {"canary": "yes", "os": "x", "site": "y"}
        assert [job.host for job in client.jobs()] == ["b"]
    assert collector.cli("submit", "quick", "--label", "canary=yes", "--wait").returncode == 0


def test_a_host_that_was_away_comes_back_although_another_has_taken_its_old_name(fleet, light):
    collector = fleet.collector(secure=True)
    old, _ = (fleet.agent(name, collector, python=light) for name in ("x", "y"))
    old.stop()
    for names in (("x", "x-old"), ("y", "x")):
        assert collector.cli("rename", *names).returncode == 0
    old.start()
    old.wait_for_log("has renamed this host to x-old")


def test_a_host_that_came_back_under_another_name_can_be_given_its_history(fleet, light):
    collector = fleet.collector(secure=True)
    first = fleet.agent("a", collector, python=light)
    assert collector.cli("submit", "quick", "--all", "--wait").returncode == 0
    fleet.agent("b", collector, python=light)
    assert "--replace" in collector.cli("rename", "a", "b").stderr
    unasked = collector.cli("rename", "a", "b", "--replace")
    assert (unasked.returncode > 0, "Delete b and all" in unasked.stderr) == (True, True)
    replace = ("rename", "a", "b", "--replace", "--yes")
    assert "a is online" in collector.cli(*replace).stderr
    first.stop()
    wait_for(lambda: collector.cli(*replace).returncode == 0, "the rename")
    assert collector.cli("submit", "probe", "--host", "b", "--wait").returncode == 0
    with collector.client() as client:
        assert [each.name for each in client.hosts()] == ["b"]
        assert [job.host for job in client.jobs()] == ["b", "b"]
