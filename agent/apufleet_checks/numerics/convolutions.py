"""Convolutions of every rank and kind."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.nn import functional

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.covering import Axes, Row, covering_cases
from apufleet_checks.judging.inputs import Input, Layout, Shape, normal
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import in_each_dtype
from apufleet_checks.numerics.shapes import Sizes, between, draw_sizes, smallest

# Winograd's and FFT's transforms cost up to a hundred times the error of a direct sum in fp32. In
# the half types libraries use only the smallest Winograd tile, and round its transforms.
FP32_ROUNDINGS = 512
HALF_ROUNDINGS = 2
_AXES: Axes = {
    "rank": (1, 2, 3),
    "batch": between(1, 2, 30, 1000, 4200),
    # Of one group.
    "channels": between(1, 2, 16, 66, 260),
    "filters": between(1, 2, 16, 260),
    "groups": between(1, 2, 5, 66),
    "kernel": between(1, 2, 3, 4, 8, 18),
    "stride": between(1, 2, 3, 5, 17),
    # The windows along a side, without padding.
    "windows": between(2, 7, 260),
    "square": (True, False),
    "dilation": (1, 2, 5),
    "transposed": (False, True),
    "layout": ("contiguous", "channels_last", "strided", "cropped"),
    # "none" also has no bias. "full" is as much as a causal convolution takes.
    "padding": ("none", "same", "full"),
}


def convolution(
    shape: Shape,
    filters: int,
    kernel: int | Shape = 3,
    stride: int | Shape = 1,
    dilation: int = 1,
    groups: int = 1,
    transposed: bool = False,
    layout: Layout = "contiguous",
    scale: float = 1,
    bare: bool = False,
    full: bool = False,
) -> Problem:
    """A `bare` one has no bias and no padding, but for a transposed one's output padding.

    The padding of any other keeps the image's size, or if `full`, is twice that.
    """
    batch, channels, *sides = shape
    window = (kernel,) * len(sides) if isinstance(kernel, int) else kernel
    strides = (stride,) * len(sides) if isinstance(stride, int) else stride
    padding = tuple(0 if bare else dilation * (side - 1) // (1 if full else 2) for side in window)
    name = f"conv{'_transpose' * transposed}{len(sides)}d"
    function = getattr(functional, name)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}

    if bare and transposed:
        options["output_padding"] = tuple(step - 1 for step in strides)

    def compute(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result: Tensor = function(x, weight, bias, **options)
        return result

    outer = (channels, filters // groups) if transposed else (filters, channels // groups)
    terms = math.prod(window) * channels // groups
    inputs = {
        "x": Input(shape, normal(scale), layout),
        "weight": Input((*outer, *window), normal(terms**-0.5), _weights_layout(layout)),
        **({} if bare else {"bias": Input((filters,), normal(scale))}),
    }
    margins = [dilation * (k - 1) + 1 - 2 * pad for k, pad in zip(window, padding, strict=True)]
    outputs = batch * math.prod(
        (side - 1) * step + margin if transposed else (side - margin) // step + 1
        for side, margin, step in zip(sides, margins, strides, strict=True)
    )
    # The places that the filter is applied at.
    places = batch * math.prod(sides) if transposed else outputs
    return Problem(
        f"{name} stride={stride} padding={list(padding)} dilation={dilation} groups={groups}",
        inputs,
        compute,
        length={
            "output": terms,
            "grad x": math.prod(window) * filters // groups,
            "grad weight": places,
            "grad bias": outputs,
        },
        half_roundings=HALF_ROUNDINGS,
        fp32_roundings=FP32_ROUNDINGS,
        matrix_units=True,
        # MIOpen's GEMM solvers add each image's share to the weight's gradient, in its own type.
        # Torch's own dilated kernel does the same for the bias.
        half_terms={"grad weight": batch, "grad bias": batch * (dilation > 1)},
        even=True,
        # The reference unfolds its input.
        scratch=outputs * filters + places * terms // 4,
    )


def _weights_layout(layout: Layout) -> Layout:
    return layout if layout == "channels_last" else "contiguous"


def _reach(row: Row, sizes: Sizes) -> int:
    """The side of the larger image: the input, or a transposed convolution's result."""
    span: int = row["dilation"] * (sizes["kernel"] - 1) + 1
    return (sizes["windows"] - 1) * sizes["stride"] + span


