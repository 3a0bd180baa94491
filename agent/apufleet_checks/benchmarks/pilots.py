"""Short trial runs, which keep a benchmark from starting what it could not finish in time."""

from collections.abc import Callable

import torch

from apufleet_checks.cases import Skip, Trial
from apufleet_checks.timing import time_once

# Cheap even in a type that the CPU emulates.
_SIZE = 256
_OPERATIONS = 2 * _SIZE**3


def skip_if_over_share(trial: Trial, step: Callable[[], object], scale: float, steps: int) -> None:
    """Skip unless the case has time for `steps` steps, each `scale` times as long as this one."""
    share = trial.plan.time_share
    # The first call compiles kernels, and the best of the others is spared by a busy moment.
    predicted = scale * min(time_once(trial, step)[1] for _ in range(3))
    if steps * predicted > share:
        raise Skip(
            f"by a smaller batch, one step would take {predicted:,.1f} s, and {steps} are needed "
            f"within this case's {share:,.0f} s of the timeout; give a longer --timeout, or "
            "fewer cases"
        )


def skip_if_too_slow(trial: Trial, dtype: torch.dtype, operations: float) -> None:
    """A CPU with no half-precision units can need hours for one call, which is not a hang."""
    if trial.plan.on_gpu or operations <= _OPERATIONS:
        return
    pilot = torch.ones(_SIZE, _SIZE, dtype=dtype)
    seconds = min(time_once(trial, lambda: torch.mm(pilot, pilot))[1] for _ in range(3))
    predicted = seconds * operations / _OPERATIONS
    # The margin is for the caches, which larger work no longer fits.
    if 8 * predicted > trial.plan.stall_limit:
        raise Skip(
            f"one call would take {predicted:,.1f} s or more on this CPU, too close to the "
            f"{trial.plan.stall_limit:g} s after which a case counts as hung"
        )
