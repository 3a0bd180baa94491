"""The attention check fails on damaged kernels, and passes on honest ones that round otherwise."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from apufleet_checks.cases import Failure, Skip, Trial
from apufleet_checks.devices import CPU
from tests.support.trials import cases_of, measured, plan_for, run_case

aten = torch.ops.aten
FORWARD = aten._scaled_dot_product_flash_attention_for_cpu
BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward


def truncated(wide):
    near = wide.float()
    return torch.where(near.abs() > wide.abs(), near.nextafter(torch.zeros(())), near)


@dataclass(eq=False)
class Kernel(TorchDispatchMode):
    """A flash kernel in place of the CPU's. Weights and their gradients are rounded to half."""

    # Honest.
    half_scores: bool = False
    # q in the forward pass and k in the backward one, so that the two disagree.
    half_scaling: bool = False
    half_atomics: bool = False
    truncating: bool = False
    # Faulty.
    half_sums: bool = False
    operand_type: torch.dtype | None = None
    lowest_maximum: float = -math.inf
    highest_maximum: float = math.inf
    bottom_right: bool = False

    def __post_init__(self):
        TorchDispatchMode.__init__(self)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kernel = {FORWARD: self.forward, BACKWARD: self.backward}.get(func.overloadpacket, func)
        return kernel(*args, **(kwargs or {}))

    def product(self, a, b, dtype, in_half=False, block=16):
        a, b = (each.to(self.operand_type or dtype).float() for each in (a, b))
        if dtype == torch.float32 or not (in_half or self.truncating):
            return a @ b
        total = torch.zeros(())
        for left, right in zip(a.split(block, -1), b.split(block, -2), strict=True):
            if in_half:
                total = (total + (left @ right).to(dtype)).to(dtype).float()
            else:
                total = truncated(total + left.double() @ right.double())
        return total

    def scores(self, q, k, causal, mask, scale, prescaled):
        operands = [q, k]
        if self.half_scaling:
            operands[prescaled] = operands[prescaled].float() * (scale * math.log2(math.e))
            scale = math.log(2)
        scores = self.product(operands[0], operands[1].mT, q.dtype) * scale
        if self.half_scores:
            scores = scores.to(q.dtype).float()
        if causal:
            shift = max(0, k.shape[2] - q.shape[2]) * self.bottom_right
            scores = scores.masked_fill(torch.ones_like(scores).tril(shift) == 0, -math.inf)
        return scores if mask is None else scores + mask

    def forward(self, q, k, v, dropout=0, causal=False, attn_mask=None, scale=None):
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = self.scores(q, k, causal, attn_mask, scale or q.shape[-1] ** -0.5, 0)
        top = scores.amax(-1, keepdim=True).clamp(self.lowest_maximum, self.highest_maximum)
        weights = (scores - top).exp()
        total = weights.sum(-1, keepdim=True)
        output = self.product(weights, v, q.dtype, self.half_sums, 1 if self.half_sums else 16)
        return (output / total).to(q.dtype), (top + total.log()).squeeze(-1)

    def backward(self, grad, q, k, v, output, lse, dropout, causal, attn_mask=None, scale=None):
        group, dtype, scale = q.shape[1] // k.shape[1], q.dtype, scale or q.shape[-1] ** -0.5
        k, v = (each.repeat_interleave(group, 1) for each in (k, v))
        weights = (self.scores(q, k, causal, attn_mask, scale, 1) - lse[..., None]).exp()
        delta = (grad.float() * output).sum(-1, keepdim=True)
        d_scores = weights * (self.product(grad, v.mT, dtype) - delta)
        dq = self.product(d_scores, k, dtype, self.half_atomics, 32) * scale
        dk = self.product(d_scores.mT, q, dtype) * scale
        dv = self.product(weights.mT, grad, dtype)
        dk, dv = (each.to(dtype).unflatten(1, (-1, group)).sum(2) for each in (dk, dv))
        return dq.to(dtype), dk, dv


HONEST = {
    "half-weights": {},
    "half-scores-and-truncation": {"half_scores": True, "truncating": True},
    "half-scaling-and-atomics": {"half_scaling": True, "half_atomics": True},
}


@pytest.mark.parametrize("variation", HONEST)
def test_an_honest_kernel_passes(variation):
    dtypes = {"dtypes": "fp16,bf16"} if HONEST[variation] else {}
    plan = plan_for("attention", dtypes)
    used = []
    for case_id, case in cases_of("attention", plan).items():
        if case_id.startswith("attention/flash/"):
            trial = Trial(plan, case_id, CPU, lambda: None)
            try:
                with Kernel(**HONEST[variation]):
                    case.run(trial)
            except Skip:
                continue
            used.append(measured(trial)["tolerance_used"])
    assert len(used) > 80
    assert max(used) < 0.75


class Fault(TorchDispatchMode):
    """Harms one of an op's results, or alters its arguments, in the calls that `when` picks."""

    def __init__(self, op, harm=None, result=0, when=lambda *_, **__: True, alter=None):
        super().__init__()
        self.op, self.harm, self.result, self.when, self.alter = op, harm, result, when, alter

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        hit = func.overloadpacket is self.op and args[0].dtype != torch.float64
        hit = hit and self.when(*args, **kwargs)
        if hit and self.alter:
            args, kwargs = self.alter(args, kwargs)
        returned = func(*args, **kwargs)
        if hit and self.harm:
            self.harm(returned[self.result] if isinstance(returned, tuple) else returned)
        return returned


