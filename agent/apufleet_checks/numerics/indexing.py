"""Indexing, embedding and scattering with repeated indices, and plain movement of data."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from apufleet_checks.cases import Case, Plan
from apufleet_checks.judging.inputs import Input, Layout, booleans, integers
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.verdicts import in_each_dtype
from apufleet_checks.numerics.shapes import draw_layout, draw_rows, draw_size


def _wide(index: Tensor, table: Tensor) -> Tensor:
    return index[:, None].expand(-1, table.shape[1])


# Each takes a table and the indices of some of its rows. Their gradients add into repeated rows.
_READS: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = {
    "embedding": lambda table, index: functional.embedding(index, table),
    "embedding-padding": lambda table, index: functional.embedding(index, table, padding_idx=0),
    "index-select": lambda table, index: table.index_select(0, index),
    "index": lambda table, index: table[index],
    "gather": lambda table, index: table.gather(0, _wide(index, table)),
}
# These also take one row for each index, and add it in.
_WRITES: Mapping[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "index-add": lambda table, index, rows: table.index_add(0, index, rows),
    "index-put": lambda table, index, rows: table.index_put((index,), rows, accumulate=True),
    "scatter-add": lambda table, index, rows: table.scatter_add(0, _wide(index, table), rows),
    "scatter-reduce": lambda table, index, rows: table.scatter_reduce(
        0, _wide(index, table), rows, "sum"
    ),
}
# Each takes a matrix and a mask of its shape.
_MOVES: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = {
    "contiguous": lambda x, _: x.T.contiguous(),
    "clone": lambda x, _: x.clone(),
    "cat": lambda x, _: torch.cat([x[:, 5:], x[:, :5]], 1),
    "cat-many": lambda x, _: torch.cat(x.detach().flatten()[:1300].split(10)[::-1]),
    "masked-scatter": lambda x, mask: x.detach().masked_scatter(mask, x.detach().flip(0)),
    "stack": lambda x, _: torch.stack([x[1:17], x[17:33]], 1),
    "flip": lambda x, _: x.flip(0, 1),
    "roll": lambda x, _: x.roll((3, -7), (0, 1)),
    "tril": lambda x, _: x.tril(2),
    "triu": lambda x, _: x.triu(1),
    "pad": lambda x, _: functional.pad(x, (3, 1, 0, 2), value=0.5),
    "repeat": lambda x, _: x.detach().repeat(2, 3),
    "masked-fill": lambda x, mask: x.masked_fill(mask, -3),
    "slice-assign": lambda x, _: torch.zeros_like(x).slice_scatter(x[:, 1::2], 1, 1, None, 2),
}


def _problem(
    name: str, rows: int, width: int, count: int, layout: Layout = "contiguous"
) -> Problem:
    inputs = {
        "table": Input((rows, width), layout=layout),
        "index": Input((count,), integers(rows)),
    }
    if name in _WRITES:
        inputs["rows"] = Input((count, width), layout=layout)
    repeats = math.ceil(count / rows) + 4
    return Problem(
        name,
        inputs,
        _READS[name] if name in _READS else _WRITES[name],
        length=repeats,
        # GPUs add these with atomics, in the table's own type.
        half_roundings=1 + math.sqrt(repeats) / 4,
        scratch=count * width,
    )


def _permutation(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.rand(shape, dtype=torch.float64, generator=generator).argsort(-1)


def _exact_scatters() -> Iterator[Problem]:
    x, order, index = (
        Input((33, 130)),
        Input((33, 130), _permutation),
        Input((33, 130), integers(9)),
    )

    def problem(name: str, compute: Callable[..., Tensor], index: Input) -> Problem:
        return Problem(name, {"x": x, "index": index}, compute, exact=True)

    yield problem("scatter", lambda x, index: torch.zeros_like(x).scatter(1, index, x), order)
    yield problem("gather", lambda x, index: x.gather(1, index), order)
    yield problem(
        "index_copy",
        lambda x, index: torch.zeros_like(x).index_copy(1, index, x),
        Input((130,), _permutation),
    )
    yield problem(
        "scatter_reduce amax",
        lambda x, index: x.detach().scatter_reduce(1, index, x.detach(), "amax"),
        index,
    )
    # Counts have no rounding to hide a lost atomic update behind.
    counting = problem(
        "integer scatter_add",
        lambda x, index: torch.zeros_like(index).scatter_add(1, index, (x > -1).long()),
        index,
    )
    yield replace(
        counting,
        reference=lambda x, index: torch.zeros_like(x).scatter_add(1, index, (x > -1).double()),
    )
    # How a key-value cache is written.
    yield problem(
        "index_put",
        lambda x, index: torch.zeros_like(x).index_put((index,), x),
        Input((33,), _permutation),
    )


def _move(name: str, shape: tuple[int, int], layout: Layout) -> Problem:
    inputs = {"x": Input(shape, layout=layout), "mask": Input(shape, booleans())}
    return Problem(name, inputs, lambda x, mask: _MOVES[name](x, mask), exact=True)


def _bags() -> Problem:
    def compute(table: Tensor, index: Tensor) -> Tensor:
        return functional.embedding_bag(index, table, mode="sum")

    inputs = {"table": Input((50, 72)), "index": Input((40, 9), integers(50))}
    return Problem("embedding_bag", inputs, compute, length=16, half_roundings=2)


def _drawn(plan: Plan, rng: random.Random) -> Iterator[Problem]:
    for name in rng.sample(sorted([*_READS, *_WRITES]), 3):
        count, width = draw_rows(rng, plan.sized(1 << 21, 1 << 14))
        yield _problem(name, draw_size(rng, count, count // 64 + 1), width, count, draw_layout(rng))


def cases(plan: Plan) -> Iterator[Case]:
    sized = plan.sized
    for name in (*_READS, *_WRITES):
        problems = [
            _problem(name, 20, 65, 100),
            _problem(name, 1, 64, 33, "strided"),
            _problem(name, 9, sized(4096, 1030), 12, "transposed"),
            # Above 3,072 indices, embedding's gradient sorts them first.
            _problem(name, 300, sized(256, 3), 5000),
        ]
        if plan.on_gpu or name in ("embedding", "index-select", "index-add"):
            problems.append(_problem(name, 128_256, sized(32, 1), 2000))
        yield from in_each_dtype(plan, name, problems, brief=name in ("embedding", "index-add"))
    lookup = _problem("embedding", 500, 1027, sized(4100, 1025))
    yield from in_each_dtype(plan, "embedding-large", [replace(lookup, backward=plan.on_gpu)])
    yield from in_each_dtype(plan, "embedding-bag", [_bags()])
    yield from in_each_dtype(plan, "scatter-exact", _exact_scatters())
    layouts: tuple[tuple[tuple[int, int], Layout], ...] = (
        (sized((1027, 2051), (131, 259)), "contiguous"),
        ((64, 128), "transposed"),
        ((33, 65), "padded"),
    )
    moves = [_move(name, shape, layout) for name in _MOVES for shape, layout in layouts]
    yield from in_each_dtype(plan, "moves", moves)
    yield from in_each_dtype(plan, "drawn", partial(_drawn, plan))
