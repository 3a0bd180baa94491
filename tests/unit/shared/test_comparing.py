"""Which cases pair up, and what is said of each pair."""

import pytest

from apufleet.policy.comparison import compare, latest
from tests.support.scripted_agent import case
from tests.support.timed_cases import timed


def test_a_change_is_in_speed_whichever_way_the_figure_improves():
    before = [timed("m/a", 100), timed("m/b", 1, unit="s"), timed("m/c", 100), case("p/x")]
    after = [timed("m/a", 69), timed("m/b", 2, unit="s"), timed("m/c", 900, "fail"), case("p/x")]
    found = compare(before, after)
    rate, time, broken = found.cases
    assert (rate.change, time.change) == pytest.approx((-0.31, -0.5))
    assert not broken.HasField("change")
    assert (rate.caveat, len(rate.after.measurements), found.unchanged.passed) == ("", 1, 1)


@pytest.mark.parametrize(
    ("before", "after", "pairs"),
    [
        (["cpu"], ["gpu:0"], [("cpu", "gpu:0")]),
        (["cpu", "gpu:0"], ["gpu:0"], [("gpu:0", "gpu:0"), ("cpu", "")]),
        (["gpu:0", "cpu"], ["cpu", "gpu:1"], [("cpu", "cpu"), ("gpu:0", "gpu:1")]),
        (["cpu"], ["gpu:0", "gpu:1"], [("cpu", ""), ("", "gpu:0"), ("", "gpu:1")]),
    ],
)
def test_devices_pair_up_where_there_is_one_way(before, after, pairs):
    found = compare(*([timed("m/a", 1, on=on) for on in side] for side in (before, after)))
    assert [(each.before.device, each.after.device) for each in found.cases] == pairs


def test_the_default_variant_pairs_with_a_plain_job():
    after = [timed("m/a", 3, variant="K=1"), timed("m/a", 2, variant="default")]
    paired, alone = compare([timed("m/a", 1)], after).cases
    assert (paired.change, paired.caveat, alone.HasField("before")) == (1, "", False)


@pytest.mark.parametrize(
    ("fields", "caveat"),
    [
        ({"definition": "v2"}, "the definitions differ: v1 steps=10 -> v2"),
        ({"on": "gpu:0"}, "before ran on cpu and after on gpu:0"),
        ({"variant": "K=1"}, "before ran as variant default and after as K=1"),
        ({"conditions": "disturbed"}, "after was timed while other work was using the host"),
        ({"unit": "s"}, "before measured throughput and after time"),
    ],
)
def test_caveats(fields, caveat):
    assert compare([timed("m/a", 1)], [timed("m/a", 1, **fields)]).cases[0].caveat == caveat


def test_a_clean_timing_stands_in_for_a_contended_one_but_not_for_a_failure():
    newest = [timed("m/a", 1, conditions="disturbed"), timed("m/b", 2, "fail"), timed("m/c", 3)]
    older = [timed("m/a", 10), timed("m/b", 20), timed("m/c", 30), timed("m/d", 40)]
    assert [each.measurements[0].value for each in latest([newest, older])] == [10, 2, 3, 40]


def test_a_later_run_of_a_check_speaks_for_its_stages():
    crash, works = [case("m/import-torch", "fail")], [case("m/a")]
    assert [each.id for each in latest([works, crash])] == ["m/a"]
    assert [each.id for each in latest([crash, works])] == ["m/import-torch", "m/a"]


def test_a_fused_back_end_that_has_gone_is_listed_though_both_pass():
    sides = [[case("attention/support", details={"fused": fused})] for fused in ("flash", "none")]
    [listed] = compare(*sides).cases
    assert listed.caveat == "fused attention back ends: flash -> none"
