"""What a run says beside the runs before it."""

import pytest

from apufleet.policy import earlier_runs
from apufleet.printing import since_last_run
from apufleet.printing.reports import render
from apufleet.v1.check_pb2 import Catalogue
from apufleet.v1.comparison_pb2 import Difference
from apufleet.v1.job_pb2 import Job
from tests.support.repeated_runs import CASES, moved
from tests.support.scripted_agent import case
from tests.support.timed_cases import timed


def run(*cases, torch="2.9", venv="/a", family="torch", **spec):
    stack = {"digest": torch, "components": {"torch": torch, "kernel": "6.18"}}
    job = Job(cases=cases, attempts=[{"fingerprint": stack}], spec=spec)
    return earlier_runs.Run(job, venv, family, venv, Catalogue())


def speeds(*values):
    return [run(timed("m/a", value)) for value in values]


def compare(*oldest_first):
    return earlier_runs.compare(oldest_first[-1], oldest_first[-2::-1])


def said(groups):
    return {
        each.case_id: Difference.Name(each.difference).removeprefix("DIFFERENCE_").lower()
        for group in groups
        for each in group.cases
    }


def stack(group):
    return [(each.component, each.before, each.after) for each in group.stack_changes]


def printed(capsys, *oldest_first):
    job = oldest_first[-1].job
    job.since_last_run.CopyFrom(compare(*oldest_first))
    since_last_run.print_changes([job], verbose=False)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line]


def test_an_update_is_told_with_its_stack_its_verdicts_and_its_speeds(capsys):
    before = run(case("n/a"), case("n/b", "fail"), *(timed(f"m/{n}", 30e12) for n in "abc"))
    after = run(
        *(case("n/a", "fail"), case("n/b")),
        *(timed("m/a", 15e12), timed("m/b", 45e12), timed("m/c", 29e12)),
        torch="2.10",
    )
    title, *rows = printed(capsys, before, after)
    assert title.startswith("Changed since the run of ")
    assert rows == [
        "stack torch 2.9 -> 2.10",
        "broke n/a",
        "slower m/a: 30 TFLOP/s -> 15 TFLOP/s, 50 % slower",
        "recovered n/b",
        "faster m/b: 30 TFLOP/s -> 45 TFLOP/s, 50 % faster",
    ]
    assert "2.9 -> 2.10" in render(after.job, "markdown").replace("\\", "").replace("&gt;", ">")


def test_a_first_run_and_a_repeat_take_a_line_each(capsys):
    (first,) = printed(capsys, *speeds(100))
    (repeat,) = printed(capsys, *speeds(100, 97))
    assert first.startswith("First run")
    assert repeat.startswith("Nothing changed since the run of")


def test_a_harmless_update_says_so(capsys):
    rows = printed(capsys, run(timed("m/a", 100)), run(timed("m/a", 99), torch="2.10"))
    assert rows[1] == "stack torch 2.9 -> 2.10"
    assert rows[2].startswith("results the same in 1 case")


@pytest.mark.parametrize("repeats", [1, 2, 5])
def test_more_bad_runs_do_not_hide_the_first(capsys, repeats):
    good = run(case("n/a"), timed("m/a", 100), timed("m/b", 100))
    bad = [
        run(case("n/a", "fail"), timed("m/a", 70 + n % 2), timed("m/b", 100), torch="2.10")
        for n in range(1 + repeats)
    ]
    assert not compare(good, bad[0]).still_worse
    found = compare(good, *bad)
    assert said(found.earlier) == {}
    assert said(found.still_worse) == {"n/a": "broke", "m/a": "slower"}
    assert stack(found.still_worse[0]) == [("torch", "2.9", "2.10")]
    assert printed(capsys, good, *bad)[1].startswith("Still worse than in the run of")
    mended = compare(good, *bad, run(*good.job.cases))
    assert said(mended.earlier) == {"n/a": "recovered", "m/a": "faster"}
    assert not mended.still_worse


def test_one_slow_run_on_the_same_stack_comes_with_advice_to_run_again(capsys):
    runs = speeds(100, 100, 60, 60)
    assert "run again" in " ".join(printed(capsys, *runs[:3]))
    assert "Still worse" in " ".join(printed(capsys, *runs))


def test_half_a_recovery_is_both_faster_and_still_slower():
    found = compare(*speeds(100, 100, 30, 60))
    assert (said(found.earlier), said(found.still_worse)) == ({"m/a": "faster"}, {"m/a": "slower"})


