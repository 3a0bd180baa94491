"""The `attention` check: each back end of scaled_dot_product_attention against float64."""

from collections.abc import Iterator

from apufleet_checks.attention import backends, features, support
from apufleet_checks.attention.attempts import Attempt, Calls
from apufleet_checks.attention.calls import Call
from apufleet_checks.cases import Case, Plan

# Default dispatch runs kernels that were already forced, so it gets the features that sway its
# choice, or where it has chosen a kernel that could not cope.
_DEFAULT_FEATURES = (
    *("head-72", "head-384", "head-512", "value-head", "causal-unequal", "bool-mask"),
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
    for backend in chosen:
        attempt = Attempt(_fixed([features.plain(plan)]), tuple(plan.params["dtypes"]), (backend,))
        yield Case(f"{backend}/available", attempt, brief=True)
        if backends.exists(backend, plan.on_gpu):
            yield from _features(plan, backend, (backend,))
    yield from _features(plan, "default", ())
    yield from _lists(plan, chosen)


def _features(plan: Plan, label: str, permitted: tuple[str, ...]) -> Iterator[Case]:
    grouped = backends.has_grouped_heads()
    for dtype in plan.params["dtypes"]:
        # Math widens half inputs and then repeats its fp32 work, which a CPU has no time for.
        kept = plan.sized(None, 1) if label == "math" and dtype != "fp32" else None
        for feature, calls in features.features(plan, dtype).items():
            if permitted or feature in _DEFAULT_FEATURES:
                name = f"{label}/{feature}/{dtype}"
                attempt = Attempt(_fixed(calls[:kept]), (dtype,), permitted)
                yield Case(name, attempt, brief=name in _BRIEF)
        attempt = Attempt(lambda draw: features.drawn(plan, draw, grouped), (dtype,), permitted)
        yield Case(f"{label}/drawn/{dtype}", attempt, drawn=True)


def _lists(plan: Plan, chosen: tuple[str, ...]) -> Iterator[Case]:
    for dtype in plan.params["dtypes"]:
        plain, strided = [features.plain(plan)], features.features(plan, dtype)["strided"]
        for name, calls, permitted, priority in (
            ("list/plain", plain, chosen, False),
            # No fused back end takes this layout, so the list must fall through.
            ("list/strided", strided, chosen, False),
            ("priority-list/plain", plain, chosen, True),
            ("priority-list/reversed", plain, chosen[::-1], True),
        ):
            yield Case(f"{name}/{dtype}", Attempt(_fixed(calls), (dtype,), permitted, priority))


def _fixed(calls: list[Call]) -> Calls:
    return lambda _: calls
