"""Waiting, yielding, harm and marked timings, on a terminal and in Markdown."""

import pytest

from apufleet.printing.progress import ProgressView
from apufleet.printing.reports import render
from apufleet.v1 import job_pb2, result_pb2
from apufleet.v1.job_pb2 import ATTEMPT_OUTCOME_YIELDED, JOB_STATE_QUEUED, Job

both_forms = pytest.mark.parametrize("form", ["table", "markdown"])


def told(job, form, **options):
    text = render(job, form, **options).translate(str.maketrans("", "", "\\*|"))
    return " ".join(text.replace(":", "").split())


def timing(name, conditions, variant=""):
    speed = {"name": "speed", "value": 2e12, "unit": "FLOP/s"}
    fields = {"verdict": result_pb2.VERDICT_PASS, "conditions": conditions, "variant": variant}
    return {"check": "matmul", "id": f"matmul/{name}", "measurements": [speed], **fields}


@both_forms
def test_a_waiting_job_says_why_and_folds_its_yields(form):
    attempts = [
        {"number": n, "outcome": ATTEMPT_OUTCOME_YIELDED, "reason": reason, "seconds": 1}
        for n, reason in enumerate(["ollama"] * 30 + ["a hold"] * 2 + ["vllm"], start=1)
    ]
    job = Job(state=JOB_STATE_QUEUED, reason="in use", schedule="nightly", attempts=attempts)
    text = told(job, form)
    assert "waiting in use" in text
    assert "schedule nightly" in text
    folded = "1-32 yielded 32 times 32 s ollama (30); a hold (2) 33 yielded 1 s vllm"
    assert ("attempts 33 yielded (last vllm)" if form == "table" else folded) in text
    assert told(job, form, verbose=True).count("ollama") == 30


@both_forms
def test_harm_is_told_even_after_a_completed_attempt(form):
    harm = {"case_id": "soak/burst", "reason": "GPU reset"}
    job = Job(attempts=[{"outcome": job_pb2.ATTEMPT_OUTCOME_COMPLETED, "harm": harm}])
    assert "harm GPU reset; quarantined soak/burst" in told(job, form)


@both_forms
def test_only_timings_that_are_not_clean_are_marked(form):
    clean, disturbed = result_pb2.CONDITIONS_CLEAN, result_pb2.CONDITIONS_DISTURBED
    text = told(Job(cases=[timing("a", clean), timing("b", disturbed)]), form, verbose=True)
    assert "matmul/a 2 TFLOP/s pass matmul/b 2 TFLOP/s [disturbed]" in text
    assert "[disturbed] timed while other work" in text
    text = told(Job(cases=[timing("a", clean, "X=0"), timing("a", disturbed, "X=1")]), form)
    assert "pass 2 TFLOP/s pass 2 TFLOP/s [disturbed]" in text


def test_a_log_has_each_new_reason_but_no_countdown(capsys):
    view = ProgressView()
    for reason in ("quiet for 3 s", "quiet for 14 s", "a hold"):
        view.update(Job(id="1", host="h", state=JOB_STATE_QUEUED, reason=reason))
    assert capsys.readouterr().err == "h: queued, quiet for 3 s\nh: queued, a hold\n"
