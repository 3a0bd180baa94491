"""Tensors past 2 GiB and past 2³¹ elements, where an offset in 32 bits wraps around.

Each op works row by row. Its input is a few distinct rows, repeated on the device, and only a
sample of the result comes back. So the host holds and computes next to nothing.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from apufleet_checks.cases import Case, Plan, Skip, Trial
from apufleet_checks.devices import DTYPES
from apufleet_checks.judging.inputs import Input, Shape, integers, normal
from apufleet_checks.judging.problems import Outputs, Problem
from apufleet_checks.judging.verdicts import Judged
from apufleet_checks.numerics.convolutions import FP32_ROUNDINGS

# The first offset that a signed 32-bit integer cannot hold, in bytes or in elements.
LIMIT = 1 << 31
# An odd prime, so that an offset which wraps at a power of two lands on other values.
_DISTINCT = 13
# No multiple of 256: hipBLASLt has lost the last, partial tile of each row past 2 GiB.
_WIDTH = 4104
# The elements in each sample of rows, roughly.
_SAMPLE = 1 << 17
_DEPTH = 16


@dataclass(frozen=True)
class Op:
    function: Callable[..., Tensor]
    # One row of the input, and the elements in one row of the result.
    row: Shape
    result: int = _WIDTH
    others: Mapping[str, Input] = field(default_factory=dict)
    # More fields of the Problem.
    traits: Mapping[str, object] = field(default_factory=dict)
    # Whether torch's kernels for it take over 2³¹ elements. Some refuse, or work image by image.
    past_elements: bool = True
    indices: int = 0


_PRODUCT = {"length": _DEPTH, "matrix_units": True}
_OPS = {
    "mm": Op(
        lambda x, b: torch.mm(x, b),
        (_DEPTH,),
        others={"b": Input((_DEPTH, _WIDTH))},
        traits=_PRODUCT,
    ),
    "linear": Op(
        lambda x, weight, bias: functional.linear(x, weight, bias),
        (_DEPTH,),
        others={"weight": Input((_WIDTH, _DEPTH)), "bias": Input((_WIDTH,), normal(4))},
        traits=_PRODUCT,
    ),
    "mm-input": Op(
        lambda x, b: torch.mm(x, b),
        (_WIDTH,),
        8,
        {"b": Input((_WIDTH, 8))},
        {**_PRODUCT, "length": _WIDTH},
    ),
    "bmm": Op(
        lambda x: torch.bmm(x[:, :250], x[:, 250:].mT), (514, _DEPTH), 250 * 264, traits=_PRODUCT
    ),
    "add": Op(lambda x, y: x + y, (_WIDTH,), others={"y": Input((_WIDTH,))}),
    "copy": Op(lambda x: x.flip(1), (_WIDTH,), traits={"exact": True}),
    "sum": Op(lambda x: x.sum(1), (_WIDTH,), 1, traits={"length": _WIDTH}),
    "softmax": Op(lambda x: x.softmax(1), (_WIDTH,), traits={"length": _WIDTH}),
    "layer-norm": Op(
        lambda x: functional.layer_norm(x, (_WIDTH,)), (_WIDTH,), traits={"length": _WIDTH}
    ),
    "embedding": Op(
        lambda x, table: functional.embedding(x, table),
        (),
        others={"table": Input((64, _WIDTH))},
        traits={"exact": True},
        indices=64,
    ),
    "resize": Op(
        lambda x: functional.interpolate(x, scale_factor=4),
        (5, 33, 32),
        5 * 132 * 128,
        traits={"exact": True},
        past_elements=False,
    ),
    "convolution": Op(
        lambda x, weight: functional.conv2d(x, weight, padding=1),
        (2, 64, 65),
        32 * 64 * 65,
        {"weight": Input((32, 2, 3, 3), normal(0.25))},
        {**_PRODUCT, "half_roundings": 2, "fp32_roundings": FP32_ROUNDINGS},
        past_elements=False,
    ),
}


def _samples(rows: int, width: int, itemsize: int) -> dict[str, slice]:
    """The rows to compare: both ends, either side of each limit, and some from all over."""
    count = max(2, min(_SAMPLE // width, rows // 4))
    edges = {
        "2 GiB": LIMIT // itemsize // width,
        "4 GiB": 2 * LIMIT // itemsize // width,
        "2³¹ elements": LIMIT // width,
    }
    around = {
        f"rows around {name}": slice(max(row - count // 2, 0), min(row + count // 2 + 1, rows))
        for name, row in edges.items()
        if row < rows
    }
    step = rows // (2 * count) | 1
    return {
        "first rows": slice(0, count),
        **around,
        "last rows": slice(rows - count, rows),
        f"every {step:,}th row": slice(0, rows, step),
    }


def _problem(name: str, elements: int, itemsize: int) -> Problem:
    """One whose input or result, whichever is larger, is a little past this many elements."""
    op = _OPS[name]
    width = max(math.prod(op.row), op.result)
    copies = math.ceil(elements * 1.01 / width / _DISTINCT)
    rows = copies * _DISTINCT
    samples = _samples(rows, width, itemsize)

    def compute(x: Tensor, **others: Tensor) -> Outputs:
        result = op.function(x.repeat(copies, *(1 for _ in op.row)), **others)
        return {label: result[picked].clone() for label, picked in samples.items()}

    def reference(x: Tensor, **others: Tensor) -> Outputs:
        result = op.function(x, **others)
        return {
            label: result[torch.arange(*picked.indices(rows)) % _DISTINCT]
            for label, picked in samples.items()
        }

    x = Input((_DISTINCT, *op.row), integers(op.indices) if op.indices else normal())
    return Problem(
        f"{name} of x repeated to {rows:,} rows",
        {"x": x, **op.others},
        compute,
        reference,
        backward=False,
        scratch=8 * max(_SAMPLE, width),
        device_scratch=rows * (math.prod(op.row) + op.result),
        cpu_context=False,
        **{"half_roundings": 1.5, **op.traits},  # type: ignore[arg-type]
    )


def _problems(name: str, dtype: str, largest: int, _: object) -> list[Problem]:
    itemsize = DTYPES[dtype].itemsize
    sizes = [LIMIT // itemsize, *[LIMIT] * _OPS[name].past_elements]
    return [_problem(name, size, itemsize) for size in sizes if size * itemsize < largest]


@dataclass(frozen=True)
class Huge(Judged):
    def __call__(self, trial: Trial) -> None:
        if trial.plan.params["huge"] <= LIMIT:
            raise Skip("it needs tensors of over 2 GiB; to allow them, give --param huge=9GiB")
        super().__call__(trial)


def cases(plan: Plan) -> Iterator[Case]:
    for name in _OPS:
        for dtype in plan.params["dtypes"]:
            problems = partial(_problems, name, dtype, plan.params["huge"])
            yield Case(f"{name}/{dtype}", Huge(problems, dtype))
