"""`apufleet known-issues` and --format, against a real collector."""

import json
from xml.etree import ElementTree

from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_WARN
from apufleet_agent.simulation import SimulatedHost
from tests.support.fleet import run
from tests.support.light_runtime import LightPython
from tests.support.local_runs import TINY
from tests.support.scripted_agent import case


def test_a_marked_failure_warns_until_the_kernel_changes(fleet, tmp_path):
    host = SimulatedHost(tmp_path / "root")
    python = LightPython(tmp_path / "stack", "before('mm', lambda: 1 / 0)")
    collector = fleet.collector()
    fleet.agent("a", collector, root=host.root, python=python)
    with collector.client() as client:

        def attempt():
            params = {"sizes": 16, "dtypes": "fp32", "steps": 1}
            (job,) = client.submit("matmul", hosts="a", params=params, now=True)
            return client.wait(job, timeout=120)

        failed = attempt()
        assert failed.verdict == VERDICT_FAIL
        assert client.add_known_issue("matmul/fp32", "reported", job=failed).hosts == 1
        warned = attempt()
        assert warned.verdict == VERDICT_WARN
        assert warned.cases[0].message == f"known issue (reported): {failed.cases[0].message}"
        assert set(warned.cases[0].details) > set(failed.cases[0].details)
        host.write("proc/sys/kernel/osrelease", "7.1.0")
        assert attempt().verdict == VERDICT_FAIL


def test_nested_commands_take_a_config_variables_and_leading_options(fleet, script, tmp_path):
    collector = fleet.collector()
    script.agent(collector, "a")
    config = tmp_path / "cli.toml"
    config.write_text(
        f'collector = "{collector.address}"\ninsecure = true\nhost = "b"\nruntime = "r"'
    )
    mark = ("add", "matmul/*", "--stack", "kernel=kernel-a")
    env = {"APUFLEET_REASON": "[red]reported"}
    added = run("apufleet", "--config", config, "known-issues", "--json", *mark, env=env)
    issue = json.loads(added.stdout)
    assert (issue["hosts"], issue["reason"]) == (1, "[red]reported")
    listed = collector.cli("known-issues", "list").stdout
    assert listed.splitlines()[1].split()[:2] == [issue["id"], "1"]
    assert "on kernel=kernel-a\n" in listed
    assert "[red]reported\n" in listed
    removed = collector.cli("known-issues", "remove", "zz", issue["id"])
    assert (removed.returncode, removed.stderr.count("Error: no known issue")) == (2, 1)
    assert json.loads(collector.cli("known-issues", "list", "--json").stdout) == []


def test_results_in_each_format(fleet, script):
    collector = fleet.collector()
    agent = script.agent(collector, "a")
    script.agent(collector, "b", ready=False)
    refused = collector.cli("submit", "probe", "--all", "--format", "junit")
    assert (refused.returncode, "add --wait" in refused.stderr) == (2, True)
    with collector.client() as client:
        assert not list(client.jobs())
        ran, never = client.submit("probe", all=True, request_id="once")
        agent.report(agent.accept().key, case("probe/a", "fail", message="wrong"))
        client.cancel(never)
    watched = collector.cli("watch", ran.id, never.id, "--format", "junit")
    suites = ElementTree.fromstring(watched.stdout)
    assert watched.returncode == 1
    assert [(each.get("failures"), each.get("errors")) for each in suites] == [
        ("1", "0"),
        ("0", "1"),
    ]
    assert "### FAIL probe/a on cpu" in collector.cli("show", ran.id, "--format", "markdown").stdout
    late = ("submit", "probe", "--host", "b", "--deadline", "1s", "--wait", "--format", "markdown")
    assert "on b: expired" in collector.cli(*late).stdout


def test_run_picks_the_format_of_its_file_by_extension(tmp_path, light):
    output = tmp_path / "results.xml"
    places = ("--root", tmp_path, "--state-dir", tmp_path / "state", "--python", light)
    done = run("apufleet-agent", "run", "matmul", *TINY, *places, "--output", output)
    assert done.stdout.startswith("Job "), done.stderr
    assert ElementTree.parse(output).find(".//testcase").get("name") == "matmul/fp32/16 on cpu"
