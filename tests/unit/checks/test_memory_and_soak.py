"""memory and soak: each passes on honest torch and fails on a planted fault."""

import contextlib
import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor

from apufleet_checks import memory, soak
from apufleet_checks.cases import MIB, Failure, Skip, Trial, Untestable
from apufleet_checks.devices import CPU, Device
from tests.support.placement import META, fake_mode
from tests.support.trials import Damage, cases_of, measured, plan_for, run_case

aten = torch.ops.aten
SMALL = {"span": "20MiB", "copies": "5MiB", "cycles": "25", "duration": "0.1s", "buffers": "1MiB"}
BURSTS = {case.name: case for case in soak.burst_cases(plan_for("soak"))}


def run_burst(name):
    trial = Trial(plan_for("soak"), name, CPU, lambda: None)
    BURSTS[name].run(trial)
    return trial


def on_calls(wanted, harm):
    numbers = itertools.count(1)
    return lambda output, *_: harm(output, n) if wanted(n := next(numbers)) else None


def flip_last_bit(output, index=37):
    output.view(-1).view(torch.int32 if output.element_size() == 4 else torch.int16)[index] ^= 1


@pytest.mark.parametrize("check", ["memory", "soak"])
def test_honest_torch_passes(check):
    for case_id in cases_of(check, plan_for(check, SMALL)):
        assert not run_case(case_id, SMALL).warnings


def test_bursts_make_hundreds_of_calls_and_one_is_brief():
    assert all(measured(run_burst(name))["calls"] >= 300 for name in BURSTS)
    assert sum(case.brief for case in BURSTS.values()) == 1


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_one_wrong_bit_in_one_of_300_calls_fails(dtype):
    fault = Damage(aten.mm, on_calls(lambda n: n == 217, lambda out, _: flip_last_bit(out)))
    trial = Trial(plan_for("soak"), "burst", CPU, lambda: None)
    with fault, pytest.raises(Failure, match=r"1 of 300 calls .* call 217, in 1 of 256 elements"):
        BURSTS[f"burst/gemm/{dtype}"].run(trial)
    assert trial.details["where"] == "dim 0: 1 of 8; dim 1: 5 of 32"


@pytest.mark.parametrize("call", [1, 2, 300])
def test_a_wrong_value_fails_at_its_call(call):
    fault = Damage(aten._softmax, on_calls(lambda n: n == call, lambda out, _: out[1].zero_()))
    with fault, pytest.raises(Failure, match=f"call {call} has 512 of 2,048 elements wrong"):
        run_burst("burst/softmax/fp32")


@pytest.mark.parametrize(
    ("varies", "said"),
    [
        (lambda n: True, "not deterministic"),
        (lambda n: n % 3 == 0, "not deterministic"),
        (lambda n: n == 1, "same bits from call 2 on"),
        (lambda n: n <= 3, "same bits from call 4 on"),
    ],
)
def test_atomics_and_tuning_are_not_blamed(varies, said):
    with Damage(aten.mm, on_calls(varies, lambda out, n: flip_last_bit(out, n % 256))):
        trial = run_burst("burst/gemm/fp32")
    assert said in trial.message
    assert not trial.warnings


def test_variation_that_is_neither_rare_nor_usual_warns():
    def flip(output, _):
        flip_last_bit(output)

    with Damage(aten.mm, on_calls(lambda n: n % 20 == 0, flip)):
        assert "15 of 300 calls" in run_burst("burst/gemm/fp32").warnings[0]


def test_a_wrong_result_is_found_among_honest_variation():
    def harm(output, call):
        flip_last_bit(output, call % 256)
        output[0, 0] += call == 250

    with Damage(aten.mm, on_calls(bool, harm)), pytest.raises(Failure, match="call 250 has 1 of"):
        run_burst("burst/gemm/fp32")


def test_a_soak_longer_than_its_share_of_the_timeout_is_an_error():
    plan = plan_for("soak", {"duration": "10h"}, time_limit=1)
    trial = Trial(plan, "soak/copy/fp32", CPU, lambda: None)
    with pytest.raises(Untestable, match="36000 s on each GPU do not fit in --timeout"):
        cases_of("soak", plan)["soak/copy/fp32"].run(trial)


