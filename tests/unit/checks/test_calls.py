"""The watcher behind `verify`, on real torch: under planted faults, and on honest kernels."""

import math
import sys
import threading

import pytest
import torch
from torch.nn import functional

from apufleet_checks.calls import judgement, outcomes, references
from apufleet_checks.calls.call import Call
from apufleet_checks.calls.watching import Watcher
from apufleet_checks.judging import runs
from tests.support import faults
from tests.support.fault_table import FAULTS


def watched(program, budget=None):
    entries = []
    with Watcher(torch.device("cpu"), budget, entries.append).start():
        program()
    return entries


def having(verdict, entries):
    return [entry for entry in entries if entry.verdict == verdict]


@pytest.fixture
def seen(monkeypatch):
    """The entries for what the checks' own cases compute, which stands for a user's program."""
    entries, real = [], runs.evaluate

    def evaluate(*arguments):
        if sys._getframe(1).f_code.co_name != "on":
            return real(*arguments)
        with Watcher(torch.device("cpu"), 2 << 30, entries.append).start():
            return real(*arguments)

    monkeypatch.setattr(runs, "evaluate", evaluate)
    return entries


NAMED = {
    "one element of an fp32 product off by 1 %": "mm",
    "fp32 products in TF32": "mm",
    "fp16 products summed in fp16": "mm",
    "a transpose ignored": "mm",
    "a convolution's border lost": "convolution",
    "a grouped convolution's weight gradient": "convolution_backward",
    "half of LayerNorm's weight gradient lost": "native_layer_norm_backward",
    "softmax without its maximum": "_softmax",
    "GELU's tanh form for the exact one": "gelu",
    "a variance in one pass": "var",
    "argmax in 16 bits": "argmax",
    "repeated indices overwrite": "index_add",
    "a GRU's gates off by 1 %": "sigmoid_",
    "Adam's foreach step 1 % too long": "_foreach_addcdiv_",
    "a model's GroupNorm gradient halved": "native_group_norm_backward",
}


@pytest.mark.parametrize("name", NAMED)
def test_the_op_of_a_planted_fault_is_named_and_no_other(seen, name):
    pattern, plant = FAULTS[name]
    with plant():
        faults.run_cases("numerics", [f"numerics/{pattern}*"], stop_at_failure=True)
    assert {entry.op for entry in having("fail", seen)} == {NAMED[name]}


def test_honest_kernels_are_not_blamed(seen):
    families = ["models/*", "norms/*-small/*", "losses/*-options/*", "sorting/topk/*", "fft/*"]
    assert not faults.run_cases("numerics", [f"numerics/{each}" for each in families])[0]
    assert len(having("pass", seen)) > 500
    assert not having("fail", seen)
    assert not [each for each in having("skip", seen) if "judging it raised" in each.message]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_wrong_call_comes_with_its_line_and_a_repeat_is_not_judged_again(mode):
    x, weight = torch.randn(8, 64), torch.randn(32, 64)

    def program():
        with mode():
            for _ in range(3):
                functional.linear(x, weight).relu()

    with faults.damage("mm", lambda out: out[3].zero_()):
        entries = watched(program)
    [wrong], [right] = having("fail", entries), having("pass", entries)
    assert (wrong.op, right.op) == ("mm", "relu")
    assert wrong.line.startswith(__file__)
    assert wrong.line.endswith("functional.linear(x, weight).relu()")
    assert "dim 0: 3 of 8" in wrong.where


@pytest.mark.parametrize("op", ["tanh", "tanh_"])
def test_the_first_op_to_make_nan_is_named_on_whichever_call_it_does(op):
    calls = iter(range(99))
    with faults.damage(op, lambda out: out[0].fill_(math.nan), lambda _: next(calls) == 5):
        entries = watched(lambda: [getattr(torch.ones(9), op)().exp().sum() for _ in range(9)])
    [wrong] = having("fail", entries)
    assert (wrong.op, "1 NaN" in wrong.message) == (op, True)


@pytest.mark.parametrize("first", [1.0, 300.0])
def test_an_honest_overflow_is_a_warning_and_blames_nothing_after_it(first):
    inputs = [torch.full((8, 8), value, dtype=torch.float16) for value in (first, 300.0)]
    entries = watched(lambda: [(x @ x).softmax(-1) for x in inputs])
    [overflow] = having("warn", entries)
    assert (overflow.op, "overflow fp16" in overflow.message) == ("mm", True)
    assert not having("fail", entries)


def test_a_programs_own_nan_and_masks_are_no_news():
    lowest = torch.full((4,), torch.finfo(torch.float16).min, dtype=torch.float16)

    def program():
        for value in (1.0, -1.0):
            torch.full((4,), value).log()
        (lowest + lowest).exp()

    assert {entry.verdict for entry in watched(program)} == {"running", "pass"}


