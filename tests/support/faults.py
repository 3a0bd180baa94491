"""Faults to plant under the unmodified checks, and honest variations that must not be blamed."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from apufleet_checks import devices
from apufleet_checks.cases import Failure, Skip, Trial
from apufleet_checks.patterns import matches
from tests.support.trials import cases_of, plan_for

HALVES = (torch.float16, torch.bfloat16)


class Kernel(TorchDispatchMode):
    """Replaces some ops, in every type but float64, with `instead(real, *args, **kwargs)`."""

    def __init__(self, ops, instead):
        super().__init__()
        self.ops, self.instead = ops.split(), instead

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket.__name__ in self.ops:
            tensors = (each for each in tree_leaves(args) if isinstance(each, torch.Tensor))
            if all(tensor.dtype != torch.float64 for tensor in tensors):
                return self.instead(func, *args, **kwargs)
        return func(*args, **kwargs)


def damage(ops, harm, when=lambda *_: True, result=None):
    """Run the real kernel, and then `harm(output)` if `when(*args)`. `result` picks of several."""

    def instead(real, *args, **kwargs):
        returned = real(*args, **kwargs)
        output = returned if result is None else returned[result]
        if output is not None and output.numel() and when(*args):
            harm(output)
        return returned

    return Kernel(ops, instead)


def run_cases(check, patterns=(), seed=1, stop_at_failure=False, **plan_options):
    """Return the failures by case id, and the trials of the cases that passed."""
    plan = plan_for(check, seed=seed, **plan_options)
    failures, passed = {}, {}
    for case_id, case in cases_of(check, plan).items():
        if not matches(case_id, patterns):
            continue
        trial = Trial(plan, case_id, devices.CPU, lambda: None)
        devices.seed_all(trial.seed, devices.CPU)
        try:
            case.run(trial)
            passed[case_id] = trial
        except Skip:
            pass
        except Failure as failure:
            failures[case_id] = (str(failure), trial.details)
            if stop_at_failure:
                break
    return failures, passed


def summed_in_blocks(a, b, block, rounded):
    """a @ b, with `rounded` applied to the running float64 sum after each block of terms."""
    total = a.new_zeros((*a.shape[:-1], b.shape[-1]), dtype=torch.float64)
    for start in range(0, a.shape[-1], block):
        part = a[..., start : start + block].double() @ b[..., start : start + block, :].double()
        total = rounded(total + part).double()
    return total


def products(multiply, only=None):
    """Every kind of matrix product through `multiply(a, b)`, which returns float64."""

    def instead(real, *args, **kwargs):
        *bias, a, b = args
        if kwargs or (only and a.dtype not in only):
            return real(*args, **kwargs)
        return (multiply(a, b) + (bias[0].double() if bias else 0)).to(a.dtype)

    return Kernel("mm addmm bmm", instead)


def truncated(values, bits=24):
    """Toward zero, to this many significant bits."""
    fraction, exponent = values.double().frexp()
    return torch.ldexp((fraction * 2**bits).trunc(), exponent - bits)


def with_bits(values, bits):
    """To nearest."""
    fraction, exponent = values.double().frexp()
    return torch.ldexp((fraction * 2**bits).round(), exponent - bits).to(values.dtype)