def test_a_canary_that_turns_to_zeros_fails(monkeypatch):
    placed, put = [], Device.put
    monkeypatch.setattr(Device, "put", lambda *args: placed.append(put(*args)) or placed[-1])
    fault = Damage(aten.full, on_calls(lambda n: n == 27, lambda *_: placed[0][4096:MIB].zero_()))
    with fault, pytest.raises(Failure, match=r"the canary after cycle 20: .* the first is 0x00"):
        run_case("memory/churn", SMALL)


def test_a_block_damaged_during_churn_fails():
    fault = Damage(aten.full, on_calls(lambda n: n == 9, lambda out, _: out[-1:].zero_()))
    with fault, pytest.raises(Failure, match="a block filled in cycle 5"):
        run_case("memory/churn", SMALL)


def test_two_blocks_that_share_storage_fail(monkeypatch):
    storage = torch.empty(2 * MIB, dtype=torch.int64)
    monkeypatch.setattr(torch, "empty", lambda count, **_: storage[:count])
    with pytest.raises(Failure, match="the address pattern, in block 1 of 2"):
        run_case("memory/patterns/large", SMALL)


@pytest.mark.parametrize("stick", [lambda word: word.bitwise_or_(4), lambda w: w.bitwise_and_(~4)])
def test_a_stuck_bit_fails(stick):
    fault = Damage(aten.copy_, lambda output, *_: stick(output[1000]))
    with fault, pytest.raises(Failure, match="from offset 8,000 to 8,000"):
        run_case("memory/patterns/small")


@pytest.mark.parametrize(
    ("case", "op", "call", "said"),
    [
        ("small-copies", aten._to_copy, 601, "copy 301 of 1,000"),
        ("pageable/5MiB", aten._to_copy, 1, "after a round trip"),
        ("pinned", aten.copy_, 1, "asynchronous copy to the device"),
        ("pinned", aten.copy_, 2, "asynchronous copy from the device"),
        ("mapped", aten._to_copy, 2, "from a mapped file"),
    ],
)
def test_one_wrong_bit_in_a_copy_fails(case, op, call, said):
    fault = Damage(op, on_calls(lambda n: n == call, lambda out, _: out[-1].bitwise_xor_(1)))
    with fault, pytest.raises(Failure, match=f"{said}: 1 of"):
        run_case(f"memory/{case}", SMALL)


def test_slow_copies_from_a_mapped_file_warn(monkeypatch):
    seconds = itertools.cycle([0.01, 3.0])
    monkeypatch.setattr(memory, "time_once", lambda _, work: (work(), next(seconds)))
    assert "300 times as long" in run_case("memory/mapped").warnings[0]


def test_memory_is_scaled_down_to_the_budget_or_skipped():
    trial = run_case("memory/patterns/large", {"span": "200GiB"}, host_budget=100 * MIB)
    assert measured(trial)["size"] == 18 * MIB
    assert "scaled down from 200GiB to 18MiB" in trial.message
    with pytest.raises(Skip, match="budget is 2 MiB"):
        run_case("memory/churn", host_budget=2 * MIB)


class ReadBack(Exception):
    """A fake tensor has no values to go on with."""


def placed_cases():
    for check in ("probe", "transfer", "memory", "soak"):
        for case_id, case in cases_of(check, plan_for(check, SMALL)).items():
            if case.on_device and case_id != "probe/device":
                yield pytest.param(check, case, id=case_id)
    for name, case in BURSTS.items():
        yield pytest.param("soak", case, id=name)


@pytest.mark.parametrize(("check", "case"), list(placed_cases()))
def test_every_tensor_is_on_the_device_up_to_the_first_read_back(check, case, monkeypatch):
    def read_back(*arguments):
        assert arguments[-1].device == META.place
        raise ReadBack

    def listed(tensor, tolist=torch.Tensor.tolist):
        return read_back(tensor) if tensor.device == META.place else tolist(tensor)

    def put(_, tensor):
        # From here on the work is the device's. Before, the host draws real inputs.
        stack.enter_context(mode)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=META.place)

    mode = fake_mode()
    monkeypatch.setattr(Device, "fetch", read_back)
    monkeypatch.setattr(Device, "put", put)
    for kind in (torch.Tensor, FakeTensor):
        monkeypatch.setattr(kind, "tolist", listed)
        monkeypatch.setattr(kind, "__int__", read_back)
    with contextlib.ExitStack() as stack, pytest.raises(ReadBack):
        case.run(Trial(plan_for(check, SMALL), case.name, META, lambda: None))
