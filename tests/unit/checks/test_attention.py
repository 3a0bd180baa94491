"""The attention check's cases: what they report about back ends, and where their tensors lie."""

import contextlib
import os
import random

import pytest
import torch
from torch.nn import attention, functional

from apufleet_checks import inventory
from apufleet_checks.attention import backends, calls, support
from apufleet_checks.attention.attempts import Attempt
from apufleet_checks.attention.backends import Dispatch
from apufleet_checks.cases import Failure, Skip, Trial
from apufleet_checks.devices import CPU, Device
from tests.support.faults import run_cases
from tests.support.placement import check_placement
from tests.support.trials import Damage, cases_of, measured, plan_for, run_case

FLAG = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"


def ids(**options):
    return set(cases_of("attention", plan_for("attention", **options)))


def raising(message, stderr=b""):
    def attend(*_, **__):
        os.write(2, stderr)
        raise RuntimeError(message)

    return attend


def test_a_healthy_cpu_passes_and_skips_only_what_torch_declines():
    plan = plan_for("attention")
    skipped = set()
    for case_id, case in cases_of("attention", plan).items():
        trial = Trial(plan, case_id, CPU, lambda: None)
        try:
            case.run(trial)
        except backends.Declined:
            skipped.add("/".join(case_id.split("/")[1:3]))
            continue
        assert not trial.warnings
        if case_id != "attention/support":
            assert 0 < measured(trial)["tolerance_used"] < 0.75, case_id
            assert set(trial.details["backend"].split(", ")) <= {"flash", "math"}
    assert skipped == {
        *("efficient/available", "cudnn/available"),
        *("flash/value-head", "flash/mask-gradient", "flash/strided", "flash/unbatched"),
    }


def test_ids_depend_on_neither_seed_nor_device_except_for_absent_back_ends():
    assert ids(seed=1) == ids(seed=2)
    assert ids() < ids(device="gpu")
    assert {each.split("/")[1] for each in ids(device="gpu") - ids()} == {"efficient", "cudnn"}


def test_the_parameters_narrow_the_cases():
    narrowed = ids(params={"backends": "math", "dtypes": "bf16"})
    assert "attention/math/causal/bf16" in narrowed
    assert not any("flash" in each or "fp16" in each for each in narrowed)


@pytest.mark.parametrize(
    ("case", "permitted", "ran"),
    [
        ("default/head-72", "math", "flash"),
        ("default/strided", "flash", "math"),
        ("list/plain", "efficient,flash,math", "flash"),
        ("list/plain", "efficient,math", "math"),
        ("list/strided", "flash,math", "math"),
        ("priority-list/plain", "cudnn,flash", "flash"),
        ("priority-list/reversed", "math,efficient", "math"),
    ],
)
def test_the_back_end_that_ran_is_recorded(case, permitted, ran):
    assert run_case(f"attention/{case}/fp32", {"backends": permitted}).details["backend"] == ran


def test_a_priority_list_sets_its_order_and_restores_it():
    before, seen = torch._C._get_sdp_priority_order(), []
    with Damage(torch.ops.aten.bmm, lambda *_: seen.append(torch._C._get_sdp_priority_order())):
        run_case("attention/priority-list/reversed/fp32", {"backends": "math,cudnn"})
    assert seen[0][:2] == [int(attention.SDPBackend.CUDNN_ATTENTION), 0]
    assert torch._C._get_sdp_priority_order() == before


def test_a_forced_back_end_that_runs_another_fails(monkeypatch):
    monkeypatch.setattr(attention, "sdpa_kernel", lambda _: contextlib.nullcontext())
    with pytest.raises(Failure, match="only math was permitted, but flash ran"):
        run_case("attention/math/head-16/fp32")


def test_a_refusal_is_a_skip_with_torchs_reason():
    with pytest.raises(Skip, match=r"torch declines: .*last dimension.*stride 1") as skip:
        run_case("attention/flash/strided/fp16")
    assert "Triggered internally" not in str(skip.value)


def test_a_reason_on_stderr_is_found(monkeypatch):
    # Conda's Python has none.
    monkeypatch.delattr(os, "memfd_create", raising=False)
    told = b"[W101 0:0:1.5 sdp_utils.cpp:9] Warning: It is still experimental. (function check)\n"
    monkeypatch.setattr(
        functional, "scaled_dot_product_attention", raising("No available kernel. Aborting.", told)
    )
    with pytest.raises(Skip, match=r"^torch declines: It is still experimental\.$"):
        run_case("attention/flash/head-16/fp16")


