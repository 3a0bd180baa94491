"""Families, variants and the support matrix, on an 80-column terminal and in Markdown."""

import pytest

from apufleet.printing import markdown
from apufleet.printing.jobs import print_job
from apufleet.specs import variant_name
from tests.support.made_up_results import DTYPES, STACK, case, job, wrong

LONG = {"PYTORCH_HIP_ALLOC_CONF": "expandable_segments:True", "HSA_OVERRIDE_GFX_VERSION": "11.0.0"}
NO_FP32 = "Expected query, key and value to all be of dtype: {Half, BFloat16}"


@pytest.fixture
def lines(capsys, monkeypatch):
    """The printed lines, with single spaces. Only commands to copy may be too long."""
    monkeypatch.setenv("COLUMNS", "80")

    def lines(job, **options):
        print_job(job, **options)
        printed = capsys.readouterr().out.splitlines()
        assert not [line for line in printed if len(line) > 80 and "rerun:" not in line]
        return [" ".join(line.split()) for line in printed]

    return lines


def judged(name, used, error=1e-7, cpu=None):
    numbers = [("tolerance_used", used, "1"), ("relative_error", error, "")]
    return case(name, numbers=numbers + [("cpu_fp32_error", cpu, "")] * bool(cpu))


def test_passes_fold_into_a_row_for_each_family(lines):
    folded = job(
        *(judged(f"numerics/norm/n{n}/fp16", n / 100, error=1e-3) for n in range(30)),
        judged("numerics/norm/a/fp32", 0.1, 3e-7, cpu=2e-7),
        judged("numerics/norm/b/fp32", 0.1, 1e-7, cpu=9e-7),
        judged("numerics/scan/a/fp16", 0.5),
        wrong("numerics/scan/b/fp16"),
        *(case(f"numerics/conv/{n}/bf16", "skip", "too large") for n in range(40)),
    )
    shown = lines(folded, verbose=True)
    assert "pass norm 32 cases 29 % 3.0e-07 2.0e-07" in shown
    assert "fail scan 1 case 50 % 1 failed" in shown
    assert "numerics/conv/*/bf16 (40): too large" in lines(folded)
    assert "| pass | norm | 32 cases | 29 % | 3.0e-07 | 2.0e-07 |" in markdown.report([folded])


def test_a_failure_names_its_stack(lines):
    assert "stack torch 2.12.0+rocm7.2" in lines(job(wrong("numerics/scan/b/fp16")))
    shown = lines(job(wrong("numerics/scan/b/fp16")), verbose=True)
    assert "stack: torch 2.12.0+rocm7.2" in shown
    assert f"fingerprint: {STACK['digest']}" in shown


def test_hundreds_of_like_failures_are_told_once(lines):
    ids = [f"numerics/{family}/n{n}/fp16" for family in ("matmul", "conv") for n in range(150)]
    broken = job(case("numerics/conv/w/fp16", "warn", "advice"), *map(wrong, ids))
    shown = lines(broken)
    assert sum(line.startswith("rerun:") for line in shown) == 1
    assert "WARN numerics/conv/w/fp16 on gpu:0" in shown
    assert shown[-2:] == [
        "Cases failed: numerics/matmul/*/fp16 (150), numerics/conv/*/fp16 (150)",
        "FAIL: 1 warned, 300 failed",
    ]
    assert len(shown) < 24
    assert sum(line.startswith("rerun:") for line in lines(broken, verbose=True)) == 300
    report = markdown.report([broken])
    assert all(name in report for name in ids)
    assert report.count("```sh") == 6
    assert markdown.report([broken], verbose=True).count("```sh") == 300


def speed(variant, value):
    numbers = [("throughput", value, "FLOP/s")]
    return case("matmul/bf16/4096", variant=variant_name(variant), numbers=numbers)


