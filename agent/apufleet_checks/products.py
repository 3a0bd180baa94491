"""Verifies a matrix product against float64 at far less than the cost of recomputing it.

Random projections see every element, but only large errors; a few whole rows are compared
element by element. Together they catch gross damage, such as a wrong tile or an unwritten output.
"""

import math

import torch

from apufleet_checks.cases import Failure, Trial
from apufleet_checks.judging.blame import not_under_test

_SAMPLED_ROWS = 16
_PROJECTIONS = 2
# Elements converted to float64 at a time: 32 MiB.
_BLOCK = 1 << 22
# Host memory for the blocks and what is computed from them.
SCRATCH_BYTES = 4 * 8 * _BLOCK


def relative_tolerance(dtype: torch.dtype, length: int) -> float:
    """The error allowed in a sum of `length` products, as a share of its typical size."""
    fp32 = torch.finfo(torch.float32).eps
    if dtype == torch.float32:
        # Rounding errors add up like a random walk; this is over 20 of its standard deviations.
        return 8 * fp32 * math.sqrt(length)
    # A few roundings to the half type, and an fp32 accumulator that may truncate at every step.
    return 2 * torch.finfo(dtype).eps + fp32 * length


@not_under_test("the float64 reference")
def verify_product(trial: Trial, a: torch.Tensor, b: torch.Tensor, product: torch.Tensor) -> None:
    """Fail unless `product` is a @ b. All three are on the CPU, and a and b have a mean of zero."""
    rows, columns = product.shape
    tolerance = relative_tolerance(a.dtype, a.shape[1])
    typical = math.sqrt(a.shape[1] * _mean_square(a) * _mean_square(b))

    drawn = torch.randint(rows, (_SAMPLED_ROWS,), generator=trial.generator)
    picked = torch.cat([drawn, torch.tensor([0, rows - 1])]).unique()
    expected = _times(trial, b.T, a[picked].double().T).T
    got = product[picked].double()
    allowed = tolerance * (expected.abs() + typical)
    # Written so that a NaN counts as wrong.
    if (wrong := ~((got - expected).abs() <= allowed)).any():
        row, column = wrong.nonzero()[0].tolist()
        raise Failure(
            f"wrong product: {int(wrong.sum()):,} of {wrong.numel():,} sampled elements are off; "
            f"[{int(picked[row])}, {column}] is {got[row, column]:.6g}, and should be "
            f"{expected[row, column]:.6g} ± {allowed[row, column]:.2g}"
        )

    signs = torch.randint(2, (columns, _PROJECTIONS), generator=trial.generator).double() * 2 - 1
    expected = _times(trial, a, _times(trial, b, signs))
    error = (_times(trial, product, signs) - expected).abs()
    if (wrong := ~(error <= 2 * tolerance * (expected.abs() + typical * columns**0.5))).any():
        bad = wrong.any(dim=1).nonzero().flatten()
        raise Failure(
            f"wrong product: {len(bad):,} of {rows:,} rows fail a random projection, "
            f"from row {int(bad[0])} to row {int(bad[-1])}"
        )


def _blocks(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(matrix.split(max(1, _BLOCK // matrix.shape[1])))


def _times(trial: Trial, matrix: torch.Tensor, thin: torch.Tensor) -> torch.Tensor:
    parts = []
    for block in _blocks(matrix):
        parts.append(block.double() @ thin)
        trial.beat()
    return torch.cat(parts)


def _mean_square(matrix: torch.Tensor) -> float:
    return float(_blocks(matrix)[0].double().square().mean())
