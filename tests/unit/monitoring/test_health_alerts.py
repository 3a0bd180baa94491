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
# Each history begins with a pass of `quick`, unless its name begins with "new". The
# hosts joined nine days ago, and Prometheus has never seen them well, so none has a day to run.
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
    "new-with-one-case": "ChecksStale",
    "upgraded": "ChecksStale",
    "old-but-for-probe": "ChecksStale",
    "torch-does-not-start": "ChecksStale",
    "errors": "NotTested",
    "wedged": "HostFailing",
    "stuck": "HostNeedsAttention",
}


def live(store):
    store.now = datetime.now(UTC) - timedelta(days=9)
    hosts = {name: Host(store, name, name.rstrip("12")) for name in ALERTS}
    hosts["old-but-for-probe"].run()
    store.now = datetime.now(UTC) - timedelta(minutes=10)
    for name, host in hosts.items():
        if not name.startswith(("new", "old")):
            host.run()
    hosts["acknowledged"].run(fates=WRONG)
    [finding] = store.read(triage.unended)
    store.write(triage.acknowledge, AcknowledgeFindingRequest(id=finding.id))
    for name, host in hosts.items():
        if name.startswith(("fails", "shares", "new-and-wrong")):
            host.run(fates=WRONG)
    hosts["fails-then-skips"].run(fates={"numerics/add": "no memory"})
    hosts["fails-then-quarantined"].run(fates={"numerics/add": "quarantined"})
    hosts["fails-then-loses-state"].lose_state()
    hosts["all-quarantined"].run(all_cases="quarantined")
    hosts["new-with-one-case"].run("numerics", cases=["numerics/add"])
    hosts["upgraded"].connect("another")
    hosts["old-but-for-probe"].run("probe")
    hosts["torch-does-not-start"].connect("", problem="No module named torch")
    hosts["errors"].run(all_cases="error")
    hosts["wedged"].wedge()
    store.now = datetime.now(UTC)
    for host in hosts.values():
        host.say()
    store.see(hosts["stuck"].epoch, attention="a worker outlived SIGKILL")


def series(name, labels):
    return name + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def held(text):
    """A scrape as promtool's input, unchanged for over an hour. promtool's clock starts at 0."""
    now = datetime.now(UTC).timestamp()
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            number = value - now if name.endswith("_timestamp_seconds") else value
            scraped = series(name, labels | {"job": "apufleet-collector"})
            yield {"series": scraped, "values": f"{number:.0f}+0x14"}


def test_each_history_raises_one_alert_that_lasts(tmp_path):
    with opened(urls.sqlite(tmp_path / "fleet.db")) as database:
        live(Store(database))
        scraped = list(held(exposition(database, [])))
    wanted = [{"alertname": f"Apufleet{name}", "host": at} for at, name in ALERTS.items() if name]
    shared = build_of(fingerprint("shares-").components)
    wanted.append({"alertname": "ApufleetBuildWrongResult", "build": shared})
    firing = 'ALERTS{alertstate="firing", alertname!~".*(NotScraped|NoCollector)"}'
    query = {
        "expr": f"count by (alertname, host, build) ({firing})",
        "eval_time": "70m",
        "exp_samples": [{"labels": series("", labels), "value": 1} for labels in wanted],
    }
    cases = {
        "rule_files": [str(DEPLOY / "prometheus/rules.yml")],
        "evaluation_interval": "5m",
        "tests": [{"interval": "5m", "input_series": scraped, "promql_expr_test": [query]}],
    }
    (path := tmp_path / "cases.yml").write_text(yaml.safe_dump(cases))
    done = subprocess.run([program("promtool"), "test", "rules", path], capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