def _fits(plan: Plan, row: Row, sizes: Sizes) -> bool:
    rank, reach = row["rank"], _reach(row, sizes)
    # The CPU's kernels take each group of each image in turn.
    images = sizes["batch"] * sizes["groups"]
    margins = 0 if row["transposed"] else _AXES["padding"].index(row["padding"])
    padded = margins * row["dilation"] * (sizes["kernel"] - 1)
    places = (sizes["windows"] + padded // sizes["stride"]) ** rank
    work = images * places * sizes["kernel"] ** rank * sizes["channels"] * sizes["filters"]
    elements = images * max(reach**rank, places) * max(sizes["channels"], sizes["filters"])
    most_images, most_elements, most_work = plan.sized(
        (8400, 1 << 21, 1 << 27), (5000, 1 << 18, 1 << 21)
    )
    return bool(images <= most_images and elements <= most_elements and work <= most_work)


def _drawn(plan: Plan, row: Row, rng: random.Random) -> Problem:
    sizes = draw_sizes(rng, row, partial(_fits, plan, row))
    sides = [dict(sizes) for _ in range(row["rank"])]
    if not row["square"]:
        # All but the last side are shorter.
        for side in sides[:-1]:
            side |= {name: rng.randint(1, sizes[name]) for name in ("kernel", "windows", "stride")}
    # Some pixels at the end may be left over.
    image = [
        side["windows"] if row["transposed"] else _reach(row, side) + rng.randrange(side["stride"])
        for side in sides
    ]
    problem = convolution(
        (sizes["batch"], sizes["groups"] * sizes["channels"], *image),
        sizes["groups"] * sizes["filters"],
        tuple(side["kernel"] for side in sides),
        tuple(side["stride"] for side in sides),
        groups=sizes["groups"],
        bare=row["padding"] == "none",
        # That much would leave nothing of a transposed one's result.
        full=row["padding"] == "full" and not row["transposed"],
        **{name: row[name] for name in ("dilation", "transposed", "layout")},
    )
    # Torch's own kernels add the windows that overlap a pixel in the half type, here hundreds.
    overlap = math.prod(
        -(-side["kernel"] * math.gcd(side["stride"], row["dilation"]) // side["stride"])
        for side in sides
    )
    spread = "output" if row["transposed"] else "grad x"
    # On the CPU, oneDNN overruns a buffer in the gradient of a strided 1x1 filter over fewer
    # channels-last channels than a vector holds (torch 2.4 to 2.13 at least).
    narrow = min(sizes["channels"], sizes["filters"]) < 16 and row["layout"] == "channels_last"
    overruns = narrow and sizes["kernel"] == 1 < sizes["stride"] and not plan.on_gpu
    half_terms = {**problem.half_terms, spread: overlap}
    return replace(problem, half_terms=half_terms, backward=not overruns)


def cases(plan: Plan) -> Iterator[Case]:
    sized, conv = plan.sized, convolution
    image = sized((8, 64, 32, 32), (2, 16, 12, 12))
    volume = sized((2, 16, 6, 33, 30), (2, 4, 4, 7, 6))
    wave = sized((4, 80, 3000), (2, 10, 301))
    groups = {
        "2d": [conv(image, 32)],
        "2d-ragged": [conv((3, 5, 17, 13), 7)],
        "2d-channels-last": [
            conv(image, 32, layout="channels_last"),
            conv((2, 5, 9, 11), 7, stride=2, layout="channels_last"),
        ],
        "2d-strided-input": [conv((2, 8, 9, 10), 8, layout="strided")],
        "2d-stride": [
            conv(image, 16, stride=2),
            conv(sized((2, 3, 224, 224), (1, 3, 33, 32)), 16, 7, 2),
        ],
        "2d-pointwise": [conv(image, 48, 1), conv(sized((4, 2048, 7, 7), (1, 4096, 3, 3)), 32, 1)],
        # ResNet's shortcut, which libraries give kernels of its own.
        "2d-downsample": [
            conv(image, 48, 1, 2, layout=each, bare=True)
            for each in ("contiguous", "channels_last")
        ],
        "2d-kernels": [conv((2, 6, 12, 13), 8, kernel) for kernel in (5, (1, 7), 2)],
        "2d-patches": [conv(sized((2, 3, 224, 224), (1, 3, 28, 28)), 32, 14, 14)],
        # A patch embedding of a spectrogram, which MIOpen's implicit GEMM has got wrong.
        "2d-overlapping-patches": [
            conv(sized((2, 1, 128, 1024), (2, 1, 36, 46)), sized(768, 16), 16, 10, bare=True)
        ],
        "2d-dilated": [conv(image, 8, dilation=2)],
        "2d-grouped": [conv(image, 24, groups=4)],
        "2d-depthwise": [
            conv(image, image[1], groups=image[1]),
            conv((2, 8, 9, 9), 16, 7, groups=8, layout="channels_last"),
        ],
        "2d-deep": [conv(sized((4, 512, 14, 14), (1, 256, 4, 4)), sized(512, 16))],
        "2d-large": [conv(sized((1, 16, 384, 384), (1, 1, 260, 256)), sized(16, 2))],
        "2d-million": [replace(conv((1, 1, 130, 128), 64), backward=plan.on_gpu)],
        "2d-degenerate": [conv((1, 1, 1, 1), 1), conv((33, 4, 1, 9), 1)],
        "2d-magnitudes": [conv((2, 8, 6, 6), 8, scale=500)],
        "2d-transposed": [
            conv(image, 8, 4, 2, transposed=True),
            conv((2, 6, 5, 7), 4, groups=2, transposed=True, layout="channels_last"),
        ],
        "2d-options": [
            conv((2, 6, 9, 10), 8, bare=True),
            conv((2, 6, 13, 12), 8, stride=2, dilation=2),
            conv((2, 6, 5, 4), 8, stride=2, transposed=True, bare=True),
            conv((1, 2, 4, 4), 130, 3),
        ],
        "2d-batches": [conv((sized(256, 66), 4, 7, 7), 8)],
        "1d": [
            conv(wave, 4, bare=True),
            conv(wave, 16),
            conv(wave, 8, 5, 2),
            conv((1, 2, 5000), 3, dilation=4),
        ],
        "1d-depthwise": [conv((2, 16, 130), 16, 4, groups=16, full=True)],
        "1d-transposed": [conv((2, 8, 65), 4, 8, 4, transposed=True)],
        "3d": [
            conv(volume, 4, bare=True),
            conv(volume, 8),
            conv(volume, 4, (1, 3, 3), 2, layout="channels_last"),
        ],
        "3d-transposed": [conv((1, 4, 3, 4, 5), 4, 2, 2, transposed=True)],
    }
    for name, problems in groups.items():
        yield from in_each_dtype(plan, name, problems, brief=name == "2d")
    # The search for a 3-D kernel is a hazard, so those have cases of their own.
    parts = {"drawn": lambda row: row["rank"] < 3, "3d-drawn": lambda row: row["rank"] == 3}
    yield from covering_cases(
        plan,
        "convolutions",
        _AXES,
        partial(_drawn, plan),
        lambda row: _fits(plan, row, smallest(row)),
        parts,
    )
