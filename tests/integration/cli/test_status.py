"""`apufleet status` and `hosts`, and the client's calls, against a real collector."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

from apufleet.v1.health_pb2 import HEALTH_FAILING
from tests.support.scripted_agent import case
from tests.support.waiting import wait_for


def answer(agent, verdict="pass", **fields):
    offer = agent.accept()
    probe = [case("probe/kernel", brief=True)] if "matmul" not in offer.spec.checks[:1] else []
    agent.report(offer.key, *probe, case("matmul/square", verdict, brief=True, **fields))
    agent.status()


def test_from_no_hosts_to_a_healthy_fleet_by_the_commands_that_status_gives(fleet, script):
    collector = fleet.collector()

    def status(*arguments):
        done = collector.cli("status", *arguments, env={"COLUMNS": "80"})
        return done.returncode, done.stdout + done.stderr

    def follow(text, *answers):
        """Run the first command in the text, with these agents answering."""
        _, *command = shlex.split(text.partition("$ ")[2].splitlines()[0])
        with ThreadPoolExecutor() as threads:
            running = threads.submit(collector.cli, *command, timeout=60)
            for each in answers:
                each()
            return running.result().returncode

    code, text = status()
    assert (code, text.startswith("No hosts yet")) == (3, True)
    good, bad = (script.agent(collector, name, labels={"is": name}) for name in ("good", "bad"))
    code, text = status()
    assert (code, text.splitlines()[0]) == (3, "2 hosts: 2 untested")
    assert status("--fail-on", "Untested")[0] == 1
    assert (
        follow(text, lambda: answer(good), lambda: answer(bad, "fail", message="\x1b[2Jodd")) == 1
    )

    code, text = status()
    assert (code, text.splitlines()[0]) == (1, "2 hosts: 1 failing, 1 healthy")
    assert "matmul/square on cpu: \\x1b[2Jodd" in text
    assert status("-l", "is=good") == status("--host", "g*") == (0, "1 host: 1 healthy\n")
    assert status("-l", "is=bad", "--host", "g*")[0] == 2
    assert collector.cli("hosts", "--host", "g*").stdout.startswith("good: healthy")
    code, complaint = status("-l", "is=godo")
    assert (code, "did you mean 'is=good'" in complaint) == (2, True)
    code, printed = status("-o", "json")
    assert (code, json.loads(printed)["groups"][0]["hosts"]) == (1, ["bad"])
    _, row = collector.cli("hosts", "--health", "failed", env={"COLUMNS": "80"}).stdout.splitlines()
    assert row.split()[:2] == ["bad", "failing"]
    assert "matmul fails in runtime default" in row
    with collector.client() as client:
        [host] = client.hosts(health=[HEALTH_FAILING])
        assert client.status().groups[0].reason == host.health_reasons[0]
        assert f"$ {host.health_reasons[0].command}\n" in collector.cli("hosts", "bad").stdout

        assert follow(text, lambda: answer(bad)) == 0
        good.close()
        wait_for(lambda: client.status().offline_hosts)
    assert status() == (0, "2 hosts: 2 healthy\n1 offline: good\n")
    assert status("--fail-on", "degraded,offline")[0] == 1
    assert status("--fail-on", "ofline")[0] == 2
