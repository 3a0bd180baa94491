"""The `transfer` check: data made on the device, or sent there and back, must arrive intact."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from apufleet_checks.cases import MIB, Case, Failure, Plan, Trial
from apufleet_checks.judging.blame import not_under_test
from apufleet_checks.timing import time_once

_TRIPS = 3
# Odd, so that no kernel's blocks divide it.
_CREATED = 100_003
# As fp32: -0, a subnormal, infinity, a signalling NaN and a NaN with a payload.
_AWKWARD_BITS = (-0x80000000, 0x00000001, 0x7F800000, 0x7F800001, 0x7FC12345)
_BLOCK = 16 * MIB


def cases(plan: Plan) -> Iterator[Case]:
    yield Case("create", _create, brief=True)
    yield Case("floats/10", partial(_round_trips, _floats, 10 * 4), brief=True)
    yield Case("floats/1MiB", partial(_round_trips, _floats, MIB), brief=True)
    for size in plan.params["buffers"]:
        yield Case(f"bytes/{size_name(size)}", partial(_round_trips, random_bytes, size))
    yield Case("subclass", _subclass, brief=True)


@not_under_test("drawing the inputs")
def random_bytes(trial: Trial, size: int) -> torch.Tensor:
    words = torch.empty((size + 7) // 8, dtype=torch.int64)
    for block in words.split(_BLOCK // 8):
        block.random_(-(2**63), None, generator=trial.generator)
        trial.beat()
    return words.view(torch.uint8)[:size]


@not_under_test("the comparison")
def require_same_bits(got: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        raise Failure(
            f"{what}: got {got.dtype} {list(got.shape)} for {expected.dtype} {list(expected.shape)}"
        )
    got, expected = _bytes(got), _bytes(expected)
    if all(map(torch.equal, _words(got), _words(expected))):
        return
    count, first, last = 0, -1, -1
    for start in range(0, len(got), _BLOCK):
        offsets = (got[start : start + _BLOCK] != expected[start : start + _BLOCK]).nonzero()
        if len(offsets):
            count += len(offsets)
            first = start + int(offsets[0]) if first < 0 else first
            last = start + int(offsets[-1])
    raise Failure(
        f"{what}: {count:,} of {len(got):,} bytes differ, from offset {first:,} to {last:,}; "
        f"the first is {int(got[first]):#04x} and should be {int(expected[first]):#04x}"
    )


def _create(trial: Trial) -> None:
    place, count = trial.device.place, _CREATED
    made: dict[str, tuple[Callable[[], torch.Tensor], list[Any]]] = {
        "zeros": (lambda: torch.zeros(count, device=place), [0.0] * count),
        "ones": (lambda: torch.ones(count, device=place), [1.0] * count),
        "full": (lambda: torch.full((count,), -2.5, device=place), [-2.5] * count),
        "arange": (lambda: torch.arange(count, device=place), list(range(count))),
        "tensor": (lambda: torch.tensor([0.5, -3.0, 7.0], device=place), [0.5, -3.0, 7.0]),
    }
    for name, (make, values) in made.items():
        tensor = make()
        if tensor.device != place:
            raise Failure(f"torch.{name} made its tensor on {tensor.device}, not on {place}")
        require_same_bits(trial.device.fetch(tensor), torch.tensor(values), f"torch.{name}")
    trial.message = ", ".join(made)


def _floats(trial: Trial, size: int) -> torch.Tensor:
    values = torch.randn(size // 4, generator=trial.generator)
    values.view(torch.int32)[: len(_AWKWARD_BITS)] = torch.tensor(_AWKWARD_BITS)
    return values


def _round_trips(make: Callable[[Trial, int], torch.Tensor], size: int, trial: Trial) -> None:
    trial.require_memory(device=size, host=2 * size)
    trial.device.release_memory()
    # New data each time: the allocator reuses blocks, so old data would hide a dropped copy.
    trips = [_round_trip(trial, make(trial, size)) for _ in range(_TRIPS)]
    up, down = zip(*trips, strict=True)
    trial.measure("to_device", size / min(up), "B/s", "higher")
    trial.measure("from_device", size / min(down), "B/s", "higher")
    trial.measure("to_device_time", min(up), "s", "lower", up)
    trial.measure("from_device_time", min(down), "s", "lower", down)


def _round_trip(trial: Trial, sent: torch.Tensor) -> tuple[float, float]:
    there, up = time_once(trial, lambda: trial.device.put(sent))
    back, down = time_once(trial, lambda: trial.device.fetch(there))
    if sent.data_ptr() == there.data_ptr() or there.data_ptr() == back.data_ptr():
        raise Failure("a copy shares its memory with its source")
    require_same_bits(back, sent, "after a round trip")
    # The way back could undo a fault of the way there, or a kernel could see stale memory.
    if _checksum(there) != _checksum(sent):
        raise Failure("the data came back intact, but a kernel on the device read other bytes")
    return up, down


class _Quantized(torch.Tensor):
    """Packed weights that carry their format through `.to`, as GGUF loaders' tensors do."""

    format: str
    moves: int

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        moved = super().to(*args, **kwargs)
        vars(moved).update(format=self.format, moves=self.moves + 1)
        return moved


def _subclass(trial: Trial) -> None:
    # Rows of Q4_0 blocks, 18 bytes each.
    packed = random_bytes(trial, 512 * 18 * 128).reshape(512, -1)
    weights = packed.as_subclass(_Quantized)
    weights.format, weights.moves = "Q4_0", 0
    there = trial.device.put(weights)
    if there.device != trial.device.place:
        raise Failure(f"the subclass moved to {there.device}, not to {trial.device.place}")
    back = trial.device.fetch(there)
    if not isinstance(back, _Quantized) or (back.format, back.moves) != ("Q4_0", 2):
        raise Failure(f"the subclass came back as a {type(back).__name__} with {vars(back)}")
    require_same_bits(back.as_subclass(torch.Tensor), packed, "after a round trip")
    trial.message = "a Tensor subclass that overrides .to"


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _words(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Bytes as 64-bit words, which are far quicker to go through, and the few left over."""
    whole = len(data) // 8 * 8
    return data[:whole].view(torch.int64), data[whole:]


def _checksum(tensor: torch.Tensor) -> list[int]:
    # Integer sums wrap around, so their order does not matter.
    return [int(part.sum()) for part in _words(_bytes(tensor))]


def size_name(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size % (1 << shift) == 0:
            return f"{size >> shift}{unit}"
    return f"{size}B"
