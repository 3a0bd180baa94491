"""Recurrent layers: LSTM, GRU and Elman's, with the gradients of all their weights."""

import random
import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.covering import Axes, Row, covering_cases
from apufleet_checks.judging.inputs import Input, Layout, normal
from apufleet_checks.judging.problems import Outputs, Problem
from apufleet_checks.judging.verdicts import in_each_dtype
from apufleet_checks.numerics.shapes import Sizes, between, draw_sizes, smallest

# By torch's name for the op. A ReLU's kink would flip between precisions.
_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1}
_AXES: Axes = {
    "kind": tuple(_GATES),
    "steps": between(1, 2, 9, 34),
    "batch": between(1, 2, 34, 520),
    "features": between(1, 16, 130),
    "hidden": between(4, 32, 260),
    "layers": (1, 2),
    "bidirectional": (False, True),
    "batch_first": (False, True),
    "biased": (True, False),
    "training": (True, False),
    "layout": ("contiguous", "strided"),
}


def layer(
    kind: str,
    steps: int,
    batch: int,
    features: int,
    hidden: int,
    layers: int = 1,
    bidirectional: bool = False,
    batch_first: bool = False,
    biased: bool = True,
    layout: Layout = "contiguous",
    training: bool = True,
) -> Problem:
    directions, rows = 1 + bidirectional, _GATES[kind] * hidden
    weights = {}
    for index in range(layers * directions):
        incoming = features if index < directions else directions * hidden
        weights[f"input weight {index}"] = Input((rows, incoming), normal(incoming**-0.5))
        # Small enough that a rounding error dies out from step to step.
        weights[f"hidden weight {index}"] = Input((rows, hidden), normal(0.5 * hidden**-0.5))
        if biased:
            bias = Input((rows,), normal(0.5))
            weights |= {f"input bias {index}": bias, f"hidden bias {index}": bias}
    state = Input((layers * directions, batch, hidden), normal(0.5))
    states = dict.fromkeys(("h", "c") if kind == "lstm" else ("h",), state)

    def compute(x: Tensor, **given: Tensor) -> Outputs:
        first = [given[name] for name in states] if kind == "lstm" else given["h"]
        options = (biased, layers, 0.0, training, bidirectional, batch_first)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")
            results = getattr(torch, kind)(x, first, [given[name] for name in weights], *options)
        return dict(zip(("output", *(f"last {name}" for name in states)), results, strict=True))

    shape = (batch, steps, features) if batch_first else (steps, batch, features)
    inputs = {"x": Input(shape, layout=layout), **states, **weights}
    gradients = [f"grad {name}" for name in weights]
    others = ("output", "last h", "last c", "grad x", "grad h", "grad c")
    notes = {"bidirectional": bidirectional, "batch_first": batch_first, "no bias": not biased}
    notes["inference"] = not training
    return Problem(
        " ".join([f"{kind} layers={layers}", *(note for note, holds in notes.items() if holds)]),
        inputs,
        compute,
        length=dict.fromkeys(others, features + rows) | dict.fromkeys(gradients, steps * batch),
        half_roundings=2,
        matrix_units=True,
        # Each step adds its share to a weight's gradient, which is kept in the weight's type.
        half_terms=dict.fromkeys(gradients, steps),
        scratch=steps * batch * layers * directions * (rows + hidden),
        backward=training,
        # The CPU's oneDNN has half-precision kernels only for some instruction sets.
        refusals="could not create a primitive descriptor",
    )


def _fits(plan: Plan, sizes: Sizes) -> bool:
    states = sizes["steps"] * sizes["batch"] * sizes["hidden"]
    return states * (sizes["hidden"] + sizes["features"]) <= plan.sized(1 << 24, 1 << 17)


def _drawn(plan: Plan, row: Row, rng: random.Random) -> Problem:
    options: Row = row | draw_sizes(rng, row, partial(_fits, plan))
    del options["dtype"]
    return layer(**options)


def cases(plan: Plan) -> Iterator[Case]:
    for kind in _GATES:
        name = kind.removesuffix("_tanh")
        problems = [
            layer(kind, *plan.sized((33, 17, 40, 128), (5, 3, 10, 16))),
            layer(kind, *plan.sized((9, 130, 60, 32), (3, 130, 6, 8)), 2, bidirectional=True),
        ]
        yield from in_each_dtype(plan, name, problems)
        # Batch times steps is past 65,536, a grid's height, where MIOpen has dropped the bias.
        tall = layer(kind, *plan.sized((33, 2050, 4, 4), (3, 22_000, 1, 1)))
        yield from in_each_dtype(plan, f"{name}-tall", [tall])
    yield from covering_cases(
        plan, "recurrent", _AXES, partial(_drawn, plan), lambda row: _fits(plan, smallest(row))
    )
