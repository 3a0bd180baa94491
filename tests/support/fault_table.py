"""Faults from gross to subtle, each with the `numerics` case that must name it."""

# One fault to a line reads best.
# ruff: noqa: E501

import itertools

import torch

from tests.support.faults import HALVES, Kernel, damage, products, summed_in_blocks, with_bits


def scale(factor):
    return lambda out: out.mul_(factor)


def zero(*index):
    return lambda out: out[index].zero_()


def last_element(out):
    out[(-1,) * out.dim()] += 1


def typical_element_off_by_one_percent(out):
    flat = out.view(-1)
    flat[(flat.abs() - flat.abs().median()).abs().argmin()] *= 1.01


def half_of_each_wave(out):
    out[torch.arange(len(out)) % 64 >= 32] = 0


def lower_precision(ops, bits=11):
    def instead(real, *args, **kwargs):
        def lowered(each):
            is_fp32 = isinstance(each, torch.Tensor) and each.dtype == torch.float32
            return with_bits(each, bits) if is_fp32 else each

        return real(*map(lowered, args), **kwargs)

    return Kernel(ops, instead)


def with_arguments(ops, change):
    return Kernel(ops, lambda real, *args, **kwargs: real(*change(*args), **kwargs))


def ignoring_strides(a, b):
    dense = b.numel() and b.mT.is_contiguous()
    return a, b.mT.reshape(b.shape) if dense else b


def sum_in_half(real, x, dims, *args, **kwargs):
    if x.dtype not in HALVES or len(dims) != 1 or x.shape[dims[0]] < 4096:
        return real(x, dims, *args, **kwargs)
    total = 0
    for block in x.split(8, dims[0]):
        total = total + real(block, dims, *args, **kwargs)
    return total


def naive_softmax(real, x, dim, _):
    powers = x.float().exp()
    return (powers / powers.sum(dim, keepdim=True)).to(x.dtype)


def one_pass_variance(real, x, dims, correction=1, keepdim=False):
    wide, count = x.float(), x.shape[dims[0]]
    spread = wide.square().mean(dims, keepdim) - wide.mean(dims, keepdim).square()
    return (spread * count / (count - (1 if correction is None else correction))).to(x.dtype)


def truncating_cast(real, x, **kwargs):
    if (x.dtype, kwargs.get("dtype")) == (torch.float32, torch.bfloat16):
        x = (x.contiguous().view(torch.int32) & -65536).view(torch.float32)
    return real(x, **kwargs)


def last_write_wins(real, table, dim, index, rows):
    return table.index_copy(dim, index, table[index] + rows)


def restarting_scan(real, x, dim, **kwargs):
    return torch.cat([real(block, dim, **kwargs) for block in x.split(4096, dim)], dim)


def repeating_stream(out):
    flat = out.view(-1)
    if len(flat) > 20_000:
        flat[16384:] = flat[:-16384].clone()


def once_in(count):
    calls = itertools.count(1)
    return lambda *_: next(calls) % count == 0


def blind_scaler(real, gradients, found, inverse):
    for gradient in gradients:
        gradient.mul_(inverse)


def is_large(x, *_):
    return x.numel() > 1 << 20


def without_bias_past_a_grid(real, x, w_ih, w_hh, b_ih, b_hh, *rest):
    kept = x.shape[0] * x.shape[1] <= 65536
    return real(x, w_ih, w_hh, b_ih * kept, b_hh * kept, *rest)


def has_gaps(x):
    return x.untyped_storage().nbytes() > x.nbytes + x.element_size()


