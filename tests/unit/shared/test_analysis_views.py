"""Findings, charts, comparisons and CSV, as they are printed."""

import io
import sys
import time
from datetime import datetime, timedelta

import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from apufleet.policy.comparison import compare
from apufleet.printing import comparisons, findings, history, spreadsheets
from apufleet.v1.comparison_pb2 import Result, Stack
from apufleet.v1.finding_pb2 import Coverage, Finding
from apufleet.v1.history_pb2 import Series
from apufleet_cli.stacks import print_stacks
from tests.support.scripted_agent import case
from tests.support.timed_cases import timed

KERNEL = {"component": "kernel", "before": "6.17", "after": "6.18"}


def series(values, *, unit="FLOP/s", change=None, contended=None, **fields):
    points = [
        {
            "time": {"seconds": 1_900_000_000 + at * 86400},
            "value": value,
            "conditions": "CONDITIONS_DISTURBED" if at == contended else "CONDITIONS_CLEAN",
            "stack_changes": [KERNEL] if at == change else [],
        }
        for at, value in enumerate(values)
    ]
    names = {"host": "halo-3", "case_id": "matmul/bf16/4096", "measurement": "throughput"}
    return Series(points=points, unit=unit, runtime="rocm", device="gpu:0", **names, **fields)


def finding(host, changes=(KERNEL,), **fields):
    return Finding(
        id=f"id-{host}",
        host=host,
        kind="FINDING_KIND_REGRESSION",
        state="FINDING_STATE_OPEN",
        summary="31 % slower in matmul/bf16/4096",
        cause={"summary": "kernel 6.17 -> 6.18" if changes else "nothing", "changes": changes},
        began_at={"seconds": int(time.time())},
        **fields,
    )


def test_a_chart_puts_runs_baseline_and_changes_where_they_belong(capsys):
    history.print_chart(series([30e12, 25e12, 30e12, 20e12], change=3, contended=1, baseline=30e12))
    text = capsys.readouterr().out
    rows = {line.split("┤")[0].strip(): line for line in text.splitlines() if "┤" in line}
    top, middle, bottom = (rows[f"{value} TFLOP/s"] for value in (30, 25, 20))
    assert (top.count("●"), middle.count("x"), bottom.count("●")) == (2, 1, 1)
    assert top.endswith("baseline")
    (floor,) = (line for line in text.splitlines() if "└" in line)
    assert floor.index("A") == bottom.index("●") == top.index("┊")
    assert "kernel 6.17 -> 6.18" in text


