"""`numerics` catches planted faults, blames no honest kernel, and leaves no tensor on the CPU."""

import math
import random
import sys
from dataclasses import replace

import pytest
import torch

from apufleet_checks import devices
from apufleet_checks.cases import Failure, Skip, Trial
from apufleet_checks.judging import tolerances
from apufleet_checks.judging.inputs import Input
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import judge
from apufleet_checks.numerics import FAMILIES as MODULES
from apufleet_checks.numerics import huge
from apufleet_checks.numerics.sampling import Permuted, Sampled
from tests.support.fault_table import FAULTS, half_of_each_wave, last_element, once_in
from tests.support.faults import Kernel, damage, run_cases
from tests.support.honest_kernels import VARIATIONS
from tests.support.placement import META, check_placement, fake_mode
from tests.support.trials import cases_of, plan_for, run_case

FAMILIES = [name.replace("_", "-") for name in MODULES]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_case_that_covers_it(fault):
    pattern, plant = FAULTS[fault]
    with plant():
        failures, passed = run_cases("numerics", [pattern], stop_at_failure=True)
    assert failures, f"passed: {list(passed)}"


@pytest.mark.parametrize("variation", VARIATIONS)
def test_an_honest_variation_is_not_blamed(variation):
    patterns, mode = VARIATIONS[variation]
    with mode():
        failures, passed = run_cases("numerics", patterns)
    assert passed
    assert not failures


def test_healthy_torch_passes():
    failures, passed = run_cases("numerics", seed=1)
    assert not failures
    assert {case_id.split("/")[1] for case_id in passed} >= set(FAMILIES) - {"huge"}


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_no_case_leaves_a_tensor_on_the_cpu(family, monkeypatch):
    # Fused optimizers go by a list of devices, which lacks the fake one.
    base = sys.modules[torch.optim.Optimizer.__module__]
    monkeypatch.setattr(base, "_get_fused_kernels_supported_devices", lambda: ["meta"])
    plan = plan_for("numerics", {"dtypes": "fp32" if family == "fft" else "fp16", "huge": "9GiB"})
    for case_id, case in cases_of("numerics", plan).items():
        if case_id.split("/")[1] != family:
            continue
        if isinstance(case.run, Sampled | Permuted):
            with fake_mode():
                assert case.run.on(Trial(plan, case_id, META, lambda: None)).device == META.place
        else:
            check_placement(plan, case.run.problems, case.run.dtype)


def test_the_placement_test_can_fail():
    case = cases_of("numerics", plan := plan_for("numerics"))["numerics/elementwise/add/fp32"]
    (problem, *_) = case.run.problems(random.Random(0))
    stray = Problem("stray", problem.inputs, lambda x, y: x + y + torch.ones(x.shape))
    with pytest.raises(RuntimeError, match=r"(?i)device"):
        check_placement(plan, lambda _: [stray], "fp32")


def test_a_gpu_runs_the_same_cases_with_a_full_sized_product():
    on_cpu, on_gpu = (cases_of("numerics", plan_for("numerics", device=d)) for d in ("cpu", "gpu"))
    assert list(on_cpu) == list(on_gpu)
    problem = on_gpu["numerics/matmul/plain-large/fp32"].run.problems(random.Random(0))[0]
    assert str(problem) == "mm(a [4096, 4096], b [4096, 4096])"


def test_each_family_draws_shapes_from_the_seed_under_a_stable_id():
    cases = cases_of("numerics", plan_for("numerics", {"dtypes": "fp32"}))
    drawn = {case_id: case for case_id, case in cases.items() if case.drawn}
    without = set(FAMILIES) - {case_id.split("/")[1] for case_id in drawn}
    assert without == {"host", "non-finite", "sampling", "models", "quantized", "huge"}
    for case in drawn.values():
        draws = [[str(each) for each in case.run.problems(random.Random(n))] for n in (1, 1, 2, 3)]
        assert draws[0] == draws[1]
        assert draws[0] != draws[2] or draws[0] != draws[3]


