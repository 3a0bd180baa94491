"""The `soak` check: the same work for a given time, which must keep giving the same answer."""

import math
import time
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

from apufleet_checks.cases import Case, Plan, Trial, Untestable
from apufleet_checks.judging.inputs import Input, normal
from apufleet_checks.judging.problems import Problem
from apufleet_checks.repeats import repeat

_BURST_CALLS = 300
# Each is two sums, so a fault that strikes once in 500 escapes once in 20,000 runs.
_SUM_CALLS = 2500
_FEWEST_CALLS = 10


def cases(plan: Plan) -> Iterator[Case]:
    yield Case("burst", partial(_burst, _softmax(4, 512), plan.params["dtypes"][0]), brief=True)
    timed = {
        f"{name}/{dtype}": (problem, dtype)
        for name, problem in _workloads(plan).items()
        for dtype in plan.params["dtypes"]
    }
    for name, (problem, dtype) in timed.items():
        yield Case(name, partial(_soak, problem, dtype, set(timed)))


def burst_cases(plan: Plan) -> Iterator[Case]:
    """A few hundred calls of each workload, small enough for every run of `numerics`."""
    workloads = {
        "gemm": _gemm(*plan.sized((128, 2048, 2048), (8, 128, 32))),
        "norm": _norm(*plan.sized((128, 4096), (4, 512))),
        "softmax": _softmax(*plan.sized((16, 32_000), (4, 512))),
        "attention": _attention(*plan.sized((8, 256, 128), (1, 16, 16))),
        "convolution": _convolution(*plan.sized((64, 32), (2, 8))),
    }
    for name, problem in workloads.items():
        for dtype in plan.params["dtypes"]:
            brief = (name, dtype) == ("gemm", plan.params["dtypes"][0])
            yield Case(f"burst/{name}/{dtype}", partial(_burst, problem, dtype), brief)
    for name, problem in _reductions(plan).items():
        for dtype in plan.params["dtypes"]:
            calls = (
                _SUM_CALLS
                if (name, dtype) == ("sum", "fp32")
                else plan.sized(_SUM_CALLS, _BURST_CALLS)
            )
            yield Case(f"burst/{name}/{dtype}", partial(_burst, problem, dtype, calls=calls))


def _burst(problem: Problem, dtype: str, trial: Trial, calls: int = _BURST_CALLS) -> None:
    repeat(trial, problem, dtype, calls)


def _soak(problem: Problem, dtype: str, timed: set[str], trial: Trial) -> None:
    plan = trial.plan
    asked = plan.params["duration"]
    # With several GPUs, each has only its share of the time limit.
    if not plan.open_ended and asked > plan.time_limit:
        raise Untestable(f"{asked:g} s on each GPU do not fit in --timeout; give a longer one")
    sharing = len(timed.intersection(plan.selected or timed))
    repeat(trial, problem, dtype, _FEWEST_CALLS, time.monotonic() + asked / sharing)


def _workloads(plan: Plan) -> dict[str, Problem]:
    """On a GPU, the shapes of a 7B model's layers."""
    return {
        "gemm-prefill": _gemm(*plan.sized((512, 4096, 4096), (32, 256, 64))),
        "gemm-decode": _gemm(*plan.sized((1, 4096, 11_008), (1, 4096, 64))),
        "norm": _norm(*plan.sized((512, 4096), (8, 4096))),
        "softmax": _softmax(*plan.sized((64, 32_000), (2, 32_000))),
        "attention": _attention(*plan.sized((32, 512, 128), (2, 48, 32))),
        "convolution": _convolution(*plan.sized((128, 64), (8, 12))),
        "copy": _copy(*plan.sized((4096, 2048), (256, 128))),
        **_reductions(plan),
    }


def _reductions(plan: Plan) -> dict[str, Problem]:
    """Long enough that a GPU joins the sums of many blocks, which is where races have been."""
    return {
        "sum": _sums(plan.sized((1024, 1027), (65, 1027)), None),
        "column-sums": _sums(plan.sized((32_771, 32), (515, 8)), 0),
    }


def _sums(shape: tuple[int, int], dim: int | None) -> Problem:
    """Of two tensors in turn, or a partial sum left over from the last call would be right."""
    return Problem(
        "sum" if dim is None else f"sum over dim {dim}",
        dict.fromkeys("xy", Input(shape)),
        lambda x, y: torch.stack([x.sum(dim), y.sum(dim)]),
        length=math.prod(shape) if dim is None else shape[dim],
        backward=False,
    )


def _gemm(tokens: int, width: int, outputs: int) -> Problem:
    return Problem(
        "mm",
        {"x": Input((tokens, width)), "weight": Input((outputs, width), normal(width**-0.5))},
        lambda x, weight: x @ weight.T,
        length=width,
        matrix_units=True,
        even=True,
        scratch=tokens * outputs,
        backward=False,
    )


def _norm(tokens: int, width: int) -> Problem:
    return Problem(
        "layer_norm",
        {"x": Input((tokens, width)), "weight": Input((width,)), "bias": Input((width,))},
        lambda x, weight, bias: functional.layer_norm(x, (width,), weight, bias),
        length=width,
        backward=False,
    )


def _softmax(tokens: int, width: int) -> Problem:
    inputs = {"x": Input((tokens, width))}
    return Problem("softmax", inputs, lambda x: x.softmax(-1), length=width, backward=False)


def _attention(heads: int, tokens: int, size: int) -> Problem:
    return Problem(
        "scaled_dot_product_attention",
        dict.fromkeys("qkv", Input((1, heads, tokens, size))),
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, scale=size**-0.5),
        reference=lambda q, k, v: (q @ k.mT * size**-0.5).softmax(-1) @ v,
        length=max(tokens, size),
        # Fused kernels round the scaled queries and the weights as well as the output.
        half_roundings=2,
        matrix_units=True,
        scratch=heads * tokens**2,
        backward=False,
    )


def _convolution(channels: int, side: int) -> Problem:
    terms = 9 * channels
    weight = Input((channels, channels, 3, 3), normal(terms**-0.5))
    return Problem(
        "conv2d",
        {"x": Input((1, channels, side, side)), "weight": weight},
        lambda x, weight: functional.conv2d(x, weight, padding=1),
        length=terms,
        # Winograd's transforms amplify rounding errors.
        half_roundings=8,
        fp32_roundings=128,
        matrix_units=True,
        backward=False,
    )


def _copy(rows: int, columns: int) -> Problem:
    return Problem(
        "transposing copy",
        {"x": Input((rows, columns))},
        lambda x: x.mT.clone(memory_format=torch.contiguous_format).clone(),
        exact=True,
        backward=False,
    )
