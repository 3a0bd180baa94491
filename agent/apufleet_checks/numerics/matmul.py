"""Matrix products: plain, with a bias, and batched."""

import dataclasses
import math
import random
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from apufleet_checks.cases import Case, Plan, Skip, Trial
from apufleet_checks.judging.covering import Axes, Row, covering_cases
from apufleet_checks.judging.inputs import Input, Layout, normal
from apufleet_checks.judging.problems import Compute, Problem
from apufleet_checks.judging.verdicts import in_each_dtype, judge
from apufleet_checks.numerics.shapes import Sizes, between, draw_sizes, smallest

# Rows, the length of the sums, and columns.
Size = tuple[int, int, int]
Form = Callable[..., Problem]

_LAYOUTS: tuple[tuple[Layout, Layout], ...] = (
    ("contiguous", "transposed"),
    ("transposed", "contiguous"),
    ("transposed", "transposed"),
    ("strided", "padded"),
    ("padded", "strided"),
)
# The reference nudges both operands and the result, but a product rounds only its result. This
# makes the three nudges together as large as one.
_HALF_ROUNDINGS = 1 / math.sqrt(3)
# TF32 keeps 10 bits of the fraction, and may truncate.
TF32_ROUNDINGS = 2.0**14
# A prime beyond any tile, so that a row which is written to the wrong tile is wrong there.
_DISTINCT_ROWS = 521


def _product(op: str, size: Size, compute: Compute, batch: int = 1, **inputs: Input) -> Problem:
    m, k, n = size
    length = {"output": k, "grad a": n * batch, "grad b": m * batch, "grad bias": m * batch}
    scratch = batch * m * n
    return Problem(
        op,
        inputs,
        compute,
        length=length,
        half_roundings=_HALF_ROUNDINGS,
        matrix_units=True,
        even=True,
        scratch=scratch,
    )


def plain(size: Size, a: Layout = "contiguous", b: Layout = "contiguous") -> Problem:
    m, k, n = size
    left, right = Input((m, k), layout=a), Input((k, n), layout=b)
    return _product("mm", size, lambda a, b: torch.mm(a, b), a=left, b=right)


def with_bias(size: Size, a: Layout = "contiguous", b: Layout = "transposed") -> Problem:
    """By default in the layout of a Linear layer. The bias is as large as the product."""
    _, k, n = size
    inputs = {**plain(size, a, b).inputs, "bias": Input((n,), normal(max(k, 1) ** 0.5))}
    return _product("addmm", size, lambda a, b, bias: torch.addmm(bias, a, b), 1, **inputs)


def batched(
    size: Size, a: Layout = "contiguous", b: Layout = "contiguous", batch: int = 2
) -> Problem:
    m, k, n = size
    left, right = Input((batch, m, k), layout=a), Input((batch, k, n), layout=b)
    return _product("bmm", size, lambda a, b: torch.bmm(a, b), batch, a=left, b=right)


_FORMS: dict[str, Form] = {"plain": plain, "bias": with_bias, "batched": batched}
_AXES: Axes = {
    "form": tuple(_FORMS),
    "batch": between(1, 4, 130),
    **dict.fromkeys("mkn", between(1, 2, 16, 130, 1020, 8200)),
    **dict.fromkeys("ab", ("contiguous", "transposed", "strided", "padded", "misaligned")),
}


def _forward(problem: Problem) -> Problem:
    return dataclasses.replace(problem, backward=False)


def _with_repeated_rows(size: Size) -> Problem:
    """Forward only. The reference multiplies each distinct row once, and all are still compared."""
    m, k, _ = size
    order = torch.arange(m) % _DISTINCT_ROWS
    a = Input((m, k), lambda _, generator: normal()((_DISTINCT_ROWS, k), generator)[order])
    problem = _forward(plain(size))
    return dataclasses.replace(
        problem,
        inputs={**problem.inputs, "a": a},
        reference=lambda a, b: (a[:_DISTINCT_ROWS] @ b)[order],
    )


def _large_magnitudes(form: Form) -> Problem:
    """Results near the top of fp16's range, and in the other types far beyond it."""
    problem = form((48, 64, 40))
    inputs = dict(problem.inputs)
    for name in ("a", "b"):
        inputs[name] = dataclasses.replace(inputs[name], values=normal(25), beyond_fp16=1e5)
    return dataclasses.replace(problem, inputs=inputs)


def _fits(plan: Plan, row: Row, sizes: Sizes) -> bool:
    m, k, n = sizes["m"], sizes["k"], sizes["n"]
    batch = sizes["batch"] if row["form"] == "batched" else 1
    elements, work = plan.sized((1 << 22, 1 << 30), (1 << 18, 1 << 21))
    return batch * max(m * k, k * n, m * n) <= elements and batch * m * k * n <= work


def _drawn(plan: Plan, row: Row, rng: random.Random) -> Problem:
    sizes = draw_sizes(rng, row, partial(_fits, plan, row))
    batch = {"batch": sizes["batch"]} if row["form"] == "batched" else {}
    return _FORMS[row["form"]]((sizes["m"], sizes["k"], sizes["n"]), row["a"], row["b"], **batch)


