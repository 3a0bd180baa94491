"""Layer, RMS, group and batch norm, with the gradients of their weights and biases."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from apufleet_checks import devices
from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.covering import Axes, Row, covering_cases
from apufleet_checks.judging.inputs import Input, Layout, Shape, Values, normal, uniform
from apufleet_checks.judging.problems import Compute, Outputs, Problem
from apufleet_checks.judging.verdicts import Judged, WithWorkaround, in_each_dtype
from apufleet_checks.numerics.shapes import (
    Sizes,
    draw_layout,
    draw_rows,
    draw_sizes,
    smallest,
)

_EPS = 1e-5
_MOMENTUM = 0.5
_BRIEF = ("group", "small")
_USUAL = normal(1, 0.25)
_MAGNITUDES = (
    # Squares overflow fp16.
    normal(500),
    # A variance taken as E[x²] - E[x]² cancels.
    normal(1, 30),
    # The variance is near epsilon, so leaving that out shows.
    normal(0.004),
)
Build = Callable[..., Problem]


def _norm(op: str, compute: Compute, x: Input, channels: int, group: int, **more: Input) -> Problem:
    """`group` is the number of elements that share a mean."""
    rows = math.prod(x.shape) // channels
    inputs = {"x": x, "weight": Input((channels,), uniform(0.5, 1.5)), **more}
    length = dict.fromkeys(("output", "grad x", "mean", "variance"), group)
    length |= dict.fromkeys(("grad weight", "grad bias"), rows + group)
    return Problem(op, inputs, compute, length=length, half_roundings=1.5)


def layer(
    on_gpu: bool, shape: Shape, layout: Layout = "contiguous", values: Values = _USUAL
) -> Problem:
    def compute(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, shape[-1:], weight, bias, _EPS)

    x, width = Input(shape, values, layout), shape[-1]
    problem = _norm("layer_norm", compute, x, width, width, bias=Input((width,)))
    # torch's CPU kernel adds up these over the rows in the input's type. A GPU's must not.
    return problem if on_gpu else replace(problem, summed_in_half=("grad weight", "grad bias"))


def rms(shape: Shape, layout: Layout = "contiguous", values: Values = _USUAL) -> Problem:
    def compute(x: Tensor, weight: Tensor) -> Tensor:
        # torch 2.4 and 2.5 square in the input's type, which overflows fp16 on any device.
        if torch.__version__ < "2.6" and x.dtype == torch.float16:
            return compute(x.float(), weight.float()).half()
        return functional.rms_norm(x, list(shape[-1:]), weight, _EPS)

    return _norm("rms_norm", compute, Input(shape, values, layout), shape[-1], shape[-1])


def group(
    shape: Shape, layout: Layout = "contiguous", values: Values = _USUAL, groups: int = 4
) -> Problem:
    def compute(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.group_norm(x, groups, weight, bias, _EPS)

    x, size = Input(shape, values, layout), math.prod(shape[1:]) // groups
    return _norm(f"group_norm/{groups}", compute, x, shape[1], size, bias=Input(shape[1:2]))


def batch(
    training: bool, shape: Shape, layout: Layout = "contiguous", values: Values = _USUAL
) -> Problem:
    def compute(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Outputs:
        mean, var = mean.clone(), var.clone()
        output = functional.batch_norm(x, mean, var, weight, bias, training, _MOMENTUM, _EPS)
        return {"output": output, "mean": mean, "variance": var}

    # As under autocast, only the activations are half. That is also what MIOpen takes.
    def each_channel(values: Values, grad: bool) -> Input:
        return Input(shape[1:2], values, grad=grad, dtype=torch.float32)

    problem = _norm(
        f"batch_norm training={training}",
        compute,
        Input(shape, values, layout),
        shape[1],
        math.prod(shape) // shape[1],
        weight=each_channel(uniform(0.5, 1.5), True),
        bias=each_channel(normal(), True),
        mean=each_channel(normal(), False),
        var=each_channel(uniform(0.5, 2), False),
    )
    return replace(problem, fp32_reference=_one_pass) if training else problem


_IMAGE_NORMS: dict[str, Build] = {
    "group": group,
    "batch-eval": partial(batch, False),
    "batch-train": partial(batch, True),
}
_AXES: Axes = {
    "norm": tuple(_IMAGE_NORMS),
    "side": (range(3, 17), range(1, 2), range(17, 66)),
    "batch": (range(8, 130), range(1, 8), range(130, 2100)),
    # In fours, for GroupNorm's groups.
    "channels": (range(8, 66), range(1, 8)),
    "layout": ("contiguous", "channels_last", "cropped"),
}


def _one_pass(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Outputs:
    """BatchNorm's training as MIOpen does it, with the variance as E[x²] - E[x]² in fp32.

    Nudging this shows what that cancellation costs: E[x²] / variance times the error of a sum.
    In the half types that is less than what rounding x costs, so they need no allowance.
    """
    dims, count = [0, *range(2, x.dim())], x.numel() // x.shape[1]
    centre = x.mean(dims, keepdim=True)
    variance = torch.addcmul(x.square().mean(dims, keepdim=True), centre, centre, value=-1)
    scale = weight.view_as(centre) * (variance + _EPS).rsqrt()
    return {
        "output": torch.addcmul(bias.view_as(centre), x - centre, scale),
        "mean": mean.lerp(centre.detach().flatten(), _MOMENTUM),
        "variance": var.lerp(variance.detach().flatten() * (count / (count - 1)), _MOMENTUM),
    }


@dataclass(frozen=True)
class TrainingBatchNorm(WithWorkaround):
    """Some builds of MIOpen cannot compile this kernel, and torch's own then stands in."""

    workaround: Callable[[], AbstractContextManager[object]] = devices.without_miopen


