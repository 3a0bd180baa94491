"""The detector on single series. Its error rates are measured in `make bench`."""

import random

import pytest

from apufleet import case_ids
from apufleet_checks import patterns
from apufleet_collector.analysis import baselines, outliers
from tests.support.series import changes, judgements, make

USUAL = [100, 101, 99, 100.5, 99.5] * 4


def test_too_little_history_is_never_judged():
    seen = list(judgements([100, 100, 100, 50]))
    assert {(each.track.status, each.wants_rerun, each.change) for each in seen} == {
        ("learning", False, None)
    }


@pytest.mark.parametrize(("level", "change"), [(90, "regression"), (110, "improvement")])
def test_a_step_is_suspected_twice_and_then_confirmed(level, change):
    *_, first, second, third = judgements([*USUAL, level, level, level])
    assert [each.wants_rerun for each in (first, second, third)] == [True, True, False]
    assert [each.change for each in (first, second, third)] == [None, None, change]


@pytest.mark.parametrize("spikes", [[80], [80, 85], [80, 98, 85], [85, 100, 85, 100, 85]])
def test_spikes_are_no_change(spikes):
    assert changes([*USUAL, *spikes, *USUAL]) == []


def test_the_minimum_effect_rises_with_the_spread():
    noisy = make(1, noise=0.05)[0][:40]
    assert changes([*USUAL, 92, 92, 92]) != []
    assert changes([*noisy, 92, 92, 92]) == []
    assert changes([*noisy, 70, 70, 70]) == [(42, "regression")]


@pytest.mark.parametrize(("quiet", "noise"), [(0, 0.01), (80, 0.01), (80, 0.04)])
def test_a_slow_drift_is_caught(quiet, noise):
    draw = random.Random(2)
    values = [(1 + draw.gauss(0, noise)) * 0.999 ** max(i - quiet, 0) for i in range(quiet + 130)]
    (index, change), *_ = changes(values)
    # In that much noise, a step fits the same runs about as well.
    assert change == "drift" or (noise > 0.01 and change == "regression")
    assert index > quiet


def test_recovery_takes_three_runs_and_keeps_the_old_baseline():
    *_, second, third = judgements([*USUAL, *[80] * 20, 100, 100, 100])
    assert (second.ending, second.wants_rerun) == (None, True)
    assert (third.ending, third.track.status) == ("recovered", "steady")
    assert baselines.value_of(third.track.baseline, True) == pytest.approx(100)


def test_losing_a_lasting_improvement_is_a_regression():
    found = changes([*USUAL, *[130] * 12, 100, 100, 100])
    assert [change for _, change in found] == ["improvement", "regression"]


def test_a_second_fall_is_a_change_of_its_own():
    assert changes([*USUAL, *[90] * 5, 60, 60, 60]) == [(22, "regression"), (27, "regression")]


def test_a_time_is_better_when_lower():
    assert baselines.speed(2, False) < baselines.speed(1, False)


def test_an_outlier_needs_peers_and_a_margin_beyond_their_spread():
    assert outliers.norm([0, 0]) is None
    close, scattered = outliers.norm([0, 0.01, -0.01]), outliers.norm([0, 0.1, -0.1])
    assert outliers.judge([-0.2] * 3, close) == "outlier"
    assert outliers.judge([-0.2] * 2, close) == "suspected"
    assert outliers.judge([-0.2] * 3, scattered) == "normal"
    assert outliers.judge([0.5] * 3, close) == "normal"


def test_llama_cpp_is_compared_with_peers_on_the_same_back_end():
    def cohort(backend, build):
        return outliers.cohort({"board": "b", "llama.cpp": build, "llama.cpp.backend": backend})

    assert cohort("vulkan", "9222") == cohort("vulkan", "8224") != cohort("hip", "9222")


@pytest.mark.parametrize(
    "pattern", ["matmul", "bf16", "bf16/", "*/4096", "matmul/b", "40*", "[mb]*"]
)
def test_the_collector_selects_cases_as_the_worker_does(pattern):
    for case_id in ("matmul/bf16/4096", "matmul/bf16/nt/4096", "train/cnn", "probe"):
        assert case_ids.matches(case_id, [pattern]) == patterns.matches(case_id, [pattern])


def test_a_step_that_is_confirmed_late_is_still_placed_and_does_not_flap():
    placed = steps = flapping = 0
    for seed in range(40):
        values, start = make(seed, noise=0.02, step=0.05)
        found = [(at, each) for at, each in enumerate(judgements(values)) if each.change]
        if found:
            at, first = found[0]
            steps += first.change == "regression"
            placed += at - start + 1 in first.onset.spans
            flapping += len(found) > 1
    assert (steps >= 30, placed >= 30, flapping <= 2) == (True, True, True)


def test_a_fall_soon_after_an_improvement_is_a_regression():
    found = changes([*USUAL, 150, 150, 150, *[110] * 7])
    assert [change for _, change in found] == ["improvement", "regression"]
