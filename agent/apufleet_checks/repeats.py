"""One problem computed again and again, to find a fault that strikes once in many calls.

Every result that differs in a bit from the one before is judged against float64. If all are right,
the pattern of differences decides: a kernel that sums with atomics varies all the time, and one
that is tuned varies at first, but a bit-stable kernel has no honest reason to vary now and then.
"""

import ctypes
import hashlib
import math
import time
from dataclasses import dataclass

import torch

from apufleet_checks import devices
from apufleet_checks.cases import Failure, Trial
from apufleet_checks.judging.comparisons import Expectation, compare
from apufleet_checks.judging.problems import Problem
from apufleet_checks.judging.runs import Run

# Odd results up to the first share of the calls are a fault, and up to the second are suspect.
_RARE, _UNUSUAL = 0.01, 0.1
# Once results have varied, it takes this many calls to say whether that is rare.
_CALLS_TO_TELL = 300
# Bounds on what a long soak of a nondeterministic kernel remembers.
_COUNTED, _KEPT = 4096, 8
_HOST_BYTES_PER_ELEMENT = 64
_INTEGERS = {2: torch.int16, 4: torch.int32}


@dataclass
class _Pattern:
    """One distinct result."""

    first_call: int
    values: torch.Tensor | None
    last_call: int = 0
    calls: int = 0


class _Results:
    """The distinct results so far, each of which has been found right."""

    def __init__(self, trial: Trial, run: Run) -> None:
        self._trial = trial
        self._run = run
        self._expected: Expectation | None = None
        self.patterns: dict[bytes, _Pattern] = {}

    def admit(self, values: torch.Tensor, call: int) -> _Pattern:
        values = values.contiguous()
        # torch offers no buffer without numpy.
        digest = hashlib.sha256(ctypes.string_at(values.data_ptr(), values.nbytes)).digest()
        if known := self.patterns.get(digest):
            return known
        self._expected = self._expected or self._run.expectations()["output"]
        found = compare(values, self._expected)
        if found.complaint:
            repeats = (
                f"no: the {call - 1:,} calls before it were right" if call > 1 else "not tried"
            )
            self._trial.details |= {"where": found.where, "call": str(call), "repeats": repeats}
            raise Failure(f"{self._trial.details['op']}: call {call:,} {found.complaint}")
        pattern = _Pattern(call, values if len(self.patterns) < _KEPT else None)
        if len(self.patterns) < _COUNTED:
            self.patterns[digest] = pattern
        return pattern


def repeat(trial: Trial, problem: Problem, dtype: str, calls: int, until: float = 0) -> None:
    """Make this many calls, and more until this time on the monotonic clock."""
    kind, device = devices.DTYPES[dtype], trial.device
    trial.details["op"] = f"{problem} in {dtype}"
    trial.require_memory(
        device=4 * problem.elements * kind.itemsize, host=_HOST_BYTES_PER_ELEMENT * problem.elements
    )
    run = Run(trial, problem, kind)
    results, inputs = _Results(trial, run), run.inputs_on(device)
    call, previous, pattern = 0, None, _Pattern(0, None)
    with torch.no_grad(), devices.fp32_precision(tf32=False):
        while call < calls or time.monotonic() < until:
            call += 1
            result = problem.compute(**inputs)
            assert isinstance(result, torch.Tensor)
            if previous is None or not torch.equal(_bits(result), _bits(previous)):
                pattern = results.admit(device.fetch(result), call)
                if len(results.patterns) > 1:
                    calls = max(calls, _CALLS_TO_TELL)
            pattern.calls, pattern.last_call = pattern.calls + 1, call
            if previous is not None:
                # The allocator reuses this block, where a right answer would hide a lost write.
                previous.fill_(math.nan)
            previous = result
            trial.beat()
    trial.measure("calls", call, "")
    _judge_variation(trial, list(results.patterns.values()), call)
    del trial.details["op"]


def _judge_variation(trial: Trial, patterns: list[_Pattern], calls: int) -> None:
    usual = max(patterns, key=lambda pattern: pattern.calls)
    # Whatever came before the usual result may have been tuning.
    settled = calls - usual.first_call + 1
    odd = settled - usual.calls
    trial.measure("differing_calls", calls - usual.calls, "")
    if not odd:
        since = f" from call {usual.first_call:,} on" if usual.first_call > 1 else ""
        trial.message = f"{calls:,} calls, with the same bits{since}"
        return
    if odd > _UNUSUAL * settled or usual.calls == 1:
        trial.message = f"{calls:,} calls, all right, though the kernel is not deterministic"
        return
    example = next(p for p in patterns if p is not usual and p.last_call > usual.first_call)
    call = example.first_call if example.first_call > usual.first_call else example.last_call
    found = f"{odd:,} of {calls:,} calls gave other bits than the rest, such as call {call:,}"
    trial.details["call"] = str(call)
    if example.values is not None and usual.values is not None:
        got, expected = _bits(example.values), _bits(usual.values)
        trial.details["where"] = compare(got, Expectation(expected)).where
        found += f", in {int((got != expected).sum()):,} of {got.numel():,} elements"
    if odd > _RARE * settled:
        trial.warnings.append(f"{found}; all are within tolerance, so it may only be atomics")
        return
    raise Failure(
        f"{trial.details['op']}: {found}. The values are within tolerance, but a kernel that is "
        "otherwise bit-stable should never vary; suspect memory, heat or a race"
    )


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])
