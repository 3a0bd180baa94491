from apufleet.v1 import job_pb2
from apufleet.v1.agent_pb2 import AttemptReport, Offer
from apufleet.v1.job_pb2 import Attempt, JobSpec
from apufleet.v1.result_pb2 import CaseResult
from apufleet_agent.health.state import after_attempt


def after(checks, results, device="gpu:0", **spec):
    offer = Offer(spec=JobSpec(checks=["transfer"], runtime="r", devices=["gpu"], **spec))
    cases = [
        CaseResult(
            check="transfer", id=f"transfer/{name}", device=device, verdict=f"VERDICT_{word}"
        )
        for name, word in results.items()
    ]
    report = AttemptReport(attempt=Attempt(outcome=job_pb2.ATTEMPT_OUTCOME_COMPLETED), cases=cases)
    return after_attempt(checks, offer, report, now=100)


def verdict(checks):
    (check,) = checks
    assert (check.check, check.runtime, check.device) == ("transfer", "r", "gpu")
    return check.verdict


def test_a_failure_stands_until_that_case_or_the_whole_check_passes():
    failed = after((), {"a": "PASS", "b": "FAIL"})
    assert verdict(failed) == "fail"
    assert verdict(after(failed, {"a": "PASS"}, cases=["a"])) == "fail"
    assert verdict(after(failed, {"b": "PASS"}, cases=["b"])) == "pass"
    assert verdict(after(failed, {"a": "PASS"})) == "pass"


def test_an_experiment_with_variables_changes_nothing():
    failed = after((), {"b": "FAIL"})
    assert after(failed, {"b": "PASS"}, env={"HSA_ENABLE_SDMA": "0"}) == failed


def test_a_crash_on_opening_the_gpu_is_cleared_by_any_run_that_opens_it():
    crashed = after((), {"open-device": "FAIL"}, device="gpu")
    assert verdict(after(crashed, {"a": "PASS"}, cases=["a"])) == "pass"


def test_a_broken_runtime_makes_its_checks_errors():
    assert verdict(after(after((), {"a": "PASS"}), {"start": "ERROR"}, device="")) == "error"
