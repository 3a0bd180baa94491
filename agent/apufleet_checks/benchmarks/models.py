"""The two models that `train` times, each with its data, its loss and its cost.

Their activations are smooth, since a ReLU that flips between precisions changes a gradient by far
more than rounding does.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from apufleet_checks.devices import without_miopen

_SIDE = 7
_ONE_HOT_PLANES = 10
_SCALAR_PLANES = 2
_PLANES = _ONE_HOT_PLANES + _SCALAR_PLANES
_MOVES = 7
_HEAD_PLANES = 32
_VOCABULARY = 4096
_HEAD_SIZE = 64


class _Residual(nn.Sequential):
    def forward(self, stream: Tensor) -> Tensor:
        return functional.silu(stream + super().forward(stream))  # type: ignore[no-untyped-call]


class _NativeBatchNorm(nn.BatchNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        with without_miopen():
            return super().forward(input)


@dataclass(frozen=True)
class PolicyValue:
    """A residual CNN on boards. A row of its output is the logits of the moves, then the value."""

    channels: int
    blocks: int
    norm: str
    # Whether BatchNorm uses torch's own kernel in place of MIOpen's.
    native_batch_norm: bool = False

    unit: ClassVar[str] = "samples/s"
    units_per_example: ClassVar[int] = 1
    # The most examples that the float64 reference computes.
    distinct: ClassVar[int] = 32
    # The batch that predicts a larger one's time, on a GPU and on the CPU: the smallest default.
    pilot_batches: ClassVar[tuple[int, int]] = (256, 8)

    @property
    def definition(self) -> str:
        native = " batch_norm=native" * self.native_batch_norm
        return f"channels={self.channels} blocks={self.blocks}{native}"

    @property
    def depth(self) -> int:
        return 2 * self.blocks + 3

    @property
    def positions(self) -> int:
        return _SIDE**2

    @property
    def weights(self) -> int:
        """In its products, which is nearly all of them."""
        return self._filters + _HEAD_PLANES * self.positions * (_MOVES + 1)

    @property
    def operations(self) -> int:
        """FLOP for one example, forward."""
        return 2 * self.positions * (self._filters + _HEAD_PLANES * (_MOVES + 1))

    @property
    def activations(self) -> int:
        """A bound on the elements that one example holds during a step."""
        return self.positions * (4 * self.depth + 9) * max(self.channels, _HEAD_PLANES)

    @property
    def _filters(self) -> int:
        return self.channels * (9 * _PLANES + 18 * self.blocks * self.channels + _HEAD_PLANES)

    def build(self) -> nn.Module:
        wide = self.channels
        return nn.Sequential(
            *self._convolution(_PLANES, wide, 3),
            nn.SiLU(),
            *(
                _Residual(
                    *self._convolution(wide, wide, 3), nn.SiLU(), *self._convolution(wide, wide, 3)
                )
                for _ in range(self.blocks)
            ),
            *self._convolution(wide, _HEAD_PLANES, 1),
            nn.SiLU(),
            nn.Flatten(),
            # Both heads in one product.
            nn.Linear(_HEAD_PLANES * self.positions, _MOVES + 1),
        )

    def _convolution(self, inputs: int, outputs: int, size: int) -> list[nn.Module]:
        layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=self.norm == "none")
        if self.norm == "group":
            return [layer, nn.GroupNorm(math.gcd(8, outputs), outputs)]
        batch_norm = _NativeBatchNorm if self.native_batch_norm else nn.BatchNorm2d
        return [layer, batch_norm(outputs)] if self.norm == "batch" else [layer]

    def examples(self, count: int, generator: torch.Generator) -> list[Tensor]:
        """Boards, the moves played, and who won."""
        cells = torch.randint(_ONE_HOT_PLANES, (count, 1, _SIDE, _SIDE), generator=generator)
        boards = torch.zeros(count, _PLANES, _SIDE, _SIDE).scatter_(1, cells, 1.0)
        boards[:, _ONE_HOT_PLANES:] = torch.rand(count, _SCALAR_PLANES, 1, 1, generator=generator)
        moves = torch.randint(_MOVES, (count,), generator=generator)
        return [boards, moves, torch.randint(2, (count,), generator=generator) * 2.0 - 1]

    def loss(self, output: Tensor, targets: list[Tensor]) -> Tensor:
        moves, outcomes = targets
        policy = functional.cross_entropy(output[:, :_MOVES], moves)
        return policy + functional.mse_loss(output[:, _MOVES].tanh(), outcomes)


class _Decoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // _HEAD_SIZE if width % _HEAD_SIZE == 0 else 1
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.out = nn.Linear(width, width, bias=False)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, stream: Tensor) -> Tensor:
        q, k, v = self.qkv(stream).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        mixed: Tensor = self.out(attended.transpose(1, 2).flatten(2))
        stream = stream + mixed
        fed: Tensor = self.feed_forward(stream)
        return stream + fed


class _Positions(nn.Module):
    def __init__(self, context: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(context, width))

    def forward(self, stream: Tensor) -> Tensor:
        return stream + self.weight


@dataclass(frozen=True)
class Transformer:
    """A decoder with learned positions that predicts the next token."""

    width: int
    layers: int
    positions: int

    unit: ClassVar[str] = "tokens/s"
    distinct: ClassVar[int] = 2
    pilot_batches: ClassVar[tuple[int, int]] = (8, 4)

    @property
    def units_per_example(self) -> int:
        return self.positions

    @property
    def definition(self) -> str:
        return f"width={self.width} layers={self.layers}"

    @property
    def depth(self) -> int:
        return 6 * self.layers + 1

    @property
    def weights(self) -> int:
        return self.width * (12 * self.layers * self.width + 2 * _VOCABULARY + self.positions)

    @property
    def operations(self) -> int:
        per_token = self.layers * (12 * self.width + self.positions) + _VOCABULARY
        return 2 * self.positions * self.width * per_token

    @property
    def activations(self) -> int:
        # With the scores, since attention may fall back to math.
        scores = 3 * max(1, self.width // _HEAD_SIZE) * self.positions
        return self.positions * (self.layers * (24 * self.width + scores) + 5 * _VOCABULARY)

    def build(self) -> nn.Module:
        return nn.Sequential(
            nn.Embedding(_VOCABULARY, self.width),
            _Positions(self.positions, self.width),
            *(_Decoder(self.width) for _ in range(self.layers)),
            nn.LayerNorm(self.width),
            nn.Linear(self.width, _VOCABULARY, bias=False),
        )

    def examples(self, count: int, generator: torch.Generator) -> list[Tensor]:
        tokens = torch.randint(_VOCABULARY, (count, self.positions + 1), generator=generator)
        return [tokens[:, :-1], tokens[:, 1:]]

    def loss(self, output: Tensor, targets: list[Tensor]) -> Tensor:
        return functional.cross_entropy(output.flatten(0, 1), targets[0].flatten())


Model = PolicyValue | Transformer
