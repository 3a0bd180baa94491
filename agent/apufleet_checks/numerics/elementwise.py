"""Activations and elementwise mathematics."""

import dataclasses
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.inputs import (
    Input,
    Layout,
    Shape,
    Values,
    away_from,
    integers,
    normal,
    uniform,
)
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import in_each_dtype, in_one_dtype
from apufleet_checks.numerics.shapes import draw_layout, draw_rows


class Op(NamedTuple):
    function: Callable[..., torch.Tensor]
    # One for each argument.
    usual: tuple[Values, ...] = (normal(2),)
    # Large magnitudes, where a naive formula overflows. Results stay within fp16's range.
    large: tuple[Values, ...] = (normal(100),)
    exact: bool = False
    # Whether it is common enough to be tried on a million elements, on the CPU too.
    common: bool = False
    fp32_roundings: float = 8


def _of(
    function: Callable[..., torch.Tensor],
    *usual: Values,
    large: Values,
) -> Op:
    return Op(function, usual, (large, *usual[1:]))


_N, _POSITIVE, _LARGE_POSITIVE = normal(2), uniform(0.25, 4), uniform(100, 60_000)


def _kinked(function: Callable[..., torch.Tensor], *kinks: float, exact: bool = False) -> Op:
    return Op(function, (away_from(*kinks, scale=2),), (away_from(*kinks, scale=100),), exact)


def _binary(function: Callable[..., torch.Tensor], exact: bool = False, common: bool = False) -> Op:
    return Op(function, (_N, _N), (normal(40), normal(40)), exact, common)


OPS = {
    "gelu": Op(functional.gelu, common=True),
    # Its gradient has 1 - tanh², and multiplies what that loses by up to 17.
    "gelu-tanh": Op(partial(functional.gelu, approximate="tanh"), fp32_roundings=32),
    "silu": Op(functional.silu, common=True),
    "sigmoid": Op(torch.sigmoid),
    "tanh": Op(torch.tanh),
    "mish": Op(functional.mish),
    "softplus": Op(functional.softplus),
    "log-sigmoid": Op(functional.logsigmoid),
    "relu": _kinked(torch.relu, 0, exact=True)._replace(common=True),
    "leaky-relu": _kinked(partial(functional.leaky_relu, negative_slope=0.125), 0),
    "elu": _kinked(functional.elu, 0),
    "hardswish": _kinked(functional.hardswish, -3, 3),
    "hardsigmoid": _kinked(functional.hardsigmoid, -3, 3),
    "hardtanh": _kinked(functional.hardtanh, -1, 1, exact=True),
    "clamp": _kinked(lambda x: x.clamp(-1, 2), -1, 2, exact=True),
    "abs": _kinked(torch.abs, 0, exact=True),
    "neg": Op(torch.neg, exact=True),
    "sign": Op(torch.sign, exact=True),
    "floor": Op(torch.floor, exact=True),
    "ceil": Op(torch.ceil, exact=True),
    "round": Op(torch.round, exact=True),
    "exp": _of(torch.exp, uniform(-2, 2), large=uniform(5, 9)),
    "exp2": _of(torch.exp2, uniform(-2, 2), large=uniform(8, 13)),
    "expm1": _of(torch.expm1, uniform(-0.5, 0.5), large=uniform(5, 9)),
    "log": _of(torch.log, _POSITIVE, large=_LARGE_POSITIVE),
    "log2": _of(torch.log2, _POSITIVE, large=_LARGE_POSITIVE),
    "log1p": _of(torch.log1p, uniform(-0.5, 0.5), large=_LARGE_POSITIVE),
    "sqrt": _of(torch.sqrt, _POSITIVE, large=_LARGE_POSITIVE),
    "rsqrt": _of(torch.rsqrt, _POSITIVE, large=uniform(50, 500)),
    "reciprocal": _of(torch.reciprocal, _POSITIVE, large=uniform(20, 100)),
    "erf": Op(torch.erf),
    # Rotary embeddings take these of angles in the tens of thousands.
    "sin": _of(torch.sin, _N, large=uniform(-60_000, 60_000)),
    "cos": _of(torch.cos, _N, large=uniform(-60_000, 60_000)),
    "atan": _of(torch.atan, _N, large=normal(30)),
    "square": _of(lambda x: x**2, _N, large=normal(30)),
    "power": _of(lambda x: x**1.5, _POSITIVE, large=uniform(100, 1000)),
    "scalars": Op(lambda x: (1 - x * 0.3) / 7 + 2),
    "add": _binary(torch.add, common=True),
    "add-scaled": _binary(partial(torch.add, alpha=-0.75)),
    "sub": _binary(torch.sub),
    "mul": _binary(torch.mul, common=True),
    "div": _of(torch.div, _N, _POSITIVE, large=normal(100)),
    "pow": Op(torch.pow, (_POSITIVE, uniform(-1, 2)), (uniform(10, 100), uniform(0, 1.5))),
    "in-place": _binary(lambda x, y: x.clone().mul_(y).add_(y).div_(3).sub_(x)),
    "activations-in-place": _kinked(
        lambda x: functional.silu(x.clone(), inplace=True) + x.clone().relu_(), 0
    ),
    "lerp": _binary(lambda x, y: torch.lerp(x, y, 0.25)),
    "addcmul": Op(partial(torch.addcmul, value=0.5), (_N,) * 3, (normal(40),) * 3),
    "addcdiv": _of(partial(torch.addcdiv, value=0.5), _N, _N, _POSITIVE, large=normal(100)),
    "maximum": _binary(torch.maximum, exact=True),
    "minimum": _binary(torch.minimum, exact=True),
    "where": _binary(lambda x, y: torch.where(x > y, y, x), exact=True),
    "compare": _binary(
        lambda x, y: torch.stack([x < y, x <= y, x >= y, x.round() == y.round(), x != y]),
        exact=True,
    ),
}

