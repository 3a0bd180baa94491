"""One call of attention as a problem to be judged, and the plain attention that it is held to."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from apufleet_checks.attention.operands import MASKS
from apufleet_checks.judging.inputs import Input, Layout, Values, normal
from apufleet_checks.judging.problems import Problem

Attend = Callable[..., torch.Tensor]
# separate: three tensors. one: the same tensor three times. packed: parts of one projection, with
# the heads merged afterwards. sliced: windows of larger buffers, like a cache. expanded: one head
# of keys and values, repeated by a stride of 0. unbatched: three dimensions. same-kv: one tensor
# as both k and v. packed-kv: k and v as halves of one projection, as in cross-attention.
Source = Literal[
    "separate", "one", "packed", "sliced", "expanded", "unbatched", "same-kv", "packed-kv"
]

# Elements around a slice. Fused kernels need rows that start on 16 bytes.
_MARGIN = 8
# Keys in the smallest block whose share of a gradient a kernel may add up in a half type.
_BLOCK = 32
# Weighs nothing, and unlike an infinity can be nudged.
_MASKED = -1e30


@dataclass(frozen=True)
class Call:
    batch: int
    heads: int
    queries: int
    keys: int
    head: int
    value_head: int | None = None
    # Query heads for each head of keys and values.
    group: int = 1
    causal: bool = False
    # A name in MASKS, and which of batch, heads, queries and keys it spans. 1 is broadcast.
    mask: str | None = None
    mask_dims: str = "bhqk"
    mask_layout: Layout = "contiguous"
    scale: float | None = None
    source: Source = "separate"
    # Each of these is for q, k and v.
    layouts: tuple[Layout, Layout, Layout] = ("contiguous", "contiguous", "contiguous")
    values: tuple[Values, Values, Values] = (normal(), normal(), normal())
    # What a report should say about the values.
    note: str = ""
    backward: bool = True
    # Whether a few keys carry each row. Its error then rests on a few roundings, and two nudged
    # runs tell its spread only to a factor of two.
    sharp: bool = False

    def problem(self, attend: Attend, split_fp32: bool = False) -> Problem:
        """`split_fp32` allows for kernels that make an fp32 product of three truncating ones."""
        length = max(self.head, self.keys)
        half_roundings = 1.0
        if self.backward:
            length = max(length, self.value_head or 0, self.queries * self.group)
            # Each block adds a rounding of 0.3 in the mean, and these add up like a random walk.
            half_roundings = max(1, 0.3 * math.sqrt(self.keys / _BLOCK))
        return Problem(
            self._name(),
            self._inputs(),
            functools.partial(self._compute, attend),
            reference=functools.partial(self._compute, naive_attention),
            length=length,
            half_roundings=half_roundings * (2 if self.sharp else 1),
            # Three truncations for every 8 terms.
            fp32_roundings=Problem.fp32_roundings + split_fp32 * length * 3 / 8,
            matrix_units=True,
            # The scores and the weights.
            scratch=2 * self.batch * self.heads * self.queries * self.keys,
            backward=self.backward,
        )

    def _options(self) -> dict[str, Any]:
        """Only those that differ from the default, which older versions of torch may not know."""
        options = {"is_causal": self.causal, "scale": self.scale, "enable_gqa": self.group > 1}
        return {name: value for name, value in options.items() if value}

    def _name(self) -> str:
        notes = [f"{name}={value}" for name, value in self._options().items()]
        notes += [f"{self.mask} mask"] * bool(self.mask) + [self.note] * bool(self.note)
        notes += [self.source] * (self.source in ("packed", "sliced", "expanded", "packed-kv"))
        notes += ["no grad"] * (not self.backward)
        return "scaled_dot_product_attention" + (f"[{', '.join(notes)}]" if notes else "")

    def _inputs(self) -> dict[str, Input]:
        shared = 1 if self.source == "expanded" else self.heads // self.group
        shapes: dict[str, tuple[int, ...]] = {
            "q": (self.batch, self.heads, self.queries, self.head),
            "k": (self.batch, shared, self.keys, self.head),
            "v": (self.batch, shared, self.keys, self.value_head or self.head),
        }
        if self.source == "one":
            shapes = {"qkv": shapes["q"]}
        elif self.source == "packed":
            shapes = {"qkv": (self.batch, self.queries, 3, self.heads, self.head)}
        elif self.source == "same-kv":
            shapes = {"q": shapes["q"], "kv": shapes["k"]}
        elif self.source == "packed-kv":
            shapes = {"q": shapes["q"], "kv": (*shapes["k"][:3], 2 * self.head)}
        elif self.source == "unbatched":
            shapes = {name: shape[1:] for name, shape in shapes.items()}
        elif self.source == "sliced":
            shapes = {n: (*s[:2], s[2] + _MARGIN, s[3] + _MARGIN) for n, s in shapes.items()}
        parts = zip(shapes.items(), self.values, self.layouts, strict=False)
        inputs = {name: Input(shape, values, layout) for (name, shape), values, layout in parts}
        if self.mask:
            sizes = {"b": self.batch, "h": self.heads, "q": self.queries, "k": self.keys, "1": 1}
            shape = tuple(sizes[dim] for dim in self.mask_dims)
            inputs["mask"] = Input(
                shape, MASKS[self.mask], self.mask_layout, self.mask == "learned"
            )
        return inputs

    def _compute(self, attend: Attend, **tensors: torch.Tensor) -> torch.Tensor:
        options = self._options() | {"attn_mask": tensors.get("mask")}
        if self.source == "packed":
            q, k, v = tensors["qkv"].permute(2, 0, 3, 1, 4).unbind()
            return attend(q, k, v, **options).transpose(1, 2).flatten(2)
        q, k, v = (
            next(tensors[key] for key in (name, "qkv", "kv") if key in tensors) for name in "qkv"
        )
        if self.source == "packed-kv":
            k, v = k.chunk(2, -1)
        elif self.source == "sliced":
            q, k, v = (each[..., :-_MARGIN, _MARGIN:] for each in (q, k, v))
        elif self.source == "expanded":
            k, v = (each.expand(-1, self.heads, -1, -1) for each in (k, v))
        return attend(q, k, v, **options)


def naive_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if enable_gqa:
        k, v = (each.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = q @ k.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril_()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = torch.where(attn_mask, scores, _MASKED)
    elif attn_mask is not None:
        scores = scores + torch.where(attn_mask > _MASKED, attn_mask, _MASKED)
    weights = scores.softmax(-1)
    output = weights @ v
    if output.requires_grad:
        _allow_for_fused_backward(q, scores, weights.detach(), output)
    return output


def _allow_for_fused_backward(
    q: torch.Tensor, scores: torch.Tensor, weights: torch.Tensor, output: torch.Tensor
) -> None:
    """Two errors that plain attention lacks. Both are exactly zero unless values are nudged."""
    top = scores.detach().amax(-1, keepdim=True)

    def drifted(gradient: torch.Tensor) -> torch.Tensor:
        # The scores are worked out afresh but divided by the forward pass's normaliser, so an
        # error common to a row no longer cancels. Drawn for each channel, since one draw a row is
        # too often small by chance.
        return gradient * (top.expand_as(gradient) * 1 - top).exp()

    # Softmax's gradient subtracts a mean that is taken from the rounded output.
    rounding = output.detach() * 1 - output.detach()
    mean_errors = []

    def into_output(gradient: torch.Tensor) -> torch.Tensor:
        mean_errors.append(torch.linalg.vector_norm(gradient * rounding, dim=-1, keepdim=True))
        return drifted(gradient)

    output.register_hook(into_output)
    scores.register_hook(lambda gradient: gradient.addcmul(weights, mean_errors.pop()))
    q.register_hook(drifted)
