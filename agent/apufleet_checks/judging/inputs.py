"""A problem's inputs: their values, drawn on the CPU, and their layout in the device's memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from apufleet_checks.devices import Device
from apufleet_checks.judging.blame import not_under_test

Shape = tuple[int, ...]
Values = Callable[[Shape, torch.Generator], torch.Tensor]
# transposed: the last two dimensions swapped. heads_last: the second and third, as attention's
# projections leave them. strided: every second element. padded: rows inside a wider buffer.
# misaligned: contiguous, but one element past where vector loads could start. cropped: a window
# of a buffer that is larger in every dimension but the first. channels_last_cropped: both.
# trimmed: the start of each row of a wider buffer, as models cut a mask to length.
Layout = Literal[
    "contiguous",
    "transposed",
    "heads_last",
    "channels_last",
    "strided",
    "padded",
    "misaligned",
    "trimmed",
    "cropped",
    "channels_last_cropped",
]

# Fills the gaps of a layout, so that a kernel which reads them gives itself away.
_JUNK = 77
# The dimension that a layout moves, and where to.
_MOVED = {"transposed": (-2, -1), "heads_last": (1, 2), "channels_last": (1, -1)}


def normal(scale: float = 1, mean: float = 0) -> Values:
    return lambda shape, generator: torch.empty(shape).normal_(mean, scale, generator=generator)


def uniform(low: float, high: float) -> Values:
    return lambda shape, generator: torch.empty(shape).uniform_(low, high, generator=generator)


def integers(high: int, low: int = 0) -> Values:
    return lambda shape, generator: torch.randint(low, high, shape, generator=generator)


def booleans(share: float = 0.5) -> Values:
    return lambda shape, generator: torch.rand(shape, generator=generator).double() < share


def away_from(*kinks: float, scale: float = 1) -> Values:
    """Normal values that no rounding can carry across a point where the gradient jumps."""

    def draw(shape: Shape, generator: torch.Generator) -> torch.Tensor:
        values = normal(scale)(shape, generator).double()
        for kink in kinks:
            gap = 0.05 * max(abs(kink), 1)
            values += ((values - kink).abs() < gap).double() * 2 * gap
        return values

    return draw


def with_non_finite(shape: Shape, generator: torch.Generator) -> torch.Tensor:
    """A NaN in the first row and an infinity in the last, which a GradScaler needs to see."""
    values = normal()(shape, generator)
    values.view(-1)[1], values.view(-1)[-2] = math.nan, math.inf
    return values


def distinct(shape: Shape, generator: torch.Generator) -> torch.Tensor:
    """No ties among up to 3,072 values in any of the types, so that each maximum is unique."""
    rank = torch.randperm(math.prod(shape), generator=generator).reshape(shape).double()
    # A sign, the 7 bits of bf16's fraction, and 12 exponents that fp16 holds.
    sign, fraction, exponent = 1 - rank % 2 * 2, rank // 2 % 128, rank // 256 % 12 - 6
    return sign * (1 + fraction / 128) * 2**exponent


_STANDARD = normal()


@dataclass(frozen=True)
class Input:
    shape: Shape
    values: Values = _STANDARD
    layout: Layout = "contiguous"
    # Whether to check the gradient, if the values are floating point.
    grad: bool = True
    # For one that stays in a type of its own, such as fp32 statistics beside half activations.
    dtype: torch.dtype | None = None
    # A further factor in fp32 and bf16, for magnitudes that fp16 cannot hold.
    beyond_fp16: float = 1

    def draw(self, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
        """Already rounded, so that the device and the reference start from the same numbers."""
        values = self.values(self.shape, generator)
        if self.beyond_fp16 != 1 and dtype != torch.float16:
            values = values.double() * self.beyond_fp16
        return values.to(self.dtype or dtype) if values.is_floating_point() else values

    def __str__(self) -> str:
        layout = "" if self.layout == "contiguous" else f" {self.layout}"
        return f"{list(self.shape)}{layout}"


def place(values: torch.Tensor, layout: Layout, device: Device) -> torch.Tensor:
    """Arranged on the CPU, so that only a plain copy stands between the values and the kernel."""
    buffer, view = _arranged(values, layout)
    return view(device.put(buffer))


@not_under_test("laying out the inputs")
def _arranged(
    values: torch.Tensor, layout: Layout
) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]:
    """A contiguous buffer, and the view of it that holds the values."""
    if layout == "contiguous":
        return values, lambda buffer: buffer
    if layout == "misaligned":
        shifted = torch.cat([values.new_zeros(1), values.flatten()])
        return shifted, lambda buffer: buffer[1:].view(values.shape)
    if layout == "channels_last_cropped":
        larger, crop = _arranged(values.movedim(1, -1), "cropped")
        return larger, lambda buffer: crop(buffer).movedim(-1, 1)
    if layout in _MOVED:
        source, target = _MOVED[layout]
        moved = values.movedim(source, target).contiguous()
        return moved, lambda buffer: buffer.movedim(target, source)
    sizes = values.shape[1:] if layout == "cropped" else values.shape[-1:]
    strided, start = layout == "strided", int(layout != "trimmed")
    window = (
        ...,
        *(slice(0, None, 2) if strided else slice(start, start + size) for size in sizes),
    )
    wider = [2 * size if strided else size + 3 for size in sizes]
    larger = values.new_full((*values.shape[: values.dim() - len(sizes)], *wider), _JUNK)
    larger[window] = values
    return larger, lambda buffer: buffer[window]