def _other_arguments() -> Iterator[Problem]:
    """With no weights, and an epsilon that is not the default and is as large as the variance."""
    norms: dict[str, Compute] = {
        "layer_norm": lambda x: functional.layer_norm(x, x.shape[1:], eps=0.5),
        "rms_norm": lambda x: functional.rms_norm(x, list(x.shape[1:]), eps=0.5),
        "group_norm": lambda x: functional.group_norm(x, 2, eps=0.5),
        "instance_norm": lambda x: functional.instance_norm(x, eps=0.5),
    }
    for name, compute in norms.items():
        inputs = {"x": Input((3, 8, 33), _USUAL)}
        yield Problem(f"{name} eps=0.5", inputs, compute, length=8 * 33, half_roundings=1.5)


def _drawn_rows(plan: Plan, build: Build, rng: random.Random) -> Iterator[Problem]:
    for _ in range(2):
        yield build(draw_rows(rng, plan.sized(1 << 22, 1 << 15), least_width=8), draw_layout(rng))


def _fits(plan: Plan, sizes: Sizes) -> bool:
    return sizes["batch"] * 4 * sizes["channels"] * sizes["side"] ** 2 <= plan.sized(
        1 << 21, 1 << 16
    )


def _allowed(plan: Plan, row: Row) -> bool:
    """A mean over a handful of elements is too ill-conditioned to judge."""
    sizes = smallest(row)
    shared: int = sizes["channels" if row["norm"] == "group" else "batch"] * sizes["side"] ** 2
    return shared >= 8 and _fits(plan, sizes)


def _drawn_image(plan: Plan, row: Row, rng: random.Random) -> Problem:
    sizes = draw_sizes(rng, row, partial(_fits, plan))
    shape = (sizes["batch"], 4 * sizes["channels"], sizes["side"], sizes["side"])
    return _IMAGE_NORMS[row["norm"]](shape, row["layout"])


def _is_norm(name: str, row: Row) -> bool:
    return bool(row["norm"] == name)


def cases(plan: Plan) -> Iterator[Case]:
    sized = plan.sized
    by_row: dict[str, Build] = {"layer": partial(layer, plan.on_gpu), "rms": rms}
    for name, build in by_row.items():
        groups = {
            # The kernel for the weights' gradients is chosen by the number of rows.
            "rows": [
                build(shape)
                for shape in ((1, 768), (64, 256), (512, sized(768, 72)), (4096, sized(1024, 66)))
            ],
            "tall": [build((70_000, sized(64, 16 if name == "layer" else 2)))],
            "widths": [build((5, width)) for width in (8, 33, 64, 1000, 4096, 8195)],
            "layouts": [build((2, 40, 72), each) for each in ("transposed", "strided", "padded")],
            "magnitudes": [build((40, 130), values=values) for values in _MAGNITUDES],
        }
        for label, problems in groups.items():
            yield from in_each_dtype(plan, f"{name}-{label}", problems, brief=label == "layouts")
        yield from in_each_dtype(plan, f"{name}-drawn", partial(_drawn_rows, plan, build))
    yield from in_each_dtype(plan, "other-arguments", _other_arguments())
    for case in _image_cases(plan):
        run = case.run
        assert isinstance(run, Judged)
        tolerant = TrainingBatchNorm(run.problems, run.dtype, run.design)
        yield replace(case, run=tolerant) if case.name.startswith("batch-train") else case


def _image_cases(plan: Plan) -> Iterator[Case]:
    sized = plan.sized
    for name, make in _IMAGE_NORMS.items():
        groups = {
            "small": [
                make((3, 32, 7, 7)),
                make((40, 68)),
                make((2, 36, 33)),
                make((2, 8, 3, 5, 4)),
            ],
            "large": [
                make(sized((16, 8, 160, 160), (2, 4, 96, 97))),
                make((sized(4096, 520), 8, 4)),
            ],
            "layouts": [make((3, 32, 9, 8), each) for each in ("channels_last", "strided")],
            "magnitudes": [make((3, 32, 7, 7), values=values) for values in _MAGNITUDES],
        }
        if name == "group":
            groups["counts"] = [group((2, 32, 6, 5), groups=count) for count in (1, 32)]
            # Past 128 images, a GPU has another kernel for the weights' gradients.
            groups["counts"].append(group((130, 12, 3, 3)))
        for label, problems in groups.items():
            yield from in_each_dtype(plan, f"{name}-{label}", problems, (name, label) == _BRIEF)
        if name != "group":
            # One of those again for `quick`, since MIOpen compiles each shape in each type.
            for case in in_each_dtype(plan, f"{name}-basic", groups["small"][:1]):
                yield replace(case, brief=case.name.endswith(plan.params["dtypes"][0]))
    parts = {f"{name}-drawn": partial(_is_norm, name) for name in _IMAGE_NORMS}
    yield from covering_cases(
        plan, "norms", _AXES, partial(_drawn_image, plan), partial(_allowed, plan), parts
    )
