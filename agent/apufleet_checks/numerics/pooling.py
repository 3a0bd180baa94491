"""Pooling, resizing and padding of images."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.covering import Axes, Row, covering_cases
from apufleet_checks.judging.inputs import Input, Layout, Shape, distinct, integers, normal
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import WithWorkaround, in_each_dtype
from apufleet_checks.numerics.shapes import Sizes, between, draw_sizes, smallest

Function = Callable[[Tensor], Tensor]

_OPS: Mapping[str, Function] = {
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
_VALUES = normal(1, -1)
_PLANAR = ("bicubic", "antialias")
_CHANNELS_FIRST: tuple[Layout, ...] = ("contiguous", "strided", "padded", "misaligned", "cropped")
_AXES: Axes = {
    "op": (
        *("max", "avg", "adaptive_max", "adaptive_avg", "reflect", "replicate"),
        *("nearest", "nearest-exact", "linear", *_PLANAR),
    ),
    "rank": (2, 1, 3),
    "layout": (*_CHANNELS_FIRST, "channels_last", "channels_last_cropped", "transposed"),
    "batch": between(1, 2, 9, 1100),
    "channels": between(1, 2, 31, 260),
    "side": between(6, 15, 130),
    "kernel": (2, 3, 5),
    "stride": (1, 2, 3),
    "padded": (False, True),
    # The sides of the input and of the result, in proportion. Their ratio is exact in binary, or
    # the types would disagree on which pixel is nearest.
    "ratio": ((1, 2), (1, 4), (2, 1), (3, 2)),
    # ceil_mode or align_corners.
    "option": (False, True),
    # A maximum's dilation, or an average that leaves out the padding.
    "variant": (False, True),
}


def _problem(name: str, shape: Shape, layout: Layout = "contiguous") -> Problem:
    return Problem(
        name,
        {"x": Input(shape, _VALUES, layout)},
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


def _maximum(op: str, x: Input, function: Function) -> Problem:
    """Its gradients are 1 or 2, so that 125 of them add up exactly even in bf16."""

    def compute(x: Tensor) -> dict[str, Tensor]:
        pooled = function(leaf := x.detach().requires_grad_())
        places = torch.arange(pooled.numel(), device=x.device).view(pooled.shape)
        (gradient,) = torch.autograd.grad(pooled, leaf, (1 + places % 7 % 2).to(x.dtype))
        return {"output": pooled, "grad x": gradient}

    return Problem(op, {"x": x}, compute, exact=True, backward=False, scratch=math.prod(x.shape))


def _fits(plan: Plan, row: Row, sizes: Sizes) -> bool:
    before, after = row["ratio"]
    side = sizes["side"] * max(1, after // before)
    elements: int = sizes["batch"] * sizes["channels"] * side ** row["rank"]
    return elements <= plan.sized(1 << 20, 1 << 16)


def _allowed(plan: Plan, row: Row) -> bool:
    return (row["rank"] == 2 or row["op"] not in _PLANAR) and _fits(plan, row, smallest(row))


def _drawn(plan: Plan, row: Row, rng: random.Random) -> Problem:
    sizes = draw_sizes(rng, row, partial(_fits, plan, row))
    op, rank, kernel, (before, after) = row["op"], row["rank"], row["kernel"], row["ratio"]
    # The other sides differ, or a kernel could confuse them unseen.
    sides = [max(6, sizes["side"] - 3 * rng.randrange(3) * bool(n)) for n in range(rank)][::-1]
    options: dict[str, object]
    backward, terms = True, kernel**rank
    if op in ("max", "avg"):
        function = getattr(functional, f"{op}_pool{rank}d")
        options = {"kernel_size": kernel, "stride": row["stride"], "ceil_mode": row["option"]}
        options["padding"] = kernel // 2 * row["padded"]
        if row["variant"]:
            options |= {"dilation": 2} if op == "max" else {"count_include_pad": False}
            sides = [max(side, 2 * kernel) for side in sides]
        # The known fault "padded-average-pool". A 1-D pool is a 2-D one inside.
        backward = op == "max" or not row["padded"] or rank == 3 or row["layout"] in _CHANNELS_FIRST
    elif op.startswith("adaptive"):
        function = getattr(functional, f"{op}_pool{rank}d")
        options, terms = {"output_size": kernel if row["padded"] else 1}, math.prod(sides)
    elif op in ("reflect", "replicate"):
        function, terms = functional.pad, (kernel + 1) ** rank
        options = {"pad": (kernel, row["stride"]) * rank, "mode": op}
    else:
        function, smooth = functional.interpolate, not op.startswith("nearest")
        corner = int(smooth and row["option"] and op != "antialias")
        sides = [side // before * before + corner for side in sides]
        linear = ("linear", "bilinear", "trilinear")[rank - 1]
        options = {"size": [(side - corner) // before * after + corner for side in sides]}
        options["mode"] = linear if op in ("linear", "antialias") else op
        options |= {"align_corners": bool(corner), "antialias": op == "antialias"} if smooth else {}
        terms = (max(before, after) * (4 if op == "bicubic" else 2)) ** rank
        # A GPU's gradient of the nearest pixel goes by the inverse ratio, which must be exact too.
        backward = smooth or before != 3
    # GPUs add a gradient's terms with atomics, in the input's own type.
    in_half, values = {"grad x": 2**rank if op.startswith("adaptive") else terms}, _VALUES
    if (op, rank) == ("adaptive_avg", 3):
        # So does the CPU with this pool's window, where terms of one sign would be lost whole.
        in_half["output"], values = terms // kernel**rank, normal()
    x = Input((sizes["batch"], sizes["channels"], *sides), values, row["layout"])
    name = " ".join([function.__name__, *(f"{key}={value}" for key, value in options.items())])
    if op == "adaptive_max" and not plan.on_gpu:
        # On the CPU, torch 2.4 and 2.9 give the wrong place for this maximum in a half type.
        backward = row["dtype"] == "fp32"
    if op.endswith("max") and backward:
        return _maximum(name, x, partial(function, **options))
    return Problem(
        name,
        {"x": x},
        lambda x: function(x, **options),
        length=terms,
        exact=op.endswith("max"),
        half_roundings=2,
        half_terms=in_half,
        scratch=math.prod(x.shape) * max(1, after // before) ** rank,
        backward=backward,
    )


def cases(plan: Plan) -> Iterator[Case]:
    shape, other = plan.sized(((4, 33, 57, 64), (4, 64, 28, 31)), ((2, 5, 17, 16), (2, 16, 8, 9)))
    for name in _OPS:
        last = _problem(name, other, "channels_last")
        problems = [_problem(name, shape), replace(last, backward=name != "average")]
        if name == "average":
            problems.append(replace(last, compute=lambda x: functional.avg_pool2d(x, 3, 2)))
        yield from in_each_dtype(plan, name, problems, brief=name == "max")
    padded = _problem("average", other, "channels_last")
    copied = replace(padded, compute=lambda x: _OPS["average"](x.contiguous()))
    for dtype in plan.params["dtypes"]:
        run = WithWorkaround(lambda _: [padded], dtype, instead=lambda _: [copied])
        yield Case(f"average-padded-channels-last/{dtype}", run)
    yield from in_each_dtype(plan, "max-overlapping-gradient", [_overlapping_gradient()])
    yield from covering_cases(
        plan, "pooling", _AXES, partial(_drawn, plan), partial(_allowed, plan)
    )
