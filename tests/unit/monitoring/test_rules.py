"""The alert rules, their cases and their runbook."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from apufleet_agent.telemetry.kernel_log import KINDS
from tests.support.monitoring import DEPLOY, selectors
from tests.support.programs import ROOT, program

CASES = Path(__file__).with_name("rule_cases.yml")
GROUPS = yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())["groups"]
ALL = {rule.get("alert") or rule["record"]: rule for group in GROUPS for rule in group["rules"]}
RULES = {name: rule for name, rule in ALL.items() if "alert" in rule}


def test_the_cases_pass():
    command = [program("promtool"), "test", "rules", CASES, CASES.with_name("long_rule_cases.yml")]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_each_alert_has_a_case_that_fires_one_that_does_not_and_a_runbook_entry():
    tests = yaml.safe_load(CASES.read_text())["tests"]
    cases = {(c["alertname"], bool(c["exp_alerts"])) for t in tests for c in t["alert_rule_test"]}
    assert cases == {(name, fires) for name in RULES for fires in (True, False)}
    runbook = (ROOT / "docs/runbook.md").read_text()
    entries = dict(re.findall(r"^### (\w+)\n\n(\w+)", runbook, re.MULTILINE))
    assert entries == {name: rule["labels"]["severity"].title() for name, rule in RULES.items()}
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"


@pytest.mark.parametrize("name", ALL)
def test_a_rule_reads_real_metrics_from_the_job_that_serves_them(name):
    """The cases are made up, and would pass with a name that nothing serves."""
    expression = ALL[name]["expr"]
    while recorded := re.search(r"\w+:\w+:\w+", expression):
        expression = expression.replace(recorded[0], ALL[recorded[0]]["expr"])
    for metric, matchers, job in selectors(expression):
        assert matchers["job"] == job or metric == "up"
        if metric == "apu_kernel_events_total":
            assert set(matchers["kind"].split("|")) <= set(KINDS)


def test_alertmanager_names_only_alerts_that_exist():
    text = (DEPLOY / "alertmanager/alertmanager.yml").read_text()
    assert set(re.findall(r"Apufleet\w+", text)) < RULES.keys()