# Also tried on a million elements, but in fp32 alone.
_FREQUENT = [
    "sigmoid",
    "tanh",
    "exp",
    "log",
    "sqrt",
    "rsqrt",
    "erf",
    "sin",
    "cos",
    "square",
    "sub",
    "div",
    "where",
    "clamp",
    "addcmul",
]


def _problem(
    name: str, shape: Shape, layout: Layout = "contiguous", large: bool = False
) -> Problem:
    """Only the first argument takes the layout, so that mixed layouts are covered."""
    op = OPS[name]
    values = op.large if large else op.usual
    inputs = {
        argument: Input(shape, each, layout if argument == "x" else "contiguous")
        for argument, each in zip("xyz", values, strict=False)
    }
    # A gradient is often several kernels, each of which rounds.
    return Problem(
        name,
        inputs,
        lambda **given: op.function(*given.values()),
        exact=op.exact,
        half_roundings=1.5,
        fp32_roundings=op.fp32_roundings,
    )


def _single(name: str) -> Problem:
    """One element has no neighbours to set its scale, so it keeps out of a function's flat tail."""
    problem = _problem(name, (1,))
    inputs = dict.fromkeys(problem.inputs, Input((1,), uniform(0.5, 1.5)))
    return dataclasses.replace(problem, inputs=inputs)


def _broadcast(name: str, shape: Shape, other: Shape) -> Problem:
    inputs = {"x": Input(shape), "y": Input(other, OPS[name].usual[1])}
    length = {"grad y": max(shape) ** 2}
    return dataclasses.replace(_problem(name, shape), inputs=inputs, length=length)


def _rotary() -> Problem:
    """As complex numbers, in fp32 at the least, which is how Llama's own code does it."""

    def compute(x: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        pairs = torch.view_as_complex(x.to(wide)) * torch.view_as_complex(turn.to(wide))
        return torch.view_as_real(pairs).to(x.dtype)

    inputs = {"x": Input((3, 33, 32, 2)), "turn": Input((33, 32, 2), grad=False)}
    return Problem("complex mul", inputs, compute, length=2)


def _integer_arithmetic() -> Problem:
    def compute(x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"x // y": x // y, "x % y": x % y, "x * y - x": x * y - x}

    inputs = {
        "x": Input((37, 131), integers(2**33, -(2**33))),
        "y": Input((131,), integers(999, 1)),
    }
    return Problem(
        "integers", inputs, compute, lambda x, y: compute(x.double(), y.double()), exact=True
    )


def _drawn(plan: Plan, rng: random.Random) -> Iterator[Problem]:
    for name in rng.sample(sorted(OPS), 6):
        rows, width = draw_rows(rng, plan.sized(1 << 22, 1 << 15))
        # Enough elements that some lie outside the function's flat tail.
        yield _problem(name, (max(rows, 1 + 32 // width), width), draw_layout(rng))


def cases(plan: Plan) -> Iterator[Case]:
    # Past 2^20 elements, with a tail that no vector fills.
    million = (plan.sized(2051, 1025), 1027)
    for name, op in OPS.items():
        problems = [
            _problem(name, plan.sized((257, 1027), (37, 131))),
            _problem(name, plan.sized((256, 512), (16, 64)), "transposed", large=True),
        ]
        if plan.on_gpu:
            problems += [
                _problem(name, (129, 260), layout) for layout in ("strided", "padded", "misaligned")
            ]
        else:
            problems += [_problem(name, (3, 65), layout) for layout in ("strided", "misaligned")]
        yield from in_each_dtype(plan, name, problems, brief=name in ("gelu", "add"))
        large = dataclasses.replace(_problem(name, million), backward=plan.on_gpu, even=True)
        if op.common:
            for dtype in plan.params["dtypes"]:
                whole = dataclasses.replace(large, backward=plan.on_gpu or dtype == "fp32")
                yield in_one_dtype(f"{name}-large", [whole, _single(name)], dtype)
        elif name in _FREQUENT and "fp32" in plan.params["dtypes"]:
            yield in_one_dtype(f"{name}-large", [large], "fp32")
    shape = plan.sized((8, 130, 520), (4, 33, 70))
    others = [shape[-1:], (shape[1], 1), (shape[0], 1, 1), ()]
    for name in ("add", "mul", "div"):
        problems = [_broadcast(name, shape, other) for other in others]
        yield from in_each_dtype(plan, f"{name}-broadcast", problems)
    images = [_problem(name, (2, 24, 9, 7), "channels_last") for name in ("relu", "silu", "add")]
    yield from in_each_dtype(plan, "channels-last", images)
    glu = Problem("glu", {"x": Input((33, 260))}, lambda x: functional.glu(x), half_roundings=1.5)
    yield from in_each_dtype(plan, "glu", [glu])
    yield from in_each_dtype(plan, "rotary", [_rotary()])
    if "fp32" in plan.params["dtypes"]:
        yield in_one_dtype("integers", [_integer_arithmetic()], "fp32")
    yield from in_each_dtype(plan, "drawn", partial(_drawn, plan))
