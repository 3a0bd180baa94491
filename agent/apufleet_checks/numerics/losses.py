"""Loss functions."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.inputs import (
    Input,
    Layout,
    Shape,
    away_from,
    integers,
    normal,
    uniform,
)
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import in_each_dtype
from apufleet_checks.numerics.shapes import draw_layout, draw_rows
from apufleet_checks.numerics.softmax import VOCABULARY

_PROBABILITIES = uniform(0.05, 0.95)
# By name: the function, and the values of its input and its target. Where a loss has kinks, the
# target is small, so that the difference keeps the input's distance from them.
_POINTWISE: dict[str, tuple[Callable[..., torch.Tensor], Any, Any]] = {
    "mse": (functional.mse_loss, normal(), normal()),
    "l1": (functional.l1_loss, away_from(0), uniform(-0.01, 0.01)),
    "smooth-l1": (functional.smooth_l1_loss, normal(), normal()),
    "huber": (functional.huber_loss, normal(), normal()),
    "bce": (functional.binary_cross_entropy, _PROBABILITIES, _PROBABILITIES),
    "bce-logits": (functional.binary_cross_entropy_with_logits, normal(30), _PROBABILITIES),
    "kl": (functional.kl_div, normal(1, -3), _PROBABILITIES),
}


def _cross_entropy(
    shape: Shape, layout: Layout = "contiguous", scale: float = 1, **options: Any
) -> Problem:
    rows, classes, *rest = shape
    inputs = {
        "logits": Input(shape, normal(scale), layout),
        "target": Input((rows, *rest), integers(classes)),
    }
    if options.pop("weighted", False):
        inputs["weight"] = Input((classes,), uniform(0.5, 2), grad=False)

    def compute(logits: torch.Tensor, target: torch.Tensor, **weight: Any) -> torch.Tensor:
        return functional.cross_entropy(logits, target, **weight, **options)

    name = " ".join(["cross_entropy", *(f"{key}={value}" for key, value in options.items())])
    return Problem(name, inputs, compute, length=max(rows, classes), half_roundings=2)


def _pointwise(name: str, shape: Shape, layout: Layout, reduction: str) -> Problem:
    function, values, targets = _POINTWISE[name]
    inputs = {"x": Input(shape, values, layout), "target": Input(shape, targets, grad=False)}
    return Problem(
        f"{name} reduction={reduction}",
        inputs,
        lambda x, target: function(x, target, reduction=reduction),
        length=1 if reduction == "none" else shape[0] * shape[1],
        half_roundings=2,
    )


def _drawn(plan: Plan, rng: random.Random) -> Iterator[Problem]:
    for _ in range(2):
        shape = draw_rows(rng, plan.sized(1 << 22, 1 << 15), least_width=8)
        yield _cross_entropy(shape, draw_layout(rng), reduction="none")


def cases(plan: Plan) -> Iterator[Case]:
    groups = {
        "cross-entropy": [_cross_entropy((65, 10)), _cross_entropy((33, 1000), reduction="none")],
        "cross-entropy-vocabulary": [_cross_entropy((plan.sized(64, 2), VOCABULARY))],
        "cross-entropy-tall": [_cross_entropy((4099, 5))],
        "cross-entropy-options": [
            _cross_entropy((130, 7), ignore_index=2),
            _cross_entropy((64, 33), "transposed", label_smoothing=0.1, reduction="sum"),
            _cross_entropy((64, 33), "strided", weighted=True),
            _cross_entropy((2, 19, 6, 5), "channels_last", reduction="none"),
            _cross_entropy((40, 130), scale=100, reduction="none"),
        ],
    }
    for name in _POINTWISE:
        groups[name] = [
            _pointwise(name, (37, 65), "transposed", "none"),
            _pointwise(name, (9, 131), "contiguous", "batchmean" if name == "kl" else "mean"),
        ]
    for name, problems in groups.items():
        yield from in_each_dtype(plan, name, problems, brief=name == "cross-entropy")
    yield from in_each_dtype(plan, "drawn", partial(_drawn, plan))
