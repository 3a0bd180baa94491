"""Compares a server's log-probabilities with the reference's."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from apufleet_checks.llm.models import Model

# Ollama returns only this many of the likeliest tokens.
TOP = 20
# Rounding can swap the last of those for the next, but cannot drop one that is this many
# standard deviations above the last.
_SURELY_IN_TOP = 0.5


@dataclass(frozen=True)
class Limits:
    median: float
    worst: float


def limits_for(model: Model, coarse_cache: bool) -> Limits:
    """About three times the largest honest errors. `coarse_cache` is a q8_0 KV cache.

    Those come from llama.cpp on a CPU, and from an emulation of the coarsest GPU kernels.
    """
    if model.quantized:
        # Activations are rounded to 8 bits, which hides the cache's rounding.
        return Limits(0.04, 0.07)
    if model.width > 1024:
        # A sum in fp16 errs by the root of its length.
        return Limits(0.035, 0.05)
    return Limits(0.018, 0.03) if coarse_cache else Limits(0.015, 0.025)


def errors(
    got: Sequence[Mapping[int, float | None]], expected: Sequence[Sequence[float]]
) -> list[float]:
    """The error at each position, in standard deviations of its right log-probabilities.

    A position maps every token, or the likeliest twenty, to its log-probability.
    """
    pairs = itertools.zip_longest(got, expected)
    return [_error(values, right) if values and right else math.inf for values, right in pairs]


def _error(got: Mapping[int, float | None], expected: Sequence[float]) -> float:
    values = {
        token: value
        for token, value in got.items()
        if token in range(len(expected)) and isinstance(value, int | float) and math.isfinite(value)
    }
    if len(values) < len(got) or not _is_complete(values, expected):
        return math.inf
    differences = [value - expected[token] for token, value in values.items()]
    # Probabilities sum to 1, so rounding leaves their weighted mean difference near 0. The plain
    # mean would carry the whole error of the likeliest token.
    weights = [math.exp(expected[token]) for token in values]
    shift = sum(w * d for w, d in zip(weights, differences, strict=True)) / sum(weights)
    error = math.hypot(_deviation(differences), shift) / _deviation(expected)
    return error if math.isfinite(error) else math.inf


def _is_complete(values: Mapping[int, float], expected: Sequence[float]) -> bool:
    if len(values) != TOP:
        return len(values) == len(expected)
    floor = min(values.values()) + _SURELY_IN_TOP * _deviation(expected)
    return all(token in values for token, right in enumerate(expected) if right > floor)


def _deviation(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values))


def complaint(errors: Sequence[float], limits: Limits) -> str:
    """What is wrong, or nothing."""
    if not errors:
        return "no log-probabilities came back"
    count = len(errors)
    if unusable := [place for place, error in enumerate(errors, 1) if not math.isfinite(error)]:
        return (
            f"log-probabilities are missing or not finite at {len(unusable)} of {count} tokens, "
            f"first at token {unusable[0]}"
        )
    median, worst = statistics.median(errors), max(errors)
    if median <= limits.median and worst <= limits.worst:
        return ""
    return (
        f"log-probabilities are off by a median of {median:.3g} (limit {limits.median:g}), and by "
        f"{worst:.3g} at token {errors.index(worst) + 1} of {count} (limit {limits.worst:g})"
    )
