"""Patterns in host memory, written and read by the CPU, for a runtime that has no torch."""

import mmap
import random

from apufleet_checks.cases import MIB, Failure, Skip, Trial

BLOCK = 16 * MIB
FILLS = (0x00, 0xFF, 0x55, 0xAA)
# For the patterns themselves.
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
    noise = random.Random(trial.seed).randbytes(2 * BLOCK)
    with memory:
        _sweep(memory, "the address pattern", noise, trial)
        _sweep(memory, "its inverse", noise.translate(_INVERSE), trial)
        for byte in FILLS:
            _sweep(memory, f"the pattern {byte:#04x}", bytes([byte]) * len(noise), trial)
    return size


def _sweep(memory: mmap.mmap, name: str, pattern: bytes, trial: Trial) -> None:
    """All is written before any is read.

    Each block begins further into the pattern, so that two addresses which share storage show.
    """
    blocks = [slice(at, min(at + BLOCK, len(memory))) for at in range(0, len(memory), BLOCK)]
    for index, block in enumerate(blocks):
        memory[block] = memoryview(pattern)[8 * index :][: block.stop - block.start]
        trial.beat()
    for index, block in enumerate(blocks):
        # Unlike ==, this copies neither side.
        if not pattern.startswith(memoryview(memory)[block], 8 * index):
            pairs = enumerate(zip(memory[block], pattern[8 * index :], strict=False))
            wrong = (f"byte {at:,} is {a:#04x} and not {b:#04x}" for at, (a, b) in pairs if a != b)
            what = next(wrong, "it was wrong at the first reading only")
            raise Failure(f"{name}, in block {index + 1} of {len(blocks)} of host memory: {what}")
        trial.beat()