def test_a_failure_says_what_how_much_where_and_whether_it_repeats():
    with damage("native_layer_norm_backward", half_of_each_wave, result=1):
        failures, _ = run_cases("numerics", ["norms/layer-rows/fp32"])
    ((message, details),) = failures.values()
    assert message.startswith("layer_norm(x [1, 768], weight [768], bias [768]) in fp32")
    assert "grad weight has 384 of 768 elements wrong (384 zero)" in message
    assert " ± " in message
    assert details["where"].endswith("all at 32 to 63 modulo 64")
    assert (details["wrong"], details["right"]) == ("grad weight", "output, grad x, grad bias")
    assert details["repeats"] == "yes, with the same values"


def test_an_intermittent_fault_is_called_so():
    with damage("gelu", last_element, once_in(3)):
        failures, _ = run_cases("numerics", ["elementwise/gelu/fp32"])
    assert "intermittent" in failures["numerics/elementwise/gelu/fp32"][1]["repeats"]


def test_a_bad_host_gemm_gives_its_share_and_the_cure():
    with FAULTS["the host's GEMM corrupts 0.5 %"][1](), pytest.raises(Failure) as raised:
        run_case("numerics/host/fp32-gemm")
    assert "wrong in 0.5 % of its elements" in str(raised.value)
    assert "OPENBLAS_NUM_THREADS=2" in str(raised.value)


def test_batch_norm_in_one_pass_needs_its_allowance_and_keeps_the_rest_tight():
    plan = plan_for("numerics")
    case = cases_of("numerics", plan)["numerics/norms/batch-train-magnitudes/fp32"]
    strict = [replace(each, fp32_reference=None) for each in case.run.problems(None)]
    with VARIATIONS["BatchNorm's variance in one pass"][1](), pytest.raises(Failure):
        judge(Trial(plan, "x", devices.CPU, lambda: None), strict, "fp32")
    slightly_off = damage("native_batch_norm", lambda out: out.mul_(1.0001), result=0)
    with slightly_off, pytest.raises(Failure):
        run_case("numerics/norms/batch-train-small/fp32")


@pytest.fixture
def low_limit(monkeypatch):
    """Offsets wrap at 2²² and not 2³¹, so that the huge cases take little memory."""
    monkeypatch.setattr(huge, "LIMIT", 1 << 22)
    return huge.LIMIT


def test_huge_cases_pass_and_are_skipped_where_they_may_not_be_huge(low_limit):
    failures, passed = run_cases("numerics", ["huge/*/fp32", "huge/mm/bf16"])
    assert (failures, len(passed)) == ({}, 13)
    with pytest.raises(Skip, match="--param huge=9GiB"):
        run_case("numerics/huge/mm/fp32", {"huge": "1MiB"})