@pytest.mark.parametrize(
    "values", [(100, 100, 140, 100, 100), (120, 100, 100, 100), (100, *[70] * 13)]
)
def test_one_lucky_timing_or_a_loss_long_ago_is_not_held_against_a_host(values):
    assert not compare(*speeds(*values)).still_worse


def test_a_loss_that_comes_in_small_steps_is_told_once_it_is_large():
    fading = speeds(*[100] * 6, *(100 * 0.94**number for number in range(1, 10)))
    updates = [run(timed("m/a", value), torch=str(value)) for value in (100, 84, 70, 59)]
    for runs in (fading, updates):
        assert said(compare(*runs).still_worse) == {"m/a": "slower"}


def test_a_case_that_never_worked_has_not_broken():
    found = compare(*(run(case("n/a", "fail")) for _ in range(3)))
    assert (said(found.earlier), said(found.still_worse)) == ({}, {})


@pytest.mark.parametrize(
    "between",
    [
        [case("other/a")],
        [timed("m/a", 50, conditions="disturbed")],
        [case("m/a", "skip")],
        [case("m/a", "error")],
        [case("m/import-torch", "fail")],
    ],
    ids=["narrow", "disturbed", "skipped", "error", "crashed"],
)
def test_a_run_in_between_that_says_nothing_of_a_case_hides_nothing(between):
    found = compare(*speeds(100), run(*between, torch="2.10"), run(timed("m/a", 50), torch="2.10"))
    (group,) = (each for each in found.earlier if said([each]).get("m/a") == "slower")
    assert stack(group) == [("torch", "2.9", "2.10")]


@pytest.mark.parametrize(
    ("after", "difference"),
    [
        (timed("m/a", 50, conditions="disturbed"), "disturbed"),
        (timed("m/a", 50, definition="v2"), None),
        (timed("m/a", 50, on="gpu:0"), None),
        (timed("m/a", 50, "fail"), "broke"),
        (case("m/a", "skip"), "not_tested"),
    ],
)
def test_only_the_same_work_on_an_idle_host_is_called_slower(after, difference):
    assert said(compare(*speeds(100), run(after)).earlier).get("m/a") == difference


def test_a_failure_that_is_now_skipped_has_not_recovered():
    found = compare(run(case("n/a", "fail")), run(case("n/a", "skip")))
    assert said(found.earlier) == {"n/a": "not_tested"}


def test_a_crash_before_any_case_breaks_and_recovers():
    works, crashes = (lambda: run(case("n/a"))), (lambda: run(case("n/import-torch", "fail")))
    assert said(compare(works(), crashes()).earlier) == {"n/import-torch": "broke"}
    assert said(compare(works(), crashes(), crashes()).still_worse) == {"n/import-torch": "broke"}
    assert said(compare(works(), crashes(), works()).earlier) == {"n/import-torch": "recovered"}


def test_a_new_venv_is_compared_with_the_old_one_until_it_has_runs_of_its_own():
    old, new = run(timed("m/a", 100)), run(timed("m/a", 50), venv="/b", torch="2.10")
    (group,) = compare(old, new).earlier
    assert stack(group) == [("location", "/a", "/b"), ("torch", "2.9", "2.10")]
    (back,) = compare(old, new, *speeds(100)).earlier
    assert (stack(back), said([back])) == ([], {})


@pytest.mark.parametrize(
    ("values", "told"),
    [
        ((100, 100, 88, 103), {}),
        ((100, 100, 75, 100), {"m/a": "faster"}),
        ((100, 100, 88, 125), {"m/a": "faster"}),
    ],
)
def test_a_return_to_the_usual_speed_is_a_gain_only_after_a_loss_that_was_told(values, told):
    assert said(compare(*speeds(*values)).earlier) == told


def test_the_first_run_after_a_mistyped_path_is_a_first_run(capsys):
    finding = case("probe/doctor/power-profile", "warn")
    mistake = run(case("runtime/start", "error"), finding, venv="/typo")
    mistake.job.attempts[0].ClearField("fingerprint")
    (line,) = printed(capsys, mistake, run(timed("m/a", 100), finding))
    assert line.startswith("First run")


@pytest.mark.parametrize("other", [{"family": "llama.cpp"}, {"env": {"HSA_XNACK": "1"}}])
def test_another_kind_of_runtime_or_other_variables_are_not_compared(other):
    found = compare(*speeds(100), run(timed("m/a", 50), **other))
    assert (list(found.earlier), found.new_cases) == ([], 1)


