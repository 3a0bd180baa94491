"""Optimizers, each of whose implementations must follow the float64 trajectory."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.inputs import Input, Layout, Shape, away_from, normal
from apufleet_checks.judging.problems import Outputs, Problem
from apufleet_checks.judging.verdicts import in_each_dtype
from apufleet_checks.numerics.shapes import draw_rows

_STEPS = 4
# Large rates, decays and epsilons, so that each term of the update outweighs the weights' rounding.
_ADAM: Mapping[str, Any] = {"lr": 0.25, "betas": (0.8, 0.9), "eps": 0.125, "weight_decay": 0.25}
_OPTIMIZERS: Mapping[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": partial(torch.optim.SGD, lr=0.25, momentum=0.75, nesterov=True, weight_decay=0.25),
    "adam": partial(torch.optim.Adam, **_ADAM),
    "adamw": partial(torch.optim.AdamW, **_ADAM),
    "rmsprop": partial(torch.optim.RMSprop, lr=0.25, alpha=0.75, eps=0.125, momentum=0.5),
}
_IMPLEMENTATIONS = {
    "single": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}


def _problem(
    name: str, implementation: str, shapes: Sequence[Shape], layout: Layout = "contiguous"
) -> Problem:
    inputs = {}
    for index, shape in enumerate(shapes):
        inputs[f"weight{index}"] = Input(shape, normal(0.5), layout)
        inputs[f"gradients{index}"] = Input((_STEPS, *shape), away_from(0))

    def descend(how: str, **tensors: Tensor) -> Outputs:
        weights = [tensors[f"weight{index}"].clone() for index in range(len(shapes))]
        optimizer = _OPTIMIZERS[name](weights, **_IMPLEMENTATIONS[how])
        for step in range(_STEPS):
            for index, weight in enumerate(weights):
                weight.grad = torch.empty_like(weight).copy_(tensors[f"gradients{index}"][step])
            optimizer.step()
        return {
            f"{key}{index}": value
            for index, weight in enumerate(weights)
            for key, value in {"weight": weight, **optimizer.state[weight]}.items()
            if key != "step"
        }

    return Problem(
        f"{implementation} {name}, {_STEPS} steps",
        inputs,
        partial(descend, implementation),
        reference=partial(descend, "single"),
        backward=False,
        even=True,
    )


def _clipping() -> Problem:
    def compute(a: Tensor, b: Tensor) -> Outputs:
        a.grad, b.grad = a.clone(), b.clone()
        norm = torch.nn.utils.clip_grad_norm_([a, b], 10)
        return {"norm": norm, "a": a.grad, "b": b.grad}

    inputs = {"a": Input((70, 131)), "b": Input((33,))}
    return Problem("clip_grad_norm", inputs, compute, length=10_000, backward=False)


def _drawn(plan: Plan, rng: random.Random) -> Iterator[Problem]:
    shapes = [draw_rows(rng, plan.sized(1 << 20, 1 << 12)) for _ in range(2)]
    yield _problem("adamw", rng.choice(sorted(_IMPLEMENTATIONS)), shapes)


def cases(plan: Plan) -> Iterator[Case]:
    # The kernels for several tensors work in chunks of 65,536.
    shapes = [plan.sized((257, 1027), (37, 131)), (33,)]
    for name in _OPTIMIZERS:
        for implementation in _IMPLEMENTATIONS:
            if implementation == "fused" and not name.startswith("adam"):
                continue
            problems = [_problem(name, implementation, shapes)]
            if name == "adamw":
                problems.append(_problem(name, implementation, [(40, 64)], "transposed"))
            if name == "adamw" and implementation != "single":
                problems.append(_problem(name, implementation, [(66_000,)]))
            brief = (name, implementation) == ("adam", "foreach")
            yield from in_each_dtype(plan, f"{name}-{implementation}", problems, brief)
    yield from in_each_dtype(plan, "clip-norm", [_clipping()])
    yield from in_each_dtype(plan, "drawn", partial(_drawn, plan))
