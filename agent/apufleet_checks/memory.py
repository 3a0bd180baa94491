"""The `memory` check: what is stored on the device, or sent there, must stay as it was.

The agent adds the case `gtt-returned`, which can be judged only once the worker has gone.
"""

import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch

from apufleet_checks.cases import MIB, Case, Failure, Plan, Skip, Trial
from apufleet_checks.host_memory import BLOCK, FILLS
from apufleet_checks.judging.blame import not_under_test
from apufleet_checks.timing import time_once
from apufleet_checks.transfer import random_bytes, require_same_bits, size_name

_SMALLEST = 4 * MIB
# Of the budget, since the allocator holds more than it hands out.
_BUDGET_SHARE = 0.5
_CANARY = 64 * MIB
# Faulty stacks copy from a mapped file 300 to 1,000 times slower:
# https://github.com/ROCm/legacy-rocm-build/issues/6358
_SLOW_MAPPING = 10
# Seconds. A delay shorter than this may be the scheduler's.
_NOTICEABLE = 0.25


def cases(plan: Plan) -> Iterator[Case]:
    yield Case("patterns/small", partial(_small_or_large, _SMALLEST), brief=True)
    yield Case("patterns/large", partial(_small_or_large, plan.params["span"]))
    yield Case("churn", _churn)
    yield Case("small-copies", _small_copies)
    for size in plan.params["copies"]:
        yield Case(f"pageable/{size_name(size)}", partial(_pageable, size))
    yield Case("pinned", _pinned)
    yield Case("mapped", _mapped)