def test_what_is_not_judged_is_said():
    @torch.library.custom_op("site::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    small, large = torch.ones(4), torch.ones(1 << 16)
    entries = watched(lambda: (small.bernoulli(), double(small), large.exp()), budget=1 << 20)
    assert [each.message.rpartition("since ")[2] for each in outcomes.summarise(entries)] == [
        "it is random",
        "it is a custom kernel",
        "it is past the memory budget",
    ]


def test_a_thread_that_the_program_starts_is_watched():
    def program():
        thread = threading.Thread(target=lambda: torch.ones(3).exp())
        thread.start()
        thread.join()

    assert [entry.op for entry in having("pass", watched(program))] == ["exp"]


def test_results_and_random_state_are_unchanged():
    def program():
        torch.manual_seed(1)
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        layer(torch.randn(2, 5, 16)).square().sum().backward()
        found.append([*(each.grad for each in layer.parameters()), torch.get_rng_state()])

    found = []
    program()
    assert not having("fail", watched(program))
    assert all(map(torch.equal, *found))


def left_padded():
    x, mask = torch.randn(1, 2, 8, 16), torch.full((8, 8), torch.finfo(torch.float32).min).triu(1)
    mask[:, :3] = mask.min()
    return functional.scaled_dot_product_attention(x, x, x, mask)


AWKWARD = {
    "a left-padded batch": left_padded,
    "bilinear": lambda: functional.interpolate(torch.randn(1, 1, 480, 640), 300, mode="bilinear"),
    "nearest": lambda: functional.interpolate(torch.randn(1, 1, 2), 82),
    "positions in bf16": lambda: torch.arange(2048).bfloat16() < 1001,
    "a base near one": lambda: 0.999 ** torch.arange(5000.0),
    "a loss that overflows": lambda: functional.mse_loss(
        *torch.tensor([[300.0, 0], [0, 0]]).half()
    ),
    "ones added in fp16": lambda: (
        torch.zeros(1).half().index_add_(0, torch.zeros(9000).long(), torch.ones(9000).half())
    ),
    "gelu's tail": lambda: functional.gelu(-5 - torch.rand(99)),
    "a product of constants": lambda: torch.full((4, 20000), 0.1) @ torch.full((20000, 4), 0.1),
    "an unsorted top-k": lambda: torch.randn(4, 64).topk(8, sorted=False),
    "offloading": lambda: [torch.ones(3).to("meta") for _ in range(2)],
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_data_raises_no_alarm(name):
    assert not having("fail", watched(AWKWARD[name]))


def test_calls_with_nan_inputs_do_not_use_up_a_calls_turn():
    inputs = [torch.full((9,), math.nan)] * 5 + [torch.ones(9)]
    with faults.damage("tanh", lambda out: out.mul_(2)):
        entries = watched(lambda: [x.tanh() for x in inputs])
    assert (len(having("skip", entries)), len(having("fail", entries))) == (1, 1)


def test_the_cpu_excuses_a_gpus_result_only_if_it_is_as_far_off():
    x = torch.full((99,), 1e-25)
    call = Call(torch.ops.aten.linalg_vector_norm.default, {"self": x}, on_gpu=True)
    verdicts = [judgement.judge(call, [r], None, bool).verdict for r in (x.norm(), x.sum())]
    assert verdicts == ["skip", "fail"]
    assert (
        judgement.judge(Call(call.op, call.arguments, False), [x.norm()], None, bool)[0] == "skip"
    )


def by_schema(name, **arguments):
    call = Call(getattr(torch.ops.aten, name).default, arguments, on_gpu=True)
    assert arguments.keys() <= {each.name for each in call.op._schema.arguments}
    return references.in_float64(call, [each.detach() for each in call.tensors])


@pytest.mark.parametrize(
    ("kernel", "upstream"), [("flash", "grad_out"), ("efficient", "grad_out_")]
)
def test_the_references_of_a_gpus_attention_equal_torchs_own(kernel, upstream):
    shapes = {"query": (2, 4, 9, 8), "key": (2, 2, 9, 8), "value": (2, 2, 9, 8)}
    given = {name: torch.randn(shape).double().requires_grad_() for name, shape in shapes.items()}
    query, *shared = given.values()
    right = functional.scaled_dot_product_attention(
        query, *(each.repeat_interleave(2, 1) for each in shared), is_causal=True, scale=0.3
    )
    gradient, name = torch.randn_like(right), f"_scaled_dot_product_{kernel}_attention"
    options = {"is_causal": True, "scale": 0.3}
    torch.testing.assert_close(by_schema(name, **given, **options)[0], right)
    found = by_schema(f"{name}_backward", **{upstream: gradient}, **given, out=right, **options)
    torch.testing.assert_close(found, list(torch.autograd.grad(right, [*given.values()], gradient)))


def test_the_references_of_miopens_batch_norm_equal_torchs_own():
    x, weight, bias = (torch.randn(s).double().requires_grad_() for s in ((4, 3, 5), (3,), (3,)))
    right = functional.batch_norm(x, None, None, weight, bias, training=True, eps=0.1)
    given = {
        "input": x,
        "weight": weight,
        "running_mean": None,
        "running_var": None,
        "epsilon": 0.1,
    }
    forward = {"bias": bias, "training": True, "exponential_average_factor": 0.1}
    torch.testing.assert_close(by_schema("miopen_batch_norm", **given, **forward)[0], right)
    gradient = torch.randn_like(right)
    saved = {"save_mean": x.mean((0, 2)), "save_var": (x.var((0, 2), False) + 0.1).rsqrt()}
    found = by_schema("miopen_batch_norm_backward", grad_output=gradient, **given, **saved)
    torch.testing.assert_close(found, list(torch.autograd.grad(right, (x, weight, bias), gradient)))
