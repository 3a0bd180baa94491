"""Holds a timed result to float64 closely enough to catch gross damage, such as a lost tile."""

import torch

from apufleet_checks.cases import Failure
from apufleet_checks.judging.blame import not_under_test

# Enough for rounding errors to average out, and few enough for one wrong tile to show.
_BLOCK = 1024


@not_under_test("the comparison")
def require_close(what: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """Each block's error may be this share of its own size plus the typical block's."""
    sizes = _block_norms(expected)
    sizes = sizes + sizes.square().mean().sqrt()
    errors = _block_norms(got.double() - expected)
    # Written so that a NaN counts as wrong.
    if (wrong := ~(errors <= tolerance * sizes)).any():
        first = int(wrong.nonzero()[0])
        raise Failure(
            f"wrong {what}: {int(wrong.sum()):,} of {len(wrong):,} blocks are off; the first, from "
            f"element {first * _BLOCK:,}, by {errors[first] / sizes[first]:.2g} of its scale, "
            f"where {tolerance:.2g} is allowed"
        )


@not_under_test("the comparison")
def require_finite(what: str, got: torch.Tensor) -> None:
    if count := int((~got.isfinite()).sum()):
        raise Failure(f"wrong {what}: {count:,} of {got.numel():,} elements are NaN or infinite")


def _block_norms(values: torch.Tensor) -> torch.Tensor:
    padded = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % _BLOCK))
    return padded.view(-1, _BLOCK).square().sum(1).sqrt()
