"""Runs a case's calls under one choice of back ends."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import torch

from apufleet_checks.attention import backends
from apufleet_checks.attention.backends import Dispatch
from apufleet_checks.attention.calls import Call
from apufleet_checks.cases import Failure, Skip, Trial
from apufleet_checks.devices import Device
from apufleet_checks.judging.verdicts import judge

Calls = Callable[[random.Random], list[Call]]


@dataclass(frozen=True)
class Attempt:
    """Skips only if every call is declined, so that one refusal hides no wrong answer."""

    calls: Calls
    dtypes: tuple[str, ...]
    # Empty for default dispatch.
    permitted: tuple[str, ...]
    priority: bool = False

    def __call__(self, trial: Trial) -> None:
        if self.priority and not backends.has_priority():
            raise Skip(f"torch {torch.__version__} cannot give back ends a priority")
        dispatch = Dispatch(self.permitted, self.priority)
        skips: list[Skip] = []
        measured = []
        try:
            for call, dtype in product(self.calls(random.Random(trial.seed)), self.dtypes):
                try:
                    _solve(trial, dispatch, call, dtype)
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


def _solve(trial: Trial, dispatch: Dispatch, call: Call, dtype: str) -> None:
    if call.group > 1 and not backends.has_grouped_heads():
        raise Skip(f"torch {torch.__version__} has no grouped heads")
    # NVIDIA's efficient kernel does fp32 on tensor cores.
    tensor_cores = trial.device.is_gpu and not torch.version.hip and dispatch.permitted != ("math",)
    problem = call.problem(dispatch, split_fp32=tensor_cores and dtype == "fp32")
    before = len(dispatch.ran)
    try:
        judge(trial, [problem], dtype)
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
