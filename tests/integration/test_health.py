"""One verdict on a host, from its real agent and a real collector."""

import json
import shlex
import shutil

import pytest

from apufleet.policy.health import name_of
from apufleet_agent.simulation import SimulatedHost
from tests.support.fleet import run
from tests.support.light_runtime import LightPython
from tests.support.scrapes import Scrape
from tests.support.waiting import wait_for

FAULT = """
from apufleet_checks.cases import Failure

def fault():
    mode = open(f"{HERE}/mode").read()
    if mode == "wrong":
        raise Failure("wrong")
    if mode == "no memory":
        raise torch.cuda.OutOfMemoryError("out of memory")
    if mode == "killed":
        os.kill(os.getpid(), signal.SIGKILL)

before("randn", fault)
"""
# A check that is basic and has no brief case, which `quick` must serve for all the same.
CONFIG = '[checks.site]\nfile = "site.py"\nsummary = "Ours."\nsuites = ["quick", "correctness"]'
CHECK = """
from apufleet_checks.cases import Case
cases = lambda plan: [Case("a", lambda trial: None)]
"""


class Site:
    def __init__(self, fleet):
        self.fleet, self.collector = fleet, fleet.collector()
        self.python = LightPython(fleet.directory / "light", FAULT)
        self.host = SimulatedHost(fleet.directory / "root")
        self.config = fleet.directory / "agent.toml"
        self.config.write_text(CONFIG)
        (fleet.directory / "site.py").write_text(CHECK)
        self.agent = self.start("halo")

    def start(self, name):
        options = {"root": self.host.root, "python": self.python}
        return self.fleet.agent(name, self.collector, "--config", self.config, **options)

    def run(self, checks, mode=""):
        (self.python.directory / "mode").write_text(mode)
        with self.collector.client() as client:
            client.wait(client.submit(checks, hosts="halo", now=True)[0])

    def at_agent(self, agent=None):
        options = ["--state-dir", (agent or self.agent).state_dir, "--root", self.host.root]
        return json.loads(run("apufleet-agent", "health", "--json", *options).stdout)

    def expect(self, health, code):
        """Wait until both sides say so, and return the collector's reasons."""

        def at_collector():
            with self.collector.client() as client:
                host = client.host("halo")
            return name_of(host.health) == health and host

        host = wait_for(at_collector, f"the collector to say {health}")
        wait_for(
            lambda: (said := self.at_agent())["health"] == health and said["code"] == code,
            "the agent",
        )
        metric = Scrape(self.collector.metrics()).by("apufleet_host_health", "health", host="halo")
        assert metric == {health: 1}
        return host.health_reasons


@pytest.fixture
def site(fleet):
    site = Site(fleet)
    site.run("quick")
    site.expect("healthy", 0)
    return site


def test_a_failure_outlasts_lost_and_unwritable_state_and_its_command_clears_it(site):
    saved = site.agent.state_dir / "standing.json"
    shutil.copytree(
        site.agent.state_dir,
        site.fleet.directory / "clone/state",
        ignore=lambda *_: ["standing.sock", "agent-id"],
    )
    assert site.at_agent(site.start("clone"))["health"] == "untested"

    saved.unlink()
    (saved / "in the way").mkdir(parents=True)
    site.run("transfer", "wrong")
    site.expect("failing", 2)
    site.run("transfer", "no memory")
    site.agent.stop()
    shutil.rmtree(saved)
    site.agent.start()
    reason, *_ = site.expect("failing", 2)

    (site.python.directory / "mode").write_text("")
    assert site.collector.cli(*shlex.split(reason.command)[1:]).returncode == 0
    site.expect("healthy", 0)


def test_killed_workers_an_upgrade_and_a_failed_reset(site):
    site.run("transfer", "killed")
    assert "given up" in site.expect("untested", 3)[0].detail
    site.run("correctness")
    site.expect("healthy", 0)

    site.host.write("proc/sys/kernel/osrelease", "7.0.0")
    assert "build changed" in site.expect("untested", 3)[0].cause

    site.host.log(100, "GPU reset begin!", "GPU reset(1) failed")
    assert "reset_failed" in site.expect("failing", 2)[0].detail