@pytest.mark.parametrize(
    ("case", "op", "harm", "result"),
    [
        ("mm/bf16", "mm", lambda out, limit: out[limit // 2 // 4104 + 1 :, 4096:].zero_(), "rows"),
        ("linear/fp32", "addmm", lambda out, limit: out.view(-1)[limit:].zero_(), "rows"),
        ("add/fp16", "add", lambda out, _: out.view(-1)[-1].zero_(), "rows"),
        (
            "softmax/fp32",
            "_softmax",
            lambda out, limit: out.view(-1)[limit:].copy_(out.view(-1)[:-limit].clone()),
            "rows",
        ),
    ],
)
def test_a_fault_past_32_bits_fails_a_huge_case(low_limit, case, op, harm, result):
    with damage(op, lambda out: harm(out, low_limit)), pytest.raises(Failure, match=result):
        run_case(f"numerics/huge/{case}")


def test_huge_cases_reach_past_both_limits_and_keep_to_the_budget():
    cases = cases_of("numerics", plan_for("numerics", device="gpu"))
    smaller, larger = cases["numerics/huge/mm/bf16"].run.problems(None)
    assert 2 * smaller.device_scratch > 2**31 < larger.device_scratch
    with pytest.raises(Skip, match="the job's budget is 1,024 MiB"):
        run_case("numerics/huge/mm/bf16", device="gpu", gpu_budget=1 << 30)


def test_quick_compiles_few_miopen_kernels():
    kernels = set()

    def note(real, *args):
        # A convolution's backward pass is one search for each gradient.
        wanted = args[-1][:2] if real.__name__.startswith("convolution_backward") else [True]
        shapes = str([(each.shape, each.dtype) for each in args if torch.is_tensor(each)])
        kernels.update((real, shapes, n) for n, needed in enumerate(wanted) if needed)
        return real(*args)

    ops = "convolution native_batch_norm mkldnn_rnn_layer"
    with Kernel(f"{ops} {ops.replace(' ', '_backward ')}_backward", note):
        for check in ("numerics", "soak", "train"):
            brief = [name for name, case in cases_of(check, plan_for(check)).items() if case.brief]
            assert not brief or not run_cases(check, brief)[0]
    assert 9 < len(kernels) <= 15


def test_tf32_is_off_during_a_comparison_and_restored_after_it(monkeypatch):
    matmul, cudnn, seen = torch.backends.cuda.matmul, torch.backends.cudnn, set()
    monkeypatch.setattr(devices.Device, "has_tf32", True)
    spy = damage("mm", lambda _: seen.add((matmul.allow_tf32, cudnn.allow_tf32)))
    with devices.fp32_precision(tf32=True), spy:
        run_case("numerics/matmul/plain-tiles/fp32")
        assert (seen, matmul.allow_tf32, cudnn.allow_tf32) == ({(False, False)}, True, True)
    with FAULTS["fp32 products in TF32"][1]():
        run_case("numerics/matmul/tf32")
    with damage("mm", lambda out: out.mul_(1.02)), pytest.raises(Failure):
        run_case("numerics/matmul/tf32")


def test_a_gpus_fp32_error_has_the_cpus_beside_it(monkeypatch):
    plan = plan_for("numerics")

    class Pretended(devices.Device):
        is_gpu = True

    trial = Trial(plan, "x", Pretended("gpu:0", torch.device("cpu")), lambda: None)
    cases_of("numerics", plan)["numerics/matmul/plain-tiles/fp32"].run(trial)
    figures = {each["name"]: each["value"] for each in trial.measurements}
    assert 0 < figures["cpu_fp32_error"] == figures["relative_error"] < 1e-6


def test_a_back_end_that_the_cpu_lacks_is_still_judged_on_a_gpu():
    class Pretended(devices.Device):
        is_gpu = True

    def only_once(x, calls=[]):  # noqa: B006
        if x.dtype == torch.float32 and (calls.append(None) or len(calls) == 2):
            raise Skip("the CPU declines")
        return x * (1 if x.dtype == torch.float64 else 2)

    trial = Trial(plan_for("numerics"), "x", Pretended("gpu:0", torch.device("cpu")), lambda: None)
    with pytest.raises(Failure):
        judge(trial, [Problem("doubled", {"x": Input((64,))}, only_once)], "fp32")


def test_a_problem_beyond_the_budget_is_left_out_and_said_to_be():
    trial = run_case("numerics/matmul/plain-large/fp32", host_budget=32 << 20)
    assert trial.message.startswith("in part")


@pytest.mark.parametrize("shape", [(), (5,), (7, 3), (4, 6, 33)])
@pytest.mark.parametrize("first", [1.0, 1e6, math.inf, math.nan])
def test_the_first_estimate_is_the_spread_of_the_last_nudge_alone(shape, first):
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    values.view(-1)[0] = first
    whole = tolerances.squared_spread((values * 1e-3).square(), values, 1e-3, torch.float16)
    least = tolerances.least_squared_spread(values, 1e-3, torch.float16)
    assert torch.allclose(least, whole, rtol=1e-12, atol=0)
