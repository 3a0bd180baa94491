import pytest

from apufleet import known_issues
from apufleet.v1.host_pb2 import Fingerprint
from apufleet.v1.known_issue_pb2 import KnownIssue
from apufleet.v1.result_pb2 import VERDICT_FAIL, VERDICT_WARN
from tests.support.made_up_results import STACK, case, wrong


def applied(result, cases=("norm",), **stack):
    issue = KnownIssue(id="ab12", cases=cases, reason="reported", **stack)
    return known_issues.apply(result, [issue], Fingerprint(**STACK))


def test_the_rule_for_patterns_can_still_be_given():
    stack = Fingerprint(digest="d")
    issues = [KnownIssue(cases=["other"], fingerprint_digest="d")]
    assert known_issues.apply(wrong("a"), issues, stack, lambda *_: True).verdict == VERDICT_WARN


def test_a_known_failure_warns_and_keeps_its_story():
    failure = wrong("numerics/norm/layer/fp16")
    known = applied(failure, fingerprint_digest=STACK["digest"])
    assert (known.verdict, failure.verdict) == (VERDICT_WARN, VERDICT_FAIL)
    assert known.message == f"known issue (reported): {failure.message}"
    assert dict(known.details) == {**failure.details, "known_issue": "ab12"}
    assert known.measurements == failure.measurements


@pytest.mark.parametrize(
    ("mark", "warns"),
    [
        ({"stack": {"torch": "2.12.0"}}, True),
        ({"stack": {"torch": "2.12.0+rocm7.2", "firmware.mes": "0x80"}}, True),
        ({"stack": {"torch": "2.12"}}, False),
        ({"stack": {"torch": "2.12.0+rocm7.1"}}, False),
        ({"stack": {"torch": "2.12.0", "firmware.mes": "0x83"}}, False),
        ({"stack": {"bios": ""}}, False),
        ({"stack": STACK["components"], "fingerprint_digest": "other"}, False),
        ({"stack": {"torch": "2.12.0"}, "cases": ["conv"]}, False),
        ({"stack": {"torch": "2.12.0"}, "cases": []}, False),
        ({}, False),
    ],
)
def test_both_the_cases_and_the_stack_must_match(mark, warns):
    assert (applied(wrong("numerics/norm/layer/fp16"), **mark).verdict == VERDICT_WARN) == warns


@pytest.mark.parametrize("verdict", ["pass", "warn", "skip", "error"])
def test_only_failures_change(verdict):
    result = case("numerics/norm/layer/fp16", verdict, "why")
    assert applied(result, stack={"torch": "2.12.0"}) == case(result.id, verdict, "why")
