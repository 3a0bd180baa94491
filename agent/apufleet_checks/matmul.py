"""The `matmul` benchmark: the throughput of square products, with their output verified."""

from collections.abc import Iterator
from functools import partial

import torch

from apufleet_checks.cases import Case, Plan, Skip, Trial
from apufleet_checks.devices import DTYPES
from apufleet_checks.products import SCRATCH_BYTES, verify_product
from apufleet_checks.timing import time_calls, time_once

# Cheap even in a type that the CPU emulates.
_PILOT_SIZE = 256


def cases(plan: Plan) -> Iterator[Case]:
    sizes = plan.params["sizes"]
    for dtype in plan.params["dtypes"]:
        for size in sizes:
            yield Case(f"{dtype}/{size}", partial(_square, DTYPES[dtype], size), size == min(sizes))


def _square(dtype: torch.dtype, size: int, trial: Trial) -> None:
    matrix_bytes = size * size * dtype.itemsize
    trial.require_memory(device=3 * matrix_bytes, host=3 * matrix_bytes + SCRATCH_BYTES)
    trial.device.release_memory()
    if not trial.device.is_gpu:
        _skip_if_too_slow(trial, dtype, size)
    a, b = (_random(trial, dtype, size) for _ in range(2))
    left, right = trial.device.put(a), trial.device.put(b)
    product = torch.empty_like(left)
    timing = time_calls(
        trial,
        lambda: torch.mm(left, right, out=product),
        # A kernel that writes nothing must not be saved by an earlier call's output.
        prepare=lambda: product.fill_(torch.nan),
    )
    verify_product(trial, a, b, trial.device.fetch(product))
    timing.report(trial, 2 * size**3, "FLOP/s")


def _random(trial: Trial, dtype: torch.dtype, size: int) -> torch.Tensor:
    matrix = torch.empty(size, size, dtype=dtype)
    for rows in matrix.split(256):
        rows.copy_(torch.randn(rows.shape, generator=trial.generator))
        trial.beat()
    return matrix


def _skip_if_too_slow(trial: Trial, dtype: torch.dtype, size: int) -> None:
    """A CPU with no half-precision units can need hours for one call, which is not a hang."""
    if size <= _PILOT_SIZE:
        return
    pilot = torch.ones(_PILOT_SIZE, _PILOT_SIZE, dtype=dtype)
    seconds = min(time_once(trial, lambda: torch.mm(pilot, pilot))[1] for _ in range(3))
    predicted = seconds * (size / _PILOT_SIZE) ** 3
    # The margin is for the caches, which a larger product no longer fits.
    if 8 * predicted > trial.plan.stall_limit:
        raise Skip(
            f"one product would take {predicted:,.1f} s or more on this CPU, too close to the "
            f"{trial.plan.stall_limit:g} s after which a case counts as hung"
        )
