"""Runs a case's calls under one choice of back ends."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product

import torch

from apufleet_checks.attention import backends
from apufleet_checks.attention.backends import Dispatch
from apufleet_checks.attention.calls import Call
from apufleet_checks.cases import Failure, Skip, Trial, derive_seed
from apufleet_checks.devices import Device
from apufleet_checks.judging.runs import Reference
from apufleet_checks.judging.verdicts import judge
from apufleet_checks.upstream.workarounds import run_or_work_around

Calls = Callable[[random.Random], list[Call]]

# The most that shared references hold, and the most of the job's budget that they take.
_SHARED_BYTES, _SHARED_SHARE = 256 << 20, 0.25


class References:
    """The float64 results of the latest feature's calls, which the next back end is held to too."""

    def __init__(self) -> None:
        self._seed = 0
        self._kept: dict[object, Reference] = {}

    def of(self, trial: Trial, seed: int, call: str, traits: object) -> Reference:
        """`seed` is the feature's. `traits` is whatever else the tolerance depends on."""
        if seed != self._seed:
            self._seed, self._kept = seed, {}
        if (call, traits) in self._kept:
            return self._kept[call, traits]
        reference = Reference(derive_seed(seed, call))
        room = min(_SHARED_BYTES, (trial.plan.host_budget or math.inf) * _SHARED_SHARE)
        if sum(each.nbytes for each in self._kept.values()) < room:
            self._kept[call, traits] = reference
        return reference


@dataclass(frozen=True)
class Attempt:
    """Skips only if every call is declined, so that one refusal hides no wrong answer."""

    calls: Calls
    dtypes: tuple[str, ...]
    # Empty for default dispatch.
    permitted: tuple[str, ...]
    priority: bool = False
    # Attempts at one feature draw the same calls and inputs, whatever their back ends.
    feature: str = ""
    references: References = field(default_factory=References)

    def __call__(self, trial: Trial) -> None:
        with_math = replace(self, permitted=("math",))
        run_or_work_around(trial, lambda: self._run(trial), lambda: with_math._run(trial))

    def _run(self, trial: Trial) -> None:
        if self.priority and not backends.has_priority():
            raise Skip(f"torch {torch.__version__} cannot give back ends a priority")
        # A switch that turns a back end off leaves the choice to torch, as in a user's program.
        is_off = trial.plan.switch and not all(map(backends.is_enabled, self.permitted))
        dispatch = Dispatch(() if is_off else self.permitted, self.priority)
        skips: list[Skip] = []
        measured = []
        seed = derive_seed(trial.plan.seed, f"attention/{self.feature}")
        # NVIDIA's efficient kernel does fp32 on tensor cores.
        tensor_cores = trial.device.is_gpu and not torch.version.hip and self.permitted != ("math",)
        try:
            for dtype, (index, call) in product(
                self.dtypes, enumerate(self.calls(random.Random(seed)))
            ):
                split_fp32 = tensor_cores and dtype == "fp32"
                shared = self.references.of(trial, seed, f"{dtype}/{index}", split_fp32)
                try:
                    _solve(trial, dispatch, call, dtype, split_fp32, shared)
                except Skip as skip:
                    trial.details.pop("op", None)
                    skips.append(skip)
                    continue
                measured.append(trial.measurements)
                trial.measurements = []
        finally:
            if dispatch.ran:
                trial.details["backend"] = ", ".join(dict.fromkeys(dispatch.ran))
        if not measured:
            raise skips[0]
        trial.measurements = max(measured, key=_tolerance_used)
        if skips:
            count = f"{len(skips)} of {len(skips) + len(measured)}"
            trial.message = f"in part, without {count} calls: {skips[0]}"


def _solve(
    trial: Trial, dispatch: Dispatch, call: Call, dtype: str, split_fp32: bool, shared: Reference
) -> None:
    if call.group > 1 and not backends.has_grouped_heads():
        raise Skip(f"torch {torch.__version__} has no grouped heads")
    problem = call.problem(dispatch, split_fp32)
    before = len(dispatch.ran)
    try:
        judge(trial, [problem], dtype, shared=shared)
    except Failure:
        # A report names the back end that was wrong, and none that ran beside it.
        dispatch.ran[:] = dispatch.ran[before : before + 1]
        try:
            _surface_errors(trial.device)
        except RuntimeError as error:
            trial.details["pending_error"] = str(error).strip()
        raise
    _surface_errors(trial.device)
    # Anything later is the CPU's run for context.
    del dispatch.ran[before + 1 :]
    ran = dispatch.ran[before] if dispatch.ran[before:] else "no known back end"
    if dispatch.permitted and ran not in dispatch.permitted:
        permitted = " or ".join(dispatch.permitted)
        raise Failure(f"{problem} in {dtype}: only {permitted} was permitted, but {ran} ran")


def _surface_errors(device: Device) -> None:
    """A launch that failed may go unreported until the next kernel, in some other case."""
    device.put(torch.ones(1)).neg_()
    device.synchronize()


def _tolerance_used(measurements: list[dict[str, object]]) -> float:
    return next(float(str(m["value"])) for m in measurements if m["name"] == "tolerance_used")
