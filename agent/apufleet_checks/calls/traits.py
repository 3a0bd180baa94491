"""How much error an honest kernel may make in a call, in the terms of judging's Problem."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from apufleet_checks.calls.call import Call
from apufleet_checks.calls.references import ATTENTION
from apufleet_checks.numerics import convolutions, matmul

PRODUCT = re.compile(r"(add|badd)?b?mm_?|(add)?mv_?|v?dot|_addmm_activation")
# A GPU adds their terms to the result one by one, in the result's own type.
_BY_INDEX = re.compile(r"_?(index_add|index_put|scatter_add|scatter_reduce|embedding.*backward).*")
_BY_WINDOW = re.compile(r".*(pool|upsample|pad|unfold|grid_sampler).*backward|col2im")
# The largest that the checks allow any elementwise function and any norm.
_USUAL = {"half_roundings": 1.5, "fp32_roundings": 32}


def of(call: Call, results: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return fields of Problem. `results` are named by their position."""
    given = call.arguments
    if PRODUCT.fullmatch(call.name):
        depth = call.floats[-2].shape[-1] if len(call.floats) > 1 else 1
        tf32 = call.on_gpu and allows_tf32(torch.backends.cuda.matmul)
        # Real terms may be all alike, and then their errors all lean one way.
        roundings = matmul.TF32_ROUNDINGS if tf32 else 8 + depth / 8
        return {"length": depth, "matrix_units": True, "fp32_roundings": roundings}
    if call.name.startswith("convolution"):
        return _of_convolution(call)
    if ATTENTION.fullmatch(call.name):
        query, keys = given["query"], given["key"].shape[-2]
        length = max(keys, *query.shape[-2:])
        return {
            "length": length,
            "matrix_units": True,
            "half_roundings": max(2, 0.3 * math.sqrt(keys / 16)),
            "fp32_roundings": 8 + call.on_gpu * length * 3 / 8,
            "scratch": math.prod(query.shape[:-1]) * keys,
        }
    if torch.Tag.pointwise in call.op.tags or call.name.startswith(("_foreach", "_to_copy")):
        reduces = any(each.numel() == 1 for each in results.values()) and "norm" in call.name
        if not reduces:
            return _USUAL
    if _BY_INDEX.fullmatch(call.name):
        indices = [each for each in call.tensors if each.dtype == torch.int64 and each.numel()]
        repeats = max(
            (int(each.unique(return_counts=True)[1].max()) for each in indices), default=1
        )
        # As for any sum of terms of one sign in a half type.
        return _USUAL | {"length": repeats, "half_roundings": 1.5 + repeats / 4}
    if "upsample" in call.name or "grid_sampler" in call.name:
        # Coordinates are worked out in fp32, so their error grows with the image.
        side = max(max(each.shape[2:], default=1) for each in (*call.tensors, *results.values()))
        return _of_any(call, results) | {"fp32_roundings": 32 + 4 * side}
    return _of_any(call, results)


def _of_any(call: Call, results: Mapping[str, Tensor]) -> dict[str, Any]:
    """A sum is taken to run over the longest dimension, or over all that a result gathers."""
    most = max(each.numel() for each in call.tensors)
    gathered = {name: most // each.numel() for name, each in results.items()}
    if _BY_WINDOW.fullmatch(call.name):
        lengths = {name: 16 * max(count, 1) for name, count in gathered.items()}
        return _USUAL | {"length": lengths, "summed_in_half": tuple(results)}
    longest = max(max(each.shape, default=1) for each in call.tensors)
    lengths = dict.fromkeys(results, max(longest, *gathered.values()))
    if call.name == "native_layer_norm_backward" and not call.on_gpu:
        # The CPU's kernel sums the gradients of weight and bias over the rows in the half type.
        return _USUAL | {
            "length": lengths | gathered | {"0": longest},
            "summed_in_half": ("1", "2"),
        }
    return _USUAL | {"length": lengths.get("0", longest)}


def _of_convolution(call: Call) -> dict[str, Any]:
    given = call.arguments
    image, weight = given["input"], given["weight"]
    window = math.prod(weight.shape[2:])
    lengths = {"0": window * max(weight.shape[:2])}
    half_terms = {}
    if (upstream := given.get("grad_output")) is not None:
        places = max(each.numel() // each.shape[1] for each in (image, upstream))
        lengths |= {"1": places, "2": places}
        half_terms = {"0": window, "1": len(image), "2": len(image)}
    elif given["transposed"]:
        half_terms = {"0": window}
    tf32 = call.on_gpu and allows_tf32(torch.backends.cudnn)
    return {
        "length": lengths,
        "matrix_units": True,
        "half_roundings": convolutions.HALF_ROUNDINGS,
        "fp32_roundings": matmul.TF32_ROUNDINGS if tf32 else convolutions.FP32_ROUNDINGS,
        "half_terms": half_terms,
    }


def allows_tf32(library: Any) -> bool:
    try:
        allowed = library.allow_tf32
    except RuntimeError:
        # The program has used the newer settings, which it would do only to lower the precision.
        allowed = True
    supported = getattr(torch.cuda, "is_tf32_supported", lambda: not torch.version.hip)
    return bool(allowed and supported())
