"""Runs a case's problems, and turns a wrong result into a bug report."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from apufleet_checks import devices
from apufleet_checks.cases import Case, Failure, Plan, Skip, Trial
from apufleet_checks.devices import DTYPES
from apufleet_checks.judging.comparisons import Comparison, Expectation, compare, relative_error
from apufleet_checks.judging.problems import Outputs, Problem
from apufleet_checks.judging.runs import Run

# A case's problems. One that draws shapes takes them from the generator.
Problems = Callable[[random.Random], Iterable[Problem]]

# For each element of a problem: the reference, a nudged copy, their gradients and the spreads.
_HOST_BYTES = 64
_DEVICE_COPIES = 4


@dataclass(frozen=True)
class Judged:
    """What most cases run: some problems in one type."""

    problems: Problems
    dtype: str

    def __call__(self, trial: Trial) -> None:
        judge(trial, self.problems(random.Random(trial.seed)), self.dtype)


def in_each_dtype(
    plan: Plan, name: str, problems: Problems | Iterable[Problem], brief: bool = False
) -> Iterator[Case]:
    """One case for each of the job's types. Give a function only if it draws its shapes."""
    listed = [] if callable(problems) else list(problems)
    make = problems if callable(problems) else lambda _: listed
    for dtype in plan.params["dtypes"]:
        yield Case(f"{name}/{dtype}", Judged(make, dtype), brief, drawn=callable(problems))


def in_one_dtype(name: str, problems: Iterable[Problem], dtype: str) -> Case:
    listed = list(problems)
    return Case(f"{name}/{dtype}", Judged(lambda _: listed, dtype))


def judge(trial: Trial, problems: Iterable[Problem], dtype: str, tf32: bool = False) -> None:
    """Raise Failure at the first wrong result. Problems beyond the budget are passed over."""
    closest: tuple[float, float, float | None] | None = None
    too_large = None
    with devices.fp32_precision(tf32=tf32):
        for problem in problems:
            # Stays in the details if the problem raises.
            trial.details["op"] = f"{problem} in {dtype}"
            elements = problem.elements
            try:
                device_bytes = elements * _DEVICE_COPIES * DTYPES[dtype].itemsize
                trial.require_memory(device=device_bytes, host=elements * _HOST_BYTES)
            except Skip as skip:
                too_large = skip
                continue
            found = _solve(trial, Run(trial, problem, DTYPES[dtype]), dtype)
            closest = found if closest is None or found[0] > closest[0] else closest
            if trial.is_large:
                trial.device.release_memory()
    trial.details.pop("op", None)
    if closest is None:
        raise too_large or Skip("it has no problem for these parameters")
    if too_large:
        trial.message = f"in part: the largest problem {too_large}"
    _measure(trial, *closest)


def _solve(trial: Trial, run: Run, dtype: str) -> tuple[float, float, float | None]:
    """For the result nearest its tolerance: the share used, its error, and the CPU's."""
    # The device goes first, so that a back end which declines costs no reference.
    got = run.fetched_from(trial.device)
    expected = run.expectations()
    found = _compare_all(got, expected)
    # A wrong output usually explains wrong gradients, and comes before them.
    wrong = [name for name in found if found[name].complaint]
    name = wrong[0] if wrong else max(found, key=lambda name: found[name].used)
    comparable = got[name].shape == expected[name].values.shape
    error = relative_error(got[name], expected[name].values) if comparable else 0.0
    cpu_error = None
    if trial.device.is_gpu and dtype == "fp32" and not run.problem.exact:
        # Only context: the CPU may lack the kernel, and its fp32 is no oracle.
        with contextlib.suppress(RuntimeError, Skip):
            cpu_error = relative_error(run.on(devices.CPU)[name], expected[name].values)
    if not wrong:
        return found[name].used, error, cpu_error
    _measure(trial, found[name].used, error, cpu_error)
    trial.details["where"] = found[name].where
    if right := [each for each in found if each not in wrong]:
        trial.details["right"] = _some(right)
    trial.details["wrong"] = _some(wrong)
    trial.details["repeats"] = _repeats(trial, run, got[name], name, expected[name])
    raise Failure(f"{run.problem} in {dtype}: {name} {found[name].complaint}")


def _compare_all(got: Outputs, expected: Mapping[str, Expectation]) -> dict[str, Comparison]:
    return {name: compare(got[name], expectation) for name, expectation in expected.items()}


def _repeats(trial: Trial, run: Run, first: torch.Tensor, name: str, expected: Expectation) -> str:
    try:
        again = run.fetched_from(trial.device)[name]
    except RuntimeError as error:
        return f"a second run raised {str(error).splitlines()[0]}"
    if not compare(again, expected).complaint:
        return "no: a second run was right, so the fault is intermittent"
    if compare(again, Expectation(first.double())).complaint:
        return "yes, with other wrong values"
    return "yes, with the same values"


def _measure(trial: Trial, used: float, error: float, cpu_error: float | None) -> None:
    trial.measure("tolerance_used", used, "1")
    trial.measure("relative_error", error, "")
    if cpu_error is not None:
        trial.measure("cpu_fp32_error", cpu_error, "")


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")
