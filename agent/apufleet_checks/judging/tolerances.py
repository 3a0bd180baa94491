"""How far each element of a result may lie from float64.

The reference is computed again with every input and every intermediate value nudged at random by
the size of an honest rounding error. How far an element moves is its *spread*. So the tolerance
follows from the type, the length of the sums and the conditioning of the problem, and never from
what some kernel happens to give.
"""

import functools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# One element may be this many spreads off, and the root mean square of all of them this many.
# Rounding to nearest gives 0.2 to 0.3 spreads, in the mean.
WORST_SPREADS = 8.0
OVERALL_SPREADS = 1.0

_CHUNK = 1 << 17


@functools.cache
def _noise() -> torch.Tensor:
    """Slices of this serve for all nudges, since drawing numbers would cost more than the rest."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2 * _CHUNK, dtype=torch.float64, generator=generator)


class Nudging(TorchDispatchMode):
    """Puts a random relative error of this size into the float64 result of every operation."""

    def __init__(self, size: float, seed: int, beat: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size = size
        self._offsets = random.Random(seed)
        self._beat = beat
        self._noise = _noise()
        self._one = torch.ones((), dtype=torch.float64)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first use imports the whole compiler.
        return False

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        returned = func(*args, **(kwargs or {}))
        if not func.is_view and func.overloadpacket not in _NO_ARITHMETIC:
            for result in returned if isinstance(returned, tuple | list) else (returned,):
                if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
                    self.nudge(result)
            self._beat()
        return returned

    def nudge(self, tensor: torch.Tensor) -> torch.Tensor:
        for chunk in _chunks(tensor):
            start = self._offsets.randrange(_CHUNK)
            # As a factor, which leaves an infinity what it is.
            chunk.mul_(self._one.add(self._noise[start : start + len(chunk)], alpha=self._size))
        return tensor


_NO_ARITHMETIC = {
    getattr(torch.ops.aten, name)
    for name in (
        *("_unsafe_view", "clone", "_to_copy", "copy_", "cat", "stack", "masked_fill", "where"),
        *("empty", "empty_like", "zeros", "zeros_like", "ones_like", "new_zeros", "zero_", "fill_"),
        *("scalar_tensor", "slice_backward", "select_backward", "unsqueeze_", "squeeze_"),
    )
}


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Its memory in flat pieces, in whatever order. A tensor with gaps has none."""
    count = tensor.numel()
    if not tensor.is_contiguous():
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if span != count:
            return
    flat = tensor.as_strided((count,), (1,))
    yield from (flat,) if count <= _CHUNK else flat.split(_CHUNK)


def squared_spread(
    moved: torch.Tensor, expected: torch.Tensor, precision: float, dtype: torch.dtype
) -> torch.Tensor:
    """From `moved`, the mean square of each element's moves, which this overwrites.

    A few moves say little about one element, which may have stayed put by chance. So its own size
    counts as well, and so do the moves of its row or of the whole result, whichever are larger.
    """
    if not (floor := _floor(moved)).isfinite().all():
        expected, floor = expected.nan_to_num(0, 0, 0), _floor(moved.nan_to_num_(0, 0))
    moved.addcmul_(expected, expected, value=precision**2)
    return moved.add_(floor + _underflow(dtype) ** 2)


def least_squared_spread(
    expected: torch.Tensor, precision: float, dtype: torch.dtype
) -> torch.Tensor:
    """What `squared_spread` gives if only the last nudge moves the result, with no nudged run."""
    squares = expected.square()
    if not (floor := _floor(squares)).isfinite().all():
        floor = _floor(squares.nan_to_num_(0, 0))
    floor = floor * precision**2 + _underflow(dtype) ** 2
    return torch.add(floor, squares, alpha=2 * precision**2, out=squares)


def _floor(squares: torch.Tensor) -> torch.Tensor:
    """The mean of each row or of all, whichever is larger."""
    if squares.dim() < 2 or squares.shape[-1] < 8:
        return squares.mean()
    rows = squares.mean(-1, keepdim=True)
    return rows.clamp_(min=rows.mean())


def _underflow(dtype: torch.dtype) -> float:
    """Below the normal range, fp16 has a fixed spacing, and the wider types may flush to zero."""
    info = torch.finfo(dtype)
    return info.tiny * info.eps if dtype == torch.float16 else info.tiny


def overall_limit(count: int) -> float:
    """A mean over few elements is itself uncertain."""
    return OVERALL_SPREADS + (WORST_SPREADS - OVERALL_SPREADS) / math.sqrt(count)
