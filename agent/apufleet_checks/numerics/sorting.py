"""Sorting and selection, which must be exact."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.inputs import Input, Layout, Shape, distinct, integers, normal
from apufleet_checks.judging.problems import Outputs, Problem
from apufleet_checks.judging.verdicts import in_each_dtype
from apufleet_checks.numerics.shapes import draw_layout, draw_rows
from apufleet_checks.numerics.softmax import VOCABULARY

Select = Callable[[torch.Tensor, int], tuple[torch.Tensor, torch.Tensor]]

# Each gives values and their indices. Which of several equal values they take is left open.
_SELECTIONS: Mapping[str, Select] = {
    "sort": lambda x, dim: x.sort(dim),
    "sort-descending": lambda x, dim: x.sort(dim, descending=True),
    "topk": lambda x, dim: x.topk(min(50, x.shape[dim]), dim),
    "topk-smallest": lambda x, dim: x.topk(min(2, x.shape[dim]), dim, largest=False),
    "topk-half": lambda x, dim: x.topk((x.shape[dim] + 1) // 2, dim),
    "kthvalue": lambda x, dim: x.kthvalue(x.shape[dim] // 3 + 1, dim, keepdim=True),
    "median": lambda x, dim: x.median(dim, keepdim=True),
}


def _without_ties(name: str, shape: Shape, dim: int, layout: Layout = "contiguous") -> Problem:
    def compute(x: torch.Tensor) -> Outputs:
        values, indices = _SELECTIONS[name](x, dim)
        return {"values": values, "indices": indices}

    inputs = {"x": Input(shape, distinct, layout)}
    return Problem(f"{name} over dim {dim}", inputs, compute, exact=True)


def _with_ties(name: str, shape: Shape, layout: Layout = "contiguous") -> Problem:
    """Long rows have ties, so the indices need only point at their values, each once."""

    def compute(x: torch.Tensor) -> Outputs:
        values, indices = _SELECTIONS[name](x, -1)
        uses = torch.zeros_like(x, dtype=torch.int32)
        uses.scatter_add_(-1, indices, torch.ones_like(indices, dtype=torch.int32))
        return {"values": values, "x[indices]": x.gather(-1, indices), "most uses": uses.amax(-1)}

    inputs = {"x": Input(shape, normal(100), layout)}
    return Problem(name, inputs, compute, exact=True, backward=False)


def _exact(name: str, compute: Callable[..., torch.Tensor], **inputs: Input) -> Problem:
    return Problem(name, inputs, compute, exact=True)


def _drawn(plan: Plan, rng: random.Random) -> Iterator[Problem]:
    for name in rng.sample(sorted(_SELECTIONS), 3):
        yield _with_ties(name, draw_rows(rng, plan.sized(1 << 20, 1 << 14)), draw_layout(rng))


def cases(plan: Plan) -> Iterator[Case]:
    rows = plan.sized(16, 1)
    for name in _SELECTIONS:
        problems = [
            _without_ties(name, (23, 129), 1),
            _without_ties(name, (64, 32), 0, "strided"),
            _without_ties(name, (40, 1), 1),
            _with_ties(name, (2 * rows, 4099), "transposed"),
        ]
        if plan.on_gpu or name in ("sort-descending", "topk"):
            problems.append(_with_ties(name, (rows, VOCABULARY)))
        yield from in_each_dtype(plan, name, problems, brief=name == "topk")
    wide = Input((2 * rows, 5000))
    edges = Input((300,), lambda shape, generator: normal()(shape, generator).sort().values)
    groups = {
        "stable": [_exact("argsort", lambda x: x.argsort(dim=-1, stable=True), x=wide)],
        "argmax-vocabulary": [_exact("argmax", lambda x: x.argmax(-1), x=Input((2, VOCABULARY)))],
        "search": [
            _exact("searchsorted", lambda x, at: torch.searchsorted(at, x), x=wide, at=edges)
        ],
        "compaction": [
            replace(
                _exact("nonzero", lambda x: (x > 0.5).nonzero(), x=wide),
                reference=lambda x: (x > 0.5).double().nonzero(),
            ),
            _exact("masked_select", lambda x: x.detach().masked_select(x > 0.5), x=wide),
            replace(
                _exact("unique", lambda x: x.unique(), x=Input((5000,), integers(3000))),
                reference=lambda x: x.double().unique(),
            ),
        ],
    }
    for name, problems in groups.items():
        yield from in_each_dtype(plan, name, problems)
    yield from in_each_dtype(plan, "drawn", partial(_drawn, plan))
