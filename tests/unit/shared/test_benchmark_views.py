"""Benchmark tables, a run's telemetry and the warning of contention."""

import html

import pytest

from apufleet.printing import reports
from apufleet.v1.result_pb2 import CONDITIONS_CLEAN, CONDITIONS_DISTURBED
from tests.support.made_up_results import case, job

NAME = "train/cnn/group/bf16/8192"


def timed(name=NAME, rate=24_600.0, device="gpu:0", definition="v1 steps=10", main=None):
    numbers = [
        main or ("throughput", rate, "samples/s"),
        ("best_time", 0.333, "s"),
        ("median_time", 0.341, "s"),
        ("first_time", 12.5, "s"),
        ("peak_memory", 3 << 30, "B"),
        ("pool_share", 0.024, "1"),
        ("peak_share", 0.41, "1"),
        ("parameters", 1_790_000, ""),
        ("efficiency", 205.0, "samples/J"),
    ]
    made = case(name, numbers=numbers)
    made.device, made.definition, made.conditions = device, definition, CONDITIONS_CLEAN
    return made


def told(result, form="table", verbose=None):
    """By default in full, which on a terminal takes --verbose."""
    verbose = form == "table" if verbose is None else verbose
    text = html.unescape(reports.render(result, form, verbose=verbose))
    return " ".join(text.replace("|", " ").replace("\\", "").split())


@pytest.mark.parametrize(("form", "room"), [("table", 80), ("table", 120), ("markdown", 999)])
def test_every_figure_and_reason_is_shown_within_the_line(monkeypatch, form, room):
    monkeypatch.setenv("COLUMNS", str(room))
    (marked := timed("train/cnn/none/fp32/256")).conditions = CONDITIONS_DISTURBED
    marked.measurements[5].value = 7e-7
    marked.telemetry.throttling.add(reason="thm_gfx", ratio=1)
    result = job(timed(), marked, case("train/huge", "skip", "needs 200 GiB of GPU memory"))
    assert max(map(len, reports.render(result, form, verbose=True).splitlines())) <= room
    for text in (
        "pass cnn/group/bf16/8192 24,600 samples/s",
        "333 ms (341 ms)",
        "12.5 s",
        "41 %",
        "3 GiB (2.4 %)",
        "3 GiB (<0.1 %)",
        "1,790,000",
        "205 samples/J",
        "skip huge needs 200 GiB of GPU memory",
        "[disturbed] [throttled]",
        "other work was using the host during 1 of 2 timings",
    ):
        assert text in told(result, form)
    assert "Warning" not in told(job(timed()), form)


def test_the_gpu_is_compared_with_the_cpu_only_on_the_same_work():
    def ratio(**cpu):
        return "samples/s 24.6x" in told(job(timed(), timed(rate=1000.0, device="cpu", **cpu)))

    assert ratio(definition="v1 steps=3 threads=2")
    assert not ratio(definition="v1 steps=10 channels=32")
    assert not ratio(name="train/other")
    brief = told(job(timed(), timed(rate=1000.0, device="cpu")), verbose=False)
    assert f"{NAME} 24,600 samples/s 41 % of peak, 24.6x the CPU" in brief
    assert "no ratio" in told(job(timed(), timed("train/other", device="cpu")))
    gpu, cpu = timed(main=("latency", 8e-6, "s")), timed(device="cpu", main=("latency", 2e-6, "s"))
    assert "8 µs 0.25x" in told(job(gpu, cpu))


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_the_telemetry_is_that_of_all_attempts(form):
    first = {"samples": 30, "socket_power_watts": {"minimum": 9, "mean": 100, "maximum": 120}}
    second = {"samples": 10, "socket_power_watts": {"minimum": 20, "mean": 60, "maximum": 130}}
    second["throttling"] = [{"reason": "sppt", "ratio": 0.4}]
    text = told(job(timed(), attempts=[{"telemetry": first}, {"telemetry": second}]), form)
    assert "socket power 9 W 90 W 130 W" in text
    assert "in 10 % of the samples by the slow power limit (sppt)" in text
    assert "temperature" not in text


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_a_rerun_says_so(form):
    assert "to confirm or dismiss" in told(job(timed(), rerun=True), form)
    assert "rerun" not in told(job(timed()), form)
