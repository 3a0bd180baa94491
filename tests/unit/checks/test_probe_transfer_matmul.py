"""probe, transfer and matmul: each passes on honest torch and fails on a planted fault."""

import types

import pytest
import torch

from apufleet_checks import devices
from apufleet_checks.cases import Failure, Skip, Trial, Untestable, derive_seed
from apufleet_checks.patterns import matches
from apufleet_checks.products import verify_product
from tests.support.trials import CPU, Damage, cases_of, measured, plan_for, run_case

aten = torch.ops.aten
SMALL = {"sizes": "96", "steps": "2"}


def flip_bit(offset, only_size=None):
    def harm(output, *_):
        data = output.reshape(-1).view(torch.uint8)
        if only_size in (None, len(data)) and not harm.done:
            data[offset] ^= 1
            harm.done = True

    harm.done = False
    return harm


@pytest.mark.parametrize("case", ["floats/10", "floats/1MiB", "bytes/1MiB", "subclass"])
def test_transfer_finds_one_flipped_bit(case):
    run_case(f"transfer/{case}")
    with Damage(aten._to_copy, flip_bit(37)), pytest.raises(Failure, match=r"1 of .* offset 37"):
        run_case(f"transfer/{case}")


def test_transfer_covers_the_tail_of_an_odd_size():
    with Damage(aten._to_copy, flip_bit(-1)), pytest.raises(Failure, match="offset 1,002"):
        run_case("transfer/bytes/1003B", {"buffers": "1003"})


def test_transfer_finds_a_copy_that_normalises_nans():
    def quieten(output, *_):
        output[output.isnan()] = float("nan")

    with Damage(aten._to_copy, quieten), pytest.raises(Failure, match="bytes differ"):
        run_case("transfer/floats/10")


def test_transfer_finds_a_fault_that_the_way_back_undoes():
    def invert(output, *_):
        output.bitwise_not_()

    with Damage(aten._to_copy, invert), pytest.raises(Failure, match="read other bytes"):
        run_case("transfer/bytes/1MiB")


@pytest.mark.parametrize("op", ["zeros", "ones", "full", "arange"])
def test_transfer_finds_a_badly_created_tensor(op):
    with Damage(getattr(aten, op), flip_bit(-1)), pytest.raises(Failure, match=f"torch.{op}"):
        run_case("transfer/create")


def test_transfer_has_the_promised_sizes():
    names = set(cases_of("transfer", plan_for("transfer")))
    assert {f"transfer/bytes/{size}MiB" for size in (1, 10, 100)} < names


def test_a_case_beyond_the_budget_is_skipped_with_the_figures():
    with pytest.raises(Skip, match="needs 300 MiB of host memory, and the job's budget is 200"):
        run_case("transfer/bytes/100MiB", host_budget=200 << 20)


def test_gpu_memory_counts_against_the_host_only_where_it_is_the_hosts():
    def trial(shared):
        budgets = {"gpu_budget": 100, "host_budget": 100, "gpu_uses_host_memory": shared}
        return Trial(plan_for("probe", device="gpu", **budgets), "probe/x", CPU, lambda: None)

    trial(shared=False).require_memory(device=80, host=80)
    with pytest.raises(Skip, match="host memory"):
        trial(shared=True).require_memory(device=80, host=80)
    with pytest.raises(Skip, match="GPU memory"):
        trial(shared=False).require_memory(device=101, host=0)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_matmul_reports_consistent_figures(dtype):
    trial = run_case(f"matmul/{dtype}/96", SMALL)
    figures = measured(trial)
    assert figures["throughput"] == pytest.approx(2 * 96**3 / figures["best_time"])
    assert figures["best_time"] <= figures["median_time"]
    assert len(trial.measurements[1]["samples"]) == 2


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "harm",
    [
        lambda out, *_: out[40:56, 16:32].zero_(),
        lambda out, *_: out[50, 7].fill_(torch.nan),
        lambda out, *_: out.mul_(1.1),
        lambda out, a, b: out.copy_(a[:, :-8].double() @ b[:-8].double()),
    ],
    ids=["zeroed tile", "one NaN", "scaled", "short sum"],
)
def test_matmul_fails_on_a_wrong_product(dtype, harm):
    with Damage(aten.mm, harm), pytest.raises(Failure, match="wrong product"):
        run_case(f"matmul/{dtype}/96", SMALL)


