"""NaN and infinity must come through an operation, or a GradScaler cannot see an overflow."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.inputs import Input, with_non_finite
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import in_each_dtype

# Each takes a matrix with a NaN in its first row and an infinity in its last, and a finite one.
_OPS: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mm": lambda x, y: x @ y.T,
    "bmm": lambda x, y: torch.bmm(x[None], y.T[None]),
    # With beta at 0 the first argument is never read, and attention layers leave it unset.
    "baddbmm beta=0": lambda x, y: torch.baddbmm(x[None, :, :33], y[None], y.T[None], beta=0),
    "add": torch.add,
    "mul": torch.mul,
    "maximum": torch.maximum,
    "relu": lambda x, _: x.relu(),
    "clamp": lambda x, _: x.clamp(min=0),
    "sum": lambda x, _: x.sum(1),
    "amax": lambda x, _: x.amax(1),
    "norm": lambda x, _: torch.linalg.vector_norm(x, dim=1),
    "softmax": lambda x, _: x.softmax(1),
    "layer_norm": lambda x, _: functional.layer_norm(x, x.shape[1:]),
}


def _problem(name: str) -> Problem:
    """Whether an infinity stays one or becomes a NaN may depend on the order of a sum."""
    inputs = {"x": Input((33, 72), with_non_finite), "y": Input((33, 72))}
    return Problem(
        f"isfinite of {name}", inputs, lambda x, y: _OPS[name](x, y).isfinite(), backward=False
    )


def cases(plan: Plan) -> Iterator[Case]:
    yield from in_each_dtype(plan, "propagation", map(_problem, _OPS))
