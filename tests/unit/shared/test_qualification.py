"""The rule for go, no-go and undecided, and how its answer is printed."""

from xml.etree import ElementTree

import pytest

from apufleet.errors import Exit
from apufleet.policy import comparison, qualification
from apufleet.printing import comparisons, qualifications
from apufleet.v1.qualification_pb2 import Decision
from apufleet.v1.result_pb2 import CONDITIONS_DISTURBED
from tests.support.candidates import job, qualified, sides_of
from tests.support.scripted_agent import case, timing

PASSES = [case(f"numerics/{number}") for number in range(20)]
GEMM, ONE = "matmul/bf16/4096", "numerics/one"
NO_MEMORY = "needs 2,048 MiB of GPU memory, and the job's budget is 1,024 MiB"
QUARANTINED = case(ONE, "warn", withheld="WITHHELD_QUARANTINED")


def judged(before, after):
    found = qualification.judge([sides_of("halo", before, after)], 0.1)
    name = Decision.Name(found.decision).removeprefix("DECISION_")
    return " ".join([name, *dict.fromkeys(each.kind for each in found.remarks)])


def one(verdict, **fields):
    return case(ONE, verdict, **fields)


def in_part(count, why):
    return one("pass", message=f"in part, without {count} of 6 calls: {why}")


def filled(size):
    message = "scaled down from 8 GiB" * (size < 8)
    return one("pass", message=message, measurements=[{"name": "size", "value": size}])


def fused(names):
    return case("attention/support", details={"fused": names})


@pytest.mark.parametrize(
    ("old", "new", "answer"),
    [
        (one("pass"), one("pass"), "GO"),
        (one("pass"), one("fail"), "NO_GO broke"),
        (one("pass"), one("warn", details={"known_fault": "x"}), "NO_GO broke"),
        (one("pass"), case("numerics/open-device", "fail"), "NO_GO broke now_skipped"),
        (one("fail"), one("fail"), "GO fails_on_both"),
        (
            one("fail"),
            one("fail", details={"not_run": "9 cases"}),
            "UNDECIDED not_tested fails_on_both",
        ),
        (one("warn", details={"known_fault": "x"}), one("fail"), "NO_GO broke"),
        (*[one("warn", details={"known_fault": "x"})] * 2, "GO fails_on_both"),
        (one("skip", message="no flash"), one("fail"), "NO_GO broke"),
        (one("skip", message=NO_MEMORY), one("fail"), "UNDECIDED not_run"),
        (one("pass"), one("skip", message="torch declines: no aten::mm"), "NO_GO broke"),
        (one("pass"), case("numerics/other"), "GO now_skipped"),
        (one("fail"), one("pass"), "GO mended"),
        (one("pass"), one("error"), "UNDECIDED not_tested"),
        (one("error"), one("error"), "UNDECIDED not_tested"),
        (one("pass"), one("skip", message=NO_MEMORY), "UNDECIDED not_tested"),
        (one("pass"), one("skip", message="no TF32"), "GO now_skipped"),
        (fused("flash, efficient"), fused("flash"), "NO_GO backend_gone"),
        (one("pass"), one("skip", message="this llama.cpp cannot load the model"), "NO_GO broke"),
        (one("pass"), in_part(5, "torch declines: no kernel"), "NO_GO broke"),
        (*[in_part(5, "torch declines: no kernel")] * 2, "GO"),
        (
            one("warn", message="slow; in part, without 5 of 6 calls: torch declines: no kernel"),
            in_part(5, "torch declines: no kernel"),
            "GO",
        ),
        (in_part(1, "torch declines: no kernel"), one("pass"), "GO"),
        (one("pass"), in_part(1, NO_MEMORY), "UNDECIDED not_tested"),
        (case("numerics/0"), case("train/exit", "warn"), "NO_GO broke"),
        (case("matmul/exit", "warn"), case("train/exit", "warn"), "GO fails_on_both"),
        (*[one("skip", message=NO_MEMORY)] * 2, "GO"),
        (*[case("llm-speed/own", "skip", message=NO_MEMORY)] * 2, "UNDECIDED not_tested"),
        (
            one("fail", details={"not_run": "9 cases"}),
            case("numerics/later", "fail"),
            "UNDECIDED not_run now_skipped",
        ),
        (fused("none"), fused("flash"), "GO backend_new"),
        (one("skip", message="torch declines: no kernel"), QUARANTINED, "UNDECIDED not_tested"),
        (QUARANTINED, QUARANTINED, "GO fails_on_both"),
        (filled(8), filled(1), "UNDECIDED not_tested"),
        (filled(7), filled(1), "UNDECIDED not_tested"),
        (filled(7), filled(6.9), "GO"),
    ],
)
def test_what_one_case_calls_for(old, new, answer):
    assert judged([[*PASSES, old]], [[*PASSES, new]]) == answer


