"""Patterns in host memory, written and read by the CPU, for a runtime that has no torch."""

import mmap
import random
from collections.abc import Callable

from apufleet_checks.cases import MIB, Failure, Skip, Trial

BLOCK = 16 * MIB
FILLS = (0x00, 0xFF, 0x55, 0xAA)
# For the patterns themselves, and the block that is being compared.
_SPARE = 6 * BLOCK
_INVERSE = bytes(range(255, -1, -1))


def patterns(wanted: int, trial: Trial, share: float) -> int:
    """Fill at most this share of the budget with one pattern after another. Return the bytes."""
    budget = trial.plan.host_budget
    size = wanted if budget is None else min(wanted, max(int((budget - _SPARE) * share), BLOCK))
    trial.require_memory(device=0, host=size + _SPARE)
    trial.measure("size", size, "B")
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise Skip(f"{size // MIB:,} MiB cannot be allocated: {error.strerror}") from None
    noise = random.Random(trial.seed).randbytes(BLOCK)

    def own(index: int) -> bytes:
        """No block is like another, so that two addresses which share storage show."""
        return noise[8 * index :] + noise[: 8 * index]

    with memory:
        _sweep(memory, "the address pattern", own, trial)
        noise = noise.translate(_INVERSE)
        _sweep(memory, "its inverse", own, trial)
        for byte in FILLS:
            noise = bytes([byte]) * BLOCK
            _sweep(memory, f"the pattern {byte:#04x}", own, trial)
    return size


def _sweep(memory: mmap.mmap, name: str, make: Callable[[int], bytes], trial: Trial) -> None:
    """All is written before any is read."""
    starts = range(0, len(memory), BLOCK)
    for index, start in enumerate(starts):
        memory[start : start + BLOCK] = make(index)[: len(memory) - start]
        trial.beat()
    for index, start in enumerate(starts):
        found, expected = memory[start : start + BLOCK], make(index)[: len(memory) - start]
        if found != expected:
            at = next(at for at in range(len(found)) if found[at] != expected[at])
            raise Failure(
                f"{name}, in block {index + 1} of {len(starts)} of host memory: "
                f"byte {at:,} is {found[at]:#04x}, and was written as {expected[at]:#04x}"
            )
        trial.beat()
