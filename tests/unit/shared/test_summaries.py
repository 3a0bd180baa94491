"""The summary of one or several jobs: each failure once, the speeds, and the skips by name."""

import pytest

from apufleet.printing.reports import render
from apufleet.v1.job_pb2 import JOB_STATE_CANCELLED
from apufleet.v1.result_pb2 import CONDITIONS_DISTURBED
from tests.support.made_up_results import case, job, wrong
from tests.support.scripted_agent import timing

WRONG = "12 wrong elements"


def fleet(*hosts):
    """A job for each list of cases."""
    return [job(*cases, host=f"halo-{at}", id=f"{at:02}" * 8) for at, cases in enumerate(hosts)]


def lines(results, **options):
    printed = render(results, "table", **options).splitlines()
    assert not [line for line in printed if len(line) > 80 and "rerun" not in line]
    return [" ".join(line.split()) for line in printed]


def test_one_fault_on_two_hosts_is_told_once_on_one_screen():
    broken = [wrong(f"numerics/{family}/n{n}/bf16") for family in ("mm", "rnn") for n in range(9)]
    shown = lines(fleet(broken, [case("numerics/mm/n0/bf16")], broken))
    assert sum(WRONG in line for line in shown) == 1
    assert "hosts: halo-0, halo-2 (2 of 3 jobs)" in shown
    assert "cases: 18 in all: numerics/mm/*/bf16 (9), numerics/rnn/*/bf16 (9)" in shown
    assert shown[-1] == "3 jobs: 1 pass, 2 fail"
    assert len(shown) < 24


def test_no_host_is_blamed_for_anothers_failure():
    mm, conv = wrong("numerics/mm/a/bf16"), wrong("numerics/conv/a/bf16")
    shown = lines(fleet([mm], [mm, conv], [mm, case("probe/a", "fail", "no kernel image")]))
    assert [line for line in shown if line.startswith(("FAIL", "hosts:"))] == [
        "FAIL numerics/mm/a/bf16 on gpu:0",
        "hosts: halo-0, halo-1, halo-2 (3 of 3 jobs)",
        "FAIL numerics/conv/a/bf16 on gpu:0",
        "hosts: halo-1 (1 of 3 jobs)",
        "FAIL probe/a on gpu:0",
        "hosts: halo-2 (1 of 3 jobs)",
    ]


def test_what_befell_a_job_apart_from_its_cases_is_told_with_its_host():
    jobs = fleet(*[[case("probe/a")]] * 4)
    jobs[0].attempts[0].harm.reason = "GPU reset"
    for _ in range(2):
        jobs[0].attempts[0].kernel_events.add(kind="reset", message="ring gfx timeout")
    jobs[1].state, jobs[1].reason = JOB_STATE_CANCELLED, "cancelled by admin"
    jobs[2].reason = "ran out of time"
    shown = lines(jobs)
    assert "2 reset events on halo-0, the first: ring gfx timeout" in shown
    assert shown[-4:-1] == [
        "Harm on: halo-0 (GPU reset)",
        "Cancelled part-way on: halo-1 (cancelled by admin)",
        "Incomplete on: halo-2 (ran out of time)",
    ]


def test_failures_come_before_any_number_of_warnings_and_none_goes_uncounted():
    warnings = [case(f"probe/{letter}", "warn", f"advice {letter}") for letter in "ghijklmnopqr"]
    shown = lines(job(*warnings, wrong("numerics/mm/a/bf16")))
    headings = [line for line in shown if line.startswith(("FAIL ", "WARN "))]
    assert headings[0] == "FAIL numerics/mm/a/bf16 on gpu:0"
    assert headings[8:] == ["WARN with 5 other messages, which --verbose shows"]


@pytest.mark.parametrize("name", ["matmul/bf16/4096", "attention-speed/flash/forward/bf16/4096"])
def test_the_speeds_of_four_hosts_stand_side_by_side(name):
    cases = [[timing(name, value * 1e12)] for value in (30, 31, 20)] + [[case(name, "skip", "no")]]
    cases[2][0].conditions = CONDITIONS_DISTURBED
    cases[3].append(timing("matmul/fp32/4096", 3e12))
    text = "\n".join(lines(fleet(*cases)))
    assert "CASE halo-0 halo-1 halo-2 halo-3" in text
    assert "30 TFLOP/s 31 TFLOP/s 20 TFLOP/s* not timed" in text
    assert "* timed while other work was using the host: halo-2" in text
    assert f"{name} on halo-3: no" in text


def test_two_jobs_of_one_host_each_keep_their_speed():
    jobs = [job(timing("matmul/a", value * 1e12), id=str(value) * 8) for value in (10, 20)]
    assert {"CASE 10101010 20202020", "matmul/a 10 TFLOP/s 20 TFLOP/s"} <= set(lines(jobs))


def test_runtimes_with_no_check_in_common_get_a_table_each():
    jobs = [job(timing(name, 1e12)) for name in ("matmul/a", "llm-speed/a", "llm-speed/a")]
    for each, runtime in zip(jobs, ("rocm", "vulkan", "hip"), strict=True):
        each.spec.runtime = runtime
    shown = lines(jobs)
    assert {"CASE halo-1:rocm", "CASE halo-1:vulkan halo-1:hip"} <= set(shown)


def test_unlike_work_does_not_share_a_row():
    jobs = fleet(*([timing("train/a", 1e12, definition=f"v1 width={n}")] for n in (8, 16)))
    assert "train/a width=8 1 TFLOP/s not timed" in lines(jobs)


def test_a_thousand_hosts_get_a_median_and_their_slowest():
    jobs = fleet(*([timing("matmul/a", 15e12 if n == 7 else 30e12)] for n in range(1000)))
    shown = lines(jobs)
    assert "matmul/a 30 TFLOP/s 15-30 TFLOP/s slowest: halo-7, 50 % slower" in shown
    assert len(shown) < 24


def test_the_headline_speeds_are_chosen_and_the_rest_are_counted():
    timed = job(*(timing(f"matmul/bf16/{n}", 1e12) for n in range(4070, 4100)))
    shown = lines(timed)
    assert "matmul/bf16/4096 1 TFLOP/s" in shown
    assert "These are 12 of 30 timed cases; --verbose shows all." in shown
    assert sum("TFLOP/s" in line for line in lines(timed, verbose=True)) == 30


def test_skips_are_named_however_many_reasons_they_have():
    skipped = [case(f"numerics/{letter}", "skip", f"lacks {letter}") for letter in "ghijklmn"]
    text = " ".join(lines(job(case("probe/a"), *skipped)))
    assert all(each.id in text for each in skipped)
    assert "numerics/g: lacks g" in text
    assert "for 3 other reasons" in text
