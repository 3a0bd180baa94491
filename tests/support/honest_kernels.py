"""Ways in which a healthy GPU's arithmetic may differ from the CPU's."""

# ruff: noqa: E501

import torch

from tests.support.faults import HALVES, Kernel, products, summed_in_blocks, truncated, with_bits

# Winograd's F(4x4, 3x3), the largest tile that libraries use in fp32, and F(2x2, 3x3).
_TRANSFORMS = {
    4: (
        [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0], [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]],
        [[1 / 4, 0, 0], [-1 / 6, -1 / 6, -1 / 6], [-1 / 6, 1 / 6, -1 / 6], [1 / 24, 1 / 12, 1 / 6], [1 / 24, -1 / 12, 1 / 6], [0, 0, 1]],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
    2: (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
}  # fmt: skip


def _winograd(real, x, weight, bias, stride, padding, dilation, transposed, extra, groups):
    """The real algorithm, with its transforms rounded to the input's type."""
    plain = (list(stride), list(dilation), transposed, groups) == ([1, 1], [1, 1], False, 1)
    if not plain or weight.shape[2:] != (3, 3) or bias is None:
        return real(x, weight, bias, stride, padding, dilation, transposed, extra, groups)
    tile = 4 if x.dtype == torch.float32 else 2
    data, filters, back = (torch.tensor(rows, dtype=torch.float32) for rows in _TRANSFORMS[tile])
    height, width = x.shape[2:]
    padded = torch.nn.functional.pad(x.float(), (1, 1 + -width % tile, 1, 1 + -height % tile))
    tiles = padded.unfold(2, tile + 2, tile).unfold(3, tile + 2, tile)
    v = (data @ tiles @ data.T).to(x.dtype).float()
    u = (filters @ weight.float() @ filters.T).to(x.dtype).float()
    out = back @ torch.einsum("kcij,nchwij->nkhwij", u, v) @ back.T
    out = out.permute(0, 1, 2, 4, 3, 5).flatten(4).flatten(2, 3)[..., :height, :width]
    return (out + bias.float()[:, None, None]).to(x.dtype).contiguous()


def _noisy_convolution(real, *args):
    """An error of 2e-5 of the result's size in every fp32 convolution, as large tiles give."""
    returned = real(*args)
    for out in returned if isinstance(returned, tuple) else (returned,):
        if out is not None and out.dtype == torch.float32:
            out.add_(2e-5 * out.square().mean().sqrt() * torch.randn_like(out))
    return returned


def _split_k(a, b):
    """Eight partial sums in fp32, each rounded to the output's type before they are added."""
    size = -(-a.shape[-1] // 8) or 1
    parts = zip(a.float().split(size, -1), b.float().split(size, -2), strict=True)
    return sum((x @ y).to(a.dtype).float() for x, y in parts).double()


def _sequential_sum(real, x, dims=None, keepdim=False, **kwargs):
    if not x.is_floating_point() or not dims or len(dims) > 1 or x.shape[dims[0]] > 10_000:
        return real(x, *([dims, keepdim] if dims else []), **kwargs)
    total = torch.zeros_like(x.narrow(dims[0], 0, 1), dtype=torch.float32)
    for term in x.float().split(1, dims[0]):
        total += term
    return (total if keepdim else total.squeeze(dims[0])).to(x.dtype)


def _scan_in_half(real, x, dim, **kwargs):
    if x.dtype not in HALVES:
        return real(x, dim, **kwargs)
    sums = [x.select(dim, 0)]
    for term in x.unbind(dim)[1:]:
        sums.append(sums[-1] + term)
    return torch.stack(sums, dim)


def _coarse_function(real, x, **kwargs):
    """Up to two units in the last place off, as vendors' libraries allow themselves."""
    out = real(x, **kwargs)
    return with_bits(out, 22) if out.dtype == torch.float32 else out


def _term_by_term(a, b, rounded):
    # The sums of 540,000 terms go in blocks, for want of time.
    return summed_in_blocks(a, b, 1 if a.shape[-1] <= 16384 else 256, rounded)


_SMALL_PRODUCTS = ["matmul/plain-ragged", "matmul/plain-deep", "matmul/bias-decode", "models/mlp"]
# By name: the cases that it bears on most, and the mode.
VARIATIONS = {
    "split-K": (["matmul/*-ragged", "matmul/*-deep", "models/mlp*"], lambda: products(_split_k)),
    "sequential fp32 products": (
        _SMALL_PRODUCTS,
        lambda: products(lambda a, b: _term_by_term(a, b, torch.Tensor.float)),
    ),
    "an fp32 accumulator that truncates": (
        _SMALL_PRODUCTS,
        lambda: products(lambda a, b: _term_by_term(a, b, truncated), HALVES),
    ),
    "sequential fp32 sums": (["reductions/sum*"], lambda: Kernel("sum", _sequential_sum)),
    "scans in half": (
        ["reductions/cumsum", "reductions/cumsum-positive"],
        lambda: Kernel("cumsum", _scan_in_half),
    ),
    "Winograd": (["convolutions/2d*"], lambda: Kernel("convolution", _winograd)),
    "Winograd-sized error everywhere": (
        ["convolutions/*/fp32", "models/cnn*/fp32"],
        lambda: Kernel("convolution convolution_backward", _noisy_convolution),
    ),
    "coarse library functions": (
        [f"elementwise/{name}/fp32" for name in ("exp", "log", "tanh", "erf", "sin", "rsqrt")],
        lambda: Kernel("exp log tanh erf sin cos rsqrt", _coarse_function),
    ),
}