@pytest.mark.parametrize("earlier", [1, 6])
@pytest.mark.parametrize("noise", [0.01, 0.08])
def test_a_steady_host_is_left_alone_and_a_halved_speed_is_not(earlier, noise):
    for seed in range(5):
        assert moved(seed, earlier, noise, 0.01) == set()
        assert moved(seed, earlier, noise, 0.01, lambda number: 1 if number else 0.4) == {0}


def test_a_loss_in_every_case_is_not_taken_for_noise():
    found = moved(1, 1, 0.01, speeds=lambda number: 0.1 + 0.4 * number / CASES)
    assert found == set(range(CASES))


@pytest.mark.parametrize("history", [(100, 70, 100), (100, 100, 70, 100), (70, 100)])
def test_a_loss_that_came_and_went_is_not_learnt_as_noise(history):
    assert said(compare(*speeds(*history, 70)).earlier) == {"m/a": "slower"}


def test_no_history_excuses_a_halved_speed():
    assert said(compare(*speeds(*[100, 50] * 4)).earlier) == {"m/a": "slower"}


@pytest.mark.parametrize(
    ("history", "difference"),
    [([100, 101, 100, 99, 100], "slower"), ([100, 90, 104, 92, 100], None)],
)
def test_each_case_is_held_to_its_own_noise(history, difference):
    assert said(compare(*speeds(*history, 90)).earlier).get("m/a") == difference


def test_the_only_run_of_a_case_is_worth_more_than_repeats_of_another():
    full, repeats = run(case("n/a"), timed("m/a", 1)), [run(case("n/a")) for _ in range(3)]
    assert earlier_runs.by_worth([*repeats, full]) == [repeats[0], full, *repeats[1:]]


def test_an_update_that_moves_each_case_differently_is_not_taken_for_noise():
    found = moved(1, 3, 0.005, speeds=lambda number: 0.6 + 0.7 * number / CASES)
    assert {*range(15), *range(55, CASES)} <= found


def test_an_update_that_loses_the_gpu_is_told_though_no_case_is_in_common(capsys):
    rows = printed(
        capsys, run(timed("m/a", 9, on="gpu:0")), run(timed("m/a", 1, on="cpu"), torch="3")
    )
    assert rows[1:] == [
        "stack device gpu -> cpu",
        "torch 2.9 -> 3",
        "not compared 1 case ran for the first time",
    ]


def test_what_was_not_compared_is_said(capsys):
    after = run(timed("m/a", 10, definition="another model"), case("n/new", "fail"), torch="3")
    assert printed(capsys, *speeds(100), after)[-2:] == [
        "not compared 1 case ran for the first time",
        "1 case timed other work than before",
    ]


def test_a_runtime_that_no_longer_starts_has_no_stack_and_stays_worse(capsys):
    broken = [run(case("n/a", "error")) for _ in range(2)]
    for each in broken:
        del each.job.attempts[:]
    assert "stack could not be read, then or now" in printed(capsys, run(case("n/a")), broken[0])
    assert said(compare(run(case("n/a")), *broken).still_worse) == {"n/a": "not_tested"}


def test_on_a_shared_cpu_a_few_halved_timings_are_noise_and_a_halved_run_is_not():
    def jumpy(factors):
        cases = [timed(f"m/{number}", 100 * each) for number, each in enumerate(factors)]
        for each in cases:
            each.measurements.add(name="best_time", value=1, samples=[1, 1.1, 1.2])
        return run(*cases)

    factors = [0.48, 0.6, 0.7, 0.8, 0.9, 1, 1, 1.1, 1.2, 1.4, 1.6, 2]
    before = jumpy([1] * len(factors))
    assert not said(compare(before, jumpy(factors)).earlier)
    assert "slower" in said(compare(before, jumpy([each / 2 for each in factors])).earlier).values()


def test_a_timing_with_two_levels_is_learnt_and_still_shows_a_real_loss():
    history = (100, 100, 100, 82, 100, 82, 100, 100, 100, 100, 100)
    assert said(compare(*speeds(*history, 82)).earlier) == {}
    assert said(compare(*speeds(*history, 70)).earlier) == {"m/a": "slower"}


@pytest.mark.parametrize(("now", "difference"), [(98, None), (80, "slower")])
def test_the_usual_speed_after_a_lucky_run_is_no_loss(now, difference):
    assert said(compare(*speeds(100, 101, 99, 100, 120, now)).earlier).get("m/a") == difference
