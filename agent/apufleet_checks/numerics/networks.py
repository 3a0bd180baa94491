"""Three small networks, as functions of their weights.

Their activations are smooth, since a ReLU that flips between precisions changes a gradient by far
more than rounding does.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from apufleet_checks.judging.inputs import Input, Shape, integers, normal, uniform

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Network:
    weights: Mapping[str, Input]
    # `x` and `target`, and whatever else `forward` needs.
    data: Mapping[str, Input]
    # Takes the weights and the data. Its result has a row of logits for each target.
    forward: Callable[[Weights, Weights], Tensor]
    # The terms of its longest sum.
    length: int
    convolves: bool = False


def _matrix(*shape: int) -> Input:
    fan_in = torch.Size(shape[1:]).numel()
    return Input(shape, normal(fan_in**-0.5))


def _gain(size: int) -> Input:
    return Input((size,), uniform(0.5, 1.5))


def _bias(size: int) -> Input:
    return Input((size,), normal(0.25))


def _data(shape: Shape, rows: int, classes: int) -> dict[str, Input]:
    return {"x": Input(shape, grad=False), "target": Input((rows,), integers(classes))}


def mlp(rows: int, width: int) -> Network:
    def forward(w: Weights, data: Weights) -> Tensor:
        hidden = functional.gelu(functional.linear(data["x"], w["first"], w["first_bias"]))
        hidden = torch.tanh(functional.linear(hidden, w["second"], w["second_bias"]))
        return functional.linear(hidden, w["head"])

    weights = {
        "first": _matrix(2 * width, width),
        "first_bias": _bias(2 * width),
        "second": _matrix(width, 2 * width),
        "second_bias": _bias(width),
        "head": _matrix(10, width),
    }
    return Network(weights, _data((rows, width), rows, 10), forward, max(rows, 2 * width))


def residual_cnn(rows: int, channels: int) -> Network:
    """A policy head and a value head on 7x7 boards. The value joins the logits as one more."""

    def forward(w: Weights, data: Weights) -> Tensor:
        trunk = functional.silu(functional.conv2d(data["x"], w["stem"], padding=1))
        block = functional.conv2d(trunk, w["block"], padding=1)
        block = functional.group_norm(block, 4, w["gain"], w["shift"])
        pooled = functional.silu(trunk + block).mean(2)
        policy = functional.linear(pooled.transpose(1, 2), w["policy"]).squeeze(-1)
        value = torch.tanh(functional.linear(pooled.mean(2), w["value"]))
        return torch.cat([policy, value], 1)

    weights = {
        "stem": _matrix(channels, 12, 3, 3),
        "block": _matrix(channels, channels, 3, 3),
        "gain": _gain(channels),
        "shift": _bias(channels),
        "policy": _matrix(1, channels),
        "value": _matrix(1, channels),
    }
    data = _data((rows, 12, 7, 7), rows, 8)
    return Network(weights, data, forward, max(49 * rows, 9 * channels), convolves=True)


def transformer(tokens: int, width: int) -> Network:
    """One decoder block, with the embedding tied to the head."""
    batch, heads, vocabulary = 2, 2, 50

    def forward(w: Weights, data: Weights) -> Tensor:
        stream = functional.embedding(data["tokens"], w["embedding"]) + data["x"]
        normed = functional.layer_norm(stream, (width,), w["gain"], w["shift"])
        projected = functional.linear(normed, w["qkv"]).view(batch, tokens, 3, heads, -1)
        q, k, v = projected.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        stream = stream + functional.linear(attended.transpose(1, 2).flatten(2), w["out"])
        gate, up = functional.linear(stream, w["up"]).chunk(2, -1)
        stream = stream + functional.linear(functional.silu(gate) * up, w["down"])
        return functional.linear(stream, w["embedding"]).flatten(0, 1)

    weights = {
        "embedding": _matrix(vocabulary, width),
        "gain": _gain(width),
        "shift": _bias(width),
        "qkv": _matrix(3 * width, width),
        "out": _matrix(width, width),
        "up": _matrix(2 * width, width),
        "down": _matrix(width, width),
    }
    data = _data((batch, tokens, width), batch * tokens, vocabulary)
    data["tokens"] = Input((batch, tokens), integers(vocabulary))
    return Network(weights, data, forward, max(batch * tokens, 3 * width))
