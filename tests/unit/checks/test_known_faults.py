"""A known fault warns on its own stacks, cases and symptom, and fails anywhere else."""

import math
import random

import pytest
import torch

from apufleet_checks import devices, inventory
from apufleet_checks.cases import Failure
from apufleet_checks.patterns import matches
from apufleet_checks.upstream.known_faults import KNOWN_FAULTS
from tests.support.fault_table import last_element
from tests.support.faults import Kernel, damage, run_cases
from tests.support.trials import cases_of, measured, plan_for, run_case

FLASH = "_scaled_dot_product_flash_attention_for_cpu"
POOL = "numerics/pooling/average-padded-channels-last/fp32"
SMALL_CNN = {"channels": "8", "blocks": "1", "steps": "1"}


@pytest.fixture
def stack(monkeypatch):
    """Makes the CPU pass for a GPU with these versions."""

    def pretend(architecture="gfx1151", version="2.13.0+rocm10.0.0", aotriton="0.12.50"):
        monkeypatch.setattr(devices.Device, "architecture", architecture)
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        monkeypatch.setattr(inventory, "aotriton_version", lambda _: aotriton)

    pretend()
    return pretend


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setattr(devices.Device, "is_gpu", True)
    monkeypatch.setattr(torch.cuda, "manual_seed", lambda _: None)


def wide_heads(harm=lambda out: out.fill_(512), above=256):
    return damage(FLASH, harm, lambda q, *_: q.shape[-1] > above, result=0)


def shifted_pool():
    """The real fault: the channels-last kernel forgets the padding."""

    def instead(real, grad, x, kernel, stride, padding, *rest):
        right = real(grad, x, kernel, stride, padding, *rest)
        last = torch._prims_common.suggest_memory_format(x) == torch.channels_last
        return right.roll(list(padding), (-2, -1)[-len(padding) :]) if last else right

    return Kernel("avg_pool2d_backward", instead)


def unbuildable(ops="native_batch_norm"):
    def instead(real, *args):
        if torch.backends.cudnn.enabled:
            raise RuntimeError("miopenStatusUnknownError")
        return real(*args)

    return Kernel(ops, instead)


def warned(passed):
    return {case_id for case_id, trial in passed.items() if trial.warnings}


def test_each_row_has_cases_and_none_of_them_is_drawn_onto_a_wrong_answer():
    checks = ("numerics", "attention", "train")
    cases = {k: v for c in checks for k, v in cases_of(c, plan_for(c, device="gpu")).items()}
    for fault in KNOWN_FAULTS:
        for pattern in fault.cases:
            own = [case for case_id, case in cases.items() if matches(case_id, [pattern])]
            assert own, pattern
            assert not fault.predictable or not any(case.drawn for case in own)


@pytest.mark.parametrize("garbage", [512, 0, math.nan])
def test_wide_attention_warns_in_its_own_cases_and_no_other_meets_it(stack, garbage):
    with wide_heads(lambda out: out.fill_(garbage)):
        failures, passed = run_cases("attention", ["*/head-*/fp16", "*/value-head/fp16"])
    assert not failures
    assert warned(passed) == {
        *(f"attention/flash/head-{size}/fp16" for size in ("384", "512", "odd-wide")),
        *(f"attention/default/head-{size}/fp16" for size in ("384", "512", "odd-wide")),
    }
    trial = passed["attention/default/head-512/fp16"]
    assert trial.warnings[0].startswith("this torch gives wrong answers for fused attention")
    assert "SDPBackend.MATH" in trial.warnings[0]
    assert (trial.details["known_fault"], trial.details["backend"]) == ("wide-attention", "flash")
    assert "elements wrong" in trial.details["found"]


def test_drawn_attention_stays_off_wide_heads():
    case = cases_of("attention", plan_for("attention", device="gpu"))["attention/flash/drawn/fp16"]
    heads = [call.head for seed in range(10) for call in case.run.calls(random.Random(seed))]
    assert 200 < max(heads) <= 256


