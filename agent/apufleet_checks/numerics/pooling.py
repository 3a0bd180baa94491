"""Pooling and resizing of images."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.inputs import Input, Layout, Shape, distinct, integers, normal
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import in_each_dtype

_OPS: Mapping[str, Callable[[Tensor], Tensor]] = {
    # Of equal values it takes the first. Its windows do not overlap, so no gradients are added.
    "max": partial(functional.max_pool2d, kernel_size=2, ceil_mode=True),
    "max-3d": lambda x: functional.max_pool3d(x.unsqueeze(1), 2),
    "max-overlapping": lambda x: functional.max_pool2d(x.detach(), 3, 2, 1),
    "average": partial(functional.avg_pool2d, kernel_size=3, stride=2, padding=1),
    "adaptive": partial(functional.adaptive_avg_pool2d, output_size=(3, 4)),
    "nearest": partial(functional.interpolate, scale_factor=2),
    "bilinear": partial(functional.interpolate, scale_factor=2, mode="bilinear"),
    "bicubic": lambda x: functional.interpolate(x.detach(), scale_factor=2, mode="bicubic"),
    "reflect": partial(functional.pad, pad=(2, 1, 1, 2), mode="reflect"),
}


def _problem(name: str, shape: Shape, layout: Layout = "contiguous") -> Problem:
    return Problem(
        name,
        {"x": Input(shape, normal(1, -1), layout)},
        lambda x: _OPS[name](x),
        length=shape[2] * shape[3] if name == "adaptive" else 16,
        exact=name.startswith("max"),
        # The gradients add up to 16 terms with atomics, in the input's own type.
        half_roundings=2,
        scratch=4 * math.prod(shape),
    )


def _overlapping_gradient() -> Problem:
    """ResNet's pool. Whole-numbered gradients add up exactly in any order."""

    def compute(x: Tensor, upstream: Tensor) -> Tensor:
        pooled = functional.max_pool2d(leaf := x.detach().requires_grad_(), 3, 2, 1)
        return torch.autograd.grad(pooled, leaf, upstream.to(x.dtype))[0]

    inputs = {"x": Input((2, 5, 17, 16), distinct), "upstream": Input((2, 5, 9, 8), integers(9, 1))}
    return Problem("max_pool2d's gradient", inputs, compute, exact=True, backward=False)


def _drawn(rng: random.Random) -> Iterator[Problem]:
    for name in rng.sample(sorted(_OPS), 2):
        shape = (rng.randint(1, 3), rng.randint(2, 40), rng.randint(3, 20), rng.randint(4, 20))
        yield _problem(name, shape, "channels_last" if rng.random() < 0.5 else "contiguous")


def cases(plan: Plan) -> Iterator[Case]:
    for name in _OPS:
        problems = [
            _problem(name, plan.sized((4, 33, 57, 64), (2, 5, 17, 16))),
            _problem(name, plan.sized((4, 64, 28, 31), (2, 16, 8, 9)), "channels_last"),
        ]
        yield from in_each_dtype(plan, name, problems, brief=name == "max")
    yield from in_each_dtype(plan, "max-overlapping-gradient", [_overlapping_gradient()])
    yield from in_each_dtype(plan, "drawn", _drawn)
