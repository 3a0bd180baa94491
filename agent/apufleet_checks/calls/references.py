"""What a call gives in float64 on the CPU, even if its operator exists only for a GPU."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from apufleet_checks.calls.call import Call, mapped, tensors_in

ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention.*")
_BATCH_NORMS = ("miopen_batch_norm", "cudnn_batch_norm")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_NO_ONE_ANSWER = re.compile(r".*(svd|_eig|_qr|geqrf|_lu|lstsq|ldl|as_strided|argsort|mode|ctc).*")
# Their defaults, bounds or formulas follow from the type, so float64 answers another question.
_BY_TYPE = re.compile(
    r"nan_to_num.*|logit.*|histc|isin|bucketize|searchsorted|.*matrix_exp|_euclidean_dist|_cdist.*"
)
_OVERWRITING = re.compile(r"scatter_?|_?index_put.*|index_copy_?|put_?")
# A mask's value at or below this hides its key.
_MASKED = -1e4
_JUDGED_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def why_none(call: Call) -> str:
    """Say why a call has no reference, if that can be told without trying."""
    if call.op.namespace != "aten":
        return "it is a custom kernel"
    if ATTENTION.fullmatch(call.name):
        return "it is random" if call.arguments.get("dropout_p") else _why_no_attention(call)
    if torch.Tag.nondeterministic_seeded in call.op.tags:
        return "it is random"
    if _NO_ONE_ANSWER.fullmatch(call.name):
        return "it has more than one right answer"
    if _OVERWRITING.fullmatch(call.name) and _may_write_twice(call):
        return "it has more than one right answer"
    is_nearest = call.name.startswith("grid_sampler") and call.arguments["interpolation_mode"] == 1
    if is_nearest or (_BY_TYPE.fullmatch(call.name) and call.floats):
        return "its answer depends on its type"
    if any(each.dtype not in _JUDGED_TYPES for each in call.floats):
        return "it takes floats of fewer than 16 bits"
    if any(each.is_complex() for each in call.tensors):
        return "it takes complex numbers"
    if call.name in _COMPARISONS and len({each.dtype for each in call.tensors}) > 1:
        return "it compares different types"
    return ""


def in_float64(call: Call, wide: list[Tensor]) -> list[Tensor | None]:
    """Return the call's results. `wide` takes the place of its tensors, in order."""
    given = iter(wide)

    def of_item(item: Any) -> Any:
        return next(given) if isinstance(item, Tensor) else widened(item)

    rounded = with_rounded_numbers(call).arguments
    own = for_cpu(Call(call.op, mapped(rounded, of_item), on_gpu=False))
    arguments = own.arguments
    if ATTENTION.fullmatch(call.name):
        return [*_attention(arguments)]
    if call.name in _BATCH_NORMS:
        # The libraries' other results are their own.
        return [own.run()[0]]
    if call.name == "_fused_rms_norm" and arguments.get("eps") is None:
        arguments["eps"] = torch.finfo(torch.float32).eps
    if call.name == "log_sigmoid_backward":
        # A GPU keeps no buffer.
        return [arguments["grad_output"] * (-arguments["self"]).sigmoid()]
    if call.name.startswith("gelu"):
        return [_gelu(arguments)]
    if "upsample_nearest" in call.name and not call.name.endswith("backward"):
        # Which pixel is nearest is worked out in fp32. The values are only moved.
        arguments["self"] = arguments["self"].float()
        return [own.run().double()]
    return own.results(own.run())


def with_rounded_numbers(call: Call) -> Call:
    """Return the same call, with the numbers that torch rounds to the tensor's type so rounded."""
    is_base = call.name == "pow" and not isinstance(call.arguments["self"], Tensor)
    if not ((call.name in _COMPARISONS or is_base) and call.floats):
        return call

    def rounded(item: Any) -> Any:
        if type(item) not in (int, float):
            return item
        return torch.tensor(item, dtype=torch.float64).to(call.floats[0].dtype).item()

    return Call(call.op, mapped(call.arguments, rounded), call.on_gpu)


def widened(option: Any) -> Any:
    """Return what takes the place of an argument that names a type or a device."""
    if isinstance(option, torch.dtype) and option.is_floating_point:
        return torch.float64
    return torch.device("cpu") if isinstance(option, torch.device) else option