def test_too_little_in_common_or_a_host_that_never_ran_is_never_go():
    assert judged([PASSES], [PASSES[:1]]) == "UNDECIDED little_in_common"
    assert judged([PASSES[:1]], [PASSES]) == "UNDECIDED little_in_common"
    expired = job([], state="JOB_STATE_EXPIRED", reason="halo is offline")
    assert judged([expired], []) == judged([PASSES], []) == "UNDECIDED not_run"
    other_work = [timing(GEMM, 1e12, definition="v2")]
    assert judged([[timing(GEMM, 1e12)]] * 3, [other_work] * 3).endswith("common not_tested")
    assert judged([expired], [[*PASSES, one("fail")]]) == "UNDECIDED not_run little_in_common"
    builds = [
        job(PASSES, attempts=[{"fingerprint": {"digest": v, "components": {"torch": v}}}])
        for v in "12"
    ]
    assert judged([PASSES], builds) == "UNDECIDED not_run"


@pytest.mark.parametrize("outcome", ["LOST", "COMPLETED"])
def test_a_failure_on_both_sides_does_not_hide_that_a_job_was_given_up(outcome):
    attempts = [{"outcome": f"ATTEMPT_OUTCOME_{outcome}", "reason": "the worker has gone"}]
    cut = job([*PASSES[1:], one("fail")], attempts=attempts)
    assert judged([[*PASSES, one("fail")]], [cut]).startswith("UNDECIDED not_run fails_on_both")


def test_an_incident_is_held_against_the_candidate_unless_the_reference_has_it_too():
    reset = job(PASSES, attempts=[{"kernel_events": [{"kind": "page_fault", "message": "x"}]}])
    assert judged([PASSES], [reset]) == "NO_GO incident"
    assert judged([reset], [reset]) == "GO fails_on_both"
    other = job(PASSES, attempts=[{"kernel_events": [{"kind": "memory_limit"}]}])
    assert judged([PASSES], [other]) == "GO"


def test_a_reset_on_both_sides_leaves_the_later_cases_untested():
    harm = {"case_id": ONE, "reason": "the GPU was reset"}
    reset = job([*PASSES, one("fail")], attempts=[{"harm": harm}])
    assert judged([reset], [reset]) == "UNDECIDED not_tested fails_on_both"
    assert judged([[*PASSES, one("pass")]], [reset]) == "NO_GO incident broke"


def test_one_old_failure_of_the_last_build_excuses_nothing():
    fails, passes = ([*PASSES, one(verdict)] for verdict in ("fail", "pass"))
    assert judged([fails, passes], [fails]) == "UNDECIDED noisy"
    assert judged([passes, fails], [fails]) == "GO fails_on_both"


def test_a_candidate_that_is_not_the_build_that_it_was_taken_for_is_not_judged():
    ran = job(PASSES, attempts=[{"fingerprint": {"digest": "c", "components": {"kernel": "c"}}}])
    sides = sides_of("halo", [PASSES], [ran])
    sides.build = "another"
    assert [each.kind for each in qualification.judge([sides], 0.1).remarks] == ["not_run"]