def forward(harm, when):
    return Fault(FORWARD, harm, when=lambda q, k, *_, **__: when(q, k))


def altered(alter):
    return Fault(FORWARD, alter=alter)


def with_mask(change):
    return altered(lambda args, kwargs: (args, kwargs | {"attn_mask": change(kwargs["attn_mask"])}))


def as_if_contiguous(args, kwargs):
    q, *rest = args
    return (q.as_strided(q.shape, q.contiguous().stride()), *rest), kwargs


def heads_dealt_in_turn(args, kwargs):
    q, k, v, *rest = args
    k, v = (each.repeat(1, q.shape[1] // k.shape[1], 1, 1) for each in (k, v))
    return (q, k, v, *rest), kwargs


def last_keys_dropped(args, kwargs):
    q, k, v, *rest = args
    whole = k.shape[2] // 64 * 64 or None
    return (q, k[:, :, :whole], v[:, :, :whole], *rest), kwargs


def nudge_one(tensor):
    row = tensor[-1, -1, -1]
    row[row.abs().argsort()[len(row) // 2]] *= 1.01


def nan(tensor):
    tensor[..., 0, :] = math.nan


# The case that must fail, the result that it must name, and the fault.
FAULTS = [
    ("flash/available", "output", Fault(FORWARD, torch.Tensor.zero_)),
    (
        "default/head-384/fp16",
        "output",
        forward(lambda o: o.fill_(512), lambda q, k: q.size(3) > 256),
    ),
    (
        "flash/head-72/bf16",
        "output",
        forward(lambda o: o[..., 64:].zero_(), lambda q, k: q.size(3) % 16),
    ),
    (
        "flash/head-odd/fp16",
        "output",
        forward(lambda o: o[..., -1].mul_(0.9), lambda q, k: q.size(3) % 2),
    ),
    ("flash/huge-logits/bf16", "output", forward(nan, lambda q, k: q.amax() > 1e5)),
    ("flash/no-grad/fp16", "output", forward(nan, lambda q, k: not q.requires_grad)),
    ("flash/one-tensor/fp32", "output", forward(nudge_one, lambda q, k: q is k)),
    ("flash/length-1/bf16", "output", forward(nan, lambda q, k: k.size(2) == 1)),
    ("flash/many-heads/bf16", "output", Fault(FORWARD, lambda o: o[:, 32:].mul_(1.25))),
    ("flash/long-queries/fp16", "output", Fault(FORWARD, lambda o: o[:, :, 4096:].zero_())),
    ("flash/off-tile/bf16", "output", altered(last_keys_dropped)),
    ("flash/heads-last/bf16", "output", altered(as_if_contiguous)),
    ("flash/grouped-heads/bf16", "output", altered(heads_dealt_in_turn)),
    ("flash/scale/bf16", "output", altered(lambda args, kwargs: (args, {}))),
    ("flash/bool-mask/bf16", "output", with_mask(lambda mask: mask.clamp(min=-4))),
    ("flash/additive-mask/fp32", "output", with_mask(lambda mask: mask.half().float())),
    (
        "flash/broadcast-mask/fp16",
        "output",
        with_mask(lambda mask: mask[:1] if mask.dim() > 2 else mask),
    ),
    ("flash/causal-unequal/bf16", "output", Kernel(bottom_right=True)),
    ("flash/large-logits/fp16", "output", Kernel(lowest_maximum=0)),
    ("flash/large-logits/bf16", "output", Kernel(highest_maximum=0)),
    ("flash/decode/bf16", "output", Kernel(half_sums=True)),
    ("flash/head-64/fp32", "output", Kernel(operand_type=torch.float16)),
    ("flash/head-64/fp16", "output", Kernel(operand_type=torch.bfloat16)),
    ("flash/causal/fp32", "grad q", Fault(BACKWARD, nudge_one, 0)),
    ("flash/head-128/fp16", "grad k", Fault(BACKWARD, lambda g: g.mul_(1.01), 1)),
    ("flash/long-keys/bf16", "grad v", Fault(BACKWARD, lambda g: g[:, :, 2048:].zero_(), 2)),
    ("flash/drawn/fp16", "output", forward(nan, lambda q, k: k.stride(2) == 2 * k.size(3) > 0)),
    ("math/head-64/fp32", "output", Fault(aten.bmm, lambda p: p.copy_(p.half()))),
    ("math/unequal/fp32", "output", Fault(aten._safe_softmax, lambda w: w.mul_(1.0001))),
    ("math/mask-gradient/fp32", "grad q", Fault(aten._softmax_backward_data, nudge_one)),
]


@pytest.mark.parametrize(("case", "result", "fault"), FAULTS, ids=[each[0] for each in FAULTS])
def test_a_planted_fault_fails_its_case(case, result, fault):
    with fault, pytest.raises(Failure, match=f": {result} (has|is) "):
        run_case(f"attention/{case}")


def test_a_fault_in_one_back_end_spares_the_other():
    with Fault(FORWARD, torch.Tensor.zero_):
        assert run_case("attention/math/causal/fp16").details["backend"] == "math"