# fmt: off
FAULTS = {
    "one element of an fp32 product off by 1 %": ("matmul/plain-ragged/fp32", lambda: damage("mm", typical_element_off_by_one_percent, lambda a, b: a.shape[1] == 1000)),
    "fp32 products in TF32": ("matmul/plain-tiles/fp32", lambda: lower_precision("mm")),
    "fp32 products with 16 bits": ("matmul/batched-tiles/fp32", lambda: lower_precision("bmm", 16)),
    "fp16 products summed in fp16": ("matmul/plain-deep/fp16", lambda: products(lambda a, b: summed_in_blocks(a, b, 32, lambda x: x.to(a.dtype)), HALVES)),
    "bf16 products summed in bf16, 64 terms at a time": ("matmul/bias-deep/bf16", lambda: products(lambda a, b: summed_in_blocks(a, b, 64, lambda x: x.to(a.dtype)), HALVES)),
    "bf16 products through fp16": ("matmul/plain-magnitudes/bf16", lambda: with_arguments("mm", lambda a, b: (a.half().to(a.dtype), b))),
    "rows past 2^19 lost": ("matmul/plain-tall/fp32", lambda: damage("mm", zero(slice(1 << 19, None)))),
    "rows past 2^19 lost with a bias": ("matmul/bias-tall/bf16", lambda: damage("addmm", zero(slice(1 << 19, None)))),
    "columns past 2^16 lost": ("matmul/bias-vocabulary/fp16", lambda: damage("addmm", zero(..., slice(1 << 16, None)))),
    "one tile of a million elements lost": ("matmul/plain-large/bf16", lambda: damage("mm", zero(slice(1008, 1024), slice(512, 528)))),
    "the tail of a sum dropped": ("matmul/plain-ragged/bf16", lambda: with_arguments("mm", lambda a, b: (a[:, : len(b) // 8 * 8], b[: len(b) // 8 * 8]))),
    "a transpose ignored": ("matmul/plain-layouts/fp16", lambda: with_arguments("mm", ignoring_strides)),
    "a single row off by 5 %": ("matmul/bias-decode/bf16", lambda: damage("addmm", scale(1.05), lambda _, a, b: len(a) == 1)),
    "batches past 1024 lost": ("matmul/batched-many/fp32", lambda: damage("bmm", zero(slice(1024, None)))),
    "beta ignored": ("matmul/other-forms/fp32", lambda: Kernel("baddbmm", lambda real, *args, **kwargs: real(*args, alpha=kwargs["alpha"]))),
    "a bit flipped once in 250 products": ("burst", lambda: damage("mm addmm", last_element, once_in(250))),
    "the host's GEMM corrupts 0.5 %": ("host/fp32-gemm", lambda: damage("mm", lambda out: out.view(-1)[::200].add_(1))),
    "fp32 convolutions in TF32": ("convolutions/2d/fp32", lambda: lower_precision("convolution")),
    "a convolution's border lost": ("convolutions/2d-channels-last/fp16", lambda: damage("convolution", zero(..., -1), lambda x, *_: not x.is_contiguous())),
    "a grouped convolution's weight gradient": ("convolutions/2d-depthwise/fp32", lambda: damage("convolution_backward", scale(1.001), lambda *args: args[9] > 1, result=1)),
    "a 3-D convolution's input gradient": ("convolutions/3d/bf16", lambda: damage("convolution_backward", zero(0, 0, 0), lambda grad, *_: grad.dim() == 5, result=0)),
    "a transposed convolution's bias": ("convolutions/1d-transposed/fp32", lambda: with_arguments("convolution", lambda x, w, b, *rest: (x, w, b * 0 if rest[3] else b, *rest))),
    "half of LayerNorm's weight gradient lost": ("norms/layer-rows/fp32", lambda: damage("native_layer_norm_backward", half_of_each_wave, result=1)),
    "LayerNorm's bias gradient on very many rows": ("norms/layer-tall/fp32", lambda: damage("native_layer_norm_backward", scale(0.5), lambda grad, *_: len(grad) > 65535, result=2)),
    "LayerNorm without epsilon": ("norms/layer-magnitudes/bf16", lambda: with_arguments("native_layer_norm", lambda *args: (*args[:4], 0.0))),
    "a coarse reciprocal square root": ("norms/rms-widths/fp32", lambda: lower_precision("rsqrt", 12)),
    "GroupNorm's input gradient off by 0.1 %": ("norms/group-small/fp32", lambda: damage("native_group_norm_backward", scale(1.001), result=0)),
    "BatchNorm's running statistics stand still": ("norms/batch-train-small/fp16", lambda: with_arguments("native_batch_norm", lambda *args: (*args[:6], 0.0, args[7]))),
    "BatchNorm in eval mode uses the batch's": ("norms/batch-eval-small/fp32", lambda: with_arguments("native_batch_norm", lambda *args: (*args[:5], True, *args[6:]))),
    "softmax without its maximum": ("softmax/softmax-magnitudes/fp32", lambda: Kernel("_softmax", naive_softmax)),
    "softmax off by 2 % on wide rows": ("softmax/softmax-vocabulary/fp32", lambda: damage("_softmax", scale(1.02), lambda x, *_: x.shape[-1] > 65536)),
    "log-softmax's gradient on a first dimension": ("softmax/log-softmax-layouts/bf16", lambda: damage("_log_softmax_backward_data", zero(-1), lambda _, __, dim, ___: dim == 0)),
    "ignore_index ignored": ("losses/cross-entropy-options/fp32", lambda: with_arguments("nll_loss_forward", lambda *args: (*args[:4], -100))),
    "GELU's tanh form for the exact one": ("elementwise/gelu/fp32", lambda: Kernel("gelu", lambda real, x, **_: real(x, approximate="tanh"))),
    "SiLU's gradient in a tail": ("elementwise/silu/fp16", lambda: damage("silu_backward", last_element, lambda x, _: x.numel() % 8)),
    "tanh overflows": ("elementwise/tanh/fp32", lambda: Kernel("tanh", lambda _, x: ((2 * x).exp() - 1) / ((2 * x).exp() + 1))),
    "exp good to 14 bits": ("elementwise/exp/fp32", lambda: damage("exp", lambda out: out.copy_(with_bits(out, 14)))),
    "the last of a million sums": ("elementwise/add-large/bf16", lambda: damage("add", last_element, is_large)),
    "a strided product": ("elementwise/mul/bf16", lambda: damage("mul", last_element, lambda x, _: x.dim() == 2 and x.stride(-1) == 2)),
    "a sum kept in half": ("reductions/sum/fp16", lambda: Kernel("sum", sum_in_half)),
    "a variance in one pass": ("reductions/var-offset/fp32", lambda: Kernel("var", one_pass_variance)),
    "a scan that restarts every 4096": ("reductions/cumsum/fp32", lambda: Kernel("cumsum", restarting_scan)),
    "a maximum that starts from zero": ("reductions/amax/fp16", lambda: damage("amax", lambda out: out.clamp_(min=0))),
    "argmax in 16 bits": ("sorting/argmax-vocabulary", lambda: damage("argmax", lambda out: out.remainder_(1 << 15))),
    "a long sort swaps two indices": ("sorting/sort/fp32", lambda: damage("sort", lambda out: out[..., :2].copy_(out[..., :2].flip(-1)), lambda x, *_: x.shape[-1] > 4096, result=1)),
    "top-k misses the last columns": ("sorting/topk/bf16", lambda: with_arguments("topk", lambda x, *rest: (x[..., : 1 << 16], *rest))),
    "repeated indices overwrite": ("indexing/index-add/bf16", lambda: Kernel("index_add", last_write_wins)),
    "an embedding's gradient drops one update": ("indexing/embedding/fp32", lambda: with_arguments("embedding_dense_backward", lambda grad, index, *rest: (grad[:4096], index[:4096], *rest))),
    "an embedding wraps at 2^16": ("indexing/embedding/fp16", lambda: with_arguments("embedding", lambda table, index, *rest: (table, index % (1 << 16), *rest))),
    "a cast to bf16 truncates": ("casts/to-bf16/fp32", lambda: Kernel("_to_copy", truncating_cast)),
    "normal numbers 5 % too wide": ("sampling/normal/fp32", lambda: damage("randn_like", scale(1.05))),
    "a generator that repeats": ("sampling/uniform/fp16", lambda: damage("rand_like", repeating_stream)),
    "dropout keeps too much": ("sampling/dropout/fp32", lambda: with_arguments("bernoulli_", lambda x, p=0.5: (x, p + 0.03))),
    "Adam's foreach step 1 % too long": ("optimizers/adam-foreach/fp32", lambda: with_arguments("_foreach_addcdiv_", lambda w, m, v, steps: (w, m, v, [step * 1.01 for step in steps]))),
    "fused AdamW without decay": ("optimizers/adamw-fused/bf16", lambda: Kernel("_fused_adamw_", lambda real, *args, **kwargs: real(*args, **{**kwargs, "weight_decay": 0.0}))),
    "ReLU swallows NaN": ("non-finite/propagation/fp16", lambda: damage("relu", lambda out: out.nan_to_num_(0))),
    "a count that wraps at 256": ("reductions/count/fp32", lambda: damage("sum", lambda out: out.remainder_(256))),
    "LayerNorm's epsilon is fixed": ("norms/other-arguments/bf16", lambda: with_arguments("native_layer_norm", lambda *args: (*args[:4], 1e-5))),
    "average pooling's gradient": ("pooling/average/fp32", lambda: damage("avg_pool2d_backward", zero(..., 0))),
    "one channel under a wide filter with a long stride": ("convolutions/2d-overlapping-patches/fp16", lambda: damage("convolution", last_element, lambda x, w, _, stride, *__: (x.shape[1], w.shape[-1], stride[0]) == (1, 16, 10))),
    "a dilated convolution of over a thousand images": ("convolutions/*drawn", lambda: damage("convolution", zero(-1), lambda x, *args: len(x) >= 1000 and args[4][-1] > 1)),
    "a grouped 3-D convolution's weight gradient": ("convolutions/3d-drawn", lambda: damage("convolution_backward", scale(0.5), lambda grad, *args: grad.dim() == 5 and args[8] > 1, result=1)),
    "a convolution dilated by more than 2": ("convolutions/*drawn", lambda: damage("convolution", zero(-1), lambda x, *args: args[4][-1] > 2)),
    "a convolution with unequal strides": ("convolutions/*drawn", lambda: damage("convolution", zero(-1), lambda x, *args: len(set(args[2])) > 1)),
    "a shortcut's weight gradient": ("convolutions/2d-downsample/bf16", lambda: damage("convolution_backward", scale(0.8), result=1)),
    "a dilated maximum": ("pooling/drawn", lambda: with_arguments("max_pool2d_with_indices", lambda x, *rest: (x.roll(1, -1) if len(rest) > 3 and max(rest[3]) > 1 else x, *rest))),
    "an average that counts its padding": ("pooling/drawn", lambda: with_arguments("avg_pool2d avg_pool3d", lambda *args: args[:5])),
    "resizing a view with gaps": ("pooling/drawn", lambda: damage("upsample_bicubic2d", last_element, lambda x, *_: has_gaps(x))),
    "a maximum over a view with gaps": ("pooling/drawn", lambda: damage("max_pool2d_with_indices max_pool3d_with_indices", last_element, lambda x, *_: has_gaps(x), result=0)),
    "a misaligned product with a bias": ("matmul/bias-drawn", lambda: damage("addmm", zero(0), lambda _, a, b: a.storage_offset() and a.is_contiguous())),
    "a norm over a long middle dimension": ("reductions/drawn", lambda: damage("linalg_vector_norm", scale(1.5), lambda x, *_: x.shape[1] >= 8200)),
    "BatchNorm's gradient over many 1x1 images": ("norms/batch-*-drawn", lambda: damage("native_batch_norm_backward", scale(0.5), lambda grad, *_: len(grad) >= 130 and grad.shape[-1] == 1, result=0)),
    "an LSTM loses its bias past 65,536 rows": ("recurrent/lstm-tall/fp32", lambda: Kernel("mkldnn_rnn_layer", without_bias_past_a_grid)),
    "a GRU's gates off by 1 %": ("recurrent/gru/fp32", lambda: damage("sigmoid_", scale(1.01))),
    "an int8 product summed in 16 bits": ("quantized/int8", lambda: damage("_int_mm", lambda out: out.copy_(out.short()))),
    "an fp8 product ignores a scale": ("quantized/fp8/bf16", lambda: with_arguments("_scaled_mm", lambda a, b, one, other, *rest: (a, b, one, one, *rest))),
    "an FFT of prime length": ("fft/other-lengths/fp32", lambda: damage("_fft_c2c", scale(1.001), lambda x, *_: x.shape[-1] == 1009 and x.dtype == torch.complex64)),
    "a plain sum wrong once in 500 calls": ("burst/sum/fp32", lambda: damage("sum", scale(1.01), once_in(500))),
    "a plain sum one bit off once in 500 calls": ("burst/sum/fp32", lambda: damage("sum", scale(1 + 2**-22), once_in(500))),
    "a model's GroupNorm gradient halved": ("models/cnn-autocast/bf16", lambda: damage("native_group_norm_backward", scale(0.5), result=1)),
    "a GradScaler that misses overflow": ("models/grad-scaler/fp16", lambda: Kernel("_amp_foreach_non_finite_check_and_unscale_", blind_scaler)),
}
# fmt: on
