"""Only the computation under test can fail a stack."""

import pytest
import torch
from torch.nn import functional

from apufleet_checks import devices, steps
from apufleet_checks.attention import backends
from apufleet_checks.cases import Case, Trial
from apufleet_checks.judging import comparisons, inputs
from apufleet_checks.judging.inputs import Input
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import Judged
from tests.support.faults import Kernel
from tests.support.trials import cases_of, measured, plan_for


class Pretended(devices.Device):
    is_gpu = True

    def synchronize(self):
        pass


def verdict_of(case, device=devices.CPU, params=None):
    check = case.partition("/")[0] if isinstance(case, str) else "numerics"
    plan = plan_for(check, params)
    trial = Trial(plan, str(case), device, lambda: None)
    found = cases_of(check, plan)[case] if isinstance(case, str) else case
    return *steps._verdict_of(found, trial, device), trial


def computing(compute, reference=None):
    problem = Problem("op", {"x": Input((64,))}, compute, reference)
    return Case("op", Judged(lambda _: [problem], "fp32"))


def raising(error):
    def instead(*_, **__):
        raise error

    return instead


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("HIP error: invalid device function"),
        RuntimeError("CUDA error: no kernel image is available for execution on the device"),
        RuntimeError("miopenStatusNotImplemented"),
        ValueError("from somewhere in torch"),
    ],
)
def test_an_exception_of_the_kernel_fails(error):
    with Kernel("mse_loss", raising(error)):
        verdict, message, trial = verdict_of("numerics/losses/mse/fp16")
    assert (verdict, message) == ("FAIL", f"{type(error).__name__}: {error}")
    assert "traceback" in trial.details


def test_a_missing_kernel_image_fails_whatever_the_reference_does(monkeypatch):
    monkeypatch.setattr(functional, "glu", raising(RuntimeError("HIP error: no kernel image")))
    assert verdict_of("numerics/elementwise/glu/fp32")[0] == "FAIL"


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (RuntimeError("\"mse_cpu\" not implemented for 'Half'"), None),
        (NotImplementedError("\"mse_cuda\" not implemented for 'BFloat16'"), None),
        (
            NotImplementedError(
                "Could not run 'aten::mm' with arguments from the 'CUDA' backend. This could be "
                "because the operator doesn't exist for this backend.\nCPU: registered at"
            ),
            "Could not run 'aten::mm' with arguments from the 'CUDA' backend",
        ),
    ],
)
@pytest.mark.parametrize("case", ["numerics/matmul/plain-tiles/fp16", "matmul/fp16/128"])
def test_an_op_that_torch_lacks_is_a_skip_with_its_words(case, error, words):
    with Kernel("mm", raising(error)):
        assert verdict_of(case)[:2] == ("SKIP", f"torch declines: {words or error}")


def test_an_op_that_torch_lacks_hides_no_other_problem():
    lacking = Kernel("mv", raising(RuntimeError("\"mv\" not implemented for 'Half'")))
    with lacking:
        assert verdict_of("numerics/matmul/other-forms/fp16")[1].startswith("in part")
    with lacking, Kernel("baddbmm", lambda real, *args, **more: real(*args, **more) * 2):
        assert verdict_of("numerics/matmul/other-forms/fp16")[0] == "FAIL"


def test_an_exception_in_the_reference_is_an_error():
    verdict, message, trial = verdict_of(computing(lambda x: x * 2, raising(RuntimeError("no"))))
    assert (verdict, "float64 reference raised RuntimeError: no" in message) == ("ERROR", True)
    assert "RuntimeError: no" in trial.details["traceback"]


def test_a_problem_that_no_device_could_compute_is_an_error():
    assert verdict_of(computing(lambda x: x.view(7, 7)))[0] == "ERROR"


@pytest.mark.parametrize(
    ("owner", "name", "value", "case"),
    [
        (comparisons, "overall_limit", raising(RuntimeError("ours")), "numerics/losses/mse/fp32"),
        (inputs.Input, "draw", raising(RuntimeError("ours")), "numerics/losses/mse/fp32"),
        (backends, "_REFUSAL", None, "attention/efficient/available"),
        (torch, "bucketize", raising(RuntimeError("ours")), "numerics/sampling/normal/fp32"),
        (torch.Tensor, "double", raising(RuntimeError("ours")), "matmul/fp32/128"),
        (torch, "randperm", raising(RuntimeError("ours")), "train/transformer/fp32/4x64"),
    ],
)
def test_an_exception_in_our_own_code_is_an_error(monkeypatch, owner, name, value, case):
    monkeypatch.setattr(owner, name, value)
    verdict, message, _ = verdict_of(case)
    assert (verdict, message.startswith("not tested, since ")) == ("ERROR", True)


def test_an_exception_in_the_cpus_run_for_context_costs_only_the_context():
    calls = []

    def once_in_fp32(x):
        calls.append(x.dtype)
        if calls.count(torch.float32) > 1:
            raise AttributeError("only the GPU has it")
        return x * 2

    verdict, _, trial = verdict_of(computing(once_in_fp32), Pretended("gpu:0", devices.CPU.place))
    assert (verdict, calls.count(torch.float32)) == ("PASS", 2)
    assert "cpu_fp32_error" not in measured(trial)
