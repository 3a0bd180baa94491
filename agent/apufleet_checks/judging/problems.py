"""A computation to be judged: its inputs, its code, and what its tolerance follows from."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from apufleet_checks.judging.inputs import Input

Outputs = dict[str, torch.Tensor]
# Takes the inputs by name. Several results come as a mapping, and a single one is called "output".
Compute = Callable[..., torch.Tensor | Mapping[str, torch.Tensor]]
# Gives the gradient that flows into the result of this name.
Upstream = Callable[[str, torch.Tensor], torch.Tensor]

_FP32_ROUNDING = 2.0**-24


@dataclass(frozen=True)
class Problem:
    """`compute` runs unchanged on the device and in float64, so it names no device and no type."""

    op: str
    inputs: Mapping[str, Input]
    compute: Compute
    # Takes the place of `compute` in float64, where that should be spelt out more plainly.
    reference: Compute | None = None
    # The terms in the longest sum. By result, if they differ: "output", or "grad x" for input x.
    length: int | Mapping[str, int] = 1
    # For copies, selections and integer work, which involve no rounding.
    exact: bool = False
    # How many roundings' worth of error an honest kernel may put into each value: in the half
    # types, and in fp32, where library functions are good to a few units in the last place.
    half_roundings: float = 1
    fp32_roundings: float = 8
    # Whether it runs on matrix units, whose fp32 accumulators may truncate.
    matrix_units: bool = False
    # Results whose running sum the kernel is known to keep in the half type.
    summed_in_half: tuple[str, ...] = ()
    # Whether all elements of each result are alike in size, which makes judging cheaper.
    even: bool = False
    # Elements of results and intermediates, where these far outnumber the inputs'.
    scratch: int = 0
    # Whether gradients are taken of every result that has one.
    backward: bool = True
    # By result, how many of its terms a kernel may add to a running sum in the half type.
    half_terms: Mapping[str, int] = field(default_factory=dict)
    # Takes the place of `reference` for fp32, where honest kernels use a less stable formula.
    fp32_reference: Compute | None = None
    # Elements that only the device holds, since the reference computes a sample of them.
    device_scratch: int = 0
    # Whether a GPU's fp32 error is shown beside the CPU's, which takes one more run.
    cpu_context: bool = True
    # A regular expression for the errors by which this op says that a device lacks it.
    refusals: str = ""

    def __str__(self) -> str:
        listed = [f"{name} {each}" for name, each in self.inputs.items()]
        shown = listed if len(listed) <= 6 else [*listed[:5], f"{len(listed) - 5} more"]
        return f"{self.op}({', '.join(shown)})"

    @property
    def elements(self) -> int:
        return self.scratch + sum(math.prod(each.shape) for each in self.inputs.values())

    def reference_for(self, dtype: torch.dtype) -> Compute:
        special = self.fp32_reference if dtype == torch.float32 else None
        return special or self.reference or self.compute

    def precision(self, dtype: torch.dtype, result: str = "") -> float:
        """The relative error that an honest kernel may put into each value behind a result."""
        length = self.length
        if not isinstance(length, int):
            length = length.get(result, 1) if result else 1
        # Errors of rounding to nearest add up like a random walk. Summing in sequence, the worst
        # honest order, gives about 0.3 √length roundings.
        fp32 = self.fp32_roundings + 2 * math.sqrt(length)
        if dtype == torch.float32:
            return fp32 * _FP32_ROUNDING
        # Errors of truncation all lean one way.
        fp32 += length / 2 if self.matrix_units else 0
        half = self.half_roundings + (math.sqrt(length) / 2 if result in self.summed_in_half else 0)
        # A running sum of N terms is off by 0.3 √N roundings. Several nudges reach each result,
        # so that a spread of this size is about twice that.
        half += math.sqrt(self.half_terms.get(result, 0)) / 4
        return math.hypot(half * torch.finfo(dtype).eps / 2, fp32 * _FP32_ROUNDING)


def evaluate(
    problem: Problem, compute: Compute, tensors: Mapping[str, torch.Tensor], upstream: Upstream
) -> Outputs:
    """The results, and the gradient of every input."""
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor in tensors.items()
        if problem.backward and problem.inputs[name].grad and tensor.is_floating_point()
    }
    returned = compute(**{**tensors, **leaves})
    results = {"output": returned} if isinstance(returned, torch.Tensor) else dict(returned)
    flowing = {name: result for name, result in results.items() if result.requires_grad}
    if leaves and flowing:
        gradients = torch.autograd.grad(
            list(flowing.values()),
            list(leaves.values()),
            [upstream(name, result) for name, result in flowing.items()],
        )
        results |= {f"grad {name}": each for name, each in zip(leaves, gradients, strict=True)}
    return {name: result.detach() for name, result in results.items()}
