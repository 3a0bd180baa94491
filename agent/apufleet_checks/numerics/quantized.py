"""Matrix products in int8 and fp8, where this torch has them for the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from apufleet_checks.cases import Case, Plan, Trial
from apufleet_checks.devices import blas_library
from apufleet_checks.judging.inputs import Input, Layout, Shape, normal, uniform
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import Judged, in_each_dtype

# What torch and its BLAS libraries say where they have no such product.
_REFUSALS = "|".join(
    (
        "_int_mm_out_cuda not compiled for",
        "_scaled_mm is only supported on",
        r"Float8_\w+ is only supported for",
        "BLAS_STATUS_NOT_SUPPORTED",
        "could not create a primitive descriptor",
    )
)


def _int8(plan: Plan, m: int, k: int, n: int, layout: Layout = "transposed") -> Problem:
    # On a CPU without VNNI, oneDNN adds pairs of products in 16 bits, which only 7 bits fit.
    limit = plan.sized(128, 64)

    def values(shape: Shape, generator: torch.Generator) -> Tensor:
        return torch.randint(-limit, limit, shape, dtype=torch.int8, generator=generator)

    return Problem(
        "_int_mm",
        {"a": Input((m, k), values), "b": Input((k, n), values, layout)},
        lambda a, b: torch._int_mm(a, b),
        reference=lambda a, b: a.double() @ b.double(),
        exact=True,
        scratch=m * n,
        refusals=_REFUSALS,
    )


def _fp8(m: int, k: int, n: int, right: torch.dtype = torch.float8_e4m3fn) -> Problem:
    """The result has the type of `like`."""

    def compute(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, like: Tensor) -> Tensor:
        result = torch._scaled_mm(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=like.dtype)
        # torch 2.4 also returns the largest element.
        return result[0] if isinstance(result, tuple) else result

    scale = Input((), uniform(0.1, 0.4), dtype=torch.float32)
    return Problem(
        "_scaled_mm",
        {
            "a": Input((m, k), normal(4), dtype=torch.float8_e4m3fn),
            "b": Input((k, n), normal(4), "transposed", dtype=right),
            "scale_a": scale,
            "scale_b": scale,
            "like": Input(()),
        },
        compute,
        reference=lambda a, b, scale_a, scale_b, like: a @ b * (scale_a * scale_b),
        length=k,
        # The matrix units of some GPUs keep only 14 bits while they add fp8 products.
        fp32_roundings=2.0**12,
        matrix_units=True,
        even=True,
        scratch=m * n,
        backward=False,
        cpu_context=False,
        refusals=_REFUSALS,
    )


@dataclass(frozen=True)
class WhereHipblasltRuns(Judged):
    """On ROCm torch sends int8 to hipBLASLt, without asking whether that knows the GPU."""

    def __call__(self, trial: Trial) -> None:
        with blas_library(trial.device, "hipblaslt" if trial.device.architecture else "default"):
            super().__call__(trial)


def cases(plan: Plan) -> Iterator[Case]:
    # A GPU takes over 16 rows, and other sizes that are multiples of 8 in int8 and of 16 in fp8.
    sizes = [
        (32, 64, 32),
        (17, 272, 48),
        (129, 4096, 16),
        plan.sized((520, 1024, 1040), (257, 32, 272)),
    ]
    int8 = [*(_int8(plan, *size) for size in sizes), _int8(plan, 64, 128, 64, "contiguous")]
    yield Case("int8", WhereHipblasltRuns(lambda _: int8, "fp32"))
    fp8 = [*(_fp8(*size) for size in sizes), _fp8(64, 128, 64, torch.float8_e5m2)]
    yield from in_each_dtype(plan, "fp8", fp8)