@pytest.mark.parametrize("values", [[2e-5], [0.0, 0.0], [2e-5] * 999 + [3e-5]])
def test_a_chart_fits_a_narrow_ascii_terminal(values, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    history.print_chart(series(values, unit="s", baseline=values[0]))
    text = written.getvalue().decode()
    assert "*" in text
    assert "\\" not in text
    assert max(map(len, text.splitlines())) <= 50


def test_the_table_tells_series_of_one_case_apart(capsys):
    slower = series([10, 10, 5, 7], change=3, contended=2, baseline=10, definition="v1")
    history.print_overview([slower, series([1], definition="v2")])
    _, _, first, second, *_ = capsys.readouterr().out.splitlines()
    assert "30 % slower  ██x|▁" in first
    assert (first[-2:], second[-2:]) == ("v1", "v2")


def test_findings_with_one_cause_are_one_event_and_unexplained_ones_are_not(capsys):
    found = [finding("a"), finding("b", ()), finding("c", note="\x1b]0;x"), finding("d", ())]
    assert [len(event) for event in findings.events(found)] == [2, 1, 1]
    findings.print_findings(found)
    text = capsys.readouterr().out
    assert text.startswith("2 hosts: regression")
    assert text.count("kernel 6.17 -> 6.18") == 1
    assert "b is 31 % slower in matmul/bf16/4096 since" in text
    assert "\x1b" not in text


def test_an_event_on_many_hosts_lists_a_few_and_names_the_rest(capsys):
    found = [finding(f"halo-{n}") for n in range(9)]
    findings.print_findings(found)
    text = capsys.readouterr().out
    assert text.count("id-halo") == 5
    assert "and 4 more findings, which --verbose lists, on halo-5, halo-6" in text
    findings.print_findings(found, verbose=True)
    assert capsys.readouterr().out.count("id-halo") == 9


@pytest.mark.parametrize(("days", "said"), [(1, "yesterday"), (6, "Tuesday"), (7, "2030-01-01")])
def test_a_weekday_is_named_only_while_it_is_unambiguous(days, said):
    then = datetime(2030, 1, 1, 12).astimezone()
    today = then.date() + timedelta(days)
    assert findings.day(Timestamp(seconds=int(then.timestamp())), today) == said


def test_coverage_says_what_no_findings_is_worth():
    assert "cannot be judged" in findings.coverage_text(Coverage())
    assert "Too little history" in findings.coverage_text(Coverage(learning=3, runs_needed=5))
    text = findings.coverage_text(Coverage(judged=4, learning=3, suspected=1, runs_needed=5))
    assert "4 of 7 series" in text
    assert "1 suspicion awaits a rerun" in text


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ([case("p/a")], [case("p/a", "fail")], 1),
        ([case("p/a")], [case("p/import-torch", "fail")], 1),
        ([case("p/a", "fail")], [case("p/a", "fail")], 0),
        ([case("p/a")], [case("p/a"), case("p/b", "fail")], 0),
        ([timed("m/a", 9)], [timed("m/a", 1)], 0),
        ([case("p/a")], [case("p/a", "error")], 3),
        ([case("p/a")], [case("p/b")], 3),
    ],
)
def test_the_exit_status_of_a_comparison(before, after, status):
    assert comparisons.exit_status(compare(before, after)) == status


def test_the_mean_is_geometric_and_leaves_out_caveats(capsys):
    before = [timed(f"m/{name}", 100) for name in "abc"]
    after = [timed("m/a", 25), timed("m/b", 100), timed("m/c", 1, conditions="disturbed")]
    comparisons.print_comparison(compare(before, after))
    said = "After is 50 % slower, by the geometric mean of 2 timed cases, leaving out 1 with"
    assert said in capsys.readouterr().out


def test_stacks_of_a_thousand_hosts_stay_short(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    found = [
        Stack(
            fingerprint={"components": {"kernel": f"6.{group}", "torch": "2.9", "x": "same"}},
            members=[{"host": f"halo-{group}-{at}", "runtime": "rocm"} for at in range(25)],
        )
        for group in range(40)
    ]
    print_stacks(found, [], verbose=False)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == ["HOSTS", "KERNEL", "WHERE"]
    assert lines[1].endswith("and 19 more")
    assert lines[21].startswith("And 20 rarer stacks on 500 hosts")


@pytest.mark.parametrize("lead", ["", " ", "\t", "\r\n", "\x00", "\u200b", "\xa0", '"'])
@pytest.mark.parametrize("formula", ["=1+1", "+1", "-A1", "@SUM(A1)", "\uff1d1"])
def test_a_formula_stays_text(lead, formula):
    assert spreadsheets.as_text(lead + formula).startswith("'")
    assert spreadsheets.as_text(f"a;{formula}") == f"a;'{formula}"


def test_csv_has_a_row_for_each_measurement_and_keeps_numbers():
    def rows(result):
        found = spreadsheets.rows(Result(case=result))
        return [dict(zip(spreadsheets.COLUMNS, row, strict=True)) for row in found]

    assert [row["value"] for row in rows(timed("m/a", 2))] == [2, -1.5]
    (row,) = rows(case("p/a", "fail", message="a = b\x1b"))
    assert (row["value"], row["verdict"], row["message"]) == ("", "fail", "a = b\\x1b")
