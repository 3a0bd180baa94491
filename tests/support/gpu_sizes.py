"""Runs a check at a GPU's sizes on the CPU's kernels, and times its float64 references.

    python gpu_sizes.py CHECK [PATTERN]...

It prints one JSON object a case. It imports only `apufleet_checks`, which PYTHONPATH may take from
an earlier release. With REFERENCES_ONLY=1 the kernels under test are left out.
"""

import contextlib
import importlib
import json
import os
import sys
import time

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from apufleet_checks import devices
from apufleet_checks.attention import backends
from apufleet_checks.cases import Plan, Skip, Trial
from apufleet_checks.judging import verdicts
from apufleet_checks.judging.runs import Run
from apufleet_checks.patterns import matches

PARAMS = {
    "dtypes": ["fp32", "fp16", "bf16"],
    # ROCm has no cuDNN.
    "backends": ["flash", "efficient", "math"],
    "huge": 9 << 30,
}
PRODUCTS = ("mm", "addmm", "bmm", "convolution", "convolution_backward")
spent = {"references": 0.0}


def as_on_rocm(self, q, k, v, **options):
    """The CPU's attention, behind back ends that take and decline what ROCm's do."""
    masked, unequal = options["attn_mask"] is not None, q.shape[-2] != k.shape[-2]
    fusable = all(each.dim() == 4 and each.stride(-1) == 1 for each in (q, k, v))
    simple = not masked and not (unequal and options.get("is_causal"))
    takes = {
        "flash": fusable and simple and q.dtype != torch.float32 and q.shape[-1] == v.shape[-1],
        "efficient": fusable and q.shape[-1] % 8 == 0 and not options.get("enable_gqa"),
        "math": True,
    }
    if not (chosen := [name for name in self.permitted or takes if takes[name]]):
        raise backends.Declined("torch declines")
    self.ran.append(chosen[0])
    if os.environ.get("REFERENCES_ONLY"):
        return None
    if chosen[0] != "math":
        return functional.scaled_dot_product_attention(q, k, v, **options)
    with backends.only("math"):
        return functional.scaled_dot_product_attention(q, k, v, **options)


def needs_widening(name, tensors):
    if name.startswith("native_layer_norm") and tensors[0].numel() < 1 << 27:
        # The CPU's kernel sums the rows' gradients in the half type, and a GPU's is held to more.
        return True
    # A CPU would take an hour over these in a half type. An fp32 copy of a huge one would not fit.
    return name in PRODUCTS and 1 << 18 <= max(map(torch.numel, tensors)) < 1 << 27


class Widened(TorchDispatchMode):
    """Sends a few half-precision ops through the CPU's fp32 kernel, and rounds the result."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, tensors = func.overloadpacket.__name__, [a for a in args if torch.is_tensor(a)]
        if not needs_widening(name, tensors) or tensors[0].itemsize != 2:
            return func(*args, **(kwargs or {}))
        returned = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **(kwargs or {}))
        if name == "native_layer_norm":
            # A GPU keeps the statistics in fp32.
            return returned[0].to(tensors[0].dtype), *returned[1:]
        return tree_map_only(torch.Tensor, lambda out: out.to(tensors[0].dtype), returned)


def widened(function):
    def wrapped(*args):
        with Widened():
            return function(*args)

    return wrapped


def timed(function):
    def wrapped(*args, **kwargs):
        started = time.process_time()
        try:
            return function(*args, **kwargs)
        finally:
            spent["references"] += time.process_time() - started

    return wrapped


def reference_only(trial, run, dtype):
    if run.problem.op.startswith("scaled_dot_product_attention"):
        # A back end that declines costs no reference. One that does not returns None here.
        with contextlib.suppress(AttributeError):
            run.problem.compute(**run.inputs_on(devices.CPU))
    run.expectations()
    return 0.0, 0.0, None


def main(check, patterns):
    torch.set_num_threads(1)
    backends.Dispatch.__call__ = as_on_rocm
    # Release 0.1.0 has only the public method.
    for name in ("_repeats", "_expectations") if hasattr(Run, "estimates") else ("expectations",):
        setattr(Run, name, timed(getattr(Run, name)))
    if os.environ.get("REFERENCES_ONLY"):
        verdicts._solve = reference_only
    Run.on = widened(Run.on)
    plan = Plan(PARAMS, on_gpu=True, seed=int(os.environ.get("SEED", "1")))
    for case in importlib.import_module(f"apufleet_checks.{check}").cases(plan):
        case_id = f"{check}/{case.name}"
        if not matches(case_id, patterns) or case.name == "support":
            continue
        trial = Trial(plan, case_id, devices.CPU, lambda: None)
        devices.seed_all(trial.seed, devices.CPU)
        spent["references"], started, verdict, message = 0.0, time.process_time(), "pass", ""
        try:
            case.run(trial)
        except Exception as error:
            verdict, message = "skip" if isinstance(error, Skip) else "fail", repr(error)
        used = {each["name"]: each["value"] for each in trial.measurements}.get("tolerance_used", 0)
        line = {"id": case_id, "verdict": verdict, "message": message, "used": used, **spent}
        print(json.dumps(line | {"seconds": time.process_time() - started}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
