"""From what happened on a host, through the collector's real /metrics, to the alerts that fire."""

import subprocess
from datetime import UTC, datetime, timedelta

import yaml
from prometheus_client.parser import text_string_to_metric_families

from apufleet.stacks import build_of
from apufleet.v1.finding_pb2 import AcknowledgeFindingRequest
from apufleet_collector.db import urls
from apufleet_collector.db.database import opened
from apufleet_collector.findings import triage
from apufleet_collector.web.metrics import exposition
from tests.support.health_model import Host
from tests.support.monitoring import DEPLOY
from tests.support.programs import program
from tests.support.scripted_agent import fingerprint
from tests.support.stores import Store

WRONG = {"numerics/add": "fail"}
ERROR = {"matmul/square": "error"}
# Each history begins with a pass of `quick`: nine days ago if its name begins with "old", and none
# if with "new". Hosts whose names differ only in a last digit share a build.
ALERTS = {
    "well": None,
    "fails-then-skips": "WrongResult",
    "fails-then-quarantined": "WrongResult",
    "fails-then-loses-state": "WrongResult",
    "new-and-wrong": "WrongResult",
    "acknowledged": None,
    "shares-1": None,
    "shares-2": None,
    "all-quarantined": "NotTested",
    "old-but-for-probe": "ChecksStale",
    "old-acknowledged": "ChecksStale",
    "acknowledged-then-wedged": "HostFailing",
    "acknowledged-then-torch-does-not-start": "NotTested",
    "torch-does-not-start": "NotTested",
    "loses-torch-1": None,
    "loses-torch-2": None,
    "minor-error": None,
    "errors": "NotTested",
    "wedged": "HostFailing",
    "stuck": "HostNeedsAttention",
}
BUILD_ALERTS = {"shares-": "BuildWrongResult", "broken": "BuildNotTested"}
# These raise nothing for a day, and then ChecksStale.
WAITING = (
    "new-with-one-case",
    "upgraded",
    "acknowledged-then-upgraded",
    "minor-error-then-upgraded",
    "minor-errors-then-upgraded-1",
    "minor-errors-then-upgraded-2",
)


def live(store):
    store.now = datetime.now(UTC) - timedelta(days=9)
    hosts = {name: Host(store, name, name.rstrip("12")) for name in (*ALERTS, *WAITING)}
    hosts["old-but-for-probe"].run()
    hosts["old-acknowledged"].run()
    store.now = datetime.now(UTC) - timedelta(minutes=10)
    for name, host in hosts.items():
        if not name.startswith(("new", "old")):
            host.run(fates=ERROR if name.startswith("minor") else {})
        if "acknowledged" in name:
            host.run("numerics", WRONG)
    for finding in store.read(triage.unended):
        store.write(triage.acknowledge, AcknowledgeFindingRequest(id=finding.id))
    for name, host in hosts.items():
        if name.startswith(("fails", "shares", "new-and-wrong")):
            host.run(fates=WRONG)
        if "upgraded" in name:
            host.connect(f"after {host.stack}")
        if "torch" in name:
            host.connect("broken" if "loses" in name else "", problem="No module named torch")
        if "wedged" in name:
            host.wedge()
    hosts["fails-then-skips"].run(fates={"numerics/add": "no memory"})
    hosts["fails-then-quarantined"].run(fates={"numerics/add": "quarantined"})
    hosts["fails-then-loses-state"].lose_state()
    hosts["all-quarantined"].run(all_cases="quarantined")
    hosts["new-with-one-case"].run("numerics", cases=["numerics/add"])
    hosts["old-but-for-probe"].run("probe")
    hosts["errors"].run(all_cases="error")
    store.now = datetime.now(UTC)
    for host in hosts.values():
        host.say()
    store.see(hosts["stuck"].epoch, attention="a worker outlived SIGKILL")


def series(name, labels):
    return name + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def held(text):
    """A scrape as promtool's input, unchanged for 26 hours and with nothing before it."""
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            scraped = series(name, labels | {"job": "apufleet-collector"})
            yield {"series": scraped, "values": f"{value:.0f}+0x26"}


def firing(time, by_host):
    wanted = [{"alertname": f"Apufleet{name}", "host": at} for at, name in by_host.items() if name]
    for stack, name in BUILD_ALERTS.items():
        build = build_of(fingerprint(stack).components)
        wanted.append({"alertname": f"Apufleet{name}", "build": build})
    found = 'ALERTS{alertstate="firing", alertname!~".*(NotScraped|NoCollector)"}'
    return {
        "expr": f"count by (alertname, host, build) ({found})",
        "eval_time": time,
        "exp_samples": [{"labels": series("", labels), "value": 1} for labels in wanted],
    }


def test_each_history_raises_one_alert_that_lasts(tmp_path):
    with opened(urls.sqlite(tmp_path / "fleet.db")) as database:
        live(Store(database))
        scraped = list(held(exposition(database, [])))
    late = ALERTS | dict.fromkeys(WAITING, "ChecksStale")
    queries = [firing("1h", ALERTS), firing("24h", ALERTS), firing("25h", late)]
    cases = {
        "rule_files": [str(DEPLOY / "prometheus/rules.yml")],
        "evaluation_interval": "1h",
        "tests": [{"interval": "1h", "input_series": scraped, "promql_expr_test": queries}],
    }
    (path := tmp_path / "cases.yml").write_text(yaml.safe_dump(cases))
    done = subprocess.run([program("promtool"), "test", "rules", path], capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
