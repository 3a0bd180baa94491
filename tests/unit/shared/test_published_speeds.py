"""Which speeds are shown beside published ones, and what is said of a low one."""

import re

import pytest

from apufleet.policy import published_speeds
from apufleet.printing.jobs import print_job
from apufleet.printing.reports import render
from apufleet.printing.several_jobs import print_results
from tests.support import made_up_results
from tests.support.timed_cases import timed

HALO = {"gfx_target": "gfx1151", "compute_units": "40", "memory.clock": "1000"}
BENCH = "llama-bench r1 tokens={} steps=5 threads=1"


def job(*cases, **stack):
    made = made_up_results.job(*cases)
    made.attempts[0].fingerprint.components.update(HALO | stack)
    return made


def gemm(teraflops, name="matmul/fp16/4096", on="gpu:0", **fields):
    return timed(name, teraflops * 1e12, on=on, **fields)


def llama(name, speed, definition):
    return timed(f"llm-speed/{name}", speed, unit="tokens/s", on="gpu:0", definition=definition)


def own(file, speed=60):
    return llama("own-model/generate", speed, f"{BENCH.format(128)} model={file} bytes=1")


def read(gigabytes):
    return timed("bandwidth/read/512MiB", gigabytes * 1e9, unit="B/s", on="gpu:0")


def printed(capsys, made):
    print_job(made)
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    return " ".join(" ".join(lines).split())


def test_every_range_is_sourced_and_dated_and_holds_no_low_figure():
    for each in published_speeds.RANGES:
        assert each.far_below < each.low <= each.high, each.work
        assert each.sources, each.work
        for source in each.sources:
            assert re.fullmatch(r"20\d\d-\d\d(-\d\d)?", source.date)
            assert source.url.startswith("https://")


def test_a_healthy_host_sees_its_ranges_and_no_note(capsys):
    made = job(gemm(33), read(205), llama("llama-7b/generate", 52, BENCH.format(128)))
    text = printed(capsys, made)
    assert "matmul/fp16/4096 33 TFLOP/s 32.3-37 TFLOP/s" in text
    assert "205 GB/s 202-221 GB/s" in text
    assert "52 tokens/s 50.6-55.7 tokens/s" in text
    assert "TraceLens (2026-08-14)" in text
    assert "far below" not in text
    assert "likely cause" not in text
    assert "32.3-37" in render(made, "markdown")


@pytest.mark.parametrize(
    "made",
    [
        job(gemm(5), gfx_target="gfx1100"),
        job(gemm(5), gfx_target="gfx1150"),
        job(gemm(5, on="cpu")),
        job(gemm(5), cuda="12.8"),
        job(gemm(5, on="gpu:1"), **{"gpu1.gfx_target": "gfx1100"}),
        job(gemm(5, "matmul/fp16/1024")),
        job(gemm(5, "matmul/fp16/decode/4096")),
        job(gemm(5, verdict="fail")),
        job(llama("llama-7b/prompt", 300, BENCH.format(32))),
        job(llama("llama-7b/prompt", 300, BENCH.format(512)), **{"vulkan.driver": "lavapipe"}),
        job(llama("small/prompt", 300, BENCH.format(512))),
        job(llama("own-model/generate", 9, "server r1 tokens=128 model=gpt-oss-20b-mxfp4 bytes=1")),
        job(own("llama-2-70b.Q4_0.gguf")),
        job(own("gpt-oss-20b-F16.gguf")),
    ],
)
def test_other_chips_and_other_work_get_no_range(made):
    assert published_speeds.place(made) == []


def test_an_owners_model_is_known_by_its_name():
    (placed,) = published_speeds.place(job(own("gpt-oss-120b-MXFP4-00001-of-00003.gguf")))
    assert (placed.published.low, placed.published.high) == (51.8, 56.6)


@pytest.mark.parametrize(
    ("result", "stack", "is_low"),
    [
        (gemm(21), {}, False),
        (gemm(19), {}, True),
        (gemm(19), {"compute_units": "32"}, False),
        (gemm(15), {"compute_units": "32"}, True),
        (gemm(5), {"compute_units": "16"}, False),
        (gemm(1, "matmul/fp32/4096"), {}, False),
        (read(165), {}, True),
        (read(165), {"memory.clock": "937"}, False),
    ],
)
def test_far_below_allows_for_a_lesser_part(result, stack, is_low):
    (placed,) = published_speeds.place(job(result, **stack))
    assert placed.is_far_below == is_low


PROMPT = llama("llama-7b/prompt", 347, BENCH.format(512))
OLD_ROCM = made_up_results.case("probe/doctor/old-rocm", "warn", "ROCm is old", fix="Upgrade it.")


@pytest.mark.parametrize(
    ("made", "cause"),
    [
        (job(gemm(5), power_profile="low-power"), "the power profile is low-power"),
        (job(read(90), performance_level="low"), "the performance level is low"),
        (job(PROMPT, amdvlk="2.0", **{"vulkan.driver": "amdvlk"}), "llama.cpp uses AMDVLK 2.0"),
        (job(gemm(5), gemm(36, "matmul/fp16/hipblaslt/4096")), "torch's choice of BLAS library"),
        (job(gemm(5), OLD_ROCM), "ROCm is old. Upgrade it."),
        (job(gemm(5, conditions="disturbed")), "other work was using the host"),
        (job(read(90), OLD_ROCM), "none is seen"),
        (job(gemm(5), amdvlk="2.0", **{"vulkan.driver": "amdvlk"}), "none is seen"),
    ],
)
def test_a_low_figure_is_a_note_with_the_causes_that_can_explain_it(capsys, made, cause):
    text = printed(capsys, made)
    assert "far below is no failure" in text
    assert text.count("likely cause") == 1
    assert f"likely cause {cause}" in text
    assert "FAIL" not in text


def test_several_hosts_share_a_range_that_names_the_slow_one(capsys):
    fast, slow = job(gemm(33)), job(gemm(5), power_profile="low-power")
    fast.host, slow.host = "a", "b"
    print_results([fast, slow])
    text = " ".join(capsys.readouterr().out.split())
    assert "matmul/fp16/4096 5-33 TFLOP/s 32.3-37 TFLOP/s far below on b" in text
    assert text.count("the power profile is low-power") == 1