@pytest.mark.parametrize(
    "versions",
    [
        {"architecture": "gfx1201"},
        {"architecture": ""},
        {"aotriton": "0.11.2"},
        {"aotriton": "unknown", "version": "2.12.0"},
    ],
)
def test_wide_attention_fails_on_another_stack(stack, versions):
    stack(**versions)
    with wide_heads(), pytest.raises(Failure, match="elements wrong"):
        run_case("attention/flash/head-512/fp16")


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("head-256", lambda: wide_heads(above=128)),
        ("head-512", lambda: wide_heads(lambda out: out.mul_(1.03))),
        ("head-512", lambda: damage(f"{FLASH}_backward", torch.Tensor.zero_, result=1)),
    ],
)
def test_another_case_or_symptom_fails_on_the_same_stack(stack, case, fault):
    with fault(), pytest.raises(Failure):
        run_case(f"attention/flash/{case}/fp16")


def test_a_known_fault_fails_if_its_workaround_is_wrong_too_or_the_job_is_strict(stack):
    with wide_heads():
        with damage("bmm", torch.Tensor.zero_), pytest.raises(Failure, match="elements wrong"):
            run_case("attention/flash/head-512/fp16")
        with pytest.raises(Failure, match="this torch gives wrong answers"):
            run_case("attention/flash/head-512/fp16", strict=True)


@pytest.mark.parametrize("seed", range(3))
def test_the_padded_pool_warns_in_its_own_cases_and_no_other_meets_it(stack, on_gpu, seed):
    stack(architecture="", version="2.9.1+cu128")
    with shifted_pool():
        failures, passed = run_cases("numerics", ["pooling/average*", "pooling/drawn"], seed=seed)
    assert not failures
    assert warned(passed) == {POOL.replace("fp32", each) for each in ("fp32", "fp16", "bf16")}


def test_the_padded_pool_fails_on_the_cpu_on_a_mended_torch_and_in_its_output(stack, request):
    with shifted_pool(), pytest.raises(Failure):
        run_case(POOL)
    request.getfixturevalue("on_gpu")
    with damage("avg_pool2d", torch.Tensor.zero_, lambda x, *_: not x.is_contiguous()):
        assert run_cases("numerics", [POOL])[0]
    stack(version="2.14.0")
    with shifted_pool(), pytest.raises(Failure):
        run_case(POOL)


@pytest.mark.parametrize(
    ("case", "params"),
    [("numerics/norms/batch-train-small/fp32", {}), ("train/cnn/batch/fp32/8", SMALL_CNN)],
)
def test_batch_norm_that_does_not_compile_warns_only_if_the_rest_is_right(stack, case, params):
    with unbuildable():
        assert "use GroupNorm" in run_case(case, params).warnings[0]
        with damage("native_batch_norm", last_element, result=0), pytest.raises(Failure):
            run_case(case, params)
        stack(architecture="gfx1100")
        with pytest.raises(RuntimeError):
            run_case(case, params)
    assert torch.backends.cudnn.enabled


def test_training_without_miopens_batch_norm_is_timed_apart_and_spares_no_convolution(stack):
    with unbuildable():
        trial = run_case("train/cnn/batch/fp32/8", SMALL_CNN)
    assert measured(trial)["throughput"] > 0
    assert trial.definition != run_case("train/cnn/batch/fp32/8", SMALL_CNN).definition
    with unbuildable("convolution"), pytest.raises(RuntimeError):
        run_case("train/cnn/batch/fp32/8", SMALL_CNN)


def test_a_batch_that_is_too_slow_for_its_workaround_still_only_warns(stack):
    with unbuildable():
        trial = run_case(
            "train/cnn/batch/fp32/8192", SMALL_CNN | {"batches": "8192"}, time_limit=0.1
        )
    assert "use GroupNorm" in trial.warnings[0]
    assert ("by a smaller batch" in trial.details["workaround"], trial.measurements) == (True, [])
