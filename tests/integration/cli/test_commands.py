"""The `apufleet` command against a real collector and real agents."""

import json
import os
import signal
import socket
import subprocess
from datetime import UTC, datetime

import pytest

from tests.support import scripted_agent as scripted
from tests.support.fleet import Fleet, run
from tests.support.programs import BIN
from tests.support.waiting import wait_for

TOKEN = f"apf1.{'0' * 16}.{'0' * 48}.o{'a' * 52}"


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    """Host `up` runs jobs, and `off` is offline."""
    directory = tmp_path_factory.mktemp("fleet")
    fleet = Fleet(directory)
    try:
        collector = fleet.collector()
        fleet.agent("up", collector, "--label", "rack=[red]a")
        fleet.agent("off", collector, "--label", "rack=b").stop()
        with collector.client() as client:
            wait_for(lambda: not client.host("off").online)
        yield collector
    finally:
        fleet.close()


def parsed(result, status=0):
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def queue(collector):
    return parsed(collector.cli("submit", "probe", "--host", "off", "--json"))[0]["id"]


def start(collector, *arguments):
    return subprocess.Popen(
        [BIN / "apufleet", *arguments, "--collector", collector.address, "--insecure"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_hosts(collector):
    _, off, up = collector.cli("hosts").stdout.splitlines()
    assert off.split()[:3] == ["off", "untested", "offline"]
    assert {"up", "default(cpu)", "rack=[red]a"} <= set(up.split())
    assert "torch" in collector.cli("hosts", "up").stdout
    found = parsed(collector.cli("hosts", "--label", "rack=b", "--json"))
    assert [(host["name"], host["online"]) for host in found] == [("off", False)]


def test_checks(collector):
    assert "matmul" in collector.cli("checks").stdout
    text = collector.cli("checks", "--verbose").stdout
    assert all(word in text for word in ("matmul", "sizes", "on the CPU", "quick", "HSA_"))
    catalogue = parsed(collector.cli("checks", "matmul", "--json"))
    assert [check["name"] for check in catalogue["checks"]] == ["matmul"]


def test_a_job_is_waited_for_shown_and_listed(collector):
    options = ["--param", "sizes=32", "--case", "*/fp32/*", "--seed", "7", "--now", "--wait"]
    result = collector.cli("submit", "matmul", "--label", "rack=[red]a", *options, "--json")
    (job,) = parsed(result)
    assert (job["host"], job["verdict"], job["spec"]["seed"]) == ("up", "VERDICT_PASS", 7)
    assert [case["id"] for case in job["cases"]] == ["matmul/fp32/32"]
    assert "up: pass" in result.stderr
    assert parsed(collector.cli("show", job["id"][:8], "--json")) == job
    watched = collector.cli("watch", job["id"][:8].upper())
    assert watched.returncode == 0
    assert "FLOP/s" in watched.stdout
    assert job["id"] in collector.cli("jobs", "--host", "up", "--verdict", "pass,warn").stdout
    assert job["id"] not in collector.cli("jobs", "--state", "queued").stdout
    late = collector.cli("cancel", job["id"], other := queue(collector))
    assert late.returncode == 2
    assert late.stdout == f"Cancelled job {other} on off.\n"


def test_one_failure_among_many_jobs_exits_with_1(fleet, script):
    collector = fleet.collector()
    agents = [script.agent(collector, f"host-{number}") for number in range(5)]
    wrong = scripted.case("matmul/x", "fail", message="off by [bold]3\x1b[2J\x07")
    with start(collector, "submit", "quick", "--all", "--wait") as process:
        for agent in agents:
            agent.report(
                agent.accept().key, wrong if agent is agents[2] else scripted.case("probe/a")
            )
        text = process.stdout.read()
    assert process.returncode == 1
    assert "FAIL matmul/x on cpu\n  off by [bold]3\\x1b[2J\\x07\n" in text
    assert text.endswith("5 jobs: 4 pass, 1 fail\n")


def test_patterns_dates_and_last(fleet, script, tmp_path):
    collector = fleet.collector()
    assert "no last job" in collector.cli("show", "last").stderr
    names = ("halo-1", "halo-2", "other")
    agents = [script.agent(collector, name, labels={"rack": name[-1]}) for name in names]

    def hosts_of(*arguments, key="host"):
        return [each[key] for each in parsed(collector.cli(*arguments, "-o", "json"))]

    assert hosts_of("submit", "probe", "--host", "halo-*", "--host", "halo-2") == [*names[:2]]
    between = datetime.now(UTC).isoformat()
    assert hosts_of("submit", "probe", "-l", "rack=r", "--deadline", "tomorrow") == ["other"]
    for agent, verdict in zip(agents, ("fail", "pass", "fail"), strict=True):
        agent.report(agent.accept().key, scripted.case("probe/a", verdict))
    assert hosts_of("jobs", "--host", "halo-?", "--verdict", "Failed") == ["halo-1"]
    assert hosts_of("jobs", "--host", "*2,other", "--since", "2020-01-01") == ["other", "halo-2"]
    assert hosts_of("jobs", "--since", between) == ["other"]
    assert hosts_of("hosts", "halo-[12]", "-l", "rack=2", key="name") == ["halo-2"]
    assert hosts_of("cordon", "h*", key="name") == [*names[:2]]
    assert parsed(collector.cli("show", "last", "-o", "json"))["host"] == "other"
    assert collector.cli("watch", "LAST").returncode == 1
    with collector.client() as client:
        assert {each.host for each in client.results(host="halo-*")} == {*names[:2]}
        assert [each.host for each in client.results(host="halo-1", job="last")] == ["halo-1"]
        assert client.compare("halo-2", "last").after.host == "other"
        assert client.checks("halo-*") == client.checks("other")
        assert not list(client.events(host="halo-*", since="yesterday"))
    # Here -o names a file.
    assert not collector.cli("export", "-o", tmp_path / "json").stdout
    assert len((tmp_path / "json").read_text().splitlines()) == 3


def test_hosts_shows_what_is_wrong_with_a_runtime(fleet, script):
    hello = scripted.hello("broken")
    hello.host.runtimes[0].problem = "it has no torch"
    agent = script.stream(collector := fleet.collector())
    agent.send(hello=hello)
    agent.expect("welcome")
    assert "runtime default cannot start; it has no torch" in collector.cli("hosts").stdout


def test_a_host_that_never_ran_is_no_pass(collector):
    result = collector.cli("submit", "probe", "--host", "off", "--deadline", "1s", "--wait")
    assert result.returncode == 3
    assert "expired, error" in result.stdout


def test_a_request_id_makes_a_repeat_harmless(collector):
    submit = ["submit", "--host", "off", "--request-id", "once", "--json"]
    first, again = (parsed(collector.cli(*submit, "probe")) for _ in range(2))
    assert first[0]["id"] == again[0]["id"]
    assert collector.cli(*submit, "matmul").returncode == 2


def test_jobs_says_when_there_are_more(collector):
    _, newest = queue(collector), queue(collector)
    result = collector.cli("jobs", "--limit", "1", "--json")
    assert [job["id"] for job in parsed(result)] == [newest]
    assert "--limit 0" in result.stderr


def test_ctrl_c_leaves_the_job_and_says_so(collector):
    with start(collector, "submit", "probe", "--host", "off", "--wait") as process:
        job_id = process.stderr.readline().split()[-1].rstrip(".")
        assert "queued" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert f"apufleet watch {job_id}" in process.stderr.read()
    assert process.returncode == 130
    assert parsed(collector.cli("show", job_id, "--json"))["state"] == "JOB_STATE_QUEUED"


def test_watch_without_ids_streams_every_job(collector):
    job_id = queue(collector)
    with start(collector, "watch", "--json") as process:
        try:
            states = (
                job["state"] for job in map(json.loads, process.stdout) if job["id"] == job_id
            )
            assert next(states) == "JOB_STATE_QUEUED"
            assert parsed(collector.cli("cancel", job_id, "--json"))["id"] == job_id
            assert "JOB_STATE_CANCELLED" in states
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("submit probe", "exactly one of --host, --label and --all"),
        ("submit matmull --all", "did you mean 'matmul'"),
        ("submit probe --host upp", "did you mean 'up'"),
        ("submit matmul --all --param sizes=0", "out of range"),
        ("jobs --host upp", "did you mean 'up'"),
        ("jobs --state over", "unknown state 'over'"),
        ("jobs --since 2026-13-01", "not a date such as"),
        ("submit probe --host up,halo-*", "no host matches 'halo-*'"),
        ("compare u* off", "takes the name of one host"),
        ("checks quik", "did you mean 'quick'"),
        ("watch 0000000000000000", "0000000000000000"),
    ],
)
def test_mistakes_exit_with_2_and_their_cause(collector, typed, cause):
    result = collector.cli(*typed.split(), "--json")
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_plain_text_must_be_asked_for(collector):
    result = run("apufleet", "hosts", "--collector", collector.address, "--token", TOKEN)
    assert result.returncode == 3
    assert "--insecure" in result.stderr


def test_an_unreachable_collector_exits_with_3():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result = run("apufleet", "watch", "--collector", address, "--insecure")
    assert result.returncode == 3
    assert result.stderr.startswith(f"Error: cannot reach the collector at {address}: nothing is")


def test_bash_completes_commands_checks_and_hosts(collector):
    script = """
        eval "$(apufleet completion bash)"
        try() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); COMPREPLY=()
                _apufleet_completion apufleet; echo "${COMPREPLY[*]}"; }
        try apufleet sub; try apufleet submit mat; try apufleet submit probe --host o
    """
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "APUFLEET_COLLECTOR": collector.address}
    env = {**os.environ, **env, "APUFLEET_INSECURE": "1"}
    output = subprocess.check_output(["bash", "-c", script], env=env, text=True)
    assert output.splitlines() == ["submit", "matmul", "off"]


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_get_a_script(shell):
    assert f"_APUFLEET_COMPLETE={shell}_complete" in run("apufleet", "completion", shell).stdout
