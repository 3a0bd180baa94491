"""Conversions between types, which must round to nearest, with ties to even."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from apufleet_checks.cases import Case, Plan
from apufleet_checks.devices import DTYPES
from apufleet_checks.judging.inputs import Input, Layout, Shape, integers, normal, uniform
from apufleet_checks.judging.problems import Outputs, Problem
from apufleet_checks.judging.verdicts import in_each_dtype, in_one_dtype
from apufleet_checks.numerics.shapes import draw_layout, draw_rows

_TARGETS = {**DTYPES, "fp8-e4m3": torch.float8_e4m3fn, "fp8-e5m2": torch.float8_e5m2}
_AWKWARD = (
    *(0.0, math.inf, -math.inf, math.nan),
    # Halfway between two numbers of fp16, and of bf16.
    *(1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8),
    # At fp16's overflow, and among its subnormals.
    *(65504.0, 65519.0, 65520.0, -1e6, 2**-24, 2**-25, 3 * 2**-25),
)


def _any_magnitude(shape: Shape, generator: torch.Generator) -> torch.Tensor:
    values = (
        normal()(shape, generator).double() * uniform(-24, 16)(shape, generator).double().exp2()
    )
    awkward = torch.tensor(_AWKWARD, dtype=torch.float64)[: values.numel()]
    values.view(-1)[: len(awkward)] = awkward
    return values


def _rounded(x: torch.Tensor, target: torch.dtype) -> torch.Tensor:
    """By arithmetic, so that the reference owes nothing to a cast."""
    info = torch.finfo(target)
    exponent = x.abs().clamp(info.tiny, info.max).frexp().exponent.double() - 1
    spacing = exponent.exp2() * info.eps
    nearest = (x / spacing).round() * spacing
    return torch.where(nearest.abs() > info.max, nearest * math.inf, nearest)


def _to_float(name: str, shape: Shape, layout: Layout = "contiguous") -> Problem:
    target = _TARGETS[name]
    # What fp8 does past its range differs among versions of torch.
    values = _any_magnitude if name in DTYPES else normal(20)
    return Problem(
        f"to {name}",
        {"x": Input(shape, values, layout)},
        lambda x: x.to(target, copy=True) if name in DTYPES else x.to(target).float(),
        reference=lambda x: _rounded(x, target),
        exact=True,
        backward=False,
    )


def _integers() -> Iterator[Problem]:
    kinds = {"int8": torch.int8, "int32": torch.int32, "int64": torch.int64}
    x = Input((37, 131), uniform(-120, 120), grad=False)
    yield Problem(
        "to integers",
        {"x": x},
        lambda x: {name: x.to(kind) for name, kind in kinds.items()},
        reference=lambda x: dict.fromkeys(kinds, x.trunc()),
        exact=True,
    )
    yield Problem(
        "from integers",
        {"x": x, "n": Input((37, 131), integers(128, -128))},
        lambda x, n: {name: n.to(kind).to(x.dtype) for name, kind in kinds.items()},
        reference=lambda x, n: dict.fromkeys(kinds, n.double()),
        exact=True,
    )

    def unpack(x: torch.Tensor, packed: torch.Tensor) -> Outputs:
        # How 4-bit weights are widened.
        nibbles = packed.to(torch.uint8)
        return {"low": (nibbles & 15).to(x.dtype) - 8, "high": (nibbles >> 4).to(x.dtype) - 8}

    yield Problem(
        "from nibbles",
        {"x": x, "packed": Input((37, 131), integers(256))},
        unpack,
        reference=lambda x, packed: {
            "low": packed.double() % 16 - 8,
            "high": (packed.double() / 16).floor() - 8,
        },
        exact=True,
    )


def _gradient(name: str) -> Problem:
    return Problem(
        f"to {name} and back",
        {"x": Input((37, 131))},
        lambda x: x.to(DTYPES[name]).to(x.dtype) * 1,
        reference=lambda x: x * 1,
    )


def _drawn(plan: Plan, rng: random.Random) -> Iterator[Problem]:
    for name in DTYPES:
        yield _to_float(name, draw_rows(rng, plan.sized(1 << 22, 1 << 14)), draw_layout(rng))


def cases(plan: Plan) -> Iterator[Case]:
    shape = plan.sized((513, 1027), (67, 259))
    for name in _TARGETS:
        problems = [_to_float(name, shape), _to_float(name, (40, 64), "transposed")]
        problems.append(_to_float(name, (9, 33), "strided"))
        yield from in_each_dtype(plan, f"to-{name}", problems, brief=name == "bf16")
    # In fp32, whose own casts to the half types are the ones that round.
    if "fp32" in plan.params["dtypes"]:
        for name in ("fp16", "bf16"):
            million = replace(_to_float(name, (1025, 1027)), inputs={"x": Input((1025, 1027))})
            yield in_one_dtype(f"to-{name}-large", [million], "fp32")
    yield from in_each_dtype(plan, "integers", _integers())
    yield from in_each_dtype(plan, "gradient", [_gradient("fp32")])
    yield from in_each_dtype(plan, "drawn", partial(_drawn, plan))
