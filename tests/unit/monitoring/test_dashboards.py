"""The rules of Grafana's dashboard-linter, and others that need no Grafana to check."""

import itertools
import json
import re

import pytest
import yaml

from apufleet.policy.health import name_of
from apufleet.v1.health_pb2 import Health
from tests.support.dashboards import DASHBOARDS, expressions, panels, variables, words
from tests.support.monitoring import DEPLOY, selectors

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
# Ids from Grafana's valueFormats/categories.ts.
UNITS = {"none", "short", "percentunit", "bytes", "watt", "celsius", "rothz", "s", "flops", "Bps"}
TEXT = "string"


@pytest.fixture(params=DASHBOARDS)
def board(request):
    return DASHBOARDS[request.param]


def test_everything_uses_the_chosen_data_source(board):
    first, *others = variables(board).values()
    assert (first["name"], first["type"], first["query"]) == ("datasource",) * 2 + ("prometheus",)
    targets = [target for panel in panels(board) for target in panel["targets"]]
    for each in (*others, *panels(board), *targets, *board["annotations"]["list"]):
        assert each["datasource"] == SOURCE


def test_job_and_instance_are_variables_of_every_query(board):
    for name in ("job", "instance"):
        found = variables(board)[name]
        assert (found["multi"], found["includeAll"], found["allValue"]) == (True, True, ".+")
    for expression in expressions(board):
        for _, matchers, _ in selectors(expression):
            assert (matchers["job"], matchers["instance"]) == ("$job", "$instance")


def test_variables_exist_and_are_patterns_only_where_grafana_escapes_them(board):
    known = variables(board)
    assert set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(board))) == known.keys()
    for operator, name in re.findall(r'(=~?)"\$(\w+)"', " ".join(expressions(board))):
        assert (operator == "=~") == known[name]["multi"]


def test_a_panel_has_a_title_a_description_and_a_unit(board):
    for panel in panels(board):
        assert panel["title"]
        assert panel["description"].endswith("."), panel["title"]
        config = panel["fieldConfig"]
        settings = [each for override in config["overrides"] for each in override["properties"]]
        units = {each["value"] for each in settings if each["id"] == "unit"}
        assert {config["defaults"]["unit"], *units} <= {*UNITS, TEXT}


def test_counters_are_only_under_rate_or_increase(board):
    for expression in expressions(board):
        for function in re.findall(r"(\w*\(?)\b\w+_total{", expression):
            assert function in ("rate(", "increase("), expression
    for target in (target for panel in panels(board) for target in panel["targets"]):
        # A table that says "in the last day" means a day, whatever the zoom.
        if target["range"]:
            assert set(re.findall(r"}\[(.*?)\]", target["expr"])) <= {"$__rate_interval"}


def test_no_chart_has_a_line_for_each_host(board):
    for target in (target for panel in panels(board) for target in panel["targets"]):
        assert not re.search("{{(host|instance)}}", target["legendFormat"])


def test_panels_fill_the_grid_without_overlap(board):
    cells = [
        cell
        for at in (panel["gridPos"] for panel in board["panels"])
        for cell in itertools.product(
            range(at["y"], at["y"] + at["h"]), range(at["x"], at["x"] + at["w"])
        )
    ]
    assert sorted(cells) == list(itertools.product(range(len(cells) // 24), range(24)))
    assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])


def test_an_override_of_a_table_names_one_of_its_columns(board):
    for panel in (panel for panel in panels(board) if panel["type"] == "table"):
        headings = panel["transformations"][-1]["options"]["renameByName"].values()
        for matcher in (each["matcher"] for each in panel["fieldConfig"]["overrides"]):
            assert matcher["id"] != "byName" or matcher["options"] in headings


def test_a_tables_labels_are_text_and_only_its_values_have_a_unit(board):
    for panel in (panel for panel in panels(board) if panel["type"] == "table"):
        config, steps = panel["fieldConfig"], panel["transformations"]
        assert config["defaults"]["unit"] == TEXT
        with_unit = [
            (each["matcher"]["id"], each["matcher"]["options"])
            for each in config["overrides"]
            if any(setting["id"] == "unit" for setting in each["properties"])
        ]
        if steps[0]["id"] == "groupingToMatrix":
            assert with_unit == [("byType", "number")]
        else:
            heading = steps[-1]["options"]["renameByName"].get("Value")
            assert with_unit == ([("byName", heading)] if heading else []), panel["title"]


def test_each_links_to_the_others(board):
    others = {each["uid"] for each in DASHBOARDS.values()} - {board["uid"]}
    assert len(others) == 2
    assert set(re.findall(r"/d/([\w-]+)", json.dumps(board))) == others


def test_every_health_is_shown_and_the_worst_has_the_highest_number():
    best_first = [name_of(each) for each in sorted(Health.values(), reverse=True) if each]
    for shown in (("fleet", "Health by host"), ("host", "Health"), ("host", "Health over time")):
        assert words(*shown) == dict(enumerate(best_first, 1))


def test_grafanas_scrape_interval_is_that_of_prometheus():
    provisioned = (DEPLOY / "grafana/provisioning/datasources/apufleet.yml").read_text()
    [source] = yaml.safe_load(provisioned)["datasources"]
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]
