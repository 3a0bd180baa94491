"""What is varied. Each feature is a few calls that differ from a plain one in one respect."""

import random
from dataclasses import replace
from typing import Any

from apufleet_checks.attention import combinations, operands
from apufleet_checks.attention.calls import Call
from apufleet_checks.cases import Plan
from apufleet_checks.judging.inputs import Layout, normal

Features = dict[str, list[Call]]

# Kernels are built for a list of head sizes, and pad those in between.
_HEADS = (16, 32, 40, 64, 72, 80, 96, 128, 160, 192, 256, 384, 512)
# Some honest paths keep the scores in the inputs' type, and fp16 ends at 65,504.
_FP16_LOGIT = 30_000


def plain(plan: Plan) -> Call:
    return plan.sized(Call(2, 4, 200, 200, 64), Call(2, 3, 35, 35, 16))


def features(plan: Plan, dtype: str) -> Features:
    shapes = _heads(plan) | _lengths(plan, dtype)
    return shapes | _masks(plan) | _arrangements(plan) | _logits(plan, dtype)


def _heads(plan: Plan) -> Features:
    def sized(head: int, value_head: int | None = None) -> list[Call]:
        call = Call(1, 2, *plan.sized((256, 256), (17, 20)), head, value_head)
        # Each of these is another kernel on a GPU.
        others = [replace(call, causal=True, queries=131, keys=131), replace(call, backward=False)]
        return [call, *plan.sized(others, [])]

    odd = plan.sized((17, 33, 63, 100, 127, 255), (17, 127, 255))
    return {f"head-{head}": sized(head) for head in _HEADS} | {
        "head-odd": [call for head in odd for call in sized(head)],
        # Apart from the rest, since sizes above 256 meet a known fault.
        "head-odd-wide": [call for head in plan.sized((257, 511), (257,)) for call in sized(head)],
        "value-head": [*sized(24, 64), *sized(192, 128)],
    }


def _lengths(plan: Plan, dtype: str) -> Features:
    base = plain(plan)
    slim = replace(base, batch=1, heads=plan.sized(2, 1))

    def sized(*lengths: tuple[int, int], **more: Any) -> list[Call]:
        return [replace(slim, queries=queries, keys=keys, **more) for queries, keys in lengths]

    def squares(*lengths: int, **more: Any) -> list[Call]:
        return sized(*zip(lengths, lengths, strict=True), **more)

    # A CPU multiplies half types slowly.
    side = plan.sized(4099, 1030 if dtype == "fp32" else 260)
    few = plan.sized(130, 9)
    decoding = replace(base, queries=1, keys=plan.sized(8200, 300), backward=False)
    return {
        "length-1": [*sized((1, 77), (77, 1), heads=3), replace(base, queries=1, keys=1)],
        "on-tile": squares(*plan.sized((16, 64, 128, 512, 1024), (64, 128))),
        "off-tile": squares(*plan.sized((7, 63, 65, 127, 129, 257, 1023), (7, 127, 129))),
        "unequal": sized(*plan.sized(((77, 1000), (1024, 77)), ((33, 77), (96, 40)))),
        "long-queries": sized((4100, few)),
        "long-keys": sized((few, 4100)),
        "long": squares(plan.sized(4096, 520), heads=1, head=plan.sized(72, 16)),
        "causal": [replace(base, causal=True), *squares(plan.sized(1024, 192), causal=True)],
        "causal-unequal": sized((45, 150), (150, 45), (2100, few), causal=True),
        "causal-long": squares(side, heads=1, causal=True),
        "no-grad": [
            replace(base, backward=False),
            replace(base, backward=False, causal=True, head=128, batch=1),
            replace(base, backward=False, mask="padding", mask_dims="b11k"),
        ],
        "decode": [decoding, *sized((1, plan.sized(33_000, 8200)), backward=False)],
        "many-heads": [Call(5, plan.sized(64, 33), *plan.sized((70, 70, 64), (4, 5, 16)))],
        "many-batches": [Call(1030, 1, *plan.sized((20, 20, 32), (2, 3, 16)))],
    }