@pytest.mark.parametrize(
    ("case", "message"), [("flash", "HIP error: invalid value"), ("default", "No available kernel")]
)
def test_any_other_exception_is_no_skip(monkeypatch, case, message):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", raising(message))
    with pytest.raises(RuntimeError, match=message):
        run_case(f"attention/{case}/head-72/fp16")


def test_a_declined_call_does_not_hide_the_next(monkeypatch):
    real, refuse = functional.scaled_dot_product_attention, raising("No available kernel")

    def picky(q, *others, **options):
        return (refuse if q.shape[-1] == 17 else real)(q, *others, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", picky)
    assert "without 1 of 3 calls" in run_case("attention/math/head-odd/fp32").message
    with Damage(torch.ops.aten.bmm, lambda output, *_: output.zero_()), pytest.raises(Failure):
        run_case("attention/math/head-odd/fp32")


def test_an_older_torch_skips_what_it_lacks(monkeypatch):
    monkeypatch.setattr(backends, "has_priority", lambda: False)
    monkeypatch.setattr(backends, "has_grouped_heads", lambda: False)
    for case, lack in (("priority-list/plain", "priority"), ("math/grouped-heads", "grouped")):
        with pytest.raises(Skip, match=lack):
            run_case(f"attention/{case}/fp32")


def test_a_pending_error_surfaces_in_its_own_case():
    plan, case_id = plan_for("attention"), "attention/math/head-16/fp32"
    trial = Trial(plan, case_id, CPU, lambda: None)
    with Damage(torch.ops.aten.neg_, raising("hipErrorInvalidValue")):
        with pytest.raises(RuntimeError, match="hipErrorInvalidValue"):
            run_case(case_id)
        with Damage(torch.ops.aten.bmm, lambda output, *_: output.zero_()), pytest.raises(Failure):
            cases_of("attention", plan)[case_id].run(trial)
    assert trial.details["pending_error"] == "hipErrorInvalidValue"
    assert trial.details["backend"] == "math"


class Halo(Device):
    is_gpu = True
    architecture = "gfx1151"


def test_the_summary_names_the_fused_back_ends():
    assert run_case("attention/support").details == {"aotriton": "none", "fused": "flash"}


@pytest.mark.parametrize(
    ("aotriton", "flag", "fix"),
    [
        ("0.11.2", "", f"Set {FLAG}=1"),
        ("0.11.2", "1", "declines even with"),
        ("0.12.50", "", "needs no flag"),
        ("", "", "has no AOTriton"),
    ],
)
def test_a_gpu_with_no_fused_back_end_warns_with_the_fix(monkeypatch, aotriton, flag, fix):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", raising("No available kernel"))
    monkeypatch.setattr(inventory, "aotriton_version", lambda _: aotriton)
    monkeypatch.setenv(FLAG, flag)
    trial = Trial(plan_for("attention"), "support", Halo("gpu:0", CPU.place), lambda: None)
    support.summarise(trial)
    assert (trial.details["fused"], trial.details["aotriton"]) == ("none", aotriton or "none")
    assert fix in trial.warnings[0]


def test_back_ends_share_a_reference_and_the_verdict_does_not_depend_on_it(monkeypatch):
    real, references = calls.naive_attention, []

    def counted(*tensors, **options):
        references.append(None)
        return real(*tensors, **options)

    monkeypatch.setattr(calls, "naive_attention", counted)
    passed = run_cases("attention", ["*/head-72/fp32"])[1]
    assert (len(passed), len(references)) == (3, 1)
    for case_id, trial in passed.items():
        assert measured(run_case(case_id)) == measured(trial)


def test_every_case_keeps_its_tensors_on_the_device():
    plan = plan_for("attention")
    attempts = [c.run for c in cases_of("attention", plan).values() if isinstance(c.run, Attempt)]
    # Cases share calls, and the fake device has the one back end.
    distinct = {
        str(call.problem(Dispatch(()))): (call, attempt)
        for attempt in attempts
        # The drawn calls are many, and built from the same parts.
        for call in attempt.calls(random.Random(0))[:8]
    }
    assert len(distinct) > 60
    for call, attempt in distinct.values():
        problem = call.problem(Dispatch(()))
        check_placement(plan, lambda _, problem=problem: [problem], attempt.dtypes[0])
