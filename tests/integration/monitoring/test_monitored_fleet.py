"""The shipped dashboards and alerts, against a Prometheus that scrapes a running fleet over TLS."""

import contextlib
import json
import re
import subprocess
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest

from apufleet_agent.simulation import GIB, SimulatedHost
from tests.support import dashboards, showcase
from tests.support.dashboards import DASHBOARDS, interpolated
from tests.support.fleet import Fleet
from tests.support.monitoring import Alertmanager, Prometheus
from tests.support.planted import PlantedPython
from tests.support.programs import program
from tests.support.scrapes import Scrape
from tests.support.scripted_agent import Script
from tests.support.waiting import wait_for

HOST = "live.example"
WRONG = """
real = torch.mm
def mm(*args, **kwargs):
    wait_for_gate()
    found = real(*args, **kwargs)
    return found if found.dtype == torch.float64 else found.mul_(1.5)
torch.mm = mm
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """Eight hosts with a history, and a live one with an upgrade, a reset and a wrong result."""
    directory = tmp_path_factory.mktemp("monitoring")
    showcase.build(directory / "showcase.db", days=10)
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(contextlib.closing(Fleet(directory)))
        collector = fleet.collector("--db", f"sqlite:///{directory}/showcase.db", secure=True)
        client = stack.enter_context(collector.client())
        client.remove_schedule("nightly")
        host, python = SimulatedHost(directory / "root"), PlantedPython(directory / "torch", WRONG)
        host.add_process(4242, "llama-server", 24 * GIB)
        # Gives the live host an earlier stack.
        Script().agent(collector, HOST).close()
        wait_for(lambda: not client.host(HOST).online, "the earlier agent to be gone")
        client.readmit(HOST)
        labels = ["--label", "rack=a", "--label", "__metrics_path__=/other", "--label", "job=x"]
        fleet.agent(HOST, collector, *labels, root=host.root, python=python)
        alertmanager = stack.enter_context(contextlib.closing(Alertmanager(directory)))
        prometheus = Prometheus(directory, collector, alertmanager)
        stack.callback(prometheus.close)
        params = {"sizes": 32, "dtypes": "fp32", "steps": 1, "warmup": 0}
        [job] = client.submit("matmul", hosts=HOST, now=True, params=params)
        alertmanager.wait_until_ready()
        prometheus.wait_until_ready()
        wait_for(lambda: prometheus.now("apufleet_job_running == 1"), "the job to be scraped")
        host.log(3600, "GPU reset begin!")
        python.open_gate()
        client.wait(job)
        for query in (
            f'count(apufleet_failure{{host="{HOST}"}}) == 2',
            "increase(apu_kernel_events_total[1m]) > 0",
        ):
            wait_for(lambda query=query: prometheus.now(query), query)
        yield SimpleNamespace(
            fleet=fleet, collector=collector, prometheus=prometheus, alertmanager=alertmanager
        )


def rows(watched, name, title, **chosen):
    query = dashboards.panel(name, title)["targets"][0]["expr"]
    return watched.prometheus.now(interpolated(query, DASHBOARDS[name], **chosen))


def test_a_planted_wrong_result_reaches_alertmanager_once(watched):
    wanted = {"alertname": "ApufleetWrongResult", "host": HOST}
    [alert] = wait_for(lambda: watched.alertmanager.alerts(**wanted), "the alert")
    assert alert["annotations"]["summary"] == f"matmul fails on {HOST} in runtime default"
    assert (alert["status"]["state"], alert["receivers"]) == ("active", [{"name": "operators"}])
    # Pending alerts too. The case has never passed, so it is a finding as well as a failure.
    assert watched.prometheus.now(f'apufleet_findings{{host="{HOST}", kind="new_failure"}}')
    raised = {each["alertname"] for each in watched.prometheus.now(f'ALERTS{{host="{HOST}"}}')}
    assert raised <= {"ApufleetWrongResult", "ApufleetGpuReset"}


def test_a_reset_from_which_the_gpu_does_not_recover_pages_once(watched):
    sent = [("HostFailing", "wedged"), ("GpuReset", "wedged"), ("GpuReset", "recovered")]
    watched.alertmanager.send({"alertname": f"Apufleet{name}", "host": at} for name, at in sent)

    def state(name, host):
        [alert] = watched.alertmanager.alerts(alertname=f"Apufleet{name}", host=host)
        return alert["status"]["state"]

    wait_for(lambda: state(*sent[1]) == "suppressed", "the reset to be inhibited")
    assert state(*sent[0]) == state(*sent[2]) == "active"


def test_three_hosts_slowed_by_one_build_are_one_alert(watched):
    alerts = watched.alertmanager.alerts
    [alert] = wait_for(lambda: alerts(alertname="ApufleetBuildRegression"), "the alert")
    assert alert["annotations"]["summary"].endswith("(hosts: 3)")
    assert not alerts(alertname="ApufleetRegression")


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_query_returns_data(watched, name):
    board, prometheus = DASHBOARDS[name], watched.prometheus
    chosen = {"host": HOST} if name == "host" else {}
    for variable in dashboards.variables(board).values():
        if variable["type"] == "query":
            query = interpolated(variable["query"]["query"], board)
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
            values = prometheus.api(f"label/{label}/values", **{"match[]": selector})
            assert values, query
            if variable["multi"]:
                chosen[label] = values
    stacks = Scrape(watched.collector.metrics()).all("apufleet_stack_info")
    empty = {key for key in stacks[0].labels if not any(each.labels[key] for each in stacks)}
    # With "All", and with each value picked by name.
    for choice in ({"host": HOST} if name == "host" else {}, chosen):
        for annotation in board["annotations"]["list"]:
            query = interpolated(annotation["expr"], board, **choice)
            found = wait_for(partial(prometheus.so_far, query), annotation["name"])
            texts = annotation["titleFormat"] + annotation["textFormat"]
            # Prometheus drops an empty label, such as the llama.cpp of a runtime that has torch.
            names = set(re.findall(r"{{(\w+)}}", texts)) - {key for key in empty if key in query}
            assert_labels(names, [each["metric"] for each in found])
        for panel in dashboards.panels(board):
            for target in panel["targets"]:
                query = interpolated(target["expr"], board, **choice)
                # A rate has no value until a step of the range has two scrapes before it.
                ask = prometheus.now if target["instant"] else prometheus.so_far
                found = wait_for(partial(ask, query), panel["title"])
                found = found if target["instant"] else [each["metric"] for each in found]
                assert_labels(re.findall(r"{{(\w+)}}", target["legendFormat"]), found)
                if panel["type"] == "table":
                    assert {key for row in found for key in row} <= columns(panel), panel["title"]


def assert_labels(names, found):
    for name in names:
        assert any(name in labels for labels in found), name


def columns(table):
    options = table["transformations"][0]["options"]
    if "rowField" in options:
        return {options[key] for key in ("rowField", "columnField", "valueField")}
    return {*options["renameByName"], *options["excludeByName"]}


def test_the_fleet_is_counted_once_by_two_collectors(watched):
    queued = Scrape(watched.collector.metrics()).value("apufleet_jobs", state="queued")
    counts = {"Offline": 8, "Failing": 2, "Open findings": 5, "Queued jobs": queued}
    assert {title: rows(watched, "fleet", title)[0]["Value"] for title in counts} == counts
    assert rows(watched, "fleet", "Failing", host=["halo-01"]) == [{"Value": 0}]
    stacks = rows(watched, "fleet", "Stack versions")
    assert {r["rocm"]: r["Value"] for r in stacks if "rocm" in r} == {"7.1.1": 5, "7.2.0": 3}


def test_the_dashboards_show_the_collectors_health_and_the_counts_add_up(watched):
    served = Scrape(watched.collector.metrics()).all("apufleet_host_health")
    healths = {each.labels["host"]: each.labels["health"] for each in served}
    words = dashboards.words("fleet", "Health by host")
    tiles = {word: rows(watched, "fleet", word.title())[0]["Value"] for word in words.values()}
    assert Counter(tiles) == Counter(healths.values())
    assert rows(watched, "fleet", "Hosts") == [{"Value": sum(tiles.values())}]
    table = rows(watched, "fleet", "Health by host")
    assert {row["host"]: words[row["Value"]] for row in table} == healths
    assert {row["host"] for row in table[:2]} == {HOST, showcase.BROKEN}
    [own] = rows(watched, "host", "Health", host=HOST)
    assert words[own["Value"]] == "failing"


def test_the_tables_say_what_is_wrong(watched):
    problems = rows(watched, "fleet", "Who needs attention, and why")
    assert {(r["host"], r["problem"], r["detail"]) for r in problems[:3]} == {
        (HOST, "Fails", "matmul"),
        (HOST, "GPU reset or lost in the last day", "reset"),
        (showcase.BROKEN, "Fails", "numerics"),
    }
    reason = rows(watched, "host", "Reasons", host=showcase.BROKEN)[0]
    assert reason["kind"] == "own_failure"
    assert dashboards.words("host", "Reasons")[reason["Value"]] == "failing"
    grid = ("fleet", "Verdicts by host and check")
    shown = [dashboards.words(*grid)[cell["Value"]] for cell in rows(watched, *grid)]
    assert shown[:3] == ["fail", "fail", "pass"]
    slowest = rows(watched, "benchmarks", "Slowest now against baseline")[0]
    assert slowest["host"] in showcase.UPGRADED
    assert slowest["Value"] == pytest.approx(0.69, abs=0.02)


def test_labels_arrive_harmless_and_a_new_host_is_listed(watched):
    [up] = watched.prometheus.now(f'up{{host="{HOST}"}}')
    assert (up["job"], up["label_job"], up["label_rack"]) == ("apufleet-agent", "x", "a")
    assert up["Value"] == 1
    assert watched.collector.get("/sd", token="")[0] == 401
    agent = watched.fleet.agent("newcomer", watched.collector, python=None)
    listed = json.loads(watched.collector.get("/sd")[1])
    assert listed[1:] == [{"targets": [agent.http], "labels": {"host": "newcomer"}}]


def test_promtool_accepts_the_collectors_metrics(watched):
    command = [program("promtool"), "check", "metrics"]
    done = subprocess.run(
        command, input=watched.collector.metrics(), text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_an_outage_shows_in_metrics_though_no_token_can_be_checked(fleet, postgres):
    collector = fleet.collector("--db", postgres.new_database(), secure=True)
    assert collector.get("/metrics", token="")[0] == 401
    postgres.stop()
    try:
        samples = [line for line in collector.metrics().splitlines() if line[0] != "#"]
        assert samples[1:] == ["apufleet_database_up 0.0"]
        # Prometheus then keeps the targets that it has.
        assert collector.get("/sd")[0] == 503
    finally:
        postgres.start()