@pytest.mark.parametrize(
    ("speeds", "answer"),
    [
        ([1, 1, 1], "GO"),
        ([1, 1], "UNDECIDED noisy"),
        ([0.95] * 3, "GO"),
        ([1.3] * 3, "GO faster"),
        ([0.8] * 4, "UNDECIDED noisy"),
        ([0.8] * 5, "NO_GO slower"),
        ([0.6, 0.6, 1, 0.6, 0.6], "UNDECIDED noisy"),
    ],
)
def test_what_a_speed_calls_for(speeds, answer):
    rounds = [[timing(GEMM, 1e12 * each)] for each in speeds]
    assert judged([[timing(GEMM, 1e12)]] * len(speeds), rounds) == answer


def test_a_speed_whose_timings_were_disturbed_stays_open():
    calm = [timing(f"matmul/fp16/{number}", 1e12) for number in range(20)]
    spoilt = timing(GEMM, 1e11)
    spoilt.conditions = CONDITIONS_DISTURBED
    before, after = ([[*calm, first], calm, calm] for first in (timing(GEMM, 1e12), spoilt))
    assert judged(before, after) == "UNDECIDED noisy"
    left = qualification.unsettled(sides_of("halo", before, after), 0.1)
    assert [each.case_id for each in left] == [GEMM]


def test_jobs_for_kept_seeds_are_no_rounds():
    first = [timing(GEMM, 1e12)]
    sides = sides_of("halo", [first], [first, *(job([], spec={"seed": n}) for n in range(1, 5))])
    assert [each.case_id for each in qualification.unsettled(sides, 0.1)] == [GEMM]


def test_rounds_end_when_the_difference_is_clear_or_the_budget_is_spent():
    answers = [qualified(1, series=20, **each) for each in ({}, {"loss": 0.2}, {"noise": 0.2})]
    words = [Decision.Name(found.decision) for found, _ in answers]
    assert words == ["DECISION_GO", "DECISION_NO_GO", "DECISION_UNDECIDED"]
    assert answers[0][1] < answers[2][1] == 12


def test_each_form_gives_the_reasons_first_and_keeps_a_hosts_text_as_text(capsys):
    broke = [[*PASSES, one("fail", message="<b>*wrong*</b> | \x1b[2J"), timing(GEMM, 2e12)]] * 3
    found = qualification.judge([sides_of("halo", [[*PASSES, timing(GEMM, 1e12)]] * 3, broke)], 0.1)
    said = {}
    for form in ("table", "markdown", "junit"):
        qualifications.print_report(found, form, verbose=False)
        said[form] = capsys.readouterr().out
        assert "\x1b" not in said[form]
    assert said["table"].startswith("NO-GO: new against old, on 1 host\n\nBroken\n")
    assert "+98.3 to +101.7 %" in said["table"]
    assert r"&lt;b&gt;\*wrong\*&lt;/b&gt; \|" in said["markdown"]
    assert ElementTree.fromstring(said["junit"]).attrib["failures"] == "2"


@pytest.mark.parametrize(
    ("speed", "others", "status"),
    [(1, 20, Exit.OK), (1 / 11, 20, Exit.FAILED), (0.85, 20, Exit.UNTESTED), (1, 0, Exit.UNTESTED)],
)
def test_compare_holds_speeds_to_the_same_limit(speed, others, status, capsys):
    old, new = [timing(GEMM, 1e12), *PASSES], [timing(GEMM, 1e12 * speed), *PASSES[:others]]
    response = comparison.compare(old, new)
    assert comparisons.exit_status(response) == Exit.OK
    assert comparisons.exit_status(response, 0.1) == status
    comparisons.print_comparison(response)
    assert ("Most cases are unmatched" in capsys.readouterr().out) == (not others)
