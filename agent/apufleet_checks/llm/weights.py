"""Seeded random weights in ggml's types, with the same bytes on every machine.

Nothing is quantized. Any bytes make a valid block, so only the blocks' scales are set.
"""

import hashlib
import math
import struct
from collections.abc import Iterable

from apufleet_checks.llm.gguf import BLOCKS

# ggml's numbers.
KINDS = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "q4_k": 12, "q6_k": 14, "mxfp4": 39}

# The standard deviation of a random byte.
_BYTE = 73.9
# Where a block has its fp16 scales, and what they are for weights with a deviation of 1.
_SCALES = {
    "q8_0": {0: 1 / _BYTE},
    "q4_0": {0: 1 / 4.64},
    "q4_k": {0: 1 / 260, 2: 7.5 / 260},
    "q6_k": {208: 1 / 1366},
}
# Of either sign, and different from block to block, so that a misplaced scale shows.
_FACTORS = [sign * (0.75 + step / 254) for step in range(128) for sign in (1, -1)]
# The deviation of MXFP4's sixteen values.
_MXFP4 = 5.85


def random_weights(seed: str, kind: str, count: int, deviation: float, mean: float = 0) -> bytes:
    """Only f32 and f16 can have a mean."""
    per_block, size = BLOCKS[KINDS[kind]]
    blocks = count // per_block
    draws = hashlib.shake_128(seed.encode()).digest(blocks)
    if per_block == 1:
        data = bytearray(blocks * size)
        values = (mean + (byte - 127.5) / _BYTE * deviation for byte in range(256))
        _set_field(data, 0, "<f" if kind == "f32" else "<e", values, draws)
        return bytes(data)
    data = bytearray(hashlib.shake_128(f"{seed} blocks".encode()).digest(blocks * size))
    if kind == "q8_0":
        # No quantizer writes -128, and some kernels rely on that.
        data = data.replace(b"\x80", b"\x00")
    if kind == "mxfp4":
        # A scale is a power of two. Rounded down to that, these average the one that is wanted.
        scales = (deviation / _MXFP4 * (128 + byte) / 192 for byte in range(256))
        _set_field(data, 0, "B", (127 + math.frexp(scale)[1] for scale in scales), draws)
    for offset, scale in _SCALES.get(kind, {}).items():
        _set_field(data, offset, "<e", (deviation * scale * each for each in _FACTORS), draws)
    return bytes(data)


def _set_field(
    data: bytearray, offset: int, layout: str, values: Iterable[float], draws: bytes
) -> None:
    """Sets a field of each block to the one of 256 values that the block's draw picks."""
    table = b"".join(struct.pack(layout, value) for value in values)
    width, stride = struct.calcsize(layout), len(data) // len(draws)
    for byte in range(width):
        data[offset + byte :: stride] = draws.translate(table[byte::width])