def test_matmul_fails_when_later_calls_write_nothing(monkeypatch):
    real, calls = torch.mm, []

    def lazy(*args, **kwargs):
        calls.append(None)
        return real(*args, **kwargs) if len(calls) == 1 else None

    monkeypatch.setattr(torch, "mm", lazy)
    with pytest.raises(Failure, match="nan"):
        run_case("matmul/fp32/96", SMALL)


@pytest.mark.parametrize("dtype", devices.DTYPES.values())
@pytest.mark.parametrize("length", [1, 3, 4096])
def test_an_honest_sequential_sum_is_never_blamed(dtype, length):
    for seed in range(5):
        trial = Trial(plan_for("matmul", seed=seed), "matmul/x", CPU, lambda: None)
        a = torch.randn(24, length, generator=trial.generator).to(dtype)
        b = torch.randn(length, 24, generator=trial.generator).to(dtype)
        total = torch.zeros(24, 24)
        for column, row in zip(a.float().T, b.float(), strict=True):
            total += torch.outer(column, row)
        verify_product(trial, a, b, total.to(dtype))


def test_a_product_too_slow_for_this_cpu_is_skipped_rather_than_called_a_hang():
    with pytest.raises(Skip, match="counts as hung"):
        run_case("matmul/fp16/16384", {"sizes": "16384"}, stall_limit=1)


def test_probe_fails_on_a_wrong_kernel():
    run_case("probe/kernel")
    with Damage(aten.mul, lambda out, *_: out.zero_()), pytest.raises(Failure, match="3x"):
        run_case("probe/kernel")


def test_probe_fails_on_a_wrong_cast():
    def harm(output, *_):
        if output.dtype == torch.bfloat16:
            output.zero_()

    with Damage(aten._to_copy, harm), pytest.raises(Failure, match="bfloat16"):
        run_case("probe/dtypes")


@pytest.mark.parametrize(
    ("host", "warning"),
    [
        ({"cpu_busy": 0.1, "gpus": {"c5": {"gpu_busy": (0.02, "1")}}}, None),
        ({"cpu_busy": 0.9}, "the CPU is 90% busy"),
        ({"gpus": {"c5": {"gpu_busy": (1.0, "1")}}}, "GPU c5 reads 100% busy"),
        ({"gpus": {"c5": {}}}, "the load of GPU c5 cannot be read"),
    ],
)
def test_probe_warns_of_a_loaded_host(host, warning):
    warnings = run_case("probe/host", host=host).warnings
    assert warning in warnings[0] if warning else not warnings


def test_probe_reads_a_rocm_build(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.2.26015")
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    miopen = types.SimpleNamespace(getVersionInt=lambda: 3_005_001)
    monkeypatch.setattr(torch._C, "_cudnn", miopen, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("it opened the GPU"))
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: "gfx1100 gfx1151", raising=False)
    details = run_case("probe/versions").details
    assert (details["hip"], details["miopen"]) == ("7.2.26015", "3.5.1")
    assert details["architectures"] == "gfx1100 gfx1151"


def test_gpu_means_each_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [str(gpu.place) for gpu in devices.open_devices("gpu")] == ["cuda:0", "cuda:1"]
    assert [gpu.name for gpu in devices.open_devices("gpu:1")] == ["gpu:1"]
    with pytest.raises(Untestable, match="no gpu:2: torch sees gpu:0, gpu:1"):
        devices.open_devices("gpu:2")


def test_a_seed_depends_on_the_job_and_the_case():
    assert len({derive_seed(1, "a"), derive_seed(2, "a"), derive_seed(1, "b")}) == 3


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("matmul/fp32/128", True),
        ("matmul/fp32", True),
        ("fp32/", True),
        ("*/128", True),
        ("*32*", True),
        ("matmul/fp32/12", False),
        ("transfer", False),
    ],
)
def test_case_patterns(pattern, expected):
    assert matches("matmul/fp32/128", [pattern]) is expected