def _has_form(name: str, row: Row) -> bool:
    return bool(row["form"] == name)


def _other_forms() -> Iterator[Problem]:
    size = m, k, n = 33, 130, 47
    a, b, vector = Input((m, k)), Input((k, n)), Input((k,))
    full = Input((m, n), normal(10))
    yield _product("mv", size, lambda a, b: torch.mv(a, b), a=a, b=vector)
    yield _product("dot", (1, 5000, 1), lambda a, b: a.dot(b), a=Input((5000,)), b=Input((5000,)))
    yield _product(
        "addmv",
        size,
        lambda a, b, bias: torch.addmv(bias, a, b),
        a=a,
        b=vector,
        bias=Input((m,), normal(10)),
    )
    yield _product(
        "addmm with alpha and beta",
        size,
        lambda a, b, bias: torch.addmm(bias, a, b, alpha=0.5, beta=-2),
        a=a,
        b=b,
        bias=full,
    )
    yield _product(
        "baddbmm",
        size,
        lambda a, b, bias: torch.baddbmm(bias, a, b, alpha=0.5, beta=-2),
        3,
        a=Input((3, m, k)),
        b=Input((3, k, n)),
        bias=full,
    )
    yield _product(
        "bmm of one matrix with many",
        size,
        lambda a, b: torch.bmm(a.expand(3, -1, -1), b),
        3,
        a=a,
        b=Input((3, k, n)),
    )
    yield _product(
        "broadcast matmul",
        size,
        lambda a, b: a @ b,
        6,
        a=Input((2, 1, m, k)),
        b=Input((3, k, n)),
    )
    yield _product(
        "linear",
        size,
        lambda a, b, bias: functional.linear(a, b, bias),
        4,
        a=Input((4, m, k)),
        b=Input((n, k)),
        bias=Input((n,), normal(10)),
    )


def _tf32(trial: Trial) -> None:
    if not trial.device.has_tf32:
        raise Skip("this device has no TF32")
    problems = [form(size) for form in (plain, with_bias) for size in ((512,) * 3, (129, 1025, 67))]
    allowed = [dataclasses.replace(each, fp32_roundings=TF32_ROUNDINGS) for each in problems]
    judge(trial, allowed, "fp32", tf32=True)


def cases(plan: Plan) -> Iterator[Case]:
    sized = plan.sized
    groups: dict[str, list[Size]] = {
        "tiles": [(16, 16, 16), (64, 64, 64), (32, 256, 128), *sized([(256, 1024, 512)], [])],
        "ragged": [(63, 65, 67), (129, 31, 33), (17, 257, 15), (40, 100, 130), (9, 1000, 20)],
        "degenerate": [(1, 1, 1), (1, 300, 1), (1, 64, 200), (200, 64, 1), (50, 1, 70), (8, 0, 8)],
        "deep": [sized((256, 8192, 256), (24, 8192, 24)), (4, 20_000, 4)],
        "decode": [(1, 4096, sized(2048, 48)), (sized(8, 2), 14336, sized(512, 6))],
    }
    for name, form in _FORMS.items():
        for group, sizes in groups.items():
            brief = group == "ragged"
            yield from in_each_dtype(plan, f"{name}-{group}", map(form, sizes), brief)
        size = sized((520, 264, 392), (40, 72, 56))
        yield from in_each_dtype(plan, f"{name}-layouts", [form(size, *pair) for pair in _LAYOUTS])
        yield from in_each_dtype(plan, f"{name}-magnitudes", [_large_magnitudes(form)])
    yield from covering_cases(
        plan,
        "matmul",
        _AXES,
        partial(_drawn, plan),
        lambda row: _fits(plan, row, smallest(row)),
        {f"{name}-drawn": partial(_has_form, name) for name in _FORMS},
    )
    # Over 2^19 rows, where hipBLASLt and rocBLAS have each returned garbage.
    tall = sized((600_000, 16, 16), (540_000, 2, 2))
    million = sized((4096, 4096, 4096), (1025, 4, 1024))
    large = {
        "plain-tall": [plain(tall)],
        "bias-tall": [sized(with_bias(tall), _forward(with_bias(tall)))],
        "plain-wide": [_forward(plain(tall[::-1])), *sized([plain((2048, 64, 4096))], [])],
        "plain-large": [_with_repeated_rows(million), plain(sized((2048,) * 3, (257, 256, 130)))],
        "bias-prefill": [with_bias(sized((512, 1024, 14336), (8, 8, 14336)))],
        "bias-vocabulary": [with_bias(sized((16, 64, 128_256), (2, 2, 70_001)))],
        "batched-many": [
            batched((4, 8, 4), batch=1100),
            _forward(batched(sized((4, 8, 4), (1, 2, 1)), batch=70_000)),
        ],
        "batched-heads": [
            sized(batched((1024, 128, 1024), batch=17), _forward(batched((256, 4, 256), batch=17)))
        ],
        "other-forms": list(_other_forms()),
    }
    for name, problems in large.items():
        yield from in_each_dtype(plan, name, problems)
    if "fp32" in plan.params["dtypes"]:
        yield Case("tf32", _tf32)
