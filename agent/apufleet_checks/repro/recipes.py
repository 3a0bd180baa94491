"""One call of an operator as plain data, from which its inputs can be made in any size."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from apufleet_checks.calls.call import Call, mapped
from apufleet_checks.calls.references import ATTENTION


@dataclass(frozen=True)
class Layout:
    """How a tensor lies in memory. The default is contiguous."""

    # The dimensions from the outermost to the innermost, if not in their own order.
    order: tuple[int, ...] = ()
    # By dimension: the elements that its stride skips. Empty if there are none.
    gaps: tuple[int, ...] = ()
    offset: int = 0
    # The dimensions whose stride is 0.
    expanded: tuple[int, ...] = ()

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        found, span = [0] * len(shape), 1
        for dim in reversed(self.order or range(len(shape))):
            found[dim] = span + (self.gaps[dim] if self.gaps else 0)
            span = found[dim] * shape[dim]
        return tuple(found)


@dataclass(frozen=True)
class Operand:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout = Layout()
    # Code that makes its values, from {shape}, {limit} or {window}. Empty for its real values.
    values: str = ""
    # Choices for `values`, the plainest first.
    draws: tuple[str, ...] = ()
    # For integers: one more than the largest.
    limit: int = 0
    # Whether it stays on the CPU, as a step count may.
    on_host: bool = False

    @property
    def is_real(self) -> bool:
        """Whether it has the values that the call had, from a file or written out."""
        return not self.values or self.values.startswith("torch.tensor(")

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Its shape before any expansion."""
        return tuple(1 if d in self.layout.expanded else n for d, n in enumerate(self.shape))


@dataclass(frozen=True)
class Recipe:
    # Such as "aten.mm.default".
    op: str
    # As in a Call, with an Operand for each tensor.
    arguments: Mapping[str, Any]
    # As torch.device takes it.
    device: str
    # Which of its results is wrong.
    result: int = 0
    # Torch's switches, as lines of code, and the variables that were set.
    switches: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    # Whether to call `torch.mm`, and not `torch.ops.aten.mm`.
    public: bool = False
    # The most times that it is run, for a fault that comes and goes.
    repeats: int = 1
    seed: int = 0

    @property
    def call(self) -> Call:
        op = functools.reduce(getattr, self.op.split("."), torch.ops)
        return Call(op, dict(self.arguments), self.device != "cpu")

    @property
    def name(self) -> str:
        return self.op.split(".")[1]

    @property
    def is_attention(self) -> bool:
        return bool(ATTENTION.fullmatch(self.name))

    @property
    def operands(self) -> list[Operand]:
        return list(operands_in(self.arguments))

    @property
    def dtype(self) -> torch.dtype:
        """The least precise among its inputs."""
        kinds = [each.dtype for each in self.operands]
        floats = (each for each in kinds if each.is_floating_point)
        return max(floats, key=lambda each: torch.finfo(each).eps, default=kinds[0])

    def with_operands(self, change: Callable[[Operand], Operand]) -> "Recipe":
        def of_item(item: Any) -> Any:
            return change(item) if isinstance(item, Operand) else item

        return replace(self, arguments=mapped(self.arguments, of_item))


def operands_in(value: Any) -> Iterator[Operand]:
    if isinstance(value, Operand):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from operands_in(item)
