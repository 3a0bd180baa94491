"""Fourier transforms, in fp32. The library builds a plan, and often a kernel, for each length."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.inputs import Input, Layout, Shape
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import Judged, in_one_dtype
from apufleet_checks.numerics.shapes import draw_layout, draw_size

_KINDS = ("fft", "ifft", "rfft", "irfft")
# A few for each pass over the data. A prime length takes three transforms, by Bluestein's method.
_ROUNDINGS_A_PASS = 4


def _problem(
    kind: str, shape: Shape, dims: Shape = (-1,), layout: Layout = "contiguous"
) -> Problem:
    lengths = [shape[dim] for dim in dims]

    def compute(x: Tensor, imaginary: Tensor | None = None) -> Tensor:
        signal = x if imaginary is None else torch.complex(x, imaginary)
        if kind == "irfft":
            # Only the spectrum of a real signal has an inverse that libraries agree on.
            return torch.fft.irfftn(torch.fft.rfftn(x, dim=dims), lengths, dims)  # type: ignore[no-any-return]
        return torch.view_as_real(getattr(torch.fft, f"{kind}n")(signal, dim=dims))

    parts = ("x",) if "r" in kind else ("x", "imaginary")
    return Problem(
        f"{kind} over dims {list(dims)}",
        dict.fromkeys(parts, Input(shape, layout=layout)),
        compute,
        fp32_roundings=8 + _ROUNDINGS_A_PASS * math.log2(math.prod(lengths)),
        even=True,
        scratch=2 * math.prod(shape),
        refusals="not compiled with|support not available",
    )


def _drawn(plan: Plan, rng: random.Random) -> Iterator[Problem]:
    elements = plan.sized(1 << 20, 1 << 14)
    for kind in _KINDS:
        length = draw_size(rng, elements // 4, 8)
        shape = [draw_size(rng, elements // length), length]
        dims = rng.choice(((0,), (1,), (0, 1)))
        yield _problem(kind, tuple(shape[:: 1 if 1 in dims else -1]), dims, draw_layout(rng))


def cases(plan: Plan) -> Iterator[Case]:
    if "fp32" not in plan.params["dtypes"]:
        return
    groups = {
        "powers-of-two": [_problem(kind, (5, 512)) for kind in _KINDS],
        # Whisper's window, small odd factors, and primes.
        "other-lengths": [
            _problem(kind, (3, length))
            for kind in ("fft", "irfft")
            for length in (400, 105, 17, 1009)
        ],
        "long": [_problem(kind, (1, plan.sized(1 << 20, 1 << 15))) for kind in ("fft", "rfft")],
        "many": [replace(_problem("rfft", (66_000, plan.sized(16, 2))), backward=plan.on_gpu)],
        "images": [
            _problem("irfft", plan.sized((2, 256, 320), (2, 16, 20)), (1, 2)),
            _problem("fft", (12, 16, 9), (0, 1, 2)),
            _problem("rfft", (64, 33), (0,), "strided"),
        ],
    }
    for name, problems in groups.items():
        yield replace(in_one_dtype(name, problems, "fp32"), brief=name == "powers-of-two")
    yield Case("drawn/fp32", Judged(partial(_drawn, plan), "fp32"), drawn=True)