def _masks(plan: Plan) -> Features:
    base = replace(plain(plan), keys=plan.sized(333, 45))
    # Long enough for a row's first tiles to be masked in full.
    wide = replace(base, batch=1, heads=2, queries=plan.sized(512, 8), keys=plan.sized(2048, 800))

    def masked(mask: str, dims: str = "bhqk", call: Call = base) -> Call:
        return replace(call, mask=mask, mask_dims=dims)

    return {
        "bool-mask": [masked("boolean"), masked("window", call=wide)],
        "additive-mask": [masked("additive"), masked("infinite"), masked("very-negative")],
        "broadcast-mask": [
            masked("boolean", "qk"),
            masked("padding", "b11k"),
            masked("additive", "1hqk"),
            masked("very-negative", "b1qk"),
        ],
        "mask-gradient": [masked("learned", "1hqk")],
    }


def _arrangements(plan: Plan) -> Features:
    base = plain(plan)

    def laid(q: Layout, k: Layout, v: Layout) -> Call:
        return replace(base, layouts=(q, k, v))

    return {
        "grouped-heads": [
            replace(base, heads=6, group=3),
            replace(base, heads=4, group=4, causal=True),
            replace(base, heads=8, group=2, queries=1, backward=False),
            # Decoding in most current models.
            *(replace(base, heads=16, group=n, queries=1, backward=False) for n in (4, 8)),
        ],
        "expanded-heads": [replace(base, source="expanded")],
        "scale": [replace(base, scale=n * base.head**-0.5, sharp=n > 1) for n in (0.1, 1.7)],
        "heads-last": [
            laid("heads_last", "heads_last", "heads_last"),
            laid("heads_last", "contiguous", "contiguous"),
        ],
        "packed": [replace(base, source="packed")],
        "sliced": [replace(base, source="sliced")],
        "strided": [laid("strided", "transposed", "padded")],
        "unbatched": [replace(base, source="unbatched")],
        # Scaled down, or each token would attend to itself alone.
        "one-tensor": [replace(base, source="one", values=(normal(0.5),) * 3)],
    }


def _logits(plan: Plan, dtype: str) -> Features:
    base = replace(plain(plan), batch=1, heads=2, head=72)

    def scaled(size: float) -> Call:
        values = (normal(size), normal(size), normal())
        return replace(base, values=values, note=f"q and k times {size:g}")

    def peaked(logit: float, backward: bool = True) -> Call:
        values = (*operands.peaked(base.keys, base.head, logit), normal())
        return replace(base, values=values, note=f"top logit {logit:g}", backward=backward)

    def tied(call: Call) -> Call:
        values = (*call.values[:2], operands.same_for_all_keys)
        return replace(call, values=values, backward=False)

    # The reported overflow is at 133,120. Gradients mean nothing at such sizes, since a fused
    # kernel's saved normaliser is then off by more than exp can bear.
    size, spread, top = (80.0, 60, _FP16_LOGIT) if dtype == "fp16" else (133_120.0, 300, 1e10)
    equal = operands.constant(size)
    reported = replace(base, head=16, scale=0.25, values=(equal,) * 3, note=f"q = k = {size:g}")
    return {
        "small-logits": [scaled(0.1)],
        "sharp-logits": [replace(scaled(1.6), sharp=True)],
        # exp leaves fp32's range at 89, and at -104.
        "large-logits": [peaked(128), peaked(-128), peaked(1000)],
        "huge-logits": [tied(reported), tied(scaled(30)), tied(scaled(spread)), peaked(top, False)],
    }


def drawn(plan: Plan, draw: random.Random, grouped: bool, dtype: str = "fp32") -> list[Call]:
    """Combinations that no feature has. `grouped` says whether torch has grouped heads."""
    return [call for call in combinations.calls(plan, dtype, draw) if grouped or call.group == 1]
