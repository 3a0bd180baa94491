"""The `attention` check: each back end of scaled_dot_product_attention against float64."""

from collections.abc import Iterator
from functools import partial

from apufleet_checks.attention import backends, features, support
from apufleet_checks.attention.attempts import Attempt, Calls, References
from apufleet_checks.attention.calls import Call
from apufleet_checks.cases import Case, Plan

# Default dispatch runs kernels that were already forced, so it gets the features that sway its
# choice, or where it has chosen a kernel that could not cope.
_DEFAULT_FEATURES = (
    *(
        "head-72",
        "head-384",
        "head-512",
        "head-odd-wide",
        "value-head",
        "causal-unequal",
        "bool-mask",
    ),
    *("grouped-heads", "strided", "huge-logits"),
)
_BRIEF = {
    *("flash/causal/bf16", "flash/head-72/fp16", "efficient/bool-mask/fp16"),
    *("math/causal/fp32", "default/head-512/fp16", "default/huge-logits/bf16"),
}


def cases(plan: Plan) -> Iterator[Case]:
    chosen = tuple(dict.fromkeys(plan.params["backends"]))
    # First, since torch gives some of its reasons only once in a process.
    yield Case("support", support.summarise, brief=True)
    references = References()
    labels: dict[str, tuple[str, ...]] = {}
    for backend in chosen:
        calls, dtypes = _fixed([features.plain(plan)]), tuple(plan.params["dtypes"])
        attempt = Attempt(calls, dtypes, (backend,), feature="plain", references=references)
        yield Case(f"{backend}/available", attempt, brief=True)
        if backends.exists(backend, plan.on_gpu):
            labels[backend] = (backend,)
    for dtype in plan.params["dtypes"]:
        yield from _features(plan, dtype, labels | {"default": ()}, references)
        yield from _lists(plan, dtype, chosen, references)


def _features(
    plan: Plan, dtype: str, labels: dict[str, tuple[str, ...]], references: References
) -> Iterator[Case]:
    """Each feature under every back end in turn, so that they can share its reference."""
    for feature, calls in features.features(plan, dtype).items():
        for label, permitted in labels.items():
            # Math widens half inputs and then repeats its fp32 work, which a CPU has no time for.
            kept = plan.sized(None, 1) if label == "math" and dtype != "fp32" else None
            if permitted or feature in _DEFAULT_FEATURES:
                name = f"{label}/{feature}/{dtype}"
                attempt = Attempt(
                    _fixed(calls[:kept]), (dtype,), permitted, False, feature, references
                )
                yield Case(name, attempt, brief=name in _BRIEF)
    for label, permitted in labels.items():
        draw = partial(features.drawn, plan, grouped=backends.has_grouped_heads(), dtype=dtype)
        attempt = Attempt(draw, (dtype,), permitted, False, "drawn", references)
        yield Case(f"{label}/drawn/{dtype}", attempt, drawn=True)


def _lists(
    plan: Plan, dtype: str, chosen: tuple[str, ...], references: References
) -> Iterator[Case]:
    calls = {"plain": [features.plain(plan)], "strided": features.features(plan, dtype)["strided"]}
    for name, feature, permitted, priority in (
        ("list/plain", "plain", chosen, False),
        ("priority-list/plain", "plain", chosen, True),
        ("priority-list/reversed", "plain", chosen[::-1], True),
        # No fused back end takes this layout, so the list must fall through.
        ("list/strided", "strided", chosen, False),
    ):
        attempt = Attempt(
            _fixed(calls[feature]), (dtype,), permitted, priority, feature, references
        )
        yield Case(f"{name}/{dtype}", attempt)


def _fixed(calls: list[Call]) -> Calls:
    return lambda _: calls
