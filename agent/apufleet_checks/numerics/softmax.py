"""Softmax and its logarithm. GPUs pick a kernel by the width of the row and the dimension."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.inputs import Input, Layout, Shape, booleans, normal
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import in_each_dtype
from apufleet_checks.numerics.shapes import draw_layout, draw_rows

VOCABULARY = 128_256


def _problem(
    name: str, shape: Shape, layout: Layout = "contiguous", dim: int = -1, scale: float = 1
) -> Problem:
    function = getattr(torch, name)
    inputs = {"x": Input(shape, normal(scale), layout)}
    return Problem(
        f"{name} over dim {dim}",
        inputs,
        lambda x: function(x, dim),
        length=shape[dim],
        half_roundings=1.5,
    )


def _masked(name: str, shape: Shape) -> Problem:
    def compute(x: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = getattr(torch, name)(x.masked_fill(hidden, -math.inf), -1)
        return result.masked_fill(hidden, 0) if name == "log_softmax" else result

    inputs = {"x": Input(shape), "hidden": Input(shape, booleans(0.4))}
    return Problem(f"{name} with -inf", inputs, compute, length=shape[-1], half_roundings=1.5)


def _drawn(plan: Plan, name: str, rng: random.Random) -> Iterator[Problem]:
    for _ in range(3):
        # The logarithm of a lone element's share is 0, and has no size to judge an error by.
        shape, dim = draw_rows(rng, plan.sized(1 << 22, 1 << 15), least_width=2), rng.randrange(2)
        yield _problem(name, shape if dim else shape[::-1], draw_layout(rng), dim)


def cases(plan: Plan) -> Iterator[Case]:
    rows = plan.sized(130, 5)
    for name in ("softmax", "log_softmax"):
        problem = partial(_problem, name)
        groups = {
            "narrow": [problem((35, width)) for width in (1, 7, 32, 33, 64, 100, 256)],
            "wide": [problem((rows, width)) for width in (1000, 1024, 1025, 2049, 8192)],
            "vocabulary": [problem((plan.sized(32, 1), VOCABULARY)), problem((2, 50_257))],
            "tall": [problem((plan.sized(600_000, 66_000), 2))],
            "large": [replace(problem((plan.sized(4100, 1025), 1027)), backward=plan.on_gpu)],
            "layouts": [
                problem((40, 72), "transposed"),
                problem((40, 72), "strided"),
                problem((300, 9), dim=0),
                problem((2, 19, 6, 5), "channels_last", dim=1),
            ],
            # Without the maximum taken off first, the exponentials overflow.
            "magnitudes": [problem((40, 130), scale=scale) for scale in (10, 1000)],
            "masked": [_masked(name, (40, 130))],
        }
        label = name.replace("_", "-")
        for group, problems in groups.items():
            yield from in_each_dtype(plan, f"{label}-{group}", problems, brief=group == "wide")
        yield from in_each_dtype(plan, f"{label}-drawn", partial(_drawn, plan, name))
