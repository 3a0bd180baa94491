from datetime import timedelta

import pytest

from apufleet.errors import InvalidInput
from apufleet.requests import build_spec, numbered
from apufleet.v1.job_pb2 import JOB_STATE_EXPIRED, JOB_STATE_QUEUED, JobSpec, JobState
from apufleet.v1.result_pb2 import Verdict


@pytest.mark.parametrize("timeout", [90, "1m30s", timedelta(seconds=90)])
def test_plain_values_make_a_spec(timeout):
    fields = {"devices": "cpu", "params": {"sizes": [1, 2], "steps": 3}, "variants": [{"A": 0}]}
    assert build_spec("matmul", {**fields, "seed": 0, "timeout": timeout}) == JobSpec(
        checks=["matmul"],
        devices=["cpu"],
        params={"sizes": "1,2", "steps": "3"},
        variants=[{"env": {"A": "0"}}],
        seed=0,
        timeout={"seconds": 90},
    )


def test_nothing_is_silently_dropped():
    with pytest.raises(TypeError, match="'param'"):
        build_spec("matmul", {"param": {}})
    with pytest.raises(TypeError, match="seed in the JobSpec"):
        build_spec(JobSpec(), {"seed": 1})


@pytest.mark.parametrize("fields", [{"seed": -1}, {"timeout": -1}, {"timeout": float("nan")}])
def test_values_out_of_range_are_refused(fields):
    with pytest.raises(InvalidInput):
        build_spec("probe", fields)


def test_enums_are_taken_as_words_or_numbers():
    found = numbered("state", ["queued", JOB_STATE_EXPIRED], JobState.items())
    assert found == [JOB_STATE_QUEUED, JOB_STATE_EXPIRED]
    with pytest.raises(InvalidInput, match="did you mean 'cancelled'"):
        numbered("state", "canclled", JobState.items())


def test_words_are_taken_in_any_case_number_and_tense():
    typed = ["Passed", "warnings", "FAILED", "failures", " errors", "skipped"]
    meant = ["pass", "warn", "fail", "fail", "error", "skip"]
    found = numbered("verdict", typed, Verdict.items())
    assert found == [Verdict.Value(f"VERDICT_{word.upper()}") for word in meant]
