"""Reductions and scans."""

import dataclasses
import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.covering import Axes, Row, covering_cases
from apufleet_checks.judging.inputs import Input, Layout, Shape, Values, away_from, normal, uniform
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import in_each_dtype
from apufleet_checks.numerics.shapes import Sizes, between, draw_sizes, smallest


class Op(NamedTuple):
    # Takes the input and a dimension.
    function: Callable[[torch.Tensor, int], torch.Tensor]
    values: Values = normal()
    exact: bool = False
    backward: bool = True
    # GPUs keep the partial results of these in the input's own type.
    rounds_each_step: bool = False
    # For work on integers, which would otherwise be its own reference.
    reference: Callable[[torch.Tensor, int], torch.Tensor] | None = None


_NEAR_ONE = uniform(0.98, 1.02)
OPS = {
    "sum": Op(torch.sum),
    # With one sign, a half-precision accumulator stops growing.
    "sum-positive": Op(torch.sum, uniform(0, 0.1)),
    "mean": Op(torch.mean, normal(1, 0.5)),
    "var": Op(torch.var),
    # A variance taken as E[x²] - E[x]² cancels here.
    "var-offset": Op(torch.var, normal(2, 100)),
    "std": Op(partial(torch.std, correction=0)),
    "norm": Op(lambda x, dim: torch.linalg.vector_norm(x, dim=dim), normal(30)),
    "norm-1": Op(lambda x, dim: torch.linalg.vector_norm(x, 1, dim), away_from(0, scale=0.05)),
    "logsumexp": Op(torch.logsumexp, normal(1, 3)),
    "amax": Op(torch.amax, normal(1, -9), exact=True, backward=False),
    "amin": Op(torch.amin, normal(1, 9), exact=True, backward=False),
    # Of equal values these give the first, so ties do no harm.
    "argmax": Op(torch.argmax, exact=True),
    "argmin": Op(torch.argmin, exact=True),
    "max": Op(lambda x, dim: x.max(dim).values, exact=True),
    "min": Op(lambda x, dim: x.min(dim).values, exact=True),
    "any-all": Op(
        lambda x, dim: torch.stack([(x > 3).any(dim), (x < 3).all(dim)]),
        exact=True,
        reference=lambda x, dim: torch.stack([x.amax(dim) > 3, x.amax(dim) < 3]),
    ),
    "count": Op(
        lambda x, dim: (x > 0).sum(dim),
        exact=True,
        reference=lambda x, dim: (x > 0).double().sum(dim),
    ),
    "cumsum": Op(torch.cumsum, rounds_each_step=True),
    "cumsum-positive": Op(torch.cumsum, uniform(0, 0.1), rounds_each_step=True),
    "cumsum-integers": Op(
        lambda x, dim: (x > 0).cumsum(dim),
        exact=True,
        reference=lambda x, dim: (x > 0).double().cumsum(dim),
    ),
    "cummax": Op(lambda x, dim: x.cummax(dim).values, exact=True, backward=False),
}
# These overflow or vanish over thousands of terms.
SHORT_OPS = {
    "prod": Op(torch.prod, _NEAR_ONE, rounds_each_step=True),
    "cumprod": Op(torch.cumprod, _NEAR_ONE, rounds_each_step=True),
    "logcumsumexp": Op(torch.logcumsumexp, backward=False, rounds_each_step=True),
}
_AXES: Axes = {
    "op": tuple(OPS),
    "layout": ("contiguous", "transposed", "strided", "padded", "misaligned"),
    # The dimension that is reduced, and those before and after it.
    "length": between(2, 31, 1020, 8200, 65_540),
    "outer": between(1, 2, 31, 66_000),
    "inner": between(1, 2, 31, 4100),
}


def _problem(name: str, shape: Shape, dim: int, layout: Layout = "contiguous") -> Problem:
    op, length = (OPS | SHORT_OPS)[name], shape[dim]
    half_roundings = 1.5
    if op.rounds_each_step:
        # Small terms of one sign are lost whole, not just rounded, once the sum has grown.
        half_roundings += length / 4 if name.endswith("positive") else math.sqrt(length) / 2
    return Problem(
        f"{name} over dim {dim}",
        {"x": Input(shape, op.values, layout)},
        lambda x: op.function(x, dim),
        reference=lambda x: (op.reference or op.function)(x, dim),
        length=length,
        exact=op.exact,
        backward=op.backward,
        half_roundings=half_roundings,
    )


def _whole(
    name: str, function: Callable[..., torch.Tensor], size: int, exact: bool = False
) -> Problem:
    """Over all of a large tensor, which takes a second pass to join the blocks."""
    inputs = {"x": Input((size // 1024, 1024), normal(0.5, 0.02))}
    return Problem(name, inputs, lambda x: function(x), length=size, exact=exact, backward=False)


def _fits(plan: Plan, sizes: Sizes) -> bool:
    return math.prod(sizes.values()) <= plan.sized(1 << 20, 1 << 14)


def _drawn(plan: Plan, row: Row, rng: random.Random) -> Problem:
    sizes = draw_sizes(rng, row, partial(_fits, plan))
    shape = (sizes["outer"], sizes["length"], sizes["inner"])
    return _problem(row["op"], shape if sizes["inner"] > 1 else shape[:2], 1, row["layout"])


def cases(plan: Plan) -> Iterator[Case]:
    few = plan.sized(260, 3)
    for name in OPS:
        problems = [
            _problem(name, (33, 65), 1),
            _problem(name, (few, 8192 + 5), 1),
            _problem(name, (4096 + 3, few), 0),
            _problem(name, (40, 64), 1, "transposed"),
            _problem(name, (6, 5, 7), 1, "strided"),
        ]
        if name in ("sum", "mean", "var", "norm"):
            # Enough long rows to show, in the mean, an accumulator that is only half.
            long = _problem(name, (64, 8192), 1)
            problems.append(dataclasses.replace(long, backward=False, half_roundings=1, even=True))
        yield from in_each_dtype(plan, name, problems, brief=name in ("sum", "cumsum"))
    for name in SHORT_OPS:
        problems = [_problem(name, (33, 65), 1), _problem(name, (130, 40), 0, "strided")]
        yield from in_each_dtype(plan, name, problems)
    size = (1 << 20) + 1024
    whole = [_whole(name, getattr(torch, name), size) for name in ("sum", "mean")]
    whole += [_whole(name, getattr(torch, name), size, exact=True) for name in ("max", "argmin")]
    yield from in_each_dtype(plan, "whole", whole)
    scan = dataclasses.replace(_problem("cumsum", (1025, 1027), 1), backward=plan.on_gpu)
    yield from in_each_dtype(plan, "cumsum-large", [scan])
    tall = [_problem("sum", (plan.sized(600_000, 70_000), 2), dim) for dim in (0, 1)]
    lone = [_problem(name, (40, 1), 1) for name in ("sum", "mean", "max", "cumsum")]
    yield from in_each_dtype(plan, "extreme-shapes", tall + lone)
    yield from covering_cases(
        plan, "reductions", _AXES, partial(_drawn, plan), lambda row: _fits(plan, smallest(row))
    )
