"""`make grafana`: the tables' cells, as the library that Grafana formats them with gives them."""

import copy
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.dashboards import DASHBOARDS, panel, panels, words
from tests.support.programs import program, real_program

TABLES = [
    (name, each["title"])
    for name, board in DASHBOARDS.items()
    for each in panels(board)
    if each["type"] == "table"
]
LIKE_NUMBERS = ["1234e567", "20481234", "101", "007", "6.10", "0x1f", "1"]


def shown(table):
    """A row for each of LIKE_NUMBERS, which is the text of all its labels."""
    options = table["transformations"][0]["options"]
    names = options.get("renameByName") or [options["rowField"], options["columnField"]]
    rows = [
        {"panel": table, "value": 1, "labels": {n: text for n in names if n != "Value"}}
        for text in LIKE_NUMBERS
    ]
    done = subprocess.run(
        [program("node"), Path(__file__).with_name("cells.js")],
        input=json.dumps(rows),
        env={**os.environ, "NODE_PATH": str(real_program("grafana", "grafana/node_modules"))},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return dict(zip(LIKE_NUMBERS, json.loads(done.stdout), strict=True))


@pytest.mark.parametrize(("board", "title"), TABLES)
def test_labels_stay_as_they_are_and_values_keep_their_form(board, title):
    table = panel(board, title)
    headings = table["transformations"][-1]["options"]["renameByName"]
    is_matrix = table["transformations"][0]["id"] == "groupingToMatrix"
    if "mappings" in json.dumps(table["fieldConfig"]):
        value = words(board, title)[1]
    else:
        value = "100.0%" if board == "benchmarks" else "1"
    for text, row in shown(table).items():
        expected = {heading: value if n == "Value" else text for n, heading in headings.items()}
        assert row == expected | ({text: value} if is_matrix else {})


def test_a_unit_for_the_whole_table_would_be_noticed():
    table = copy.deepcopy(panel("fleet", "Stack versions"))
    table["fieldConfig"]["defaults"]["unit"] = "none"
    assert shown(table)["1234e567"]["Build"] == "∞"