def test_variants_show_what_differs_and_fold_the_rest(lines):
    a, b = "default", variant_name(LONG)
    compared = job(
        *(case(f"numerics/norm/{n}/fp32", variant=name) for name in (a, b) for n in range(50)),
        case("numerics/scan/x/fp16", variant=a),
        wrong("numerics/scan/x/fp16", variant=b),
        case("numerics/scan/y/fp16", variant=a),
        speed({}, 20e12),
        speed(LONG, 30e12),
        variants=[{}, LONG],
    )
    shown = lines(compared)
    assert "A default" in shown
    assert "scan/x/fp16 pass fail" in shown
    assert "scan/y/fp16 pass not run" in shown
    assert "50 cases alike pass pass" in shown
    assert "bf16/4096 pass 20 TFLOP/s pass 30 TFLOP/s 1.50x" in shown
    assert not any("norm/" in line for line in shown)
    report = markdown.report([compared])
    assert "| bf16/4096 | pass 20 TFLOP/s | pass 30 TFLOP/s 1.50x |" in report
    assert "- **B:** HSA_OVERRIDE_GFX_VERSION=11.0.0, PYTORCH" in report


def test_sixteen_variants_fit_eighty_columns(lines):
    variants = [{"OMP_NUM_THREADS": str(n)} for n in range(1, 17)]
    cases = [speed(env, n * 1e12) for n, env in enumerate(variants, start=1)]
    text = "\n".join(lines(job(*cases, variants=variants)))
    assert all(f"pass {n} TFLOP/s {n}.00x" in text for n in range(2, 17))


def test_there_is_no_ratio_to_a_first_variant_that_measured_nothing(lines):
    first = case("matmul/bf16/4096", "skip", variant="default")
    assert "bf16/4096 skip pass 1 TFLOP/s" in lines(job(first, speed(LONG, 1e12)))


def attention():
    yield case("attention/support", aotriton="0.11.2", fused="flash, efficient")
    yield case("attention/cudnn/available", "skip", "this is no NVIDIA GPU")
    for feature in ("head-72", "broadcast-bool-mask"):
        for dtype in DTYPES:
            tail, chosen = f"{feature}/{dtype}", "efficient" if dtype == "fp32" else "flash"
            if dtype == "fp32":
                yield case(f"attention/flash/{tail}", "skip", NO_FP32)
            else:
                yield case(f"attention/flash/{tail}", "fail" if tail == "head-72/bf16" else "pass")
            yield case(f"attention/efficient/{tail}", backend="efficient")
            yield case(f"attention/math/{tail}", backend="math")
            yield case(f"attention/default/{tail}", backend=chosen)
    yield case("attention/list/head-72/fp16", backend="flash")
    yield case("attention/priority-list/head-72/fp16", backend="math")


def test_the_support_matrix(lines):
    shown = lines(job(*attention()))
    assert "FEATURE FLASH EFFICIENT MATH" in shown
    assert "head-72 fail in bf16; pass in fp16 pass pass" in shown
    assert "TORCH'S CHOICE FP32 FP16 BF16" in shown
    assert "default/head-72 pass on efficient pass on flash pass on flash" in shown
    assert "priority-list/head-72 not run pass on math not run" in shown
    assert "AOTriton 0.11.2" in shown
    assert "attention/cudnn/available: this is no NVIDIA GPU" in shown
    assert [line for line in shown if NO_FP32 in line] == [NO_FP32]
    assert "FAIL attention/flash/head-72/bf16 on gpu:0" in shown
    report = markdown.report([job(*attention())])
    assert "| head-72 | fail in bf16; pass in fp16 | pass | pass |" in report
    assert "**cudnn:** not available: this is no NVIDIA GPU" in report
    assert report.count(NO_FP32) == 1


def test_the_support_matrix_folds_only_its_commonest_row(lines):
    verdicts = {f"head-{n}": "pass" for n in range(9)} | {"long": "skip", "odd": "error"}
    matrix = job(
        *(
            case(f"attention/flash/{feature}/{dtype}", verdict, "why")
            for feature, verdict in verdicts.items()
            for dtype in DTYPES
        )
    )
    shown = lines(matrix)
    rows = shown[shown.index("FEATURE FLASH") + 1 :][:3]
    assert rows == ["long declined", "odd error", "9 other features pass"]
    assert "head-8 pass" in lines(matrix, verbose=True)


def test_variants_differ_when_torch_chooses_another_back_end(lines):
    name = "attention/default/head-72/fp16"
    cases = [
        case(name, variant="default", backend="math"),
        case(name, variant="K=1", backend="flash"),
    ]
    assert "default/head-72/fp16 pass (math) pass (flash)" in lines(job(*cases))