def for_cpu(call: Call) -> Call:
    """Return the same call in a form that the CPU takes."""
    given, aten = dict(call.arguments), torch.ops.aten
    given |= dict.fromkeys(given.keys() & {"half_to_float", "pin_memory"}, False)
    if call.name.removesuffix("_backward") not in _BATCH_NORMS:
        return Call(call.op, given, on_gpu=False)
    # The libraries' own operators are torch's, with other names for the arguments.
    given["eps"] = given["epsilon"]
    if call.name in _BATCH_NORMS:
        given["momentum"] = given["exponential_average_factor"]
        return Call(aten.native_batch_norm.default, given, on_gpu=False)
    given |= {"grad_out": given["grad_output"], "save_invstd": given["save_var"]}
    given |= {"train": True, "output_mask": [True] * 3}
    return Call(aten.native_batch_norm_backward.default, given, on_gpu=False)


def _may_write_twice(call: Call) -> bool:
    """Whether two updates overwrite one element, of which a GPU may keep either."""
    given = call.arguments
    updates = given.get("src", given.get("values", given.get("source")))
    if given.get("accumulate") or "reduce" in given or updates is None or updates.numel() <= 1:
        return False
    if call.name.startswith("scatter"):
        return bool((given["index"].sort(given["dim"]).values.diff(dim=given["dim"]) == 0).any())
    found = tensors_in(given.get("indices", given.get("index")))
    if not (indices := [each for each in found if each.dtype in (torch.int64, torch.int32)]):
        return False
    places = torch.stack([each.cpu().flatten() for each in torch.broadcast_tensors(*indices)], 1)
    return len(places.unique(dim=0)) < len(places)


def _gelu(given: dict[str, Any]) -> Tensor:
    """Step by step, since far below zero every kernel loses its digits in the sum with 1."""
    x: Tensor = given["self"]
    if given.get("approximate") == "tanh":
        inner = (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()
        density = (1 - inner**2) * (1 + 0.134145 * x**2) / math.sqrt(2 * math.pi)
    else:
        inner, density = (x / math.sqrt(2)).erf(), (-(x**2) / 2).exp() / math.sqrt(2 * math.pi)
    share = (1 + inner) / 2
    result: Tensor = (
        given["grad_output"] * (share + x * density) if "grad_output" in given else x * share
    )
    return result


def _why_no_attention(call: Call) -> str:
    given = call.arguments
    if given.get("is_causal") and given["query"].shape[-2] != given["key"].shape[-2]:
        return "back ends differ on where a causal mask that is not square lies"
    mask = _mask(given)
    if mask is not None and given.get("is_causal"):
        later = torch.ones(given["query"].shape[-2], mask.shape[-1], device=mask.device).triu(1)
        mask = torch.where(later > 0, -math.inf, mask)
    if mask is not None and bool((mask <= _MASKED).all(-1).any()):
        return "back ends differ on a row that is wholly masked"
    return ""


def _mask(given: dict[str, Any]) -> Tensor | None:
    mask: Tensor | None = given.get("attn_mask", given.get("attn_bias"))
    return mask


def _attention(given: dict[str, Any]) -> list[Tensor]:
    """Return the output or, for a backward call, the gradients of query, key and value."""
    query = given["query"]
    group = query.shape[1] // given["key"].shape[1]
    key, value = (given[name].repeat_interleave(group, 1) for name in ("key", "value"))
    scale = query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
    scores = query @ key.mT * scale
    if (mask := _mask(given)) is not None:
        scores = scores + mask
    if given.get("is_causal"):
        later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    # As the kernels do, which makes the size of the scores count towards the tolerance.
    weights = (scores - scores.logsumexp(-1, keepdim=True)).exp()
    if (upstream := given.get("grad_out", given.get("grad_out_"))) is None:
        return [weights @ value]
    # From the output that the kernel is given, whose rounding it cannot undo.
    into_scores = weights * (upstream @ value.mT - (upstream * given["out"]).sum(-1, keepdim=True))
    shared = (into_scores.mT @ query * scale, weights.mT @ upstream)
    return [into_scores @ key * scale, *(each.unflatten(1, (-1, group)).sum(2) for each in shared)]
