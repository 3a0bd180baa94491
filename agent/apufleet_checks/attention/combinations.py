"""Calls of attention that combine all of its features, by a covering design."""

import random
from functools import partial

from apufleet_checks.attention.calls import Call
from apufleet_checks.attention.operands import MASKS
from apufleet_checks.cases import Plan
from apufleet_checks.judging.covering import Axes, Row, design
from apufleet_checks.judging.inputs import normal
from apufleet_checks.numerics.shapes import Sizes, between, draw_sizes, smallest

_LENGTHS = (range(2, 31), range(1, 2), range(31, 130), range(130, 1100))
# What every fused back end takes. These get a design of their own, or flash would see few calls.
FUSED_AXES: Axes = {
    "source": ("separate", "same-kv", "packed-kv", "sliced", "expanded", "packed", "one"),
    "masking": ("none", "causal"),
    **dict.fromkeys(("q", "k", "v"), ("contiguous", "heads_last")),
    "batch": between(1, 2, 5),
    "heads": between(1, 2, 34),
    "group": (1, 3, 8),
    "queries": _LENGTHS,
    # None is as many as there are queries.
    "keys": (None, *_LENGTHS),
    # Never above 256, which is the known fault "wide-attention".
    "head": between(16, 65, 129, 257),
    "head_multiple": (8, 1),
    "scaled": (False, True),
    "backward": (True, False),
}
AXES: Axes = {
    **FUSED_AXES,
    "source": (*FUSED_AXES["source"], "unbatched"),
    "masking": ("none", "causal", *MASKS),
    "mask_dims": ("qk", "bhqk", "b1qk", "1hqk", "b11k"),
    "mask_layout": ("contiguous", "trimmed", "transposed"),
    "v": ("contiguous", "heads_last", "transposed"),
    "other_value_head": (False, True),
}


def _fits(plan: Plan, row: Row, sizes: Sizes) -> bool:
    queries = sizes["queries"]
    keys, heads = sizes.get("keys", queries), sizes["batch"] * sizes["heads"] * row["group"]
    scores, operands = heads * queries * keys, heads * (queries + keys) * sizes["head"]
    return bool(max(scores, operands) <= plan.sized(1 << 19, 40_000))


def allowed(plan: Plan, row: Row) -> bool:
    source = row["source"]
    one_length = source in ("packed", "one")
    return not (
        (one_length and row["keys"])
        or (row["group"] > 1 and (one_length or source == "expanded"))
        or (row.get("other_value_head") and (one_length or source.endswith("-kv")))
        or (source == "unbatched" and row["mask_dims"] != "qk")
    ) and _fits(plan, row, smallest(row))


def _call(plan: Plan, row: Row, rng: random.Random) -> Call:
    sizes = draw_sizes(rng, row, partial(_fits, plan, row))
    head = sizes["head"] // row["head_multiple"] * row["head_multiple"]
    return Call(
        batch=1 if row["source"] == "unbatched" else sizes["batch"],
        heads=sizes["heads"] * row["group"],
        queries=sizes["queries"],
        keys=sizes.get("keys", sizes["queries"]),
        head=head,
        value_head=8 * rng.randint(2, 16) if row.get("other_value_head") else None,
        group=row["group"],
        causal=row["masking"] == "causal",
        mask=row["masking"] if row["masking"] in MASKS else None,
        mask_dims=row.get("mask_dims", "qk"),
        mask_layout=row.get("mask_layout", "contiguous"),
        scale=round(rng.uniform(0.2, 1) * head**-0.5, 4) if row["scaled"] else None,
        source=row["source"],
        layouts=(row["q"], row["k"], row["v"]),
        # Scaled so that a token's score with itself is 2, or it would attend to itself alone.
        values=(normal((4 / head) ** 0.25 if row["source"] == "one" else 1),) * 3,
        backward=row["backward"],
    )


def calls(plan: Plan, dtype: str, rng: random.Random) -> list[Call]:
    """This type's share of both designs."""
    rows = [row for axes in (FUSED_AXES, AXES) for row in design(axes, rng, partial(allowed, plan))]
    seeded = [(row, random.Random(rng.random())) for row in rows]
    return [_call(plan, row, own) for row, own in seeded if row["dtype"] == dtype]
