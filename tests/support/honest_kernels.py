"""Ways in which a healthy GPU's arithmetic may differ from the CPU's."""

# ruff: noqa: E501

from functools import partial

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


def _winograd(
    real, x, weight, bias, stride, padding, dilation, transposed, extra, groups, in_half=False
):
    """The real algorithm, with its transforms rounded to the input's type.

    MIOpen's fp16 kernel for gfx11 (Fury) also keeps its sums `in_half`, 16 channels at a time.
    """
    plain = (list(stride), list(padding), list(dilation), transposed, groups) == (
        [1, 1],
        [1, 1],
        [1, 1],
        False,
        1,
    )
    if not plain or weight.shape[2:] != (3, 3) or (in_half and x.dtype != torch.float16):
        return real(x, weight, bias, stride, padding, dilation, transposed, extra, groups)
    tile = 4 if x.dtype == torch.float32 else 2
    data, filters, back = (torch.tensor(rows, dtype=torch.float32) for rows in _TRANSFORMS[tile])
    height, width = x.shape[2:]
    padded = torch.nn.functional.pad(x.float(), (1, 1 + -width % tile, 1, 1 + -height % tile))
    tiles = padded.unfold(2, tile + 2, tile).unfold(3, tile + 2, tile)
    v = (data @ tiles @ data.T).to(x.dtype).float()
    u = (filters @ weight.float() @ filters.T).to(x.dtype).float()
    total, block = 0, 16 if in_half else x.shape[1]
    for left, right in zip(u.split(block, 1), v.split(block, 1), strict=True):
        total = total + torch.einsum("kcij,nchwij->nkhwij", left, right)
        total = total.half().float() if in_half else total
    half_way = (back @ total).half().float() if in_half else back @ total
    out = half_way @ back.T
    out = out.permute(0, 1, 2, 4, 3, 5).flatten(4).flatten(2, 3)[..., :height, :width]
    return (out if bias is None else out + bias.float()[:, None, None]).to(x.dtype).contiguous()


def _image_by_image(real, grad, x, weight, *rest):
    """MIOpen's GemmWrwUniversal: one GEMM for each image, added to the gradient in its own type."""
    grad_x, grad_weight, grad_bias = real(grad, x, weight, *rest)
    if x.dtype in HALVES and grad_weight is not None:
        grad_weight.zero_()
        for each, image in zip(grad.float().split(1), x.float().split(1), strict=True):
            share = real(each, image, weight.float(), *rest[:-1], [False, True, False])[1]
            grad_weight.copy_(grad_weight + share)
    return grad_x, grad_weight, grad_bias


def one_pass_batch_norm(real, x, weight, bias, mean, var, training, momentum, eps):
    """MIOpen's, with the variance as E[x²] - E[x]². Its sums go through 64 lanes, in fp32."""
    if not training or weight is None:
        return real(x, weight, bias, mean, var, training, momentum, eps)
    rows = x.float().transpose(0, 1).flatten(1)
    count, sums, squares = rows.shape[1], 0, 0
    for lanes in torch.nn.functional.pad(rows, (0, -count % 64)).split(64, 1):
        sums, squares = sums + lanes, squares + lanes * lanes
    centre = sums.sum(1) / count
    variance = (squares.sum(1) / count - centre * centre).clamp(min=0)
    inverse, shape = (variance + eps).rsqrt(), (-1, *[1] * (x.dim() - 2))
    output = (x.float() - centre.view(shape)) * (inverse * weight).view(shape) + bias.view(shape)
    mean.lerp_(centre, momentum)
    var.lerp_(variance * count / (count - 1), momentum)
    return output.to(x.dtype), centre, inverse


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
    "Winograd summed in fp16": (
        ["convolutions/2d*/fp16", "models/cnn*/fp16"],
        lambda: Kernel("convolution", partial(_winograd, in_half=True)),
    ),
    "weight gradients summed image by image in half": (
        [
            f"{name}/{dtype}"
            for name in ("convolutions/2d*", "convolutions/drawn", "models/cnn*")
            for dtype in ("fp16", "bf16")
        ],
        lambda: Kernel("convolution_backward", _image_by_image),
    ),
    "BatchNorm's variance in one pass": (
        ["norms/batch-train-*"],
        lambda: Kernel("native_batch_norm", one_pass_batch_norm),
    ),
    "Winograd-sized error everywhere": (
        ["convolutions/*/fp32", "models/cnn*/fp32"],
        lambda: Kernel("convolution convolution_backward", _noisy_convolution),
    ),
    "coarse library functions": (
        [f"elementwise/{name}/fp32" for name in ("exp", "log", "tanh", "erf", "sin", "rsqrt")],
        lambda: Kernel("exp log tanh erf sin cos rsqrt", _coarse_function),
    ),
}
