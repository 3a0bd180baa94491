"""`verify` on a language model, a training step and Whisper: `make models`."""

import re

import pytest

from tests.support import hub

pytestmark = pytest.mark.timeout(1800)


def digest(output):
    return re.search(r"digest (\w+)", output)[1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("program", ["generate", "train", "transcribe"])
def test_a_healthy_stack_passes_and_the_results_are_unchanged(program, dtype):
    job, output = hub.verified(program, dtype)
    assert job["verdict"] == "VERDICT_PASS", job["reason"]
    assert job["tally"]["passed"] > 15
    assert "judging it raised" not in str(job)
    assert digest(output) == digest(hub.plainly(program, dtype))


@pytest.mark.parametrize(
    ("program", "op", "fault"),
    [
        ("generate", "mm", "fp32 products in TF32"),
        ("train", "convolution_backward", "a shortcut's weight gradient"),
        ("transcribe", "gelu", "GELU's tanh form for the exact one"),
    ],
)
def test_a_planted_fault_is_named(program, op, fault):
    job, _ = hub.verified(program, "float32", fault)
    failed = [case for case in job["cases"] if case["verdict"] == "VERDICT_FAIL"]
    assert [case["id"] for case in failed] == [f"verify/{op}/fp32"]
    assert "programs.py" in failed[0]["details"]["line"]
