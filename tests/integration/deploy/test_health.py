"""`health` and its examples, against real agents and a real collector."""

import json
import os
import subprocess

from apufleet_agent.health import state
from apufleet_agent.holds import files
from apufleet_agent.simulation import SimulatedHost
from tests.support import light_runtime
from tests.support.fleet import run
from tests.support.programs import BIN, ROOT
from tests.support.waiting import wait_for

CHECK = """
import os
from apufleet_checks.cases import Case, Failure

def cases(plan):
    for name in "xy":
        def body(trial, name=name):
            if os.path.exists(os.path.join(os.environ["BROKEN"], name)):
                raise Failure("wrong")
        yield Case(name, body)
"""
NHC = """
die() { echo "DIE $2"; }; log() { echo "LOG $1"; }
. nhc/apufleet.nhc; check_apufleet
"""


def start(fleet, collector, name):
    directory = fleet.directory / name
    host = SimulatedHost(directory / "root")
    config = light_runtime.write_config(directory, CHECK, BROKEN=directory)
    return fleet.agent(name, collector, "--config", config, root=host.root, python=None), host


def health(agent, *more):
    root = agent.state_dir.parent / "root"
    return run("apufleet-agent", "health", "--state-dir", agent.state_dir, "--root", root, *more)


def kinds(agent):
    done = health(agent, "--json")
    document = json.loads(done.stdout)
    assert document["code"] == done.returncode
    return done.returncode, *(problem["kind"] for problem in document["problems"])


def until_told(agent, *, shared):
    def told():
        [check] = state.load(agent.state_dir).checks
        return check.answered and check.is_shared == shared

    wait_for(told, f"the collector to say shared={shared}")


def test_a_builds_failure_warns_and_a_hosts_own_is_critical(fleet):
    collector = fleet.collector()
    (a, _), (b, _) = (start(fleet, collector, name) for name in "ab")

    def check(host, *broken):
        for name in "xy":
            (fleet.directory / host / name).unlink(missing_ok=True)
        for name in broken:
            (fleet.directory / host / name).touch()
        with collector.client() as client:
            client.wait(client.submit("site", hosts=host, now=True)[0])

    # The first host of a rollout fails alone, until a second one does.
    check("a", "x")
    until_told(a, shared=False)
    assert kinds(a) == (2, "own_failure", "untested")
    check("b", "x")
    until_told(a, shared=True)
    until_told(b, shared=True)
    assert kinds(a) == (1, "shared_failure", "untested")

    check("b", "x", "y")
    until_told(b, shared=False)
    assert kinds(b) == (2, "own_failure", "untested")

    # The word is kept on disk, and one that changed meanwhile comes on connecting.
    a.stop()
    assert kinds(a) == (1, "shared_failure", "untested", "agent")
    check("b")
    a.start()
    until_told(a, shared=False)
    assert kinds(b) == (3, "untested")


def test_the_examples_hold_the_host_and_drain_it_only_when_critical(fleet, tmp_path):
    agent, host = start(fleet, fleet.collector(), "a")
    (scontrol := tmp_path / "scontrol").write_text('#!/bin/sh\necho "scontrol $*"')
    scontrol.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}", "RUNNER_NAME": "my runner"}
    env |= {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "a"}
    env |= {"APUFLEET_STATE_DIR": agent.state_dir, "APUFLEET_ROOT": host.root}

    def script(*command):
        done = subprocess.run(command, cwd=ROOT / "deploy", env=env, capture_output=True, text=True)
        return done.returncode, done.stdout, [h.name for h in files.active_holds(agent.state_dir)]

    # Untested, which must stop no job.
    status, said, held = script("slurm/prolog.sh")
    assert (status, held, "UNKNOWN" in said) == (0, ["slurm-7"], True)
    assert script("slurm/epilog.sh") == (0, "Released slurm-7.\n", [])
    status, _, [held] = script("bash", "-e", "ci/job-started.sh")
    assert (status, script("ci/job-completed.sh")) == (0, (0, f"Released {held}.\n", []))
    assert script("bash", "-c", NHC)[1].startswith("LOG check_apufleet: APUFLEET UNKNOWN")

    host.log(100, "GPU reset begin!", "GPU reset(1) failed")
    wait_for(lambda: state.load(agent.state_dir).faults.unrecovered, "the fault")
    # As for a user who may not read the kernel's log.
    (host.root / "dev/kmsg").rename(tmp_path / "kmsg")
    assert (
        script("slurm/prolog.sh")[::2] == script("bash", "-e", "ci/job-started.sh")[::2] == (1, [])
    )
    assert "NodeName=a State=DRAIN Reason=APUFLEET CRITICAL" in script("slurm/epilog.sh")[1]
    status, said, _ = script("bash", "-c", NHC)
    assert (status, said.split()[0], "reset_failed" in said) == (1, "DIE", True)
    nrpe = (ROOT / "deploy/nagios/nrpe.cfg").read_text().partition("=/usr/local/bin/")[2]
    assert script("sh", "-c", nrpe)[0] == 2


def test_with_no_agent_it_reads_the_log_itself_and_wrong_usage_is_unknown(tmp_path):
    host = SimulatedHost(tmp_path / "root")
    host.log(100, "[drm] device wedged, needs recovery")
    (tmp_path / "standing.json").write_text("{")
    done = run("apufleet-agent", "health", "--state-dir", tmp_path, "--root", host.root)
    assert (done.returncode, "wedged" in done.stdout) == (2, True)
    for wrong in (["--max-age", "soon"], ["--config", tmp_path / "standing.json"]):
        done = run("apufleet-agent", "health", *wrong)
        assert (done.returncode, done.stdout[:19], done.stderr) == (3, "APUFLEET UNKNOWN - ", "")
