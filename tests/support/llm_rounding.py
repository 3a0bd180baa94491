"""The reference's forward pass, rounded as coarsely as an honest GPU back end may round it."""

import gguf
import numpy as np

from scripts.llm_forward import Network

Kind = gguf.GGMLQuantizationType


def half(x):
    return x.astype(np.float16).astype(np.float32)


def eight_bit(x, block):
    blocks = x.reshape(*x.shape[:-1], -1, block)
    scales = np.maximum(np.abs(blocks).max(-1, keepdims=True) / 127, 1e-30)
    return (np.rint(blocks / scales) * scales).reshape(x.shape)


def summed_in_half(a, b, step):
    """a @ b from fp16 inputs, with the sum rounded to fp16 after each `step` products."""
    a, b, total = half(a), half(b), 0
    for start in range(0, a.shape[-1], step):
        total = half(total + a[..., start : start + step] @ b[..., start : start + step, :])
    return total


class Rounded(Network):
    """`step` is 16 for matrix cores, and 2 or 1 for shaders without them."""

    def __init__(self, path, step=16, coarse_cache=False):
        super().__init__(path)
        self.step, self.coarse_cache = step, coarse_cache

    def product(self, name, x, expert=None):
        kind, matrix = self.tensors[name].tensor_type, self.matrix(name, expert)
        if kind == Kind.F32:
            return half(x) @ half(matrix).T
        if kind == Kind.F16:
            return summed_in_half(x, matrix.T, self.step)
        rounded = eight_bit(x, 256 if kind == Kind.Q6_K else 32)
        product = summed_in_half(rounded, matrix.T, self.step)
        if kind not in (Kind.Q4_0, Kind.Q4_K):
            return product
        # These types subtract an offset from each block. ROCm's kernels multiply it by the sum of
        # the activations before rounding, so the rounding no longer cancels in that term.
        lost = (x - rounded).reshape(len(x), -1, 32).sum(-1)
        return product + lost @ self._offsets(name, expert).T

    def _offsets(self, name, expert):
        """What a block's weights would be if all their four bits were zero."""
        tensor = self.tensors[name]
        data = np.array(tensor.data if expert is None else tensor.data[expert])
        size, scales = (18, 2) if tensor.tensor_type == Kind.Q4_0 else (144, 16)
        data.reshape(-1, size)[:, scales:] = 0
        return gguf.dequantize(data, tensor.tensor_type)[:, ::32]

    def cached(self, name, new, start):
        return super().cached(name, eight_bit(new, 32) if self.coarse_cache else half(new), start)

    def head_product(self, a, b):
        return summed_in_half(a, b, self.step)
