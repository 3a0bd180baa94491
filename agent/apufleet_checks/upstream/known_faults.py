"""The table of known faults, which the checks and the doctor both read. It imports no torch.

A row excuses a case only if the stack, the case and the symptom all match, and the case then
passes with the workaround. Drawn cases must stay off the rows' triggers.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from apufleet_checks.patterns import matches

# The relative error from which a result is garbage, and not merely imprecise.
_GROSS = 0.1


@dataclass(frozen=True)
class Versions:
    """What a row needs to know of a stack. Empty where it is unknown or does not apply."""

    on_gpu: bool
    # Such as "gfx1151", on ROCm.
    architecture: str
    torch: str
    aotriton: str


@dataclass(frozen=True)
class Symptom:
    """How a case failed: with an error from torch, or with a wrong result."""

    raised: str = ""
    # The first result that was wrong, such as "grad x", and its relative error.
    result: str = ""
    error: float = 0


@dataclass(frozen=True)
class KnownFault:
    # Also the id of the doctor's rule.
    id: str
    # Patterns of case ids.
    cases: tuple[str, ...]
    # The stacks that have it, in words and as a test.
    stacks: str
    affects: Callable[[Versions], bool]
    # What goes wrong, in words that follow "this torch", and as a test.
    effect: str
    symptom: Callable[[Symptom], bool]
    workaround: str
    source: str
    # Whether the versions alone are reason enough for the doctor to warn.
    predictable: bool = True


def _release(version: str) -> tuple[int, ...]:
    """(2, 14) from "2.14.0a0+rocm7.15", and () from text that is no version."""
    found = re.match(r"([0-9]{1,9})\.([0-9]{1,9})", version)
    return tuple(map(int, found.groups())) if found else ()


def _garbage_in(result: str) -> Callable[[Symptom], bool]:
    # Written so that a NaN counts as garbage.
    return lambda seen: seen.result == result and not seen.error < _GROSS


def _raises(*texts: str) -> Callable[[Symptom], bool]:
    return lambda seen: any(text in seen.raised for text in texts)


def _lacks_wide_heads(stack: Versions) -> bool:
    if not stack.architecture.startswith("gfx11"):
        return False
    if aotriton := _release(stack.aotriton):
        return aotriton >= (0, 12)
    return _release(stack.torch) >= (2, 13)


KNOWN_FAULTS = (
    KnownFault(
        "wide-attention",
        cases=tuple(
            f"attention/{backend}/head-{size}"
            for backend in ("flash", "efficient", "default")
            for size in ("384", "512", "odd-wide")
        ),
        stacks="AOTriton is 0.12 or later, as in torch 2.13 and 2.14, on gfx11",
        affects=_lacks_wide_heads,
        effect="gives wrong answers for fused attention with head sizes above 256",
        symptom=_garbage_in("output"),
        workaround="run such attention under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)",
        source="https://github.com/pytorch/pytorch/issues/189849",
    ),
    KnownFault(
        "padded-average-pool",
        cases=("numerics/pooling/average-padded-channels-last",),
        stacks="torch is 2.13 or older, on any GPU",
        affects=lambda stack: stack.on_gpu and () < _release(stack.torch) <= (2, 13),
        effect="gives wrong gradients for avg_pool2d with padding on channels-last input",
        symptom=_garbage_in("grad x"),
        workaround="call .contiguous() on the pool's input, or train with torch 2.14 or later",
        source="https://github.com/pytorch/pytorch/issues/188344",
    ),
    KnownFault(
        "batch-norm-compile",
        cases=("numerics/norms/batch-train-*", "train/cnn/batch"),
        stacks="Some builds of MIOpen, on gfx115x",
        affects=lambda stack: stack.architecture.startswith("gfx115"),
        effect="cannot compile MIOpen's kernel for training BatchNorm",
        symptom=_raises("miopenStatusUnknownError", "HIPRTC_ERROR"),
        workaround="use GroupNorm, or set torch.backends.cudnn.enabled = False",
        source="https://github.com/ROCm/rocm-libraries/issues/2169",
        predictable=False,
    ),
)


def find(case_id: str, seen: Symptom, stack: Callable[[], Versions]) -> KnownFault | None:
    """The row that explains a case's failure. The stack is read only if one might."""
    for fault in KNOWN_FAULTS:
        if matches(case_id, fault.cases) and fault.symptom(seen) and fault.affects(stack()):
            return fault
    return None