def _fitted(
    trial: Trial,
    wanted: int,
    host_copies: int = 0,
    spare: int = 4 * BLOCK,
    share: float = _BUDGET_SHARE,
) -> int:
    """As many of the wanted bytes as the budget allows. `spare` is for the host's comparisons."""
    plan = trial.plan
    on_host = host_copies + (not plan.on_gpu or plan.gpu_uses_host_memory)
    size = wanted
    if plan.on_gpu and plan.gpu_budget is not None:
        size = min(size, int(plan.gpu_budget * share))
    if on_host and plan.host_budget is not None:
        size = min(size, int((plan.host_budget - spare) * share / on_host))
    size = max(size // MIB * MIB, _SMALLEST) if size < wanted else wanted
    size = min(size, wanted)
    trial.require_memory(device=size, host=host_copies * size + min(spare, 4 * size))
    trial.device.release_memory()
    trial.measure("size", size, "B")
    if size < wanted:
        trial.message = f"scaled down from {size_name(wanted)} to {size_name(size)} by the budget"
    return size


def _addresses(index: int, words: int, key: int, place: torch.device) -> torch.Tensor:
    """No word is like another, so that two addresses which share storage show."""
    start = index * BLOCK // 8
    # An odd factor spreads the count over all 64 bits.
    return torch.arange(start, start + words, device=place).mul_(0x2545F4914F6CDD1D).add_(key)


def _small_or_large(wanted: int, trial: Trial) -> None:
    patterns(wanted, trial, _BUDGET_SHARE)


def patterns(wanted: int, trial: Trial, share: float) -> int:
    """Fill at most this share of the budget with one pattern after another. Return the bytes."""
    size, place = _fitted(trial, wanted, share=share) // 8 * 8, trial.device.place
    blocks = [
        torch.empty(min(BLOCK, size - start) // 8, dtype=torch.int64, device=place)
        for start in range(0, size, BLOCK)
    ]

    def sweep(name: str, make: Callable[[int, int, torch.device], torch.Tensor]) -> None:
        # All is written before any is read.
        for index, block in enumerate(blocks):
            block.copy_(make(index, len(block), place))
            trial.beat()
        for index, block in enumerate(blocks):
            with not_under_test("the reference"):
                expected = make(index, len(block), torch.device("cpu"))
            where = f"{name}, in block {index + 1} of {len(blocks)}"
            require_same_bits(trial.device.fetch(block), expected, where)
            trial.beat()

    def filled(byte: int, _: int, words: int, at: torch.device) -> torch.Tensor:
        return torch.full((words * 8,), byte, dtype=torch.uint8, device=at).view(torch.int64)

    sweep("the address pattern", lambda i, n, at: _addresses(i, n, trial.seed, at))
    sweep("its inverse", lambda i, n, at: _addresses(i, n, trial.seed, at).bitwise_not_())
    for byte in FILLS:
        sweep(f"the pattern {byte:#04x}", partial(filled, byte))
    return size


def _churn(trial: Trial) -> None:
    """An untouched tensor has been seen to turn to zeros while others came and went."""
    size, device = _fitted(trial, trial.plan.params["span"], host_copies=1), trial.device
    original = random_bytes(trial, min(_CANARY, size // 4) // 8 * 8)
    canary, room = device.put(original), size - len(original)
    draw, cycles = random.Random(trial.seed), trial.plan.params["cycles"]
    live: list[tuple[torch.Tensor, int, int]] = []

    def retire(cycle: int) -> None:
        block, byte, born = live.pop(draw.randrange(len(live)))
        if int(block.amin()) != byte or int(block.amax()) != byte:
            what = f"a block filled in cycle {born}, as read in cycle {cycle}"
            expected = torch.full((len(block),), byte, dtype=torch.uint8)
            require_same_bits(device.fetch(block), expected, what)
            raise Failure(f"{what}: it came back intact, but a kernel read other bytes")

    for cycle in range(1, cycles + 1):
        # Sizes on every scale, so that the allocator splits, merges and maps anew.
        for length in (draw.randint(1, room // 4), int((room / 4) ** draw.random())):
            while sum(len(block) for block, _, _ in live) + length > room:
                retire(cycle)
            byte = draw.randint(1, 255)
            live.append(
                (torch.full((length,), byte, dtype=torch.uint8, device=device.place), byte, cycle)
            )
        # Seldom, so that reserved memory has time to fragment.
        if cycle % 50 == 0 or device.reserved_memory() > 1.5 * size:
            device.release_memory()
        if cycle % 10 == 0 or cycle == cycles:
            require_same_bits(device.fetch(canary), original, f"the canary after cycle {cycle}")
        trial.beat()
    while live:
        retire(cycles)


def _small_copies(trial: Trial) -> None:
    """As a model is loaded, tensor by tensor. A lost completion interrupt shows as a hang."""
    trial.require_memory(device=MIB, host=2 * MIB)
    source, draw = random_bytes(trial, MIB), random.Random(trial.seed)
    count = trial.plan.sized(gpu=5000, cpu=1000)
    for number in range(1, count + 1):
        start = draw.randrange(MIB // 2)
        sent = source[start : start + int((MIB / 2) ** draw.random())].clone()
        there = trial.device.put(sent)
        trial.device.synchronize()
        require_same_bits(trial.device.fetch(there), sent, f"copy {number:,} of {count:,}")
        trial.beat()
    trial.message = f"{count:,} copies, each with a synchronisation"


def _pageable(wanted: int, trial: Trial) -> None:
    size = _fitted(trial, wanted, host_copies=2)
    sent = random_bytes(trial, size)
    there, up = time_once(trial, lambda: trial.device.put(sent))
    back, down = time_once(trial, lambda: trial.device.fetch(there))
    require_same_bits(back, sent, "after a round trip")
    _rates(trial, size, up, down)


def _pinned(trial: Trial) -> None:
    size = _fitted(trial, trial.plan.sized(gpu=256 * MIB, cpu=16 * MIB), host_copies=4)
    device = trial.device
    expected = random_bytes(trial, size)
    sent, back = device.pinned(expected), device.pinned(torch.zeros_like(expected))
    there = torch.zeros(size, dtype=torch.uint8, device=device.place)
    up = time_once(trial, lambda: there.copy_(sent, non_blocking=True))[1]
    # A copy that is still under way after its synchronisation would pick this up.
    sent.zero_()
    require_same_bits(device.fetch(there), expected, "after an asynchronous copy to the device")
    down = time_once(trial, lambda: back.copy_(there, non_blocking=True))[1]
    require_same_bits(back, expected, "after an asynchronous copy from the device")
    _rates(trial, size, up, down)
    if not device.is_gpu:
        trial.message = "through ordinary memory, since only a GPU has pinned memory"


def _mapped(trial: Trial) -> None:
    size = _fitted(trial, trial.plan.sized(gpu=256 * MIB, cpu=16 * MIB), host_copies=3)
    heap = random_bytes(trial, size)
    # Three mappings, since only the first copy from each has to fault its pages in.
    mappings = map_file(heap, 3)
    from_heap, from_file = [], []
    while mappings:
        from_heap.append(time_once(trial, lambda: trial.device.put(heap))[1])
        there, seconds = time_once(trial, partial(trial.device.put, mappings.pop()))
        from_file.append(seconds)
        require_same_bits(trial.device.fetch(there), heap, "after a copy from a mapped file")
        del there
    ratio = min(from_file) / min(from_heap)
    trial.measure("to_device", size / min(from_file), "B/s", "higher")
    trial.measure("mapped_slowdown", ratio, "")
    if ratio > _SLOW_MAPPING and min(from_file) > _NOTICEABLE:
        trial.warnings.append(
            f"a copy from a mapped file takes {ratio:.0f} times as long as one from the heap; load "
            "models without mmap (llama.cpp: --no-mmap, ComfyUI: --disable-mmap)"
        )


def map_file(data: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Private mappings of a file, as safetensors makes. They outlive the file's name."""
    # Written rather than mapped, so that a full disk is an error and no SIGBUS.
    buffer = bytearray(min(BLOCK, len(data)))
    try:
        with tempfile.NamedTemporaryFile(prefix="apufleet-") as file:
            for block in data.split(BLOCK):
                torch.frombuffer(buffer, dtype=torch.uint8)[: len(block)] = block
                file.write(memoryview(buffer)[: len(block)])
            file.flush()
            return [
                torch.from_file(file.name, False, len(data), dtype=torch.uint8)
                for _ in range(count)
            ]
    except OSError as error:
        raise Skip(f"cannot write a temporary file: {error.strerror}; set TMPDIR") from None


def _rates(trial: Trial, size: int, up: float, down: float) -> None:
    trial.measure("to_device", size / up, "B/s", "higher")
    trial.measure("from_device", size / down, "B/s", "higher")
