"""`apufleet findings`, `history`, `compare`, `stacks` and `export`, against a real collector."""

import csv
import json
import os
import subprocess

import pytest
from click.testing import CliRunner

from apufleet_cli.main import main
from tests.support.programs import BIN
from tests.support.scripted_agent import case
from tests.support.timed_cases import timed

CASE = "matmul/bf16/4096"


@pytest.fixture
def collector(fleet):
    return fleet.collector()


@pytest.fixture
def cli(collector):
    def run(*arguments, status=0):
        arguments = [*map(str, arguments), "--collector", collector.address, "--insecure"]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stderr if status == 2 else result.stdout

    return run


@pytest.fixture
def report(collector, script):
    """Have a host run one job with these results, ahead of any rerun. Returns the job's id."""
    agents, operator = {}, script.operator(collector)

    def run(host, *cases, stack="a"):
        if host not in agents:
            agents[host] = script.agent(collector, host, ready=False)
        agent = agents[host]
        (job,) = operator.submit(host, now=True)
        agent.status()
        key = agent.accept().key
        assert key.job_id == job.id
        assert not agent.report(key, *cases, stack=stack, host_state="HOST_STATE_IDLE").refusal
        return job.id

    return run


def test_from_too_little_history_to_an_accepted_finding(cli, report):
    assert "cannot be judged" in cli("findings")
    assert "--kind" in cli("findings", "--all", "--help")
    assert "apufleet submit benchmark --all" in cli("history")
    report("halo-1", timed(CASE, 30e12))
    assert "Too little history" in cli("findings")
    for host in ("halo-1", "halo-2"):
        for at in range(12):
            report(host, timed(CASE, 30e12 + at % 3 * 1e11))
        report(host, timed(CASE, 24e12, conditions="disturbed"))
        for _ in range(3):
            report(host, timed(CASE, 20.77e12), stack="b")

    listed = cli("findings")
    assert listed.startswith("2 hosts: regression")
    assert f"halo-2 is 31 % slower in {CASE}" in listed
    assert "kernel kernel-a -> kernel-b" in listed
    assert cli("findings", "--kind", "new-failure").startswith("No finding matches.")
    assert "did you mean 'regression'" in cli("findings", "--kind", "regresion", status=2)

    assert cli("findings", "--host", "halo-*") == listed
    assert [each["host"] for each in json.loads(cli("findings", "--host", "*2", "--json"))] == [
        "halo-2"
    ]
    assert cli("history", "--table", "--host", "*2").count("31 % slower") == 1
    chart = cli("history", CASE, "--host", "halo-2")
    assert all(part in chart for part in ("baseline", "kernel-a -> kernel-b", "contention"))
    assert cli("history", "--table").count("31 % slower") == 2
    assert f"Did you mean {CASE}?" in cli("history", "matmul/bf16/4069")
    assert "only for runtime default on cpu" in cli("history", "--device", "gpu")
    assert "did you mean" in cli("history", "--host", "halo1", status=2)

    second, first = (each["id"] for each in json.loads(cli("findings", "--json")))
    cli("findings", "ack", first[:6], "--note", "known")
    shown = cli("findings", "show", first)
    assert all(part in shown for part in ("acknowledged", "known", "20.8 TFLOP/s"))
    cli("findings", "accept", first, second)
    assert cli("findings").startswith("No open findings.")
    assert cli("findings", "--all").count("accepted") == 2


def test_compare_stacks_and_export(cli, report, collector, tmp_path):
    good = report("halo-1", timed(CASE, 30e12), case("probe/add"), case("probe/mul"))
    wrong = case("probe/add", "fail", message="=cmd()")
    bad = report("cafe", timed(CASE, 15e12), wrong, case("probe/mul"), stack="b")

    compared = cli("compare", "halo-1:default", "cafe", status=1)
    order = [compared.index(part) for part in ("kernel-a -> kernel-b", "probe/add", "50 % slower")]
    assert order == sorted(order)
    reverse = json.loads(cli("compare", bad[:8], good, "--json"))
    assert (reverse["before"]["host"], reverse["cases"][0]["change"]) == ("cafe", 1)
    assert "did you mean 'halo-1'" in cli("compare", "halo1", "cafe", status=2)

    assert "cafe, halo-1" in cli("stacks")
    assert cli("stacks", "--by", "kernel").splitlines()[1].split()[:2] == ["2", "kernel-a"]

    lines = [json.loads(line) for line in cli("export", "probe", "--since", "1h").splitlines()]
    assert [line["host"] for line in lines] == ["halo-1", "halo-1", "cafe", "cafe"]
    cli("export", "--job", bad, "--output", sheet := tmp_path / "out.csv")
    cli("export", "--host", "nobody", "--output", sheet, status=2)
    rows = list(csv.DictReader(sheet.read_text().splitlines()))
    assert [row["value"] for row in rows] == ["15000000000000.0", "-1.5", "", ""]
    assert rows[2]["message"] == "'=cmd()"
    cli("export", "--output", tmp_path / "missing/out.csv", status=3)

    reader, writer = os.pipe()
    os.close(reader)
    command = [BIN / "apufleet", "export", "--collector", collector.address, "--insecure"]
    closed = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (141, b"")
